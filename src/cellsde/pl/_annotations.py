"""Legends, colour bars, footnotes and arrows. Labels are literal text, not mathtext."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PathCollection
from matplotlib.patches import FancyArrowPatch

MAX_LEGEND_ROWS = 16


def add_legend(ax: Axes, handles: Mapping[Any, Any], title: str | None = None) -> None:
    """Add a legend to the right of `ax`, and move an existing one below it. The keys of `handles` are the labels."""
    if not handles:
        return
    if (previous_legend := ax.get_legend()) is not None:
        previous_legend.set_loc("lower left")
        previous_legend.set_bbox_to_anchor((1, 0))
        ax.add_artist(previous_legend).set_clip_on(False)
    legend = ax.legend(
        list(handles.values()),
        list(map(str, handles)),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        ncols=1 + (len(handles) - 1) // MAX_LEGEND_ROWS,
        alignment="left",
    )
    for text in [legend.get_title(), *legend.get_texts()]:
        text.set_parse_math(False)


def create_legend_markers(ax: Axes, colors: Mapping[str, Any]) -> dict[str, PathCollection]:
    """Return a legend handle for each label in `colors`."""
    return {label: ax.scatter([], [], color=color, linewidths=0) for label, color in colors.items()}


def add_colorbar(ax: Axes, mappable: ScalarMappable, label: str, location: str = "right") -> None:
    """Add a colour bar beside `ax`, without the transparency of `mappable`."""
    opaque_mappable = ScalarMappable(mappable.norm, mappable.cmap)
    colorbar = ax.figure.colorbar(opaque_mappable, ax=ax, location=location, shrink=0.5, aspect=25, pad=0.02)
    colorbar.set_label(label, parse_math=False)
    colorbar.ax.spines[:].set_visible(False)
    colorbar.ax.grid(False)


def add_footnote(ax: Axes, text: str) -> None:
    """Add right-aligned `text` below the label of the x axis, or below `ax` if its axes are hidden."""
    ax.annotate(
        text,
        xy=(1, 0),
        # matplotlib does not position the label of a hidden axis.
        xycoords=("axes fraction", ax.xaxis.label if ax.axison else ax),
        xytext=(0, -4),
        textcoords="offset points",
        ha="right",
        va="top",
        fontsize="small",
        style="italic",
    )


def add_rare_fates_footnote(ax: Axes, fates: list[str]) -> None:
    """Add a footnote that names or counts the `fates` that were omitted for having too few cells."""
    if fates:
        add_footnote(ax, f"too few cells for {', '.join(fates) if len(fates) <= 2 else f'{len(fates)} more fates'}")


def add_arrow(ax: Axes, tail: np.ndarray, tip: np.ndarray, head_size: float, **style: Any) -> None:
    """Add an arrow from `tail` to `tip`, in data coordinates. `head_size` is in points."""
    arrow = FancyArrowPatch(
        tuple(tail), tuple(tip), arrowstyle="-|>", mutation_scale=head_size, shrinkA=0, shrinkB=0, **style
    )
    ax.add_artist(arrow).set_in_layout(False)
