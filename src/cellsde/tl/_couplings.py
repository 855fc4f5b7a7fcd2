"""Sparse transition matrices between snapshots, for CellRank."""

import logging
import warnings
from itertools import pairwise

import numpy as np
from anndata import AnnData
from scipy import sparse

from cellsde._adata.results.descendants import PathOptions
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._analysis.cell_matrices import iter_cell_transition_matrices
from cellsde._checks import Seed, create_rng

logger = logging.getLogger(__name__)

#: A larger fraction of paths that end outside the support of the data, in any interval, causes a warning.
MAX_OUT_OF_SUPPORT_FRACTION = 0.05


def couplings(
    adata: AnnData,
    *,
    n_paths: int | None = None,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> dict[tuple[float, float], sparse.csr_matrix]:
    """Compute where the descendants of each cell are in the next snapshot.

    With growth, a cell of the next snapshot is weighted by its own descendants at the last one, so that multiplying the
    matrices yields the fates of :func:`~cellsde.tl.fates`.

    A matrix has no column for paths that end far from every cell. They are assigned to the nearest cell, with a warning
    if they are more than 5% in any interval.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted.
    n_paths, key, device, n_jobs, rng
        As in :func:`~cellsde.tl.fates`.

    Returns
    -------
    For each pair of consecutive times, a sparse matrix from the fitted cells of the first to those of the second, each
    in the order of `adata`. Rows sum to 1. CellRank's `RealTimeKernel` takes the dict as its `couplings`, with a
    categorical column of the same numeric times. The keys have the precision of the time column, if that is numeric.

    Examples
    --------
    >>> couplings = cs.tl.couplings(adata, n_paths=2000)
    >>> couplings[0, 1].shape
    (500, 500)
    """
    fit = load_fit(adata, key)
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    cells, times = fit.match_cells(adata), fit.time_range.times.tolist()
    for time in times:
        cells.validate_complete_snapshot(time, "`tl.couplings`")

    operator, snapshot_rows = options.build_operator(fit), [cells.get_snapshot_rows(time) for time in times]
    reversed_intervals = list(iter_cell_transition_matrices(operator, cells.x, snapshot_rows, cells.lineage_constraint))
    matrices, out_of_support_fractions = zip(*reversed(reversed_intervals), strict=True)
    if findings := [
        f"{fraction:.0%} at {time:g}"
        for fraction, time in zip(out_of_support_fractions, times[1:], strict=True)
        if fraction > MAX_OUT_OF_SUPPORT_FRACTION
    ]:
        warnings.warn(
            f"Some simulated cells ended far from every cell, and were assigned to the nearest: {', '.join(findings)}. "
            "Inspect the fit with `pl.snapshots`.",
            stacklevel=2,
        )
    logger.info(
        "Computed %d transition matrices of model %r, from %d paths per snapshot",
        len(matrices),
        fit.key,
        operator.path_count,
    )
    return dict(zip(pairwise(_read_stored_times(adata, fit, cells)), matrices, strict=True))


def _read_stored_times(adata: AnnData, fit: Fit, cells: MatchedCells) -> list[float]:
    """Return the snapshot times in the precision of the time column, because `float32(0.1) != 0.1` as a dict key."""
    times = fit.time_range.times
    if fit.source.time_key in adata.obs:
        first_rows = [cells.get_snapshot_rows(time)[0] for time in times]
        stored_times = np.asarray(adata.obs[fit.source.time_key])[first_rows]
        if stored_times.dtype.kind == "f" and np.allclose(stored_times, times, rtol=1e-3, atol=0):
            return stored_times.tolist()
    return times.tolist()
