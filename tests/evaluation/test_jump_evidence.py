import numpy as np
from scipy import stats

from cellsde._evaluation.jump_evidence import DENSITY_FLOOR, estimate_log_density


def test_log_density_matches_normal_density_and_is_finite_outside_sample_range():
    points = np.array([-1.5, 0, 1, 1000])
    estimate = estimate_log_density(np.random.default_rng(0).normal(size=100_000), points)
    np.testing.assert_allclose(estimate[:3], stats.norm.logpdf(points[:3]), atol=0.05)
    assert estimate[3] == np.log(DENSITY_FLOOR)
