"""Declares a component's options, and converts between recipe tables and options classes."""

import enum
import math
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NewType, Union, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from cilcore.errors import InputError, RecipeError, format_suggestion
from cilcore.names import normalize_name

Table = dict[str, Any]
"""A parsed TOML table."""
ClassName = NewType("ClassName", str)
"""The type of an option that names a class. A recipe may give it as a string or an integer."""


def option(
    default: Any,
    meaning: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    check: Callable[[Any], object] | None = None,
    is_data_location: bool = False,
) -> Any:
    """Declare a field of a component's `Options` class, which is a key of its recipe table.

    The field's annotation determines the values that a recipe may give: bool, int, float, str,
    Path, a Literal, an Enum, a tuple (a TOML list), a nested attrs class (a TOML table), or a
    union of these. Values are not coerced, except from int to float. "none" sets an optional
    field to None, and a Path is resolved relative to the recipe file that sets it.

    Args:
        default: The default value. `attrs.NOTHING` makes the option required.
        meaning: The description that `cilcore show` prints, as a sentence.
        minimum: The inclusive lower bound of a number, or of each number in a tuple.
        maximum: The inclusive upper bound, likewise.
        check: A validator that receives the value, unless it is None, and raises ValueError.
        is_data_location: Whether the option is a path that may change on `--resume`, because
            the content of the data is compared instead.

    Returns:
        An attrs field.
    """

    def validate(_instance: object, _field: object, value: Any) -> None:
        if value is None:
            return
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, str):  # Such as "auto", in a union with a number.
                continue
            if minimum is not None and item < minimum:
                raise ValueError(f"must be at least {minimum}, got {item}")
            if maximum is not None and item > maximum:
                raise ValueError(f"must be at most {maximum}, got {item}")
        if check:
            check(value)

    metadata = {"meaning": meaning, "is_data_location": is_data_location}
    return attrs.field(default=default, validator=validate, metadata=metadata)


class RecipeString(str):
    """A string that records its recipe file's directory, against which a path is resolved."""

    directory: Path


def resolve_recipe_path(text: str) -> Path:
    """Resolve `text` against its recipe file's directory, or else the working directory."""
    directory = text.directory if isinstance(text, RecipeString) else Path()
    return (directory / Path(text).expanduser()).resolve()


def is_removed(value: object) -> bool:
    """Return whether `value` or its `use` is "none", which disables a component or an option."""
    return (value.get("use") if isinstance(value, dict) else value) == "none"


class OptionStructurer:
    """Converts tables to options classes without coercion, and reports all errors in a table.

    Args:
        files_must_exist: Whether a Path option that does not exist is an error.
    """

    def __init__(self, *, files_must_exist: bool) -> None:
        self._files_must_exist = files_must_exist
        self._converter = converter = cattrs.Converter()
        # cattrs's default hooks coerce: "false" would become True, and 1.5 epochs would become 1.
        converter.register_structure_hook(
            bool, lambda v, _: _require_type(v, "true or false", bool)
        )
        converter.register_structure_hook(int, lambda v, _: _require_type(v, "an integer", int))
        converter.register_structure_hook(float, lambda v, _: _structure_float(v))
        converter.register_structure_hook(str, lambda v, _: str(_require_type(v, "a string", str)))
        converter.register_structure_hook(
            ClassName, lambda v, _: normalize_name(str(_require_type(v, "a class name", str, int)))
        )
        converter.register_structure_hook(Path, lambda v, _: self._structure_path(v))
        converter.register_structure_hook_func(_make_origin_predicate(Literal), _structure_literal)
        converter.register_structure_hook_func(_make_origin_predicate(tuple), self._structure_tuple)
        converter.register_structure_hook_func(_is_union, self._structure_union)
        converter.register_structure_hook_factory(attrs.has, self._make_options_hook)

    def __call__[T](self, value: object, annotation: type[T], key: str) -> T:
        """Convert `value` to the type `annotation`.

        Raises:
            RecipeError: `value` is invalid. Each problem starts with `key`, its dotted location.
        """
        try:
            return self._converter.structure(value, annotation)
        except (cattrs.BaseValidationError, ValueError, InputError) as error:
            raise RecipeError(_format_problems(error, key)) from None

    def _structure_path(self, value: object) -> Path:
        text = _require_type(value, "a path", str)
        if not text.strip():
            raise ValueError("the path is empty")
        path = resolve_recipe_path(text)
        if self._files_must_exist and not path.exists():
            raise ValueError(f"{path} does not exist")
        return path

    def _structure_tuple(self, value: object, annotation: Any) -> tuple[Any, ...]:
        items, item_types = (
            _require_type(value, "a list, in square brackets", list),
            get_args(annotation),
        )
        if item_types[1:] in ((), (Ellipsis,)):
            item_types = item_types[:1] * len(items)
        if len(items) != len(item_types):
            raise ValueError(f"expected a list of length {len(item_types)}, got {value!r}")
        return tuple(map(self._converter.structure, items, item_types))

    def _structure_union(self, value: object, annotation: Any) -> Any:
        """Structure `value` as its own type if that is a member, else as the first that fits."""
        if types.NoneType in get_args(annotation) and is_removed(value):
            return None
        members = [member for member in get_args(annotation) if member is not types.NoneType]
        if len(members) == 1:
            return self._converter.structure(value, members[0])
        problems = []
        for member in sorted(members, key=lambda member: member is not type(value)):
            try:
                return self._converter.structure(value, member)
            except (cattrs.BaseValidationError, ValueError) as error:
                problems.append(str(error))
        raise ValueError("; or ".join(problems))

    def _make_options_hook(self, cls: type) -> Callable[[Any, Any], Any]:
        def make_field_hook(field: "attrs.Attribute[Any]") -> Callable[[Any, Any], Any]:
            # attrs stops at the first failing validator, so each field's runs in its own hook.
            def structure_field(value: object, annotation: Any) -> Any:
                structured = self._converter.structure(value, annotation)
                if field.validator:
                    field.validator(None, field, structured)
                return structured

            return structure_field

        fields = attrs.fields(attrs.resolve_types(cls))
        hooks: Table = {
            field.name: override(struct_hook=make_field_hook(field)) for field in fields
        }
        structure: Callable[[Any, Any], Any] = make_dict_structure_fn(
            cls, self._converter, _cattrs_forbid_extra_keys=True, **hooks
        )
        return lambda value, annotation: structure(
            _require_type(value, "a table", dict), annotation
        )


