"""Simulation of many paths in model units, in chunks whose results are independent of the number of workers."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsde._data.time_range import round_to_times
from cellsde._numerics.devices import limit_threads, resolve_device, to_tensor
from cellsde._numerics.execution import run_tasks
from cellsde._numerics.sampling import compute_tree_order, sample_systematic

from .dynamics import CoefficientFunction, Coefficients, Dynamics
from .solver import StepHook, integrate_euler_maruyama

logger = logging.getLogger(__name__)

#: Paths per chunk, by device type. On a CPU a chunk's activations fit in the cache; a GPU needs more to be saturated.
CHUNK_SIZES = {"cpu": 2048, "cuda": 262_144}
#: The path count from which a GPU is faster than the CPU.
MIN_GPU_PATHS = 5000
#: Paths are resampled at every saved time and after at most this many steps, before their weights degenerate.
MAX_STEPS_BETWEEN_RESAMPLING = 8

#: The effect of growth: `"weigh"` accumulates it in path weights, `"divide"` resamples the paths by those weights.
type GrowthMode = Literal["weigh", "divide", "ignore"]


class Paths(NamedTuple):
    """Simulated cells. Every array has shape (times, paths), and `x` has a third axis of coordinates."""

    x: np.ndarray
    weight: np.ndarray  #: The expected descendant count per initial cell.
    jump_count: np.ndarray  #: The number of jumps since the start.
    #: The path index of the ancestor at the previous time, or at the start. Without resampling it is the path's own.
    parent_index: np.ndarray


class Schedule(NamedTuple):
    """The times at which the solver steps, in the direction of the simulation."""

    times: np.ndarray
    is_evaluated: np.ndarray  #: Whether the coefficients are recomputed at each time.
    is_saved: np.ndarray  #: Whether the paths are returned at each time.


def copy_to_device(dynamics: Dynamics, device: torch.device) -> Dynamics:
    """Return `dynamics` itself for the CPU, and otherwise a copy on `device`."""
    return dynamics if device.type == "cpu" else deepcopy(dynamics).to(device)


def simulate_chunks(
    dynamics: Dynamics,
    grid: np.ndarray,
    x: np.ndarray,
    start_times: np.ndarray,
    times: np.ndarray,
    *,
    backward: bool,
    growth_mode: GrowthMode,
    rng: np.random.Generator,
    condition: np.ndarray | None = None,
    hook: StepHook | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
) -> Iterator[tuple[np.ndarray, Paths]]:
    """Yield the row indices of each chunk of `x`, of shape (paths, d), and its paths at the ascending `times`.

    `start_times` has shape (paths,) and `condition` (paths, features). The coefficients are evaluated on `grid`.
    """
    torch_device = resolve_device(device, is_large_workload=len(x) >= MIN_GPU_PATHS)
    logger.info("Simulating %d paths %s on %s.", len(x), "backward" if backward else "forward", torch_device)
    chunk_size = CHUNK_SIZES[torch_device.type]
    if growth_mode == "divide":
        chunks = _split_populations(group_populations(start_times, condition), chunk_size)
    else:
        chunks = np.split(np.arange(len(x)), range(chunk_size, len(x), chunk_size))
    schedule = _build_schedule(grid, start_times, times, backward=backward)
    simulate_chunk = partial(
        _simulate_chunk, dynamics, schedule, backward=backward, growth_mode=growth_mode, hook=hook, device=torch_device
    )
    tasks = [
        partial(simulate_chunk, x[rows], start_times[rows], None if condition is None else condition[rows], seed)
        for rows, seed in zip(chunks, rng.integers(2**63, size=len(chunks)), strict=True)
    ]
    yield from zip(chunks, run_tasks(tasks, n_jobs), strict=True)


def group_populations(start_times: np.ndarray, condition: np.ndarray | None) -> list[np.ndarray]:
    """Return the path indices for each distinct combination of start time and condition.

    Paths are resampled within one such population, so a path index keeps its start time and its condition.
    """
    keys = start_times[:, None] if condition is None else np.column_stack([start_times, condition])
    order = np.lexsort(keys.T[::-1])
    return np.split(order, np.flatnonzero(np.diff(keys[order], axis=0).any(1)) + 1)


def resample_parent_indices(x: Tensor, log_weight: Tensor, rng: np.random.Generator) -> Tensor:
    """Return the parent index of each path after systematic resampling by `log_weight`, with shape (paths,).

    A path that is selected keeps its index, and its further copies replace the paths that are not selected.
    """
    weights = log_weight.double().softmax(0).cpu().numpy()
    # In k-d tree order the resampling is spatially stratified, so the path count of a region does not random-walk.
    order = compute_tree_order(x.cpu().numpy())
    copy_counts = np.bincount(order[sample_systematic(weights[order], len(weights), rng)], minlength=len(weights))
    parent_indices = np.arange(len(weights))
    parent_indices[copy_counts == 0] = parent_indices.repeat((copy_counts - 1).clip(min=0))
    return torch.as_tensor(parent_indices, device=log_weight.device)


def _split_populations(populations: list[np.ndarray], chunk_size: int) -> list[np.ndarray]:
    """Return strided chunks of at most `chunk_size` indices, so that each chunk samples its population uniformly."""
    chunks = []
    for rows in populations:
        chunk_count = math.ceil(len(rows) / chunk_size)
        chunks += [rows[offset::chunk_count] for offset in range(chunk_count)]
    return chunks


def _build_schedule(grid: np.ndarray, start_times: np.ndarray, times: np.ndarray, *, backward: bool) -> Schedule:
    """Return the union of `times` and the model's `grid`, which is extended with its first and last step size."""
    earliest = times[0] if backward else min(start_times.min(), times[0])
    latest = max(start_times.max(), times[-1]) if backward else times[-1]
    lower_extension = np.arange(grid[0], earliest, grid[0] - grid[1])[1:]
    upper_extension = np.arange(grid[-1], latest, grid[-1] - grid[-2])[1:]
    requested_times = np.union1d(times, [earliest, latest])
    knots = round_to_times(np.concatenate([lower_extension, grid, upper_extension]), requested_times, 1e-9)
    step_times = np.union1d(knots[(earliest <= knots) & (knots <= latest)], requested_times)[:: -1 if backward else 1]
    return Schedule(step_times, np.isin(step_times, knots), np.isin(step_times, times))


