"""Fate and ancestor probabilities of cells, and the commitment that follows from the fates."""

import logging
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.results.descendants import (
    PathOptions,
    count_group_descendants,
    parse_target_time,
    split_into_cohorts,
)
from cellsde._adata.results.entropy import remove_stale_entropy, validate_entropy_key, write_entropy
from cellsde._adata.results.groups import (
    UNASSIGNED,
    Probabilities,
    count_rare_groups,
    has_probability_record,
    is_probability_table,
    read_groups_at_time,
    to_column_names,
)
from cellsde._adata.results.model_lookup import load_fit_for_fates
from cellsde._adata.results.refitting import iterate_refit_counts
from cellsde._adata.store.entries import load_fit, validate_writable, write_results
from cellsde._adata.store.keys import validate_storage_key
from cellsde._adata.store.refits import load_refits
from cellsde._analysis.fates import compute_fate_separation, find_branching_time, normalize_assigned_probabilities
from cellsde._checks import Seed, create_rng, require_positive
from cellsde._evaluation.inference import compute_refit_variance

from ._logging import format_entries

logger = logging.getLogger(__name__)


def fates(
    adata: AnnData,
    groupby: str,
    *,
    time: Any = None,
    key_added: str | None = None,
    n_paths: int | None = None,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> None:
    """Estimate where each cell's descendants end up.

    A path takes the group of the nearest fitted cell at `time`. Between snapshots, that is a cell of the two around it;
    after the last snapshot, of any time. With growth, each path is weighted by its number of descendants. If the fit
    used a `lineage`, the fates that it excludes have probability 0.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted at `time`.
    groupby
        The `.obs` column of groups. Only the labels at `time` are read, and a missing one counts as `unassigned`.
    time
        The time at which fates are read, by default the last snapshot. Cells observed then keep their own label, and
        later ones get the group that their ancestor was in.
    key_added
        The key of the result, by default `"{key}_fates"`.
    n_paths
        The number of paths from each snapshot. By default up to 30,000: fewer for small snapshots and for many
        snapshots.
    key
        The key of the model, if there are several.
    device
        `"cpu"`, `"cuda"`, or `"auto"` for whichever is faster.
    n_jobs
        The number of joblib workers. It doesn't change the result.
    rng
        The random seed.

    Returns
    -------
    `None`. Writes:

    `.obsm[key_added]`
        A DataFrame with a column for each group, and rows that sum to 1. The last column, `unassigned`, is the fraction
        of paths that ended far from every cell. A `/` in a group's name is stored as `|`.
    `.uns[key_added]`
        The `groupby` and the `time`, the original group names, and the identifier of the fit.
    `.obsm["{key_added}_sd"]`
        After :func:`~cellsde.tl.resample`: the standard deviation of each probability among the refits.

    Examples
    --------
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> adata.obsm["fbsde_fates"].columns.tolist()
    ['Blood', 'Muscle', 'Neuron', 'unassigned']
    """
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    _write_group_probabilities(adata, "fates", groupby, time, key_added, key, options)


def ancestors(
    adata: AnnData,
    groupby: str,
    *,
    time: Any = None,
    key_added: str | None = None,
    n_paths: int | None = None,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> None:
    """Estimate which group each cell's ancestor was in.

    An FBSDE runs its backward process. A model that only runs forward is reversed by Bayes' rule: a cell's ancestors
    are the starting points of the paths that end near it.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted at `time`.
    groupby
        The `.obs` column of groups. Only the labels at `time` are read, and a missing one counts as `unassigned`.
    time
        The time at which the ancestor's group is read, by default the first snapshot. Cells observed then keep their
        own label, and earlier ones get their fates at that time.
    key_added
        The key of the result, by default `"{key}_ancestors"`.
    n_paths, key, device, n_jobs, rng
        As in :func:`~cellsde.tl.fates`.

    Returns
    -------
    `None`. Writes `.obsm[key_added]`, `.uns[key_added]` and, after :func:`~cellsde.tl.resample`,
    `.obsm["{key_added}_sd"]`, as :func:`~cellsde.tl.fates` does.

    Examples
    --------
    >>> cs.tl.ancestors(adata, "cell_type", time=3, n_paths=2000)
    >>> adata.obsm["fbsde_ancestors"].columns.tolist()
    ['Progenitor', 'Blood', 'Muscle', 'Neuron', 'unassigned']
    """
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    _write_group_probabilities(adata, "ancestors", groupby, time, key_added, key, options)


def _write_group_probabilities(
    adata: AnnData,
    analysis: Literal["fates", "ancestors"],
    groupby: str,
    time: Any,
    key_added: str | None,
    key: str | None,
    options: PathOptions,
) -> None:
    """Write each cell's probability of each group at `time`. `analysis` selects the default time and key."""
    fit = load_fit(adata, key)
    result_key = fit.keys.get_key(analysis) if key_added is None else key_added
    validate_storage_key("key_added", result_key)
    sd_key = f"{result_key}_sd"
    _validate_probability_keys(adata, result_key, sd_key)
    validate_writable(adata)
    default_time = float(fit.time_range.times[-1 if analysis == "fates" else 0])
    target_time = default_time if time is None else parse_target_time(fit, "time", time)
    cells = fit.match_cells(adata)
    groups = read_groups_at_time(adata, cells, groupby, target_time, f"`tl.{analysis}`")
    column_names = to_column_names(groups.names, groupby)
    refits = load_refits(adata, fit, cells)
    cells.warn_if_cells_removed(f"the {analysis} are based")

    cohorts = split_into_cohorts(cells)
    counts = count_group_descendants(fit, cells, cohorts, groups, target_time, options)
    table = pd.DataFrame(_normalize_rows(counts), adata.obs_names, groups.names)
    sd_tables = {}
    if refits is not None:
        refit_counts = iterate_refit_counts(fit, refits, cells, cohorts, groups, target_time, options)
        variance = compute_refit_variance(map(_normalize_rows, refit_counts))
        sd_tables[sd_key] = pd.DataFrame(np.sqrt(variance), adata.obs_names, column_names)

    Probabilities(table, groupby, target_time).write_table(adata, fit, cells, result_key)
    adata.obsm.pop(sd_key, None)
    write_results(adata, fit, obsm=sd_tables)
    remove_stale_entropy(adata, fit)
    logger.info(
        "Computed the %s of model %r for obs[%r] at time %g; wrote %s",
        analysis,
        fit.key,
        groupby,
        target_time,
        format_entries(obsm=[result_key, *sd_tables], uns=[result_key]),
    )


def _validate_probability_keys(adata: AnnData, result_key: str, sd_key: str) -> None:
    """Raise `ValueError` if either key holds an entry other than an earlier result of the same kind."""
    # `anndata.concat` keeps the table of an earlier run, but drops its record in `.uns`.
    if result_key in adata.uns and not has_probability_record(adata, result_key):
        conflict = format_entries(uns=[result_key])
    elif result_key in adata.obsm and not is_probability_table(adata.obsm[result_key]):
        conflict = format_entries(obsm=[result_key])
    elif sd_key in adata.obsm and (
        has_probability_record(adata, sd_key) or not is_probability_table(adata.obsm[sd_key])
    ):
        conflict = format_entries(obsm=[sd_key])
    else:
        return
    raise ValueError(
        f"`{conflict}` already holds something else, which would be overwritten. Choose another `key_added`."
    )


def _normalize_rows(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(1, keepdims=True)


def commitment(
    adata: AnnData,
    *,
    threshold: float = 0.5,
    fates_key: str | None = None,
    key_added: str | None = None,
    key: str | None = None,
) -> pd.DataFrame:
    """Measure how undecided each cell is, and find the time at which each fate branches from the others.

    At each snapshot, a fate's *separation* is its mean probability among its own ancestors, minus that among the
    ancestors of the other fates. It is 0 while all cells have the same probabilities, and 1 once every cell has a
    single fate.

    Parameters
    ----------
    adata
        A time course on which :func:`~cellsde.tl.fates` was run.
    threshold
        The separation at which a fate counts as branched.
    fates_key
        The `key_added` of the fates, by default `"{key}_fates"`.
    key_added
        The `.obs` column to write, by default `"{key}_entropy"`. An existing column is replaced only if this function
        wrote it.
    key
        The key of the model, if there are several.

    Returns
    -------
    A table with a row for each `fate`:

    `time`
        The time after which its separation stays above `threshold`, interpolated between two snapshots.
    `last_together`, `first_apart`
        Those two snapshots. If `last_together` is missing, the fate was already separate in the first snapshot, and
        branched at `time` or before.

    A fate that fewer than 5 cells were observed in has missing values, and is listed in `.attrs["skipped"]`.

    It also writes:

    `.obs[key_added]`
        The entropy of each cell's fates, in nats: 0 for a single fate, and ln 3 for three equally probable fates. Paths
        that ended `unassigned` are excluded, and a cell that has no others gets NaN. The column is removed when its
        fates are replaced.

    Examples
    --------
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> table = cs.tl.commitment(adata)
    >>> bool(table["time"].between(0, 4).all())
    True
    """
    fit = load_fit_for_fates(adata, key, fates_key)
    require_positive("threshold", threshold, 1)
    entropy_key = fit.keys.get_key("entropy") if key_added is None else key_added
    validate_storage_key("key_added", entropy_key)
    validate_entropy_key(adata, entropy_key)
    validate_writable(adata)
    fates, cells = Probabilities.from_adata(adata, fit, fates_key), fit.match_cells(adata)
    table = fates.table.drop(columns=UNASSIGNED)
    if table.shape[1] < 2 or fates.time <= fit.time_range.times[0]:
        raise ValueError(
            f"Commitment requires several later fates, but `obs[{fates.groupby!r}]` has {table.shape[1]} groups at "
            f"time {fates.time:g}. Run `tl.fates` with at least two groups, for a time after the first snapshot."
        )
    # A query of `tl.ingest` has no fitted cells, so all its cells are used.
    is_included = cells.is_fitted if cells.is_fitted.any() else cells.has_coordinates
    if cells.is_fitted.any():
        cells.warn_if_cells_removed("the branching times are based")

    probabilities = normalize_assigned_probabilities(table.to_numpy(np.float64))
    rows_by_time = {
        time: rows
        for time in fit.time_range.times[fit.time_range.times < fates.time]
        if len(rows := np.flatnonzero(is_included & (cells.time == time)))
    }
    separations = [
        compute_fate_separation(probabilities[rows], cells.get_observations(rows).weights)
        for rows in rows_by_time.values()
    ]
    # At the time of the fates, each cell has probability 1 of its own group, so the separation is 1.
    times, curves = np.array([*rows_by_time, fates.time]), np.vstack([*separations, np.ones(table.shape[1])]).T
    branching_times = pd.DataFrame([find_branching_time(times, curve, threshold) for curve in curves])
    write_entropy(adata, fit, entropy_key, fates.table)
    is_rare = table.columns.isin(count_rare_groups(adata, cells, fates.groupby, fates.time).index)
    branching_times.loc[is_rare] = np.nan
    branching_times.insert(0, "fate", table.columns)
    branching_times.attrs["skipped"] = list(table.columns[is_rare])
    logger.info(
        "Computed the branching times of %d fates of model %r at threshold %g; wrote %s",
        np.count_nonzero(~is_rare),
        fit.key,
        threshold,
        format_entries(obs=[entropy_key]),
    )
    return branching_times
