"""Smooth summaries of many noisy paths on an embedding. Paths have shape (paths, times, 2)."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from sklearn.cluster import KMeans

from .projection import compute_geometric_median

MIN_MEAN_CLUSTER_SIZE, MAX_CLUSTERS = 10, 8
#: The standard deviation of the smoothing kernel, as a fraction of the number of times.
SMOOTHING_FRACTION = 0.04


def cluster_embedded_paths(paths: np.ndarray) -> np.ndarray:
    """Return the k-means cluster (paths,) of each path. Later times have more weight, to separate destinations."""
    time_weights = np.linspace(0.2, 1, paths.shape[1])[:, None]
    features = (paths * time_weights).reshape(len(paths), -1)
    cluster_count = np.clip(len(np.unique(features, axis=0)) // MIN_MEAN_CLUSTER_SIZE, 1, MAX_CLUSTERS)
    return KMeans(cluster_count, n_init=4, random_state=0).fit_predict(features)


def compute_median_path(paths: np.ndarray) -> np.ndarray:
    """Return the smoothed geometric median (times, 2). Unlike the mean, it does not fall between separated clusters."""
    points_by_time = paths.transpose(1, 0, 2)
    slack = 0.1 * points_by_time.std(axis=1).mean() + 1e-12
    median = compute_geometric_median(points_by_time, np.ones(points_by_time.shape[:2]), smoothing=slack)
    # Odd reflection at both ends keeps the end points fixed under smoothing.
    padding = len(median) - 1
    padded = np.pad(median, ((padding, padding), (0, 0)), mode="reflect", reflect_type="odd")
    return gaussian_filter1d(padded, SMOOTHING_FRACTION * len(median), axis=0)[padding:-padding]
