"""Fixed points, and a path between them, on an embedding."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from cellsde import tl
from cellsde._adata.read.fields import Mask
from cellsde._adata.results.simulations import load_source_model

from ._annotations import add_legend
from ._canvas import Canvas, Save, Title
from ._colors import FOREGROUND_COLOR, HIGHLIGHT_COLOR, OBSERVED_COLOR, ColorOptions
from ._docs import insert_plot_parameters
from ._scatter import CellScatter
from ._tables import validate_result_table
from ._view import EmbeddingView

#: The marker and the face colour of each kind of fixed point.
MARKER_STYLES = {"attractor": ("o", FOREGROUND_COLOR), "saddle": ("X", HIGHLIGHT_COLOR), "repeller": ("o", "white")}


@insert_plot_parameters
def attractors(
    adata: AnnData,
    points: pd.DataFrame | None = None,
    basis: str | None = None,
    *,
    path: AnnData | None = None,
    color: str | None = None,
    mask_obs: Mask | None = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **options: Any,
) -> Axes:
    """Mark attractors, saddles and repellers over the cells, each labelled with its index in `points`.

    Parameters
    ----------
    {adata}
    points
        A result of :func:`cellsde.tl.attractors`. By default, that function is called with its defaults.
    {basis}
    path
        A result of :func:`cellsde.tl.most_probable_path` to draw too.
    color
        The `.obs` column or gene to colour cells by. By default they are grey.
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
    >>> ax = cs.pl.attractors(adata, basis="umap", color="cell_type")
    """
    canvas = Canvas("attractors", ax, title, save, show)
    view = EmbeddingView(adata, fit := load_source_model(adata, path, key), basis, mask_obs)
    scatter = CellScatter(view, view.select_rows(), color, ColorOptions.extract_from(options), options, gene_symbols)
    points = tl.attractors(adata, key=fit.key) if points is None else points
    validate_result_table("points", points, {"kind", "position"}, "`tl.attractors`", allow_empty=True)
    if wrong_shapes := set(map(np.shape, points["position"])) - {(fit.space.n_comps,)}:
        raise ValueError(
            f"`points` has a position of shape {wrong_shapes.pop()}, but the model {fit.key!r} needs "
            f"({fit.space.n_comps},). Run `tl.attractors` for that model."
        )

    ax = canvas.create_axes()
    scatter.draw_cells(ax, alpha=0.3)
    ax.set_title("" if len(points) else "no fixed point near the cells")
    handles: dict[str, Artist] = {}
    for kind, rows in points.groupby("kind"):
        xy = view.project_states(np.stack(list(rows["position"])), fit.time_range.times[-1])
        marker, face_color = MARKER_STYLES[str(kind)]
        handles[str(kind)] = ax.scatter(
            xy[:, 0], xy[:, 1], s=80, marker=marker, color=face_color, edgecolors=FOREGROUND_COLOR, zorder=4
        )
        for index, position in zip(rows.index, xy, strict=True):
            ax.annotate(str(index), tuple(position), xytext=(6, 6), textcoords="offset points")
    if path is not None:
        xy = view.project_states(np.asarray(path.obsm[fit.space.basis]), path.obs["time"].to_numpy())
        (handles["most probable path"],) = ax.plot(*xy.T, color=OBSERVED_COLOR, linewidth=2, zorder=3)
    add_legend(ax, handles)
    return canvas.finalize_plot(ax)
