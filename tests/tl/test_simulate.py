import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._numerics.distances import compute_energy_distance, compute_mean_pairwise_distance
from tests.support import assert_unchanged, fit_minimal_model


def test_rows_are_paths_at_requested_times(fitted):
    with assert_unchanged(fitted):
        simulation = cs.tl.simulate(fitted, [3, "day 0", 1.5], n_paths=1000, divide=False)
    assert simulation.obs["time"].tolist() == [0.0, 1.5, 3.0] * 1000
    assert simulation.obs["path"].tolist() == np.arange(1000).repeat(3).tolist()
    first = simulation[simulation.obs["time"] == 0]
    assert (first.obs["weight"] == 1).all()
    assert first.obs["origin"].value_counts().to_dict() == dict.fromkeys(fitted.obs_names[fitted.obs["day"] == 0], 2)
    np.testing.assert_array_equal(first.obsm["X_pca"], fitted[first.obs["origin"].to_numpy()].obsm["X_pca"])


def test_time_labels_are_converted_or_rejected(fbsde, make_moving_gaussian):
    assert cs.tl.simulate(fbsde, ["12h", pd.Timedelta(days=2)], n_paths=1).obs["time"].tolist() == [0.5, 2]
    with pytest.raises(ValueError, match="numbers, like the time column"):
        cs.tl.simulate(fbsde, "E2.5")
    with pytest.raises(ValueError, match="numbers, like the time column"):
        cs.tl.simulate(fit_minimal_model(make_moving_gaussian(n=10)), "2h")


@pytest.mark.parametrize(
    ("options", "message"), [({}, "100 of the 500"), ({"start_time": 1, "obs_keys": "day"}, "100 of the 3,000")]
)
def test_simulate_warns_if_required_cells_were_removed(fbsde, options, message):
    with pytest.warns(UserWarning, match=message):
        cs.tl.simulate(fbsde[100:], 2, n_paths=5, **options)


def test_default_times_are_dense_and_include_snapshots(fitted):
    times = cs.tl.simulate(fitted, n_paths=1).obs["time"]
    assert set(fitted.obs["day"]) <= set(times)
    assert 0 < times.diff().min() <= times.diff().max() <= 7 / 50


def test_final_states_match_last_snapshot_labels_and_embedding(fitted):
    fitted.uns["cell_type_colors"] = ["red", "green", "blue", "black"]
    simulation, last = (
        cs.tl.simulate(fitted, 7, obs_keys="cell_type", embeddings="umap"),
        fitted[fitted.obs["day"] == 7],
    )
    type_fractions = [cells.obs["cell_type"].value_counts(normalize=True, sort=False) for cells in (simulation, last)]
    assert (type_fractions[0] - type_fractions[1]).abs().max() < 0.12
    assert list(simulation.uns["cell_type_colors"]) == fitted.uns["cell_type_colors"]
    for key in ("X_pca", "X_umap"):
        assert compute_energy_distance(simulation.obsm[key], last.obsm[key]) < 0.1 * compute_mean_pairwise_distance(
            last.obsm[key]
        )


def test_times_before_start_time_are_simulated_backward(fbsde):
    simulation = cs.tl.simulate(fbsde, [0, 7], start_time=3, n_paths=500)
    for day in (0, 7):
        simulated, observed = (
            simulation.obsm["X_pca"][simulation.obs["time"] == day],
            fbsde.obsm["X_pca"][fbsde.obs["day"] == day],
        )
        assert compute_energy_distance(simulated, observed) < 0.1 * compute_mean_pairwise_distance(observed)


def test_start_as_mask_names_or_coordinates_yields_identical_paths(fitted):
    mask = fitted.obs_names == "cell1200"
    fitted.obs["chosen"], options = mask, {"n_paths": 5, "divide": False}
    starts = [mask, "chosen", "cell1200", ["cell1200"], fitted.obsm["X_pca"][1200]]
    endpoints = [cs.tl.simulate(fitted, 5, start=start, start_time=2, **options).obsm["X_pca"] for start in starts]
    np.testing.assert_array_equal(endpoints, [cs.tl.simulate(fitted, 5, start=mask, **options).obsm["X_pca"]] * 5)
    assert len(np.unique(endpoints[0], axis=0)) == 5


