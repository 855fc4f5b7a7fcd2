"""The training loop of every model."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .devices import create_torch_generator, resolve_device, to_tensor
from .execution import show_progress

#: The number of updates between copies of the losses from the device, which are checked for NaN and infinity.
LOSS_CHECK_INTERVAL = 25


def compute_one_cycle_factor(progress: float) -> float:
    """Return the learning-rate factor at `progress` in [0, 1]: a linear warm-up for a tenth, then cosine decay."""
    return min(0.04 + 9.6 * progress, 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2)


@dataclass
class Objective:
    """Named loss terms, and the parameters with respect to which Adam minimizes their sum."""

    parameters: Iterable[Tensor]
    terms: Callable[[int], Mapping[str, Tensor]]  #: Maps the step index to scalar losses.
    learning_rate: float
    schedule: Callable[[float], float] = compute_one_cycle_factor
    betas: tuple[float, float] = (0.9, 0.99)
    max_norm: float | None = None  #: The norm to which the gradient is clipped.
    repeats: int = 1  #: Consecutive optimizer steps before the next objective is updated.
    learning_rate_multiplier: Callable[[Tensor], float] = lambda _: 1.0  #: Maps a parameter to its factor.

    def __post_init__(self) -> None:
        self._parameters = [parameter for parameter in self.parameters if parameter.requires_grad]
        groups: dict[float, list[Tensor]] = {}
        for parameter in self._parameters:
            groups.setdefault(self.learning_rate_multiplier(parameter), []).append(parameter)
        self._optimizer = torch.optim.Adam(
            [{"params": group, "multiplier": multiplier} for multiplier, group in groups.items()],
            betas=self.betas,
            fused=True,
        )

    def update_parameters(self, step: int, update_count: int) -> dict[str, Tensor]:
        """Take `repeats` optimizer steps at the learning rate for `step` of `update_count`; return the last losses."""
        for group in self._optimizer.param_groups:
            group["lr"] = group["multiplier"] * self.learning_rate * self.schedule(step / update_count)
        for _ in range(self.repeats):
            terms = self.terms(step)
            self._optimizer.zero_grad()
            torch.stack(list(terms.values())).sum().backward(inputs=self._parameters)
            if self.max_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._parameters, self.max_norm)
            self._optimizer.step()
        return {name: term.detach() for name, term in terms.items()}


class TrainingContext:
    """The random generators, device, progress setting and loss history of one fit."""

    def __init__(self, rng: np.random.Generator, device: str = "cpu", *, progress: bool = False) -> None:
        self.rng, self.progress = rng, progress
        self.device = resolve_device(device, is_large_workload=False)
        self.weight_init_generator = create_torch_generator(rng)  #: On the CPU, where weights are initialized.
        self.generator = create_torch_generator(rng, self.device)
        self._records: list[tuple[str, int, str, float]] = []

    def to_tensor(self, array: ArrayLike) -> Tensor:
        """Return a float32 copy of `array` on the training device."""
        return to_tensor(array, self.device)

    @property
    def history(self) -> pd.DataFrame:
        """The `value` of each loss `term` at each `step` of each `stage`."""
        return pd.DataFrame(self._records, columns=["stage", "step", "term", "value"])

    @torch.enable_grad()
    def train_stage(self, stage: str, update_count: int, *objectives: Objective) -> None:
        """Update the `objectives` alternately, `update_count` times. A non-finite loss raises `FloatingPointError`."""
        pending: list[tuple[int, str, Tensor]] = []
        for step in show_progress(range(update_count), stage, update_count, "step", enabled=self.progress):
            for objective in objectives:
                pending += [(step, *item) for item in objective.update_parameters(step, update_count).items()]
            if (step + 1) % LOSS_CHECK_INTERVAL == 0 or step + 1 == update_count:
                self._record_losses(stage, pending)
                pending = []

    def _record_losses(self, stage: str, losses: list[tuple[int, str, Tensor]]) -> None:
        values = torch.stack([loss for *_, loss in losses]).tolist()
        for (step, name, _), value in zip(losses, values, strict=True):
            if not math.isfinite(value):
                raise FloatingPointError(f"The {name} term became {value} at step {step} of the {stage} stage.")
            self._records.append((stage, step, name, value))
