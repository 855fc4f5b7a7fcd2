import numpy as np
import pytest

from cellsde._coupling import growth, ways
from cellsde._coupling.connected_components import find_connected_components
from cellsde._coupling.coupling import couple_snapshots
from cellsde._coupling.mixtures import Mixture
from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse


def coupled(clouds, *, learn_growth=True, **known):
    """Give the course of some snapshots at times 0, 1, ..., and its coupling."""
    time, rng = np.repeat(np.arange(len(clouds), dtype=float), [len(x) for x in clouds]), np.random.default_rng(0)
    course = NormalizedTimeCourse.from_observations(Observations(np.concatenate(clouds), time, **known), rng)
    return course, couple_snapshots(course, rng, learn_growth=learn_growth)


def two_types(*n_right, n=600, dim=10, seed=0):
    """Give snapshots of two still types, 12 widths apart, with this many cells on the right."""
    x = np.random.default_rng(seed).normal(size=(len(n_right), n, dim))
    x[..., 0] += 12 * (np.arange(n) < np.array(n_right)[:, None])
    return x


def on_the_right(course, coupling, k):
    return course.units.to_user_state(coupling.mixtures[k].means)[:, 0] > 6


def crossing(course, coupling):
    """Give the chance that a cell on the left of the first snapshot has its descendants on the right of the second."""
    from_left = coupling.intervals[0].matrix[~on_the_right(course, coupling, 0)]
    return from_left[:, on_the_right(course, coupling, 1)].sum() / from_left.sum()


def factors(course, coupling):
    """Give the descendants per cell on the left and on the right."""
    shares, right = coupling.mixtures[0].weights, on_the_right(course, coupling, 0)
    descendants = np.exp(coupling.intervals[0].rates)
    return [np.average(descendants[side], weights=shares[side]) for side in (~right, right)]


def test_a_skewed_cloud_that_stretches_among_many_axes_of_noise_hardly_grows():
    x = np.random.default_rng(0).normal(size=(2, 500, 20))
    x[..., :3] = np.exp(0.6 * x[..., :3]) * [[[1]], [[2]]]
    _, coupling = coupled(x)
    assert len(coupling.mixtures[0].weights) > 30
    assert coupling.mixtures[0].weights @ abs(coupling.intervals[0].rates) < 0.3


def test_overlapping_components_share_their_growth_but_not_across_a_gap():
    x = two_types(200, 200, n=600, dim=20)
    x[..., 1:4] = np.exp(0.3 * x[..., 1:4])
    course, coupling = coupled(x)
    source, right = coupling.mixtures[0], on_the_right(course, coupling, 0)
    assert len(source.weights) > 20
    chance = np.random.default_rng(0).choice([0.5, 1.5], len(right))
    grown = source.weights * chance * np.where(right, 3, 1)
    shared = growth.among_neighbours(source, find_connected_components(course.cells[0], source), source.weights, grown)
    for side in (right, ~right):
        assert shared[side].sum() == pytest.approx(grown[side].sum())
        factor = shared[side].sum() / source.weights[side].sum()
        assert np.median(abs(shared / source.weights / factor - 1)[side]) < 0.1  # It was a half.


def test_the_way_to_a_component_is_its_wasserstein_distance_less_the_reach_of_its_parts():
    def gaussian(mean, deviation):
        return Mixture(None, None, None, np.array([mean], float), np.square([deviation], dtype=float), None, 0)

    narrow, wide, still = gaussian([1, 1], [1.5, 1]), gaussian([21, 1], [5, 1]), np.zeros(2)
    whole = pytest.approx(20**2 + 3.5**2)
    assert ways.to_whole(narrow, wide, still).item() == whole
    assert ways.to_nearest_part(wide, narrow, still).item() == whole
    # Parts of width 2 × 1.5 lie in a Gaussian of width 5 with a standard deviation of 4.
    assert ways.to_nearest_part(narrow, wide, still).item() == pytest.approx((20 - 3 * 4) ** 2 + 3.5**2)
    assert ways.to_nearest_part(narrow, wide, np.array([10, 0])).item() == pytest.approx(3.5**2)


