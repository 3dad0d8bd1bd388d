import numpy as np
import pytest
import torch

from cilcore.numerics import add_gram, gram_of, solve_ridge


@pytest.mark.parametrize("shape", [(0, 3), (5, 512), (1030, 1100)])
def test_blocked_gram_matches_numpy(shape):
    rows = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    expected = rows.astype(float).T @ rows.astype(float)
    doubled_gram = add_gram(gram_of(torch.tensor(rows)), torch.tensor(rows))
    np.testing.assert_allclose(doubled_gram, 2 * expected, atol=1e-9)


@pytest.mark.parametrize("ridge", [0, 1e-300, 0.5])
def test_solve_ridge_matches_pinv_and_preserves_gram(ridge):
    rows = np.random.default_rng(0).normal(size=(4, 9))
    gram, right_side = torch.tensor(rows.T @ rows), rows.T[:, :2]
    expected = np.linalg.pinv(rows.T @ rows + ridge * np.eye(9), 1e-12) @ right_side
    np.testing.assert_allclose(
        solve_ridge(gram, torch.tensor(right_side), ridge), expected, atol=1e-9
    )
    assert np.array_equal(gram, rows.T @ rows)
