"""Selection of the model from which training starts.

Snapshots hardly distinguish drift from noise, and gradient descent stays near its initialization. Two candidates are
therefore compared on the snapshots' shapes: constant noise, and the coupling's transport and growth with any switches.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cellsde._coupling.connected_components import ConnectedComponents, find_connected_components
from cellsde._coupling.coupling import Coupling
from cellsde._coupling.interpolants import Interpolant, build_interpolants, recompute_interval_coupling
from cellsde._coupling.landmarks import build_interpolant_growth, build_landmark_growth
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.training import TrainingContext
from cellsde._sde.switches import Switches

from .jump_distributions import JumpDistribution
from .noise_initialization import (
    ConstantNoise,
    compute_stationarity,
    estimate_constant_noise,
    estimate_stationary_noise_variance,
)
from .segments import MOMENT_CELL_COUNT, Segmentation, SegmentSample
from .settings import TransportSettings
from .signal_directions import sample_signal_directions
from .switching import apply_switches, build_switch_table, find_switches

logger = logging.getLogger(__name__)

#: Constant noise is sufficient if the remaining shape error is at most this many standard errors.
MAX_STANDARD_ERRORS = 1.3
#: Jumps that are fitted to several segments may also leave this fraction of the shape change to the drift.
MAX_DRIFT_FRACTION = 0.2
#: The first snapshot counts as one population if a connected component has more than this fraction of its weight.
SINGLE_POPULATION_FRACTION = 0.9
#: The mean velocity is constant if a linear fit leaves less than this fraction of the squared mean displacements.
MAX_VELOCITY_RESIDUAL_FRACTION = 0.03
#: The factor on the noise variance of a periodic model, in which no drift can restore the phase of a cell.
PERIODIC_NOISE_FACTOR = 0.01
#: The bounds exclude this fraction of each connected component at both ends of each axis, where data are sparse.
BOUNDS_QUANTILE = 0.01
#: The number of one-dimensional projections on which shapes are compared.
PROJECTION_COUNT = 64


class Initialization(NamedTuple):
    """The noise, the transport and the growth from which a fit starts."""

    segmentation: Segmentation  #: Includes the growth function.
    interpolants: list[Interpolant]  #: The transport of each interval that noise and switches leave to the drift.
    noise: ConstantNoise
    #: The σ² of each axis that the drift balances, so that it does not widen the snapshots. Shape (d,).
    stationary_noise_variance: np.ndarray
    switches: Switches | None
    bounds: np.ndarray  #: The lower and the upper limit of the model's domain, with shape (2, d).
    #: Whether the model has constant noise, a constant mean velocity or a period, and so needs no restoring force.
    allows_extrapolation: bool
    stationarity: float  #: The result of `compute_stationarity`, from 0 to 1.


@torch.no_grad()
def select_initialization(
    time_course: NormalizedTimeCourse,
    coupling: Coupling,
    settings: TransportSettings,
    context: TrainingContext,
    jump_distribution: JumpDistribution | None,
    *,
    full_matrices: bool,
) -> Initialization:
    """Return the constant-noise initialization if it explains the snapshots, and otherwise that from the coupling.

    The parameters of `jump_distribution` may be set, and it may be part of the result. The σ of constant noise is a
    matrix if `full_matrices`.
    """
    snapshot_components = list(map(find_connected_components, time_course.cells, coupling.mixtures, strict=True))
    period = None if settings.period is None else settings.period / time_course.units.duration
    known_growth = build_landmark_growth(coupling, time_course.times, learned=False)
    segmentation = Segmentation(time_course, period, known_growth)
    from_coupling = _initialize_from_coupling(segmentation, coupling, snapshot_components, settings, context)

    if not _has_lineage_constraint(time_course):
        samples = segmentation.sample_segment_cells(context.rng)
        axis_rms = context.to_tensor(segmentation.axis_rms)
        noise = estimate_constant_noise(samples, jump_distribution, axis_rms, context, full_matrices=full_matrices)
        # If the first snapshot has several populations, their sampled fractions fluctuate between snapshots. Without
        # learned growth, the fit would explain that by moving cells between them.
        is_single_population = snapshot_components[0].weights.max() > SINGLE_POPULATION_FRACTION
        is_eligible = noise.jump_distribution is not None or is_single_population
        if is_eligible and _is_constant_noise_sufficient(noise, samples, from_coupling, context):
            jumps = noise.jump_distribution
            rate = 0 if jumps is None else jumps.rate.item() / time_course.units.duration
            logger.info("Initializing from constant noise, with %.3g jumps per cell and time unit.", rate)
            return _initialize_from_constant_noise(segmentation, coupling, noise, from_coupling, context)

    logger.info(
        "Initializing from the coupling, %s switches (stationarity %.2f).",
        "without" if from_coupling.switches is None else "with",
        from_coupling.stationarity,
    )
    return from_coupling


def _has_lineage_constraint(time_course: NormalizedTimeCourse) -> bool:
    return time_course.permitted is not None or time_course.clones is not None


def _initialize_from_constant_noise(
    segmentation: Segmentation,
    coupling: Coupling,
    noise: ConstantNoise,
    from_coupling: Initialization,
    context: TrainingContext,
) -> Initialization:
    """Return the initialization whose drift transports each snapshot, with `noise` added, to the next one.

    The bounds and the stationarity are those of `from_coupling`.
    """
    time_course, interpolants = segmentation.time_course, []
    for index, duration in enumerate(np.diff(segmentation.interval_boundaries)):
        cells = noise.add_noise(time_course.cells[index], duration, context)
        interpolants.append(recompute_interval_coupling(time_course, coupling, index, cells, duration, context.rng))
    return from_coupling._replace(
        segmentation=segmentation,
        interpolants=interpolants,
        noise=noise,
        stationary_noise_variance=np.zeros(time_course.dimension_count),
        switches=None,
        allows_extrapolation=True,
    )


def _initialize_from_coupling(
    segmentation: Segmentation,
    coupling: Coupling,
    snapshot_components: list[ConnectedComponents],
    settings: TransportSettings,
    context: TrainingContext,
) -> Initialization:
    """Return the initialization with the transport and growth of `coupling`, recomputed after applying any switches."""
    time_course, rng = segmentation.time_course, context.rng
    durations, is_periodic = np.diff(segmentation.interval_boundaries), segmentation.period is not None
    interpolants, switch_table = build_interpolants(coupling), None
    if is_periodic and not _has_lineage_constraint(time_course):
        # Each period repeats the same snapshots, so apparent growth is sampling error. Recouple all without growth.
        interpolants = []
    elif settings.seeks_switches and (switches := find_switches(time_course, coupling, snapshot_components)):
        growth_penalty, remaining_rates = settings.growth_price if settings.learn_growth else None, []
        for index, duration in enumerate(durations[: len(interpolants)]):
            cells, rates = apply_switches(switches, index, time_course.cells[index], duration, rng)
            interpolants[index] = recompute_interval_coupling(
                time_course, coupling, index, cells, duration, rng, growth_penalty
            )
            remaining_rates.append(rates)
        switch_table = build_switch_table(switches, interpolants, remaining_rates, time_course)
    for index in range(len(interpolants), len(durations)):
        cells = time_course.cells[index]
        interpolants.append(recompute_interval_coupling(time_course, coupling, index, cells, durations[index], rng))

    growth = build_interpolant_growth(interpolants[: len(time_course.times) - 1], time_course.times)
    segmentation = replace(segmentation, growth=growth)
    stationarity = compute_stationarity(segmentation, interpolants, snapshot_components)
    factor = settings.mixing * (PERIODIC_NOISE_FACTOR if is_periodic else 1)
    variance = factor * estimate_stationary_noise_variance(segmentation, coupling, snapshot_components, stationarity)
    return Initialization(
        segmentation=segmentation,
        interpolants=interpolants,
        noise=ConstantNoise(context.to_tensor(np.sqrt(variance)), None),
        stationary_noise_variance=variance,
        switches=switch_table,
        bounds=_compute_bounds(time_course, snapshot_components),
        allows_extrapolation=is_periodic or _has_constant_mean_velocity(interpolants, durations),
        stationarity=stationarity,
    )


def _compute_bounds(time_course: NormalizedTimeCourse, snapshot_components: list[ConnectedComponents]) -> np.ndarray:
    """Return the range of the cells, with shape (2, d), without the `BOUNDS_QUANTILE` tails of each component."""
    component_cells = [
        cells[components.cell_labels == label]
        for cells, components in zip(time_course.cells, snapshot_components, strict=True)
        for label in range(len(components.weights))
    ]
    levels = [BOUNDS_QUANTILE, 1 - BOUNDS_QUANTILE]
    quantiles = np.array([np.quantile(x[:: 1 + len(x) // MOMENT_CELL_COUNT], levels, axis=0) for x in component_cells])
    return np.stack([quantiles[:, 0].min(0), quantiles[:, 1].max(0)])


def _has_constant_mean_velocity(interpolants: list[Interpolant], durations: np.ndarray) -> bool:
    displacements = np.array([interpolant.mean_displacement for interpolant in interpolants])
    residuals = displacements - np.outer(durations, displacements.sum(0) / durations.sum())
    return bool(np.square(residuals).sum() < MAX_VELOCITY_RESIDUAL_FRACTION * np.square(displacements).sum())


def _is_constant_noise_sufficient(
    noise: ConstantNoise, samples: list[SegmentSample], from_coupling: Initialization, context: TrainingContext
) -> bool:
    """Return whether `noise` explains the change in shape, and as well as the growth and switches of `from_coupling`.

    The shape error is the sliced W1 distance between the centered prediction and the centered target.
    """
    directions = sample_signal_directions(samples, PROJECTION_COUNT, context.rng)

    def compute_sorted_projections(cell_sets: list[np.ndarray]) -> np.ndarray:
        return np.sort([directions @ (cells - cells.mean(0)).T for cells in cell_sets])

    def apply_growth_and_switches(sample: SegmentSample) -> np.ndarray:
        cells = from_coupling.segmentation.sample_ancestors(sample.segment, len(sample.source_cells), context.rng)
        if from_coupling.switches is None:
            return cells
        _, displacements = from_coupling.switches.sample_switches(
            torch.tensor(cells), sample.segment.duration, context.weight_init_generator
        )
        return cells + displacements.numpy()

    observed = compute_sorted_projections([sample.target_cells for sample in samples])
    baseline_error, noise_error, coupling_error = (
        abs(compute_sorted_projections(predictions) - observed).mean()
        for predictions in (
            [sample.source_cells for sample in samples],
            [noise.add_noise(sample.source_cells, sample.segment.duration, context) for sample in samples],
            [apply_growth_and_switches(sample) for sample in samples],
        )
    )
    standard_error = np.mean(observed.std(-1).mean(-1) * np.sqrt([sample.sampling_variance for sample in samples]))
    tolerance = MAX_STANDARD_ERRORS * standard_error
    if noise.jump_distribution is not None:
        tolerance += standard_error if len(samples) == 1 else MAX_DRIFT_FRACTION * baseline_error
    return bool(noise_error <= min(tolerance, coupling_error + standard_error))
