"""Colour maps and palettes: the user's, those stored in `.uns`, and scanpy's defaults."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib import colormaps, rcParams, rcParamsDefault
from matplotlib.colors import Colormap, is_color_like, to_hex
from matplotlib.figure import Figure
from scanpy.plotting.legacy import palettes

from cellsde._adata.results.groups import UNASSIGNED, get_stored_colors
from cellsde._checks import format_values

FOREGROUND_COLOR = "#222222"
BACKGROUND_COLOR = "#d9d9d9"
OBSERVED_COLOR = "#1f77b4"
SIMULATED_COLOR = "#e6550d"
HIGHLIGHT_COLOR = "#d62728"
#: A colour map with at most this many entries is used entry by entry; a longer one is sampled evenly.
MAX_QUALITATIVE_COLORS = 20

type Palette = Colormap | Mapping[Any, str] | Sequence[str]


@dataclass(frozen=True)
class ColorOptions:
    """The user's colour map for numeric values, and palette for groups."""

    cmap: Colormap | None = None
    palette: Palette | None = None

    @classmethod
    def extract_from(cls, options: dict[str, Any]) -> Self:
        """Remove `cmap`, its alias `color_map`, and `palette` from `options`, and return them validated."""
        cmap, color_map, palette = (options.pop(name, None) for name in ("cmap", "color_map", "palette"))
        if cmap is not None and color_map is not None:
            raise ValueError(f"`cmap` and `color_map` are aliases, but got {cmap!r} and {color_map!r}. Pass only one.")
        cmap = color_map if cmap is None else cmap
        return cls(
            None if cmap is None else _parse_colormap("cmap", cmap),
            None if palette is None else _parse_palette(palette),
        )

    @classmethod
    def from_style(cls, style: dict[str, Any], *, use_cmap_as_palette: bool = True) -> Self:
        """Return the colour options in `style`, and raise `TypeError` if it has any other key."""
        colors = cls.extract_from(style)
        if style:
            raise TypeError(f"This plot has no argument {format_values(style)}. For colours, pass `cmap` or `palette`.")
        return cls(colors.cmap, colors.cmap) if use_cmap_as_palette and colors.palette is None else colors

    def get_colormap(self, default: Colormap | str | None = None) -> Colormap:
        """Return the user's colour map, else `rcParams["image.cmap"]` if it was changed, else `default`."""
        is_configured = rcParams["image.cmap"] != rcParamsDefault["image.cmap"]
        return self.cmap or colormaps.get_cmap(rcParams["image.cmap"] if is_configured or default is None else default)

    def apply_palette(self, defaults: Mapping[str, Any]) -> dict[str, str]:
        """Return the colour of each group in `defaults`, overridden by the user's palette."""
        overrides: dict[str, Any]
        if isinstance(self.palette, Colormap):
            count, is_qualitative = len(defaults), self.palette.N <= MAX_QUALITATIVE_COLORS
            positions = np.arange(count) % self.palette.N if is_qualitative else np.linspace(0.1, 0.9, count)
            overrides = dict(zip(defaults, self.palette(positions), strict=True))
        elif isinstance(self.palette, Mapping):
            overrides = {str(name): color for name, color in self.palette.items()}
        else:
            overrides = dict(zip(defaults, cycle(self.palette or ()), strict=False))
        return {name: to_hex(overrides.get(name, color), keep_alpha=True) for name, color in defaults.items()}

    def get_group_colors(
        self, names: Sequence[str], adata: AnnData | None = None, key: str | None = None
    ) -> dict[str, str]:
        """Return the colour of each of `names`, consistent with `adata.obs[key]` if that column exists."""
        has_column = adata is not None and key in adata.obs
        return self._assign_colors(names, get_column_colors(adata, key) if has_column else {})

    def get_table_colors(self, names: Sequence[str], table: pd.DataFrame) -> dict[str, str]:
        """Return the colour of each of `names`, consistent with `table.attrs["colors"]` if that entry exists."""
        return self._assign_colors(names, _fill_missing_colors(table.attrs.get("colors", {})))

    def _assign_colors(self, names: Sequence[str], column_colors: dict[str, str]) -> dict[str, str]:
        """Return the colour of each of `names`. `UNASSIGNED` has `FOREGROUND_COLOR`, unless the column lists it."""
        groups = [name for name in names if name != UNASSIGNED]
        defaults = zip(groups, get_default_palette(len(groups)), strict=True)
        colors = self.apply_palette(
            column_colors | {name: color for name, color in defaults if name not in column_colors}
        )
        return {name: colors.get(name, FOREGROUND_COLOR) for name in names}


