"""Projection of points and velocities from the fitted basis to another embedding of the same cells."""

from functools import cached_property

import numpy as np

from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.sampling import subsample_rows

#: The projection is fitted on at most this many cells.
MAX_REFERENCE_CELLS = 10_000
#: Its Jacobian is estimated at no more than this many cells, the anchors.
MAX_ANCHOR_COUNT = 2_000
#: Velocities are projected in batches that gather at most this many Jacobian entries.
MAX_BATCH_ENTRIES = 3_276_800


def compute_geometric_median(points: np.ndarray, weights: np.ndarray, *, smoothing: float) -> np.ndarray:
    """Return the weighted geometric medians of `points`, (n, k, d), by Weiszfeld's algorithm, shape (n, d).

    `smoothing` is added to each distance, so that points within that radius contribute as they do to a mean.
    """

    def average_points(point_weights: np.ndarray) -> np.ndarray:
        return (point_weights[:, None] @ points)[:, 0] / point_weights.sum(1, keepdims=True)

    median = average_points(weights)
    for _ in range(10):
        offsets = points - median[:, None]
        median = average_points(weights / (np.sqrt(np.einsum("nkd,nkd->nk", offsets, offsets)) + smoothing))
    return median


class EmbeddingProjection:
    """The map from the basis `x` to `embedding`: a global linear regression, plus local models of its residuals.

    An embedding that is an affine function of the basis is reproduced exactly. Only `rows` are used, by default all.
    """

    def __init__(self, x: np.ndarray, embedding: np.ndarray, rows: np.ndarray | None = None) -> None:
        rows = subsample_rows(x, MAX_REFERENCE_CELLS, rows)
        self._x_mean, self._y_mean = x[rows].mean(0, dtype=np.float64), embedding[rows].mean(0, dtype=np.float64)
        self._x, self._y = x[rows] - self._x_mean, embedding[rows] - self._y_mean
        self._linear_map = np.linalg.lstsq(self._x, self._y, rcond=1e-7)[0]
        self._residuals = self._y - self._x @ self._linear_map
        self._is_linear = self._residuals.std() <= 1e-4 * self._y.std()

    @cached_property
    def _neighbors(self) -> NeighborIndex:
        return NeighborIndex(self._x)

    def project_points(self, x: np.ndarray) -> np.ndarray:
        """Return the embedding coordinates of the states `x`, shape (points, embedding dimensions).

        A nonlinear embedding uses the geometric median of the nearest cells. Their mean would fall into empty space
        whenever a neighbor is embedded in a separate cluster.
        """
        if self._is_linear:
            return (x - self._x_mean) @ self._linear_map + self._y_mean
        distances, indices = self._neighbors.find_neighbors(x - self._x_mean, 10)
        weights = 1 / (distances + 1e-9 * self._x.std()) ** 2
        return compute_geometric_median(self._y[indices], weights, smoothing=0.02 * self._y.std()) + self._y_mean

    def project_velocities(
        self, x: np.ndarray, velocity: np.ndarray, embedding: np.ndarray, horizon: np.ndarray
    ) -> np.ndarray:
        """Return the projected `velocity` of cells with states `x`, in the shape of their `embedding` coordinates.

        Where the embedding is continuous, the result is the map's Jacobian times `velocity`. Where a cell crosses a
        discontinuity within its time `horizon`, of shape (cells,) and negative for the past, the Jacobian does not
        predict the displacement, and a finite difference across the discontinuity is used.
        """
        if self._is_linear:
            return velocity @ self._linear_map.astype(velocity.dtype)
        anchors = subsample_rows(embedding, MAX_ANCHOR_COUNT)
        jacobians = self._estimate_jacobians(x[anchors] - self._x_mean).astype(velocity.dtype)
        discontinuity, secant = self._detect_embedding_discontinuities(x[anchors], velocity[anchors], horizon[anchors])
        jacobians *= 1 - discontinuity[..., None]
        anchor_index, projected = NeighborIndex(embedding[anchors]), np.empty(embedding.shape, velocity.dtype)
        batch_size = max(1, MAX_BATCH_ENTRIES // (3 * jacobians[0].size))
        for start in range(0, len(embedding), batch_size):
            rows = slice(start, start + batch_size)
            nearest_anchors = anchor_index.find_neighbors(embedding[rows], 3)[1]
            tangent = np.einsum("nd,nkde->nke", velocity[rows], jacobians[nearest_anchors])
            projected[rows] = (tangent + (discontinuity * secant)[nearest_anchors]).mean(1)
        return projected

    def _detect_embedding_discontinuities(
        self, x: np.ndarray, velocity: np.ndarray, horizon: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a discontinuity score in [0, 1], shape (cells, 1), and the embedded secant velocity over `horizon`.

        The score is high if one step dominates the embedded length of the linear extrapolation, in either direction.
        """
        displacements = (fraction * horizon[:, None] * velocity for fraction in np.linspace(-1, 1, 13))
        path = np.stack([self.project_points(x + displacement) for displacement in displacements])
        step_lengths = np.linalg.norm(np.diff(path, axis=0), axis=2).reshape(2, 6, -1)
        max_step_fraction = (step_lengths.max(1) / np.maximum(step_lengths.sum(1), self._y.std())).max(0)
        return np.interp(max_step_fraction, [0.4, 0.6], [0, 1])[:, None], (path[-1] - path[6]) / horizon[:, None]

    def _estimate_jacobians(self, anchors: np.ndarray) -> np.ndarray:
        """Return the Jacobians at the centered `anchors`, shape (anchors, dimensions, embedding dimensions).

        Each is a local ridge regression, shrunk toward the global linear map.
        """
        dim = self._x.shape[1]
        neighbor_count = int(np.clip(len(self._x) // 50, 30, 200))
        neighbor_indices = self._neighbors.find_neighbors(anchors, neighbor_count)[1]
        corrections = []
        for indices in np.array_split(neighbor_indices, max(1, len(anchors) * dim // 5000)):
            dx, dy = (values[indices] - values[indices].mean(1, keepdims=True) for values in (self._x, self._residuals))
            ridge = 0.1 * (dx**2).sum((1, 2), keepdims=True) / min(dim, neighbor_count) + 1e-12 * self._x.var()
            if dim <= neighbor_count:
                corrections.append(np.linalg.solve(dx.mT @ dx + ridge * np.eye(dim), dx.mT @ dy))
            else:  # The dual form has the same solution and a smaller system.
                corrections.append(dx.mT @ np.linalg.solve(dx @ dx.mT + ridge * np.eye(dx.shape[1]), dy))
        return self._linear_map + np.concatenate(corrections)
