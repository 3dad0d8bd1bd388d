"""Reads an Ultralytics data.yaml, and resolves the locations that it lists."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import attrs
import yaml

from cilcore import InputError, Side
from cilcore.layouts import side_of
from cilcore.limits import read_text
from cilcore_boxes.directories import get_identifying_names, normalize_name, strip_role_words
from cilcore_boxes.nearby import get_modified_ns, list_directory
from cilcore_boxes.reader import make_absolute

YAML_SUFFIXES = (".yaml", ".yml")
_MAX_YAML_BYTES = 2**20
_SPLITS: Mapping[str, Side] = {"train": "train", "val": "val", "test": "test"}
_NULL_VALUES = ("", "~", "null", "none")
_CONFIG_DIRECTORY_PATTERN = re.compile(r"(conf(ig)?|cfg|yaml|data(set)?)s?", re.IGNORECASE)
_MAX_ANCESTORS = 6


@attrs.frozen
class Location:
    """A directory of images, or a text file that lists images."""

    split: Side
    stated: str
    path: Path | None
    """Its absolute path, or None if it does not exist."""


@attrs.frozen(kw_only=True)
class Config:
    """The content of a data.yaml."""

    file: Path
    names: Mapping[int, str]
    keypoint_value_count: int
    """The product of `kpt_shape`, or 0 without one."""
    base: Path
    """The directory that `path` resolves to."""
    locations: Sequence[Location]

    @property
    def existing_paths(self) -> list[Path]:
        """The paths of the locations that exist."""
        return [location.path for location in self.locations if location.path]


def read_config(file: Path, *, prefers_local: bool = False) -> Config | None:
    """Parse `file`, or return None if it does not describe a data set.

    Args:
        file: A YAML file.
        prefers_local: Whether data beside `file` takes precedence over the directory that `path`
            names, which in a copied data set is the original.

    Raises:
        InputError: The file is not YAML, or `names` or `kpt_shape` is malformed.
    """
    try:
        # This loader leaves every value as text, so that a class may be called "no" or "007".
        content = yaml.load(read_text(file, _MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"cannot read {file} as YAML: {error}") from error
    if not isinstance(content, dict):
        return None
    stated = [
        (split, entry.strip())
        for key, value in content.items()
        if (split := _SPLITS.get(_normalize_key(key)))
        for entry in (value if isinstance(value, list) else [value])
        if isinstance(entry, str) and entry.strip().lower() not in _NULL_VALUES
    ]
    if "names" not in content and not (stated and {"nc", "kpt_shape"} & content.keys()):
        return None
    file = make_absolute(file)
    bases = [file.parent] * prefers_local + list(_list_bases(file.parent, content.get("path")))
    resolved = {
        base: [Location(split, entry, _resolve_location(base, entry)) for split, entry in stated]
        for base in bases
    }
    base = next((b for b in bases if any(location.path for location in resolved[b])), file.parent)
    return Config(
        file=file,
        names=_parse_names(content.get("names", []), file),
        keypoint_value_count=_parse_keypoint_shape(content.get("kpt_shape"), file),
        base=base,
        locations=resolved[base],
    )


def _normalize_key(key: str) -> str:
    """Accept CVAT's "Train" and "Validation", but not "train_labels"."""
    return strip_role_words(key) if key.isalpha() else key


def _parse_names(names: Any, file: Path) -> dict[int, str]:
    try:
        listed = dict(enumerate(names)) if isinstance(names, list) else names
        return {int(index): name.strip() for index, name in listed.items()}
    except (ValueError, AttributeError) as error:
        raise InputError(
            f"the class names in {file} must be a list or a mapping from class index to name"
        ) from error


def _parse_keypoint_shape(shape: object, file: Path) -> int:
    match shape:
        case None | "" | "~" | "null" | []:
            return 0
        case [str(count), "2" | "3" as dimensions] if count.isdecimal():
            return int(count) * int(dimensions)
    raise InputError(f"{file}: kpt_shape must be [keypoint count, 2 or 3], got {shape!r:.80}")


def _list_bases(directory: Path, stated: object) -> Iterator[Path]:
    """Yield the candidates for `path: stated` in a config in `directory`, best first."""
    if isinstance(stated, str) and stated.strip().lower() not in _NULL_VALUES:
        stated = stated.strip()
        if resolved_path := _find_path(directory, stated):
            yield resolved_path
        yield directory  # The data was moved, together with the file.
        # Ultralytics resolves `path` against the project or its datasets directory.
        for project in (directory, directory.parent, Path.cwd()):
            for start in (project, project / "datasets"):
                if resolved_path := _find_path(start, stated):
                    yield resolved_path
        if PureWindowsPath(stated).anchor:
            for project in (directory, directory.parent):
                yield from _find_suffixes(project, stated)
    else:
        yield directory
        if _CONFIG_DIRECTORY_PATTERN.fullmatch(directory.name):
            yield directory.parent


def _resolve_location(base: Path, stated: str) -> Path | None:
    # Roboflow writes ../train/images for a directory that lies beside data.yaml.
    local = re.sub(r"^(\.\.[/\\])+", "", stated)
    resolved_path = _find_path(base, local) or _find_path(base, stated)
    return resolved_path or next(_find_suffixes(base, local), None)


def _find_suffixes(base: Path, stated: str) -> Iterator[Path]:
    """Yield the trailing parts of `stated` that exist under `base`, longest first."""
    path = PureWindowsPath(stated)
    parts = path.parts
    if not path.anchor and parts and _find_path(base, parts[0]):
        return  # The path starts here, so its end is missing.
    for start in range(1, len(parts)):
        dropped = parts[start - 1]
        is_base = normalize_name(dropped) == normalize_name(base.name)
        # A bare "images" does not stand for test/images or site2/images.
        is_specific = get_identifying_names(parts[start:]) or (path.anchor and not side_of(dropped))
        if (is_base or is_specific) and (
            resolved_path := _find_path(base, "/".join(parts[start:]))
        ):
            yield resolved_path


def _find_path(base: Path, stated: str) -> Path | None:
    """Return `base / stated` if it exists, with either separator, letter case and Unicode form."""
    resolved_path = base
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        for part in Path(stated.replace("\\", "/")).expanduser().parts:
            if not (resolved_path / part).exists():
                key = normalize_name(part)
                names = [p.name for p in resolved_path.iterdir() if normalize_name(p.name) == key]
                if len(names) != 1:
                    return None
                resolved_path /= names[0]
            else:
                resolved_path /= part
        return make_absolute(resolved_path)
    return None


def find_keypoint_value_count(directory: Path) -> int:
    """Return the `kpt_shape` product of the nearest data.yaml for the images in `directory`, or 0.

    The search covers close ancestors, the working directory, and their config directories.
    """
    ancestors = [directory, *directory.parents][:_MAX_ANCESTORS]
    for start in (*ancestors, Path.cwd()):
        names = filter(_CONFIG_DIRECTORY_PATTERN.fullmatch, list_directory(start).subdirectories)
        for listing in map(list_directory, (start, *(start / name for name in names))):
            for file in (file for suffix in YAML_SUFFIXES for file in listing.list_files(suffix)):
                config = _read_cached_config(file, get_modified_ns(file))
                if config and directory.is_relative_to(config.base):
                    return config.keypoint_value_count
    return 0


@functools.lru_cache(256)
def _read_cached_config(file: Path, modified_ns: int | None) -> Config | None:
    with contextlib.suppress(InputError):
        return read_config(file)
    return None
