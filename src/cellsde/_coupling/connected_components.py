"""The connected components of a snapshot: the sets of its Gaussians that empty gaps separate."""

from typing import NamedTuple

import numpy as np

from .mixtures import Mixture

#: Two clusters are connected if their centroids are closer than this multiple of the sum of their SDs along the line
#: between them. The two halves of a uniform distribution have the ratio √3.
SEPARATION = 2.0
#: The approximate number of cells from which the SDs are estimated.
SUBSAMPLE_SIZE = 1000


class ConnectedComponents(NamedTuple):
    """The connected components of one snapshot."""

    gaussian_labels: np.ndarray  #: (Gaussians,)
    cell_labels: np.ndarray  #: (cells,)
    weights: np.ndarray  #: (connected components,)
    centres: np.ndarray  #: (connected components, d)
    variances: np.ndarray  #: (d,) The variance of the cells about the centres of their connected components.


def find_connected_components(x: np.ndarray, mixture: Mixture) -> ConnectedComponents:
    """Return the connected components of the `mixture` of the cells `x`, which have shape (cells, d).

    Connected clusters are merged in Ward's order. Two large clusters are therefore compared by their overall moments,
    and a few cells in their tails cannot connect them.
    """
    clusters = _Agglomeration(x, mixture)
    costs = np.array([clusters.compute_merge_costs(label) for label in range(len(mixture.weights))])
    while np.isfinite(costs.min()):
        kept, removed = divmod(int(costs.argmin()), len(costs))
        clusters.merge_clusters(kept, removed)
        costs[removed] = costs[:, removed] = np.inf
        costs[kept] = costs[:, kept] = clusters.compute_merge_costs(kept)
    kept_labels, labels = np.unique(clusters.labels, return_inverse=True)
    members = (clusters.labels == kept_labels[:, None]) * mixture.weights
    centres = members @ mixture.means / members.sum(1, keepdims=True)
    variances = mixture.weights @ ((mixture.means - centres[labels]) ** 2 + mixture.variances)
    return ConnectedComponents(labels, labels[mixture.labels], members.sum(1), centres, variances)


class _Agglomeration:
    """Clusters of Gaussians. Each starts as one Gaussian, and is labelled by the index of one of its Gaussians."""

    def __init__(self, x: np.ndarray, mixture: Mixture) -> None:
        stride = 1 + len(x) // SUBSAMPLE_SIZE
        self.cells, self.cell_gaussians = x[::stride], mixture.labels[::stride]
        self.labels, self.sizes = np.arange(len(mixture.weights)), np.bincount(mixture.labels).astype(float)
        self.centres, self.variances = mixture.means.astype(np.float32), mixture.variances.astype(np.float32)

    def merge_clusters(self, kept: int, removed: int) -> None:
        """Merge the cluster with the label `removed` into the one with the label `kept`."""
        pair = [kept, removed]
        for moments in (self.centres, self.variances):
            moments[kept] = self.sizes[pair] @ moments[pair] / self.sizes[pair].sum()
        self.sizes[kept] += self.sizes[removed]
        self.labels[self.labels == removed] = kept

    def compute_merge_costs(self, label: int) -> np.ndarray:
        """Return Ward's cost of merging the cluster `label` with each other one, or ∞ where they are not connected."""
        offsets = self.centres - self.centres[label]
        squared_distances = (offsets**2).sum(1)
        directions = offsets / np.sqrt(squared_distances + 1e-30)[:, None]
        # In many dimensions, the sampling error of a small cluster's centroid dominates its distances.
        squared_errors = self.variances.sum(1) / self.sizes
        max_distances = SEPARATION * self._sum_deviations(label, directions)
        is_connected = squared_distances - squared_errors - squared_errors[label] < max_distances**2
        is_connected &= self.labels == np.arange(len(offsets))
        is_connected[label] = False
        return np.where(is_connected, squared_distances / (1 / self.sizes + 1 / self.sizes[label]), np.inf)

    def _sum_deviations(self, label: int, directions: np.ndarray) -> np.ndarray:
        """Return the SD of the cluster `label` plus that of each other cluster, along the direction to the latter."""
        labels = self.labels[self.cell_gaussians]
        offsets, counts = self.cells - self.centres[labels], np.bincount(labels, minlength=len(directions)).clip(min=1)
        own = np.square(offsets[labels == label] @ directions.T).sum(0) / counts[label]
        others = np.bincount(labels, np.einsum("nd,nd->n", offsets, directions[labels]) ** 2, len(counts)) / counts
        # The sample variance of a few cells is unreliable, so the Gaussians' shrunken variances are a lower bound.
        own = np.maximum(own, directions**2 @ self.variances[label])
        others = np.maximum(others, (directions**2 * self.variances).sum(1))
        return np.sqrt(own) + np.sqrt(others)
