"""The training data: snapshots that are subsampled, free of outliers, and in model units."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from cellsde._numerics.sampling import compute_tree_order, sample_indices, sample_systematic
from cellsde._numerics.transport import compute_cost_matrix

from .observations import Observations
from .units import Units

logger = logging.getLogger(__name__)

#: Larger snapshots are subsampled to this many cells, which bounds the cost of a fit.
MAX_TRAINING_CELLS = 20_000
#: The fraction of a snapshot's cells, the farthest from its median, that its trimmed radius excludes.
TRIMMED_FRACTION = 0.005
#: An outlier is farther from its snapshot's median than this multiple of the largest trimmed radius.
OUTLIER_RADIUS_FACTOR = 3
#: This many distinct remote cells within two trimmed radii are a rare population, not outliers.
MIN_POPULATION_SIZE = 3


@dataclass(frozen=True)
class NormalizedTimeCourse:
    """Snapshots in model units. Each tuple has one array per time, with one row per cell."""

    units: Units
    times: np.ndarray
    cells: tuple[np.ndarray, ...]
    weights: tuple[np.ndarray, ...]  #: Each array sums to 1.
    rates: tuple[np.ndarray, ...] | None = None  #: The known net growth rates.
    velocities: tuple[np.ndarray, ...] | None = None
    groups: tuple[np.ndarray, ...] | None = None  #: As `Observations.group`.
    clones: tuple[np.ndarray, ...] | None = None  #: As `Observations.clone`.
    permitted: np.ndarray | None = None  #: As `Observations.permitted`.

    @classmethod
    def from_observations(cls, observations: Observations, rng: np.random.Generator) -> Self:
        """Return the time course after subsampling large snapshots, removing outliers and converting the units."""
        subsamples = [_subsample_snapshot(observations.select_snapshot(time), rng) for time in observations.times]
        outlier_masks = find_outliers([snapshot.x for snapshot in subsamples])
        snapshots = [snapshot[~mask] for snapshot, mask in zip(subsamples, outlier_masks, strict=True)]
        logger.info(
            "Training on %d of %d cells in %d snapshots; outliers removed: %d.",
            sum(len(snapshot.x) for snapshot in snapshots),
            len(observations.x),
            len(snapshots),
            sum(map(np.count_nonzero, outlier_masks)),
        )
        units = Units.from_snapshots([snapshot.x for snapshot in snapshots], observations.times)
        rates = [snapshot.growth * units.duration for snapshot in snapshots if snapshot.growth is not None]
        velocities = [snapshot.velocity / units.speed for snapshot in snapshots if snapshot.velocity is not None]
        return cls(
            units,
            units.to_model_time(observations.times),
            tuple(units.to_model_state(snapshot.x) for snapshot in snapshots),
            tuple(snapshot.weights for snapshot in snapshots),
            tuple(rates) or None,
            tuple(velocity.astype(np.float32) for velocity in velocities) or None,
            tuple(snapshot.group for snapshot in snapshots if snapshot.group is not None) or None,
            tuple(snapshot.clone for snapshot in snapshots if snapshot.clone is not None) or None,
            observations.permitted,
        )

    @property
    def dimension_count(self) -> int:
        """The number of coordinates, d."""
        return self.cells[0].shape[1]

    @cached_property
    def variance(self) -> np.ndarray:
        """The variance of all cells along each axis, with shape (d,)."""
        return np.concatenate(self.cells).var(0, dtype=np.float64)

    def sample_cells(self, snapshot_index: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return a random sample of a snapshot, of shape (`count`, d), with equal weight for each replicate."""
        return self.cells[snapshot_index][sample_indices(self.weights[snapshot_index], count, rng)]

    def sample_stratified_cells(
        self, snapshot_index: int, count: int, rng: np.random.Generator, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a spatially stratified sample of a snapshot, of shape (`count`, d), in k-d tree order.

        Independent samples differ in their cluster fractions, and a transport loss would move that difference between
        the clusters. `weights` replaces the snapshot's own.
        """
        order = self._tree_orders[snapshot_index]
        weights = self.weights[snapshot_index] if weights is None else weights
        return self.cells[snapshot_index][order[sample_systematic(weights[order], count, rng)]]

    @cached_property
    def _tree_orders(self) -> list[np.ndarray]:
        return [compute_tree_order(x) for x in self.cells]


def find_outliers(snapshots: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a mask of the remote, isolated cells of each snapshot, which would dominate a scale or a loss."""
    radii = [np.linalg.norm(x - np.median(x, axis=0), axis=1) for x in snapshots]
    trimmed_radius = max(map(_compute_trimmed_radius, radii))
    masks = []
    for x, radius in zip(snapshots, radii, strict=True):
        is_outlier = radius > OUTLIER_RADIUS_FACTOR * trimmed_radius
        distances = compute_cost_matrix(x[is_outlier], np.unique(x[is_outlier], axis=0), squared=False)
        is_outlier[is_outlier] = (distances <= 2 * trimmed_radius).sum(1) < MIN_POPULATION_SIZE
        masks.append(is_outlier)
    return masks


def _compute_trimmed_radius(radii: np.ndarray) -> float:
    """Return the maximum of `radii` after removing the largest `TRIMMED_FRACTION`.

    A small snapshot loses up to a fifth of its cells, but fewer than `MIN_POPULATION_SIZE`.
    """
    trimmed_count = max(int(TRIMMED_FRACTION * len(radii)), min(MIN_POPULATION_SIZE - 1, len(radii) // 5))
    return float(np.sort(radii)[-1 - trimmed_count])


def _subsample_snapshot(snapshot: Observations, rng: np.random.Generator) -> Observations:
    """Return `snapshot`, or if it is larger, `MAX_TRAINING_CELLS` of its cells with equally many per replicate."""
    if len(snapshot.x) <= MAX_TRAINING_CELLS:
        return snapshot
    return snapshot[sample_systematic(snapshot.weights, MAX_TRAINING_CELLS, rng)]
