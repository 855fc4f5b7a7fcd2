"""Statistics of a model's jumps: their held-out likelihood gain, their variance fraction and their rates by group."""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from scipy import ndimage, stats

from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._models.jump.settings import JumpSettings
from cellsde._numerics.execution import run_tasks, show_progress
from cellsde._numerics.neighbors import NeighborIndex, select_landmarks
from cellsde._numerics.sampling import assign_folds, subsample_rows

from .inference import CONFIDENCE_LEVEL

if TYPE_CHECKING:
    from torch import Tensor

    from cellsde._models.jump.dynamics import AutonomousDynamics
    from cellsde._models.jump.segments import Segment, Segmentation
    from cellsde._sde.dynamics import Dynamics
    from cellsde._sde.process import Process

#: Each snapshot's density is estimated from `PATH_COUNT` paths, along `PROJECTION_COUNT` jump directions.
PATH_COUNT, PROJECTION_COUNT = 8192, 16
#: The maximum number of test cells per fold.
MAX_TEST_CELLS = 10_000
#: The bandwidth of the kernel density estimate, in standard deviations of the snapshot.
KERNEL_BANDWIDTH = 0.12
#: This constant is added to the density, so that its logarithm is finite.
DENSITY_FLOOR = 1e-3
#: Rates by group use `JUMPS_PER_GROUP` samples. At most `MAX_RATE_CELLS` cells are their sources, or label their ends.
JUMPS_PER_GROUP, MAX_RATE_CELLS = 1000, 8000


