"""Genes are decoded as log expression after any preprocessing pipeline, and are found by name or by symbol."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import cellsde as cs
from cellsde._adata.read.expression_reader import ExpressionReader, ExpressionUnavailableError
from tests.analytic import store_analytic_model

GENE_NAMES = [f"g{i}" for i in range(30)]


@pytest.fixture
def log_adata():
    """Return log expression of genes that increase or decrease between two times, with the counts in a layer."""
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1.0], 150)
    rates = np.exp(rng.normal(size=30) + np.outer(time, rng.normal(size=30)) + rng.normal(0, 0.3, (300, 1)))
    obs = pd.DataFrame({"time": time, "depth": rates.sum(1)}).rename(index=str)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(rates).astype(np.float32)), obs, pd.DataFrame(index=GENE_NAMES))
    adata.layers["counts"] = adata.X.copy()
    adata.X = sparse.csr_matrix(np.log1p(adata.X.toarray() / obs[["depth"]].to_numpy(np.float32) * 50))
    return adata


def get_dense_matrix(adata, layer=None):
    """Return `.X` or `layer` as an array. `AnnData.to_df` fails on a sparse matrix with duplicate gene names."""
    matrix = adata.X if layer is None else adata.layers[layer]
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def add_pca(adata, layer=None):
    """Return `adata` with a PCA of three components, under scanpy's keys."""
    x = get_dense_matrix(adata, layer)
    adata.varm["PCs"] = np.linalg.svd(x - x.mean(0), full_matrices=False)[2][:3].T
    adata.obsm["X_pca"] = (x - x.mean(0)) @ adata.varm["PCs"]
    adata.uns["pca"] = {"params": {} if layer is None else {"layer": layer}}
    return adata


def scale_expression(adata, layer=None, *, zero_center=True, max_value=None):
    """Scale like `sc.pp.scale`, whose just-in-time compilation takes seconds."""
    x = get_dense_matrix(adata, layer)
    adata.var["mean"], adata.var["std"] = x.mean(0, dtype=float), x.std(0, ddof=1, dtype=float)
    x = ((x - zero_center * x.mean(0)) / x.std(0, ddof=1)).clip(-np.inf, max_value or np.inf)
    if layer is None:
        adata.X = x if zero_center else sparse.csr_matrix(x)
    else:
        adata.layers[layer] = x


def compute_residuals(x, covariate):
    design = np.column_stack([np.ones(len(covariate)), covariate])
    return x.toarray() - design @ np.linalg.lstsq(design, x.toarray(), rcond=None)[0]


def compute_decoded_means(adata, genes=GENE_NAMES, **options):
    """Return each gene's decoded value at the mean cell, which is its observed mean."""
    start = adata.obsm["X_pca"].mean(0)
    return cs.tl.simulate(store_analytic_model(adata, "pca"), 0, start=start, n_paths=1, genes=genes, **options).X[0]


def apply_preprocessing(adata, pipeline):
    layer = None
    if pipeline in {"clipped, with raw", "regressed, with raw", "counts restored, with raw"}:
        adata.raw = adata.copy()
    if pipeline.startswith("regressed"):
        adata.X = compute_residuals(adata.X, adata.obs["depth"])
    if pipeline == "log in a layer":
        adata.layers[layer := "log"], adata.X = adata.X, adata.layers["counts"]
    elif pipeline == "residuals in a layer":
        adata.layers[layer := "scaled"] = compute_residuals(adata.X, adata.obs["depth"])
        scale_expression(adata, layer)
    elif pipeline == "scaled in a copy":
        scale_expression(copy := adata.copy())
        adata.var = copy.var
    elif pipeline != "counts restored, with raw":
        scale_expression(
            adata, zero_center=pipeline != "divided", max_value=2 if pipeline.startswith("clipped") else None
        )
    add_pca(adata, layer)
    if pipeline.startswith("counts restored"):
        adata.X = adata.layers["counts"]
    return adata


@pytest.mark.parametrize("rows", [slice(None), slice(100, None)], ids=["all cells", "a subset"])
@pytest.mark.parametrize(
    "pipeline",
    [
        "scaled",
        "divided",
        "scaled in a copy",
        "clipped, with raw",
        "regressed, with raw",
        "counts restored, with raw",
        "log in a layer",
        "residuals in a layer",
    ],
)
def test_genes_are_decoded_as_log_expression(log_adata, pipeline, rows):
    expected = log_adata[rows].to_df().mean()
    np.testing.assert_allclose(
        compute_decoded_means(apply_preprocessing(log_adata, pipeline)[rows].copy()), expected, atol=1e-4
    )


def test_scale_helper_matches_scanpy(log_adata):
    log_adata.X = log_adata.X.toarray()
    reimplemented = log_adata.copy()
    scale_expression(reimplemented)
    sc.pp.scale(log_adata)
    np.testing.assert_allclose(log_adata.X, reimplemented.X, atol=1e-4)
    np.testing.assert_allclose(log_adata.var[["mean", "std"]], reimplemented.var[["mean", "std"]], rtol=1e-4)


