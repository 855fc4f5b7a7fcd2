import logging
import re
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.support import MINIMAL_SETTINGS, assert_unchanged, fit_minimal_model

REDUCED_SETTINGS = {"n_updates": 40}
CHOICE_FIELDS = ["learn_growth", "jumps", "loss", "switches", "full_matrices"]
NUMERIC_FIELDS = [name for name in vars(cs.JumpSettings()) if name not in CHOICE_FIELDS]


def make_time_course(x, time, **obs):
    return ad.AnnData(obs=pd.DataFrame({"time": time, **obs}).rename(index=str), obsm={"X_state": x})


def fit_model(adata, settings=REDUCED_SETTINGS, **options):
    cs.tl.fit_jump_diffusion(adata, "time", "state", settings=settings, progress=False, **options)
    return cs.get.model(adata)


def simulate_states(adata, time, **options):
    return cs.tl.simulate(adata, time, **options).obsm["X_state"]


def test_burst_rate_velocity_and_gap_are_recovered():
    adata = cs.datasets.bursts(rate=0.4, jump=(-4, 4, 0), rng=1)
    assert fit_model(adata).intensity == pytest.approx(0.4, rel=0.2)
    np.testing.assert_allclose(adata.obsm["jump_diffusion_velocity_state"].mean(0), [-1.6, 1.6, 0], atol=0.2)
    progress = simulate_states(adata, 0.5, n_paths=4000) @ [-1 / 8, 1 / 8, 0]
    assert (progress > 0.5).mean() == pytest.approx(1 - np.exp(-0.2), abs=0.04)
    assert (abs(progress - 0.5) < 0.08).mean() < 0.03


def test_pure_diffusion_recovers_sigma_and_has_zero_intensity():
    adata = cs.datasets.bursts(rate=0, diffusion=1)
    model = fit_model(adata)
    np.testing.assert_allclose(model.diffusion(adata.obsm["X_state"]).mean(0), 1, rtol=0.2)
    assert model.intensity == 0
    assert "no jumps" in repr(model)


def test_moving_cells_switch_once_and_leave_gap_empty():
    adata = cs.datasets.switching(600, (0, 1, 2, 3), n_dims=6)
    model, x, is_off = fit_model(adata), adata.obsm["X_state"], adata.obs["state"] == "off"
    assert model.intensity == pytest.approx(0.3 * is_off.mean(), rel=0.2)
    for time in (0.5, 2.5):
        position = simulate_states(adata, time, n_paths=3000)[:, 1] / 7
        assert (position > 0.5).mean() == pytest.approx(1 - np.exp(-0.3 * time), rel=0.2)
        assert (abs(position - 0.5) < 0.15).mean() < 0.025
        assert (position > 1.6).mean() < 0.003
    for rows, jump_velocity in ((is_off, 0.3 * 7), (~is_off, 0)):
        np.testing.assert_allclose(model.velocity(x[rows]).mean(0)[:2], [3, jump_velocity], atol=0.5)
        np.testing.assert_allclose(model.drift(x[rows]).mean(0)[:2], [3, 0], atol=0.5)


@pytest.mark.parametrize("options", [{"intensity": 0.3}, {"switches": False}])
def test_intensity_or_switches_setting_disables_switches(options):
    adata = cs.datasets.switching(300, (0, 1, 2), rate=0.5)
    fit_minimal_model(adata, kind="jump_diffusion", settings=MINIMAL_SETTINGS["jump_diffusion"] | options)
    assert "switches" not in adata.uns["jump_diffusion"]
    assert "switches" in fit_minimal_model(adata, kind="jump_diffusion").uns["jump_diffusion"]


def test_paths_reach_eight_branches_from_one_population():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 800)
    directions = np.column_stack([np.cos(np.arange(8) * np.pi / 4), np.sin(np.arange(8) * np.pi / 4)])
    adata = make_time_course(rng.normal(8 * time[:, None] * directions[rng.integers(8, size=2400)]), time)
    fit_model(adata, None)
    assert (np.linalg.norm(simulate_states(adata, 2)[:, None] - 16 * directions, axis=2).min(1) < 3).mean() > 0.88


