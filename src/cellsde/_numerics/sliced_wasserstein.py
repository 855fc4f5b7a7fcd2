"""The sliced 1-Wasserstein distance, as a differentiable loss."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class SlicedTransport(NamedTuple):
    """The optimal transport of weighted points along each slice. Every field has shape (..., slices, n)."""

    order: Tensor  #: The indices that sort the points along each slice.
    values: Tensor  #: The sorted projections.
    masses: Tensor  #: The weights, in the same order.
    partners: Tensor  #: The target's values at the same quantiles.

    @classmethod
    def from_projections(cls, projections: Tensor, weights: Tensor, quantiles: Tensor) -> Self:
        """Return the transport from `projections`, of shape (..., slices, n), to the target's `quantiles`.

        `weights` has shape (..., n) and sums to 1. `quantiles` ascend along their last axis and have equal masses.
        """
        # NumPy sorts rows of this size six times as fast as torch.
        order = torch.as_tensor(projections.detach().cpu().numpy().argsort(), device=projections.device)
        masses = weights[..., None, :].expand_as(order).gather(-1, order)
        quantile_levels = masses.cumsum(-1) - masses / 2
        ranks = (quantile_levels * quantiles.shape[-1]).long().clamp(0, quantiles.shape[-1] - 1)
        return cls(order, projections.gather(-1, order), masses, quantiles.gather(-1, ranks))

    def compute_distance(self) -> Tensor:
        """Return the mean 1-Wasserstein distance over the slices, with shape (...)."""
        return (self.masses * (self.values - self.partners).abs()).sum(-1).mean(-1)

    @torch.no_grad()
    def compute_potential(self) -> Tensor:
        """Return the derivative of the distance with respect to each point's mass, up to a constant, as (..., n)."""
        # In one dimension, the Kantorovich potential has slope 1 where mass moves down and −1 where it moves up.
        slope = (self.values - self.partners).sign()
        increments = self.values.diff() * (slope[..., 1:] + slope[..., :-1]) / 2
        return torch.zeros_like(self.values).scatter_(-1, self.order[..., 1:], increments.cumsum(-1)).mean(-2)
