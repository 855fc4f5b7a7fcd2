"""Histograms of simulated and measured gene expression."""

from typing import Any

import numpy as np
from anndata import AnnData

from cellsde import tl
from cellsde._adata.results.measurements import GeneMeasurements
from cellsde._adata.results.simulations import load_source_model, sample_population_rows
from cellsde._analysis.gene_distributions import impute_by_predictive_mean_matching
from cellsde._numerics.sampling import subsample_rows

from ._annotations import add_legend
from ._canvas import MAX_PANELS, Canvas, Save, Title, find_top_right_panel
from ._colors import OBSERVED_COLOR, SIMULATED_COLOR, ColorOptions
from ._docs import insert_plot_parameters
from ._times import format_time_title, select_panel_times

MAX_CELLS_PER_HISTOGRAM = 2000
#: The maximum number of observed cells from which simulated cells take measured values.
MAX_DONOR_CELLS = 10_000
BIN_COUNT = 20
MAX_DEFAULT_TIMES = 10
#: The bar of zeros is clipped at this multiple of the highest other bar.
MAX_ZERO_BAR_RATIO = 2
HELD_OUT_COLOR = "#777777"


@insert_plot_parameters
def gene_density(
    adata: AnnData,
    genes: Any,
    times: Any = None,
    *,
    sim: AnnData | None = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    title: Title = None,
    ax: Any = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> np.ndarray:
    """Draw the simulated distribution of genes at any times, over the measured one where there is one.

    The observed histogram is the measured expression, including zeros. A basis explains only a part of a gene's
    variance, and none of its measurement noise. Each simulated cell therefore takes the measured value of an observed
    cell, of any time, for which the basis predicts the same expression. The label states the explained fraction as R².
    Where that is near 0, the simulated histogram is the same at all times. A bar of zeros that is much higher than the
    others is clipped, and labelled with its fraction.

    Parameters
    ----------
    {adata}
    genes
        The genes, one per row.
    times
        The times, one per column. By default every snapshot, up to 10 or as many as `ax` has columns. A footnote says
        if any are omitted. Cells that `mask_obs` held out are shown at a time that has no fitted ones.
    sim
        A result of :func:`cellsde.tl.simulate` that holds those times. By default, paths from the first snapshot.
    {gene_symbols}
    {key}
    {output}
    {style}

    Returns
    -------
    The axes, with shape (genes, times).

    Examples
    --------
    >>> axes = cs.pl.gene_density(adata, adata.var_names[0], [0, 2.5])
    """
    canvas, colors = Canvas("gene_density", ax, title, save, show), ColorOptions.from_style(style)
    fit = load_source_model(adata, sim, key)
    gene_indices, cells = fit.resolve_genes(adata, genes, gene_symbols=gene_symbols), fit.match_cells(adata)
    gene_count = len(gene_indices)
    max_times = min(MAX_DEFAULT_TIMES, MAX_PANELS // gene_count) if ax is None else np.size(ax) // gene_count
    selection = select_panel_times(fit, sim, times, max(1, max_times))
    time_count = len(selection.times)
    canvas.validate_panel_count(gene_count * time_count)
    measurements = GeneMeasurements(adata, fit, gene_indices)
    sim = tl.simulate(adata, selection.times, n_paths=MAX_CELLS_PER_HISTOGRAM, key=fit.key) if sim is None else sim

    def predict_centered_expression(x: np.ndarray) -> np.ndarray:
        return fit.decoder.decode_displacement(x - fit.decoder.centre, gene_indices).T

    cells.validate_has_fitted_cells()
    donor_rows = np.sort(subsample_rows(cells.x, MAX_DONOR_CELLS, np.flatnonzero(cells.is_fitted)))
    donor_predictions = predict_centered_expression(cells.x[donor_rows])
    donor_values = measurements.read_values(donor_rows).T
    samples = []  # For each time, the values (genes, cells) of each histogram by its label.
    for time in selection.times:
        label, rows = "observed", cells.get_snapshot_rows(fit.parse_time("times", time))
        if not len(rows):
            label, rows = "held out", np.flatnonzero((cells.time == time) & cells.has_coordinates)
        sample = {}
        if len(rows):
            sample[label] = measurements.read_values(np.sort(subsample_rows(cells.x, MAX_CELLS_PER_HISTOGRAM, rows))).T
        x = sim.obsm[fit.space.basis][sample_population_rows(sim, time, MAX_CELLS_PER_HISTOGRAM)]
        arrays_by_gene = zip(predict_centered_expression(x), donor_predictions, donor_values, strict=True)
        sample["simulated"] = np.array([impute_by_predictive_mean_matching(*arrays) for arrays in arrays_by_gene])
        samples.append(sample)

    panels = canvas.create_panels(gene_count, time_count, (1.7, 1.8), max_columns=time_count, sharex="row")
    palette = colors.apply_palette(
        {"observed": OBSERVED_COLOR, "simulated": SIMULATED_COLOR, "held out": HELD_OUT_COLOR}
    )
    handles: dict[str, Any] = {}
    for row, gene_name in enumerate(fit.get_gene_names(adata, gene_indices, gene_symbols)):
        gene_samples = [{label: values[row] for label, values in sample.items()} for sample in samples]
        handles |= _draw_gene_histograms(panels[row], gene_samples, palette)
        panels[row, 0].set_ylabel(f"{gene_name}\nR² {fit.decoder.r2[gene_indices[row]]:.2f}")
    for top, bottom, time in zip(panels[0], panels[-1], selection.times, strict=True):
        top.set_title(format_time_title(fit, time), fontsize="medium")
        bottom.set_xlabel("expression")
    add_legend(find_top_right_panel(panels), handles, "share of cells")
    selection.add_omission_footnote(panels[-1, -1])
    return canvas.finalize_plot(panels)


def _draw_gene_histograms(
    panels: np.ndarray, samples: list[dict[str, np.ndarray]], palette: dict[str, str]
) -> dict[str, Any]:
    """Draw one gene's histograms with common bins and y limits, and return the legend handles."""
    all_values = np.concatenate([values for sample in samples for values in sample.values()])
    minimum, maximum = np.nanmin(all_values), np.nanmax(all_values)
    # The minimum is the centre of the first bin.
    edges = minimum + (maximum - minimum or 1) / (BIN_COUNT - 1) * (np.arange(BIN_COUNT + 1) - 0.5)
    histograms_by_time = [
        {label: np.histogram(values, edges)[0] / len(values) for label, values in sample.items()} for sample in samples
    ]
    max_heights = np.max([heights for histograms in histograms_by_time for heights in histograms.values()], axis=0)
    clip_height = MAX_ZERO_BAR_RATIO * max_heights[1:].max() if minimum == 0 < maximum else np.inf
    y_limit = 1.05 * min(max_heights.max(), clip_height)

    handles: dict[str, Any] = {}
    for panel, sample, histograms in zip(panels, samples, histograms_by_time, strict=True):
        for line_index, (label, heights) in enumerate(histograms.items()):
            outline, color = (edges.repeat(2), np.pad(heights.repeat(2), 1)), palette[label]
            if label == "simulated":
                (handles[label],) = panel.plot(*outline, color=color, linewidth=1.2)
            else:
                handles[label] = panel.fill_between(*outline, color=color, alpha=0.4, linewidth=0)
            if max_heights[0] > y_limit:
                text = "\n" * line_index + f"{np.mean(sample[label] == 0):.0%} zero"
                panel.text(0.15, 0.98, text, color=color, va="top", fontsize="x-small", transform=panel.transAxes)
        panel.set(yticks=[], ylim=(0, y_limit))
    return handles
