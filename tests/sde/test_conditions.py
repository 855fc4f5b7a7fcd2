"""Each cell's condition reaches the coefficients and the growth rate."""

import numpy as np
import pytest

from cellsde._sde.dynamics import Coefficients, Dynamics
from tests.processes import make_process

#: More paths than one chunk holds, with interleaved conditions.
DOSES = np.tile([1.0, 3.0, 2.0], 2100)[:, None]


class DoseDependentDynamics(Dynamics):
    """dX = dose (1 − `decay_rate` X) dt + `noise` dose dW."""

    autonomous = reversible = True

    def __init__(self, decay_rate=0.0, noise=0.0):
        super().__init__()
        self.decay_rate, self.noise = decay_rate, noise

    def compute_coefficients(self, x, t, condition=None, *, backward=False):
        return Coefficients((-1 if backward else 1) * self.compute_velocity(x, t, condition), self.noise * condition)

    def compute_velocity(self, x, t, condition=None):
        return condition * (1 - self.decay_rate * x)


def test_evaluation_uses_the_condition_of_each_row():
    process = make_process(DoseDependentDynamics(decay_rate=0.25, noise=0.1), growth=lambda x, t, condition: -condition)
    # Descending times make the evaluation reorder the rows.
    arguments = np.full_like(DOSES, 2), np.linspace(1, 0, len(DOSES)), DOSES
    np.testing.assert_allclose(process.compute_drift(*arguments), DOSES / 2)
    np.testing.assert_allclose(process.compute_drift(*arguments, backward=True), -DOSES / 2)
    np.testing.assert_allclose(process.compute_velocity(*arguments), DOSES / 2)
    np.testing.assert_allclose(process.compute_diffusion(*arguments), DOSES / 10, rtol=1e-6)
    np.testing.assert_allclose(process.compute_growth_rate(*arguments), -DOSES[:, 0])
    np.testing.assert_allclose(process.compute_jacobian(*arguments), -DOSES[..., None] / 4)


def test_one_condition_applies_to_all_paths():
    process = make_process(DoseDependentDynamics(), step_count=4)
    paths = process.simulate_paths(np.zeros((3, 1)), 0, [1], rng=np.random.default_rng(0), condition=[5.0])
    np.testing.assert_allclose(paths.x, 5)


def test_bidirectional_simulation_uses_the_condition_of_each_path():
    process, times = make_process(DoseDependentDynamics(), step_count=4), np.array([0.0, 1.0])
    start_times = np.full(len(DOSES), 0.25)
    paths = process.simulate_bidirectional_paths(
        0 * DOSES, start_times, times, rng=np.random.default_rng(0), condition=DOSES
    )
    np.testing.assert_allclose(paths.x, [-0.25 * DOSES, 0.75 * DOSES], atol=1e-6)


def test_resampling_keeps_paths_within_their_condition():
    """A path from x₀ has the weight exp(x₀ + 1.5 dose), so resampling prefers large x₀ and would prefer large doses."""
    process = make_process(DoseDependentDynamics(), step_count=20, growth=lambda x, t, condition: x + condition)
    x = np.random.default_rng(1).uniform(0, 2, DOSES.shape)
    paths = process.simulate_paths(x, 0, [1], rng=np.random.default_rng(0), condition=DOSES, growth_mode="divide")
    parents = paths.parent_index[0]
    assert (parents != np.arange(len(x))).mean() > 0.1
    np.testing.assert_array_equal(DOSES[parents], DOSES)
    np.testing.assert_allclose(paths.x[0], x[parents] + DOSES, atol=1e-4)
    for dose in (1, 2, 3):
        rows = DOSES[:, 0] == dose
        # Systematic resampling of 1,050 sorted paths per chunk has an error of order 1 / 1,050 in each of 3 rounds.
        assert paths.weight[0, rows] == pytest.approx(np.exp(x[rows] + 1.5 * dose).mean(), rel=5e-3)
