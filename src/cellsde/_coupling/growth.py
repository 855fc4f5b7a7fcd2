"""Cheap growth: the shares of the sources that let the next snapshot be reached with the least motion."""

from collections.abc import Callable

import numpy as np
from scipy.special import rel_entr

from cellsde._numerics.transport import MAX_EXPONENT, compute_cost_matrix, solve_transport

from .connected_components import ConnectedComponents
from .mixtures import Mixture

#: As shares of the snapshots' total variance: the price of growth, and the entropy that shares it among neighbours.
PRICE, ENTROPY = 0.05, 0.03
#: A component keeps at least this factor of its share, so that every cell has a fate.
MIN_FACTOR = 0.01
#: Beyond this factor, growth answers this many times more weakly to demand. So a snapshot descends from a handful of
#: cells only if no others are near.
FREE_FACTOR, STIFFNESS = 4, 4
#: The times that the mean move is taken out of the cost. Otherwise growth would explain a slow shift.
ROUNDS = 4
#: The rounds start from the whole change of the mean. A type that multiplies many times over misleads them, so they
#: also start from no move, and that answer is taken if it costs less than this share of the other.
MAX_RESTING_COST = 0.7


def learn(
    costs: Callable[[np.ndarray], np.ndarray],
    means: np.ndarray,
    expected: np.ndarray,
    reached: np.ndarray,
    destination: np.ndarray,
    price: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the sources' shares after growth, and the mean move that then leads to the mean `destination`.

    `costs` gives the costs from the sources at `means`, after a move, to the targets. Those have the shares `reached`,
    and the sources the `expected` ones.
    """

    def settle(move: np.ndarray) -> tuple[float, np.ndarray]:
        for _ in range(ROUNDS):
            grown = _semi_relaxed(costs(move), expected, reached, price)
            move = destination - grown @ means
        total = solve_transport(costs(move), grown, reached).cost + price * rel_entr(grown, expected).sum()
        return total, grown

    moving_total, moving = settle(destination - expected @ means)
    resting_total, resting = settle(np.zeros_like(destination))
    grown = resting if resting_total < MAX_RESTING_COST * moving_total else moving
    return grown, destination - grown @ means


def among_neighbours(
    source: Mixture, islands: ConnectedComponents, expected: np.ndarray, grown: np.ndarray
) -> np.ndarray:
    """Let each component grow as its neighbourhood does. Each island keeps its share, in each group of a lineage.

    Where components overlap, their factors differ mostly by the chance of the samples. Paths wander between them, and
    would gather that chance in their weights.
    """
    population = np.unique([islands.gaussian_labels, source.groups], axis=1, return_inverse=True)[1].ravel()
    variances = source.variances.sum(1)
    squared_distances = compute_cost_matrix(source.means, source.means, squared=True)
    overlap = np.exp(-squared_distances / (variances[:, None] + variances)) * (population[:, None] == population)
    smoothed = expected * (overlap @ grown) / (overlap @ expected)
    return smoothed * (np.bincount(population, grown) / np.bincount(population, smoothed))[population]


def _semi_relaxed(cost: np.ndarray, a: np.ndarray, b: np.ndarray, price: float) -> np.ndarray:
    """Give what each source sends, when entropic transport must deliver `b` and may reweight the sources `a`.

    Reweighting costs `price` times its Kullback–Leibler divergence. These are Sinkhorn's iterations, with bounds that
    POT lacks. Each cuts the error to price / (price + entropy) of itself.
    """
    log_kernel, log_a, log_b = -cost[:, b > 0] / ENTROPY, np.log(a), np.log(b[b > 0])
    log_scaling = np.zeros(len(a))
    for _ in range(round(8 * (price + ENTROPY) / ENTROPY)):
        log_offers = log_kernel + (log_a + log_scaling)[:, None]
        log_sent = _log_sum(log_offers + (log_b - _log_sum(log_offers, 0)), 1)
        log_demand = log_sent - log_a - log_scaling
        log_factors = log_demand * ENTROPY / (price + ENTROPY)
        log_factors -= _log_sum(log_a + log_factors, 0)
        excess = (log_factors - np.log(FREE_FACTOR)).clip(min=0)
        log_factors = log_factors.clip(np.log(MIN_FACTOR), np.log(FREE_FACTOR)) + excess / STIFFNESS
        log_scaling = log_factors - log_demand
    return np.exp(log_sent).clip(min=MIN_FACTOR**2 * a)


def _log_sum(logs: np.ndarray, axis: int) -> np.ndarray:
    """Do what SciPy's `logsumexp` does, several times faster on small arrays."""
    largest = logs.max(axis, keepdims=True)
    terms = np.exp((logs - largest).clip(min=-MAX_EXPONENT))
    return largest.squeeze(axis) + np.log(terms.sum(axis))
