"""A derived result is removed with its source, and a refit rejects changed inputs."""

import anndata as ad
import numpy as np
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.support import assert_unchanged, fit_minimal_model

INPUT_OPTIONS = {
    "growth_key": {"growth_key": "rate"},
    "velocity_key": {"velocity_key": "measured"},
    "clone_key": {"clone_key": "clone"},
    "lineage_key": {"lineage_key": "type", "lineage": {"a": ["b"]}},
}


@pytest.fixture
def adata():
    adata = store_analytic_model(make_brownian_time_course(40))
    adata.obs["upper"] = adata.X[:, 1] > np.median(adata.X[:, 1])
    cs.tl.fates(adata, "side", n_paths=200)
    return adata


@pytest.fixture(scope="module")
def adata_with_inputs(make_moving_gaussian):
    adata = make_moving_gaussian(times=(0, 1, 2), n=24)
    rng = np.random.default_rng(0)
    adata.obs["rate"] = rng.normal(0, 0.1, adata.n_obs)
    adata.obs["clone"], adata.obs["type"] = np.tile(list("uvwx"), 18), np.tile(list("aab"), 24)
    adata.obs["donor"] = np.tile(list("pq"), 36)
    adata.obsm["measured"] = rng.normal(size=(adata.n_obs, 2))
    adata.obsm["measured"][0] = np.nan
    options = {name: value for options in INPUT_OPTIONS.values() for name, value in options.items()}
    fit_minimal_model(adata, sample_key="donor", **options)
    return fit_minimal_model(adata, kind="jump_diffusion", growth_key="rate")


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("entropy_key", ["exact_entropy", "undecided"])
def test_entropy_is_removed_only_when_its_fates_change(adata, entropy_key, has_record):
    cs.tl.commitment(adata, key_added=entropy_key)
    if not has_record:
        del adata.uns["cellsde_outputs"]
    cs.tl.fates(adata, "upper", n_paths=200, key_added="other_fates")
    cs.tl.fates(adata, "side", n_paths=200)
    assert entropy_key in adata.obs
    cs.tl.fates(adata, "upper", n_paths=200)
    assert set(adata.obs) == {"time", "side", "upper", "exact_growth"}


def test_refit_after_concat_removes_entropy(adata):
    cs.tl.commitment(adata)
    assert "exact_entropy" not in store_analytic_model(ad.concat([adata[:60], adata[60:]])).obs


def test_new_refits_remove_uncertainty_of_previous_refits(adata):
    cs.tl.resample(adata, 2)
    cs.tl.fates(adata, "side", n_paths=200)
    cs.tl.velocity(adata)
    uncertainty_keys = {"exact_fates_sd", "exact_velocity_confidence"}
    cs.tl.resample(adata, 2)
    assert uncertainty_keys <= {*adata.obs, *adata.obsm}
    cs.tl.resample(adata, 3)
    assert not uncertainty_keys & {*adata.obs, *adata.obsm}
    assert "exact_fates" in adata.obsm


def test_velocity_of_other_genes_removes_scvelo_graph(adata):
    cs.tl.velocity(adata)
    adata.uns["exact_velocity_graph"] = np.eye(2)
    cs.tl.velocity(adata)
    assert "exact_velocity_graph" in adata.uns
    cs.tl.velocity(adata, genes="a")
    assert "exact_velocity_graph" not in adata.uns


@pytest.mark.parametrize("refit", [cs.tl.resample, cs.tl.cross_validate])
@pytest.mark.parametrize("parameter", INPUT_OPTIONS)
def test_refit_rejects_changed_input(adata_with_inputs, parameter, refit):
    adata, key = adata_with_inputs.copy(), INPUT_OPTIONS[parameter][parameter]
    if parameter == "velocity_key":
        adata.obsm[key][5, 1] += 0.01
    else:
        adata.obs.loc[["cell1", "cell2"], key] = adata.obs.loc[["cell2", "cell1"], key].to_numpy()
    with assert_unchanged(adata), pytest.raises(ValueError, match=rf"`{parameter}`, '{key}', have changed"):
        refit(adata, key="fbsde")


def test_jump_evidence_rejects_changed_growth_rates(adata_with_inputs):
    adata = adata_with_inputs.copy()
    adata.obs["rate"] *= 2
    with assert_unchanged(adata), pytest.raises(ValueError, match=r"`growth_key`, 'rate', have changed"):
        cs.tl.jump_evidence(adata)


def test_cross_validate_rejects_changed_replicates(adata_with_inputs):
    adata = adata_with_inputs.copy()
    adata.obs.loc["cell0", "donor"] = "q"
    with pytest.raises(ValueError, match=r"`sample_key`, 'donor', have changed"):
        cs.tl.cross_validate(adata, key="fbsde")


def test_refit_accepts_reordered_renamed_and_downcast_inputs(adata_with_inputs, tmp_path):
    adata = adata_with_inputs[::-1].copy()
    adata.obs["rate"], adata.obsm["measured"] = adata.obs["rate"].astype("f4"), adata.obsm["measured"].astype("f4")
    adata.obs["clone"] = adata.obs["clone"].map(dict(zip("uvwx", "dcba", strict=True)))
    adata.write_h5ad(tmp_path / "fitted.h5ad")
    cs.tl.resample(adata := ad.read_h5ad(tmp_path / "fitted.h5ad"), 2, key="fbsde", progress=False)
    assert len(adata.uns["fbsde_refits"]["members"]) == 2
