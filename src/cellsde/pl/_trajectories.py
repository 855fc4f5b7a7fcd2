"""Simulated paths on an embedding, as typical paths or individually."""

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.lines import Line2D

from cellsde import tl
from cellsde._adata.read.fields import Mask, read_column
from cellsde._adata.results.groups import read_groups_at_time
from cellsde._adata.results.simulations import is_constant_along_paths, load_source_model, read_simulation_layout
from cellsde._analysis.typical_paths import cluster_embedded_paths, compute_median_path
from cellsde._checks import require_count
from cellsde._numerics.sampling import sample_systematic

from ._annotations import add_colorbar, add_legend
from ._canvas import Canvas, Save, Title
from ._colors import BACKGROUND_COLOR, FOREGROUND_COLOR, HIGHLIGHT_COLOR, ColorOptions, get_column_colors
from ._docs import insert_plot_parameters
from ._scatter import CellScatter
from ._times import select_evenly_spaced_indices
from ._view import EmbeddingView

#: The maximum number of paths that typical paths summarise, and the number of those that are drawn behind them.
MAX_SUMMARIZED_PATHS, BACKGROUND_PATH_COUNT = 400, 40
#: A simulation with at most this many paths is drawn path by path.
MAX_INDIVIDUAL_PATHS = 15
#: A typical path needs this many paths in a labelled group, or this fraction of all paths in a k-means cluster.
MIN_GROUP_PATHS, MIN_CLUSTER_FRACTION = 3, 0.03
#: The colours of path groups if the cells are coloured by another column, which uses the default palette.
PATH_COLORS = ("#222222", "#c51b7d", "#00a6a6", "#b8860b", "#5e3c99", "#8c510a", "#7f7f7f", "#003f5c")


class PathColorMapping(NamedTuple):
    """The colour of each path at each time, and the data for its legend or colour bar."""

    rgba: np.ndarray  #: Shape (paths, times, 4).
    label: str
    mappable: ScalarMappable | None  #: `None` for groups.
    palette: dict[str, str]  #: Empty for numeric values.
    final_codes: np.ndarray | None  #: The group of each path at the last time. `None` for numeric values.


