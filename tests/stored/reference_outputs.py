"""The outputs that define a stored model: its coefficients and simulated moments, at fixed states and times."""

import numpy as np

import cellsde as cs
from cellsde._adata.store.entries import load_fit

POINTS = np.array([[0, 0, 0], [0.5, 0.4, -0.2], [1, -0.8, 0.1], [1.6, 1.2, 0.3], [2.4, -1.9, 0], [9, 9, -9]])
TIMES = np.array([0, 0.3, 1, 1.7, 2.5])
PATH_COUNT = 20_000


def compute_coefficients(adata, key):
    """Return each coefficient by name, at every combination of `POINTS` and `TIMES`, in the units of the data."""
    x, t = np.repeat(POINTS, len(TIMES), axis=0), np.tile(TIMES, len(POINTS))
    model, process = cs.get.model(adata, key), load_fit(adata, key).process
    outputs = {"drift": model.drift(x, t), "diffusion": model.diffusion(x, t), "intensity": model.intensity}
    if process.dynamics.reversible:
        outputs["backward_drift"] = model.drift(x, t, backward=True)
    if (jump_distribution := process.dynamics.jumps) is not None:
        outputs["jump_mean"] = jump_distribution.mean.numpy() * process.units.scale
        outputs["jump_covariance"] = jump_distribution.covariance.numpy() * process.units.scale**2
        outputs["jump_scale"] = process.evaluate_function(
            lambda dynamics, *inputs: dynamics.compute_coefficients(*inputs).jump_scale, x, t, 1
        )
    outputs["growth_rate"] = model.growth_rate(x, t)
    return outputs


def compute_moments(adata, key):
    """Return the mean and standard deviation of the coordinates, weights and jump counts of paths from one state.

    Both have shape (times, dimensions + 2).
    """
    start_time = 1 if load_fit(adata, key).time_range.reversible else 0
    times = TIMES[start_time != TIMES]
    # The random stream of a GPU differs from that of the CPU.
    options = {"n_paths": PATH_COUNT, "divide": False, "key": key, "device": "cpu"}
    sim = cs.tl.simulate(adata, times, start=POINTS[2], start_time=start_time, **options)
    values = np.column_stack([sim.obsm["X_state"], sim.obs[["weight", "jumps"]]]).reshape(PATH_COUNT, len(times), -1)
    return {"mean": values.mean(0), "deviation": values.std(0)}
