"""Switches: jumps with a state-dependent rate, which is positive in a source population and 0 in its target."""

import numpy as np
import torch
from torch import Tensor, nn

from cellsde._numerics.devices import to_tensor
from cellsde._numerics.search import BruteForceSearch


class Switches(nn.Module):
    """Jumps by one of the `displacements`, of shape (switches, d), at the rates of the nearest landmark.

    `landmarks` has shape (landmarks, d) and `rates` (landmarks, switches). `mean_rate` is the total rate, averaged over
    the fitted cells. All are in model units, and states `x` have shape (..., d).
    """

    _rates: Tensor
    _displacements: Tensor

    def __init__(self, landmarks: np.ndarray, rates: np.ndarray, displacements: np.ndarray, mean_rate: float) -> None:
        super().__init__()
        self.landmarks, self.rates, self.displacements, self.mean_rate = landmarks, rates, displacements, mean_rate
        self._search = BruteForceSearch(to_tensor(landmarks, "cpu"))
        self.register_buffer("_rates", to_tensor(rates, "cpu"), persistent=False)
        self.register_buffer("_displacements", to_tensor(displacements, "cpu"), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the rate of each switch, with shape (..., switches)."""
        # The search requires finite queries. The caller raises an error for a path that diverged.
        indices = self._search(x.detach().flatten(end_dim=-2).clamp(-1e6, 1e6).nan_to_num(), 1)[1]
        return self._rates[indices.view(x.shape[:-1])]

    def compute_velocity(self, x: Tensor) -> Tensor:
        """Return the expected displacement per unit of time, with shape (..., d)."""
        return self(x) @ self._displacements

    def compute_variance_rate(self, x: Tensor) -> Tensor:
        """Return the variance that the switches add per unit of time, summed over the axes, with shape (...)."""
        return self(x) @ self._displacements.square().sum(1)

    def sample_switches(self, x: Tensor, dt: Tensor | float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the switch counts within `dt`, 0 or 1 with shape (..., 1), and the displacements, (..., d)."""
        cumulative_rates = self(x).cumsum(-1)
        total_rate = cumulative_rates[..., -1:]
        cumulative_probabilities = -torch.expm1(-total_rate * dt) * cumulative_rates / total_rate.clamp(min=1e-30)
        uniform = torch.rand(total_rate.shape, generator=generator, device=x.device)
        cumulative_counts = (uniform < cumulative_probabilities).float()
        one_hot = cumulative_counts.diff(prepend=torch.zeros_like(total_rate))
        return cumulative_counts[..., -1:], one_hot @ self._displacements
