"""The path of least Onsager–Machlup action between two states."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve
from torch import Tensor

from cellsde._numerics.devices import limit_threads
from cellsde._numerics.jacobians import compute_jacobians
from cellsde._numerics.least_squares import Linearization, minimize_levenberg_marquardt
from cellsde._sde.process import Process

#: The iteration limit is `MAX_COORDINATE_UPDATES / path.size`, but at least `MIN_ITERATION_LIMIT`.
MAX_COORDINATE_UPDATES, MIN_ITERATION_LIMIT = 200_000, 200
#: The minimization has converged when a step changes the action by less than `ACTION_TOLERANCE * max(1, |action|)`.
ACTION_TOLERANCE = 1e-6


class LeastActionPath(NamedTuple):
    """The result of minimizing the action."""

    x: np.ndarray  #: Shape (times, dimensions), in user units.
    action: float
    converged: bool


class OnsagerMachlupAction:
    """The functional ½ ∫ |σ⁻¹(ẋ − b)|² + div b dt, discretized by the midpoint rule on evenly spaced `times`.

    `times` and the constant diffusion matrix `sigma` are in user units. Paths are in model units.
    """

    def __init__(self, process: Process, times: np.ndarray, sigma: np.ndarray) -> None:
        units, model_times = process.units, process.units.to_model_time(times)
        self.dynamics, self.dt = process.dynamics, float(model_times[1] - model_times[0])
        # As in a simulation, the drift's time argument is piecewise constant between the points of `process.grid`.
        grid_indices = np.searchsorted(process.grid, model_times[:-1] + self.dt / 2, side="right") - 1
        self.drift_times = torch.tensor(process.grid[grid_indices.clip(0)], dtype=torch.float32)[:, None]
        axes, singular_values, _ = np.linalg.svd(sigma.astype(np.float64) * units.duration**0.5 / units.scale)
        self.whitening_matrix = (axes / singular_values.clip(1e-3 * singular_values[0] + 1e-9)).T

    def __call__(self, paths: np.ndarray) -> Linearization:
        """Return the action, its gradient and the drift's Jacobians, for `paths` of shape (1, times, dimensions)."""
        differentiate = torch.func.grad_and_value(self._compute_action, has_aux=True)
        gradient, (action, jacobians) = differentiate(torch.tensor(paths[0]))
        return Linearization(*(tensor.numpy()[None] for tensor in (action, gradient, jacobians)))

    def compute_step(self, linearization: Linearization, damping: np.ndarray) -> np.ndarray:
        """Return the damped Gauss–Newton step, of shape (1, times, dimensions), which is 0 at both endpoints.

        Only consecutive states interact, so the normal equations are block tridiagonal.
        """
        gradient, jacobians = linearization.gradient[0, 1:-1], linearization.jacobian[0]
        (step_count, dim, _), whitening = jacobians.shape, self.whitening_matrix
        identity = np.eye(dim)
        blocks = whitening @ (np.stack([-identity, identity]) / self.dt - jacobians[:, None] / 2)
        block_columns = (np.arange(step_count)[:, None] + [0, 1]).ravel()
        residual_jacobian = sparse.bsr_array(
            (blocks.reshape(-1, dim, dim), block_columns, 2 * np.arange(step_count + 1))
        )
        # On a long path the action is nearly invariant to the time of the transition, so an undamped step overshoots.
        ridge = sparse.kron(sparse.identity(step_count + 1), damping[0] * whitening.T @ whitening)
        hessian = (residual_jacobian.T @ residual_jacobian + ridge).tocsc()[dim:-dim, dim:-dim] * self.dt
        step = -spsolve(hessian, gradient.ravel(), permc_spec="NATURAL").reshape(gradient.shape)
        return np.pad(step, ((1, 1), (0, 0)))[None]

    def _compute_action(self, path: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action of `path`, of shape (steps + 1, d), and the drift's Jacobians, of shape (steps, d, d)."""
        midpoints = ((path[1:] + path[:-1]) / 2).float()
        drift, jacobians = compute_jacobians(
            lambda x: self.dynamics.compute_coefficients(x, self.drift_times).drift, midpoints
        )
        residuals = (path.diff(dim=0) / self.dt - drift) @ torch.tensor(self.whitening_matrix.T)
        divergence = jacobians.diagonal(dim1=1, dim2=2).sum()
        return (residuals.square().sum() + divergence) * self.dt / 2, jacobians


@limit_threads()
def find_least_action_path(
    process: Process, endpoints: np.ndarray, times: np.ndarray, sigma: np.ndarray
) -> LeastActionPath:
    """Return the path that minimizes the action between `endpoints`, of shape (2, dimensions).

    `times` is evenly spaced, and `sigma` is a constant diffusion matrix. All arguments are in user units.
    """
    action = OnsagerMachlupAction(process, times, sigma)
    start, end = process.units.to_model_state(endpoints).astype(np.float64)
    # By symmetry the straight line can be a saddle point of the action, so the initial path is slightly curved.
    curvature = np.outer(np.sin(np.linspace(0, np.pi, len(times))), 0.01 * np.cos(np.arange(len(start))))
    initial_paths = (np.linspace(start, end, len(times)) + curvature)[None]
    initial_linearization = action(initial_paths)
    if not np.isfinite(initial_linearization.cost).all():
        raise FloatingPointError(
            f"The action of the straight path between the two states is {initial_linearization.cost[0]:g}, but must be "
            "finite. Choose states nearer to the fitted cells."
        )
    result = minimize_levenberg_marquardt(
        action,
        action.compute_step,
        lambda _, cost, trial_cost: abs(cost - trial_cost) < ACTION_TOLERANCE * np.maximum(1, abs(cost)),
        initial_paths,
        damping=float(np.square(initial_linearization.jacobian).sum(-1).mean()) + 1e-6,
        max_iterations=max(MIN_ITERATION_LIMIT, MAX_COORDINATE_UPDATES // initial_paths.size),
    )
    x = np.vstack([endpoints[0], process.units.to_user_state(result.x[0, 1:-1]), endpoints[1]])
    return LeastActionPath(x, float(result.linearization.cost[0]), bool(result.converged[0]))
