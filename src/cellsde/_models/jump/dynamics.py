"""Time-independent dynamics: dX = b(X) dt + σ(X) dW + c(X) dJ (Gao et al., Eq. 3)."""

from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cellsde._numerics.networks import MLP
from cellsde._sde.dynamics import Coefficients, Dynamics, apply_coefficient, clamp_states

from .jump_distributions import JUMP_DISTRIBUTIONS, JumpDistribution, JumpDistributionName
from .signal_directions import NOISE_GAIN, attenuate_noise_directions

#: Factors on the network's input and on its velocity output, so that it learns sharp features in a few hundred updates.
INPUT_GAIN, VELOCITY_GAIN = 4.0, 3.0
#: Radial basis logits are clamped to this distance below their maximum, because subnormal numbers are slow.
MAX_LOGIT_RANGE = 30


def get_learning_rate_multiplier(parameter: Tensor) -> float:
    """Return 10 for a vector `parameter`, and 1 for a matrix or a scalar.

    Thousands of network weights change the output together, whereas a constant coefficient acts alone. The scalar jump
    rate keeps the base rate, because its gradient is noisy and its initial value is accurate.
    """
    return 10.0 if parameter.ndim == 1 else 1.0


class VelocityCoefficients(NamedTuple):
    """The `Coefficients` of a batch of states, with the mean velocity (excluding switches) instead of the drift.

    The velocity is the trained quantity and the drift is derived from it. A change to the jumps therefore alters the
    shape of the simulated distribution but not its mean.
    """

    velocity: Tensor
    diffusion: Tensor
    jump_scale: Tensor | None = None


