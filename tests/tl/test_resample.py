from pathlib import Path

import anndata as ad
import joblib
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.support import assert_unchanged, fit_minimal_model

PATH_OPTIONS = {"n_paths": 2000}


@pytest.fixture(scope="module")
def resampled(make_moving_gaussian):
    adata = fit_minimal_model(make_moving_gaussian((0, 1, 2), n=100))
    adata.obs["side"] = pd.Categorical(np.where(adata.obsm["X_state"][:, 0] > adata.obs["time"], "ahead", "be/hind"))
    cs.tl.resample(adata, 3)
    return adata


def compute_fate_deviations(adata):
    cs.tl.fates(adata, "side", **PATH_OPTIONS)
    return adata.obsm["fbsde_fates_sd"]


def test_fate_deviation_is_zero_only_at_reference_time(resampled):
    adata = resampled.copy()
    cs.tl.ancestors(adata, "side", **PATH_OPTIONS)
    time, fate_deviations, ancestor_deviations = (
        adata.obs["time"],
        compute_fate_deviations(adata),
        adata.obsm["fbsde_ancestors_sd"],
    )
    assert fate_deviations.columns.equals(adata.obsm["fbsde_fates"].columns)
    assert not fate_deviations[time == 2].any(axis=None)
    assert not ancestor_deviations[time == 0].any(axis=None)
    assert 0.01 < fate_deviations["ahead"][time == 0].mean() < 0.5


def test_velocity_confidence_is_high_for_moving_and_low_for_stationary_cells(resampled, make_moving_gaussian):
    stationary = fit_minimal_model(make_moving_gaussian((0, 1), velocity=(0, 0, 0, 0), n=100))
    cs.tl.resample(stationary, 3)
    for adata in (moving := resampled.copy(), stationary):
        cs.tl.velocity(adata, "state")
    assert moving.obs["fbsde_velocity_confidence"].mean() > 0.9
    assert stationary.obs["fbsde_velocity_confidence"].mean() < 0.75


def test_refits_report_uncertainty_when_growth_and_switching_are_unidentifiable():
    """Either `b` grew or half of `a` switched to `b`. Under both hypotheses, cells of `b` remain `b`."""
    time, is_b = np.repeat([0, 1], 200), np.repeat([False, True, False, True], [160, 40, 80, 120])
    x = np.random.default_rng(0).normal(size=(400, 2)) + np.outer(is_b, [20, 0])
    obs = pd.DataFrame({"time": time, "side": np.where(is_b, "b", "a")}).rename(index=str)
    cs.tl.resample(adata := fit_minimal_model(ad.AnnData(obs=obs, obsm={"X_state": x})), 6)
    mean_deviations = compute_fate_deviations(adata)[time == 0].groupby(obs["side"]).mean()
    assert mean_deviations.loc["a", "b"] > 0.2
    assert mean_deviations.loc["b", "a"] < mean_deviations.loc["a", "b"] / 4
    assert adata.obs["fbsde_growth_sd"][(time == 0) & is_b].mean() > 0.3 * np.log(3)


def test_forward_only_model_is_refitted(resampled):
    adata = fit_minimal_model(resampled.copy(), kind="jump_diffusion", key_added="fbsde")
    cs.tl.resample(adata, 2)
    cs.tl.ancestors(adata, "side", time=0.5, n_paths=500)
    assert 0 < adata.obsm["fbsde_ancestors_sd"]["ahead"].mean() < 0.5


def test_refits_round_trip_through_h5ad_with_reordered_cells(resampled, tmp_path):
    expected = compute_fate_deviations(resampled.copy())
    resampled.write_h5ad(tmp_path / "a.h5ad")
    restored = ad.read_h5ad(tmp_path / "a.h5ad")[::-1].copy()
    pd.testing.assert_frame_equal(compute_fate_deviations(restored).loc[expected.index], expected, atol=1e-6)


def test_refits_round_trip_through_zarr(tmp_path):
    cs.tl.resample(adata := store_analytic_model(make_brownian_time_course(20)), 2)
    adata.write_zarr(tmp_path / "a.zarr")
    cs.tl.velocity(restored := ad.read_zarr(tmp_path / "a.zarr"))
    assert "exact_velocity_confidence" in restored.obs


def test_refits_are_independent_of_row_order_and_n_jobs(resampled):
    reordered = resampled[::-1].copy()
    with joblib.parallel_config("threading"):
        cs.tl.resample(reordered, 3, n_jobs=2)
    assert reordered.uns["fbsde_refits"]["checksum"] == resampled.uns["fbsde_refits"]["checksum"]


def test_new_fit_removes_refits_and_their_results(resampled):
    adata = resampled.copy()
    compute_fate_deviations(adata)
    fit_minimal_model(adata, rng=1)
    assert not [name for name in (*adata.uns, *adata.obs, *adata.obsm) if name.endswith(("_sd", "_refits"))]


def test_deleted_refits_remove_deviations_and_corrupt_refits_raise(resampled):
    adata = resampled.copy()
    compute_fate_deviations(adata)
    del adata.uns["fbsde_refits"]["members"]["2"]
    with pytest.raises(ValueError, match="damaged"):
        compute_fate_deviations(adata)
    del adata.uns["fbsde_refits"]
    cs.tl.fates(adata, "side", **PATH_OPTIONS)
    assert "fbsde_fates_sd" not in adata.obsm


def test_resample_rejects_model_from_earlier_release():
    adata = ad.read_h5ad(Path(__file__).parents[1] / "stored/format_1/course.h5ad")
    key = next(key for key, entry in adata.uns.items() if "format_version" in entry)
    with pytest.raises(ValueError, match="an earlier release made it"):
        cs.tl.resample(adata, key=key)


def test_resample_rejects_invalid_input_before_fitting():
    adata = make_brownian_time_course(50)
    adata.obs["rate"] = 0.1
    adata = store_analytic_model(adata, growth_key="rate")
    for arguments, message in [((adata, 1), "n_resamples"), ((adata[1:].copy(),), "1 of its 150 cells")]:
        with assert_unchanged(adata), pytest.raises(ValueError, match=message):
            cs.tl.resample(*arguments)
    del adata.obs["rate"]
    with pytest.raises(ValueError, match=r"a field that it read has changed.*'rate'"):
        cs.tl.resample(adata)
    adata.uns["exact_refits"] = "mine"
    with pytest.raises(ValueError, match="something other than refits"):
        cs.tl.resample(adata)
