"""The conditions of an experiment, and the cells in the time course of each condition."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np
import pandas as pd

from cellsde._checks import format_values

#: A condition has a snapshot at each time at which it has at least this many cells.
MIN_SNAPSHOT_CELL_COUNT = 10
MAX_CONDITION_COUNT = 1000


@dataclass(frozen=True)
class ConditionIndex:
    """The condition and the time of each cell."""

    key: str
    names: list[str]
    condition_codes: np.ndarray  #: Shape (cells,). The index into `names`, or −1 for a missing label.
    time: np.ndarray  #: Shape (cells,).

    @classmethod
    def from_column(cls, column: pd.Series, time: np.ndarray) -> Self:
        """Return the index of the conditions in `column`, in the order of its categories."""
        labels = pd.Categorical(column).remove_unused_categories()
        if len(labels.categories) > MAX_CONDITION_COUNT:
            raise ValueError(
                f"`condition_key`: `obs[{column.name!r}]` has {len(labels.categories):,} distinct values, too many to "
                f"be conditions; expected at most {MAX_CONDITION_COUNT:,}. Bin them first."
            )
        return cls(str(column.name), list(map(str, labels.categories)), labels.codes.astype(np.intp), time)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.key, self.names, self.condition_codes[rows], self.time[rows])

    def resolve_reference(self, reference: Any) -> str:
        """Return the name of the `reference` condition. `None` selects the first that is comparable with another."""
        comparable_names = (name for name in self.names if self.list_comparable_conditions(name))
        if (default_name := next(comparable_names, None)) is None:
            raise ValueError(
                f"No two conditions of `obs[{self.key!r}]` have {MIN_SNAPSHOT_CELL_COUNT} cells each at the same time "
                "after the first, so there are no time courses to compare. Check `condition_key` and `mask_obs`, or "
                "merge times with `pp.bin_time`."
            )
        if reference is None:
            return default_name
        # A float column formats the dose 0 as "0.0".
        name = next((name for name in (str(reference), f"{reference}.0") if name in self.names), None)
        if name is None or not self.list_comparable_conditions(name):
            raise KeyError(
                f"`reference`: {reference!r} is not a condition of `obs[{self.key!r}]` with a comparable time course. "
                f"Choose from {format_values([default_name, *comparable_names], limit=20)}."
            )
        return name

    def list_comparable_conditions(self, name: str) -> list[str]:
        """Return the other conditions that have a snapshot at the same time as `name`, excluding the first time."""
        later_times = np.intersect1d(self._get_condition_times(name), self._later_times)
        return [
            other
            for other in self.names
            if other != name and np.isin(self._get_condition_times(other), later_times).any()
        ]

    def get_condition_mask(self, name: str) -> np.ndarray:
        """Return the mask, of shape (cells,), of the cells that are labeled with the condition `name`."""
        return self.condition_codes == self.names.index(name)

    def get_time_course_masks(self, *names: str) -> np.ndarray:
        """Return the masks, of shape (len(names), cells), of the conditions' time courses at their common times.

        A time course includes all cells that were sampled before the first snapshot of its condition.
        """
        masks = np.array(
            [self.get_condition_mask(name) | (self.time < self._get_condition_times(name)[0]) for name in names]
        )
        common_times = reduce(np.intersect1d, (self._find_snapshot_times(mask) for mask in masks))
        return masks & np.isin(self.time, common_times)

    def _get_condition_times(self, name: str) -> np.ndarray:
        return self._times_by_condition[self.names.index(name)]

    @cached_property
    def _times_by_condition(self) -> list[np.ndarray]:
        return [self._find_snapshot_times(self.get_condition_mask(name)) for name in self.names]

    @cached_property
    def _later_times(self) -> np.ndarray:
        return self._find_snapshot_times(np.ones(len(self.time), dtype=bool))[1:]

    def _find_snapshot_times(self, mask: np.ndarray) -> np.ndarray:
        times, cell_counts = np.unique(self.time[mask], return_counts=True)
        return times[cell_counts >= MIN_SNAPSHOT_CELL_COUNT]
