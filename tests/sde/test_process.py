import numpy as np
import pytest

from cellsde._sde.growth import LandmarkGrowth
from tests.processes import FixedJumps, LinearDynamics, make_process


def simulate_from_origin(process, path_count, start, times, **options):
    return process.simulate_paths(np.zeros((path_count, 1)), start, times, rng=np.random.default_rng(0), **options)


def test_each_path_is_constant_before_its_start_time():
    process = make_process(LinearDynamics(constant_drift=2.0), step_count=4)
    paths = simulate_from_origin(process, 3, [0, 0.33, 0.9], [0.5, 1])
    np.testing.assert_allclose(paths.x[..., 0], [[1, 0.34, 0], [2, 1.34, 0.2]], atol=1e-6)


def test_autonomous_process_extrapolates_in_both_directions():
    process = make_process(LinearDynamics(constant_drift=2.0), step_count=4)
    backward_paths = simulate_from_origin(process, 1, 0.8, [-0.5, 0.1], backward=True)
    np.testing.assert_allclose(backward_paths.x.ravel(), [-2.6, -1.4], atol=1e-6)
    assert simulate_from_origin(process, 1, 0, [3.3]).x.item() == pytest.approx(6.6, abs=1e-5)


def test_endpoint_is_independent_of_saved_times():
    process = make_process(LinearDynamics(decay_rate=1.5, constant_drift=1.0), step_count=3)
    expected = simulate_from_origin(process, 1, 0, [1]).x[0]
    assert simulate_from_origin(process, 1, 0, np.linspace(0, 1, 77)).x[-1] == pytest.approx(expected, abs=1e-5)


def test_weights_increase_forward_and_decrease_backward():
    growth = LandmarkGrowth(np.zeros((1, 1)), np.zeros(1), np.array([np.log(8)]), np.array([0.0, 1.0]), 0.5, 1)
    process = make_process(LinearDynamics(sigma=1.0), growth=growth)
    np.testing.assert_allclose(simulate_from_origin(process, 2, 0, [1 / 3, 1]).weight, [[2, 2], [8, 8]], rtol=1e-5)
    np.testing.assert_allclose(simulate_from_origin(process, 2, 1, [0], backward=True).weight, 1 / 8, rtol=1e-5)


def test_hook_changes_states_but_not_noise():
    process = make_process(LinearDynamics(sigma=1.0, jumps=FixedJumps(3.0, [1.0])), step_count=10)
    shifted = simulate_from_origin(process, 50, 0, [1], hook=lambda before, after: after + 0.1)
    np.testing.assert_allclose(shifted.x - simulate_from_origin(process, 50, 0, [1]).x, 1, atol=1e-5)


def test_chunks_have_independent_noise():
    process = make_process(LinearDynamics(sigma=1.0), step_count=2)
    chunks = simulate_from_origin(process, 4096, 0, [1]).x.reshape(2, -1)
    assert abs(np.corrcoef(chunks)[0, 1]) < 0.08


def test_divergent_paths_raise_floating_point_error():
    with pytest.raises(FloatingPointError, match=r"1 of 1 paths .* without bound"):
        simulate_from_origin(make_process(LinearDynamics(decay_rate=-1e6, constant_drift=1.0)), 1, 0, [1])


def test_growth_rate_is_integrated_along_the_path():
    process = make_process(LinearDynamics(constant_drift=2.0), step_count=3, growth=lambda x, t, condition: x + t)
    assert simulate_from_origin(process, 1, 0, [1]).weight.item() == pytest.approx(np.exp(1.5), rel=1e-5)


def test_unsupported_times_and_directions_raise_value_error():
    dynamics = LinearDynamics()
    dynamics.autonomous = dynamics.reversible = False
    with pytest.raises(ValueError, match=r"`times` contains 50, .* undefined outside that range"):
        simulate_from_origin(make_process(dynamics), 1, 0, [50])
    with pytest.raises(ValueError, match="doesn't run backward"):
        simulate_from_origin(make_process(dynamics), 1, 0, [1], backward=True)


@pytest.mark.parametrize(
    ("x", "t", "error_class", "message"),
    [
        ([["a"]], 0, TypeError, "dtype is <U1"),
        ([[0, 0]], 0, ValueError, r"1 coordinates, but its shape is \(1, 2\)"),
        ([[0], [np.nan]], 0, ValueError, "1 of its values are NaN"),
        ([[0], [1], [2]], [0, 1], ValueError, "2 for 3 states"),
        ([[0]], np.inf, ValueError, "`t` must be finite, but contains inf"),
    ],
)
def test_invalid_states_or_times_raise(x, t, error_class, message):
    with pytest.raises(error_class, match=message):
        make_process(LinearDynamics()).compute_drift(x, t)