@insert_plot_parameters
def trajectories(
    adata: AnnData,
    sim: AnnData | None = None,
    basis: str | None = None,
    *,
    groupby: str | None = None,
    color: str | None = None,
    path_color: str = "time",
    n_paths: int | None = None,
    mask_obs: Mask | None = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **options: Any,
) -> Axes:
    """Draw a few typical paths over a faint sample of individual paths, on the cells.

    A typical path is the median of a group of paths at each time. Its width increases with their number of
    descendants. The groups are fates with `groupby`, those of `path_color` if it has any, and otherwise clusters of
    similar paths.

    Parameters
    ----------
    {adata}
    sim
        A result of :func:`cellsde.tl.simulate`. By default, paths over the whole time course.
    {basis}
    groupby
        A column of `adata.obs`. Each path takes the group in which it ends, and each such fate gets a typical path.
    color
        The `.obs` column or gene to colour cells by. By default they are grey.
    path_color
        The column of `sim.obs` to colour paths by, such as `"cluster"`.
    n_paths
        Draw this many individual paths, at most 5,000, and no typical ones. A ring then marks each start, a dot each
        end, and a dashed step each jump. A `sim` of up to 15 paths is always drawn individually.
    {mask_obs}
    {gene_symbols}
    {key}
    {output}
    {options}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = cs.pl.trajectories(adata, basis="umap", groupby="cell_type")
    """
    canvas, colors = Canvas("trajectories", ax, title, save, show), ColorOptions.extract_from(options)
    if n_paths is not None:
        require_count("n_paths", n_paths, 1, 5000)
    if groupby is not None:
        read_column(adata, groupby, "groupby")
        if path_color != "time":
            raise ValueError(
                f"`groupby={groupby!r}` and `path_color={path_color!r}` both colour the paths. Pass only one."
            )
    view = EmbeddingView(adata, load_source_model(adata, sim, key), basis, mask_obs)
    scatter = CellScatter(view, view.select_rows(), color, colors, options, gene_symbols)
    if sim is None:  # Without division, individual paths have no common ancestors and show more distinct routes.
        sim = tl.simulate(adata, n_paths=n_paths or MAX_SUMMARIZED_PATHS, divide=n_paths is None, key=view.fit.key)
    layout = read_simulation_layout(sim)
    if len(layout.times) < 2:
        raise ValueError("`sim` holds one time, and a path needs two. Simulate more `times`, or use `pl.snapshots`.")
    weights = sim.obs["weight"].to_numpy()
    is_individual = n_paths is not None or len(layout.rows) <= MAX_INDIVIDUAL_PATHS
    if is_individual:
        rows = layout.rows[select_evenly_spaced_indices(len(layout.rows), n_paths or MAX_INDIVIDUAL_PATHS)]
    else:  # Sample the cells of the last time by weight, and take their ancestral paths.
        path_count = min(MAX_SUMMARIZED_PATHS, len(layout.rows))
        rows = layout.rows[sample_systematic(weights[layout.rows[:, -1]], path_count, np.random.default_rng(0))]
    x = sim.obsm[layout.basis]
    if groupby is None:
        mapping = _map_column_colors(sim, rows, path_color, colors, avoid_cell_colors=color not in {None, path_color})
    else:
        mapping = _map_fate_colors(view, x[rows[:, -1]], layout.times, groupby, colors)
    unique_rows, inverse = np.unique(rows, return_inverse=True)  # Paths have common rows before a division.
    xy = view.project_states(x[unique_rows], sim.obs["time"].to_numpy()[unique_rows])[inverse]
    has_jump = sim.obs["jumps"].to_numpy()[rows[:, 1:]] > 0

    ax = canvas.create_axes()
    scatter.draw_cells(ax, "Reds", alpha=0.2)
    handles: dict[str, Any] = {
        name: Line2D([], [], color=group_color, linewidth=2) for name, group_color in mapping.palette.items()
    }
    if is_individual:
        handles |= _draw_individual_paths(ax, xy, mapping.rgba, weights[rows], has_jump)
    else:
        sample = select_evenly_spaced_indices(len(rows), BACKGROUND_PATH_COUNT)
        _draw_segments(ax, xy[sample], mapping.rgba[sample], has_jump[sample], linewidths=0.6, alpha=0.3, zorder=1.5)
        _draw_typical_paths(ax, xy, mapping)
    if mapping.mappable is not None:
        add_colorbar(ax, mapping.mappable, mapping.label, "right" if color is None and not handles else "bottom")
    if mapping.label != color or mapping.mappable is not None:
        add_legend(ax, handles, mapping.label if mapping.palette else None)
    ax.autoscale_view()
    return canvas.finalize_plot(ax)


def _map_column_colors(
    sim: AnnData, rows: np.ndarray, key: str, colors: ColorOptions, *, avoid_cell_colors: bool
) -> PathColorMapping:
    """Return the colours of `rows` (paths, times) by `sim.obs[key]`.

    With `avoid_cell_colors`, groups without stored colours use `PATH_COLORS`.
    """
    column = read_column(sim, key, "path_color")
    if column.dtype.kind in "iuf":
        values = column.to_numpy(np.float64, na_value=np.nan)[rows]
        mappable = ScalarMappable(Normalize(np.nanmin(values), np.nanmax(values)), colors.get_colormap())
        label = read_simulation_layout(sim).time_label if key == "time" else key
        return PathColorMapping(mappable.to_rgba(values), label, mappable, {}, None)
    palette = get_column_colors(sim, key)
    if avoid_cell_colors and f"{key}_colors" not in sim.uns:
        palette = dict(zip(palette, cycle(PATH_COLORS), strict=False))
    if is_constant_along_paths(sim, key):  # Before a division, the rows of a path carry the group of its parent.
        rows = np.broadcast_to(rows[:, -1:], rows.shape)
    return _map_group_colors(column.astype(str).to_numpy()[rows], key, colors.apply_palette(palette))


