"""Interprets data set layouts for readers: image files, split names and listed paths."""

import contextlib
import functools
import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from pathlib import Path

from cilcore.errors import InputError, format_truncated_list
from cilcore.files import ScanLog, escape_undecodable, find_files
from cilcore.pictures import SUFFIXES, open_picture
from cilcore.structures import Side

_GENERIC_WORD = (
    r"(data)?sets?|data|(sub)?sets?|(jpeg)?images?|imgs?|pictures|photos|pics|frames|files?|"
    r"samples?|splits?|lists?|labels?|labell?ed|annotations?|annos?|anns?|meta(data)?|info|"
    r"inputs?|ground|truth|gt|dir|folder|parts?|batch|folds?|classes|ids?|names?|coco|voc|yolo|"
    r"json|csv|txt|xmls?|jpe?g|png|raw|clean|final|full|all|new|old|small|mini|public|private|"
    r"resized|cropped|aug(mented)?|v|x|[ab]"
)
_SPLIT_WORD = re.compile(
    r"((?P<train>train(ing|val)?)|(?P<val>val(id(ation)?)?|dev|eval(uation)?)|(?P<test>test(ing)?))"
    rf"({_GENERIC_WORD})?"
)
_SPLITS: tuple[Side, ...] = ("train", "val", "test")
_ANNOTATION_SUFFIXES = (".xml", ".txt", ".json", ".yaml", ".yml", ".names", ".labels")
_COMPANION = r"masks?|seg(mentations?)?|gt|ground[ _-]?truths?|labels?|thumb(nail)?s?|previews?"
_COMPANION_DIRECTORY = re.compile(rf"_*({_COMPANION}|annotations?|segmentation\w+)")
_COMPANION_STEM = re.compile(rf"(?P<a>.+?)[ _.-]({_COMPANION})([ _.-]?\d+)?|thumb[ _-](?P<b>.+)")
_IMAGE_DIRECTORY = re.compile(r"(jpeg)?(images?|imgs?)|pictures|photos")


