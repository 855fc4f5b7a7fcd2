"""Autograd derivatives of every fitted model, against central finite differences."""

import warnings
from functools import cache

import anndata as ad
import numpy as np
import pytest
import torch

import cellsde as cs
from cellsde._adata.store.entries import load_fit
from cellsde._analysis.action import OnsagerMachlupAction

# High learning rates make the networks a large part of each drift.
FBSDE_SETTINGS = {"width": 8, "n_euler_steps": 12, "n_updates": 5, "learning_rate": 0.05, "anchor": 0}
JUMP_SETTINGS = {"width": 8, "depth": 2, "warm_steps": 20, "n_updates": 5, "learning_rate": 0.02}
FIT_ARGUMENTS = {
    "fbsde": (cs.tl.fit_fbsde, {"settings": FBSDE_SETTINGS, "growth_key": "growth"}),
    "fbsde_forward_only": (cs.tl.fit_fbsde, {"settings": FBSDE_SETTINGS | {"backward": False}}),
    "fbsde_separate_networks": (cs.tl.fit_fbsde, {"settings": FBSDE_SETTINGS | {"shared": False}}),
    "fbsde_without_warm_start": (cs.tl.fit_fbsde, {"settings": FBSDE_SETTINGS | {"warm_start": False}}),
    "bursts": (cs.tl.fit_jump_diffusion, {"settings": JUMP_SETTINGS, "intensity": 0.8}),
    "switches": (cs.tl.fit_jump_diffusion, {"settings": JUMP_SETTINGS}),
    "ou": (cs.tl.fit_ou, {"settings": {"warm_steps": 20, "n_updates": 5}}),
}
REVERSIBLE_MODELS = ["fbsde", "fbsde_separate_networks", "fbsde_without_warm_start"]
#: The time at which derivatives are compared, and the step of the finite differences, in the user's units.
TIME, STEP = 1.4, 2e-3


@cache
def fit_model(name):
    """Fit cells that translate along axis 0, branch along axis 1 and switch along axis 2. Axis 3 is constant."""
    rng = np.random.default_rng(0)
    time, branch = np.repeat([0.0, 1.0, 2.5], 150), np.tile([1, -1, -1], 150)
    has_switched = rng.exponential(2, len(time)) < time
    x = np.column_stack([time, 0.8 * branch * time, 3 * has_switched]) + rng.normal(0, 0.3, (len(time), 3))
    adata = ad.AnnData(np.column_stack([x, np.full(len(x), 2.0)]), {"time": time, "growth": 0.3 * np.tanh(x[:, 1])})
    fit_function, options = FIT_ARGUMENTS[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.FitWarning)
        fit_function(adata, "time", "X", progress=False, **options)
    return adata


def select_states(adata):
    return adata.X[150::10]


def compute_finite_differences(function, x):
    """Return the Jacobians of `function` at the rows of `x`, with shape (cells, outputs, dimensions)."""
    return np.stack([function(x + step) - function(x - step) for step in STEP * np.eye(x.shape[1])], -1) / (2 * STEP)


def assert_jacobians_close(actual, expected):
    # Coefficients of order 1 have float32 errors of a few 1e-6, which the division by `2 * STEP` raises to about 1e-3.
    # The relative tolerance covers the truncation error where the responsibilities of two components cross.
    assert abs(expected).max() > 0.05
    np.testing.assert_allclose(actual, expected, rtol=5e-3, atol=3e-3)


def test_fits_contain_both_jump_types():
    bursts, switches = (load_fit(fit_model(name), None).process.dynamics for name in ("bursts", "switches"))
    assert bursts.jumps is not None
    assert switches.switches is not None


