"""Genes that correlate with a fate among undecided cells."""

import logging
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellsde._adata.read.expression_reader import ExpressionReader, ExpressionUnavailableError
from cellsde._adata.read.fields import Mask, read_column, read_mask
from cellsde._adata.read.genes import get_gene_symbols
from cellsde._adata.results.descendants import PathOptions, split_into_cohorts
from cellsde._adata.results.groups import (
    UNASSIGNED,
    Probabilities,
    count_rare_groups,
    get_stored_colors,
    read_groups_at_time,
)
from cellsde._adata.results.model_lookup import load_fit_for_fates
from cellsde._adata.results.refitting import RefitOptions, iterate_refit_counts, load_or_compute_refits
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.fit import Fit
from cellsde._analysis.drivers import RefitProbabilities, compute_gene_fate_associations, count_effective_cells
from cellsde._checks import Seed, create_rng, format_values, require_count, require_positive
from cellsde._evaluation.resampling import DEFAULT_REFIT_COUNT, RefitEnsemble
from cellsde._numerics.sampling import subsample_rows

logger = logging.getLogger(__name__)

#: The range of the number of undecided cells on which the genes of a fate are ranked.
MIN_CELL_COUNT, MAX_CELL_COUNT = 20, 20_000
#: A fate is skipped if fewer cells were observed in it.
MIN_OBSERVED_CELL_COUNT = 10
#: A fate is skipped if the variance of its probability comes from a smaller effective number of cells.
MIN_EFFECTIVE_CELL_COUNT = 5
RESULT_COLUMNS = [
    *("fate", "gene", "rank", "correlation", "effect", "low", "high", "pval", "pval_adj", "stable"),
    *("n_detected", "n_cells"),
]


