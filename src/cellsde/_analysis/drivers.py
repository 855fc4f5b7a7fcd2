"""The association between each gene's expression and a fate probability, within strata of cells."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from cellsde._evaluation.inference import ErrorEstimate, adjust_p_values
from cellsde._evaluation.resampling import estimate_variance_of_mean, get_pair_indices
from cellsde._numerics.regression import fit_gene_regression

#: Returns the cells' expression as dense or sparse blocks of consecutive rows, each of shape (rows, genes).
type ExpressionBlockReader = Callable[[], Iterable[Any]]

#: A gene's rank is stable if this fraction of the refits reproduce it within the tolerance.
MIN_STABLE_FRACTION = 0.8
#: The tolerance is the rank counted from the nearer end of the ranking, but at least this value.
MIN_RANK_TOLERANCE = 10


class RefitProbabilities(NamedTuple):
    """The probabilities of one fate under each refit."""

    probabilities: np.ndarray  #: Shape (refits, cells).
    dof: float  #: The degrees of freedom of a variance across the refits.


def count_effective_cells(probability: np.ndarray, strata: np.ndarray) -> float:
    """Return the effective number of cells that contribute to the within-stratum variance of `probability`.

    Both arguments have shape (cells,). The result is about 1 if one cell differs from the rest, and 0 if none does.
    """
    squares = _subtract_stratum_means(probability, strata) ** 2
    return float(squares.sum() ** 2 / (squares**2).sum()) if squares.max(initial=0) > 1e-18 else 0.0


def compute_gene_fate_associations(
    probability: np.ndarray,
    refits: RefitProbabilities | None,
    strata: np.ndarray,
    read_blocks: ExpressionBlockReader,
    is_tested: np.ndarray,
) -> pd.DataFrame:
    """Return one row per gene, from regressing its expression on `probability` and one intercept per stratum.

    `probability` and the 0-based `strata` have shape (cells,), and `is_tested` has shape (genes,). The columns are
    `correlation`, `effect`, `low`, `high`, `pval`, `pval_adj` and `stable`; the last five are missing without `refits`.

    `probability` and the mean over `refits` are averaged with equal weights, because each has its own random error.
    Genes outside `is_tested` get a correlation of 0 and are excluded from the multiple-testing correction.
    """
    contrast, stratum_count = _subtract_stratum_means(probability, strata), strata.max() + 1
    if refits is not None:
        refit_contrasts = _normalize_pair_scales(
            np.array([_subtract_stratum_means(row, strata) for row in refits.probabilities])
        )
        contrast = (contrast + refit_contrasts.mean(0)) / 2
    regression = fit_gene_regression(np.column_stack([contrast, np.eye(stratum_count)[strata, 1:]]), read_blocks())
    slope = regression.slopes[0]
    # The contrast is orthogonal to the stratum indicators, so their explained variances are additive.
    within_variance = slope**2 * contrast.var() + regression.variance * (1 - regression.r2)
    is_variable = is_tested & (within_variance > 1e-10 * regression.variance + 1e-20) & (contrast.var() > 0)
    covariance_to_correlation = np.zeros(len(is_variable))
    covariance_to_correlation[is_variable] = 1 / np.sqrt(within_variance[is_variable] * contrast.var())
    correlation = (slope * contrast.var() * covariance_to_correlation).clip(-1, 1)
    table = pd.DataFrame({"correlation": correlation, "effect": np.where(is_variable, slope, 0)})
    if refits is None:
        missing_columns = dict.fromkeys(["low", "high", "pval", "pval_adj"], np.nan)
        return table.assign(**missing_columns, stable=pd.array([None] * len(table), "boolean"))

    refit_correlations = _compute_covariances(refit_contrasts, read_blocks()) * covariance_to_correlation
    refit_error = ErrorEstimate(estimate_variance_of_mean(pd.DataFrame(refit_correlations)), refits.dof)
    residual_dof = max(1, len(strata) - stratum_count - 1)
    error = refit_error.add_independent_error(ErrorEstimate((1 - correlation**2) / residual_dof, residual_dof))
    low, high = np.where(is_variable, error.compute_confidence_interval(correlation), np.nan).clip(-1, 1)
    pval = error.compute_p_values(correlation)
    pval_adj = np.nan_to_num(adjust_p_values(np.where(is_tested, pval, np.nan)), nan=1)
    is_stable = ((low > 0) | (high < 0)) & _has_stable_rank(correlation, refit_correlations)
    return table.assign(low=low, high=high, pval=pval, pval_adj=pval_adj, stable=pd.array(is_stable, "boolean"))


def _subtract_stratum_means(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    return values - (np.bincount(strata, values) / np.bincount(strata))[strata]


def _normalize_pair_scales(contrasts: np.ndarray) -> np.ndarray:
    """Return `contrasts`, of shape (refits, cells), rescaled so that all pair means have equal standard deviations.

    Stronger diffusion shrinks all fate contrasts by a common factor, which does not change the associated genes.
    Both refits of a pair get the same factor, because separate factors would understate the variance of pure noise.
    """
    pair_indices = get_pair_indices(len(contrasts))
    pair_stds = pd.DataFrame(contrasts).groupby(pair_indices).mean().to_numpy().std(1)
    factors = np.divide(pair_stds.mean(), pair_stds, out=np.ones(len(pair_stds)), where=pair_stds > 1e-9)
    return contrasts * factors[pair_indices, None]


def _compute_covariances(contrasts: np.ndarray, blocks: Iterable[Any]) -> np.ndarray:
    """Return the covariance of each centered contrast with each gene, shape (refits, genes)."""
    products, row_count = np.zeros(()), 0
    for block in blocks:
        products = products + contrasts[:, row_count : row_count + block.shape[0]] @ block
        row_count += block.shape[0]
    return products / row_count


def _has_stable_rank(correlation: np.ndarray, refit_correlations: np.ndarray) -> np.ndarray:
    """Return the mask of genes whose rank is reproduced by `refit_correlations`, of shape (refits, genes)."""
    ranks = stats.rankdata(correlation)
    tolerance = np.maximum(np.minimum(ranks, len(ranks) + 1 - ranks), MIN_RANK_TOLERANCE)
    return (abs(stats.rankdata(refit_correlations, axis=1) - ranks) <= tolerance).mean(0) >= MIN_STABLE_FRACTION
