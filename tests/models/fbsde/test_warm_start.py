from itertools import pairwise

import numpy as np
import pytest
import torch

from cellsde._coupling.trend import infer_trend
from cellsde._models.fbsde.mixture import InterpolatedMixture, IntervalComponents


def compute_midpoint_errors(times, curve):
    """Return the mean absolute errors of the inferred trend and of linear interpolation at the interval midpoints."""
    nodes = np.linspace(times[:-1], times[1:], 3, axis=1)
    start, midpoint, end = (curve(column) for column in nodes.T)
    trend = infer_trend(nodes, *(np.repeat(x[:, None], 8, axis=1) for x in (start, end)))
    predicted = start + trend.progress[:, 1, None] * (end - start) + trend.offset[:, 1]
    return abs(predicted - midpoint).mean(), abs((start + end) / 2 - midpoint).mean()


def test_trend_preserves_constant_velocity_with_unequal_intervals():
    assert compute_midpoint_errors(np.array([0, 0.05, 0.2, 1]), lambda t: np.outer(t, [1, -2]))[0] < 0.005


@pytest.mark.parametrize(
    "curve",
    [lambda t: np.column_stack([np.cos(3 * t), np.sin(3 * t)]), lambda t: np.outer(np.log1p(10 * t), [1, 2])],
    ids=["arc", "decelerating"],
)
def test_trend_halves_the_error_of_linear_interpolation_on_smooth_curves(curve):
    trend_error, linear_error = compute_midpoint_errors(np.linspace(0, 1, 6), curve)
    assert trend_error < linear_error / 2


def test_trend_is_monotonic_after_short_intervals():
    times, positions = np.array([0, 0.01, 0.02, 0.03, 1]), np.arange(5.0)[:, None, None].repeat(8, axis=1)
    trend = infer_trend(np.linspace(times[:-1], times[1:], 21, axis=1), positions[:-1], positions[1:])
    assert (np.diff(trend.progress + trend.offset[..., 0]) > 0).all()


@pytest.mark.parametrize("backward", [False, True])
def test_weighted_paths_match_the_moments_of_a_branching_growing_mixture(backward):
    """One Gaussian splits into two, at −3 and 3, in only six steps. The weight of the second triples."""
    fraction = np.linspace(0, 1, 7)[:, None]
    log_weights, means = np.log([0.5, 0.5]) + fraction * np.log([1, 3]), (fraction * [-3, 3])[..., None]
    mixture = InterpolatedMixture([2], 6, 1, max_noise_fraction=0.7, matches_variance=True)
    mixture.set_components([IntervalComponents(log_weights, means, np.ones_like(means))])
    generator, nodes = torch.Generator().manual_seed(0), torch.linspace(0, 1, 7)
    x, weights = torch.randn(40_000, 1, generator=generator), 1
    if backward:
        x, nodes = x + torch.tensor([-3, 3, 3, 3]).repeat(10_000)[:, None], nodes.flip(0)
    for start, end in pairwise(nodes):
        step = mixture.build_step(torch.tensor(0), start, end, torch.tensor(1 / 6), torch.ones(1))
        drift, sigma, growth_rate = step.compute_coefficients(x)
        x = x + drift / 6 + sigma / 6**0.5 * torch.randn(x.shape, generator=generator)
        weights = weights * (growth_rate * (end - start)).exp()
    expected_size, expected_mean, expected_mean_square = (0.5, 0, 1) if backward else (2, 1.5, 10)
    assert weights.mean() == pytest.approx(expected_size, rel=0.02)
    assert (weights * x).mean() / expected_size == pytest.approx(expected_mean, abs=0.1)
    assert (weights * x**2).mean() / expected_size == pytest.approx(expected_mean_square, rel=0.05)
