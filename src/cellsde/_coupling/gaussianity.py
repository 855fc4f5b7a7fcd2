"""Merging of clusters that together are Gaussian. Transport would turn their sampling error into motion and growth."""

import numpy as np
from scipy import special
from scipy.cluster import hierarchy

from .clustering import compute_centroids

#: The minimum number of cells in a tested branch. With fewer, the tests have no power.
MIN_BRANCH_SIZE = 20
#: The probability that one test rejects a Gaussian, which then stays in several clusters.
SIGNIFICANCE_LEVEL = 0.01
#: The level of a branch is at least this number over its cell count. Otherwise many small branches pass in error.
SMALL_BRANCH_LEVEL_SCALE = 6
#: The factor by which clusters that are fitted to a Gaussian sample can exceed the rate–distortion bound.
MAX_INFORMATION_RATIO = 1.25
#: The maximum number of cells in the Anderson–Darling test, which sorts each axis.
MAX_SORTED_SIZE = 2000


def merge_gaussian_clusters(x: np.ndarray, clusters: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return a label per cell: its largest branch of the clusters' Ward tree in which `features` are Gaussian.

    `x` has shape (cells, d) and is sorted, `clusters` has shape (cells,), and `features` (cells, features).
    """
    if not clusters.any():
        return clusters
    # Duplicates are adjacent in the sorted rows, and are not independent observations.
    is_distinct = np.append(True, (x[1:] != x[:-1]).any(1))
    merged_labels = np.arange(clusters.max() + 1)
    members = [np.flatnonzero((clusters == cluster) & is_distinct) for cluster in merged_labels]
    branches = [hierarchy.to_tree(hierarchy.ward(compute_centroids(x, clusters)))]
    while branches:
        branch = branches.pop()
        leaves = branch.pre_order()
        rows = np.concatenate([members[leaf] for leaf in leaves])
        if branch.is_leaf() or len(rows) < MIN_BRANCH_SIZE:
            continue
        is_root = len(leaves) == len(merged_labels)
        level = SIGNIFICANCE_LEVEL if is_root else max(SIGNIFICANCE_LEVEL, SMALL_BRANCH_LEVEL_SCALE / len(rows))
        if _is_gaussian(features[rows], level) and not _is_clustered(x[rows], clusters[rows]):
            merged_labels[leaves] = leaves[0]
        else:
            branches += [branch.left, branch.right]
    return merged_labels[clusters]


def _is_clustered(x: np.ndarray, clusters: np.ndarray) -> bool:
    """Return whether the labels carry more information about some two axes of `x` than their entropy.

    By the rate–distortion bound, no partition of a Gaussian does. Over all axes, sampling error would exceed the bound.
    """
    _, labels, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    if len(x) < 2 * len(sizes):  # Single cells have no variance within their cluster.
        return False
    within_variance = ((x - compute_centroids(x, labels)[labels]) ** 2).sum(0) / (len(x) - len(sizes))
    information = np.log((x.var(0, ddof=1) + 1e-12) / (within_variance + 1e-12)) / 2
    return bool(np.sort(information)[-2:].sum() > MAX_INFORMATION_RATIO * special.entr(sizes / len(x)).sum())


def _is_gaussian(x: np.ndarray, level: float) -> bool:
    """Return whether three tests at `level` accept that the rows of `x` are Gaussian with independent axes."""
    x = x[:, (x != x[0]).any(0)]
    z = (x - x.mean(0)) / x.std(0)
    subsample = z[:: 1 + len(z) // MAX_SORTED_SIZE]
    return _has_no_outlier(z, level) and _is_uncorrelated(z, level) and _has_normal_axes(subsample, level)


def _has_no_outlier(z: np.ndarray, level: float) -> bool:
    """Return whether the largest squared norm of the standardized rows is below its Bonferroni χ² quantile."""
    return bool((z * z).sum(1).max() < special.chdtri(z.shape[1], level / len(z)))


def _is_uncorrelated(z: np.ndarray, level: float) -> bool:
    """Return whether the largest eigenvalue of `z.T @ z` is below its Tracy–Widom quantile (Johnstone 2001).

    A shifted gamma distribution approximates the Tracy–Widom distribution (Chiani 2014).
    """
    roots = np.sqrt([len(z) - 1, z.shape[1]])
    location, scale = roots.sum() ** 2, roots.sum() * (1 / roots).sum() ** (1 / 3)
    largest_eigenvalue = np.linalg.eigvalsh(z.T @ z if len(z) > z.shape[1] else z @ z.T)[-1]
    quantile = 0.186054 * special.gammainccinv(46.446, level) - 9.84801
    return bool(largest_eigenvalue < location + quantile * scale)


def _has_normal_axes(z: np.ndarray, level: float) -> bool:
    """Return whether every axis passes the Anderson–Darling test, with the p-value of D'Agostino and Stephens."""
    cell_count, dimension_count = z.shape
    ordered = np.sort((z - z.mean(0)) / z.std(0).clip(min=1e-6), axis=0).astype(np.float64)
    log_tails = special.log_ndtr(ordered) + special.log_ndtr(-ordered[::-1])
    statistic = -cell_count - np.arange(1, 2 * cell_count, 2) @ log_tails / cell_count
    return bool(1.2937 - 5.709 * statistic.max() > np.log(level / dimension_count))
