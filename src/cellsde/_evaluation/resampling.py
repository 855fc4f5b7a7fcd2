"""Refits on random halves of a time course, whose variance estimates the uncertainty of a fit.

A statistic's variance across random halves approximates its variance across new experiments of the full size. Unlike a
bootstrap sample, a half contains no duplicate cells, which a model would fit as narrow clusters. Halves are drawn in
complementary pairs, so that all cells have equal weight in their mean.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from cellsde._data.observations import Observations
from cellsde._models.fitting import fit_process
from cellsde._models.settings import Settings
from cellsde._numerics.execution import run_tasks, show_progress
from cellsde._numerics.sampling import assign_folds

if TYPE_CHECKING:
    from cellsde._sde.process import Process

DEFAULT_REFIT_COUNT, MAX_REFIT_COUNT = 20, 1000
#: A snapshot with at least this many replicates is split by replicate instead of by cell.
MIN_REPLICATES = 3
#: A snapshot is split only if each half has at least this many cells.
MIN_CELLS_PER_HALF = 2
#: Snapshots identify neither the noise level nor the growth penalty. Refits scale each by 1 / factor to factor.
MAX_NOISE_FACTOR, MAX_GROWTH_PENALTY_FACTOR = 4.0, 4.0
#: Transitions too fast to be sampled are indistinguishable from growth, so this fraction of refits learns no growth.
NO_GROWTH_FRACTION = 0.3


class RefitPlan(NamedTuple):
    """The inputs of one refit."""

    training_mask: np.ndarray  #: Shape (cells,).
    settings: Settings
    seed: int


class Refit(NamedTuple):
    """A process, and the mask of the cells that it was fitted on."""

    process: Process
    training_mask: np.ndarray


class RefitEnsemble(NamedTuple):
    """The refits of one time course. Members `2 * i` and `2 * i + 1` are a complementary pair."""

    members: list[Refit]
    replicate_count: int  #: The median per snapshot if replicates are the sampling unit, and 0 if cells are.

    @property
    def dof(self) -> float:
        """The degrees of freedom of a variance across the members."""
        return compute_degrees_of_freedom(len(self.members), self.replicate_count)


def get_pair_indices(refit_count: int) -> np.ndarray:
    """Return the index of each refit's complementary pair, shape (refits,)."""
    return np.arange(refit_count) // 2


def estimate_variance_of_mean(values: pd.DataFrame) -> np.ndarray:
    """Return the variance of each column's mean for `values` of shape (refits, statistics), shape (statistics,).

    Sampling error appears within pairs, and sensitivity to the settings between pairs. The optimization noise of single
    fits appears in both, and mostly cancels in the mean. The result is therefore the maximum of the two, not their sum.
    """
    pairs = values.groupby(get_pair_indices(len(values)))
    within_variance, between_variance = pairs.var().mean() / 2, pairs.mean().var(ddof=0)
    return np.maximum(within_variance, between_variance).to_numpy()


def compute_degrees_of_freedom(refit_count: int, replicate_count: int) -> float:
    """Return the number of complementary pairs, limited to `replicate_count - 1` unless `replicate_count` is 0."""
    return min(refit_count // 2, replicate_count - 1 if replicate_count else np.inf)


def count_replicates(observations: Observations, min_replicates: int) -> int:
    """Return the median number of replicates per snapshot, or 0 if it is below `min_replicates`."""
    if observations.sample is None:
        return 0
    median_count = int(pd.Series(observations.sample).groupby(observations.time).nunique().median())
    return median_count if median_count >= min_replicates else 0


def split_strata(
    strata: np.ndarray, replicate_codes: np.ndarray, min_replicates: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the masks of two complementary halves of each stratum, shape (2, cells).

    `strata` and `replicate_codes` are 0-based. A replicate is in the same half in all strata with the same replicates.
    A stratum that is too small to split is in both masks.
    """
    code_count = replicate_codes.max() + 1
    sort_keys = pd.Series(rng.random(code_count)[replicate_codes]).groupby(strata)
    replicate_counts = sort_keys.transform("nunique").to_numpy()
    replicate_split = sort_keys.rank(method="dense").to_numpy() <= replicate_counts / 2
    cell_split = assign_folds(strata * code_count + replicate_codes, 2, rng) == 0
    first_half = np.where(replicate_counts >= min_replicates, replicate_split, cell_split)
    min_half_sizes = np.minimum(np.bincount(strata, first_half), np.bincount(strata, ~first_half))
    return np.stack([first_half, ~first_half]) | (min_half_sizes[strata] < MIN_CELLS_PER_HALF)


def plan_refits(
    strata: np.ndarray,
    replicate_codes: np.ndarray | None,
    settings: Settings,
    refit_count: int,
    rng: np.random.Generator,
    *,
    min_replicates: int = MIN_REPLICATES,
    no_growth_fraction: float = NO_GROWTH_FRACTION,
) -> list[RefitPlan]:
    """Return `refit_count` plans, in complementary pairs with equal settings and in ascending order of noise.

    The pairs' noise and growth penalty factors form a Latin hypercube on a logarithmic scale.
    """
    replicate_codes = np.zeros_like(strata) if replicate_codes is None else replicate_codes
    pair_count = get_pair_indices(refit_count)[-1] + 1
    quantiles, plans = (np.arange(pair_count) + 0.5) / pair_count, []
    for noise_quantile, penalty_quantile in zip(quantiles.tolist(), rng.permutation(quantiles).tolist(), strict=True):
        pair_settings = settings.for_refit(
            noise=MAX_NOISE_FACTOR ** (2 * noise_quantile - 1),
            growth_price=MAX_GROWTH_PENALTY_FACTOR ** (2 * penalty_quantile - 1),
        )
        if penalty_quantile > 1 - no_growth_fraction:
            pair_settings = replace(pair_settings, learn_growth=False)
        masks = split_strata(strata, replicate_codes, min_replicates, rng)
        plans += [RefitPlan(mask, pair_settings, int(rng.integers(2**63))) for mask in masks]
    return plans[:refit_count]


def fit_refit_ensemble(
    observations: Observations,
    settings: Settings,
    refit_count: int,
    *,
    rng: np.random.Generator,
    device: str,
    n_jobs: int | None,
    progress: bool,
) -> RefitEnsemble:
    """Return `refit_count` half-sample refits. `observations` must be in an order independent of the user's."""
    snapshot_indices = np.searchsorted(observations.times, observations.time)
    plans = plan_refits(snapshot_indices, observations.sample, settings, refit_count, rng)
    tasks = [partial(_run_refit, observations, plan, device) for plan in plans]
    processes = show_progress(run_tasks(tasks, n_jobs), "refits", refit_count, "fit", enabled=progress)
    members = [Refit(process, plan.training_mask) for process, plan in zip(processes, plans, strict=True)]
    return RefitEnsemble(members, count_replicates(observations, MIN_REPLICATES))


def _run_refit(observations: Observations, plan: RefitPlan, device: str) -> Process:
    rng = np.random.default_rng(plan.seed)
    return fit_process(observations[plan.training_mask], plan.settings, rng=rng, device=device).process
