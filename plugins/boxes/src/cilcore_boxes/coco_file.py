"""Parses COCO JSON files."""

import codecs
import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path

import attrs
import msgspec

from cilcore import InputError
from cilcore.files import ScanLog
from cilcore.limits import LARGE_FILE, read_bytes
from cilcore.names import normalize_name
from cilcore_boxes.annotations import AnnotatedObject, Annotation

_OTHER_TASK_PREFIXES = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")
_COCO_KEY_PATTERN = re.compile(rb'"(file_name|category_id|supercategory|licenses|categories)"\s*:')


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Object(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None
    iscrowd: int | bool | None = 0


class _Category(msgspec.Struct):
    id: int | str
    name: str | int


class _File(msgspec.Struct):
    """The fields that are decoded. Masks and other fields are skipped, to save memory."""

    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


@attrs.frozen
class Entry:
    """One image of a COCO file."""

    image_path: str
    annotation: Annotation


def is_coco_file(file: Path) -> bool:
    """Return whether the name and the start of `file` are those of COCO detection data."""
    if file.suffix.lower() != ".json" or file.name.casefold().startswith(_OTHER_TASK_PREFIXES):
        return False
    with contextlib.suppress(OSError), file.open("rb") as stream:
        header = stream.read(2**16)
        return bool(
            _COCO_KEY_PATTERN.search(header)
            and re.search(rb'"(images|annotations|categories)"\s*:\s*\[', header)
        )
    return False


def read_entries(files: Sequence[Path], scan_log: ScanLog) -> dict[Path, list[Entry]]:
    """Parse the files of one data set together, so that each category gets the same label in all.

    Raises:
        InputError: A file is malformed, or repeats an image id or a category id.
    """
    contents = {file: _decode_file(file) for file in files}
    names = {file: _read_category_names(content, file) for file, content in contents.items()}
    used = {
        (id_, names[file].get(id_))
        for file, content in contents.items()
        for id_ in {str(item.category_id) for item in content.annotations}
    }
    labels = {file: _make_labels_unique(names[file], used) for file in files}
    renamed = {label for f in files for id_, label in labels[f].items() if label != names[f][id_]}
    for label in sorted(renamed):
        scan_log.add("categories that share a name, kept as separate classes", label)
    return {
        file: list(_list_entries(content, labels[file], file, scan_log))
        for file, content in contents.items()
    }


def _decode_file(file: Path) -> _File:
    content = read_bytes(file, LARGE_FILE).removeprefix(codecs.BOM_UTF8)
    try:
        coco = msgspec.json.decode(content, type=_File, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"cannot read {file} as COCO: {error}") from error
    if len({str(image.id) for image in coco.images}) < len(coco.images):
        raise InputError(f"{file} has duplicate image ids")
    return coco


def _read_category_names(coco: _File, file: Path) -> dict[str, str]:
    names: dict[str, str] = {}
    for category in coco.categories:
        name = normalize_name(str(category.name))
        if (first := names.setdefault(str(category.id), name)) != name:
            raise InputError(f"{file}: category id {category.id} is both {first!r} and {name!r}")
    return names


def _make_labels_unique(
    names: Mapping[str, str], used: Set[tuple[str, str | None]]
) -> dict[str, str]:
    """Append the id to a name that several used categories share.

    Roboflow declares an unused parent category, often with the name of a class.
    """
    counts = Counter(name for id_, name in names.items() if name and (id_, name) in used)
    return {id_: f"{name} (id {id_})" if counts[name] > 1 else name for id_, name in names.items()}


def _list_entries(
    coco: _File, labels: Mapping[str, str], file: Path, scan_log: ScanLog
) -> Iterator[Entry]:
    if not coco.annotations:  # It lists an unlabeled test set.
        scan_log.add("COCO files left out, as they have no object", file.name)
        return
    objects = defaultdict(list)
    for item in coco.annotations:
        x, y, width, height = item.bbox if item.bbox and len(item.bbox) == 4 else [math.nan] * 4
        label = labels.get(str(item.category_id))
        reason = "their category id is not declared" if label is None else None
        reason = "they are crowds" if item.iscrowd else reason
        edges = (x, y, x + width, y + height)
        objects[str(item.image_id)].append(AnnotatedObject(label or "", edges, reason))
    for image in coco.images:
        size = (image.width, image.height) if image.width and image.height else None
        yield Entry(image.file_name.strip(), Annotation(size, objects.pop(str(image.id), [])))
    for id_, orphans in objects.items():
        for index in range(len(orphans)):
            scan_log.add("boxes left out, as their image is not listed", f"image {id_}#{index}")
