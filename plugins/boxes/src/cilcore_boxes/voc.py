"""Reads Pascal VOC annotations, which have one XML file per image."""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from cilcore import InputError, Picture, Side
from cilcore.files import ScanLog, find_files
from cilcore.limits import DEEPEST_NESTING, SMALL_FILE, read_bytes
from cilcore_boxes.annotations import AnnotatedObject, Annotation
from cilcore_boxes.image_sets import ImageSets, read_image_sets
from cilcore_boxes.reader import (
    MAX_FILES_FOR_DETECTION,
    BoxReader,
    find_annotation_file,
    make_absolute,
    read_image_with_boxes,
)


class Voc(BoxReader):
    """Reads bounding boxes from Pascal VOC XML files, except those marked difficult.

    Coordinates are 1-based and inclusive. ImageSets/Main/test.txt, or else val.txt, lists the test
    set; directories named test or val do the same. Images with no annotation are excluded.
    """

    specificity = 12

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return any(map(_is_annotation, list_first_xml_files(path)))

    def read_annotations(
        self, image_names: Sequence[str], scan_log: ScanLog
    ) -> Iterator[tuple[str, Annotation | None, Side | None]]:
        parsed, stated_paths = {}, {}
        for file in find_files(make_absolute(self.root), {".xml"}):
            with scan_log.reading(self.get_relative_path(file)):
                if annotation := _convert_tree(tree := _parse_xml(file), file):
                    parsed[file], stated_paths[file] = annotation, _get_image_paths(tree)
                else:
                    scan_log.add(
                        "XML files left out, as they are not annotations",
                        self.get_relative_path(file),
                    )
        pairs = self.pair_files(parsed, image_names, scan_log, stated_paths.__getitem__)
        files = {image_name: file for file, image_name in pairs}
        image_sets = self.read_splits(files, scan_log)
        for image_name, file in files.items():
            if image_name in image_sets.unlisted:
                scan_log.add("images left out, as no list in ImageSets names them", image_name)
                yield image_name, None, None
            else:
                yield image_name, parsed[file], image_sets.splits.get(image_name)

    def read_splits(self, files: Mapping[str, Path], scan_log: ScanLog) -> ImageSets:
        """Return the split that ImageSets states, given each image's annotation file."""
        return read_image_sets(self.root, files, scan_log)

    @staticmethod
    def read_one(file: Path) -> Picture | None:
        # Static, so that prediction does not repeat the search for each subclass.
        source = find_annotation_file(file, ".xml", _is_annotation, _read_image_paths)
        annotation = _read_annotation(source) if source else None
        return read_image_with_boxes(file, annotation) if annotation else None


def _is_annotation(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        # Without its zero bytes, UTF-16 matches too.
        header = stream.read(2**16).lower().replace(b"\0", b"")
        return bool(re.search(rb"<(\w+:)?annotation\b", header)) and b"<annotations" not in header
    return False


def list_first_xml_files(path: Path) -> list[Path]:
    """Return the first few XML files under `path`, for format detection."""
    files = find_files(path, {".xml"}) if path.is_dir() else ()
    return list(itertools.islice(files, MAX_FILES_FOR_DETECTION))


def read_first_labels(path: Path) -> set[str]:
    """Return the labels in the files of `list_first_xml_files`, skipping unreadable files."""
    labels: set[str] = set()
    for file in list_first_xml_files(path):
        with contextlib.suppress(InputError):
            if annotation := _read_annotation(file):
                labels.update(item.label for item in annotation.objects)
    return labels


def _read_annotation(file: Path) -> Annotation | None:
    return _convert_tree(_parse_xml(file), file)


def _convert_tree(root: Element, file: Path) -> Annotation | None:
    if root.tag != "annotation":
        return None
    width, height = (
        _parse_number(root, f"size/{dimension}", file) for dimension in ("width", "height")
    )
    objects = []
    for element in filter(len, root.findall("object")):
        left, top, right, bottom = (
            _parse_number(element, f"bndbox/{edge}", file)
            for edge in ("xmin", "ymin", "xmax", "ymax")
        )
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        reason = "they are marked difficult" if is_difficult else None
        label = element.findtext("name", "").strip()
        objects.append(AnnotatedObject(label, (left, top, right, bottom), reason))
    size = (width, height) if width > 0 and height > 0 else None
    return Annotation(size, objects, is_one_based=True)


def _get_image_paths(root: Element) -> list[str]:
    """Return the paths that <folder>, <filename> and <path> state."""
    directory, name, path = (
        root.findtext(tag, "").strip() for tag in ("folder", "filename", "path")
    )
    return list(filter(None, [name and f"{directory}/{name}", path]))


def _read_image_paths(file: Path) -> list[str]:
    with contextlib.suppress(InputError):
        root = _parse_xml(file)
        return _get_image_paths(root) if root.tag == "annotation" else []
    return []


def _parse_xml(file: Path) -> Element:
    """Return the root element, with lower-case tags and no namespaces.

    Entity declarations raise InputError instead of being expanded.
    """
    content, depth = io.BytesIO(read_bytes(file, SMALL_FILE).lstrip()), 0
    element: Element
    try:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            depth += 1 if event == "start" else -1
            element.tag = element.tag.rpartition("}")[2].lower()
            if depth > DEEPEST_NESTING:
                raise ValueError(f"it is nested past the limit of {DEEPEST_NESTING} levels")
    except (SyntaxError, ValueError, LookupError) as error:
        raise InputError(f"cannot read the annotation {file}: {error}") from error
    return element


def _parse_number(element: Element, path: str, file: Path) -> float:
    text = element.findtext(path, "").strip()
    try:
        return float(text) if text else math.nan
    except ValueError:
        raise InputError(f"{file}: {path} must be a number such as 12.5, got {text!r}") from None
