"""The observed cells of a time course, and the constraints of a known lineage."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from cellsde._numerics.sampling import compute_canonical_order


@dataclass(frozen=True)
class Observations:
    """Cells in the user's units. Every field except `permitted` has one row per cell."""

    x: np.ndarray  #: (cells, d)
    time: np.ndarray
    sample: np.ndarray | None = None  #: The replicate code, from 0.
    growth: np.ndarray | None = None  #: The known net growth rate.
    velocity: np.ndarray | None = None  #: (cells, d) A measured velocity, such as RNA velocity. NaN means unknown.
    group: np.ndarray | None = None  #: The code of the group in a known lineage, from 0, or −1 for none.
    clone: np.ndarray | None = None  #: The barcode's code, from 0, or −1 for none.
    #: (groups + 1, groups + 1) Whether the row's group can become the column's. The last index is for the code −1.
    permitted: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> Self:
        columns = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "permitted"}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})

    @cached_property
    def times(self) -> np.ndarray:
        """The distinct times, ascending."""
        return np.unique(self.time)

    @property
    def weights(self) -> np.ndarray:
        """The cell weights of one snapshot, which sum to 1 and have the same total for each replicate."""
        weights = np.ones(len(self.x)) if self.sample is None else 1 / np.bincount(self.sample)[self.sample]
        return weights / weights.sum()

    def select_snapshot(self, time: float) -> Self:
        """Return the cells at `time` in canonical order, which is independent of the row order."""
        cells = self[np.flatnonzero(self.time == time)]
        columns = cells.sample, cells.growth, cells.group, cells.clone
        return cells[compute_canonical_order(cells.x, *(column for column in columns if column is not None))]


class LineageConstraint(NamedTuple):
    """The transitions that a known lineage permits between cells. A cell with the group code −1 is unconstrained."""

    groups: np.ndarray  #: As `Observations.group`.
    permitted: np.ndarray  #: As `Observations.permitted`.

    @classmethod
    def from_groups(cls, groups: np.ndarray | None, permitted: np.ndarray | None) -> Self | None:
        """Return the constraint, or `None` if either argument is `None`."""
        return None if groups is None or permitted is None else cls(groups, permitted)

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return the constraint for the cells at `rows`. The index −1 denotes a new, unconstrained cell."""
        return self._replace(groups=np.append(self.groups, -1)[rows])

    def combine_codes(self, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return a distinct integer for each combination of `codes` with the groups of the cells at `rows`."""
        return codes * len(self.permitted) + self.groups[rows] + 1

    def is_permitted(self, source_rows: np.ndarray, target_rows: np.ndarray) -> np.ndarray:
        """Return whether the cells at `source_rows` can become those at `target_rows`. The arguments broadcast."""
        return self.permitted[self.groups[source_rows], self.groups[target_rows]]
