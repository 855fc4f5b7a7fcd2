"""Cross-validation of models on held-out times, cells or replicates."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.model_selection import ParameterGrid

from cellsde._adata.read.fields import Mask, to_list
from cellsde._adata.read.fit_input import FitInput, InputFields, read_fit_input, read_sample_codes
from cellsde._adata.read.lineage import Lineage
from cellsde._adata.read.state_space import StateSpace
from cellsde._adata.read.times import parse_time_argument, resolve_rounded_times
from cellsde._adata.results.refitting import validate_unchanged_inputs
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._checks import Seed, create_rng, format_values, require_choice, require_count, require_device
from cellsde._data.observations import Observations
from cellsde._data.time_range import TimeRange
from cellsde._evaluation.cross_validation import (
    Fold,
    create_cell_folds,
    create_random_time_folds,
    create_replicate_folds,
    create_time_folds,
    get_scored_times,
    run_cross_validation,
    subsample_observations,
)
from cellsde._evaluation.goodness_of_fit import FitWarning
from cellsde._evaluation.scoring import BASELINES, BaselineName
from cellsde._models.fitting import require_fittable
from cellsde._models.registry import MODEL_REGISTRY
from cellsde._models.settings import Settings

from ._evaluate import add_scoring_docs, parse_scoring_options

logger = logging.getLogger(__name__)

DEFAULT_REPEAT_COUNT = 5
MAX_FIT_COUNT = 10_000


@add_scoring_docs
def cross_validate(
    adata: AnnData,
    time_key: str | None = None,
    basis: str | None = None,
    *,
    model: Literal["fbsde", "jump_diffusion", "ou"] | Sequence[Literal["fbsde", "jump_diffusion", "ou"]] | None = None,
    hold_out: Literal["time", "random_times", "cells", "sample"] = "time",
    times: Any = None,
    n_repeats: int | None = None,
    settings: Settings | Mapping[str, Any] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    n_comps: int | None = None,
    layer: str | None = None,
    mask_var: Mask | None = None,
    mask_obs: Mask | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    learn_growth: bool | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
    velocity_key: str | None = None,
    key: str | None = None,
    start: Literal["previous", "first"] = "previous",
    baselines: Sequence[BaselineName] = BASELINES,
    n_cells: int = 1000,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Score predictions of held-out cells, along with simple baselines and the sampling floor. `adata` is unchanged.

    Parameters
    ----------
    adata
        The time course.
    time_key
        The `.obs` column of times. Without it, the fit under `key` is repeated: its fields, cells and settings are the
        defaults.
    basis, n_comps, layer, mask_var, mask_obs, sample_key, growth_key, velocity_key, device, progress
        As in :func:`cellsde.tl.fit_fbsde`.
    learn_growth, lineage_key, lineage, clone_key
        As in :func:`cellsde.tl.fit_fbsde`.
    model
        `"fbsde"` (the default), `"jump_diffusion"`, `"ou"`, or a list of them.
    hold_out
        The data that each fold holds out. `"time"`: each interior time in turn. `"random_times"`: a random fifth of the
        interior times. `"cells"`: a random fifth of each snapshot. `"sample"`: each replicate of `sample_key`, at the
        times that have another. With the last two, the model is trained on other cells of the scored time, and the
        baselines are not.
    times
        With `hold_out="time"`, the times to hold out. A time-independent model can also predict the last.
    n_repeats
        With `"random_times"` or `"cells"`, the number of random folds: 5 by default.
    settings
        The model's settings, as in its fit. Those of a jump diffusion include `jumps`, `intensity`, `loss` and
        `period`.
    grid
        Lists of values for some settings. Every combination is fitted.
    key
        The key of the model to repeat, if there are several.
    {scoring}

    Returns
    -------
    A table with a row for each `fold`, time and method, with a column for each setting in `grid`.

    {columns}
    `converged`
        Whether the fold's fit matched its training snapshots. If any didn't, a :class:`~cellsde.FitWarning` names
        them. Baselines have no value.

    Examples
    --------
    Does the model beat the baselines here? (A real run needs neither `model` nor `times` nor `n_cells`.)

    >>> second = sorted(set(adata.obs["day"]))[1]
    >>> table = cs.tl.cross_validate(adata, "day", "pca", model="ou", times=second, n_cells=50, progress=False)
    >>> ranking = table.groupby("method")[["w1", "energy"]].mean().sort_values("w1")
    """
    require_choice("hold_out", hold_out, ("time", "random_times", "cells", "sample"))
    if n_repeats is not None and hold_out in {"time", "sample"}:
        raise ValueError(
            f"`n_repeats={n_repeats!r}` is the number of random folds, but `hold_out={hold_out!r}` has none. "
            "Omit `n_repeats`."
        )
    if times is not None and hold_out != "time":
        raise ValueError(f"`times` requires `hold_out='time'`, but `hold_out` is {hold_out!r}. Omit one of them.")
    n_repeats = DEFAULT_REPEAT_COUNT if n_repeats is None else n_repeats
    require_count("n_repeats", n_repeats, 1, MAX_FIT_COUNT)
    require_device(device)
    options = parse_scoring_options(start, baselines, n_cells, n_jobs)
    generator = create_rng(rng)
    fit = load_fit(adata, key) if time_key is None or key is not None else None
    repeats_fit = all(value is None for value in (time_key, basis, n_comps, layer, mask_var, mask_obs))
    input_arguments: dict[str, Any] = {
        "sample_key": sample_key,
        "growth_key": growth_key,
        "velocity_key": velocity_key,
        "lineage_key": lineage_key,
        "lineage": lineage,
        "clone_key": clone_key,
    }
    inherited_parameters = [name for name, value in input_arguments.items() if value is None]
    if fit is not None:
        input_arguments |= {name: fit.source.arguments[name] for name in inherited_parameters}
        time_key = time_key or fit.source.time_key
        mask_obs = fit.match_cells(adata).is_fitted if mask_obs is None else mask_obs
    if fit is not None and basis is None:
        basis, layer = fit.space.basis, fit.space.layer if layer is None else layer
        if fit.space.genes is None:
            n_comps = fit.space.n_comps if n_comps is None else n_comps
        elif mask_var is None:
            mask_var = adata.var_names.isin(fit.space.genes)
    space = StateSpace.from_arguments(adata, basis, n_comps=n_comps, layer=layer, mask_var=mask_var)
    fit_input = read_fit_input(adata, str(time_key), space, mask_obs=mask_obs, **input_arguments)
    if fit is not None and repeats_fit:
        _validate_repeated_inputs(adata, fit, fit_input, inherited_parameters)
    candidates, grid_values = _build_candidates(model, settings, grid, fit)
    if learn_growth is not None:
        if "learn_growth" in grid_values:
            raise ValueError("`learn_growth` is both an argument and a key of `grid`. Omit one of them.")
        candidates = {
            name: candidate.from_argument(candidate, learn_growth=learn_growth)
            for name, candidate in candidates.items()
        }

    observations = subsample_observations(fit_input.observations)
    if hold_out == "cells":
        folds = create_cell_folds(observations, n_repeats, generator)
    elif hold_out == "sample":
        folds = _create_sample_folds(adata, observations, input_arguments["sample_key"])
    elif len(observations.times) < 3:
        raise ValueError(
            f"`hold_out={hold_out!r}` requires at least three time points, but there are two. Use `hold_out='cells'`."
        )
    elif hold_out == "random_times":
        folds = create_random_time_folds(observations, n_repeats, generator)
    else:
        held_out_times = _resolve_held_out_times(observations, times, fit_input.source, candidates)
        folds = create_time_folds(observations, held_out_times)
    folds = [fold for fold in folds if len(get_scored_times(observations, fold.held_out))]
    if not 0 < len(folds) * len(candidates) <= MAX_FIT_COUNT:
        raise ValueError(
            f"`hold_out={hold_out!r}` yields {len(folds)} folds with cells to score, for {len(candidates):,} "
            f"settings. Expected from 1 to {MAX_FIT_COUNT:,} fits. Change `hold_out` or `grid`."
        )
    # An inherited `velocity_key` applies only to the models that support it. An explicit one must suit every model.
    validated_observations = observations if velocity_key is not None else replace(observations, velocity=None)
    for candidate in candidates.values():
        require_fittable(validated_observations, candidate)

    table = run_cross_validation(
        observations, folds, candidates, rng=generator, device=str(device), n_jobs=n_jobs, progress=progress, **options
    )
    _warn_about_failed_fits(table)
    logger.info(
        "Cross-validated %s on %s in %d folds with hold_out=%r",
        format_values(candidates),
        space.field_name,
        len(folds),
        hold_out,
    )
    return table.join(grid_values, on="method")


