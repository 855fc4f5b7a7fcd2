"""Groups of cells: their labels and colors, and the stored tables of probabilities over them."""

import json
import re
import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.experimental.backed import Dataset2D

from cellsde._adata.read.fields import find_name_indices, load_into_memory, mask_r_integer_na, read_column, to_list
from cellsde._adata.store.cells import hash_labels, hash_states
from cellsde._adata.store.entries import write_results
from cellsde._adata.store.type_tags import PROBABILITIES_TAG, has_type_tag
from cellsde._analysis.fates import LabeledReference
from cellsde._analysis.transition import Landmarks
from cellsde._checks import format_values
from cellsde._numerics.neighbors import select_landmarks

if TYPE_CHECKING:
    from cellsde._adata.store.cells import MatchedCells
    from cellsde._adata.store.fit import Fit

#: The group of paths that end far from every cell. It includes cells with this label, or with none.
UNASSIGNED = "unassigned"
MAX_GROUPS = 1000
#: The maximum number of cells from which the endpoints of paths are labeled.
MAX_REFERENCE_CELLS = 4000
#: The minimum number of cells in a group for which lineage statistics are reported.
MIN_FATE_CELLS = 5


class Groups(NamedTuple):
    """The group labels of a set of cells. `rows` is ascending, and `codes` has each row's index in `names`."""

    rows: np.ndarray
    codes: np.ndarray
    names: list[str]  #: The groups that occur, in the order of the column's categories, then `UNASSIGNED`.

    @property
    def sizes(self) -> pd.Series:
        """The number of cells in each group."""
        return pd.Series(np.bincount(self.codes, minlength=len(self.names)), self.names)

    def select_cells(self, mask: np.ndarray) -> Groups:
        """Return the cells that `mask`, which covers all rows of the AnnData, selects. All `names` are kept."""
        return Groups(self.rows[mask[self.rows]], self.codes[mask[self.rows]], self.names)

    def sum_by_group(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values`, of shape (cells, ...), within each group, with shape (groups, ...)."""
        totals = np.zeros((len(self.names), *values.shape[1:]))
        np.add.at(totals, self.codes, values)
        return totals

    def build_reference(self, x: np.ndarray, time: float, device: str) -> LabeledReference:
        """Return the labeled landmarks, selected from these cells, that assign a group to paths ending at `time`."""
        landmark_rows = select_landmarks(x, MAX_REFERENCE_CELLS, self.rows, device)
        return LabeledReference(
            Landmarks(x[landmark_rows], time, device),
            landmark_rows,
            self.codes[np.searchsorted(self.rows, landmark_rows)],
            len(self.names),
        )

    def compute_fractions(self, codes: np.ndarray, weights: np.ndarray) -> pd.Series:
        """Return the weighted fraction of each group among observed or simulated cells, whose `codes` index `names`."""
        return pd.Series(np.bincount(codes, weights, len(self.names)) / weights.sum(), self.names)


def get_bracketing_times(cells: MatchedCells, time: float) -> np.ndarray:
    """Return the snapshot time equal to `time`, else the two around it, or all if `time` is outside their range."""
    times = cells.time_range.times
    return np.unique([times[times <= time][-1], times[times >= time][0]]) if times[0] <= time <= times[-1] else times


def has_complete_snapshots(cells: MatchedCells, time: float) -> bool:
    """Return whether the snapshots that bracket `time` still have all their fitted cells."""
    times = get_bracketing_times(cells, time)
    return bool(
        np.isin(cells.time[cells.is_fitted], times).sum()
        >= cells.snapshot_sizes[np.isin(cells.time_range.times, times)].sum()
    )


def get_bracketing_rows(cells: MatchedCells, time: float, caller: str) -> np.ndarray:
    """Return the rows of the snapshots that bracket `time`. Raise `ValueError` if one of them is incomplete."""
    times = get_bracketing_times(cells, time)
    for snapshot_time in times:
        cells.validate_complete_snapshot(snapshot_time, caller)
    return np.flatnonzero(cells.is_fitted & np.isin(cells.time, times))


def count_rare_groups(
    adata: AnnData, cells: MatchedCells, groupby: str, time: float, minimum: int = MIN_FATE_CELLS
) -> pd.Series:
    """Return the size of each group with fewer than `minimum` cells at `time`.

    The result is empty if `obs[groupby]` or some cells at `time` were removed.
    """
    if groupby not in adata.obs or not has_complete_snapshots(cells, time):
        return pd.Series(dtype=int)
    column = read_column(adata, groupby, "groupby")
    counts = column.iloc[get_bracketing_rows(cells, time, "Counting cells")].value_counts(sort=False).rename(str)
    return counts[counts < minimum]


def read_groups_at_time(adata: AnnData, cells: MatchedCells, groupby: str, time: float, caller: str) -> Groups:
    """Return the groups of the snapshots that bracket `time`. `caller` names the analysis in error messages."""
    return read_groups(adata, groupby, get_bracketing_rows(cells, time, caller), f"{caller} reads for time {time:g}")


def read_groups(adata: AnnData, groupby: str, rows: np.ndarray, usage_clause: str) -> Groups:
    """Return the groups of `rows` in `obs[groupby]`. Cells without a label are `UNASSIGNED`.

    `usage_clause` completes "the cells that ..." in error messages.
    """
    column = read_column(adata, groupby, "groupby")
    labels = pd.Categorical(column.iloc[rows]).remove_unused_categories().rename_categories(str)
    is_missing = is_unlabeled(column)
    if is_missing[rows].all():
        raise ValueError(
            f"`obs[{groupby!r}]` has missing labels in all {len(rows):,} cells that {usage_clause}. Label them, or "
            "choose another `groupby`."
        )
    max_group_count = min(MAX_GROUPS, max(20, len(rows) // 2))
    if len(labels.categories) > max_group_count:
        raise ValueError(
            f"`obs[{groupby!r}]` has {len(labels.categories):,} distinct values among {len(rows):,} cells, too many to "
            f"be groups: the maximum is {max_group_count:,}. Cluster or bin them first."
        )
    if is_missing[rows].any():
        # The text and the source line are constant, so Python emits the warning once for all snapshots.
        message = f"`obs[{groupby!r}]` has no label for {is_missing.sum():,} cells, which count as {UNASSIGNED!r}."
        warnings.warn(message, stacklevel=1)
    names = [*labels.categories.drop([UNASSIGNED, ""], errors="ignore"), UNASSIGNED]
    return Groups(rows, labels.set_categories(names).fillna(UNASSIGNED).codes.astype(np.intp), names)


def is_unlabeled(column: pd.Series) -> np.ndarray:
    """Return whether each value of `column` is missing or empty, with shape (cells,)."""
    return (column.isna() | column.isin([""])).to_numpy()


def to_scanpy_categorical(column: pd.Series) -> pd.Categorical:
    """Return `column` as a categorical, with the category order that scanpy uses in plots."""
    adata = AnnData(obs=pd.DataFrame({"values": column.array}, index=pd.RangeIndex(len(column)).astype(str)))
    adata.strings_to_categoricals()
    return pd.Categorical(adata.obs["values"])


def get_stored_colors(adata: AnnData, groupby: str) -> dict[str, Any]:
    """Return the stored color of each group of `obs[groupby]`, or `None`, in scanpy's order of the groups."""
    column = adata.obs[groupby]
    if column.dtype == bool:  # scanpy stores two colors even if only one value occurs.
        column = column.astype(pd.CategoricalDtype([False, True]))
    values = (column.cat if isinstance(column.dtype, pd.CategoricalDtype) else to_scanpy_categorical(column)).categories
    names = values.map(str)
    stored = load_into_memory(adata.uns.get(f"{groupby}_colors", ()))
    if isinstance(stored, Mapping):
        colors = {str(name): color for name, color in stored.items()}
    else:  # R writes a vector of length 1 as a scalar. Like scanpy, ignore a list with fewer colors than groups.
        stored = [stored] if isinstance(stored, str) else list(stored)
        colors = dict(zip(names, stored, strict=False)) if len(stored) >= len(names) else {}
    # R's NA is dropped last, because scanpy stores a color for that category too.
    is_present = mask_r_integer_na(values.to_series()).notna().to_numpy()
    return {
        name: color.tolist() if isinstance(color := colors.get(name), np.ndarray) else color
        for name in names[is_present]
    }


def transfer_labels(source: AnnData, target: AnnData, labels: dict[str, pd.Series], rows: np.ndarray) -> None:
    """Write the values of each of `labels` at `rows` of `source` to `target.obs`, and copy their colors."""
    for key, column in labels.items():
        target.obs[key] = column.array[rows]
        target.uns.pop(colors_key := f"{key}_colors", None)
        if isinstance(stored_colors := source.uns.get(colors_key), Mapping):
            target.uns[colors_key] = deepcopy(stored_colors)
        elif stored_colors is not None and all(color is not None for color in get_stored_colors(source, key).values()):
            target.uns[colors_key] = np.array(list(get_stored_colors(source, key).values()))


def to_column_names(names: list[str], groupby: str) -> pd.Index:
    """Return the group `names` as column names that h5ad and zarr can store. Both treat a slash as a path separator."""
    column_names = pd.Index([re.sub(r"[/\\]", "|", name) for name in names])
    is_reserved = column_names.str.fullmatch(r"\.+|_index|\.z(attrs|array|group)|zarr\.json")
    if (is_invalid := column_names.duplicated(keep=False) | is_reserved).any():
        raise ValueError(
            f"`obs[{groupby!r}]` has groups that cannot be stored as distinct columns: "
            f"{format_values(np.array(names)[is_invalid])}. Rename them."
        )
    return column_names


def is_probability_table(entry: Any) -> bool:
    """Return whether `entry` is a table with an `UNASSIGNED` column, the only marker that survives `concat`."""
    return isinstance(entry, pd.DataFrame | Dataset2D) and UNASSIGNED in entry.columns


def read_obsm_table(adata: AnnData, key: str) -> pd.DataFrame:
    """Return `obsm[key]` as an in-memory data frame, also if `anndata.experimental.read_lazy` left it on disk."""
    return pd.DataFrame(load_into_memory(adata.obsm[key]))


def has_probability_record(adata: AnnData, key: str) -> bool:
    """Return whether `uns[key]` is the record of a table of probabilities, or a fragment of one."""
    return has_type_tag(adata.uns.get(key), PROBABILITIES_TAG)


@dataclass(frozen=True)
class Probabilities:
    """A result of `tl.fates` or `tl.ancestors`. `table` has shape (cells, groups), and the original group names."""

    table: pd.DataFrame
    groupby: str
    time: float

    def write_table(self, adata: AnnData, fit: Fit, cells: MatchedCells, key: str) -> None:
        """Write the table to `obsm[key]`, and its record to `uns[key]`."""
        names = list(self.table.columns)
        record = {
            "mark": PROBABILITIES_TAG,
            "groupby": self.groupby,
            "time": self.time,
            "groups": json.dumps(names),
            "fit": fit.id,
            "labels": np.unique(_hash_labeled_states(adata, cells, self.groupby)),
        }
        write_results(
            adata,
            fit,
            obsm={key: self.table.set_axis(to_column_names(names, self.groupby), axis=1)},
            uns={key: record},
        )

    @classmethod
    def from_adata(cls, adata: AnnData, fit: Fit, key: str | None) -> Probabilities:
        """Return the table in `obsm[key]`, by default the fates of `fit`. Raise `ValueError` if it is stale."""
        key = fit.keys.get_key("fates") if key is None else key
        if not isinstance(key, str) or key not in adata.obsm or not has_probability_record(adata, key):
            function_name = "tl.ancestors" if key == fit.keys.get_key("ancestors") else "tl.fates"
            raise KeyError(
                f"`adata` has no fates under {key!r}. Run `{function_name}` first, or pass their key as `fates_key`."
            )
        record = load_into_memory(adata.uns[key])
        if record.get("fit") != fit.id:
            raise ValueError(
                f"`obsm[{key!r}]` comes from another fit than `uns[{fit.key!r}]`. Run `tl.fates` again, or "
                "select its model with `key`."
            )
        names, groupby, cells = json.loads(record["groups"]), record["groupby"], fit.match_cells(adata)
        has_label_hashes = "labels" in record and groupby in adata.obs
        if has_label_hashes and not _has_unchanged_labels(adata, cells, groupby, record["labels"]):
            raise ValueError(
                f"`obs[{groupby!r}]` has changed since `obsm[{key!r}]` was computed, so that table describes the "
                "earlier groups. Run `tl.fates` or `tl.ancestors` again."
            )
        table = read_obsm_table(adata, key).reindex(columns=to_column_names(names, groupby)).set_axis(names, axis=1)
        if table[cells.is_fitted].isna().any(axis=None):
            raise ValueError(
                f"`obsm[{key!r}]` has lost groups or cells, as after `anndata.concat` with other results. "
                "Run `tl.fates` or `tl.ancestors` again."
            )
        return cls(table, groupby, float(record["time"]))

    def resolve_groups(self, groups: Any) -> list[str]:
        """Return the distinct original names in the argument `groups`, which may also contain stored column names."""
        names = list(self.table.columns)
        names_by_column = dict(zip(to_column_names(names, self.groupby), names, strict=True))
        requested = [names_by_column.get(str(group), group) for group in to_list(groups)]
        indices = find_name_indices(
            self.table.columns, requested, "groups", f"the fates ({format_values(names, limit=20)})"
        )
        return list(self.table.columns[pd.unique(indices)])


def _has_unchanged_labels(adata: AnnData, cells: MatchedCells, groupby: str, stored_hashes: np.ndarray) -> bool:
    """Return whether each fitted cell has the group that it had when `stored_hashes` were computed."""
    # Earlier releases hashed the missing value of a nullable dtype as "<NA>".
    return any(
        np.isin(_hash_labeled_states(adata, cells, groupby, missing_text), stored_hashes).all()
        for missing_text in ("nan", "<NA>")
    )


def _hash_labeled_states(adata: AnnData, cells: MatchedCells, groupby: str, missing_text: str = "nan") -> np.ndarray:
    """Return a 32-bit hash of each fitted cell's coordinates and label, independent of its name and its row."""
    state_hashes = (hash_states(cells.x) >> np.uint64(32)).astype(np.uint32)
    return (state_hashes ^ hash_labels(adata, groupby, missing_text))[cells.is_fitted]
