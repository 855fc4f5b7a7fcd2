"""Expression over time along the lineage of each fate."""

import logging
from typing import Any

import pandas as pd
from anndata import AnnData

from cellsde._adata.results.descendants import Lineages, PathOptions
from cellsde._adata.store.entries import load_fit
from cellsde._checks import Seed, create_rng, format_values, require_memory
from cellsde._data.time_range import build_time_grid

logger = logging.getLogger(__name__)


def trends(
    adata: AnnData,
    genes: Any,
    groupby: str,
    *,
    times: Any = None,
    groups: Any = None,
    gene_symbols: str | None = None,
    n_paths: int | None = None,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> pd.DataFrame:
    """Tabulate mean expression over time along the lineage that ends in each group.

    At a snapshot, each measured cell is weighted by its number of descendants in that group at the last snapshot. A
    trend therefore ends at the group's observed mean. Between snapshots, it is interpolated along the lineage's
    simulated paths.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted at the last time.
    genes
        Names, a mask over `.var`, or `True` for all that the basis was built from.
    groupby
        The `.obs` column of groups. Only the cells of the last snapshot need a label.
    times
        Times from the first snapshot to the last. By default, a fine grid that contains every snapshot's time.
    groups
        The fates to follow, by default every group of the last snapshot.
    gene_symbols
        The `.var` column in which to look the genes up, instead of `.var_names`.
    n_paths
        The number of paths from each snapshot. By default from 2,000 for many snapshots to 8,000 for few.
    key, device, n_jobs, rng
        As in :func:`~cellsde.tl.fates`.

    Returns
    -------
    A table with a row for each `gene`, `fate` and `time`:

    `mean`
        The lineage's mean expression. It is missing at times from which no cell reaches the fate.
    `low`, `high`
        The 95% confidence interval of that mean. It covers the sampling of cells, and excludes the uncertainty of the
        fit.

    Examples
    --------
    >>> table = cs.get.trends(adata, "NeuronMarker1", "cell_type", times=[0, 4, 7], n_paths=2000)
    >>> table.query("time == 7").set_index("fate")["mean"].idxmax()
    'Neuron'
    """
    fit = load_fit(adata, key)
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    gene_indices = pd.unique(fit.resolve_genes(adata, genes, gene_symbols=gene_symbols))
    lineages = Lineages(adata, fit, groupby, options, "`get.trends`")
    fate_indices = lineages.resolve_fates(groups, "groups")
    first_time, last_time = lineages.times[[0, -1]]
    output_times = build_time_grid(lineages.times) if times is None else fit.parse_reported_times("times", times)
    if output_times[0] < first_time or output_times[-1] > last_time:
        raise ValueError(
            f"`times` spans {output_times[0]:g} to {output_times[-1]:g}, but trends are defined only between "
            f"snapshots. Choose `times` from {first_time:g} to {last_time:g}."
        )
    row_count = len(gene_indices) * len(fate_indices) * len(output_times)
    require_memory(f"A table of {row_count:,} rows", 150.0 * row_count, "Choose fewer `genes`, `groups` or `times`.")

    estimate = lineages.estimate_trends(output_times, gene_indices, fate_indices)
    gene_names, fate_names = fit.get_gene_names(adata, gene_indices, gene_symbols), lineages.fates[fate_indices]
    index = pd.MultiIndex.from_product([gene_names, fate_names, output_times], names=["gene", "fate", "time"])
    logger.info(
        "Computed the trends of %d genes at %d times, for the fates %s of model %r",
        len(gene_names),
        len(output_times),
        format_values(fate_names),
        fit.key,
    )
    return pd.DataFrame({name: values.T.ravel() for name, values in estimate._asdict().items()}, index).reset_index()