def _validate_repeated_inputs(adata: AnnData, fit: Fit, fit_input: FitInput, parameters: list[str]) -> None:
    """Raise `ValueError` if the inputs that are inherited from `fit` have changed. A subset of its cells is exempt."""
    cells = fit.match_cells(adata)
    if "lineage" not in parameters:  # The codes of the lineage groups depend on `lineage`.
        parameters = [name for name in parameters if name != "lineage_key"]
    if cells.is_fitted.sum() == cells.snapshot_sizes.sum() and np.array_equal(fit_input.x, cells.x, equal_nan=True):
        validate_unchanged_inputs(fit, cells, fit_input.observations, parameters)


def _warn_about_failed_fits(table: pd.DataFrame) -> None:
    fits = table.dropna(subset="converged").drop_duplicates(["fold", "method"])
    if len(failed_fits := fits[~fits["converged"]]):
        names = format_values(f"{row.method}, {row.fold}" for row in failed_fits.itertuples())
        message = (
            f"{len(failed_fits)} of the {len(fits)} fits fail the goodness-of-fit check on their training snapshots: "
            f"{names}. Their rows have `converged` set to False."
        )
        warnings.warn(FitWarning(message), stacklevel=3)


def _build_candidates(
    model: str | Sequence[str] | None, settings: Any, grid: Mapping[str, Sequence[Any]] | None, fit: Fit | None
) -> tuple[dict[str, Settings], pd.DataFrame]:
    """Return the settings of each combination of a model and a point of `grid`, and a table of those points.

    The keys of the dict and the index of the table are the values of the result's `method` column.
    """
    default_kind = settings.kind if isinstance(settings, Settings) else "fbsde" if fit is None else fit.kind
    if grid is not None and not isinstance(grid, Mapping):
        raise TypeError(
            f"`grid` must be a dict from the name of a setting to a list of its values, not {type(grid).__name__}."
        )
    points = ParameterGrid(
        {name: [None] if values is None else to_list(values) for name, values in (grid or {}).items()}
    )
    require_count("len(grid)", len(points), 1, MAX_FIT_COUNT)
    candidates, grid_values = {}, {}
    for kind in to_list(default_kind if model is None else model):
        require_choice("model", kind, MODEL_REGISTRY)
        settings_class = MODEL_REGISTRY[kind].settings
        base_settings = settings_class.from_argument(settings)
        if fit is not None and not isinstance(settings, Settings):
            # A different kind of model inherits only the settings that describe the data.
            inherited = {
                name: value
                for name, value in vars(fit.settings).items()
                if name in vars(base_settings) and (fit.kind == kind or name in {"period", "learn_growth"})
            }
            base_settings = settings_class.from_argument(inherited, **(settings or {}))
        for point in points:
            method = f"{kind} ({', '.join(f'{name}={value}' for name, value in point.items())})" if point else kind
            candidates[method], grid_values[method] = settings_class.from_argument(base_settings, **point), point
    return candidates, pd.DataFrame(list(grid_values.values()), index=list(grid_values))


