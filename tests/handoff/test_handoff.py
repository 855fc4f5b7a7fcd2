"""Results of cellsde as input to scVelo and CellRank: `pytest tests/handoff`."""

import anndata as ad
import cellrank as cr
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scvelo as scv

import cellsde as cs

VELOCITY_KEY = "fbsde_velocity"
FINAL_DAY = 7


@pytest.fixture(scope="module")
def fitted_h5ad_path(tmp_path_factory):
    adata = cs.datasets.differentiation(1200)
    # Real datasets are not sorted by time.
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 15)
    # None of these times is exactly representable in float32.
    adata.obs["age"] = (adata.obs["day"] + 0.1).astype("float32")
    # The fit uses only `n_pcs` components, so its velocity has fewer columns than the PCA.
    sc.pp.neighbors(adata, n_pcs=10, transformer="sklearn")
    sc.tl.umap(adata)

    cs.tl.fit_fbsde(adata, "age", progress=False)
    cs.tl.velocity(adata)
    cs.tl.velocity(adata, "umap")
    cs.tl.fates(adata, "cell_type")
    path = tmp_path_factory.mktemp("handoff") / "fitted.h5ad"
    adata.write_h5ad(path)
    return path


@pytest.fixture
def adata(fitted_h5ad_path):
    return ad.read_h5ad(fitted_h5ad_path)


def compute_mean_time_increment(adata, transition_matrix):
    """Return the expected change of `obs["day"]` in one transition, averaged over the cells before the final day."""
    day = adata.obs["day"].to_numpy()
    return ((transition_matrix @ day) / np.ravel(transition_matrix.sum(axis=1)) - day)[day < FINAL_DAY].mean()


def compute_cellrank_fates(adata, kernel):
    """Return CellRank's probabilities of absorption in the cell types of the final day, with shape (cells, types)."""
    final_groups = adata.obs[adata.obs["day"] == FINAL_DAY].groupby("cell_type")
    estimator = cr.estimators.GPCCA(kernel)
    estimator.set_terminal_states({name: list(cells.index) for name, cells in final_groups})
    estimator.compute_fate_probabilities(solver="direct", use_petsc=False, show_progress_bar=False)
    fates = estimator.fate_probabilities
    return pd.DataFrame(fates.X, adata.obs_names, fates.names)


def test_scvelo_stream_plot_uses_stored_embedding_velocity(adata, tmp_path):
    expected = adata.obsm[f"{VELOCITY_KEY}_umap"].copy()
    ax = scv.pl.velocity_embedding_stream(adata, vkey=VELOCITY_KEY, basis="umap", color="cell_type", show=False)
    ax.figure.savefig(tmp_path / "stream.png")
    assert len(ax.patches) > 20
    np.testing.assert_array_equal(adata.obsm[f"{VELOCITY_KEY}_umap"], expected)


def test_scvelo_graph_projection_agrees_with_embedding_velocity(adata):
    expected = adata.obsm.pop(f"{VELOCITY_KEY}_umap")
    adata.layers["expression"] = adata.X.toarray()
    scv.tl.velocity_graph(adata, vkey=VELOCITY_KEY, xkey="expression", show_progress_bar=False)
    scv.tl.velocity_embedding(adata, vkey=VELOCITY_KEY, basis="umap")
    actual = adata.obsm[f"{VELOCITY_KEY}_umap"]
    cosines = (expected * actual).sum(1) / np.linalg.norm(expected, axis=1) / np.linalg.norm(actual, axis=1)
    assert np.nanmedian(cosines) > 0.8
    assert compute_mean_time_increment(adata, scv.utils.get_transition_matrix(adata, vkey=VELOCITY_KEY)) > 0.1


@pytest.mark.parametrize(
    "kernel_arguments",
    [{"attr": "obsm", "xkey": "X_fitted", "vkey": f"{VELOCITY_KEY}_pca"}, {"xkey": "expression", "vkey": VELOCITY_KEY}],
    ids=["pca", "genes"],
)
def test_cellrank_velocity_kernel_recovers_true_fates(adata, kernel_arguments):
    adata.layers["expression"] = adata.X.toarray()
    adata.obsm["X_fitted"] = adata.obsm["X_pca"][:, : adata.obsm[f"{VELOCITY_KEY}_pca"].shape[1]]
    kernel = cr.kernels.VelocityKernel(adata, **kernel_arguments).compute_transition_matrix(show_progress_bar=False)
    assert compute_mean_time_increment(adata, kernel.transition_matrix) > 0.1
    fates, true_fates = compute_cellrank_fates(adata, kernel), adata.obsm["true_fates"]
    is_committed = (true_fates.max(axis=1) > 0.9) & (adata.obs["day"] < FINAL_DAY)
    assert (fates.idxmax(axis=1) == true_fates.idxmax(axis=1))[is_committed].mean() > 0.85


def test_cellrank_real_time_kernel_reproduces_fates_from_couplings(adata):
    adata.obs["snapshot"] = adata.obs["age"].astype("category")
    kernel = cr.kernels.RealTimeKernel(adata, "snapshot", couplings=cs.tl.couplings(adata))
    fates = compute_cellrank_fates(adata, kernel.compute_transition_matrix(self_transitions="diagonal"))
    assert abs(fates - adata.obsm["fbsde_fates"][fates.columns]).to_numpy().mean() < 0.05
    assert abs(fates - adata.obsm["true_fates"]).to_numpy().mean() < 0.1
