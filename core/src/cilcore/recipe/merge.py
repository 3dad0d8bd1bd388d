"""Reads a recipe's layers (the files that it extends, then overrides) and merges them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from cilcore.components.options import RecipeString, Table, is_removed
from cilcore.components.registry import Registry
from cilcore.errors import InputError, RecipeError, format_suggestion
from cilcore.limits import SMALL_FILE, read_text

INSTALL_RECIPES_HINT = (
    "for the shipped recipes, install cilcore-recipes "
    "(from cilcore's checkout: pip install ./recipes)"
)


def locate_recipe(name: str, registry: Registry, directory: Path = Path()) -> Path:
    """Return the file for `name`: a path relative to `directory`, or a shipped recipe's name.

    Raises:
        InputError: `name` is neither.
    """
    path = directory / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if shipped_path := registry.recipes.get(name.removesuffix(".toml")):
        return shipped_path
    hint = format_suggestion(name, registry.recipes)
    if not registry.recipes:
        hint = INSTALL_RECIPES_HINT
    raise InputError(f"{name!r} is neither a recipe file nor the name of a shipped recipe; {hint}")


def read_toml(path: Path) -> Table:
    """Parse a TOML file. Raise InputError if it is unreadable, too large or malformed."""
    try:
        return tomli.loads(read_text(path, SMALL_FILE))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"cannot read {path} as TOML: {error}") from error


def format_toml(table: Table) -> str:
    """Serialize `table`. TOML forbids surrogates, so each becomes the text of its escape."""
    return re.sub(r"[\ud800-\udfff]", lambda match: rf"\\u{ord(match[0]):x}", tomli_w.dumps(table))


def read_layers(path: Path, registry: Registry, descendants: tuple[Path, ...] = ()) -> list[Table]:
    """Return the tables of the files that `path` extends, root first, and then its own.

    Args:
        path: The recipe file.
        registry: Resolves the names of shipped recipes.
        descendants: The files that extend `path`, for cycle detection.

    Raises:
        RecipeError: `extends` is circular or names no recipe.
    """
    if path in descendants:
        cycle = " -> ".join(file.name for file in (*descendants, path))
        raise RecipeError([f"extends: circular inheritance: {cycle}"])
    table = _attach_directory(path.parent, read_toml(path))
    parent = table.pop("extends", None)
    if parent is None:
        return [table]
    try:
        if not isinstance(parent, str):
            raise InputError(f"expected one recipe's path or name, got {parent!r}")
        parent_path = locate_recipe(parent, registry, path.parent)
    except InputError as error:
        raise RecipeError([f"extends: {error}"]) from None
    return [*read_layers(parent_path, registry, (*descendants, path)), table]


def _attach_directory(directory: Path, value: Any) -> Any:
    """Convert every string in `value` to a RecipeString that records `directory`."""
    if isinstance(value, dict):
        return {key: _attach_directory(directory, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_attach_directory(directory, item) for item in value]
    if isinstance(value, str):
        value = RecipeString(value)
        value.directory = directory
    return value


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """Parse the KEY=VALUE arguments of `--set`. Raise InputError for any other form."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator or not key.strip():
            raise InputError(f"--set must be KEY=VALUE, such as train.epochs=2, got {assignment!r}")
        overrides[key.strip()] = _parse_value(text.strip())
    return overrides


def _parse_value(text: str) -> object:
    """Parse `text` as a TOML value, falling back to a string."""
    try:
        return tomli.loads(f"value = {text}")["value"]
    except tomli.TOMLDecodeError:
        # A shell strips the quotes from strings, also inside a list, and TOML rejects .5 for 0.5.
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return float(text) if re.fullmatch(r"-?(\.\d+|\d+\.)", text) else text


def build_overrides_layer(overrides: Mapping[str, object]) -> Table:
    """Expand the dotted keys of `overrides` into a nested table."""
    layer: Table = {}
    for key, value in overrides.items():
        nested = _normalize_override(value)
        for name in reversed(key.split(".")):
            nested = {name: nested}
        layer = merge_tables(layer, nested, reset_on_use=False)
    return layer


def check_not_overridden(
    overrides: Mapping[str, object] | None, key: str, flag: str, flag_value: object = None
) -> None:
    """Raise InputError if `overrides` sets `key`, which `flag` sets too, to another value."""
    value: Any = build_overrides_layer(overrides or {})
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if value not in (None, flag_value):
        raise InputError(f"{key}={value} would have no effect, as {flag} sets {key}; omit one")


def _normalize_override(value: object) -> Any:
    """Convert a Python value to the types that a TOML parser returns."""
    if isinstance(value, Mapping):
        return {key: _normalize_override(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize_override(item) for item in value]
    if value is None:
        return "none"
    return str(value) if isinstance(value, Path) else value


def merge_tables(base: Any, layer: Any, *, reset_on_use: bool = True) -> Any:
    """Return `layer` merged over `base`, modifying neither.

    Tables merge recursively, and a table whose keys are indices edits those items of a list. Any
    other value replaces the one in `base`.

    Args:
        base: The earlier value.
        layer: The later value.
        reset_on_use: Whether a table replaces one that has another `use` or is disabled, since
            the inherited options belong to another component.
    """
    if not isinstance(layer, dict):
        return layer
    if isinstance(base, list) and layer and set(layer) <= {str(i) for i in range(len(base))}:
        return [
            merge_tables(item, layer[str(i)]) if str(i) in layer else item
            for i, item in enumerate(base)
        ]
    if not isinstance(base, dict) or (reset_on_use and is_removed(base)):
        return layer
    if reset_on_use and "use" in base and layer.get("use", base["use"]) != base["use"]:
        return layer
    merged = {
        key: merge_tables(base.get(key), item, reset_on_use=reset_on_use)
        for key, item in layer.items()
    }
    return {**base, **merged}