def to_table(options: attrs.AttrsInstance) -> Table:
    """Serialize an options instance to its recipe table.

    A value of None is omitted if it is the default, and otherwise written as "none".
    """
    table: Table = {}
    for field in attrs.fields(type(options)):
        value = getattr(options, field.name)
        if value is not None:
            table[field.name] = to_toml_value(value)
        elif field.default is not None:
            table[field.name] = "none"
    return table


def to_toml_value(value: Any) -> Any:
    """Convert an option's value to its TOML representation."""
    if isinstance(value, tuple):
        return [to_toml_value(item) for item in value]
    if attrs.has(type(value)):
        return to_table(value)
    if isinstance(value, enum.Enum):
        return value.value
    if value is None:
        return "none"
    return str(value) if isinstance(value, Path) else value


def _make_origin_predicate(origin: object) -> Callable[[object], bool]:
    return lambda annotation: get_origin(annotation) is origin


def _is_union(annotation: object) -> bool:
    return get_origin(annotation) in (Union, types.UnionType)


def _require_type(value: object, description: str, *allowed_types: type) -> Any:
    """Return `value` if it has one of `allowed_types`. A bool does not count as an int."""
    if not isinstance(value, allowed_types) or (
        isinstance(value, bool) and bool not in allowed_types
    ):
        raise ValueError(f"expected {description}, got {value!r}")
    return value


def _structure_float(value: object) -> float:
    number = float(_require_type(value, "a number", float, int))
    if not math.isfinite(number):
        raise ValueError(f"expected a finite number, got {number}")
    return number


def _structure_literal(value: object, annotation: Any) -> Any:
    """Return the member of a Literal that equals `value`. True is not 1, and 2.0 is not 2."""
    choices = get_args(annotation)
    for choice in choices:
        toml_value = to_toml_value(choice)
        is_coerced = isinstance(value, bool) != isinstance(toml_value, bool) or (
            isinstance(value, float) and isinstance(toml_value, int)
        )
        if value == toml_value and not is_coerced:
            return choice
    if all(isinstance(choice, str) for choice in choices):
        raise ValueError(f"{value!r} is not valid; {format_suggestion(str(value), choices)}")
    raise ValueError(
        f"{value!r} is not valid; choose from: {', '.join(format_choices(annotation))}"
    )


def format_choices(literal: object) -> list[str]:
    """Format each member of a Literal type as `--set` takes it."""
    values = (to_toml_value(choice) for choice in get_args(literal))
    return [str(value).lower() if isinstance(value, bool) else str(value) for value in values]


def find_unknown_keys(
    table: Mapping[str, object], valid_keys: list[str], key: str
) -> Iterator[str]:
    """Yield a problem, prefixed with `key`, for each key of `table` not in `valid_keys`."""
    for name in table:
        if name not in valid_keys:
            dotted_key = f"{key}.{name}" if key else name
            yield f"{dotted_key}: unknown key; {format_suggestion(name, valid_keys)}"


def _format_problems(error: Exception, key: str) -> Iterator[str]:
    """Flatten a cattrs error into `key: problem` messages."""
    if isinstance(error, cattrs.ClassValidationError):
        field_errors, table_errors = error.group_exceptions()
        for inner_error, note in field_errors:
            yield from _format_problems(inner_error, f"{key}.{note.name}")
        for inner_error in table_errors:
            yield from _format_problems(inner_error, key)
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        extra_keys = dict.fromkeys(sorted(error.extra_fields))
        yield from find_unknown_keys(extra_keys, list(attrs.fields_dict(error.cl)), key)
    else:
        yield f"{key}: {'is required' if isinstance(error, KeyError) else error}"
