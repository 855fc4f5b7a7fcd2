import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cellsde._numerics.neighbors import NeighborIndex, select_landmarks


@pytest.mark.parametrize("dimension_count", [2, 20])
@pytest.mark.parametrize("k", [1, 5, 30, 500])
def test_neighbors_are_exact_far_from_the_origin(dimension_count, k):
    cells, x = 1e7 + np.random.default_rng(0).normal(size=(2, 100, dimension_count))
    distances, indices = NeighborIndex(cells).find_neighbors(x, k)
    np.testing.assert_allclose(distances, np.sort(cdist(x, cells))[:, :k], rtol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(cdist(x, cells), indices, 1), distances, rtol=1e-5)


def test_landmarks_include_a_type_too_rare_for_a_uniform_subsample():
    x = np.random.default_rng(0).normal(size=(10_000, 10))
    x[:3, 1] += 30
    landmarks = select_landmarks(x, 200, np.arange(len(x)))
    assert (landmarks < 3).any()
    assert len(np.unique(landmarks)) == len(landmarks) <= 220
