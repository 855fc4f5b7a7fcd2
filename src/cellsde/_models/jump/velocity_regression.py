"""Regression of the velocity on the Gaussian interpolants between snapshots, whose flow and score are known."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsde._coupling.clustering import cluster_cells, compute_centroids
from cellsde._coupling.trend import Trend, build_linear_trend, infer_trend
from cellsde._numerics.gaussian_interpolation import interpolate_log_weights, interpolate_means, interpolate_variances
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.sampling import sample_systematic
from cellsde._numerics.training import Objective, TrainingContext

from .dynamics import AutonomousDynamics, JumpDiffusion
from .initialization import Initialization
from .noise_initialization import MAX_STEP_VARIANCE_FRACTION, compute_noise_fractions
from .segments import FULL_WEIGHT_CELL_COUNT

#: The number of sampled states. Above 100 dimensions it decreases in inverse proportion, to at least an eighth.
STATE_COUNT = 16_384
#: The number of states in one pretraining update.
BATCH_SIZE = 384
#: The radial basis bandwidth at stationarity 0 and 1, in units of the distance between neighboring centers. Moving
#: populations separate at sharp boundaries. In stationary ones, each fluctuation of the field would be a fixed point.
MOVING_BANDWIDTH, STATIONARY_BANDWIDTH = 0.4, 2.0
#: The minimum bandwidth of a periodic model, in model units. A field that fits outliers loses the phase in one period.
MIN_PERIODIC_BANDWIDTH = 2.0
#: The ridge penalty that shrinks each center's velocity toward the linear terms, as an equivalent number of states.
RIDGE_PENALTY = 3.0


class RegressionTargets(NamedTuple):
    """States between the snapshots in random order, with the values that the dynamics should have there."""

    x: Tensor  #: Shape (n, d).
    velocity: Tensor  #: Shape (n, d).
    noise_fraction: Tensor  #: Shape (n, 1).
    weights: Tensor  #: Shape (n, 1), with mean 1.


def sample_regression_targets(
    initialization: Initialization, steps_per_segment: int, context: TrainingContext
) -> RegressionTargets:
    """Return equally many states from each interval.

    Their weight is the interval's duration times the cell count of its smaller snapshot, up to
    `FULL_WEIGHT_CELL_COUNT`.
    """
    segmentation, interpolants, rng = initialization.segmentation, initialization.interpolants, context.rng
    time_grids = segmentation.build_interval_grids(steps_per_segment)
    if segmentation.period is None:
        endpoints = np.stack([interpolant.sample_endpoints(rng) for interpolant in interpolants], axis=1)
        trend = infer_trend(time_grids, *endpoints)
    else:
        trend = build_linear_trend(time_grids, segmentation.time_course.dimension_count)
    interval_columns = []
    for index, (source, target, _) in enumerate(interpolants):
        x, velocity, noise_fraction = _sample_interpolant_states(initialization, index, time_grids[index], trend, rng)
        weight = np.ptp(time_grids[index]) * min(len(source.labels), len(target.labels), FULL_WEIGHT_CELL_COUNT)
        interval_columns.append((x, velocity, noise_fraction, np.full((len(x), 1), weight)))
    *columns, weights = map(np.concatenate, zip(*interval_columns, strict=True))
    order = rng.permutation(len(weights))
    return RegressionTargets(*(context.to_tensor(column[order]) for column in (*columns, weights / weights.mean())))


def _sample_interpolant_states(
    initialization: Initialization, interval_index: int, time_grid: np.ndarray, trend: Trend, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return states of one interval and their velocities, both (n, d), and their noise fractions, (n, 1).

    The velocity is the flow of the state's Gaussian ρ plus ½σ²∇log ρ, which balances the stationary noise.
    """
    source, target, (plan, growth_rates, *_) = initialization.interpolants[interval_index]
    total_state_count = int(STATE_COUNT * np.clip(100 / source.means.shape[1], 1 / 8, 1))
    sample_count = 1 + total_state_count // 2 // len(initialization.interpolants)
    dt = time_grid[1] - time_grid[0]
    weights = np.exp(interpolate_log_weights(plan.mass, growth_rates[plan.source], time_grid[-1] - time_grid[:-1]))
    steps, pairs = np.divmod(sample_systematic(weights.ravel(), sample_count, rng), len(plan.mass))
    endpoints = (source, plan.source[pairs]), (target, plan.target[pairs])

    step_fraction = rng.random((sample_count, 1))
    node_progress, node_offsets = trend.progress[interval_index], trend.offset[interval_index]
    progress_increment, offset_increment = np.diff(node_progress)[steps, None], np.diff(node_offsets, axis=0)[steps]
    progress = node_progress[steps, None] + step_fraction * progress_increment
    offset = node_offsets[steps] + step_fraction * offset_increment
    source_mean, target_mean = (mixture.means[rows] for mixture, rows in endpoints)
    mean = interpolate_means(source_mean, target_mean, progress, offset)
    mean_velocity = (progress_increment * (target_mean - source_mean) + offset_increment) / dt

    step_variance = initialization.stationary_noise_variance.sum() * dt
    source_fraction, target_fraction = (
        compute_noise_fractions(mixture, step_variance)[rows, None] for mixture, rows in endpoints
    )
    noise_fraction = source_fraction + progress * (target_fraction - source_fraction)
    noise_variance = noise_fraction * initialization.stationary_noise_variance

    min_variance = noise_variance * dt / MAX_STEP_VARIANCE_FRACTION
    source_variance, target_variance = (
        np.maximum(mixture.variances[rows], min_variance) for mixture, rows in endpoints
    )
    deviation = np.sqrt(interpolate_variances(source_variance, target_variance, progress))
    deviation_rate = progress_increment * (np.sqrt(target_variance) - np.sqrt(source_variance)) / dt
    radial_velocity = deviation_rate - noise_variance / (2 * deviation)
    z = rng.normal(size=mean.shape) * [[[1]], [[-1]]]  # Antithetic pairs cancel the sampling error of the mean.
    x, velocity = np.vstack(mean + deviation * z), np.vstack(mean_velocity + radial_velocity * z)
    return x, velocity, np.tile(noise_fraction, (2, 1))


