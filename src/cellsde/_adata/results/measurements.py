"""The measured expression of a model's genes, in the units of its decoder."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from anndata import AnnData

from cellsde._adata.read.genes import align_gene_names
from cellsde._adata.store.fit import Fit
from cellsde._checks import format_values

#: The approximate number of cells used to verify that the expression matrix is that of the fit.
VALIDATION_CELL_COUNT = 300
#: The maximum distance of a gene's mean from the midpoint of its recorded range, as a fraction of that range.
MAX_MEAN_OFFSET = 0.6


class GeneMeasurements:
    """A reader of the decoder's genes at `gene_indices`, matched by name to the genes of an AnnData."""

    def __init__(self, adata: AnnData, fit: Fit, gene_indices: np.ndarray) -> None:
        decoder, self.expression_reader = fit.decoder, fit.space.create_expression_reader(adata)
        self._columns = align_gene_names(decoder.names, self.expression_reader.gene_names)[gene_indices]
        if len(missing_indices := gene_indices[self._columns < 0]):
            raise KeyError(
                f"`adata` no longer contains {len(missing_indices):,} of these genes: "
                f"{format_values(decoder.names[missing_indices])}. Omit them, or use the AnnData "
                "with all the genes of the fit."
            )
        rows = np.arange(0, adata.n_obs, max(1, adata.n_obs // VALIDATION_CELL_COUNT))
        mean, low, high = (
            np.nanmean(self.read_values(rows), axis=0),
            decoder.low[gene_indices],
            decoder.high[gene_indices],
        )
        if (is_outside := (abs(mean - (low + high) / 2) > MAX_MEAN_OFFSET * (high - low)) & (high > low)).any():
            index = is_outside.argmax()
            raise ValueError(
                f"`{self.expression_reader.field_name}` no longer contains the expression of the fit: the mean of gene "
                f"{str(decoder.names[gene_indices[index]])!r} is {mean[index]:g}, outside the range "
                f"[{low[index]:g}, {high[index]:g}] recorded by the model {fit.key!r}. "
                "Restore the matrix, or fit again."
            )

    def iterate_blocks(self, rows: np.ndarray) -> Iterator[Any]:
        """Yield the ascending `rows` in dense or sparse blocks of shape (block rows, genes)."""
        return (block[:, self._columns] for block in self.expression_reader.iter_blocks(rows))

    def read_values(self, rows: np.ndarray) -> np.ndarray:
        """Return the ascending `rows` as a dense array of shape (rows, genes)."""
        return self.expression_reader.read_genes(rows, self._columns)


def find_modeled_genes(adata: AnnData, fit: Fit) -> np.ndarray:
    """Return the decoder indices of the genes that the basis was built from, and that `adata` still contains."""
    is_present = align_gene_names(fit.decoder.names, fit.space.create_expression_reader(adata).gene_names) >= 0
    if not len(gene_indices := np.flatnonzero(fit.decoder.modelled & is_present)):
        raise ValueError(
            f"`adata` contains none of the genes that `{fit.space.field_name}` was built from. "
            "Restore them, or fit again."
        )
    return gene_indices
