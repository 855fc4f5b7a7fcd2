"""The mean trajectory between snapshots, modelled as fractional Brownian motion in logarithmically warped time.

A Hurst exponent below ½ treats each snapshot as having its own offset, ½ yields straight lines, and a value near 1
yields splines. The result is the posterior mean over a grid of exponents and time warps.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

HURST_EXPONENTS = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 0.95, 0.998)
#: The ratios of the warped time's rate at the first snapshot to its rate at the last.
WARP_RATIOS = (1.0, 2.0, 4.0, 11.0, 31.0)
#: The effective number of independent series in a time course, whose coordinates are correlated.
EFFECTIVE_SERIES_COUNT = 3
#: Each snapshot is summarized by the means of this many quantile bins on each axis.
QUANTILE_BIN_COUNT = 4
#: The maximum fraction of the speed along the straight line that the offset may cancel.
MAX_DECELERATION = 0.9


class Trend(NamedTuple):
    """The mean trajectory at the nodes of each interval."""

    progress: np.ndarray  #: (intervals, nodes) The elapsed fraction of the interval, in warped time.
    offset: np.ndarray  #: (intervals, nodes, d) The offset of the mean from the straight line at that fraction.


def build_linear_trend(nodes: np.ndarray, dimension_count: int) -> Trend:
    """Return the trend of straight lines at constant speed, at times `nodes` of shape (intervals, nodes)."""
    return Trend(_compute_progress(nodes), np.zeros((*nodes.shape, dimension_count)))


def infer_trend(nodes: np.ndarray, source: np.ndarray, target: np.ndarray) -> Trend:
    """Return the trend at times `nodes` of shape (intervals, nodes).

    `source` and `target` hold the states at the start and the end of each interval, with shape (intervals, cells, d).
    """
    displacements = np.sort(target, axis=1).astype(np.float64) - np.sort(source, axis=1)
    summary = np.hstack([part.mean(1) for part in np.array_split(displacements, QUANTILE_BIN_COUNT, axis=1)])
    if len(nodes) == 1 or not summary.any():  # All hypotheses then have the same likelihood.
        return build_linear_trend(nodes, source.shape[-1])
    hypotheses = [(_warp_times(nodes, ratio), hurst) for ratio, hurst in product(WARP_RATIOS, HURST_EXPONENTS)]
    posterior = softmax([EFFECTIVE_SERIES_COUNT * _compute_log_likelihood(*each, summary) for each in hypotheses])
    mean_displacements = displacements.mean(1)
    progress = np.tensordot(posterior, [_compute_progress(warped) for warped, _ in hypotheses], 1)
    offset = np.tensordot(posterior, [_compute_offset_weights(*each) for each in hypotheses], 1) @ mean_displacements
    return Trend(progress, _limit_deceleration(offset, progress, mean_displacements))


def _warp_times(t: np.ndarray, ratio: float) -> np.ndarray:
    """Return times from 0 to 1 warped logarithmically, with both ends fixed."""
    return t if ratio < 1 + 1e-6 else np.log1p((ratio - 1) * t) / np.log(ratio)


def _limit_deceleration(offset: np.ndarray, progress: np.ndarray, displacements: np.ndarray) -> np.ndarray:
    """Return `offset` scaled per interval so that the mean never reverses, as it would after a much shorter one."""
    advance = np.diff(progress) * (displacements**2).sum(1, keepdims=True)
    reversal = -np.einsum("knd,kd->kn", np.diff(offset, axis=1), displacements)
    deceleration = (reversal / advance.clip(min=1e-300)).max(1)
    return offset * (MAX_DECELERATION / deceleration.clip(min=MAX_DECELERATION))[:, None, None]


def _compute_progress(nodes: np.ndarray) -> np.ndarray:
    """Return the elapsed fraction of its interval at each node."""
    return (nodes - nodes[:, :1]) / (nodes[:, -1:] - nodes[:, :1])


def _compute_covariance(start: np.ndarray, end: np.ndarray, nodes: np.ndarray, hurst: float) -> np.ndarray:
    """Return the covariance of the increments from `start` to `end` with those of the intervals, on a new last axis."""

    def compute_variogram(times: np.ndarray, node: int) -> np.ndarray:
        return abs(times[..., None] - nodes[:, node]) ** (2 * hurst)

    crossed = compute_variogram(end, 0) + compute_variogram(start, -1)
    return (crossed - compute_variogram(end, -1) - compute_variogram(start, 0)) / 2


def _compute_log_likelihood(nodes: np.ndarray, hurst: float, increments: np.ndarray) -> float:
    """Return the log likelihood per series of `increments` of shape (intervals, series), profiled over their scale."""
    covariance = _compute_covariance(nodes[:, 0], nodes[:, -1], nodes, hurst)
    quadratic_form = np.vdot(increments, np.linalg.solve(covariance, increments))
    return -(len(increments) * np.log(quadratic_form) + np.linalg.slogdet(covariance)[1]) / 2


def _compute_offset_weights(nodes: np.ndarray, hurst: float) -> np.ndarray:
    """Return the weights of the intervals' increments in each node's expected offset: (intervals, nodes, intervals)."""
    precision = np.linalg.inv(_compute_covariance(nodes[:, 0], nodes[:, -1], nodes, hurst))
    progress = _compute_progress(nodes)[..., None]
    is_rough = hurst < 0.5
    times = nodes[:, [0, -1]].mean(1, keepdims=True) if is_rough else nodes
    expected = _compute_covariance(nodes[:, :1], times, nodes, hurst) @ precision
    weights = expected - (0.5 if is_rough else progress) * np.eye(len(nodes))[:, None]
    # A rough path has a cusp at each snapshot, where it has no velocity. A smooth curve through its midpoint is used.
    return weights * np.sin(np.pi * progress) ** 2 if is_rough else weights
