import numpy as np
import pytest
import torch
from scipy import stats

from cellsde._models.jump.dynamics import JumpDiffusion
from cellsde._models.jump.jump_distributions import JUMP_DISTRIBUTIONS
from cellsde._models.jump.losses import compute_differentiable_w1
from cellsde._sde.solver import integrate_euler_maruyama


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def make_jump_distribution(name, rate=3.0, mean=(1.0, -0.5), deviation=(0.4, 0.3)):
    jumps = JUMP_DISTRIBUTIONS[name](len(mean))
    jumps.set_parameters(rate, torch.tensor(mean), torch.tensor(deviation))
    return jumps


@pytest.mark.parametrize("name", JUMP_DISTRIBUTIONS)
@torch.no_grad()
def test_jump_sum_moments_scale_with_jump_count(name):
    jumps = make_jump_distribution(name)
    sums = jumps.sample_jump_sum(torch.full((50_000, 1), 3.0), create_generator())
    np.testing.assert_allclose(sums.mean(0), [3, -1.5], atol=0.03)
    np.testing.assert_allclose(sums.T.cov(), 3 * jumps.covariance, rtol=0.04, atol=0.02)
    assert not jumps.sample_jump_sum(torch.zeros(10, 1), create_generator()).any()


@pytest.mark.parametrize(
    ("name", "reference_distribution"), [("gaussian", stats.norm(2, 0.5)), ("exponential", stats.expon(scale=2))]
)
def test_characteristic_function_matches_scipy_distribution(name, reference_distribution):
    expected = reference_distribution.expect(lambda x: np.cos(0.7 * x)) + 1j * reference_distribution.expect(
        lambda x: np.sin(0.7 * x)
    )
    assert JUMP_DISTRIBUTIONS[name].compute_characteristic_function(0.7, 2, 0.5) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("full_matrices", [False, True])
@pytest.mark.parametrize("name", JUMP_DISTRIBUTIONS)
@torch.no_grad()
def test_velocity_and_variance_rates_match_simulated_displacements(name, full_matrices):
    dynamics = JumpDiffusion(
        dimension_count=2,
        hidden_sizes=[8],
        jump_distribution_name=name,
        full_matrices=full_matrices,
        signal_axis_count=0,
        center_count=1,
        restoring_rate=1,
        generator=create_generator(),
    )
    dynamics.radial_basis.noise_fractions.fill_(0.5)
    dynamics.jump_distribution = make_jump_distribution(name)
    dynamics.sigma.fill_(1.5)
    dynamics.network.weights[-1].normal_(std=0.3, generator=create_generator(1))
    x, time_grid = torch.tensor([[0.4, -0.6]]), torch.tensor([0, 0.5])[:, None, None]
    (step,) = integrate_euler_maruyama(
        dynamics.compute_coefficients,
        x.repeat(100_000, 1),
        time_grid,
        create_generator(),
        jumps=dynamics.jump_distribution,
    )
    displacements, velocity = step.x - x, dynamics.compute_velocity(x, time_grid[0])[0]
    np.testing.assert_allclose(displacements.mean(0) / 0.5, velocity, atol=0.05)
    assert (velocity - dynamics.compute_coefficients(x, time_grid[0]).drift).norm() > 1
    assert displacements.var(0).sum() / 0.5 == pytest.approx(sum(dynamics.compute_variance_rates(x)).item(), rel=0.03)


def test_w1_gradient_is_parallel_to_matched_displacement():
    x = torch.tensor([[0.0, 0], [10, 0]], requires_grad=True)
    distance = compute_differentiable_w1(x, torch.ones(2) / 2, torch.tensor([[10.0, -1], [3, 4]]))
    distance.value.backward()
    assert distance.value.item() == pytest.approx(3)
    np.testing.assert_allclose(x.grad, [[-0.3, -0.4], [0, 0.5]], atol=1e-6)


def test_rate_gradient_matches_poisson_closed_form():
    # Poisson(λ) + 1 stochastically dominates Poisson(0.5), so their W1 is λ + 0.5, whose derivative in log λ is λ.
    jumps, levels = make_jump_distribution("gaussian", rate=2.0), (np.arange(400) + 0.5) / 400
    counts, observed = (torch.tensor(stats.poisson(rate).ppf(levels), dtype=torch.float32) for rate in (2, 0.5))
    distance = compute_differentiable_w1(
        counts[:, None] + 1, torch.ones(400) / 400, observed[:, None]
    ).add_rate_gradient(counts, jumps)
    distance.backward()
    assert distance.item() == pytest.approx(2.5, abs=0.02)
    assert jumps.log_rate.grad.item() == pytest.approx(2, rel=0.03)
