"""Builds the all-in-one distribution from the pyproject.toml files of its subprojects."""

import re
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path

from setuptools import find_packages, setup

project_directories = [
    Path("core"),
    *sorted(path.parent for path in Path().glob("plugins/*/pyproject.toml")),
    Path("recipes"),
]
configs = [
    tomllib.loads((directory / "pyproject.toml").read_text("utf-8"))
    for directory in project_directories
]
projects = [config["project"] for config in configs]

entry_points = defaultdict(list)
for project in projects:
    groups = {"console_scripts": project.get("scripts", {}), **project["entry-points"]}
    for group, targets in groups.items():
        entry_points[group] += [f"{name} = {target}" for name, target in targets.items()]

package_dir, package_data = {}, {}
for directory, config in zip(project_directories, configs, strict=True):
    setuptools_config = config.get("tool", {}).get("setuptools", {})
    discovered_packages = {
        name: f"src/{name.replace('.', '/')}" for name in find_packages(directory / "src")
    }
    for name, path in setuptools_config.get("package-dir", discovered_packages).items():
        package_dir[name] = (directory / path).as_posix()
    package_data.update(setuptools_config.get("package-data", {}))

project_names = {project["name"] for project in projects}
requirements = {line for project in projects for line in project["dependencies"]}

# A persistent build directory would put deleted source files into the next wheel.
with tempfile.TemporaryDirectory() as build_directory:
    setup(
        version=projects[0]["version"] + "+all",
        install_requires=sorted(
            line for line in requirements if re.split(r"[^\w-]", line)[0] not in project_names
        ),
        entry_points=entry_points,
        packages=list(package_dir),
        package_dir=package_dir,
        package_data=package_data,
        include_package_data=False,
        options={"build": {"build_base": build_directory}},
    )
