"""Simulated paths under a known lineage, for Brownian motion that ignores it, so that many paths are rejected."""

from pathlib import Path
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import cellsde as cs
from cellsde._adata.results.simulations import read_simulation_layout
from cellsde._sde.conditioning import CANDIDATE_COUNTS
from cellsde._sde.process import Process
from cellsde.tl._fit import fit_and_store_model
from tests.analytic import (  # noqa: F401
    MEAN_EXPRESSION,
    AnalyticSettings,
    exact_models,
    make_brownian_time_course,
    make_snapshots,
)

TERMINAL_SIDES = {"left": [], "right": []}


def store_model(adata, lineage, *, growth_key=None, **settings):
    """Return a copy of `adata` with an analytic model, and `lineage` for `obs["side"]` unless that is `None`."""
    options = {"key_added": "exact", "device": "cpu", "progress": False, "copy": True, "growth_key": growth_key}
    if lineage is not None:
        options |= {"lineage_key": "side", "lineage": lineage}
    with patch("warnings.warn"):
        return fit_and_store_model(adata, "time", "X", AnalyticSettings(learn_growth=False, **settings), **options)


def get_states(sim):
    return sim.obsm[sim.uns["simulation"]["basis"]]


def get_origin_sides(adata, sim):
    return adata.obs["side"].loc[sim.obs["origin"].astype(str)].to_numpy()


def find_nearest_labels(adata, sim, time, key="side"):
    """Return the label of the cell at `time` that is nearest to each row of `sim`."""
    snapshot = adata[adata.obs["time"] == time]
    return snapshot.obs[key].to_numpy()[cdist(get_states(sim), snapshot.X).argmin(1)]


@pytest.fixture(scope="module")
def constrained(exact_models):  # noqa: F811
    """A reversible model with growth, in which neither side can become the other."""
    adata = make_brownian_time_course(300)
    adata.obs["growth"] = 0.5 * np.tanh(adata.X[:, 1] - MEAN_EXPRESSION)
    return store_model(adata, TERMINAL_SIDES, growth_key="growth", reversible=True)


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize("start_time", [0, 1, 3])
def test_paths_are_nearest_to_permitted_cells_at_every_snapshot(constrained, start_time, divide):
    times = [0, 0.5, 1, 2, 3]
    sim = cs.tl.simulate(constrained, times, start_time=start_time, n_paths=300, divide=divide, obs_keys="side")
    assert sim.obs["time"].value_counts().to_dict() == dict.fromkeys(times, 300)
    assert (sim.obs["side"].to_numpy() == get_origin_sides(constrained, sim)).all()
    for time in (0, 1, 3):
        rows = sim[sim.obs["time"] == time]
        # A path outside the support of the snapshot has no group.
        assert (find_nearest_labels(constrained, rows, time) != get_origin_sides(constrained, rows)).mean() < 0.01


@pytest.mark.parametrize("divide", [False, True])
def test_conditioning_keeps_genealogy_weights_and_continuity(constrained, divide):
    times = np.linspace(0, 3, 31)
    sim = cs.tl.simulate(constrained, times, n_paths=200, divide=divide)
    with patch("cellsde.tl._simulate.condition_on_lineage", return_value=None):
        unconditioned = cs.tl.simulate(constrained, times, n_paths=200, divide=divide)
    pd.testing.assert_frame_equal(sim.obs.drop(columns="lineage_shift"), unconditioned.obs)
    assert (sim.obs["parent"] >= 0).any() == divide
    final = unconditioned[unconditioned.obs["time"] == 3]
    assert (find_nearest_labels(constrained, final, 3) != get_origin_sides(constrained, final)).mean() > 0.2
    # Brownian increments have the SD √0.1. Among 12,000 of them, one beyond 6 SD has a probability of 2e-5.
    increments = np.diff(get_states(sim)[read_simulation_layout(sim).rows], axis=1)
    assert np.abs(increments).max() < 6 * 0.1**0.5
    assert increments.std() == pytest.approx(0.1**0.5, rel=0.05)


def test_accepted_paths_follow_the_conditional_distribution():
    """From the boundary between the sides, the conditioned position at time 1 is half-normal."""
    adata = make_brownian_time_course(2000, (0.0, 1.0))
    adata.X[0], adata.obs.loc["cell0", "side"] = MEAN_EXPRESSION, "right"
    sim = cs.tl.simulate(store_model(adata, TERMINAL_SIDES), 1, start=["cell0"], n_paths=4000)
    assert not sim.obs["lineage_shift"].any()
    # The standard error is 0.01, and the boundary is resolved to about 0.05.
    assert (get_states(sim)[:, 0] - MEAN_EXPRESSION).mean() == pytest.approx((2 / np.pi) ** 0.5, abs=0.05)


