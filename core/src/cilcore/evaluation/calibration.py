"""Calibrates confidence on held-out scores, while the final model trains on every sample."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from cilcore.data.folds import assign_folds
from cilcore.engine.checkpoints import CheckpointManager
from cilcore.engine.epoch_record import EvaluateEpoch
from cilcore.engine.holdout_scores import compute_holdout_scores
from cilcore.engine.learner import Learner
from cilcore.engine.reference_set import compute_group_keys, hash_contents, select_reference_indices
from cilcore.events import Emit, Event, Progress
from cilcore.randomness import seeded
from cilcore.structures import Example, Task

FOLD_COUNT = 5


def learn_and_calibrate(
    learner: Learner,
    task: Task[Example],
    checkpoints: CheckpointManager | None = None,
    evaluate_epoch: EvaluateEpoch | None = None,
) -> None:
    """Learn `task`, then fit the confidence and familiarity if the recipe sets `calibrate`.

    The held-out scores come from leave-one-out if the classifier provides it, and otherwise from
    a copy of the learner that is trained without one fold.
    """
    if not learner.method.calibrate:
        learner.learn(task, checkpoints, evaluate_epoch)
        return
    model, pool = learner.model, [*task.items, *learner.memory]
    solver, confidence = model.classifier, model.confidence
    if solver and "leave-one-out" in solver.provides:
        learner.learn(task, checkpoints, evaluate_epoch)
        with seeded(learner.seed, "calibration", len(model.tasks)):
            confidence.calibrate(*compute_holdout_scores(model, solver))
    else:
        holdout_learner = learner.copy(_make_calibration_emitter(learner.emit))
        learner.learn(task, checkpoints, evaluate_epoch)
        confidence.calibrate(*_score_holdout_fold(holdout_learner, task))
    if not solver:
        indices = select_reference_indices(model.labels(pool), hash_contents(pool))
        references = [pool[index] for index in indices.tolist()]
        confidence.update_rows(
            model.embed(references), model.labels(references), references, discard_previous=True
        )
    # A class without reference samples would always be rejected as unknown.
    if len(confidence.labels.unique()) == len(model.classes):
        confidence.fit_familiarity()


def _score_holdout_fold(
    holdout_learner: Learner, task: Task[Example]
) -> tuple[Tensor, Tensor, Tensor]:
    """Train `holdout_learner` without one fold of the task and memory, and score that fold.

    Returns:
        The fold's scores [N, C], labels [N] and group keys [N].
    """
    pool = [*task.items, *holdout_learner.memory]
    # Subjects are keyed by content, so that the folds do not depend on the directory layout.
    subject_keys = {example.subject: example.digest or example.id for example in pool}
    regrouped = [attrs.evolve(example, group=subject_keys[example.subject]) for example in pool]
    fold_by_subject = assign_folds(regrouped, FOLD_COUNT, holdout_learner.seed)
    holdout_set = {
        example for example in pool if fold_by_subject[subject_keys[example.subject]] == 0
    }

    def exclude_holdout(examples: Sequence[Example]) -> list[Example]:
        return [example for example in examples if example not in holdout_set]

    if not holdout_set or not exclude_holdout(task.items):
        return torch.zeros(0), torch.zeros(0), torch.zeros(0)
    holdout_learner.memory = exclude_holdout(holdout_learner.memory)
    holdout_learner.learn(Task(task.classes, exclude_holdout(task.items)))
    model, holdout = holdout_learner.model, [example for example in pool if example in holdout_set]
    return model.scores(model.embed(holdout)), model.labels(holdout), compute_group_keys(holdout)


def _make_calibration_emitter(emit: Emit) -> Emit:
    """Wrap `emit` to forward only Progress events, so that plugins see no holdout epochs."""

    def forward_progress(event: Event) -> None:
        if isinstance(event, Progress):
            emit(Progress(f"{event.work}, to calibrate", event.done, event.total))

    return forward_progress
