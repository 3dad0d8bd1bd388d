"""Reads COCO annotations, in which one JSON file annotates many images."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from cilcore import InputError, Picture, Side
from cilcore.files import ScanLog, find_files
from cilcore.layouts import find_split_names
from cilcore.pictures import SUFFIXES
from cilcore_boxes.annotations import Annotation
from cilcore_boxes.coco_file import Entry, is_coco_file, read_entries
from cilcore_boxes.directories import get_stem, relate_directories, split_path
from cilcore_boxes.matching import Matches, Reference, match_images
from cilcore_boxes.nearby import (
    Listing,
    get_modified_ns,
    list_candidate_directories,
    list_images,
    list_nearby_directories,
)
from cilcore_boxes.reader import (
    BoxReader,
    get_references,
    infer_directory_splits,
    make_absolute,
    read_image_with_boxes,
)

_SPLIT_PRECEDENCE = ("train", "val", "test", None)


class Coco(BoxReader):
    """Reads bounding boxes from COCO JSON files. Crowd annotations are excluded.

    `path` is the data set's directory, or one JSON file to read only that file. Each file's name
    or directory determines its split. Categories that share a name are separate classes, such as
    "crane (id 3)".
    """

    specificity = 11

    def __init__(self, options: BoxReader.Options) -> None:
        super().__init__(options)
        self._json_files = _list_json_files(make_absolute(self.root))
        if self.root.is_file():
            directory = make_absolute(self.root).parent
            self.root = directory if any(find_files(directory, SUFFIXES)) else directory.parent

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return any(map(is_coco_file, _list_json_files(path)))

    def read_annotations(
        self, image_names: Sequence[str], scan_log: ScanLog
    ) -> Iterator[tuple[str, Annotation, Side | None]]:
        files = []
        for file in self._json_files:
            if is_coco_file(file):
                files.append(file)
            else:
                scan_log.add(
                    "JSON files left out, as they are not COCO boxes", self.get_relative_path(file)
                )
        splits = self._infer_splits(files)
        entries = read_entries(files, scan_log)
        matched = self.match_references(_list_references(entries), image_names, scan_log)
        for image_name, references in matched.items():
            annotation = _select_annotation(references, entries, image_name)
            stated_splits = (splits[reference.file] for reference in references)
            yield image_name, annotation, min(stated_splits, key=_SPLIT_PRECEDENCE.index)

    def _infer_splits(self, files: Sequence[Path]) -> dict[Path, Side | None]:
        """Return each file's split, from its name or else from its directories."""
        by_stem = find_split_names(file.stem for file in files)
        by_directory = infer_directory_splits(map(self.get_relative_path, files))
        return {
            file: by_stem.get(file.stem)
            or by_directory[self.get_relative_path(file).rpartition("/")[0]]
            for file in files
        }

    @classmethod
    def read_one(cls, file: Path) -> Picture | None:
        if file.suffix.lower() not in SUFFIXES:
            return None
        image = make_absolute(file)
        by_similarity = defaultdict(list)
        for listing in list_nearby_directories(image.parent):
            for source in _list_coco_files(listing):
                relation = relate_directories(listing.path, image.parent, source.stem)
                by_similarity[relation.similarity].append((source, get_modified_ns(source)))
        # The files are large, so the less related ones are parsed only if the others do not match.
        for similarity, sources in sorted(by_similarity.items(), reverse=True):
            relevant = []
            for source, modified_ns in sources:
                stems, entries = _index_file(source, modified_ns)
                if isinstance(entries, InputError) and similarity == 2:
                    raise InputError(str(entries))
                if get_stem(image.name) in stems:
                    relevant.append((source, modified_ns))
            if relevant:
                directories = [source.parent for source, _ in relevant]
                image_listings = list_candidate_directories(image.parent, directories)
                matches, by_file = _match_files(tuple(relevant), image_listings)
                if references := get_references(matches, image):
                    return read_image_with_boxes(
                        file, _select_annotation(references, by_file, file)
                    )
        return None


def _list_json_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else list(find_files(path, {".json"}))


def _list_references(entries: Mapping[Path, Sequence[Entry]]) -> Iterator[Reference]:
    for file, file_entries in entries.items():
        for index, entry in enumerate(file_entries):
            yield Reference(file, entry.image_path, index)


def _select_annotation(
    references: Sequence[Reference], entries: Mapping[Path, Sequence[Entry]], image: Path | str
) -> Annotation:
    """Return the annotation of `references`, which must all agree."""
    first, *others = (entries[item.file][item.index].annotation for item in references)
    for reference, other in zip(references[1:], others, strict=True):
        if repr(other) != repr(first):  # NaN edges are unequal as floats.
            raise InputError(
                f"{references[0].file} and {reference.file} annotate {image} differently; set "
                "the data path to the correct JSON file"
            )
    return first


@functools.lru_cache(4096)
def _list_coco_files(listing: Listing) -> list[Path]:
    return list(filter(is_coco_file, listing.list_files(".json")))


@functools.lru_cache(32)
def _index_file(file: Path, modified_ns: int | None) -> tuple[set[str], list[Entry] | InputError]:
    """Return the stems of the images in `file`, and its entries or the error from parsing it."""
    try:
        entries = read_entries([file], ScanLog())[file]
    except InputError as error:
        return set(), error
    names = (name for entry in entries for name in split_path(entry.image_path)[-1:])
    return set(map(get_stem, names)), entries


@functools.lru_cache(16)
def _match_files(
    sources: Iterable[tuple[Path, int | None]], image_listings: Sequence[Listing]
) -> tuple[Matches, Mapping[Path, Sequence[Entry]]]:
    indexed = {file: _index_file(file, modified_ns)[1] for file, modified_ns in sources}
    entries = {file: parsed for file, parsed in indexed.items() if isinstance(parsed, list)}
    return match_images(_list_references(entries), list_images(image_listings)), entries
