"""Scatter plots of observed cells, drawn by scanpy and coloured by an `.obs` column or a gene."""

from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import Collection
from matplotlib.colors import Colormap
from matplotlib.patheffects import withStroke

from cellsde._adata.read.expression import has_expression, read_expression
from cellsde._adata.read.expression_reader import ExpressionReader
from cellsde._adata.read.fields import read_column, to_list
from cellsde._adata.read.genes import find_gene_indices, format_symbol_column_hint, get_gene_symbols, get_raw_var_names
from cellsde._adata.results.groups import to_scanpy_categorical
from cellsde._adata.store.fit import Fit
from cellsde._checks import format_values

from ._annotations import add_colorbar, add_legend, create_legend_markers
from ._colors import ColorOptions, get_column_colors
from ._view import EmbeddingView, compute_marker_size

#: The calls that write each of a model's `.obs` columns.
CALLS_BY_RESULT_FIELD = {
    "velocity_confidence": "`tl.resample`, and then `tl.velocity` with the plot's basis",
    "growth_sd": "`tl.resample`",
    "entropy": "`tl.fates`, and then `tl.commitment`",
    "jump_rate": "`tl.jump_evidence`",
    "jump_share": "`tl.jump_evidence`",
}


class CellScatter:
    """The cells `rows` of a view, with their `color` values read and validated. Without `color` they are grey."""

    def __init__(
        self,
        view: EmbeddingView,
        rows: np.ndarray,
        color: str | pd.Series | None,
        colors: ColorOptions,
        options: dict[str, Any],
        gene_symbols: str | None = None,
    ) -> None:
        if unsupported := {"components", "dimensions", "projection"} & set(options):
            raise ValueError(
                f"The option {format_values(unsupported)} is not supported. Store the two columns to draw in `.obsm`, "
                "and pass that key as `basis`."
            )
        if color is None and (unused := options.keys() - {"size", "frameon"}):
            raise ValueError(
                f"The option {format_values(unused)} needs `color`, which is None. Pass `color`, or omit it."
            )
        self._view, self._rows, self._colors, self._options = view, np.sort(rows), colors, dict(options)
        self._color_name = str(color.name if isinstance(color, pd.Series) else color)
        layer, use_raw = self._options.pop("layer", None), self._options.pop("use_raw", None)
        self._values = None if color is None else self._read_values(color, gene_symbols, layer, use_raw)

    @property
    def finite_values(self) -> np.ndarray:
        """The finite values of a numeric `color`. The array is empty for groups."""
        return self._values[np.isfinite(self._values)] if isinstance(self._values, np.ndarray) else np.empty(0)

    def draw_cells(self, ax: Axes, default_cmap: Colormap | str | None = None, **defaults: Any) -> None:
        """Draw the cells, over the view's background if they are a subset. The user's options override `defaults`."""
        view, options = self._view, {"size": 1.5 * compute_marker_size(len(self._rows)), **defaults, **self._options}
        if self._values is None or not np.array_equal(self._rows, np.sort(view.background_rows)):
            view.draw_background(ax, self._options.get("size"))
        if isinstance(self._values, pd.Categorical):
            self._draw_groups(ax, self._values, options)
        elif self._values is not None:
            location = options.pop("colorbar_loc", "right")
            collections = self._draw_with_scanpy(ax, options | {"cmap": self._colors.get_colormap(default_cmap)})
            if location is not None:
                mappable = next(collection for collection in collections if collection.get_array() is not None)
                add_colorbar(ax, mappable, self._color_name, location)
        view.label_axes(ax, options.get("frameon"))

    def _draw_groups(self, ax: Axes, groups: pd.Categorical, options: dict[str, Any]) -> None:
        column_colors = self._colors.apply_palette(get_column_colors(self._view.adata, self._color_name))
        palette = {group: column_colors[str(group)] for group in groups.categories}
        options.pop("colorbar_loc", None)
        self._draw_with_scanpy(ax, {"legend_loc": "none", **options}, {"color_colors": list(palette.values())})
        if "legend_loc" not in options:
            legend_groups = to_list(options.get("groups", list(palette)))
            legend_colors = {group: color for group, color in palette.items() if group in legend_groups}
            add_legend(ax, create_legend_markers(ax, legend_colors), self._color_name)
        for text in ax.texts:  # Labels from `legend_loc="on data"` are drawn above the streamlines.
            text.set(zorder=5, path_effects=[withStroke(linewidth=3, foreground="white")])

    def _draw_with_scanpy(
        self, ax: Axes, options: dict[str, Any], uns: dict[str, Any] | None = None
    ) -> list[Collection]:
        """Draw the cells and return the new collections. scanpy modifies its input, so it gets a temporary AnnData."""
        obs = pd.DataFrame({"color": self._values}, index=self._rows.astype(str))
        adata = AnnData(obs=obs, obsm={"plane": self._view.xy[self._rows]}, uns=uns)
        previous_count = len(ax.collections)
        # With `save=None`, `sc.settings.autosave` would save and close the unfinished figure.
        options = {"linewidths": 0, "sort_order": False, "save": False, **options}
        # Under scanpy's 2.0 preset, the matplotlib plots are available only in `sc.pl.legacy`.
        sc.pl.legacy.embedding(adata, "plane", color="color", ax=ax, show=False, title="", colorbar_loc=None, **options)
        return ax.collections[previous_count:]

    def _read_values(
        self, color: str | pd.Series, gene_symbols: str | None, layer: str | None, use_raw: bool | None
    ) -> np.ndarray | pd.Categorical:
        """Return the value of `color` for each drawn cell, with shape (rows,)."""
        view, rows = self._view, self._rows
        if isinstance(color, pd.Series):
            return color.to_numpy()[rows]
        if not isinstance(color, str):
            raise TypeError(f"`color` must name one `.obs` column or gene, not {color!r}. Draw one plot for each.")
        if color not in view.adata.obs:
            _reject_uncomputed_result(view.fit, color)
            return _read_gene(view.adata, rows, color, gene_symbols, layer, use_raw)
        column = read_column(view.adata, color, "color")
        if column.dtype.kind in "iuf":
            return column.to_numpy(np.float64, na_value=np.nan)[rows]
        groups = to_scanpy_categorical(column)[rows].remove_unused_categories()
        if color == view.fit.source.time_key:  # Sort time labels chronologically: `8h` before `1d`.
            order = pd.Series(view.cells.time[rows]).groupby(groups).min().sort_values().index
            groups = groups.reorder_categories(list(order))
        return groups


