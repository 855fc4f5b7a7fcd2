"""The states and labels that a known lineage permits for simulated cells, given the groups of their initial cells."""

from collections.abc import Iterator

import numpy as np

from cellsde._adata.read.times import resolve_rounded_times
from cellsde._adata.store.cells import MatchedCells
from cellsde._data.observations import LineageConstraint
from cellsde._numerics.neighbors import NeighborIndex, select_landmarks

from .groups import MAX_REFERENCE_CELLS, get_bracketing_times


class PermittedStates:
    """A state is forbidden if, as in the fates, its nearest fitted cell of that time is in a forbidden group.

    A state outside the support of those cells has no group, and is permitted. `origin_groups` has the lineage group of
    each initial state, or −1 for an unconstrained one.
    """

    def __init__(self, cells: MatchedCells, lineage: LineageConstraint, origin_groups: np.ndarray, device: str) -> None:
        self._cells, self._lineage, self._origin_groups, self._device = cells, lineage, origin_groups, device
        self._references: dict[tuple[float, ...], tuple[np.ndarray, NeighborIndex]] = {}

    def is_snapshot_time(self, times: np.ndarray) -> np.ndarray:
        """Return whether each of `times` is that of a snapshot, up to rounding."""
        return np.isin(resolve_rounded_times(times, self._cells.time_range.times), self._cells.time_range.times)

    def compute_shifts(self, x: np.ndarray, origins: np.ndarray, time: float, *, backward: bool) -> np.ndarray:
        """Return the displacement from each forbidden row of `x` to its nearest permitted cell, and 0 for other rows.

        `origins` indexes `origin_groups`. If no permitted cell was observed at `time`, those of the nearest snapshot
        that has some are used in addition.
        """
        cells, shifts = self._cells, np.zeros_like(x)
        time = resolve_rounded_times(np.array([time]), cells.time_range.times)[0]
        if not np.isin(snapshot_times := get_bracketing_times(cells, time), cells.times).all():
            return shifts  # A whole snapshot was removed from the AnnData.
        rows, neighbors = self._get_reference(snapshot_times)
        distances, indices = (values[:, 0] for values in neighbors.find_neighbors(x))
        for members, is_permitted in self._iterate_constraints(origins, backward=backward):
            forbidden = members[
                ~is_permitted[rows[indices[members]]] & (distances[members] <= neighbors.support_radius)
            ]
            if not len(forbidden):
                continue
            if len(permitted_rows := rows[is_permitted[rows]]):
                shifts[forbidden] = cells.x[self._find_nearest_rows(permitted_rows, x[forbidden])] - x[forbidden]
                continue
            lags = np.where(is_permitted, np.abs(cells.time - time), np.inf)
            permitted_rows = select_landmarks(cells.x, MAX_REFERENCE_CELLS, np.flatnonzero(lags == lags.min()))
            displacements = cells.x[self._find_nearest_rows(permitted_rows, x[forbidden])] - x[forbidden]
            is_farther = np.linalg.norm(displacements, axis=1) > distances[forbidden]
            shifts[forbidden[is_farther]] = displacements[is_farther]
        return shifts

    def replace_forbidden_rows(
        self, rows: np.ndarray, x: np.ndarray, origins: np.ndarray, is_backward: np.ndarray, max_cell_count: int
    ) -> np.ndarray:
        """Return `rows`, the cells nearest to the states `x`, with the nearest permitted cell for each forbidden one.

        It is selected from about `max_cell_count` cells of any time. `is_backward` marks states before their start.
        """
        rows = rows.copy()
        for backward in (False, True):
            directed = np.flatnonzero(is_backward == backward)
            for members, is_permitted in self._iterate_constraints(origins[directed], backward=backward):
                if len(forbidden := directed[members][~is_permitted[rows[directed[members]]]]):
                    permitted_rows = select_landmarks(self._cells.x, max_cell_count, np.flatnonzero(is_permitted))
                    rows[forbidden] = self._find_nearest_rows(permitted_rows, x[forbidden])
        return rows

    def _iterate_constraints(self, origins: np.ndarray, *, backward: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of `origins` in each group, and the mask of the fitted cells that are permitted for it.

        A group without any permitted fitted cell is skipped, because no state is known to be permitted for it.
        """
        permitted = self._lineage.permitted.T if backward else self._lineage.permitted
        groups = self._origin_groups[origins]
        for group in np.unique(groups[groups >= 0]):
            if (is_permitted := permitted[group][self._lineage.groups] & self._cells.is_fitted).any():
                yield np.flatnonzero(groups == group), is_permitted

    def _get_reference(self, snapshot_times: np.ndarray) -> tuple[np.ndarray, NeighborIndex]:
        """Return the rows of the landmarks from which the fates label a path at `snapshot_times`, and their index."""
        if (key := tuple(snapshot_times)) not in self._references:
            cells = self._cells
            rows = np.flatnonzero(cells.is_fitted & np.isin(cells.time, snapshot_times))
            rows = select_landmarks(cells.x, MAX_REFERENCE_CELLS, rows, self._device)
            self._references[key] = rows, NeighborIndex(cells.x[rows], self._device)
        return self._references[key]

    def _find_nearest_rows(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        return rows[NeighborIndex(self._cells.x[rows], self._device).find_nearest(x)]


def build_permitted_states(cells: MatchedCells, origin_rows: np.ndarray, device: str) -> PermittedStates | None:
    """Return the constraint for paths from the cells at `origin_rows`, or `None` if no path is constrained.

    The row −1 denotes coordinates that are not a cell.
    """
    if (lineage := cells.lineage_constraint) is None or not cells.is_fitted.any():
        return None
    origin_groups = lineage.select_rows(origin_rows).groups
    return PermittedStates(cells, lineage, origin_groups, device) if (origin_groups >= 0).any() else None
