"""A model built by the steps in the contributor guide: linear relaxation to an equilibrium, with constant noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from cellsde._checks import require_count
from cellsde._coupling.landmarks import build_landmark_growth
from cellsde._models.registry import ModelSpec
from cellsde._models.settings import Schema, Settings
from cellsde._numerics.training import Objective
from cellsde._sde.dynamics import Coefficients, Dynamics
from cellsde._sde.solver import integrate_euler_maruyama
from cellsde.tl._fit import fit_and_store_model


@dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    kind = "toy"
    n_updates: int = 100

    def __post_init__(self):
        super().__post_init__()
        require_count("n_updates", self.n_updates)


class ToyDynamics(Dynamics):
    autonomous = True

    def __init__(self, *, dimension_count, decay_rate=2.0):
        super().__init__(dimension_count=dimension_count, decay_rate=decay_rate)
        self.decay_rate = decay_rate
        self.equilibrium = nn.Parameter(torch.zeros(dimension_count))
        self.sigma = nn.Parameter(torch.ones(dimension_count))

    def compute_coefficients(self, x, t, condition=None, *, backward=False):
        return Coefficients(self.compute_velocity(x, t, condition), self.sigma.abs())

    def compute_velocity(self, x, t, condition=None):
        return self.decay_rate * (self.equilibrium - x)


def train_toy(time_course, coupling, settings, context):
    dynamics = ToyDynamics(dimension_count=time_course.dimension_count).to(context.device)
    dynamics.growth = build_landmark_growth(coupling, time_course.times)
    grid = np.union1d(np.linspace(0, 1, 21), time_course.times)
    source, target = (context.to_tensor(time_course.sample_cells(index, 256, context.rng)) for index in (0, -1))

    def compute_terms(step):
        times = context.to_tensor(grid)[:, None, None]
        *_, last_step = integrate_euler_maruyama(dynamics.compute_coefficients, source, times, context.generator)
        simulated_moments, observed_moments = (torch.stack(torch.std_mean(x, 0)) for x in (last_step.x, target))
        return {"moments": (simulated_moments - observed_moments).square().sum()}

    context.train_stage("moments", settings.n_updates, Objective(dynamics.parameters(), compute_terms, 0.1))
    return dynamics, grid


TOY_SCHEMA = Schema(
    constants={"n_dimensions": "dimension_count", "decay_rate": "decay_rate"},
    arrays={"equilibrium": "equilibrium", "sigma": "sigma"},
)
TOY_SPEC = ModelSpec("Toy", ToySettings, TOY_SCHEMA, lambda: ToyDynamics, lambda: train_toy)


def fit_toy(adata, time_key, basis=None, *, settings=None, **options):
    fit_and_store_model(adata, time_key, basis, ToySettings.from_argument(settings), key_added="toy", **options)
