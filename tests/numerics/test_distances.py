import numpy as np
import pytest
from scipy import stats

from cellsde._numerics.distances import (
    compute_energy_distance,
    compute_mean_pairwise_distance,
    compute_w1_distance,
    compute_w2_distance,
)
from cellsde._numerics.transport import solve_transport

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(150, 1)), RNG.exponential(size=(200, 1))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_w1_distance_matches_scipy_at_any_scale(scale):
    weights = np.linspace(1, 5, len(X))
    expected = stats.wasserstein_distance(X[:, 0], Y[:, 0], weights)
    assert compute_w1_distance(X * scale, Y * scale, weights) / scale == pytest.approx(expected)


def test_w2_distance_of_translation_equals_its_norm():
    x = np.random.default_rng(1).normal(size=(100, 2))
    assert compute_w2_distance(x, x + np.array([3, 4])) == pytest.approx(5)


def test_energy_distance_matches_scipy_after_adding_the_bias():
    bias = compute_mean_pairwise_distance(X) / len(X) + compute_mean_pairwise_distance(Y) / len(Y)
    assert compute_energy_distance(X, Y) + bias == pytest.approx(stats.energy_distance(X[:, 0], Y[:, 0]) ** 2)


def test_contraction_reduces_w1_but_increases_energy_distance_in_high_dimensions():
    x, y = np.random.default_rng(2).normal(size=(2, 200, 50))
    assert compute_w1_distance(0.2 * x, y) < compute_w1_distance(x, y)
    assert compute_energy_distance(0.2 * x, y) > 1 > 10 * abs(compute_energy_distance(x, y))


def test_nan_cost_raises_floating_point_error():
    with pytest.raises(FloatingPointError, match="1 of 4 are NaN"):
        solve_transport(np.array([[np.nan, 1.0], [1.0, 0.0]]))
