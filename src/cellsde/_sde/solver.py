"""The Euler–Maruyama solver, for training and for simulation."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .dynamics import CoefficientFunction, Coefficients, JumpProcess, apply_coefficient
from .growth import GrowthFunction, integrate_growth_rate
from .switches import Switches

#: Maps the states before and after a step to the states that replace the latter.
type StepHook = Callable[[Tensor, Tensor], Tensor]


class SolverStep(NamedTuple):
    """The paths after one step."""

    x: Tensor
    log_weight: Tensor  #: (..., n, 1) The integral of the growth rate since the start.
    jump_count: Tensor  #: (..., n, 1) The jumps and switches since the start.
    coefficients: Coefficients  #: The coefficients that this step used.


def integrate_euler_maruyama(
    compute_coefficients: CoefficientFunction,
    x: Tensor,
    grid: Tensor,
    generator: torch.Generator,
    *,
    condition: Tensor | None = None,
    jumps: JumpProcess | None = None,
    switches: Switches | None = None,
    growth: GrowthFunction | None = None,
    hook: StepHook | None = None,
) -> Iterator[SolverStep]:
    """Yield the paths from `x`, of shape (..., n, d), after each step of `grid`, of shape (steps + 1, ..., n or 1, 1).

    The scheme has weak order 1 and strong order 1/2. Each path may have its own grid: it runs backward where its times
    decrease, and is constant where they repeat. `condition`, of shape (..., n, features), is passed to
    `compute_coefficients` and `growth`. The noise depends only on `generator` and the shapes, so two runs from one seed
    differ only through their coefficients and hooks.
    """
    signed_dts = grid.diff(dim=0)
    log_weight = jump_count = torch.zeros_like(x[..., :1])
    for t, signed_dt, dt, sqrt_dt in zip(grid, signed_dts, signed_dts.abs(), signed_dts.abs().sqrt(), strict=False):
        coefficients = compute_coefficients(x, t, condition)
        noise = torch.randn(x.shape, generator=generator, device=x.device, dtype=x.dtype)
        next_x = torch.addcmul(x, coefficients.drift, dt) + apply_coefficient(
            coefficients.diffusion, noise * sqrt_dt, x
        )
        if jumps is not None and coefficients.jump_scale is not None:
            # The counts are Poisson, not Bernoulli, because a step can contain several jumps.
            counts = torch.poisson((jumps.rate.detach() * dt).expand_as(jump_count), generator)
            next_x = next_x + apply_coefficient(coefficients.jump_scale, jumps.sample_jump_sum(counts, generator), x)
            jump_count = jump_count + counts
        if switches is not None:
            counts, displacement = switches.sample_switches(x, dt, generator)
            next_x, jump_count = next_x + displacement, jump_count + counts
        if growth is not None:
            log_weight = log_weight + (
                integrate_growth_rate(growth, x, next_x, t, signed_dt, condition)
                if coefficients.growth is None
                else coefficients.growth * signed_dt
            )
        x = next_x if hook is None else hook(x, next_x)
        yield SolverStep(x, log_weight, jump_count, coefficients)
