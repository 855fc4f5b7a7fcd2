"""A model's cells on a 2-D embedding, and the projection of other states and velocities onto it."""

import logging
import math
from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.ticker import AutoLocator
from scanpy.plotting.legacy import mpl_settings

from cellsde._adata.read.fields import (
    Mask,
    find_default_layout,
    get_axis_label_prefix,
    read_finite_obsm,
    read_mask,
    resolve_obsm_key,
)
from cellsde._adata.results.velocities import fit_embedding_projection
from cellsde._adata.store.fit import Fit
from cellsde._analysis.projection import EmbeddingProjection
from cellsde._checks import format_values
from cellsde._numerics.neighbors import NeighborIndex, select_landmarks
from cellsde._numerics.sampling import subsample_rows

from ._colors import BACKGROUND_COLOR

logger = logging.getLogger(__name__)

#: Cells are subsampled to this count. Further markers would only overlap.
MAX_DRAWN_CELLS = 50_000
#: The maximum number of observed cells in the neighbour search for simulated cells.
MAX_REFERENCE_CELLS = 5000


class EmbeddingView:
    """The first two columns of an embedding. A fitted basis of one dimension is drawn against time.

    The background consists of the fitted cells, or of all cells if `adata` has no fitted one. `mask_obs` selects the
    cells to draw over it. `xy` has shape (adata.n_obs, 2).
    """

    def __init__(self, adata: AnnData, fit: Fit, basis: str | None, mask_obs: Mask | None = None) -> None:
        self.adata, self.fit, self.cells = adata, fit, fit.match_cells(adata)
        default_mask = self.cells.is_fitted if self.cells.is_fitted.any() else self.cells.has_coordinates
        self._is_selected = (
            default_mask if mask_obs is None else read_mask(adata, mask_obs) & self.cells.has_coordinates
        )
        self._is_background = default_mask | self._is_selected
        if not self._is_selected.any():
            raise ValueError(
                f"No selected cell has coordinates in `{fit.space.field_name}`. Select other cells with `mask_obs`."
            )
        if basis is None:
            basis = (find_default_layout(adata) if fit.space.n_comps > 2 else None) or fit.space.basis
            logger.info("Drawing on the default basis %r.", basis)
        self.key = basis if isinstance(basis, str) and basis == fit.space.basis else resolve_obsm_key(adata, basis)
        self._is_fitted_basis = self.key == fit.space.basis
        if self._is_fitted_basis:
            self.xy = self.project_states(self.cells.x, self.cells.time)
        else:
            self.xy = read_finite_obsm(adata, self.key, self._is_background, n_comps=2)
        if self.xy.shape[1] < 2:
            raise ValueError(f"`obsm[{self.key!r}]` has one column, and a plot needs two. Choose another `basis`.")

    @cached_property
    def _projection(self) -> EmbeddingProjection:
        return fit_embedding_projection(self.cells, self.xy)

    @cached_property
    def _reference_cells(self) -> tuple[np.ndarray, NeighborIndex]:
        rows = select_landmarks(self.cells.x, MAX_REFERENCE_CELLS, np.flatnonzero(self._is_background))
        return rows, NeighborIndex(self.cells.x[rows])

    @cached_property
    def background_rows(self) -> np.ndarray:
        """The row indices of at most `MAX_DRAWN_CELLS` background cells."""
        return subsample_rows(self.xy, MAX_DRAWN_CELLS, np.flatnonzero(self._is_background))

    def project_states(self, x: np.ndarray, time: Any = 0.0) -> np.ndarray:
        """Return the coordinates (states, 2) of `x` (states, dimensions). Only a 1-D basis uses `time`."""
        if not self._is_fitted_basis:
            return self._projection.project_points(x)
        return x[:, :2] if x.shape[1] > 1 else np.column_stack([np.broadcast_to(time, len(x)), x])

    def compute_velocity(self, rows: np.ndarray) -> np.ndarray:
        """Return the embedded velocity (rows, 2) of the cells `rows`, from the model and not from stored results."""
        x = self.cells.x[rows]
        velocity = self.fit.process.compute_velocity(x, self.cells.model_time[rows])
        if self._is_fitted_basis:
            return self.project_states(velocity, time=1.0)  # The derivative of time with respect to time is 1.
        return self._projection.project_velocities(
            x, velocity, self.xy[rows], self.cells.signed_interval_duration[rows]
        )

    def find_nearest_cells(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row of the nearest cell, and whether it is beyond the support radius. Both have shape (states,).

        Distances are in the fitted basis, because the projection puts every state among observed cells.
        """
        rows, neighbor_index = self._reference_cells
        distances, indices = neighbor_index.find_neighbors(x)
        return rows[indices[:, 0]], distances[:, 0] > neighbor_index.support_radius

    def select_rows(self, times: Any = None) -> np.ndarray:
        """Return the row indices of at most `MAX_DRAWN_CELLS` selected cells, from the snapshots `times` or all."""
        is_selected = self._is_selected
        if times is not None:
            requested_times = self.fit.parse_times("times", times)
            available_times = np.unique(self.cells.time[is_selected])
            if len(missing_times := np.setdiff1d(requested_times, available_times)):
                choices = format_values((f"{time:g}" for time in available_times), limit=20)
                raise ValueError(
                    f"`times` holds {missing_times[0]:g}, which has no cells to draw. Choose from {choices}."
                )
            is_selected = is_selected & np.isin(self.cells.time, requested_times)
        if np.array_equal(is_selected, self._is_background):
            return self.background_rows
        return subsample_rows(self.xy, MAX_DRAWN_CELLS, np.flatnonzero(is_selected))

    def draw_background(self, ax: Axes, size: float | None = None, max_cells: int = MAX_DRAWN_CELLS) -> None:
        """Draw at most `max_cells` background cells in grey, and label the axes."""
        xy = self.xy[self.background_rows[:: math.ceil(len(self.background_rows) / max_cells)]]
        draw_points(ax, xy, s=size or compute_marker_size(len(xy)), color=BACKGROUND_COLOR, zorder=0)
        self.label_axes(ax)

    def label_axes(self, ax: Axes, frameon: bool | None = None) -> None:
        """Label the axes, and hide them unless `frameon`, which defaults to scanpy's setting. A time axis is kept."""
        space, prefix = self.fit.space, get_axis_label_prefix(self.key)
        labels = [f"{prefix}1", f"{prefix}2"]
        if space.genes is not None and self._is_fitted_basis:
            labels = list(space.genes[:2])
        if self._is_fitted_basis and space.n_comps == 1:
            ax.set(xlabel=self.fit.time_label, ylabel=labels[0])
            ax.xaxis.set_major_locator(AutoLocator())
            ax.yaxis.set_major_locator(AutoLocator())
            ax.set_axis_on()
        else:
            ax.set(xlabel=labels[0], ylabel=labels[1], xticks=[], yticks=[])
            ax.axis(mpl_settings.FRAMEON if frameon is None else frameon)


def draw_points(ax: Axes, xy: np.ndarray, **style: Any) -> PathCollection:
    """Draw `xy` (points, 2) without marker edges, rasterized if scanpy's `vector_friendly` is set."""
    return ax.scatter(xy[:, 0], xy[:, 1], **{"linewidths": 0, "rasterized": mpl_settings.VECTOR_FRIENDLY, **style})


def compute_marker_size(cell_count: int) -> float:
    """Return the marker area, in points², at which `cell_count` cells just cover their region of the plot."""
    return float(np.clip(1100 / cell_count**0.5, 2, 50))
