"""Cross-validation: the held-out cells of each fold, and the fits that are scored on them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cellsde._data.observations import Observations
from cellsde._data.time_course import MAX_TRAINING_CELLS
from cellsde._models.fitting import fit_process
from cellsde._models.registry import MODEL_REGISTRY
from cellsde._models.settings import Settings
from cellsde._numerics.execution import run_tasks, show_progress
from cellsde._numerics.sampling import assign_folds, subsample_rows

from .goodness_of_fit import check_goodness_of_fit
from .scoring import BaselineName, score_snapshot_predictions

#: A random fold holds out one in this many times or cells, as in Zhang et al.
PARTITION_COUNT = 5


class Fold(NamedTuple):
    """One split into training and test cells."""

    name: str
    held_out: np.ndarray  #: The mask of test cells.


def subsample_observations(observations: Observations) -> Observations:
    """Return the cells of `select_usable_rows`, which limits the data that is serialized for the workers."""
    return observations[select_usable_rows(observations)]


def select_usable_rows(observations: Observations) -> np.ndarray:
    """Return up to `2 * MAX_TRAINING_CELLS` rows per snapshot, in an order that is independent of the input order.

    A fit to half of them therefore still has the maximum number of cells.
    """
    snapshot_rows = (np.flatnonzero(observations.time == time) for time in observations.times)
    return np.concatenate([subsample_rows(observations.x, 2 * MAX_TRAINING_CELLS, rows) for rows in snapshot_rows])


def create_time_folds(observations: Observations, times: np.ndarray) -> list[Fold]:
    """Return one fold for each of `times`, which holds out that snapshot."""
    return [Fold(f"time {time:g}", observations.time == time) for time in times]


def create_random_time_folds(observations: Observations, repeat_count: int, rng: np.random.Generator) -> list[Fold]:
    """Return `repeat_count` folds, which each hold out a random fifth of the interior times, but at least one."""
    interior_times = observations.times[1:-1]
    held_out_count = max(1, round(len(interior_times) / PARTITION_COUNT))
    samples = (rng.choice(interior_times, held_out_count, replace=False) for _ in range(repeat_count))
    return [Fold(f"repeat {index + 1}", np.isin(observations.time, times)) for index, times in enumerate(samples)]


def create_cell_folds(observations: Observations, repeat_count: int, rng: np.random.Generator) -> list[Fold]:
    """Return `repeat_count` folds, which each hold out a random fifth of every snapshot."""
    return [
        Fold(f"repeat {index + 1}", assign_folds(observations.time, PARTITION_COUNT, rng) == 0)
        for index in range(repeat_count)
    ]


def create_replicate_folds(
    observations: Observations, replicate_codes: np.ndarray, replicate_names: Collection[str]
) -> list[Fold]:
    """Return one fold per replicate, which holds out its cells at the times that have another replicate."""
    is_replicated = (pd.Series(replicate_codes).groupby(observations.time).transform("nunique") > 1).to_numpy()
    return [Fold(name, (replicate_codes == code) & is_replicated) for code, name in enumerate(replicate_names)]


def get_scored_times(observations: Observations, held_out: np.ndarray) -> np.ndarray:
    """Return the times after the first at which the mask `held_out` selects at least two cells."""
    times, cell_counts = np.unique(observations.time[held_out], return_counts=True)
    return times[(times > observations.times[0]) & (cell_counts >= 2)]


def run_cross_validation(
    observations: Observations,
    folds: list[Fold],
    candidates: Mapping[str, Settings],
    *,
    baseline_names: Collection[BaselineName],
    rng: np.random.Generator,
    device: str,
    n_jobs: int | None,
    progress: bool,
    **scoring_options: Any,
) -> pd.DataFrame:
    """Return the scores of each candidate and baseline, with one row per `fold`, `time` and `method`.

    Within a fold, all candidates use the same seed and test cells, so the baselines are scored with the first only.
    """
    score_fold = partial(_score_fold, observations, device=device, **scoring_options)
    tasks = [
        partial(score_fold, fold, name, settings, seed, baseline_names=() if index else baseline_names)
        for fold, seed in zip(folds, rng.integers(2**63, size=len(folds)).tolist(), strict=True)
        for index, (name, settings) in enumerate(candidates.items())
    ]
    tables = show_progress(run_tasks(tasks, n_jobs), "cross-validation", len(tasks), "fit", enabled=progress)
    return pd.concat(tables).drop_duplicates(["fold", "time", "method"], ignore_index=True)


def _score_fold(
    observations: Observations, fold: Fold, name: str, settings: Settings, seed: int, *, device: str, **options: Any
) -> pd.DataFrame:
    """Return the scores of one candidate on one fold, with the columns `fold` and `converged` added."""
    training_cells, test_cells = observations[~fold.held_out], observations[fold.held_out]
    if not MODEL_REGISTRY[settings.kind].uses_velocity:  # The velocities were read for another candidate.
        training_cells = replace(training_cells, velocity=None)
    rng = np.random.default_rng(seed)
    fit_result = fit_process(training_cells, settings, rng=rng, device=device)
    converged = not check_goodness_of_fit(fit_result, settings, rng)["missed"].any()
    table = pd.concat(
        score_snapshot_predictions(
            {name: fit_result.process}, training_cells, test_cells.select_snapshot(time), seed=seed + index, **options
        )
        for index, time in enumerate(get_scored_times(observations, fold.held_out))
    )
    table.insert(0, "fold", fold.name)
    return table.assign(converged=table["method"].map({name: converged}).astype("boolean"))
