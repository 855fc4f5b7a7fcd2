"""Exact nearest-neighbor search among cells or centroids, and the selection of landmarks."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from .sampling import subsample_rows

#: Above this dimension count, brute-force search by matrix products is faster than a k-d tree.
MAX_TREE_DIMENSIONS = 6
#: Query points per batch.
QUERY_BATCH_SIZE = 32_768
#: The number of pairwise distances from which a GPU is faster than the CPU.
MIN_GPU_DISTANCES = 10**7
#: `select_landmarks` searches this many rows for cells that the uniform subsample does not cover.
MAX_LANDMARK_CANDIDATES = 20_000


class NeighborIndex:
    """A nearest-neighbor index of the reference `cells`, of shape (n, d). Queries `x` have shape (points, d).

    It uses SciPy's k-d tree in few dimensions, and otherwise the search that the solver uses. scikit-learn's
    `NearestNeighbors` has no GPU support, and took 1.1 to 1.6 times as long on one core in 2 to 300 dimensions.
    """

    def __init__(self, cells: np.ndarray, device: str = "cpu") -> None:
        self._center, self._device = np.median(cells, axis=0).astype(np.float64), device
        self._cells = cells - self._center

    def __len__(self) -> int:
        return len(self._cells)

    def find_neighbors(self, x: np.ndarray, k: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending distances to the `k` nearest cells and their indices, with shape (points, min(k, n))."""
        k = min(k, len(self))
        search = self._find_in_tree if x.shape[1] <= MAX_TREE_DIMENSIONS else self._find_by_brute_force
        distances, indices = np.empty((len(x), k)), np.empty((len(x), k), dtype=np.intp)
        for start in range(0, len(x), QUERY_BATCH_SIZE):
            rows = slice(start, start + QUERY_BATCH_SIZE)
            distances[rows], indices[rows] = search(x[rows] - self._center, k)
        return distances, indices

    def find_nearest(self, x: np.ndarray) -> np.ndarray:
        """Return the index of the nearest cell, with shape (points,)."""
        return self.find_neighbors(x)[1][:, 0]

    def average_values(self, values: np.ndarray, x: np.ndarray, k: int) -> np.ndarray:
        """Return the mean of `values`, of shape (n, ...), over the `k` nearest cells, with shape (points, ...)."""
        indices = self.find_neighbors(x, k)[1]
        return sum((values[column] for column in indices.T[1:]), values[indices[:, 0]]) / indices.shape[1]

    @cached_property
    def support_radius(self) -> float:
        """The distance to the nearest cell beyond which a point is outside the support of the cells.

        It is twice the 95% quantile of the distance to a cell's fifth neighbor. Its minimum is a tenth of the median
        distance to the center, so that small errors stay inside the support of a dense sample.
        """
        subsample = self._cells[:: max(1, len(self) // 2000)]
        spacing = np.quantile(self.find_neighbors(subsample + self._center, 6)[0][:, -1], 0.95)
        return float(max(2 * spacing, 0.1 * np.median(np.linalg.norm(subsample, axis=1))))

    def is_far(self, x: np.ndarray) -> np.ndarray:
        """Return whether each point is farther than `support_radius` from every cell, with shape (points,)."""
        return self.find_neighbors(x)[0][:, 0] > self.support_radius

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._cells)

    def _find_in_tree(self, x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        return self._tree.query(x, range(1, k + 1))

    def _find_by_brute_force(self, x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        from .devices import limit_threads, resolve_device, to_tensor
        from .search import BruteForceSearch

        device = resolve_device(self._device, is_large_workload=len(x) * len(self) >= MIN_GPU_DISTANCES)
        with limit_threads():
            distances, indices = BruteForceSearch(to_tensor(self._cells, device))(to_tensor(x, device), k)
        return distances.cpu().numpy(), indices.cpu().numpy()


def select_landmarks(
    x: np.ndarray, limit: int, rows: np.ndarray, device: str = "cpu", support_radius: float | None = None
) -> np.ndarray:
    """Return a uniform subsample of `limit` of the `rows` of `x`, followed by up to `limit // 5` uncovered rows.

    A row is uncovered if it is farther than `support_radius` from the subsample, as the cells of a rare type are. The
    default radius is that of the subsample.
    """
    candidates = subsample_rows(x, max(limit, MAX_LANDMARK_CANDIDATES), rows)
    if len(landmarks := subsample_rows(x, limit, candidates)) == len(rows):
        return landmarks
    index = NeighborIndex(x[landmarks], device)
    radius = index.support_radius if support_radius is None else support_radius
    uncovered = candidates[index.find_neighbors(x[candidates])[0][:, 0] > radius]
    return np.concatenate([landmarks, subsample_rows(x, max(1, limit // 5), uncovered)])
