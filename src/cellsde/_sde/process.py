"""Fitted dynamics in the user's units, on which every analysis runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cellsde._checks import require_memory
from cellsde._data.time_range import TimeRange
from cellsde._data.units import Units
from cellsde._numerics.devices import create_torch_generator, limit_threads, resolve_device, to_tensor
from cellsde._numerics.jacobians import compute_jacobians
from cellsde._numerics.sampling import sample_indices

from .dynamics import Dynamics, apply_coefficient
from .paths import CHUNK_SIZES, MIN_GPU_PATHS, GrowthMode, Paths, copy_to_device, group_populations, simulate_chunks
from .solver import StepHook


@dataclass(frozen=True, eq=False)
class Process:
    """Dynamics with the units and the times of the data that they were fitted on.

    `x` has shape (..., d), and `t` is one time or one per state. `condition` is in the dynamics' own encoding, with
    shape (features,) for all states or (states, features).
    """

    dynamics: Dynamics
    units: Units
    times: np.ndarray  #: The snapshot times, in the user's unit.
    grid: np.ndarray  #: The model times at which simulations evaluate the coefficients.

    @property
    def time_range(self) -> TimeRange:
        """The times at which the process is defined."""
        return TimeRange(self.times, self.dynamics.reversible, self.dynamics.autonomous)

    @property
    def intensity(self) -> float:
        """The expected number of jumps per cell and time unit, averaged over the fitted cells."""
        jumps, switches = self.dynamics.jumps, self.dynamics.switches
        rate = (0.0 if jumps is None else jumps.rate.item()) + (0.0 if switches is None else switches.mean_rate)
        return rate / self.units.duration

    def compute_drift(
        self, x: ArrayLike, t: ArrayLike | None, condition: ArrayLike | None = None, *, backward: bool = False
    ) -> np.ndarray:
        """Return the drift, with shape (..., d). A `backward` drift is per unit of reversed time."""
        if backward:
            self.time_range.require_reversible("`backward` is True")

        def evaluate_drift(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
            return dynamics.compute_coefficients(x, t, condition, backward=backward).drift

        return self.evaluate_function(evaluate_drift, x, t, self.units.speed, condition=condition)

    def compute_diffusion(self, x: ArrayLike, t: ArrayLike | None, condition: ArrayLike | None = None) -> np.ndarray:
        """Return σ per square root of the time unit: its diagonal, (..., d), or the full matrix, (..., d, d)."""

        def evaluate_diffusion(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
            diffusion = dynamics.compute_coefficients(x, t, condition).diffusion
            return diffusion.expand(*x.shape, -1) if diffusion.ndim > x.ndim else diffusion.expand_as(x)

        unit = self.units.scale / self.units.duration**0.5
        return self.evaluate_function(evaluate_diffusion, x, t, unit, condition=condition)

    def compute_velocity(
        self, x: ArrayLike, t: ArrayLike | None, condition: ArrayLike | None = None, *, device: str = "cpu"
    ) -> np.ndarray:
        """Return the velocity that is reported for cells, with shape (..., d)."""
        function = type(self.dynamics).compute_velocity
        return self.evaluate_function(function, x, t, self.units.speed, device, condition=condition)

    def compute_jacobian(
        self, x: ArrayLike, t: ArrayLike | None, condition: ArrayLike | None = None, *, device: str = "cpu"
    ) -> np.ndarray:
        """Return ∂velocityᵢ/∂xⱼ per time unit, with shape (..., d, d)."""
        x, dimension_count = np.asarray(x), len(self.units.centre)
        required_bytes = x.size * dimension_count * _get_result_dtype(x).itemsize
        require_memory("The Jacobians", required_bytes, "Pass fewer states in `x`.")

        def evaluate_jacobians(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
            return compute_jacobians(lambda states: dynamics.compute_velocity(states, t, condition), x)[1]

        unit = 1 / self.units.duration
        return self.evaluate_function(
            evaluate_jacobians, x, t, unit, device, condition=condition, cost_per_state=dimension_count
        )

    def compute_growth_rate(
        self, x: ArrayLike, t: ArrayLike | None, condition: ArrayLike | None = None, *, device: str = "cpu"
    ) -> np.ndarray:
        """Return the net growth rate per time unit, with shape (...)."""
        if t is None and self.dynamics.growth is not None:
            raise self._create_missing_time_error("The growth rate")

        def evaluate_growth_rate(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
            return (torch.zeros_like(t) if dynamics.growth is None else dynamics.growth(x, t, condition))[:, 0]

        return self.evaluate_function(evaluate_growth_rate, x, t, 1 / self.units.duration, device, condition=condition)

    def simulate_paths(
        self,
        x: np.ndarray,
        start: ArrayLike,
        times: ArrayLike,
        *,
        rng: np.random.Generator,
        condition: ArrayLike | None = None,
        backward: bool = False,
        growth_mode: GrowthMode = "weigh",
        hook: StepHook | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
    ) -> Paths:
        """Return a path from each row of `x`, of shape (paths, d), at the ascending `times`.

        `start` is one start time or one per path. A path is constant before its start (after it, if `backward`).
        `hook` operates in model units. Paths are resampled only forward, and within one start time and condition.
        """
        if backward:
            self.time_range.require_reversible("The requested times require a backward simulation")
        start = np.broadcast_to(self.units.to_model_time(self.time_range.validate_times("start", start)), len(x))
        times = np.atleast_1d(self.units.to_model_time(self.time_range.validate_times("times", times)))
        condition = _broadcast_condition(condition, len(x))
        if growth_mode == "divide" and (backward or self.dynamics.growth is None):
            growth_mode = "weigh"
        shape = (len(times), len(x))
        result = Paths(
            np.empty((*shape, x.shape[1]), _get_result_dtype(x)),
            np.empty(shape),
            np.empty(shape, np.int32),
            np.empty(shape, np.int32),
        )
        chunks = simulate_chunks(
            self.dynamics,
            self.grid,
            self.units.to_model_state(x),
            start,
            times,
            backward=backward,
            growth_mode=growth_mode,
            rng=rng,
            condition=condition,
            hook=hook,
            device=device,
            n_jobs=n_jobs,
        )
        for rows, chunk in chunks:
            result.x[:, rows] = self.units.to_user_state(chunk.x)
            result.weight[:, rows], result.jump_count[:, rows] = chunk.weight, chunk.jump_count
            result.parent_index[:, rows] = rows[chunk.parent_index]
        if growth_mode == "divide":  # Each chunk's weight is an estimate of the size of its population.
            for rows in group_populations(start, condition):
                result.weight[:, rows] = result.weight[:, rows].mean(1, keepdims=True)
        # Initial states are returned exactly, without the rounding error of float32 model units.
        not_started = np.nonzero(times[:, None] >= start if backward else times[:, None] <= start)
        result.x[not_started] = x[not_started[1]]
        return result

    def simulate_bidirectional_paths(
        self, x: np.ndarray, start: np.ndarray, times: np.ndarray, **options: Any
    ) -> Paths:
        """Return paths that run forward to the `times` after each `start`, and backward to the `times` before it."""
        result = self.simulate_paths(x, start, times, **options)
        if (is_before_start := times[:, None] < start).any():
            backward_paths = self.simulate_paths(x, start, times, backward=True, **options)
            result.x[is_before_start] = backward_paths.x[is_before_start]
            result.weight[is_before_start] = backward_paths.weight[is_before_start]
        return result

    @torch.no_grad()
    @limit_threads()
    def evaluate_function(
        self,
        function: Callable[[Dynamics, Tensor, Tensor, Tensor | None], Tensor],
        x: ArrayLike,
        t: ArrayLike | None,
        unit: float,
        device: str = "cpu",
        *,
        condition: ArrayLike | None = None,
        cost_per_state: int = 1,
    ) -> np.ndarray:
        """Return `unit * function(dynamics, x, t, condition)`, evaluated in chunks and in model units.

        `cost_per_state` is the function's memory use as a multiple of the drift's, and divides the chunk size.
        """
        x = np.asarray(x)
        states = self._validate_states(x)
        times = self._resolve_model_times(t, len(states))
        condition = _broadcast_condition(condition, len(states))
        torch_device = resolve_device(device, is_large_workload=len(states) * cost_per_state >= 10 * MIN_GPU_PATHS)
        dynamics = copy_to_device(self.dynamics, torch_device)
        chunk_size, result = max(1, 2 * CHUNK_SIZES[torch_device.type] // cost_per_state), np.empty(0)
        order = times[:, 0].argsort(kind="stable")  # A model may have a fixed cost per distinct time in a chunk.
        for offset in range(0, len(states), chunk_size):
            rows = order[offset : offset + chunk_size]
            values = function(
                dynamics,
                to_tensor(self.units.to_model_state(states[rows]), torch_device),
                to_tensor(times[rows], torch_device),
                None if condition is None else to_tensor(condition[rows], torch_device),
            )
            if not offset:
                result = np.empty((len(states), *values.shape[1:]), _get_result_dtype(x))
            result[rows] = values.cpu().numpy()
        result *= unit
        return result.reshape(*x.shape[:-1], *result.shape[1:])

    def _validate_states(self, x: np.ndarray) -> np.ndarray:
        """Return `x` with shape (states, d), after checking its dtype, shape and values."""
        dimension_count = len(self.units.centre)
        if x.dtype.kind not in "biuf":
            raise TypeError(f"`x` must be an array of real numbers, but its dtype is {x.dtype}.")
        if x.shape[-1:] != (dimension_count,) or not x.size:
            raise ValueError(
                f"`x` must contain finite states of {dimension_count} coordinates, but its shape is {x.shape}."
            )
        if non_finite_count := np.count_nonzero(~np.isfinite(x)):
            raise ValueError(
                f"`x` must contain finite states, but {non_finite_count:,} of its values are NaN or infinite."
            )
        return x.reshape(-1, dimension_count)

    def _resolve_model_times(self, t: ArrayLike | None, state_count: int) -> np.ndarray:
        """Return `t` in model units, with shape (`state_count`, 1). Only an autonomous model accepts `None`."""
        if t is None and not self.dynamics.autonomous:
            raise self._create_missing_time_error("This model")
        user_times = self.time_range.validate_times("t", self.times[0] if t is None else t)
        times = self.units.to_model_time(user_times).astype(np.float32).ravel()
        if len(times) not in {1, state_count}:
            raise ValueError(f"`t` must be one time or one per state, but has {len(times)} for {state_count} states.")
        return np.broadcast_to(times[:, None], (state_count, 1))

    def _create_missing_time_error(self, subject: str) -> ValueError:
        return ValueError(
            f"{subject} depends on time, but `t` is None: pass `t`, from {self.times[0]:g} to {self.times[-1]:g}."
        )


def compute_jump_rates(process: Process, x: np.ndarray) -> np.ndarray:
    """Return the expected number of jumps per time unit at each row of `x`, with shape (states,)."""

    def evaluate_rate(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
        switch_rate = x.new_zeros(len(x)) if dynamics.switches is None else dynamics.switches(x).sum(1)
        return switch_rate if dynamics.jumps is None else switch_rate + dynamics.jumps.rate

    return process.evaluate_function(evaluate_rate, x, process.times[0], 1 / process.units.duration)


def sample_jumps(
    process: Process, x: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `x` at which `count` sampled jumps start, and their displacements, of shape (`count`, d).

    Rows are sampled in proportion to their jump rates. Both results are empty if every rate is 0.
    """
    if not (rates := compute_jump_rates(process, x)).any():
        return np.empty(0, np.intp), x[:0]
    rows, generator = sample_indices(rates, count, rng), create_torch_generator(rng)

    def sample_displacement(dynamics: Dynamics, x: Tensor, t: Tensor, condition: Tensor | None) -> Tensor:
        if dynamics.switches is not None:  # A fit has either switches or constant-rate jumps.
            return dynamics.switches.sample_switches(x, torch.finfo(x.dtype).max, generator)[1]
        jump_scale = dynamics.compute_coefficients(x, t, condition).jump_scale
        if dynamics.jumps is None or jump_scale is None:
            return torch.zeros_like(x)
        return apply_coefficient(jump_scale, dynamics.jumps.sample_jump_sum(torch.ones_like(t), generator), x)

    return rows, process.evaluate_function(sample_displacement, x[rows], process.times[0], process.units.scale)


def _broadcast_condition(condition: ArrayLike | None, row_count: int) -> np.ndarray | None:
    """Return `condition` with shape (`row_count`, features), or `None` for `None`."""
    if condition is None:
        return None
    values = np.atleast_2d(condition)
    return np.broadcast_to(values, (row_count, values.shape[1]))


def _get_result_dtype(x: np.ndarray) -> np.dtype:
    """Return float32 for float32 input, and float64 otherwise."""
    return np.dtype(np.float32 if x.dtype == np.float32 else np.float64)
