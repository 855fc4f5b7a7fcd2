"""The refits of a stored model, and the uncertainty of each cell's fates, growth and velocity under them."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fit_input import read_fit_input
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.checksums import compute_input_checksums
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.refits import load_refits
from cellsde._analysis.fates import Cohort, compute_descendant_counts
from cellsde._analysis.transition import Landmarks, TransitionOperator
from cellsde._checks import require_choice, require_count, require_device, require_jobs
from cellsde._data.observations import Observations
from cellsde._evaluation.cross_validation import select_usable_rows
from cellsde._evaluation.inference import compute_refit_variance
from cellsde._evaluation.resampling import MAX_REFIT_COUNT, Refit, RefitEnsemble, fit_refit_ensemble
from cellsde._numerics.execution import run_tasks

from .descendants import PathOptions, fill_unsimulated_counts
from .groups import Groups, has_complete_snapshots

#: A refit simulates this fraction of the fit's paths. The minimum limits the Monte Carlo error in the refits' variance.
REFIT_PATH_FRACTION, MIN_REFIT_PATHS = 0.05, 500


class RefitUnavailableError(ValueError):
    """The cells or the input values of a fit are no longer available, or its method has changed."""


def validate_resample_count(n_resamples: Any) -> None:
    """Raise an error unless `n_resamples` is an integer from 2, the minimum for a variance, to `MAX_REFIT_COUNT`."""
    require_count("n_resamples", n_resamples, 2, MAX_REFIT_COUNT)


@dataclass(frozen=True)
class RefitOptions:
    """The validated public arguments that control refitting."""

    n_resamples: int  #: 0 disables refitting.
    rng: np.random.Generator
    device: str
    n_jobs: int | None
    progress: bool

    def __post_init__(self) -> None:
        require_count("n_resamples", self.n_resamples, 0)
        if self.n_resamples:
            validate_resample_count(self.n_resamples)
        require_device(self.device)
        require_jobs(self.n_jobs)
        require_choice("progress", self.progress, (False, True))


def compute_refits(adata: AnnData, fit: Fit, cells: MatchedCells, options: RefitOptions) -> RefitEnsemble:
    """Return refits of `fit` on random halves of its cells, with training masks over the rows of `cells`."""
    if adata.uns[fit.key]["format_version"] != fit.entry["format_version"]:
        raise RefitUnavailableError(
            f"The model {fit.key!r} can't be refitted: an earlier release made it (format version "
            f"{adata.uns[fit.key]['format_version']}), by a method that has changed. Fit again."
        )
    observations = read_fit_observations(adata, fit, cells)
    usable_rows = select_usable_rows(observations)
    refits = fit_refit_ensemble(
        observations[usable_rows],
        fit.settings,
        options.n_resamples,
        rng=options.rng,
        device=str(options.device),
        n_jobs=options.n_jobs,
        progress=options.progress,
    )
    training_masks = np.zeros((options.n_resamples, len(cells.x)), dtype=bool)
    training_masks[:, np.flatnonzero(cells.is_fitted)[usable_rows]] = [
        member.training_mask for member in refits.members
    ]
    return refits._replace(
        members=list(map(Refit, (member.process for member in refits.members), training_masks, strict=True))
    )


def load_or_compute_refits(
    adata: AnnData, fit: Fit, cells: MatchedCells, options: RefitOptions, column_description: str, time: float
) -> RefitEnsemble | None:
    """Return the stored refits, or else new ones, for fates at `time`. Return `None` if `n_resamples` is 0.

    If refits are unavailable, warn that the columns in `column_description` will be missing, and return `None`.
    """
    if not options.n_resamples:
        return None
    try:
        if (refits := load_refits(adata, fit, cells)) is None:
            return compute_refits(adata, fit, cells, options)
        if not has_complete_snapshots(cells, time):
            raise RefitUnavailableError(
                f"The refits' fates require all the cells of time {time:g}. Use the whole AnnData."
            )
        return refits
    except RefitUnavailableError as error:
        warnings.warn(f"{column_description} are left missing. {error}", stacklevel=3)
        return None


def read_fit_observations(adata: AnnData, fit: Fit, cells: MatchedCells) -> Observations:
    """Return the observations that `fit` was trained on. Raise `RefitUnavailableError` if they have changed."""
    message_prefix = f"The model {fit.key!r} can't be refitted"
    if removed_count := cells.snapshot_sizes.sum() - cells.is_fitted.sum():
        raise RefitUnavailableError(
            f"{message_prefix}: {removed_count:,} of its {cells.snapshot_sizes.sum():,} cells are no longer in "
            "`adata`. Run `tl.resample` on the whole AnnData before you subset it, or fit again."
        )
    # The cell index stores the replicates, so their column may have been renamed or removed.
    arguments = fit.source.arguments | {"sample_key": None}
    try:
        fit_input = read_fit_input(adata, fit.source.time_key, fit.space, mask_obs=cells.is_fitted, **arguments)
    except (KeyError, ValueError) as error:
        raise RefitUnavailableError(
            f"{message_prefix}, since a field that it read has changed. {error.args[0]}"
        ) from error
    sample = None if cells.sample is None else cells.sample[cells.is_fitted]
    observations = replace(fit_input.observations, time=cells.time[cells.is_fitted], sample=sample)
    validate_unchanged_inputs(fit, cells, observations, fit.source.arguments)
    return observations


def validate_unchanged_inputs(
    fit: Fit, cells: MatchedCells, observations: Observations, parameters: Collection[str]
) -> None:
    """Raise `RefitUnavailableError` if the input under one of `parameters`, such as `"growth_key"`, has changed.

    `observations` contains all fitted cells, in the order of `cells`. Models of earlier releases have no checksums, so
    only their replicates and lineage groups are validated.
    """
    checksums, index, index_rows = (
        compute_input_checksums(observations),
        fit.cell_index,
        cells.index_rows[cells.is_fitted],
    )
    is_unchanged = {name: checksums.get(name) == value for name, value in fit.entry.get("input_checksums", {}).items()}
    if index.group is not None and observations.group is not None:
        is_unchanged["lineage_key"] = np.array_equal(index.group[index_rows], observations.group)
    if index.sample is not None and observations.sample is not None:  # Codes by first occurrence ignore the names.
        stored_codes, codes = (pd.factorize(sample)[0] for sample in (index.sample[index_rows], observations.sample))
        is_unchanged["sample_key"] = np.array_equal(stored_codes, codes)
    for parameter in parameters:
        if not is_unchanged.get(parameter, True):
            raise RefitUnavailableError(
                f"The model {fit.key!r} can't be refitted: the values of its `{parameter}`, "
                f"{fit.source.arguments[parameter]!r}, have changed since the fit. Restore them, or fit again."
            )


@dataclass(frozen=True)
class _LandmarkCachingOperator(TransitionOperator):
    """An operator whose copies have one landmark cache, because all refits select landmarks from the same cells."""

    landmark_cache: dict[tuple[float, bytes], Landmarks] = field(default_factory=dict)

    def select_landmarks(self, x: np.ndarray, rows: np.ndarray, time: float) -> Landmarks:
        if (key := (time, rows.tobytes())) not in self.landmark_cache:
            self.landmark_cache[key] = super().select_landmarks(x, rows, time)
        return self.landmark_cache[key]


def iterate_refit_counts(
    fit: Fit,
    refits: RefitEnsemble,
    cells: MatchedCells,
    cohorts: list[Cohort],
    groups: Groups,
    time: float,
    options: PathOptions,
) -> Iterator[np.ndarray]:
    """Yield the result of `count_group_descendants` under each refit, with shape (cells, groups).

    The endpoints of a refit's paths are labeled from its own training cells.
    """
    operator = options.build_operator(fit)
    path_count = max(round(REFIT_PATH_FRACTION * operator.path_count), min(MIN_REFIT_PATHS, operator.path_count))
    operator = _LandmarkCachingOperator(**vars(replace(operator, path_count=path_count, n_jobs=None)))
    tasks = [
        partial(
            compute_descendant_counts,
            replace(operator, process=process, seed=operator.seed + refit_index),
            cells.x,
            cohorts,
            groups.select_cells(training_mask).build_reference(cells.x, time, options.device),
            cells.lineage_constraint,
        )
        for refit_index, (process, training_mask) in enumerate(refits.members)
    ]
    return (fill_unsimulated_counts(counts, cells, groups, time) for counts in run_tasks(tasks, options.n_jobs))


def compute_growth_sd(refits: RefitEnsemble, cells: MatchedCells, device: str) -> np.ndarray:
    """Return the standard deviation of each cell's growth rate over the refits, with shape (cells,)."""
    x, time = cells.x[cells.has_coordinates], cells.model_time[cells.has_coordinates]
    rates = (process.compute_growth_rate(x, time, device=device) for process, _ in refits.members)
    return _expand_to_all_cells(cells, np.sqrt(compute_refit_variance(rates)))


