"""The interface that every model implements, in model units.

A cell follows dX = drift dt + diffusion dW + jump_scale dJ, and its expected descendant count is exp ∫ growth dt.

The coefficients, the velocity and the growth rate are functions of `(x, t, condition)`. The states `x` have shape
(..., n, d), and the times `t` broadcast to (..., n, 1). `condition` encodes each cell's experimental condition, with
shape (..., n, features), or is `None`. It is constant along a path, and a model fitted without conditions ignores it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .growth import GrowthFunction
from .switches import Switches


class Coefficients(NamedTuple):
    """The coefficients of the SDE at a batch of states.

    `diffusion` and `jump_scale` are diagonals that broadcast against the states, or matrices with one more axis.
    """

    drift: Tensor
    diffusion: Tensor
    jump_scale: Tensor | None = None
    #: (..., n, 1) The net growth rate over the step, from a model that computes it together with its drift.
    growth: Tensor | None = None


#: Maps `(x, t, condition)` to the coefficients.
type CoefficientFunction = Callable[[Tensor, Tensor, Tensor | None], Coefficients]


def apply_coefficient(coefficient: Tensor, noise: Tensor, states: Tensor) -> Tensor:
    """Return the product of `coefficient` and `noise`. `coefficient` is a matrix if it has more axes than `states`."""
    return (coefficient * noise.unsqueeze(-2)).sum(-1) if coefficient.ndim > states.ndim else coefficient * noise


def clamp_states(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Return the states `x`, of shape (..., d), clamped to the box between `lower` and `upper`, of shape (d,).

    Where `lower == upper`, the result is constant. `Tensor.clamp` alone has a nonzero gradient on that bound.
    """
    return x.clamp(lower, upper).where(lower < upper, lower)


class JumpProcess(Protocol):
    """The compound Poisson process J."""

    @property
    def rate(self) -> Tensor:
        """The expected number of jumps per unit of time."""

    def sample_jump_sum(self, counts: Tensor, generator: torch.Generator) -> Tensor:
        """Return the sum of `counts` independent jumps, with shape (..., n, d) for `counts` of shape (..., n, 1)."""


class Dynamics(nn.Module, ABC):
    """A stochastic process that can be simulated, analyzed and stored.

    Its outputs depend only on `config`, `state_dict()`, `growth` and `switches`. It is restored as `cls(**config)`
    before the other three are loaded, so every constant in its formulas must be a constructor argument. The drift and
    the velocity must be differentiable with respect to `x`.
    """

    #: Whether `compute_coefficients` supports `backward=True`.
    reversible: bool = False
    #: Whether the coefficients are independent of time, so that the process extrapolates beyond the snapshots.
    autonomous: bool = False

    def __init__(self, **config: Any) -> None:
        super().__init__()
        self.config = config
        #: The net growth rate, or `None` if the cell count is conserved.
        self.growth: GrowthFunction | None = None
        #: Jumps with a state-dependent rate, in addition to `jumps`.
        self.switches: Switches | None = None

    @property
    def jumps(self) -> JumpProcess | None:
        """The constant-rate jump process, or `None`."""
        return None

    @abstractmethod
    def compute_coefficients(
        self, x: Tensor, t: Tensor, condition: Tensor | None = None, *, backward: bool = False
    ) -> Coefficients:
        """Return the coefficients at the forward time `t`. A `backward` drift is per unit of reversed time."""

    @abstractmethod
    def compute_velocity(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """Return the velocity that is reported for cells, with the shape of `x`."""
