"""Matching of cells that were not in the fit."""

import anndata as ad
import numpy as np
import pytest

import cellsde as cs
from cellsde._adata.store.entries import load_fit
from tests.support import fit_minimal_model


@pytest.fixture(scope="module")
def fitted_adata(make_moving_gaussian):
    adata = make_moving_gaussian(times=(0, 2, 4), n=30)
    adata.obs["time"] = adata.obs["time"].map("day {:g}".format)
    return fit_minimal_model(adata)


@pytest.fixture
def new_adata(make_moving_gaussian):
    adata = make_moving_gaussian(times=(0, 1, 2, 3), n=1, seed=1)
    adata.obs = adata.obs.assign(time=["day 4", "24h", "day 2.5", "unknown"]).rename(index="new{}".format)
    return adata


@pytest.mark.parametrize("kept_rows", [slice(None), slice(None, None, 2)])
def test_appended_cells_have_velocity_at_their_own_time(fitted_adata, new_adata, kept_rows):
    combined = ad.concat([fitted_adata[kept_rows], new_adata], uns_merge="first")
    cs.tl.velocity(combined, "state")
    expected = cs.get.model(fitted_adata).velocity(new_adata.obsm["X_state"][:3], [4, 1, 2.5])
    np.testing.assert_allclose(combined.obsm["fbsde_velocity_state"][-4:-1], expected, atol=1e-5)


def test_only_new_cells_warn_and_require_times(fitted_adata, new_adata):
    new_adata.uns = fitted_adata.uns.copy()
    with pytest.warns(UserWarning, match="fitted on none of these cells"):
        np.testing.assert_array_equal(load_fit(new_adata, None).match_cells(new_adata).time, [4, 1, 2.5, np.nan])
    with pytest.warns(UserWarning, match="none of these"), pytest.raises(ValueError, match="1 cells have no time"):
        cs.tl.velocity(new_adata, "state")


@pytest.mark.parametrize("name_template", ["{}", "{}-0", "batch_{}"])
def test_changed_coordinates_under_fitted_names_raise_error(fitted_adata, name_template):
    changed = fitted_adata.copy()
    changed.obs_names, changed.obsm["X_state"] = (
        fitted_adata.obs_names.map(name_template.format),
        -fitted_adata.obsm["X_state"],
    )
    with pytest.raises(ValueError, match="has changed"):
        cs.tl.velocity(changed, "state")
