import numpy as np
import pytest
import torch

from cilcore_rplda.solver import RpLda

FEATURE_DIM = 16


def make_solver(**options):
    torch.manual_seed(0)
    return RpLda(RpLda.Options(**options), FEATURE_DIM)


def generate_features(labels, seed=0, noise=1.0):
    """Generate positive, correlated features like a ResNet's, which make G ill-conditioned."""
    centers = np.random.default_rng(99).normal(size=(20, FEATURE_DIM))
    return np.abs(
        3
        + centers[labels]
        + noise * np.random.default_rng(seed).normal(size=(len(labels), FEATURE_DIM))
    )


def fit_solver(solver, features, labels, class_count):
    solver.fit(torch.from_numpy(features), torch.as_tensor(labels), class_count)


def solve_dense(solver, features, labels, ridge, balanced=True):
    """Solve section 3.2 directly. Return the projection function and P [M, C]."""

    def project_rows(rows):
        return np.maximum(rows @ solver.projection.double().numpy(), 0)

    projected, targets = project_rows(features), np.eye(max(labels) + 1)[labels]
    means = projected.T @ targets / (targets.sum(axis=0) if balanced else 1)
    return project_rows, np.linalg.solve(
        projected.T @ projected + ridge * np.eye(projected.shape[1]), means
    )


@pytest.mark.parametrize("unit_columns", [True, False])
@pytest.mark.parametrize("projection", [2000, 306, 305, 301, 40])
def test_incremental_fit_matches_dense_solve(projection, unit_columns):
    """The projection sizes cover the dual form, the primal form and the switch between them."""
    solver = make_solver(projection=projection, ridges=(100.0,), unit_columns=unit_columns)
    tasks = [[0] * 200 + [1] * 100, [2] * 5, [1, 3, 3], [0] * 4]
    features = np.empty((0, FEATURE_DIM))
    labels = []
    queries = generate_features([0, 1, 2, 3], seed=9)
    for task_index, task in enumerate(tasks):
        features, labels = np.vstack([features, generate_features(task, task_index)]), labels + task
        fit_solver(solver, features[-len(task) :], task, max(labels) + 1)
        assert bool(len(solver.regression.gram)) == (len(labels) >= projection)

        project_rows, expected = solve_dense(solver, features, labels, 100)
        expected /= np.linalg.norm(expected, axis=0) if unit_columns else 1
        assert np.linalg.norm(solver.prototypes.numpy() - expected) < 1e-6 * np.linalg.norm(
            expected
        )
        scores = project_rows(queries) @ expected
        actual = solver(torch.from_numpy(queries)).numpy()
        assert np.linalg.norm(actual - scores) < 1e-6 * np.linalg.norm(scores)
    assert solver.counts.tolist() == [204, 101, 5, 2]
    sums = np.eye(4)[labels].T @ project_rows(features)
    assert solver.regression.sums.numpy() == pytest.approx(sums, rel=1e-6)


@pytest.mark.parametrize(("noise", "expected_ridge"), [(0.05, 1.0), (30.0, 1e7)])
def test_ridge_is_selected_once_on_base_task_holdout(noise, expected_ridge):
    ridges, labels = (1.0, 1e7, 1e12), np.arange(100) % 4
    solver = make_solver(projection=200, ridges=ridges)
    features = generate_features(labels, noise=noise)
    rng_state = torch.get_rng_state()
    holdout, train = np.split(torch.randperm(100).numpy(), [20])
    torch.set_rng_state(rng_state)
    fit_solver(solver, features, labels, 4)

    def compute_holdout_error(ridge):
        project_rows, weights = solve_dense(
            solver, features[train], labels[train], ridge, balanced=False
        )
        return np.mean(
            (project_rows(features[holdout]) @ weights - np.eye(4)[labels[holdout]]) ** 2
        )

    assert solver.ridge.item() == min(ridges, key=compute_holdout_error) == expected_ridge
    fit_solver(solver, generate_features([4] * 50, noise=30.05 - noise), [4] * 50, 5)
    assert solver.ridge.item() == expected_ridge


def test_solver_handles_identical_samples():
    solver = RpLda(RpLda.Options(), 512)
    features = torch.rand(512, dtype=torch.float64).expand(5, -1)
    solver.fit(features, torch.zeros(5, dtype=torch.long), 1)
    assert solver(features).isfinite().all()
    assert solver.prototypes.norm().item() == pytest.approx(1)


@pytest.mark.parametrize("projection", [500, 30])
def test_state_size_grows_linearly_per_class(projection):
    solver = make_solver(projection=projection)

    def count_state_elements():
        return sum(tensor.numel() for tensor in solver.state_dict().values())

    fit_solver(solver, generate_features([0, 1] * 20), [0, 1] * 20, 2)
    before = count_state_elements()
    fit_solver(solver, generate_features([2] * 5), [2] * 5, 3)
    assert count_state_elements() - before < 8 * projection


def test_reset_discards_fitted_samples():
    solver, labels = make_solver(projection=50, ridges=(10.0,), unit_columns=False), [0, 1] * 9
    fit_solver(solver, generate_features([0, 1] * 40, seed=1), [0, 1] * 40, 2)
    solver.reset()
    fit_solver(solver, generate_features(labels), labels, 2)
    assert solver.prototypes.numpy() == pytest.approx(
        solve_dense(solver, generate_features(labels), labels, 10)[1], abs=1e-8
    )
