"""The transition operator, from which fates, ancestors, couplings and group transition tables are computed.

Paths are simulated from the landmark cells of one time to another time. Each endpoint is assigned to the nearest target
landmark, or is unassigned if it is out of their support. The resulting matrix maps a function on the target landmarks
to one on the source landmarks, which neighbor averaging extends to all cells.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from cellsde._numerics.neighbors import MAX_LANDMARK_CANDIDATES, NeighborIndex, select_landmarks
from cellsde._numerics.sampling import subsample_rows

if TYPE_CHECKING:
    from cellsde._sde.process import Process

#: The range of the number of landmarks that a cell averages, which reduces Monte Carlo and measurement noise.
MIN_AVERAGED_LANDMARKS, MAX_AVERAGED_LANDMARKS = 5, 15
#: Landmarks within this multiple of the k-th neighbor's distance are ties, and are averaged too. Ties are frequent
#: where noise dominates the distances.
TIE_DISTANCE_RATIO = 1.06
#: Landmarks are dense if their median spacing is below this fraction of their median distance from the center.
MAX_DENSE_SPACING_RATIO = 0.05
MIN_PATHS_PER_LANDMARK = 10
#: The default limit on the total number of paths from the landmarks that one cell averages.
MAX_POOLED_PATHS = 300
#: The default number of paths per snapshot on a short time course.
MAX_DEFAULT_PATH_COUNT = 30_000
#: The support radius of a snapshot is estimated from at most this many cells.
SUPPORT_SAMPLE_SIZE = 4000


def get_default_path_count(snapshot_count: int) -> int:
    """Return the number of paths per snapshot. It decreases with `snapshot_count`, which limits the total cost."""
    return int(np.clip(80_000 / (snapshot_count - 1), 3000, MAX_DEFAULT_PATH_COUNT))


@dataclass(frozen=True)
class Landmarks:
    """Representative states at one time."""

    x: np.ndarray  #: Shape (landmarks, dimensions).
    time: float
    device: str  #: The device of the neighbor search.
    snapshot_support_radius: float | None = None  #: That of the represented cells, if the landmarks are a subsample.

    @cached_property
    def neighbors(self) -> NeighborIndex:
        """The nearest-neighbor index of the landmarks."""
        return NeighborIndex(self.x, self.device)

    @property
    def support_radius(self) -> float:
        """The distance to the nearest landmark beyond which a point is out of support."""
        return self.neighbors.support_radius if self.snapshot_support_radius is None else self.snapshot_support_radius

    @property
    def neighbor_count(self) -> int:
        """The number of landmarks that a cell averages, excluding ties. It is small enough to resolve rare types."""
        lower_bound = np.clip(len(self.x) // 30, 1, MIN_AVERAGED_LANDMARKS)
        return int(np.clip(len(self.x) // 200, lower_bound, MAX_AVERAGED_LANDMARKS))

    @property
    def is_dense(self) -> bool:
        """Whether replacing a point by its nearest landmark causes a negligible error, as in low dimensions."""
        spacing = np.median(self.neighbors.find_neighbors(self.x, 2)[0][:, -1])
        radius = np.median(np.linalg.norm(self.x - np.median(self.x, axis=0), axis=1))
        return bool(spacing < MAX_DENSE_SPACING_RATIO * radius)

    def assign_nearest_landmark(self, x: np.ndarray) -> np.ndarray:
        """Return each point's nearest landmark index, shape (points,), or `len(self.x)` if it is out of support."""
        distances, indices = self.neighbors.find_neighbors(x)
        return np.where(distances[:, 0] > self.support_radius, len(self.x), indices[:, 0])

    def build_averaging_matrix(self, x: np.ndarray, max_landmarks: int = MAX_AVERAGED_LANDMARKS) -> sparse.csr_array:
        """Return the row-stochastic matrix that averages each point's nearest landmarks, shape (points, landmarks).

        The first stored entry of each row is the nearest landmark.
        """
        distances, indices = self.neighbors.find_neighbors(x, min(max_landmarks, 3 * self.neighbor_count))
        is_neighbor = distances <= TIE_DISTANCE_RATIO * distances[:, : self.neighbor_count].max(1, keepdims=True)
        # The support radius prevents a small, separated cluster from averaging the landmarks of a larger one.
        is_averaged = is_neighbor & (distances <= np.maximum(distances[:, :1], self.support_radius))
        row_sizes = is_averaged.sum(1)
        entries = (1 / row_sizes).repeat(row_sizes), indices[is_averaged], np.append(0, row_sizes.cumsum())
        return sparse.csr_array(entries, shape=(len(x), len(self.x)))


