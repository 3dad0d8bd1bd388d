"""Generates a plugin package from the templates."""

import keyword
import re
from pathlib import Path
from string import Template

from cilcore import InputError, Kind, Registry
from cilcore.files import refuse_unless_free

PACKAGE_DIRECTORY = Path(__file__).parent
TEMPLATES_BY_PATH = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "src/$package/__init__.py": "hooks.py",
    "src/$package/recipe.toml": "recipe.toml",
    "tests/test_$module.py": "test.py",
}
DEFAULT_TABLES = {
    "data": 'use = "shapes"',
    "stream": 'use = "class-incremental"',
    "view": 'use = "square"\nsize = 32',
    "backbone": 'use = "pixels"',
    "head": 'use = "linear"',
    "loss": 'use = "cross-entropy"',
    "buffer": 'use = "random"\nsize = 20',
}
"""The tables of a recipe that uses only built-in components."""


def write_plugin(name: str, kind: Kind, parent: Path) -> Path:
    """Write the package `cilcore-<name>` under `parent`, and return its directory.

    Raises:
        InputError: `name` is invalid or already registered, or the directory is in use.
    """
    name = re.sub(r"^cilcore-", "", name.strip().rstrip("/").lower().replace("_", "-"))
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 40:
        raise InputError(
            "NAME must start with a letter and have at most 40 letters, digits and hyphens, "
            f"such as my-loss, got {name!r}"
        )
    registry = Registry()
    used_names = {"none", *registry.plugins, *registry.recipes}
    if name in used_names | {entry.registration.name for entry in registry.list_entries(kind)}:
        raise InputError(
            f"the name {name!r} is already in use; `cilcore list` shows the names in use"
        )
    refuse_unless_free(directory := parent / f"cilcore-{name}", "choose another name")

    source = (PACKAGE_DIRECTORY / "kinds" / f"{kind}.py").read_text("utf-8")
    class_name = name.title().replace("-", "")
    if keyword.iskeyword(class_name) or re.search(rf"\b{class_name}\b", source):
        class_name = f"My{class_name}"
    values = {"name": name, "kind": kind, "module": name.replace("-", "_"), "cls": class_name}
    values |= {"package": f"cilcore_{values['module']}", "contract": f"{kind.title()}Contract"}
    values["tables"] = _format_recipe_tables(name, kind)
    texts = {
        Template(path).substitute(values): Template(
            (PACKAGE_DIRECTORY / "templates" / f"{template}.in").read_text("utf-8")
        ).substitute(values)
        for path, template in TEMPLATES_BY_PATH.items()
    }
    texts[f"src/{values['package']}/component.py"] = source.replace("TemplateComponent", class_name)
    texts[f"src/{values['package']}/py.typed"] = ""
    for path, text in texts.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text, "utf-8")
    return directory


def _format_recipe_tables(name: str, kind: Kind) -> str:
    """Return the TOML tables of a recipe that uses the new component."""
    tables, key = dict(DEFAULT_TABLES), "classifier" if kind == "solver" else kind
    tables[key] = "\n".join([f'use = "{name}"', *tables.get(key, "").splitlines()[1:]])
    for unused in ("head", "loss", "buffer") if kind == "solver" else ():
        del tables[unused]
    return "\n\n".join(f"[{key}]\n{text}" for key, text in tables.items())
