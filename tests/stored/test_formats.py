"""Models that a release stored reproduce the outputs that were recorded with them."""

from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
import pytest

import cellsde as cs
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.schema import FORMAT_VERSION
from tests.stored.reference_outputs import PATH_COUNT, compute_coefficients, compute_moments
from tests.support import assert_unchanged, fit_minimal_model

FIXTURE_DIRECTORIES = [Path(__file__).with_name(name) for name in ("format_1", "format_2")]
STORED_MODELS = [
    pytest.param(directory, key, id=f"{directory.name}-{key}")
    for directory in FIXTURE_DIRECTORIES
    for key in sorted({name.split(".")[0] for name in np.load(directory / "answers.npz")})
]
#: Models of format 1 with stored velocities. They were fitted on 40 cells at each of the times 0, 1 and 2.
VELOCITY_FIXTURE = Path(__file__).with_name("format_1.h5ad")


@cache
def read_fixture(fixture_directory):
    return ad.read_h5ad(fixture_directory / "course.h5ad")


def read_reference_outputs(fixture_directory, key, section):
    outputs, prefix = np.load(fixture_directory / "answers.npz"), f"{key}.{section}."
    return {name.removeprefix(prefix): outputs[name] for name in outputs if name.startswith(prefix)}


def compute_width_correction(adata):
    """Return the current FBSDE velocity minus that of format 1, in closed form, with shape (cells, dimensions).

    The velocity averages the warm start's displacement over a quarter of each adjacent interval. For this fixture's
    single Gaussian per interval, the displacement is that of the mean, plus `(x - mean) * (later_sd / sd - 1)`.
    Format 1 interpolated `later_sd` linearly between the snapshots. The current code uses the stored standard
    deviations, which the drifts also follow.
    """
    parameters, units = adata.uns["fbsde"]["parameters"], adata.uns["fbsde"]["units"]
    assert (parameters["mixture.weights"][:, 0, 0] == 1).all()
    assert not parameters["mixture.signal"].any()
    means = parameters["mixture.means"][:, :, 0] * units["scale"] + units["centre"]
    deviations = np.sqrt(parameters["mixture.variances"][:, :, 0])
    x, time, window = adata.obsm["X_state"], adata.obs["time"].to_numpy(), 0.25
    displacement, duration = np.zeros_like(x), np.zeros((len(x), 1))
    for interval in (0, 1):
        for direction, rows in ((1, time == interval), (-1, time == interval + 1)):
            mean, deviation = means[interval, ::direction][0], deviations[interval, ::direction]
            stored_deviation = deviation[7:9].mean(0)  # The window ends after 7.5 of the interval's 30 steps.
            linear_deviation = (1 - window) * deviation[0] + window * deviation[-1]
            displacement[rows] += direction * (stored_deviation - linear_deviation) / deviation[0] * (x[rows] - mean)
            duration[rows] += window
    return displacement / duration


def test_every_format_version_has_fixtures():
    assert [directory.name for directory in FIXTURE_DIRECTORIES] == [f"format_{n + 1}" for n in range(FORMAT_VERSION)]


@pytest.mark.parametrize(("fixture_directory", "key"), STORED_MODELS)
def test_coefficients_equal_reference_outputs(fixture_directory, key):
    actual = compute_coefficients(read_fixture(fixture_directory), key)
    expected = read_reference_outputs(fixture_directory, key, "coefficients")
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=5e-4, atol=2e-4, err_msg=name)


@pytest.mark.parametrize(("fixture_directory", "key"), STORED_MODELS)
def test_simulated_moments_match_reference_outputs(fixture_directory, key):
    actual = compute_moments(read_fixture(fixture_directory), key)
    expected = read_reference_outputs(fixture_directory, key, "moments")
    standard_error = expected["deviation"] * np.sqrt(2 / PATH_COUNT)  # Of the difference of two independent means.
    np.testing.assert_array_less(abs(actual["mean"] - expected["mean"]), 4.5 * standard_error + 1e-4)
    np.testing.assert_allclose(actual["deviation"], expected["deviation"], rtol=0.1, atol=1e-4)


@pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_fates_and_simulation_are_valid_only_for_their_model(fixture_directory):
    adata, sim = read_fixture(fixture_directory).copy(), ad.read_h5ad(fixture_directory / "simulation.h5ad")
    assert cs.pl.fates(adata, basis="state", key="fbsde_growing").collections
    assert cs.pl.trajectories(adata, sim, basis="state").collections
    with pytest.raises(ValueError, match="another fit"):
        cs.pl.fates(adata, basis="state", key="fbsde", fates_key="fbsde_growing_fates")
    with pytest.raises(ValueError, match="another fit"):
        cs.pl.trajectories(adata, sim, basis="state", key="fbsde")


@pytest.mark.parametrize(("fixture_directory", "key"), STORED_MODELS)
def test_loading_restores_settings_without_modifying_adata(fixture_directory, key):
    with assert_unchanged(adata := read_fixture(fixture_directory)):
        settings = load_fit(adata, key).settings
    assert settings.n_updates == 30
    if key.startswith("fbsde"):
        assert (settings.kind, settings.n_euler_steps, settings.width) == ("fbsde", 12, 8)
    elif key.startswith("jump_diffusion"):
        assert (settings.kind, settings.warm_steps, settings.width) == ("jump_diffusion", 50, 8)
    else:
        assert (settings.kind, settings.warm_steps) == ("ou", 50)


@pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda directory: directory.name)
def test_new_results_of_stored_model_are_saved_and_removed_by_refit(fixture_directory, tmp_path):
    adata = read_fixture(fixture_directory).copy()
    cs.tl.fates(adata, "side", key="fbsde_growing", n_paths=200)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    adata = ad.read_h5ad(tmp_path / "saved.h5ad")
    assert cs.pl.fates(adata, basis="state", key="fbsde_growing").collections
    assert "fbsde_growing_fates" not in fit_minimal_model(adata, key_added="fbsde_growing").obsm


@pytest.mark.parametrize("kind", ["fbsde", "jump_diffusion", "ou"])
def test_stored_velocity_is_reproduced_in_basis_and_genes(kind):
    adata = ad.read_h5ad(VELOCITY_FIXTURE)
    correction = compute_width_correction(adata) if kind == "fbsde" else np.zeros((adata.n_obs, 2))
    expected_basis = adata.obsm[f"{kind}_velocity_state"] + correction
    expected_genes = adata.layers[f"{kind}_velocity"] + correction @ adata.uns[kind]["genes"]["slopes"]
    cs.tl.velocity(adata, "state", key=kind)
    cs.tl.velocity(adata, key=kind)
    np.testing.assert_allclose(adata.obsm[f"{kind}_velocity_state"], expected_basis, atol=1e-4)
    np.testing.assert_allclose(adata.layers[f"{kind}_velocity"], expected_genes, atol=1e-4)


@pytest.mark.parametrize("kind", ["fbsde", "jump_diffusion", "ou"])
def test_stored_model_simulates_true_mean_and_growth(kind):
    adata = ad.read_h5ad(VELOCITY_FIXTURE)
    sim = cs.tl.simulate(adata, 2, key=kind)
    np.testing.assert_allclose(sim.obsm["X_state"].mean(0), [2, -1], atol=0.4)
    np.testing.assert_allclose(sim.obs["weight"], np.exp(0.2), rtol=1e-4)
    assert len(cs.get.model(adata, kind).history)
