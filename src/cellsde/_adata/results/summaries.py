"""The statistics by which two conditions are compared: the fates, growth rate and speed of each group."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from cellsde._analysis.fates import Cohort, compute_descendant_counts
from cellsde._analysis.transition import TransitionOperator
from cellsde._data.observations import LineageConstraint, Observations

from .groups import UNASSIGNED, Groups

if TYPE_CHECKING:
    from cellsde._sde.process import Process

#: The number of paths for one refit's fates, and the maximum number of cells per snapshot at which it is evaluated.
SUMMARY_PATH_COUNT, MAX_EVALUATED_CELLS = 5000, 2000
#: A group is compared if each condition has at least this many of its cells.
MIN_COMPARED_CELLS = 10


@dataclass(frozen=True)
class GroupSummary:
    """A callable that computes the statistics of a process on the cells that it was fitted on."""

    observed: Observations
    groups: Groups  #: The groups of all cells in `observed`.
    quantities: tuple[str, ...]  #: A subset of `"fate"`, `"growth"` and `"speed"`, in that order.
    device: str

    @cached_property
    def labels(self) -> pd.DataFrame:
        """The `quantity`, `group` and `fate` of each statistic."""
        names = self.groups.names
        rows = [
            (quantity, group, fate)
            for quantity in self.quantities
            for group in names
            for fate in (names if quantity == "fate" else [None])
        ]
        return pd.DataFrame(rows, columns=["quantity", "group", "fate"])

    def get_comparable_mask(self, condition_masks: list[np.ndarray]) -> np.ndarray:
        """Return whether each statistic is based on enough cells in both conditions, with shape (statistics,).

        A fate must also occur in the last snapshot of at least one condition. `condition_masks` select their cells.
        """
        times = self.observed.time[condition_masks[0]]
        is_first, is_last = (self.observed.time == time for time in (times.min(), times.max()))
        min_sizes = pd.concat([self._count_group_cells(mask) for mask in condition_masks], axis=1).min(axis=1)
        min_initial_sizes = pd.concat(
            [self._count_group_cells(mask & is_first) for mask in condition_masks], axis=1
        ).min(axis=1)
        final_sizes = self._count_group_cells(np.any(condition_masks, axis=0) & is_last)
        group, fate = self.labels["group"], self.labels["fate"]
        is_reached = (fate.map(final_sizes) > 0) | (fate == UNASSIGNED)
        return np.where(
            fate.isna(),
            group.map(min_sizes) >= MIN_COMPARED_CELLS,
            (group.map(min_initial_sizes) >= MIN_COMPARED_CELLS) & is_reached,
        )

    def __call__(self, process: Process, training_mask: np.ndarray, seed: int) -> np.ndarray:
        """Return the statistics in the order of `labels`, with NaN for a group without cells in `training_mask`."""
        snapshot_rows = [np.flatnonzero(training_mask & (self.observed.time == time)) for time in process.times]
        evaluated_rows = [rows[:: -(-len(rows) // MAX_EVALUATED_CELLS)] for rows in snapshot_rows]
        # Each snapshot has the same total weight, so that conditions with different sampling depths are comparable.
        weights = np.concatenate([self.observed[rows].weights for rows in evaluated_rows])
        cells, groups = self.observed[rows := np.concatenate(evaluated_rows)], self._select_groups(rows)

        def compute_group_means(values: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                return groups.sum_by_group(weights * values) / groups.sum_by_group(weights)

        estimators = {
            "fate": lambda: self._compute_fate_matrix(process, snapshot_rows[0], snapshot_rows[-1], seed).ravel(),
            "growth": lambda: compute_group_means(process.compute_growth_rate(cells.x, cells.time, device=self.device)),
            "speed": lambda: compute_group_means(
                np.linalg.norm(process.compute_velocity(cells.x, cells.time, device=self.device), axis=1)
            ),
        }
        return np.concatenate([estimators[quantity]() for quantity in self.quantities])

    def _compute_fate_matrix(
        self, process: Process, first_rows: np.ndarray, last_rows: np.ndarray, seed: int
    ) -> np.ndarray:
        """Return the fate probabilities of each group of `first_rows`, with shape (groups, groups)."""
        x, operator = self.observed.x, TransitionOperator(process, SUMMARY_PATH_COUNT, seed, self.device)
        reference = self._select_groups(last_rows).build_reference(x, process.times[-1], self.device)
        constraint = LineageConstraint.from_groups(self.observed.group, self.observed.permitted)
        counts = compute_descendant_counts(
            operator, x, [Cohort(first_rows, process.times[0], is_full_snapshot=True)], reference, constraint
        )
        flows = self._select_groups(first_rows).sum_by_group(
            counts[first_rows] * self.observed[first_rows].weights[:, None]
        )
        with np.errstate(invalid="ignore"):
            return flows / flows.sum(1, keepdims=True)

    def _select_groups(self, rows: np.ndarray) -> Groups:
        return Groups(rows, self.groups.codes[rows], self.groups.names)

    def _count_group_cells(self, mask: np.ndarray) -> pd.Series:
        return pd.Series(np.bincount(self.groups.codes[mask], minlength=len(self.groups.names)), self.groups.names)
