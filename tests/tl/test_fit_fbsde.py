import anndata as ad
import numpy as np
import pytest

import cellsde as cs
from cellsde._numerics.distances import compute_energy_distance
from tests.support import assert_unchanged

WARM_START_ONLY = {"n_updates": 0}
SMALL_PAPER_SETTINGS = {
    "n_euler_steps": 6,
    "width": 32,
    "depth": 2,
    "n_updates": 80,
    "learning_rate": 2e-2,
    "n_paths": 48,
}


def fit_snapshots(snapshots, settings=WARM_START_ONLY, obs=(), obsm=(), **options):
    time = np.repeat(np.arange(len(snapshots), dtype=float), [len(x) for x in snapshots])
    adata = ad.AnnData(obs={"time": time, **dict(obs)}, obsm={"X_state": np.concatenate(snapshots), **dict(obsm)})
    cs.tl.fit_fbsde(adata, "time", "state", settings=settings, progress=False, **options)
    return cs.get.model(adata)


def simulate_endpoints(model, x, start, end, path_count=None, growth_mode="divide"):
    x = x[np.arange(path_count or len(x)) % len(x)]
    return model._process.simulate_paths(
        x, start, [end], backward=end < start, growth_mode=growth_mode, rng=np.random.default_rng(0)
    ).x[0]


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_nelson_relation_holds_on_gaussian_bridge():
    first, last = sample_normal(2, 2000, 2)
    model = fit_snapshots([first, 2 * last + [3, 0]], {"crowding": 0})
    for t in (0.25, 0.5, 0.75):
        mean, width = np.array([3 * t, 0]), 1 + t
        x = mean + width * sample_normal(500, 2, seed=1)
        score = model.diffusion(x, t) ** 2 * (mean - x) / width**2
        drift_sum = model.drift(x, t) + model.drift(x, t, backward=True)
        assert np.linalg.norm(drift_sum - score) < 0.15 * np.linalg.norm(score)
        current_velocity = [3, 0] + (x - mean) / width
        assert np.linalg.norm(model.velocity(x, t) - current_velocity) < 0.05 * np.linalg.norm(current_velocity)


def test_reference_loss_is_small_only_under_nelson_relation():
    """Warm-start drifts satisfy the relation. With zero drifts, the term σ²∇log ρ contracts the reference paths."""
    settings = {"sigma": 1.0, "n_updates": 1, "n_euler_steps": 10, "n_paths": 1024, "reference": 1, "bandwidth": 0.4}
    warm_start_loss, cold_start_loss = (
        fit_snapshots(sample_normal(2, 1500, 1), settings | {"warm_start": warm_start})
        .history.query("term == 'reference'")["value"]
        .item()
        for warm_start in (True, False)
    )
    assert warm_start_loss < cold_start_loss / 5


def test_two_branches_among_noise_dimensions_are_recovered_in_both_directions():
    x = sample_normal(4, 600, 50)
    x[..., 0] += np.outer(np.arange(4) * 1.6, np.resize([1, -1], 600))
    model = fit_snapshots(x)
    last, first = simulate_endpoints(model, x[0], 0, 3), simulate_endpoints(model, x[3], 3, 0)
    assert abs(last[:, 0]).mean() == pytest.approx(4.8, rel=0.1)
    assert (abs(last[:, 0]) < 2).mean() < 0.05
    np.testing.assert_allclose([last[:, 1:].std(0), first[:, :-1].std(0)], 1, atol=0.3)


def test_branch_with_one_percent_of_cells_receives_proportional_paths():
    x = 0.5 * sample_normal(3, 1500, 2)
    x[:, ::100, 1] += 3 * np.arange(3)[:, None]
    assert 0.005 < (simulate_endpoints(fit_snapshots(x), x[0], 0, 2, 6000)[:, 1] > 3).mean() < 0.02


def test_paths_follow_curve_of_fifty_snapshots_in_both_directions():
    angle = np.linspace(0, 5, 50)
    centres = 3 * np.column_stack([np.cos(angle), np.sin(angle)])
    x = centres[:, None] + 0.3 * sample_normal(50, 60, 2)
    model = fit_snapshots(x, WARM_START_ONLY | {"n_updates": 2})
    for start, end in ((0, 49), (49, 0), (0, 25)):
        assert compute_energy_distance(simulate_endpoints(model, x[start], start, end, 300), x[end]) < 0.03


@pytest.mark.parametrize("times", [[0, 0.01, 100], [0, 1, 168], [0, 167, 168]])
def test_velocity_has_correct_sign_and_magnitude_with_uneven_intervals(times):
    x, time = sample_normal(900, 5), np.repeat(times, 300).astype(float)
    for positions, speed in ((np.repeat([0, 5, 10], 300), None), (time * 10 / times[-1], 10 / times[-1])):
        adata = ad.AnnData(obs={"time": time}, obsm={"X_state": x + np.outer(positions, np.eye(5)[0])})
        cs.tl.fit_fbsde(adata, "time", "state", settings=WARM_START_ONLY, progress=False)
        middle_velocity = adata.obsm["fbsde_velocity_state"][300:600, 0]
        assert (middle_velocity > 0).all()
        assert speed is None or 1 / 3 < middle_velocity.mean() / speed < 3


def test_paths_from_eight_cells_match_large_target_snapshot():
    first, last = sample_normal(8, 2), sample_normal(3000, 2, seed=1) + 3
    assert compute_energy_distance(simulate_endpoints(fit_snapshots([first, last]), first, 0, 1, 500), last[:500]) < 0.1


