"""Ranking of genes by their change between the first and the last snapshot."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellsde._adata.read.expression import format_matrix_name, iter_expression_blocks, require_expression
from cellsde._adata.read.fields import Mask, read_mask
from cellsde._adata.read.times import read_snapshot_times
from cellsde._adata.store.cells import hash_cell_names
from cellsde._analysis.gene_distributions import compute_w1_per_gene
from cellsde._checks import format_values, require_count

logger = logging.getLogger(__name__)

#: The largest number of cells that are read from each of the two snapshots.
MAX_CELLS_PER_SNAPSHOT = 10_000
OUTPUT_COLUMNS = ("dynamic", "dynamic_score", "dynamic_rank")


def dynamic_genes(
    adata: AnnData,
    time_key: str,
    *,
    n_top_genes: int = 10,
    layer: str | None = None,
    mask_obs: Mask | None = None,
) -> None:
    """Rank genes by the Wasserstein distance between their expression at the first time and at the last (Gao et al.).

    Use log-normalised expression. The distance is exact for up to 10,000 cells at each of the two times. A larger
    snapshot is subsampled.

    Parameters
    ----------
    adata
        The time course.
    time_key
        The `.obs` column of times.
    n_top_genes
        The number of genes to mark as dynamic.
    layer
        The layer to use instead of `.X`.
    mask_obs
        The cells to use.

    Returns
    -------
    `None`. Writes `.var["dynamic"]`, a mask for a fit's `mask_var`; `.var["dynamic_score"]`, the distance; and
    `.var["dynamic_rank"]`, which starts at 1.

    Examples
    --------
    >>> cs.pp.dynamic_genes(adata, "day", n_top_genes=10)
    >>> int(adata.var["dynamic"].sum())
    10
    """
    mask = read_mask(adata, mask_obs)
    time = read_snapshot_times(adata, time_key, mask).values
    require_expression(adata, layer)
    require_count("n_top_genes", n_top_genes, 1, adata.n_vars)
    existing_columns = [key for key in OUTPUT_COLUMNS if key in adata.var]
    if 0 < len(existing_columns) < len(OUTPUT_COLUMNS):  # An earlier call wrote all of them.
        raise ValueError(
            f"`var[{existing_columns[0]!r}]` already exists and is not a known output of `pp.dynamic_genes`, which "
            "would overwrite it. Rename or delete that column."
        )
    # Selecting by hash makes the subsample independent of the order of the cells.
    name_hashes = hash_cell_names(adata.obs_names)
    matrices = []
    for snapshot_time in (time[mask].min(), time[mask].max()):
        rows = np.flatnonzero(mask & (time == snapshot_time))
        rows = np.sort(rows[name_hashes[rows].argsort()[:MAX_CELLS_PER_SNAPSHOT]])
        matrix = sparse.vstack([sparse.csr_array(block) for block in iter_expression_blocks(adata, layer, rows)])
        if invalid_count := (~np.isfinite(matrix.data)).sum():
            raise ValueError(
                f"`{format_matrix_name(layer)}` has {invalid_count:,} NaN or infinite values at time "
                f"{snapshot_time:g}; expected finite expression. Remove or replace them."
            )
        matrices.append(matrix)

    scores = compute_w1_per_gene(*matrices)
    ranks = pd.Series(scores).rank(ascending=False, method="first").to_numpy(int)
    for key, values in zip(OUTPUT_COLUMNS, (ranks <= n_top_genes, scores, ranks), strict=True):
        adata.var[key] = values
    logger.info("Marked %d dynamic genes. Wrote `.var` columns %s.", n_top_genes, format_values(OUTPUT_COLUMNS))