def _map_fate_colors(
    view: EmbeddingView, final_states: np.ndarray, times: np.ndarray, groupby: str, colors: ColorOptions
) -> PathColorMapping:
    """Return one colour per path, that of the group of its row in `final_states` (paths, dimensions)."""
    groups = read_groups_at_time(view.adata, view.cells, groupby, times[-1], "`pl.trajectories`")
    codes = groups.build_reference(view.cells.x, times[-1], "cpu").assign_groups(final_states)
    palette = colors.get_group_colors([groups.names[code] for code in np.unique(codes)], view.adata, groupby)
    return _map_group_colors(np.tile(np.take(groups.names, codes)[:, None], len(times)), groupby, palette)


def _map_group_colors(group_names: np.ndarray, label: str, palette: dict[str, str]) -> PathColorMapping:
    """Return the colours of `group_names` (paths, times). A name that `palette` lacks has the background colour."""
    codes = pd.Index(list(palette)).get_indexer(group_names.ravel()).reshape(group_names.shape)
    rgba = to_rgba_array([*palette.values(), BACKGROUND_COLOR])[codes]
    return PathColorMapping(rgba, label, None, palette, codes[:, -1])


def _draw_segments(
    ax: Axes, xy: np.ndarray, rgba: np.ndarray, has_jump: np.ndarray | None = None, **style: Any
) -> None:
    """Draw each step of the paths `xy` (paths, times, 2) in the colour of its end, and dashed if it has a jump."""
    segments = np.stack([xy[:, :-1], xy[:, 1:]], axis=2).reshape(-1, 2, 2)
    linestyles = "-" if has_jump is None else [(0, (2, 1.5)) if is_jump else "-" for is_jump in has_jump.flat]
    ax.add_collection(LineCollection(list(segments), colors=rgba[:, 1:].reshape(-1, 4), linestyles=linestyles, **style))


def _draw_individual_paths(
    ax: Axes, xy: np.ndarray, rgba: np.ndarray, weights: np.ndarray, has_jump: np.ndarray
) -> dict[str, Any]:
    """Draw each path with a width that increases with `weights`, and return the legend handle of jumps, if any."""
    widths = (weights / weights.mean(0))[:, 1:].clip(0.02, 3) ** 0.5
    _draw_segments(ax, xy, rgba, has_jump, linewidths=widths.ravel(), zorder=2)
    ax.scatter(
        xy[:, 0, 0], xy[:, 0, 1], s=14, facecolors="white", edgecolors=FOREGROUND_COLOR, linewidths=0.7, zorder=3
    )
    ax.scatter(xy[:, -1, 0], xy[:, -1, 1], s=10, color=FOREGROUND_COLOR, linewidths=0, zorder=3)
    if not has_jump.any():
        return {}
    x, y = xy[:, 1:][has_jump].T
    return {"jump": ax.scatter(x, y, s=9, marker="x", color=HIGHLIGHT_COLOR, linewidths=0.6, zorder=3)}


def _draw_typical_paths(ax: Axes, xy: np.ndarray, mapping: PathColorMapping) -> None:
    """Draw the median path of each group from a ring to a dot, in descending order of group size."""
    if mapping.final_codes is None:
        codes, min_size = cluster_embedded_paths(xy), MIN_CLUSTER_FRACTION * len(xy)
    else:
        codes, min_size = mapping.final_codes, MIN_GROUP_PATHS
    sizes = pd.Series(codes).value_counts()
    for code, size in sizes[sizes >= min_size].items():
        path, rgba = compute_median_path(xy[codes == code]), np.median(mapping.rgba[codes == code], axis=0)
        width = 1.2 + 2.8 * (size / sizes.max()) ** 0.5
        ax.plot(*path.T, color="white", linewidth=width + 1.6, solid_capstyle="round", zorder=2)
        _draw_segments(ax, path[None], rgba[None], linewidths=width, capstyle="round", zorder=2)
        x, y = path[[0, -1]].T
        marker_sizes, face_colors = [24, 30 + 10 * width], ["white", rgba[-1]]
        ax.scatter(x, y, marker_sizes, facecolors=face_colors, edgecolors=FOREGROUND_COLOR, lw=0.8, zorder=3)
