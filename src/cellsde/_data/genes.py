"""The conversion between the coordinates of a basis and gene expression."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class GeneDecoder:
    """Each gene's expression as an affine function of the coordinates. Both are in the user's units."""

    names: np.ndarray  #: (genes,)
    centre: np.ndarray  #: (d,) The state at which the expression equals `mean`.
    mean: np.ndarray  #: (genes,)
    slopes: np.ndarray  #: (d, genes)
    r2: np.ndarray  #: (genes,) The fraction of the variance that the coordinates explain.
    low: np.ndarray  #: (genes,) The minimum observed expression.
    high: np.ndarray  #: (genes,) The maximum observed expression.
    modelled: np.ndarray  #: (genes,) Whether the basis was computed from the gene.
    encoder: np.ndarray  #: (modelled genes, d) The displacement per unit of expression.

    def decode_expression(self, x: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return the expression at the states `x`, of shape (..., d), for the gene indices `genes`, as (..., genes).

        A gene without negative observations is clipped at 0.
        """
        values = self.decode_displacement(x - self.centre, genes) + self.mean[genes]
        is_signed = self.low[genes] < -1e-4 * abs(self.high[genes])
        return np.maximum(values, 0, out=values, where=~is_signed)

    def decode_displacement(self, displacement: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return a `displacement` or velocity, of shape (..., d), for the gene indices `genes`, as (..., genes)."""
        return displacement.astype(self.slopes.dtype, copy=False) @ self.slopes[:, genes]
