"""Mean expression over time along the lineage that ends in each group.

At a snapshot it is the mean of the observed cells, weighted by their descendants in that group. Between snapshots it is
the linear interpolation, plus the deviation of the lineage's simulated mean state from a straight line.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse, stats
from scipy.interpolate import CubicSpline

from cellsde._data.genes import GeneDecoder
from cellsde._evaluation.inference import CONFIDENCE_LEVEL
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.sampling import subsample_rows

from .transition import TransitionOperator

PATHS_PER_INTERVAL = 1000
#: A path takes the fates of its nearest cell among at most this many cells at the end of the interval.
MAX_TARGET_CELLS = 2000
#: The fractions of an interval at which paths are saved. A cubic spline interpolates between them.
SPLINE_KNOTS = np.linspace(0, 1, 4)
#: The prior weight of the straight line, in paths. It shrinks the noisy deviation of a lineage with few paths.
LINEAR_PRIOR_PATH_COUNT = 10


class AncestorSnapshot(NamedTuple):
    """The cells of one snapshot, with their expected descendants in each group."""

    time: float
    x: np.ndarray  #: Shape (cells, dimensions).
    weights: np.ndarray  #: The weight of each cell in the snapshot, shape (cells,).
    descendant_counts: np.ndarray  #: Shape (cells, groups).

    def select_groups(self, groups: np.ndarray) -> Self:
        """Return the snapshot restricted to the group indices `groups`."""
        return self._replace(descendant_counts=self.descendant_counts[:, groups])

    @property
    def lineage_weights(self) -> np.ndarray:
        """Each cell's weight in each lineage, shape (cells, groups). A column sums to 1, or to 0 without ancestors."""
        return _normalize_columns(self.weights[:, None] * self.descendant_counts)


