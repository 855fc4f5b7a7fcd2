"""Detection of switches: jumps across an empty gap between two connected components, at a constant rate per cell.

Differential growth and a single branching event can also populate such a component. Each of the three hypotheses
predicts how the target's fraction of the pair changes with time, and the cell counts select among them.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from cellsde._coupling.connected_components import SEPARATION, ConnectedComponents
from cellsde._coupling.coupling import Coupling
from cellsde._coupling.interpolants import Interpolant, compute_waypoints
from cellsde._coupling.transit import count_intermediate_cells, project_onto_lines
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._sde.switches import Switches

from .segments import count_distinct_cells

#: The probability of detecting a switch in a time course without one. It is divided among the candidates (Bonferroni).
SIGNIFICANCE_LEVEL = 0.001
#: The χ² of a constant rate may exceed its critical value by this fraction of the best alternative's χ².
MISFIT_TOLERANCE = 0.1
#: The candidate sources of a target are this many nearest components. Both need `MIN_CELL_COUNT` cells.
MAX_SOURCE_COUNT, MIN_CELL_COUNT = 3, 5
#: The number of candidate onset times within the interval in which the target appears.
ONSET_COUNT = 8
#: The standard deviation of the log ratio of two populations between samples, in addition to counting error.
BATCH_STANDARD_DEVIATION = 0.1
#: The source-to-target displacement may deviate from its mean over the snapshots by this fraction of its length.
MAX_RELATIVE_DISPLACEMENT_DEVIATION = 0.3
#: A conversion is continuous if this fraction of the target's cell count lies on the middle third of the displacement.
MAX_INTERMEDIATE_FRACTION = 0.02


class Switch(NamedTuple):
    """Jumps from one connected component to another within one interval."""

    interval_index: int
    source_mask: np.ndarray  #: Which cells of the interval's first snapshot can switch.
    rate: float
    displacement: np.ndarray


class PopulationStatistics(NamedTuple):
    """The cells of one snapshot, and statistics of each of its connected components."""

    cells: np.ndarray
    cell_labels: np.ndarray  #: The component of each cell.
    counts: np.ndarray  #: The number of distinct cells.
    centroids: np.ndarray
    known_growth_rates: np.ndarray
    lineage_groups: np.ndarray  #: The lineage group of the component's largest Gaussian.
    incoming_mass: np.ndarray  #: The coupling's mass, with shape (components of the previous snapshot, components).

    @property
    def parents(self) -> np.ndarray:
        """For each component, the component of the previous snapshot that contributes the most mass."""
        return self.incoming_mass.argmax(0)


class SourceTargetPair(NamedTuple):
    """Two component indices in one snapshot. Before the target appears, both are the index of their common ancestor."""

    statistics: PopulationStatistics
    source: int
    target: int

    @property
    def displacement(self) -> np.ndarray:
        """The target's centroid minus the source's, with shape (d,)."""
        return self.statistics.centroids[self.target] - self.statistics.centroids[self.source]

    @property
    def is_separate(self) -> bool:
        """Whether source and target are different components."""
        return self.source != self.target


def find_switches(
    time_course: NormalizedTimeCourse, coupling: Coupling, snapshot_components: list[ConnectedComponents]
) -> list[Switch]:
    """Return the switches between the connected components of `time_course`, at most one per interval and target."""
    statistics = [
        _compute_population_statistics(time_course, coupling, snapshot_components, index)
        for index in range(len(snapshot_components))
    ]
    candidates = list(_iter_candidates(statistics))
    switches: dict[tuple[int, int], Switch] = {}  # Keyed by interval index and target.
    for last_index, source, target in candidates:
        source_group, target_group = statistics[last_index].lineage_groups[[source, target]]
        is_permitted = time_course.permitted is None or time_course.permitted[source_group, target_group]
        if (last_index - 1, target) in switches or not is_permitted:
            continue
        pairs = _trace_ancestors(statistics[: last_index + 1], source, target)
        first_index = last_index + 1 - len(pairs)
        times = time_course.times[first_index : last_index + 1]
        rates = _estimate_switch_rates(times, pairs, SIGNIFICANCE_LEVEL / len(candidates))
        if rates is None or not (_has_constant_displacement(pairs) and _has_empty_gap(pairs)):
            continue
        for index, (rate, (earlier, later)) in enumerate(zip(rates, pairwise(pairs), strict=True), first_index):
            # Before it branches, the source also contains the ancestors of other components, which do not switch.
            outgoing_mass = later.statistics.incoming_mass[earlier.source]
            eligible_fraction = outgoing_mass[[later.source, later.target]].sum() / outgoing_mass.sum()
            source_mask = earlier.statistics.cell_labels == earlier.source
            switch = Switch(index, source_mask, eligible_fraction * rate, later.displacement)
            switches.setdefault((index, later.target), switch)
    return list(switches.values())


def _compute_population_statistics(
    time_course: NormalizedTimeCourse, coupling: Coupling, snapshot_components: list[ConnectedComponents], index: int
) -> PopulationStatistics:
    """Return the statistics of snapshot `index`. For the first snapshot, `incoming_mass` is 0."""
    mixture, cells = coupling.mixtures[index], time_course.cells[index]
    components, previous = snapshot_components[index], snapshot_components[max(index - 1, 0)]
    labels, weights = components.cell_labels, components.weights
    growth_rates = np.zeros(len(labels)) if time_course.rates is None else time_course.rates[index]
    largest_gaussians = ((components.gaussian_labels == np.arange(len(weights))[:, None]) * mixture.weights).argmax(1)
    incoming_mass = np.zeros((len(previous.weights), len(weights)))
    if index > 0:
        plan = coupling.intervals[index - 1].plan
        component_pairs = previous.gaussian_labels[plan.source], components.gaussian_labels[plan.target]
        np.add.at(incoming_mass, component_pairs, plan.mass)
    return PopulationStatistics(
        cells=cells,
        cell_labels=labels,
        counts=weights * count_distinct_cells(cells),
        centroids=components.centres,
        known_growth_rates=np.bincount(labels, time_course.weights[index] * growth_rates) / weights,
        lineage_groups=mixture.groups[largest_gaussians],
        incoming_mass=incoming_mass,
    )


def _iter_candidates(statistics: list[PopulationStatistics]) -> Iterator[tuple[int, int, int]]:
    """Yield (snapshot index, source, target), from the last snapshot back to the third.

    A target is a component that is the parent of no later one. Its sources are the nearest components of its snapshot.
    """
    parent_components = np.empty(0)
    for index in range(len(statistics) - 1, 1, -1):
        snapshot = statistics[index]
        large_components = np.flatnonzero(snapshot.counts >= MIN_CELL_COUNT)
        for target in np.setdiff1d(large_components, parent_components):
            sources = large_components[large_components != target]
            distances = np.linalg.norm(snapshot.centroids[sources] - snapshot.centroids[target], axis=1)
            yield from ((index, source, target) for source in sources[distances.argsort()[:MAX_SOURCE_COUNT]])
        parent_components = snapshot.parents[large_components]


def _trace_ancestors(statistics: list[PopulationStatistics], source: int, target: int) -> list[SourceTargetPair]:
    """Return the ancestors of the last snapshot's `source` and `target`, and that pair itself, in time order.

    The list starts at their common ancestor, or at the first snapshot if there is none.
    """
    pairs = [SourceTargetPair(statistics[-1], source, target)]
    for earlier in statistics[-2::-1]:
        later = pairs[0]
        if not later.is_separate:
            break
        pairs.insert(0, SourceTargetPair(earlier, *later.statistics.parents[[later.source, later.target]]))
    return pairs


def _estimate_switch_rates(
    times: np.ndarray, pairs: list[SourceTargetPair], significance_level: float
) -> np.ndarray | None:
    """Return the switch rate of each interval of `times`, or `None` if branching or growth fits the counts as well.

    If cells switch at the rate λ, the logarithm of the source's fraction decreases by λ per unit of time. If the target
    grows faster than the source, the logarithm of their ratio increases linearly. After branching, it is constant.
    """
    has_common_ancestor = not pairs[0].is_separate
    first_separate = int(has_common_ancestor)
    counts = np.array([statistics.counts[[source, target]] for statistics, source, target in pairs])
    growth_rates = np.array([statistics.known_growth_rates[[source, target]] for statistics, source, target in pairs])
    growth_differences = growth_rates[:-1, 1] - growth_rates[:-1, 0]
    known_log_ratio = np.append(0, np.cumsum(growth_differences * np.diff(times)))[first_separate:]
    observed_times, (source_counts, target_counts) = times[first_separate:], counts[first_separate:].T
    if len(observed_times) < 2:
        return None

    log_ratio = np.log(target_counts / source_counts) - known_log_ratio
    ratio_precision = 1 / (1 / target_counts + 1 / source_counts + BATCH_STANDARD_DEVIATION**2)
    cumulative_hazard = np.logaddexp(0, log_ratio)
    hazard_precision = ratio_precision / special.expit(log_ratio) ** 2
    intercept, elapsed = np.ones_like(observed_times), observed_times - observed_times[0]
    _, branching_misfit = _fit_weighted_least_squares([intercept], log_ratio, ratio_precision)
    _, growth_misfit = _fit_weighted_least_squares([intercept, elapsed], log_ratio, ratio_precision)
    critical_value = special.chdtri(1, significance_level)
    if has_common_ancestor:
        onsets = np.linspace(times[0], times[1], ONSET_COUNT if len(observed_times) > 2 else 1, endpoint=False)
        fits = [
            _fit_weighted_least_squares([observed_times - onset], cumulative_hazard, hazard_precision)
            for onset in onsets
        ]
        # A delayed onset is one more parameter, so it must be significant at 5%.
        best = int(np.argmin([misfit + (i > 0) * special.chdtri(1, 0.05) for i, (_, misfit) in enumerate(fits)]))
        (rate, misfit), onset = fits[best], onsets[best]
        # Growth cannot populate an empty component. It needs a branching event too, and is penalized for that.
        alternative_misfit = min(branching_misfit, growth_misfit + 2 * critical_value)
    else:
        rate, misfit = _fit_weighted_least_squares([intercept, elapsed], cumulative_hazard, hazard_precision)
        onset, alternative_misfit = times[0], growth_misfit

    is_significant = alternative_misfit - misfit > critical_value
    is_adequate = misfit < special.chdtri(len(observed_times) - 1, 0.05) + MISFIT_TOLERANCE * alternative_misfit
    if not (rate > 0 and is_significant and is_adequate):
        return None
    return rate * np.diff(times.clip(min=onset)) / np.diff(times)


def _fit_weighted_least_squares(
    columns: list[np.ndarray], values: np.ndarray, precision: np.ndarray
) -> tuple[float, float]:
    """Regress `values` on `columns` with the weights `precision`. Return the last coefficient and the residual χ²."""
    design, scaled_values = np.column_stack(columns) * np.sqrt(precision)[:, None], values * np.sqrt(precision)
    coefficients = np.linalg.lstsq(design, scaled_values)[0]
    return coefficients[-1], np.square(design @ coefficients - scaled_values).sum()


def _has_constant_displacement(pairs: list[SourceTargetPair]) -> bool:
    """Return whether the displacement is within `MAX_RELATIVE_DISPLACEMENT_DEVIATION` of its mean in all `pairs`."""
    displacements = np.array([pair.displacement for pair in pairs if pair.is_separate])
    mean = displacements.mean(0)
    max_deviation = np.linalg.norm(displacements - mean, axis=1).max()
    return bool(max_deviation <= MAX_RELATIVE_DISPLACEMENT_DEVIATION * np.linalg.norm(mean))


def _has_empty_gap(pairs: list[SourceTargetPair]) -> bool:
    """Return whether source and target are narrow relative to their distance, with no excess of cells between them."""
    separate_pairs = [pair for pair in pairs if pair.is_separate]
    displacement = np.mean([pair.displacement for pair in separate_pairs], axis=0)
    widths = [
        sum((statistics.cells[statistics.cell_labels == label] @ displacement).std() for label in labels)
        for statistics, *labels in pairs
    ]
    if SEPARATION * max(widths) > displacement @ displacement:
        return False
    intermediate_count, tail_count = np.sum([_count_gap_cells(pair) for pair in separate_pairs], axis=0)
    target_count = pairs[-1].statistics.counts[pairs[-1].target]
    tolerance = max(MAX_INTERMEDIATE_FRACTION * target_count, 3 * np.sqrt(intermediate_count + tail_count))
    return bool(intermediate_count - tail_count < tolerance)


def _count_gap_cells(pair: SourceTargetPair) -> tuple[np.ndarray, np.ndarray]:
    """Return `count_intermediate_cells` for the middle third of the line from the source's centroid to the target's.

    Only cells within the distance from the line that contains 95% of the two components' cells are counted.
    """
    statistics, source, target = pair
    positions, squared_distances = project_onto_lines(
        statistics.cells, statistics.centroids[[source]], statistics.centroids[[target]]
    )
    is_member = np.isin(statistics.cell_labels, [source, target])
    is_on_line = squared_distances <= np.quantile(squared_distances[is_member], 0.95)
    return count_intermediate_cells(positions[is_on_line], center=0.5, half_width=1 / 6)


def apply_switches(
    switches: list[Switch], interval_index: int, cells: np.ndarray, duration: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Displace the number of `cells` that is expected to switch within one interval of `duration`.

    Return the new states, with shape (n, d), and each cell's remaining rates, with shape (n, switches). The rates of a
    cell that has switched are 0.
    """
    rates = np.column_stack(
        [
            switch.source_mask * switch.rate if switch.interval_index == interval_index else np.zeros(len(cells))
            for switch in switches
        ]
    )
    total_rates, switched_cells = rates.sum(1), cells.copy()
    probabilities = rates * (-np.expm1(-total_rates * duration) / total_rates.clip(min=1e-30))[:, None]
    for probability, switch in zip(probabilities.T, switches, strict=True):
        eligible_rows = np.flatnonzero(probability * rates.any(1))
        rows = rng.permutation(eligible_rows)[: round(probability.sum())]
        switched_cells[rows], rates[rows] = cells[rows] + switch.displacement, 0
    return switched_cells, rates


