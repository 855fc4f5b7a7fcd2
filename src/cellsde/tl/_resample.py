"""Refits on half-samples, from which other functions estimate their uncertainty."""

import logging

from anndata import AnnData

from cellsde._adata.results.groups import has_probability_record, is_probability_table
from cellsde._adata.results.refitting import RefitOptions, compute_growth_sd, compute_refits, validate_resample_count
from cellsde._adata.store.entries import (
    get_result_paths,
    load_fit,
    remove_results,
    validate_result_keys,
    validate_writable,
    write_results,
)
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.refits import pack_refits, validate_refits_key
from cellsde._checks import Seed, create_rng, require_memory
from cellsde._evaluation.resampling import DEFAULT_REFIT_COUNT

from ._logging import format_entries

logger = logging.getLogger(__name__)


def resample(
    adata: AnnData,
    n_resamples: int = DEFAULT_REFIT_COUNT,
    *,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
    progress: bool = True,
) -> None:
    """Fit the model again on halves of the cells, to estimate the uncertainty of its results.

    Each refit uses half of every snapshot. Where a snapshot has at least three replicates in the fit's `sample_key`,
    it uses half of the replicates instead. The refits also vary what snapshots don't determine: how noisy the cells'
    paths are, and how much of a change in proportions is growth rather than motion.

    Afterwards :func:`~cellsde.tl.fates`, :func:`~cellsde.tl.ancestors`, :func:`~cellsde.tl.velocity` and
    :func:`cellsde.get.transitions` also report their uncertainty. :func:`~cellsde.tl.drivers` and
    :func:`~cellsde.tl.perturb` use these refits rather than computing their own.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells and fields that the fit read.
    n_resamples
        The number of refits. That of an FBSDE takes a fraction of the fit's time, and the others nearly all of it.
    key
        The key of the model, if there are several.
    device, progress
        As in :func:`~cellsde.tl.fit_fbsde`.
    n_jobs
        The number of joblib workers. It doesn't change the result.
    rng
        The random seed.

    Returns
    -------
    `None`. Writes these fields, which the next fit under the key removes:

    `.uns["{key}_refits"]`
        The refits. They are saved with the AnnData, and can be deleted without affecting the model.
    `.obs["{key}_growth_sd"]`
        The standard deviation of each cell's growth rate among the refits.

    The standard deviations of fates and the confidence of velocities that came from earlier refits are removed.

    Examples
    --------
    >>> cs.tl.resample(adata, 4)
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> adata.obsm["fbsde_fates_sd"].shape == adata.obsm["fbsde_fates"].shape
    True
    """
    fit = load_fit(adata, key)
    validate_resample_count(n_resamples)
    options = RefitOptions(n_resamples, create_rng(rng), device, n_jobs, progress)
    validate_writable(adata)
    validate_refits_key(adata, fit)
    growth_sd_key = fit.keys.get_key("growth_sd")
    validate_result_keys(adata, fit.key, obs=[growth_sd_key])
    bytes_per_refit = sum(array.nbytes for array in fit.entry["dynamics"]["arrays"].values()) + adata.n_obs
    require_memory(f"{n_resamples:,} refits", 2.0 * n_resamples * bytes_per_refit, "Reduce `n_resamples`.")
    cells = fit.match_cells(adata)

    refits = compute_refits(adata, fit, cells, options)
    growth_sd = compute_growth_sd(refits, cells, str(device))
    entry, previous_entry = pack_refits(fit, cells, refits), adata.uns.get(fit.keys.refits, {})
    if entry["checksum"] != previous_entry.get("checksum"):
        _remove_refit_statistics(adata, fit)
    write_results(adata, fit, uns={fit.keys.refits: entry}, obs={growth_sd_key: growth_sd})
    logger.info(
        "Refitted model %r %d times on halves of the %s; wrote %s",
        fit.key,
        len(refits.members),
        "replicates" if refits.replicate_count else "cells",
        format_entries(uns=[fit.keys.refits], obs=[growth_sd_key]),
    )


def _remove_refit_statistics(adata: AnnData, fit: Fit) -> None:
    """Remove the standard deviations of probabilities and the velocity confidence that earlier refits produced."""
    table_keys = [key for key in adata.obsm if key.endswith("_sd") and not has_probability_record(adata, key)]
    paths = {f"obsm/{key}" for key in table_keys if is_probability_table(adata.obsm[key])}
    paths.add(f"obs/{fit.keys.get_key('velocity_confidence')}")
    remove_results(adata, paths & get_result_paths(adata, fit.key))