@pytest.mark.parametrize("pipeline", ["regressed", "regressed and scaled", "scaled twice", "scaled by Seurat"])
def test_irreversibly_centered_expression_is_fitted_but_not_decoded(log_adata, pipeline):
    if pipeline.startswith("regressed"):
        log_adata.X = compute_residuals(log_adata.X, log_adata.obs["depth"])
    for _ in range(("scaled" in pipeline) + ("twice" in pipeline)):
        scale_expression(log_adata)
    if "Seurat" in pipeline:
        log_adata.var = log_adata.var[[]]
    adata = store_analytic_model(add_pca(log_adata), "pca")
    assert cs.tl.simulate(adata, 1, n_paths=2).n_obs == 2
    with pytest.raises(ValueError, match=r"`X` is centred.*regress_out.*`\.raw`"):
        cs.tl.simulate(adata, 1, genes="g0")


def test_decoding_raises_on_clipped_uncentered_expression(log_adata):
    scale_expression(log_adata, zero_center=False, max_value=3)
    with pytest.raises(ValueError, match="`max_value` has clipped"):
        compute_decoded_means(add_pca(log_adata))


@pytest.mark.parametrize("raw", ["log", "counts"])
@pytest.mark.parametrize("scaled", [False, True])
def test_raw_only_genes_are_decoded_in_units_of_x(log_adata, raw, scaled):
    expected = log_adata.to_df().mean()
    log_adata.raw = ad.AnnData(log_adata.X if raw == "log" else log_adata.layers["counts"], var=log_adata.var)
    adata = log_adata[:, 10:].copy()
    if scaled:
        scale_expression(adata)
    np.testing.assert_allclose(compute_decoded_means(add_pca(adata)), expected, atol=1e-4)
    assert (
        list(cs.tl.simulate(store_analytic_model(adata, "pca"), 0, n_paths=1, genes=True).var_names) == GENE_NAMES[10:]
    )


def test_decoded_log_expression_is_nonnegative(log_adata):
    assert (
        cs.tl.simulate(store_analytic_model(add_pca(log_adata), "pca", sigma=5.0), 1, n_paths=50, genes=True).X.min()
        == 0
    )


def test_gene_symbols_are_used_in_arguments_and_results(log_adata):
    log_adata.var["symbol"] = pd.Categorical([*GENE_NAMES[:-2], "twice", "twice"])
    log_adata.var_names = [f"ENSG{i}" for i in range(30)]
    log_adata.obs["side"] = np.where(add_pca(log_adata).obsm["X_pca"][:, 1] > 0, "up", "down")
    log_adata.raw = log_adata.copy()
    adata = store_analytic_model(add_pca(log_adata[:, 1:].copy()), "pca")
    simulation = cs.tl.simulate(adata, 1, n_paths=5, genes=["g3", "g0"], gene_symbols="symbol")
    assert simulation.var["symbol"].to_dict() == {"ENSG3": "g3", "ENSG0": "g0"}
    cs.tl.cluster_paths(simulation, 1, genes="g0", gene_symbols="symbol")
    cs.tl.velocity(adata, genes="g3", gene_symbols="symbol")
    assert list(adata.var_names[adata.var["exact_velocity_genes"]]) == ["ENSG3"]
    fast_options = {"n_paths": 10, "n_resamples": 0}
    assert set(cs.tl.perturb(adata, {"g3": 0}, "side", gene_symbols="symbol", min_r2=0, **fast_options)["gene"]) == {
        "g3"
    }
    cs.tl.fates(adata, "side", n_paths=200)
    assert set(cs.tl.drivers(adata, gene_symbols="symbol", n_resamples=0)["gene"]) == set(log_adata.var["symbol"])
    options = {"apoptosis": [], "time_unit": "days"}
    cs.pp.growth_prior(adata, proliferation=["g0", "g1"], gene_symbols="symbol", **options)
    cs.pp.growth_prior(log_adata, proliferation=["ENSG0", "ENSG1"], **options)
    np.testing.assert_allclose(adata.obs["growth"], log_adata.obs["growth"], atol=1e-5)
    with pytest.raises(KeyError, match="pass `gene_symbols='symbol'`"):
        cs.tl.velocity(adata, genes="g3")
    with pytest.raises(ValueError, match="occur twice"):
        cs.tl.velocity(adata, genes="twice", gene_symbols="symbol")


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_duplicate_gene_name_does_not_affect_unique_genes(log_adata):
    log_adata.var_names = [*GENE_NAMES[:-1], GENE_NAMES[-2]]
    adata = store_analytic_model(add_pca(log_adata), "pca")
    assert cs.tl.simulate(adata, 1, n_paths=2, genes=True).n_vars == 30
    adata = adata[:, ::-1].copy()
    cs.tl.velocity(adata)
    assert adata.var["exact_velocity_genes"].tolist() == [False] * 2 + [True] * 28


def read_expression(adata, layer=None):
    reader = ExpressionReader.from_adata(adata, layer)
    values = reader.read_genes(np.arange(adata.n_obs), np.arange(len(reader.gene_names)))
    return pd.DataFrame(values, columns=reader.gene_names)[GENE_NAMES].to_numpy()


