"""Multilayer perceptrons whose initial weights come from a local generator."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class MLP(nn.Module):
    """A perceptron with the layer widths `sizes`, from the input to the output.

    With `ensemble_size`, it is that many independent perceptrons, which map (ensemble_size, n, inputs) in one batched
    product. The last layer is initialized to zero. Without `generator` all layers are, for loading stored weights.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        generator: torch.Generator | None = None,
        *,
        ensemble_size: int | None = None,
        activation: Callable[[Tensor], Tensor] = nn.functional.silu,
    ) -> None:
        super().__init__()
        self.activation = activation
        batch_shape = () if ensemble_size is None else (ensemble_size,)
        weights = [torch.zeros(*batch_shape, fan_in, fan_out) for fan_in, fan_out in pairwise(sizes)]
        biases = [torch.zeros(*batch_shape, 1, fan_out) for fan_out in sizes[1:]]
        if generator is not None:
            for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
                bound = weight.shape[-2] ** -0.5
                weight.uniform_(-bound, bound, generator=generator)
                bias.uniform_(-bound, bound, generator=generator)
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)
        # Indexing a ParameterList takes as long as the matrix product of a small layer.
        self._layers = list(zip(self.weights, self.biases, strict=True))

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        """Return the outputs, of shape (..., outputs), of all ensemble members or of the one with index `member`."""
        layers = self._layers if member is None else [(weight[member], bias[member]) for weight, bias in self._layers]
        is_batched = layers[0][0].ndim == 3
        apply_affine = torch.baddbmm if is_batched else torch.addmm
        hidden = x.flatten(int(is_batched), -2)
        for weight, bias in layers[:-1]:
            hidden = self.activation(apply_affine(bias, hidden, weight))
        weight, bias = layers[-1]
        return apply_affine(bias, hidden, weight).view(*x.shape[:-1], -1)
