"""Net growth rates (births minus deaths), and the path weights that follow from them. All in model units."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.devices import to_tensor
from cellsde._numerics.search import BruteForceSearch

#: Maps `(x, t, condition)` to the net growth rate, of shape (..., n, 1).
type GrowthFunction = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def integrate_growth_rate(
    growth: GrowthFunction, start: Tensor, end: Tensor, t: Tensor, signed_dt: Tensor, condition: Tensor | None = None
) -> Tensor:
    """Return the log descendant count of a step from the states `start` at `t` to `end`, with shape (..., n, 1).

    The integral uses the midpoint rule. `signed_dt` is negative for a backward step.
    """
    return growth((start + end) / 2, t + signed_dt / 2, condition) * signed_dt


def compute_growth_weights(
    growth: GrowthFunction | None, time_course: NormalizedTimeCourse, snapshot_index: int, duration: float
) -> np.ndarray:
    """Return a snapshot's cell weights times the descendant counts after `duration`, normalized to a sum of 1.

    The paths are not known yet, so each cell is held at its observed state.
    """
    weights = time_course.weights[snapshot_index]
    if growth is None:
        return weights
    x, t = to_tensor(time_course.cells[snapshot_index], "cpu"), to_tensor([[time_course.times[snapshot_index]]], "cpu")
    log_descendant_counts = integrate_growth_rate(growth, x, x, t, to_tensor(duration, "cpu"))[:, 0]
    weights = weights * log_descendant_counts.double().softmax(0).numpy()
    return weights / weights.sum()


class LandmarkGrowth(nn.Module):
    """A piecewise constant growth rate: the mean of `rates` over the `n_neighbors` nearest `landmarks`.

    `snapshots` holds each landmark's interval index, and `times` the boundaries of the intervals. Consecutive intervals
    are `snapshot_gap` apart on an additional axis, so that a state is nearest to the landmarks of its own interval.
    """

    _rates: Tensor
    _interior_times: Tensor

    def __init__(
        self,
        landmarks: np.ndarray,
        snapshots: np.ndarray,
        rates: np.ndarray,
        times: np.ndarray,
        snapshot_gap: float,
        n_neighbors: int,
    ) -> None:
        super().__init__()
        self.landmarks, self.snapshots, self.rates, self.times = landmarks, snapshots, rates, times
        self.snapshot_gap, self.n_neighbors = snapshot_gap, n_neighbors
        self._search = BruteForceSearch(to_tensor(np.column_stack([landmarks, snapshot_gap * snapshots]), "cpu"))
        self.register_buffer("_rates", to_tensor(rates, "cpu"), persistent=False)
        self.register_buffer("_interior_times", to_tensor(times[1:-1], "cpu"), persistent=False)

    def forward(self, x: Tensor, t: Tensor, condition: Tensor | None = None) -> Tensor:
        """Return the net growth rate, with shape (..., n, 1). It is the same for every `condition`."""
        interval = torch.bucketize(t.contiguous(), self._interior_times, right=True).expand(*x.shape[:-1], 1)
        queries = torch.cat([x.detach(), self.snapshot_gap * interval], -1).flatten(end_dim=-2)
        # The search requires finite queries. The caller raises an error for a path that diverged.
        indices = self._search(queries.clamp(-1e6, 1e6).nan_to_num(), min(self.n_neighbors, len(self.rates)))[1]
        return self._rates[indices].mean(1).view(interval.shape)