@pytest.mark.parametrize(("source", "target"), [(0, 3), (3, 0)])
def test_simulated_fractions_match_transitions(constrained, source, target):
    adata = constrained.copy()
    is_upper = adata.X[:, 1] > MEAN_EXPRESSION
    adata.obs["quadrant"] = adata.obs["side"].astype(str) + np.where(is_upper, "_upper", "_lower")
    table = cs.get.transitions(adata, "quadrant", source, target, n_paths=30_000).drop(columns="unassigned")
    sim = cs.tl.simulate(adata, target, start_time=source, n_paths=30_000)
    origins = adata.obs["quadrant"].loc[sim.obs["origin"].astype(str)].to_numpy()
    fractions = pd.crosstab(origins, find_nearest_labels(adata, sim, target, "quadrant"), normalize="index")
    np.testing.assert_allclose(fractions, table, atol=0.05)


def test_conditioned_paths_depend_only_on_seed(constrained):
    first, repeated, other = (
        get_states(cs.tl.simulate(constrained, [1, 3], n_paths=100, **options))
        for options in ({}, {"n_jobs": 1}, {"rng": 1})
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_coordinates_and_unlisted_groups_are_unconstrained():
    adata = make_brownian_time_course(200)
    unconstrained, left_terminal = store_model(adata, None), store_model(adata, {"left": []})
    is_right = ((adata.obs["side"] == "right") & (adata.obs["time"] == 0)).to_numpy()
    for start in (adata.X[:20], is_right):
        expected, actual = (cs.tl.simulate(each, 3, start=start) for each in (unconstrained, left_terminal))
        np.testing.assert_array_equal(get_states(actual), get_states(expected))
        assert "lineage_shift" not in expected.obs


@pytest.mark.parametrize(("left_center", "expected_center"), [([-10, 10], [-10, 10]), (None, [0, 0])])
def test_path_without_accepted_candidate_is_shifted_at_bounded_cost(left_center, expected_center):
    """The drift carries every `left` cell onto `right` cells. With `left_center=None`, time 1 has no `left` cells."""
    blocks = [(0, "left", [0, 0]), (0, "right", [10, 0]), (1, "right", [0, 10])]
    blocks += [] if left_center is None else [(1, "left", left_center)]
    time, side, center = (np.repeat(column, 100, axis=0) for column in zip(*blocks, strict=True))
    adata = make_snapshots(np.random.default_rng(0).normal(center, 0.3), time)
    adata.obs["side"] = pd.Categorical(side)
    adata = store_model(adata, {"left": []}, drift="wind", sigma=0.01)
    start = adata.obs_names[:100][np.linalg.norm(adata.X[:100], axis=1) < 0.4]
    with patch.object(Process, "simulate_paths", autospec=True, side_effect=Process.simulate_paths) as simulate_paths:
        sim = cs.tl.simulate(adata, [0, 0.5, 1], start=start, n_paths=100, obs_keys="side")
    assert sum(len(call.args[1]) for call in simulate_paths.call_args_list) == 100 * (1 + CANDIDATE_COUNTS[0])
    x, shifts = get_states(sim).reshape(100, 3, 2), sim.obs["lineage_shift"].to_numpy().reshape(100, 3)
    assert np.abs(x[:, 2] - expected_center).max() < 1.5
    np.testing.assert_allclose(x[:, 1], (x[:, 0] + x[:, 2]) / 2, atol=0.05)
    np.testing.assert_allclose(shifts, np.tile([0, 5, 10], (100, 1)), atol=1.5)
    assert (sim.obs["side"] == "left").all()


def test_removed_cells_warn_and_leave_their_snapshot_unchecked(constrained):
    adata = constrained[constrained.obs["time"] < 3].copy()
    with pytest.warns(UserWarning, match="the check of `lineage` is based"):
        sim = cs.tl.simulate(adata, [1, 3], n_paths=200)
    assert sim.n_obs == 400
    rows = sim[sim.obs["time"] == 1]
    assert (find_nearest_labels(adata, rows, 1) != get_origin_sides(adata, rows)).mean() < 0.01


def test_stored_model_of_format_2_obeys_its_lineage():
    adata = ad.read_h5ad(Path(__file__).parents[1] / "stored" / "format_2" / "course.h5ad")
    time = adata.obs["time"].max()
    sim = cs.tl.simulate(adata, time, key="fbsde_lineage")
    snapshot = adata[adata.obs["time"] == time]
    nearest_sides = snapshot.obs["side"].to_numpy()[cdist(get_states(sim), snapshot.obsm["X_state"]).argmin(1)]
    assert (nearest_sides != get_origin_sides(adata, sim)).mean() < 0.01
    assert "lineage_shift" in sim.obs


@pytest.mark.filterwarnings("ignore::cellsde.FitWarning")
@pytest.mark.parametrize("kind", ["jump_diffusion", "ou"])
def test_jump_models_obey_lineage_of_overlapping_groups(kind):
    adata = make_brownian_time_course(100)
    settings = {"n_updates": 5, "warm_steps": 50, "n_paths": 64}
    options = {"lineage_key": "side", "lineage": TERMINAL_SIDES, "settings": settings, "progress": False}
    getattr(cs.tl, f"fit_{kind}")(adata, "time", "X", **options)
    sim = cs.tl.simulate(adata, [1, 2, 3], n_paths=300)
    final = sim[sim.obs["time"] == 3]
    assert (find_nearest_labels(adata, final, 3) != get_origin_sides(adata, final)).mean() < 0.01
    assert (sim.obs["jumps"] >= 0).all()