def compute_jump_variance_fraction(process: Process, x: np.ndarray) -> np.ndarray:
    """Return the fraction of the variance rate that is due to jumps at each row of `x`, shape (cells,)."""

    def compute_fraction(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
        diffusion_variance, jump_variance = cast("AutonomousDynamics", dynamics).compute_variance_rates(x)
        return jump_variance / (diffusion_variance + jump_variance).clamp(min=1e-30)

    return process.evaluate_function(compute_fraction, x, None, 1.0)


def compute_jump_evidence(
    observations: Observations,
    settings: JumpSettings,
    *,
    fold_count: int,
    rng: np.random.Generator,
    device: str,
    n_jobs: int | None,
    progress: bool,
) -> dict[str, Any]:
    """Return the cross-validated comparison of the model with jumps and the null model without them.

    `gain` is the mean difference in log density per test cell, and `low` and `high` bound its bootstrap interval.
    `share` is the mean jump variance fraction, and `verdict` is `"jumps"` if `low > 0`.
    """
    cell_folds = assign_folds(observations.time, fold_count, rng)
    tasks = [
        partial(_score_fold, observations[cell_folds != fold], observations[cell_folds == fold], settings, seed, device)
        for fold, seed in enumerate(rng.integers(2**63, size=fold_count).tolist())
    ]
    scores = pd.concat(show_progress(run_tasks(tasks, n_jobs), "evidence", fold_count, "fold", enabled=progress))
    gains, weights = scores["gain"].to_numpy(), scores["weight"].to_numpy()
    low, high = stats.bootstrap(
        (gains, weights),
        lambda gains, weights, axis: np.average(gains, axis, weights),
        n_resamples=1999,
        batch=100,
        paired=True,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        rng=rng,
    ).confidence_interval
    return {
        "verdict": "jumps" if low > 0 else "no evidence",
        "gain": float(np.average(gains, weights=weights)),
        "low": float(low),
        "high": float(high),
        "share": float(np.average(scores["jump_fraction"], weights=weights)),
        "n_cells": len(gains),
    }


def _score_fold(
    training_cells: Observations, test_cells: Observations, settings: JumpSettings, seed: int, device: str
) -> pd.DataFrame:
    """Return each test cell's `weight`, `gain` and `jump_fraction`. The last two are 0 if training selects no jumps."""
    from cellsde._models.jump.training import train_with_and_without_jumps
    from cellsde._numerics.devices import limit_threads
    from cellsde._numerics.training import TrainingContext
    from cellsde._sde.process import Process

    rng, times = np.random.default_rng(seed), training_cells.times
    time_course = NormalizedTimeCourse.from_observations(training_cells, rng)
    with limit_threads():
        segmentation, models = train_with_and_without_jumps(time_course, settings, TrainingContext(rng, device))
    grid, tables = segmentation.build_time_grid(settings.steps_per_interval), []
    processes = [Process(model.cpu().requires_grad_(False), time_course.units, times, grid) for model in models]
    for segment in {segment.target: segment for segment in segmentation.segments}.values():
        snapshot = test_cells.select_snapshot(times[segment.target])
        snapshot = snapshot[rng.permutation(len(snapshot.x))[: max(50, MAX_TEST_CELLS // len(times))]]
        table = pd.DataFrame({"weight": snapshot.weights * len(snapshot.x), "gain": 0.0, "jump_fraction": 0.0})
        if processes:
            table["gain"] = _compute_log_density_gains(processes, segmentation, segment, snapshot.x, rng)
            table["jump_fraction"] = compute_jump_variance_fraction(processes[0], snapshot.x)
        tables.append(table)
    return pd.concat(tables)


def _compute_log_density_gains(
    processes: list[Process], segmentation: Segmentation, segment: Segment, test_x: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the log density of each row of `test_x` under the jump process minus that under the null process.

    `processes` contains both, in that order. Log densities are averaged over projections onto sampled jump directions.
    """
    from cellsde._sde.process import sample_jumps

    jump_process, null_process = processes
    time_course, units = segmentation.time_course, segmentation.time_course.units
    starts = units.to_user_state(segmentation.sample_snapshot(segment.source, PATH_COUNT, rng))
    directions = sample_jumps(jump_process, starts, PROJECTION_COUNT, rng)[1]
    if not directions.any():
        return np.zeros(len(test_x))
    training_projections = units.to_user_state(time_course.cells[segment.target]) @ directions.T
    min_std = 1e-3 * units.scale * np.linalg.norm(directions, axis=1).max()
    mean, std = training_projections.mean(0), training_projections.std(0).clip(min=min_std)
    start_time, end_time = units.to_user_time(segmentation.get_time_range(segment))

    def compute_log_densities(process: Process) -> np.ndarray:
        endpoints = process.simulate_paths(starts, start_time, end_time, growth_mode="divide", rng=rng).x[0]
        samples, points = ((x @ directions.T - mean) / std for x in (endpoints, test_x))
        return np.mean([estimate_log_density(*columns) for columns in zip(samples.T, points.T, strict=True)], axis=0)

    return compute_log_densities(jump_process) - compute_log_densities(null_process)


def estimate_log_density(sample: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the logarithm of a binned kernel density estimate of the standardized 1-D `sample`, shape (points,).

    Jumps appear as low-density gaps and tails. These have little mass, so Wasserstein and energy distances are
    insensitive to them.
    """
    bin_width = KERNEL_BANDWIDTH / 4
    counts, edges = np.histogram(sample, np.arange(-12, 12, bin_width))
    density = ndimage.gaussian_filter1d(
        counts / (len(sample) * bin_width), KERNEL_BANDWIDTH / bin_width, mode="constant"
    )
    return np.log(DENSITY_FLOOR + np.interp(points, edges[1:] - bin_width / 2, density, left=0, right=0))


def estimate_group_jump_rates(
    process: Process, x: np.ndarray, codes: np.ndarray, group_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the jump rates per cell and time unit, shape (source groups, target groups).

    `codes` is the group of each row of `x`. The target of a jump is the group of the cell nearest to its endpoint.
    """
    from cellsde._sde.process import compute_jump_rates, sample_jumps

    landmark_rows = select_landmarks(x, MAX_RATE_CELLS, np.arange(len(x)))
    neighbors, rates = NeighborIndex(x[landmark_rows]), np.zeros((group_count, group_count))
    for group in np.unique(codes):
        cells = x[subsample_rows(x, MAX_RATE_CELLS, np.flatnonzero(codes == group))]
        rows, displacements = sample_jumps(process, cells, JUMPS_PER_GROUP, rng)
        target_codes = codes[landmark_rows[neighbors.find_nearest(cells[rows] + displacements)]]
        target_counts = np.bincount(target_codes, minlength=group_count)
        rates[group] = compute_jump_rates(process, cells).mean() * target_counts / JUMPS_PER_GROUP
    return rates
