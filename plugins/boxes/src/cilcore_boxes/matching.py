"""Assigns annotations to images. Scanning and prediction both use `match_images`."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

import attrs

from cilcore.errors import format_truncated_list
from cilcore_boxes.directories import (
    Relation,
    count_shared_suffix,
    get_identifying_names,
    get_stem,
    normalize_name,
    relate_directories,
    split_path,
)

NO_IMAGE = "annotations left out, as they have no image"
OTHER_DIRECTORY = "annotations left out, as the image of their name is in an unrelated directory"
SUPERSEDED = "annotations left out, as another annotation matches their image better"
_MAX_RANKED_CANDIDATES = 16

PathReader = Callable[[Path], Sequence[str]]
"""Returns the image paths that an annotation file states. They may be out of date."""


@attrs.frozen
class Reference:
    """The annotation of one image, before that image is known."""

    file: Path
    """The annotation file's absolute path."""
    image_path: str | None = None
    """The image's path, in a file that annotates many. If None, the file's stem names the image."""
    index: int = 0
    """The image's index within such a file."""


@attrs.frozen
class Matches:
    """The result of `match_images`."""

    references: dict[Path, list[Reference]]
    """The best references of each image. Several are equally good."""
    errors: dict[Path, str]
    """A message for each image that ties with another for one annotation."""
    unmatched: dict[Reference, str]
    """The reason why each remaining reference has no image."""


@attrs.frozen(kw_only=True)
class _Candidate:
    image: Path
    directory: Path
    relation: Relation
    is_stated: bool
    """Whether the annotation names this directory, in more than role words."""
    shared_count: int
    """The number of trailing directory names shared with a stated path."""
    has_stated_name: bool
    has_own_stem: bool


class _ImageIndex:
    def __init__(self, images: Iterable[Path]) -> None:
        self._by_stem: dict[str, list[tuple[Path, Path]]] = defaultdict(list)
        self._by_names: dict[tuple[str, frozenset[str]], list[tuple[Path, Path]]]
        self._by_names = defaultdict(list)
        self.parts: dict[Path, tuple[str, ...]] = {}
        names: dict[Path, frozenset[str]] = {}
        for image in images:
            if (directory := image.parent) not in names:
                self.parts[directory] = split_path(directory.as_posix())
                names[directory] = get_identifying_names(self.parts[directory])
            stem = get_stem(image.name)
            self._by_stem[stem].append((image, directory))
            self._by_names[stem, names[directory]].append((image, directory))

    def find_images(self, stem: str, names: frozenset[str]) -> list[tuple[Path, Path]]:
        """Return (image, directory) pairs. If there are many, prefer paths with `names`."""
        images = self._by_stem.get(stem, [])
        if len(images) > _MAX_RANKED_CANDIDATES:  # Ranking them all would take quadratic time.
            return self._by_names.get((stem, names), images)
        return images


def match_images(
    references: Iterable[Reference], images: Iterable[Path], read_paths: PathReader | None = None
) -> Matches:
    """Find the image that each annotation describes.

    File names repeat between directories, so the annotations of one directory are matched together:
    if they belong to images/, one whose image is missing does not take a file from flight2/.

    Args:
        references: The annotations.
        images: The absolute paths of all candidate images.
        read_paths: Called only for a file whose location does not determine the match.
    """
    index, matches = _ImageIndex(images), Matches({}, {}, {})
    groups: dict[tuple[Path, tuple[str, ...]], list[Reference]] = defaultdict(list)
    for reference in references:
        if reference.image_path is None:
            groups[reference.file.parent, ()].append(reference)
        else:
            groups[reference.file, split_path(reference.image_path)[:-1]].append(reference)
    match_qualities: dict[Path, dict[Reference, tuple[bool, int]]] = defaultdict(dict)
    for group in groups.values():
        chosen = _GroupMatcher(group, index, read_paths).choose_images(matches)
        for reference, candidate in chosen.items():
            is_exact = candidate.has_stated_name if reference.image_path else candidate.has_own_stem
            similarity = 2 if candidate.is_stated else candidate.relation.similarity
            match_qualities[candidate.image][reference] = (is_exact, similarity)
    for image, qualities in match_qualities.items():
        best = max(qualities.values())
        matches.references[image] = [r for r, quality in qualities.items() if quality == best]
        matches.unmatched.update({r: SUPERSEDED for r, q in qualities.items() if q != best})
    return matches


