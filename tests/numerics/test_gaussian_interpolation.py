import numpy as np
import pytest

from cellsde._numerics.gaussian_interpolation import interpolate_log_weights, interpolate_variances


def test_variance_matches_gaussian_schroedinger_bridge():
    """From variance 1 to variance 4 with σ² = 2, the endpoints have the covariance (√(4·1·4 + σ⁴) − σ²) / 2."""
    covariance, brownian_bridge_variance = (np.sqrt(20) - 2) / 2, 2 / 4
    expected = (1 + 4 + 2 * covariance) / 4 + brownian_bridge_variance
    assert interpolate_variances(1, 4, 0.5, 2) == pytest.approx(expected)


def test_standard_deviation_is_linear_without_noise():
    np.testing.assert_allclose(np.sqrt(interpolate_variances(1, 25, np.linspace(0, 1, 5))), [1, 2, 3, 4, 5])


def test_weights_follow_exponential_growth():
    log_weights = interpolate_log_weights(np.array([0.2, 0.8]), np.log([1, 2]), np.array([2, 1, 0]))
    np.testing.assert_allclose(np.exp(log_weights), [[1 / 2, 1 / 2], [1 / 3, 2 / 3], [0.2, 0.8]])
