import numpy as np

from cellsde._analysis.transition import Landmarks


def build_self_averaging_matrix(x):
    return Landmarks(x, 0.0, "cpu").build_averaging_matrix(x)


def test_averaging_includes_more_landmarks_when_noise_dominates_distances():
    rng = np.random.default_rng(0)
    matrices = {dim: build_self_averaging_matrix(rng.normal(size=(500, dim))) for dim in (2, 50)}
    assert matrices[2].nnz / 500 < 6
    assert matrices[50].nnz / 500 > 11


def test_small_separated_cluster_averages_only_its_own_landmarks():
    x = np.random.default_rng(0).normal(size=(500, 50))
    x[:7, 0] += 10
    assert build_self_averaging_matrix(x)[:7, 7:].nnz == 0
