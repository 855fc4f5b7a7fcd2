"""The forward and the backward drift of the FBSDE."""

from collections.abc import Callable
from typing import Literal, NamedTuple, override

import torch
from torch import Tensor, nn

from cellsde._numerics.networks import MLP
from cellsde._sde.dynamics import Coefficients, Dynamics, clamp_states

from .mixture import InterpolatedMixture, MixtureStep

#: The standard deviation of the wave vectors times d. It falls with d, where fine structure is mostly sampling noise.
WAVE_FREQUENCY = 10.0


class StepContext(NamedTuple):
    """The inputs of a drift that depend only on the time and the direction."""

    warm_start: MixtureStep
    time_features: Tensor
    sign: Tensor  #: 1 forward, −1 backward.
    inverse_relative_duration: Tensor  #: The mean duration of the intervals divided by that of this one.

    def split_steps(self) -> list[StepContext]:
        """Return one context per index of the first axis."""
        mixture_steps = (MixtureStep(*fields) for fields in zip(*self.warm_start, strict=True))
        rows = zip(mixture_steps, self.time_features, self.sign, self.inverse_relative_duration, strict=True)
        return [StepContext(*fields) for fields in rows]


class FBSDE(Dynamics):
    """dX = v(X, t) dt + σ dW forward, and dY = u(Y, s) ds + σ dW backward.

    Each drift is the warm start's plus a network's correction. The network outputs a current velocity w and an osmotic
    velocity s, and adds s + w to v and s − w to u, so that Nelson's relation involves only s. Because s is of order σ²,
    it needs smaller updates and is multiplied by `osmotic_gain`. The inputs include `wave_count` random Fourier
    features of the state, which resolve narrow branches in few dimensions, and `harmonic_count` harmonics of the time.

    The warm start is a mixture with `component_counts` Gaussians in each interval. With `has_component_growth` it also
    defines the growth rate. It reduces σ where the noise of a step would exceed `max_noise_fraction` of a component's
    variance. With `matches_variance` it increases σ where components separate.

    The velocity is averaged over `velocity_window` times the mean interval duration on either side of its time. Times
    are rounded to `ticks_per_step` ticks per step, which bounds the number of distinct times in a batch.
    """

    times: Tensor
    sigma: Tensor
    output_scale: Tensor
    bounds: Tensor
    wave_vectors: Tensor
    time_frequencies: Tensor

    def __init__(
        self,
        *,
        dimension_count: int,
        steps_per_interval: int,
        component_counts: list[int],
        has_warm_start: bool,
        has_component_growth: bool,
        hidden_sizes: list[int],
        activation: Literal["silu", "relu"],
        is_network_shared: bool,
        reversible: bool,
        max_noise_fraction: float = 0.7,
        matches_variance: bool = True,
        wave_count: int = 16,
        harmonic_count: int = 4,
        osmotic_gain: float = 0.3,
        velocity_window: float = 0.25,
        ticks_per_step: int = 16,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(
            dimension_count=dimension_count,
            steps_per_interval=steps_per_interval,
            component_counts=component_counts,
            has_warm_start=has_warm_start,
            has_component_growth=has_component_growth,
            hidden_sizes=hidden_sizes,
            activation=activation,
            is_network_shared=is_network_shared,
            reversible=reversible,
            max_noise_fraction=max_noise_fraction,
            matches_variance=matches_variance,
            wave_count=wave_count,
            harmonic_count=harmonic_count,
            osmotic_gain=osmotic_gain,
            velocity_window=velocity_window,
            ticks_per_step=ticks_per_step,
        )
        self.interval_count, self.steps_per_interval = len(component_counts), steps_per_interval
        self.osmotic_gain, self.velocity_window, self.ticks_per_step = osmotic_gain, velocity_window, ticks_per_step
        self.has_warm_start, self.has_component_growth = has_warm_start, has_component_growth
        self.reversible, self.is_network_shared = reversible, is_network_shared or not reversible
        self.mixture = InterpolatedMixture(
            component_counts, steps_per_interval, dimension_count, max_noise_fraction, matches_variance
        )
        if has_component_growth:
            self.growth = self._compute_growth_rate
        self.network = MLP(
            [dimension_count + 2 * wave_count + 2 * harmonic_count + 1, *hidden_sizes, 2 * dimension_count],
            generator,
            ensemble_size=None if self.is_network_shared else 2,
            activation=getattr(nn.functional, activation),
        )
        wave_vectors = torch.zeros(dimension_count, wave_count)
        if generator is not None:
            wave_vectors.normal_(0, WAVE_FREQUENCY / dimension_count, generator=generator)
        for name, value in {
            "times": torch.linspace(0, 1, self.interval_count + 1),
            "sigma": torch.zeros(dimension_count),
            "output_scale": torch.ones(dimension_count),  # 0 on a constant axis.
            "bounds": torch.zeros(2, dimension_count),
            "wave_vectors": wave_vectors,
            "time_frequencies": torch.pi * min(self.interval_count + 1, 8) ** torch.linspace(0, 1, harmonic_count),
        }.items():
            self.register_buffer(name, value)

    def build_step_context(self, interval: Tensor, fraction: Tensor, sign: Tensor) -> StepContext:
        """Return the context of a step from `fraction` of `interval` in the direction `sign`. All have one shape."""
        duration, step = self.times.diff()[interval], 1 / self.steps_per_interval
        # The drift of the last step applies up to the end of the interval.
        fraction = torch.where(sign > 0, fraction.clamp(max=1 - step), fraction.clamp(min=step))
        warm_start = self.mixture.build_step(
            interval, fraction, fraction + sign * step, step * duration, self.sigma * self.has_warm_start
        )
        uniform_time = ((interval + fraction) / self.interval_count)[..., None, None]
        phases = uniform_time * self.time_frequencies
        time_features = torch.cat([4 * uniform_time - 2, phases.sin(), phases.cos()], -1)
        # With this factor, a network output corresponds to the same displacement in every interval.
        inverse_relative_duration = 1 / (self.interval_count * duration[..., None, None])
        return StepContext(warm_start, time_features, sign[..., None, None], inverse_relative_duration)

    def compute_drift_terms(
        self, x: Tensor, context: StepContext, member: int | None = None, *, detach_warm_start: bool = False
    ) -> tuple[Coefficients, Tensor]:
        """Return the warm start's coefficients and the network's drift correction at `x`, of shape (..., n, d).

        With a network per direction, `member` selects one; if it is `None`, the first axis of `x` is the direction.
        With `detach_warm_start`, no gradient reaches `x` through the warm start's coefficients.
        """
        x = clamp_states(x, *self.bounds)
        drift, diffusion, growth = context.warm_start.compute_coefficients(x.detach() if detach_warm_start else x)
        warm_start = Coefficients(
            drift,
            diffusion if self.has_warm_start else self.sigma,
            growth=growth if self.has_component_growth else None,
        )
        return warm_start, self._compute_correction(x, context, member)

    @override
    def compute_coefficients(
        self, x: Tensor, t: Tensor, condition: Tensor | None = None, *, backward: bool = False
    ) -> Coefficients:
        """Return v, or u if `backward`, with σ and the growth rate."""

        def concatenate_coefficients(x: Tensor, tick: int) -> Tensor:
            context = self.build_step_context(*self._locate_tick(tick, backward))
            warm_start, correction = self.compute_drift_terms(x, context, int(backward))
            growth = torch.zeros_like(x[:, :1]) if warm_start.growth is None else warm_start.growth
            return torch.cat([warm_start.drift + correction, warm_start.diffusion.expand_as(x), growth], -1)

        values = self._evaluate_by_tick(concatenate_coefficients, x, t)
        drift, diffusion, growth = values.split([x.shape[-1], x.shape[-1], 1], -1)
        return Coefficients(drift, diffusion, growth=growth if self.has_component_growth else None)

    @override
    def compute_velocity(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """Return (v − u) / 2, with the warm start's term averaged over `velocity_window`, or v if not `reversible`.

        The forward drift contains ½σ²∇log ρ, which creates spurious sinks, and both drifts may be discontinuous at a
        snapshot.
        """
        if not self.reversible:
            return self.compute_coefficients(x, t, condition).drift

        def average_velocity(x: Tensor, tick: int) -> Tensor:
            displacement = total_duration = total_fraction = x.new_zeros(())
            for backward in (False, True):
                interval, start, sign = self._locate_tick(tick, backward)
                duration = self.times.diff()[interval]
                end = (start + sign * self.velocity_window / (self.interval_count * duration)).clamp(0, 1)
                if fraction := (end - start).abs():
                    displacement = displacement + sign * self.mixture.compute_displacement(x, interval, start, end)
                    total_duration, total_fraction = total_duration + fraction * duration, total_fraction + fraction
            context = self.build_step_context(*self._locate_tick(tick, backward=False))
            correction = self._compute_current_velocity(x, context) * total_fraction / self.interval_count
            return (displacement + correction) / total_duration

        return self._evaluate_by_tick(average_velocity, clamp_states(x, *self.bounds), t)

    def _compute_growth_rate(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        def evaluate_rate(x: Tensor, tick: int) -> Tensor:
            return self.build_step_context(*self._locate_tick(tick, backward=False)).warm_start.compute_growth_rate(x)

        return self._evaluate_by_tick(evaluate_rate, clamp_states(x, *self.bounds), t)

    def _compute_correction(self, x: Tensor, context: StepContext, member: int | None) -> Tensor:
        """Return the network's term of the drift in the direction of `context`, with the shape of `x`."""
        outputs = self.network(self._build_features(x, context), None if self.is_network_shared else member)
        current, osmotic = outputs.chunk(2, -1)
        scale = self.output_scale * context.inverse_relative_duration
        return (context.sign * current).add(osmotic, alpha=self.osmotic_gain) * scale

    def _compute_current_velocity(self, x: Tensor, context: StepContext) -> Tensor:
        """Return the network's term of (v − u) / 2 for an interval of the mean duration, with the shape of `x`."""
        if self.is_network_shared:
            return self.network(self._build_features(x, context), None).chunk(2, -1)[0] * self.output_scale
        forward = self._compute_correction(x, context, 0)
        backward = self._compute_correction(x, context._replace(sign=-context.sign), 1)
        return (forward - backward) / (2 * context.inverse_relative_duration)

    def _build_features(self, x: Tensor, context: StepContext) -> Tensor:
        """Return the network's inputs: the standardized state, its Fourier features, and the time features."""
        standardized, phases = (x - context.warm_start.center) / context.warm_start.std, x @ self.wave_vectors
        time_features = context.time_features.expand(*x.shape[:-1], -1)
        return torch.cat([standardized, phases.sin(), phases.cos(), time_features], -1)

    def _locate_tick(self, tick: int, backward: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Return the interval of a step from `tick`, the fraction of that interval at `tick`, and the step's sign."""
        ticks_per_interval = self.ticks_per_step * self.steps_per_interval
        index = min(max((tick - backward) // ticks_per_interval, 0), self.interval_count - 1)
        interval, fraction, sign = self.times.new_tensor(
            [index, tick / ticks_per_interval - index, -1 if backward else 1]
        )
        return interval.long(), fraction, sign

    def _evaluate_by_tick(self, function: Callable[[Tensor, int], Tensor], x: Tensor, t: Tensor) -> Tensor:
        """Return `function(states, tick)` for all of `x`, as (..., n, outputs), with one call per distinct tick."""
        interval = torch.bucketize(t.contiguous(), self.times[1:-1], right=True)
        position = interval + ((t - self.times[interval]) / self.times.diff()[interval]).clamp(0, 1)
        ticks = (position * self.ticks_per_step * self.steps_per_interval).round().long()
        ticks, order = ticks.expand(*x.shape[:-1], 1).flatten().sort(stable=True)
        distinct_ticks, counts = (values.tolist() for values in ticks.unique_consecutive(return_counts=True))
        states = x.flatten(end_dim=-2)
        if len(distinct_ticks) == 1:
            return function(states, distinct_ticks[0]).view(*x.shape[:-1], -1)
        groups = states[order].split(counts)
        outputs = [function(group, tick) for group, tick in zip(groups, distinct_ticks, strict=True)]
        return torch.cat(outputs)[order.argsort()].view(*x.shape[:-1], -1)
