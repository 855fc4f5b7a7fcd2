"""Gene lookup by name, symbol or mask, in `.var` and `.raw.var`."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._checks import format_values

from .fields import find_name_indices, is_mask_argument, mask_r_integer_na, read_mask, to_list


def align_gene_names(requested_names: Any, names: Any) -> np.ndarray:
    """Return the index in `names` of each of `requested_names`, or −1 for a name that is absent.

    A duplicate name is matched only if one sequence is a prefix of the other, and then by its index.
    """
    requested_names, names = (pd.Index(np.asarray(values, dtype=object)) for values in (requested_names, names))
    indices = np.full(len(requested_names), -1)
    unique_indices = np.flatnonzero(~names.duplicated(keep=False))
    is_unique = ~requested_names.duplicated(keep=False)
    indices[is_unique] = np.append(unique_indices, -1)[names[unique_indices].get_indexer(requested_names[is_unique])]
    prefix_length = min(len(requested_names), len(names))
    if requested_names[:prefix_length].equals(names[:prefix_length]):
        indices[:prefix_length] = np.arange(prefix_length)
    return indices


def get_gene_symbols(adata: AnnData, names: Any, gene_symbols: str | None) -> np.ndarray:
    """Return the symbol of each of `names` from the column `gene_symbols`, where `.var` overrides `.raw.var`.

    A gene without a symbol keeps its name, as do all genes if `gene_symbols` is `None`.
    """
    symbols = np.array(names, dtype=object)
    if gene_symbols is None:
        return symbols
    if not isinstance(gene_symbols, str):
        raise TypeError(f"`gene_symbols` must be the name of a column of `.var`, not {type(gene_symbols).__name__}.")
    tables = [table for table in _get_var_tables(adata) if gene_symbols in table]
    if not tables:
        raise KeyError(
            f"`gene_symbols`: there is no column {gene_symbols!r} in `.var`. "
            f"Choose from {format_values(adata.var, 20)}."
        )
    for table in reversed(tables):
        column = mask_r_integer_na(table[gene_symbols]).astype(str).fillna("")
        table_symbols = np.append(column, "")[align_gene_names(names, table.index)]
        symbols = np.where(table_symbols == "", symbols, table_symbols)
    return symbols


def find_gene_indices(
    adata: AnnData, names: Any, selection: Any, parameter_name: str, gene_symbols: str | None = None
) -> np.ndarray:
    """Return the indices in `names` of the genes in `selection`, which is one name, several, or a mask over `.var`."""
    symbols = pd.Index(get_gene_symbols(adata, names, gene_symbols))
    if is_mask_argument(adata, selection, "var"):
        mask = read_mask(adata, selection, parameter_name, "var")
        if (indices := align_gene_names(adata.var_names, names)[mask]).min() >= 0:
            return indices
        symbols, selection = pd.Index(names), adata.var_names[mask]
    try:
        return find_name_indices(symbols, selection, parameter_name, "the genes")
    except KeyError as error:
        unknown_names = pd.Index(to_list(selection)).astype(str).difference(symbols)
        raise KeyError(error.args[0] + format_symbol_column_hint(adata, unknown_names, gene_symbols)) from None


def format_symbol_column_hint(adata: AnnData, symbols: Any, gene_symbols: str | None) -> str:
    """Return a sentence that names a column other than `gene_symbols` with any of `symbols`, or an empty string."""
    symbols = pd.Index(symbols).str.upper()
    for table in _get_var_tables(adata):
        for key in table:
            column = table[key]
            if key != gene_symbols and column.dtype.kind == "O" and column.astype(str).str.upper().isin(symbols).any():
                return f" `var[{key!r}]` has such names: pass `gene_symbols={key!r}`."
    return ""


def get_raw_var_names(adata: AnnData) -> pd.Index:
    """Return the gene names of `.raw`. SeuratDisk stores them in `raw.var["_index"]`, and row numbers in the index."""
    var = adata.raw.var
    if "_index" in var and var.index.astype(str).str.isdigit().all():
        return pd.Index(var["_index"].astype(str).to_numpy())
    return var.index


def _get_var_tables(adata: AnnData) -> list[pd.DataFrame]:
    """Return `.var` and, if it exists, `.raw.var`, each indexed by gene name."""
    return [adata.var] if adata.raw is None else [adata.var, adata.raw.var.set_axis(get_raw_var_names(adata))]
