"""The closed-form coefficients of the warm start, which is a time-dependent Gaussian mixture.

An affine drift transports one Gaussian component. The average of these drifts, weighted by the components'
responsibilities at a state, transports the mixture, forward or backward and at any noise level. The components' noise
and growth are averaged with the same weights.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


def compute_clamped_softmax(logits: Tensor) -> Tensor:
    """Return the softmax over the last axis, with a floor of exp(−40) times the maximum: subnormal floats are slow."""
    return logits.clamp(min=logits.detach().amax(-1, keepdim=True) - 40).softmax(-1)


class IntervalComponents(NamedTuple):
    """The Gaussian components of one interval, at each node of its time grid."""

    log_weights: np.ndarray  #: (nodes, components)
    means: np.ndarray  #: (nodes, components, d)
    variances: np.ndarray  #: (nodes, components, d)


class MixtureMoments(NamedTuple):
    """The moments of the components and of the whole mixture, at one time."""

    log_weight: Tensor  #: (..., components, 1)
    mean: Tensor  #: (..., components, d)
    variance: Tensor  #: (..., components, d)
    center: Tensor  #: (..., 1, d) The mixture's mean.
    std: Tensor  #: (..., 1, d) The mixture's standard deviation.

    @property
    def log_density_matrix(self) -> Tensor:
        """The map from (1, x − center, (x − center)²) to the weighted log densities, as (..., 2d + 1, components)."""
        offset = self.mean - self.center
        constant = self.log_weight - (offset**2 / self.variance + self.variance.log()).sum(-1, keepdim=True) / 2
        return torch.cat([constant, offset / self.variance, -0.5 / self.variance], -1).mT

    def compute_affine_displacement(self, target: MixtureMoments, scale: Tensor) -> Tensor:
        """Return the intercepts at `center` and the slopes of the displacements, as (..., components, 2d).

        Each displacement moves a component to its mean in `target` and multiplies its standard deviation by `scale`.
        """
        return torch.cat([target.mean - self.mean - (scale - 1) * (self.mean - self.center), scale - 1], -1)


def _average_components(values: Tensor, log_density_matrix: Tensor, offset: Tensor) -> Tensor:
    """Return the mean of `values`, of shape (..., components, m), under the responsibilities, as (..., n, m).

    `offset` holds the states minus the mixture's mean, with shape (..., n, d).
    """
    features = torch.cat([torch.ones_like(offset[..., :1]), offset, offset * offset], -1)
    return compute_clamped_softmax(features @ log_density_matrix) @ values


class MixtureStep(NamedTuple):
    """One Euler step of the mixture."""

    center: Tensor
    std: Tensor
    log_density_matrix: Tensor
    #: (..., components, 5d + 1) The polynomial coefficients, in the offset from `center`, of each component's drift and
    #: of its mean squared displacement divided by `dt`; then the ratio of its earlier weight to its later weight.
    component_table: Tensor
    dt: Tensor
    dispersion_dt: Tensor  #: `dt` if the variance between the components' drifts is added to the noise, otherwise 0.

    def compute_coefficients(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the drift and σ, with the shape (..., n, d) of `x`, and the growth rate, with shape (..., n, 1)."""
        offset = x - self.center
        averages = _average_components(self.component_table, self.log_density_matrix, offset)
        intercept, slope, constant, linear, quadratic, weight_ratio = averages.split(x.shape[-1], -1)
        drift = intercept.addcmul(slope, offset)
        mean_square = constant.addcmul(linear.addcmul(quadratic, offset), offset)
        variance = mean_square - drift**2 * self.dispersion_dt
        # `relu`, unlike `clamp`, masks the infinite derivative of the square root at a variance of exactly 0.
        return drift, variance.relu().sqrt(), -weight_ratio.log() / self.dt

    def compute_growth_rate(self, x: Tensor) -> Tensor:
        """Return only the growth rate, with shape (..., n, 1)."""
        weight_ratio = _average_components(self.component_table[..., -1:], self.log_density_matrix, x - self.center)
        return -weight_ratio.log() / self.dt


