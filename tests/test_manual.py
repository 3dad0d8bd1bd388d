"""Tests the manual's links, code blocks and generated pages, and the examples, at tiny size."""

import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import cilcore
from cilcore.components import hookspecs
from support import REPOSITORY, TINY, format_set_flags, write_class_directories

README = REPOSITORY / "README.md"
DOCS = REPOSITORY / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
EXAMPLES = REPOSITORY / "examples"
PIXEL_OVERRIDES = {**TINY, "backbone": {"use": "pixels"}}


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def _sample_directories():
    write_class_directories("my-data", dict.fromkeys("abc", 5))
    write_class_directories("more-data", dict.fromkeys("abc", 2), first=5)
    write_class_directories("photos", {"a": 1}, first=9)
    write_class_directories("new-classes", {"fox": 3})


@pytest.fixture
def _tiny_runs(monkeypatch):
    def add_tiny_overrides(function):
        def call_with_overrides(*recipes, overrides=(), **arguments):
            return function(*recipes, overrides={**dict(overrides), **PIXEL_OVERRIDES}, **arguments)

        return call_with_overrides

    for name in ("run", "repeat", "sweep"):
        monkeypatch.setattr(cilcore, name, add_tiny_overrides(getattr(cilcore, name)))


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), (path, anchor)


@pytest.mark.usefixtures("_sample_directories")
def test_readme_commands(cli):
    for line in extract_code_blocks(README, "sh")[2].splitlines():
        _, *arguments = shlex.split(line, comments=True)
        cli(*arguments, *(format_set_flags(TINY) if arguments[0] == "run" else ()))
    assert cilcore.load("runs/my-data/model").classes == ["a", "b", "c", "fox"]
    assert Path("model.onnx").exists()


@pytest.mark.usefixtures("_sample_directories")
def test_sweep_and_report_commands(cli):
    for line in extract_code_blocks(DOCS / "comparing.md", "sh")[0].splitlines():
        _, *arguments = shlex.split(line)
        cli(*arguments, *(format_set_flags(PIXEL_OVERRIDES) if arguments[0] == "sweep" else ()))
    assert len(cilcore.compare("runs/table").groups) == 4
    assert Path("figures/accuracy.pdf").exists()


@pytest.mark.usefixtures("_sample_directories", "_tiny_runs")
def test_python_and_toml_blocks(cli):
    cilcore.run("general", data="my-data", out="runs/my-data")
    for page in PAGES:
        for snippet in extract_code_blocks(page, "python"):
            exec(snippet, {"__name__": "__main__"})
        for recipe in extract_code_blocks(page, "toml"):
            Path("snippet.toml").write_text(recipe, "utf-8")
            cli("check", "snippet.toml")
    assert "fox" in cilcore.load("updated-model").classes


@pytest.mark.usefixtures("_sample_directories", "_tiny_runs")
def test_example_scripts(monkeypatch, capsys):
    for script, *arguments in (
        ["compare.py", "my-data"],
        ["own_data.py", "my-data", "new-classes"],
    ):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(EXAMPLES / script)
    output = capsys.readouterr().out
    assert "| general | 5 | 100.0 ± 0.0 |" in output
    assert "Learned {'fox': 3}" in output
    assert cilcore.run(EXAMPLES / "mixed.toml", data="my-data").metrics["acc"] == 100


@pytest.mark.usefixtures("_sample_directories", "_tiny_runs")
def test_example_plugin_passes_contract_and_runs(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "cilcore-lwf/src")
    contract = runpy.run_path(EXAMPLES / "cilcore-lwf/tests/test_lwf.py")["TestContract"]()
    for name in (name for name in dir(contract) if name.startswith("test_")):
        getattr(contract, name)()
    run = cilcore.run("lwf", data="my-data", plugins=[importlib.import_module("cilcore_lwf")])
    assert 'use = "lwf"' in (run.folder / "recipe.toml").read_text()


@pytest.mark.parametrize("file_name", ["reference.md", "api.md"])
def test_generated_page_is_current(file_name):
    generate_page = runpy.run_path(DOCS / "make_reference.py")["generate_page"]
    is_current = (DOCS / file_name).read_text("utf-8") == generate_page(file_name)
    assert is_current, "run python docs/make_reference.py"


def test_api_page_lists_all_exports():
    page = (DOCS / "api.md").read_text("utf-8")
    names = re.findall(r"^(?:### (?:class )?|\| )`(\w+)", page, re.MULTILINE)
    assert set(cilcore.__all__) <= set(names)


def test_architecture_page_lists_all_core_modules():
    page = (DOCS / "architecture.md").read_text("utf-8")
    source_directory = REPOSITORY / "core/src/cilcore"
    paths = [*source_directory.glob("[!_]*"), *source_directory.glob("[!_]*/[!_]*")]
    names = {path.stem for path in paths if path.suffix == ".py" or any(path.glob("*.py"))}
    assert names <= set(re.findall(r"`(\w+)/?`", page))


def test_site_builds_and_documents_all_hooks(tmp_path):
    arguments = ["mkdocs", "build", "-f", REPOSITORY / "mkdocs.yml", "-d", tmp_path / "site"]
    process = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    page = (tmp_path / "site/plugins/index.html").read_text("utf-8")
    assert all(name in page for name in dir(hookspecs) if name.startswith("cilcore_"))
