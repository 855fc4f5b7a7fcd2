import numpy as np
import pytest

from cellsde._sde.process import compute_jump_rates, sample_jumps
from cellsde._sde.switches import Switches
from tests.processes import LinearDynamics, make_process


def make_switching_process(step_count):
    """Return a process that switches from 0 to 5 at rate 2 and to −5 at rate 1. Both targets are absorbing."""
    dynamics = LinearDynamics()
    rates = np.array([[2.0, 1.0], [0, 0], [0, 0]])
    dynamics.switches = Switches(np.array([[0.0], [5], [-5]]), rates, np.array([[5.0], [-5]]), mean_rate=3)
    return make_process(dynamics, step_count=step_count)


@pytest.mark.parametrize("step_count", [1, 20])
def test_switch_probabilities_are_analytic_at_any_step_size(step_count):
    process = make_switching_process(step_count)
    paths = process.simulate_paths(np.zeros((20_000, 1)), 0, [0.5], rng=np.random.default_rng(0))
    probability = 1 - np.exp(-3 * 0.5)
    fractions = [np.mean(paths.x == position) for position in (-5, 0, 5)]
    np.testing.assert_allclose(fractions, [probability / 3, 1 - probability, 2 * probability / 3], atol=0.01)
    np.testing.assert_array_equal(paths.jump_count[0], paths.x[0, :, 0] != 0)


def test_sampled_jumps_start_only_from_states_with_positive_rate():
    process, x = make_switching_process(1), np.array([[0.3], [4.0], [-6.0]])
    np.testing.assert_allclose(compute_jump_rates(process, x), [3, 0, 0])
    rows, displacements = sample_jumps(process, x, 3000, np.random.default_rng(0))
    assert not rows.any()
    assert displacements.mean() == pytest.approx(5 / 3, abs=0.3)
    assert not len(sample_jumps(process, x[1:], 10, np.random.default_rng(0))[0])
