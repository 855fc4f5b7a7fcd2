"""The prior from lineage barcodes: a barcoded cell descends from a state of its clone in the previous snapshot."""

import numpy as np

from cellsde._numerics.transport import compute_exact_plan

from .mixtures import Mixture

#: The maximum number of clonal links per interval. Each link can add a pair of components to the plan.
MAX_LINK_COUNT = 512


def count_clonal_links(
    source: Mixture, target: Mixture, source_clones: np.ndarray, target_clones: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the number of clonal links between components, with shape (source components, target components).

    Each barcoded target cell is linked to a random source cell of its clone. The clone code −1 means no barcode.
    """
    order = source_clones.argsort(kind="stable")
    start, stop = (np.searchsorted(source_clones[order], target_clones, side=side) for side in ("left", "right"))
    descendants = rng.permutation(np.flatnonzero((target_clones >= 0) & (start < stop)))[:MAX_LINK_COUNT]
    ancestors = order[rng.integers(start[descendants], stop[descendants])]
    counts = np.zeros((len(source.weights), len(target.weights)))
    np.add.at(counts, (source.labels[ancestors], target.labels[descendants]), 1)
    return counts


def apply_clone_prior(plan: np.ndarray, counts: np.ndarray, costs: np.ndarray, *, learn_growth: bool) -> np.ndarray:
    """Return the dense `plan` with each column averaged with its link `counts`, among which it counts as one link.

    The column sums stay the same. Unless `learn_growth`, the row sums also do: the remaining mass is transported at
    minimum `costs`.
    """
    source_marginal, target_marginal = plan.sum(1), plan.sum(0)
    linked = counts * target_marginal / (counts.sum(0) + 1)
    if learn_growth:
        return linked + plan / (counts.sum(0) + 1)
    linked *= (source_marginal / np.maximum(linked.sum(1), source_marginal))[:, None]
    supply, demand = (source_marginal - linked.sum(1)).clip(min=0), target_marginal - linked.sum(0)
    return linked + demand.sum() * compute_exact_plan(costs, supply, demand)
