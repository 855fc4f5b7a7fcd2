"""The Levenberg–Marquardt method for a batch of independent problems."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

#: The damping is multiplied by this factor after a step that reduces the cost.
DAMPING_DECREASE_FACTOR = 1 / 3
#: The damping is multiplied by this factor after a rejected step.
DAMPING_INCREASE_FACTOR = 4


class Linearization(NamedTuple):
    """The cost and its derivatives at one point per problem. The first axis of each array indexes the problems."""

    cost: np.ndarray
    gradient: np.ndarray
    jacobian: np.ndarray


class MinimizationResult(NamedTuple):
    """The final point of each problem, the linearization there, and whether the iteration converged."""

    x: np.ndarray
    linearization: Linearization
    converged: np.ndarray


def minimize_levenberg_marquardt(
    linearize: Callable[[np.ndarray], Linearization],
    compute_step: Callable[[Linearization, np.ndarray], np.ndarray],
    has_converged: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray],
    x: np.ndarray,
    *,
    damping: float,
    max_iterations: int,
) -> MinimizationResult:
    """Return a local minimum for each initial point in `x`, of shape (problems, ...).

    `compute_step(linearization, dampings)` returns the damped Gauss–Newton steps.
    `has_converged(steps, costs_before, costs_after)` returns a boolean per problem.
    """
    x, current = x.copy(), linearize(x)
    dampings, converged = np.full(len(x), damping), np.zeros(len(x), dtype=bool)
    for _ in range(max_iterations):
        if not len(active := np.flatnonzero(~converged)):
            break
        step = compute_step(Linearization(*(array[active] for array in current)), dampings[active])
        trial = linearize(x[active] + step)
        converged[active] = has_converged(step, current.cost[active], trial.cost)
        is_accepted = trial.cost < current.cost[active]
        x[active[is_accepted]] += step[is_accepted]
        for current_array, trial_array in zip(current, trial, strict=True):
            current_array[active[is_accepted]] = trial_array[is_accepted]
        dampings[active] *= np.where(is_accepted, DAMPING_DECREASE_FACTOR, DAMPING_INCREASE_FACTOR)
    return MinimizationResult(x, current, converged)
