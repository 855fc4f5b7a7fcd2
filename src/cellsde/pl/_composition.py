"""The fraction of cells in each group over time."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from cellsde import get
from cellsde._adata.read.fields import find_name_indices
from cellsde._adata.results.groups import UNASSIGNED
from cellsde._adata.store.entries import load_fit
from cellsde._checks import Seed, require_choice
from cellsde._data.time_range import build_time_grid

from ._annotations import add_legend
from ._canvas import Canvas, Save, Title
from ._colors import FOREGROUND_COLOR, ColorOptions
from ._docs import insert_plot_parameters

#: The group `UNASSIGNED` is drawn if its simulated fraction reaches this value at any time.
MIN_UNASSIGNED_FRACTION = 0.01
TIME_STEP_COUNT = 20
#: More groups than this are stacked by default, because their lines would be indistinguishable.
MAX_LINES = 6


@insert_plot_parameters
def composition(
    adata: AnnData,
    groupby: str,
    *,
    times: Any = None,
    groups: Any = None,
    stacked: bool | None = None,
    n_paths: int = 12_000,
    rng: Seed = 0,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw :func:`cellsde.get.composition`: each group's simulated fraction as a line, and the observed ones as dots.

    The group `unassigned` holds the simulated cells that are far from every observed one.

    Parameters
    ----------
    {adata}
    groupby
        The `.obs` column of groups.
    times
        The times to simulate. By default, a grid over the time course that includes every snapshot's time.
    groups
        The groups to draw, by default all.
    stacked
        Whether to stack the fractions: the simulated ones as areas, and the observed ones as bars over them. By
        default, if there are more than six groups.
    n_paths, rng
        As in :func:`cellsde.get.composition`.
    {key}
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = cs.pl.composition(adata, "cell_type")
    """
    canvas, colors = Canvas("composition", ax, title, save, show), ColorOptions.from_style(style)
    require_choice("stacked", stacked, (None, False, True))
    fit = load_fit(adata, key)
    times = build_time_grid(fit.time_range.times, TIME_STEP_COUNT) if times is None else times
    table = get.composition(adata, groupby, times=times, n_paths=n_paths, key=fit.key, rng=rng)
    max_fractions = table.groupby("group", sort=False)["simulated"].max()
    names = max_fractions.index
    if groups is not None:
        names = names[find_name_indices(names, groups, "groups", f"the groups of `obs[{groupby!r}]`")]
    elif max_fractions[UNASSIGNED] < MIN_UNASSIGNED_FRACTION:
        names = names.drop(UNASSIGNED)

    ax = canvas.create_axes((6.6, 4))
    palette = colors.get_group_colors(list(names), adata, groupby)
    fractions = table.pivot(index="time", columns="group")
    draw_fractions = _draw_stacks if stacked or (stacked is None and len(names) > MAX_LINES) else _draw_lines
    handles = draw_fractions(ax, fractions["simulated"][names], fractions["observed"][names].dropna(), palette)
    add_legend(ax, handles, groupby)
    ax.set(xlabel=fit.time_label, ylabel="share of cells")
    ax.yaxis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:.3g}%"))
    return canvas.finalize_plot(ax)


def _draw_lines(ax: Axes, simulated: pd.DataFrame, observed: pd.DataFrame, palette: dict[str, str]) -> dict[str, Any]:
    """Draw one line per group, and return the legend handles. Both tables have shape (times, groups)."""
    handles = {}
    for name, color in palette.items():
        (handles[name],) = ax.plot(simulated.index, simulated[name], "--" if name == UNASSIGNED else "-", color=color)
        if name != UNASSIGNED or observed[name].any():
            ax.scatter(observed.index, observed[name], 26, color=color, edgecolors="white", linewidths=0.5, zorder=3)
    return handles | {
        "observed": Line2D([], [], color=FOREGROUND_COLOR, marker="o", ls=""),
        "simulated": Line2D([], [], color=FOREGROUND_COLOR),
    }


def _draw_stacks(ax: Axes, simulated: pd.DataFrame, observed: pd.DataFrame, palette: dict[str, str]) -> dict[str, Any]:
    """Stack the groups from the top down in the order of the legend, and return the legend handles."""
    duration = np.ptp(simulated.index.to_numpy()) or 1
    bar_width = np.min(0.4 * np.diff(observed.index), initial=0.035 * duration)
    names = list(palette)[::-1]
    ax.stackplot(simulated.index, simulated[names].T, colors=[palette[name] for name in names], alpha=0.55, lw=0)
    bottoms = observed[names].cumsum(axis=1) - observed[names]
    for name in names:
        ax.bar(observed.index, observed[name], bar_width, bottoms[name], color=palette[name], edgecolor="white", lw=0.5)
    ax.margins(0)
    ax.grid(False)
    return {name: Patch(color=color) for name, color in palette.items()} | {
        "observed (bars)": Patch(color=FOREGROUND_COLOR),
        "simulated (areas)": Patch(color=FOREGROUND_COLOR, alpha=0.35, linewidth=0),
    }
