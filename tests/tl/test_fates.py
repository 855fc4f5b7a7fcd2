import anndata as ad
import numpy as np
import pandas as pd
import pytest
from joblib import parallel_config
from scipy.stats import norm

import cellsde as cs
from tests.analytic import get_centered_position, make_brownian_time_course, make_snapshots, store_analytic_model


@pytest.fixture(scope="module")
def _brownian_model():
    return store_analytic_model(make_brownian_time_course())


@pytest.fixture
def brownian_model(_brownian_model):
    return _brownian_model.copy()


def compute_mean_error(adata, result_key, expected, rows):
    return abs(adata.obsm[result_key]["right"] - expected)[rows].mean()


def compute_fate_probability(adata, end_time, shift=0):
    """Return each cell's probability of being on the right side at `end_time` under Brownian motion."""
    return norm.cdf((get_centered_position(adata) + shift) / np.sqrt((end_time - adata.obs["time"]).clip(1e-12)))


def compute_ancestor_probability(adata, start_time):
    """Return each cell's probability of having been on the right side at `start_time`, for marginal variance 1 + t."""
    variance_ratio = ((1 + start_time) / (1 + adata.obs["time"])).clip(0, 1 - 1e-12)
    return norm.cdf(variance_ratio * get_centered_position(adata) / np.sqrt((1 + start_time) * (1 - variance_ratio)))


def test_brownian_fates_match_closed_form(brownian_model):
    cs.tl.fates(brownian_model, "side")
    fates, time = brownian_model.obsm["exact_fates"], brownian_model.obs["time"]
    assert fates.columns.tolist() == ["left", "right", "unassigned"]
    np.testing.assert_allclose(fates.sum(axis=1), 1)
    np.testing.assert_array_equal(fates["right"][time == 3], brownian_model.obs["side"][time == 3] == "right")
    assert (
        compute_mean_error(brownian_model, "exact_fates", compute_fate_probability(brownian_model, 3), time < 3) < 0.04
    )
    assert fates["unassigned"].mean() < 0.01


@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize("reference_time", [0, 0.5, 1])
def test_ancestors_match_closed_form_before_and_after_reference_time(reversible, reference_time):
    adata = store_analytic_model(make_brownian_time_course(), reversible=reversible)
    cs.tl.ancestors(adata, "side", time=reference_time or None)
    time = adata.obs["time"]
    expected = np.where(
        time > reference_time,
        compute_ancestor_probability(adata, reference_time),
        compute_fate_probability(adata, reference_time),
    )
    assert compute_mean_error(adata, "exact_ancestors", expected, time != reference_time) < (
        0.04 if reversible else 0.07
    )


def test_fates_match_closed_form_after_last_snapshot(brownian_model):
    cs.tl.fates(brownian_model, "side", time=3.5, key_added="later")
    assert (
        compute_mean_error(brownian_model, "later", compute_fate_probability(brownian_model, 3.5), slice(None)) < 0.04
    )


def test_growth_reweights_fates_but_not_ancestors():
    adata = make_brownian_time_course()
    adata.obs["rate"] = 0.2 * get_centered_position(adata)
    adata = store_analytic_model(adata, growth_key="rate", reversible=True)
    cs.tl.fates(adata, "side", n_paths=20_000)
    cs.tl.ancestors(adata, "side", n_paths=20_000)
    time = adata.obs["time"]
    # Weighting Brownian paths by exp(γ ∫ x dt) shifts their mean endpoint by γ T² / 2.
    reweighted = compute_fate_probability(adata, 3, shift=0.2 * (3 - time) ** 2 / 2)
    assert (
        compute_mean_error(adata, "exact_fates", reweighted, time == 0)
        < 0.05
        < 0.1
        < abs(reweighted - compute_fate_probability(adata, 3))[time == 0].mean()
    )
    assert compute_mean_error(adata, "exact_ancestors", compute_ancestor_probability(adata, 0), time > 0) < 0.04


