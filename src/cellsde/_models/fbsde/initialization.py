"""The initial FBSDE. Its warm start interpolates each coupled pair of mixture components by one Gaussian."""

import logging

import numpy as np
from scipy.special import logsumexp
from sklearn.preprocessing import normalize

from cellsde._coupling.coupling import Coupling
from cellsde._coupling.interpolants import build_interpolants
from cellsde._coupling.landmarks import build_landmark_growth
from cellsde._coupling.mixtures import Mixture
from cellsde._coupling.trend import build_linear_trend, infer_trend
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.gaussian_interpolation import interpolate_log_weights, interpolate_means, interpolate_variances
from cellsde._numerics.training import TrainingContext

from .dynamics import FBSDE
from .mixture import IntervalComponents
from .settings import FBSDESettings

logger = logging.getLogger(__name__)

#: The minimum ratio of the within-snapshot to the total standard deviation, so that every non-constant axis has noise.
MIN_RELATIVE_STD = 0.01


def compute_snapshot_std(time_course: NormalizedTimeCourse) -> np.ndarray:
    """Return the root of the snapshots' mean variance along each axis, with shape (d,)."""
    mean_variance = np.mean([x.var(0, dtype=np.float64) for x in time_course.cells], axis=0)
    return np.sqrt(mean_variance).clip(min=MIN_RELATIVE_STD * np.sqrt(time_course.variance))


def initialize_fbsde(
    time_course: NormalizedTimeCourse,
    coupling: Coupling,
    nodes: np.ndarray,
    snapshot_std: np.ndarray,
    settings: FBSDESettings,
    context: TrainingContext,
) -> FBSDE:
    """Return the untrained dynamics on the training device, for the grid `nodes` of shape (intervals, steps + 1)."""
    total_std, noise_variance = np.sqrt(time_course.variance), (settings.sigma * snapshot_std) ** 2
    intervals = []
    if settings.warm_start:
        intervals = _interpolate_components(time_course, coupling, nodes, noise_variance, settings, context.rng)
    component_counts = [interval.means.shape[1] for interval in intervals] or [1] * len(nodes)
    dynamics = FBSDE(
        dimension_count=time_course.dimension_count,
        steps_per_interval=nodes.shape[1] - 1,
        component_counts=component_counts,
        has_warm_start=settings.warm_start,
        has_component_growth=settings.warm_start and coupling.has_growth,
        hidden_sizes=[settings.width] * settings.depth,
        activation=settings.activation,
        is_network_shared=settings.shared,
        reversible=settings.backward,
        generator=context.weight_init_generator,
    )
    if settings.warm_start:
        logger.info("Initializing the FBSDE from the coupling, with %s components per interval.", component_counts)
        dynamics.mixture.set_components(intervals)
        mean_scatter = np.mean([mixture.scatter for mixture in coupling.mixtures])
        noise_variance += settings.mixing * mean_scatter * (total_std > 0)
    else:
        logger.info("Initializing the FBSDE with random weights and no warm start.")
        dynamics.growth = build_landmark_growth(coupling, time_course.times)
    dynamics.to(context.device)
    dynamics.times.copy_(context.to_tensor(time_course.times))
    dynamics.sigma.copy_(context.to_tensor(np.sqrt(noise_variance)))
    # After a warm start the network only corrects the shape of a snapshot. Without one it provides the whole transport.
    dynamics.output_scale.copy_(context.to_tensor(snapshot_std if settings.warm_start else total_std))
    cells = np.concatenate(time_course.cells)
    minimum, maximum = cells.min(0), cells.max(0)
    margin = (maximum - minimum) / 2
    dynamics.bounds.copy_(context.to_tensor([minimum - margin, maximum + margin]))
    return dynamics


def _interpolate_components(
    time_course: NormalizedTimeCourse,
    coupling: Coupling,
    nodes: np.ndarray,
    noise_variance: np.ndarray,
    settings: FBSDESettings,
    rng: np.random.Generator,
) -> list[IntervalComponents]:
    """Return each interval's components at `nodes`. `noise_variance` is σ² for each axis."""
    if settings.curved:
        endpoints = [interpolant.sample_endpoints(rng) for interpolant in build_interpolants(coupling)]
        trend = infer_trend(nodes, *np.stack(endpoints, axis=1))
    else:
        trend = build_linear_trend(nodes, time_course.dimension_count)
    fraction, intervals = np.linspace(0, 1, nodes.shape[1])[:, None, None], []
    for index, duration in enumerate(np.diff(time_course.times)):
        source, target, plan = *coupling.mixtures[index : index + 2], coupling.intervals[index].plan
        source_means, target_means = source.means[plan.source], target.means[plan.target]
        means = interpolate_means(
            source_means, target_means, trend.progress[index, :, None, None], trend.offset[index, :, None]
        )
        if time_course.velocities is not None:
            displacement = target_means - source_means
            source_velocities, target_velocities = time_course.velocities[index : index + 2]
            start_correction = _compute_tangent_correction(displacement, source, plan.source, source_velocities)
            end_correction = _compute_tangent_correction(displacement, target, plan.target, target_velocities)
            # Cubic Hermite terms change the tangents at both ends of a path, but not its endpoints.
            hermite_terms = fraction * (1 - fraction) * ((1 - fraction) * start_correction - fraction * end_correction)
            means += settings.velocity / (1 + settings.velocity) * hermite_terms
        variances = interpolate_variances(
            source.variances[plan.source], target.variances[plan.target], fraction, noise_variance * duration
        )
        log_weights = _compute_log_weights(coupling, index, nodes[index] - nodes[index, 0])
        intervals.append(IntervalComponents(log_weights, means, variances))
    return intervals


def _compute_log_weights(coupling: Coupling, interval_index: int, elapsed_times: np.ndarray) -> np.ndarray:
    """Return the log weights of an interval's pairs at `elapsed_times` after its start, as (times, pairs).

    Each pair grows at the rate of its source component, and the total weight grows at only the known rates.
    """
    interval, source_weights = coupling.intervals[interval_index], coupling.mixtures[interval_index].weights
    remaining_times = elapsed_times[-1] - elapsed_times
    log_fractions = interpolate_log_weights(interval.plan.mass, interval.rates[interval.plan.source], remaining_times)
    log_size = logsumexp(np.outer(elapsed_times, interval.known_rates), b=source_weights, axis=1, keepdims=True)
    return log_fractions + log_size


def _compute_tangent_correction(
    displacement: np.ndarray, mixture: Mixture, component_indices: np.ndarray, velocities: np.ndarray
) -> np.ndarray:
    """Return the term that rotates each pair's `displacement`, of shape (pairs, d), onto the measured direction.

    That direction is the mean of the unit `velocities` of the cells in the pair's component of `mixture`. The term is 0
    on axes without measurements, and decreases as the cells' directions disagree.
    """
    mean_direction = (mixture.members @ normalize(np.nan_to_num(velocities)))[component_indices]
    is_measured = (mixture.members @ np.isfinite(velocities))[component_indices] > 0
    measured_displacement = displacement * is_measured
    speed = np.linalg.norm(measured_displacement, axis=1, keepdims=True)
    resultant_length = np.linalg.norm(mean_direction, axis=1, keepdims=True)
    return speed * mean_direction - resultant_length * measured_displacement
