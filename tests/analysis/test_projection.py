import numpy as np

from cellsde._analysis.projection import EmbeddingProjection


def test_affine_embedding_is_reproduced_exactly():
    rng = np.random.default_rng(0)
    x, velocity, matrix = rng.normal(size=(300, 30)), rng.normal(size=(300, 30)), rng.normal(size=(30, 2))
    embedding, new_points = x @ matrix + 5, rng.normal(size=(300, 30))
    projection = EmbeddingProjection(x, embedding)
    projected_velocity = projection.project_velocities(x, velocity, embedding, np.ones(300))
    np.testing.assert_allclose(projected_velocity, velocity @ matrix, atol=1e-8)
    np.testing.assert_allclose(projection.project_points(new_points), new_points @ matrix + 5, atol=1e-8)


def test_projected_velocity_is_tangent_to_circular_embedding_of_line():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 5.5, 3000)
    x, velocity = np.column_stack([angle, 0.1 * rng.normal(size=(3000, 9))]), np.tile(np.eye(10)[0], (3000, 1))
    circle, tangent = (np.column_stack([np.cos(phase), np.sin(phase)]) for phase in (angle, angle + np.pi / 2))
    projected = EmbeddingProjection(x, circle).project_velocities(x, velocity, circle, np.ones(3000))
    assert np.median(np.linalg.norm(projected - tangent, axis=1)) < 0.15


def test_projected_velocity_points_to_target_cluster_across_discontinuity():
    cluster = np.repeat([0, 1], 500)
    x, velocity = np.random.default_rng(0).normal(size=(1000, 10)), np.tile(12 * np.eye(10)[0], (1000, 1))
    # Each cluster is reflected in the embedding, so the local Jacobian points away from the target.
    embedding = np.column_stack([20 * cluster - x[:, 0], x[:, 1]])
    x[:, 0] += 12 * cluster
    projected = EmbeddingProjection(x, embedding).project_velocities(x, velocity, embedding, 1.0 - 2 * cluster)
    np.testing.assert_allclose(np.median(projected, axis=0), [20, 0], atol=2)
