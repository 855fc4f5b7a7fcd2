"""Fate probabilities on an embedding."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from cellsde._adata.read.fields import Mask
from cellsde._adata.results.groups import UNASSIGNED, Probabilities, read_obsm_table, to_column_names
from cellsde._adata.results.model_lookup import load_fit_for_fates
from cellsde._adata.store.fit import Fit
from cellsde._checks import require_choice, require_positive

from ._annotations import add_legend, create_legend_markers
from ._canvas import Canvas, Save, Title
from ._colors import BACKGROUND_COLOR, ColorOptions
from ._docs import insert_plot_parameters
from ._scatter import CellScatter
from ._view import EmbeddingView, compute_marker_size, draw_points


@insert_plot_parameters
def fates(
    adata: AnnData,
    basis: str | None = None,
    *,
    groups: Any = None,
    sd: bool = False,
    fates_key: str | None = None,
    size: float | None = None,
    mask_obs: Mask | None = None,
    key: str | None = None,
    title: Title = None,
    ax: Axes | None = None,
    save: Save = None,
    show: bool = False,
    **style: Any,
) -> Axes:
    """Colour each cell by its most probable fate, or by its probability of one fate.

    The colour fades to grey as the second highest probability approaches the highest.

    Parameters
    ----------
    adata
        A time course on which :func:`~cellsde.tl.fates` was run.
    {basis}
    groups
        The fates to show, by default all. A single one is shown as a probability.
    sd
        Whether to show the uncertainty of the fates: each cell's largest standard deviation among the `groups`. Run
        :func:`~cellsde.tl.resample` before the fates.
    fates_key
        The result to show, by default `"{key}_fates"`. For ancestors, pass `"{key}_ancestors"`.
    size
        The area of a marker, in points².
    {mask_obs}
    {key}
    {output}
    {style}

    Returns
    -------
    The axes.

    Examples
    --------
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> ax = cs.pl.fates(adata, "umap", groups="Neuron")
    """
    canvas, colors = Canvas("fates", ax, title, save, show), ColorOptions.from_style(style)
    fit = load_fit_for_fates(adata, key, fates_key)
    result = Probabilities.from_adata(adata, fit, fates_key)
    table = result.table if groups is None else result.table[result.resolve_groups(groups)]
    require_choice("sd", sd, (False, True))
    deviations = _read_standard_deviations(adata, fit, fates_key, result)[table.columns] if sd else None
    view = EmbeddingView(adata, fit, basis, mask_obs)
    rows = view.select_rows()
    size = compute_marker_size(len(rows)) if size is None else size
    require_positive("size", size)

    ax = canvas.create_axes()
    label = f"{table.columns[0] if table.shape[1] == 1 else result.groupby} at {fit.format_time(result.time)}"
    if deviations is not None:
        max_deviation = deviations.max(axis=1).rename("standard deviation")
        CellScatter(view, rows, max_deviation, colors, {"size": size}).draw_cells(ax, "magma_r", vmin=0, vmax=0.5)
        ax.set_title(f"Uncertainty of {label}")
        return canvas.finalize_plot(ax)
    if table.shape[1] == 1:
        probability = table.iloc[:, 0].rename("probability")
        CellScatter(view, rows, probability, colors, {"size": size}).draw_cells(ax, vmin=0, vmax=1)
        ax.set_title(label)
        return canvas.finalize_plot(ax)

    # The rows are sorted by their coordinates, so without shuffling all markers would overlap in one direction.
    rows = np.random.default_rng(0).permutation(rows)
    probabilities = table.fillna(0).to_numpy()[rows]
    second_highest, highest = np.sort(probabilities)[:, -2:].T
    fate_indices, margin = probabilities.argmax(1), (highest - second_highest)[:, None]
    palette = colors.get_group_colors(list(table.columns), adata, result.groupby)
    rgba = margin * to_rgba_array(list(palette.values()))[fate_indices] + (1 - margin) * to_rgba_array(BACKGROUND_COLOR)
    if mask_obs is not None:
        view.draw_background(ax, size / 4)
    draw_points(ax, view.xy[rows], s=size, color=rgba.clip(0, 1))
    view.label_axes(ax)
    legend_colors = {
        name: palette[name] for index, name in enumerate(palette) if name != UNASSIGNED or index in fate_indices
    }
    add_legend(ax, create_legend_markers(ax, legend_colors | {"undecided": BACKGROUND_COLOR}), label)
    return canvas.finalize_plot(ax)


def _read_standard_deviations(adata: AnnData, fit: Fit, fates_key: str | None, result: Probabilities) -> pd.DataFrame:
    """Return the standard deviations (cells, groups) of `result`, with the column names of `result.table`."""
    key, group_names = f"{fates_key or fit.keys.get_key('fates')}_sd", list(result.table.columns)
    if key not in adata.obsm:
        raise KeyError(f"`sd` needs `obsm[{key!r}]`. Run `tl.resample`, and then `tl.fates` or `tl.ancestors` again.")
    return read_obsm_table(adata, key)[to_column_names(group_names, result.groupby)].set_axis(group_names, axis=1)
