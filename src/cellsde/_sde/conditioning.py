"""Conditioning of simulated paths on permitted states, by rejection sampling at a bounded cost. All in user units.

Only states and jump counts are replaced. The genealogy and the weights stay those of the unconditioned paths, so each
initial cell keeps its descendant count, as it does in the fates.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np

if TYPE_CHECKING:
    from .paths import Paths
    from .process import Process

#: The number of candidates for a rejected path in each round. Their sum bounds the cost per path. With fewer in the
#: first round, the selection by descendant count is biased toward slowly growing paths.
CANDIDATE_COUNTS = (8, 24)
#: The rounds stop after one that finds an accepted candidate for less than this fraction of the paths, minus one path.
MIN_ACCEPTED_FRACTION = 0.05
#: Candidates are simulated in batches of this many paths, or of as many as the simulation has if that is more.
MIN_BATCH_SIZE = 8192


class StateConstraint(Protocol):
    """The states that are permitted for the paths from each initial state."""

    def is_snapshot_time(self, times: np.ndarray) -> np.ndarray:
        """Return whether every path is checked at each of `times`. At other times only a path's last state is."""

    def compute_shifts(self, x: np.ndarray, origins: np.ndarray, time: float, *, backward: bool) -> np.ndarray:
        """Return the displacement from each row of `x` to a permitted state, which is 0 if the row is permitted.

        `origins` has the index of each row's initial state.
        """


class _Branches(NamedTuple):
    """Sections of the genealogy without a fork: each follows its longest-lived descendant. Times are in path order."""

    columns: np.ndarray  #: (times, branches) The path index of the branch at each time, or −1 where it does not exist.
    origins: np.ndarray  #: (branches,) The index of the initial state.
    parents: np.ndarray  #: (branches,) The branch that it splits from, or −1.

    def select(self, indices: np.ndarray) -> Self:
        """Return the branches at `indices`. `parents` still indexes all branches."""
        return type(self)(self.columns[:, indices], self.origins[indices], self.parents[indices])

    @property
    def first_steps(self) -> np.ndarray:
        """The first time index of each branch."""
        return (self.columns >= 0).argmax(0)

    @property
    def last_steps(self) -> np.ndarray:
        """The last time index of each branch."""
        return len(self.columns) - 1 - (self.columns[::-1] >= 0).argmax(0)


def _split_into_branches(parent_index: np.ndarray, has_started: np.ndarray) -> _Branches:
    """Return the branches that partition the entries of `has_started`. Both arguments have shape (times, paths)."""
    time_count, path_count = parent_index.shape
    # Branches are numbered from the last time backward, so the lowest number among siblings is the longest-lived.
    branch_ids, branch_count = np.empty(parent_index.shape, np.intp), path_count
    branch_ids[-1] = np.arange(path_count)
    for step in range(time_count - 1, 0, -1):
        inherited = np.full(path_count, branch_count)
        np.minimum.at(inherited, parent_index[step], branch_ids[step])
        is_leaf = inherited == branch_count
        inherited[is_leaf] += np.arange(is_leaf.sum())
        branch_ids[step - 1], branch_count = inherited, branch_count + is_leaf.sum()

    columns = np.full((time_count, branch_count), -1, np.int32)
    origins, parents, origin_index = np.empty(branch_count, np.intp), np.full(branch_count, -1), np.arange(path_count)
    for step, (ids, parent_columns) in enumerate(zip(branch_ids, parent_index, strict=True)):
        origins[ids] = origin_index = origin_index[parent_columns]
        columns[step, ids] = np.where(has_started[step], np.arange(path_count), -1)
        if step:
            parent_ids = branch_ids[step - 1, parent_columns]
            is_fork = (parent_ids != ids) & has_started[step - 1]
            parents[ids[is_fork]] = parent_ids[is_fork]
    return _Branches(columns, origins, parents)


