"""Small clusters, whose centroids average out high-dimensional noise and which keep rare cell types separate."""

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from sklearn.metrics import euclidean_distances

from cellsde._numerics.neighbors import NeighborIndex

#: The maximum number of clusters per snapshot. Above 100 dimensions it falls in proportion, to an eighth at least.
MAX_CLUSTER_COUNT = 128
#: The minimum mean number of cells per cluster, so that a cluster has a variance.
MIN_CLUSTER_SIZE = 6
#: The maximum number of random cells in Ward's method, whose cost is quadratic.
MAX_LINKAGE_SIZE = 2000


def cluster_cells(x: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Return the cluster label of each row of `x`, which has shape (cells, d) and is a `fraction` of its snapshot.

    Ward's method finds the clusters, because k-means from random centroids merges small cell types. One k-means
    iteration then fits the clusters to all cells.
    """
    representatives = np.unique(_select_representatives(x, rng), axis=0).astype(np.float64)
    budget = MAX_CLUSTER_COUNT * fraction * np.clip(100 / x.shape[1], 1 / 8, 1)
    cluster_count = min(round(budget), len(x) // MIN_CLUSTER_SIZE, len(representatives))
    if cluster_count <= 1:
        return np.zeros(len(x), np.intp)
    tree = hierarchy.ward(squareform(euclidean_distances(representatives), checks=False))
    ward_labels = hierarchy.fcluster(tree, cluster_count, "maxclust") - 1
    labels = _assign_clusters(x, compute_centroids(representatives, ward_labels))
    return _assign_clusters(x, compute_centroids(x, labels))


def compute_centroids(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean of the rows of `x` with each label, with shape (clusters, d)."""
    members = sparse.csr_array((np.ones(len(x), x.dtype), (labels, np.arange(len(x)))))
    return members @ x / members.sum(1)[:, None]


def _assign_clusters(x: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the label of each cell's nearest centroid. The labels are consecutive, without empty clusters."""
    return np.unique(NeighborIndex(centroids).find_nearest(x), return_inverse=True)[1]


def _select_representatives(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return random rows of `x` and a tenth as many remote rows, which cover cell types that a random sample misses."""
    if len(x) <= MAX_LINKAGE_SIZE:
        return x
    sample = rng.choice(x, MAX_LINKAGE_SIZE, replace=False)
    distances = NeighborIndex(sample[:MAX_CLUSTER_COUNT]).find_neighbors(x)[0][:, 0]
    return np.concatenate([sample, x[distances.argsort()[-MAX_LINKAGE_SIZE // 10 :]]])
