"""Diagnostic plots of a fit: its training losses, its scores and its speed over time."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.keys import remove_basis_prefix
from cellsde._checks import require_choice
from cellsde._evaluation.scoring import BASELINES, SAMPLING_FLOOR
from cellsde._numerics.sampling import subsample_rows

from ._annotations import add_colorbar, add_legend, create_legend_markers
from ._canvas import Canvas, Save, Title
from ._colors import BACKGROUND_COLOR, FOREGROUND_COLOR, OBSERVED_COLOR, ColorOptions
from ._docs import insert_plot_parameters
from ._tables import validate_result_table

METRIC_LABELS = {
    "w1": "W1",
    "w2": "W2",
    "energy": "energy distance",
    "precision": "distance to observed cells",
    "recall": "distance to simulated cells",
}
MODEL_BAR_COLOR = "#fdae6b"
#: With more times than this, `scores` uses a colour bar instead of legend entries.
MAX_LEGEND_TIMES = 8
MAX_CELLS_PER_SNAPSHOT = 10_000


@insert_plot_parameters
def training(
    adata: AnnData,
    *,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw each weighted term of the loss against the training step, smoothed within each stage.

    Parameters
    ----------
    {adata}
    {key}
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = cs.pl.training(adata)
    """
    canvas, colors = Canvas("training", ax, title, save, show), ColorOptions.from_style(style)
    fit = load_fit(adata, key)
    history = fit.history
    if history.empty:
        raise ValueError(f"The model {fit.key!r} has no training steps to draw. Check the `settings` of its fit.")
    ax = canvas.create_axes((7.5, 4))
    palette, lines, tick_labels = colors.get_group_colors(list(history["term"].unique())), {}, {}
    # The step counts of stages differ tenfold, so each stage is scaled to the same width.
    for stage_index, (stage_name, stage) in enumerate(history.groupby("stage", sort=False)):
        step_count = stage["step"].max() + 1
        for term, rows in stage.groupby("term", sort=False):
            smoothed = rows["value"].rolling(max(1, len(rows) // 25), center=True, min_periods=1).mean()
            (lines[term],) = ax.plot(stage_index + rows["step"] / step_count, smoothed, color=palette[term])
        ax.axvline(stage_index, color=BACKGROUND_COLOR, zorder=0)
        tick_labels[stage_index + 0.5] = f"{stage_name}\n{step_count:,} steps"
    ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(max(history["value"].abs().quantile(0.25), 1e-3))))
    if history["value"].min() >= 0:
        ax.set_ylim(bottom=max(0, ax.get_ylim()[0]))
    ax.set_xticks(list(tick_labels), list(tick_labels.values()))
    ax.tick_params(axis="x", length=0)
    ax.set(xlim=(0, len(tick_labels)), ylabel="loss")
    add_legend(ax, {term.replace("_", " "): line for term, line in lines.items()})
    ax.grid(False, axis="x")
    return canvas.finalize_plot(ax)


