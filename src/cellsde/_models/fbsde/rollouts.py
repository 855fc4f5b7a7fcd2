"""Algorithm 1 of Zhang et al. 2024: the loss of simulated paths, with both directions in one batch.

Tensors have the axes (steps or snapshots, directions, paths, d), or a suffix of them. Each direction orders the steps
and snapshots as it passes them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.training import TrainingContext
from cellsde._sde.dynamics import Coefficients
from cellsde._sde.growth import GrowthFunction
from cellsde._sde.solver import integrate_euler_maruyama

from .dynamics import FBSDE
from .losses import (
    compute_crowding_loss,
    compute_kinetic_energy,
    compute_likelihood_loss,
    compute_precision_loss,
    compute_recall_loss,
    compute_reference_loss,
    compute_sliced_loss,
    estimate_score,
)
from .settings import FBSDESettings

#: The number of random directions of the sliced Wasserstein distance.
SLICE_COUNT = 32


class SegmentSteps:
    """The Euler steps over `interval_count` consecutive intervals from `first_interval`, in both directions."""

    def __init__(self, dynamics: FBSDE, first_interval: int, interval_count: int) -> None:
        last_snapshot = first_interval + interval_count
        self.reversible, self.snapshot_indices = dynamics.reversible, range(first_interval, last_snapshot + 1)
        steps_per_interval, times = dynamics.steps_per_interval, dynamics.times
        steps = self.stack_directions(
            torch.arange(first_interval * steps_per_interval, last_snapshot * steps_per_interval, device=times.device)
        )
        sign = times.new_tensor([1, -1][: steps.shape[1]])
        interval = steps // steps_per_interval
        fraction = (steps % steps_per_interval + (sign < 0)) / steps_per_interval
        self.contexts = dynamics.build_step_context(interval, fraction, sign.expand_as(fraction)).split_steps()
        # The contexts of the opposite direction at the same times, with the direction axis ordered as the networks are.
        self.opposite_contexts = dynamics.build_step_context(
            interval.flip(1), fraction.flip(1), sign.expand_as(fraction)
        ).split_steps()
        self.dt = times.diff()[interval] / steps_per_interval
        end_times = self.stack_directions(times[[first_interval, last_snapshot]])
        self.grid = torch.cat([end_times[:1], end_times[0] + (sign * self.dt).cumsum(0)])[..., None, None]

    def stack_directions(self, values: Tensor) -> Tensor:
        """Return `values`, which are in forward order, with a direction axis at position 1."""
        return torch.stack([values, values.flip(0)] if self.reversible else [values], 1)

    def simulate_paths(
        self,
        initial_states: Tensor,
        compute_coefficients: Callable[[Tensor, int], Coefficients],
        generator: torch.Generator,
        growth: GrowthFunction | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the states including the initial ones, the drift of each step, and path weights with a sum of 1.

        `compute_coefficients` takes the states and the step index.
        """
        step_indices = iter(range(len(self.dt)))

        def compute_next_coefficients(x: Tensor, t: Tensor, condition: Tensor | None) -> Coefficients:
            return compute_coefficients(x, next(step_indices))

        steps = list(
            integrate_euler_maruyama(compute_next_coefficients, initial_states, self.grid, generator, growth=growth)
        )
        x = torch.stack([initial_states, *(step.x for step in steps)])
        drifts = torch.stack([step.coefficients.drift for step in steps])
        log_weights = torch.stack([torch.zeros_like(initial_states[..., :1]), *(step.log_weight for step in steps)])
        return x, drifts, log_weights[..., 0].softmax(-1)