class ExpressionEstimate(NamedTuple):
    """Mean expression and its confidence interval, each of shape (groups, genes) or (times, groups, genes)."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate_lineage_expression(lineage_weights: np.ndarray, blocks: Iterable[Any]) -> ExpressionEstimate:
    """Return the weighted mean expression of each lineage in one snapshot, shape (groups, genes).

    `lineage_weights` has shape (cells, groups). `blocks` yields dense or sparse expression for consecutive cells.
    """
    sums: Any = 0.0
    start = 0
    for block in blocks:
        values = sparse.csr_array(block, dtype=np.float64) if sparse.issparse(block) else block.astype(np.float64)
        weights = lineage_weights[start : start + block.shape[0]].T
        sums = sums + np.stack([weights @ values, weights**2 @ values, weights**2 @ values**2])
        start += block.shape[0]
    mean, first_moment, second_moment = sums

    inverse_effective_size = (lineage_weights**2).sum(0)[:, None]
    squared_deviations = (second_moment - 2 * mean * first_moment + mean**2 * inverse_effective_size).clip(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        dof = 1 / inverse_effective_size - 1
        std_error = np.sqrt(squared_deviations / (1 - inverse_effective_size))
        margin = np.where(dof > 0.5, stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, dof) * std_error, np.inf)
    mean = np.where(inverse_effective_size > 0, mean, np.nan)
    return ExpressionEstimate(mean, mean - margin, mean + margin)


def interpolate_trends(
    operator: TransitionOperator,
    snapshots: Sequence[AncestorSnapshot],
    measured: ExpressionEstimate,
    decoder: GeneDecoder,
    genes: np.ndarray,
    times: np.ndarray,
) -> ExpressionEstimate:
    """Return the trends at the ascending `times`, shape (times, groups, genes), clipped to each gene's observed range.

    `measured` has shape (snapshots, groups, genes).
    """
    minimum = np.fmin(decoder.low[genes], np.fmin.reduce(measured.mean, axis=(0, 1)))
    maximum = np.fmax(decoder.high[genes], np.fmax.reduce(measured.mean, axis=(0, 1)))
    snapshot_values = np.stack(measured, axis=1).clip(minimum, maximum)  # (snapshots, 3, groups, genes)

    trends = np.empty((len(times), *snapshot_values.shape[1:]))
    for snapshot, values in zip(snapshots, snapshot_values, strict=True):
        trends[times == snapshot.time] = values
    for (source, target), (start, end) in zip(pairwise(snapshots), pairwise(snapshot_values), strict=True):
        if (is_interior := (source.time < times) & (times < target.time)).any():
            fractions = (times[is_interior] - source.time) / (target.time - source.time)
            linear = start + np.multiply.outer(fractions, end - start)
            deviation = decoder.decode_displacement(_fit_deviation_spline(operator, source, target)(fractions), genes)
            trends[is_interior] = linear + deviation[:, None]
    return ExpressionEstimate(*trends.clip(minimum, maximum).swapaxes(0, 1))


def score_lineage_specificity(measured: ExpressionEstimate, group: int) -> np.ndarray:
    """Return a score for each gene in the lineage `group`, shape (genes,), from `measured` at the snapshots.

    The first term is a lower confidence bound on the gene's range over time. The second is its maximum excess over the
    other lineages, which ranks lineage-specific genes, such as drivers, above genes that change in all cells.
    """
    low, high = measured.low[:, group], measured.high[:, group]
    min_range = np.fmax.reduce(low) - np.fmin.reduce(high)
    other_lineages_mean = np.ma.masked_invalid(np.delete(measured.mean, group, axis=1)).mean(1).filled(np.nan)
    max_excess = np.fmax.reduce(low - other_lineages_mean, initial=0)
    # The limit removes the second term for a gene with a constant excess.
    return min_range + 2 * np.minimum(max_excess, 2 * min_range.clip(0))


def find_switch_times(times: np.ndarray, trends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return when each row of `trends`, (genes, times), first reaches half of its maximum change from the first time.

    The second result is whether that change is an increase. Both have shape (genes,).
    """
    change = trends - trends[:, :1]
    half_maximum = abs(change).max(1, keepdims=True) / 2
    upper_index = (abs(change) >= half_maximum).argmax(1)[:, None]
    lower_index = (upper_index - 1).clip(0)
    is_rising = np.take_along_axis(change, upper_index, 1)[:, 0] > 0
    lower, upper = (abs(np.take_along_axis(change, index, 1)) for index in (lower_index, upper_index))
    fraction = np.divide(half_maximum - lower, upper - lower, out=np.zeros_like(half_maximum), where=upper > lower)
    return (times[lower_index] + fraction * (times[upper_index] - times[lower_index]))[:, 0], is_rising


def _fit_deviation_spline(
    operator: TransitionOperator, source: AncestorSnapshot, target: AncestorSnapshot
) -> CubicSpline:
    """Return a spline from interval fraction to each lineage's deviation from linearity, (groups, dimensions)."""
    start_rows = np.resize(subsample_rows(source.x, PATHS_PER_INTERVAL), PATHS_PER_INTERVAL)
    paths = operator.process.simulate_paths(
        source.x[start_rows],
        source.time,
        np.interp(SPLINE_KNOTS, [0, 1], [source.time, target.time]),
        rng=operator.create_rng(source.time),
        growth_mode="weigh",
        device=operator.device,
    )
    target_rows = subsample_rows(target.x, MAX_TARGET_CELLS)
    end_rows = target_rows[NeighborIndex(target.x[target_rows], operator.device).find_nearest(paths.x[-1])]
    path_weights = source.weights[start_rows] * paths.weight[-1]
    lineage_weights = _normalize_columns(path_weights[:, None] * target.descendant_counts[end_rows])

    means = lineage_weights.T @ paths.x  # (knots, groups, dimensions)
    linear = means[0] + np.multiply.outer(SPLINE_KNOTS, means[-1] - means[0])
    shrinkage_factor = 1 / (1 + LINEAR_PRIOR_PATH_COUNT * (lineage_weights**2).sum(0))
    return CubicSpline(SPLINE_KNOTS, shrinkage_factor[:, None] * (means - linear))


def _normalize_columns(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(0)
    return weights / np.where(totals > 0, totals, 1)
