"""The coupling's growth rates as a function of state and time, for models without a mixture of their own."""

import numpy as np

from cellsde._sde.growth import LandmarkGrowth

from .coupling import Coupling
from .interpolants import Interpolant, build_interpolants, compute_waypoints
from .mixtures import Mixture

#: The distance between the landmarks of consecutive intervals, in model units. It exceeds any distance within one.
INTERVAL_GAP = 10.0
#: The minimum cell count of a landmark. A smaller component would set the rate of far more states than its own.
MIN_LANDMARK_SIZE = 3


def build_landmark_growth(coupling: Coupling, times: np.ndarray, *, learned: bool = True) -> LandmarkGrowth | None:
    """Return the result of `build_interpolant_growth` for the intervals of `coupling`."""
    return build_interpolant_growth(build_interpolants(coupling), times, learned=learned)


def build_interpolant_growth(
    interpolants: list[Interpolant], times: np.ndarray, *, learned: bool = True
) -> LandmarkGrowth | None:
    """Return the growth that assigns each state the rate of its nearest waypoint, or None if all rates are 0.

    Unless `learned`, only the known rates apply. That is always so after the last snapshot, because learned rates
    include the sampling bias of particular snapshots.
    """
    rates = [each.interval.rates if learned else each.interval.known_rates for each in interpolants]
    if not np.concatenate(rates).any():
        return None
    waypoints, last = compute_waypoints(interpolants), interpolants[-1]
    masks = [_get_min_size_mask(interpolant.source) for interpolant in interpolants]
    landmarks = [
        *(np.concatenate(points[:, mask]) for points, mask in zip(waypoints, masks, strict=True)),
        last.destinations[masks[-1]],
    ]
    waypoint_rates = (np.tile(values[mask], len(waypoints[0])) for values, mask in zip(rates, masks, strict=True))
    return LandmarkGrowth(
        np.concatenate(landmarks),
        np.repeat(np.arange(len(times)), list(map(len, landmarks))),
        np.concatenate([*waypoint_rates, last.interval.known_rates[masks[-1]]]),
        np.append(times[:-1], [np.nextafter(np.float32(times[-1]), np.inf), np.inf]),
        INTERVAL_GAP,
        1,
    )


def _get_min_size_mask(mixture: Mixture) -> np.ndarray:
    """Return the mask of the components with at least `MIN_LANDMARK_SIZE` cells, or else of the largest ones."""
    sizes = np.bincount(mixture.labels)
    return sizes >= min(MIN_LANDMARK_SIZE, int(sizes.max()))
