"""No function overwrites the user's data, and every function can overwrite its own output."""

from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.support import assert_unchanged, fit_minimal_model

RELEASED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format_2"
#: For each function: its default column, a call, and a call with another result.
COLUMN_WRITERS = {
    "growth_prior": (
        "growth",
        lambda adata, **options: cs.pp.growth_prior(adata, "time", closed="side", **options),
        lambda adata, **options: cs.pp.growth_prior(adata, "time", closed="upper", **options),
    ),
    "parse_time": (
        "time_parsed",
        lambda adata, **options: cs.pp.parse_time(adata, "time", **options),
        lambda adata, **options: cs.pp.parse_time(adata, "time", {0: 0, 1: 2, 3: 7}, **options),
    ),
    "bin_time": (
        "score_binned",
        lambda adata, **options: cs.pp.bin_time(adata, "score", 4, **options),
        lambda adata, **options: cs.pp.bin_time(adata, "score", 3, **options),
    ),
    "commitment": (
        "exact_entropy",
        lambda adata, **options: cs.tl.commitment(adata, **options),
        lambda adata, **options: cs.tl.commitment(adata, fates_key="upper_fates", **options),
    ),
}


@pytest.fixture(scope="module")
def shared_adata():
    adata = store_analytic_model(make_brownian_time_course(40))
    adata.obs["score"] = adata.X[:, 1]
    adata.obs["upper"] = adata.obs["score"] > adata.obs["score"].median()
    cs.tl.fates(adata, "side", n_paths=200)
    cs.tl.fates(adata, "upper", n_paths=200, key_added="upper_fates")
    return adata


@pytest.fixture
def adata(shared_adata):
    return shared_adata.copy()


@pytest.mark.parametrize("function_name", COLUMN_WRITERS)
def test_user_column_is_not_overwritten(adata, function_name):
    default_key, write_column, _ = COLUMN_WRITERS[function_name]
    adata.obs[default_key] = 0.123
    for options in ({}, {"key_added": "score"}, {"key_added": "upper"}, {"key_added": "exact_growth"}):
        with assert_unchanged(adata), pytest.raises(ValueError, match="key_added"):
            write_column(adata, **options)


@pytest.mark.filterwarnings("ignore:.*no longer in `adata`")
@pytest.mark.parametrize("function_name", COLUMN_WRITERS)
def test_own_column_is_overwritten_after_subsetting_and_saving(adata, function_name, tmp_path):
    _, write_column, write_other_column = COLUMN_WRITERS[function_name]
    write_column(adata, key_added="output")
    adata[:0:-1].copy().write_h5ad(tmp_path / "subset.h5ad")
    subset = ad.read_h5ad(tmp_path / "subset.h5ad")
    write_other_column(subset, key_added="output")
    write_other_column(subset, key_added="expected")
    np.testing.assert_array_equal(subset.obs["output"], subset.obs["expected"])
    assert not np.allclose(subset.obs["output"], adata.obs["output"][:0:-1])


@pytest.mark.parametrize("function_name", COLUMN_WRITERS)
def test_own_column_replaced_by_user_is_not_overwritten_or_removed(adata, function_name):
    _, write_column, _ = COLUMN_WRITERS[function_name]
    write_column(adata, key_added="output")
    adata.obs["output"] = 0.123
    with assert_unchanged(adata), pytest.raises(ValueError, match="key_added"):
        write_column(adata, key_added="output")
    cs.tl.fates(adata, "upper", n_paths=200)
    assert (store_analytic_model(adata).obs["output"] == 0.123).all()


@pytest.mark.parametrize("function_name", COLUMN_WRITERS)
def test_call_is_repeatable_on_output_without_record(adata, function_name):
    """Earlier releases wrote the same columns, but no `uns["cellsde_outputs"]`."""
    default_key, write_column, write_other_column = COLUMN_WRITERS[function_name]
    write_column(adata)
    expected = adata.obs[default_key].copy()
    del adata.uns["cellsde_outputs"]
    write_column(adata)
    pd.testing.assert_series_equal(adata.obs[default_key], expected)
    if function_name in {"bin_time", "commitment"}:
        del adata.uns["cellsde_outputs"]
        write_other_column(adata)
        assert not np.allclose(adata.obs[default_key], expected)


def test_dynamic_genes_overwrites_only_own_columns(adata):
    adata.var["dynamic"] = True
    with assert_unchanged(adata), pytest.raises(ValueError, match=r"var\['dynamic'\]"):
        cs.pp.dynamic_genes(adata, "time", n_top_genes=1)
    del adata.var["dynamic"]
    for gene_count in (1, 2):
        cs.pp.dynamic_genes(adata, "time", n_top_genes=gene_count)
        assert adata.var["dynamic"].sum() == gene_count


def test_cluster_paths_does_not_overwrite_carried_labels(adata):
    adata.obs["cluster"] = adata.obs["side"].cat.rename_categories(["0", "1"])
    sim = cs.tl.simulate(adata, 3, n_paths=20, obs_keys="cluster")
    with assert_unchanged(sim), pytest.raises(ValueError, match="key_added"):
        cs.tl.cluster_paths(sim, 2)
    for cluster_count in (2, 3):
        cs.tl.cluster_paths(sim, cluster_count, key_added="paths")
        assert sim.obs["paths"].nunique() == cluster_count


def test_cluster_paths_overwrites_clusters_of_released_simulation():
    sim = ad.read_h5ad(RELEASED_DIRECTORY / "simulation.h5ad")
    cs.tl.cluster_paths(sim, 2)
    del sim.uns["cellsde_outputs"]
    cs.tl.cluster_paths(sim, 3)
    assert sim.obs["cluster"].nunique() == 3


@pytest.mark.parametrize("slot", ["obs", "obsm"])
def test_fit_does_not_overwrite_entries_with_its_prefix(make_moving_gaussian, slot):
    adata = make_moving_gaussian(n=15)
    if slot == "obs":
        adata.obs["true_growth"] = 0.5
    else:
        adata.obsm["true_velocity_state"] = np.ones((adata.n_obs, 2))
    with assert_unchanged(adata), pytest.raises(ValueError, match=rf"{slot}\['true_.*key_added"):
        fit_minimal_model(adata, key_added="true")


def test_refit_keeps_user_entries_with_its_prefix(make_moving_gaussian):
    adata = make_moving_gaussian(n=15)
    adata.obs["drug_time"], adata.obsm["drug_fates"] = 1.0, np.ones((adata.n_obs, 2))
    fit_minimal_model(fit_minimal_model(adata, key_added="drug"), key_added="drug")
    assert "drug_fates" in adata.obsm
    assert "drug_time" in fit_minimal_model(ad.concat([adata[:30], adata[30:]]), key_added="drug").obs


def test_analyses_do_not_overwrite_user_entries(adata):
    adata.layers["exact_velocity"] = adata.obsm["exact_fates"] = adata.X.copy()
    adata.obs["exact_growth_sd"] = 1.0
    for analysis in (cs.tl.velocity, cs.tl.resample, lambda adata: cs.tl.fates(adata, "side")):
        with assert_unchanged(adata), pytest.raises(ValueError, match="key_added"):
            analysis(adata)


def test_jump_evidence_does_not_overwrite_user_entry(make_moving_gaussian):
    adata = fit_minimal_model(make_moving_gaussian(n=15), kind="jump_diffusion")
    adata.obs["jump_diffusion_jump_rate"] = 1.0
    with assert_unchanged(adata), pytest.raises(ValueError, match="jump_diffusion_jump_rate"):
        cs.tl.jump_evidence(adata)
