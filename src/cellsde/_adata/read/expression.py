"""Blockwise reading of expression from dense, sparse, backed and dask matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from anndata import AnnData, Raw
from anndata.abc import CSCDataset
from scipy import sparse

from cellsde._checks import format_values, require_memory

from .fields import find_name_indices, load_into_memory, to_dense_floats

#: The default number of rows times columns in a block.
MAX_BLOCK_ENTRY_COUNT = 2**24


def format_matrix_name(layer: str | None) -> str:
    """Return the name of `.X` or `layer` for a message."""
    return "X" if layer is None else f"layers[{layer!r}]"


def has_expression(adata: AnnData | Raw, layer: str | None) -> bool:
    """Return whether `.X` or `layer` exists and has genes. Raise `KeyError` if `layer` is not a key of `.layers`."""
    if layer is not None and not isinstance(layer, str):
        raise TypeError(f"`layer` must be a key of `.layers` or None, not {type(layer).__name__}.")
    if layer is not None and layer not in adata.layers:
        layer_names = filter(None, adata.layers)  # anndata lists `.X` as the layer `None`.
        raise KeyError(f"`layer`: there is no {layer!r} in `.layers`. Choose from {format_values(layer_names)}.")
    if layer is None and isinstance(adata, AnnData) and adata.isbacked:
        if not adata.file.is_open:  # Accessing `.X` reopens the file too.
            adata.file.open()
        return "X" in adata.file
    return adata.n_vars > 0 and (layer is not None or adata.X is not None)


def require_expression(adata: AnnData | Raw, layer: str | None) -> None:
    """Raise `ValueError` if `.X` or `layer` is empty."""
    if not has_expression(adata, layer):
        raise ValueError(
            f"`adata` has no expression: `.{format_matrix_name(layer)}` is empty. Use an AnnData with genes, or pass a "
            "`layer` with expression."
        )


def iter_expression_blocks(
    adata: AnnData | Raw,
    layer: str | None,
    rows: np.ndarray,
    gene_indices: np.ndarray | None = None,
    *,
    block_size: int | None = None,
) -> Iterator[Any]:
    """Yield the ascending `rows` as in-memory blocks of shape (at most `block_size`, genes).

    A sparse matrix yields CSR arrays, and any other matrix NumPy arrays. `gene_indices=None` selects all genes.
    """
    require_expression(adata, layer)
    matrix = adata.X if layer is None else adata.layers[layer]
    block_size = block_size or max(1, MAX_BLOCK_ENTRY_COUNT // adata.n_vars)
    # Each row selection in CSC format reads all columns, so select only once.
    if isinstance(matrix, sparse.csc_matrix | sparse.csc_array | CSCDataset):
        matrix = (matrix if gene_indices is None else matrix[:, gene_indices])[rows].tocsr()
        rows, gene_indices = np.arange(len(rows)), None
    for start in range(0, len(rows), block_size):
        block = load_into_memory(matrix[rows[start : start + block_size]])
        block = sparse.csr_array(block) if sparse.issparse(block) else np.asarray(block)
        if block.dtype == np.float16:  # `scipy.sparse` does not support float16.
            block = block.astype(np.float32)
        yield block if gene_indices is None else block[:, gene_indices]


def require_expression_memory(cell_count: int, gene_count: int) -> None:
    """Raise `ValueError` unless a dense float64 matrix of this shape fits in memory twice: as blocks and as a whole."""
    require_memory(
        f"{gene_count:,} genes of {cell_count:,} cells", 16.0 * cell_count * gene_count, "Choose fewer genes."
    )


def read_expression(adata: AnnData | Raw, layer: str | None, rows: np.ndarray, gene_indices: np.ndarray) -> np.ndarray:
    """Return the expression of the ascending `rows` as a dense array of shape (len(rows), len(gene_indices))."""
    require_expression_memory(len(rows), len(gene_indices))
    blocks = iter_expression_blocks(adata, layer, rows, gene_indices)
    return np.concatenate([to_dense_floats(block, format_matrix_name(layer)) for block in blocks])


def find_var_indices(adata: AnnData, gene_names: Any, parameter_name: str = "genes") -> np.ndarray:
    """Return the index in `.var_names` of each of `gene_names`."""
    return find_name_indices(adata.var_names, gene_names, parameter_name, "`.var_names`")