def build_switch_table(
    switches: list[Switch],
    interpolants: list[Interpolant],
    cell_rates: list[np.ndarray],
    time_course: NormalizedTimeCourse,
) -> Switches:
    """Return the state-dependent switch process, with landmarks at the waypoints of `interpolants`.

    `cell_rates` has one array of shape (cells, switches) per interval. Each landmark takes the mean over the cells of
    its source Gaussian.
    """
    waypoints = compute_waypoints(interpolants)
    gaussian_rates = [
        interpolant.source.members @ rates for interpolant, rates in zip(interpolants, cell_rates, strict=True)
    ]
    landmarks = np.concatenate([np.concatenate(interval_waypoints) for interval_waypoints in waypoints])
    landmark_rates = np.concatenate([np.tile(rates, (len(waypoints[0]), 1)) for rates in gaussian_rates])
    neighbor_index, total_rates = NeighborIndex(landmarks), landmark_rates.sum(1)
    snapshot_rates = [
        weights @ total_rates[neighbor_index.find_nearest(cells)]
        for cells, weights in zip(time_course.cells, time_course.weights, strict=True)
    ]
    displacements = np.array([switch.displacement for switch in switches])
    return Switches(landmarks, landmark_rates, displacements, float(np.mean(snapshot_rates)))
