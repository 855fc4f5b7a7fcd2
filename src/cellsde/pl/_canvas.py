"""Creating, finishing and saving figures. Sizes and files follow scanpy's settings."""

import logging
import math
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import scanpy as sc
from matplotlib import pyplot as plt
from matplotlib import rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from cellsde._checks import format_values

logger = logging.getLogger(__name__)

type Save = str | PathLike[str] | bool | None
type Title = str | Sequence[str] | None

MAX_PANELS = 100
#: The resolution of saved files, unless `rcParams["savefig.dpi"]` is set.
DEFAULT_DPI = 200
#: A figure is widened if a legend takes more than this fraction of its width.
MAX_LEGEND_WIDTH_FRACTION = 0.35


class Canvas:
    """A plot's `ax`, `title`, `save` and `show` arguments, validated before any computation."""

    def __init__(
        self, plot_name: str, ax: Any, title: Title, save: Save, show: bool, formats: Sequence[str] | None = None
    ) -> None:
        if ax is not None and not all(isinstance(panel, Axes) for panel in np.ravel(ax)):
            raise TypeError(f"`ax` must be matplotlib Axes or an array of Axes, not {type(ax).__name__}.")
        if title is not None and not (isinstance(title, Sequence) and all(isinstance(text, str) for text in title)):
            raise TypeError(f"`title` must be a string, or a list with one string per panel, not {title!r}.")
        self.user_axes, self.title, self.show = ax, title, show
        self.output_file = _resolve_output_file(plot_name, save, formats)

    def create_axes(self, size: tuple[float, float] | None = None) -> Axes:
        """Return the user's axes, or those of a new figure. `size` is in inches at matplotlib's default settings."""
        if self.user_axes is None:
            return plt.subplots(figsize=None if size is None else _scale_size(size), layout="constrained")[1]
        if not isinstance(self.user_axes, Axes):
            raise TypeError(f"`ax` must be one matplotlib Axes, not {type(self.user_axes).__name__}.")
        return self.user_axes

    def validate_panel_count(self, panel_count: int) -> None:
        """Raise `ValueError` if `panel_count` exceeds `MAX_PANELS` or differs from the number of the user's axes."""
        if panel_count > MAX_PANELS:
            raise ValueError(
                f"The plot needs {panel_count} panels, but the maximum is {MAX_PANELS}. Select fewer genes, times or "
                "models."
            )
        if self.user_axes is not None and np.size(self.user_axes) != panel_count:
            raise ValueError(f"`ax` must hold {panel_count} axes for this plot, not {np.size(self.user_axes)}.")

    def create_panels(
        self, row_count: int, column_count: int, panel_size: tuple[float, float], max_columns: int, **options: Any
    ) -> np.ndarray:
        """Return the user's axes or new panels, with shape (row_count, column_count).

        Columns beyond `max_columns` wrap into further blocks of `row_count` rows. `options` go to `plt.subplots`.
        """
        self.validate_panel_count(row_count * column_count)
        if self.user_axes is not None:
            return np.array(self.user_axes, dtype=object).reshape(row_count, column_count)
        block_count = math.ceil(column_count / max_columns)
        figure_rows, figure_columns = block_count * row_count, math.ceil(column_count / block_count)
        figsize = _scale_size((figure_columns * panel_size[0] + 1, figure_rows * panel_size[1] + 0.4))
        _, panels = plt.subplots(
            figure_rows, figure_columns, figsize=figsize, layout="constrained", squeeze=False, **options
        )
        panels = np.hstack(np.split(panels, block_count))
        for unused_panel in panels[:, column_count:].flat:
            unused_panel.remove()
        return panels[:, :column_count]

    def finalize_plot[T: Axes | np.ndarray](self, ax: T) -> T:
        """Format the panels, save and show the figure as requested, and return `ax`."""
        figure = self.format_panels(list(np.asarray(ax).flat))
        if self.output_file is not None:
            dpi = DEFAULT_DPI if rcParams["savefig.dpi"] == "figure" else rcParams["savefig.dpi"]
            figure.savefig(self.output_file, dpi=dpi, bbox_inches="tight")
            logger.info("Saved the figure to %s.", self.output_file)
        if self.show:
            plt.show()
        return ax

    def format_panels(self, panels: list[Axes]) -> Figure:
        """Set the title, disable mathtext so that `$` in a label is literal, and return the root figure."""
        figure = panels[0].figure.figure
        if isinstance(self.title, str) and len(panels) > 1:
            panels[0].figure.suptitle(self.title, parse_math=False)
        elif self.title is not None:
            for panel, text in zip(panels, [self.title] if isinstance(self.title, str) else self.title, strict=False):
                panel.set_title(text)
        for panel in panels:
            legend = panel.get_legend()
            labels = [panel.title, panel.xaxis.label, panel.yaxis.label, *panel.texts]
            for label in [*labels, *(legend.get_texts() if legend else ())]:
                label.set_parse_math(False)
            panel.spines[["top", "right"]].set_visible(False)
        if self.user_axes is None:
            _expand_figure_for_legends(figure, panels)
        return figure


def find_top_right_panel(panels: np.ndarray) -> Axes:
    """Return the rightmost panel of the top row, which carries the legend."""
    return max(panels.flat, key=lambda panel: tuple(panel.get_position().max[::-1].round(3)))


def _scale_size(size: tuple[float, float]) -> tuple[float, float]:
    """Return `size` times the ratios of the configured figure size and font size to matplotlib's defaults."""
    size_ratio, font_ratio = (np.divide(rcParams[key], rcParamsDefault[key]) for key in ("figure.figsize", "font.size"))
    return tuple(size * size_ratio * font_ratio)


def _expand_figure_for_legends(figure: Figure, panels: list[Axes]) -> None:
    legends = [legend for panel in panels if (legend := panel.get_legend()) is not None]
    legend_width = max((legend.get_window_extent().width / figure.dpi for legend in legends), default=0)
    if legend_width > MAX_LEGEND_WIDTH_FRACTION * figure.get_figwidth():
        figure.set_figwidth(0.9 * figure.get_figwidth() + legend_width)


def _resolve_output_file(plot_name: str, save: Any, formats: Sequence[str] | None) -> Any:
    """Return the path or file object to write, or `None`.

    As in scanpy, a bare suffix or `True` selects a file named after `plot_name` in `sc.settings.figdir`.
    """
    save = sc.settings.autosave if save is None else save
    if save is False or save == "":
        return None
    if hasattr(save, "write"):
        return save
    if save is True:
        save = f".{sc.settings.file_format_figs if formats is None else formats[0]}"
    if not isinstance(save, str | PathLike):
        raise TypeError(f"`save` must be a file name such as 'plot.pdf', a suffix or a bool, not {save!r}.")
    is_suffix = isinstance(save, str) and re.fullmatch(r"\.\w+", save)
    path = sc.settings.figdir / f"{plot_name}{sc.settings.plot_suffix}{save}" if is_suffix else Path(save)
    supported = FigureCanvasBase.get_supported_filetypes() if formats is None else formats
    if (path.suffix or formats) and path.suffix[1:].lower() not in supported:
        raise ValueError(f"`save` must end in one of the formats {format_values(supported, 20)}, not {path.suffix!r}.")
    if is_suffix:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.parent.is_dir():
        raise ValueError(f"`save` is in the directory {str(path.parent)!r}, which does not exist. Create it first.")
    return path