def _resolve_held_out_times(
    observations: Observations, times: Any, source: InputFields, candidates: Mapping[str, Settings]
) -> np.ndarray:
    """Return the sorted snapshot times that `times` specifies, by default all interior ones."""
    if times is None:
        return observations.times[1:-1]
    time_range = TimeRange(observations.times, reversible=False, autonomous=True)
    parsed_times = parse_time_argument("times", times, source.time_unit, source.time_names)
    requested_times = np.unique(
        time_range.validate_times("times", resolve_rounded_times(parsed_times, observations.times))
    )
    can_extrapolate = all(
        MODEL_REGISTRY[candidate.kind].load_dynamics().autonomous for candidate in candidates.values()
    )
    valid_times = observations.times[1 : None if can_extrapolate else -1]
    if len(invalid_times := np.setdiff1d(requested_times, valid_times)):
        choices = format_values((f"{time:g}" for time in valid_times), limit=20)
        raise ValueError(
            f"`times` contains {invalid_times[0]:g}, which this model can't hold out. Choose from {choices}."
        )
    return requested_times


def _create_sample_folds(adata: AnnData, observations: Observations, sample_key: str | None) -> list[Fold]:
    """Return one fold per replicate in `obs[sample_key]`."""
    if sample_key is None or observations.sample is None:
        raise ValueError(
            f"`hold_out='sample'` requires an `.obs` column of replicates in `sample_key`, which is {sample_key!r}."
        )
    return create_replicate_folds(observations, observations.sample, read_sample_codes(adata, sample_key)[1])