def test_out_of_support_paths_are_unassigned():
    adata = store_analytic_model(make_brownian_time_course(200), drift="wind")
    cs.tl.fates(adata, "side", n_paths=2000)
    assert adata.obsm["exact_fates"]["unassigned"][adata.obs["time"] < 3].mean() > 0.95


def test_masked_cells_receive_fates_without_changing_fitted_cells():
    adata = make_brownian_time_course()
    is_fitted = np.arange(adata.n_obs) % 4 > 0
    adata.obs.loc[~is_fitted, "side"] = np.nan
    adata.obs.loc[~is_fitted & (adata.obs["time"] == 1), "time"] = 2.0
    adata.X[0] = np.nan
    adata = store_analytic_model(adata, mask_obs=is_fitted)
    fitted_subset = adata[is_fitted].copy()
    for dataset in (adata, fitted_subset):
        cs.tl.fates(dataset, "side", n_paths=20_000)
    pd.testing.assert_frame_equal(adata.obsm["exact_fates"][is_fitted], fitted_subset.obsm["exact_fates"])
    assert compute_mean_error(adata, "exact_fates", compute_fate_probability(adata, 3), ~is_fitted) < 0.04
    assert adata.obsm["exact_fates"]["unassigned"].iloc[0] == 1


def test_fates_are_independent_of_row_order_and_n_jobs(brownian_model):
    shuffled = brownian_model[np.random.default_rng(0).permutation(brownian_model.n_obs)].copy()
    cs.tl.fates(brownian_model, "side", n_paths=5000)
    with parallel_config(backend="threading"):
        cs.tl.fates(shuffled, "side", n_paths=5000, n_jobs=2)
    pd.testing.assert_frame_equal(
        shuffled.obsm["exact_fates"].loc[brownian_model.obs_names], brownian_model.obsm["exact_fates"]
    )


@pytest.mark.filterwarnings("ignore:.*no longer in")
@pytest.mark.parametrize("remove_cells", [False, True])
def test_fates_over_many_snapshots_use_only_complete_snapshots_as_checkpoints(remove_cells):
    adata = store_analytic_model(make_brownian_time_course(600, np.linspace(0, 3, 13)))
    subset = adata[~((adata.obs["time"] == 1) & (adata.obs["side"] == "left") & remove_cells)].copy()
    cs.tl.fates(subset, "side")
    assert (
        compute_mean_error(subset, "exact_fates", compute_fate_probability(subset, 3), subset.obs["time"] <= 1) < 0.04
    )


@pytest.mark.filterwarnings("ignore:.*no longer in")
def test_fates_are_unchanged_by_removing_another_snapshot(brownian_model):
    subset = brownian_model[brownian_model.obs["time"] != 1].copy()
    for adata in (brownian_model, subset):
        cs.tl.fates(adata, "side", n_paths=2000)
    pd.testing.assert_frame_equal(subset.obsm["exact_fates"], brownian_model.obsm["exact_fates"].loc[subset.obs_names])


def test_group_names_with_special_characters_round_trip_through_h5ad_and_zarr(brownian_model, tmp_path):
    brownian_model.obs["side"] = brownian_model.obs["side"].cat.rename_categories(["Neu/Mo", "CD4+ $x"])
    cs.tl.fates(brownian_model, "side", n_paths=1000)
    assert brownian_model.obsm["exact_fates"].columns.tolist() == ["Neu|Mo", "CD4+ $x", "unassigned"]
    brownian_model.write_h5ad(tmp_path / "a.h5ad")
    brownian_model.write_zarr(tmp_path / "a.zarr")
    for restored in (ad.read_h5ad(tmp_path / "a.h5ad"), ad.read_zarr(tmp_path / "a.zarr")):
        pd.testing.assert_frame_equal(restored.obsm["exact_fates"], brownian_model.obsm["exact_fates"])
        assert cs.tl.drivers(restored, "Neu/Mo", n_resamples=0)["fate"][0] == "Neu/Mo"


