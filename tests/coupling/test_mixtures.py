import numpy as np
import pytest

from cellsde._coupling.mixtures import fit_snapshot_mixtures
from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse


def summary(x, **known):
    """Give the mixture of some cells, in a course that shows them twice."""
    rng, twice = np.random.default_rng(0), {name: np.tile(column, 2) for name, column in known.items()}
    course = NormalizedTimeCourse.from_observations(
        Observations(np.vstack([x, x]), np.repeat([0.0, 1.0], len(x)), **twice), rng
    )
    return course, fit_snapshot_mixtures(course, rng)[0]


def normal(*shape):
    return np.random.default_rng(1).normal(size=shape)


@pytest.mark.parametrize("shape", [(60, 2), (3000, 2), (500, 40)])
def test_a_gaussian_is_one_component_even_if_its_cells_are_repeated(shape):
    x = normal(*shape) * np.arange(1, shape[1] + 1)
    assert [len(summary(cells)[1].weights) for cells in (x, x.repeat(4, axis=0))] == [1, 1]


@pytest.mark.parametrize(
    "change",
    [lambda x: x @ np.triu(np.ones((3, 3))), np.sign, np.exp, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)],
    ids=["correlated", "clumps", "skewed", "sphere"],
)
def test_other_shapes_keep_several_components_and_their_moments(change):
    course, mixture = summary(change(normal(600, 3)))
    assert len(mixture.weights) > 4
    np.testing.assert_allclose(mixture.weights @ mixture.means, course.cells[0].mean(0), atol=1e-5)
    assert mixture.total_variance == pytest.approx(course.cells[0].var(0).sum(), rel=0.05)


def test_a_type_of_one_cell_in_a_thousand_has_components_of_its_own():
    x = normal(10_000, 20)
    x[:10] += 3
    course, mixture = summary(x)
    rare = course.units.to_user_state(mixture.means).mean(1) > 2
    assert mixture.weights[rare].sum() == pytest.approx(0.001)


def test_no_component_mixes_the_groups_of_a_lineage():
    course, mixture = summary(normal(300, 2), group=np.arange(300) % 3 - 1)
    np.testing.assert_array_equal(mixture.groups[mixture.labels], course.groups[0])


def test_a_gradient_of_known_rates_survives_in_a_gaussian():
    x = normal(1000, 2)
    course, mixture = summary(x, growth=x[:, 0])
    assert np.corrcoef((mixture.members @ course.rates[0])[mixture.labels], course.rates[0])[0, 1] > 0.95


def test_replicates_weigh_equally_in_the_shares():
    x, large = normal(400, 2), np.arange(400) >= 100
    course, mixture = summary(x + 20 * large[:, None], sample=large.astype(int))
    assert mixture.weights[course.units.to_user_state(mixture.means)[:, 0] > 10].sum() == pytest.approx(0.5)


@pytest.mark.parametrize("dim", [2, 20])
def test_gaussian_types_are_one_component_each(dim):
    rng = np.random.default_rng(0)
    counts = [
        len(summary(rng.normal(size=(900, dim)) + 12 * (np.arange(900) % 3)[:, None])[1].weights) for _ in range(9)
    ]
    assert np.median(counts) == 3


def test_a_small_snapshot_has_the_same_components_under_any_seed():
    course = summary(np.exp(normal(300, 10)))[0]
    first, second = (fit_snapshot_mixtures(course, np.random.default_rng(seed))[0] for seed in (1, 2))
    assert len(first.weights) > 20
    np.testing.assert_array_equal(first.labels, second.labels)
