"""Selecting and labelling the times of a plot with one panel per time."""

import textwrap
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from cellsde._adata.results.simulations import read_simulation_layout
from cellsde._adata.store.fit import Fit
from cellsde._data.time_range import round_to_times

from ._annotations import add_footnote

#: The number of characters that fit above a narrow panel.
TITLE_WIDTH = 18
#: A simulation with more times than this is shown at the snapshot times by default.
MAX_SIMULATION_TIMES = 12


class TimeSelection(NamedTuple):
    """The `times` to draw, out of `available_count` times."""

    times: np.ndarray
    available_count: int

    def add_omission_footnote(self, ax: Axes) -> None:
        """Add a footnote to `ax` if any time is omitted."""
        if len(self.times) < self.available_count:
            add_footnote(ax, f"{len(self.times)} of {self.available_count} times")


def select_panel_times(fit: Fit, sim: AnnData | None, times: Any, max_count: int) -> TimeSelection:
    """Return the requested `times`. The default is up to `max_count` snapshots, or times of `sim` if it has few."""
    available = fit.time_range.times if sim is None else read_simulation_layout(sim).times
    if times is None:
        snapshots = np.intersect1d(available, fit.time_range.times)
        use_snapshots = len(available) > min(max_count, MAX_SIMULATION_TIMES) and len(snapshots)
        candidates = snapshots if use_snapshots else available
        return TimeSelection(candidates[select_evenly_spaced_indices(len(candidates), max_count)], len(candidates))
    requested = fit.parse_times("times", times)
    if sim is None:
        return TimeSelection(requested, len(requested))
    if np.isin(reported := round_to_times(fit.parse_reported_times("times", times), available), available).all():
        return TimeSelection(reported, len(reported))
    if len(missing := np.setdiff1d(requested := round_to_times(requested, available), available)):
        raise ValueError(f"`times` holds {missing[0]:g}, which is not a time of `sim`. Pass it to `tl.simulate` too.")
    return TimeSelection(requested, len(requested))


def format_time_title(fit: Fit, time: float) -> str:
    """Return the label of `time`, wrapped so that it does not overlap the title of the next panel."""
    return textwrap.fill(fit.format_time(time), TITLE_WIDTH, break_long_words=False)


def select_evenly_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` distinct, evenly spaced indices from 0 to `length - 1`."""
    return np.unique(np.linspace(0, length - 1, max_count).round().astype(int))