def test_refitting_removes_stored_fates(brownian_model):
    cs.tl.fates(brownian_model, "side", n_paths=1000)
    refitted = store_analytic_model(brownian_model)
    assert "exact_fates" not in refitted.obsm
    assert "exact_fates" not in refitted.uns


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groupby": "kind"}, "no column 'kind'"),
        ({"groupby": "missing"}, "missing labels in all"),
        ({"groupby": "number"}, "too many to be groups"),
        ({"groupby": "colliding"}, "distinct columns"),
        ({"time": -1}, "before the first snapshot"),
        ({"key_added": "exact"}, "something else"),
        ({"key_added": "a/b"}, "slashes"),
        ({"n_paths": 0}, "n_paths"),
        ({"n_paths": 10**13}, "memory"),
    ],
)
def test_fates_rejects_invalid_arguments_without_writing(brownian_model, arguments, message):
    brownian_model.obs["missing"] = brownian_model.obs["side"].where(
        brownian_model.obs["time"] < brownian_model.obs["time"].max()
    )
    brownian_model.obs["number"] = get_centered_position(brownian_model)
    brownian_model.obs["colliding"] = brownian_model.obs["side"].cat.rename_categories(["a/b", "a|b"])
    keys_before = set(brownian_model.obsm), set(brownian_model.uns)
    with pytest.raises((KeyError, ValueError), match=message):
        cs.tl.fates(brownian_model, **{"groupby": "side", **arguments})
    assert (set(brownian_model.obsm), set(brownian_model.uns)) == keys_before


def test_fates_from_another_fit_are_rejected_but_can_be_overwritten(brownian_model):
    cs.tl.fates(brownian_model, "side", n_paths=1000)
    other = store_analytic_model(brownian_model, sigma=0.9)
    other.obsm["exact_fates"], other.uns["exact_fates"] = (
        brownian_model.obsm["exact_fates"],
        brownian_model.uns["exact_fates"],
    )
    with pytest.raises(ValueError, match="another fit"):
        cs.tl.drivers(other)
    concatenated = store_analytic_model(ad.concat([brownian_model[:1500], brownian_model[1500:]]), sigma=0.5)
    cs.tl.fates(concatenated, "side", n_paths=1000)
    assert not concatenated.obsm["exact_fates"].equals(brownian_model.obsm["exact_fates"])


def test_removed_cells_warn_and_removed_reference_cells_raise(brownian_model):
    with pytest.warns(UserWarning, match="5 of the 3,000 cells"):
        cs.tl.fates(brownian_model[5:].copy(), "side", n_paths=1000)
    with pytest.raises(ValueError, match="5 of the 1,000 cells that were fitted at time 3"):
        cs.tl.fates(brownian_model[:-5].copy(), "side")
    with pytest.raises(ValueError, match="fitted at time 0"):
        cs.tl.ancestors(brownian_model[5:].copy(), "side")


def test_small_distant_cluster_keeps_its_fate():
    adata = make_brownian_time_course(400)
    is_distant = np.arange(adata.n_obs) % 400 < 6
    adata.X[is_distant] = 100
    adata.obs["cluster"] = np.where(is_distant, "distant", "main")
    adata = store_analytic_model(adata, sigma=0.1)
    cs.tl.fates(adata, "cluster", n_paths=4000)
    np.testing.assert_allclose(adata.obsm["exact_fates"]["distant"], is_distant)


def test_many_small_clusters_keep_their_fates_with_few_landmarks():
    rng, cluster_index = np.random.default_rng(0), np.tile(np.arange(40).repeat(30), 2)
    adata = make_snapshots(rng.normal(30 * np.column_stack(np.divmod(cluster_index, 8))), np.repeat([0.0, 1], 1200))
    adata.obs["kind"] = cluster_index
    adata = store_analytic_model(adata, sigma=0.1)
    cs.tl.fates(adata, "kind", n_paths=1200)
    assert adata.obsm["exact_fates"].to_numpy()[np.arange(2400), cluster_index].mean() > 0.97
