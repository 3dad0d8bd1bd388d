"""Scores a classifier's reference samples as if their groups had not been fitted."""

import copy

import torch
from torch import Tensor

from cilcore.components.interfaces import AnalyticSolver
from cilcore.engine.model import Model
from cilcore.engine.reference_set import GroupedRows

REFIT_FOLD_COUNT = 10


def get_solver_rows(model: Model, solver: AnalyticSolver) -> tuple[GroupedRows, Tensor]:
    """Return `ReferenceSet.get_rows` as inputs of `solver`, on its device."""
    (features, labels, groups), is_complete = model.confidence.get_rows()
    inputs = model.solver_inputs(solver, features.to(model.device)).detach()
    rows = GroupedRows(inputs, labels.to(inputs.device), groups.to(inputs.device))
    return rows, is_complete.to(inputs.device)


@torch.no_grad()
def compute_holdout_scores(model: Model, solver: AnalyticSolver) -> tuple[Tensor, Tensor, Tensor]:
    """Return leave-group-out scores [N, C] of the reference samples, with labels and groups [N].

    Holding out a class's only group removes the class, which says nothing about the confidence
    in its predictions. Such classes are omitted. If that is every class, the scores are all wrong,
    which calibrates the confidence to chance.
    """
    rows, is_complete = get_solver_rows(model, solver)
    complete = rows.select(is_complete)
    if len(complete.groups.unique()) == len(complete.groups):
        scores = solver.left_out(complete.features, complete.labels)
    elif "leave-group-out" in solver.provides:
        scores = solver.score_held_out_groups(*complete)
    else:
        scores = _score_by_refitting(solver, rows, len(model.classes))[is_complete]

    # Peers come last. They are not a uniform sample, so their scores are dropped.
    reference_count = int(model.confidence.is_complete.sum())
    scores, labels, groups = (t[:reference_count] for t in (scores, *complete[1:]))
    group_counts = torch.stack([rows.labels, rows.groups]).unique(dim=1)[0].bincount()
    is_informative = group_counts[labels] > 1
    if not is_informative.any():
        return -solver(complete.features[:reference_count]), labels, groups
    return scores[is_informative], labels[is_informative], groups[is_informative]


def _score_by_refitting(solver: AnalyticSolver, rows: GroupedRows, class_count: int) -> Tensor:
    """Return [N, C] held-out scores for a solver that can hold out only single samples.

    Groups of several samples are cross-validated with a copy that is fitted on `rows` alone.
    """
    features, labels, groups = rows
    scores, holdout_solver = solver.left_out(features, labels).clone(), copy.deepcopy(solver)
    # Rows are ordered by class, so each class's groups are spread over the folds.
    ranks = {group: rank for rank, group in enumerate(dict.fromkeys(groups.tolist()))}
    group_ranks = groups.new_tensor([ranks[group] for group in groups.tolist()])
    has_peers = group_ranks.bincount()[group_ranks] > 1
    for fold in range(REFIT_FOLD_COUNT):
        is_held_out = has_peers & (group_ranks % REFIT_FOLD_COUNT == fold)
        if not is_held_out.any():
            continue
        # `fit` may need a sample of every class. A class with no other stays, and scores lowest.
        is_absent = labels[~is_held_out].bincount(minlength=class_count) == 0
        is_fitted = ~is_held_out | is_absent[labels]
        holdout_solver.reset()
        holdout_solver.fit(features[is_fitted], labels[is_fitted], class_count)
        fold_scores = holdout_solver(features[is_held_out])
        scores[is_held_out] = fold_scores.where(~is_absent, fold_scores.amin(dim=1, keepdim=True))
    return scores