def _reject_uncomputed_result(fit: Fit, column_name: str) -> None:
    """Raise `KeyError` with the calls to run if the absent `column_name` is a result column of `fit`."""
    for field, calls in CALLS_BY_RESULT_FIELD.items():
        if column_name == fit.keys.get_key(field):
            raise KeyError(f"`color`: `.obs` has no {column_name!r} yet. Run {calls}.")


def _read_gene(
    adata: AnnData, rows: np.ndarray, name: str, gene_symbols: str | None, layer: str | None, use_raw: bool | None
) -> np.ndarray:
    """Return the expression (rows,) of gene `name`. As in scanpy, `.raw` is preferred unless `layer` is set."""
    if use_raw and adata.raw is None:
        raise ValueError("`use_raw=True` needs `adata.raw`, which is None. Omit `use_raw`.")
    if use_raw and layer is not None:
        raise ValueError(f"`use_raw=True` and `layer={layer!r}` are mutually exclusive. Pass only one.")
    raw = adata.raw if use_raw or (use_raw is None and layer is None) else None
    if raw is not None and name in get_gene_symbols(adata, raw_names := get_raw_var_names(adata), gene_symbols):
        return read_expression(raw, None, rows, find_gene_indices(adata, raw_names, name, "color", gene_symbols))[:, 0]
    reader = ExpressionReader.from_adata(adata, layer, keep_scaling=True) if has_expression(adata, layer) else None
    if reader is None or name not in get_gene_symbols(adata, reader.gene_names, gene_symbols):
        raise KeyError(
            f"`color`: {name!r} is neither a gene nor a column of `.obs`: {format_values(adata.obs, 20)}."
            + format_symbol_column_hint(adata, [name], gene_symbols)
        )
    return reader.read_genes(rows, find_gene_indices(adata, reader.gene_names, name, "color", gene_symbols))[:, 0]
