"""A model that is registered as the contributor guide describes works with every analysis and plot."""

import logging
import subprocess
import sys
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

import cellsde as cs
from cellsde._adata.store.entries import load_fit
from cellsde._models.registry import MODEL_REGISTRY
from tests.toy import TOY_SPEC, fit_toy

EQUILIBRIUM, INITIAL_OFFSET = np.array([6.0, 3.0]), np.array([-3, 1])
PATH_OPTIONS, REFIT_OPTIONS = {"n_paths": 500}, {"n_resamples": 2}
FIT_FUNCTION_NAMES = [name for name in cs.tl.__all__ if name.startswith("fit_")]
ANALYSIS_NAMES = [
    f"{package}.{name}"
    for package in ("tl", "get")
    for name in getattr(cs, package).__all__
    if name not in {*FIT_FUNCTION_NAMES, "jump_evidence"}
]


@pytest.fixture(scope="module")
def toy_adata(tmp_path_factory):
    """Cells that relax to `EQUILIBRIUM` at rate 2, with a toy model and fates, after a round trip through h5ad."""
    rng, time = np.random.default_rng(0), np.repeat([0, 0.5, 1], 300)
    x = EQUILIBRIUM + np.outer(np.exp(-2 * time), INITIAL_OFFSET) + 0.5 * rng.normal(size=(len(time), 2))
    obs = pd.DataFrame({"time": time, "side": pd.Categorical(np.where(x[:, 1] > 3.1, "up", "down")), "rate": 0.2})
    adata = ad.AnnData(x, obs.rename(index=str), pd.DataFrame(index=["a", "b"]), obsm={"X_umap": np.tanh(x / 5)})
    path = tmp_path_factory.mktemp("toy") / "toy.h5ad"
    with patch.dict(MODEL_REGISTRY, toy=TOY_SPEC):
        fit_toy(adata, "time", "X", growth_key="rate", progress=False)
        cs.tl.fates(adata, "side")
        adata.write_h5ad(path)
        yield ad.read_h5ad(path)


def compute_obsm_result(adata, function, obsm_key, *arguments, **options):
    function(adata, *arguments, **options)
    return adata.obsm[obsm_key]


def cluster_simulated_paths(adata):
    cs.tl.cluster_paths(simulation := cs.tl.simulate(adata, n_paths=50), 2)
    return simulation.obs["cluster"]


def run_cross_validation(adata):
    return cs.tl.cross_validate(adata, baselines="copy previous", n_cells=100, progress=False)


def is_better_than_baseline(scores):
    mean_w1 = scores.groupby("method", observed=True)["w1"].mean()
    return mean_w1["toy"] < mean_w1["copy previous"] / 2


def compare_identical_conditions(adata):
    adata.obs["condition"], adata.obs["well"] = np.arange(adata.n_obs) % 2, np.arange(adata.n_obs) % 3
    options = {"sample_key": "well", "model": "toy", "settings": {"n_updates": 30}}
    return cs.tl.compare(adata, "time", "X", condition_key="condition", **options, **REFIT_OPTIONS)


def compute_query_fates(adata):
    cs.tl.ingest(query := ad.AnnData(adata.X + 1e-3, adata.obs[["time"]], adata.var), adata)
    return query.obsm["toy_fates"]


