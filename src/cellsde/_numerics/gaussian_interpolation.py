"""Interpolation between coupled pairs of Gaussians with diagonal covariances. All arguments broadcast."""

import numpy as np
from scipy.special import log_softmax


def interpolate_means(source: np.ndarray, target: np.ndarray, fraction: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return the means at `fraction` of the line from `source` to `target`, displaced from that line by `offset`."""
    return source + fraction * (target - source) + offset


def interpolate_variances(
    source: np.ndarray, target: np.ndarray, fraction: np.ndarray, noise_variance: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the variances at `fraction` of the Schrödinger bridge between the variances `source` and `target`.

    `noise_variance` is σ² times the duration of the whole interval. At 0 the bridge is the 2-Wasserstein geodesic, on
    which the standard deviation is linear in `fraction`.
    """
    cross_term = np.sqrt(4 * source * target + noise_variance**2)
    return (1 - fraction) ** 2 * source + fraction**2 * target + fraction * (1 - fraction) * cross_term


def interpolate_log_weights(
    final_weights: np.ndarray, growth_rates: np.ndarray, remaining_times: np.ndarray
) -> np.ndarray:
    """Return the normalized log weights of the pairs before the end of an interval, with shape (times, pairs).

    Each pair grows exponentially at its entry of `growth_rates`, and reaches its entry of `final_weights` after each of
    the `remaining_times`.
    """
    return log_softmax(np.log(final_weights) - np.outer(remaining_times, growth_rates), axis=1)
