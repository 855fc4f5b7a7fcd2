"""The steps from observations to a fitted process that all models have in common."""

import logging
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse

from .registry import MODEL_REGISTRY
from .settings import Settings

if TYPE_CHECKING:
    from cellsde._coupling.coupling import Coupling
    from cellsde._sde.process import Process

logger = logging.getLogger(__name__)


class FitResult(NamedTuple):
    """A fitted process with its training data, their coupling, and the loss history."""

    process: Process
    time_course: NormalizedTimeCourse
    coupling: Coupling
    history: pd.DataFrame


def require_fittable(observations: Observations, settings: Settings) -> None:
    """Raise `ValueError` if the model of `settings` cannot fit `observations`, or would ignore their velocities."""
    spec = MODEL_REGISTRY[settings.kind]
    if observations.velocity is not None and not spec.uses_velocity:
        raise ValueError(
            f"`velocity_key` is set, but the model {settings.kind!r} can't use measured velocities. Omit "
            "`velocity_key`, or choose 'fbsde'."
        )
    if spec.validate_observations is not None:
        spec.validate_observations(settings, observations)


def format_divergence_advice(settings: Settings) -> str:
    """Return the probable cause of a divergent fit with `settings`, and the argument that corrects it."""
    general_advice = (
        "Likely causes are a value in `settings` far from its default, extreme rates in `growth_key`, and outlying "
        "cells, which `mask_obs` can exclude."
    )
    defaults = {field.name: field.default for field in fields(settings)}
    if "learning_rate" not in defaults:
        return general_advice
    learning_rate, default_rate = asdict(settings)["learning_rate"], defaults["learning_rate"]
    if learning_rate > default_rate:
        return (
            f"The likely cause is the `learning_rate` of {learning_rate:g}, which makes the optimizer's steps too "
            f"large. Fit again with the default, `settings={{'learning_rate': {default_rate:g}}}`."
        )
    return f"{general_advice} Otherwise use smaller steps, with `settings={{'learning_rate': {learning_rate / 10:g}}}`."


def fit_process(
    observations: Observations,
    settings: Settings,
    *,
    rng: np.random.Generator,
    device: str = "cpu",
    progress: bool = False,
) -> FitResult:
    """Return the model of `settings`, fitted to `observations`. Divergence raises `FloatingPointError`."""
    require_fittable(observations, settings)
    time_course = NormalizedTimeCourse.from_observations(observations, rng)

    from cellsde._coupling.coupling import couple_snapshots
    from cellsde._numerics.devices import limit_threads
    from cellsde._numerics.training import TrainingContext
    from cellsde._sde.process import Process

    context = TrainingContext(rng, device, progress=progress)
    logger.info("Fitting %r in %d dimensions on %s.", settings.kind, time_course.dimension_count, context.device)
    try:
        with limit_threads():
            coupling = couple_snapshots(
                time_course, rng, learn_growth=settings.learn_growth, growth_price=settings.growth_price
            )
            train_model = MODEL_REGISTRY[settings.kind].load_trainer()
            dynamics, grid = train_model(time_course, coupling, settings, context)
    except FloatingPointError as error:
        raise FloatingPointError(f"The fit diverged. {error} {format_divergence_advice(settings)}") from error
    process = Process(dynamics.cpu().requires_grad_(False), time_course.units, observations.times, grid)
    return FitResult(process, time_course, coupling, context.history)
