import numpy as np
import pytest
import torch

from cellsde._numerics.networks import MLP
from cellsde._numerics.training import Objective, TrainingContext


def test_updates_match_torch_adam():
    actual, expected = (torch.tensor([1.0, -2.0], requires_grad=True) for _ in range(2))
    context = TrainingContext(np.random.default_rng(0))
    objective = Objective([actual], lambda step: {"quartic": (actual**4).sum()}, 0.05, lambda progress: 1)
    context.train_stage("main", 30, objective)
    optimizer = torch.optim.Adam([expected], 0.05, (0.9, 0.99))
    for _ in range(30):
        optimizer.zero_grad()
        (expected**4).sum().backward()
        optimizer.step()
    torch.testing.assert_close(actual, expected)
    assert context.history.iloc[0].tolist() == ["main", 0, "quartic", 17]


def test_nan_loss_raises_floating_point_error():
    x = torch.ones(1, requires_grad=True)
    objective = Objective([x], lambda step: {"root": x.sqrt().sum()}, 1.0)
    with pytest.raises(FloatingPointError, match="root term became nan"):
        TrainingContext(np.random.default_rng(0)).train_stage("main", 50, objective)


def test_batched_ensemble_matches_its_members():
    generator = torch.Generator().manual_seed(0)
    ensemble = MLP([3, 8, 2], generator, ensemble_size=2).requires_grad_(False)
    for parameter in ensemble.parameters():
        parameter.normal_(generator=generator)
    x = torch.randn(2, 5, 3, generator=generator)
    torch.testing.assert_close(ensemble(x), torch.stack([ensemble(x[0], 0), ensemble(x[1], 1)]))