def compute_radial_basis_centers(targets: RegressionTargets, rng: np.random.Generator) -> np.ndarray:
    """Return the centroids of a clustering of `targets.x`, with shape (centers, d)."""
    x = targets.x[: STATE_COUNT // 2].cpu().numpy()
    return compute_centroids(x, cluster_cells(x, 1.0, rng))


def _select_bandwidth(centers: np.ndarray, x: Tensor, initialization: Initialization) -> float:
    """Return a multiple of the spacing of `centers`, and at least the per-axis RMS distance of `x` from them."""
    neighbor_index = NeighborIndex(centers)
    spacing = np.median(neighbor_index.find_neighbors(centers, 2)[0][:, -1])
    distances = neighbor_index.find_neighbors(x[: STATE_COUNT // 8].cpu().numpy())[0]
    residual_rms = np.sqrt(np.mean(distances**2) / x.shape[1])
    factor = MOVING_BANDWIDTH + initialization.stationarity**2 * (STATIONARY_BANDWIDTH - MOVING_BANDWIDTH)
    return max(factor * spacing, residual_rms, MIN_PERIODIC_BANDWIDTH if initialization.segmentation.period else 0)


@torch.no_grad()
def fit_velocity_least_squares(
    dynamics: JumpDiffusion,
    centers: np.ndarray,
    targets: RegressionTargets,
    initialization: Initialization,
    context: TrainingContext,
) -> None:
    """Set the linear terms of `dynamics`, and its radial basis at `centers`, by ridge regression on `targets`."""
    x, velocity, noise_fraction, weights = targets
    radial_basis = dynamics.radial_basis
    radial_basis.centers.copy_(context.to_tensor(centers))
    radial_basis.bandwidth.fill_(_select_bandwidth(centers, x, initialization))

    # The features are common to all axes. Each axis's own slope is fitted to their residuals (Frisch–Waugh–Lovell).
    blocks = torch.ones_like(weights), x @ dynamics.signal_axes, radial_basis.compute_weights(x)
    features, block_sizes = torch.cat(blocks, 1), [block.shape[1] for block in blocks]
    slope_penalty = RIDGE_PENALTY * radial_basis.bandwidth.item() ** 2
    penalty = context.to_tensor(np.diag(np.repeat([0, slope_penalty, RIDGE_PENALTY], block_sizes)))
    weighted_features = (weights * features).T
    gram, moments = weighted_features @ features + penalty, weighted_features @ torch.cat([x, velocity], 1)
    x_coefficients, velocity_coefficients = torch.linalg.solve(gram.double(), moments.double()).float().chunk(2, 1)
    residuals = weights * (x - features @ x_coefficients)
    slope = (residuals * velocity).sum(0) / ((residuals * x).sum(0) + slope_penalty)
    intercept, signal_slopes, center_velocities = (velocity_coefficients - slope * x_coefficients).split(block_sizes)

    dynamics.slope.copy_(slope)
    dynamics.intercept.copy_(intercept[0])
    dynamics.signal_slopes.copy_(signal_slopes / dynamics.velocity_gain)
    radial_basis.velocities.copy_(center_velocities / dynamics.velocity_gain)
    center_weights = weighted_features[-len(centers) :]
    radial_basis.noise_fractions.copy_(center_weights @ noise_fraction / center_weights.sum(1, keepdim=True))


def pretrain_velocity(
    dynamics: AutonomousDynamics,
    targets: RegressionTargets,
    update_count: int,
    learning_rate: float,
    context: TrainingContext,
) -> None:
    """Train all velocity parameters of `dynamics` on the weighted squared error from `targets.velocity`."""

    def compute_terms(_: int) -> dict[str, Tensor]:
        rows = torch.randint(len(targets.x), (BATCH_SIZE,), generator=context.generator, device=context.device)
        errors = dynamics.compute_velocity_coefficients(targets.x[rows]).velocity - targets.velocity[rows]
        return {"regression": (targets.weights[rows] * errors.square()).sum(-1).mean()}

    context.train_stage("warm start", update_count, Objective(dynamics.parameters(), compute_terms, learning_rate))
