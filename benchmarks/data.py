"""The benchmark datasets. Each is an AnnData with `obs["time"]` and `obsm["X_state"]`.

Published files are loaded through `cellsde.datasets`. The h5ad files have no public URL: they are read from the
directory `CELLSDE_BENCHMARK_DATA`, which defaults to the parent of `CELLSDE_DATA`.
"""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.decomposition import PCA

import cellsde as cs

BASIS = "X_state"


def build_dataset(x: ArrayLike, time: ArrayLike) -> AnnData:
    """Return an AnnData with coordinates `x` of shape (cells, dimensions) and `time` of shape (cells,)."""
    obs = pd.DataFrame({"time": np.asarray(time, dtype=float)}).rename(index=str)
    return AnnData(obs=obs, obsm={BASIS: np.asarray(x, dtype=float)})


def read_h5ad(name: str) -> AnnData:
    """Return the contents of `{name}.h5ad` in the benchmark data directory."""
    data_directory = os.environ.get("CELLSDE_BENCHMARK_DATA") or Path(os.environ["CELLSDE_DATA"]).parent
    return ad.read_h5ad(Path(data_directory) / f"{name}.h5ad")


def compute_log_expression(adata: AnnData) -> np.ndarray:
    """Return log1p of the counts in `.X`, scaled to 10,000 per cell, as a dense array of shape (cells, genes)."""
    counts = sparse.csr_array(adata.X, dtype=float).toarray()
    return np.log1p(1e4 * counts / counts.sum(1, keepdims=True).clip(min=1))


def _standardize_axes(adata: AnnData) -> AnnData:
    x = adata.obsm[BASIS]
    return build_dataset((x - x.mean(0)) / x.std(0), adata.obs["time"])


def _select_embedding(adata: AnnData, key: str, n_comps: int | None = None) -> AnnData:
    return build_dataset(adata.obsm[key][:, :n_comps], adata.obs["time"])


def _project_to_pcs(adata: AnnData, n_comps: int) -> AnnData:
    pcs = PCA(n_comps, svd_solver="full").fit_transform(compute_log_expression(adata))
    return build_dataset(pcs, adata.obs["time"])


def _bin_pseudotime(adata: AnnData, n_bins: int) -> AnnData:
    rank = adata.obs["time"].rank(method="first").to_numpy() - 1
    return build_dataset(adata.obsm[BASIS], rank * n_bins // len(rank))


def _load_root_pcs() -> AnnData:
    adata = cs.datasets.root()
    return _bin_pseudotime(build_dataset(PCA(10, random_state=0).fit_transform(adata.X), adata.obs["time"]), 8)


def _generate_differentiation_pcs() -> AnnData:
    adata = cs.datasets.differentiation(6000, rng=7)
    adata.obs["time"] = adata.obs["day"]
    return _project_to_pcs(adata, 8)


#: The six datasets that informed the FBSDE's design.
PANEL_DATASETS: dict[str, Callable[[], AnnData]] = {
    "eb_pca": lambda: _select_embedding(cs.datasets.embryoid_bodies("pca"), "X_pca"),
    "eb_phate": lambda: _standardize_axes(_select_embedding(cs.datasets.embryoid_bodies("phate"), "X_phate")),
    "cite": lambda: _standardize_axes(_select_embedding(read_h5ad("cite_hspc"), "X_pca", 5)),
    "emt": lambda: _standardize_axes(_select_embedding(read_h5ad("emt_a549"), "X_ae")),
    "klein": lambda: _standardize_axes(_project_to_pcs(cs.datasets.klein(), 5)),
    "semrau": lambda: _standardize_axes(_project_to_pcs(read_h5ad("semrau_ra"), 5)),
}
#: Other datasets and embeddings, most of them in more dimensions.
CONFIRMATION_DATASETS: dict[str, Callable[[], AnnData]] = {
    "larry_spring": lambda: _standardize_axes(_select_embedding(read_h5ad("larry_spring"), "X_spring")),
    "larry_20_pcs": lambda: _select_embedding(read_h5ad("larry_clones_781"), "X_pca", 20),
    "root_10_pcs": _load_root_pcs,
    "eb_30_pcs": lambda: _select_embedding(read_h5ad("eb_pca100_velocity"), "X_pca", 30),
    "klein_20_pcs": lambda: _project_to_pcs(cs.datasets.klein(), 20),
    "semrau_15_pcs": lambda: _project_to_pcs(read_h5ad("semrau_ra"), 15),
    "generated_8_pcs": _generate_differentiation_pcs,
}
OTHER_DATASETS: dict[str, Callable[[], AnnData]] = {
    "root": lambda: _bin_pseudotime(_standardize_axes(_select_embedding(cs.datasets.root(), "X_umap")), 50),
    "cite_50_pcs": lambda: _select_embedding(read_h5ad("cite_hspc"), "X_pca"),
}


@cache
def load_dataset(name: str) -> AnnData:
    """Return the dataset `name`. The result is cached, so callers must not modify it."""
    return (PANEL_DATASETS | CONFIRMATION_DATASETS | OTHER_DATASETS)[name]()
