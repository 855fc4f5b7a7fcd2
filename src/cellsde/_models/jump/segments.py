"""Segments: the time ranges between snapshots that training simulates."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.sampling import sample_indices
from cellsde._sde.growth import LandmarkGrowth, compute_growth_weights

#: A segment has full weight if both its snapshots have this many cells. Additional segments skip smaller snapshots.
FULL_WEIGHT_CELL_COUNT = 50
#: With many snapshots, segments span several intervals, so that about this many consecutive ones cover the time range.
CONSECUTIVE_SEGMENT_COUNT = 6
#: The number of cells per snapshot from which moments are estimated.
MOMENT_CELL_COUNT = 2048


def count_distinct_cells(cells: np.ndarray) -> int:
    """Return the number of distinct rows of `cells`, of shape (n, d). Duplicates must be adjacent, as in a snapshot."""
    return 1 + int(np.diff(cells, axis=0).any(1).sum())


class Segment(NamedTuple):
    """The time range from snapshot `source` to snapshot `target`. In a periodic model, `target` may wrap to 0."""

    source: int
    target: int
    duration: float
    weight: float


class SegmentSample(NamedTuple):
    """Cells from both snapshots of a segment, each with shape (n, d)."""

    segment: Segment
    source_cells: np.ndarray
    target_cells: np.ndarray
    #: The sampling variance of the difference between the two means, for cells of unit variance.
    sampling_variance: float

    @property
    def mean_change(self) -> np.ndarray:
        """The target's mean minus the source's, with shape (d,)."""
        return self.target_cells.mean(0) - self.source_cells.mean(0)

    @property
    def covariance_change(self) -> np.ndarray:
        """The target's covariance matrix minus the source's, with shape (d, d)."""
        return np.atleast_2d(np.cov(self.target_cells.T) - np.cov(self.source_cells.T))


@dataclass(frozen=True)
class Segmentation:
    """A time course divided into segments. With a `period`, in model time, the first snapshot follows the last."""

    time_course: NormalizedTimeCourse
    period: float | None
    growth: LandmarkGrowth | None = None  #: On the CPU.

    @cached_property
    def interval_boundaries(self) -> np.ndarray:
        """The snapshot times, followed by `period` if there is one."""
        return self.time_course.times if self.period is None else np.append(self.time_course.times, self.period)

    @property
    def intervals_per_segment(self) -> int:
        """The number of intervals in a segment. Sampling noise would dominate the change between close snapshots."""
        return max(1, (len(self.interval_boundaries) - 1) // CONSECUTIVE_SEGMENT_COUNT)

    @cached_property
    def segments(self) -> list[Segment]:
        """The segments, with weights that sum to 1."""
        cells, boundaries, stride = self.time_course.cells, self.interval_boundaries, self.intervals_per_segment
        snapshot_count, interval_count = len(cells), len(boundaries) - 1
        sizes = [min(len(cells[index % snapshot_count]), FULL_WEIGHT_CELL_COUNT) for index in range(len(boundaries))]
        index_pairs = {(max(end - stride, 0), min(end, interval_count)) for end in range(1, interval_count + stride)}
        large_snapshots = [index for index, size in enumerate(sizes) if size == FULL_WEIGHT_CELL_COUNT]
        index_pairs |= {(start, end) for start, end in pairwise(large_snapshots) if end > start + stride}
        weights = {(start, end): min(sizes[start], sizes[end]) for start, end in sorted(index_pairs)}
        total_weight = sum(weights.values())
        return [
            Segment(start, end % snapshot_count, boundaries[end] - boundaries[start], weight / total_weight)
            for (start, end), weight in weights.items()
        ]

    @property
    def mean_duration(self) -> float:
        """The mean duration of `intervals_per_segment` consecutive intervals."""
        return self.intervals_per_segment * float(np.diff(self.interval_boundaries).mean())

    @cached_property
    def axis_rms(self) -> np.ndarray:
        """The root mean square of the cells along each axis, with shape (d,). It is 0 on a constant axis."""
        return np.sqrt(np.mean([np.square(cells).mean(0) for cells in self.time_course.cells], axis=0))

    def build_interval_grids(self, steps_per_segment: int) -> np.ndarray:
        """Return the solver's times, with shape (intervals, nodes) and at least `steps_per_segment` steps a segment."""
        boundaries, step_count = self.interval_boundaries, ceil(steps_per_segment / self.intervals_per_segment)
        return np.linspace(boundaries[:-1], boundaries[1:], step_count + 1, axis=1)

    def build_time_grid(self, steps_per_segment: int) -> np.ndarray:
        """Return the distinct times of `build_interval_grids` as one ascending vector."""
        return np.unique(self.build_interval_grids(steps_per_segment))

    def get_time_range(self, segment: Segment) -> tuple[float, float]:
        """Return the start time and the end time of `segment`."""
        start_time = self.interval_boundaries[segment.source]
        return start_time, start_time + segment.duration

    def sample_segments(self, max_count: int, rng: np.random.Generator) -> list[Segment]:
        """Return at most `max_count` segments, sampled by weight, in random order."""
        weights = np.array([segment.weight for segment in self.segments])
        return [self.segments[index] for index in sample_indices(weights, min(max_count, len(weights)), rng)]

    def sample_snapshot(self, snapshot_index: int, cell_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return a stratified sample of one snapshot in random order, with shape (`cell_count`, d)."""
        return rng.permutation(self.time_course.sample_stratified_cells(snapshot_index, cell_count, rng))

    def sample_ancestors(self, segment: Segment, cell_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return source cells sampled by their expected descendants at the end of `segment`, shape (`cell_count`, d).

        This accounts for growth in comparisons that take no weights.
        """
        weights = self._growth_weights[segment]
        return rng.permutation(self.time_course.sample_stratified_cells(segment.source, cell_count, rng, weights))

    @cached_property
    def _growth_weights(self) -> dict[Segment, np.ndarray]:
        return {
            segment: compute_growth_weights(self.growth, self.time_course, segment.source, segment.duration)
            for segment in self.segments
        }

    def sample_segment_cells(self, rng: np.random.Generator) -> list[SegmentSample]:
        """Return `MOMENT_CELL_COUNT` source and target cells for each of a weighted sample of the segments."""
        variances = [1 / min(count_distinct_cells(cells), MOMENT_CELL_COUNT) for cells in self.time_course.cells]
        return [
            SegmentSample(
                segment,
                self.sample_ancestors(segment, MOMENT_CELL_COUNT, rng),
                self.sample_snapshot(segment.target, MOMENT_CELL_COUNT, rng),
                variances[segment.source] + variances[segment.target],
            )
            for segment in self.sample_segments(2 * CONSECUTIVE_SEGMENT_COUNT, rng)
        ]
