"""The conversion between the user's units and model units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Units:
    """In model units, time runs from 0 to 1, and the cells have mean 0 and a mean variance of 1 per axis.

    All axes have the same `scale`, which preserves the ratios of distances in the user's basis.
    """

    centre: np.ndarray
    scale: float
    start: float
    duration: float

    @classmethod
    def from_snapshots(cls, snapshots: Sequence[np.ndarray], times: np.ndarray) -> Self:
        """Return the units for equally weighted `snapshots`, each of shape (cells, d), at the ascending `times`."""
        # Subtracting one cell makes the variance of a constant axis exactly 0.
        origin = snapshots[0][0].astype(np.float64)
        means = np.array([(x - origin).mean(0) for x in snapshots])
        variance = np.mean([(x - origin).var(0) for x in snapshots], axis=0) + means.var(0)
        if not variance.any():
            raise ValueError(
                "Apart from outliers, all cells have the same coordinates, but a fit requires a positive variance on "
                "at least one axis. Check `basis`."
            )
        scale = np.sqrt(variance[variance > 0].mean())
        return cls(origin + means.mean(0), float(scale), float(times[0]), float(times[-1] - times[0]))

    def to_model_state(self, x: ArrayLike) -> np.ndarray:
        """Return the states `x` in model units and float32. They are centered in float64 before the cast."""
        return ((np.asarray(x) - self.centre) / self.scale).astype(np.float32)

    def to_user_state(self, x: np.ndarray) -> np.ndarray:
        """Return the states `x` in the user's units and float64."""
        return x.astype(np.float64) * self.scale + self.centre

    def to_model_time(self, t: ArrayLike) -> np.ndarray:
        """Return the times `t` in model units."""
        return (np.asarray(t, dtype=np.float64) - self.start) / self.duration

    def to_user_time(self, t: ArrayLike) -> np.ndarray:
        """Return the times `t` in the user's unit."""
        return np.asarray(t, dtype=np.float64) * self.duration + self.start

    @property
    def speed(self) -> float:
        """One model unit of velocity, in the user's units."""
        return self.scale / self.duration
