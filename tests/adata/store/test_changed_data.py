"""Results of earlier data, or of an earlier model, are rejected or removed."""

import anndata as ad
import numpy as np
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model


@pytest.fixture(scope="module")
def shared_adata():
    adata = store_analytic_model(make_brownian_time_course(100))
    cs.tl.fates(adata, "side", n_paths=500)
    return adata


@pytest.fixture
def adata(shared_adata):
    return shared_adata.copy()


@pytest.mark.parametrize("format_time", [float, "{:g}".format])
def test_changed_times_raise_error(adata, format_time):
    adata.obs["time"] = adata.obs["time"].replace({1: 2}).map(format_time)
    with pytest.raises(ValueError, match=r"obs\['time'\].*100 cells.*fitted at 1 is now at 2"):
        cs.tl.simulate(adata)


@pytest.mark.parametrize("dtype", [int, np.float32, "category", str])
def test_time_column_dtype_change_is_accepted(adata, dtype):
    adata.obs["time"] = adata.obs["time"].astype(dtype)
    assert cs.tl.simulate(adata, 1, n_paths=2).n_obs == 2


def test_fates_are_valid_only_for_their_group_labels(adata):
    subset = adata[::-2].copy()
    subset.obs_names, subset.obs["side"] = subset.obs_names + "-1", list(subset.obs["side"])
    with pytest.warns(UserWarning, match="no longer in `adata`"):
        cs.tl.drivers(subset)
    adata.obs["side"] = adata.obs["side"].cat.rename_categories(["right", "left"])
    with pytest.raises(ValueError, match=r"obs\['side'\].*has changed.*`tl.fates`"):
        cs.tl.drivers(adata)


def test_fate_table_with_missing_group_raises_error(adata):
    del adata.obsm["exact_fates"]["left"]
    with pytest.raises(ValueError, match="has lost groups"):
        cs.tl.drivers(adata)


def test_refit_after_concat_removes_results_and_keeps_user_copies(adata):
    adata.obsm["X_flat"] = adata.X.copy()
    cs.tl.velocity(adata, "flat")
    cs.tl.velocity(adata)
    adata.obsm["exact_velocity_before"] = adata.obsm["exact_velocity_flat"]
    refitted = store_analytic_model(ad.concat([adata[:150], adata[150:]]))
    assert set(refitted.obsm) == {"X_flat", "exact_velocity_X", "exact_velocity_before"}
    assert "exact_velocity" not in refitted.layers


def test_refit_removes_scvelo_results(adata):
    adata.uns.update(exact_velocity_graph=np.eye(2), exact_velocity_graph_neg=np.eye(2), exact_velocity_params={})
    adata.obs["exact_velocity_self_transition"] = 0.0
    refitted = store_analytic_model(adata)
    assert not [name for name in (*refitted.uns, *refitted.obs) if name.startswith("exact_velocity")]


def test_start_time_rejects_cells_of_several_times(adata):
    with pytest.raises(ValueError, match="several times"):
        cs.tl.simulate(adata, 3, start=adata.obs["side"] == "left", start_time=1)
    assert cs.tl.simulate(adata, 3, start=adata.obs["time"] == 0, start_time=1, n_paths=2).n_obs == 2
