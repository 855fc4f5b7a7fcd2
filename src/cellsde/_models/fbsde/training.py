"""Training of the FBSDE: the initialization, followed by Algorithm 1."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cellsde._coupling.coupling import Coupling
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.sampling import sample_indices
from cellsde._numerics.training import Objective, TrainingContext

from .dynamics import FBSDE
from .initialization import compute_snapshot_std, initialize_fbsde
from .losses import compute_cosine_loss
from .rollouts import RolloutLoss
from .settings import FBSDESettings, scale_settings_to_data

#: The number of cells whose measured velocities are sampled for training, and the number per update.
VELOCITY_CELL_COUNT, VELOCITY_BATCH_SIZE = 8192, 128


def train_fbsde(
    time_course: NormalizedTimeCourse, coupling: Coupling, settings: FBSDESettings, context: TrainingContext
) -> tuple[FBSDE, np.ndarray]:
    """Return the fitted dynamics, and the ascending model times at which simulations step."""
    times = time_course.times
    settings = scale_settings_to_data(settings, len(times) - 1, time_course.dimension_count)
    steps_per_interval = settings.n_euler_steps // (len(times) - 1)
    nodes = np.linspace(times[:-1], times[1:], steps_per_interval + 1, axis=1)
    snapshot_std = compute_snapshot_std(time_course)
    dynamics = initialize_fbsde(time_course, coupling, nodes, snapshot_std, settings, context)
    if settings.n_updates:
        rollout_loss = RolloutLoss(dynamics, time_course, context.to_tensor(snapshot_std), settings, context)
        compute_velocity_terms = _build_velocity_loss(time_course, dynamics, settings.velocity, context)
        objective = Objective(
            dynamics.parameters(),
            lambda _: rollout_loss.compute_terms() | compute_velocity_terms(),
            settings.learning_rate,
            max_norm=1,
        )
        context.train_stage("algorithm 1", settings.n_updates, objective)
    return dynamics, np.unique(nodes)


def _build_velocity_loss(
    time_course: NormalizedTimeCourse, dynamics: FBSDE, weight: float, context: TrainingContext
) -> Callable[[], dict[str, Tensor]]:
    """Return a function that computes the weighted cosine loss on a new batch, or no term without velocities."""
    if time_course.velocities is None or not weight:
        return dict
    cells_per_snapshot, blocks = max(64, VELOCITY_CELL_COUNT // len(time_course.times)), []
    snapshots = zip(time_course.times, time_course.cells, time_course.velocities, time_course.weights, strict=True)
    for time, cells, velocities, cell_weights in snapshots:
        rows = sample_indices(cell_weights, cells_per_snapshot, context.rng)
        blocks.append(np.column_stack([cells[rows], velocities[rows], np.full(len(rows), time)]))
    table = context.to_tensor(np.concatenate(blocks))

    def compute_terms() -> dict[str, Tensor]:
        rows = torch.randint(len(table), (VELOCITY_BATCH_SIZE,), generator=context.generator, device=context.device)
        x, measured, t = table[rows].split(time_course.dimension_count, 1)
        return {"velocity": weight * compute_cosine_loss(dynamics.compute_velocity(x, t), measured)}

    return compute_terms
