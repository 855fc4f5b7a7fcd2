"""Projection of query cells into a fitted basis, using the genes that the query and the reference have in common."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.regression import fit_gene_regression

logger = logging.getLogger(__name__)

#: A basis is treated as linear in the genes if its encoder explains at least this fraction of its variance.
MIN_LINEAR_R2 = 0.98
#: For a nonlinear basis, a query cell averages `NEIGHBOR_COUNT` neighbors in `COMPONENT_COUNT` principal components.
COMPONENT_COUNT, NEIGHBOR_COUNT = 30, 5
#: A query cell is an outlier if its squared residual exceeds this multiple of the reference's 99th percentile.
MAX_RESIDUAL_RATIO = 1.5


class ReferenceMapping:
    """The map from a subset of genes to the basis, fitted on reference cells.

    Expression is first reduced to scores on a few axes. For a linear basis, the axes span the common genes' loadings,
    and a regression compensates for the missing genes. Otherwise they are principal components for a neighbor search.

    `x` has shape (cells, dimensions), `expression` (cells, genes) and `encoder` (genes, dimensions). `common_genes`
    selects the genes that the query has.
    """

    def __init__(self, x: np.ndarray, expression: Any, encoder: np.ndarray, common_genes: np.ndarray) -> None:
        encoder_fit = fit_gene_regression(expression @ encoder, [x])
        self._is_linear = encoder_fit.r2 @ encoder_fit.variance >= MIN_LINEAR_R2 * encoder_fit.variance.sum()
        expression = expression[:, common_genes]
        method = "linear regression" if self._is_linear else "nearest neighbors"
        logger.info("Mapping query cells to the basis by %s on %d genes", method, expression.shape[1])
        self._mean = np.asarray(expression.mean(axis=0, dtype=np.float64))
        if self._is_linear:
            self._axes = np.linalg.qr(encoder[common_genes].astype(np.float64))[0]
        else:  # The matrix is not centered, so one additional component represents the mean.
            self._axes = randomized_svd(expression, COMPONENT_COUNT + 1, random_state=0)[2].T
        scores, residuals = self._reduce_expression(expression)
        self._max_residual = MAX_RESIDUAL_RATIO * np.quantile(residuals, 0.99) + 0.01 * scores.var(0).sum()
        self._x, self._regression, self._neighbors = x, fit_gene_regression(scores, [x]), NeighborIndex(scores)

    def project_cells(self, blocks: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return the query's coordinates, shape (cells, dimensions), and its mask of expression outliers.

        `blocks` yields consecutive rows of the common genes' expression.
        """
        scores, residuals = map(np.concatenate, zip(*map(self._reduce_expression, blocks), strict=True))
        if self._is_linear:
            x = self._regression.mean + (scores - self._regression.centre) @ self._regression.slopes
        else:
            x = self._neighbors.average_values(self._x, scores, NEIGHBOR_COUNT)
        return x, residuals > self._max_residual

    def _reduce_expression(self, block: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores, shape (cells, axes), and the squared residuals, (cells,), without densifying `block`."""
        values = sparse.csr_array(block, dtype=np.float64) if sparse.issparse(block) else block.astype(np.float64)
        scores = values @ self._axes - self._mean @ self._axes
        squared_norms = (values**2).sum(axis=1) - 2 * values @ self._mean + self._mean @ self._mean
        return scores, squared_norms - (scores**2).sum(1)
