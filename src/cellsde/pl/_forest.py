"""Elements of forest plots, which show one estimate with its confidence interval per row."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from scipy import stats

from ._colors import FOREGROUND_COLOR

#: The half-width of a 95% confidence interval, in standard errors.
Z_CRITICAL = stats.norm.ppf(0.975)


def draw_estimates(ax: Axes, table: pd.DataFrame, column: str, positions: np.ndarray, color: str) -> PathCollection:
    """Draw `table[column]` with its intervals at the y coordinates `positions`, and return the markers."""
    ax.hlines(positions, *_get_interval_limits(table, column), color=color, linewidth=1.4)
    return ax.scatter(table[column], positions, s=22, color=color, linewidths=0, zorder=3)


def draw_open_markers(ax: Axes, values: pd.Series, positions: np.ndarray) -> Line2D:
    """Draw white centres over the markers at (`values`, `positions`), and return a legend handle."""
    ax.scatter(values, positions, 9, color="white", linewidths=0, zorder=4)
    return Line2D([], [], color=FOREGROUND_COLOR, marker="o", markerfacecolor="white", ms=4, ls="")


def label_forest_axes(ax: Axes, row_labels: dict[float, str], xlabel: str, table: pd.DataFrame) -> None:
    """Label the rows from the top down, and append "(95% CI)" to `xlabel` if `table` has intervals."""
    has_interval = table.filter(["low", "std_error"]).notna().any(axis=None)
    ax.axvline(0, color=FOREGROUND_COLOR, linewidth=0.8, zorder=0)
    ax.set_yticks(list(row_labels), list(row_labels.values()), fontsize="small", parse_math=False)
    ax.set(xlabel=f"{xlabel} (95% CI)" if has_interval else xlabel, ylim=(max(row_labels) + 0.6, -0.6))
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(False, axis="y")


def compute_series_offsets(series_count: int) -> np.ndarray:
    """Return the y offsets (series_count,) that distribute the series over the height of one row."""
    return np.linspace(-0.45, 0.45, series_count + 2)[1:-1]


def draw_row_stripes(ax: Axes, row_count: int) -> None:
    """Shade every second row."""
    for row in range(0, row_count, 2):
        ax.axhspan(row - 0.5, row + 0.5, color=FOREGROUND_COLOR, alpha=0.05, linewidth=0)


def _get_interval_limits(table: pd.DataFrame, column: str) -> tuple[pd.Series, pd.Series]:
    """Return the columns `low` and `high`, else limits from `std_error`, else NaN."""
    if {"low", "high"} <= set(table) and table["low"].notna().any():
        return table["low"], table["high"]
    margin = Z_CRITICAL * table.get("std_error", np.nan)
    return table[column] - margin, table[column] + margin