@pytest.mark.parametrize(
    ("name", "backward"), [(name, False) for name in FIT_ARGUMENTS] + [(name, True) for name in REVERSIBLE_MODELS]
)
def test_drift_gradient_matches_finite_differences(name, backward):
    adata = fit_model(name)
    process, x = load_fit(adata, None).process, select_states(adata)
    units = process.units
    t = torch.full((1, 1), float(units.to_model_time(TIME)))
    jacobians = torch.autograd.functional.jacobian(
        lambda states: process.dynamics.compute_coefficients(states, t, backward=backward).drift.sum(0),
        torch.tensor(units.to_model_state(x)),
    )
    expected = compute_finite_differences(lambda states: cs.get.model(adata).drift(states, TIME, backward=backward), x)
    assert_jacobians_close(jacobians.transpose(0, 1) / units.duration, expected)


@pytest.mark.parametrize("name", FIT_ARGUMENTS)
def test_compute_jacobian_matches_finite_differences(name):
    model, x = cs.get.model(fit_model(name)), select_states(fit_model(name))
    # The finite difference of a piecewise constant switching rate is undefined across a boundary between landmarks.
    expected = compute_finite_differences(lambda states: model.velocity(states, TIME), x)
    is_continuous = abs(expected).max((1, 2)) < 0.1 / STEP
    assert is_continuous.mean() > 0.8
    assert_jacobians_close(model.compute_jacobian(x, TIME)[is_continuous], expected[is_continuous])


def test_compute_jacobian_accepts_one_state_or_one_time_per_state():
    model, x = cs.get.model(fit_model("fbsde")), select_states(fit_model("fbsde"))[:3]
    times = [2.0, 0.3, TIME]
    expected = [model.compute_jacobian(state, time) for state, time in zip(x, times, strict=True)]
    assert expected[0].shape == (4, 4)
    with torch.inference_mode():
        np.testing.assert_allclose(model.compute_jacobian(x, times), expected, atol=1e-4)


@pytest.mark.parametrize("method", ["drift", "diffusion", "velocity", "compute_jacobian", "growth_rate"])
@pytest.mark.parametrize("condition", ["treated", 0])
def test_model_fitted_without_conditions_rejects_condition(method, condition):
    with pytest.raises(ValueError, match=f"`condition` is {condition!r}.* without conditions"):
        getattr(cs.get.model(fit_model("ou")), method)(np.zeros(4), TIME, condition=condition)


@pytest.mark.parametrize("name", ["fbsde", "bursts", "switches", "ou"])
def test_action_gradient_matches_finite_differences(name):
    process = load_fit(fit_model(name), None).process
    action = OnsagerMachlupAction(process, np.linspace(0, 2.5, 7), np.eye(4))
    path = process.units.to_model_state(np.linspace([0, 0, 0, 2], [2.5, -2, 0.2, 2], 7)).astype(np.float64)
    gradient = action(path[None]).gradient[0]
    assert np.isfinite(gradient).all()
    for direction in np.random.default_rng(0).normal(size=(3, 7, 4)) * [1, 1, 1, 0]:
        after, before = (action((path + step * direction)[None]).cost.item() for step in (1e-3, -1e-3))
        assert (gradient * direction).sum() == pytest.approx((after - before) / 2e-3, rel=5e-3, abs=5e-3)


def test_most_probable_path_of_gaussian_bridge_is_linear():
    """A Schrödinger bridge conditioned on both endpoints is a Brownian bridge, whose mode has constant velocity."""
    standard = np.random.default_rng(0).normal(size=(1000, 2))
    adata = ad.AnnData(np.vstack([standard * [1, 2], standard * [2, 1]]), {"time": np.repeat([0.0, 1.0], 1000)})
    settings = {"n_updates": 0, "mixing": 0, "curved": False}
    cs.tl.fit_fbsde(adata, "time", "X", learn_growth=False, settings=settings, progress=False)
    start, end = np.array([-1.0, 1.5]), np.array([1.5, -1.0])
    path = cs.tl.most_probable_path(adata, start, end, n_steps=60)
    np.testing.assert_allclose(path.obsm["X"], np.linspace(start, end, 61), atol=1e-3)
