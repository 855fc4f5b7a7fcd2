import numpy as np
import pytest

import cellsde as cs
from tests.analytic import make_snapshots, store_analytic_model


def make_cluster_model(drift, sigma=0.2, centres=((-1, 0), (1, 0))):
    """Return 400 cells in narrow clusters at `centres`, with an exact model of `drift` and `sigma`."""
    x = np.tile(centres, (400 // len(centres), 1)) + 0.1 * np.random.default_rng(0).normal(size=(400, 2))
    return store_analytic_model(make_snapshots(x, np.repeat([0.0, 4.0], 200)), drift=drift, sigma=sigma)


def test_double_well_has_two_attractors_and_saddle_between_clusters():
    fixed_points = cs.tl.attractors(
        make_cluster_model("double_well", centres=((-1, 0), (-0.7, 0.3), (0.7, 0.3), (1, 0)))
    )
    assert fixed_points["kind"].tolist() == ["attractor", "attractor", "saddle"]
    np.testing.assert_allclose(np.stack(fixed_points["position"]), [[-1, 0], [1, 0], [0, 0.6]], atol=1e-3)
    hessian = np.array([[4.88, 2.4], [2.4, 2]])
    np.testing.assert_allclose(fixed_points["eigenvalues"][1], -np.linalg.eigvalsh(hessian), rtol=1e-3)
    np.testing.assert_allclose(fixed_points["eigenvalues"][2], [1, -2], rtol=1e-3)


def test_fixed_points_far_from_cells_are_excluded():
    fixed_points = cs.tl.attractors(make_cluster_model("four_wells"))
    np.testing.assert_allclose(np.stack(fixed_points["position"]), [[-1, 0], [1, 0], [0, 0]], atol=1e-3)


@pytest.mark.parametrize("drift", ["wind", "brownian"])
def test_drift_without_isolated_zero_has_no_fixed_points(drift):
    assert cs.tl.attractors(make_cluster_model(drift)).empty


def test_most_probable_path_of_double_well_passes_through_saddle():
    path = cs.tl.most_probable_path(make_cluster_model("double_well"), [-1, 0], [1, 0], duration=10)
    a, b = path.obsm["X"].T
    assert b[abs(a).argmin()] == pytest.approx(0.6, abs=0.03)
    assert path.uns["no_jump_probability"] == 1


def test_most_probable_path_of_ou_process_matches_closed_form():
    start, end, rates, sigma = np.array([1.0, -1.0]), np.array([2.0, 1.5]), np.array([1.5, 0.5]), 0.3
    path = cs.tl.most_probable_path(make_cluster_model("ou", sigma), start, end, duration=3, start_time=1)
    t = path.obs["time"].to_numpy()[:, None] - 1
    expected_path = (start * np.sinh(rates * (3 - t)) + end * np.sinh(rates * t)) / np.sinh(3 * rates)
    np.testing.assert_allclose(path.obsm["X"], expected_path, atol=2e-3)
    axis_actions = rates * (end - start * np.exp(-3 * rates)) ** 2 / (sigma**2 * -np.expm1(-6 * rates))
    assert path.uns["action"] == pytest.approx(axis_actions.sum() - 3 * rates.sum() / 2, rel=1e-3)


def test_most_probable_path_uses_mean_of_selected_cells_as_endpoint():
    adata = make_cluster_model("ou")
    path = cs.tl.most_probable_path(adata, adata.X[:, 0] < 0, "cell1", n_steps=4)
    np.testing.assert_allclose(path.obsm["X"][[0, -1]], [adata.X[adata.X[:, 0] < 0].mean(0), adata.X[1]])
    assert path.obs["time"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": [0, 0, 0]}, "one state of 2"),
        ({"end": [np.nan, 0]}, "of which 1 are finite"),
        ({"end": "nobody"}, "aren't among"),
        ({"duration": 0}, "duration"),
        ({"duration": 1e6}, "nearer time"),
        ({"n_steps": 1}, "n_steps"),
    ],
)
def test_most_probable_path_rejects_invalid_arguments(arguments, message):
    with pytest.raises((KeyError, ValueError), match=message):
        cs.tl.most_probable_path(make_cluster_model("ou"), **{"start": [0, 0], "end": [1, 1], **arguments})
