"""Tests for a difference between two experimental conditions, from half-sample refits of each."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pandas as pd

from cellsde._data.observations import Observations
from cellsde._models.fitting import fit_process
from cellsde._numerics.execution import run_tasks, show_progress

from .goodness_of_fit import check_goodness_of_fit
from .inference import ErrorEstimate
from .resampling import RefitPlan, compute_degrees_of_freedom, count_replicates, estimate_variance_of_mean, plan_refits

if TYPE_CHECKING:
    from cellsde._sde.process import Process

#: Replicates are the sampling unit of a condition that has at least this many.
MIN_REPLICATES = 2
#: A fit to fewer cells is noisier, which inflates its speed. Each snapshot is therefore subsampled to at most this
#: multiple of the other condition's cell count.
MAX_SIZE_RATIO = 1.25

#: No refit of a comparison disables growth, because a difference in growth could then never be significant.
plan_comparison_refits = partial(plan_refits, min_replicates=MIN_REPLICATES, no_growth_fraction=0)

#: Maps a process, its training mask and a seed to the statistics that are compared, shape (statistics,).
type SummaryFunction = Callable[[Process, np.ndarray, int], np.ndarray]
#: Identifies a refit by the index of its plan and its packed training mask.
type _RefitKey = tuple[int, bytes]


class ComparedCondition(NamedTuple):
    """One of the two conditions of a comparison."""

    cell_mask: np.ndarray  #: Selects its time course, including any first snapshot taken from other conditions.
    replicates: frozenset[int]  #: The replicate codes of the cells labeled with this condition.
    replicate_count: int  #: The median per snapshot, or 0 if that is below `MIN_REPLICATES`.

    @classmethod
    def from_observations(cls, observations: Observations, cell_mask: np.ndarray, label_mask: np.ndarray) -> Self:
        """Return the condition with the cells `cell_mask`, counting replicates only among those in `label_mask`."""
        cells = observations[cell_mask & label_mask]
        replicates = frozenset([] if cells.sample is None else np.unique(cells.sample).tolist())
        return cls(cell_mask, replicates, count_replicates(cells, MIN_REPLICATES))


class RefitSummaries(NamedTuple):
    """The statistics of all refits of one condition."""

    values: pd.DataFrame  #: Shape (refits, statistics).
    converged: bool  #: Whether the refit with the median noise setting passes the goodness-of-fit check.


def summarize_condition_refits(
    observations: Observations,
    comparisons: Mapping[str, tuple[ComparedCondition, ComparedCondition]],
    plans: Sequence[RefitPlan],
    summarize: SummaryFunction,
    *,
    device: str,
    n_jobs: int | None,
    progress: bool,
) -> dict[str, list[RefitSummaries]]:
    """Return the summaries of both conditions of each comparison, refitted under each of `plans`.

    A refit that several comparisons have in common is run once.
    """
    run_refit = partial(_summarize_refit, observations, summarize, device)
    tasks: dict[_RefitKey, Callable[[], tuple[np.ndarray, bool]]] = {}
    refit_keys: dict[str, list[list[_RefitKey]]] = {name: [[], []] for name in comparisons}
    for plan_index, plan in enumerate(plans):
        sort_keys = np.random.default_rng(plan.seed).random(len(observations.x))
        for name, conditions in comparisons.items():
            masks = [condition.cell_mask & plan.training_mask for condition in conditions]
            masks = _limit_size_ratio(masks, observations.time, sort_keys)
            for condition_keys, mask in zip(refit_keys[name], masks, strict=True):
                condition_keys.append(key := (plan_index, np.packbits(mask).tobytes()))
                check_fit = plan_index == len(plans) // 2
                tasks[key] = partial(run_refit, plan._replace(training_mask=mask), check_fit=check_fit)
    outputs = show_progress(run_tasks(list(tasks.values()), n_jobs), "comparison", len(tasks), "fit", enabled=progress)
    results = dict(zip(tasks, outputs, strict=True))

    def collect_summaries(condition_keys: list[_RefitKey]) -> RefitSummaries:
        values, converged = zip(*(results[key] for key in condition_keys), strict=True)
        return RefitSummaries(pd.DataFrame(np.array(values)), all(converged))

    return {name: list(map(collect_summaries, keys)) for name, keys in refit_keys.items()}


def compute_condition_contrast(
    conditions: tuple[ComparedCondition, ComparedCondition], values: pd.DataFrame, references: pd.DataFrame
) -> pd.DataFrame:
    """Return a t-test of the mean of `values - references`, both of shape (refits, statistics).

    The result has a row per statistic, and the columns `value`, `reference`, `difference`, `low`, `high` and `pval`.
    """
    differences = values - references
    value, reference = (table.where(differences.notna()).mean().to_numpy() for table in (values, references))
    value_error, reference_error = (
        ErrorEstimate(estimate_variance_of_mean(table), compute_degrees_of_freedom(len(table), each.replicate_count))
        for each, table in zip(conditions, (values, references), strict=True)
    )
    # Replicates that both conditions have are sampled jointly, so the test is paired. Otherwise it is Welch's.
    if conditions[0].replicates & conditions[1].replicates and all(each.replicate_count for each in conditions):
        dof = min(value_error.dof, reference_error.dof)
    else:
        dof = value_error.add_independent_error(reference_error).dof
    dof = np.minimum(dof, compute_degrees_of_freedom(len(values), 0))
    error = ErrorEstimate(estimate_variance_of_mean(differences), dof)
    low, high = error.compute_confidence_interval(difference := value - reference)
    columns = {"value": value, "reference": reference, "difference": difference, "low": low, "high": high}
    return pd.DataFrame(columns).assign(pval=error.compute_p_values(difference))


def _limit_size_ratio(masks: list[np.ndarray], cell_times: np.ndarray, sort_keys: np.ndarray) -> list[np.ndarray]:
    """Return both `masks` with each snapshot limited by `MAX_SIZE_RATIO`, keeping the cells of lowest `sort_keys`."""
    limited_masks = [mask.copy() for mask in masks]
    for time in np.unique(cell_times[masks[0]]):
        snapshot_rows = [np.flatnonzero(mask & (cell_times == time)) for mask in masks]
        max_size = int(MAX_SIZE_RATIO * min(map(len, snapshot_rows)))
        for mask, rows in zip(limited_masks, snapshot_rows, strict=True):
            mask[rows[sort_keys[rows].argsort()[max_size:]]] = False
    return limited_masks


def _summarize_refit(
    observations: Observations, summarize: SummaryFunction, device: str, plan: RefitPlan, *, check_fit: bool
) -> tuple[np.ndarray, bool]:
    """Return the statistics of one refit, and `False` if `check_fit` is set and the goodness-of-fit check fails."""
    rng = np.random.default_rng(plan.seed)
    fit_result = fit_process(observations[plan.training_mask], plan.settings, rng=rng, device=device)
    converged = not (check_fit and check_goodness_of_fit(fit_result, plan.settings, rng)["missed"].any())
    return summarize(fit_result.process, plan.training_mask, plan.seed), converged
