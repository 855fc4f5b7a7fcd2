"""Growth or motion: a change in shares is motion as far as cells are seen on the way.

Cheap growth explains a conversion as one type dying while another divides. So the mass that dies is paired with the
mass that multiplies, and the cells are counted that lie on the line between the two.
"""

import numpy as np

from cellsde._numerics.transport import compute_cost_matrix, solve_transport

from .mixtures import Mixture

#: The middle half of a line is cut into three stretches, and each must hold cells.
STRETCHES = np.linspace(0.25, 0.75, 4)
#: A cell is on a line within this many of the components' radii, or within this share of the line's length. A radius
#: is measured on the few cells that a component was fitted to, and others of their kind lie farther out.
RADII, SLOPE = 1.35, 0.15
#: The steps that a line's ends take toward the nearest mode.
MEAN_SHIFTS = 2
#: Cells are taken to spend at least this share of an interval on the way, which limits the flow that a few can carry.
MIN_TRANSIT = 0.25


def project_onto_lines(x: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the position of each cell along each line, and its squared distance from it, both of shape (n, lines).

    `x` has shape (n, d), and `starts` and `ends` have shape (lines, d). Positions are 0 at `starts` and 1 at `ends`.
    """
    directions = ends - starts
    squared_lengths = (directions**2).sum(1) + 1e-12
    positions = (x @ directions.T - (starts * directions).sum(1)) / squared_lengths
    squared_start_distances = (x**2).sum(1, keepdims=True) - 2 * x @ starts.T + (starts**2).sum(1)
    return positions, squared_start_distances - positions**2 * squared_lengths


def count_intermediate_cells(positions: np.ndarray, center: float, half_width: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of `positions` within `half_width` of `center`, and the number expected there from the tails.

    `positions` has shape (n, ...), and the counts have shape (...). The populations at 0 and 1 are assumed to be
    symmetric, so their tails are counted in the reflections of the window about 0 and about 1.
    """
    intermediate, before_start, after_end = (
        _near(positions, window_center, half_width).sum(0) for window_center in (center, -center, 2 - center)
    )
    return intermediate, before_start + after_end


def take_back(
    source: Mixture,
    before: np.ndarray,
    grown: np.ndarray,
    early: np.ndarray,
    late: np.ndarray,
    permitted: np.ndarray,
    pace: float = 1.0,
) -> np.ndarray:
    """Give the sources' shares after growth, less the growth that cells in transit show to be motion.

    `before` and `grown` are the shares before and after growth. `early` and `late` are cells of the two snapshots, the
    latter moved back by the mean move. `permitted` says which source can become which. `pace` is how many
    times faster than usual cells may be on the way.
    """
    lost, gained = (before - grown).clip(min=0), (grown - before).clip(min=0)
    if min(lost.sum(), gained.sum()) < 1e-9:
        return grown
    lines = solve_transport(compute_cost_matrix(source.means, source.means, squared=True), lost, gained)
    dying, dividing = lines.source, lines.target
    early_positions, late_positions = (_compute_positions(x, source, dying, dividing) for x in (early, late))

    left = _near(early_positions, 0).mean(0) * lost[dying] / before[dying]
    arrived = _near(late_positions, 1).mean(0) * gained[dividing] / grown[dividing]
    needed = MIN_TRANSIT / pace * (1 + np.minimum(left, arrived) * (len(early) + len(late)))
    seen = _in_transit(_between_modes(np.concatenate([early_positions, late_positions])))
    moved = lost.sum() * lines.mass * (seen / needed).clip(0, 1) * permitted[dying, dividing]
    return grown + np.bincount(dying, moved, len(grown)) - np.bincount(dividing, moved, len(grown))


def _compute_positions(x: np.ndarray, mixture: Mixture, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Place cells on lines between components, from 0 at the start to 1 at the end. Cells off a line are at ∞."""
    positions, squared_offsets = project_onto_lines(x, mixture.means[starts], mixture.means[ends])
    squared_lengths = ((mixture.means[ends] - mixture.means[starts]) ** 2).sum(1) + 1e-12
    squared_radii = (mixture.variances[starts] + mixture.variances[ends]).sum(1) / 2
    on_line = squared_offsets < np.maximum(RADII**2 * squared_radii, SLOPE**2 * squared_lengths)
    return np.where(on_line, positions, np.inf)


def _near(positions: np.ndarray, position: float | np.ndarray, reach: float = 1 / 6) -> np.ndarray:
    return abs(positions - position) < reach


def _between_modes(positions: np.ndarray) -> np.ndarray:
    """Move each line's ends to where the cells near them are densest, since a component may be a population's flank."""
    ends = np.repeat([[[0.0]], [[1.0]]], positions.shape[1], axis=2)
    for _ in range(MEAN_SHIFTS):
        near = _near(positions, ends, STRETCHES[0])
        ends += np.where(near, positions - ends, 0).sum(1, keepdims=True) / (near.sum(1, keepdims=True) + 1)
    return (positions - ends[0]) / (ends[1] - ends[0]).clip(min=STRETCHES[0])


def _in_transit(positions: np.ndarray) -> np.ndarray:
    """Estimate the cells on each line from its emptiest stretch, less one standard error of the count."""
    length = STRETCHES[1] - STRETCHES[0]

    def count(position: float) -> np.ndarray:
        return _near(positions, position, length / 2).sum(0)

    at_ends, estimates = np.sqrt(count(0) * count(1)), []
    for middle in STRETCHES[:-1] + length / 2:
        between, tails = count_intermediate_cells(positions, middle, length / 2)
        # In a valley, cells may be the tails of the two ends. Those have as many on their far sides.
        tails = np.where(between < at_ends / 2, tails, 0)
        estimates.append((between - tails - np.sqrt(between + tails)) / length)
    return np.min(estimates, axis=0)
