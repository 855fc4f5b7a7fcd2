"""The roots of a model's velocity field, and their linear stability."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from sklearn.cluster import kmeans_plusplus

from cellsde._numerics.devices import limit_threads
from cellsde._numerics.jacobians import compute_jacobians
from cellsde._numerics.least_squares import Linearization, minimize_levenberg_marquardt
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._sde.process import Process

#: The root search starts from this many cells, and from as many midpoints between them.
INITIAL_CELL_COUNT = 64
MAX_ITERATIONS = 60
#: The precision of a root, in model units. Roots closer than `10 * ROOT_TOLERANCE` are duplicates.
ROOT_TOLERANCE = 2e-3

#: Maps points of shape (n, d) to a vector field's values, (n, d), and Jacobians, (n, d, d).
type DifferentiableField = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@limit_threads()
def find_fixed_points(process: Process, cells: np.ndarray, time: float) -> pd.DataFrame:
    """Return the `kind`, `n_unstable`, `position` and `eigenvalues` of each fixed point at `time`, in user units.

    Only points within the support of `cells`, of shape (cells, dimensions), and saddles between cells are returned.
    """
    x = process.units.to_model_state(cells).astype(np.float64)
    center = x.mean(0)
    # The model is unconstrained in directions of zero variance, such as a constant column, so these are projected out.
    _, singular_values, axes = np.linalg.svd(x - center, full_matrices=False)
    axes = axes[singular_values >= 1e-5 * singular_values[0]]
    x, t = (x - center) @ axes.T, torch.full((1, 1), float(process.units.to_model_time(time)))
    center_tensor, axes_tensor = torch.tensor(center, dtype=torch.float32), torch.tensor(axes, dtype=torch.float32)

    def evaluate_field(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, jacobians = compute_jacobians(
            lambda y: process.dynamics.compute_velocity(center_tensor + y @ axes_tensor, t) @ axes_tensor.T,
            torch.tensor(points).float(),
        )
        return values.double().numpy(), jacobians.double().numpy()

    starts = kmeans_plusplus(x, min(INITIAL_CELL_COUNT, len(x)), random_state=0)[0]
    roots = _find_roots(evaluate_field, np.concatenate([starts, (starts + np.roll(starts, 1, axis=0)) / 2]))
    if len(roots) > 1:  # A saddle is often between two other roots.
        first, second = np.triu_indices(min(len(roots), 12), 1)
        roots = _find_roots(evaluate_field, np.concatenate([roots, (roots[first] + roots[second]) / 2]))

    neighbors, records = NeighborIndex(x), []
    for root in roots:
        jacobian = evaluate_field(root[None])[1][0]
        eigenvalues = np.sort_complex(np.linalg.eigvals(jacobian))[::-1] / process.units.duration
        unstable_count = int((eigenvalues.real > 0).sum())
        kind = "attractor" if not unstable_count else "saddle" if unstable_count < max(2, len(root)) else "repeller"
        if not neighbors.is_far(root[None])[0] or (kind == "saddle" and _is_between_cells(root, x)):
            records.append((kind, unstable_count, process.units.to_user_state(center + root @ axes), eigenvalues))
    records.sort(key=lambda record: (record[1], *record[2]))
    return pd.DataFrame(records, columns=["kind", "n_unstable", "position", "eigenvalues"])


def _find_roots(evaluate_field: DifferentiableField, starts: np.ndarray) -> np.ndarray:
    """Return the distinct isolated roots, shape (roots, d), that Levenberg–Marquardt reaches from `starts`."""

    def linearize_cost(x: np.ndarray) -> Linearization:
        values, jacobians = evaluate_field(x)
        return Linearization((values**2).sum(1), np.einsum("nij,ni->nj", jacobians, values), jacobians)

    def compute_step(linearization: Linearization, damping: np.ndarray) -> np.ndarray:
        normal_matrix = linearization.jacobian.swapaxes(1, 2) @ linearization.jacobian
        identity = np.eye(starts.shape[1])
        ridge = damping * np.trace(normal_matrix, axis1=1, axis2=2) / len(identity) + 1e-30
        damped_matrix = normal_matrix + ridge[:, None, None] * identity
        return -np.linalg.solve(damped_matrix, linearization.gradient[..., None])[..., 0]

    def has_converged(step: np.ndarray, *_: np.ndarray) -> np.ndarray:
        return np.linalg.norm(step, axis=1) <= 1e-3 * ROOT_TOLERANCE

    minima = minimize_levenberg_marquardt(
        linearize_cost, compute_step, has_converged, starts, damping=1e-2, max_iterations=MAX_ITERATIONS
    ).x
    values, jacobians = evaluate_field(minima)
    # Where the field is small or flat but has no root, the Newton step is long.
    left_vectors, singular_values, _ = np.linalg.svd(jacobians)
    newton_steps = np.einsum("nij,ni->nj", left_vectors, values) / singular_values.clip(1e-30)
    is_isolated = singular_values[:, -1] > 1e-6 * singular_values[:, 0]
    roots = minima[(np.linalg.norm(newton_steps, axis=1) < ROOT_TOLERANCE) & is_isolated]
    is_duplicate_pair = np.linalg.norm(roots[:, None] - roots, axis=2) < 10 * ROOT_TOLERANCE
    return roots[~np.tril(is_duplicate_pair, -1).any(1)]


def _is_between_cells(point: np.ndarray, cells: np.ndarray) -> bool:
    """Return whether the direction from `point` to any cell is more than 120° from that to its nearest cell."""
    distances = np.linalg.norm(cells - point, axis=1)
    directions = (cells - point) / distances[:, None]
    return bool((directions @ directions[distances.argmin()]).min() < -0.5)
