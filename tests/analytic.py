"""Time courses whose stored model has analytic coefficients, so that analyses can be compared with closed forms."""

from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch

from cellsde._coupling.landmarks import build_landmark_growth
from cellsde._models.registry import MODEL_REGISTRY, ModelSpec
from cellsde._models.settings import Schema, Settings
from cellsde._sde.dynamics import Coefficients, Dynamics
from cellsde.tl._fit import fit_and_store_model

#: The mean of the Brownian time course. It is large enough for the coordinates to be positive, like expression.
MEAN_EXPRESSION = 8.0
TIMES = (0.0, 1.0, 3.0)


def _compute_double_well_drift(x):
    """Return −∇[(a² − 1)² / 4 + (b − 0.6 (1 − a²))²]. Its curved minimum-energy path has a saddle at (0, 0.6)."""
    a, b = x.unbind(-1)
    residual = b - 0.6 * (1 - a**2)
    return torch.stack([a - a**3 - 2.4 * a * residual, -2 * residual], -1)


DRIFTS = {
    "brownian": lambda x: 0 * x,
    "wind": lambda x: 0 * x + x.new_tensor([0.0, 10.0]),
    "ou": lambda x: -x * x.new_tensor([1.5, 0.5]),
    "double_well": _compute_double_well_drift,
    # Attractors at ±1 and ±3, with a saddle between adjacent ones.
    "four_wells": lambda x: torch.stack([torch.sin(torch.pi * x[..., 0]), -x[..., 1]], -1),
}


class AnalyticDynamics(Dynamics):
    """One of the `DRIFTS` and a constant σ, both defined in the user's units."""

    autonomous = True

    def __init__(self, **config):
        super().__init__(**config)
        self.reversible = config["reversible"]

    def compute_coefficients(self, x, t, condition=None, *, backward=False):
        config = SimpleNamespace(**self.config)
        state, time = x * config.scale + x.new_tensor(config.centre), t * config.duration
        # The backward drift is that of the Brownian time course, whose variance is 1 + t.
        drift = -(state - MEAN_EXPRESSION) / (1 + time) if backward else DRIFTS[config.drift](state)
        sigma = x.new_tensor(config.sigma * config.duration**0.5 / config.scale)
        return Coefficients(drift * config.duration / config.scale, sigma)

    def compute_velocity(self, x, t, condition=None):
        return self.compute_coefficients(x, t, condition).drift


@dataclass(frozen=True, kw_only=True)
class AnalyticSettings(Settings):
    kind = "exact"
    drift: str = "brownian"
    sigma: float = 1.0
    reversible: bool = False


def build_analytic_dynamics(time_course, coupling, settings, context):
    units = time_course.units
    dynamics = AnalyticDynamics(
        drift=settings.drift,
        sigma=settings.sigma,
        reversible=settings.reversible,
        centre=units.centre.tolist(),
        scale=units.scale,
        duration=units.duration,
    )
    dynamics.growth = build_landmark_growth(coupling, time_course.times)
    return dynamics, np.linspace(0, 1, 13)


@pytest.fixture(scope="module", autouse=True)
def exact_models():
    """Register the analytic model for the duration of each test module."""
    schema = Schema({name: name for name in ("drift", "sigma", "reversible", "centre", "scale", "duration")}, {})
    spec = ModelSpec("Exact", AnalyticSettings, schema, lambda: AnalyticDynamics, lambda: build_analytic_dynamics)
    with patch.dict(MODEL_REGISTRY, exact=spec):
        yield


def store_analytic_model(adata, basis="X", *, mask_obs=None, growth_key=None, sample_key=None, **settings):
    """Return a copy of `adata` with an analytic model under the key `exact`. The model need not fit the cells."""
    fields = {"mask_obs": mask_obs, "growth_key": growth_key, "sample_key": sample_key}
    options = {"key_added": "exact", "device": "cpu", "progress": False, "copy": True}
    with patch("warnings.warn"):
        return fit_and_store_model(
            adata, "time", basis, AnalyticSettings(learn_growth=False, **settings), **fields, **options
        )


def make_snapshots(x, time):
    """Return an AnnData with the expression `x` of two genes, `a` and `b`, and `obs["time"]`."""
    obs = pd.DataFrame({"time": time}, index=[f"cell{index}" for index in range(len(x))])
    return ad.AnnData(x, obs, pd.DataFrame(index=["a", "b"]))


def make_brownian_time_course(cell_count=1000, times=TIMES):
    """Return snapshots of Brownian motion with σ = 1 and unit initial variance. `side` thresholds `a` at its mean."""
    time = np.repeat(times, cell_count)
    noise = np.random.default_rng(0).normal(size=(len(time), 2))
    adata = make_snapshots(MEAN_EXPRESSION + np.sqrt(1 + time)[:, None] * noise, time)
    adata.obs["side"] = pd.Categorical(np.where(adata.X[:, 0] > MEAN_EXPRESSION, "right", "left"))
    return adata


def get_centered_position(adata):
    """Return the expression of gene `a` minus `MEAN_EXPRESSION`, with shape (cells,)."""
    return adata.X[:, 0] - MEAN_EXPRESSION
