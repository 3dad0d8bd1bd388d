"""Provides the scanning and annotation lookup that all bounding box readers share."""

import functools
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs
from torch import Tensor

from cilcore import Catalog, InputError, Picture, Reader, Sample, Side
from cilcore.files import ScanLog
from cilcore.layouts import find_pictures, find_split_names
from cilcore.limits import SMALL_FILE, read_bytes
from cilcore.pictures import SUFFIXES, read_picture
from cilcore_boxes.annotations import AnnotatedObject, Annotation, infer_frame, make_samples
from cilcore_boxes.directories import get_stem, relate_directories
from cilcore_boxes.matching import Matches, PathReader, Reference, match_images
from cilcore_boxes.nearby import (
    Listing,
    list_candidate_directories,
    list_images,
    list_nearby_directories,
)

MAX_FILES_FOR_DETECTION = 20


class BoxReader(Reader):
    """Reads each annotated bounding box as a sample. Images with no annotation are excluded."""

    def __init__(self, options: Reader.Options) -> None:
        super().__init__(options)
        self._images_annotated_before_rotation: set[str] = set()

    @abstractmethod
    def read_annotations(
        self, image_names: Sequence[str], scan_log: ScanLog
    ) -> Iterable[tuple[str, Annotation | None, Side | None]]:
        """Yield each annotated image, its annotation, and its split if the format states one.

        The annotation is None for an image that the reader has excluded and already counted.
        """

    def find_images(self, scan_log: ScanLog) -> list[str]:
        """Return the candidate images, relative to `root`."""
        return find_pictures(self.root, scan_log)

    def scan(self) -> Catalog:
        scan_log, samples = ScanLog(), list[Sample]()
        image_names = self.find_images(scan_log)
        unannotated, directory_splits = set(image_names), infer_directory_splits(image_names)
        for image_name, annotation, stated_split in self.read_annotations(image_names, scan_log):
            unannotated.discard(image_name)
            if annotation is None:
                continue
            split = stated_split or directory_splits[image_name.rpartition("/")[0]]
            with scan_log.reading(image_name):
                image_samples = self._make_image_samples(image_name, annotation, scan_log)
                samples += [attrs.evolve(sample, side=split) for sample in image_samples]
        for image_name in sorted(unannotated):
            scan_log.add("images left out, as they have no annotation", image_name)
        return Catalog(samples, (), scan_log.notes(), scan_log.unreadable)

    def _make_image_samples(
        self, image_name: str, annotation: Annotation, scan_log: ScanLog
    ) -> list[Sample]:
        frame = infer_frame(self.root / image_name, annotation)
        if frame is None:
            scan_log.add("images left out, as they were annotated at another size", image_name)
            return []
        if not frame.is_upright:
            self._images_annotated_before_rotation.add(image_name)
        if not annotation.objects:
            scan_log.add("images whose annotation has no object", image_name)
        return list(make_samples(image_name, annotation, frame, scan_log))

    def read(self, picture: str) -> Tensor:
        is_upright = picture not in self._images_annotated_before_rotation
        return read_picture(self.root / picture, upright=is_upright)

    def fingerprint(self, picture: str) -> str | None:
        content = super().fingerprint(picture)
        return content and f"{content} {picture in self._images_annotated_before_rotation}"

    def match_references(
        self,
        references: Iterable[Reference],
        image_names: Sequence[str],
        scan_log: ScanLog,
        read_paths: PathReader | None = None,
    ) -> dict[str, list[Reference]]:
        """Return the references of each annotated image, and count the unmatched ones.

        Raises:
            InputError: An annotation matches several images equally well.
        """
        root = make_absolute(self.root)
        images = {root / image_name: image_name for image_name in image_names}
        matches = match_images(references, images, read_paths)
        if matches.errors:
            raise InputError(next(iter(matches.errors.values())))
        for reference, reason in matches.unmatched.items():
            scan_log.add(reason, reference.image_path or self.get_relative_path(reference.file))
        return {images[image]: matched for image, matched in matches.references.items()}

    def pair_files(
        self,
        files: Iterable[Path],
        image_names: Sequence[str],
        scan_log: ScanLog,
        read_paths: PathReader | None = None,
    ) -> Iterator[tuple[Path, str]]:
        """Yield (absolute annotation file, image), for formats with one file per image."""
        references = [Reference(make_absolute(file)) for file in files]
        by_image = self.match_references(references, image_names, scan_log, read_paths)
        for image_name, matched in by_image.items():
            yield _select_file([reference.file for reference in matched], image_name), image_name
            for reference in matched[1:]:
                scan_log.add(
                    "annotations left out, as they are copies",
                    self.get_relative_path(reference.file),
                )

    def get_relative_path(self, file: Path) -> str:
        """Return the POSIX path of `file` relative to `root`."""
        return make_absolute(file).relative_to(make_absolute(self.root)).as_posix()


