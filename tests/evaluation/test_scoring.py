import numpy as np
import pytest

from cellsde._evaluation.scoring import BASELINE_COUPLINGS, compute_prediction_metrics, interpolate_baseline


def test_missing_mode_increases_recall_distance_but_not_precision_distance():
    bimodal = np.repeat([[0.0], [10.0]], 10, axis=0)
    scores = compute_prediction_metrics(bimodal[:10], bimodal)
    assert (scores["precision"], scores["recall"]) == (0, 5)


@pytest.mark.parametrize("method", BASELINE_COUPLINGS)
def test_baseline_midpoint_of_translated_gaussian_has_half_the_displacement(method):
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(2, 200, 2))
    midpoint = interpolate_baseline(method, x, y + np.array([2, 0]), 0.5, 2000, rng)
    np.testing.assert_allclose(midpoint.mean(0), [1, 0], atol=0.2)
    np.testing.assert_allclose(midpoint.std(0), 1, atol=0.15)
