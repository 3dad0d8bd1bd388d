"""Calibration and familiarity hold out whole groups."""

import copy

import attrs
import numpy as np
import pytest
import torch

import cilcore
from cilcore import Example, Task
from cilcore.engine.confidence import SHRINKAGE, Confidence
from cilcore.engine.holdout_scores import compute_holdout_scores
from cilcore.engine.reference_set import ReferenceSet
from cilcore.evaluation.calibration import learn_and_calibrate
from cilcore.storage.model_store import ModelOrigin, load_learner, save_learner
from cilcore_etf.sai import Sai
from cilcore_lda.solver import Lda
from cilcore_prototypes.nearest_mean import NearestMean
from cilcore_rplda.solver import RpLda
from support import CPU, RecordingPlugin


class SingleSampleSolver(Sai):
    """A plugin that implements `left_out` only."""

    provides = frozenset({"leave-one-out"})
    score_held_out_groups = cilcore.AnalyticSolver.score_held_out_groups


REGISTRY = cilcore.Registry([RecordingPlugin(solver_single=SingleSampleSolver)])


def create_task(classes, count, *, copies=1, contrast=0.0, start=0):
    """Return noise images, each `copies` times in a group. With contrast=0, labels are random."""
    examples = []
    for label in classes:
        pattern = np.random.default_rng(ord(label)).normal(size=(3, 8, 8))
        for index in range(start, start + count):
            rng, group = np.random.default_rng([ord(label), index]), f"{label}/{index}"
            source = 0.5 + contrast * pattern + rng.normal(0, 0.1, (3, 8, 8))
            for name in (f"{group}-{number}" for number in range(copies)):
                image = torch.tensor(source + rng.normal(0, 0.002, (3, 8, 8))).float()
                examples.append(Example(name, label, image, group, digest=name))
    return Task(list(classes), examples)


def create_recipe(solver, **options):
    options |= {"projection": 400} if solver in ("rplda", "ranpac") else {}
    overrides = {
        "backbone": {"use": "pixels", "side": 8},
        "view.size": 8,
        "classifier": {"use": solver, "fit_on": "task", **options},
    }
    return cilcore.load_recipe("general", overrides=overrides, registry=REGISTRY)


def create_learner(solver, **options):
    return cilcore.Learner(create_recipe(solver, **options).method, 0, CPU)


