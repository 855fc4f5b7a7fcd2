"""Least-squares regression of many genes on a few coordinates, accumulated over blocks of rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse


class GeneRegression(NamedTuple):
    """The regression of every gene on the coordinates. For a PCA of those genes, `slopes` equals the loadings."""

    centre: np.ndarray  #: (d,) The mean of the coordinates.
    covariance: np.ndarray  #: (d, d) The covariance of the coordinates.
    mean: np.ndarray  #: (genes,)
    variance: np.ndarray  #: (genes,)
    slopes: np.ndarray  #: (d, genes)
    r2: np.ndarray  #: (genes,)
    limits: np.ndarray  #: (2, genes) The minimum and the maximum.

    def compute_encoder(self, genes: np.ndarray) -> np.ndarray:
        """Return the linear predictor of the coordinates from the selected `genes`, with shape (selected genes, d).

        The residuals of different genes are treated as independent noise.
        """
        slopes = self.slopes[:, genes]
        residual_variance = self.variance[genes] * (1 - self.r2[genes]).clip(1e-6)
        weighted_slopes = np.divide(slopes, residual_variance, out=np.zeros_like(slopes), where=residual_variance > 0)
        normal_matrix = np.eye(len(slopes)) + self.covariance @ weighted_slopes @ slopes.T
        return np.linalg.solve(normal_matrix, self.covariance @ weighted_slopes).T


def fit_gene_regression(x: np.ndarray, blocks: Iterable[Any]) -> GeneRegression:
    """Return the regression on `x`, of shape (cells, d), of expression in dense or sparse row `blocks`."""
    center = x.mean(0, dtype=np.float64)
    design = np.column_stack([np.ones(len(x)), x - center]) / len(x)
    moments: Any = 0.0
    mean_squares: Any = 0.0
    shift, start_row, extrema = None, 0, []
    for block in blocks:
        if shift is None:  # Dense values may have a large offset, which would cancel catastrophically in the variance.
            shift = np.zeros(block.shape[1]) if sparse.issparse(block) else block[0].astype(np.float64)
        values = sparse.csr_array(block, dtype=np.float64) if sparse.issparse(block) else block - shift
        moments = moments + (values.T @ design[start_row : start_row + block.shape[0]]).T
        mean_squares = mean_squares + (values**2).sum(axis=0) / len(x)
        for extremum in (values.min(0), values.max(0)):
            extrema.append(np.ravel(extremum.toarray() if sparse.issparse(extremum) else extremum) + shift)
        start_row += block.shape[0]
    covariance = design[:, 1:].T @ design[:, 1:] * len(x)
    std = np.sqrt(covariance.diagonal())
    inverse_std = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    scales = np.outer(inverse_std, inverse_std)
    slopes = (np.linalg.pinv(covariance * scales, 1e-8, hermitian=True) * scales) @ moments[1:]
    variance = (mean_squares - moments[0] ** 2).clip(0)
    r2 = np.divide((slopes * moments[1:]).sum(0), variance, out=np.zeros_like(variance), where=variance > 0)
    limits = np.stack([np.min(extrema, axis=0), np.max(extrema, axis=0)])
    return GeneRegression(center, covariance, moments[0] + shift, variance, slopes, r2.clip(0, 1), limits)
