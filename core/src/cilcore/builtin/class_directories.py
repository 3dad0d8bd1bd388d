"""Derives labels and splits from the directories that hold the images."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cilcore import InputError, Sample, Side
from cilcore.errors import format_truncated_list
from cilcore.layouts import find_split_names, is_folder_of_pictures, side_of
from cilcore.names import make_alphanumeric_key

Tree = dict[str, list[str]]
"""For each image, the directories above it that are still to be interpreted."""
_NO_LABEL = ("unknown", "unlabeled", "unlabelled")
_AUXILIARY = re.compile(
    r".*(unlabell?ed|pred(ict(ions?)?)?|inference|holdout|extra|samples?|examples?|demo|docs?|"
    r"assets|figures|outputs?|results?|runs|query|unknown|images?|backup)\d*"
)
_VEHICLE = re.compile(
    r"(car|bus|truck|(air|aero)?plane|boat|ship|tram|bike|bicycle|metro|no[nt]?train)(e?s)?"
)
_SHARD = re.compile(r"(?i).*(batch|shard|part|chunk)[\W_]*\d+")
_NORMAL = ("good", "ok", "normal")


def label_by_directory(images: Iterable[str]) -> dict[str, Sample]:
    """Return a sample for each image that is in a class directory, by the image's path.

    Raises:
        InputError: If the directories have a layout in which they are not classes.
    """
    tree = {name: name.split("/")[:-1] for name in images}
    _reject_anomaly_detection(tree)
    return {
        s.id: s
        for s in list(_make_samples(_strip_wrapper_directories(tree))) or _make_samples(tree)
    }


def are_shards(names: Iterable[str]) -> bool:
    """Return whether all directory `names` are like batch1, shard_00 or train: not classes."""
    return all(side_of(name) or _SHARD.fullmatch(name) for name in names)


def _reject_anomaly_detection(tree: Tree) -> None:
    """Reject MVTec AD's layout, in which the defects have no training images."""
    children: dict[tuple[str, Side | None], set[str]] = defaultdict(set)
    for parts in {tuple(parts) for parts in tree.values()}:
        for depth, name in enumerate(parts[:-1]):
            children["/".join(parts[:depth]), side_of(name)].add(parts[depth + 1])
    for (parent, split), names in sorted(children.items(), key=str):
        is_normal_only = (
            split == "train" and len(names) == 1 and make_alphanumeric_key(min(names)) in _NORMAL
        )
        if is_normal_only and (defects := children.get((parent, "test"), set()) - names):
            raise InputError(
                f"{parent or 'the data'} has an anomaly detection layout, like MVTec AD: the "
                f"training split has only {min(names)!r}, so "
                f"{format_truncated_list(sorted(defects))} cannot be learned. To classify the "
                "defects, give its test directory as the data"
            )


def _make_samples(tree: Tree) -> Iterator[Sample]:
    for split, classes in _find_splits(tree):
        if _is_unlabeled(classes, split):
            continue
        inner_splits = {} if split else _find_inner_splits(classes)
        if wrappers := [name for name in classes if re.fullmatch(r"(?i)(jpeg)?images|imgs", name)]:
            raise InputError(
                f"the directory {wrappers[0]!r} is not a class, so its siblings may not be either "
                f"({format_truncated_list(sorted(classes))}). Give the directory that holds only "
                "the classes as the data, or add a list of paths and labels"
            )
        for label, images in classes.items():
            for name, remaining_parts in images.items():
                inner = next(
                    (inner_splits[part] for part in remaining_parts if part in inner_splits), None
                )
                yield Sample(id=name, label=label, picture=name, side=split or inner)


def _find_inner_splits(classes: Mapping[str, Tree]) -> dict[str, Side]:
    """Find the splits of CLASS/SPLIT/image, and reject SOURCE/SPLIT/CLASS/image."""
    paths = {
        (label, *remaining_parts)
        for label, tree in classes.items()
        for remaining_parts in tree.values()
    }
    splits = find_split_names(part for path in paths for part in path[1:])
    subdirectories = defaultdict(set)
    for label, *remaining_parts in paths:
        if len(remaining_parts) > 1 and splits.get(remaining_parts[0]) == "train":
            subdirectories[label].add(remaining_parts[1])
    if len(subdirectories) > 1 and len(shared := set.intersection(*subdirectories.values())) > 1:
        raise InputError(
            f"the classes could be {format_truncated_list(sorted(subdirectories))}, or the "
            f"directories in their splits ({format_truncated_list(sorted(shared))}). Give one of "
            "the former as the data, or add a list of paths and labels"
        )
    return splits


def _find_splits(tree: Tree) -> Sequence[tuple[Side | None, dict[str, Tree]]]:
    """Return the classes of each split, or of the whole tree if its directories are not splits."""
    branches = _group_by_first_directory(tree)
    names = find_split_names(branches)
    splits = [(names[name], _find_classes(branches[name])) for name in branches if name in names]
    with_classes = {split for split, classes in splits if classes}
    train_class_count = max((len(c) for split, c in splits if split == "train"), default=0)
    if len(names) == len(branches):
        is_split = len(splits) > 1 or bool(with_classes)
    elif len(set(names.values())) > 1:
        is_split = train_class_count > 1 or len(with_classes) > 1
    else:
        is_split = train_class_count > 1 and not _is_train_a_class(branches, min(names))
    return splits if is_split else [(None, branches)]


def _is_train_a_class(branches: Mapping[str, Tree], train: str) -> bool:
    """Decide by its siblings whether `train`, which has subdirectories, is a kind of vehicle."""
    if any(_VEHICLE.fullmatch(make_alphanumeric_key(name)) for name in branches):
        return True
    siblings = [
        name
        for name, images in branches.items()
        if name != train and not _AUXILIARY.fullmatch(make_alphanumeric_key(name))
        if 10 * len(images) >= len(branches[train])
    ]
    if len(siblings) == 1:
        raise InputError(
            f"{train!r} could be the training split, or a class beside {siblings[0]!r}. For a "
            f"split, give {train!r} as the data or rename {siblings[0]!r} to test; for a class, "
            "add a list of paths and labels"
        )
    return bool(siblings)


def _find_classes(tree: Tree) -> dict[str, Tree]:
    """Group a split's images by class, below any single directory such as train/ or images/."""
    branches = _group_by_first_directory(tree)
    for name, inner in branches.items():
        if len(branches) == 1 and (side_of(name) or is_folder_of_pictures(name)):
            return _find_classes(inner) or branches
    return branches


def _group_by_first_directory(tree: Tree) -> dict[str, Tree]:
    """Partition `tree` by each image's first directory. Images without one are dropped."""
    branches: dict[str, Tree] = defaultdict(dict)
    for name, directories in tree.items():
        if directories:
            branches[directories[0]][name] = directories[1:]
    return branches


def _strip_wrapper_directories(tree: Tree) -> Tree:
    """Remove the single directories that enclose several others, as in an extracted archive."""
    inner = tree
    while len(branches := _group_by_first_directory(inner)) == 1:
        (inner,) = branches.values()
    return inner if branches else tree


def _is_unlabeled(classes: dict[str, Tree], split: Side | None) -> bool:
    """Return whether a split's only directory is not a class, as with test/images/."""
    if len(classes) != 1:
        return False
    (name,) = classes
    is_held_out = split in ("test", "val")
    return is_folder_of_pictures(name) or (
        is_held_out and (make_alphanumeric_key(name) in _NO_LABEL or bool(side_of(name)))
    )
