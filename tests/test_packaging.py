"""Builds the distributions from a copy of the tree, and runs them without the sources."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

from support import (
    REPOSITORY,
    install_in_site,
    make_tiny_arguments,
    read_results,
    write_class_directories,
    write_voc,
)


@pytest.fixture
def checkout():
    ignore_artifacts = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build")
    for directory in ("core", "plugins", "recipes"):
        shutil.copytree(
            REPOSITORY / directory, Path("checkout", directory), ignore=ignore_artifacts
        )
    for file in filter(Path.is_file, REPOSITORY.iterdir()):
        shutil.copy(file, "checkout")
    return Path("checkout").resolve()


def install_distributions(checkout, *sources):
    """Install `sources`, delete `checkout`, and return a function that runs their CLI."""
    install_in_site(*sources)
    shutil.rmtree(checkout)
    # With -S, Python finds the dependencies but not the editable installation.
    path = os.pathsep.join([str(Path("site").resolve()), sysconfig.get_path("purelib")])

    def run_cli(*arguments, status=0):
        command = [sys.executable, "-S", "-m", "cilcore", *map(str, arguments)]
        env = {**os.environ, "PYTHONPATH": path}
        process = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
        assert process.returncode == status, process.stderr
        return process.stdout + process.stderr

    return run_cli


def test_all_in_one_sdist_runs_shipped_recipe(checkout):
    build_script = "import setuptools.build_meta as backend; backend.build_sdist('../dist')"
    subprocess.run(
        [sys.executable, "-c", build_script], cwd=checkout, check=True, capture_output=True
    )
    run_cli = install_distributions(checkout, *Path("dist").iterdir())
    assert "+all" in run_cli("--version")
    assert "papers/aga-table3/1-er" in run_cli("list")
    run_cli("run", *make_tiny_arguments(data__samples=60))
    assert len(read_results("runs/aga")["tasks"]) == 2


def test_partial_install_runs_and_reports_missing_plugins(checkout):
    run_cli = install_distributions(checkout, checkout / "core", checkout / "plugins/etf")
    Path("own.toml").write_text(
        'backbone.use = "pixels"\nclassifier = { use = "sai", fit_on = "task" }'
    )
    run_cli("run", "own.toml", "--data", write_class_directories("data", dict.fromkeys("abc", 5)))
    assert read_results("runs/own")["metrics"]["acc"] == 100

    assert "pip install ./recipes" in run_cli("run", "aga", status=2)
    write_voc("boxes/images/a.jpg", "boxes/labels/a.xml", [("x", 1, 2, 3, 4)])
    message = run_cli("run", REPOSITORY / "recipes/aga.toml", "--data", "boxes", status=2)
    assert "no installed reader recognises" in message
    assert "pip install ./plugins/boxes ./plugins/mpr ./plugins/pavement ./plugins/timm" in message


def test_import_contracts_match_plugin_dependencies():
    def read_pyproject(directory):
        return tomllib.loads((directory / "pyproject.toml").read_text(encoding="utf-8"))

    projects = [
        read_pyproject(directory)["project"] for directory in (REPOSITORY / "plugins").iterdir()
    ]
    dependencies = {project["name"]: project["dependencies"] for project in projects}
    packages = {name.replace("-", "_") for name in dependencies}
    independent, public, _ = read_pyproject(REPOSITORY)["tool"]["importlinter"]["contracts"]
    assert set(independent["layers"][0].split(" | ")) == packages
    assert packages <= set(public["source_modules"])
    for rule in independent["ignored_imports"]:
        importer, imported = (
            module.split(".")[0].replace("_", "-") for module in rule.split(" -> ")
        )
        assert imported in dependencies[importer]
