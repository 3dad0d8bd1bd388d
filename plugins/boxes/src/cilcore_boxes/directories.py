"""Compares the paths of annotation and image directories."""

import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import attrs

from cilcore.layouts import side_of
from cilcore.pictures import SUFFIXES

_IMAGE_WORDS = "images?|imgs?|pictures?|pics|photos?|photographs|frames|jpe?g|png"
_ANNOTATION_WORDS = "annotations?|annots?|annos?|anns?|labels?|xmls?|txts?|json|voc|yolo|coco"
_ROLE_WORDS = f"{_IMAGE_WORDS}|{_ANNOTATION_WORDS}|instances|b?box(es)?"
_ROLE_PATTERN = re.compile(
    rf"(?<![a-z])(?P<split>train|val|test)?({_ROLE_WORDS})+(?![a-z])|(annotations|images|labels)"
)
_SPLIT_SUFFIX_PATTERN = re.compile(r"(?<=train)ing|(?<=test)ing|(?<=val)id(ation)?")
_DERIVED_PATTERN = re.compile(
    r"visuali[sz]|overlay|preview|predict|segmentation"
    rf"|(?<![a-z])(vis|viz|drawn?|plots?|debug|masks?|runs|{_ANNOTATION_WORDS})(?![a-z])"
)
_STANDARD_PAIRS = (("labels", "images"), ("annotations", "jpegimages"), ("annotations", "images"))


@attrs.frozen(kw_only=True)
class Relation:
    """How an image directory's path relates to an annotation directory's path.

    Only the names below their common ancestor are compared, without role words such as "images"
    and "labels".
    """

    similarity: int
    """2 if the names correspond, 1 if the image path adds no name or has the same split, else 0."""
    is_same: bool
    is_standard: bool
    """Whether a format specifies this layout, such as labels/train for images/train."""
    is_conflicting: bool
    """Whether the paths name different splits or sites, such as a/labels and b/images."""
    is_derived: bool
    """Whether the image directory is named like one of visualizations or masks."""
    adds_only_split: bool
    """Whether the image path adds a split name, and nothing else, to a path without one."""
    extra_names: frozenset[str]
    """The names that only the image path has."""
    tie_breakers: tuple[int, int, bool]
    """The common ancestor's depth, the count of shared names, and whether a role word occurs."""


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC form, case-folded."""
    return unicodedata.normalize("NFC", name).casefold()


def split_path(path: str) -> tuple[str, ...]:
    """Return the normalized components of a POSIX or Windows path, without `.` and `..`."""
    return tuple(part for part in re.split(r"[/\\]", normalize_name(path)) if part.strip(". "))


def get_stem(name: str) -> str:
    """Return the normalized file name `name` without its image suffix, if it has one."""
    stem, suffix = os.path.splitext(name := normalize_name(name))
    return stem if suffix in SUFFIXES else name


def count_shared_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of trailing components that two paths share."""
    return len(posixpath.commonprefix([tuple(first[::-1]), tuple(second[::-1])]))


def has_role_word(name: str) -> bool:
    """Return whether a directory name contains a word such as "images" or "labels"."""
    return bool(_ROLE_PATTERN.search(normalize_name(name)))


@functools.lru_cache(2**16)
def strip_role_words(name: str) -> str:
    """Return what identifies a directory: "train" for both Train_Images and training-labels."""
    name = _ROLE_PATTERN.sub(r"\g<split> ", _SPLIT_SUFFIX_PATTERN.sub("", normalize_name(name)))
    return re.sub(r"[\s_.]|(^|(?<= ))-|-(?=[\w ])", "", name)


def get_identifying_names(parts: Sequence[str]) -> frozenset[str]:
    """Return the non-empty results of `strip_role_words` for a path's components."""
    return frozenset(filter(None, map(strip_role_words, parts)))


@functools.lru_cache(2**16)
def relate_directories(annotations: Path, images: Path, file_stem: str = "") -> Relation:
    """Compare two absolute directory paths.

    Args:
        annotations: The directory of the annotation file.
        images: The directory of a candidate image.
        file_stem: The stem of a file that annotates many images, such as instances_val2017. It
            may account for names in `images`.
    """
    depth = len(posixpath.commonprefix([annotations.parts, images.parts]))
    own, other = (tuple(map(normalize_name, p.parts[depth:])) for p in (annotations, images))
    own_names, other_names = get_identifying_names(own), get_identifying_names(other)
    expected_names = own_names | get_identifying_names([file_stem, *file_stem.split("_")])
    own_splits, other_splits, expected_splits = (
        set(filter(None, map(side_of, names))) for names in (own_names, other_names, expected_names)
    )
    extra_names = other_names - expected_names
    if own_names <= other_names and not extra_names:
        similarity = 2
    else:
        similarity = int(not extra_names or bool(expected_splits & other_splits))
    are_parallel = all("" in map(strip_role_words, parts) for parts in (own, other))
    differences = [pair for pair in zip(own, other, strict=False) if pair[0] != pair[1]]
    return Relation(
        similarity=similarity,
        is_same=annotations == images,
        is_standard=similarity == 2 and len(differences) == 1 and differences[0] in _STANDARD_PAIRS,
        is_conflicting=bool(own_splits and other_splits and own_splits.isdisjoint(other_splits))
        or (are_parallel and bool(extra_names) and not own_names <= other_names),
        is_derived=any(
            _DERIVED_PATTERN.search(name)
            for name in {*other} - {*own} or [normalize_name(images.name)]
        ),
        adds_only_split=bool(extra_names)
        and not expected_splits
        and all(map(side_of, extra_names)),
        extra_names=extra_names,
        tie_breakers=(depth, len(other_names & expected_names), any(map(has_role_word, other))),
    )