ANALYSIS_CHECKS = {
    "tl.commitment": lambda adata: cs.tl.commitment(adata)["time"].min() > 0.5,
    "tl.compare": lambda adata: abs(compare_identical_conditions(adata).eval("difference / reference").item()) < 0.5,
    "tl.ingest": lambda adata: (compute_query_fates(adata) - adata.obsm["toy_fates"]).abs().mean(axis=None) < 0.05,
    "get.composition": lambda adata: (
        cs.get.composition(adata, "side", **PATH_OPTIONS).eval("abs(observed - simulated)").max() < 0.1
    ),
    "get.trends": lambda adata: np.allclose(
        cs.get.trends(adata, "a", "side", times=0.25)["mean"], 6 - 3 / np.e**0.5, atol=0.1
    ),
    "tl.velocity": lambda adata: (
        compute_obsm_result(adata, cs.tl.velocity, "toy_velocity_umap", "umap")[:300, 0].min() > 0
    ),
    "tl.simulate": lambda adata: np.allclose(cs.tl.simulate(adata, 4).X.mean(0), EQUILIBRIUM, atol=0.2),
    "tl.cluster_paths": lambda adata: cluster_simulated_paths(adata).nunique() == 2,
    "tl.fates": lambda adata: (
        abs(adata.obsm["toy_fates"]["up"][:300].mean() - (adata.obs["side"][600:] == "up").mean()) < 0.1
    ),
    "tl.ancestors": lambda adata: (
        compute_obsm_result(adata, cs.tl.ancestors, "toy_ancestors", "side", **PATH_OPTIONS)["up"].mean() > 0.9
    ),
    "tl.couplings": lambda adata: np.allclose(cs.tl.couplings(adata, **PATH_OPTIONS)[0, 0.5].sum(1), 1),
    "tl.drivers": lambda adata: (
        cs.tl.drivers(adata, "down", **REFIT_OPTIONS).set_index("gene")["correlation"]["b"] < -0.5
    ),
    "tl.perturb": lambda adata: (
        cs.tl.perturb(adata, "b", "side", **REFIT_OPTIONS).set_index("fate")["change"]["up"] < -0.2
    ),
    "tl.attractors": lambda adata: np.allclose(cs.tl.attractors(adata)["position"].item(), EQUILIBRIUM, atol=0.2),
    "tl.most_probable_path": lambda adata: (
        np.diff(cs.tl.most_probable_path(adata, [3, 4], [5.6, 3.1]).X[:, 0]) > 0
    ).all(),
    "tl.evaluate": lambda adata: is_better_than_baseline(cs.tl.evaluate(adata, n_cells=100)),
    "tl.cross_validate": lambda adata: is_better_than_baseline(run_cross_validation(adata)),
    "tl.resample": lambda adata: cs.tl.resample(adata, 2) is None and adata.obs["toy_growth_sd"].max() < 0.5,
    "get.model": lambda adata: cs.get.model(adata).converged and repr(cs.get.model(adata)).startswith("<Toy"),
    "get.transitions": lambda adata: np.allclose(
        cs.get.transitions(adata, "side", 0, 1, **PATH_OPTIONS).sum(axis=1), 1
    ),
}
PLOT_CALLS = {
    "animate": lambda adata: cs.pl.animate(adata, n_frames=2, ax=(ax := plt.gca())).to_jshtml() and ax,
    "cascade": lambda adata: cs.pl.cascade(adata, "side", "up", **PATH_OPTIONS),
    "compare": lambda adata: cs.pl.compare(compare_identical_conditions(adata.copy())),
    "composition": lambda adata: cs.pl.composition(adata, "side", **PATH_OPTIONS),
    "drivers": lambda adata: cs.pl.drivers(cs.tl.drivers(adata, n_resamples=0)),
    "perturbation": lambda adata: cs.pl.perturbation(cs.tl.perturb(adata, "b", "side", n_resamples=0, **PATH_OPTIONS)),
    "attractors": lambda adata: cs.pl.attractors(adata, cs.tl.attractors(adata)),
    "gene_density": lambda adata: cs.pl.gene_density(adata, "a"),
    "gene_trends": lambda adata: cs.pl.gene_trends(adata, None, "a"),
    "scores": lambda adata: cs.pl.scores(run_cross_validation(adata)),
    "transitions": lambda adata: cs.pl.transitions(adata, "side", 0, 1, **PATH_OPTIONS),
}


@pytest.mark.parametrize("name", ANALYSIS_NAMES)
def test_analysis_of_toy_model_matches_the_generating_process(toy_adata, name):
    assert ANALYSIS_CHECKS[name](toy_adata.copy())


def test_jump_evidence_rejects_toy_model(toy_adata):
    with pytest.raises(ValueError, match="no jumps to test"):
        cs.tl.jump_evidence(toy_adata)


@pytest.mark.parametrize("name", cs.pl.__all__)
def test_plot_of_toy_model_contains_data(toy_adata, name):
    ax = np.ravel(PLOT_CALLS.get(name, getattr(cs.pl, name))(toy_adata))[0]
    assert isinstance(ax, Axes)
    assert ax.has_data()


@pytest.mark.parametrize("name", FIT_FUNCTION_NAMES)
def test_fit_function_trains_its_registered_model(toy_adata, name, caplog):
    adata, kind = toy_adata.copy(), name.removeprefix("fit_")
    with caplog.at_level(logging.INFO, "cellsde"):
        getattr(cs.tl, name)(adata, "time", "X", settings={"n_updates": 2}, device="cpu", progress=False)
    assert f"Fitting {kind!r} in 2 dimensions on cpu." in caplog.messages
    fit, spec = load_fit(adata, kind), MODEL_REGISTRY[kind]
    assert type(fit.process.dynamics) is spec.load_dynamics()
    assert type(fit.settings) is spec.settings
    # The mean of 300 cells has a standard error of 0.5 / √300 = 0.029. The tolerance is 5 of those; the mean moves 2.6.
    simulated_mean = cs.tl.simulate(adata, 1, n_paths=2000, key=kind).X.mean(0)
    np.testing.assert_allclose(simulated_mean, EQUILIBRIUM + np.exp(-2) * INITIAL_OFFSET, atol=0.145)


def test_importing_the_registry_does_not_import_torch():
    script = "import sys, cellsde._models.fitting; print({'torch', 'cellsde._models.registry'} & set(sys.modules))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "{'cellsde._models.registry'}"
