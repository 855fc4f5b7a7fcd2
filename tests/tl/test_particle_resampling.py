"""Birth and death of paths, on two stationary clusters of which the right one doubles per unit of time."""

import joblib
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._adata.results.simulations import read_simulation_layout
from tests.analytic import make_snapshots, store_analytic_model

TIMES = np.linspace(0, 3, 13)


@pytest.fixture(scope="module")
def clusters():
    time, is_right = np.repeat([0.0, 1, 3], 200), np.tile([False, True], 300)
    adata = make_snapshots(np.random.default_rng(0).normal(size=(600, 2)) + np.outer(is_right, [40, 0]), time)
    adata.obs["rate"], adata.obs["right"] = np.log(2) * is_right, is_right
    return store_analytic_model(adata, growth_key="rate", sigma=0.1)


@pytest.fixture(scope="module")
def simulation(clusters):
    return cs.tl.simulate(clusters, TIMES, n_paths=5000)


def test_resampled_paths_are_equally_weighted_sample_at_each_time(simulation):
    by_time = simulation.obs.assign(right=simulation.X[:, 0] > 20).groupby("time")
    assert (by_time.size() == 5000).all()
    assert (by_time["weight"].nunique() == 1).all()
    np.testing.assert_allclose(by_time["right"].mean(), 2**TIMES / (1 + 2**TIMES), atol=0.005)
    np.testing.assert_allclose(by_time["weight"].first(), (1 + 2**TIMES) / 2, rtol=0.01)


def test_ancestral_paths_are_continuous_and_start_at_origin_cell(clusters, simulation):
    rows = read_simulation_layout(simulation).rows
    assert rows.shape == (5000, len(TIMES))
    assert abs(np.diff(simulation.X[rows], axis=1)).max() < 6 * 0.1 * 0.25**0.5
    np.testing.assert_allclose(simulation.X[rows[:, 0]], clusters[simulation.obs["origin"].to_numpy()[rows[:, -1]]].X)
    assert simulation.obs["path"].is_monotonic_increasing
    is_born_later = simulation.obs.groupby("path")["time"].transform("min") > 0
    np.testing.assert_array_equal(simulation.obs["parent"] >= 0, is_born_later)


def test_time_subset_preserves_ancestral_paths(simulation):
    subset = simulation[simulation.obs["time"].isin(TIMES[::4])]
    row_names = [result.obs_names.to_numpy()[read_simulation_layout(result).rows] for result in (simulation, subset)]
    np.testing.assert_array_equal(row_names[0][:, ::4], row_names[1])


def test_path_weights_equal_descendant_counts_without_resampling(clusters):
    simulation = cs.tl.simulate(clusters, [1, 3], n_paths=200, divide=False)
    assert simulation.obs["path"].tolist() == np.arange(200).repeat(2).tolist()
    np.testing.assert_allclose(
        simulation.obs["weight"], 2 ** (simulation.obs["time"] * (simulation.X[:, 0] > 20)), rtol=1e-5
    )


def test_paths_are_resampled_within_each_start_time(clusters):
    simulation = cs.tl.simulate(clusters, 3, start=clusters.obs["time"] < 3, n_paths=800)
    by_start = simulation.obs.groupby(clusters.obs["time"][simulation.obs["origin"]].to_numpy())["weight"]
    assert by_start.size().tolist() == [400, 400]
    np.testing.assert_allclose(by_start.first(), [4.5, 2.5], rtol=0.02)


def test_resampling_is_independent_of_n_jobs(clusters, simulation):
    with joblib.parallel_config(backend="threading"):
        pd.testing.assert_frame_equal(cs.tl.simulate(clusters, TIMES, n_paths=5000, n_jobs=2).obs, simulation.obs)


def test_cluster_paths_assigns_terminated_and_newborn_paths(simulation):
    cs.tl.cluster_paths(simulation := simulation.copy(), 2)
    np.testing.assert_array_equal(simulation.obs["cluster"] == "0", simulation.X[:, 0] > 20)


def test_fit_writes_growth_rate_of_each_cell(clusters):
    cells = clusters.obs.query("time < 3")  # Cells of the last snapshot inherit their ancestors' rates.
    np.testing.assert_allclose(cells["exact_growth"], cells["rate"], atol=1e-6)
