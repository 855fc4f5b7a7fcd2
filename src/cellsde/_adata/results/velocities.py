"""The velocities of an AnnData's cells, in the fitted basis or on an embedding."""

import numpy as np
from anndata import AnnData

from cellsde._adata.read.fields import read_finite_obsm
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.fit import Fit
from cellsde._analysis.projection import EmbeddingProjection


def compute_basis_velocity(fit: Fit, cells: MatchedCells, device: str = "auto") -> np.ndarray:
    """Return each cell's velocity at its own time, as (cells, dimensions). It is 0 for a cell without coordinates."""
    if cells.has_coordinates.all():
        return fit.process.compute_velocity(cells.x, cells.model_time, device=device)
    velocity = np.zeros_like(cells.x)
    velocity[cells.has_coordinates] = fit.process.compute_velocity(
        cells.x[cells.has_coordinates], cells.model_time[cells.has_coordinates], device=device
    )
    return velocity


def fit_embedding_projection(cells: MatchedCells, embedding: np.ndarray) -> EmbeddingProjection:
    """Return the map from the fitted basis to `embedding`, fitted on the cells with finite coordinates in both."""
    return EmbeddingProjection(
        cells.x, embedding, np.flatnonzero(cells.has_coordinates & np.isfinite(embedding).all(1))
    )


def compute_embedding_velocity(
    adata: AnnData, fit: Fit, cells: MatchedCells, key: str, device: str = "auto"
) -> np.ndarray:
    """Return each cell's velocity projected onto `obsm[key]`, with shape (cells, embedding dimensions)."""
    if key == fit.space.basis:
        return compute_basis_velocity(fit, cells, device)
    embedding = read_finite_obsm(adata, key, cells.is_fitted)
    velocity, is_embedded = (
        compute_basis_velocity(fit, cells, device),
        cells.has_coordinates & np.isfinite(embedding).all(1),
    )
    rows = slice(None) if is_embedded.all() else is_embedded
    projected = np.zeros(embedding.shape, velocity.dtype)
    projection = fit_embedding_projection(cells, embedding)
    projected[rows] = projection.project_velocities(
        cells.x[rows], velocity[rows], embedding[rows], cells.signed_interval_duration[rows]
    )
    return projected
