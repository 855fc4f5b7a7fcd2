import numpy as np

from cellsde._numerics.least_squares import Linearization, minimize_levenberg_marquardt


def test_rosenbrock_minimum_is_found_from_every_initial_point():
    def linearize_residuals(x):
        a, b = x.T
        residuals = np.column_stack([10 * (b - a**2), 1 - a])
        jacobian = np.array([[[-20 * value, 10], [-1, 0]] for value in a])
        return Linearization((residuals**2).sum(1), np.einsum("nij,ni->nj", jacobian, residuals), jacobian)

    def compute_step(linearization, damping):
        jacobian = linearization.jacobian
        normal_matrix = jacobian.swapaxes(1, 2) @ jacobian + damping[:, None, None] * np.eye(2)
        return -np.linalg.solve(normal_matrix, linearization.gradient[..., None])[..., 0]

    def has_converged(step, *_):
        return abs(step).max(1) < 1e-9

    initial_points = np.random.default_rng(0).uniform(-3, 3, (20, 2))
    result = minimize_levenberg_marquardt(
        linearize_residuals, compute_step, has_converged, initial_points, damping=1.0, max_iterations=200
    )
    assert result.converged.all()
    np.testing.assert_allclose(result.x, 1, atol=1e-6)
