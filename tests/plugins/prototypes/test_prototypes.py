import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, mahalanobis, pdist
from scipy.special import log_softmax, softmax

from cilcore import Batch, Features
from cilcore_prototypes.fecam import Fecam
from cilcore_prototypes.nearest_mean import NearestMean
from support import make_tiny_learner

RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(1, 1, (21, 5)), np.arange(21) % 3
QUERIES = RNG.normal(1, 1, (4, 5))


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def fit_incrementally_and_score(solver):
    for rows in (slice(2), slice(2, 21)):
        solver.fit(torch.tensor(FEATURES[rows]), torch.tensor(LABELS[rows]), 1 + LABELS[rows].max())
    return solver(torch.tensor(QUERIES))


@pytest.mark.parametrize("normalise", [False, True])
def test_nearest_mean_scores_and_leave_one_out(normalise):
    solver = NearestMean(NearestMean.Options(normalise=normalise), 5)
    rows = normalize_rows(FEATURES) if normalise else FEATURES

    def compute_expected_scores(queries, mask):
        return 1 - cdist(
            queries, [rows[mask & (label == LABELS)].mean(0) for label in range(3)], "cosine"
        )

    np.testing.assert_allclose(
        fit_incrementally_and_score(solver), compute_expected_scores(QUERIES, True)
    )
    leave_one_out_scores = [
        compute_expected_scores(FEATURES[[index]], np.arange(21) != index)[0] for index in range(21)
    ]
    np.testing.assert_allclose(
        solver.left_out(torch.tensor(FEATURES), torch.tensor(LABELS)), leave_one_out_scores
    )


def test_fecam_matches_mahalanobis_distance():
    actual = fit_incrementally_and_score(Fecam(Fecam.Options(on_diagonal=2, off_diagonal=0.5), 5))
    for label in range(3):
        rows, eye = normalize_rows(FEATURES[label == LABELS]), np.eye(5)
        covariance = np.cov(rows.T)
        covariance += 2 * covariance[eye == 1].mean() * eye + 0.5 * covariance[eye == 0].mean() * (
            1 - eye
        )
        inverse = np.linalg.inv(covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2)))
        expected = [
            -(mahalanobis(query, rows.mean(0), inverse) ** 2) for query in normalize_rows(QUERIES)
        ]
        np.testing.assert_allclose(actual[:, label], expected)


def test_soft_triple_matches_reference_value():
    overrides = {"head": {"use": "soft-triple", "centres": 4}, "loss__use": "soft-triple"}
    learner = make_tiny_learner("er", backbone={"use": "pixels", "side": 2}, **overrides)
    learner.add_task("abc")
    model, rows, labels = learner.model, RNG.normal(size=(6, 12)), LABELS[:6]
    centers = normalize_rows(model.head.centres.detach().numpy())
    similarities = np.stack(
        [normalize_rows(rows) @ class_centers.T for class_centers in centers], axis=1
    )
    relaxed = (softmax(similarities / 0.1, axis=2) * similarities).sum(axis=2)
    cross_entropy = -log_softmax(20 * (relaxed - 0.01 * np.eye(3)[labels]), axis=1)[
        range(6), labels
    ].mean()
    regularizer = sum(pdist(class_centers).sum() for class_centers in centers) / (3 * 4 * 3)
    outputs = model.head(Features(torch.tensor(rows).float()))
    actual = learner.trainers[0].losses[0](Batch(None, torch.tensor(labels), None), outputs, model)
    assert actual.item() == pytest.approx(cross_entropy + 0.2 * regularizer, rel=1e-4)
