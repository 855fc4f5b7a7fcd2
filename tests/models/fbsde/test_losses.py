"""Each loss term, against a value from SciPy, POT or a manual calculation."""

import numpy as np
import ot
import pytest
import torch
from scipy.stats import multivariate_normal

from cellsde._models.fbsde.losses import (
    compute_cosine_loss,
    compute_crowding_loss,
    compute_kinetic_energy,
    compute_likelihood_loss,
    compute_precision_loss,
    compute_recall_loss,
    compute_reference_loss,
    compute_sliced_loss,
    estimate_score,
)

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(7, 2)), RNG.normal(1, 2, size=(9, 2)), RNG.dirichlet(np.ones(7))
BANDWIDTH = np.array([0.5, 2.0])


def to_tensors(*arrays):
    return [torch.tensor(np.asarray(array, dtype=float)) for array in arrays]


def compute_log_density(point, cells, weights):
    return np.log(np.average(multivariate_normal(point, BANDWIDTH**2).pdf(cells), weights=weights))


def compute_leave_one_out_log_density(point, index):
    return compute_log_density(point, np.delete(X, index, 0), np.delete(WEIGHTS, index))


def test_kinetic_energy_is_half_the_mean_squared_drift():
    assert compute_kinetic_energy(*to_tensors([[3, 4], [0, 2]], [0.25, 0.75])) == (25 / 4 + 4 * 3 / 4) / 2


def test_crowding_loss_is_the_leave_one_out_log_density():
    expected = WEIGHTS @ [compute_leave_one_out_log_density(x, index) for index, x in enumerate(X)]
    assert compute_crowding_loss(*to_tensors(X, WEIGHTS, BANDWIDTH)).item() == pytest.approx(expected)


def test_likelihood_loss_evaluates_paths_under_the_density_of_the_cells():
    expected = -WEIGHTS @ [compute_log_density(x, Y, None) for x in X]
    assert compute_likelihood_loss(*to_tensors(X, WEIGHTS, Y, BANDWIDTH)).item() == pytest.approx(expected)


def test_score_is_the_gradient_of_the_leave_one_out_log_density():
    def compute_derivative(point, index, step):
        after, before = (compute_leave_one_out_log_density(point + sign * step, index) for sign in (1, -1))
        return (after - before) / (2 * np.linalg.norm(step))

    queries = X + 0.3
    expected = [
        [compute_derivative(point, index, step) for step in 1e-6 * np.eye(2)] for index, point in enumerate(queries)
    ]
    np.testing.assert_allclose(estimate_score(*to_tensors(queries, X, WEIGHTS, BANDWIDTH)), expected, atol=1e-6)


def test_cell_without_nearby_path_increases_recall_but_not_precision_loss():
    paths, cells, weights = to_tensors([[0], [1]], [[0], [1], [10]], [0.25, 0.75])
    distances = torch.cdist(paths, cells)
    assert compute_precision_loss(distances, weights, 1) == 0
    assert compute_recall_loss(distances, 1) == 9 / 3
    assert compute_precision_loss(distances, weights, 3) == 11 / 4 + 10 * 3 / 4
    assert compute_recall_loss(distances, 5) == (1 + 1 + 19) / 3


def test_reference_loss_compares_paths_by_index():
    assert compute_reference_loss(*to_tensors([[0, 0], [1, 1]], [0.5, 0.5], [[1, 1], [0, 0]])) == 2


def test_sliced_loss_matches_pot_for_weighted_paths():
    rng = np.random.default_rng(1)
    x, y, directions = rng.normal(size=(3000, 2)), rng.normal(size=(2000, 2)) * 2, np.array([[1, 0.6], [0, 0.8]])
    weights = np.exp(x[:, 0] / 2) / np.exp(x[:, 0] / 2).sum()
    expected = ot.sliced_wasserstein_distance(x, y, weights, p=1, projections=directions)
    assert compute_sliced_loss(*to_tensors(x, weights, y, directions)).item() == pytest.approx(expected, rel=0.01)


def test_cosine_loss_excludes_cells_without_measured_velocity():
    velocity, measured = to_tensors([[1, 0]] * 4, [[5, 0], [0, 2], [-1, 0], [0, 0]])
    assert compute_cosine_loss(velocity, measured) == (0 + 1 + 2) / 3