def drivers(
    adata: AnnData,
    groups: Any = None,
    *,
    max_probability: float = 0.95,
    min_cells: int = 10,
    mask_obs: Mask | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    fates_key: str | None = None,
    n_resamples: int = DEFAULT_REFIT_COUNT,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Rank genes by their correlation with each fate, among the cells that are still undecided.

    A cell is undecided if it was observed before the time of the fates, isn't labelled as that fate yet, and has no
    fate above `max_probability`. Cells are compared within their snapshot (and replicate), so a gene that merely
    follows time doesn't rank.

    The fates were inferred from the same expression, so even their estimation error correlates with some genes. Genes
    are therefore ranked on the fates of the fit and of its refits together, and tested against the variance among those
    refits. A small p-value shows that a gene correlates with a fate, not that it causes it.

    Parameters
    ----------
    adata
        A time course on which :func:`~cellsde.tl.fates` was run.
    groups
        The fates to rank. By default, all that were observed in at least 10 cells, and have 20 undecided cells whose
        probabilities differ. The result lists the others in `.attrs["skipped"]`.
    max_probability
        A cell with any fate above this probability counts as decided.
    min_cells
        A gene that is detected in fewer of the undecided cells isn't tested: its correlation is 0 and its p-value 1.
    mask_obs
        The cells to consider, by default the fitted ones.
    layer
        The expression, by default that of the fit. Scaling is undone, and genes that only `.raw` has are ranked too.
    gene_symbols
        The `.var` column by which to name the genes, instead of `.var_names`.
    fates_key
        The `key_added` of the fates, by default `"{key}_fates"`.
    n_resamples
        The number of refits to compute, unless :func:`~cellsde.tl.resample` has stored some. They aren't kept. With 0,
        or where the model can't be refitted, genes are ranked on the stored fates, and the columns on uncertainty are
        missing.
    key, device, n_jobs, rng, progress
        As in :func:`~cellsde.tl.resample`.

    Returns
    -------
    A table with a row for each `fate` and `gene`, ordered by `rank`:

    `correlation`
        The correlation of expression with the fate's probability, within snapshots. It determines the rank.
    `effect`
        The slope: the difference in expression between cells with probabilities 1 and 0 of this fate.
    `low`, `high`
        The 95% confidence interval of the correlation.
    `pval`, `pval_adj`
        From the two-sided t-test of the correlation, and after Benjamini and Hochberg's correction within the fate.
    `stable`
        Whether the interval excludes 0, and four in five refits rank the gene similarly: within 10 ranks or,
        further from the ends of the list, within its distance from the nearer end.
    `n_detected`, `n_cells`
        The number of undecided cells that express the gene, and the number that were used, at most 20,000.

    Examples
    --------
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> table = cs.tl.drivers(adata, "Neuron", n_resamples=4)
    >>> table["gene"][0].startswith("NeuronDriver")
    True
    """
    fit = load_fit_for_fates(adata, key, fates_key)
    require_positive("max_probability", max_probability, 1)
    require_count("min_cells", min_cells, 0)
    options = RefitOptions(n_resamples, create_rng(rng), device, n_jobs, progress)
    layer = fit.space.layer if layer is None else layer
    try:
        reader = ExpressionReader.from_adata(adata, layer, keep_scaling=fit.space.genes is not None)
    except ExpressionUnavailableError:  # A correlation is invariant to each gene's mean and scale.
        reader = ExpressionReader.from_adata(adata, layer, keep_scaling=True)
    gene_names = get_gene_symbols(adata, reader.gene_names, gene_symbols)
    fates = Probabilities.from_adata(adata, fit, fates_key)
    requested_fates = list(fates.table.columns.drop(UNASSIGNED)) if groups is None else fates.resolve_groups(groups)
    cells = fit.match_cells(adata)
    is_selected = cells.is_fitted if mask_obs is None else read_mask(adata, mask_obs) & cells.has_coordinates
    is_undecided = is_selected & (cells.model_time < fates.time) & (fates.table.to_numpy().max(1) <= max_probability)
    labels = pd.Categorical(read_column(adata, fates.groupby, "groupby")).rename_categories(str)
    cells.warn_if_cells_removed("genes are ranked")

    rows_by_fate = {
        fate: np.sort(subsample_rows(cells.x, MAX_CELL_COUNT, np.flatnonzero(is_undecided & (labels != fate))))
        for fate in requested_fates
    }
    rare_fates = count_rare_groups(adata, cells, fates.groupby, fates.time, MIN_OBSERVED_CELL_COUNT)
    skipped_fates = [
        fate
        for fate in requested_fates
        if fate in rare_fates or not _has_enough_informative_cells(cells, rows_by_fate[fate], fates.table[fate])
    ]
    if skipped_fates and (groups is not None or skipped_fates == requested_fates):
        raise ValueError(
            f"There are too few cells to rank genes for {format_values(skipped_fates)}. A fate requires "
            f"{MIN_OBSERVED_CELL_COUNT} cells that were observed in it, and {MIN_CELL_COUNT} undecided cells whose "
            f"probabilities differ. Merge small groups, increase `max_probability` ({max_probability:g}), or select "
            "more cells with `mask_obs`."
        )
    rows_by_fate = {fate: rows for fate, rows in rows_by_fate.items() if fate not in skipped_fates}
    _warn_about_early_labels(cells, labels, fates.table[list(rows_by_fate)])
    detection_counts = {fate: _count_expressing_cells(reader, rows) for fate, rows in rows_by_fate.items()}

    refits = load_or_compute_refits(adata, fit, cells, options, "The p-values and intervals", fates.time)
    refit_probabilities = (
        {} if refits is None else _compute_refit_probabilities(adata, fit, cells, fates, rows_by_fate, refits, options)
    )
    tables = []
    for fate, rows in rows_by_fate.items():
        table = compute_gene_fate_associations(
            fates.table[fate].to_numpy(np.float64)[rows],
            refit_probabilities.get(fate),
            _encode_strata(cells, rows),
            partial(reader.iter_blocks, rows),
            detection_counts[fate] >= min_cells,
        )
        table = table.assign(fate=fate, gene=gene_names, n_detected=detection_counts[fate], n_cells=len(rows))
        table = table.sort_values("correlation", ascending=False, kind="stable")
        tables.append(table.assign(rank=np.arange(len(gene_names)) + 1)[RESULT_COLUMNS])
    result = pd.concat(tables, ignore_index=True)
    result.attrs = {"skipped": skipped_fates, "colors": get_stored_colors(adata, fates.groupby)}
    logger.info(
        "Ranked %d genes of %s for the fates %s of model %r, with %d refits; skipped fates: %s",
        len(gene_names),
        reader.field_name,
        format_values(rows_by_fate),
        fit.key,
        0 if refits is None else len(refits.members),
        format_values(skipped_fates),
    )
    return result


def _warn_about_early_labels(cells: MatchedCells, labels: pd.Categorical, probabilities: pd.DataFrame) -> None:
    """Warn if most first-snapshot ancestors of a fate already have its label, which excludes them from the ranking."""
    first_rows = cells.get_snapshot_rows(cells.time_range.times[0])
    probabilities, labels = probabilities.iloc[first_rows], labels[first_rows]
    if early_fates := [
        fate for fate, values in probabilities.items() if values[labels == fate].sum() > values.sum() / 2
    ]:
        warnings.warn(
            f"Most ancestors of {format_values(early_fates)} already have that label in the first snapshot, so genes "
            "are ranked only on cells that switch to it from another. To rank them on all early cells, assign these "
            "cells a separate label.",
            stacklevel=3,
        )


def _encode_strata(cells: MatchedCells, rows: np.ndarray) -> np.ndarray:
    """Return an integer code per row for its combination of time and replicate."""
    factors = np.column_stack([cells.model_time[rows], *([] if cells.sample is None else [cells.sample[rows]])])
    return np.unique(factors, axis=0, return_inverse=True)[1].ravel()


def _has_enough_informative_cells(cells: MatchedCells, rows: np.ndarray, probabilities: pd.Series) -> bool:
    """Return whether enough of `rows` differ from the mean of their stratum in `probabilities`."""
    if len(rows) < MIN_CELL_COUNT:
        return False
    effective_count = count_effective_cells(probabilities.to_numpy(np.float64)[rows], _encode_strata(cells, rows))
    return effective_count >= MIN_EFFECTIVE_CELL_COUNT


def _compute_refit_probabilities(
    adata: AnnData,
    fit: Fit,
    cells: MatchedCells,
    fates: Probabilities,
    rows_by_fate: dict[str, np.ndarray],
    refits: RefitEnsemble,
    options: RefitOptions,
) -> dict[str, RefitProbabilities]:
    """Return each fate's probabilities under the refits, with shape (refits, rows of that fate)."""
    groups = read_groups_at_time(adata, cells, fates.groupby, fates.time, "`tl.drivers`")
    ranked_rows = np.concatenate(list(rows_by_fate.values()))
    earlier_cohorts = [
        cohort
        for cohort in split_into_cohorts(cells)
        if cohort.time < fates.time and (cohort.is_full_snapshot or np.isin(cohort.rows, ranked_rows).any())
    ]
    path_options = PathOptions(None, options.rng, options.device, options.n_jobs)
    refit_counts = iterate_refit_counts(fit, refits, cells, earlier_cohorts, groups, fates.time, path_options)
    probabilities = {fate: np.empty((len(refits.members), len(rows))) for fate, rows in rows_by_fate.items()}
    for refit_index, counts in enumerate(refit_counts):
        for fate, rows in rows_by_fate.items():
            probabilities[fate][refit_index] = counts[rows, groups.names.index(fate)] / counts[rows].sum(1)
    return {fate: RefitProbabilities(values, refits.dof) for fate, values in probabilities.items()}


def _count_expressing_cells(reader: ExpressionReader, rows: np.ndarray) -> np.ndarray:
    """Return the number of `rows` that express each gene. In centred data, a cell without expression is negative."""
    counts = np.zeros(len(reader.gene_names), dtype=int)
    for block in reader.iter_blocks(rows):
        if not np.isfinite(block.data if sparse.issparse(block) else block).all():
            raise ValueError(f"`{reader.field_name}` has NaN or infinite values. Remove those genes, or impute them.")
        counts += (block > 0 if reader.scale.kind == "centred" else block != 0).sum(axis=0)
    return counts
