"""Brute-force nearest-neighbor search by matrix products, for tensors on any device."""

from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

#: Pairwise distances per block, by device type. On a CPU a block fits in the cache.
BLOCK_SIZES = {"cpu": 2**18, "cuda": 2**28}
#: Up to this `k`, repeated `argmin` is faster on a CPU than a partial sort.
MAX_ARGMIN_NEIGHBORS = 32


class BruteForceSearch(nn.Module):
    """A search among `cells`, of shape (n, d). They must be centered, or the expanded squares lose precision."""

    _half_squared_norms: Tensor
    _negated_columns: Tensor

    def __init__(self, cells: Tensor) -> None:
        super().__init__()
        self.register_buffer("_half_squared_norms", cells.square().sum(1) / 2, persistent=False)
        self.register_buffer("_negated_columns", -cells.T.contiguous(), persistent=False)

    def forward(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the ascending distances from `x` to the `k` nearest cells and their indices, both (points, k)."""
        return _NeighborQuery.apply(x, self._half_squared_norms, self._negated_columns, k)


class _NeighborQuery(torch.autograd.Function):
    """The search as one non-differentiable operation, so that it can read NumPy views under `torch.func` transforms."""

    @staticmethod
    @override
    def forward(x: Tensor, half_squared_norms: Tensor, negated_columns: Tensor, k: int) -> tuple[Tensor, Tensor]:
        blocks = x.split(max(32, BLOCK_SIZES[x.device.type] // len(half_squared_norms)))
        results = [_select_smallest(torch.addmm(half_squared_norms, block, negated_columns), k) for block in blocks]
        scores, indices = map(torch.cat, zip(*results, strict=True))
        return (2 * scores + x.square().sum(1, keepdim=True)).clamp(min=0).sqrt(), indices

    @staticmethod
    @override
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(*output)


def _select_smallest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` smallest entries of each row, ascending, and their column indices. `scores` is overwritten."""
    if scores.device.type != "cpu" or k > MAX_ARGMIN_NEIGHBORS:
        return scores.topk(k, largest=False)
    remaining, rows = scores.numpy(), np.arange(len(scores))
    values, columns = np.empty((k, len(rows)), remaining.dtype), np.empty((k, len(rows)), np.int64)
    for rank in range(k):
        columns[rank] = remaining.argmin(1)
        values[rank] = remaining[rows, columns[rank]]
        remaining[rows, columns[rank]] = np.inf
    return torch.from_numpy(values.T), torch.from_numpy(columns.T)
