"""The transition operator as sparse cell-by-cell matrices between consecutive snapshots."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cellsde._data.observations import LineageConstraint
from cellsde._numerics.sampling import compute_canonical_order, sample_members

from .transition import MAX_AVERAGED_LANDMARKS, MIN_PATHS_PER_LANDMARK, Landmarks, TransitionOperator

#: On a large dataset each row averages fewer landmarks, so that all matrices together have about this many non-zeros.
MAX_NONZERO_COUNT = 30_000_000


class _IndexedSnapshot(NamedTuple):
    """The cells of one snapshot in canonical order, with their landmarks."""

    landmarks: Landmarks
    rows: np.ndarray  #: Row indices into the coordinates, shape (cells,).
    order: np.ndarray  #: The index of each cell in the snapshot's original order, shape (cells,).
    averaging_matrix: sparse.csr_array  #: Shape (cells, landmarks).

    @property
    def nearest_landmark_indices(self) -> np.ndarray:
        """The index of each cell's nearest landmark, shape (cells,)."""
        return self.averaging_matrix.indices[self.averaging_matrix.indptr[:-1]]


def iter_cell_transition_matrices(
    operator: TransitionOperator,
    x: np.ndarray,
    snapshot_rows: list[np.ndarray],
    lineage_constraint: LineageConstraint | None,
) -> Iterator[tuple[sparse.csr_matrix, float]]:
    """Yield the transition matrix and the out-of-support fraction of each interval, from the last to the first.

    A matrix is row-stochastic, of shape (source cells, target cells). The fraction is that of the descendants which end
    beyond the target's support radius; they are assigned to the nearest landmark.
    """
    cell_count = sum(map(len, snapshot_rows))
    max_landmarks = int(np.clip(MAX_NONZERO_COUNT / (MIN_PATHS_PER_LANDMARK * cell_count), 1, MAX_AVERAGED_LANDMARKS))

    def index_snapshot(rows: np.ndarray, time: float) -> _IndexedSnapshot:
        landmarks, order = operator.select_landmarks(x, rows, time), compute_canonical_order(x[rows])
        averaging_matrix = landmarks.build_averaging_matrix(x[rows[order]], max_landmarks)
        return _IndexedSnapshot(landmarks, rows[order], order, averaging_matrix)

    # The iteration runs backward because, as in fate probabilities, a target is weighted by its own descendant count.
    descendant_counts = None
    for target, source in pairwise(map(index_snapshot, snapshot_rows[::-1], operator.process.times[::-1], strict=True)):
        landmark_matrix, out_of_support_fraction = _build_landmark_matrix(operator, source.landmarks, target)
        if descendant_counts is not None:
            landmark_matrix = (landmark_matrix * descendant_counts).tocsr()
        descendant_counts = landmark_matrix.sum(axis=1)
        descendant_counts = (descendant_counts / descendant_counts.max()).clip(min=1e-100)
        rng = operator.create_rng(target.landmarks.time)
        yield _expand_to_cells(landmark_matrix, source, target, lineage_constraint, rng), out_of_support_fraction


def _build_landmark_matrix(
    operator: TransitionOperator, source: Landmarks, target: _IndexedSnapshot
) -> tuple[sparse.csr_array, float]:
    """Return descendant counts of shape (source landmarks, target landmarks), and their out-of-support fraction."""
    source_indices, endpoints, weights = operator.simulate_endpoints(source, target.landmarks.time)
    # Of duplicate landmarks, only one is the nearest landmark of any cell.
    nonempty_indices = np.unique(target.nearest_landmark_indices)
    neighbors = replace(target.landmarks, x=target.landmarks.x[nonempty_indices]).neighbors
    distances, neighbor_indices = neighbors.find_neighbors(endpoints)
    out_of_support_fraction = weights[distances[:, 0] > target.landmarks.support_radius].sum() / weights.sum()
    entries = weights, (source_indices, nonempty_indices[neighbor_indices[:, 0]])
    return sparse.csr_array(entries, shape=(len(source.x), len(target.landmarks.x))), float(out_of_support_fraction)


def _expand_to_cells(
    landmark_matrix: sparse.csr_array,
    source: _IndexedSnapshot,
    target: _IndexedSnapshot,
    lineage_constraint: LineageConstraint | None,
    rng: np.random.Generator,
) -> sparse.csr_matrix:
    """Return the row-stochastic matrix of shape (source cells, target cells), in the cells' original order."""
    cell_to_landmark = source.averaging_matrix @ landmark_matrix
    # Each entry is assigned to one of the cells that its landmark represents, so that every cell is reachable.
    target_indices = sample_members(target.nearest_landmark_indices, cell_to_landmark.indices, rng)
    source_indices = np.arange(len(source.rows)).repeat(np.diff(cell_to_landmark.indptr))
    weights = cell_to_landmark.data
    if lineage_constraint is not None:
        permitted = weights * lineage_constraint.is_permitted(source.rows[source_indices], target.rows[target_indices])
        # Rows must sum to 1, so a row without permitted entries keeps its forbidden ones.
        weights = np.where(np.bincount(source_indices, permitted)[source_indices] > 0, permitted, weights)
    probabilities = weights / np.bincount(source_indices, weights)[source_indices]
    matrix = sparse.csr_matrix(
        (probabilities, target.order[target_indices], cell_to_landmark.indptr),
        shape=(len(source.order), len(target.order)),
    )
    matrix.eliminate_zeros()
    return matrix[np.argsort(source.order)].sorted_indices()
