"""Builds, installs and runs the distributions outside the checkout. Requires network access.

    python tests/release/check.py [plugins] [all-in-one] [oldest]

It checks the last commit. Each test environment links to the current environment's torch, and
installs everything else. `oldest` runs the tests with each dependency, including torch, at its
declared lower bound.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY = Path(__file__).resolve().parents[2]
SITE_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
PIXELS_RECIPE = 'data.use = "shapes"\nbackbone.use = "pixels"\nview.size = 32\ntrain.epochs = 1\n'
LINEAR_RECIPE = PIXELS_RECIPE + 'head.use = "linear"\nloss.use = "cross-entropy"\n'
VIT_OPTIONS = 'model = "test_vit", pretrained = false'
SMOKE_TESTS = {
    "boxes": [LINEAR_RECIPE, "audit voc"],
    "cifar": [LINEAR_RECIPE, "show cifar"],
    "etf": [LINEAR_RECIPE.replace("linear", "etf") + 'head.adapter.use = "dga"\nalign.use = "sai"'],
    "few-shot": [LINEAR_RECIPE.replace("linear", "fact") + 'train.tasks = "base"'],
    "focal-center": [PIXELS_RECIPE + 'head.use = "cosine"\nloss.use = "focal"'],
    "fusion": [
        LINEAR_RECIPE.replace('.use = "pixels"', ' = { use = "gfnet", gfnet_weights = "none" }')
    ],
    "lda": [PIXELS_RECIPE + 'classifier.use = "lda"'],
    "mpr": [LINEAR_RECIPE, "show mpr"],
    "onnx": [LINEAR_RECIPE, "export run/model model.onnx"],
    "pavement": [LINEAR_RECIPE.replace("shapes", "generated-pavement") + "data.samples = 60"],
    "prompts": [LINEAR_RECIPE.replace('.use = "pixels"', f' = {{ use = "l2p", {VIT_OPTIONS} }}')],
    "prototypes": [PIXELS_RECIPE + 'classifier.use = "nearest-mean"'],
    "replay": [LINEAR_RECIPE.replace("cross-entropy", "icarl") + 'buffer.use = "herding"'],
    "report": [LINEAR_RECIPE, "report run"],
    "rplda": [PIXELS_RECIPE + 'classifier = { use = "rplda", projection = 100 }'],
    "sar": [LINEAR_RECIPE.replace("shapes", "generated-sar").replace("pixels", "chipnet")],
    "scaffold": [LINEAR_RECIPE, "new-plugin mine"],
    "tensorboard": [LINEAR_RECIPE],
    "timm": [LINEAR_RECIPE.replace('.use = "pixels"', f' = {{ use = "vit", {VIT_OPTIONS} }}')],
    "recipes": [LINEAR_RECIPE, "list recipe"],
}
"""For each distribution, a recipe that needs no other plugin, and any additional command."""
LOAD_ALL_SCRIPT = """
import cilcore, PIL.Image, pathlib
registry = cilcore.Registry()
assert not registry.broken, registry.broken
[entry.load() for entry in registry.entries]
pathlib.Path("voc").mkdir()
PIL.Image.new("RGB", (9, 9)).save("voc/a.jpg")
box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>8</xmax><ymax>8</ymax></bndbox>"
pathlib.Path("voc/a.xml").write_text(f"<annotation><object><name>a</name>{box}</object></annotation>")
"""


def run_command(*arguments, cwd=None, **extra_env):
    env = {**os.environ, "PYTHONPATH": "", **extra_env}
    process = subprocess.run(
        list(map(str, arguments)), cwd=cwd, env=env, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"failed: {arguments}\n{process.stdout[-4000:]}{process.stderr[-4000:]}")
    return process.stdout


def link_distribution(name, directory, extras=()):
    """Link an installed distribution, and those that it requires, into `directory`."""
    distribution = importlib.metadata.distribution(name)
    for top_level_name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (directory / top_level_name).exists():
            (directory / top_level_name).symlink_to(distribution.locate_file(top_level_name))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(
            requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        ):
            link_distribution(requirement.name, directory, requirement.extras)


def create_environment(name, *requirements, shared_paths=()):
    """Create a virtual environment that can import from `shared_paths`, and return its path."""
    run_command(sys.executable, "-m", "venv", "--without-pip", directory := Path(name).resolve())
    (directory / SITE_PACKAGES / "shared.pth").write_text("\n".join(map(str, shared_paths)))
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python", "install"]
    if shared_paths:
        pip += [f"torch=={importlib.metadata.version('torch')}", "--no-compile"]
    run_command(*pip, *requirements)
    return directory


def build_wheel(directory):
    """Build the sdist and then the wheel from it, and return the wheel's path."""
    run_command(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory / "dist", directory
    )
    (wheel,) = (directory / "dist").glob("*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    for package in {name.split("/")[0] for name in files if name.endswith(".py")}:
        assert f"{package}/py.typed" in files, f"{wheel.name} has no py.typed in {package}"
    return wheel


def read_projects():
    directories = [Path("tree/core"), *sorted(Path("tree/plugins").iterdir()), Path("tree/recipes")]
    return {
        directory: tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in directories
    }


def check_plugins(torch_directory):
    wheels = {
        project["name"]: build_wheel(directory.resolve())
        for directory, project in read_projects().items()
    }
    core_environment = create_environment("core", wheels["cilcore"], shared_paths=[torch_directory])
    for directory, project in list(read_projects().items())[1:]:
        plugin_dependencies = [
            wheels[name] for name in project["dependencies"] if name.startswith("cilcore-")
        ]
        environment = create_environment(
            directory.name,
            wheels[project["name"]],
            *plugin_dependencies,
            shared_paths=[core_environment / SITE_PACKAGES, torch_directory],
        )
        recipe, *commands = SMOKE_TESTS[directory.name]
        (environment / "recipe.toml").write_text(recipe)
        run_command(environment / "bin/python", "-c", LOAD_ALL_SCRIPT, cwd=environment)
        for command in ["run recipe.toml --out run", *commands]:
            arguments = [environment / "bin/python", "-m", "cilcore", *command.split()]
            run_command(*arguments, cwd=environment, CILCORE_TENSORBOARD="1")
        print(f"core with {directory.name}: passed", flush=True)


def check_all_in_one(torch_directory):
    sources = {"wheel": build_wheel(Path("tree").resolve()), "git": f"git+{REPOSITORY.as_uri()}"}
    for name, source in sources.items():
        environment = create_environment(name, source, shared_paths=[torch_directory])
        assert "+all" in run_command(environment / "bin/cilcore", "--version")
        assert "forgetting" in run_command(
            environment / "bin/cilcore", "run", "pavement", cwd=environment
        )
        print(f"the all-in-one from {name}: passed", flush=True)


def check_oldest_dependencies(_torch_directory):
    requirements = (
        Requirement(line)
        for project in read_projects().values()
        for line in project["dependencies"]
    )
    bounds = {
        f"{canonicalize_name(requirement.name)}=={bound.version}"
        for requirement in requirements
        for bound in requirement.specifier
        if bound.operator == ">="
    }
    environment = create_environment("oldest", *sorted(bounds), "pip", "--editable", "tree[dev]")
    print(
        run_command(environment / "bin/python", "-m", "pytest", "-q", cwd="tree").splitlines()[-1]
    )


if __name__ == "__main__":
    checks = {
        "plugins": check_plugins,
        "all-in-one": check_all_in_one,
        "oldest": check_oldest_dependencies,
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        run_command("git", "clone", REPOSITORY, "tree")
        (torch_directory := Path("torch").resolve()).mkdir()
        link_distribution("torch", torch_directory)
        for check in [checks[name] for name in sys.argv[1:] or checks]:
            check(torch_directory)
