import numpy as np

from cellsde._analysis.streamlines import trace_streamlines
from cellsde._analysis.velocity_grid import build_velocity_grid


def trace_cell_velocities(xy, velocity):
    return trace_streamlines(build_velocity_grid(xy, velocity, xy, size=120, smooth=1), 0.0225)


def test_both_branches_of_thin_fork_with_gap_have_continuous_lines():
    rng = np.random.default_rng(0)
    x, side = rng.uniform(size=2000), rng.choice([-1, 1], 2000)
    distance_from_branch_point = (x - 0.3).clip(0)
    xy = np.column_stack([x, side * distance_from_branch_point**2 + rng.normal(scale=0.002, size=2000)])
    # The directions are noisy, and biased away from the branch by 0.2 radians.
    angle = np.arctan(2 * side * distance_from_branch_point) + 0.2 + rng.normal(scale=0.3, size=2000)
    is_sampled = abs(x - 0.7) > 0.025
    lines = trace_cell_velocities(xy[is_sampled], np.column_stack([np.cos(angle), np.sin(angle)])[is_sampled])
    continuous_lines = [line for line in lines if line[0, 0] < 0.5 and line[-1, 0] > 0.95]
    assert {np.sign(line[-1, 1]) for line in continuous_lines} == {-1, 1}
    assert min(line[0, 0] for line in continuous_lines) < 0.05


def test_lines_in_broad_clusters_are_straight_and_do_not_cross_wide_gap():
    xy = np.random.default_rng(0).uniform(size=(3000, 2)) * [0.4, 1] + np.repeat([[0, 0], [0.6, 0]], 1500, axis=0)
    lines = trace_cell_velocities(xy, np.tile([1.0, 0.5], (3000, 1)))
    assert not any((abs(line[:, 0] - 0.5) < 0.07).any() for line in lines)
    slopes = np.concatenate([np.diff(line[:, 1]) / np.diff(line[:, 0]) for line in lines])
    assert np.quantile(abs(slopes - 0.5), 0.9) < 0.05


def test_zero_velocity_has_no_lines():
    xy = np.random.default_rng(0).uniform(size=(500, 2))
    assert trace_cell_velocities(xy, 0 * xy) == []