@functools.lru_cache(maxsize=4096)
def _parse_split_name(name: str) -> tuple[Side | None, tuple[str, ...], tuple[str, ...]]:
    """Return the one split that `name` mentions, and the non-generic words before and after it."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    joined = " ".join(words).replace("train val", "trainval").replace("test dev", "test")
    words = [word for word in joined.split() if not re.fullmatch(_GENERIC_WORD, word)]
    mentions = {
        split: index
        for index, word in enumerate(words)
        if (match := _SPLIT_WORD.fullmatch(word))
        for split in _SPLITS
        if match[split]
    }
    if len(mentions) != 1:
        return None, (), ()
    ((split, index),) = mentions.items()
    return split, tuple(words[:index]), tuple(words[index + 1 :])


def side_of(name: str) -> Side | None:
    """Return the split that a name such as "Training", "val2017" or "seg_test" denotes.

    "test tube", "test_track" and "bullet train" denote none.
    """
    split, prefix, suffix = _parse_split_name(name)
    return None if suffix or (prefix and " " in name) else split


def find_mentioned_split(name: str) -> Side | None:
    """Return the split that a word of `name` denotes, whatever its other words are."""
    return _parse_split_name(name)[0]


def find_split_names(names: Iterable[str]) -> dict[str, Side]:
    """Map each of several related names that denotes a split to that split.

    A name with other words counts only with evidence from the rest: "seg_test" does beside
    "seg_train" or "train", and "crash_test" does not beside "parked".
    """
    parsed = {name: _parse_split_name(name) for name in set(names)}
    splits_by_affix = defaultdict(set)
    for split, prefix, suffix in parsed.values():
        if split:
            splits_by_affix[prefix, suffix].add(split)
    splits = set(map(side_of, parsed))
    has_train = ("train", (), ()) in parsed.values()
    are_all_splits = None not in splits and len(splits) > 1
    return {
        name: split
        for name, (split, prefix, suffix) in parsed.items()
        if split
        if are_all_splits
        or not (prefix or suffix)
        or len(splits_by_affix[prefix, suffix]) > 1
        or (has_train and split != "train" and " " not in name)
    }


def side_among(names: Iterable[str]) -> Side | None:
    """Return the split of the first of `names` that denotes one by `side_of`, or else None."""
    return next(filter(None, map(side_of, names)), None)


def is_folder_of_pictures(name: str) -> bool:
    """Return whether `name` is a generic image directory name, such as "images" or "photos"."""
    return bool(_IMAGE_DIRECTORY.fullmatch(name.casefold()))


def find_pictures(root: Path, findings: ScanLog) -> list[str]:
    """List the images under `root`, as `scan_directory` does, and report the other files.

    XML, text, JSON and YAML files are not reported: the caller may read them as annotations.

    Args:
        root: The directory to search.
        findings: A log that records the skipped files.

    Returns:
        The images' POSIX paths, relative to `root`.

    Raises:
        InputError: A directory cannot be read, or an image's path is not valid UTF-8.
    """
    images, others = scan_directory(root, findings)
    unused = [name for name in others if not name.lower().endswith(_ANNOTATION_SUFFIXES)]
    report_unused_files(unused, findings)
    return images


def has_image_suffix(path: str) -> bool:
    """Return whether `path` ends in the suffix of a supported image format."""
    return posixpath.splitext(path)[1].lower() in SUFFIXES


def report_unused_files(names: Sequence[str], findings: ScanLog) -> None:
    """Record the unused non-image files `names` in `findings`, as one note with their suffixes."""
    counts = Counter(posixpath.splitext(name)[1].lower() or "no suffix" for name in names)
    suffixes = format_truncated_list([suffix for suffix, _ in counts.most_common()], 8)
    for name in names:
        findings.add(
            f"files left out, as they are not images or readable label lists ({suffixes})", name
        )


def scan_directory(root: Path, findings: ScanLog) -> tuple[list[str], list[str]]:
    """List the files under `root` recursively, except hidden files, masks and thumbnails.

    Args:
        root: The directory to search.
        findings: A log that records the skipped files.

    Returns:
        The images and the other files, as POSIX paths relative to `root`.

    Raises:
        InputError: A directory cannot be read, or an image's path is not valid UTF-8 and so cannot
            be saved as a sample id.
    """
    start = len(root.as_posix().rstrip("/")) + 1 if root != Path() else 0
    images, others = list[str](), list[str]()
    for file in find_files(root, None, findings):
        (images if has_image_suffix(file.name) else others).append(file.as_posix()[start:])
    if invalid := [escaped for path in images if (escaped := escape_undecodable(path)) != path]:
        raise InputError(
            f"these paths in {root} are not valid UTF-8; rename them: "
            f"{format_truncated_list(invalid)}"
        )
    return _remove_companions(root, images, findings), others


def _remove_companions(root: Path, names: Sequence[str], scan_log: ScanLog) -> list[str]:
    """Return `names` without the masks and thumbnails that accompany another image."""
    stems = Counter(map(_get_stem, names))
    directories = {directory for stem in stems for directory in stem.split("/")[:-1]}
    image_directories = set(filter(is_folder_of_pictures, directories))
    images = []
    for name in names:
        stem = _get_stem(name)
        has_original = any(
            original in stems for original in _generate_original_stems(stem, image_directories)
        )
        if has_original or (stems[stem] > 1 and _is_probable_mask(root / name)):
            scan_log.add("masks and thumbnails left out", name)
        else:
            images.append(name)
    return images


def _get_stem(name: str) -> str:
    return posixpath.splitext(name)[0].casefold()


def _is_probable_mask(file: Path) -> bool:
    """Return whether `file`, which shares its stem with another, is lossless and has few levels."""
    with contextlib.suppress(InputError), open_picture(file) as image:
        if image.format != "JPEG" and image.mode in ("1", "L", "P", "RGB", "RGBA"):
            counts = sorted(image.convert("L").histogram())
            return sum(counts[-8:]) > 0.9 * sum(counts)
    return False


def _generate_original_stems(stem: str, image_directories: Set[str]) -> Iterator[str]:
    """Yield the stems of the images for which `stem` could be a mask or a thumbnail.

    The caller must check that one exists: a name alone is no evidence, as "mask" can be a class.
    """
    *directories, name = stem.split("/")
    names = [name]
    if match := _COMPANION_STEM.fullmatch(name):
        names.append(match["a"] or match["b"])
        yield "/".join([*directories, names[1]])
    for depth, directory in enumerate(directories):
        if _COMPANION_DIRECTORY.fullmatch(directory):
            for replacement in ([], *([image_directory] for image_directory in image_directories)):
                parents = [*directories[:depth], *replacement, *directories[depth + 1 :]]
                yield from ("/".join([*parents, original]) for original in names)


def make_path_key(path: str) -> str:
    """Normalize a path's separators, letter case and Unicode normal form, for comparison."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")).casefold())


