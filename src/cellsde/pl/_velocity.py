"""Velocity on an embedding, as streamlines or as arrows. Several models share their axis limits and scales."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import Colormap, ListedColormap, to_rgb

from cellsde._adata.read.fields import Mask, read_mask, to_list
from cellsde._adata.store.entries import load_fit
from cellsde._analysis.streamlines import STEP_LENGTH, trace_streamlines
from cellsde._analysis.velocity_grid import VelocityGrid, build_velocity_grid, interpolate_grid
from cellsde._checks import format_values, require_number

from ._annotations import add_arrow, add_footnote
from ._canvas import Canvas, Save, Title
from ._colors import FOREGROUND_COLOR, ColorOptions
from ._docs import insert_plot_parameters
from ._scatter import CellScatter
from ._view import EmbeddingView, compute_marker_size

#: The distance between streamlines at `density=1`, and between arrowheads along one, as fractions of the plot's extent.
STREAMLINE_SPACING, ARROWHEAD_SPACING = 0.036, 0.35
#: The nodes per axis of the grid for streamlines, and of the grid of arrows at `density=1`.
STREAMLINE_GRID_SIZE, ARROW_GRID_SIZE = 120, 32
#: Line widths and arrow lengths saturate at this quantile of the speeds in all panels.
REFERENCE_SPEED_QUANTILE = 0.9
#: The range of plasma that contrasts with both a white background and dark lines.
TIME_COLORMAP = ListedColormap(colormaps["plasma"](np.linspace(0.25, 0.9, 256)))
#: The line colour is mixed with white: by `MAX_WHITE_FRACTION` up to `LOW_CONFIDENCE`, and by 0 from `HIGH_CONFIDENCE`.
LOW_CONFIDENCE, HIGH_CONFIDENCE, MAX_WHITE_FRACTION = 0.2, 0.7, 0.75


class VelocityPanel(NamedTuple):
    """The velocity field of one model. Both arrays have one value per node of `grid`."""

    ax: Axes
    grid: VelocityGrid
    relative_speed: np.ndarray  #: The speed divided by the reference speed, clipped at 1.
    confidence: np.ndarray


@insert_plot_parameters
def velocity_stream(
    adata: AnnData,
    basis: str | None = None,
    *,
    color: str | None = None,
    times: Any = None,
    density: float = 1.6,
    smooth: float = 1.0,
    linewidth: float = 1.4,
    mask_obs: Mask | None = None,
    gene_symbols: str | None = None,
    key: str | Sequence[str] | None = None,
    title: Title = None,
    ax: Axes | np.ndarray | None = None,
    save: Save = None,
    show: bool = False,
    **options: Any,
) -> Axes | np.ndarray:
    """Draw the velocity as streamlines, which are wider where it is faster, and only where there are cells.

    Velocities are computed from the model, so there is no need to run :func:`cellsde.tl.velocity` first. If that has
    written the velocities' confidence, after :func:`cellsde.tl.resample`, streamlines fade where the refits disagree.

    Parameters
    ----------
    {adata}
    {basis}
    color
        The `.obs` column or gene to colour cells by. By default, their time.
    times
        Show the velocity of these snapshots only.
    density
        The density of streamlines, from 0.1 to 10.
    smooth
        The relative width of the kernel that averages velocities, from 0.1 to 10.
    linewidth
        The width of the fastest streamlines, in points.
    {mask_obs}
    {gene_symbols}
    key
        The key of the model, if there are several. A list draws one panel per model, with a common scale of speeds.
    {output}
    {options}

    Returns
    -------
    The axes, or for a list of models an array with shape (models,).

    Examples
    --------
    >>> ax = cs.pl.velocity_stream(adata, "umap", color="cell_type")
    """
    canvas = Canvas("velocity_stream", ax, title, save, show)
    require_number("linewidth", linewidth, 0.1, 20)
    require_number("density", density, 0.1, 10)
    views = _create_views(adata, key, basis, mask_obs)
    panels = _prepare_panels(views, canvas, color, times, gene_symbols, options, smooth, STREAMLINE_GRID_SIZE)
    for panel in panels:
        _draw_streamlines(panel, density, linewidth)
    return canvas.finalize_plot(_get_result_axes(panels, key))


@insert_plot_parameters
def velocity_arrows(
    adata: AnnData,
    basis: str | None = None,
    *,
    color: str | None = None,
    times: Any = None,
    density: float = 1.0,
    smooth: float = 1.0,
    mask_obs: Mask | None = None,
    gene_symbols: str | None = None,
    key: str | Sequence[str] | None = None,
    title: Title = None,
    ax: Axes | np.ndarray | None = None,
    save: Save = None,
    show: bool = False,
    **options: Any,
) -> Axes | np.ndarray:
    """Draw the mean velocity of nearby cells as arrows on a grid, only where there are cells.

    Lengths are proportional to speed, up to its 90th percentile. Velocities are computed from the model, and fade where
    they are uncertain, as in :func:`cellsde.pl.velocity_stream`.

    Parameters
    ----------
    {adata}
    {basis}
    color
        The `.obs` column or gene to colour cells by. By default, their time.
    times
        Show the velocity of these snapshots only.
    density
        The density of arrows, from 0.1 to 10.
    smooth
        The relative width of the kernel that averages velocities, from 0.1 to 10.
    {mask_obs}
    {gene_symbols}
    key
        The key of the model, if there are several. A list draws one panel per model, with a common scale of speeds.
    {output}
    {options}

    Returns
    -------
    The axes, or for a list of models an array with shape (models,).

    Examples
    --------
    >>> ax = cs.pl.velocity_arrows(adata, "umap", color="cell_type")
    """
    canvas = Canvas("velocity_arrows", ax, title, save, show)
    require_number("density", density, 0.1, 10)
    grid_size = round(ARROW_GRID_SIZE * density)
    views = _create_views(adata, key, basis, mask_obs)
    panels = _prepare_panels(views, canvas, color, times, gene_symbols, options, smooth, grid_size)
    for panel in panels:
        _draw_arrows(panel, max_length=1.3 / grid_size)
    return canvas.finalize_plot(_get_result_axes(panels, key))


def _create_views(adata: AnnData, key: Any, basis: str | None, mask_obs: Mask | None) -> list[EmbeddingView]:
    """Return one view per model, on one basis. With several models, each selects its own cells within `mask_obs`."""
    fits = [load_fit(adata, model_key) for model_key in ([None] if key is None else to_list(key))]
    if not fits:
        raise ValueError(f"`key` must name at least one model, not {key!r}.")
    if mask_obs is None or len(fits) == 1:
        views = [EmbeddingView(adata, fit, basis, mask_obs) for fit in fits]
    else:
        mask = read_mask(adata, mask_obs)
        views = [EmbeddingView(adata, fit, basis, mask & fit.match_cells(adata).is_fitted) for fit in fits]
    if len(bases := {view.key for view in views}) > 1:
        raise ValueError(
            f"The models in `key` have different default bases: {format_values(sorted(bases))}. Pass one as `basis`."
        )
    return views


def _prepare_panels(
    views: list[EmbeddingView],
    canvas: Canvas,
    color: str | None,
    times: Any,
    gene_symbols: str | None,
    options: dict[str, Any],
    smooth: float,
    grid_size: int,
) -> list[VelocityPanel]:
    """Draw the selected cells of each view, and return its panel with the velocity on a common grid."""
    require_number("smooth", smooth, 0.1, 10)
    canvas.validate_panel_count(len(views))
    colors = ColorOptions.extract_from(options)
    bounding_points = np.concatenate([view.xy[view.background_rows] for view in views])
    scatters, grids, confidences, max_cell_count = [], [], [], 0
    for view in views:
        rows = view.select_rows(times)
        max_cell_count = max(max_cell_count, len(rows))
        cell_color = pd.Series(view.cells.time, name=view.fit.time_label) if color is None else color
        scatters.append(CellScatter(view, rows, cell_color, colors, options, gene_symbols))
        build_grid = partial(
            build_velocity_grid, view.xy[rows], bounding_points=bounding_points, size=grid_size, smooth=smooth
        )
        grids.append(build_grid(view.compute_velocity(rows)))
        if (confidence_key := view.fit.keys.get_key("velocity_confidence")) in view.adata.obs:
            confidences.append(build_grid(view.adata.obs[[confidence_key]].fillna(1).to_numpy()[rows]).velocity[0])
        else:
            confidences.append(np.ones((grid_size, grid_size)))
    speeds = np.concatenate([grid.normalized_speed[grid.is_occupied] for grid in grids])
    reference_speed = (np.quantile(speeds, REFERENCE_SPEED_QUANTILE) if len(speeds) else 0) or 1

    axes = _draw_cells(canvas, views, scatters, TIME_COLORMAP if color is None else None, max_cell_count)
    panels = []
    for ax, grid, confidence in zip(axes, grids, confidences, strict=True):
        if (confidence[grid.is_occupied] < HIGH_CONFIDENCE).any():
            add_footnote(ax, "pale: refits disagree on the direction")
        panels.append(VelocityPanel(ax, grid, (grid.normalized_speed / reference_speed).clip(max=1), confidence))
    return panels


def _draw_cells(
    canvas: Canvas, views: list[EmbeddingView], scatters: list[CellScatter], cmap: Colormap | None, cell_count: int
) -> list[Axes]:
    """Return one Axes per view with its cells drawn. Several share their limits, colour scale and any common legend."""
    style: dict[str, Any] = {"alpha": 0.35, "size": 3.5 * compute_marker_size(cell_count)}
    if len(views) == 1:
        ax = canvas.create_axes() if np.ndim(canvas.user_axes) == 0 else np.ravel(canvas.user_axes)[0]
        scatters[0].draw_cells(ax, cmap, **style)
        return [ax]

    axes = list(canvas.create_panels(1, len(views), (4.6, 4.2), max_columns=3)[0])
    if len(values := np.concatenate([scatter.finite_values for scatter in scatters])):
        style |= {"vmin": values.min(), "vmax": values.max()}
    for ax, view, scatter in zip(axes, views, scatters, strict=True):
        scatter.draw_cells(ax, cmap, **style, **({} if ax is axes[-1] else {"colorbar_loc": None}))
        ax.set_title(view.fit.key)
    left, right, bottom, top = np.transpose([ax.axis() for ax in axes])
    for ax in axes:
        ax.set(xlim=(left.min(), right.max()), ylim=(bottom.min(), top.max()))
        if (
            ax is not axes[-1]
            and (legend := ax.get_legend())
            and _get_legend_labels(ax) <= _get_legend_labels(axes[-1])
        ):
            legend.remove()
    return axes


def _draw_streamlines(panel: VelocityPanel, density: float, linewidth: float) -> None:
    grid, node_widths = panel.grid, linewidth * (0.35 + 0.65 * panel.relative_speed)
    head_size = 13 * (linewidth / 1.4) ** 0.5
    segments, segment_widths, segment_colors = [], [], []
    for line in trace_streamlines(grid, STREAMLINE_SPACING / density):
        unit_points = (line[1:] - grid.origin) / grid.extent
        colors = _map_confidence_to_color(interpolate_grid(panel.confidence, unit_points))
        segments += list(np.stack([line[:-1], line[1:]], axis=1))
        segment_widths += list(interpolate_grid(node_widths, unit_points))
        segment_colors += list(colors)
        arrow_count = max(1, round(len(line) * STEP_LENGTH / ARROWHEAD_SPACING))
        for index in ((np.arange(arrow_count) + 0.55) / arrow_count * (len(line) - 1)).astype(int):
            add_arrow(panel.ax, line[index], line[index + 1], head_size, color=colors[index], lw=0, zorder=3)
    lines = LineCollection(segments, linewidths=segment_widths, colors=segment_colors, capstyle="round", zorder=3)
    panel.ax.add_collection(lines, autolim=False)


def _draw_arrows(panel: VelocityPanel, max_length: float) -> None:
    """Draw an arrow at each occupied node. `max_length` is a fraction of the plot's extent."""
    grid, speed = panel.grid, panel.grid.normalized_speed
    scales = np.divide(max_length * panel.relative_speed, speed, out=np.zeros_like(speed), where=speed > 0)
    x, y = (nodes[grid.is_occupied] for nodes in np.meshgrid(grid.x, grid.y))
    u, v = (grid.velocity * scales)[:, grid.is_occupied]
    color = _map_confidence_to_color(panel.confidence[grid.is_occupied])
    panel.ax.quiver(x, y, u, v, angles="xy", scale_units="xy", scale=1, width=0.003, headwidth=4, color=color, zorder=3)


def _map_confidence_to_color(confidence: np.ndarray) -> np.ndarray:
    """Return RGB colours (points, 3). They are opaque, because consecutive segments of a streamline overlap."""
    white_fraction = np.interp(confidence, [LOW_CONFIDENCE, HIGH_CONFIDENCE], [MAX_WHITE_FRACTION, 0])[:, None]
    return white_fraction + (1 - white_fraction) * to_rgb(FOREGROUND_COLOR)


def _get_result_axes(panels: list[VelocityPanel], key: Any) -> Axes | np.ndarray:
    """Return the single Axes, or an array of Axes if `key` is a list."""
    return panels[0].ax if key is None or isinstance(key, str) else np.array([panel.ax for panel in panels])


def _get_legend_labels(ax: Axes) -> set[str]:
    legend = ax.get_legend()
    return set() if legend is None else {text.get_text() for text in legend.get_texts()}