@pytest.mark.parametrize("seed", range(4))
def test_narrow_types_that_widen_within_reach_of_each_other_keep_their_sides(seed):
    x = np.random.default_rng(seed).normal(size=(2, 400, 2)) * [[[0.05]], [[1]]]
    x[..., 0] += 6 + np.outer([0.3, 2.5], np.repeat([-1, 1], 200))
    assert crossing(*coupled(x)) < 0.1


@pytest.mark.parametrize(("before", "after"), [(150, 300), (300, 60), (8, 300)])
def test_a_change_in_shares_across_an_empty_gap_is_growth(before, after):
    fit = coupled(two_types(before, after))
    assert crossing(*fit) < 0.002
    assert factors(*fit) == pytest.approx([(600 - after) / (600 - before), after / before], rel=0.02)


def test_without_growth_the_same_change_is_motion():
    course, coupling = coupled(two_types(150, 300), learn_growth=False)
    assert crossing(course, coupling) == pytest.approx(150 / 450)
    assert not coupling.has_growth
    assert not coupling.intervals[0].rates.any()


@pytest.mark.parametrize(("n", "dim"), [(200, 20), (1000, 2), (1000, 30)])
def test_a_change_in_shares_with_cells_in_transit_is_motion(n, dim):
    """Cells leave at the rate ½ and take 0.7 for the way, so 39% of those on the left cross in each unit of time."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, n, dim))
    x[..., 0] += 12 * ((np.array([[1], [2]]) - rng.exponential(2, (2, n))) / 0.7).clip(0, 1)
    assert crossing(*coupled(x)) == pytest.approx(0.39, abs=0.12)


def test_a_few_doublets_do_not_bridge_a_gap():
    x = two_types(150, 300)
    x[:, -6:, 0] += 6
    assert crossing(*coupled(x)) < 0.03


@pytest.mark.parametrize("dim", [2, 20])
def test_a_slow_shift_of_a_flat_cloud_keeps_its_speed(dim):
    x = np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, (2, 2000, dim))
    x[1, :, 0] += 0.3
    course, coupling = coupled(x)
    source, target, plan = *coupling.mixtures, coupling.intervals[0].plan
    move = course.units.scale * plan.mass @ (target.means[plan.target] - source.means[plan.source])
    assert move[0] == pytest.approx(np.diff(x[..., 0].mean(1)).item(), rel=0.15)


@pytest.mark.parametrize("known", [0, np.log(2), np.log(3)])
def test_only_what_known_rates_leave_unexplained_is_learned(known):
    """The odds of the right triple, and the left is known not to grow."""
    x = two_types(150, 300)
    course, coupling = coupled(x, growth=known * (x[..., 0] > 6).ravel())
    left, right = factors(course, coupling)
    assert right / left == pytest.approx(3, rel=0.02)
    assert 0.75 * left + 0.25 * right == pytest.approx(0.75 + 0.25 * np.exp(known))
    np.testing.assert_allclose(coupling.intervals[0].known_rates, known * on_the_right(course, coupling, 0))


@pytest.mark.parametrize("learn_growth", [True, False])
def test_clones_overrule_distance_and_leave_the_shares_alone(learn_growth):
    x = two_types(300, 300)
    clones = np.where(np.arange(600) % 3, -1, np.arange(600))
    course, coupling = coupled(x, learn_growth=learn_growth, clone=np.append(clones, np.roll(clones, 300)))
    assert crossing(course, coupling) > 0.9
    np.testing.assert_allclose(coupling.intervals[0].matrix.sum(0), coupling.mixtures[1].weights)
    assert factors(course, coupling) == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 500), (3, 2)])
def test_a_few_cells_can_be_coupled(sizes):
    rng = np.random.default_rng(0)
    _, coupling = coupled([rng.normal(k, 1, (n, 3)) for k, n in enumerate(sizes)])
    assert coupling.intervals[0].plan.mass.sum() == pytest.approx(1)
    assert np.isfinite(coupling.intervals[0].rates).all()
