"""The loss: transport distances from each snapshot's simulated descendants to a later snapshot, and penalties."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsde._numerics.neighbors import select_landmarks
from cellsde._numerics.sampling import sample_indices, sample_systematic
from cellsde._numerics.search import BruteForceSearch
from cellsde._numerics.sliced_wasserstein import SlicedTransport
from cellsde._numerics.training import TrainingContext
from cellsde._numerics.transport import compute_cost_matrix, solve_transport

from .dynamics import AutonomousDynamics
from .initialization import Initialization
from .jump_distributions import JumpDistribution
from .rollouts import Rollout, simulate_segments
from .segments import Segment, Segmentation
from .settings import TransportSettings
from .signal_directions import normalize_directions, sample_signal_directions

#: The maximum number of segments in one update.
SEGMENTS_PER_UPDATE = 4
#: The number of precomputed random directions, and the numbers of those and of coordinate axes that one update uses.
DIRECTION_COUNT, DIRECTIONS_PER_UPDATE, AXES_PER_UPDATE = 256, 24, 16
#: The maximum number of cells from which a snapshot's quantiles are estimated.
QUANTILE_CELL_COUNT = 4096
#: The maximum number of cells on each side of an exact transport plan, and the weight of its W1 beside the sliced W1.
EXACT_CELL_COUNT, EXACT_W1_WEIGHT = 128, 2.0
#: The number of landmarks for a snapshot's support, and the quantile of their spacing below which no penalty applies.
SUPPORT_CELL_COUNT, SPACING_QUANTILE = 1000, 0.98
#: The support penalty reaches its full weight after this fraction of `n_updates`.
SUPPORT_RAMP_FRACTION = 0.6
#: The number of states at which one update evaluates the anchor penalty.
ANCHOR_BATCH_SIZE = 256
#: The weights of the change in velocity and in diffusion within the anchor penalty.
VELOCITY_ANCHOR_WEIGHT, DIFFUSION_ANCHOR_WEIGHT = 3.0, 0.5
#: With stationary noise, the anchor penalty has its full weight from this stationarity, and falls cubically below it.
FULL_ANCHOR_STATIONARITY = 0.4
#: The number of paths per segment on which the parsimony penalty is evaluated.
PARSIMONY_PATH_COUNT = 8


class TransportDistance(NamedTuple):
    """A distance from weighted paths to observed cells."""

    value: Tensor  #: A scalar.
    potential: Tensor  #: The dual potential, or marginal cost of mass, at each path. Shape (..., n).
    weights: Tensor  #: The weights of the paths, with shape (..., n).

    def add_rate_gradient(self, jump_counts: Tensor, jump_distribution: JumpDistribution | None) -> Tensor:
        """Return `value`, with the gradient in log λ that autograd cannot propagate through the sampled `jump_counts`.

        This is the score-function estimator: the covariance of `potential` and `jump_counts` within each segment.
        """
        if jump_distribution is None:
            return self.value
        mean_potential = (self.weights * self.potential).sum(-1, keepdim=True)
        covariance = (self.weights * (self.potential - mean_potential) * jump_counts).sum(-1).mean().detach()
        zero_with_unit_gradient = jump_distribution.log_rate - jump_distribution.log_rate.detach()
        return self.value + covariance * zero_with_unit_gradient


def compute_differentiable_w1(
    x: Tensor, x_weights: Tensor, y: Tensor, y_weights: Tensor | None = None
) -> TransportDistance:
    """Return the exact W1 distance between `x`, of shape (n, d), and `y`, of shape (m, d) (Gao et al., Eq. 1).

    `y_weights` defaults to uniform. The plan is optimal, so the gradient at a fixed plan is the gradient of W1.
    """
    costs = compute_cost_matrix(x.detach().cpu().numpy(), y.detach().cpu().numpy(), squared=False)
    plan = solve_transport(costs, x_weights.cpu().numpy(), None if y_weights is None else y_weights.cpu().numpy())
    distances = (x[plan.source] - y[plan.target]).norm(dim=-1)
    return TransportDistance(distances @ x.new_tensor(plan.mass), x.new_tensor(plan.potential), x_weights)


class SlicedW1Loss:
    """W1 along coordinate axes and random directions, from `path_count` paths to precomputed snapshot quantiles."""

    def __init__(self, segmentation: Segmentation, path_count: int, context: TrainingContext) -> None:
        time_course, rng = segmentation.time_course, context.rng
        signal_directions = sample_signal_directions(segmentation.sample_segment_cells(rng), DIRECTION_COUNT // 2, rng)
        uniform_directions = normalize_directions(rng.normal(size=signal_directions.shape))
        coordinate_axes = np.eye(time_course.dimension_count, dtype=np.float32)
        directions = np.vstack([signal_directions, uniform_directions, coordinate_axes])
        levels, quantiles = (np.arange(path_count) + 0.5) / path_count, []
        for cells, weights in zip(time_course.cells, time_course.weights, strict=True):
            cell_count = min(QUANTILE_CELL_COUNT, 4 * len(cells))
            projections = np.sort(directions @ cells[sample_systematic(weights, cell_count, rng)].T)
            quantiles.append(projections[:, (levels * cell_count).astype(int)])
        self.directions, self.quantiles = context.to_tensor(directions), context.to_tensor(np.stack(quantiles))

    def __call__(
        self, x: Tensor, weights: Tensor, segments: list[Segment], rng: np.random.Generator
    ) -> TransportDistance:
        """Return the mean sliced W1 from `x`, of shape (segments, n, d), to the targets of `segments`.

        It is multiplied by √d, which is the scale of W1 in d dimensions.
        """
        dimension_count = x.shape[-1]
        direction_rows = rng.integers(DIRECTION_COUNT, size=DIRECTIONS_PER_UPDATE)
        axis_rows = DIRECTION_COUNT + rng.permutation(dimension_count)[:AXES_PER_UPDATE]
        rows = np.concatenate([direction_rows, axis_rows])
        targets = np.array([[segment.target] for segment in segments])
        sliced = SlicedTransport.from_projections(self.directions[rows] @ x.mT, weights, self.quantiles[targets, rows])
        scale = dimension_count**0.5
        return TransportDistance(scale * sliced.compute_distance().mean(), scale * sliced.compute_potential(), weights)


class SupportPenalty:
    """The distance from each path to the nearest landmark of its target snapshot, in excess of the landmarks' spacing.

    Paths in the gaps between populations have too little mass to affect a Wasserstein distance much.
    """

    def __init__(self, segmentation: Segmentation, context: TrainingContext) -> None:
        self.searches, self.landmarks, self.spacings = {}, {}, {}
        for index in {segment.target for segment in segmentation.segments}:
            cells = segmentation.time_course.cells[index]
            rows = select_landmarks(cells, SUPPORT_CELL_COUNT, np.arange(len(cells)))
            landmarks = self.landmarks[index] = context.to_tensor(np.unique(cells[rows], axis=0))
            search = self.searches[index] = BruteForceSearch(landmarks)
            distances, _ = search(landmarks, min(2, len(landmarks)))
            self.spacings[index] = distances[:, -1].quantile(SPACING_QUANTILE)

    def __call__(self, x: Tensor, weights: Tensor, segments: list[Segment]) -> Tensor:
        """Return the weighted mean excess distance of `x`, of shape (segments, n, d), as a scalar."""
        nearest_landmarks = []
        for segment, endpoints in zip(segments, x, strict=True):
            _, rows = self.searches[segment.target](endpoints.detach().nan_to_num(), 1)
            nearest_landmarks.append(self.landmarks[segment.target][rows[:, 0]])
        spacings = torch.stack([self.spacings[segment.target] for segment in segments])[:, None]
        return (weights * ((x - torch.stack(nearest_landmarks)).norm(dim=-1) - spacings).relu()).sum(-1).mean()


class TransportLoss:
    """The distances to the snapshots, and penalties on what the snapshots do not identify.

    Each segment is simulated twice: from observed cells, and from the endpoints of earlier paths, so that errors do not
    accumulate over the time course. The two are scored separately, because their errors could cancel in a mixture.

    The anchor penalty compares `dynamics` with its values at construction, at `anchor_states` of shape (n, d).
    """

    def __init__(
        self,
        dynamics: AutonomousDynamics,
        settings: TransportSettings,
        context: TrainingContext,
        initialization: Initialization,
        anchor_states: Tensor,
    ) -> None:
        self.dynamics, self.settings, self.context = dynamics, settings, context
        self.segmentation = initialization.segmentation
        #: Whether `intensity` requires jumps that the initialization did not detect.
        self.has_forced_jumps = dynamics.jumps is not None and initialization.noise.jump_distribution is None
        # The snapshots do not identify the velocity that balances stationary noise, so only the anchor preserves it.
        anchor_factor = 0.0
        if initialization.stationary_noise_variance.any():
            anchor_factor = min(1, initialization.stationarity / FULL_ANCHOR_STATIONARITY) ** 3
        self.velocity_anchor_weight = VELOCITY_ANCHOR_WEIGHT * anchor_factor
        self.diffusion_anchor_weight = DIFFUSION_ANCHOR_WEIGHT * (anchor_factor or 1)
        simulation_count = 2 * min(SEGMENTS_PER_UPDATE, len(self.segmentation.segments))
        self.path_count = settings.n_paths // simulation_count
        self.sliced_w1 = SlicedW1Loss(self.segmentation, self.path_count, context)
        is_periodic = settings.period is not None
        has_support_penalty = settings.support and not is_periodic
        self.support_penalty = SupportPenalty(self.segmentation, context) if has_support_penalty else None
        self.bending_weight = 0 if is_periodic else settings.bending
        self.anchor_states = anchor_states
        with torch.no_grad():
            self.anchor_coefficients = dynamics.compute_velocity_coefficients(anchor_states)
        #: By target snapshot index, the endpoints and the weights of the most recent paths.
        self.endpoint_cache: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def compute_terms(self, update_index: int) -> dict[str, Tensor]:
        """Simulate a sample of the segments, and return the weighted scalar loss terms by name."""
        settings = self.settings
        segments = self.segmentation.sample_segments(SEGMENTS_PER_UPDATE, self.context.rng)
        rollout = self._simulate_twice(segments)
        self._cache_endpoints(rollout, segments)

        sliced_distance = self.sliced_w1(rollout.x, rollout.weights, 2 * segments, self.context.rng)
        terms = {
            "sliced W1": sliced_distance.add_rate_gradient(rollout.jump_counts, self.dynamics.jumps),
            "W1": EXACT_W1_WEIGHT * self._compute_debiased_w1(rollout, segments),
        }
        if self.support_penalty is not None:
            # At full weight from the first update, this penalty would trap paths next to a snapshot's outliers.
            weight = settings.support * min(1, (update_index / settings.n_updates / SUPPORT_RAMP_FRACTION) ** 2)
            terms["support"] = weight * self.support_penalty(rollout.x, rollout.weights, 2 * segments)
        if self.bending_weight:
            terms["bending"] = self.bending_weight * _compute_bending_penalty(rollout)
        if settings.parsimony and self.has_forced_jumps:
            terms["parsimony"] = settings.parsimony * self._compute_parsimony_penalty(rollout)
        if settings.anchor:
            terms["anchor"] = settings.anchor * self._compute_anchor_penalty()
        return terms

    def _simulate_twice(self, segments: list[Segment]) -> Rollout:
        """Return one rollout of `2 * segments`: first from observed cells, then from cached endpoints."""
        observed_states = [
            self.segmentation.sample_snapshot(segment.source, self.path_count, self.context.rng) for segment in segments
        ]
        cached_states = [self._sample_cached_endpoints(segment.source) for segment in segments]
        time_ranges = np.array(2 * [self.segmentation.get_time_range(segment) for segment in segments])
        states = np.stack(observed_states + cached_states)
        return simulate_segments(self.dynamics, states, time_ranges, self.settings.steps_per_interval, self.context)

    def _cache_endpoints(self, rollout: Rollout, segments: list[Segment]) -> None:
        """Store the pooled endpoints and weights of both simulations under each segment's target."""
        endpoints, weights = (
            np.hstack(np.split(values.detach().cpu().numpy(), 2)) for values in (rollout.x, rollout.weights)
        )
        for index, segment in enumerate(segments):
            self.endpoint_cache[segment.target] = endpoints[index], weights[index]

    def _sample_cached_endpoints(self, snapshot_index: int) -> np.ndarray:
        """Return cached endpoints at a snapshot, or its observed cells if there are none, with shape (paths, d)."""
        if snapshot_index not in self.endpoint_cache:
            return self.segmentation.sample_snapshot(snapshot_index, self.path_count, self.context.rng)
        endpoints, weights = self.endpoint_cache[snapshot_index]
        return endpoints[sample_indices(weights, self.path_count, self.context.rng)]

    def _compute_debiased_w1(self, rollout: Rollout, segments: list[Segment]) -> Tensor:
        """Return W1(x, y) − ½ W1(x, x′) for the first segment, with simulations x and x′ and observed cells y.

        In high dimensions, the minibatch W1(x, y) alone is minimized by a collapsed distribution.
        """
        jumps, cell_count = self.dynamics.jumps, min(EXACT_CELL_COUNT, self.path_count)
        simulation_indices = [0, len(segments)]
        x, second_x = rollout.x[simulation_indices, :cell_count]
        weights, second_weights = rollout.log_weight[simulation_indices, :cell_count].softmax(-1)
        jump_counts = rollout.jump_counts[0, :cell_count]
        y = self.context.to_tensor(self.segmentation.sample_snapshot(segments[0].target, cell_count, self.context.rng))
        data_term = compute_differentiable_w1(x, weights, y).add_rate_gradient(jump_counts, jumps)
        self_distance = compute_differentiable_w1(x, weights, second_x.detach(), second_weights)
        self_term = self_distance.add_rate_gradient(jump_counts, jumps)
        # The gradients through x and x′ are equal in expectation, so the first is doubled and the second omitted.
        return data_term - self_term + self_term.detach() / 2

    def _compute_parsimony_penalty(self, rollout: Rollout) -> Tensor:
        """Return the standard deviation that jumps add over a segment of mean duration."""
        _, jump_variance = self.dynamics.compute_variance_rates(rollout.states[:, :, :PARSIMONY_PATH_COUNT])
        return (jump_variance.mean() * self.segmentation.mean_duration + 1e-4).sqrt()

    def _compute_anchor_penalty(self) -> Tensor:
        """Return the weighted mean squared change in displacement per segment, and in relative diffusion."""
        state_count, dimension_count = self.anchor_states.shape
        context, initial = self.context, self.anchor_coefficients
        rows = torch.randint(state_count, (ANCHOR_BATCH_SIZE,), generator=context.generator, device=context.device)
        current = self.dynamics.compute_velocity_coefficients(self.anchor_states[rows])
        displacement_change = (current.velocity - initial.velocity[rows]) * self.segmentation.mean_duration
        initial_diffusion, shape = initial.diffusion[rows], (ANCHOR_BATCH_SIZE, dimension_count, -1)
        initial_variance = initial_diffusion.reshape(shape).square().sum(-1).clamp(min=1e-12)
        diffusion_change = (current.diffusion - initial_diffusion).reshape(shape).square().sum(-1) / initial_variance
        velocity_term = self.velocity_anchor_weight * displacement_change.square().sum(-1).mean() / dimension_count**0.5
        return velocity_term + self.diffusion_anchor_weight * diffusion_change.mean()


def _compute_bending_penalty(rollout: Rollout) -> Tensor:
    """Return the variance over a segment's steps of the paths' mean scaled velocity, averaged over the segments."""
    return rollout.scaled_velocities.mean(-2).var(0, correction=0).sum(-1).mean()
