"""Coupling each snapshot to the next: first how much each component grows, then where its descendants go."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.transport import compute_exact_plan

from . import clones, growth, transit, ways
from .connected_components import find_connected_components
from .mixtures import Mixture, fit_snapshot_mixtures

#: Cells in transit are counted among this many of each snapshot.
MAX_COUNTED = 1500


class Pairs(NamedTuple):
    """The pairs of components that carry mass, ordered by source."""

    source: np.ndarray
    target: np.ndarray
    mass: np.ndarray


class Interval(NamedTuple):
    """What becomes of the components of one snapshot by the next."""

    plan: Pairs  #: From these components to the next, in shares of the later population.
    rates: np.ndarray  #: Each component's births less deaths per unit of time, known and learned.
    known_rates: np.ndarray  #: The known part, which alone changes the population's size.
    entered: np.ndarray  #: Whether each of the next snapshot's components has no permitted ancestor.

    @property
    def matrix(self) -> np.ndarray:
        """The plan, with a row for each of these components and a column for each of the next."""
        matrix = np.zeros((len(self.rates), len(self.entered)))
        matrix[self.plan.source, self.plan.target] = self.plan.mass
        return matrix


@dataclass(frozen=True)
class Coupling:
    """The mixture of every snapshot, and what happens in each interval between them. Everything is in model units."""

    mixtures: tuple[Mixture, ...]
    intervals: tuple[Interval, ...]
    has_growth: bool  #: Whether rates are known or learned. If not, they are all 0.

    @property
    def entered(self) -> tuple[np.ndarray, ...]:
        """Which cells of each snapshot entered the samples from outside."""
        by_component = [np.zeros(len(self.mixtures[0].weights), bool), *(one.entered for one in self.intervals)]
        return tuple(flags[mixture.labels] for flags, mixture in zip(by_component, self.mixtures, strict=True))

    def compute_ancestry_probabilities(self) -> list[np.ndarray]:
        """Give each cell's chance to descend from the first snapshot, and not from a group that entered later."""
        chances = [np.ones(len(self.mixtures[0].weights))]
        for matrix in (each.matrix for each in self.intervals):
            ancestry = matrix / matrix.sum(0).clip(min=1e-300)
            chances.append(chances[-1] @ ancestry)
        return [chance[mixture.labels] for chance, mixture in zip(chances, self.mixtures, strict=True)]


def couple_snapshots(
    course: NormalizedTimeCourse, rng: np.random.Generator, *, learn_growth: bool, growth_price: float = 1.0
) -> Coupling:
    """Couple the snapshots of a course, with whatever it knows of rates, lineages and clones.

    A `growth_price` above 1 leans toward motion: growth costs more, and each cell in transit stands for more flow.
    """
    price = growth_price if learn_growth else None
    summaries = fit_snapshot_mixtures(course, rng)
    intervals = tuple(
        couple_interval(course, k, summaries[k], summaries[k + 1], price, rng) for k in range(len(course.times) - 1)
    )
    return Coupling(summaries, intervals, learn_growth or course.rates is not None)


def couple_interval(
    course: NormalizedTimeCourse,
    k: int,
    source: Mixture,
    target: Mixture,
    growth_price: float | None,
    rng: np.random.Generator,
) -> Interval:
    """Couple the mixture of snapshot `k` to that of the next. Without a price no growth is learned."""
    duration = course.times[k + 1] - course.times[k]
    known_rates = np.zeros(len(source.weights)) if course.rates is None else source.members @ course.rates[k]
    log_size = logsumexp(known_rates * duration, b=source.weights)
    grown = expected = (source.weights * np.exp(known_rates * duration - log_size)).clip(min=1e-12)

    permitted = _permitted(course, source, target)
    entered = np.logical_not(permitted.any(0)) & permitted.any()
    reached = np.where(entered, 0, target.weights) / target.weights[~entered].sum()
    unit = (source.total_variance + target.total_variance) / 2

    def costs(move: np.ndarray, way: Callable[..., np.ndarray] = ways.to_whole) -> np.ndarray:
        """Give the cost of each pair of components. A forbidden pair costs more than any detour."""
        squared = way(source, target, move) / unit
        return np.where(permitted, squared, 100 * (1 + squared.max()) + squared)

    destination = reached @ target.means
    move = destination - expected @ source.means
    if growth_price is not None:
        to_parts = partial(costs, way=ways.to_nearest_part)
        grown, move = growth.learn(to_parts, source.means, expected, reached, destination, growth_price * growth.PRICE)
        early, late = (course.sample_cells(j, min(MAX_COUNTED, len(course.cells[j])), rng) for j in (k, k + 1))
        convertible = _permitted(course, source, source)
        grown = transit.take_back(source, expected, grown, early, late - move, convertible, growth_price)
        grown = growth.among_neighbours(source, find_connected_components(course.cells[k], source), expected, grown)

    plan = compute_exact_plan(costs(move), grown, reached)
    if course.clones is not None:
        links = clones.count_clonal_links(source, target, course.clones[k], course.clones[k + 1], rng) * permitted
        plan = clones.apply_clone_prior(plan, links, costs(move), learn_growth=growth_price is not None)
    learned_rates = 0 if growth_price is None else np.log(plan.sum(1) / expected) / duration
    rows, columns = plan.nonzero()
    return Interval(Pairs(rows, columns, plan[rows, columns]), known_rates + learned_rates, known_rates, entered)


def _permitted(course: NormalizedTimeCourse, source: Mixture, target: Mixture) -> np.ndarray:
    """Tell which component the known lineage lets become which."""
    if course.permitted is None:
        return np.ones((len(source.weights), len(target.weights)), bool)
    return course.permitted[np.ix_(source.groups, target.groups)]
