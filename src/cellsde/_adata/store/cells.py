"""Matching the rows of an AnnData to the cells of a fit, after subsetting, reordering or renaming."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import mask_r_integer_na, read_column
from cellsde._adata.read.fit_input import FitInput, InputFields
from cellsde._adata.read.state_space import StateSpace
from cellsde._adata.read.times import parse_time_argument
from cellsde._data.observations import LineageConstraint, Observations
from cellsde._data.time_range import TimeRange, round_to_times
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.sampling import subsample_rows

#: The suffix and the prefix that concatenating samples adds to cell names.
BATCH_AFFIX_PATTERNS = (r"[-_:.][^-_:.]*$", r"^[^-_:.]*[-_:.]")
#: A cell without a time takes that of its nearest neighbor among at most this many fitted cells.
MAX_TIME_REFERENCE_CELLS = 5000


@dataclass(frozen=True)
class CellIndex:
    """The data that a fit stores about each cell of its AnnData. Every per-cell array has shape (cells,)."""

    state_hash: np.ndarray  #: The hash of the coordinates.
    name_hash: np.ndarray
    label_hash: np.ndarray  #: The hash of the time label, because names and coordinates can repeat across samples.
    time: np.ndarray
    is_fitted: np.ndarray
    sample: np.ndarray | None = None
    group: np.ndarray | None = None  #: `group` and `permitted` are defined as in `Observations`.
    permitted: np.ndarray | None = None

    @classmethod
    def from_fit_input(cls, adata: AnnData, fit_input: FitInput) -> Self:
        """Return the index of all cells in `adata`, which `fit_input` was read from."""
        hashes = hash_cells(adata, fit_input.x, fit_input.source.time_key)
        group = None if fit_input.group_codes is None else fit_input.group_codes.astype(np.int16)
        return cls(
            *hashes, fit_input.time, fit_input.fit_mask, fit_input.sample_codes, group, fit_input.observations.permitted
        )

    def append_unfitted(self, new_index: Self) -> Self:
        """Return this index followed by the cells of `new_index`, which get sample 0 and no lineage group."""
        own_arrays, new_arrays = ((*index.hashes, index.time, index.is_fitted) for index in (self, new_index))
        sample = None if self.sample is None else np.pad(self.sample, (0, len(new_index.time)))
        group = None if self.group is None else np.pad(self.group, (0, len(new_index.time)), constant_values=-1)
        state_hash, name_hash, label_hash, time, is_fitted = map(
            np.concatenate, zip(own_arrays, new_arrays, strict=True)
        )
        return type(self)(state_hash, name_hash, label_hash, time, is_fitted, sample, group, self.permitted)

    @property
    def hashes(self) -> tuple[np.ndarray, ...]:
        """The hashes of the coordinates, the names and the time labels, which together identify a cell."""
        return self.state_hash, self.name_hash, self.label_hash


@dataclass(frozen=True)
class MatchedCells:
    """The rows of an AnnData, matched to the cell index of a fit. Every per-cell array has one entry per row."""

    x: np.ndarray
    time: np.ndarray  #: NaN for a cell whose label cannot be parsed.
    is_fitted: np.ndarray
    sample: np.ndarray | None
    time_range: TimeRange
    snapshot_sizes: np.ndarray  #: The number of fitted cells of each snapshot, at the time of the fit.
    index_rows: np.ndarray  #: Each row's position in the fit's `CellIndex`, or −1.
    lineage_constraint: LineageConstraint | None  #: The known lineage, if the fit had one.

    def get_snapshot_rows(self, time: float) -> np.ndarray:
        """Return the ascending rows of the fitted cells at `time`."""
        return np.flatnonzero(self.is_fitted & (self.time == time))

    @cached_property
    def times(self) -> np.ndarray:
        """The ascending times of the snapshots that still have fitted cells."""
        self.validate_has_fitted_cells()
        return np.unique(self.time[self.is_fitted])

    def validate_has_fitted_cells(self) -> None:
        """Raise `ValueError` if no row is a fitted cell."""
        if not self.is_fitted.any():
            raise ValueError(
                f"`adata` has {len(self.x):,} cells, but none of the cells that the model was fitted on. "
                "Use the whole AnnData."
            )

    def get_observations(self, rows: np.ndarray) -> Observations:
        """Return the coordinates, times and samples of `rows`."""
        return Observations(self.x, self.time, self.sample)[rows]

    def validate_complete_snapshot(self, time: float, caller: str) -> None:
        """Raise `ValueError` if fitted cells at `time` were removed. `caller` names the analysis that requires them."""
        fitted_count = self.snapshot_sizes[np.searchsorted(self.time_range.times, time)]
        if (removed_count := fitted_count - len(self.get_snapshot_rows(time))) > 0:
            raise ValueError(
                f"{removed_count:,} of the {fitted_count:,} cells that were fitted at time {time:g} are no longer "
                f"in `adata`, and {caller} requires them all. Run it on the whole AnnData and subset afterwards, or "
                "fit again."
            )

    def warn_if_cells_removed(self, result_clause: str, time: float | None = None) -> None:
        """Warn if fitted cells were removed from the snapshot at `time`, or by default from any snapshot.

        `result_clause` names the affected result, as in "the trends are based".
        """
        fitted_count = (
            self.snapshot_sizes.sum()
            if time is None
            else self.snapshot_sizes[np.searchsorted(self.time_range.times, time)]
        )
        if (
            removed_count := fitted_count
            - (self.is_fitted.sum() if time is None else len(self.get_snapshot_rows(time)))
        ) > 0:
            time_clause = "" if time is None else f" at time {time:.10g}"
            warnings.warn(
                f"{removed_count:,} of the {fitted_count:,} cells that were fitted{time_clause} are no longer in "
                f"`adata`, so {result_clause} on the remaining cells. "
                "For the full time course, use the whole AnnData.",
                stacklevel=3,
            )

    @cached_property
    def has_coordinates(self) -> np.ndarray:
        """Whether each row has finite coordinates. Every fitted cell does."""
        return self.is_fitted if self.is_fitted.all() else np.isfinite(self.x).all(1)

    @property
    def signed_interval_duration(self) -> np.ndarray:
        """The duration of the interval after each row's time; at the last time, minus that of the interval before."""
        times = self.time_range.times
        return np.append(np.diff(times), times[-2] - times[-1])[np.searchsorted(times, self.model_time, "right") - 1]

    @cached_property
    def model_time(self) -> np.ndarray:
        """The time at which the model is evaluated for each row.

        It is the row's time, clipped to the fitted range. If that is unknown, it is the time of the nearest fitted
        cell.
        """
        time = self.time.clip(*self.time_range.times[[0, -1]])
        is_unknown = np.isnan(time) & self.has_coordinates
        if is_unknown.any() and not self.is_fitted.any() and not self.time_range.autonomous:
            raise ValueError(
                f"{is_unknown.sum():,} cells have no time that the model can parse, and `adata` has no fitted cells "
                "to infer one from. Fill in the time column of the fit, or let `tl.ingest` estimate their times."
            )
        if is_unknown.any() and self.is_fitted.any():
            reference_rows = subsample_rows(self.x, MAX_TIME_REFERENCE_CELLS, np.flatnonzero(self.is_fitted))
            time[is_unknown] = time[
                reference_rows[NeighborIndex(self.x[reference_rows]).find_nearest(self.x[is_unknown])]
            ]
        return np.nan_to_num(time, nan=self.time_range.times[0])


