import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import cellsde as cs

PROLIFERATION_GENES = ["MKI67", "TOP2A", "PCNA", "MCM2", "CDK1", "BIRC5"]
APOPTOSIS_GENES = ["BAX", "CASP3", "CASP8", "FAS", "BID", "PMAIP1"]


def make_compartment_adata(cell_counts):
    """Return an AnnData without expression, from `cell_counts` of the form {time: {compartment: count}}."""
    rows = [(time, name) for time, counts in cell_counts.items() for name, n in counts.items() for _ in range(n)]
    return ad.AnnData(obs=pd.DataFrame(rows, columns=["time", "compartment"]).rename(index=str))


@pytest.fixture
def tissue():
    """Return the log expression of 100 dividing, 100 resting and 100 dying cells."""
    rng = np.random.default_rng(0)
    means = np.tile(rng.uniform(0.2, 3, 512), (300, 1))
    means[:, :12] = 0.5
    means[:100, :6] = means[200:, 6:12] = 4
    obs = pd.DataFrame({"state": np.repeat(["dividing", "resting", "dying"], 100), "label": ["0h", "12h"] * 150})
    var = pd.DataFrame(index=[*PROLIFERATION_GENES, *APOPTOSIS_GENES, *(f"gene{i}" for i in range(500))])
    return ad.AnnData(sparse.csr_matrix(np.log1p(rng.poisson(means))), obs.rename(index=str), var)


def compute_mean_rates(adata, groupby, **options):
    cs.pp.growth_prior(adata, **options)
    return adata.obs.groupby(groupby)["growth"].mean()


def test_closed_rate_is_invariant_to_sample_size_and_time_spacing():
    adata = make_compartment_adata({0: {"a": 10, "b": 10}, 1: {"a": 200, "b": 100}, 4: {"a": 80, "b": 5}})
    cs.pp.growth_prior(adata, "time", closed="compartment")
    np.testing.assert_allclose(adata.obs["growth"], np.where(adata.obs["compartment"] == "a", np.log(2), 0), atol=1e-12)


def test_replicates_have_equal_weight_and_excluded_cells_are_nan():
    adata = make_compartment_adata({0: {"a": 10, "b": 10}, 1: {"a": 90, "b": 10}, 2: {"c": 5}})
    adata.obs["mouse"] = adata.obs["compartment"].where(adata.obs["time"] == 1, "pooled")
    cs.pp.growth_prior(adata, "time", closed="compartment", sample_key="mouse", mask_obs=adata.obs["time"] < 2)
    np.testing.assert_allclose(adata.obs["growth"], np.where(adata.obs["time"] < 2, 0, np.nan), atol=1e-12)


def test_extinct_compartment_has_finite_rate():
    mean_rates = compute_mean_rates(
        make_compartment_adata({0: {"a": 50, "b": 50}, 1: {"a": 100}}),
        "compartment",
        time_key="time",
        closed="compartment",
    )
    assert mean_rates["a"] - mean_rates["b"] == pytest.approx(np.log(200))


def test_transport_rate_detects_doubling_and_ignores_translation(make_moving_gaussian):
    adata = make_compartment_adata({0: {"a": 300, "b": 300}, 2: {"a": 400, "b": 200}})
    adata.obsm["X_state"] = (
        np.random.default_rng(0).normal(size=(1200, 2)) + 20 * (adata.obs[["compartment"]] == "a").values
    )
    mean_rates = compute_mean_rates(adata, "compartment", time_key="time", basis="state")
    assert mean_rates["a"] - mean_rates["b"] == pytest.approx(np.log(2) / 2, rel=0.1)
    adata = make_moving_gaussian(times=(0, 10))
    cs.pp.growth_prior(adata, "time", "state")
    assert abs(10 * adata.obs["growth"][:300]).max() < 0.15


@pytest.mark.parametrize("convert_case", [str.upper, str.title], ids=["human", "mouse"])
def test_default_gene_sets_separate_dividing_from_dying_cells(tissue, convert_case):
    tissue.var_names = tissue.var_names.map(convert_case)
    mean_rates = compute_mean_rates(tissue, "state", time_unit="days")
    assert mean_rates["dividing"] > 1
    assert abs(mean_rates["resting"]) < 0.3
    assert mean_rates["dying"] < -1


def test_rates_correlate_with_scanpy_gene_scores(tissue):
    cs.pp.growth_prior(tissue, proliferation=tissue.var_names.isin(PROLIFERATION_GENES), apoptosis=[], time_unit="days")
    sc.tl.score_genes(tissue, PROLIFERATION_GENES)
    assert tissue.obs["growth"].corr(tissue.obs["score"], method="spearman") > 0.97


def test_rates_scale_with_time_unit_and_ignore_matrix_storage(tissue, tmp_path):
    daily_rates = compute_mean_rates(tissue, "state", time_unit="days")
    pd.testing.assert_series_equal(24 * compute_mean_rates(tissue, "state", time_key="label"), daily_rates)
    pd.testing.assert_series_equal(compute_mean_rates(tissue, "state", time_unit="weeks"), 7 * daily_rates)
    tissue.obs["stage"] = ["E7.5", "E8.5"] * 150
    pd.testing.assert_series_equal(compute_mean_rates(tissue, "state", time_key="stage"), daily_rates)
    tissue.write_h5ad(tmp_path / "a.h5ad", convert_strings_to_categoricals=False)
    pd.testing.assert_series_equal(
        compute_mean_rates(ad.read_h5ad(tmp_path / "a.h5ad", backed="r"), "state", time_unit="days"), daily_rates
    )
    tissue.X = tissue.X.toarray()
    sc.pp.scale(tissue)
    pd.testing.assert_series_equal(compute_mean_rates(tissue, "state", time_unit="days"), daily_rates, atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"proliferation": ["MKI67", "Nope"]}, "'Nope'"),
        ({"proliferation": [], "apoptosis": []}, "both empty"),
        ({"proliferation": 3}, "aren't among"),
        ({"time_unit": None}, "time unit is unknown"),
        ({"closed": "state", "time_key": "label", "key_added": "label"}, "is an input"),
        ({"proliferation": ["MKI67"], "closed": "state"}, "'closed', 'proliferation' select different methods"),
        ({"layer": "counts"}, "need log expression"),
        ({"sample_key": "state"}, "`sample_key` requires"),
        ({"closed": "state", "time_key": "label", "layer": "counts"}, "`layer` requires"),
        ({"closed": "state"}, "require `time_key`"),
        ({"closed": "state", "basis": "X"}, "only one"),
        ({"closed": "incomplete", "time_key": "label"}, "missing labels in 100 cells"),
        ({"time_unit": "days", "time_key": "label"}, "time_unit"),
    ],
)
def test_invalid_arguments_raise_before_writing(tissue, arguments, message):
    tissue.layers["counts"] = 10 * tissue.X.expm1()
    tissue.obs["incomplete"] = tissue.obs["state"].where(tissue.obs["state"] != "dying")
    with pytest.raises((KeyError, ValueError), match=message):
        cs.pp.growth_prior(tissue, **{"time_unit": "days", **arguments})
    assert "growth" not in tissue.obs


def test_default_gene_sets_raise_without_matching_symbols(tissue):
    with pytest.raises(ValueError, match="Only 0 of the default `proliferation` genes"):
        cs.pp.growth_prior(tissue[:, 12:].copy(), "label")
