"""Tables of groups: their fractions over time, and the transitions between them."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import read_column
from cellsde._adata.results.descendants import (
    PathOptions,
    count_group_descendants,
    parse_target_time,
    split_into_cohorts,
)
from cellsde._adata.results.groups import UNASSIGNED, Groups, is_unlabeled, read_groups_at_time, to_column_names
from cellsde._adata.results.refitting import iterate_refit_counts
from cellsde._adata.results.simulations import resolve_initial_states
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.refits import load_refits
from cellsde._analysis.transition import MAX_DEFAULT_PATH_COUNT
from cellsde._checks import Seed, create_rng, format_values, require_choice, require_count, require_memory
from cellsde._evaluation.inference import ErrorEstimate
from cellsde._numerics.sampling import subsample_rows

logger = logging.getLogger(__name__)

#: Labels are transferred from at most this many cells. A group too rare to be among them has a negligible fraction.
MAX_REFERENCE_CELL_COUNT = 3000


def composition(
    adata: AnnData,
    groupby: str,
    *,
    times: Any = None,
    n_paths: int = 12_000,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Tabulate the fraction of each group over time, among the observed cells and among simulated ones.

    Cells are simulated from the first snapshot, with their growth. Each takes the group of the nearest fitted cell, as
    in :func:`~cellsde.tl.fates`.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted.
    groupby
        The `.obs` column of groups.
    times
        Any times from the first snapshot on. By default, the snapshots.
    n_paths
        The number of simulated cells at each time.
    key, device, n_jobs, rng
        As in :func:`~cellsde.tl.fates`.

    Returns
    -------
    A table with a row for each `time` and `group`:

    `observed`
        The group's fraction of the fitted cells, with replicates weighted equally. It is missing between snapshots.
    `simulated`
        Its fraction of the simulated cells. The last group, `unassigned`, holds those that lie far from every cell.

    Examples
    --------
    >>> table = cs.get.composition(adata, "cell_type")
    >>> bool((table["observed"] - table["simulated"]).abs().max() < 0.2)
    True
    """
    fit = load_fit(adata, key)
    require_count("n_paths", n_paths, 100)
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    parsed_times = fit.time_range.times if times is None else fit.parse_times("times", times)
    output_times = np.array([parse_target_time(fit, "times", time) for time in parsed_times])
    byte_count = 16.0 * n_paths * len(output_times) * (fit.space.n_comps + 2)
    require_memory(
        f"{n_paths:,} paths at {len(output_times):,} times", byte_count, "Request fewer `n_paths` or `times`."
    )
    cells = fit.match_cells(adata)
    # Each snapshot and each open interval is one bin. The times of a bin take their labels from the same cells.
    bins = np.searchsorted(fit.time_range.times, output_times, "left") + np.searchsorted(
        fit.time_range.times, output_times, "right"
    )
    indices_by_bin = [np.flatnonzero(bins == code) for code in np.unique(bins)]
    groups_by_bin = [
        read_groups_at_time(adata, cells, groupby, output_times[indices[0]], "`get.composition`")
        for indices in indices_by_bin
    ]

    initial_states = resolve_initial_states(adata, fit, cells, None, None).allocate_paths(n_paths, options.rng)
    paths = fit.process.simulate_paths(
        initial_states.x,
        initial_states.time,
        output_times,
        growth_mode="divide",
        rng=options.rng,
        device=device,
        n_jobs=n_jobs,
    )
    observed, simulated = {}, {}
    for indices, groups in zip(indices_by_bin, groups_by_bin, strict=True):
        time = output_times[indices[0]]
        is_reference = np.isin(np.arange(adata.n_obs), subsample_rows(cells.x, MAX_REFERENCE_CELL_COUNT, groups.rows))
        reference = groups.select_cells(is_reference).build_reference(cells.x, time, device)
        for index in indices:
            codes = reference.assign_groups(paths.x[index])
            simulated[output_times[index]] = groups.compute_fractions(codes, paths.weight[index])
        if time in fit.time_range.times:
            observed[time] = groups.compute_fractions(groups.codes, cells.get_observations(groups.rows).weights)
    categories = pd.Categorical(read_column(adata, groupby, "groupby")).categories.map(str)
    logger.info(
        "Computed the composition of obs[%r] at %d times, from %d paths of model %r",
        groupby,
        len(output_times),
        n_paths,
        fit.key,
    )
    return _build_composition_table(observed, simulated, categories)


def _build_composition_table(
    observed: dict[float, pd.Series], simulated: dict[float, pd.Series], categories: pd.Index
) -> pd.DataFrame:
    """Return a row per time and per group that occurs at any time, in the order of `categories`."""
    occurring_names = pd.DataFrame(simulated).index.drop(UNASSIGNED)
    group_names = [*categories[categories.isin(occurring_names)], UNASSIGNED]
    tables = {
        column: pd.DataFrame(fractions, index=group_names, dtype=float).fillna(0).reindex(columns=list(simulated))
        for column, fractions in {"observed": observed, "simulated": simulated}.items()
    }
    index = pd.MultiIndex.from_product([list(simulated), group_names], names=["time", "group"])
    return pd.DataFrame({column: table.to_numpy().T.ravel() for column, table in tables.items()}, index).reset_index()


