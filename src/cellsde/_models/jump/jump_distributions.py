"""Compound Poisson processes: the rate of jumps and the distribution of their sizes."""

from abc import ABC, abstractmethod
from typing import Literal, override

import numpy as np
import torch
from torch import Tensor, nn

type JumpDistributionName = Literal["gaussian", "exponential"]

#: The initial jump size along each axis, in model units, where the data indicate none.
INITIAL_JUMP_SCALE = 0.1


class JumpDistribution(nn.Module, ABC):
    """Independent jumps ξ that arrive at a constant rate. The rate is fixed if `log_rate` requires no gradient."""

    #: The values of E[ξ] / √E[ξ²] along one direction that the initialization's grid search evaluates.
    asymmetries: tuple[float, ...]

    def __init__(self, dimension_count: int) -> None:
        super().__init__()
        self.log_rate = nn.Parameter(torch.zeros(()))
        self.mean = nn.Parameter(torch.zeros(dimension_count))

    @property
    def rate(self) -> Tensor:
        """The expected number of jumps per unit of time."""
        # A non-finite rate would fail in the Poisson sampler, before the training loop can report the divergence.
        return self.log_rate.nan_to_num().clamp(max=30).exp()

    @property
    @abstractmethod
    def covariance(self) -> Tensor:
        """The covariance matrix of one jump, with shape (d, d)."""

    @abstractmethod
    def sample_jump_sum(self, counts: Tensor, generator: torch.Generator) -> Tensor:
        """Return the sum of `counts` random jumps, with shape (..., n, d) for `counts` of shape (..., n, 1)."""

    def set_parameters(self, rate: float, mean: Tensor, deviation: Tensor) -> None:
        """Set the `mean` jump, of shape (d,), and the `rate` unless it is fixed.

        `deviation`, of shape (d,), is the standard deviation along one direction, as a vector. Distributions whose mean
        determines their variance ignore it.
        """
        if self.log_rate.requires_grad:
            self.log_rate.fill_(np.log(rate))
        self.mean.copy_(mean)

    @torch.no_grad()
    def initialize_small_jumps(self, axis_rms: Tensor) -> None:
        """Set jumps that are small relative to `axis_rms`, of shape (d,), but nonzero, so that they have gradients."""
        expected_count = 1 if self.log_rate.requires_grad else max(1, self.rate.item())
        mean = INITIAL_JUMP_SCALE / 2 * axis_rms / expected_count**0.5
        self.set_parameters(1, mean, torch.zeros_like(mean))

    @staticmethod
    @abstractmethod
    def compute_characteristic_function(frequency: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        """Return E[exp(iωξ)] at ω = `frequency`, for a scalar jump with `mean` and standard `deviation`.

        The arguments broadcast.
        """


class GaussianJumps(JumpDistribution):
    """Normal jumps whose covariance is a diagonal matrix plus a matrix of rank one."""

    asymmetries = (-0.99, -0.9, -0.7, 0, 0.7, 0.9, 0.99)

    def __init__(self, dimension_count: int) -> None:
        super().__init__(dimension_count)
        self.diagonal_deviation = nn.Parameter(torch.zeros(dimension_count))
        self.rank_one_factor = nn.Parameter(torch.zeros(dimension_count))

    @property
    @override
    def covariance(self) -> Tensor:
        return self.diagonal_deviation.square().diag() + self.rank_one_factor.outer(self.rank_one_factor)

    @override
    def sample_jump_sum(self, counts: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(*counts.shape[:-1], len(self.mean) + 1, generator=generator, device=counts.device)
        noise *= counts.sqrt()
        return counts * self.mean + noise[..., 1:] * self.diagonal_deviation + noise[..., :1] * self.rank_one_factor

    @override
    def set_parameters(self, rate: float, mean: Tensor, deviation: Tensor) -> None:
        super().set_parameters(rate, mean, deviation)
        self.rank_one_factor.copy_(deviation)
        self.diagonal_deviation.fill_(INITIAL_JUMP_SCALE / max(1, self.rate.item()) ** 0.5)

    @staticmethod
    @override
    def compute_characteristic_function(frequency: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        return np.exp(1j * frequency * mean - (frequency * deviation) ** 2 / 2)


class ExponentialJumps(JumpDistribution):
    """Jumps with an independent exponential size along each axis, and the sign of that axis's mean."""

    asymmetries = (-(0.5**0.5), 0.5**0.5)

    @property
    @override
    def covariance(self) -> Tensor:
        return self.mean.square().diag()

    @override
    def sample_jump_sum(self, counts: Tensor, generator: torch.Generator) -> Tensor:
        # A sum of exponentials is gamma-distributed, and torch's public gamma sampler takes no generator.
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=counts.device)))
        standard_sums = rng.standard_gamma(counts.cpu().numpy(), (*counts.shape[:-1], len(self.mean)))
        return counts.new_tensor(standard_sums) * self.mean

    @staticmethod
    @override
    def compute_characteristic_function(frequency: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
        return 1 / (1 - 1j * frequency * mean)


JUMP_DISTRIBUTIONS: dict[JumpDistributionName, type[JumpDistribution]] = {
    "gaussian": GaussianJumps,
    "exponential": ExponentialJumps,
}
