"""Distances between two empirical distributions.

The points `x` and `y` have shape (n, d) and (m, d). Their weights are uniform by default and need not sum to 1.
"""

import numpy as np

from .transport import compute_cost_matrix, solve_transport

type Weights = np.ndarray | None


def compute_w1_distance(x: np.ndarray, y: np.ndarray, x_weights: Weights = None, y_weights: Weights = None) -> float:
    """Return the exact 1-Wasserstein distance."""
    return solve_transport(compute_cost_matrix(x, y, squared=False), x_weights, y_weights).cost


def compute_w2_distance(x: np.ndarray, y: np.ndarray, x_weights: Weights = None, y_weights: Weights = None) -> float:
    """Return the exact 2-Wasserstein distance."""
    return float(np.sqrt(solve_transport(compute_cost_matrix(x, y, squared=True), x_weights, y_weights).cost))


def compute_mean_pairwise_distance(x: np.ndarray, weights: Weights = None) -> float:
    """Return the weighted mean Euclidean distance between two different rows of `x`."""
    weights = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
    return float(weights @ compute_cost_matrix(x, x, squared=False) @ weights / max(1 - weights @ weights, 1e-12))


def compute_energy_distance(
    x: np.ndarray, y: np.ndarray, x_weights: Weights = None, y_weights: Weights = None
) -> float:
    """Return an unbiased estimate of the energy distance, 2 E|x − y| − E|x − x′| − E|y − y′|.

    Its expectation is 0 for two samples of one distribution, so an estimate can be slightly negative. Unlike the
    empirical W1 distance in high dimensions, it does not decrease when `x` contracts toward its mean.
    """
    distances = compute_cost_matrix(x, y, squared=False)
    cross_distance = np.average(np.average(distances, axis=0, weights=x_weights), weights=y_weights)
    return float(
        2 * cross_distance - compute_mean_pairwise_distance(x, x_weights) - compute_mean_pairwise_distance(y, y_weights)
    )