class InterpolatedMixture(nn.Module):
    """The `IntervalComponents` of all intervals, concatenated along the component axis. Initially standard normal.

    A time is given as an `interval` index and a fraction of that interval. The noise of a step contributes at most
    `max_noise_fraction` of a component's variance.
    """

    log_weights: Tensor
    means: Tensor
    variances: Tensor
    _component_counts: Tensor

    def __init__(
        self,
        component_counts: list[int],
        steps_per_interval: int,
        dimension_count: int,
        max_noise_fraction: float,
        matches_variance: bool,
    ) -> None:
        super().__init__()
        self.steps_per_interval, self.max_noise_fraction = steps_per_interval, max_noise_fraction
        self.matches_variance = matches_variance
        shape = steps_per_interval + 1, sum(component_counts)
        self.register_buffer("log_weights", torch.zeros(shape))
        self.register_buffer("means", torch.zeros(*shape, dimension_count))
        self.register_buffer("variances", torch.ones(*shape, dimension_count))
        self.register_buffer("_component_counts", torch.tensor(component_counts), persistent=False)

    def set_components(self, intervals: list[IntervalComponents]) -> None:
        """Copy the components of all `intervals` into the buffers."""
        for name, arrays in zip(IntervalComponents._fields, zip(*intervals, strict=True), strict=True):
            self.get_buffer(name).copy_(torch.from_numpy(np.concatenate(arrays, axis=1)))

    def build_step(self, interval: Tensor, start: Tensor, end: Tensor, dt: Tensor, sigma: Tensor) -> MixtureStep:
        """Return the step of duration `dt` and noise `sigma` from the fraction `start` of `interval` to `end`.

        `interval`, `start`, `end` and `dt` have the same shape, which is the result's batch shape. The step is exact
        for each component, so a coarse grid adds little error.
        """
        source, target = self.interpolate_moments(interval, start), self.interpolate_moments(interval, end)
        dt = dt[..., None, None]
        noise_variance = torch.minimum(sigma**2 * dt, self.max_noise_fraction * target.variance)
        scale = ((target.variance - noise_variance) / source.variance).sqrt()
        is_forward = (end > start)[..., None, None]
        earlier_log_weight = source.log_weight.where(is_forward, target.log_weight)
        later_log_weight = target.log_weight.where(is_forward, source.log_weight)
        intercept, slope = (source.compute_affine_displacement(target, scale) / dt).chunk(2, -1)
        # Where components separate, averaging their drifts loses variance. Additional noise restores it.
        dispersion_dt = dt * self.matches_variance
        mean_square = (
            noise_variance / dt + dispersion_dt * intercept**2,
            dispersion_dt * 2 * intercept * slope,
            dispersion_dt * slope**2,
        )
        table = torch.cat([intercept, slope, *mean_square, (earlier_log_weight - later_log_weight).exp()], -1)
        # A path represents its descendants, so the responsibilities use the components' weights at the later time.
        log_density_matrix = source._replace(log_weight=later_log_weight).log_density_matrix
        return MixtureStep(source.center, source.std, log_density_matrix, table, dt, dispersion_dt)

    def compute_displacement(self, x: Tensor, interval: Tensor, start: Tensor, end: Tensor) -> Tensor:
        """Return the displacement of `x` from the fraction `start` of `interval` to `end` at σ = 0, where v = −u."""
        source, target = self.interpolate_moments(interval, start), self.interpolate_moments(interval, end)
        affine = source.compute_affine_displacement(target, (target.variance / source.variance).sqrt())
        offset = x - source.center
        intercept, slope = _average_components(affine, source.log_density_matrix, offset).chunk(2, -1)
        return intercept.addcmul(slope, offset)

    def interpolate_moments(self, interval: Tensor, fraction: Tensor) -> MixtureMoments:
        """Return the moments at `fraction` of `interval`. Intervals with fewer components get zero-weight padding."""
        counts = self._component_counts[interval][..., None]
        stops = self._component_counts.cumsum(0)[interval][..., None]
        ranks = torch.arange(int(counts.max()), device=counts.device)
        columns = torch.minimum(stops - counts + ranks, stops - 1)
        node = (fraction * self.steps_per_interval).long().clamp(0, self.steps_per_interval - 1)[..., None]
        step_fraction = (fraction[..., None] * self.steps_per_interval - node)[..., None]

        def get_adjacent_nodes(table: Tensor) -> tuple[Tensor, Tensor]:
            return table[node, columns], table[node + 1, columns]

        log_weight = torch.lerp(*get_adjacent_nodes(self.log_weights[..., None]), step_fraction)
        log_weight = log_weight.masked_fill((ranks >= counts)[..., None], -1e30)
        mean = torch.lerp(*get_adjacent_nodes(self.means), step_fraction)
        earlier_variance, later_variance = get_adjacent_nodes(self.variances)
        variance = torch.lerp(earlier_variance.sqrt(), later_variance.sqrt(), step_fraction) ** 2
        weights = log_weight.mT.softmax(-1)
        center = weights @ mean
        std = (weights @ (variance + (mean - center) ** 2)).sqrt().clamp(min=1e-4)
        return MixtureMoments(log_weight, mean, variance, center, std)
