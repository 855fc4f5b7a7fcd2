"""Storing, loading and replacing the model entries of `.uns`."""

import subprocess
import sys
from copy import deepcopy

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as st

import cellsde as cs
from tests.support import assert_unchanged, fit_minimal_model


def simulate_final_states(adata, **options):
    return cs.tl.simulate(adata, 4, n_paths=50, **options).obsm["X_state"]


@pytest.fixture(scope="module")
def small_adata(make_moving_gaussian):
    adata = make_moving_gaussian(n=15)
    adata = ad.AnnData(
        adata.obsm["X_state"] @ np.ones((2, 3)), adata.obs.assign(g=0.1, s=["a", "b"] * 30), obsm=dict(adata.obsm)
    )
    return fit_minimal_model(adata, growth_key="g", sample_key="s")


def test_saved_models_simulate_identically_in_new_process(fbsde, jump_diffusion, tmp_path):
    fbsde.uns["jump_diffusion"] = jump_diffusion.uns["jump_diffusion"]
    fbsde.write_h5ad(tmp_path / "a.h5ad")
    fbsde.write_zarr(tmp_path / "a.zarr")
    script = """
import anndata, numpy, cellsde as cs
files, keys = (anndata.read_h5ad("a.h5ad"), anndata.read_zarr("a.zarr")), ("fbsde", "jump_diffusion")
numpy.save("x.npy", [[cs.tl.simulate(a, 7, n_paths=20, genes=True, key=key).X for key in keys] for a in files])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = [cs.tl.simulate(fbsde, 7, n_paths=20, genes=True, key=key).X for key in ("fbsde", "jump_diffusion")]
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), [expected, expected])


def iterate_leaves(entry, path=()):
    for name, value in entry.items():
        yield from iterate_leaves(value, (*path, name)) if isinstance(value, dict) else [((*path, name), value)]


def test_entry_contains_only_arrays_numbers_and_strings(fitted):
    (key,) = (key for key in ("fbsde", "jump_diffusion") if key in fitted.uns)
    assert all(
        isinstance(value, np.ndarray | np.generic | int | float | str) for _, value in iterate_leaves(fitted.uns[key])
    )


@given(data=st.data())
def test_checksum_detects_any_missing_or_changed_leaf(small_adata, data):
    adata = small_adata.copy()
    entry = adata.uns["fbsde"] = deepcopy(small_adata.uns["fbsde"])
    (*parents, name), value = data.draw(
        st.sampled_from([leaf for leaf in iterate_leaves(entry) if leaf[0] != ("derived",)])
    )
    for parent in parents:
        entry = entry[parent]
    if data.draw(st.booleans()):
        del entry[name]
    else:
        entry[name] = np.append(value, value)
    with pytest.raises(ValueError, match=r"uns\['fbsde'\].*damaged"):
        cs.get.model(adata)


def test_newer_format_version_raises_error(fbsde):
    fbsde.uns["fbsde"]["format_version"] = 99
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        cs.tl.simulate(fbsde)


@given(seed=st.integers(0, 999), rename=st.booleans())
def test_results_are_invariant_to_cell_order_names_and_subsetting(small_adata, seed, rename):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero((small_adata.obs["time"] == 0) | (rng.random(small_adata.n_obs) < 0.5)))
    adata = small_adata[rows].copy()
    if rename:
        adata.obs_names = [f"{name}-batch1" for name in adata.obs_names]
        del adata.obs["time"]
    cs.tl.velocity(adata, "state")
    np.testing.assert_allclose(
        adata.obsm["fbsde_velocity_state"], small_adata.obsm["fbsde_velocity_state"][rows], atol=1e-5
    )
    np.testing.assert_array_equal(simulate_final_states(adata), simulate_final_states(small_adata))


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_duplicate_names_and_coordinates_keep_their_times(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1, 2), n=10)
    adata.obsm["X_state"][10:20] = adata.obsm["X_state"][:10]
    adata.obs_names = np.tile(adata.obs_names[:10], 3)
    reversed_adata = fit_minimal_model(adata)[::-1].copy()
    reversed_adata.obs["time"] = reversed_adata.obs["time"].astype(int).astype("category")
    cs.tl.velocity(reversed_adata, "state")
    np.testing.assert_allclose(
        reversed_adata.obsm["fbsde_velocity_state"][::-1], adata.obsm["fbsde_velocity_state"], atol=1e-5
    )


@pytest.mark.parametrize("change", ["pca of a subset", "two signs", "one cell", "renamed"])
def test_changed_basis_raises_error(fbsde, change):
    if change == "pca of a subset":
        fbsde = fbsde[::2].copy()
        sc.pp.pca(fbsde, 15)
    elif change == "two signs":
        fbsde.obsm["X_pca"][:, :2] *= -1
    elif change == "renamed":
        fbsde.obs_names += "-1"
        fbsde.obsm["X_pca"][200:] += 1
    else:
        fbsde.obsm["X_pca"][5] += 1
    with pytest.raises(ValueError, match=r"obsm\['X_pca'\].*has changed.*Fit again"):
        cs.tl.simulate(fbsde)


def test_refit_removes_only_results_of_previous_model(small_adata):
    adata = fit_minimal_model(small_adata.copy(), key_added="fbsde_velocity")
    adata.obsm["X_other"] = adata.obsm["fbsde_notes"] = -adata.obsm["X_state"]
    cs.tl.velocity(adata, "other", key="fbsde")
    cs.tl.velocity(adata, key="fbsde")
    fit_minimal_model(adata)
    assert set(adata.obsm) - {"X_state", "X_other"} == {
        "fbsde_notes",
        "fbsde_velocity_state",
        "fbsde_velocity_velocity_state",
    }
    assert "fbsde_velocity" not in adata.layers
    assert adata.var.columns.empty


def test_absent_or_ambiguous_model_raises_error(small_adata, make_moving_gaussian):
    with pytest.raises(KeyError, match="fit_fbsde"):
        cs.get.model(make_moving_gaussian())
    adata = small_adata.copy()
    adata.uns["second"] = adata.uns["fbsde"]
    with assert_unchanged(adata), pytest.raises(ValueError, match=r"'fbsde', 'second'.*key="):
        cs.tl.velocity(adata)


def test_concat_fragment_is_not_loaded_and_is_replaceable(small_adata):
    first, second = small_adata.copy(), fit_minimal_model(small_adata.copy(), rng=1)
    for adata in (first, second):
        cs.tl.fates(adata, "s", n_paths=200)
    concatenated = ad.concat([first, second], uns_merge="same", index_unique="-")
    assert concatenated.uns["fbsde"]["kind"] == "fbsde"
    with pytest.raises(KeyError, match=r"no fitted model.*concat.*'fbsde'"):
        cs.get.model(concatenated)
    assert cs.get.model(fit_minimal_model(concatenated.copy(), kind="jump_diffusion")).kind == "jump_diffusion"
    cs.tl.fates(fit_minimal_model(concatenated), "s", n_paths=200)
    assert concatenated.uns["fbsde_fates"]["fit"] == concatenated.uns["fbsde"]["id"]


def test_foreign_entry_with_model_keys_is_not_loaded(small_adata):
    adata = small_adata.copy()
    adata.uns["notes"] = {"package": "other", "format_version": 1, "checksum": 7, "reversible": True, "id": 3}
    assert cs.get.model(adata).kind == "fbsde"
    with pytest.raises(ValueError, match="something other than a model"):
        fit_minimal_model(adata, key_added="notes")


def test_entry_stores_no_padding_components(make_moving_gaussian):
    arrays = fit_minimal_model(make_moving_gaussian(n=15)).uns["fbsde"]["dynamics"]["arrays"]
    assert np.isfinite(arrays["component_log_weights"]).all()
