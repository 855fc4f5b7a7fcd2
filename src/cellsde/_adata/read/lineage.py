"""Readers for lineage constraints: the permitted transitions between groups, and clone barcodes."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse.csgraph import shortest_path

from cellsde._checks import format_values

from .fields import read_column, to_list

#: Maps each group to its direct successors.
type Lineage = Mapping[Any, Any]
MAX_LINEAGE_GROUP_COUNT = 1000
#: The strings, in lower case, that represent a missing label in files.
MISSING_LABELS = ("", "nan", "none", "na", "n/a", "<na>")


def serialize_lineage(lineage_key: str | None, lineage: Lineage | None) -> str | None:
    """Validate both arguments, and return `lineage` as JSON with string labels, or `None` if both are `None`."""
    if (lineage_key is None) != (lineage is None):
        missing_name = "lineage" if lineage is None else "lineage_key"
        raise ValueError(
            f"`lineage` and `lineage_key` must be passed together, but `{missing_name}` is None. `lineage` maps each "
            "group to its successors, and `lineage_key` names the `.obs` column of groups."
        )
    if lineage is None:
        return None
    if not isinstance(lineage, Mapping):
        raise TypeError(f"`lineage` must be a dict from each group to its successors, not {lineage!r}.")
    if not lineage:
        raise ValueError("`lineage` must be a dict with at least one group, but it is empty.")
    return json.dumps(
        {_format_label(group): sorted(map(_format_label, to_list(successors))) for group, successors in lineage.items()}
    )


def read_lineage_groups(
    adata: AnnData, key: str, lineage: Mapping[str, list[str]], mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the group codes, of shape (cells,), and the permitted transitions, of shape (groups + 1, groups + 1).

    A cell has the code −1, which indexes the last row and column of that boolean matrix, if its label is missing or
    occurs neither in `lineage` nor among the cells in `mask`.
    """
    column = read_column(adata, key, "lineage_key")
    all_successors = {successor for successors in lineage.values() for successor in successors}
    categories = set(map(_format_label, pd.Categorical(column).categories))
    # A group that is both a key and a successor is an intermediate state, which need not have been sampled.
    if unknown_groups := sorted((all_successors ^ lineage.keys()) - categories):
        raise KeyError(
            f"`lineage` names groups that `obs[{key!r}]` doesn't have: {format_values(unknown_groups)}. "
            f"Choose from {format_values(sorted(categories), limit=20)}."
        )
    labels = _normalize_labels(column)
    names = pd.Index(sorted(all_successors | lineage.keys() | set(labels[mask].dropna().unique())))
    if len(names) > MAX_LINEAGE_GROUP_COUNT:
        raise ValueError(
            f"`lineage_key`: `obs[{key!r}]` has {len(names):,} groups; expected at most {MAX_LINEAGE_GROUP_COUNT:,}."
        )
    adjacency = np.zeros((len(names) + 1, len(names) + 1))
    for group, successors in lineage.items():
        adjacency[names.get_loc(group), names.get_indexer(successors)] = 1
    is_permitted = np.isfinite(shortest_path(adjacency, unweighted=True))
    is_permitted[np.append(~names.isin(lineage), True)] = True
    is_permitted[:, -1] = True
    return names.get_indexer(labels), is_permitted


def read_clone_codes(adata: AnnData, key: str, mask: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the clone code of each cell in `mask`, or −1 unless its clone was observed at several times.

    `time` and the result have shape (masked cells,).
    """
    labels = _normalize_labels(read_column(adata, key, "clone_key")[mask])
    codes = pd.factorize(labels.mask(labels == "-1"), sort=True)[0]
    time_counts = pd.Series(time).groupby(codes).transform("nunique").to_numpy()
    if not (spans_several_times := (codes >= 0) & (time_counts > 1)).any():
        raise ValueError(
            f"`clone_key`: no clone of `obs[{key!r}]` was observed at more than one time; expected at least one. "
            "Check that each clone has the same label at all times, or omit `clone_key`."
        )
    return np.where(spans_several_times, codes, -1)


def _normalize_labels(column: pd.Series) -> pd.Series:
    """Return the labels as strings, with NaN for missing values and for `MISSING_LABELS`."""
    codes, unique_labels = pd.factorize(column)
    texts = [np.nan if (text := _format_label(label)).lower() in MISSING_LABELS else text for label in unique_labels]
    return pd.Series(np.array([*texts, np.nan], dtype=object)[codes])


def _format_label(label: Any) -> str:
    """Return `label` as a string, which is the same for 2 and 2.0."""
    return str(label).removesuffix(".0") if isinstance(label, float | np.floating) else str(label).strip()