class _GroupMatcher:
    """Matches the files of one directory, or one file's entries for one stated directory."""

    def __init__(
        self, references: Sequence[Reference], index: _ImageIndex, read_paths: PathReader | None
    ) -> None:
        first = references[0]
        self._references, self._index, self._read_paths = references, index, read_paths
        self._stated_parts = split_path(first.image_path or "")[:-1]
        self._is_relative = not PureWindowsPath(first.image_path or "").anchor
        self._names = get_identifying_names([*first.file.parent.parts[1:], *self._stated_parts])
        self._relate = functools.cache(
            functools.partial(
                relate_directories,
                first.file.parent,
                file_stem="" if first.image_path is None else first.file.stem,
            )
        )

    def choose_images(self, matches: Matches) -> dict[Reference, _Candidate]:
        """Return each reference's image. Record ties and unmatched references in `matches`."""
        candidates_by_reference, coverage = {}, defaultdict(set)
        for reference in self._references:
            candidates = self._list_candidates(reference)
            if eligible := self._select_eligible(candidates):
                candidates_by_reference[reference] = eligible
                for candidate in eligible:
                    coverage[candidate.directory].add(reference)
            else:
                matches.unmatched[reference] = OTHER_DIRECTORY if candidates else NO_IMAGE

        @functools.cache
        def is_dominated(directory: Path) -> bool:
            covered = coverage[directory]
            return any(
                2 * len(covered) <= len(other) and covered <= other
                for other_directory, other in coverage.items()
                if not self._relate(other_directory).is_derived
            )

        chosen, outranked = {}, set[Path]()
        for reference, candidates in candidates_by_reference.items():
            best = candidates
            if len(candidates) > 1:
                ranks = [
                    _rank_candidate(c, reference, is_dominated(c.directory)) for c in candidates
                ]
                best = [c for c, rank in zip(candidates, ranks, strict=True) if rank == max(ranks)]
                outranked |= {c.directory for c in candidates} - {c.directory for c in best}
            if len(best) == 1:
                chosen[reference] = best[0]
            else:
                paths = format_truncated_list(sorted(str(candidate.image) for candidate in best))
                message = f"{reference.file} could annotate any of {paths}"
                matches.errors.update({candidate.image: message for candidate in best})
        unrelated = self._find_unrelated_directories(chosen) | outranked
        for reference, candidate in list(chosen.items()):
            is_certain = candidate.is_stated or candidate.relation.is_same
            if candidate.directory in unrelated and not is_certain:
                matches.unmatched[reference] = OTHER_DIRECTORY
                del chosen[reference]
        return chosen

    def _find_unrelated_directories(self, chosen: Mapping[Reference, _Candidate]) -> set[Path]:
        """Return the directories with no more matches than the better related ones have."""
        by_similarity = Counter(
            2 if c.is_stated else c.relation.similarity for c in chosen.values()
        )
        unrelated = set()
        for directory, count in Counter(c.directory for c in chosen.values()).items():
            relation = self._relate(directory)
            better = sum(n for level, n in by_similarity.items() if level > relation.similarity)
            if count <= better and not relation.adds_only_split:
                unrelated.add(directory)
        return unrelated

    def _list_candidates(self, reference: Reference) -> list[_Candidate]:
        if reference.image_path is not None:
            path = split_path(reference.image_path) or ("",)
            return self._describe_images(get_stem(path[-1]), [path])
        own_stem = get_stem(reference.file.stem)
        candidates = self._describe_images(own_stem, [])
        if not self._read_paths or (
            len(candidates) == 1 and candidates[0].relation.similarity == 2
        ):
            return candidates
        paths = list(filter(None, map(split_path, self._read_paths(reference.file))))
        candidates = self._describe_images(own_stem, paths)
        # Renaming files leaves the stated name out of date, so the file's own stem wins a tie.
        for stem in dict.fromkeys(get_stem(path[-1]) for path in paths):
            stated = self._describe_images(stem, paths, has_own_stem=False)
            if _get_best_similarity(stated) > _get_best_similarity(candidates):
                candidates = stated
        return candidates

    def _describe_images(
        self, stem: str, paths: Sequence[tuple[str, ...]], *, has_own_stem: bool = True
    ) -> list[_Candidate]:
        candidates = []
        for image, directory in self._index.find_images(stem, self._names):
            parts, relation = self._index.parts[directory], self._relate(directory)
            count = max((count_shared_suffix(path[:-1], parts) for path in paths), default=0)
            stated_names = get_identifying_names(parts[len(parts) - count :])
            candidates.append(
                _Candidate(
                    image=image,
                    directory=directory,
                    relation=relation,
                    is_stated=not stated_names.isdisjoint(relation.extra_names),
                    shared_count=count,
                    has_stated_name=any(path[-1] == normalize_name(image.name) for path in paths),
                    has_own_stem=has_own_stem,
                )
            )
        return candidates

    def _select_eligible(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        eligible = [c for c in candidates if c.is_stated or not c.relation.is_conflicting]
        if not self._stated_parts:
            return eligible
        # A directory in `image_path` must match, unless the images were moved out of it.
        max_shared_count = max((c.shared_count for c in eligible), default=0)
        has_site_name = bool(get_identifying_names(self._stated_parts)) and self._is_relative
        return [
            c
            for c in eligible
            if c.shared_count >= max(max_shared_count, self._required_shared_count)
            and (c.is_stated or c.relation.similarity or not has_site_name)
        ]

    @functools.cached_property
    def _required_shared_count(self) -> int:
        """The longest suffix that the stated path shares with an image directory.

        It is 0 if that suffix has only role words.
        """
        stated = self._stated_parts
        count = max((count_shared_suffix(stated, p) for p in self._index.parts.values()), default=0)
        return count if get_identifying_names(stated[len(stated) - count :]) else 0


def _get_best_similarity(candidates: Sequence[_Candidate]) -> int:
    return max((2 if c.is_stated else c.relation.similarity for c in candidates), default=-1)


def _rank_candidate(
    candidate: _Candidate, reference: Reference, is_dominated: bool
) -> tuple[int, ...]:
    """Return a sort key. A dominated directory matches half or less of what another one does."""
    relation = candidate.relation
    depth = relation.tie_breakers[0]
    return (
        candidate.is_stated or not relation.is_derived,
        relation.is_same,
        candidate.is_stated or relation.is_standard or not is_dominated,
        depth if candidate.is_stated or relation.similarity == 2 else -1,
        candidate.is_stated,
        relation.similarity,
        candidate.shared_count,
        *relation.tie_breakers,
        relation.is_standard,
        candidate.has_stated_name,
        candidate.image.stem == Path(reference.image_path or reference.file).stem,
    )