@pytest.mark.parametrize("sigma", [0.1, 0.7])
def test_fate_retention_at_bifurcation_matches_true_noise_level(sigma):
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2, 3], 800)
    x = rng.normal(0, 0.25, (3200, 2))
    initial_side = x[:, 1] > 0
    for step_time in np.arange(0, 3, 0.02):
        drift = np.column_stack([np.ones(3200), 1.5 * (x[:, 1] - x[:, 1] ** 3)])
        x += (time > step_time)[:, None] * rng.normal(0.02 * drift, sigma * 0.02**0.5)
    fit_model(adata := make_time_course(x, time))
    first, last = (simulate_states(adata, t, divide=False)[:, 1] > 0 for t in (0, 3))
    assert (first == last).mean() == pytest.approx((initial_side == (x[:, 1] > 0))[time == 3].mean(), abs=0.08)


def test_drift_balances_noise_in_stationary_populations():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 400)
    centers = np.outer(rng.choice([-5, 5], 1200), [1, 0])
    adata = make_time_course(centers + (offsets := rng.normal(size=(1200, 2))), time)
    model = fit_model(adata, {"n_updates": 1})
    # The standard normal distribution is stationary under the drift −½σ²x.
    restoring_moment = (model.drift(centers + offsets) * offsets).mean(0)
    np.testing.assert_allclose(restoring_moment, -np.square(model.diffusion(centers + offsets)).mean(0) / 2, rtol=0.2)
    assert (restoring_moment < -0.5).all()
    assert abs(fit_model(adata, {"n_updates": 1, "mixing": 0}).drift(centers + offsets)).mean() < 0.2


def test_restraint_bounds_extrapolation_when_velocity_is_not_constant(make_moving_gaussian):
    adata = make_moving_gaussian(times=(0, 1, 2), velocity=(1.0,), width=0.2)
    adata.obsm["X_state"][600:] += 1
    median_endpoints = []
    for restraint in (1, 0):
        fit_model(adata, {"n_updates": 1, "restraint": restraint})
        median_endpoints.append(np.median(simulate_states(adata, 5)))
    assert median_endpoints[0] < 1.3 * adata.obsm["X_state"].max() < median_endpoints[1]


def test_exponential_jumps_at_fixed_rate_predict_published_system():
    adata = cs.datasets.jump_system()
    assert fit_model(adata, jumps="exponential", intensity=40).intensity == pytest.approx(40)
    x, expected = simulate_states(adata, 0.2, start_time=0.12), cs.datasets.jump_system(5000, [0.2]).obsm["X_state"]
    np.testing.assert_allclose(x.mean(0), expected.mean(0), atol=0.7)
    np.testing.assert_allclose(x.std(0), expected.std(0), rtol=0.25)


def test_full_matrices_recover_correlated_noise():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 1000)
    adata = make_time_course(0.3 * rng.normal(size=(3000, 2)) + np.outer(rng.normal(0, np.sqrt(time)), [1, -1]), time)
    sigma = fit_model(adata, {**REDUCED_SETTINGS, "full_matrices": True}, jumps=None).diffusion([0, 0])
    assert sigma.shape == (2, 2)
    np.testing.assert_allclose(sigma @ sigma.T, [[1, -1], [-1, 1]], atol=0.3)
    np.testing.assert_allclose(np.cov(simulate_states(adata, 2).T), [[2.09, -2], [-2, 2.09]], rtol=0.3)


def test_wgan_training_corrects_zero_initial_velocity(make_moving_gaussian):
    adata = make_moving_gaussian(times=(0, 1, 2), velocity=(1.0,), width=0.2)
    settings = {"wgan_steps": 120, "critic_steps": 2, "n_paths": 256, "width": 32}
    with patch("cellsde._models.jump.training.fit_velocity_least_squares"):
        fit_model(adata, settings, loss="wgan", jumps=None)
    assert simulate_states(adata, 1).mean() == pytest.approx(1, abs=0.2)


