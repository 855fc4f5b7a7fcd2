import numpy as np
import pytest
from scipy import stats

import cellsde as cs


def test_bursts_have_the_cumulants_of_a_compound_poisson_process():
    adata = cs.datasets.bursts(100_000, [2], rate=0.25, jump=(4, 0), jump_deviation=0.5, diffusion=0.3)
    x, mean_jump_count = adata.obsm["X_state"], 0.25 * 2
    np.testing.assert_allclose(x.mean(0), [mean_jump_count * 4, 0], atol=0.03)
    np.testing.assert_allclose(x.var(0), 1 + 0.3**2 * 2 + mean_jump_count * np.array([16.25, 0.25]), rtol=0.02)
    assert stats.moment(x[:, 0], 3) == pytest.approx(mean_jump_count * (4**3 + 3 * 4 * 0.25), rel=0.05)
    assert adata.obs["n_jumps"].mean() == pytest.approx(mean_jump_count, rel=0.02)


def test_jump_system_displacement_matches_true_velocity():
    adata = cs.datasets.jump_system(50_000, [0.06, 0.08])
    (before, after), velocity = np.split(adata.obsm["X_state"], 2), adata.obsm["true_velocity"][:50_000]
    np.testing.assert_allclose((after.mean(0) - before.mean(0)) / 0.02, velocity.mean(0), rtol=0.1)
    upper, lower = before.sum(1) > 3, before.sum(1) < -3
    np.testing.assert_allclose(velocity[upper], [16, 12] - before[upper] + [4, 40], atol=1e-3)
    np.testing.assert_allclose(velocity[lower], ([-18, -10] - before[lower]) / 0.95 + [4, 40], atol=1e-3)
    assert adata.obs["n_jumps"][:50_000].mean() == pytest.approx(40 * 0.06, rel=0.02)


@pytest.mark.parametrize(
    "generate_dataset", [cs.datasets.bursts, cs.datasets.jump_system, cs.datasets.ring, cs.datasets.switching]
)
def test_states_are_determined_by_seed(generate_dataset):
    first, repeated, other = (generate_dataset(10, rng=seed).obsm["X_state"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


@pytest.mark.parametrize(
    "arguments", [{"n_cells": 0}, {"times": []}, {"times": [0, -1]}, {"rate": -1}, {"jump": [[5]]}, {"jump": [np.nan]}]
)
def test_bursts_invalid_value_error_names_argument(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        cs.datasets.bursts(**arguments)


def test_bursts_scalar_jump_raises_type_error():
    with pytest.raises(TypeError, match="jump"):
        cs.datasets.bursts(jump=5)


def test_switching_upper_branch_switches_at_given_rate():
    adata = cs.datasets.switching(20_000, [2], rate=0.4, n_dims=3, branching=True)
    state, x = adata.obs["state"], adata.obsm["X_state"]
    assert (state == "on").mean() == pytest.approx((1 - np.exp(-0.8)) / 2, abs=0.01)
    for name, centre in {"off": [6, 0, 6], "on": [6, 7, 6], "other": [6, 0, -6]}.items():
        np.testing.assert_allclose(x[state == name].mean(0), centre, atol=0.05)
    np.testing.assert_allclose(adata.obsm["true_velocity"][state == "off"].mean(0), [3, 2.8, 3])


def test_ring_maps_standard_normal_to_circle():
    adata = cs.datasets.ring(4000, radius=3)
    initial_states, circle = (adata.obsm["X_state"][adata.obs["time"] == time] for time in (0, 1))
    np.testing.assert_allclose(np.cov(initial_states.T), np.eye(2), atol=0.1)
    np.testing.assert_allclose(np.linalg.norm(circle, axis=1), 3)
    np.testing.assert_allclose(circle.mean(0), 0, atol=0.15)


@pytest.mark.parametrize("arguments", [{"n_cells": 3}, {"radius": 0}, {"rng": -1}])
def test_ring_invalid_value_error_names_argument(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        cs.datasets.ring(**arguments)
