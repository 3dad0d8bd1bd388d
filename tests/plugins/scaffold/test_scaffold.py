"""Tests `cilcore new-plugin`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cilcore
from cilcore.components.hookspecs import KINDS
from support import install_in_site, read_files


def test_generated_plugins_install_and_pass_tests(cli):
    for kind in KINDS:
        assert f"cilcore run my-{kind}" in cli("new-plugin", f"my-{kind}", "--kind", kind).out
    directories = [f"./cilcore-my-{kind}" for kind in KINDS]
    install_in_site(*directories)
    assert Path("site/cilcore_my_head/py.typed").exists()
    env = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *(f"{directory}/tests" for directory in directories),
    ]
    process = subprocess.run(pytest_command, env=env, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout

    # Each package's file is recipe.toml, but its runs are named after the recipe.
    sweep_command = [
        sys.executable,
        "-m",
        "cilcore",
        "sweep",
        "my-loss",
        "my-head",
        "--out",
        "both",
    ]
    subprocess.run(sweep_command, env=env, capture_output=True, check=True)
    assert list(cilcore.compare("both").groups) == ["my-loss", "my-head"]


@pytest.mark.parametrize(
    ("name", "normalized_name", "class_name"),
    [
        ("cilcore-foo", "foo", "Foo"),
        ("My_Loss2", "my-loss2", "MyLoss2"),
        ("loss", "loss", "MyLoss"),
    ],
)
def test_plugin_name_is_normalized(cli, name, normalized_name, class_name):
    cli("new-plugin", name)
    (component,) = Path(f"cilcore-{normalized_name}").rglob("component.py")
    assert f"class {class_name}(Loss)" in component.read_text()
    before = read_files(".")
    assert "already exists" in cli("new-plugin", name, status=2).err
    assert read_files(".") == before


@pytest.mark.parametrize("name", ["../up", "2fast", "a b", "", "mpr", "focal", "aga", "none"])
def test_invalid_or_used_name_is_rejected(cli, name):
    assert repr(name) in cli("new-plugin", name, status=2).err
    assert not list(Path().iterdir())
