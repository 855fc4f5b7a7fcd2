"""Adversarial training: one critic per segment estimates its Wasserstein distance (Gao et al., Algorithm 1)."""

import numpy as np
import torch
from torch import Tensor

from cellsde._numerics.networks import MLP
from cellsde._numerics.training import Objective, TrainingContext

from .dynamics import INPUT_GAIN, AutonomousDynamics, get_learning_rate_multiplier
from .losses import TransportDistance
from .rollouts import Rollout, simulate_segments
from .segments import Segmentation
from .settings import JumpSettings

#: The weight k and the exponent p of the gradient penalty of WGAN-div (Wu et al. 2018).
GRADIENT_PENALTY_WEIGHT, GRADIENT_PENALTY_EXPONENT = 2.0, 6
#: Adam's decay rates. The momentum is low, because each objective changes with the other side's updates.
ADAM_BETAS = (0.5, 0.9)
#: The model's learning rate relative to the critics', which keeps the critics near their optimum.
MODEL_LEARNING_RATE_FACTOR = 0.25


def train_wgan(
    dynamics: AutonomousDynamics, segmentation: Segmentation, settings: JumpSettings, context: TrainingContext
) -> None:
    """Train `dynamics` on the min–max problem of Gao et al., Eq. 5."""
    segments, rng = segmentation.segments, context.rng
    path_count = max(16, settings.n_paths // 2 // len(segments))
    segment_weights = context.to_tensor([segment.weight for segment in segments])
    time_ranges = np.array([segmentation.get_time_range(segment) for segment in segments])
    layer_sizes = [segmentation.time_course.dimension_count, *[settings.width] * settings.depth, 1]
    critics = MLP(layer_sizes, context.weight_init_generator, ensemble_size=len(segments)).to(context.device)

    def compute_scores(x: Tensor) -> Tensor:
        return critics(INPUT_GAIN * x)[..., 0]

    def simulate_sources() -> Rollout:
        states = np.stack([segmentation.sample_snapshot(segment.source, path_count, rng) for segment in segments])
        return simulate_segments(dynamics, states, time_ranges, settings.steps_per_interval, context)

    def sample_targets() -> Tensor:
        cells = np.stack([segmentation.sample_snapshot(segment.target, path_count, rng) for segment in segments])
        return context.to_tensor(cells)

    def compute_critic_terms(_: int) -> dict[str, Tensor]:
        with torch.no_grad():
            rollout, observed = simulate_sources(), sample_targets()
        fractions = torch.rand(len(segments), path_count, 1, generator=context.generator, device=context.device)
        interpolated = rollout.x.lerp(observed, fractions).requires_grad_()
        (gradients,) = torch.autograd.grad(compute_scores(interpolated).sum(), interpolated, create_graph=True)
        score_differences = (rollout.weights * compute_scores(rollout.x)).sum(-1) - compute_scores(observed).mean(-1)
        critic_term = segment_weights @ score_differences
        penalties = gradients.square().sum(-1).pow(GRADIENT_PENALTY_EXPONENT // 2).mean(-1)
        return {"critic": critic_term, "gradient penalty": GRADIENT_PENALTY_WEIGHT * segment_weights @ penalties}

    def compute_model_terms(_: int) -> dict[str, Tensor]:
        rollout = simulate_sources()
        score_differences = compute_scores(sample_targets()).mean(-1, keepdim=True) - compute_scores(rollout.x)
        potential = len(segments) * segment_weights[:, None] * score_differences
        distance = TransportDistance((rollout.weights * potential).sum(-1).mean(), potential, rollout.weights)
        return {"W1": distance.add_rate_gradient(rollout.jump_counts, dynamics.jumps)}

    critic_objective = Objective(
        critics.parameters(),
        compute_critic_terms,
        settings.learning_rate,
        lambda _: 1,  # A constant learning rate schedule.
        betas=ADAM_BETAS,
        repeats=settings.critic_steps,
    )
    model_objective = Objective(
        dynamics.parameters(),
        compute_model_terms,
        MODEL_LEARNING_RATE_FACTOR * settings.learning_rate,
        betas=ADAM_BETAS,
        learning_rate_multiplier=get_learning_rate_multiplier,
    )
    context.train_stage("wgan", settings.wgan_steps, critic_objective, model_objective)