def infer_directory_splits(paths: Iterable[str]) -> dict[str, Side | None]:
    """Return the split of each relative path's directory, comparing each name with its siblings."""
    directories = {path.rpartition("/")[0] for path in paths}
    children = defaultdict(set)
    for parts in (tuple(directory.split("/")) for directory in directories):
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    splits = {parent: find_split_names(names) for parent, names in children.items()}

    def get_split(parts: tuple[str, ...]) -> Side | None:
        candidates = (splits[parts[:depth]].get(name) for depth, name in enumerate(parts))
        return next(filter(None, candidates), None)

    return {directory: get_split(tuple(directory.split("/"))) for directory in directories}


def make_absolute(path: Path) -> Path:
    """Return `path` as an absolute path without `..`. Symbolic links are not resolved."""
    return Path(os.path.abspath(path))


def read_image_with_boxes(file: Path, annotation: Annotation) -> Picture:
    """Decode `file` for prediction, with its boxes by object index.

    Labels and exclusion reasons are ignored, since prediction does not need them.

    Raises:
        InputError: `annotation.size` does not match the image.
    """
    if (frame := infer_frame(file, annotation)) is None:
        raise InputError(
            f"{file} was annotated at another size, so its boxes do not match its pixels"
        )
    objects = [AnnotatedObject("?", item.edges) for item in annotation.objects]
    samples = make_samples("", attrs.evolve(annotation, objects=objects), frame, ScanLog())
    boxes = {int(sample.id[1:]): sample.box for sample in samples if sample.box}
    return Picture(read_picture(file, upright=frame.is_upright), boxes)


def find_annotation_file(
    image: Path,
    suffix: str,
    is_annotation: Callable[[Path], bool],
    read_paths: PathReader | None = None,
) -> Path | None:
    """Return the file that a scan would pair with `image`, or None.

    Args:
        image: The image to predict.
        suffix: The format's lower-case file suffix.
        is_annotation: Distinguishes annotations from other files with `suffix`, such as captions.
        read_paths: Returns the image paths that a file states, if the format has any.

    Raises:
        InputError: The pairing is ambiguous.
    """
    if image.suffix.lower() not in SUFFIXES:
        return None
    image = make_absolute(image)
    directory, stem = image.parent, get_stem(image.name)
    nearby = [n for n in list_nearby_directories(directory) if suffix in n.other_names]
    sources = [
        listing
        for listing in nearby
        if any(is_annotation(listing.path / n) for n in listing.other_names[suffix].get(stem, ()))
    ]
    if read_paths:  # A file with another stem may state this image's name.
        sources += [
            listing
            for listing in nearby
            if stem not in listing.other_names[suffix]
            and (
                not listing.image_names
                or relate_directories(listing.path, directory).similarity == 2
            )
        ]
    if not sources:
        return None
    image_listings = list_candidate_directories(directory, [source.path for source in sources])
    matches = _match_listings(tuple(sources), image_listings, suffix, read_paths)
    files = [reference.file for reference in get_references(matches, image)]
    return _select_file(files, image) if files else None


def get_references(matches: Matches, image: Path) -> list[Reference]:
    """Return the references of `image`. Raise InputError if it ties with another image."""
    if image in matches.errors and image not in matches.references:
        raise InputError(matches.errors[image])
    return matches.references.get(image, [])


@functools.lru_cache(16)
def _match_listings(
    sources: Sequence[Listing],
    image_listings: Sequence[Listing],
    suffix: str,
    read_paths: PathReader | None,
) -> Matches:
    references = [Reference(file) for source in sources for file in source.list_files(suffix)]
    return match_images(references, list_images(image_listings), read_paths)


def _select_file(files: Sequence[Path], image: Path | str) -> Path:
    """Return the first of `files`, which must all have the same content."""
    for other in files[1:]:
        if read_bytes(other, SMALL_FILE) != read_bytes(files[0], SMALL_FILE):
            raise InputError(f"{files[0]} and {other} both annotate {image}; remove one")
    return files[0]