@dataclass(frozen=True)
class PathConditioner:
    """Replaces the paths from `initial_x`, of shape (paths, d), and `start_times` that violate `constraint`."""

    process: Process
    constraint: StateConstraint
    initial_x: np.ndarray
    start_times: np.ndarray
    rng: np.random.Generator
    device: str = "cpu"
    n_jobs: int | None = None

    def condition_paths(self, paths: Paths, times: np.ndarray) -> np.ndarray:
        """Modify `paths`, at the ascending `times`, in place. Return the shift distance of each state, (times, paths).

        A path is checked at the snapshots among `times` and at its last time in each direction. If it is rejected, it
        is simulated again, as are the paths that split from it. If every candidate is rejected too, the one with the
        least displacement to permitted states is shifted by that displacement, interpolated linearly in time.
        """
        distances = np.zeros(paths.weight.shape)
        _DirectedPaths(self, paths, times, distances, backward=False).condition_branches()
        # Backward paths neither divide nor record jumps.
        identity = np.broadcast_to(np.arange(len(self.initial_x)), distances.shape)
        reversed_paths = paths._replace(x=paths.x[::-1], jump_count=np.zeros_like(identity), parent_index=identity)
        _DirectedPaths(self, reversed_paths, times[::-1], distances[::-1], backward=True).condition_branches()
        return distances


