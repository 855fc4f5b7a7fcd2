"""Differences in fates, growth and speed between the conditions of an experiment."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.conditions import ConditionIndex
from cellsde._adata.read.fields import Mask, read_column
from cellsde._adata.read.fit_input import read_fit_input
from cellsde._adata.read.lineage import Lineage
from cellsde._adata.read.state_space import StateSpace
from cellsde._adata.results.groups import Groups, read_groups
from cellsde._adata.results.refitting import RefitOptions, validate_resample_count
from cellsde._adata.results.summaries import GroupSummary
from cellsde._checks import Seed, create_rng, format_values, require_choice
from cellsde._data.observations import Observations
from cellsde._evaluation.comparison import (
    ComparedCondition,
    RefitSummaries,
    compute_condition_contrast,
    plan_comparison_refits,
    summarize_condition_refits,
)
from cellsde._evaluation.cross_validation import select_usable_rows
from cellsde._evaluation.goodness_of_fit import FitWarning
from cellsde._evaluation.inference import adjust_p_values
from cellsde._evaluation.resampling import DEFAULT_REFIT_COUNT
from cellsde._models.fitting import require_fittable
from cellsde._models.registry import MODEL_REGISTRY
from cellsde._models.settings import Settings

logger = logging.getLogger(__name__)


type ConditionPair = tuple[ComparedCondition, ComparedCondition]  # A condition and the reference.


def compare(
    adata: AnnData,
    time_key: str,
    basis: str | None = None,
    *,
    condition_key: str,
    groupby: str | None = None,
    reference: Any = None,
    sample_key: str | None = None,
    model: Literal["fbsde", "jump_diffusion", "ou"] = "fbsde",
    settings: Settings | Mapping[str, Any] | None = None,
    n_resamples: int = DEFAULT_REFIT_COUNT,
    n_comps: int | None = None,
    layer: str | None = None,
    mask_var: Mask | None = None,
    mask_obs: Mask | None = None,
    growth_key: str | None = None,
    learn_growth: bool | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
    velocity_key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Test whether cells take other fates, grow or move differently under each condition. `adata` isn't changed.

    Each condition is fitted many times on halves of its replicates, or without replicates of its cells, as in
    :func:`~cellsde.tl.resample`. A difference is tested against its variance among those fits.

    Parameters
    ----------
    adata
        All conditions of the experiment, in one basis.
    time_key, basis
        As in :func:`cellsde.tl.fit_fbsde`.
    condition_key
        The `.obs` column of conditions. One that begins later takes its earlier snapshots from all the cells that were
        sampled then, so a shared day 0 needs no copying and may have any label. Two conditions are compared at the
        times at which both have at least 10 cells.
    groupby
        The `.obs` column of groups, such as cell types. Without it there are no fates, and one group, `all`.
    reference
        The condition that the others are compared with, by default the first that has several snapshots.
    sample_key
        The `.obs` column of replicates, which are then the unit of the test. Where two conditions have the same names,
        as with donors or batches, the test is paired. Without replicates the condition is confounded with its only
        sample, and the function warns.
    model
        `"fbsde"`, `"jump_diffusion"` or `"ou"`.
    settings
        The model's settings, as in its fit.
    n_resamples
        The number of fits per condition.
    n_comps, layer, mask_var, mask_obs, growth_key, learn_growth, lineage_key, lineage, clone_key, velocity_key
        As in :func:`cellsde.tl.fit_fbsde`.
    device, n_jobs, rng, progress
        As in :func:`cellsde.tl.resample`.

    Returns
    -------
    A table with rows for each `condition` but the reference, and each `group` with at least 10 cells in both
    conditions:

    `quantity`, `group`, `fate`
        `"fate"` is the fraction of a first-snapshot group's descendants that are in the group `fate` at the last time.
        `"growth"` and `"speed"` are means over a group's cells at all times, per time unit. Without `growth_key`,
        growth is relative to the rest of its own condition, so it is reported only with `groupby`.
    `value`, `reference`, `difference`
        The mean of the fits in each condition, and the first minus the second.
    `low`, `high`
        The 95% confidence interval of the difference.
    `pval`, `pval_adj`
        From the two-sided t-test, and after Benjamini and Hochberg's correction over the whole table.

    `.attrs["unit"]` is `"replicates"` if every test is over replicates, and otherwise `"cells"`. `.attrs` also holds
    the `reference`, the `time_unit`, each condition's `n_replicates`, and the `times` of each comparison.

    Examples
    --------
    Two conditions that were drawn at random from one time course, with three replicates each, differ only by sampling
    error:

    >>> rng = np.random.default_rng(0)
    >>> adata.obs["drug"] = rng.choice(["control", "treated"], adata.n_obs)
    >>> adata.obs["well"] = rng.choice(["A", "B", "C"], adata.n_obs)
    >>> table = cs.tl.compare(adata, "day", condition_key="drug", groupby="cell_type", sample_key="well", n_resamples=4)
    >>> bool((table["pval_adj"] < 0.05).any())
    False
    """
    require_choice("model", model, MODEL_REGISTRY)
    overrides = {} if learn_growth is None else {"learn_growth": learn_growth}
    settings = MODEL_REGISTRY[model].settings.from_argument(settings, **overrides)
    validate_resample_count(n_resamples)
    options = RefitOptions(n_resamples, create_rng(rng), device, n_jobs, progress)
    condition_column = read_column(adata, condition_key, "condition_key")
    fit_input = read_fit_input(
        adata,
        time_key,
        StateSpace.from_arguments(adata, basis, n_comps=n_comps, layer=layer, mask_var=mask_var),
        mask_obs=mask_obs,
        sample_key=sample_key,
        growth_key=growth_key,
        velocity_key=velocity_key,
        lineage_key=lineage_key,
        lineage=lineage,
        clone_key=clone_key,
    )
    conditions = ConditionIndex.from_column(condition_column[fit_input.fit_mask], fit_input.observations.time)
    rows = _select_rows_by_condition(fit_input.observations, conditions)
    observations, conditions = fit_input.observations[rows], conditions[rows]
    reference_name = conditions.resolve_reference(reference)
    pairs = {
        name: _build_condition_pair(observations, conditions, name, reference_name)
        for name in conditions.list_comparable_conditions(reference_name)
    }
    for condition, _ in pairs.values():
        require_fittable(observations[condition.cell_mask], settings)
    groups = _read_optional_groups(adata, groupby, np.flatnonzero(fit_input.fit_mask)[rows])
    has_growth = growth_key is not None or (settings.learn_growth and groupby is not None)
    is_available = {"fate": groupby is not None, "growth": has_growth, "speed": True}
    quantities = tuple(quantity for quantity in is_available if is_available[quantity])
    summary = GroupSummary(observations, groups, quantities, str(device))
    _warn_about_unused_cells(conditions, pairs, reference_name)
    attrs = _describe_design(conditions, pairs, reference_name) | {"time_unit": fit_input.source.time_unit}
    if "note" in attrs:
        warnings.warn(attrs["note"], stacklevel=2)

    condition_times = np.column_stack([conditions.condition_codes, conditions.time])
    strata = np.unique(condition_times, axis=0, return_inverse=True)[1].ravel()
    plans = plan_comparison_refits(strata, observations.sample, settings, n_resamples, options.rng)
    summaries = summarize_condition_refits(
        observations, pairs, plans, summary, device=str(device), n_jobs=n_jobs, progress=progress
    )
    tables = {}
    for name, pair in pairs.items():
        contrast = summary.labels.join(compute_condition_contrast(pair, *(refits.values for refits in summaries[name])))
        tables[name] = contrast[summary.get_comparable_mask([condition.cell_mask for condition in pair])]
    table = pd.concat(tables, names=["condition"]).reset_index("condition").reset_index(drop=True)
    is_fraction = table["quantity"] == "fate"
    table.loc[is_fraction, ["low", "high"]] = table.loc[is_fraction, ["low", "high"]].clip(-1, 1)
    table["pval_adj"] = adjust_p_values(table["pval"].to_numpy())
    table.attrs = attrs
    _warn_about_failed_fits(summaries, reference_name)
    logger.info(
        "Compared %s of %s with the reference %r, over %s, from %d %r fits per condition",
        format_values(quantities),
        format_values(pairs),
        reference_name,
        attrs["unit"],
        n_resamples,
        model,
    )
    return table


