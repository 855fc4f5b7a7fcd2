"""Analyses of fitted models, compared with the ground truth of generated time courses."""

import anndata as ad
import numpy as np
import pytest

import cellsde as cs


def test_fates_drivers_and_knockouts_match_generator(fitted):
    cs.tl.fates(fitted, "cell_type", key_added="fates")
    true_fates, var = fitted.obsm["true_fates"], fitted.var
    # Over 10 seeds of the fit and the paths, the error is 0.064 (SD 0.001) for the FBSDE and 0.071 (SD 0.003) for the
    # jump diffusion.
    assert abs(fitted.obsm["fates"][true_fates.columns] - true_fates).mean(axis=None) < 0.1

    drivers = list(var.query("role == 'driver'")["fate"].items())
    ranks = cs.tl.drivers(fitted, fates_key="fates", n_resamples=0).set_index(["gene", "fate"])["rank"]
    assert (ranks[drivers] <= 10).mean() >= 0.8

    unrelated_genes = list(var.query("role == 'unrelated'").index[:3])
    options = {"min_r2": 0, "n_paths": 1000, "n_matched": 0, "n_resamples": 0, "screen": True, "throughout": True}
    screen = cs.tl.perturb(fitted, [*dict(drivers[::6]), *unrelated_genes], "cell_type", **options)
    change = screen.set_index(["gene", "fate"])["change"]
    assert change[drivers[::6]].max() < -0.05
    assert abs(change[unrelated_genes]).mean() < 0.03


@pytest.mark.parametrize("fit_name", ["fit_fbsde", "fit_jump_diffusion"])
def test_transitions_keep_closed_clusters_separate_when_one_doubles(fit_name):
    rng, time = np.random.default_rng(0), np.repeat([0, 1, 2], 400)
    is_right = rng.random(len(time)) < 2**time / (1 + 2**time)
    adata = ad.AnnData(obsm={"X_state": rng.normal(scale=0.5, size=(len(time), 2)) + np.outer(is_right, [6, 0])})
    adata.obs = adata.obs.assign(time=time, right=is_right)
    cs.pp.growth_prior(adata, "time", closed="right")
    getattr(cs.tl, fit_name)(adata, "time", "state", growth_key="growth", progress=False)
    table = cs.get.transitions(adata, "right", 0, 2, n_paths=4000)
    assert max(table.loc["False", "True"], table.loc["True", "False"]) < 0.05
    assert table.attrs["mass"]["True"] == pytest.approx(is_right[time == 2].mean(), abs=0.05)
