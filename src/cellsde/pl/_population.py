"""The simulated population on an embedding: one panel per time, or an animation."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from cellsde import tl
from cellsde._adata.read.fields import read_column
from cellsde._adata.results.simulations import load_source_model, read_simulation_layout, sample_population_rows
from cellsde._checks import require_count, require_number
from cellsde._numerics.sampling import subsample_rows

from ._annotations import add_legend, create_legend_markers
from ._canvas import Canvas, Save, Title, find_top_right_panel
from ._colors import (
    BACKGROUND_COLOR,
    FOREGROUND_COLOR,
    OBSERVED_COLOR,
    SIMULATED_COLOR,
    ColorOptions,
    get_column_colors,
)
from ._docs import insert_plot_parameters
from ._times import format_time_title, select_evenly_spaced_indices, select_panel_times
from ._view import EmbeddingView, compute_marker_size, draw_points

MAX_DEFAULT_TIMES = 24
MAX_COLUMNS = 6
MAX_CELLS_PER_PANEL = 2000
MAX_CELLS_PER_FRAME = 1500
#: The style and legend label of simulated cells that are far from every observed cell in the fitted basis.
OUT_OF_SUPPORT_STYLE: dict[str, Any] = {"marker": "x", "color": FOREGROUND_COLOR, "linewidths": 0.6}
OUT_OF_SUPPORT_LABEL = "far from every\nobserved cell"


@insert_plot_parameters
def snapshots(
    adata: AnnData,
    sim: AnnData | None = None,
    basis: str | None = None,
    *,
    times: Any = None,
    key: str | None = None,
    title: Title = None,
    ax: Any = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> np.ndarray:
    """Draw the observed cells of each time above the simulated ones, in equal numbers.

    An embedding such as a UMAP cannot represent a cell that is unlike all others, and projects it among its nearest
    neighbours. A simulated cell that is far from every observed one in the fitted basis is therefore drawn as a cross,
    and each panel states the fraction of such cells.

    Parameters
    ----------
    {adata}
    sim
        A result of :func:`cellsde.tl.simulate`. By default, paths from the first snapshot.
    {basis}
    times
        The times to show. By default every snapshot, up to 24 or as many as `ax` has columns. A footnote says if any
        are omitted.
    {key}
    {output}
    {style}

    Returns
    -------
    The axes, with shape (2, times).

    Examples
    --------
    >>> axes = cs.pl.snapshots(adata, basis="umap")
    """
    canvas, colors = Canvas("snapshots", ax, title, save, show), ColorOptions.from_style(style)
    view = EmbeddingView(adata, fit := load_source_model(adata, sim, key), basis)
    selection = select_panel_times(fit, sim, times, MAX_DEFAULT_TIMES if ax is None else max(1, np.size(ax) // 2))
    canvas.validate_panel_count(2 * len(selection.times))
    sim = tl.simulate(adata, selection.times, n_paths=MAX_CELLS_PER_PANEL, key=fit.key) if sim is None else sim

    panels = canvas.create_panels(2, len(selection.times), (2.1, 2.0), MAX_COLUMNS, sharex=True, sharey=True)
    palette = colors.apply_palette({"observed": OBSERVED_COLOR, "simulated": SIMULATED_COLOR})
    cross_handles = {}
    for (top, bottom), time in zip(panels.T, selection.times, strict=True):
        snapshot_rows = view.cells.get_snapshot_rows(fit.parse_time("times", time))
        observed_rows = subsample_rows(view.xy, MAX_CELLS_PER_PANEL, snapshot_rows)
        x = sim.obsm[fit.space.basis][sample_population_rows(sim, time, len(observed_rows) or MAX_CELLS_PER_PANEL)]
        xy, is_far = view.project_states(x, time), view.find_nearest_cells(x)[1]
        for panel, points, label in ((top, view.xy[observed_rows], "observed"), (bottom, xy[~is_far], "simulated")):
            view.draw_background(panel, size=3, max_cells=3 * MAX_CELLS_PER_PANEL)
            draw_points(panel, points, s=compute_marker_size(len(x)) / 10, color=palette[label])
            if panel.get_subplotspec() is not None:
                panel.label_outer()
        top.set_title(format_time_title(fit, time))
        if not len(observed_rows):
            top.text(0.5, 0.5, "not observed", transform=top.transAxes, ha="center", va="center")
        if is_far.any():
            cross_handles[OUT_OF_SUPPORT_LABEL] = draw_points(bottom, xy[is_far], s=10, **OUT_OF_SUPPORT_STYLE)
            bottom.set_title(f"{is_far.mean():.0%} far" if is_far.mean() >= 0.01 else "<1% far", fontsize="small")
    add_legend(find_top_right_panel(panels), create_legend_markers(panels[0, 0], palette) | cross_handles)
    selection.add_omission_footnote(panels[-1, -1])
    return canvas.finalize_plot(panels)


class NotebookAnimation(FuncAnimation):
    """An animation that plays when it is the last value of a notebook cell."""

    def _repr_html_(self) -> str:
        return self.to_jshtml()


@insert_plot_parameters
def animate(
    adata: AnnData,
    basis: str | None = None,
    *,
    sim: AnnData | None = None,
    color: str | None = None,
    n_frames: int = 50,
    fps: float = 10,
    key: str | None = None,
    title: str | None = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> FuncAnimation:
    """Animate the simulated population over the observed cells, in a notebook or as a GIF.

    A simulated cell that is far from every observed one in the fitted basis is drawn as a cross.

    Parameters
    ----------
    {adata}
    {basis}
    sim
        A result of :func:`cellsde.tl.simulate`, with a frame for each of its times. By default, paths from the first
        snapshot, at evenly spaced times over the time course.
    color
        A column of groups: of `sim.obs`, or else of `adata.obs`, where each simulated cell takes its nearest cell's.
    n_frames
        The maximum number of frames, from 2 to 1,000.
    fps
        Frames per second.
    {key}
    title
        A title to draw above the time.
    ax
        The axes to draw in.
    save
        A GIF to write, such as `"population.gif"`. The bare suffix `".gif"`, or `True`, writes `animate.gif` into
        `sc.settings.figdir`. The default is `sc.settings.autosave`.
    show
        Whether to open a window.
    {style}

    Returns
    -------
    A matplotlib animation. It plays when it is the last value of a notebook cell.

    Examples
    --------
    >>> animation = cs.pl.animate(adata, "umap", color="cell_type", n_frames=5, save="population.gif")
    """
    canvas, colors = Canvas("animate", ax, None, save, show, formats=["gif"]), ColorOptions.from_style(style)
    require_count("n_frames", n_frames, 2, 1000)
    require_number("fps", fps, 0.1, 50)
    view = EmbeddingView(adata, fit := load_source_model(adata, sim, key), basis)
    label_source = sim if sim is not None and color in sim.obs else adata
    labels = None if color is None else read_column(label_source, color, "color")
    if labels is not None and labels.dtype.kind == "f":
        raise ValueError(f"`color` must name a column of groups, but {color!r} has dtype {labels.dtype}. Bin it first.")
    if sim is None:
        frame_times = np.linspace(fit.time_range.times[0], fit.end_time, n_frames)
        sim = tl.simulate(adata, frame_times, n_paths=MAX_CELLS_PER_FRAME, key=fit.key)
    times = read_simulation_layout(sim).times
    times = times[select_evenly_spaced_indices(len(times), n_frames)]
    cell_count = min(MAX_CELLS_PER_FRAME, int(sim.obs["time"].value_counts().min()))
    rows = np.stack([sample_population_rows(sim, time, cell_count) for time in times])
    x = sim.obsm[fit.space.basis][rows.ravel()]
    xy = view.project_states(x, times.repeat(rows.shape[1])).reshape(*rows.shape, 2)
    nearest_rows, is_far = (array.reshape(rows.shape) for array in view.find_nearest_cells(x))
    if labels is None:
        palette, codes = colors.apply_palette({"simulated": SIMULATED_COLOR}), np.zeros_like(rows)
    else:
        palette = colors.apply_palette(get_column_colors(label_source, color))
        codes = pd.Index(list(palette)).get_indexer(labels.astype(str))[nearest_rows if label_source is adata else rows]
    rgba = to_rgba_array([*palette.values(), BACKGROUND_COLOR])[codes]  # A missing label has the code -1.

    ax = canvas.create_axes()
    view.draw_background(ax, max_cells=10_000)
    ax.update_datalim(xy.reshape(-1, 2))
    points = draw_points(ax, xy[0], s=compute_marker_size(rows.shape[1]) / 3)
    crosses = draw_points(ax, xy[0, :0], s=12, **OUT_OF_SUPPORT_STYLE)
    add_legend(
        ax, create_legend_markers(ax, palette) | ({OUT_OF_SUPPORT_LABEL: crosses} if is_far.any() else {}), color
    )

    def draw_frame(frame: int) -> list[Artist]:
        points.set(offsets=xy[frame, ~is_far[frame]], facecolor=rgba[frame, ~is_far[frame]])
        crosses.set_offsets(xy[frame, is_far[frame]])
        ax.title.set_text("\n".join(filter(None, [title, f"{fit.time_label} {_format_frame_time(times, frame)}"])))
        return [points, crosses, ax.title]

    draw_frame(0)
    figure = canvas.format_panels([ax])
    if canvas.user_axes is None:  # Freeze the layout, so that the axes do not move between frames.
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    animation = NotebookAnimation(figure, draw_frame, len(times), interval=1000 / fps)
    if canvas.output_file is not None:
        animation.save(canvas.output_file, "pillow", dpi=figure.dpi)
    if show:
        plt.show()
    elif canvas.user_axes is None:  # Otherwise a notebook shows the first frame beside the animation.
        plt.close(figure)
    return animation


def _format_frame_time(times: np.ndarray, frame: int) -> str:
    """Return `times[frame]` with the minimum number of decimals that distinguishes consecutive frames."""
    min_step = np.diff(times).min() if len(times) > 1 else 1
    return f"{times[frame]:.{max(0, -int(np.floor(np.log10(min_step) + 1e-9)))}f}"