@dataclass(frozen=True)
class TransitionOperator:
    """Monte Carlo estimates of a fitted process's transitions between landmarks. States and times are in user units."""

    process: Process
    path_count: int  #: Per snapshot.
    seed: int
    device: str = "cpu"
    n_jobs: int | None = None
    max_pooled_paths: int = MAX_POOLED_PATHS  #: Paths per cell average. It reduces `path_count` for a small snapshot.

    def create_rng(self, *times: float) -> np.random.Generator:
        """Return a generator seeded by `seed` and `times` only, so that cells of other times do not affect a result."""
        return np.random.default_rng([self.seed, *np.array(times, dtype=np.float64).view(np.uint64).tolist()])

    def select_landmarks(self, x: np.ndarray, rows: np.ndarray, time: float) -> Landmarks:
        """Return landmarks that represent the cells `x[rows]`."""
        if len(rows) <= (landmark_count := self.path_count // MIN_PATHS_PER_LANDMARK):
            return Landmarks(x[subsample_rows(x, landmark_count, rows)], time, self.device)
        # The landmarks would overestimate the radius, because the nearest landmarks of a rare type are of other types.
        candidate_rows = subsample_rows(x, max(landmark_count, MAX_LANDMARK_CANDIDATES), rows)
        radius = NeighborIndex(x[subsample_rows(x, SUPPORT_SAMPLE_SIZE, candidate_rows)], self.device).support_radius
        landmark_rows = select_landmarks(x, landmark_count, candidate_rows, self.device, radius)
        return Landmarks(x[landmark_rows], time, self.device, radius)

    def simulate_endpoints(self, source: Landmarks, time: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each path's source index, (paths,), state at `time`, (paths, dimensions), and weight, (paths,).

        The weights of one landmark's paths sum to its expected number of descendants.
        """
        paths_per_landmark = max(
            1, min(self.path_count // len(source.x), self.max_pooled_paths // source.neighbor_count)
        )
        source_indices, backward = np.arange(len(source.x)).repeat(paths_per_landmark), time < source.time
        paths = self.process.simulate_paths(
            source.x[source_indices],
            source.time,
            time,
            rng=self.create_rng(source.time, time),
            backward=backward,
            growth_mode="ignore" if backward else "weigh",  # A cell has exactly one ancestor, at any growth rate.
            device=self.device,
            n_jobs=self.n_jobs,
        )
        return source_indices, paths.x[0], paths.weight[0] / paths_per_landmark

    def build_transition_matrix(self, source: Landmarks, target: Landmarks) -> sparse.csr_array:
        """Return descendant counts, or ancestor probabilities if `target` is earlier, shape (sources, targets + 1).

        The last column contains the out-of-support paths.
        """
        if target.time < source.time and not self.process.time_range.reversible:
            return self._build_reversed_matrix(source, target)
        source_indices, endpoints, weights = self.simulate_endpoints(source, target.time)
        entries = weights, (source_indices, target.assign_nearest_landmark(endpoints))
        return sparse.csr_array(entries, shape=(len(source.x), len(target.x) + 1))

    def _build_reversed_matrix(self, later: Landmarks, earlier: Landmarks) -> sparse.csr_array:
        """Return ancestor probabilities by Bayes' rule, shape (later landmarks, earlier landmarks + 1).

        The ancestors of a landmark are the sources of the forward paths that end nearest to it.
        """
        source_indices, endpoints, weights = self.simulate_endpoints(earlier, later.time)
        neighbor_count = max(1, min(2 * MAX_AVERAGED_LANDMARKS, len(endpoints) // 100))
        distances, path_indices = NeighborIndex(endpoints, self.device).find_neighbors(later.x, neighbor_count)
        columns = np.where(distances[:, :1] > later.support_radius, len(earlier.x), source_indices[path_indices])
        probabilities = weights[path_indices] / weights[path_indices].sum(1, keepdims=True)
        rows = np.arange(len(later.x)).repeat(path_indices.shape[1])
        entries = probabilities.ravel(), (rows, columns.ravel())
        return sparse.csr_array(entries, shape=(len(later.x), len(earlier.x) + 1))