def test_paths_are_determined_by_seed(fitted):
    first_paths, repeated_paths, other_paths = (
        cs.tl.simulate(fitted, 2, n_paths=5, rng=seed).obsm["X_pca"] for seed in (1, 1, 2)
    )
    assert np.array_equal(first_paths, repeated_paths)
    assert not np.array_equal(first_paths, other_paths)


def test_default_start_cells_respect_replicates_and_mask(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1), n=50)
    adata.obs["donor"] = np.tile(np.repeat(["small", "large", "excluded"], [5, 35, 10]), 2)
    fit_minimal_model(adata, sample_key="donor", mask_obs=adata.obs["donor"] != "excluded")
    donors = adata.obs.loc[cs.tl.simulate(adata, 0, n_paths=700).obs["origin"], "donor"]
    assert donors.value_counts().to_dict() == {"small": 350, "large": 350}


def test_only_autonomous_model_extrapolates_and_flags_rows(fbsde, jump_diffusion):
    assert cs.tl.simulate(jump_diffusion, [7, 9], n_paths=1).obs["extrapolated"].tolist() == [False, True]
    with pytest.raises(ValueError, match="contains 9, but the model was fitted from 0 to 7"):
        cs.tl.simulate(fbsde, [7, 9])
    with pytest.raises(ValueError, match=r"doesn't run backward.*fit_fbsde"):
        cs.tl.simulate(jump_diffusion, 1, start_time=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_paths": 0}, "`n_paths`"),
        ({"n_paths": 10**12}, "GB of memory"),
        ({"times": []}, "empty"),
        ({"times": [np.nan]}, "finite"),
        ({"times": "late"}, "must contain times"),
        ({"start_time": 2.5}, "no fitted cells at time 2.5"),
        ({"start": ["cell1", "nobody"]}, "'nobody'"),
        ({"start": [1, 2, 3]}, "15 columns"),
        ({"genes": ["Gata1"]}, "'Gata1'"),
        ({"obs_keys": "leiden"}, "'leiden'"),
        ({"embeddings": ["tsne"]}, "'X_tsne'"),
        ({"n_jobs": 0}, "`n_jobs`"),
    ],
)
def test_simulate_rejects_invalid_arguments(fbsde, options, message):
    with pytest.raises((ValueError, KeyError), match=message):
        cs.tl.simulate(fbsde, **options)


def test_path_clusters_correspond_to_fates(fbsde):
    simulation = cs.tl.simulate(fbsde, n_paths=300, obs_keys="cell_type")
    cs.tl.cluster_paths(simulation, 3)
    assert (simulation.obs.groupby("path")["cluster"].nunique() == 1).all()
    endpoints = simulation.obs[simulation.obs["time"] == 7]
    table = pd.crosstab(endpoints["cluster"], endpoints["cell_type"])
    assert table.max(axis=1).sum() > 0.9 * 300
    assert table.sum(axis=1).is_monotonic_decreasing


def test_model_coefficients_scale_with_state_and_time_units(make_moving_gaussian):
    day_adata, hour_adata = make_moving_gaussian(n=30), make_moving_gaussian(n=30)
    hour_adata.obs["time"] *= 24
    hour_adata.obsm["X_state"] *= 8
    day_model, hour_model = (
        cs.get.model(fit_minimal_model(adata, kind="jump_diffusion")) for adata in (day_adata, hour_adata)
    )
    x = day_adata.obsm["X_state"][::20]
    np.testing.assert_allclose(hour_model.drift(8 * x), day_model.drift(x) * 8 / 24, rtol=1e-3)
    np.testing.assert_allclose(hour_model.diffusion(8 * x), day_model.diffusion(x) * 8 / 24**0.5, rtol=1e-3)
    assert hour_model.intensity == pytest.approx(day_model.intensity / 24, rel=1e-3)
    assert "Jump diffusion in 2 dimensions, 4 times from 0 to 96" in repr(hour_model)
