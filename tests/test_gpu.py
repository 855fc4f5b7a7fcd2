import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import cellsde as cs
from cellsde._numerics.distances import compute_energy_distance, compute_mean_pairwise_distance
from tests.support import FIT_FUNCTIONS, fit_minimal_model

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

# The devices have different random generators, so their results are independent Monte Carlo estimates. The standard
# error of each is `mc_error`, the delta-method error of the growth-weighted paths, which is proportional to
# 1 / sqrt(effective path count). For the FBSDE it is 1.1 / sqrt(n_paths): at the default 2,000 paths, two CPU seeds
# differ by more than 0.05 in a third of all pairs. At 32,000 paths the tolerance is 4 * sqrt(2) * 0.0064 = 0.036.
PERTURBATION_PATH_COUNT = 32_000
# Two-sided normal tail probability 6e-5 per fate.
MAX_STANDARD_ERRORS = 4


def compute_knockout_effect(adata, device):
    options = {"n_paths": PERTURBATION_PATH_COUNT, "n_matched": 0, "n_resamples": 0}
    return cs.tl.perturb(adata, "NeuronDriver1", "cell_type", throughout=True, device=device, **options)


def is_within_monte_carlo_error(actual, expected):
    tolerance = MAX_STANDARD_ERRORS * np.hypot(actual["mc_error"], expected["mc_error"])
    return (abs(actual["change"] - expected["change"]) <= tolerance).all()


def test_unavailable_gpu_raises_value_error(make_moving_gaussian):
    with pytest.raises(ValueError, match=r"cuda:99.*\d+ GPUs"):
        fit_minimal_model(make_moving_gaussian(n=10), device="cuda:99")


@requires_gpu
@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_gpu_fit_is_accurate_reproducible_and_loads_without_gpu(make_moving_gaussian, kind, tmp_path):
    adata = make_moving_gaussian()
    adata.obs["growth"] = 0.1
    FIT_FUNCTIONS[kind](adata, "time", "state", growth_key="growth", device="cuda", progress=False)
    velocity_key = f"{kind}_velocity_state"
    np.testing.assert_allclose(adata.obsm[velocity_key].mean(0), [1, -0.5], atol=0.15)
    repeated_velocities = [
        fit_minimal_model(adata.copy(), kind=kind, device="cuda").obsm[velocity_key] for _ in range(2)
    ]
    np.testing.assert_array_equal(*repeated_velocities)

    adata.write_h5ad(tmp_path / "fitted.h5ad")
    script = """
import anndata, numpy, cellsde as cs
numpy.save("endpoints", cs.tl.simulate(anndata.read_h5ad("fitted.h5ad"), 4).obsm["X_state"])
"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True
    )
    expected = cs.tl.simulate(adata, 4, device="cpu").obsm["X_state"]
    np.testing.assert_array_equal(np.load(tmp_path / "endpoints.npy"), expected)


@requires_gpu
@pytest.mark.parametrize("options", [{"loss": "wgan"}, {"jumps": "exponential"}, {"period": 5}])
def test_jump_diffusion_options_produce_finite_paths_on_gpu(make_moving_gaussian, options):
    settings = {"wgan_steps": 3, "n_updates": 3, "warm_steps": 3, "full_matrices": True}
    adata = fit_minimal_model(
        make_moving_gaussian(n=40), kind="jump_diffusion", device="cuda", settings=settings, **options
    )
    assert np.isfinite(cs.tl.simulate(adata, 4, device="cuda").obsm["X_state"]).all()


@requires_gpu
def test_velocity_fates_and_endpoint_distribution_match_between_devices(fitted):
    key, velocities, fates, endpoints = cs.get.model(fitted).kind, {}, {}, {}
    for device in ("cpu", "cuda"):
        cs.tl.velocity(fitted, "pca", device=device)
        cs.tl.fates(fitted, "cell_type", device=device)
        velocities[device] = fitted.obsm[f"{key}_velocity_pca"]
        fates[device] = fitted.obsm[f"{key}_fates"].to_numpy()
        endpoints[device] = cs.tl.simulate(fitted, 7, device=device).obsm["X_pca"]
    np.testing.assert_allclose(velocities["cuda"], velocities["cpu"], atol=1e-3)
    assert abs(fates["cuda"] - fates["cpu"]).mean() < 0.03
    assert compute_energy_distance(endpoints["cuda"], endpoints["cpu"]) < 0.01 * compute_mean_pairwise_distance(
        endpoints["cpu"]
    )


@requires_gpu
def test_knockout_effect_matches_between_devices_within_monte_carlo_error(fitted):
    actual, expected = (compute_knockout_effect(fitted, device) for device in ("cuda", "cpu"))
    assert is_within_monte_carlo_error(actual, expected)
    # Negative control: the tolerance rejects an effect of half the size, a difference of 0.06 in the neuron fraction.
    assert not is_within_monte_carlo_error(actual, expected.assign(change=expected["change"] / 2))
