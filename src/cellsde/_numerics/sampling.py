"""Low-variance sampling of row indices, which preserves proportions as closely as the sample size allows."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree


def sample_systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` ascending indices into `weights`. Each index occurs within 1 of its expected number of times."""
    cumulative = np.cumsum(weights, dtype=np.float64)
    positions = (np.arange(count) + rng.random()) * (cumulative[-1] / count)
    return np.searchsorted(cumulative, positions, side="right").clip(max=len(cumulative) - 1)


def sample_indices(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices into `weights` in random order. An index repeats only if its expected count exceeds 1."""
    order = rng.permutation(len(weights))
    return rng.permutation(order[sample_systematic(weights[order], count, rng)])


def compute_canonical_order(x: np.ndarray, *tie_breakers: np.ndarray) -> np.ndarray:
    """Return indices that sort the rows of `x` by their values, so that a sample is independent of the row order."""
    projection = np.einsum("ij,j->i", x, np.cos(np.arange(x.shape[1])), dtype=np.float64)
    return np.lexsort((*tie_breakers, projection, x[:, 0]))


def compute_tree_order(x: np.ndarray) -> np.ndarray:
    """Return the row indices of `x` in the leaf order of a k-d tree, in which adjacent rows are close in space."""
    return KDTree(x, leafsize=2, balanced_tree=False).indices


def subsample_rows(x: np.ndarray, limit: int, rows: np.ndarray | None = None) -> np.ndarray:
    """Return at most `limit` of the `rows` of `x`, evenly spaced in canonical order. By default all rows are eligible.

    The selected cells do not depend on the row order.
    """
    rows = np.arange(len(x)) if rows is None else rows
    # Three columns usually identify a cell, and are much faster to sort than all columns.
    sort_keys = x[rows[:, None], np.linspace(0, x.shape[1] - 1, 3).astype(int)]
    order = compute_canonical_order(sort_keys)
    if x.shape[1] > 3 and (sort_keys[order[1:]] == sort_keys[order[:-1]]).all(1).any():
        order = compute_canonical_order(x[rows])
    rows = rows[order]
    return rows if len(rows) <= limit else rows[((np.arange(limit) + 0.5) * len(rows) / limit).astype(int)]


def assign_folds(strata: np.ndarray, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random fold index per row, balanced within each stratum. Fold 0 never receives a remainder row."""
    ranks = pd.Series(rng.random(len(strata))).groupby(strata).rank(method="first")
    return ranks.to_numpy(np.intp) % fold_count


def sample_members(labels: np.ndarray, requested_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each entry of `requested_labels`, the index of a uniformly sampled equal entry of `labels`."""
    sizes = np.bincount(labels)
    group_starts = sizes.cumsum() - sizes
    return np.argsort(labels, kind="stable")[group_starts[requested_labels] + rng.integers(sizes[requested_labels])]
