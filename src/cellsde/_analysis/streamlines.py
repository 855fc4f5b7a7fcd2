"""Long, evenly spaced streamlines of a velocity grid. Lengths are fractions of the grid's extent.

Many candidates are integrated and the longest are selected first, so that a thin branch gets one continuous line.

matplotlib's `streamplot` accepts lines in the order of their seeds, and has one mask. Restricted to `is_occupied`, its
median line on the embryoid bodies has length 0.10 instead of 0.31, and it splits the fork in the tests into 15 lines
instead of 2. With `is_passable`, 25% of its lines' length on the UMAP of `datasets.differentiation` is more than 0.015
from any cell, instead of 4%. It is not faster.
"""

import heapq
from typing import Literal

import numpy as np
from scipy.ndimage import distance_transform_edt

from .velocity_grid import VelocityGrid, interpolate_grid

STEP_LENGTH, MAX_STEPS = 0.006, 250
SEED_COUNT = 1000
#: A line is steered to reach the nearest ridge after `STEERING_LENGTH`, with a slope of at most `MAX_STEERING_SLOPE`.
STEERING_LENGTH, MAX_STEERING_SLOPE = 0.02, 0.7
#: A line needs this length farther than `spacing` from all selected lines.
MIN_ISOLATED_LENGTH = 0.04
#: A line ends when its distance to a selected line falls to this fraction of `spacing`.
MERGE_FRACTION = 0.3


def trace_streamlines(grid: VelocityGrid, spacing: float) -> list[np.ndarray]:
    """Return lines about `spacing` apart. Each has shape (points, 2), in data coordinates and ordered downstream."""
    nodes = np.argwhere(grid.is_occupied)[:, ::-1] / (len(grid.x) - 1)
    seeds = np.random.default_rng(0).permutation(nodes)[: round(SEED_COUNT * max(1, 0.02 / spacing))]
    upstream, downstream = _integrate_lines(grid, seeds, -1), _integrate_lines(grid, seeds, 1)
    candidates = [line[np.isfinite(line[:, 0])] for line in np.concatenate([upstream[:, :0:-1], downstream], axis=1)]
    return [grid.origin + line * grid.extent for line in _select_spaced_lines(grid, candidates, spacing)]


def _integrate_lines(grid: VelocityGrid, seeds: np.ndarray, sign: Literal[-1, 1]) -> np.ndarray:
    """Return lines (seeds, MAX_STEPS + 1, 2) along `sign * velocity` by the midpoint rule, padded with NaN.

    Directions are complex numbers of modulus 1.
    """
    velocity, ridge_offset = (field / grid.extent[:, None, None] for field in (sign * grid.velocity, grid.ridge_offset))

    def compute_direction(points: np.ndarray) -> np.ndarray:
        tangent = _normalize_vectors(interpolate_grid(velocity[0], points) + 1j * interpolate_grid(velocity[1], points))
        offset = interpolate_grid(ridge_offset[0], points) + 1j * interpolate_grid(ridge_offset[1], points)
        slope = np.clip((offset * tangent.conj()).imag / STEERING_LENGTH, -MAX_STEERING_SLOPE, MAX_STEERING_SLOPE)
        return _normalize_vectors(tangent * (1 + 1j * slope))

    lines = np.full((len(seeds), MAX_STEPS + 1, 2), np.nan)
    lines[:, 0] = seeds
    active, previous_direction, total_angle = np.arange(len(seeds)), compute_direction(seeds), np.zeros(len(seeds))
    for step in range(MAX_STEPS):
        points = lines[active, step]
        direction = compute_direction(points + STEP_LENGTH / 2 * _to_coordinates(compute_direction(points)))
        next_points = points + STEP_LENGTH * _to_coordinates(direction)
        angle = np.angle(direction * previous_direction.conj())
        total_angle += angle
        # A large angle indicates a source or a sink. A total angle of π in both directions closes an orbit.
        is_active = (direction != 0) & (abs(angle) < np.pi / 4) & (abs(total_angle) < np.pi)
        is_active &= (interpolate_grid(grid.is_passable, next_points) > 0.5) & (abs(next_points - 0.5) < 0.51).all(1)
        active, previous_direction, total_angle = active[is_active], direction[is_active], total_angle[is_active]
        lines[active, step + 1] = next_points[is_active]
    return lines


def _select_spaced_lines(grid: VelocityGrid, candidates: list[np.ndarray], spacing: float) -> list[np.ndarray]:
    """Return sections of `candidates`, selected greedily by their length over cells and apart from earlier lines."""
    size = int(np.clip(4 / spacing, 100, 300))
    pixels = [(line[:, ::-1].clip(0, 1) * (size - 1)).round().astype(int).T for line in candidates]
    is_on_cells = [interpolate_grid(grid.is_occupied, line) > 0.5 for line in candidates]
    is_empty, clearance = np.ones((size, size), dtype=bool), np.full((size, size), np.inf)
    queue = sorted((-len(line), index) for index, line in enumerate(candidates))
    selected = []
    while queue:
        _, index = heapq.heappop(queue)
        section, isolated_count = _find_longest_section(clearance[tuple(pixels[index])], is_on_cells[index], spacing)
        if isolated_count * STEP_LENGTH < MIN_ISOLATED_LENGTH:
            continue
        if queue and isolated_count < -queue[0][0]:  # Its priority is stale, because other lines have shortened it.
            heapq.heappush(queue, (-isolated_count, index))
            continue
        selected.append(candidates[index][section])
        is_empty[tuple(pixels[index][:, section])] = False
        clearance = distance_transform_edt(is_empty) / (size - 1)
    return selected


def _find_longest_section(clearance: np.ndarray, is_on_cells: np.ndarray, spacing: float) -> tuple[slice, int]:
    """Return the section between two merges with the most isolated points on cells, and the count of those points.

    `clearance` (points,) is the distance to the selected lines. A section starts and ends on cells, so a line enters a
    gap only if it also leaves it.
    """
    section_indices = np.cumsum(clearance <= MERGE_FRACTION * spacing)
    isolated_counts = np.bincount(section_indices, is_on_cells & (clearance > spacing))
    indices = np.flatnonzero(is_on_cells & (section_indices == isolated_counts.argmax()))
    return slice(indices[0], indices[-1] + 2) if len(indices) else slice(0), int(isolated_counts.max())


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return the complex `vectors` scaled to modulus 1, and 0 where they are 0."""
    return np.divide(vectors, abs(vectors), out=np.zeros_like(vectors), where=vectors != 0)


def _to_coordinates(vectors: np.ndarray) -> np.ndarray:
    """Return the complex `vectors` as a real array of shape (vectors, 2)."""
    return np.column_stack([vectors.real, vectors.imag])