class RolloutLoss:
    """The terms of Eq. 13 and 15, evaluated on new paths at every call."""

    def __init__(
        self,
        dynamics: FBSDE,
        time_course: NormalizedTimeCourse,
        snapshot_std: Tensor,
        settings: FBSDESettings,
        context: TrainingContext,
    ) -> None:
        self.dynamics, self.time_course, self.settings, self.context = dynamics, time_course, settings, context
        scott_factor = settings.n_paths ** (-1 / (time_course.dimension_count + 4))
        self.bandwidth = (settings.bandwidth or scott_factor) * snapshot_std.clamp(min=1e-3)
        self.segment_length = min(dynamics.interval_count, settings.horizon or dynamics.interval_count)
        self._first_segment = SegmentSteps(dynamics, 0, self.segment_length)

    def compute_terms(self) -> dict[str, Tensor]:
        """Return each weighted term: a time integral or a sum over the snapshots, averaged over the directions."""
        settings, context, stride = self.settings, self.context, self.dynamics.steps_per_interval
        segment = self._sample_segment()
        initial_states = self._sample_snapshots(segment, settings.n_paths)[0]
        observed = self._sample_snapshots(segment, 2 * settings.n_paths)[1:]
        generator_state, corrections = context.generator.get_state(), []

        def compute_coefficients(x: Tensor, step: int) -> Coefficients:
            step_context = segment.contexts[step]
            # The warm start's drift is steep where components separate, so a few paths would dominate the gradient.
            warm_start, correction = self.dynamics.compute_drift_terms(x, step_context, detach_warm_start=True)
            corrections.append(correction / step_context.inverse_relative_duration)
            return warm_start._replace(drift=warm_start.drift + correction)

        x, drifts, weights = segment.simulate_paths(
            initial_states, compute_coefficients, context.generator, self.dynamics.growth
        )
        step_weights, snapshot_weights, simulated = weights[:-1], weights[stride::stride], x[stride::stride]
        distances = torch.cdist(simulated, observed)
        # In high dimensions, contracting the paths reduces their distance to any cells, so Eq. 8 gets less weight.
        distance_weight = min(1, 2 / self.time_course.dimension_count)

        def compute_crowding_term() -> Tensor:
            # Its cost is quadratic in the path count, so it is evaluated at one random step per interval.
            steps = slice(int(context.rng.integers(stride)), len(drifts), stride)
            return compute_crowding_loss(x[steps], step_weights[steps], self.bandwidth) * segment.dt[steps] * stride

        def compute_sliced_term() -> Tensor:
            directions = torch.randn(x.shape[-1], SLICE_COUNT, generator=context.generator, device=context.device)
            return compute_sliced_loss(simulated, snapshot_weights, observed, directions / directions.norm(dim=0))

        def compute_reference_term() -> Tensor:
            references = self._simulate_references(segment, x, step_weights, generator_state)
            return compute_reference_loss(x[1:], step_weights, references) * segment.dt

        terms: dict[str, Callable[[], Tensor]] = {
            "kinetic": lambda: compute_kinetic_energy(drifts, step_weights) * segment.dt,
            "crowding": compute_crowding_term,
            "likelihood": lambda: (
                distance_weight * compute_likelihood_loss(simulated, snapshot_weights, observed, self.bandwidth)
            ),
            "precision": lambda: (
                distance_weight * compute_precision_loss(distances, snapshot_weights, settings.n_neighbors)
            ),
            "recall": lambda: distance_weight * compute_recall_loss(distances, settings.n_neighbors),
            "sliced": compute_sliced_term,
        }
        if self.dynamics.reversible:
            terms["reference"] = compute_reference_term
        if self.dynamics.has_warm_start:
            terms["anchor"] = lambda: compute_kinetic_energy(torch.stack(corrections), step_weights) / stride
        return {
            name: weight * compute_term().sum(0).mean()
            for name, compute_term in terms.items()
            if (weight := getattr(settings, name))
        }

    def _sample_segment(self) -> SegmentSteps:
        """Return the steps of all intervals or, if they exceed `horizon`, of a random segment."""
        if max_start := self.dynamics.interval_count - self.segment_length:
            # Sampling a wider range and clipping it keeps the first and last intervals from being undersampled.
            start = self.context.rng.integers(1 - self.segment_length, self.dynamics.interval_count)
            return SegmentSteps(self.dynamics, int(np.clip(start, 0, max_start)), self.segment_length)
        return self._first_segment

    def _sample_snapshots(self, segment: SegmentSteps, cell_count: int) -> Tensor:
        """Return stratified samples of the segment's snapshots, with shape (snapshots, directions, `cell_count`, d)."""
        samples = [
            self.time_course.sample_stratified_cells(index, cell_count, self.context.rng)
            for index in segment.snapshot_indices
        ]
        return segment.stack_directions(self.context.to_tensor(np.stack(samples)))

    @torch.no_grad()
    def _simulate_references(
        self, segment: SegmentSteps, x: Tensor, weights: Tensor, generator_state: Tensor
    ) -> Tensor:
        """Return paths with the initial states and the noise of `x`, after each step.

        Their drift follows from that of the opposite direction by Nelson's relation.
        """

        def compute_nelson_coefficients(states: Tensor, step: int) -> Coefficients:
            warm_start, correction = self.dynamics.compute_drift_terms(states.flip(0), segment.opposite_contexts[step])
            opposite_drift = (warm_start.drift + correction).flip(0)
            sigma = warm_start.diffusion.expand_as(states).flip(0)
            score = estimate_score(states, x[step], weights[step], self.bandwidth)
            return Coefficients(sigma**2 * score - opposite_drift, sigma)

        generator = torch.Generator(self.context.device).set_state(generator_state)
        return segment.simulate_paths(x[0], compute_nelson_coefficients, generator)[0][1:]
