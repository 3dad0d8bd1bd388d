import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

import cilcore
from cilcore.engine.confidence import SHRINKAGE, Confidence
from cilcore.evaluation.metrics import compute_calibration_error
from cilcore_etf.sai import Sai
from cilcore_rplda.solver import RpLda
from support import are_tensors_equal, parametrize_methods, read_saved_tensors, train_tiny_model


def sample_normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


@pytest.mark.parametrize(
    "solver",
    [
        Sai(Sai.Options(ridge=0.5), 6),
        RpLda(RpLda.Options(projection=40, ridges=(3.0,)), 6),
        RpLda(RpLda.Options(projection=9, ridges=(3.0,)), 6),
    ],
)
def test_leave_one_out_scores_equal_refit(solver):
    features, labels = sample_normal(15, 6), torch.arange(15) % 3
    solver.fit(features, labels, 3)
    is_projected = isinstance(solver, RpLda)
    rows = (solver.project_features(features).double() if is_projected else features).numpy()
    ridge, expected = 3.0 if is_projected else 0.5, []
    for index in range(15):
        x, y = np.delete(rows, index, 0), np.delete(np.eye(3)[labels], index, 0)
        expected.append(
            rows[index] @ np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y)
        )
    scales = solver.column_scales.numpy() if is_projected else 1
    np.testing.assert_allclose(solver.left_out(features, labels), scales * expected, atol=1e-9)


def test_temperature_minimizes_log_loss():
    logits = 2 * sample_normal(6000, 4)
    probabilities = logits.softmax(dim=1).numpy()
    labels = (probabilities.cumsum(axis=1) < np.random.default_rng(0).random((6000, 1))).sum(axis=1)
    confidence = Confidence(1)
    confidence.calibrate(10 * logits, torch.from_numpy(labels))

    def compute_log_loss(factor):
        losses = -log_softmax(factor * 10 * logits.numpy(), axis=1)[np.arange(6000), labels]
        return np.mean([losses[labels == label].mean() for label in range(4)])

    expected = minimize_scalar(compute_log_loss, bounds=(0.01, 1)).x
    assert confidence.sharpness.item() == pytest.approx(expected, rel=0.005)
    np.testing.assert_allclose(confidence.probabilities(10 * logits), probabilities, atol=0.02)


def test_platt_correction_bounds_confidence():
    labels, confidence = torch.arange(10) % 2, Confidence(1)
    confidence.calibrate(scores := torch.eye(2).double()[labels], labels)
    assert confidence.probabilities(scores).max() == pytest.approx(1 - 1 / 24)


def test_calibration_error_matches_formula():
    # Two bins: 4 samples with confidence 0.9 and accuracy 0.5, and 1 with 0.4 and 1.0.
    error = compute_calibration_error([0.9] * 4 + [0.4], [True, True, False, False, True])
    assert error == pytest.approx(100 * (4 * 0.4 + 0.6) / 5)


@pytest.mark.parametrize("feature_dim", [4, 40])
def test_reference_distances_are_leave_one_out(feature_dim):
    confidence = Confidence(feature_dim)
    confidence.update_rows(
        sample_normal(12, feature_dim).float(), torch.arange(12) % 2, discard_previous=True
    )
    confidence.fit_familiarity()
    features, expected = confidence.features.double().numpy(), []
    ridge = SHRINKAGE * 12 * features.var(axis=0).sum() * np.eye(feature_dim)
    for index in range(12):
        others = np.delete(features, index, 0)
        offset = features[index] - others.mean(axis=0)
        expected.append(offset @ np.linalg.solve(10 * np.cov(others.T) + ridge, offset) + 1 / 11)
    np.testing.assert_allclose(confidence.known_distances.exp(), expected, rtol=1e-5)


def test_in_distribution_familiarity_is_uniform():
    confidence, features = Confidence(30), sample_normal(2400, 30)
    confidence.update_rows(features[:400].float(), torch.arange(400) % 4, discard_previous=True)
    confidence.fit_familiarity()
    levels = torch.tensor([0.05, 0.5, 0.95]).double()
    quantiles = confidence.familiarity(features[400:]).quantile(levels)
    torch.testing.assert_close(quantiles, levels, atol=0.03, rtol=0)
    outlier_scores = confidence.familiarity(features[:1] * torch.tensor([[2.0], [3.0]]))
    assert 0 < outlier_scores[1] < outlier_scores[0] < 0.01


@parametrize_methods
def test_calibration_does_not_change_weights(method):
    calibrated, uncalibrated = (
        read_saved_tensors(train_tiny_model(method, calibrate=c).parent) for c in (True, False)
    )
    assert len(calibrated["confidence.sharpness"]) > len(uncalibrated["confidence.sharpness"])
    fitted = [
        {k: t for k, t in s.items() if "confidence" not in k} for s in (calibrated, uncalibrated)
    ]
    assert are_tensors_equal(*fitted)


def test_unknown_requires_reference_samples():
    model = cilcore.load(train_tiny_model("er", buffer=None))
    with pytest.raises(cilcore.InputError, match="cannot answer 'unknown'"):
        model.predict("known/test", unknown=0.05)