@dataclass(frozen=True)
class _DirectedPaths:
    """Views of a simulation's arrays, with the times ordered in one direction of simulation."""

    conditioner: PathConditioner
    paths: Paths
    times: np.ndarray
    shift_distances: np.ndarray
    backward: bool

    def condition_branches(self) -> None:
        """Condition the branches one generation at a time, because a branch starts from a state of its parent."""
        compare = np.less if self.backward else np.greater
        branches = _split_into_branches(
            self.paths.parent_index, compare(self.times[:, None], self.conditioner.start_times)
        )
        is_replaced = np.zeros(len(branches.parents) + 1, bool)  # The last entry is for the parent −1.
        generation = np.flatnonzero((branches.parents < 0) & (branches.columns >= 0).any(0))
        while len(generation):
            selected = branches.select(generation)
            costs = np.full(len(generation), np.inf)
            is_intact = ~is_replaced[selected.parents]
            intact = selected.select(is_intact)
            costs[is_intact] = self._compute_costs(self._get_states(intact), intact)
            is_replaced[generation] = costs > 0
            for candidate_count in CANDIDATE_COUNTS:
                rejected = np.flatnonzero(costs > 0)
                for batch in self._split_batches(rejected, candidate_count):
                    costs[batch] = self._resimulate_branches(selected.select(batch), costs[batch], candidate_count)
                if np.count_nonzero(costs[rejected] == 0) < MIN_ACCEPTED_FRACTION * len(rejected) - 1:
                    break
            for batch in self._split_batches(np.flatnonzero(costs > 0), 1):
                self._shift_branches(selected.select(batch))
            generation = np.flatnonzero(np.isin(branches.parents, generation))

    def _split_batches(self, indices: np.ndarray, candidate_count: int) -> list[np.ndarray]:
        batch_size = math.ceil(max(MIN_BATCH_SIZE, len(self.conditioner.initial_x)) / candidate_count)
        return [indices[offset : offset + batch_size] for offset in range(0, len(indices), batch_size)]

    def _get_states(self, branches: _Branches) -> np.ndarray:
        """Return the states, with shape (times, branches, d). They are arbitrary where a branch does not exist."""
        return self.paths.x[np.arange(len(self.times))[:, None], branches.columns]

    def _get_branch_starts(self, branches: _Branches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the state, the time and the jump count from which each branch starts."""
        steps, is_initial = branches.first_steps, branches.parents < 0
        parent_entries = steps - 1, self.paths.parent_index[steps, branches.columns[steps, np.arange(len(steps))]]
        return (
            np.where(is_initial[:, None], self.conditioner.initial_x[branches.origins], self.paths.x[parent_entries]),
            np.where(is_initial, self.conditioner.start_times[branches.origins], self.times[steps - 1]),
            np.where(is_initial, 0, self.paths.jump_count[parent_entries]),
        )

    def _find_checked_entries(self, branches: _Branches) -> np.ndarray:
        """Return whether the constraint applies to each branch at each time, with shape (times, branches)."""
        is_last = np.arange(len(self.times))[:, None] == branches.last_steps
        return (branches.columns >= 0) & (is_last | self.conditioner.constraint.is_snapshot_time(self.times)[:, None])

    def _iterate_shifts(self, x: np.ndarray, branches: _Branches) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each time index, the branches that are checked at it, and the shifts of their states in `x`."""
        for step, is_checked in enumerate(self._find_checked_entries(branches)):
            if len(indices := np.flatnonzero(is_checked)):
                shifts = self.conditioner.constraint.compute_shifts(
                    x[step, indices], branches.origins[indices], self.times[step], backward=self.backward
                )
                yield step, indices, shifts

    def _compute_costs(self, x: np.ndarray, branches: _Branches) -> np.ndarray:
        """Return the total distance from each branch's checked states in `x` to permitted ones, shape (branches,)."""
        costs = np.zeros(len(branches.origins))
        for _, indices, shifts in self._iterate_shifts(x, branches):
            costs[indices] += np.linalg.norm(shifts, axis=1)
        return costs

    def _resimulate_branches(self, branches: _Branches, costs: np.ndarray, candidate_count: int) -> np.ndarray:
        """Replace each branch by its best candidate, if that lowers its entry of `costs`. Return the new costs."""
        conditioner, order = self.conditioner, slice(None, None, -1 if self.backward else 1)
        start_x, start_times, start_jump_counts = self._get_branch_starts(branches)
        indices = np.arange(len(costs)).repeat(candidate_count)
        first_step, last_step = branches.first_steps.min(), branches.last_steps.max()
        candidates = conditioner.process.simulate_paths(
            start_x[indices],
            start_times[indices],
            self.times[first_step : last_step + 1][order],
            rng=conditioner.rng,
            backward=self.backward,
            growth_mode="ignore" if self.backward else "weigh",
            device=conditioner.device,
            n_jobs=conditioner.n_jobs,
        )
        # No branch exists outside the simulated steps, so the padding is never read.
        padded_steps = np.arange(len(self.times)).clip(first_step, last_step) - first_step
        x, weight, jump_count, _ = (values[order][padded_steps] for values in candidates)
        candidate_costs = self._compute_costs(x, branches.select(indices))
        # Among the accepted candidates, the largest key selects each in proportion to its descendant count.
        descendant_counts = weight[branches.last_steps[indices], np.arange(len(indices))]
        keys = descendant_counts / conditioner.rng.exponential(size=len(indices))
        best = np.lexsort((-keys, candidate_costs, indices))[::candidate_count]
        steps, improved = np.nonzero((branches.columns >= 0) & (candidate_costs[best] < costs))
        entries = steps, branches.columns[steps, improved]
        self.paths.x[entries] = x[steps, best[improved]]
        self.paths.jump_count[entries] = start_jump_counts[improved] + jump_count[steps, best[improved]]
        return np.minimum(costs, candidate_costs[best])

    def _shift_branches(self, branches: _Branches) -> None:
        """Move the checked states to permitted ones. The shifts are interpolated, from 0 at the start."""
        x = self._get_states(branches)
        shifts = np.zeros((len(x) + 1, *x.shape[1:]), x.dtype)  # The last entry is for the start, at the index −1.
        for step, indices, step_shifts in self._iterate_shifts(x, branches):
            shifts[step, indices] = step_shifts
        is_checked, all_steps = self._find_checked_entries(branches), np.arange(len(x))[:, None]
        steps, indices = np.nonzero(branches.columns >= 0)
        previous_steps = np.maximum.accumulate(np.where(is_checked, all_steps, -1))
        previous_steps = np.where(steps > 0, previous_steps[steps - 1, indices], -1)
        next_steps = np.minimum.accumulate(np.where(is_checked, all_steps, len(x))[::-1])[::-1][steps, indices]
        start_times = self._get_branch_starts(branches)[1]
        previous_times = np.where(previous_steps < 0, start_times[indices], self.times[previous_steps])
        fractions = ((self.times[steps] - previous_times) / (self.times[next_steps] - previous_times))[:, None]
        fractions = fractions.astype(x.dtype)
        interpolated = (1 - fractions) * shifts[previous_steps, indices] + fractions * shifts[next_steps, indices]
        entries = steps, branches.columns[steps, indices]
        self.paths.x[entries] += interpolated
        self.shift_distances[entries] = np.linalg.norm(interpolated, axis=1)