def _select_rows_by_condition(observations: Observations, conditions: ConditionIndex) -> np.ndarray:
    """Return the rows that the fits of each condition use, grouped by condition and in canonical order."""
    codes = conditions.condition_codes
    rows_by_condition = (np.flatnonzero(codes == code) for code in np.unique(codes))
    return np.concatenate([rows[select_usable_rows(observations[rows])] for rows in rows_by_condition])


def _build_condition_pair(
    observations: Observations, conditions: ConditionIndex, name: str, reference_name: str
) -> ConditionPair:
    """Return the condition `name` and the reference, restricted to their common times."""
    cell_mask, reference_mask = conditions.get_time_course_masks(name, reference_name)
    return (
        ComparedCondition.from_observations(observations, cell_mask, conditions.get_condition_mask(name)),
        ComparedCondition.from_observations(
            observations, reference_mask, conditions.get_condition_mask(reference_name)
        ),
    )


def _read_optional_groups(adata: AnnData, groupby: str | None, rows: np.ndarray) -> Groups:
    """Return the groups of `rows`, or the single group `all` if `groupby` is `None`."""
    if groupby is None:
        return Groups(rows, np.zeros(len(rows), dtype=np.intp), ["all"])
    return read_groups(adata, groupby, rows, "`tl.compare` reads")


