import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cellsde._evaluation.inference import ErrorEstimate, compute_refit_variance
from cellsde._evaluation.resampling import estimate_variance_of_mean, plan_refits
from cellsde._models.settings import Settings


def sample_training_masks(strata, replicate_codes=None):
    plans = plan_refits(strata, replicate_codes, Settings(), 20, np.random.default_rng(0))
    return np.array([plan.training_mask for plan in plans])


def test_half_sample_variance_matches_variance_of_full_sample_mean():
    values = np.random.default_rng(1).normal(size=(400, 200))
    masks = sample_training_masks(np.zeros(400, int))
    assert (masks[::2] ^ masks[1::2]).all()
    assert compute_refit_variance(values[mask].mean(0) for mask in masks).mean() == pytest.approx(1 / 400, rel=0.1)


@pytest.mark.parametrize(("replicate_count", "expected_fractions"), [(2, {0.5}), (3, {0, 1}), (4, {0, 1})])
def test_three_or_more_replicates_are_sampled_as_units_across_times(replicate_count, expected_fractions):
    replicate_codes = np.arange(240) % replicate_count
    masks = sample_training_masks(np.repeat([0, 1], 120), replicate_codes)
    fractions = [masks[:, replicate_codes == code].mean(1) for code in range(replicate_count)]
    assert set(np.ravel(fractions)) == expected_fractions


def test_snapshot_of_three_cells_is_not_split():
    assert (sample_training_masks(np.repeat([0, 1], [3, 10])).sum(1) == 3 + 5).all()


def test_sum_of_independent_errors_matches_welch_test():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(5, 3)), 3 * rng.normal(size=(8, 3))
    first_error, second_error = (ErrorEstimate(x.var(0, ddof=1) / len(x), len(x) - 1) for x in (first, second))
    error, difference = first_error.add_independent_error(second_error), first.mean(0) - second.mean(0)
    expected = stats.ttest_ind(first, second, equal_var=False)
    np.testing.assert_allclose(error.compute_p_values(difference), expected.pvalue)
    np.testing.assert_allclose(error.compute_confidence_interval(difference), expected.confidence_interval())


@pytest.mark.parametrize(
    ("sampling_std", "settings_std", "optimization_std", "expected"), [(2, 0, 0, 4), (0, 3, 0, 9), (2, 0, 2, 6)]
)
def test_variance_of_mean_includes_sampling_or_settings_variance_and_half_of_optimization_variance(
    sampling_std, settings_std, optimization_std, expected
):
    rng = np.random.default_rng(0)
    values = (
        sampling_std * rng.normal(size=(4000, 1)) * [1, -1]
        + settings_std * rng.normal(size=(4000, 1))
        + optimization_std * rng.normal(size=(4000, 2))
    )
    assert estimate_variance_of_mean(pd.DataFrame(values.ravel()))[0] == pytest.approx(expected, rel=0.06)
