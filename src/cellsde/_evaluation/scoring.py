"""Scores for predictions of a snapshot by models, by model-free baselines and by the sampling floor."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Final, Literal

import numpy as np
import pandas as pd

from cellsde._data.observations import Observations
from cellsde._numerics.distances import compute_energy_distance, compute_w1_distance, compute_w2_distance
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.sampling import sample_indices, sample_systematic
from cellsde._numerics.transport import (
    compute_cost_matrix,
    compute_entropic_plan,
    compute_quadratic_plan,
    solve_transport,
)

if TYPE_CHECKING:
    from cellsde._sde.process import Process

#: Regularized transport converges slowly, so it couples at most this many cells per snapshot.
MAX_REGULARIZED_CELLS = 500
#: The number of neighbors in precision and recall: Z in Zhang et al., Eq. 8.
NEIGHBOR_COUNT = 5
#: With fewer paths, resampling by growth adds noticeable random drift to the population fractions.
MIN_DIVIDING_PATHS = 2000


def _compute_normalized_costs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return squared distances divided by their median, and clipped so that their exponentials do not underflow."""
    costs = compute_cost_matrix(x[:MAX_REGULARIZED_CELLS], y[:MAX_REGULARIZED_CELLS], squared=True)
    return (costs / (np.median(costs) or 1)).clip(max=15)


def _compute_exact_ot_plan(x: np.ndarray, y: np.ndarray, fraction: float) -> np.ndarray:
    """Return the dense plan of exact optimal transport with squared Euclidean cost."""
    sparse_plan = solve_transport(compute_cost_matrix(x, y, squared=True))
    plan = np.zeros((len(x), len(y)))
    plan[sparse_plan.source, sparse_plan.target] = sparse_plan.mass
    return plan


def _compute_waddington_ot_plan(x: np.ndarray, y: np.ndarray, fraction: float) -> np.ndarray:
    """Return the entropic, unbalanced plan with the defaults of Schiebinger et al.: ε = 0.05, λ₁ = 1, λ₂ = 50."""
    plan = compute_entropic_plan(_compute_normalized_costs(x, y), 0.05, (1, 50), tolerance=1e-6)
    # Each row sum is the growth over the full interval. It is rescaled to the growth over `fraction` of the interval.
    return plan * (plan.sum(1, keepdims=True) + 1e-300) ** (fraction - 1)


def _compute_stationary_ot_plan(x: np.ndarray, y: np.ndarray, fraction: float) -> np.ndarray:
    """Return the plan with Stationary-OT's quadratic regularizer, which has a few non-zero entries per row."""
    return compute_quadratic_plan(_compute_normalized_costs(x, y), 0.5)


type BaselineName = Literal["copy previous", "straight OT", "Waddington-OT", "Stationary-OT"]

#: Each function maps source cells, target cells and an interval fraction to a plan of shape (sources, targets).
BASELINE_COUPLINGS: dict[BaselineName, Callable[[np.ndarray, np.ndarray, float], np.ndarray]] = {
    "straight OT": _compute_exact_ot_plan,
    "Waddington-OT": _compute_waddington_ot_plan,
    "Stationary-OT": _compute_stationary_ot_plan,
}
COPY_BASELINE: Final = "copy previous"
BASELINES: tuple[BaselineName, ...] = (COPY_BASELINE, *BASELINE_COUPLINGS)
SAMPLING_FLOOR = "sampling floor"


