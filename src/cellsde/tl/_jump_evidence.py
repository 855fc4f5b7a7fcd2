"""The cross-validated test for jumps."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.results.groups import Groups, read_groups, to_column_names
from cellsde._adata.results.model_lookup import load_jump_fit
from cellsde._adata.results.refitting import read_fit_observations
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.entries import validate_result_keys, validate_writable, write_results
from cellsde._checks import Seed, create_rng, require_count, require_device, require_jobs
from cellsde._evaluation.cross_validation import subsample_observations
from cellsde._evaluation.jump_evidence import (
    compute_jump_evidence,
    compute_jump_variance_fraction,
    estimate_group_jump_rates,
)
from cellsde._models.jump.settings import JumpSettings

from ._logging import format_entries

if TYPE_CHECKING:
    from cellsde._sde.process import Process

logger = logging.getLogger(__name__)

MAX_FOLD_COUNT = 20


def jump_evidence(
    adata: AnnData,
    groupby: str | None = None,
    *,
    key: str | None = None,
    n_folds: int = 2,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
    progress: bool = True,
) -> pd.Series:
    """Test whether the data have jumps, and report which cells jump and to which groups.

    The fit is repeated with and without jumps on part of each snapshot, and both are scored on the other cells. This
    takes up to two fits per fold. Snapshots can't distinguish a jump from a continuous transition that is too fast to
    be sampled, and only in part from one cluster outgrowing another: fit with `growth_key` if you know that cells
    divide at different rates.

    Parameters
    ----------
    adata
        A time course with a fitted jump diffusion, whose cells, fields and settings are used again.
    groupby
        An `.obs` column of groups, such as cell types, between which to count the jumps.
    key
        The key of the model, if there are several jump diffusions.
    n_folds
        The number of parts that each snapshot is split into. Each is held out once.
    device, progress
        As in :func:`fit_jump_diffusion`.
    n_jobs
        The number of joblib workers, −1 for one per core. The result doesn't depend on it.
    rng
        The random seed.

    Returns
    -------
    These entries, which are also written to `.uns["{key}_jump_evidence"]`:

    `verdict`
        `"jumps"` if `low` is above 0, else `"no evidence"`.
    `gain`
        How much jumps raise the log density of a held-out cell, along the directions of the jumps. It is 0 if the fit
        on the training cells has no jumps.
    `low`, `high`
        Its 95% bootstrap interval over the cells. It doesn't cover batch effects.
    `share`
        The mean fraction of those cells' variance that comes from jumps, in the fits that held them out.
    `n_cells`
        The number of scored cells.
    `between`
        With `groupby`, a table of the stored model's jumps per time unit, from a cell of the row's group to the
        column's. A jump's target is the group of the cell nearest to its endpoint.

    It also writes two columns from the stored model. Like the table, they mean little without the verdict `"jumps"`.

    `.obs["{key}_jump_rate"]`
        The cell's expected number of jumps per time unit.
    `.obs["{key}_jump_share"]`
        The fraction of its variance that comes from jumps.

    Examples
    --------
    >>> switch = cs.datasets.switching(500, (0, 1, 2), rate=0.5)
    >>> cs.tl.fit_jump_diffusion(switch, "time", "state", settings={"n_updates": 10}, progress=False)
    >>> result = cs.tl.jump_evidence(switch, "state", progress=False)
    >>> result["verdict"], result["between"].loc["off"].idxmax()
    ('jumps', 'on')
    """
    require_count("n_folds", n_folds, 2, MAX_FOLD_COUNT)
    require_device(device)
    require_jobs(n_jobs)
    generator = create_rng(rng)
    validate_writable(adata)
    fit = load_jump_fit(adata, key)
    if not isinstance(settings := fit.settings, JumpSettings) or settings.jumps is None:
        raise ValueError(
            f"The model {fit.key!r} has no jumps to test. Fit a model with jumps by `tl.fit_jump_diffusion`, and pass "
            "its `key`."
        )
    obs_keys = [fit.keys.get_key("jump_rate"), fit.keys.get_key("jump_share")]
    result_key = fit.keys.get_key("jump_evidence")
    validate_result_keys(adata, fit.key, obs=obs_keys, uns=[result_key])
    cells = fit.match_cells(adata)
    for time in fit.time_range.times:
        cells.validate_complete_snapshot(time, "`tl.jump_evidence`")
    if (min_cell_count := cells.snapshot_sizes.min()) < n_folds:
        raise ValueError(
            f"`n_folds` is {n_folds}, but time {fit.time_range.times[cells.snapshot_sizes.argmin()]:g} has only "
            f"{min_cell_count} cells. Reduce `n_folds`, or exclude that time from the fit with `mask_obs`."
        )
    if groupby is not None:
        groups = read_groups(adata, groupby, np.flatnonzero(cells.is_fitted), "`tl.jump_evidence` reads")
        group_names = to_column_names(groups.names, groupby)
    observations = subsample_observations(read_fit_observations(adata, fit, cells))

    result = compute_jump_evidence(
        observations, settings, fold_count=n_folds, rng=generator, device=str(device), n_jobs=n_jobs, progress=progress
    )
    if groupby is not None:
        result["between"] = _build_group_rate_table(fit.process, cells.x, groups, group_names, generator)
    columns = dict(zip(obs_keys, _compute_cell_jump_statistics(fit.process, cells), strict=True))
    write_results(adata, fit, obs=columns, uns={result_key: result})
    logger.info(
        "Tested model %r for jumps in %d folds, with verdict %r; wrote %s",
        fit.key,
        n_folds,
        result["verdict"],
        format_entries(uns=[result_key], obs=obs_keys),
    )
    return pd.Series(result, name=fit.key)


def _build_group_rate_table(
    process: Process, x: np.ndarray, groups: Groups, group_names: pd.Index, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the jump rates from each non-empty group (rows) to each non-empty group (columns)."""
    rates = estimate_group_jump_rates(process, x[groups.rows], groups.codes, len(group_names), rng)
    nonempty_codes = np.unique(groups.codes)
    table = pd.DataFrame(rates, group_names.rename("source"), group_names.rename("target"))
    return table.iloc[nonempty_codes, nonempty_codes]


def _compute_cell_jump_statistics(process: Process, cells: MatchedCells) -> np.ndarray:
    """Return the jump rate and the jump variance fraction, with shape (2, cells) and NaN without coordinates."""
    from cellsde._sde.process import compute_jump_rates

    x, statistics = cells.x[cells.has_coordinates], np.full((2, len(cells.x)), np.nan)
    statistics[:, cells.has_coordinates] = [compute_jump_rates(process, x), compute_jump_variance_fraction(process, x)]
    return statistics
