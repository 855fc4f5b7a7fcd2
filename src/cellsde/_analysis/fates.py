"""Fate and ancestor probabilities, and their summary statistics.

Both are distributions over the groups at a reference time: fates for earlier cells, and ancestors for later ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from cellsde._data.observations import LineageConstraint
from cellsde._numerics.sampling import sample_indices

from .transition import Landmarks, TransitionOperator

#: Paths stop at a checkpoint and take its fates, which reduces their variance. Each snapshot with dense landmarks is a
#: checkpoint. In high dimensions the nearest-landmark assignment biases paths toward the most frequent fate, so only
#: one in this many other snapshots is.
CHECKPOINT_INTERVAL = 6
#: A checkpoint with fewer cells is extended by the snapshots nearest in time.
MIN_CHECKPOINT_CELLS = 200


@dataclass(frozen=True)
class LabeledReference:
    """A nearest-landmark classifier for path endpoints."""

    landmarks: Landmarks
    rows: np.ndarray  #: The row of the cell that labels each landmark, shape (landmarks,).
    codes: np.ndarray  #: The group code of each landmark, shape (landmarks,).
    group_count: int  #: Includes the last group, `unassigned`, for points beyond the support radius.

    def assign_groups(self, x: np.ndarray) -> np.ndarray:
        """Return the group code of each row of `x`, shape (points,)."""
        return np.append(self.codes, self.group_count - 1)[self.landmarks.assign_nearest_landmark(x)]

    @cached_property
    def one_hot(self) -> np.ndarray:
        """The one-hot encoding of each group code, shape (groups, groups)."""
        return np.eye(self.group_count)


class Cohort(NamedTuple):
    """A set of cells observed at the same time."""

    rows: np.ndarray
    time: float
    is_full_snapshot: bool  #: Whether `rows` contains all cells of a fitted snapshot.


class FateCheckpoint(NamedTuple):
    """Landmarks whose descendant counts are known, so that paths need not be simulated beyond them."""

    landmarks: Landmarks
    counts: np.ndarray  #: Shape (landmarks, groups).


def compute_descendant_counts(
    operator: TransitionOperator,
    x: np.ndarray,
    cohorts: list[Cohort],
    reference: LabeledReference,
    lineage_constraint: LineageConstraint | None,
) -> np.ndarray:
    """Return each cell's expected number of descendants in each group of `reference`, shape (cells, groups).

    For a cell later than `reference`, the row is the distribution of its one ancestor. Rows outside `cohorts` are 0.

    Paths have no labels, so some cross between nearby cell types. The counts that `lineage_constraint` forbids are
    redistributed over the cell's permitted ones.
    """
    if lineage_constraint is None:
        return _compute_unconstrained_counts(operator, x, cohorts, reference)
    # A subgroup is one combination of a reference group and a lineage label.
    _, representatives, subgroup_codes, subgroup_sizes = np.unique(
        lineage_constraint.combine_codes(reference.codes, reference.rows),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    subgroup_reference = replace(reference, codes=subgroup_codes, group_count=len(representatives) + 1)
    counts = _compute_unconstrained_counts(operator, x, cohorts, subgroup_reference)
    for rows, time, _ in cohorts:
        row_pairs = rows[:, None], reference.rows[representatives]
        source_rows, target_rows = row_pairs if time <= reference.landmarks.time else row_pairs[::-1]
        is_permitted = lineage_constraint.is_permitted(source_rows, target_rows)
        counts[rows] = _redistribute_forbidden_counts(counts[rows], is_permitted, subgroup_sizes)
    return counts @ reference.one_hot[np.append(reference.codes[representatives], -1)]


def _redistribute_forbidden_counts(counts: np.ndarray, is_permitted: np.ndarray, group_sizes: np.ndarray) -> np.ndarray:
    """Return `counts`, of shape (cells, groups + 1), with each row's forbidden counts moved to its permitted columns.

    The last column, `unassigned`, is not redistributed. If all permitted counts of a row are 0, they are filled in
    proportion to `group_sizes`. A row without permitted columns becomes `unassigned`.
    """
    assigned_totals, permitted = counts[:, :-1].sum(1, keepdims=True), counts[:, :-1] * is_permitted
    permitted = np.where(permitted.any(1, keepdims=True), permitted, group_sizes * is_permitted)
    permitted_totals = permitted.sum(1, keepdims=True)
    unassigned = counts[:, -1:] + assigned_totals * (permitted_totals == 0)
    return np.hstack([permitted * assigned_totals / permitted_totals.clip(min=1e-300), unassigned])


def _compute_unconstrained_counts(
    operator: TransitionOperator, x: np.ndarray, cohorts: list[Cohort], reference: LabeledReference
) -> np.ndarray:
    """Return the result of `compute_descendant_counts` without a lineage constraint."""
    time = reference.landmarks.time
    counts = np.zeros((len(x), reference.group_count))
    for cohort in cohorts:
        if cohort.time == time:
            counts[cohort.rows] = reference.one_hot[reference.assign_groups(x[cohort.rows])]
    if earlier := [cohort for cohort in cohorts if cohort.time < time]:
        _propagate_counts(operator, x, earlier, reference, counts)
    if later := [cohort for cohort in cohorts if cohort.time > time]:
        _propagate_counts(operator, x, later, _build_ancestor_reference(operator, x, cohorts, reference), counts)
    return counts


def _propagate_counts(
    operator: TransitionOperator, x: np.ndarray, cohorts: list[Cohort], reference: LabeledReference, counts: np.ndarray
) -> None:
    """Write the rows of `counts` for `cohorts`, which are all earlier or all later than `reference`, nearest first."""

    def get_time_lag(time: float) -> float:
        return abs(time - reference.landmarks.time)

    def compute_checkpoint(rows: np.ndarray, time: float) -> FateCheckpoint:
        target = next(each for each in reversed(checkpoints) if get_time_lag(each.landmarks.time) < get_time_lag(time))
        landmarks = operator.select_landmarks(x, rows, time)
        # An out-of-support path is not continued. It gets the mean descendant count of the target's landmarks.
        unassigned_counts = reference.one_hot[-1] * target.counts.sum(1).mean()
        transition_matrix = operator.build_transition_matrix(landmarks, target.landmarks)
        return FateCheckpoint(landmarks, transition_matrix @ np.vstack([target.counts, unassigned_counts]))

    checkpoints = [FateCheckpoint(reference.landmarks, reference.one_hot[reference.codes])]
    # Full snapshots are processed first, so that the other cohorts do not affect the choice of checkpoints.
    ordered_cohorts = sorted(cohorts, key=lambda cohort: (not cohort.is_full_snapshot, get_time_lag(cohort.time)))
    snapshots = [cohort for cohort in ordered_cohorts if cohort.is_full_snapshot]
    for cohort_number, cohort in enumerate(ordered_cohorts, start=1):
        checkpoint = compute_checkpoint(cohort.rows, cohort.time)
        counts[cohort.rows] = checkpoint.landmarks.build_averaging_matrix(x[cohort.rows]) @ checkpoint.counts
        if cohort.is_full_snapshot and (cohort_number % CHECKPOINT_INTERVAL == 0 or checkpoint.landmarks.is_dense):
            rows = _select_checkpoint_rows(snapshots, cohort.time)
            checkpoints.append(checkpoint if len(rows) == len(cohort.rows) else compute_checkpoint(rows, cohort.time))


def _select_checkpoint_rows(snapshots: list[Cohort], time: float) -> np.ndarray:
    """Return the rows of the fewest snapshots nearest to `time` that together have `MIN_CHECKPOINT_CELLS` cells."""
    nearest_first = sorted(snapshots, key=lambda cohort: abs(cohort.time - time))
    cumulative_sizes = np.cumsum([len(cohort.rows) for cohort in nearest_first])
    snapshot_count = 1 + np.searchsorted(cumulative_sizes, MIN_CHECKPOINT_CELLS)
    return np.concatenate([cohort.rows for cohort in nearest_first[:snapshot_count]])


def _build_ancestor_reference(
    operator: TransitionOperator, x: np.ndarray, cohorts: list[Cohort], reference: LabeledReference
) -> LabeledReference:
    """Return the labeled population from which later cells descend.

    Bayes' rule requires a sample of the population at the reference time. Between snapshots, that sample is simulated.
    """
    time_range, time = operator.process.time_range, reference.landmarks.time
    if time_range.reversible or time in time_range.times:
        return reference
    earlier_snapshots = (cohort for cohort in cohorts if cohort.is_full_snapshot and cohort.time < time)
    previous = max(earlier_snapshots, key=lambda cohort: cohort.time)
    _, endpoints, weights = operator.simulate_endpoints(
        operator.select_landmarks(x, previous.rows, previous.time), time
    )
    endpoints = endpoints[sample_indices(weights, len(reference.codes), operator.create_rng(time))]
    rows = reference.rows[reference.landmarks.neighbors.find_nearest(endpoints)]
    landmarks = Landmarks(endpoints, time, operator.device)
    return LabeledReference(landmarks, rows, reference.assign_groups(endpoints), reference.group_count)


def normalize_assigned_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return `probabilities`, of shape (cells, fates) without `unassigned`, with rows scaled to sum to 1.

    A row of zeros, whose paths are all unassigned, becomes NaN.
    """
    totals = probabilities.sum(1, keepdims=True)
    return probabilities / np.where(totals > 0, totals, np.nan)


