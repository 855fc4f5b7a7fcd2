import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scanpy as sc
from scipy import sparse

import cellsde as cs
from cellsde.tl import _velocity
from tests.support import FIT_FUNCTIONS, assert_unchanged, fit_minimal_model


def compute_cosine_similarities(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def test_gene_velocity_uses_pca_loadings_and_matches_ground_truth(fitted):
    fitted.layers["velocity"] = fitted.layers["true_velocity"].copy()
    key = cs.get.model(fitted).kind
    cs.tl.velocity(fitted)
    velocity = fitted.layers[f"{key}_velocity"]
    np.testing.assert_allclose(velocity, fitted.obsm[f"{key}_velocity_pca"] @ fitted.varm["PCs"].T, atol=1e-3)
    assert np.median(compute_cosine_similarities(velocity, fitted.layers["true_velocity"])) > 0.7
    assert fitted.var[f"{key}_velocity_genes"].all()
    np.testing.assert_array_equal(fitted.layers["velocity"], fitted.layers["true_velocity"])


def test_velocity_in_nonlinear_embedding_follows_chain_rule(fbsde):
    z, v = fbsde.obsm["X_pca"], fbsde.obsm["fbsde_velocity_pca"]
    fbsde.obsm["X_nonlinear"] = np.column_stack([z[:, 0] + 0.1 * z[:, 1] ** 2, z[:, 2]])
    cs.tl.velocity(fbsde, "nonlinear")
    actual, expected = (
        fbsde.obsm["fbsde_velocity_nonlinear"],
        np.column_stack([v[:, 0] + 0.2 * z[:, 1] * v[:, 1], v[:, 2]]),
    )
    assert np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.15


def test_gene_velocity_is_preserved_after_slicing_and_reordering_genes(fbsde, monkeypatch):
    cs.tl.velocity(fbsde)
    sliced = fbsde[:, ::-3].copy()
    monkeypatch.setattr(_velocity, "MAX_LAYER_VALUES", 20_000)
    with assert_unchanged(sliced), pytest.raises(ValueError, match="at most 6 with `genes=`"):
        cs.tl.velocity(sliced)
    cs.tl.velocity(sliced, genes=sliced.var_names[[7, 2]])
    layer = sliced.layers["fbsde_velocity"]
    assert sparse.issparse(layer)
    assert np.flatnonzero(sliced.var["fbsde_velocity_genes"]).tolist() == [2, 7]
    np.testing.assert_allclose(
        layer.toarray(),
        fbsde.layers["fbsde_velocity"][:, ::-3] * sliced.var["fbsde_velocity_genes"].to_numpy(),
        atol=1e-5,
    )


@pytest.fixture
def linear_genes(make_moving_gaussian):
    """Genes that are exactly linear in the state, with zeros, and their slopes."""
    gaussian_adata = make_moving_gaussian(n=30)
    slopes = np.random.default_rng(0).normal(size=(2, 6))
    matrix = gaussian_adata.obsm["X_state"] @ slopes
    return ad.AnnData(matrix - matrix.min(0), gaussian_adata.obs, obsm=dict(gaussian_adata.obsm)), slopes


@pytest.mark.filterwarnings("ignore:Writing zarr v2")
@pytest.mark.parametrize(
    "matrix_format", ["dense", "csr", "csc", "scaled", "unscaled again", "dask", "zarr", "backed", "backed csr"]
)
def test_genes_are_decoded_from_every_matrix_format(linear_genes, matrix_format, tmp_path):
    adata, slopes = linear_genes
    expression = adata.X.copy()
    if "cs" in matrix_format:
        adata.X = (sparse.csc_matrix if matrix_format == "csc" else sparse.csr_matrix)(adata.X)
    if "scaled" in matrix_format:
        sc.pp.scale(adata)
    if matrix_format == "unscaled again":
        adata.X = expression.copy()
    if matrix_format == "dask":
        adata.X = da.from_array(adata.X, (50, -1)).map_blocks(sparse.csr_matrix)
    if matrix_format == "zarr":
        adata.write_zarr(tmp_path / "a.zarr")
        adata.X = da.from_zarr(tmp_path / "a.zarr", "X")
    if "backed" in matrix_format:
        adata.write_h5ad(tmp_path / "a.h5ad")
        adata = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
        adata.file.close()
    cs.tl.velocity(fit_minimal_model(adata))
    np.testing.assert_allclose(adata.layers["fbsde_velocity"], adata.obsm["fbsde_velocity_state"] @ slopes, atol=1e-4)
    simulation = cs.tl.simulate(adata, 0, start="cell3", n_paths=1, genes=True)
    np.testing.assert_allclose(simulation.X, expression[[3]], atol=1e-4)
    np.testing.assert_allclose(simulation.var["r2"], 1, atol=1e-4)


def test_loadings_inconsistent_with_basis_are_ignored(linear_genes):
    adata, slopes = linear_genes
    adata.varm["PCs"] = np.eye(6)[:, :2]
    cs.tl.velocity(fit_minimal_model(adata))
    np.testing.assert_allclose(adata.layers["fbsde_velocity"], adata.obsm["fbsde_velocity_state"] @ slopes, atol=1e-4)


def test_decoder_is_robust_to_outlier_cell(linear_genes):
    adata, slopes = linear_genes
    adata.obsm["X_state"][40] += 1000
    cs.tl.velocity(fit_minimal_model(adata))
    np.testing.assert_allclose(adata.layers["fbsde_velocity"], adata.obsm["fbsde_velocity_state"] @ slopes, rtol=1e-3)


def test_gene_velocity_requires_expression_matrix(make_moving_gaussian):
    with pytest.raises(ValueError, match="can't be mapped to genes"):
        cs.tl.velocity(fit_minimal_model(make_moving_gaussian(n=10)))


@pytest.mark.usefixtures("published_data_directory")
@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_klein_gene_changes_match_observed_means(kind):
    adata = cs.datasets.klein()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=500)
    sc.pp.pca(adata, 20)
    FIT_FUNCTIONS[kind](adata, "time", progress=False)
    cs.tl.velocity(adata)
    is_variable = adata.var["highly_variable"].to_numpy()
    assert np.array_equal(adata.var[f"{kind}_velocity_genes"], is_variable)

    means = adata[:, is_variable].to_df().groupby(adata.obs["time"]).mean()
    simulation = cs.tl.simulate(adata, [0, 7], genes=is_variable)
    decoded = simulation.to_df().groupby(simulation.obs["time"]).mean()
    initial_velocity = adata.layers[f"{kind}_velocity"][adata.obs["time"] == 0][:, is_variable].mean(0)
    for actual, observed, min_correlation in (
        (decoded.loc[7] - decoded.loc[0], means.loc[7] - means.loc[0], 0.95),
        (initial_velocity, (means.loc[2] - means.loc[0]) / 2, 0.8),
    ):
        assert np.corrcoef(actual, observed)[0, 1] >= min_correlation
        assert 0.67 < np.linalg.norm(actual) / np.linalg.norm(observed) < 1.5


def test_genes_without_measured_velocity_follow_snapshots(make_moving_gaussian):
    gaussian_adata = make_moving_gaussian(times=(0, 1, 2), velocity=(2, 2, 2, 2))
    adata = ad.AnnData(
        gaussian_adata.obsm["X_state"],
        gaussian_adata.obs,
        layers={"measured": np.tile([2, 2, np.nan, np.nan], (900, 1))},
    )
    fit_minimal_model(adata, basis="X", velocity_key="measured")
    np.testing.assert_allclose(adata.obsm["fbsde_velocity_X"].mean(0), 2, rtol=0.1)
