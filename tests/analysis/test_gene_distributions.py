import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from cellsde._analysis.gene_distributions import compute_w1_per_gene

NONZERO_FRACTIONS = [0, 0.1, 0.5, 0.9, 1]


@given(st.integers(0, 99))
def test_sparse_w1_per_gene_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    first, last = (rng.integers(-2, 4, shape) * (rng.random(shape) < NONZERO_FRACTIONS) for shape in ((13, 5), (30, 5)))
    expected = [stats.wasserstein_distance(*columns) for columns in zip(first.T, last.T, strict=True)]
    actual = compute_w1_per_gene(sparse.csr_array(first), sparse.csr_array(last))
    np.testing.assert_allclose(actual, expected, atol=1e-12)
