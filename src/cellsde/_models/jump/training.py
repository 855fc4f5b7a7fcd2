"""Training of the time-independent models: initialization, velocity regression, then minimization of the loss."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch

from cellsde._coupling.coupling import Coupling, couple_snapshots
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.training import Objective, TrainingContext

from .dynamics import AutonomousDynamics, JumpDiffusion, OrnsteinUhlenbeck, get_learning_rate_multiplier
from .initialization import Initialization, select_initialization
from .jump_distributions import JUMP_DISTRIBUTIONS, JumpDistribution
from .losses import TransportLoss
from .segments import Segmentation
from .settings import JumpSettings, OUSettings, TransportSettings
from .signal_directions import compute_signal_axes
from .velocity_regression import (
    RegressionTargets,
    compute_radial_basis_centers,
    fit_velocity_least_squares,
    pretrain_velocity,
    sample_regression_targets,
)
from .wgan import train_wgan

MAX_GRADIENT_NORM = 2.0
#: The rate per segment of the restoring force outside the bounds, for `restraint=1`.
RESTORING_RATE = 5.0
#: The number of states from which the anchor penalty samples its batches.
ANCHOR_STATE_COUNT = 4096


def train_jump_diffusion(
    time_course: NormalizedTimeCourse, coupling: Coupling, settings: JumpSettings, context: TrainingContext
) -> tuple[JumpDiffusion, np.ndarray]:
    """Return a jump diffusion fitted to `time_course`, and the time grid for its simulations."""
    initialization = _select_jump_initialization(time_course, coupling, settings, context)
    dynamics = _train_from_initialization(initialization, settings, context)
    return dynamics, initialization.segmentation.build_time_grid(settings.steps_per_interval)


def train_ou(
    time_course: NormalizedTimeCourse, coupling: Coupling, settings: OUSettings, context: TrainingContext
) -> tuple[OrnsteinUhlenbeck, np.ndarray]:
    """Return an Ornstein–Uhlenbeck process fitted to `time_course`, and the time grid for its simulations."""
    initialization = select_initialization(time_course, coupling, settings, context, None, full_matrices=False)
    dynamics = OrnsteinUhlenbeck(dimension_count=time_course.dimension_count)
    targets = sample_regression_targets(initialization, settings.steps_per_interval, context)
    _apply_initialization(dynamics, initialization, context)
    dynamics.intercept.data = (targets.weights * targets.velocity).mean(0)
    dynamics.sigma.data *= targets.noise_fraction.mean().sqrt()
    pretrain_velocity(dynamics, targets, settings.warm_steps, settings.learning_rate, context)
    _minimize_transport_loss(dynamics, initialization, targets, settings, context)
    return dynamics, initialization.segmentation.build_time_grid(settings.steps_per_interval)


def train_with_and_without_jumps(
    time_course: NormalizedTimeCourse, settings: JumpSettings, context: TrainingContext
) -> tuple[Segmentation, list[JumpDiffusion]]:
    """Return the segmentation, and [model with jumps, null model], or [] if the initialization detects no jumps.

    Switches are only detected where they fit better than growth. Their null model therefore keeps the growth rates of
    the model with switches, and its drift must transport the switching cells.
    """
    rng = context.rng
    coupling = couple_snapshots(
        time_course, rng, learn_growth=settings.learn_growth, growth_price=settings.growth_price
    )
    initialization = _select_jump_initialization(time_course, coupling, settings, context)
    if initialization.noise.jump_distribution is None and initialization.switches is None:
        return initialization.segmentation, []
    if initialization.switches is not None:
        interpolants = initialization.interpolants[: len(time_course.times) - 1]
        growth_rates = [interpolant.interval.rates[interpolant.source.labels] for interpolant in interpolants]
        growth_rates.append(np.zeros_like(time_course.weights[-1]))
        time_course = replace(time_course, rates=tuple(growth_rates) if coupling.has_growth else None)
        coupling = couple_snapshots(time_course, rng, learn_growth=False)
    null_settings = replace(settings, jumps=None, intensity=None)
    null_initialization = _select_jump_initialization(time_course, coupling, null_settings, context)
    return initialization.segmentation, [
        _train_from_initialization(initialization, settings, context),
        _train_from_initialization(null_initialization, null_settings, context),
    ]


def _create_jump_distribution(
    time_course: NormalizedTimeCourse, settings: JumpSettings, context: TrainingContext
) -> JumpDistribution | None:
    """Return the distribution that `settings.jumps` names, with a fixed rate if `settings.intensity` is set."""
    if settings.jumps is None:
        return None
    jumps = JUMP_DISTRIBUTIONS[settings.jumps](time_course.dimension_count)
    if settings.intensity is not None:
        jumps.log_rate.requires_grad_(False).fill_(np.log(settings.intensity * time_course.units.duration))
    return jumps.to(context.device)


def _select_jump_initialization(
    time_course: NormalizedTimeCourse, coupling: Coupling, settings: JumpSettings, context: TrainingContext
) -> Initialization:
    """Return the initialization for a new jump distribution and the shape of σ that `settings` specifies."""
    jumps = _create_jump_distribution(time_course, settings, context)
    return select_initialization(time_course, coupling, settings, context, jumps, full_matrices=settings.full_matrices)


def _train_from_initialization(
    initialization: Initialization, settings: JumpSettings, context: TrainingContext
) -> JumpDiffusion:
    """Return a trained jump diffusion. It has constant-rate jumps if `initialization` does or `intensity` is set."""
    segmentation, jumps = initialization.segmentation, initialization.noise.jump_distribution
    time_course = segmentation.time_course
    if jumps is None and settings.intensity is not None:
        jumps = _create_jump_distribution(time_course, settings, context)
        if jumps is not None:
            jumps.initialize_small_jumps(context.to_tensor(segmentation.axis_rms))
    # Without growth weights, the signal axes cover the changes due to growth as well as those due to motion.
    signal_axes = compute_signal_axes(replace(segmentation, growth=None).sample_segment_cells(context.rng))
    targets = sample_regression_targets(initialization, settings.steps_per_interval, context)
    centers = compute_radial_basis_centers(targets, context.rng)
    # At a rate per segment above the number of steps, one Euler step would overshoot the bounds.
    restoring_rate = min(RESTORING_RATE * settings.restraint, settings.steps_per_interval) / segmentation.mean_duration
    dynamics = JumpDiffusion(
        dimension_count=time_course.dimension_count,
        hidden_sizes=[settings.width] * settings.depth,
        jump_distribution_name=None if jumps is None else settings.jumps,
        full_matrices=settings.full_matrices,
        signal_axis_count=signal_axes.shape[1],
        center_count=len(centers),
        restoring_rate=0 if initialization.allows_extrapolation else restoring_rate,
        generator=context.weight_init_generator,
    )
    dynamics.signal_axes, dynamics.bounds = context.to_tensor(signal_axes), context.to_tensor(initialization.bounds)
    dynamics.jump_distribution = jumps
    _apply_initialization(dynamics, initialization, context)
    fit_velocity_least_squares(dynamics, centers, targets, initialization, context)
    pretrain_velocity(dynamics, targets, settings.warm_steps, settings.learning_rate, context)
    if settings.loss == "wgan":
        train_wgan(dynamics, segmentation, settings, context)
    else:
        _minimize_transport_loss(dynamics, initialization, targets, settings, context)
    return dynamics


@torch.no_grad()
def _apply_initialization(
    dynamics: AutonomousDynamics, initialization: Initialization, context: TrainingContext
) -> None:
    """Copy σ, the axis RMS, the growth and the switches to `dynamics`, and move it to `context.device`."""
    sigma, segmentation = initialization.noise.sigma, initialization.segmentation
    dynamics.axis_rms = context.to_tensor(segmentation.axis_rms)
    dynamics.growth, dynamics.switches = deepcopy(segmentation.growth), deepcopy(initialization.switches)
    dynamics.to(context.device).sigma.copy_(sigma if sigma.ndim == dynamics.sigma.ndim else sigma.diag())


def _minimize_transport_loss(
    dynamics: AutonomousDynamics,
    initialization: Initialization,
    targets: RegressionTargets,
    settings: TransportSettings,
    context: TrainingContext,
) -> None:
    """Train `dynamics` on `TransportLoss`, anchored to its current coefficients at the states of `targets`."""
    loss = TransportLoss(dynamics, settings, context, initialization, targets.x[:ANCHOR_STATE_COUNT])
    objective = Objective(
        dynamics.parameters(),
        loss.compute_terms,
        settings.descent_rate,
        max_norm=MAX_GRADIENT_NORM,
        learning_rate_multiplier=get_learning_rate_multiplier,
    )
    context.train_stage("transport", settings.total_updates, objective)
