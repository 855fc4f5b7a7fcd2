"""A Sankey diagram of the transitions between groups over several times."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from cellsde import get
from cellsde._adata.read.fields import read_column
from cellsde._adata.results.descendants import get_reduced_path_count
from cellsde._adata.results.groups import UNASSIGNED, Groups, read_groups_at_time, to_column_names
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._checks import Seed, format_values

from ._annotations import add_footnote, add_legend, create_legend_markers
from ._canvas import Canvas, Save, Title
from ._colors import ColorOptions
from ._docs import insert_plot_parameters
from ._times import select_evenly_spaced_indices

#: The vertical gap between two bars, and the minimum width of a drawn ribbon, as fractions of all cells.
BAR_GAP, MIN_RIBBON_WIDTH = 0.04, 0.002
MAX_TIME_LABELS = 12


class Ribbons(NamedTuple):
    """The ribbons between two times. Each table has shape (left groups, right groups)."""

    left_widths: pd.DataFrame
    right_widths: pd.DataFrame
    is_uncertain: pd.DataFrame  #: Whether the 95% interval reaches 0.


@insert_plot_parameters
def transitions(
    adata: AnnData,
    groupby: str,
    source: Any = None,
    target: Any = None,
    *,
    times: Any = None,
    n_paths: int | None = None,
    rng: Seed = 0,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw :func:`cellsde.get.transitions` between each time and the next as a Sankey diagram.

    A bar is a group's observed fraction of the cells. The ribbons that leave it divide its descendants. The width of a
    ribbon at its end is its fraction of all descendants, so it widens if its cells divide faster than others. A bar
    that its incoming ribbons do not fill holds more cells than the model predicts.

    After :func:`cellsde.tl.resample`, a ribbon is hatched if its 95% interval reaches 0.

    Parameters
    ----------
    {adata}
    groupby
        The `.obs` column of groups.
    source, target
        Draw only these two times, with the earlier one on the left. If only one is passed, the other defaults to the
        first or the last snapshot.
    times
        The times to draw, by default every snapshot. All but the last must be snapshots.
    n_paths, rng
        As in :func:`cellsde.tl.fates`.
    {key}
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = cs.pl.transitions(adata, "cell_type", times=[0, 3, 7], n_paths=2000)
    """
    canvas, colors = Canvas("transitions", ax, title, save, show), ColorOptions.from_style(style)
    fit = load_fit(adata, key)
    times = _resolve_times(fit, source, target, times)
    if n_paths is None and len(times) > 2:
        n_paths = get_reduced_path_count(len(times))
    fractions, ribbons = _compute_fractions_and_ribbons(adata, fit, groupby, times, n_paths, rng)
    if times[0] > times[-1]:
        left_widths, right_widths, is_uncertain = ribbons[0]
        times, fractions = times[::-1], fractions[::-1]
        ribbons = [Ribbons(right_widths.T, left_widths.T, is_uncertain.T)]

    ax = canvas.create_axes((min(4 + 0.75 * len(times), 14), 4.8))
    heights = [bars[(bars > 0) & ((bars.index != UNASSIGNED) | (bars >= MIN_RIBBON_WIDTH))] for bars in fractions]
    categories = pd.Categorical(read_column(adata, groupby, "groupby")).categories.map(str)
    names = [*categories.drop(UNASSIGNED, errors="ignore"), UNASSIGNED]
    palette = colors.get_group_colors([name for name in names if any(name in bars for bars in heights)], adata, groupby)
    bar_width = min(0.04 * len(ribbons) ** 0.8, 0.2)
    tops = [_draw_bars(ax, index, bar_width, bars, palette) for index, bars in enumerate(heights)]
    for index, interval_ribbons in enumerate(ribbons):
        visible = Ribbons(*(table.loc[heights[index].index, heights[index + 1].index] for table in interval_ribbons))
        left_tops = _compute_ribbon_tops(visible.left_widths.T, tops[index], heights[index]).T
        right_tops = _compute_ribbon_tops(visible.right_widths, tops[index + 1], heights[index + 1])
        _draw_ribbons(ax, (index + bar_width / 2, index + 1 - bar_width / 2), visible, left_tops, right_tops, palette)
    if len(times) > 2:
        add_legend(ax, create_legend_markers(ax, palette), groupby)
    else:
        for index, x, alignment in ((0, -bar_width, "right"), (1, 1 + bar_width, "left")):
            for name, y in (tops[index] + heights[index] / 2).items():
                ax.text(x, y, name, ha=alignment, va="center", fontsize="small")
    if any(collection.get_hatch() for collection in ax.collections):
        add_footnote(ax, "hatched: the 95% interval reaches 0")
    _label_times(ax, fit, times)
    ax.set(yticks=[], xlim=(-bar_width / 2, len(ribbons) + bar_width / 2))
    ax.yaxis.set_inverted(True)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    return canvas.finalize_plot(ax)


