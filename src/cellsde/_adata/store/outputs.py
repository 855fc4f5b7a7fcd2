"""The record in `.uns` that distinguishes the columns written under a `key_added` from the user's columns."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

#: The key of the record in `.uns`. It maps an `.obs` column to the `function` that wrote it and its `value_hashes`.
OUTPUT_RECORD_KEY = "cellsde_outputs"


def record_output_column(adata: AnnData, column_key: str, function_name: str) -> None:
    """Record that `function_name` wrote the current values of `obs[column_key]`."""
    record = {"function": function_name, "value_hashes": _hash_distinct_values(adata.obs[column_key])}
    adata.uns[OUTPUT_RECORD_KEY] = {**adata.uns.get(OUTPUT_RECORD_KEY, {}), column_key: record}


def remove_output_record(adata: AnnData, column_key: str) -> None:
    """Remove the record of `obs[column_key]`, if there is one."""
    if has_output_record(adata, column_key):
        records = {key: record for key, record in adata.uns.pop(OUTPUT_RECORD_KEY).items() if key != column_key}
        if records:
            adata.uns[OUTPUT_RECORD_KEY] = records


def has_output_record(adata: AnnData, column_key: str) -> bool:
    """Return whether `column_key` has a complete record. `anndata.concat` can drop a part of one."""
    record = adata.uns.get(OUTPUT_RECORD_KEY, {}).get(column_key)
    return isinstance(record, Mapping) and record.keys() >= {"function", "value_hashes"}


def is_recorded_output(adata: AnnData, column_key: str, function_name: str) -> bool:
    """Return whether `obs[column_key]` contains only values that `function_name` wrote to it.

    The result is invariant to subsetting, reordering and renaming the cells.
    """
    if column_key not in adata.obs or not has_output_record(adata, column_key):
        return False
    record = adata.uns[OUTPUT_RECORD_KEY][column_key]
    value_hashes = _hash_distinct_values(adata.obs[column_key])
    return record["function"] == function_name and bool(np.isin(value_hashes, np.asarray(record["value_hashes"])).all())


def validate_output_column(adata: AnnData, column_key: str, function_name: str, values: np.ndarray) -> None:
    """Raise `ValueError` if writing the floats `values`, of shape (cells,), would overwrite data in `obs[column_key]`.

    The column may be absent, or a recorded output of `function_name`, or equal to `values` wherever it is not NaN. The
    last case covers a repeated call on output without a record: from an earlier release, or after `anndata.concat`.
    """
    if column_key not in adata.obs or is_recorded_output(adata, column_key, function_name):
        return
    if not contains_only(adata.obs[column_key], values):
        raise build_overwrite_error("obs", column_key, f"`{function_name}`")


def contains_only(column: pd.Series, values: np.ndarray) -> bool:
    """Return whether `column` has a float dtype and equals `values`, to single precision, wherever it is not NaN."""
    if column.dtype.kind != "f":
        return False
    is_present = column.notna().to_numpy()
    return bool(np.allclose(column[is_present].to_numpy(np.float64), values[is_present], rtol=1e-6, atol=1e-12))


def build_overwrite_error(slot: str, key: str, writer: str) -> ValueError:
    """Return the error for a write by `writer` that would overwrite the user's `adata.{slot}[key]`."""
    return ValueError(
        f"`{slot}[{key!r}]` already exists and is not a known output of {writer}, which would overwrite it. "
        "Choose another `key_added`, or rename or delete that entry."
    )


def _hash_distinct_values(column: pd.Series) -> np.ndarray:
    """Return the sorted 32-bit hashes of the non-missing values: floats in single precision, others as strings."""
    present = column.dropna()
    values = present.to_numpy(np.float32) if column.dtype.kind == "f" else present.astype(str).to_numpy(object)
    return np.unique(pd.util.hash_array(values).astype(np.uint32))
