"""Stratified group k-fold assignment for cross-validation."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from cilcore.randomness import seeded, shuffled
from cilcore.structures import Example, Sample

NEVER_TESTED = -1


def assign_folds(
    samples: Sequence[Sample] | Sequence[Example], folds: int, seed: int
) -> dict[str, int]:
    """Assign each group (`sample.subject`) to a fold, balancing every class across the folds.

    Whichever fold is tested, every class keeps some training data. Fold 0, the default test set,
    contains every class for which that is possible.

    Args:
        samples: The labelled samples.
        folds: The number of folds.
        seed: Sets the order in which groups are assigned.

    Returns:
        For each group, a fold index in [0, folds), or `NEVER_TESTED` if it must stay in training.
    """
    counts_by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        counts_by_group[sample.subject][sample.label] += 1
    groups_by_label: dict[str, list[str]] = defaultdict(list)
    with seeded(seed, "split"):
        order = shuffled(sorted(counts_by_group))
    for group in order:
        for label in sorted(counts_by_group[group]):
            groups_by_label[label].append(group)
    class_sizes = Counter(sample.label for sample in samples)
    rarest_first = sorted(groups_by_label, key=lambda label: (len(groups_by_label[label]), label))

    fold_by_group: dict[str, int] = {}
    counts_by_fold = [Counter[str]() for _ in range(folds)]
    fold_sizes = [0] * folds
    for group in dict.fromkeys(group for label in rarest_first for group in groups_by_label[label]):
        label_counts = sorted(counts_by_group[group].items())
        if any(len(groups_by_label[label]) == 1 for label, _ in label_counts):
            fold_by_group[group] = NEVER_TESTED
            continue
        # Choose the fold where this group adds least to the sum of squared class fractions.
        costs = [
            sum(count * counts[label] / class_sizes[label] ** 2 for label, count in label_counts)
            for counts in counts_by_fold
        ]
        fold_by_group[group] = best_fold = min(
            range(folds), key=lambda fold: (costs[fold], fold_sizes[fold])
        )
        counts_by_fold[best_fold].update(counts_by_group[group])
        fold_sizes[best_fold] += counts_by_group[group].total()

    def is_testable(group: str) -> bool:
        return all(
            any(other != group and fold_by_group[other] != 0 for other in groups_by_label[label])
            for label in counts_by_group[group]
        )

    # A class that lies in one fold would have no training data when that fold is tested.
    for label in rarest_first:
        if len({fold_by_group[group] for group in groups_by_label[label]}) == 1:
            fold_by_group[groups_by_label[label][0]] = NEVER_TESTED
    for label in rarest_first:
        if all(fold_by_group[group] != 0 for group in groups_by_label[label]):
            movable = (
                g
                for g in groups_by_label[label]
                if fold_by_group[g] != NEVER_TESTED and is_testable(g)
            )
            if (moved := next(movable, None)) is not None:
                fold_by_group[moved] = 0
    return fold_by_group