def hash_states(x: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row of `x`, with shape (rows,). Equal values hash equally in any dtype."""
    hashes = np.empty(len(x), dtype=np.uint64)
    multipliers = pd.util.hash_array(np.arange(1, x.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    block_size = max(1, 2**16 // x.shape[1])
    for start in range(0, len(x), block_size):
        # Adding 0 converts −0 to 0.
        bits = np.add(x[start : start + block_size], 0.0, dtype=np.float64).view(np.uint64)
        # Without the shift, flipping the signs of two columns would cancel in the sum.
        hashes[start : start + block_size] = (bits ^ (bits >> np.uint64(32))) @ multipliers
    return hashes


def hash_cell_names(names: pd.Index) -> np.ndarray:
    """Return a 64-bit hash of each name, with shape (cells,)."""
    return pd.util.hash_array(np.asarray(names, dtype=object), categorize=False)


def hash_labels(adata: AnnData, key: str, missing_text: str = "nan") -> np.ndarray:
    """Return a 32-bit hash of each value of `obs[key]`, with shape (cells,), or zeros if the column is absent.

    Labels are hashed as strings, so that 2 and 2.0 are equal. A missing value is hashed as `missing_text`.
    """
    if key not in adata.obs:
        return np.zeros(adata.n_obs, dtype=np.uint32)
    codes, labels = pd.factorize(mask_r_integer_na(adata.obs[key]))
    texts = np.array([*(str(label).removesuffix(".0") for label in labels), missing_text], dtype=object)
    return pd.util.hash_array(texts).astype(np.uint32)[codes]


def hash_cells(adata: AnnData, x: np.ndarray, time_key: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the hashes of each cell's coordinates `x`, name and time label, each with shape (cells,)."""
    return hash_states(x), hash_cell_names(adata.obs_names), hash_labels(adata, time_key)


def match_cells(
    adata: AnnData, index: CellIndex, space: StateSpace, source: InputFields, time_range: TimeRange
) -> MatchedCells:
    """Return the rows of `adata` matched to `index`. Cells that are not in `index` get the time of their label.

    Raise `ValueError` if the coordinates or the times of fitted cells have changed.
    """
    x = space.read_coordinates(adata)
    hashes, stored_hashes = hash_cells(adata, x, source.time_key), index.hashes
    index_rows = (
        np.arange(len(x))
        if all(map(np.array_equal, hashes, stored_hashes, strict=True))
        else _find_index_rows(hashes, stored_hashes)
    )
    is_indexed = index_rows >= 0
    time, is_fitted = np.where(is_indexed, index.time[index_rows], np.nan), is_indexed & index.is_fitted[index_rows]
    if not is_indexed.all():
        _validate_new_cells(
            adata.obs_names[~is_indexed & ~pd.Index(hashes[0]).isin(index.state_hash)], index_rows, index, space
        )
    if (is_relabeled := ~is_indexed | (hashes[2] != index.label_hash[index_rows])).any():
        label_times = read_cell_times(adata, index, source, time_range)
        is_relabeled &= ~np.isnan(label_times)
        _validate_unchanged_times(
            time[is_relabeled & is_fitted], label_times[is_relabeled & is_fitted], source.time_key
        )
        time[is_relabeled] = label_times[is_relabeled]
    snapshot_sizes = np.bincount(np.searchsorted(time_range.times, index.time[index.is_fitted]))
    sample = None if index.sample is None else index.sample[index_rows]
    constraint = LineageConstraint.from_groups(index.group, index.permitted)
    return MatchedCells(
        x,
        time,
        is_fitted,
        sample,
        time_range,
        snapshot_sizes,
        index_rows,
        constraint and constraint.select_rows(index_rows),
    )


def read_cell_times(adata: AnnData, index: CellIndex, source: InputFields, time_range: TimeRange) -> np.ndarray:
    """Return each cell's time, with shape (cells,): that of its label in the fit, else the parsed label, else NaN."""
    if source.time_key not in adata.obs:
        return np.full(adata.n_obs, np.nan)
    _, first_rows, codes = np.unique(
        hashes := hash_labels(adata, source.time_key), return_index=True, return_inverse=True
    )
    fitted_times = pd.Series(index.time[index.is_fitted]).groupby(index.label_hash[index.is_fitted]).first()
    label_times = fitted_times.reindex(hashes[first_rows]).to_numpy(copy=True)
    column = read_column(adata, source.time_key, "time_key").iloc[first_rows]
    is_missing, labels = column.isna().to_numpy(), column.tolist()
    for code in np.flatnonzero(np.isnan(label_times) & ~is_missing):
        with suppress(TypeError, ValueError):
            (label_times[code],) = parse_time_argument("time", [labels[code]], source.time_unit, source.time_names)
    return round_to_times(label_times, time_range.times)[codes]


def _validate_unchanged_times(fitted_times: np.ndarray, current_times: np.ndarray, time_key: str) -> None:
    """Raise `ValueError` if `current_times` differ from `fitted_times`. The format of the labels may differ."""
    if (is_changed := fitted_times != current_times).any():
        raise ValueError(
            f"`obs[{time_key!r}]` has changed since the fit, in {is_changed.sum():,} cells: one that was fitted at "
            f"{fitted_times[is_changed][0]:g} is now at {current_times[is_changed][0]:g}. "
            "Fit again, or restore the earlier times."
        )


def _validate_new_cells(names: pd.Index, index_rows: np.ndarray, index: CellIndex, space: StateSpace) -> None:
    """Raise `ValueError` if the unmatched cells `names` are indexed cells whose coordinates have changed.

    They are if they have the names of indexed cells that are now absent. Warn if no indexed cell is present.
    """
    is_removed = ~np.isin(np.arange(len(index.time)), index_rows)
    removed_name_hashes = index.name_hash[is_removed if is_removed.all() else is_removed & index.is_fitted]
    if names.empty or not len(removed_name_hashes):
        return
    name_variants = [names, *(names.str.replace(pattern, "", regex=True) for pattern in BATCH_AFFIX_PATTERNS)]
    changed_count = np.any(
        [np.isin(hash_cell_names(variant), removed_name_hashes) for variant in name_variants], axis=0
    ).sum()
    # Barcodes repeat between samples, so a minority of equal names is expected among new cells.
    if changed_count > min(len(names), len(removed_name_hashes)) / 2:
        raise ValueError(
            f"`{space.field_name}` has changed since the fit, in {changed_count:,} of {len(index_rows):,} cells, "
            "so the model no longer describes it. Fit again, or restore the earlier coordinates. If these are other "
            "cells with the same names, map them with `tl.ingest`."
        )
    if is_removed.all():
        warnings.warn(
            f"The model was fitted on none of these cells, and assumes that `{space.field_name}` is in its fitted "
            "coordinates. If the coordinates were computed separately, map the cells with `tl.ingest`.",
            stacklevel=5,
        )


def _find_index_rows(hashes: tuple[np.ndarray, ...], stored_hashes: tuple[np.ndarray, ...]) -> np.ndarray:
    """Return the position of each cell in `stored_hashes`, or −1, with shape (cells,).

    The coordinates must be equal. Matches in which the name and the time label are also equal take precedence.
    """
    index_rows, is_available = np.full(len(hashes[0]), -1), np.ones(len(stored_hashes[0]), dtype=bool)
    for hash_indices in ((0, 1, 2), (0, 1), (0, 2), (0,)):
        unmatched_rows, available_rows = np.flatnonzero(index_rows < 0), np.flatnonzero(is_available)
        combined, stored_combined = (
            reduce(np.bitwise_xor, (cell_hashes[i] for i in hash_indices)) for cell_hashes in (hashes, stored_hashes)
        )
        index_rows[unmatched_rows] = np.append(available_rows, -1)[
            _match_hashes(combined[unmatched_rows], stored_combined[available_rows])
        ]
        is_available[index_rows[index_rows >= 0]] = False
    return index_rows


def _match_hashes(hashes: np.ndarray, stored_hashes: np.ndarray) -> np.ndarray:
    """Return the position of each of `hashes` in `stored_hashes`, or −1. No position is used twice."""

    def make_unique(values: np.ndarray) -> pd.Index:
        index = pd.Index(values)
        return index if index.is_unique else index + pd.Series(values).groupby(values).cumcount().to_numpy(np.uint64)

    return make_unique(stored_hashes).get_indexer(make_unique(hashes))
