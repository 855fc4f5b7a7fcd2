"""A heat map of the genes of one lineage, ordered by their switch times."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from cellsde._adata.read.fields import to_list
from cellsde._adata.results.descendants import Lineages, PathOptions
from cellsde._adata.results.groups import MIN_FATE_CELLS
from cellsde._adata.results.measurements import find_modeled_genes
from cellsde._adata.store.entries import load_fit
from cellsde._analysis.trends import find_switch_times, score_lineage_specificity
from cellsde._checks import Seed, create_rng, require_count
from cellsde._data.time_range import build_time_grid

from ._annotations import add_colorbar, add_footnote
from ._canvas import Canvas, Save, Title
from ._colors import ColorOptions
from ._docs import insert_plot_parameters

DEFAULT_GENE_COUNT = 50
#: With more genes than this, no gene is labelled.
MAX_GENE_LABELS = 120


@insert_plot_parameters
def cascade(
    adata: AnnData,
    groupby: str,
    group: Any,
    *,
    genes: Any = None,
    n_genes: int | None = None,
    gene_symbols: str | None = None,
    n_paths: int | None = None,
    rng: Seed = 0,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw the genes that change along one lineage as a heat map, in the order in which they switch.

    Each row is a trend of :func:`cellsde.get.trends`, scaled from its minimum to its maximum. A gene switches when its
    change from the initial value first reaches half of its largest change, and a dot marks that time. Genes that switch
    off come first, and then those that switch on.

    Parameters
    ----------
    {adata}
    groupby
        The `.obs` column of groups.
    group
        The group of the last snapshot in which the lineage ends.
    genes
        The candidate genes, by default those that the basis was computed from.
    n_genes
        The number of genes to draw, by default 50 or all of `genes`. They are those that change most beyond their
        confidence intervals, with a preference for those that are higher in this lineage than in the others.
    {gene_symbols}
    n_paths, rng
        As in :func:`cellsde.get.trends`.
    {key}
    {output}
    {style}

    Returns
    -------
    The axes. Up to 120 genes are named, from the top down, in `get_yticklabels()`.

    Examples
    --------
    >>> ax = cs.pl.cascade(adata, "cell_type", "Neuron", n_paths=2000)
    """
    canvas, colors = Canvas("cascade", ax, title, save, show), ColorOptions.from_style(style)
    if n_genes is not None:
        require_count("n_genes", n_genes)
    if len(to_list(group)) != 1:
        raise ValueError(f"`group` must name one group, not {group!r}. Draw one cascade for each.")
    fit = load_fit(adata, key)
    if genes is None:
        candidates = find_modeled_genes(adata, fit)
    else:
        candidates = pd.unique(fit.resolve_genes(adata, genes, "genes", gene_symbols))
    gene_names = fit.get_gene_names(adata, candidates, gene_symbols)
    lineages = Lineages(adata, fit, groupby, PathOptions(n_paths, create_rng(rng), "auto", None), "`pl.cascade`")
    fate_indices = lineages.resolve_fates(group, "group")
    (fate_index,) = fate_indices

    snapshot_means = lineages.measure_snapshot_means(candidates, lineages.resolve_fates(None, "group"))
    scores = score_lineage_specificity(snapshot_means, fate_index)
    selected = np.argsort(-scores, kind="stable")[: n_genes or (DEFAULT_GENE_COUNT if genes is None else None)]
    times = build_time_grid(lineages.times)
    trends = lineages.estimate_trends(times, candidates[selected], fate_indices).mean[:, 0].T
    if (has_ancestors := np.isfinite(trends[0])).sum() < 2:
        raise ValueError(f"No earlier cell has descendants in {group!r}, so it has no lineage. Choose another `group`.")
    times, trends = times[has_ancestors], trends[:, has_ancestors]
    switch_times, is_rising = find_switch_times(times, trends)
    order = np.lexsort((switch_times, is_rising))
    trends = trends[order]
    ranges = np.ptp(trends, axis=1, keepdims=True)
    scaled_trends = (trends - trends.min(1, keepdims=True)) / np.where(ranges > 0, ranges, 1)

    gene_count = len(selected)
    ax = canvas.create_axes((5.4, 1.2 + 0.125 * np.clip(gene_count, 8, MAX_GENE_LABELS)))
    positions = np.arange(gene_count)
    time_edges = np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:]])
    gene_edges = np.arange(gene_count + 1) - 0.5
    mesh = ax.pcolormesh(time_edges, gene_edges, scaled_trends, cmap=colors.get_colormap(), rasterized=True)
    ax.scatter(switch_times[order], positions, s=5, color="white", linewidths=0)
    labeled = slice(None) if gene_count <= MAX_GENE_LABELS else slice(0)
    ax.set_yticks(positions[labeled], gene_names[selected[order]][labeled], fontsize="x-small", parse_math=False)
    ax.set(xlabel=fit.time_label, title=f"{lineages.fates[fate_index]} lineage", ylim=(gene_count - 0.5, -0.5))
    ax.tick_params(axis="y", length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    add_colorbar(ax, mesh, "expression, scaled")
    footnote = "dots: when each gene switches"
    if (cell_count := lineages.sizes.iloc[fate_index]) < MIN_FATE_CELLS:
        footnote += f"\nthe lineage ends in only {cell_count} cell{'s' if cell_count > 1 else ''}"
    add_footnote(ax, footnote)
    return canvas.finalize_plot(ax)
