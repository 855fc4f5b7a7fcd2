"""Kernel averages of embedded velocities on a regular grid. Lengths are fractions of the grid's extent."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter, map_coordinates

from cellsde._numerics.neighbors import NeighborIndex

#: The local mean is shrunk toward the mean under a wider kernel, which has the weight of this many cells.
WIDE_KERNEL_PSEUDOCOUNT = 2
#: The standard deviation of the kernel that detects ridges, which are thin branches of cells.
RIDGE_KERNEL_WIDTH = 0.03


class VelocityGrid(NamedTuple):
    """A vector field on a square grid. Arrays over nodes are indexed [y, x]."""

    x: np.ndarray
    y: np.ndarray
    velocity: np.ndarray  #: Shape (2, len(y), len(x)).
    is_occupied: np.ndarray  #: Whether there are cells at each node.
    is_passable: np.ndarray  #: Whether there are cells, or only a gap that sampling noise explains.
    ridge_offset: np.ndarray  #: Shape (2, len(y), len(x)): the displacement to the nearest ridge, or 0 without one.

    @property
    def origin(self) -> np.ndarray:
        """The coordinates (2,) of the first node."""
        return np.array([self.x[0], self.y[0]])

    @property
    def extent(self) -> np.ndarray:
        """The width and the height, with shape (2,)."""
        return np.array([np.ptp(self.x), np.ptp(self.y)])

    @property
    def normalized_speed(self) -> np.ndarray:
        """The speed at each node, with each axis in units of `extent`."""
        return np.hypot(*self.velocity / self.extent[:, None, None])


def build_velocity_grid(
    xy: np.ndarray, velocity: np.ndarray, bounding_points: np.ndarray, *, size: int, smooth: float
) -> VelocityGrid:
    """Return the kernel average of `velocity` on a `size` × `size` grid that spans `bounding_points` (points, 2).

    `xy` has shape (cells, 2) and `velocity` (cells, components). `smooth` multiplies the width of the kernel.
    """
    minimum, maximum = bounding_points.min(0).astype(np.float64), bounding_points.max(0).astype(np.float64)
    extent = np.where(maximum > minimum, maximum - minimum, 1)
    unit_xy = (xy - minimum) / extent
    ticks = np.linspace(0, 1, size)
    nodes = np.stack(np.meshgrid(ticks, ticks))

    # The radius grows with the spacing of the cells. Its upper limit keeps it from bridging real gaps.
    unique_xy = np.unique(unit_xy, axis=0)
    queries = unique_xy[:: max(1, len(unique_xy) // 2000)]
    median_spacing = np.median(NeighborIndex(unique_xy).find_neighbors(queries, 4)[0][:, -1])
    uniform_spacing = len(unique_xy) ** -0.5
    radius = np.clip(max(2 * median_spacing, uniform_spacing), 0.015, 0.04)
    gap_radius = np.clip(2.2 * uniform_spacing, radius, 0.042)
    distances = NeighborIndex(unit_xy).find_neighbors(nodes.reshape(2, -1).T, 3)[0]
    first_distance, third_distance = distances[:, [0, -1]].T.reshape(2, size, size)
    is_covered = (first_distance <= radius) & (third_distance <= 1.5 * radius)
    # Erode the mask, which extends by `radius` beyond the outermost cells.
    is_occupied = distance_transform_edt(is_covered) / (size - 1) > 0.6 * radius
    is_passable = (first_distance <= gap_radius) & (third_distance <= 2 * gap_radius)

    wide_counts, wide_sums = _compute_kernel_sums(unit_xy, velocity, size, 2.5 * smooth * radius)
    wide_mean = _compute_ratio(wide_sums, wide_counts)
    counts, sums = _compute_kernel_sums(unit_xy, velocity, size, smooth * radius)
    mean = (sums + WIDE_KERNEL_PSEUDOCOUNT * wide_mean) / (counts + WIDE_KERNEL_PSEUDOCOUNT)
    x, y = minimum[:, None] + ticks * extent[:, None]
    ridge_offset = _compute_ridge_offset(unit_xy, nodes) * extent[:, None, None]
    return VelocityGrid(x, y, mean, is_occupied & (wide_counts > 0), is_passable & (wide_counts > 0), ridge_offset)


def interpolate_grid(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the bilinear interpolation (points,) of the square array `values` at `points` (points, 2) in [0, 1]²."""
    return map_coordinates(values, points[:, ::-1].T * (len(values) - 1), np.float64, order=1, mode="nearest")


def _compute_ridge_offset(unit_xy: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return the mean-shift vector (2, size, size) at each node, weighted by how collinear the nearby cells are."""
    x, y = unit_xy.T
    monomials = np.column_stack([x, y, x * x, y * y, x * y])
    counts, sums = _compute_kernel_sums(unit_xy, monomials, nodes.shape[1], RIDGE_KERNEL_WIDTH)
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = _compute_ratio(sums, counts)
    variance_x, variance_y, covariance = mean_xx - mean_x**2, mean_yy - mean_y**2, mean_xy - mean_x * mean_y
    # The difference of the covariance's eigenvalues over their sum: 1 on a line, and 0.47 at the edge of a half-plane.
    anisotropy = _compute_ratio(np.hypot(variance_x - variance_y, 2 * covariance), variance_x + variance_y)
    means = np.stack([mean_x, mean_y])
    # Outside a broad region, its boundary also appears collinear, so the anisotropy is evaluated at the local mean.
    anisotropy_at_mean = interpolate_grid(anisotropy, means.reshape(2, -1).T).reshape(counts.shape)
    return np.interp(anisotropy_at_mean, [0.55, 0.8], [0, 1]) * (means - nodes)


def _compute_kernel_sums(
    unit_xy: np.ndarray, values: np.ndarray, size: int, width: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted cell counts (size, size) and the weighted sums (columns, size, size) of `values`.

    The weights are a Gaussian kernel with standard deviation `width` and a maximum of 1.
    """
    edges = (np.arange(size + 1) - 0.5) / (size - 1)
    binned = [np.histogram2d(unit_xy[:, 1], unit_xy[:, 0], edges, weights=column)[0] for column in (None, *values.T)]
    sigma = width * size
    smoothed = gaussian_filter(np.stack(binned), (0, sigma, sigma), mode="constant") * max(1, 2 * np.pi * sigma**2)
    return smoothed[0], smoothed[1:]


def _compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, and 0 where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