def interpolate_baseline(
    method: BaselineName, x: np.ndarray, y: np.ndarray, fraction: float, cell_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the displacement interpolation from `x` to `y` at `fraction`, shape (cell_count, dimensions).

    `method` is a key of `BASELINE_COUPLINGS`. The rows of `x` and `y` must be shuffled, since they may be truncated.
    """
    plan = BASELINE_COUPLINGS[method](x, y, fraction)
    source_rows, target_rows = np.divmod(
        rng.permutation(sample_systematic(plan.ravel(), cell_count, rng)), plan.shape[1]
    )
    return (1 - fraction) * x[source_rows] + fraction * y[target_rows]


def compute_prediction_metrics(predicted: np.ndarray, observed: np.ndarray) -> dict[str, float]:
    """Return each distance between two samples of shape (cells, dimensions). Lower values are better."""
    return {
        "w1": compute_w1_distance(predicted, observed),
        "w2": compute_w2_distance(predicted, observed),
        "energy": compute_energy_distance(predicted, observed),
        "precision": NeighborIndex(observed).find_neighbors(predicted, NEIGHBOR_COUNT)[0].mean(),
        "recall": NeighborIndex(predicted).find_neighbors(observed, NEIGHBOR_COUNT)[0].mean(),
    }


def score_snapshot_predictions(
    processes: Mapping[str, Process],
    training_cells: Observations,
    target: Observations,
    *,
    from_first: bool,
    baseline_names: Collection[BaselineName],
    n_cells: int,
    seed: int,
) -> pd.DataFrame:
    """Return one row of metrics per method, for predicting the snapshot `target` from `training_cells` at other times.

    `target` is split into halves. All methods are scored against one, and the other is the sampling floor's prediction,
    so that all scores have the same sampling error. If a half has fewer than `n_cells` cells, the scores are averaged
    over both assignments of the halves. Processes start at the previous snapshot, or the first if `from_first`.
    """
    time, times = target.time[0], training_cells.times
    earlier_times, later_times = times[times < time], times[times > time]
    scored_count = min(n_cells, len(target.x) // 2)

    def create_stream(stream_index: int) -> np.random.Generator:
        """Return a new generator, so that no method's score depends on which other methods are scored."""
        return np.random.default_rng([seed, stream_index])

    splits = _sample_halves(target.select_snapshot(time), scored_count, create_stream(0))
    splits = splits[: 1 if scored_count == n_cells else 2]
    predicted_count = scored_count * len(splits)
    predictions: dict[str, np.ndarray] = {SAMPLING_FLOOR: np.concatenate([other_half for _, other_half in splits])}
    start_time = earlier_times[0] if from_first else earlier_times[-1]
    for name, process in processes.items():
        rng = create_stream(1)
        path_count = predicted_count if process.dynamics.growth is None else max(predicted_count, MIN_DIVIDING_PATHS)
        starts = _sample_cells(training_cells.select_snapshot(start_time), path_count, rng)
        paths = process.simulate_paths(starts, start_time, time, growth_mode="divide", rng=rng)
        predictions[name] = rng.permutation(paths.x[0])[:predicted_count]
    for name in baseline_names:
        rng = create_stream(2)
        previous_snapshot = training_cells.select_snapshot(earlier_times[-1])
        if name == COPY_BASELINE:
            predictions[name] = _sample_cells(previous_snapshot, predicted_count, rng)
        elif len(later_times):
            fraction = (time - earlier_times[-1]) / (later_times[0] - earlier_times[-1])
            x, y = (
                _sample_cells(snapshot, min(len(snapshot.x), max(predicted_count, 1000)), rng)
                for snapshot in (previous_snapshot, training_cells.select_snapshot(later_times[0]))
            )
            predictions[name] = interpolate_baseline(name, x, y, fraction, predicted_count, rng)

    records = [
        {"time": time, "method": name, "n_cells": scored_count, **compute_prediction_metrics(predicted, observed)}
        for name in (*processes, *baseline_names, SAMPLING_FLOOR)
        if name in predictions
        for predicted, (observed, _) in zip(np.split(predictions[name], len(splits)), splits, strict=True)
    ]
    return pd.DataFrame(records).groupby(["time", "method", "n_cells"], sort=False, as_index=False).mean()


def _sample_cells(cells: Observations, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a weighted sample of coordinates, shape (count, dimensions)."""
    return cells.x[sample_indices(cells.weights, count, rng)].astype(np.float64)


def _sample_halves(cells: Observations, count: int, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return samples of `count` cells from two disjoint halves of `cells`, as a pair in both orders."""
    first, second = (
        _sample_cells(cells[rows], count, rng) for rows in np.array_split(rng.permutation(len(cells.x)), 2)
    )
    return [(first, second), (second, first)]
