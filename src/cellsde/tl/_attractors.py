"""Fixed points of a model, and the most probable path between two states."""

import logging
import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.results.groups import get_bracketing_rows
from cellsde._adata.results.simulations import build_simulation, resolve_cell_rows, resolve_decoded_genes
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._checks import require_count, require_positive
from cellsde._numerics.sampling import subsample_rows

logger = logging.getLogger(__name__)

#: Both analyses compute a Jacobian per point and iteration, whose cost is quadratic in the dimension count.
MAX_DIMENSION_COUNT = 200
#: The support of the data and the mean diffusion are estimated from at most this many cells.
MAX_CELL_COUNT = 4000


def attractors(adata: AnnData, *, time: Any = None, key: str | None = None) -> pd.DataFrame:
    """Find the states at which the mean velocity vanishes, and classify their stability.

    Points far from every cell are omitted, because no data constrain the model there; only a saddle may lie in a gap
    between cells. A population that is still moving at the last snapshot may have no fixed point. Fit on few dimensions
    for this: along directions that contain only noise, stability is arbitrary.

    Parameters
    ----------
    adata
        A time course with a fitted model of at most 200 dimensions.
    time
        The time at which to evaluate a time-dependent model, by default the last snapshot. The search is limited to the
        cells of that time.
    key
        The key of the model, if there are several.

    Returns
    -------
    A table with a row for each point, attractors first:

    `kind`
        `"attractor"`, `"saddle"` or `"repeller"`.
    `n_unstable`
        The number of directions in which cells leave it.
    `position`
        Its coordinates in the fitted basis.
    `eigenvalues`
        The eigenvalues of the velocity's Jacobian, per time unit, in descending order of their real part.

    Examples
    --------
    >>> points = cs.tl.attractors(adata)
    >>> stable = points.query("kind == 'attractor'")["position"]
    """
    fit = _load_low_dimensional_fit(adata, key)
    evaluation_time = float(fit.time_range.times[-1]) if time is None else fit.parse_time("time", time)
    cells = fit.match_cells(adata)
    rows = get_bracketing_rows(cells, np.inf if fit.time_range.autonomous else evaluation_time, "`tl.attractors`")
    rows = subsample_rows(cells.x, MAX_CELL_COUNT, rows)

    from cellsde._analysis.fixed_points import find_fixed_points

    fixed_points = find_fixed_points(fit.process, cells.x[rows], evaluation_time)
    logger.info(
        "Found %d fixed points of model %r at time %g, near %d cells",
        len(fixed_points),
        fit.key,
        evaluation_time,
        len(rows),
    )
    return fixed_points


def most_probable_path(
    adata: AnnData,
    start: Any,
    end: Any,
    *,
    duration: float | None = None,
    start_time: Any = None,
    n_steps: int = 100,
    key: str | None = None,
) -> AnnData:
    """Find the path that a cell most probably takes from one state to another, conditional on having no jump.

    The path minimises the Onsager–Machlup action of the model's drift, with the diffusion held at its mean over the
    fitted cells. The search starts from the straight line, so among several routes it finds a local optimum near that
    line.

    Parameters
    ----------
    adata
        A time course with a fitted model of at most 200 dimensions, and all the cells that were fitted.
    start, end
        Coordinates in the fitted basis, such as a `position` from :func:`~cellsde.tl.attractors`. Or cells, as names or
        a mask, which are averaged.
    duration
        The duration of the path, by default from `start_time` to the end of the time course.
    start_time
        The start time, by default the first snapshot.
    n_steps
        The number of time steps, at most 1,000.
    key
        The key of the model, if there are several.

    Returns
    -------
    A simulation of one path, in the format of :func:`~cellsde.tl.simulate`, with:

    `.uns["action"]`
        The action. Between paths of one duration, a difference of 1 makes the lower one e times as probable.
    `.uns["no_jump_probability"]`
        The probability exp(−λT) of no jump during the path. If it is small, cells cross by jumping instead.

    Examples
    --------
    >>> day, neuron = adata.obs["day"], adata.obs["cell_type"] == "Neuron"
    >>> path = cs.tl.most_probable_path(adata, day == 0, neuron & (day == 7), n_steps=14)
    >>> path.obsm["X_pca"].shape[0]
    15
    """
    fit = _load_low_dimensional_fit(adata, key)
    require_count("n_steps", n_steps, 2, 1000)
    initial_time = float(fit.time_range.times[0]) if start_time is None else fit.parse_time("start_time", start_time)
    duration = fit.end_time - initial_time if duration is None else duration
    require_positive("duration", duration)
    final_time = float(fit.time_range.validate_times("start_time + duration", initial_time + duration))
    require_positive("duration", final_time - initial_time)
    times = np.linspace(initial_time, final_time, n_steps + 1)
    cells = fit.match_cells(adata)
    endpoints = np.stack([_read_state(adata, fit, cells, start, "start"), _read_state(adata, fit, cells, end, "end")])
    rows = subsample_rows(cells.x, MAX_CELL_COUNT, get_bracketing_rows(cells, np.inf, "`tl.most_probable_path`"))

    from cellsde._analysis.action import find_least_action_path
    from cellsde._sde.paths import Paths

    sigma = fit.process.compute_diffusion(cells.x[rows], cells.time[rows]).mean(0)
    solution = find_least_action_path(fit.process, endpoints, times, np.diag(sigma) if sigma.ndim == 1 else sigma)
    if not solution.converged:
        warnings.warn(
            f"The search for the most probable path did not converge with `duration={duration:g}`. Use a shorter one.",
            stacklevel=2,
        )
    zeros = np.zeros((len(times), 1), dtype=np.int32)
    paths = Paths(solution.x[:, None].astype(cells.x.dtype), np.ones(zeros.shape), zeros, zeros)
    simulation = build_simulation(fit, paths, times, pd.Categorical(["0"]), resolve_decoded_genes(adata, fit, None))
    simulation.uns.update(action=solution.action, no_jump_probability=float(np.exp(-fit.process.intensity * duration)))
    logger.info(
        "Computed the most probable path of model %r from time %g to %g in %d steps, with action %.4g",
        fit.key,
        initial_time,
        final_time,
        n_steps,
        solution.action,
    )
    return simulation


def _load_low_dimensional_fit(adata: AnnData, key: str | None) -> Fit:
    """Return the fit under `key`. Raise `ValueError` if it has more than `MAX_DIMENSION_COUNT` dimensions."""
    fit = load_fit(adata, key)
    if fit.space.n_comps > MAX_DIMENSION_COUNT:
        raise ValueError(
            f"The model {fit.key!r} has {fit.space.n_comps:,} dimensions, but this analysis supports at most "
            f"{MAX_DIMENSION_COUNT}. Fit on a PCA, or reduce the basis with `n_comps`."
        )
    return fit


def _read_state(adata: AnnData, fit: Fit, cells: MatchedCells, value: Any, parameter: str) -> np.ndarray:
    """Return the state of shape (dimensions,) that `value` specifies: coordinates, or cells that are averaged."""
    if np.asarray(value).dtype.kind in "iuf":
        state = np.ravel(value)
    else:
        state = cells.x[resolve_cell_rows(adata, value, parameter)].mean(0, dtype=np.float64)
    if state.shape != (fit.space.n_comps,) or not np.isfinite(state).all():
        raise ValueError(
            f"`{parameter}` must be one state of {fit.space.n_comps} finite coordinates, or the names or a mask of "
            f"cells with such coordinates. It has {state.size} values, of which {np.isfinite(state).sum()} are finite."
        )
    return state.astype(np.float64)