def test_periodic_model_keeps_phase_after_first_period():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2, 3], 100)
    corners = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    adata = make_time_course(corners.repeat(100, axis=0) + rng.normal(0, 0.1, (400, 2)), time)
    fit_model(adata, {"n_updates": 60}, period=4)
    for later_time in (4, 5, 7):
        assert np.mean((simulate_states(adata, later_time) @ corners.T).argmax(1) == later_time % 4) > 0.85


def test_periodic_model_preserves_snapshot_moments_after_two_periods():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 100)
    phases = np.column_stack([np.cos(2 * np.pi * time / 3), np.sin(2 * np.pi * time / 3)])
    fit_model(adata := make_time_course(rng.normal(phases, 0.25), time), None, period=3)
    assert simulate_states(adata, 6).std(0) == pytest.approx([0.25, 0.25], rel=0.35)
    assert simulate_states(adata, 6).mean(0) == pytest.approx([1, 0], abs=0.25)


def test_two_branches_are_recovered_and_noise_dimensions_keep_variance():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2, 3], 1500)
    x = rng.normal(size=(6000, 50))
    x[:, 1] += 1.6 * time * rng.choice([-1, 1], 6000)
    fit_model(adata := make_time_course(x, time), {"n_updates": 80})
    last = simulate_states(adata, 3)
    assert abs(last[:, 1]).mean() == pytest.approx(4.8, rel=0.2)
    assert last[:, 2:].std(0).mean() == pytest.approx(1, abs=0.15)


def test_known_growth_prevents_paths_from_changing_cluster():
    rng, sizes = np.random.default_rng(0), [200, 200, 200, 400, 200, 800]
    side, time = np.repeat([0, 1] * 3, sizes), np.repeat([0.0, 0, 1, 1, 2, 2], sizes)
    adata = make_time_course(np.outer(side, [8, 0]) + rng.normal(size=(2000, 2)), time, growth=np.log(2) * side)
    fit_model(adata, growth_key="growth")
    first, last = (simulate_states(adata, t, divide=False)[:, 0] > 4 for t in (0, 2))
    assert (first != last).mean() < 0.05


def test_constant_column_stays_constant_with_eight_cell_snapshot(make_moving_gaussian):
    adata = make_moving_gaussian(times=(0, 1, 4), velocity=(1.0, 0), n=500, width=0.2)[492:].copy()
    adata.obsm["X_state"][:, 1] = 7
    fit_model(adata)
    np.testing.assert_array_equal(simulate_states(adata, 6)[:, 1], 7)
    assert simulate_states(adata, 6)[:, 0].mean() == pytest.approx(6, rel=0.15)


def test_ou_fit_recovers_drift_and_diffusion():
    rng, time = np.random.default_rng(0), np.repeat([0, 0.5, 1, 2], 1000)[:, None]
    decay = np.exp(-time * [1, 0.5])
    deviation = np.sqrt(0.2**2 * decay**2 + (1 - decay**2) / [2, 1])
    adata = make_time_course(rng.normal([3, -3] * decay, deviation), time[:, 0])
    cs.tl.fit_ou(adata, "time", "state", progress=False)
    model, x = cs.get.model(adata), adata.obsm["X_state"]
    assert np.linalg.norm(model.drift(x) + x * [1, 0.5], axis=1).mean() < 0.25
    np.testing.assert_allclose(model.diffusion([0, 0]), 1, rtol=0.15)
    assert model.intensity == 0


