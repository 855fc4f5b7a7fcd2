"""Scores of a fitted model on observed snapshots, and the scoring options that `cross_validate` also uses."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import Mask, read_mask, require_no_missing, to_list
from cellsde._adata.store.entries import load_fit
from cellsde._checks import Seed, create_rng, format_values, require_choice, require_count, require_jobs
from cellsde._docstrings import insert_docstring_sections
from cellsde._evaluation.cross_validation import subsample_observations
from cellsde._evaluation.scoring import BASELINES, BaselineName, score_snapshot_predictions
from cellsde._numerics.execution import run_tasks

logger = logging.getLogger(__name__)

#: Exact transport between two samples of this size takes a few seconds per score.
MAX_SCORED_CELLS = 5000

add_scoring_docs = insert_docstring_sections(
    scoring="""
    start
        Simulate from the `"previous"` fitted snapshot, or from the `"first"`.
    baselines
        The baselines to score: by default `"copy previous"`, and straight lines between the two neighbouring snapshots
        along the plans of `"straight OT"`, `"Waddington-OT"` (entropic, unbalanced) and `"Stationary-OT"` (quadratic).
    n_cells
        The maximum size of each of the two samples in a distance, up to 5,000. Half of a snapshot's cells are used, if
        that is fewer.
    n_jobs
        The number of joblib workers.
    rng
        The random seed.
    """,
    columns="""
    `time`, `method`, `n_cells`
        The snapshot; the model, a baseline, or the `"sampling floor"`, which is other cells of the same snapshot; and
        the size of each sample.
    `w1`, `w2`, `energy`
        Exact Wasserstein distances and the energy distance, in the units of the basis. Lower is better.
    `precision`, `recall`
        The mean distance from a predicted cell to its five nearest observed ones, and vice versa. Lower is
        better.
    """,
)


def parse_scoring_options(
    start: Literal["previous", "first"], baselines: Sequence[BaselineName], n_cells: int, n_jobs: int | None
) -> dict[str, Any]:
    """Validate the scoring arguments, and return them as keyword arguments of `score_snapshot_predictions`."""
    require_choice("start", start, ("previous", "first"))
    baseline_names = tuple(dict.fromkeys(to_list(baselines)))
    for name in baseline_names:
        require_choice("baselines", name, BASELINES)
    require_count("n_cells", n_cells, 2, MAX_SCORED_CELLS)
    require_jobs(n_jobs)
    return {"from_first": start == "first", "baseline_names": baseline_names, "n_cells": n_cells}


@add_scoring_docs
def evaluate(
    adata: AnnData,
    times: Any = None,
    *,
    mask_obs: Mask | None = None,
    key: str | None = None,
    start: Literal["previous", "first"] = "first",
    baselines: Sequence[BaselineName] = BASELINES,
    n_cells: int = 1000,
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Score a fitted model against observed snapshots, along with simple baselines and the sampling floor.

    The baselines never use the snapshot that they predict. The model was trained on it, unless the fit's `mask_obs`
    held it out, so on fitted cells this shows how well it fits. To learn how well it predicts, use
    :func:`cellsde.tl.cross_validate`. Paths start at the first snapshot by default, so that errors which accumulate
    over time are visible.

    Parameters
    ----------
    adata
        A time course with a fitted model.
    times
        The snapshots to score, by default all but the first. A time without fitted cells is scored on its held-out
        ones.
    mask_obs
        The cells to score against, by default the fitted ones.
    key
        The key of the model, if there are several.
    {scoring}

    Returns
    -------
    A table with a row for each time and method. The OT baselines have none at the last time.

    {columns}
    `held_out`
        Whether all scored cells were excluded from the fit.

    Examples
    --------
    >>> table = cs.tl.evaluate(adata, n_cells=100, baselines=["copy previous"])
    >>> table.groupby("method")["w1"].mean().idxmax()
    'copy previous'
    """
    fit = load_fit(adata, key)
    options = parse_scoring_options(start, baselines, n_cells, n_jobs)
    generator = create_rng(rng)
    cells = fit.match_cells(adata)
    if mask_obs is None:
        is_at_held_out_time = cells.has_coordinates & ~np.isin(cells.time, fit.time_range.times)
        is_scored = cells.is_fitted if times is None else cells.is_fitted | is_at_held_out_time
    else:
        is_scored = read_mask(adata, mask_obs)
        require_no_missing(~cells.has_coordinates[is_scored], fit.space.field_name, "NaN or infinite values")
        require_no_missing(np.isnan(cells.time[is_scored]), f"obs[{fit.source.time_key!r}]", "no time known to the fit")
    valid_times, cell_counts = np.unique(cells.time[is_scored], return_counts=True)
    valid_times = valid_times[(valid_times > cells.times[0]) & (cell_counts >= 2)]
    scored_times = (
        fit.time_range.validate_times("mask_obs", valid_times) if times is None else fit.parse_times("times", times)
    )
    if not len(scored_times) or not np.isin(scored_times, valid_times).all():
        raise ValueError(
            f"The times to score are {format_values(f'{time:g}' for time in scored_times)}, but a scored time requires "
            "two cells, and fitted cells at an earlier time to start from. "
            f"Check `mask_obs`, and choose `times` from {format_values(f'{time:g}' for time in valid_times)}."
        )

    cells.warn_if_cells_removed("the initial states, the baselines and the scores are based")
    training_set = subsample_observations(cells.get_observations(np.flatnonzero(cells.is_fitted)))
    target_rows = [np.flatnonzero(is_scored & (cells.time == time)) for time in scored_times]
    score_target = partial(score_snapshot_predictions, {fit.key: fit.process}, training_set, **options)
    tasks = [
        partial(score_target, subsample_observations(cells.get_observations(rows)), seed=int(generator.integers(2**63)))
        for rows in target_rows
    ]
    tables = [
        table.assign(held_out=not cells.is_fitted[rows].any())
        for table, rows in zip(run_tasks(tasks, n_jobs), target_rows, strict=True)
    ]
    logger.info(
        "Scored model %r at times %s, simulated from the %s snapshot; baselines: %s",
        fit.key,
        format_values(f"{time:g}" for time in scored_times),
        start,
        format_values(options["baseline_names"]),
    )
    return pd.concat(tables, ignore_index=True)