class AutonomousDynamics(Dynamics):
    """Dynamics whose coefficients are constants plus a state-dependent term that is initialized to zero."""

    autonomous = True
    #: The root mean square of the cells along each axis. Where it is 0, states do not move.
    axis_rms: Tensor

    def __init__(self, *, dimension_count: int, velocity_gain: float, **config: Any) -> None:
        super().__init__(dimension_count=dimension_count, velocity_gain=velocity_gain, **config)
        self.velocity_gain = velocity_gain
        self.intercept = nn.Parameter(torch.zeros(dimension_count))
        self.sigma = nn.Parameter(torch.zeros(dimension_count))
        self.jump_distribution: JumpDistribution | None = None
        self.register_buffer("axis_rms", torch.ones(dimension_count))

    @property
    def jumps(self) -> JumpDistribution | None:
        """The constant-rate jump process, or `None`."""
        return self.jump_distribution

    @abstractmethod
    def compute_velocity_coefficients(self, x: Tensor) -> VelocityCoefficients:
        """Return the mean velocity, σ and c at the states `x`, of shape (..., d)."""

    def subtract_jump_velocity(self, coefficients: VelocityCoefficients) -> Coefficients:
        """Return `coefficients` with the velocity v replaced by the drift b = v − λ c E[ξ]."""
        velocity, diffusion, jump_scale = coefficients
        if self.jumps is None or jump_scale is None:
            return Coefficients(velocity, diffusion, jump_scale)
        jump_velocity = apply_coefficient(jump_scale, self.jumps.rate * self.jumps.mean, velocity)
        return Coefficients(velocity - jump_velocity, diffusion, jump_scale)

    def compute_coefficients(
        self, x: Tensor, t: Tensor, condition: Tensor | None = None, *, backward: bool = False
    ) -> Coefficients:
        """Return b, σ and c at the states `x`, of shape (..., d). They depend on no other argument."""
        return self.subtract_jump_velocity(self.compute_velocity_coefficients(x))

    def compute_velocity(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """Return the mean rate of change b + λ c E[ξ], including switches, with the shape of `x`.

        Gao et al., Eq. 8, is the case in which c is the identity.
        """
        velocity = self.compute_velocity_coefficients(x).velocity
        return velocity if self.switches is None else velocity + self.switches.compute_velocity(x)

    def compute_variance_rates(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the variance per unit of time from diffusion, and that from jumps and switches.

        Both are summed over the axes, so they have shape (...) for `x` of shape (..., d).
        """
        _, diffusion, jump_scale = self.compute_velocity_coefficients(x)
        diffusion_variance = diffusion.square().flatten(x.ndim - 1).sum(-1)
        if self.switches is None:
            switch_variance = torch.zeros_like(diffusion_variance)
        else:
            switch_variance = self.switches.compute_variance_rate(x)
        if self.jumps is None or jump_scale is None:
            return diffusion_variance, switch_variance
        second_moment = self.jumps.rate * (self.jumps.covariance + self.jumps.mean.outer(self.jumps.mean))
        if jump_scale.ndim > x.ndim:
            jump_variance = jump_scale @ second_moment * jump_scale
        else:
            jump_variance = jump_scale.square() * second_moment.diag()
        return diffusion_variance, switch_variance + jump_variance.flatten(x.ndim - 1).sum(-1)


class RadialBasis(nn.Module):
    """Normalized Gaussian radial basis functions, with a velocity and a fraction of the noise variance per center.

    Unlike a network, this field can differ between neighboring populations before the first update.
    """

    centers: Tensor
    bandwidth: Tensor
    noise_fractions: Tensor

    def __init__(self, center_count: int, dimension_count: int) -> None:
        super().__init__()
        self.velocities = nn.Parameter(torch.zeros(center_count, dimension_count))
        self.register_buffer("centers", torch.zeros(center_count, dimension_count))
        self.register_buffer("bandwidth", torch.ones(()))
        self.register_buffer("noise_fractions", torch.ones(center_count, 1))

    def compute_weights(self, x: Tensor) -> Tensor:
        """Return the weight of each center at the states `x`, with shape (..., centers) and rows that sum to 1."""
        scaled_centers = self.centers / self.bandwidth**2
        logits = nn.functional.linear(x, scaled_centers, -(scaled_centers * self.centers).sum(1) / 2)
        return logits.clamp(min=logits.detach().amax(-1, keepdim=True) - MAX_LOGIT_RANGE).softmax(-1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the velocity, shape (..., d), and the fraction of the noise variance, shape (..., 1), at `x`."""
        weights = self.compute_weights(x)
        return weights @ self.velocities, weights @ self.noise_fractions


class JumpDiffusion(AutonomousDynamics):
    """A jump diffusion in which a network corrects the velocity, σ and c.

    Without the network, the velocity is linear terms plus a radial basis, σ is a constant scaled by that basis, and c
    is the identity. Outside `bounds`, a linear restoring force with `restoring_rate` is added.
    """

    identity: Tensor
    bounds: Tensor  #: The lower and the upper limit of the cells along each axis, with shape (2, d).
    signal_axes: Tensor

    def __init__(
        self,
        *,
        dimension_count: int,
        hidden_sizes: list[int],
        jump_distribution_name: JumpDistributionName | None,
        full_matrices: bool,
        signal_axis_count: int,
        center_count: int,
        restoring_rate: float,
        input_gain: float = INPUT_GAIN,
        noise_gain: float = NOISE_GAIN,
        velocity_gain: float = VELOCITY_GAIN,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(
            dimension_count=dimension_count,
            hidden_sizes=hidden_sizes,
            jump_distribution_name=jump_distribution_name,
            full_matrices=full_matrices,
            signal_axis_count=signal_axis_count,
            center_count=center_count,
            restoring_rate=restoring_rate,
            input_gain=input_gain,
            noise_gain=noise_gain,
            velocity_gain=velocity_gain,
        )
        self.input_gain, self.noise_gain, self.restoring_rate = input_gain, noise_gain, restoring_rate
        self.full_matrices = full_matrices
        self.slope = nn.Parameter(torch.zeros(dimension_count))
        if full_matrices:
            self.sigma = nn.Parameter(torch.zeros(dimension_count, dimension_count))
        #: The network's outputs for the velocity, for σ and, with jumps, for c.
        self.output_sizes = [dimension_count, self.sigma.numel()]
        if jump_distribution_name is not None:
            self.jump_distribution = JUMP_DISTRIBUTIONS[jump_distribution_name](dimension_count)
            self.output_sizes.append(self.sigma.numel())
        self.network = MLP([dimension_count, *hidden_sizes, sum(self.output_sizes)], generator)
        self.signal_slopes = nn.Parameter(torch.zeros(signal_axis_count, dimension_count))
        self.radial_basis = RadialBasis(center_count, dimension_count)
        self.register_buffer("signal_axes", torch.zeros(dimension_count, signal_axis_count))
        self.register_buffer("bounds", torch.zeros(2, dimension_count))
        identity = torch.eye(dimension_count) if full_matrices else torch.ones(dimension_count)
        self.register_buffer("identity", identity, persistent=False)

    def compute_velocity_coefficients(self, x: Tensor) -> VelocityCoefficients:
        """Return the mean velocity, σ and c at the states `x`, of shape (..., d).

        More than `axis_rms` outside `bounds`, only the restoring force still depends on the coordinate.
        """
        lower, upper = self.bounds
        excess = x - x.clamp(lower, upper)
        x = clamp_states(x, lower - self.axis_rms, upper + self.axis_rms)
        inputs = self.input_gain * attenuate_noise_directions(x, self.signal_axes, self.noise_gain)
        velocity_correction, *noise_corrections = self.network(inputs).split(self.output_sizes, -1)
        axis_mask = self.axis_rms.sign()
        radial_velocity, noise_fraction = self.radial_basis(x)
        diagonal_velocity = self.intercept.addcmul(x, self.slope).sub(excess, alpha=self.restoring_rate)
        cross_velocity = x @ self.signal_axes @ self.signal_slopes  # Off-diagonal slopes, as in a rotation.
        residual_velocity = (radial_velocity + cross_velocity).addcmul(velocity_correction, self.axis_rms)
        velocity = axis_mask * diagonal_velocity.add(residual_velocity, alpha=self.velocity_gain)
        if self.full_matrices:
            sigma_factor, *jump_scale = (
                axis_mask[:, None] * (self.identity + correction.unflatten(-1, self.sigma.shape) / x.shape[-1] ** 0.5)
                for correction in noise_corrections
            )
            diffusion = sigma_factor @ self.sigma * noise_fraction.sqrt()[..., None]
        else:
            sigma_factor, *jump_scale = (axis_mask.addcmul(correction, axis_mask) for correction in noise_corrections)
            diffusion = (sigma_factor * self.sigma).abs() * noise_fraction.sqrt()
        return VelocityCoefficients(velocity, diffusion, *jump_scale)


class OrnsteinUhlenbeck(AutonomousDynamics):
    """A drift that is affine in the state, and a constant diagonal σ."""

    def __init__(self, *, dimension_count: int, velocity_gain: float = VELOCITY_GAIN) -> None:
        super().__init__(dimension_count=dimension_count, velocity_gain=velocity_gain)
        self.slope = nn.Parameter(torch.zeros(dimension_count, dimension_count))

    def compute_velocity_coefficients(self, x: Tensor) -> VelocityCoefficients:
        """Return the drift and the diagonal of σ, both with the shape of `x`."""
        axis_mask = self.axis_rms.sign()
        velocity = (self.intercept * axis_mask).addcmul(x @ self.slope, self.velocity_gain * self.axis_rms)
        return VelocityCoefficients(velocity, (self.sigma * axis_mask).abs().expand_as(x))
