"""Confidence intervals and p-values from the variance across refits, by Student's t distribution."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95


class ErrorEstimate(NamedTuple):
    """The variances of an array of estimates, and their degrees of freedom."""

    variance: np.ndarray
    dof: np.ndarray | float

    def add_independent_error(self, other: Self) -> Self:
        """Return the sum of both variances, with the Welch–Satterthwaite degrees of freedom."""
        total = self.variance + other.variance
        own_fraction = np.divide(self.variance, total, out=np.ones(total.shape), where=total > 0)
        inverse_dof = own_fraction**2 / self.dof + (1 - own_fraction) ** 2 / other.dof
        return type(self)(total, 1 / inverse_dof.clip(min=1e-9))

    def compute_confidence_interval(self, estimate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds at `CONFIDENCE_LEVEL`, each in the shape of `estimate`."""
        margin = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, self.dof) * np.sqrt(self.variance)
        return estimate - margin, estimate + margin

    def compute_p_values(self, estimate: np.ndarray) -> np.ndarray:
        """Return the two-sided p-values for a true value of 0, in the shape of `estimate`."""
        t_statistic = abs(estimate) / np.sqrt(self.variance).clip(min=1e-150)
        return 2 * stats.t.sf(t_statistic, self.dof)


def compute_refit_variance(values: Iterable[np.ndarray]) -> np.ndarray:
    """Return the elementwise variance of one array per refit, by Welford's algorithm, which stores one at a time.

    Complementary halves average to the full sample, so estimating their mean uses no degree of freedom (`ddof=0`).
    """
    count, mean, squared_deviations = 0, np.zeros(()), np.zeros(())
    for count, value in enumerate(values, start=1):
        deviation = value - mean
        mean = mean + deviation / count
        squared_deviations = squared_deviations + deviation * (value - mean)
    return squared_deviations / count


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Return the Benjamini–Hochberg adjustment of `p_values`, shape (tests,). NaN stays NaN and is not counted."""
    adjusted, is_tested = np.full(len(p_values), np.nan), ~np.isnan(p_values)
    adjusted[is_tested] = stats.false_discovery_control(p_values[is_tested])
    return adjusted
