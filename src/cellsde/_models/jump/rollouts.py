"""Differentiable simulation of several segments in one batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsde._numerics.training import TrainingContext
from cellsde._sde.dynamics import Coefficients
from cellsde._sde.solver import integrate_euler_maruyama

from .dynamics import AutonomousDynamics


class Rollout(NamedTuple):
    """Simulated paths, n for each segment."""

    x: Tensor  #: The final states, with shape (segments, n, d).
    jump_counts: Tensor  #: Shape (segments, n).
    log_weight: Tensor  #: The logarithm of each path's number of descendants, with shape (segments, n).
    scaled_velocities: Tensor  #: Each step's velocity times the segment's duration, with shape (steps, segments, n, d).
    states: Tensor  #: The detached state at the start of each step, with shape (steps, segments, n, d).

    @property
    def weights(self) -> Tensor:
        """Each path's fraction of its segment's descendants, with shape (segments, n)."""
        return self.log_weight.softmax(-1)


def simulate_segments(
    dynamics: AutonomousDynamics,
    initial_states: np.ndarray,
    time_ranges: np.ndarray,
    step_count: int,
    context: TrainingContext,
) -> Rollout:
    """Return the paths from `initial_states`, shape (segments, n, d), over `time_ranges`, shape (segments, 2).

    Each segment takes `step_count` Euler–Maruyama steps (Gao et al., Eq. 4).
    """
    states, velocities = [], []

    def compute_and_record_coefficients(x: Tensor, t: Tensor, condition: Tensor | None) -> Coefficients:
        coefficients = dynamics.compute_velocity_coefficients(x)
        states.append(x.detach())
        velocities.append(coefficients.velocity)
        return dynamics.subtract_jump_velocity(coefficients)

    time_grid = context.to_tensor(np.linspace(time_ranges[:, 0], time_ranges[:, 1], step_count + 1))[..., None, None]
    *_, last_step = integrate_euler_maruyama(
        compute_and_record_coefficients,
        context.to_tensor(initial_states),
        time_grid,
        context.generator,
        jumps=dynamics.jumps,
        switches=dynamics.switches,
        growth=dynamics.growth,
    )
    return Rollout(
        x=last_step.x,
        jump_counts=last_step.jump_count[..., 0],
        log_weight=last_step.log_weight[..., 0],
        scaled_velocities=torch.stack(velocities) * (time_grid[-1] - time_grid[0]),
        states=torch.stack(states),
    )