def _warn_about_unused_cells(
    conditions: ConditionIndex, pairs: Mapping[str, ConditionPair], reference_name: str
) -> None:
    is_unused = ~np.any([condition.cell_mask for pair in pairs.values() for condition in pair], axis=0)
    if is_unused.any():
        names = np.array([*conditions.names, "no condition"])[np.unique(conditions.condition_codes[is_unused])]
        warnings.warn(
            f"{is_unused.sum():,} cells of {format_values(names)} are excluded: a condition is compared only at the "
            f"times at which both it and {reference_name!r} have enough cells. `.attrs['times']` lists these times.",
            stacklevel=3,
        )


def _describe_design(
    conditions: ConditionIndex, pairs: Mapping[str, ConditionPair], reference_name: str
) -> dict[str, Any]:
    """Return the `.attrs` of the result. They include a `note` if a condition has no replicates."""
    replicate_counts = {reference_name: min(reference.replicate_count for _, reference in pairs.values())}
    replicate_counts |= {name: condition.replicate_count for name, (condition, _) in pairs.items()}
    attrs = {
        "reference": reference_name,
        "unit": "replicates" if all(replicate_counts.values()) else "cells",
        "n_replicates": {name: max(count, 1) for name, count in replicate_counts.items()},
        "times": {
            name: np.unique(conditions.time[condition.cell_mask]).tolist() for name, (condition, _) in pairs.items()
        },
    }
    if unreplicated := [name for name, count in replicate_counts.items() if not count]:
        attrs["note"] = (
            f"There are no replicates of {format_values(unreplicated)}, so the p-values are over cells. They show that "
            "the samples differ, not that the condition is the cause. Specify replicates with `sample_key`."
        )
    return attrs


def _warn_about_failed_fits(summaries: Mapping[str, list[RefitSummaries]], reference_name: str) -> None:
    failed_names = [name for name, (condition, _) in summaries.items() if not condition.converged]
    if not all(reference.converged for _, reference in summaries.values()):
        failed_names.append(reference_name)
    if failed_names:
        message = (
            f"The model fails the goodness-of-fit check for {format_values(failed_names)}, so these rows may be "
            "unreliable. Fit such a condition separately, with `mask_obs`, to see which snapshots fail."
        )
        warnings.warn(FitWarning(message), stacklevel=3)