def _resolve_times(fit: Fit, source: Any, target: Any, times: Any) -> list[float]:
    """Return the times of the bars, in the order in which transitions are computed."""
    snapshots = fit.time_range.times
    if source is not None or target is not None:
        if times is not None:
            raise ValueError(
                f"`times={times!r}` cannot be combined with `source={source!r}` and `target={target!r}`. Pass either "
                "`times` or the other two."
            )
        start = snapshots[0] if source is None else fit.parse_time("source", source)
        return [start, snapshots[-1] if target is None else fit.parse_time("target", target)]
    parsed_times = snapshots if times is None else fit.parse_times("times", times)
    if len(parsed_times) < 2 or not np.isin(parsed_times[:-1], snapshots).all():
        raise ValueError(
            f"`times` must hold two times or more, and all but the last must be snapshots, not {times!r}. Choose from "
            f"{format_values((f'{time:g}' for time in snapshots), limit=20)}."
        )
    return list(parsed_times)


def _compute_fractions_and_ribbons(
    adata: AnnData, fit: Fit, groupby: str, times: list[float], n_paths: int | None, rng: Seed
) -> tuple[list[pd.Series], list[Ribbons]]:
    """Return each group's fraction at each of `times`, and the ribbons of each interval."""
    cells = fit.match_cells(adata)
    groups_by_time = [read_groups_at_time(adata, cells, groupby, time, "`pl.transitions`") for time in times]
    fractions = [
        groups.compute_fractions(groups.codes, cells.get_observations(groups.rows).weights) for groups in groups_by_time
    ]
    ribbons = []
    for index, (start, end) in enumerate(pairwise(times)):
        sources, targets = groups_by_time[index : index + 2]
        table = get.transitions(adata, groupby, start, end, tidy=True, n_paths=n_paths, key=fit.key, rng=rng)
        probabilities = _build_matrix(table, "probability", groupby, sources, targets).fillna(0)
        source_masses = pd.Series(table.attrs["mass"]).reindex(to_column_names(sources.names, groupby)).fillna(0)
        target_widths = probabilities.mul(source_masses.to_numpy(), axis=0)
        inflow = target_widths.sum()
        if end not in fit.time_range.times:
            fractions[index + 1] = inflow
        fractions[index + 1][UNASSIGNED] = max(fractions[index + 1][UNASSIGNED], inflow[UNASSIGNED])
        target_widths *= (fractions[index + 1] / inflow).clip(upper=1).fillna(0)
        is_uncertain = _build_matrix(table, "low", groupby, sources, targets) == 0
        ribbons.append(Ribbons(probabilities.mul(fractions[index], axis=0), target_widths, is_uncertain))
    return fractions, ribbons


def _build_matrix(table: pd.DataFrame, column: str, groupby: str, sources: Groups, targets: Groups) -> pd.DataFrame:
    """Return `table[column]` with shape (sources, targets) and unescaped group names, or NaN if it is absent."""
    matrix = table.assign(value=table.get(column, np.nan)).pivot(index="source", columns="target", values="value")
    for axis, groups in enumerate((sources, targets)):
        matrix = matrix.reindex(to_column_names(groups.names, groupby), axis=axis).set_axis(groups.names, axis=axis)
    return matrix


def _draw_bars(ax: Axes, x: int, width: float, heights: pd.Series, palette: dict[str, str]) -> pd.Series:
    """Draw a stack of bars centred on y = 0, and return the top of each. The y axis points down."""
    tops = (heights + BAR_GAP).cumsum() - heights - BAR_GAP
    tops -= (tops.iloc[-1] + heights.iloc[-1]) / 2
    ax.bar(x, heights, width, tops, color=[palette[name] for name in heights.index], linewidth=0)
    return tops


def _compute_ribbon_tops(widths: pd.DataFrame, bar_tops: pd.Series, bar_heights: pd.Series) -> pd.DataFrame:
    """Return the top of each ribbon, with the ribbons of each column of `widths` centred on that column's bar."""
    return widths.cumsum() - widths + bar_tops + (bar_heights - widths.sum()) / 2


def _draw_ribbons(
    ax: Axes,
    x_range: tuple[float, float],
    ribbons: Ribbons,
    left_tops: pd.DataFrame,
    right_tops: pd.DataFrame,
    palette: dict[str, str],
) -> None:
    """Draw each ribbon over `x_range`, in the colour of the group on its right."""
    progress = np.linspace(0, 1, 30)
    x, smoothstep = np.interp(progress, [0, 1], x_range), progress**2 * (3 - 2 * progress)
    start, end = np.array([left_tops, ribbons.left_widths]), np.array([right_tops, ribbons.right_widths])
    for left, right in np.argwhere(np.maximum(start[1], end[1]) >= MIN_RIBBON_WIDTH):
        top, width = start[:, left, right, None] + np.outer(end[:, left, right] - start[:, left, right], smoothstep)
        style: dict[str, Any] = (
            {"facecolor": "none", "hatch": "//////"} if ribbons.is_uncertain.iat[left, right] else {}
        )
        ax.fill_between(x, top, top + width, color=palette[right_tops.columns[right]], alpha=0.45, lw=0, **style)


def _label_times(ax: Axes, fit: Fit, times: list[float]) -> None:
    """Label the ticks with full time names if they are few or custom, and otherwise with numbers and an axis label."""
    indices = select_evenly_spaced_indices(len(times), MAX_TIME_LABELS)
    if len(times) <= 3 or all(fit.source.time_names):
        labels = [fit.format_time(times[index]) for index in indices]
    else:
        decimals = max(0, 1 - int(np.floor(np.log10(np.diff(times).min()))))
        labels = [f"{round(times[index], decimals):.10g}" for index in indices]
        ax.set_xlabel(fit.time_label)
    ax.set_xticks(indices, labels, parse_math=False)
