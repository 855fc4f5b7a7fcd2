"""The loss terms of the FBSDE. Equation numbers refer to Zhang et al. 2024.

States have shape (..., n, d), and `weights` have shape (..., n) and sum to 1. Each loss has shape (...).
"""

import math

import torch
from torch import Tensor

from cellsde._numerics.sliced_wasserstein import SlicedTransport

from .mixture import compute_clamped_softmax


def compute_kinetic_energy(drift: Tensor, weights: Tensor) -> Tensor:
    """Return half the weighted mean of the squared `drift` (Eq. 3)."""
    return (weights * drift.square().sum(-1)).sum(-1) / 2


def compute_crowding_loss(x: Tensor, weights: Tensor, bandwidth: Tensor) -> Tensor:
    """Return the mean log density of the paths `x`, by a leave-one-out kernel density estimate (Eq. 3)."""
    return (weights * _compute_log_kernels(x, x, weights, bandwidth, leave_one_out=True).logsumexp(-1)).sum(-1)


def compute_likelihood_loss(x: Tensor, weights: Tensor, observed: Tensor, bandwidth: Tensor) -> Tensor:
    """Return the mean negative log density of the paths `x` under a kernel density estimate of `observed` (Eq. 8)."""
    uniform_weights = observed.new_full(observed.shape[:-1], 1 / observed.shape[-2])
    log_kernels = _compute_log_kernels(x, observed, uniform_weights, bandwidth, leave_one_out=False)
    return -(weights * log_kernels.logsumexp(-1)).sum(-1)


def compute_precision_loss(distances: Tensor, weights: Tensor, neighbor_count: int) -> Tensor:
    """Return the summed distance from a path to its `neighbor_count` nearest cells, averaged over the paths (Eq. 8).

    `distances` has shape (..., paths, cells).
    """
    return (weights * _sum_smallest(distances, neighbor_count)).sum(-1)


def compute_recall_loss(distances: Tensor, neighbor_count: int) -> Tensor:
    """Return the summed distance from a cell to its `neighbor_count` nearest paths, averaged over the cells (Eq. 8).

    `distances` has shape (..., paths, cells).
    """
    return _sum_smallest(distances.mT, neighbor_count).mean(-1)


def compute_reference_loss(x: Tensor, weights: Tensor, references: Tensor) -> Tensor:
    """Return the mean squared distance from each row of `x` to the same row of `references` (Eq. 13 and 15)."""
    return (weights * (x - references).square().sum(-1)).sum(-1)


def compute_sliced_loss(x: Tensor, weights: Tensor, observed: Tensor, directions: Tensor) -> Tensor:
    """Return the mean 1-Wasserstein distance to `observed` along the unit `directions`, of shape (d, slices).

    Unlike the terms of Eq. 8, it is sensitive to the proportions of the populations.
    """
    quantiles = (observed @ directions).mT.sort(-1).values
    return SlicedTransport.from_projections((x @ directions).mT, weights, quantiles).compute_distance()


def compute_cosine_loss(velocity: Tensor, measured: Tensor) -> Tensor:
    """Return the mean cosine distance to the `measured` velocities, excluding NaN entries and rows that are all 0."""
    velocity, measured = velocity * measured.isfinite(), measured.nan_to_num()
    is_measured = measured.any(-1)
    distances = 1 - torch.cosine_similarity(velocity, measured, -1)
    return (distances * is_measured).sum(-1) / is_measured.sum(-1).clamp(min=1)


def estimate_score(queries: Tensor, x: Tensor, weights: Tensor, bandwidth: Tensor) -> Tensor:
    """Return ∇log ρ of the paths `x` at `queries`, as (..., n, d), without path i for query i (Eq. 12 and 14)."""
    log_kernels = _compute_log_kernels(queries, x, weights, bandwidth, leave_one_out=True)
    return (compute_clamped_softmax(log_kernels) @ x - queries) / bandwidth**2


def _compute_log_kernels(
    queries: Tensor, x: Tensor, weights: Tensor, bandwidth: Tensor, *, leave_one_out: bool
) -> Tensor:
    """Return the log of the weighted Gaussian kernel of each row of `x` at each query, as (..., queries, n).

    `leave_one_out` excludes the diagonal and renormalizes the remaining weights.
    """
    center = x.detach().mean(-2, keepdim=True)  # The expanded squares lose precision far from the origin.
    scaled_queries, scaled_x = (queries - center) / bandwidth, (x - center) / bandwidth
    kernel_terms = weights.clamp(min=1e-30).log() - scaled_x.square().sum(-1) / 2
    query_terms = -scaled_queries.square().sum(-1) / 2 - (bandwidth * math.sqrt(2 * math.pi)).log().sum()
    if leave_one_out:
        query_terms = query_terms - (1 - weights).clamp(min=1e-6).log()
    log_kernels = scaled_queries @ scaled_x.mT + kernel_terms[..., None, :] + query_terms[..., None]
    if leave_one_out:
        return log_kernels.diagonal_scatter(torch.full_like(query_terms, -1e30), dim1=-2, dim2=-1)
    return log_kernels


def _sum_smallest(distances: Tensor, count: int) -> Tensor:
    return distances.topk(min(count, distances.shape[-1]), largest=False, sorted=False).values.sum(-1)
