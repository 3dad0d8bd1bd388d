import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from cilcore.engine.state_dict import collect_state_dict, restore_state_dict
from cilcore_lda.solver import Lda

RNG = np.random.default_rng(0)
LABELS = np.repeat([0, 1, 2], [12, 5, 3])
FEATURES = RNG.normal(size=(20, 6)) + 2 * RNG.normal(size=(3, 6))[LABELS]
QUERIES = 2 * RNG.normal(size=(9, 6))


def fit_solver(*row_slices, **options):
    solver = Lda(Lda.Options(**options), 6)
    for rows in row_slices or [slice(None)]:
        classes = max(len(solver.counts), LABELS[rows].max() + 1)
        solver.fit(torch.tensor(FEATURES[rows]), torch.tensor(LABELS[rows]), classes)
    return solver


def score_queries(solver):
    return solver(torch.tensor(QUERIES)).numpy()


def compute_class_means(features, labels):
    return np.stack([features[labels == label].mean(axis=0) for label in range(3)])


def compute_expected_scores(queries, means, covariance, counts, ridge=None):
    ridge = 0.1 * covariance.trace() / 6 if ridge is None else ridge
    offsets, inverse = queries[:, None] - means, np.linalg.inv(covariance + ridge * np.eye(6))
    return -np.einsum("qcd,de,qce->qc", offsets, inverse, offsets) / 2 / (1 + 0.5 / counts)


def test_zero_doubt_matches_sklearn_lda():
    reference = LinearDiscriminantAnalysis(solver="lsqr", priors=np.ones(3) / 3).fit(
        FEATURES, LABELS
    )
    actual_probabilities = fit_solver(doubt=0, shrinkage=1e-6, weigh="classes")(
        torch.tensor(QUERIES)
    ).softmax(dim=1)
    np.testing.assert_allclose(actual_probabilities, reference.predict_proba(QUERIES), atol=1e-4)


def test_incremental_fit_matches_joint_fit():
    means = compute_class_means(FEATURES, LABELS)
    covariance = np.cov((FEATURES - means[LABELS]).T, bias=True)
    expected = compute_expected_scores(QUERIES, means, covariance, np.bincount(LABELS))
    for row_slices in (
        [],
        [slice(17), slice(17, 20)],
        [slice(0, 17, 2), slice(17, 20), slice(1, 17, 2)],
    ):
        np.testing.assert_allclose(score_queries(fit_solver(*row_slices)), expected)


def test_covariance_includes_augmentation_changes():
    sources = np.array([0, 1, 12, 12, 13, 17, 18, 19])
    changes = np.random.default_rng(1).normal(size=(8, 6))
    solver = Lda(Lda.Options(weigh="classes"), 6)
    arrays = (FEATURES, LABELS, FEATURES[sources] + changes, sources)
    features, labels, varied, rows = map(torch.tensor, arrays)
    solver.fit_varied(features, labels, 3, varied, rows)
    covariances = [
        np.cov(FEATURES[label == LABELS].T, bias=True)
        + class_changes.T @ class_changes / len(class_changes)
        for label, class_changes in enumerate(np.split(changes, [2, 5]))
    ]
    means = compute_class_means(FEATURES, LABELS)
    expected = compute_expected_scores(
        QUERIES, means, np.mean(covariances, axis=0), np.bincount(LABELS)
    )
    np.testing.assert_allclose(score_queries(solver), expected)


def test_leave_one_out_matches_refit():
    ridge = 0.1 * np.square(FEATURES - compute_class_means(FEATURES, LABELS)[LABELS]).mean()
    actual = fit_solver().left_out(torch.tensor(FEATURES), torch.tensor(LABELS))
    for index in range(20):
        features, labels = np.delete(FEATURES, index, 0), np.delete(LABELS, index)
        means = compute_class_means(features, labels)
        residuals = features - means[labels]
        covariance, counts = residuals.T @ residuals / 20, np.bincount(labels)
        expected = compute_expected_scores(FEATURES[[index]], means, covariance, counts, ridge)
        np.testing.assert_allclose(actual[index], expected[0])


@pytest.mark.parametrize("samples_per_class", [1, 5])
def test_zero_covariance_gives_finite_correct_scores(samples_per_class):
    solver, labels = Lda(Lda.Options(), 512), torch.arange(2).repeat(samples_per_class)
    features = torch.eye(512).double()[labels]
    solver.fit(features, labels, 2)
    assert torch.equal(solver(features).argmax(dim=1), labels)
    assert solver.left_out(features, labels).isfinite().all()


def test_triangular_state_dict_round_trip():
    solver, restored = fit_solver(), Lda(Lda.Options(), 6)
    state = collect_state_dict({"lda": solver})
    assert sum(tensor.numel() for tensor in state.values()) == 3 + 3 * 6 + 21 + 1
    restore_state_dict({"lda": restored}, state)
    np.testing.assert_array_equal(score_queries(restored), score_queries(solver))
    solver.reset()
    solver.fit(torch.tensor(FEATURES), torch.tensor(LABELS), 3)
    np.testing.assert_allclose(score_queries(solver), score_queries(restored))
