import numpy as np
import pytest
import torch

from cilcore.randomness import seeded
from cilcore_rplda.ranpac import RanPac


@pytest.mark.parametrize("projection", [20, 150])
def test_ridge_is_selected_per_task(projection):
    rng, ridges = np.random.default_rng(0), [10.0**power for power in range(-3, 6)]
    with seeded(0):
        solver = RanPac(RanPac.Options(projection=projection, ridges=tuple(ridges)), 8)
    gram, sums, selected_ridges = 0, 0, []

    def solve_dense(gram_matrix, right_side, ridge):
        return np.linalg.solve(gram_matrix + ridge * np.eye(projection), right_side)

    for task, noise in enumerate([0.01, 3.0]):
        labels = 2 * task + np.arange(50) % 2
        features = rng.normal(size=(4, 8))[labels] + noise * rng.normal(size=(50, 8))
        with seeded(task):
            holdout, train = np.split(torch.randperm(50).numpy(), [10])
        with seeded(task):
            solver.fit(torch.tensor(features), torch.tensor(labels), 2 * task + 2)
        rows, targets = np.maximum(features @ solver.projection.numpy(), 0), np.eye(4)[labels]
        solutions = (
            solve_dense(rows[train].T @ rows[train], rows[train].T @ targets[train], ridge)
            for ridge in ridges
        )
        errors = [
            np.square(rows[holdout] @ weights - targets[holdout]).mean() for weights in solutions
        ]
        selected_ridges.append(ridges[np.argmin(errors)])
        gram, sums = gram + rows.T @ rows, sums + rows.T @ targets
        assert solver.ridge == selected_ridges[-1]
    assert selected_ridges[0] != selected_ridges[1]
    np.testing.assert_allclose(
        solver(torch.tensor(features)),
        rows @ solve_dense(gram, sums, selected_ridges[1]),
        atol=1e-5,
    )


def test_single_class_task_keeps_previous_ridge():
    with seeded(0):
        solver = RanPac(RanPac.Options(projection=30), 8)
        solver.fit(torch.randn(60, 8).double(), torch.arange(60) % 2, 2)
        before = solver.ridge.item()
        solver.fit(5 + torch.randn(60, 8).double() / 100, torch.full((60,), 2), 3)
    assert solver.ridge == before >= 10
