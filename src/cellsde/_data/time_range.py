"""The times at which a model is defined, and grids of such times."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

#: An autonomous model extrapolates over at most this multiple of its fitted duration.
MAX_EXTRAPOLATION_FACTOR = 100


def round_to_times(t: np.ndarray, reference_times: np.ndarray, tolerance: float = 1e-6) -> np.ndarray:
    """Return `t` with each entry that is close to one of the ascending `reference_times` replaced by that time.

    `tolerance` is relative to the range of `reference_times`.
    """
    nearest = reference_times[np.searchsorted((reference_times[:-1] + reference_times[1:]) / 2, t)]
    return np.where(abs(t - nearest) <= tolerance * np.ptp(reference_times), nearest, t)


def build_time_grid(knots: np.ndarray, step_count: int = 50) -> np.ndarray:
    """Return an ascending grid that contains the `knots`, with at least `step_count` steps and 2 per interval."""
    step_counts = np.ceil(step_count * np.diff(knots) / np.ptp(knots) - 1e-9).astype(int).clip(2)
    grids = [np.linspace(*bounds, count + 1) for bounds, count in zip(pairwise(knots), step_counts, strict=True)]
    return np.unique(np.concatenate(grids))


@dataclass(frozen=True)
class TimeRange:
    """A model's snapshot times, in the user's unit, and whether it runs backward and extrapolates."""

    times: np.ndarray
    reversible: bool
    autonomous: bool

    def validate_times(self, name: str, times: ArrayLike) -> np.ndarray:
        """Return `times` in float64, with rounding errors at the snapshot times removed.

        A time at which the model is undefined raises `ValueError` for the parameter `name`.
        """
        first, last = self.times[[0, -1]]
        t = np.asarray(times, dtype=np.float64)
        if (non_finite := t[~np.isfinite(t)]).size:
            raise ValueError(f"`{name}` must be finite, but contains {non_finite[0]}.")
        t = round_to_times(t, self.times)
        margin = MAX_EXTRAPOLATION_FACTOR * (last - first) if self.autonomous else 0
        if (outside := t[(t < first - margin) | (t > last + margin)]).size:
            explanation = (
                f"extrapolates over at most {MAX_EXTRAPOLATION_FACTOR} times that duration. Choose a nearer time."
                if self.autonomous
                else "is undefined outside that range. Choose a time inside it, or fit a jump diffusion."
            )
            raise ValueError(
                f"`{name}` contains {outside[0]:.10g}, but the model was fitted from {first:.10g} to {last:.10g} and "
                f"{explanation}"
            )
        return t

    def require_reversible(self, reason: str) -> None:
        """Raise `ValueError` unless the model runs backward. The message starts with `reason`."""
        if not self.reversible:
            raise ValueError(f"{reason}, but this model doesn't run backward. Fit one that does with `tl.fit_fbsde`.")
