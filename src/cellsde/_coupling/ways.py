"""How far the cells of one component have to go to become those of another."""

import numpy as np

from cellsde._numerics.transport import compute_cost_matrix

from .mixtures import Mixture

#: A target has parts of a source's size only along a line on which it is this many times wider.
WIDER = 2.0
#: Those parts lie up to this many of their standard deviations from its centre.
REACH = 3.0


def to_whole(source: Mixture, target: Mixture, move: np.ndarray) -> np.ndarray:
    """Give the squared Wasserstein distance from each source, after a common move, to each target."""
    return compute_cost_matrix(source.means + move, target.means, squared=True) + _reshaping(source, target)


def to_nearest_part(source: Mixture, target: Mixture, move: np.ndarray) -> np.ndarray:
    """Do likewise, but let the way to a much wider target end at its nearest part, and not at its centre.

    Growth is learned from these. Otherwise the edges of a population would seem far from it whenever the next snapshot
    holds it as one component, and would die out.
    """
    starts = source.means + move
    squared_lengths = compute_cost_matrix(starts, target.means, squared=True)
    source_spread = _along(starts, source.variances, target.means)
    target_spread = _along(target.means, target.variances, starts).T
    surplus = (target_spread - WIDER**2 * source_spread).clip(min=0) / squared_lengths.clip(min=1e-12)
    lengths = (np.sqrt(squared_lengths) - REACH * np.sqrt(surplus)).clip(min=0)
    return lengths**2 + _reshaping(source, target)


def _reshaping(source: Mixture, target: Mixture) -> np.ndarray:
    return compute_cost_matrix(np.sqrt(source.variances), np.sqrt(target.variances), squared=True)


def _along(means: np.ndarray, variances: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Give each component's variance along the line to each point, times the squared length of that line."""
    return (variances * means**2).sum(1, keepdims=True) - 2 * (variances * means) @ points.T + variances @ points.T**2
