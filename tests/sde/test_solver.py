import numpy as np
import pytest
import torch

from cellsde._sde.dynamics import Coefficients
from cellsde._sde.solver import integrate_euler_maruyama
from tests.processes import FixedJumps, LinearDynamics


def integrate_unit_interval(compute_coefficients, x, step_count, **options):
    """Return the solver's last step on a uniform grid from 0 to 1."""
    grid = torch.linspace(0, 1, step_count + 1, dtype=x.dtype)[:, None, None]
    *_, last_step = integrate_euler_maruyama(compute_coefficients, x, grid, torch.Generator().manual_seed(0), **options)
    return last_step


def test_ou_process_has_analytic_mean_and_variance():
    dynamics = LinearDynamics(decay_rate=2.0, sigma=0.7)
    x = integrate_unit_interval(dynamics.compute_coefficients, torch.full((40_000, 1), 3.0), 200).x
    assert x.mean() == pytest.approx(3 * np.exp(-2), abs=0.01)
    assert x.var() == pytest.approx(0.7**2 * (1 - np.exp(-4)) / 4, rel=0.03)


@pytest.mark.parametrize("step_count", [1, 20])
def test_compound_poisson_process_has_analytic_cumulants_at_any_step_size(step_count):
    jumps = FixedJumps(4.0, [0.5])
    step = integrate_unit_interval(
        LinearDynamics().compute_coefficients, torch.zeros(60_000, 1), step_count, jumps=jumps
    )
    centered = step.x - step.x.mean()
    assert [step.x.mean(), centered.var(), (centered**3).mean()] == pytest.approx([2, 1, 0.5], rel=0.07)
    assert torch.equal(step.x, step.jump_count * 0.5)


def test_matrix_diffusion_has_analytic_covariance():
    sigma = torch.tensor([[1.0, 0.0], [0.6, 0.3]])
    x = integrate_unit_interval(
        lambda x, *_: Coefficients(0 * x, sigma.expand(len(x), 2, 2)), torch.zeros(40_000, 2), 3
    ).x
    np.testing.assert_allclose(x.T.cov(), sigma @ sigma.T, atol=0.02)


def test_weak_order_is_one():
    step_counts, dynamics, start = np.array([8, 16, 32, 64]), LinearDynamics(decay_rate=1.0), torch.ones(1, 1).double()
    endpoints = [integrate_unit_interval(dynamics.compute_coefficients, start, count).x.item() for count in step_counts]
    errors = abs(np.array(endpoints) - np.exp(-1))
    assert -np.polyfit(np.log(step_counts), np.log(errors), 1)[0] == pytest.approx(1, abs=0.05)


def test_strong_order_is_one_half_for_geometric_brownian_motion():
    step_counts, errors, start = np.array([8, 32, 128]), [], torch.ones(8000, 1).double()
    for count in step_counts:
        brownian_motion = integrate_unit_interval(LinearDynamics(sigma=1.0).compute_coefficients, 0 * start, count).x
        x = integrate_unit_interval(lambda x, *_: Coefficients(0 * x, 0.8 * x), start, count).x
        errors.append((x - torch.exp(0.8 * brownian_motion - 0.32)).abs().mean().item())
    assert -np.polyfit(np.log(step_counts), np.log(errors), 1)[0] == pytest.approx(0.5, abs=0.07)
