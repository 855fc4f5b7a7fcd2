"""Numeric times from labels or from a pseudotime."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import Mask, read_column, read_mask
from cellsde._adata.read.times import (
    MAX_SNAPSHOT_COUNT,
    CellTimes,
    apply_time_mapping,
    parse_time_column,
    require_category_order,
    require_common_time_axis,
)
from cellsde._adata.store.keys import validate_storage_key
from cellsde._adata.store.outputs import contains_only, record_output_column, validate_output_column
from cellsde._checks import require_count

logger = logging.getLogger(__name__)


def parse_time(
    adata: AnnData,
    time_key: str,
    mapping: Mapping[Any, float] | None = None,
    *,
    mask_obs: Mask | None = None,
    key_added: str | None = None,
) -> None:
    """Convert time labels to numbers, exactly as the fits parse them.

    Labels with a common unit keep it. Mixed units, timedeltas and dates become days, and a range becomes its midpoint.

    Parameters
    ----------
    adata
        The time course.
    time_key
        The `.obs` column of labels.
    mapping
        The times of labels that can't be parsed, in the unit of the other labels: `{"P0": 19.5}` after `E18.5`.
        Unless it contains every label, each key must be one of the labels.
    mask_obs
        The cells to parse. Others get NaN.
    key_added
        The column to write, by default `"{time_key}_parsed"`. An existing column is replaced only if this function
        wrote it.

    Returns
    -------
    `None`. Writes `.obs[key_added]`, and records its unit, if known, in `.uns["cellsde_time_units"]`.

    Examples
    --------
    >>> adata.obs["label"] = [f"day {day}" for day in adata.obs["day"]]
    >>> cs.pp.parse_time(adata, "label", mapping={"day 0.0": -0.5}, key_added="days")
    """
    column = read_column(adata, time_key, "time_key")
    key_added = f"{time_key}_parsed" if key_added is None else key_added
    validate_storage_key("key_added", key_added)
    mask = read_mask(adata, mask_obs)
    values = apply_time_mapping(column, time_key, {} if mapping is None else mapping, mask)
    times = CellTimes(values, "")
    if (is_unmapped := mask & np.isnan(values)).any():
        times = parse_time_column(adata, time_key, is_unmapped)
        values[is_unmapped] = times.values[is_unmapped]
    if (mask & ~is_unmapped).any() and is_unmapped.any():
        require_common_time_axis(column[mask], values[mask], ~is_unmapped[mask], times.unit, time_key)
        require_category_order(column[mask], values[mask], time_key)
    values = np.where(mask, values, np.nan)
    validate_output_column(adata, key_added, "pp.parse_time", values)
    _write_times(adata, key_added, times._replace(values=values), "pp.parse_time")


def bin_time(
    adata: AnnData,
    time_key: str,
    n_bins: int = 10,
    *,
    mask_obs: Mask | None = None,
    key_added: str | None = None,
) -> None:
    """Bin a continuous time or pseudotime into snapshots of equal size.

    Each snapshot gets the mean time of its cells, which preserves the spacing. Cells with equal times are in the same
    bin, so there may be fewer than `n_bins`. Other functions accept a rounded time, such as 0.29 for 0.289318.

    Parameters
    ----------
    adata
        The cells to group into snapshots.
    time_key
        The `.obs` column of continuous times.
    n_bins
        The number of snapshots, from 2 to 200.
    mask_obs
        The cells to bin. Others get NaN.
    key_added
        The column to write, by default `"{time_key}_binned"`. An existing column is replaced only if this function
        wrote it.

    Returns
    -------
    `None`. Writes `.obs[key_added]`, and records its unit, if known, in `.uns["cellsde_time_units"]`.

    Examples
    --------
    >>> adata.obs["pseudotime"] = adata.obsm["X_pca"][:, 0]
    >>> cs.pp.bin_time(adata, "pseudotime", n_bins=8)
    >>> adata.obs["pseudotime_binned"].nunique()
    8
    """
    mask = read_mask(adata, mask_obs)
    times = parse_time_column(adata, time_key, mask)
    masked_times = pd.Series(times.values).where(mask)
    require_count("n_bins", n_bins, 2, min(MAX_SNAPSHOT_COUNT, mask.sum()))
    key_added = f"{time_key}_binned" if key_added is None else key_added
    validate_storage_key("key_added", key_added)
    bin_indices = (masked_times.rank() - 0.5) * n_bins // mask.sum()
    values = masked_times.groupby(bin_indices).transform("mean").to_numpy()
    if not _is_binned_time(adata, key_added, times.values):
        validate_output_column(adata, key_added, "pp.bin_time", values)
    _write_times(adata, key_added, times._replace(values=values), "pp.bin_time")


def _write_times(adata: AnnData, key: str, times: CellTimes, function_name: str) -> None:
    """Write `times` to `obs[key]`, and record and log the column as an output of `function_name`."""
    times.write_column(adata, key)
    record_output_column(adata, key, function_name)
    logger.info(
        "Wrote %d distinct times to `.obs[%r]` (unit: %s).", adata.obs[key].nunique(), key, times.unit or "unknown"
    )


def _is_binned_time(adata: AnnData, column_key: str, time: np.ndarray) -> bool:
    """Return whether each value of `obs[column_key]` is the mean `time` of its cells, and not all equal their `time`.

    This identifies a result of `bin_time` that has no record, for any `n_bins`.
    """
    column = adata.obs.get(column_key)
    if column is None or column.dtype.kind != "f" or contains_only(column, time):
        return False
    return contains_only(column, pd.Series(time).groupby(column.reset_index(drop=True)).transform("mean").to_numpy())
