"""Propagation of the cells of an AnnData to their groups at another time, and expression along the lineages."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import find_name_indices
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.fit import Fit
from cellsde._analysis.fates import Cohort, compute_descendant_counts
from cellsde._analysis.transition import MAX_POOLED_PATHS, TransitionOperator, get_default_path_count
from cellsde._analysis.trends import (
    AncestorSnapshot,
    ExpressionEstimate,
    estimate_lineage_expression,
    interpolate_trends,
)
from cellsde._checks import format_values, require_count, require_device, require_jobs, require_memory
from cellsde._numerics.sampling import subsample_rows

from .groups import Groups, read_groups_at_time
from .measurements import GeneMeasurements

#: `Lineages` subsamples each snapshot to this many cells, except the last one, which defines the groups.
MAX_TRACED_CELLS = 4000


@dataclass(frozen=True)
class PathOptions:
    """The validated public arguments that control the simulation of paths."""

    n_paths: int | None
    rng: np.random.Generator
    device: str
    n_jobs: int | None

    def __post_init__(self) -> None:
        if self.n_paths is not None:
            require_count("n_paths", self.n_paths, 100)
        require_device(self.device)
        require_jobs(self.n_jobs)

    def build_operator(self, fit: Fit) -> TransitionOperator:
        """Return the transition operator of `fit`. This imports torch and draws a seed, so call it after validation."""
        path_count = self.n_paths or get_default_path_count(len(fit.time_range.times))
        require_memory(f"{path_count:,} paths", path_count * (100.0 + 32 * fit.space.n_comps), "Reduce `n_paths`.")
        seed = int(self.rng.integers(2**63))
        return TransitionOperator(
            fit.process, path_count, seed, self.device, self.n_jobs, self.n_paths or MAX_POOLED_PATHS
        )


def parse_target_time(fit: Fit, parameter: str, value: Any) -> float:
    """Return the time in the argument `value`. Raise `ValueError` if it precedes the first snapshot."""
    time = fit.parse_time(parameter, value)
    if time < fit.time_range.times[0]:
        raise ValueError(
            f"`{parameter}` is {time:g}, before the first snapshot at {fit.time_range.times[0]:g}. Choose a later time."
        )
    return time


def split_into_cohorts(cells: MatchedCells) -> list[Cohort]:
    """Return one cohort per snapshot of fitted cells, followed by one per time of the other cells with coordinates."""
    fitted_cohorts = [
        Cohort(rows, time, is_full_snapshot=len(rows) == size)
        for time, size in zip(cells.time_range.times, cells.snapshot_sizes, strict=True)
        if len(rows := cells.get_snapshot_rows(time))
    ]
    unfitted_rows = np.flatnonzero(cells.has_coordinates & ~cells.is_fitted)
    times = cells.model_time[unfitted_rows]
    return fitted_cohorts + [
        Cohort(unfitted_rows[times == time], time, is_full_snapshot=False) for time in np.unique(times)
    ]


def count_group_descendants(
    fit: Fit, cells: MatchedCells, cohorts: list[Cohort], groups: Groups, time: float, options: PathOptions
) -> np.ndarray:
    """Return each cell's expected number of descendants in each group at `time`, with shape (cells, groups).

    For a cell later than `time`, the row is the distribution of its ancestor's group. Only `cohorts` are simulated.
    """
    label_codes = (
        groups.codes
        if cells.lineage_constraint is None
        else cells.lineage_constraint.combine_codes(groups.codes, groups.rows)
    )
    require_memory(
        f"{len(groups.names):,} groups for {len(cells.x):,} cells",
        24.0 * len(cells.x) * max(len(groups.names), len(np.unique(label_codes))),
        "Merge some groups.",
    )
    reference = groups.build_reference(cells.x, time, options.device)
    simulated_cohorts = [cohort for cohort in cohorts if not (cohort.is_full_snapshot and cohort.time == time)]
    counts = compute_descendant_counts(
        options.build_operator(fit), cells.x, simulated_cohorts, reference, cells.lineage_constraint
    )
    return fill_unsimulated_counts(counts, cells, groups, time)


def fill_unsimulated_counts(counts: np.ndarray, cells: MatchedCells, groups: Groups, time: float) -> np.ndarray:
    """Return `counts`, of shape (cells, groups), with the rows that need no simulation filled in place.

    A cell that was observed at `time` gets its own group, and a cell without coordinates gets `UNASSIGNED`.
    """
    if time in cells.time_range.times:
        counts[groups.rows] = np.eye(len(groups.names))[groups.codes]
    counts[~cells.has_coordinates, -1] = 1
    return counts


def get_reduced_path_count(time_count: int) -> int:
    """Return the number of paths per snapshot for a result that is averaged over cells, fewer than for `tl.fates`."""
    return int(np.clip(24_000 // (time_count - 1), 2000, 8000))


class Lineages:
    """The cells of each snapshot, weighted as the ancestors of each fate. The weights are computed on first use."""

    def __init__(self, adata: AnnData, fit: Fit, groupby: str, options: PathOptions, caller: str) -> None:
        self._adata, self._fit, self._cells = adata, fit, fit.match_cells(adata)
        self._options = replace(options, n_paths=options.n_paths or get_reduced_path_count(len(fit.time_range.times)))
        self._groups = read_groups_at_time(adata, self._cells, groupby, fit.time_range.times[-1], caller)
        self.fates, self.times = pd.Index(self._groups.names[:-1]), self._cells.times
        self.sizes = self._groups.sizes  #: The number of cells of each fate in the last snapshot.
        if len(self.times) < 2:
            raise ValueError(
                f"`adata` contains only the last snapshot, and {caller} requires at least 2. Use the whole AnnData."
            )
        self._cells.warn_if_cells_removed("the trends are based")

    def resolve_fates(self, names: Any, parameter: str) -> np.ndarray:
        """Return the distinct indices of `names` in `fates`, or all indices if `names` is `None`."""
        description = f"the groups of the last snapshot ({format_values(self.fates, limit=20)})"
        return pd.unique(find_name_indices(self.fates, self.fates if names is None else names, parameter, description))

    def measure_snapshot_means(self, gene_indices: np.ndarray, fate_indices: np.ndarray) -> ExpressionEstimate:
        """Return the measured mean expression in each lineage, with shape (snapshots, fates, genes).

        `gene_indices` index the decoder, and `fate_indices` index `fates`.
        """
        measurements = GeneMeasurements(self._adata, self._fit, gene_indices)
        estimates = [
            estimate_lineage_expression(
                snapshot.select_groups(fate_indices).lineage_weights, measurements.iterate_blocks(rows)
            )
            for rows, snapshot in self._ancestor_snapshots
        ]
        return ExpressionEstimate(*np.stack(estimates, axis=1))

    def estimate_trends(
        self, times: np.ndarray, gene_indices: np.ndarray, fate_indices: np.ndarray
    ) -> ExpressionEstimate:
        """Return the expression in each lineage at ascending `times` in the fitted range, as (times, fates, genes)."""
        measured = self.measure_snapshot_means(gene_indices, fate_indices)
        snapshots = [snapshot.select_groups(fate_indices) for _, snapshot in self._ancestor_snapshots]
        return interpolate_trends(
            self._options.build_operator(self._fit), snapshots, measured, self._fit.decoder, gene_indices, times
        )

    @cached_property
    def _ancestor_snapshots(self) -> list[tuple[np.ndarray, AncestorSnapshot]]:
        """The rows of each snapshot, and their expected descendants in each fate."""
        cells, (*earlier_times, last_time) = self._cells, self.times
        cohorts = [
            Cohort(
                np.sort(subsample_rows(cells.x, MAX_TRACED_CELLS, cells.get_snapshot_rows(time))),
                time,
                is_full_snapshot=True,
            )
            for time in earlier_times
        ]
        counts = count_group_descendants(self._fit, cells, cohorts, self._groups, last_time, self._options)
        return [
            (rows, AncestorSnapshot(time, cells.x[rows], cells.get_observations(rows).weights, counts[rows]))
            for rows, time, _ in [*cohorts, Cohort(self._groups.rows, last_time, is_full_snapshot=True)]
        ]
