"""Discrete optimal transport. Every call to POT is in this module, which defers the slow import to the first call.

A `cost` matrix and a dense plan have shape (sources, targets).
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

#: The upper bound of cost / regularization, which keeps the Gibbs kernel exp(−cost / regularization) from underflowing.
MAX_EXPONENT = 300


class TransportPlan(NamedTuple):
    """An optimal coupling in coordinate format: the pairs with positive mass, sorted by source index."""

    source: np.ndarray
    target: np.ndarray
    mass: np.ndarray
    cost: float
    potential: np.ndarray  #: (sources,) The derivative of `cost` with respect to each source's mass, up to a constant.


def compute_cost_matrix(x: np.ndarray, y: np.ndarray, *, squared: bool) -> np.ndarray:
    """Return the Euclidean distances, or their squares, between the rows of `x` and `y`, as (len(x), len(y))."""
    return cdist(x, y, "sqeuclidean" if squared else "euclidean")


def solve_transport(
    cost: np.ndarray, source_weights: np.ndarray | None = None, target_weights: np.ndarray | None = None
) -> TransportPlan:
    """Return the minimum-cost coupling of the normalized weights, which are uniform by default."""
    import ot

    if not (is_finite := np.isfinite(cost)).all():  # POT would return a cost of 0.
        raise FloatingPointError(
            f"Optimal transport requires finite costs, but {np.count_nonzero(~is_finite):,} of {cost.size:,} are NaN "
            "or infinite, because some cells have non-finite coordinates."
        )
    cost_scale = float(cost.max()) or 1.0  # The solver's tolerances are absolute.
    marginals = _normalize_marginals(cost, source_weights, target_weights)
    plan, log = ot.emd(*marginals, cost.astype(np.float64) / cost_scale, numItermax=2**31 - 1, log=True)
    if log["result_code"] != 1:
        raise FloatingPointError(f"Optimal transport failed: {log['warning']}")
    source, target = np.nonzero(plan)
    return TransportPlan(source, target, plan[source, target], float(log["cost"]) * cost_scale, log["u"] * cost_scale)


def compute_exact_plan(cost: np.ndarray, source_weights: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
    """Return the plan of `solve_transport` as a dense matrix."""
    plan, matrix = solve_transport(cost, source_weights, target_weights), np.zeros(cost.shape)
    matrix[plan.source, plan.target] = plan.mass
    return matrix


def compute_entropic_plan(
    cost: np.ndarray,
    regularization: float,
    marginal_penalties: tuple[float, float],
    *,
    tolerance: float,
    max_iterations: int = 1000,
) -> np.ndarray:
    """Return the dense plan of entropic unbalanced transport between uniform weights, by Sinkhorn's algorithm.

    `marginal_penalties` are the weights of the Kullback–Leibler divergences of the source and the target marginal from
    uniform. An infinite penalty constrains that marginal.
    """
    import ot

    clipped_cost = np.minimum(cost, MAX_EXPONENT * regularization)
    return ot.sinkhorn_unbalanced(
        *_normalize_marginals(cost),
        clipped_cost,
        regularization,
        marginal_penalties,
        numItermax=max_iterations,
        stopThr=tolerance,
    )


def compute_quadratic_plan(cost: np.ndarray, regularization: float) -> np.ndarray:
    """Return the dense, quadratically regularized plan between uniform weights, with a mass of 1 per source."""
    import ot

    marginals = (len(cost) * weights for weights in _normalize_marginals(cost))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*disp")  # POT passes the option `disp`, which SciPy has removed.
        return ot.smooth.smooth_ot_dual(
            *marginals, cost, reg=regularization, reg_type="l2", numItermax=200, stopThr=1e-6
        )


def _normalize_marginals(
    cost: np.ndarray, source_weights: np.ndarray | None = None, target_weights: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the source and the target weights in float64, each with a sum of 1. `None` means uniform."""
    marginals = (
        np.ones(size) if weights is None else weights.astype(np.float64)
        for weights, size in zip((source_weights, target_weights), cost.shape, strict=True)
    )
    return [marginal / marginal.sum() for marginal in marginals]