def transitions(
    adata: AnnData,
    groupby: str,
    source: Any = None,
    target: Any = None,
    *,
    tidy: bool = False,
    n_paths: int | None = None,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Tabulate how the groups of one snapshot divide among the groups at another time.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted at both times.
    groupby
        The `.obs` column of groups. Cells without a label count as `unassigned`.
    source
        The time of a snapshot, by default the first.
    target
        Any other time, by default that of the last snapshot. If it is the earlier one, the table is about ancestors.
    tidy
        Whether to return a row for each pair of groups, with its uncertainty, rather than a matrix.
    n_paths
        The number of paths from the snapshot at `source`, by default 30,000.
    key, device, n_jobs, rng
        As in :func:`~cellsde.tl.fates`.

    Returns
    -------
    A table with a row for each group: the fractions of the descendants of its cells at `source` that are in each group
    at `target`, and last those that end far from every cell, `unassigned`. Rows sum to 1, and are missing for a group
    without cells at `source`. Both axes have every category of `groupby`, named as the columns of the fates are.

    With `tidy`, the columns are `source`, `target`, `probability` and `n_cells`, the source group's cells. After
    :func:`~cellsde.tl.resample`, `low` and `high` are each probability's 95% confidence interval.

    `.attrs["mass"]` holds each source group's fraction of all the descendants, and `.attrs["times"]` the two times.

    Examples
    --------
    >>> table = cs.get.transitions(adata, "cell_type", 3, 7, n_paths=2000)
    >>> table.loc["Neuron"].idxmax()
    'Neuron'
    >>> cs.get.transitions(adata, "cell_type", 3, 7, tidy=True, n_paths=2000).columns.tolist()
    ['source', 'target', 'probability', 'n_cells']
    """
    fit = load_fit(adata, key)
    require_choice("tidy", tidy, (False, True))
    n_paths = MAX_DEFAULT_PATH_COUNT if n_paths is None else n_paths
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    snapshot_times = fit.time_range.times
    source_time = snapshot_times[0] if source is None else fit.parse_time("source", source)
    target_time = snapshot_times[-1] if target is None else parse_target_time(fit, "target", target)
    if source_time not in snapshot_times or source_time == target_time:
        raise ValueError(
            f"`source` must be the time of a snapshot other than `target`, not {source_time:g}. "
            f"Choose from {format_values((f'{time:g}' for time in snapshot_times if time != target_time), limit=20)}."
        )
    cells = fit.match_cells(adata)
    source_groups, target_groups = (
        read_groups_at_time(adata, cells, groupby, time, "`get.transitions`") for time in (source_time, target_time)
    )
    source_axis, target_axis = _build_transition_axes(read_column(adata, groupby, "groupby"))
    refits = load_refits(adata, fit, cells) if tidy else None

    def sum_flows(counts: np.ndarray, groups: Groups) -> pd.DataFrame:
        totals = groups.sum_by_group(counts[groups.rows] * cells.get_observations(groups.rows).weights[:, None])
        flows = pd.DataFrame(
            totals, to_column_names(groups.names, groupby), to_column_names(target_groups.names, groupby)
        )
        return flows.reindex(index=source_axis, columns=target_axis, fill_value=0.0)

    cohort_times = {source_time}
    if target_time < source_time and not fit.time_range.reversible:
        # Reversal by Bayes' rule simulates forward from the last snapshot up to the target.
        cohort_times.add(snapshot_times[snapshot_times <= target_time][-1])
    cohorts = [
        cohort for cohort in split_into_cohorts(cells) if cohort.is_full_snapshot and cohort.time in cohort_times
    ]
    flows = sum_flows(count_group_descendants(fit, cells, cohorts, target_groups, target_time, options), source_groups)
    table, mass = _normalize_flows(flows), flows.sum(axis=1)
    if tidy:
        group_sizes = source_groups.sizes.set_axis(to_column_names(source_groups.names, groupby))
        table = table.stack().reset_index(name="probability")
        table["n_cells"] = table["source"].map(group_sizes).fillna(0).astype(int)
    if refits is not None:
        refit_counts = iterate_refit_counts(fit, refits, cells, cohorts, target_groups, target_time, options)
        refit_probabilities = pd.DataFrame(
            _normalize_flows(sum_flows(counts, source_groups.select_cells(refit.training_mask))).stack()
            for counts, refit in zip(refit_counts, refits.members, strict=True)
        )
        error = ErrorEstimate(refit_probabilities.var(ddof=0).to_numpy(), refits.dof)
        table["low"], table["high"] = np.clip(error.compute_confidence_interval(table["probability"].to_numpy()), 0, 1)
    table.attrs = {"mass": (mass / mass.sum()).to_dict(), "times": [source_time, target_time]}
    logger.info(
        "Computed the transitions of obs[%r] from time %g to %g, from %d paths of model %r",
        groupby,
        source_time,
        target_time,
        n_paths,
        fit.key,
    )
    return table


def _build_transition_axes(column: pd.Series) -> tuple[pd.Index, pd.Index]:
    """Return the source and target labels for all categories of `column`. The targets end with `UNASSIGNED`."""
    names = [name for name in map(str, pd.Categorical(column).categories) if name]
    if UNASSIGNED not in names and is_unlabeled(column).any():
        names.append(UNASSIGNED)
    require_memory(f"A table of {len(names):,} groups", 100.0 * len(names) ** 2, "Merge some groups.")
    sources = to_column_names(names, str(column.name))
    targets = sources.drop(UNASSIGNED, errors="ignore").append(pd.Index([UNASSIGNED]))
    return sources.rename("source"), targets.rename("target")


def _normalize_flows(flows: pd.DataFrame) -> pd.DataFrame:
    """Return `flows` with each row divided by its sum. A row without flow becomes NaN."""
    return flows.div(flows.sum(axis=1), axis=0)