def test_clusters_of_identical_cells_remain_separate():
    x = np.repeat([[0.0], [5.0]], 40, axis=0)
    np.testing.assert_allclose(simulate_endpoints(fit_snapshots([x, x + 1]), x, 0, 1), x + 1, atol=0.4)


def test_known_growth_prevents_paths_from_changing_cluster():
    is_growing = np.array([np.arange(300) < path_count for path_count in (150, 200, 240)])
    x = 0.5 * sample_normal(3, 300, 2) + 6 * is_growing[..., None] * [1, 0]
    rates, settings = {"rate": np.log(2) * is_growing.ravel()}, WARM_START_ONLY | {"n_updates": 5, "n_euler_steps": 20}
    crossing_fractions = [
        (
            (
                simulate_endpoints(
                    fit_snapshots(x, settings, rates, growth_key=key, learn_growth=False),
                    x[0],
                    0,
                    2,
                    growth_mode="weigh",
                )[:, 0]
                > 3
            )
            != is_growing[0]
        ).mean()
        for key in ("rate", None)
    ]
    assert crossing_fractions[0] < 0.05 < 0.25 < crossing_fractions[1]


def test_measured_velocities_curve_paths_and_fit_still_converges():
    x = 0.4 * sample_normal(2, 300, 2) + [[[0, 0]], [[3, 0]]]
    measured = np.repeat([[1.0, 1.0], [1.0, -1.0]], 300, axis=0)  # Tangents of an arc.
    measured[::7] = np.nan
    settings = {"n_updates": 5, "n_euler_steps": 20}
    without_velocity, with_velocity = (
        fit_snapshots(x, settings, obsm={"rna": measured}, velocity_key=key) for key in (None, "rna")
    )
    assert (
        abs(simulate_endpoints(without_velocity, x[0], 0, 0.5)[:, 1].mean())
        < 0.1
        < 0.25
        < simulate_endpoints(with_velocity, x[0], 0, 0.5)[:, 1].mean()
    )
    assert with_velocity.velocity(x[0], 0)[:, 1].mean() > 0.7 > -0.7 > with_velocity.velocity(x[1], 1)[:, 1].mean()
    assert "velocity" in set(with_velocity.history["term"])
    assert with_velocity.converged


@pytest.mark.filterwarnings("ignore::cellsde.FitWarning")
def test_crowding_increases_path_dispersion_between_snapshots():
    x, settings = (
        sample_normal(2, 300, 2),
        {"n_updates": 30, "n_euler_steps": 8, "n_paths": 96, "learning_rate": 2e-2, "anchor": 0},
    )
    uncrowded_std, crowded_std = (
        simulate_endpoints(fit_snapshots(x, settings | {"crowding": weight}), x[0], 0, 0.5).std() for weight in (0, 2)
    )
    assert crowded_std > 1.1 * uncrowded_std


@pytest.mark.filterwarnings("ignore::cellsde.FitWarning")
@pytest.mark.parametrize("name", ["FBSDE", "FBSDE_minus", "TrajectoryNet", "TrajectoryNet_plus"])
def test_paper_presets_learn_from_random_weights(name):
    x = 0.5 * sample_normal(2, 200, 2) + [[[0, 0]], [[4, 0]]]
    model = fit_snapshots(x, cs.FBSDESettings.paper(name, **SMALL_PAPER_SETTINGS))
    terms = set(model.history["term"])
    assert ("recall" in terms) == (name in {"FBSDE", "TrajectoryNet_plus"})
    assert ("reference" in terms) == name.startswith("FBSDE")
    np.testing.assert_allclose(simulate_endpoints(model, x[0], 0, 1).mean(0), [4, 0], atol=0.5)
    if name.startswith("FBSDE"):
        np.testing.assert_allclose(simulate_endpoints(model, x[1], 1, 0).mean(0), [0, 0], atol=0.5)
    else:
        np.testing.assert_array_equal(model.velocity(x[0], 0), model.drift(x[0], 0))
        with pytest.raises(ValueError, match="backward"):
            model.drift(x[0], 0, backward=True)


def test_drift_and_velocity_accept_one_time_per_cell(fbsde):
    model, x = cs.get.model(fbsde), fbsde.obsm["X_pca"][:12]
    times = np.random.default_rng(0).uniform(0, 7, 12)
    for field in (model.drift, model.velocity):
        np.testing.assert_allclose(field(x, times), [field(*row) for row in zip(x, times, strict=True)], atol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sigma": 0}, "sigma"),
        ({"recall": -1}, "recall"),
        ({"mixing": -1}, "mixing"),
        ({"horizon": 0}, "horizon"),
        ({"bandwidth": np.nan}, "bandwidth"),
        ({"activation": "tanh"}, "activation"),
        ({"n_euler_steps": 10**6, "width": 4096}, "memory"),
        ({"warm_start": False, "n_updates": 0}, "nothing would be fitted"),
        (dict.fromkeys(("likelihood", "precision", "recall", "sliced"), 0), "ignore the snapshots"),
    ],
)
def test_fit_fbsde_rejects_invalid_settings(make_moving_gaussian, settings, message):
    adata = make_moving_gaussian()
    with assert_unchanged(adata), pytest.raises(ValueError, match=message):
        cs.tl.fit_fbsde(adata, "time", "state", settings=settings)
