"""Each snapshot as a mixture of Gaussians with diagonal covariance."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from cellsde._data.time_course import NormalizedTimeCourse

from .clustering import cluster_cells
from .gaussianity import merge_gaussian_clusters

#: The weight, in cells, of the snapshot's pooled variances as a prior for each component's variances.
PRIOR_CELL_COUNT = 3
#: The minimum SD of a component relative to that of all cells, so that identical cells have a density.
MIN_RELATIVE_SD = 0.01


@dataclass(frozen=True)
class Mixture:
    """The components of one snapshot. All cells of a component belong to one group of a known lineage."""

    labels: np.ndarray  #: (cells,) The component of each cell.
    weights: np.ndarray  #: (components,) They sum to 1.
    members: sparse.csr_array  #: (components, cells) The matrix that averages over each component's cells.
    means: np.ndarray  #: (components, d)
    variances: np.ndarray  #: (components, d)
    groups: np.ndarray  #: (components,) The code of each component's lineage group, or −1.
    scatter: float  #: The mean squared distance of a cell from the centroid of its cluster, before merging.

    @property
    def total_variance(self) -> float:
        """The snapshot's variance, summed over the axes."""
        offsets = self.means - self.weights @ self.means
        return float(self.weights @ (offsets**2 + self.variances).sum(1))


def fit_snapshot_mixtures(time_course: NormalizedTimeCourse, rng: np.random.Generator) -> tuple[Mixture, ...]:
    """Return the mixture of every snapshot."""
    return tuple(fit_snapshot_mixture(time_course, index, rng) for index in range(len(time_course.times)))


def fit_snapshot_mixture(time_course: NormalizedTimeCourse, index: int, rng: np.random.Generator) -> Mixture:
    """Return the mixture of the snapshot at `index`."""
    x, weights = time_course.cells[index], time_course.weights[index]
    groups = np.full(len(x), -1) if time_course.groups is None else time_course.groups[index]
    # A component has one growth rate, so clusters are not merged where the known rate depends on the state.
    features = x if time_course.rates is None else np.column_stack([x, time_course.rates[index]])
    clusters, labels = np.zeros((2, len(x)), np.intp)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        group_clusters = cluster_cells(x[rows], len(rows) / len(x), rng)
        clusters[rows] = group_clusters + clusters.max() + 1
        labels[rows] = merge_gaussian_clusters(x[rows], group_clusters, features[rows]) + labels.max() + 1

    _, first_rows, labels = np.unique(labels, return_index=True, return_inverse=True)
    members = _build_averaging_matrix(labels, weights)
    means = members @ x
    min_variance = MIN_RELATIVE_SD**2 * time_course.variance.clip(min=MIN_RELATIVE_SD**2)
    variances = _shrink_variances(members @ (x - means[labels]) ** 2, np.bincount(labels)).clip(min=min_variance)
    scatter = weights @ ((x - (_build_averaging_matrix(clusters, weights) @ x)[clusters]) ** 2).sum(1)
    return Mixture(labels, np.bincount(labels, weights), members, means, variances, groups[first_rows], float(scatter))


def _build_averaging_matrix(labels: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return the matrix of shape (labels, cells) that takes the weighted mean over the cells with each label."""
    return sparse.csr_array((weights / np.bincount(labels, weights)[labels], (labels, np.arange(len(labels)))))


def _shrink_variances(variances: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return `variances` of shape (components, d), with their scale and their shape shrunk toward the pooled ones."""
    pooled = np.average(variances, axis=0, weights=sizes)
    data_weight = (sizes / (sizes + PRIOR_CELL_COUNT))[:, None]
    observed_scale = variances.sum(1, keepdims=True) / (pooled.sum() or 1)
    scale = data_weight * observed_scale + (1 - data_weight)
    return data_weight * variances + (1 - data_weight) * scale * pooled