@pytest.mark.parametrize(
    "solver",
    [
        Sai(Sai.Options(ridge=0.5), 6),
        Sai(Sai.Options(ridge=0), 6),
        RpLda(RpLda.Options(projection=90, ridges=(3.0,)), 6),
        RpLda(RpLda.Options(projection=90, ridges=(1e-5,)), 6),
        RpLda(RpLda.Options(projection=9, ridges=(3.0,)), 6),
        NearestMean(NearestMean.Options(), 6),
        NearestMean(NearestMean.Options(normalise=True), 6),
        Lda(Lda.Options(shrinkage=1e-6), 6),
    ],
)
def test_held_out_group_scores_equal_refit(solver):
    features = torch.from_numpy(np.random.default_rng(0).normal(size=(45, 6)))
    features[4] = features[1]
    labels = torch.arange(45) % 3
    groups = torch.tensor([7] * 12 + [-3, 5, -3, 5, -3, 5, 2, 9])
    refitted = copy.deepcopy(solver)
    solver.fit(features, labels, 3)
    scores = solver.score_held_out_groups(features[:20], labels[:20], groups)
    for group in groups.unique():
        is_held_out = torch.cat([groups == group, torch.zeros(25).bool()])
        refitted.reset()
        refitted.fit(features[~is_held_out], labels[~is_held_out], 3)
        if isinstance(solver, RpLda):
            refitted.column_scales = solver.column_scales
        expected = refitted(features[is_held_out])
        torch.testing.assert_close(scores[groups == group], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("solver", ["lda", "rplda", "ranpac", "nearest-mean", "sai", "single"])
def test_random_labels_give_chance_confidence(solver, tmp_path):
    recipe = create_recipe(solver)
    learner = cilcore.Learner(recipe.method, 0, CPU)
    learner.learn(create_task("ab", 40, copies=4))  # 160 samples per class exceed the quota.
    origin = ModelOrigin(recipe.to_table(), {"": False})
    save_learner(learner, origin, tmp_path / "model", replaces=None, keep_previous=False)
    learner, *_ = load_learner(tmp_path / "model", CPU, REGISTRY)
    learn_and_calibrate(learner, create_task("c", 40, copies=4))

    model = learner.model
    features = model.embed(create_task("abc", 50, start=100).items)
    assert model.probabilities(features).amax(dim=1).mean() < 0.45
    assert (model.confidence.familiarity(features) < 0.05).float().mean() < 0.2


def test_cross_task_group_is_held_out():
    learner, task = create_learner("sai"), create_task("ab", 20, copies=2)
    learner.learn(Task("ab", task.items[::2]))
    learner.learn(Task("ab", task.items[1::2]))
    scores, labels, groups = compute_holdout_scores(learner.model, learner.model.classifier)
    assert len(groups) == 2 * len(groups.unique()) == 80
    assert (scores.argmax(dim=1) == labels).float().mean() < 0.75


@pytest.mark.parametrize("solver", ["lda", "single"])
def test_calibration_omits_single_group_class(solver):
    learner = create_learner(solver)
    learner.learn(create_task("c", 1, copies=5, contrast=0.1))
    learner.learn(create_task("ab", 30, copies=2, contrast=0.1))
    scores, labels, _ = compute_holdout_scores(learner.model, learner.model.classifier)
    assert labels.bincount().tolist() == [0, 60, 60]
    assert scores.isfinite().all()


@pytest.mark.parametrize("solver", ["lda", "rplda", "nearest-mean", "sai", "single"])
def test_one_group_per_class_gives_chance_confidence(solver):
    learner, task = create_learner(solver), create_task("abc", 1, copies=5)
    learn_and_calibrate(learner, task)
    assert learner.model.probabilities(learner.model.embed(task.items)).max() < 0.45


def test_familiarity_distance_excludes_own_group():
    examples = create_task("ab", 4, copies=3).items
    confidence, features = Confidence(5), np.random.default_rng(0).normal(size=(24, 5))
    confidence.update_rows(
        torch.tensor(features).float(), torch.arange(24) // 12, examples, discard_previous=True
    )
    confidence.fit_familiarity()
    features, expected = confidence.features.double().numpy(), []
    ridge = SHRINKAGE * 24 * features.var(axis=0).sum() * np.eye(5)
    for row, group in zip(features, confidence.groups, strict=True):
        others = features[(confidence.groups != group).numpy()]
        offset = row - others.mean(axis=0)
        distance = offset @ np.linalg.solve(20 * np.cov(others.T) + ridge, offset) + 1 / 21
        expected.append(distance * 21 / 23)
    np.testing.assert_allclose(confidence.known_distances.exp(), expected, rtol=1e-5)


@pytest.mark.parametrize(("group_size", "complete_count"), [(300, 1), (1000, 1), (4, None)])
def test_reference_set_stores_whole_groups_within_budget(group_size, complete_count):
    examples = [Example(str(i), "a", None, f"g{i // group_size}", str(i)) for i in range(3000)]
    reference = ReferenceSet(1)
    reference.update_rows(
        torch.arange(3000.0)[:, None], torch.zeros(3000).long(), examples, discard_previous=True
    )
    rows, is_complete = reference.get_rows()
    sizes = rows.groups[is_complete].unique(return_counts=True)[1]
    assert len(reference.labels) == 100
    assert sizes.tolist() == [group_size] * (complete_count or len(reference.groups.unique()))


def test_reference_set_is_independent_of_task_order():
    examples = [Example(str(i), "a", None, digest=str(i)) for i in range(2000)]
    features, labels, samples = torch.arange(2000.0)[:, None], torch.zeros(2000).long(), []
    for slices in ([slice(2000)], [slice(1500, 2000), slice(1500)]):
        reference = ReferenceSet(1)
        for rows in slices:
            reference.update_rows(
                features[rows], labels[rows], examples[rows], discard_previous=False
            )
        samples.append(reference.features)
    assert torch.equal(*samples)
    assert 10 < (samples[0] >= 1500).sum() < 40


def test_retuned_ridge_is_independent_of_task_order():
    tasks = [create_task("ab", 3, contrast=0.2), create_task("cde", 130, contrast=0.01)]
    features, scores = create_task("abcde", 4, contrast=0.01, start=500).items, []
    for order in (tasks, tasks[::-1]):
        learner = create_learner("rplda")
        for task in order:
            learner.learn(task)
        model = learner.model
        scores.append(model.scores(model.embed(features))[:, np.argsort(model.classes)])
    torch.testing.assert_close(*scores, atol=1e-6, rtol=1e-6)


def test_retuned_ridge_ignores_duplicates():
    task, ridges = create_task("ab", 40, copies=4), []
    ungrouped = Task(task.classes, [attrs.evolve(example, group=None) for example in task.items])
    for variant in (task, ungrouped):
        learner = create_learner("rplda")
        learner.learn(variant)
        ridges.append(learner.model.classifier.ridge.item())
    assert ridges[0] >= 100 * ridges[1]