@pytest.mark.parametrize("log_base", [2, 10])
@pytest.mark.parametrize("record", ["correct", "absent", "stale"])
@pytest.mark.parametrize(("raw_content", "is_scaled"), [("counts", False), ("counts", True), ("natural log", False)])
def test_raw_only_genes_use_log_base_of_x(log_adata, log_base, record, raw_content, is_scaled):
    log_adata.raw = ad.AnnData(
        log_adata.layers["counts"] if raw_content == "counts" else log_adata.X.copy(), var=log_adata.var
    )
    log_adata.X = log_adata.X / np.float32(np.log(log_base))
    if record != "absent":
        log_adata.uns["log1p"] = {"base": log_base if record == "correct" else None}
    adata = log_adata[:, 10:].copy()
    if is_scaled:
        scale_expression(adata)
    np.testing.assert_allclose(read_expression(adata), log_adata.X.toarray(), atol=1e-4)


def test_raw_counts_use_recorded_uncommon_log_base(log_adata):
    log_adata.raw = ad.AnnData(log_adata.layers["counts"], var=log_adata.var)
    log_adata.X, log_adata.uns["log1p"] = log_adata.X / np.float32(np.log(3)), {"base": np.array([3.0])}
    np.testing.assert_allclose(read_expression(log_adata[:, 10:].copy()), log_adata.X.toarray(), atol=1e-4)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_seuratdisk_raw_genes_are_decoded_by_index_column(log_adata, is_scaled):
    expected = log_adata.X.toarray().mean(0)
    adata = log_adata[:, 10:].copy()
    if is_scaled:
        scale_expression(adata)
        adata.var = adata.var[[]]
    adata.raw = ad.AnnData(log_adata.X, var=pd.DataFrame({"_index": GENE_NAMES}).rename(index=str))
    np.testing.assert_allclose(compute_decoded_means(add_pca(adata)), expected, atol=1e-4)
    np.testing.assert_allclose(compute_decoded_means(adata, gene_symbols="_index"), expected, atol=1e-4)


@pytest.mark.parametrize("rows", [slice(None), slice(100, None)], ids=["all cells", "subset"])
@pytest.mark.parametrize("zero_center", [True, False])
@pytest.mark.parametrize("mask_form", ["column", "array", "deleted column", "two columns"])
def test_masked_scaling_is_inverted(log_adata, mask_form, zero_center, rows):
    log_adata.X = log_adata.X.toarray()
    expected = log_adata.X.copy()
    log_adata.obs["first"] = np.arange(log_adata.n_obs) % 3 > 0
    log_adata.obs["second"] = ~log_adata.obs["first"]
    sc.pp.scale(
        log_adata,
        zero_center=zero_center,
        mask=log_adata.obs["first"].to_numpy() if mask_form == "array" else "obs.first",
    )
    if mask_form == "two columns":
        sc.pp.scale(log_adata, zero_center=zero_center, mask="obs.second")
    if mask_form == "deleted column":
        del log_adata.obs["first"]
    adata = log_adata[rows].copy()
    np.testing.assert_allclose(read_expression(adata), expected[rows], atol=1e-4)
    np.testing.assert_allclose(compute_decoded_means(add_pca(adata)), expected[rows].mean(0), atol=1e-4)


@pytest.mark.parametrize("mask_form", ["column", "array"])
def test_stale_masked_moments_do_not_change_restored_expression(log_adata, mask_form):
    expected = log_adata.X.toarray()
    log_adata.X, log_adata.obs["first"] = expected.copy(), np.arange(log_adata.n_obs) % 3 > 0
    sc.pp.scale(log_adata, mask="obs.first" if mask_form == "column" else log_adata.obs["first"].to_numpy())
    log_adata.X = expected.copy()
    np.testing.assert_array_equal(read_expression(log_adata), expected)


@pytest.mark.filterwarnings("ignore:.*mask_obs:FutureWarning")
@pytest.mark.parametrize("mask_argument", [{"mask": "obs.first"}, {"mask_obs": "first"}])
def test_masked_scaling_of_continuous_data_is_inverted_by_column(log_adata, mask_argument):
    """Without centering or tied values, only the named column identifies the scaled cells."""
    expected = np.random.default_rng(0).gamma(2, np.linspace(0.05, 0.3, 30), log_adata.shape)
    log_adata.X, log_adata.obs["first"] = expected.copy(), np.arange(log_adata.n_obs) % 3 > 0
    sc.pp.scale(log_adata, zero_center=False, **mask_argument)
    np.testing.assert_allclose(read_expression(log_adata), expected, atol=1e-6)


def test_masked_scaling_with_overwritten_moments_raises(log_adata):
    log_adata.X = log_adata.X.toarray()
    for time in (0, 1):
        sc.pp.scale(log_adata, mask=(log_adata.obs["time"] == time).to_numpy())
    with pytest.raises(ExpressionUnavailableError, match=r"`\.raw`"):
        read_expression(log_adata)
