"""The model registry. Dynamics and trainers are imported on first use, so that input validation needs no torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse

from .fbsde.settings import FBSDE_SCHEMA, FBSDESettings, validate_fbsde_memory
from .jump.settings import (
    JUMP_DIFFUSION_SCHEMA,
    ORNSTEIN_UHLENBECK_SCHEMA,
    JumpSettings,
    OUSettings,
    validate_jump_settings,
    validate_period,
)
from .settings import Schema, Settings

if TYPE_CHECKING:
    from cellsde._coupling.coupling import Coupling
    from cellsde._numerics.training import TrainingContext
    from cellsde._sde.dynamics import Dynamics

#: Fits a model with the settings `S`, and returns its dynamics and the model times at which simulations step.
type Trainer[S] = Callable[[NormalizedTimeCourse, Coupling, S, TrainingContext], tuple[Dynamics, np.ndarray]]


class ModelSpec[S: Settings](NamedTuple):
    """The registry entry of a model with the settings class `S`."""

    title: str
    settings: type[S]
    schema: Schema
    load_dynamics: Callable[[], type[Dynamics]]
    load_trainer: Callable[[], Trainer[S]]
    #: Raises `ValueError` for observations that cannot be fitted with the settings.
    validate_observations: Callable[[S, Observations], None] | None = None
    uses_velocity: bool = False  #: Whether the trainer reads measured velocities.


def _load_fbsde_dynamics() -> type[Dynamics]:
    from .fbsde.dynamics import FBSDE

    return FBSDE


def _load_fbsde_trainer() -> Trainer[FBSDESettings]:
    from .fbsde.training import train_fbsde

    return train_fbsde


def _load_jump_dynamics() -> type[Dynamics]:
    from .jump.dynamics import JumpDiffusion

    return JumpDiffusion


def _load_jump_trainer() -> Trainer[JumpSettings]:
    from .jump.training import train_jump_diffusion

    return train_jump_diffusion


def _load_ou_dynamics() -> type[Dynamics]:
    from .jump.dynamics import OrnsteinUhlenbeck

    return OrnsteinUhlenbeck


def _load_ou_trainer() -> Trainer[OUSettings]:
    from .jump.training import train_ou

    return train_ou


MODEL_REGISTRY: dict[str, ModelSpec[Any]] = {
    "fbsde": ModelSpec[FBSDESettings](
        "FBSDE",
        FBSDESettings,
        FBSDE_SCHEMA,
        _load_fbsde_dynamics,
        _load_fbsde_trainer,
        validate_fbsde_memory,
        uses_velocity=True,
    ),
    "jump_diffusion": ModelSpec[JumpSettings](
        "Jump diffusion",
        JumpSettings,
        JUMP_DIFFUSION_SCHEMA,
        _load_jump_dynamics,
        _load_jump_trainer,
        validate_jump_settings,
    ),
    "ou": ModelSpec[OUSettings](
        "Ornstein–Uhlenbeck process",
        OUSettings,
        ORNSTEIN_UHLENBECK_SCHEMA,
        _load_ou_dynamics,
        _load_ou_trainer,
        validate_period,
    ),
}