def test_arguments_are_merged_with_settings(make_moving_gaussian):
    settings = cs.JumpSettings(**MINIMAL_SETTINGS["jump_diffusion"], intensity=2)
    adata = fit_minimal_model(make_moving_gaussian(), kind="jump_diffusion", settings=settings, jumps="exponential")
    assert cs.get.model(adata).intensity == pytest.approx(2)
    assert '"jump_law": "exponential"' in adata.uns["jump_diffusion"]["dynamics"]["constants"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jumps": "cauchy"}, "`jumps` must be one of"),
        ({"loss": "w2"}, "`loss` must be one of"),
        ({"intensity": 0}, "`intensity` must be above 0"),
        ({"intensity": 1e9}, "per unit of the time column"),
        ({"intensity": 1, "jumps": None}, "`jumps` is None"),
        ({"period": 4}, "already span 4"),
        ({"period": np.nan}, "`period` must be a finite"),
        ({"settings": {"full_matrices": True}}, "at most 30 dimensions"),
        *(({"settings": {name: -1}}, f"`{name}` must be") for name in NUMERIC_FIELDS),
    ],
)
def test_fit_jump_diffusion_rejects_invalid_arguments(make_moving_gaussian, options, message):
    adata = make_moving_gaussian(velocity=np.ones(31), n=5)
    with assert_unchanged(adata), pytest.raises(ValueError, match=message):
        cs.tl.fit_jump_diffusion(adata, "time", "state", **options)


@pytest.mark.parametrize("loss", ["transport", "wgan"])
def test_diverging_fit_raises_floating_point_error(loss):
    adata = cs.datasets.bursts(100)
    settings = MINIMAL_SETTINGS["jump_diffusion"] | {"wgan_steps": 10, "learning_rate": 1e30}
    with assert_unchanged(adata), pytest.raises(FloatingPointError, match=r"diverged.*1e\+30.*'learning_rate': 0\.012"):
        fit_model(adata, settings, loss=loss)


def test_argument_at_default_value_overrides_settings():
    settings = MINIMAL_SETTINGS["jump_diffusion"] | {"jumps": None, "loss": "wgan", "wgan_steps": 2}
    results = []
    for arguments in ({}, {"jumps": "gaussian", "loss": "transport"}):
        adata = fit_minimal_model(cs.datasets.bursts(200), kind="jump_diffusion", settings=settings, **arguments)
        model = cs.get.model(adata)
        results.append((model.intensity > 0, model.history["stage"].iloc[-1]))
    assert results == [(False, "wgan"), (True, "transport")]


def test_periodic_fit_infers_no_growth_from_sampling_noise():
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 100)
    is_upper = rng.random(300) < np.repeat([0.3, 0.7, 0.5], 100)
    adata = make_time_course(rng.normal(np.column_stack([3 * time, 6 * is_upper]), 0.3), time)
    assert not fit_minimal_model(adata, kind="jump_diffusion", period=3).obs["jump_diffusion_growth"].any()


@pytest.mark.parametrize(("name", "value"), [("intensity", np.ones(2)), *((name, -1) for name in CHOICE_FIELDS)])
def test_setting_of_wrong_type_raises_type_error(make_moving_gaussian, name, value):
    adata = make_moving_gaussian(n=5)
    with assert_unchanged(adata), pytest.raises(TypeError, match=f"`{name}` must be"):
        cs.tl.fit_jump_diffusion(adata, "time", "state", settings={name: value})


@pytest.mark.parametrize(
    ("dataset_name", "dataset_options", "message"),
    [
        ("bursts", {"rate": 0.4}, r"from constant noise, with 0\.[34]\d* jumps"),
        ("bursts", {"rate": 0, "diffusion": 1}, "from constant noise, with 0 jumps"),
        ("switching", {}, "from the coupling, with switches"),
        ("switching", {"rate": 0, "n_dims": 3, "branching": True}, "from the coupling, without switches"),
    ],
)
def test_selected_initialization_is_logged(caplog, dataset_name, dataset_options, message):
    adata = getattr(cs.datasets, dataset_name)(**dataset_options)
    with caplog.at_level(logging.INFO, "cellsde"):
        fit_minimal_model(adata, kind="jump_diffusion")
    (record,) = (record for record in caplog.records if record.name == "cellsde._models.jump.initialization")
    assert record.levelno == logging.INFO
    assert re.search(message, record.getMessage())
