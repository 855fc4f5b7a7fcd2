"""The interpolation between consecutive snapshots, in which each coupled pair of components is a moving Gaussian."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.sampling import sample_systematic

from .coupling import Coupling, Interval, couple_interval
from .mixtures import Mixture, fit_snapshot_mixture

#: The maximum number of waypoints per component, and the total above which components get fewer.
MAX_COMPONENT_WAYPOINTS, MAX_TOTAL_WAYPOINTS = 4, 512
#: The number of pairs of endpoints per interval from which the trend is inferred.
ENDPOINT_COUNT = 512


class Interpolant(NamedTuple):
    """The mixtures at both ends of an interval, and their coupling."""

    source: Mixture
    target: Mixture
    interval: Interval

    @property
    def destinations(self) -> np.ndarray:
        """The mean of each source component's descendants, with shape (source components, d)."""
        plan = self.interval.matrix
        return plan @ self.target.means / plan.sum(1, keepdims=True).clip(min=1e-300)

    @property
    def mean_displacement(self) -> np.ndarray:
        """The mean displacement under the plan, with shape (d,). It excludes the shift of the mean by growth."""
        plan = self.interval.plan
        return plan.mass @ (self.target.means[plan.target] - self.source.means[plan.source])

    def sample_endpoints(self, rng: np.random.Generator) -> np.ndarray:
        """Return coupled states at the start and the end of the interval, with shape (2, `ENDPOINT_COUNT`, d)."""
        plan = self.interval.plan
        pairs = sample_systematic(plan.mass, ENDPOINT_COUNT, rng)
        offsets = rng.normal(size=(ENDPOINT_COUNT, self.source.means.shape[1]))
        ends = (self.source, plan.source[pairs]), (self.target, plan.target[pairs])
        return np.stack([mixture.means[rows] + np.sqrt(mixture.variances[rows]) * offsets for mixture, rows in ends])


def build_interpolants(coupling: Coupling) -> list[Interpolant]:
    """Return the interpolant of each interval."""
    return list(map(Interpolant, coupling.mixtures[:-1], coupling.mixtures[1:], coupling.intervals, strict=True))


def recompute_interval_coupling(
    time_course: NormalizedTimeCourse,
    coupling: Coupling,
    index: int,
    cells: np.ndarray,
    duration: float,
    rng: np.random.Generator,
    growth_price: float | None = None,
) -> Interpolant:
    """Return the interpolant from the snapshot at `index`, with its states replaced by `cells`, to the next snapshot.

    If `growth_price` is None, no growth is learned. The first snapshot follows the last, without lineage or clones.
    """
    next_index = (index + 1) % len(time_course.times)

    def select_pair(values: tuple[np.ndarray, ...] | None) -> tuple[np.ndarray, ...] | None:
        return None if values is None else (values[index], values[next_index])

    pair = replace(
        time_course,
        times=np.array([0, duration]),
        cells=(cells, time_course.cells[next_index]),
        weights=(time_course.weights[index], time_course.weights[next_index]),
        rates=select_pair(time_course.rates),
        velocities=None,
        groups=select_pair(time_course.groups) if next_index else None,
        clones=select_pair(time_course.clones) if next_index else None,
        permitted=time_course.permitted if next_index else None,
    )
    source, target = fit_snapshot_mixture(pair, 0, rng), coupling.mixtures[next_index]
    return Interpolant(source, target, couple_interval(pair, 0, source, target, growth_price, rng))


def compute_waypoints(interpolants: list[Interpolant]) -> list[np.ndarray]:
    """Return evenly spaced points from each source component to its destination: (points, components, d) each."""
    component_count = sum(len(interpolant.source.weights) for interpolant in interpolants)
    point_count = int(np.clip(MAX_TOTAL_WAYPOINTS // component_count, 1, MAX_COMPONENT_WAYPOINTS))
    fractions = ((np.arange(point_count) + 0.5) / point_count)[:, None, None]
    return [each.source.means + fractions * (each.destinations - each.source.means) for each in interpolants]
