import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cellsde._numerics.sampling import assign_folds, sample_indices, subsample_rows


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=30), st.integers(1, 200), st.integers(0, 99))
def test_sample_counts_are_within_one_of_their_expectation(weights, sample_size, seed):
    weights = np.array(weights)
    counts = np.bincount(sample_indices(weights, sample_size, np.random.default_rng(seed)), minlength=len(weights))
    assert abs(counts - sample_size * weights / weights.sum()).max() < 1 + 1e-9


def test_subsample_of_sparse_counts_is_independent_of_row_order():
    x = np.random.default_rng(0).poisson(0.3, (500, 8)).astype(float)
    np.testing.assert_array_equal(x[subsample_rows(x, 50)], x[::-1][subsample_rows(x[::-1], 50)])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(2, 7))
def test_folds_are_balanced_within_each_stratum(sizes, fold_count):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    folds = assign_folds(strata, fold_count, np.random.default_rng(0))
    for stratum, size in enumerate(sizes):
        assert abs(np.bincount(folds[strata == stratum], minlength=fold_count) - size / fold_count).max() < 1
