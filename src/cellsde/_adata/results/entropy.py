"""The entropy columns that `tl.commitment` derives from tables of fates."""

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.store.entries import (
    ENTROPY_FUNCTION,
    get_result_paths,
    list_model_keys,
    remove_results,
    write_results,
)
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.keys import OBS_RESULT_NAMES
from cellsde._adata.store.outputs import build_overwrite_error, contains_only, has_output_record, record_output_column
from cellsde._analysis.fates import compute_fate_entropy, normalize_assigned_probabilities

from .groups import UNASSIGNED, has_probability_record, is_probability_table, read_obsm_table


def _compute_table_entropy(table: pd.DataFrame) -> np.ndarray:
    """Return the entropy in nats of each row of `table`, without its `UNASSIGNED` column. The shape is (cells,)."""
    return compute_fate_entropy(normalize_assigned_probabilities(table.drop(columns=UNASSIGNED).to_numpy(np.float64)))


def validate_entropy_key(adata: AnnData, column_key: str) -> None:
    """Raise `ValueError` if `obs[column_key]` exists and is not an entropy column of any stored model."""
    if column_key in adata.obs and not any(
        column_key in _list_entropy_keys(adata, key) for key in list_model_keys(adata)
    ):
        raise build_overwrite_error("obs", column_key, f"`{ENTROPY_FUNCTION}`")


def write_entropy(adata: AnnData, fit: Fit, column_key: str, table: pd.DataFrame) -> None:
    """Write the entropy of `table` to `obs[column_key]`, as a result of `fit`."""
    write_results(adata, fit, obs={column_key: _compute_table_entropy(table)})
    record_output_column(adata, column_key, ENTROPY_FUNCTION)


def remove_stale_entropy(adata: AnnData, fit: Fit) -> None:
    """Remove each entropy column of `fit` that is not the entropy of a table of probabilities in `.obsm`."""
    if not (column_keys := _list_entropy_keys(adata, fit.key)):
        return
    table_keys = [
        key for key in adata.obsm if has_probability_record(adata, key) and is_probability_table(adata.obsm[key])
    ]
    entropies = [_compute_table_entropy(read_obsm_table(adata, key)) for key in table_keys]
    for column_key in column_keys:
        if not any(contains_only(adata.obs[column_key], entropy) for entropy in entropies):
            remove_results(adata, [f"obs/{column_key}"])


def _list_entropy_keys(adata: AnnData, model_key: str) -> list[str]:
    """Return the entropy columns of a model. Among its `.obs` results, only these can have a name of any form."""
    suffixes = tuple(f"_{name}" for name in OBS_RESULT_NAMES if name != "entropy")
    column_keys = [path.removeprefix("obs/") for path in get_result_paths(adata, model_key)]
    return [
        key for key in column_keys if key in adata.obs and (has_output_record(adata, key) or not key.endswith(suffixes))
    ]
