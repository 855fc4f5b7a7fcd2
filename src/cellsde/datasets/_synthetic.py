"""Generated time courses without genes: the ring of Zhang et al. 2024, and three processes with jumps."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import softmax

from cellsde._checks import (
    Seed,
    create_rng,
    require_choice,
    require_count,
    require_memory,
    require_number,
    require_positive,
)

#: The system of Gao et al., section 3.1.
_SYSTEM_CENTERS, _SYSTEM_WIDTHS = np.array([[16.0, 12.0], [-18.0, -10.0]]), np.array([1.0, 0.95])
_SYSTEM_JUMP_RATE, _SYSTEM_MEAN_JUMP, _SYSTEM_TIME_STEP = 40.0, np.array([0.1, 1.0]), 0.02
#: The drift of `switching` along its first axis, per time unit.
_SWITCHING_SPEED = 3.0


def ring(n_cells: int = 2000, *, radius: float = 10.0, rng: Seed = 0) -> AnnData:
    """Generate a Gaussian that expands into a ring (Zhang et al. 2024, Figure 3).

    Parameters
    ----------
    n_cells
        The number of cells. Half are standard normal in two dimensions, at time 0. The rest are uniform on a circle
        around the origin, at time 1.
    radius
        The circle's radius.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    Cells without genes, with `.obsm["X_state"]` and `.obs["time"]`.

    Examples
    --------
    >>> cs.datasets.ring(100).obsm["X_state"].shape
    (100, 2)
    """
    require_count("n_cells", n_cells, 4, 10**8)
    require_positive("radius", radius)
    generator = create_rng(rng)
    initial_states = generator.normal(size=(n_cells // 2, 2))
    angle = generator.uniform(0, 2 * np.pi, n_cells - len(initial_states))
    circle = radius * np.column_stack([np.cos(angle), np.sin(angle)])
    obs = pd.DataFrame({"time": np.repeat([0.0, 1.0], [len(initial_states), len(circle)])})
    return AnnData(obs=obs.rename(index=str), obsm={"X_state": np.concatenate([initial_states, circle])})


def jump_system(n_cells: int = 1200, times: Sequence[float] = (0, 0.06, 0.12), *, rng: Seed = 0) -> AnnData:
    """Generate the synthetic jump diffusion of Gao et al.

    A standard normal population in two dimensions splits toward (16, 12) and (−18, −10), with unit diffusion. Each
    cell jumps 40 times per time unit, by exponential amounts with means 0.1 and 1. The process is defined by its
    Euler–Maruyama steps of δ = 0.02, and a time between them ends on a shorter one.

    Parameters
    ----------
    n_cells
        The number of cells at each time. No cell is observed twice.
    times
        The times of the snapshots: by default 0, 3δ and 6δ.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    A time course without genes:

    `.obsm["X_state"]`, `.obsm["true_velocity"]`
        Each cell's state, and its mean velocity.
    `.obs["time"]`, `.obs["n_jumps"]`
        Its time, and its number of jumps since time 0.

    Examples
    --------
    >>> cs.datasets.jump_system().obsm["X_state"].shape
    (3600, 2)
    """
    time, generator = _build_cell_times(n_cells, times, 2), create_rng(rng)
    require_number("times", float(time.max()), maximum=100)
    x, jump_counts = generator.normal(size=(len(time), 2)), np.zeros(time.shape, int)
    for start in np.arange(0, time.max(), _SYSTEM_TIME_STEP):
        dt = (time - start).clip(0, _SYSTEM_TIME_STEP)
        step_jump_counts = generator.poisson(_SYSTEM_JUMP_RATE * dt)
        x += (
            _compute_system_drift(x) * dt
            + generator.normal(size=x.shape) * np.sqrt(dt)
            + generator.gamma(step_jump_counts, _SYSTEM_MEAN_JUMP)
        )
        jump_counts += step_jump_counts
    return _build_jump_dataset(time, x, jump_counts, _compute_system_drift(x) + _SYSTEM_JUMP_RATE * _SYSTEM_MEAN_JUMP)


def _compute_system_drift(x: np.ndarray) -> np.ndarray:
    """Return the drift toward the nearer centre, with shape (cells, 2): −G of Eq. 7, with its indices corrected."""
    offsets = x[:, None] - _SYSTEM_CENTERS
    weights = softmax(-np.square(offsets).sum(-1) / (2 * _SYSTEM_WIDTHS**2) - np.log(_SYSTEM_WIDTHS) / 2, axis=1)
    return -np.einsum("nk,nkd->nd", weights / _SYSTEM_WIDTHS, offsets)


def bursts(
    n_cells: int = 1000,
    times: Sequence[float] = (0, 1, 2, 3),
    *,
    rate: float = 0.3,
    jump: Sequence[float] = (5.0, 0.0),
    jump_deviation: float = 0.5,
    diffusion: float = 0.3,
    rng: Seed = 0,
) -> AnnData:
    """Generate a standard normal population with slow diffusion and rare jumps of several standard deviations.

    Parameters
    ----------
    n_cells
        The number of cells at each time. No cell is observed twice.
    times
        The times of the snapshots.
    rate
        The number of jumps per cell and time unit. With 0, the process is a pure diffusion.
    jump
        The mean jump. Its length is the number of dimensions.
    jump_deviation
        The standard deviation of a jump along each axis.
    diffusion
        σ along each axis, per square root of the time unit.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    A time course without genes:

    `.obsm["X_state"]`, `.obsm["true_velocity"]`
        Each cell's state, and its mean velocity: `rate` times `jump`.
    `.obs["time"]`, `.obs["n_jumps"]`
        Its time, and its number of jumps since time 0.

    Examples
    --------
    >>> cs.datasets.bursts(jump=(3, -3, 0)).obsm["X_state"].shape
    (4000, 3)
    """
    mean_jump = _validate_vector("jump", jump)
    for name, value in {"rate": rate, "jump_deviation": jump_deviation, "diffusion": diffusion}.items():
        require_number(name, value, 0, 1e6)
    time, generator = _build_cell_times(n_cells, times, len(mean_jump)), create_rng(rng)
    jump_counts = generator.poisson(rate * time)
    deviation = np.sqrt(1 + diffusion**2 * time + jump_deviation**2 * jump_counts)
    return _build_jump_dataset(
        time,
        generator.normal(jump_counts * mean_jump, deviation),
        jump_counts,
        np.tile(rate * mean_jump, (len(time), 1)),
    )


def switching(
    n_cells: int = 1000,
    times: Sequence[float] = (0, 1, 2, 3, 4),
    *,
    rate: float = 0.3,
    distance: float = 7.0,
    n_dims: int = 2,
    branching: bool = False,
    rng: Seed = 0,
) -> AnnData:
    """Generate a standard normal population that drifts along the first axis, and switches along the second.

    Parameters
    ----------
    n_cells
        The number of cells at each time. No cell is observed twice.
    times
        The times of the snapshots.
    rate
        The switching rate per time unit of a cell that has not switched yet. With 0, there are no jumps.
    distance
        The length of the switch, in standard deviations. The population drifts by three of them per time unit.
    n_dims
        The number of dimensions. The additional ones contain only noise.
    branching
        Whether the population also splits along the third axis into two branches, of which only the upper one switches.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    A time course without genes:

    `.obsm["X_state"]`, `.obsm["true_velocity"]`
        Each cell's state, and its mean velocity.
    `.obs["time"]`, `.obs["n_jumps"]`
        Its time, and whether it has switched.
    `.obs["state"]`
        `"off"` before the switch, `"on"` after it, and `"other"` on the branch that doesn't switch.

    Examples
    --------
    >>> cs.datasets.switching(n_dims=5, branching=True).obsm["X_state"].shape
    (5000, 5)
    """
    require_choice("branching", branching, (False, True))
    require_count("n_dims", n_dims, 3 if branching else 2)
    for name, value in {"rate": rate, "distance": distance}.items():
        require_number(name, value, 0, 1e6)
    time, generator = _build_cell_times(n_cells, times, n_dims), create_rng(rng)
    flow_axis, switch_axis, branch_axis = np.eye(3, n_dims)
    side = generator.choice([-1, 1], time.shape) if branching else np.zeros_like(time)
    flow, can_switch = _SWITCHING_SPEED * (flow_axis + side * branch_axis), side >= 0
    switched = can_switch & (generator.exponential(size=time.shape) < rate * time)
    x = generator.normal(flow * time + distance * switched * switch_axis)
    adata = _build_jump_dataset(
        time, x, switched.astype(int), flow + rate * distance * (can_switch & ~switched) * switch_axis
    )
    adata.obs["state"] = pd.Categorical(np.select([switched, can_switch], ["on", "off"], "other")[:, 0])
    return adata


def _validate_vector(name: str, values: Sequence[float], minimum: float = -np.inf) -> np.ndarray:
    """Return the argument `name` as a non-empty 1-D array of finite numbers of at least `minimum`."""
    if np.ndim(values) == 0:
        raise TypeError(f"`{name}` must be a sequence of numbers, not {values!r}.")
    if np.ndim(values) > 1 or not len(values):
        raise ValueError(f"`{name}` must be one-dimensional and non-empty, but has shape {np.shape(values)}.")
    for value in values:
        require_number(name, value, minimum)
    return np.array(values, dtype=float)


def _build_cell_times(n_cells: int, times: Sequence[float], n_dims: int) -> np.ndarray:
    """Return each of `times` repeated `n_cells` times, with shape (cells, 1)."""
    require_count("n_cells", n_cells)
    snapshot_times = _validate_vector("times", times, minimum=0)
    require_memory("The dataset", n_cells * len(snapshot_times) * (100 + 32 * n_dims), "Lower `n_cells`.")
    return np.repeat(snapshot_times, n_cells)[:, None]


def _build_jump_dataset(time: np.ndarray, x: np.ndarray, jump_counts: np.ndarray, velocity: np.ndarray) -> AnnData:
    obs = pd.DataFrame({"time": time[:, 0], "n_jumps": jump_counts[:, 0]}, index=[f"cell{i}" for i in range(len(x))])
    return AnnData(obs=obs, obsm={"X_state": x, "true_velocity": velocity})
