import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse, find_outliers


def make_time_course(x, time, **columns):
    return NormalizedTimeCourse.from_observations(Observations(x, time, **columns), np.random.default_rng(0))


@given(st.integers(0, 99), st.floats(-6, 6), st.floats(-1e3, 1e3), st.floats(0.01, 100))
def test_normalization_is_invariant_to_units_offset_and_row_order(seed, log_scale, offset, time_scale):
    rng = np.random.default_rng(seed)
    x, time, order = rng.normal(size=(60, 3)), np.repeat([0.0, 1, 5], 20), rng.permutation(60)
    expected = make_time_course(x, time)
    actual = make_time_course((x[order] + offset) * 10**log_scale, time[order] * time_scale - 3)
    np.testing.assert_allclose(actual.times, expected.times, atol=1e-9)
    np.testing.assert_allclose(actual.cells, expected.cells, atol=1e-5)


def test_outlier_is_removed_before_scaling():
    x, time = np.random.default_rng(0).normal(size=(100, 2)), np.repeat([0.0, 1], 50)
    expected_scale = make_time_course(x, time).units.scale
    x[3] = 1000
    time_course = make_time_course(x, time)
    assert time_course.units.scale == pytest.approx(expected_scale, rel=0.1)
    assert np.concatenate(time_course.cells).max() < 12


def test_replicates_of_different_size_have_equal_weight():
    sample = np.tile(np.repeat([0, 1], [90, 10]), 2)
    time_course = make_time_course(sample[:, None] * 1.0, np.repeat([0.0, 1], 100), sample=sample)
    cells = time_course.sample_cells(1, 400, np.random.default_rng(0))
    assert time_course.units.to_user_state(cells).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("dimension_count", [1, 2, 50])
@pytest.mark.parametrize(("remote_count", "outlier_count"), [(0, 0), (1, 1), (2, 2), (4, 0), (200, 0)])
def test_remote_cells_are_outliers_only_below_the_population_size(dimension_count, remote_count, outlier_count):
    x = np.random.default_rng(0).normal(size=(2, 4000, dimension_count))
    x[1, :remote_count] += 40
    first_mask, second_mask = find_outliers(x)
    assert not first_mask.any()
    np.testing.assert_array_equal(np.flatnonzero(second_mask), np.arange(outlier_count))


def test_scattered_remote_cells_and_repeated_fill_values_are_outliers():
    x = np.random.default_rng(0).normal(size=(4000, 5))
    x[:10] *= 1000
    x[10:15] = -9999
    np.testing.assert_array_equal(np.flatnonzero(find_outliers([x])[0]), np.arange(15))


def test_outlier_is_found_in_each_small_snapshot():
    x = np.random.default_rng(0).normal(size=(4, 12, 3))
    x[:, 0] = 100
    np.testing.assert_array_equal(find_outliers(x), np.tile(np.arange(12) == 0, (4, 1)))
