"""Mean expression over time, along the lineage of each fate or along simulated paths."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from cellsde import get, tl
from cellsde._adata.read.fields import find_name_indices, read_column
from cellsde._adata.results.groups import MIN_FATE_CELLS, read_groups_at_time
from cellsde._adata.results.measurements import GeneMeasurements
from cellsde._adata.results.simulations import is_constant_along_paths, load_source_model, read_simulation_layout
from cellsde._adata.store.fit import Fit
from cellsde._checks import format_values
from cellsde._numerics.sampling import subsample_rows

from ._annotations import add_legend, add_rare_fates_footnote
from ._canvas import Canvas, Save, Title, find_top_right_panel
from ._colors import FOREGROUND_COLOR, SIMULATED_COLOR, ColorOptions, get_column_colors
from ._docs import insert_plot_parameters

#: The maximum number of cells in an observed mean.
MAX_CELLS_PER_SNAPSHOT = 2000
#: With more curves than this, bands are more transparent.
MAX_CURVES_AT_FULL_ALPHA = 5


class TrendCurve(NamedTuple):
    """The trends of one group. `mean` and both limits of `band` have shape (times, genes)."""

    times: np.ndarray
    mean: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None  #: A curve without a band is dashed.
    color: str


@insert_plot_parameters
def gene_trends(
    adata: AnnData,
    sim: AnnData | None = None,
    genes: Any = (),
    *,
    groupby: str | None = None,
    groups: Any = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    title: Title = None,
    ax: Any = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> np.ndarray:
    """Draw mean expression over time: along the lineage of each fate, or along simulated paths.

    With a `groupby` of `adata.obs`, the curves are those of :func:`cellsde.get.trends`. The band is the 95% confidence
    interval of the mean, and dots mark the snapshots. Otherwise the curves are means over the paths of `sim`. The band
    is then ± 1 standard deviation of the paths, and dots are the observed means.

    Parameters
    ----------
    {adata}
    sim
        A result of :func:`cellsde.tl.simulate`, or `None` for the whole time course. Trends by fate use only its times.
    genes
        The genes, one per panel.
    groupby
        A column of `adata.obs`, for a curve along the lineage of each group of the last snapshot. Or a column of
        `sim.obs` that is constant along each path, for a curve over each group of paths. By default `"cluster"`, if
        :func:`cellsde.tl.cluster_paths` wrote it.
    groups
        The groups to draw. By default all but the fates of fewer than five cells, which a footnote counts.
    {gene_symbols}
    {key}
    {output}
    {style}

    Returns
    -------
    The axes, with shape (genes,).

    Examples
    --------
    >>> axes = cs.pl.gene_trends(adata, genes=["NeuronDriver1", "NeuronMarker1"], groupby="cell_type")
    """
    canvas, colors = Canvas("gene_trends", ax, title, save, show), ColorOptions.from_style(style)
    fit = load_source_model(adata, sim, key)
    gene_indices = pd.unique(fit.resolve_genes(adata, genes, gene_symbols=gene_symbols))
    canvas.validate_panel_count(len(gene_indices))
    groupby = "cluster" if groupby is None and sim is not None and "cluster" in sim.obs else groupby
    if groupby is None and groups is not None:
        raise ValueError(f"`groups={groups!r}` needs `groupby`, which is None. Pass the column that holds the groups.")
    is_by_fate = groupby is not None and _is_fate_column(adata, sim, groupby)
    rare_fates: list[str] = []
    if groupby is not None and is_by_fate:
        if groups is None:
            groups, rare_fates = _split_fates_by_size(adata, fit, groupby)
        times = (
            None if sim is None else np.unique(read_simulation_layout(sim).times.clip(*fit.time_range.times[[0, -1]]))
        )
        table = get.trends(adata, genes, groupby, times=times, groups=groups, gene_symbols=gene_symbols, key=fit.key)
        curves = _build_fate_curves(table, colors.get_group_colors(list(table["fate"].unique()), adata, groupby))
    else:
        snapshot_times, observed_means = _compute_observed_means(adata, fit, gene_indices)
        sim = tl.simulate(adata, key=fit.key) if sim is None else sim
        curves = _compute_path_curves(sim, fit, gene_indices, groupby, groups, colors)

    panels = canvas.create_panels(1, len(gene_indices), (3.0, 2.6), max_columns=4)[0]
    gene_names = fit.get_gene_names(adata, gene_indices, gene_symbols)
    for column, (panel, gene_name) in enumerate(zip(panels, gene_names, strict=True)):
        handles = _draw_curves(panel, curves, column, marked_times=fit.time_range.times if is_by_fate else None)
        if is_by_fate:
            _limit_y_range(panel, np.concatenate([curve.mean[:, column] for curve in curves.values()]))
        else:
            handles["observed mean"] = panel.scatter(
                snapshot_times, observed_means[:, column], color=FOREGROUND_COLOR, s=22, zorder=3
            )
        is_leftmost = panel.get_subplotspec() is None or panel.get_subplotspec().is_first_col()
        panel.set(title=gene_name, xlabel=fit.time_label, ylabel="expression" if is_leftmost or column == 0 else "")
    band_label = "95% CI of the mean" if is_by_fate else "± 1 SD of the paths"
    handles[band_label] = Patch(color=FOREGROUND_COLOR, alpha=0.2, linewidth=0)
    legend_title = f"fate at {fit.format_time(fit.time_range.times[-1])}" if is_by_fate else None
    add_legend(find_top_right_panel(panels), handles, legend_title)
    add_rare_fates_footnote(panels[-1], rare_fates)
    return canvas.finalize_plot(panels)


def _draw_curves(
    ax: Axes, curves: dict[str, TrendCurve], column: int, marked_times: np.ndarray | None
) -> dict[str, Any]:
    """Draw the gene `column` of each curve, with markers at `marked_times`, and return the legend handles."""
    handles = {}
    band_alpha = 0.2 if len(curves) <= MAX_CURVES_AT_FULL_ALPHA else 0.1
    for label, curve in curves.items():
        style: dict[str, Any] = {"linestyle": "--", "linewidth": 1} if curve.band is None else {"linewidth": 1.6}
        if marked_times is not None:
            style |= {"marker": "o", "markersize": 3, "markevery": np.isin(curve.times, marked_times)}
        (handles[label],) = ax.plot(curve.times, curve.mean[:, column], color=curve.color, **style)
        if curve.band is not None:
            low, high = (limit[:, column] for limit in curve.band)
            ax.fill_between(curve.times, low, high, color=curve.color, alpha=band_alpha, linewidth=0)
    return handles


def _limit_y_range(ax: Axes, means: np.ndarray) -> None:
    """Limit the y axis to twice the range of `means`, so that the wide band of a rare fate does not set the scale."""
    low, high = np.nanmin(means), np.nanmax(means)
    if high > low:
        ax.set_ylim(np.clip(ax.get_ylim(), low - (high - low) / 2, high + (high - low) / 2).tolist())


def _is_fate_column(adata: AnnData, sim: AnnData | None, groupby: str) -> bool:
    """Return `True` if `groupby` groups the observed cells, and `False` if it groups the paths. Raise otherwise."""
    if sim is None or groupby not in sim.obs:
        read_column(adata, groupby, "groupby")
        return True
    if not (is_constant := is_constant_along_paths(sim, groupby)) and groupby not in adata.obs:
        raise ValueError(
            f"`groupby` must be constant along each path, but `sim.obs[{groupby!r}]` changes along the paths. Use "
            f"`tl.cluster_paths`, or a column of `adata.obs`: {format_values(adata.obs, 20)}."
        )
    return not is_constant


def _split_fates_by_size(adata: AnnData, fit: Fit, groupby: str) -> tuple[list[str] | None, list[str]]:
    """Return the fates with at least `MIN_FATE_CELLS` cells and the others, or `(None, [])` if all are smaller."""
    groups = read_groups_at_time(adata, fit.match_cells(adata), groupby, fit.time_range.times[-1], "`pl.gene_trends`")
    sizes = groups.sizes.iloc[:-1]  # The last group is `UNASSIGNED`.
    common_fates = list(sizes.index[sizes >= MIN_FATE_CELLS])
    return (common_fates, list(sizes.index.drop(common_fates))) if common_fates else (None, [])


def _build_fate_curves(table: pd.DataFrame, palette: dict[str, str]) -> dict[str, TrendCurve]:
    """Return the curve of each fate in `table`, a result of `get.trends`."""
    curves = {}
    for fate, rows in table.groupby("fate", sort=False):
        times = rows["time"].unique()
        mean, low, high = (rows[column].to_numpy().reshape(-1, len(times)).T for column in ("mean", "low", "high"))
        curves[str(fate)] = TrendCurve(times, mean, (low, high), palette[str(fate)])
    return curves


def _compute_path_curves(
    sim: AnnData, fit: Fit, gene_indices: np.ndarray, groupby: str | None, groups: Any, colors: ColorOptions
) -> dict[str, TrendCurve]:
    """Return the weighted mean ± 1 standard deviation over each group of complete paths, and over all rows."""
    values = pd.DataFrame(fit.decoder.decode_expression(sim.obsm[fit.space.basis], gene_indices), dtype=float)
    lower_bound = np.where(values.min() >= 0, 0, -np.inf)

    def compute_curve(rows: np.ndarray, color: str) -> TrendCurve:
        time, weights = (sim.obs[name].to_numpy()[rows] for name in ("time", "weight"))
        weights = weights / pd.Series(weights).groupby(time).transform("sum").to_numpy()
        mean, second_moment = (
            (values.iloc[rows] ** power).mul(weights, axis=0).groupby(time).sum().to_numpy() for power in (1, 2)
        )
        deviation = np.sqrt((second_moment - mean**2).clip(0))
        return TrendCurve(np.unique(time), mean, (np.maximum(mean - deviation, lower_bound), mean + deviation), color)

    all_rows = np.arange(sim.n_obs)
    if groupby is None:
        return {"all paths": compute_curve(all_rows, colors.apply_palette({"all paths": SIMULATED_COLOR})["all paths"])}
    path_rows, palette = read_simulation_layout(sim).rows, colors.apply_palette(get_column_colors(sim, groupby))
    labels = sim.obs[groupby].astype(str).to_numpy()[path_rows[:, -1]]
    names = pd.Index([name for name in palette if name in labels])
    if groups is not None:
        names = names[find_name_indices(names, groups, "groups", f"the groups of `sim.obs[{groupby!r}]`")]
    curves = {f"{groupby} {name}": compute_curve(path_rows[labels == name].ravel(), palette[name]) for name in names}
    return curves | {"all paths": compute_curve(all_rows, FOREGROUND_COLOR)._replace(band=None)}


def _compute_observed_means(adata: AnnData, fit: Fit, gene_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the snapshot times (times,) and the weighted mean expression (times, genes)."""
    cells, measurements = fit.match_cells(adata), GeneMeasurements(adata, fit, gene_indices)
    means = []
    for time in cells.times:
        rows = np.sort(subsample_rows(cells.x, MAX_CELLS_PER_SNAPSHOT, cells.get_snapshot_rows(time)))
        means.append(cells.get_observations(rows).weights @ measurements.read_values(rows))
    return cells.times, np.array(means)