class PictureIndex:
    """An index of image files that resolves the paths in a list or an annotation."""

    def __init__(self, root: Path, pictures: Iterable[str]) -> None:
        """Index `pictures`, which are the images' POSIX paths relative to the directory `root`."""
        self._root, self._images = root, set(pictures)
        self._root_parts = make_path_key(os.path.abspath(root)).split("/")
        self._by_name: dict[str, dict[str, list[str]]] = defaultdict(dict)
        """File name, with and without its suffix -> directory -> images."""
        directories = set()
        for image in sorted(self._images):
            directory, name = posixpath.split(make_path_key(image))
            directories.add(directory)
            for spelling in {name, posixpath.splitext(name)[0]}:
                self._by_name[spelling].setdefault(directory, []).append(image)
        parts = [directory.split("/") for directory in directories]
        self._wrapper_depth = len(posixpath.commonprefix(parts))
        self._directories = {"/".join(p[: n + 1]) for p in parts for n in range(len(p))} - {""}
        self._prefixes: dict[Path, str] = {}

    def find(self, written: str, beside: Path) -> list[str]:
        """Resolve a listed path to the indexed images that it denotes.

        The path may lack leading directories or its suffix, or start with another machine's
        directories. Separators, letter case and Unicode normal form are ignored. A path never
        matches an image in a directory that contradicts it.

        Args:
            written: The path as it is listed: absolute, or relative to `beside` or to the root.
            beside: The directory of the file that lists the path.

        Returns:
            The matching images, relative to the root: several only if they match equally well.
        """
        path = posixpath.normpath(written.replace("\\", "/"))
        if beside not in self._prefixes:
            self._prefixes[beside] = Path(os.path.relpath(beside, self._root)).as_posix()
        prefix = self._prefixes[beside]
        is_absolute = bool(re.match(r"/|[a-zA-Z]+:/", path))
        nearby = posixpath.normpath(posixpath.join(prefix, path))
        if nearby.startswith(("/", "../")):
            nearby = posixpath.relpath(self._root / nearby, self._root)
        # A bare name in a directory that has images means one of those.
        is_local = make_path_key(prefix) in self._directories
        exact_paths = [nearby] if is_local and "/" not in path else [nearby, path]
        if exact := [name for name in exact_paths if name in self._images]:
            return exact[:1]
        candidates = self._by_name.get(make_path_key(posixpath.basename(path)), {})
        directories = [posixpath.dirname(make_path_key(name)) for name in exact_paths]
        for directory in directories:
            if directory in candidates:
                return list(candidates[directory])

        parts = make_path_key(path).split("/")[:-1]
        scopes = [d for d in directories if parts and d in self._directories]
        is_outside = path.startswith("../") and nearby.startswith("../")
        if is_outside and (beside / path).parent.is_dir():
            return []
        by_score: dict[int, list[str]] = defaultdict(list)
        for directory, images in candidates.items():
            is_nearby = not is_local or f"{directory}/".startswith(f"{make_path_key(prefix)}/")
            if scopes and not f"{directory}/".startswith(tuple(f"{scope}/" for scope in scopes)):
                continue
            if (
                score := self._score_directory(parts, directory, is_absolute, is_nearby)
            ) is not None:
                by_score[score] += images
        return sorted(by_score[max(by_score)]) if by_score else []

    def _score_directory(
        self, written: list[str], directory: str, is_absolute: bool, is_nearby: bool
    ) -> int | None:
        """Count the trailing directories that both paths share. Return None if they conflict."""
        relative = directory.split("/") if directory else []
        actual = [*self._root_parts, *relative]
        shared = len(posixpath.commonprefix([actual[::-1], written[::-1]]))
        if shared > len(relative):
            return shared
        if shared == len(written):
            return shared if is_nearby or shared == len(relative) > 0 else None
        # The paths diverge here. The written directory must not be another one in the data.
        parent = relative[: len(relative) - shared]
        sibling = "/".join([*parent, written[-shared - 1]])
        if sibling in self._directories and [sibling] != relative[:1]:
            return None
        is_moved = is_absolute and shared > 0 and len(parent) <= self._wrapper_depth
        return shared if is_moved or not parent else None
