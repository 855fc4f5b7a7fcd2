"""Forest plots of result tables: driver genes, perturbations and comparisons of conditions."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from cellsde._adata.read.fields import find_name_indices
from cellsde._adata.results.groups import UNASSIGNED
from cellsde._checks import format_values, require_count

from ._annotations import add_footnote, add_legend, add_rare_fates_footnote, create_legend_markers
from ._canvas import Canvas, Save, Title, find_top_right_panel
from ._colors import ColorOptions
from ._docs import insert_plot_parameters
from ._forest import compute_series_offsets, draw_estimates, draw_open_markers, draw_row_stripes, label_forest_axes
from ._tables import validate_result_table

#: The approximate number of rows in a default plot of drivers, and the gap between two fates, in rows.
DEFAULT_DRIVER_ROWS, FATE_GAP = 36, 0.7
COMPARISON_COLUMNS = {"condition", "quantity", "group", "fate", "difference", "low", "high", "pval_adj"}
SIGNIFICANCE_LEVEL = 0.05


@insert_plot_parameters
def drivers(
    table: pd.DataFrame,
    groups: Any = None,
    *,
    n_genes: int | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw the top driver genes of each fate by rank: each one's correlation with the fate, and its 95% interval.

    A gene whose rank is not `stable` has an open marker. A table that was computed without refits has no intervals.

    Parameters
    ----------
    table
        A result of :func:`cellsde.tl.drivers`.
    groups
        The fates to draw, by default all.
    n_genes
        The number of genes per fate. By default 10, or fewer if there are many fates.
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> ax = cs.pl.drivers(cs.tl.drivers(adata, n_resamples=4), n_genes=5)
    """
    canvas, colors = Canvas("drivers", ax, title, save, show), ColorOptions.from_style(style)
    validate_result_table("table", table, {"fate", "gene", "rank", "correlation"}, "`tl.drivers`")
    fates = _select_values(table["fate"], groups, "groups")
    n_genes = int(np.clip(DEFAULT_DRIVER_ROWS // len(fates), 3, 10)) if n_genes is None else n_genes
    require_count("n_genes", n_genes)
    top_genes = {fate: table[table["fate"] == fate].nsmallest(n_genes, "rank") for fate in fates}

    ax = canvas.create_axes((5.6, 1 + 0.19 * sum(len(rows) + FATE_GAP for rows in top_genes.values())))
    palette, first_position = colors.get_table_colors(fates, table), 0.0
    fate_handles: dict[str, Any] = {}
    unstable_handles = {}
    row_labels: dict[float, str] = {}
    for fate, rows in top_genes.items():
        positions = first_position + np.arange(len(rows))
        fate_handles[fate] = draw_estimates(ax, rows, "correlation", positions, palette[fate])
        if (is_unstable := rows.filter(["stable"]).eq(False).fillna(False).any(axis=1).to_numpy(bool)).any():
            correlations = rows["correlation"][is_unstable]
            unstable_handles["unstable rank"] = draw_open_markers(ax, correlations, positions[is_unstable])
        row_labels |= dict(zip(positions, rows["gene"], strict=True))
        first_position += len(rows) + FATE_GAP
    label_forest_axes(ax, row_labels, "correlation with the fate", pd.concat(top_genes.values()))
    add_legend(ax, fate_handles | unstable_handles, "fate")
    if groups is None:
        add_rare_fates_footnote(ax, table.attrs.get("skipped", []))
    return canvas.finalize_plot(ax)


@insert_plot_parameters
def perturbation(
    table: pd.DataFrame,
    groups: Any = None,
    *,
    n_genes: int = 15,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw how perturbations change the fraction of cells in each fate, with 95% intervals.

    A single perturbation has one row per fate. A screen has one row per gene, in descending order of the largest
    change. A table that was computed without refits has no intervals.

    Parameters
    ----------
    table
        A result of :func:`cellsde.tl.perturb`.
    groups
        The fates to draw. By default all, and `unassigned` if any cells end there.
    n_genes
        The maximum number of genes of a screen. A footnote says if any are omitted.
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> table = cs.tl.perturb(adata, "NeuronDriver1", "cell_type", n_paths=500, n_resamples=4)
    >>> ax = cs.pl.perturbation(table)
    """
    canvas, colors = Canvas("perturbation", ax, title, save, show), ColorOptions.from_style(style)
    validate_result_table("table", table, {"fate", "gene", "change"}, "`tl.perturb`")
    fates = _select_values(table["fate"], groups, "groups")
    require_count("n_genes", n_genes)
    if (is_duplicate := table.duplicated(["gene", "fate"])).any():
        gene, fate = table.loc[is_duplicate, ["gene", "fate"]].iloc[0]
        raise ValueError(
            f"`table` has several rows for the gene {gene!r} and the fate {fate!r}. Expected one. Use a distinct "
            "`gene` value for each perturbation."
        )
    if groups is None and len(fates) > 1 and not table.loc[table["fate"] == UNASSIGNED, "change"].any():
        fates = [fate for fate in fates if fate != UNASSIGNED]
    table = table[table["fate"].isin(fates)]
    top_genes = table["change"].abs().groupby(table["gene"], sort=False).max().nlargest(n_genes).index
    gene_count = table["gene"].nunique()
    is_screen = gene_count > 1
    row_labels = top_genes if is_screen else fates

    row_height = 0.12 + 0.075 * len(fates) if is_screen else 0.3
    ax = canvas.create_axes((5.6, 1.3 + row_height * len(row_labels)))
    offsets = compute_series_offsets(len(fates)) if is_screen else np.arange(len(fates))
    handles = {}
    for offset, (fate, color) in zip(offsets, colors.get_table_colors(fates, table).items(), strict=True):
        rows = table[(table["fate"] == fate) & table["gene"].isin(top_genes)]
        handles[fate] = draw_estimates(ax, rows, "change", top_genes.get_indexer(rows["gene"]) + offset, color)
    label_forest_axes(ax, dict(enumerate(row_labels)), "change in share, percentage points", table)
    # Adding 0 converts -0.0 to 0.0.
    ax.xaxis.set_major_formatter(FuncFormatter(lambda change, _: f"{round(100 * change, 6) + 0:g}".replace("-", "−")))
    if is_screen:
        draw_row_stripes(ax, len(top_genes))
        add_legend(ax, handles, "fate")
    else:
        ax.set_title(top_genes[0])
    if len(top_genes) < gene_count:
        add_footnote(ax, f"{len(top_genes)} of {gene_count:,} genes")
    return canvas.finalize_plot(ax)


@insert_plot_parameters
def compare(
    table: pd.DataFrame,
    quantities: Any = None,
    *,
    n_rows: int = 12,
    title: Title = None,
    ax: Axes | np.ndarray | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> np.ndarray:
    """Draw how each condition differs from the reference in fates, growth and speed, with 95% intervals.

    A marker is open unless its adjusted p-value is below 0.05. A footnote says if the tests treat cells as replicates.

    Parameters
    ----------
    table
        A result of :func:`cellsde.tl.compare`, or some of its rows.
    quantities
        Which of `"fate"`, `"growth"` and `"speed"` get a panel. By default, all that the table has.
    n_rows
        The maximum number of rows per panel. Those with the largest differences are kept, and the axis label says if
        any are omitted.
    {output}
    {style}

    Returns
    -------
    The axes, with shape (quantities,).

    Examples
    --------
    >>> adata.obs["condition"] = np.random.default_rng(0).choice(["control", "drug"], adata.n_obs)
    >>> table = cs.tl.compare(adata, "day", condition_key="condition", groupby="cell_type", n_resamples=4)
    >>> axes = cs.pl.compare(table)
    """
    canvas, colors = Canvas("compare", ax, title, save, show), ColorOptions.from_style(style)
    validate_result_table("table", table, COMPARISON_COLUMNS, "`tl.compare`")
    require_count("n_rows", n_rows)
    quantities = _select_values(table["quantity"], quantities, "quantities")
    palette = colors.get_group_colors(list(table["condition"].unique()))
    subtables = [_label_comparison_rows(table[table["quantity"] == quantity]) for quantity in quantities]

    row_count = min(n_rows, max(subtable["row"].nunique() for subtable in subtables))
    panel_size = (3.6, 0.9 + row_count * (0.2 + 0.075 * len(palette)))
    panels = canvas.create_panels(1, len(quantities), panel_size, max_columns=3)[0]
    time_unit = str(table.attrs.get("time_unit", "")).removesuffix("s") or "time unit"
    handles: dict[str, Any] = {}
    for panel, quantity, subtable in zip(panels, quantities, subtables, strict=True):
        handles |= _draw_comparison_panel(panel, subtable, palette, n_rows)
        panel.set_title("share of descendants" if quantity == "fate" else f"{quantity} per {time_unit}")
    legend_title = f"against {table.attrs.get('reference', 'the reference')}"
    add_legend(find_top_right_panel(panels), create_legend_markers(panels[-1], palette) | handles, legend_title)
    if table.attrs.get("unit") == "cells":
        add_footnote(panels[-1], "over cells, without replicates")
    return canvas.finalize_plot(panels)


def _select_values(column: pd.Series, requested: Any, parameter: str) -> list[str]:
    """Return the distinct `requested` values of `column`, or all its values if `requested` is None."""
    values = pd.Index(list(column.unique()))
    if requested is None:
        return list(values)
    description = f"the values of `table[{column.name!r}]` ({format_values(values, limit=20)})"
    return list(values[find_name_indices(values, requested, parameter, description)].unique())


def _label_comparison_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with labels in the column `row`, and without non-significant rows of the fate `UNASSIGNED`."""
    group, fate = table["group"].astype(str), table["fate"].astype(object)
    labeled = table.assign(row=group.where(fate.isna(), group + " → " + fate.astype(str)))
    informative = labeled[(fate != UNASSIGNED) | (table["pval_adj"] < SIGNIFICANCE_LEVEL)]
    return labeled if informative.empty else informative


def _draw_comparison_panel(ax: Axes, table: pd.DataFrame, palette: dict[str, str], max_rows: int) -> dict[str, Any]:
    """Draw the differences in one quantity, and return the legend handle of open markers if there are any."""
    magnitudes = table["difference"].abs().groupby(table["row"], sort=False).max()
    row_labels, handles = magnitudes.index[magnitudes.index.isin(magnitudes.nlargest(max_rows).index)], {}
    for offset, (condition, color) in zip(compute_series_offsets(len(palette)), palette.items(), strict=True):
        rows = table[(table["condition"] == condition) & table["row"].isin(row_labels)]
        positions = row_labels.get_indexer(rows["row"]) + offset
        draw_estimates(ax, rows, "difference", positions, color)
        if (is_open := ~(rows["pval_adj"] < SIGNIFICANCE_LEVEL).to_numpy()).any():
            handles["not significant"] = draw_open_markers(ax, rows["difference"][is_open], positions[is_open])
    suffix = f", {len(row_labels)} of {len(magnitudes):,} rows" if len(row_labels) < len(magnitudes) else ""
    label_forest_axes(ax, dict(enumerate(row_labels)), f"difference{suffix}", table)
    if len(palette) > 1:
        draw_row_stripes(ax, len(row_labels))
    return handles
