import os
from pathlib import Path

import anndata as ad
import matplotlib
import numpy as np
import pytest
import scanpy as sc
from hypothesis import settings
from matplotlib import pyplot as plt

import cellsde as cs

# Its autouse fixture registers the analytic model.
pytest_plugins = ["tests.analytic"]

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def published_data_directory():
    """The directory of the published datasets."""
    if not os.environ.get("CELLSDE_DATA"):
        pytest.skip("CELLSDE_DATA is unset: set it to the directory of the published datasets")
    return Path(os.environ["CELLSDE_DATA"])


@pytest.fixture(scope="session")
def make_moving_gaussian():
    """A factory for a Gaussian that moves at `velocity`: `n` cells per time, in `obsm["X_state"]` and `obs["time"]`."""

    def make_adata(times=(0, 0.5, 2, 4), velocity=(1.0, -0.5), n=300, width=0.5, seed=0):
        time = np.repeat(np.asarray(times, dtype=float), n)
        noise = np.random.default_rng(seed).normal(size=(len(time), len(velocity)))
        adata = ad.AnnData(obs={"time": time}, obsm={"X_state": np.outer(time, velocity) + width * noise})
        adata.obs_names = [f"cell{i}" for i in range(len(time))]
        return adata

    return make_adata


@pytest.fixture(scope="session")
def _differentiation():
    adata = cs.datasets.differentiation()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 15)
    # A nonlinear function of the PCs replaces UMAP, which spends half a minute compiling.
    z = adata.obsm["X_pca"] / adata.obsm["X_pca"][:, 0].std()
    adata.obsm["X_umap"] = np.column_stack([z[:, 0] + 0.2 * z[:, 1] ** 2, 2 * np.tanh(z[:, 1] / 2) + 0.2 * z[:, 2]])
    return adata


@pytest.fixture(scope="session")
def _fbsde(_differentiation):
    return cs.tl.fit_fbsde(_differentiation, "day", "pca", progress=False, copy=True)


@pytest.fixture(scope="session")
def _jump_diffusion(_differentiation):
    return cs.tl.fit_jump_diffusion(_differentiation, "day", "pca", progress=False, copy=True)


@pytest.fixture
def differentiation(_differentiation):
    """The generated differentiation, log-normalised, with `X_pca` and `X_umap`, and no model."""
    return _differentiation.copy()


@pytest.fixture
def fbsde(_fbsde):
    """The generated differentiation with a default FBSDE fit."""
    return _fbsde.copy()


@pytest.fixture
def jump_diffusion(_jump_diffusion):
    """The generated differentiation with a default jump diffusion fit."""
    return _jump_diffusion.copy()


@pytest.fixture(params=["fbsde", "jump_diffusion"])
def fitted(request):
    """The generated differentiation, parametrised over the fitted models."""
    return request.getfixturevalue(request.param)