def get_default_palette(group_count: int) -> list[str]:
    """Return scanpy's default colours for `group_count` groups."""
    color_cycle = rcParams["axes.prop_cycle"].by_key()["color"]
    candidates = (color_cycle, palettes.default_20, palettes.default_28, palettes.default_102, ["grey"] * group_count)
    palette = next(candidate for candidate in candidates if len(candidate) >= group_count)
    return [to_hex(color) for color in palette[:group_count]]


def get_column_colors(adata: AnnData, key: Any) -> dict[str, str]:
    """Return the colour of each group of `adata.obs[key]`: the stored one, else scanpy's default."""
    return _fill_missing_colors(get_stored_colors(adata, key))


def _fill_missing_colors(stored_colors: Mapping[str, Any]) -> dict[str, str]:
    """Return `stored_colors` with defaults for `None`. As in scanpy, one invalid colour discards all stored ones."""
    defaults = dict(zip(stored_colors, get_default_palette(len(stored_colors)), strict=True))
    present = {name: color for name, color in stored_colors.items() if color is not None}
    try:
        return defaults | dict(zip(present, _convert_to_hex(list(present.values())), strict=True))
    except ValueError as error:
        warnings.warn(f"The colours in `.uns` are invalid, so the default palette is used. {error}", stacklevel=1)
        return defaults


def _convert_to_hex(colors: list[Any]) -> list[str]:
    """Return `colors` as hexadecimal RGBA strings. Raise `ValueError` for a colour that scanpy rejects."""
    if all(map(is_color_like, colors)):
        return [to_hex(color, keep_alpha=True) for color in colors]
    # scanpy's table of R colour names is private, but its plots write the translated palette to `.uns`.
    names = pd.RangeIndex(len(colors)).astype(str)
    obs = pd.DataFrame({"group": pd.Categorical(names, names)}, index=names)
    adata = AnnData(obs=obs, obsm={"plane": np.zeros((len(colors), 2))})
    palette = [color if is_color_like(color) else str(color) for color in colors]
    sc.pl.legacy.embedding(adata, "plane", color="group", palette=palette, ax=Figure().gca(), show=False, save=False)
    return [to_hex(color, keep_alpha=True) for color in adata.uns["group_colors"]]


def _parse_colormap(parameter: str, value: Any) -> Colormap:
    if not isinstance(value, Colormap | str):
        raise TypeError(f"`{parameter}` must be a matplotlib Colormap or its name, not {value!r}.")
    if isinstance(value, str) and value not in colormaps:
        raise ValueError(f"`{parameter}` must name a matplotlib colour map, such as 'viridis', not {value!r}.")
    return colormaps.get_cmap(value)


def _parse_palette(value: Any) -> Palette:
    if isinstance(value, str | Colormap):
        return _parse_colormap("palette", value)
    if hasattr(value, "by_key"):  # scanpy also accepts a `Cycler`.
        value = value.by_key()["color"]
    if not np.iterable(value):
        raise TypeError(f"`palette` must be a list or a dict of colours, or a colour map, not {value!r}.")
    colors = _convert_to_hex(list(value.values() if isinstance(value, Mapping) else value))
    if not colors:
        raise ValueError(f"`palette` must hold at least one colour, not {value!r}.")
    return dict(zip(value, colors, strict=True)) if isinstance(value, Mapping) else colors