@insert_plot_parameters
def scores(
    table: pd.DataFrame,
    metric: Literal["w1", "w2", "energy", "precision", "recall"] = "w1",
    *,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw each method's score at each time, and its mean as a bar. Lower is better.

    Methods are compared at the times that all of them predict, because the optimal transport baselines cannot
    extrapolate beyond the last snapshot.

    Parameters
    ----------
    table
        A result of :func:`cellsde.tl.evaluate` or :func:`cellsde.tl.cross_validate`.
    metric
        `"w1"`, `"w2"`, `"energy"`, `"precision"` or `"recall"`.
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = cs.pl.scores(cs.tl.evaluate(adata, n_cells=50), "energy")
    """
    canvas, colors = Canvas("scores", ax, title, save, show), ColorOptions.from_style(style, use_cmap_as_palette=False)
    require_choice("metric", metric, METRIC_LABELS)
    validate_result_table("table", table, {"method", "time", metric}, "`tl.evaluate` or `tl.cross_validate`")
    values = table.pivot_table(metric, "method", "time")
    values = values.dropna(axis=1) if values.notna().all().any() else values
    means = values.mean(axis=1).sort_values(ascending=False)
    sampling_floor = means.pop(SAMPLING_FLOOR) if SAMPLING_FLOOR in means else None

    ax = canvas.create_axes((7, 1.4 + 0.42 * len(means)))
    bar_positions = np.arange(len(means))
    palette = colors.apply_palette(
        {method: BACKGROUND_COLOR if method in BASELINES else MODEL_BAR_COLOR for method in means.index}
    )
    ax.barh(bar_positions, means, color=list(palette.values()), height=0.7)
    ax.set_yticks(bar_positions, [f"{method}  {mean:#.3g}" for method, mean in means.items()], parse_math=False)
    times = np.tile(values.columns.to_numpy(float), len(means))
    offsets = np.linspace(0.22, -0.22, values.shape[1] + 2)[1:-1]
    x, y = values.loc[means.index].to_numpy().ravel(), np.add.outer(bar_positions, offsets).ravel()
    points = ax.scatter(x, y, 20, times, cmap=colors.get_colormap(), zorder=3)
    handles: dict[str, Any] = {}
    if values.shape[1] > MAX_LEGEND_TIMES:
        add_colorbar(ax, points, "time", "bottom")
    else:
        handles |= create_legend_markers(ax, {f"time {time:.4g}": points.to_rgba(time) for time in values.columns})
    if sampling_floor is not None:
        floor_line = ax.axvline(sampling_floor, color=FOREGROUND_COLOR, linestyle="--", linewidth=1)
        handles[f"{SAMPLING_FLOOR} {sampling_floor:.3g}"] = floor_line
    add_legend(ax, handles)
    ax.grid(False, axis="y")
    ax.set_xlabel(f"{METRIC_LABELS[metric]} (lower is better)")
    return canvas.finalize_plot(ax)


@insert_plot_parameters
def speed(
    adata: AnnData,
    *,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Draw the speed of each snapshot's cells in the fitted basis: the mean, the quartiles, and 5% to 95%.

    Parameters
    ----------
    {adata}
    {key}
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = cs.pl.speed(adata)
    """
    canvas, colors = Canvas("speed", ax, title, save, show), ColorOptions.from_style(style)
    fit = load_fit(adata, key)
    cells = fit.match_cells(adata)
    times, speeds = cells.times, []
    for time in times:
        rows = subsample_rows(cells.x, MAX_CELLS_PER_SNAPSHOT, cells.get_snapshot_rows(time))
        speeds.append(np.linalg.norm(fit.process.compute_velocity(cells.x[rows], time), axis=1))
    q05, q25, q75, q95 = np.transpose([np.quantile(values, [0.05, 0.25, 0.75, 0.95]) for values in speeds])

    ax = canvas.create_axes((6, 3.6))
    color = colors.apply_palette({"speed": OBSERVED_COLOR})["speed"]
    whiskers = ax.vlines(times, q05, q95, color=color, linewidth=1)
    boxes = ax.vlines(times, q25, q75, color=color, linewidth=np.clip(100 / len(times), 2, 8))
    means = [values.mean() for values in speeds]
    (mean_line,) = ax.plot(times, means, "o-", color=FOREGROUND_COLOR, markersize=4, linewidth=1)
    length_unit = "expression" if fit.space.genes is not None else f"{remove_basis_prefix(fit.space.basis)} units"
    time_unit = fit.source.time_unit.removesuffix("s") or f"unit of {fit.source.time_key}"
    ax.set(xlabel=fit.time_label, ylabel=f"speed ({length_unit} per {time_unit})", ylim=(0, None))
    add_legend(ax, {"mean": mean_line, "25% to 75%": boxes, "5% to 95%": whiskers})
    return canvas.finalize_plot(ax)
