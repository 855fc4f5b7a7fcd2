"""Jacobians of vector fields, by automatic differentiation."""

from collections.abc import Callable

import torch
from torch import Tensor


def compute_jacobians(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values of `function` at the rows of `x`, shape (n, outputs), and its Jacobians, (n, outputs, d).

    Each output row must depend only on the same row of `x`, of shape (n, d). Both results are differentiable.
    """

    def sum_rows(states: Tensor) -> tuple[Tensor, Tensor]:
        values = function(states)
        return values.sum(0), values

    # The rows are independent, so the Jacobian of their sum contains the Jacobian of each. Unlike `vmap` over the rows,
    # this allows `function` to branch on the values of its tensors.
    jacobians, values = torch.func.jacrev(sum_rows, has_aux=True)(x)
    return values, jacobians.transpose(0, 1)
