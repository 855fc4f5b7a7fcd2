import numpy as np
import pytest

from cellsde._coupling.connected_components import find_connected_components
from cellsde._coupling.mixtures import fit_snapshot_mixtures
from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse


def islands_of(x):
    """Give the first coordinates of some cells, in units of their mean and spread, and each one's island."""
    rng = np.random.default_rng(0)
    course = NormalizedTimeCourse.from_observations(Observations(np.vstack([x, x]), np.repeat([0.0, 1.0], len(x))), rng)
    found = find_connected_components(course.cells[0], fit_snapshot_mixtures(course, rng)[0])
    return course.units.to_user_state(course.cells[0])[:, 0], found


@pytest.mark.parametrize("dim", [2, 30])
def test_two_clouds_are_islands_if_a_gap_parts_them_and_not_if_they_overlap(dim):
    x = np.random.default_rng(0).normal(size=(400, dim))
    x[:100, 0] += 3
    assert islands_of(x)[1].weights.max() > 0.97
    x[:100, 0] += 4
    along, found = islands_of(x)
    np.testing.assert_allclose(np.sort(found.weights)[-2:], [0.25, 0.75], atol=0.02)
    assert np.mean((found.cell_labels == found.weights.argmax()) == (along < 3.5)) > 0.98


def test_a_long_thin_branch_is_one_island():
    rng = np.random.default_rng(0)
    x = np.outer(rng.uniform(0, 30, 600), np.ones(3)) + rng.normal(size=(600, 3))
    assert islands_of(x)[1].weights.max() > 0.97