def compute_velocity_confidence(fit: Fit, refits: RefitEnsemble, cells: MatchedCells, device: str) -> np.ndarray:
    """Return the mean cosine similarity between each cell's velocity and those of the refits, with shape (cells,)."""
    x, time = cells.x[cells.has_coordinates], cells.model_time[cells.has_coordinates]
    direction = _normalize_velocity(fit.process.compute_velocity(x, time, device=device))
    cosines = [
        (direction * _normalize_velocity(process.compute_velocity(x, time, device=device))).sum(1)
        for process, _ in refits.members
    ]
    return _expand_to_all_cells(cells, np.mean(cosines, axis=0).clip(-1, 1))


def _normalize_velocity(velocity: np.ndarray) -> np.ndarray:
    """Return the rows of `velocity` scaled to unit length. Zero rows stay zero."""
    speed = np.linalg.norm(velocity, axis=1, keepdims=True)
    return np.divide(velocity, speed, out=np.zeros_like(velocity), where=speed > 0)


def _expand_to_all_cells(cells: MatchedCells, values: np.ndarray) -> np.ndarray:
    """Return `values`, one per cell with coordinates, as an array of shape (cells,) with NaN for the other cells."""
    result = np.full(len(cells.x), np.nan)
    result[cells.has_coordinates] = values
    return result
