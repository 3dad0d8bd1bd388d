"""Registers each TOML file in this package as a recipe, named by its path without the suffix."""

from pathlib import Path

from cilcore import hookimpl


@hookimpl
def cilcore_recipes() -> dict[str, Path]:
    """Return the shipped recipe files by name."""
    root = Path(__file__).resolve().parent
    files = [*root.glob("*.toml"), *root.glob("papers/**/*.toml"), *root.glob("baselines/*.toml")]
    return {
        file.relative_to(root).with_suffix("").as_posix(): file
        for file in files
        if file.name != "pyproject.toml"
    }