def compute_fate_entropy(probabilities: np.ndarray) -> np.ndarray:
    """Return the Shannon entropy in nats of each row of `probabilities`, shape (cells,)."""
    return special.entr(probabilities).sum(1)


def compute_fate_separation(probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each fate's mean probability among its own ancestors minus that among other cells, shape (fates,).

    `probabilities` has shape (cells, fates) and covers one snapshot. The difference equals the fraction of the fate
    indicator's variance that the cell's state explains: 0 if all cells have equal probabilities, and 1 if each is 0 or
    1. It is NaN for a fate whose mean probability is 0 or 1.
    """
    is_finite = np.isfinite(probabilities).all(1)
    probabilities, weights = probabilities[is_finite], weights[is_finite] / (weights[is_finite].sum() or 1)
    mean = weights @ probabilities
    explained_variance, total_variance = weights @ (probabilities - mean) ** 2, mean * (1 - mean)
    return explained_variance / np.where(total_variance > 1e-12, total_variance, np.nan)


def find_branching_time(times: np.ndarray, separations: np.ndarray, threshold: float) -> dict[str, float]:
    """Return the interpolated `time` at which one fate's `separations` last cross `threshold`.

    `separations` has shape (times,) and ends at 1. `last_together` and `first_apart` are the `times` on either side.
    """
    times, separations = times[np.isfinite(separations)], separations[np.isfinite(separations)]
    indices_below = np.flatnonzero(separations < threshold)
    if not len(indices_below):
        return {"time": times[0], "last_together": np.nan, "first_apart": times[0]}
    bracket = slice(indices_below[-1], indices_below[-1] + 2)
    last_together, first_apart = times[bracket]
    time = np.interp(threshold, separations[bracket], times[bracket])
    return {"time": time, "last_together": last_together, "first_apart": first_apart}