class _CoefficientCache:
    """Keeps the coefficients constant between the model's grid times, so that saved times do not change the process."""

    def __init__(self, compute_coefficients: CoefficientFunction, is_evaluated: np.ndarray) -> None:
        self._compute_coefficients, self._is_evaluated = compute_coefficients, iter(is_evaluated)
        self._cached: Coefficients | None = None

    def __call__(self, x: Tensor, t: Tensor, condition: Tensor | None) -> Coefficients:
        if next(self._is_evaluated) or self._cached is None:
            self._cached = self._compute_coefficients(x, t, condition)
        return self._cached

    def reindex_paths(self, parent_indices: Tensor) -> None:
        """Replace the cached coefficients of each path with those of its parent."""
        if self._cached is not None:
            drift, diffusion, *optional = self._cached
            self._cached = Coefficients(
                drift[parent_indices],
                _select_rows(diffusion, parent_indices),
                *(None if value is None else _select_rows(value, parent_indices) for value in optional),
            )


def _select_rows(coefficient: Tensor, rows: Tensor) -> Tensor:
    """Return the `rows` of `coefficient`, or `coefficient` itself if it broadcasts over the paths."""
    return coefficient[rows] if coefficient.ndim > 1 and len(coefficient) > 1 else coefficient


@torch.no_grad()
@limit_threads()
def _simulate_chunk(
    dynamics: Dynamics,
    schedule: Schedule,
    initial_states: np.ndarray,
    start_times: np.ndarray,
    condition: np.ndarray | None,
    seed: int,
    *,
    backward: bool,
    growth_mode: GrowthMode,
    hook: StepHook | None,
    device: torch.device,
) -> Paths:
    """Return the paths from `initial_states` at the saved times of `schedule`, in ascending order of time."""
    dynamics = copy_to_device(dynamics, device)
    x, start, times = (to_tensor(array, device) for array in (initial_states, start_times, schedule.times))
    grid = (torch.minimum if backward else torch.maximum)(times[:, None, None], start[:, None])
    cache = _CoefficientCache(partial(dynamics.compute_coefficients, backward=backward), schedule.is_evaluated)
    generator, rng = torch.Generator(device).manual_seed(int(seed)), np.random.default_rng(seed)
    integrate = partial(
        integrate_euler_maruyama,
        cache,
        condition=None if condition is None else to_tensor(condition, device),
        jumps=dynamics.jumps,
        switches=dynamics.switches,
        growth=None if growth_mode == "ignore" else dynamics.growth,
        hook=hook,
    )

    log_weight = jump_count = torch.zeros_like(start)
    parent_index = identity = torch.arange(len(x), device=device)
    saved = [(x, log_weight, jump_count, identity)] if schedule.is_saved[0] else []
    boundaries = np.union1d(np.flatnonzero(schedule.is_saved), np.arange(0, len(times), MAX_STEPS_BETWEEN_RESAMPLING))
    for first, last in pairwise(boundaries):
        step = deque(integrate(x, grid[first : last + 1], generator), maxlen=1)[0]
        x, log_weight, jump_count = step.x, log_weight + step.log_weight[:, 0], jump_count + step.jump_count[:, 0]
        if growth_mode == "divide" and log_weight.isfinite().all() and x.isfinite().all():
            selected = resample_parent_indices(x, log_weight, rng)
            cache.reindex_paths(selected)
            x, jump_count, parent_index = x[selected], jump_count[selected], parent_index[selected]
            # Resampled paths have equal weights, with the same mean as before.
            log_weight = (log_weight.logsumexp(0) - math.log(len(log_weight))).expand_as(log_weight)
        if schedule.is_saved[last]:
            saved.append((x, log_weight, jump_count, parent_index))
            parent_index = identity

    x, log_weight, jump_count, parent_index = (
        torch.stack(values[:: -1 if backward else 1]) for values in zip(*saved, strict=True)
    )
    weight = log_weight.double().exp()
    if not (is_finite := x.isfinite().all(-1) & weight.isfinite()).all():
        raise FloatingPointError(
            f"The states or weights of {int((~is_finite.all(0)).sum()):,} of {x.shape[1]:,} paths in a chunk grew "
            "without bound. Simulate over a shorter time."
        )
    return Paths(x.cpu().numpy(), weight.cpu().numpy(), jump_count.int().cpu().numpy(), parent_index.cpu().numpy())
