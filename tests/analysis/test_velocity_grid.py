import numpy as np

from cellsde._analysis.velocity_grid import build_velocity_grid


def test_grid_velocity_is_local_mean_and_gap_is_unoccupied():
    xy = np.random.default_rng(0).uniform(size=(4000, 2)) * [0.3, 1] + np.repeat([[0, 0], [0.7, 0]], 2000, axis=0)
    grid = build_velocity_grid(xy, np.repeat([[0.0, 2.0], [0.0, -1.0]], 2000, axis=0), xy, size=50, smooth=1)
    assert not grid.is_occupied[:, (grid.x > 0.35) & (grid.x < 0.65)].any()
    assert grid.is_occupied[:, grid.x < 0.28].mean() > 0.9
    assert set(grid.velocity[1, grid.is_occupied].round(6)) == {2, -1}
