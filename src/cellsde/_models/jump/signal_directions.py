"""The directions in which the snapshots differ. In high dimensions, most other directions contain only noise."""

import numpy as np
from sklearn.utils.extmath import randomized_svd
from torch import Tensor

from .segments import SegmentSample

#: In more dimensions than this, the search is restricted to this many principal components.
MAX_COMPONENT_COUNT = 128
#: A direction has gain ½ if its change is this multiple of the change expected from sampling error.
HALF_GAIN_SIGNAL_TO_NOISE = 1.5
#: The gain of a direction that contains only noise.
NOISE_GAIN = 0.1


def _compute_change_spectrum(samples: list[SegmentSample]) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues, shape (m,), and eigenvectors, shape (d, m), of the total change over `samples`.

    Each sample contributes the matrix absolute value of its covariance change, plus the outer product of its mean
    change. m is the smaller of d and `MAX_COMPONENT_COUNT`.
    """
    basis = np.eye(samples[0].source_cells.shape[1])
    if len(basis) > MAX_COMPONENT_COUNT:
        cells = np.vstack([x[:256] for sample in samples for x in (sample.source_cells, sample.target_cells)])
        basis = randomized_svd(cells, MAX_COMPONENT_COUNT, random_state=0)[2].T
    total_change = 1e-6 * np.eye(basis.shape[1])
    for sample in samples:
        projected = sample._replace(source_cells=sample.source_cells @ basis, target_cells=sample.target_cells @ basis)
        eigenvalues, eigenvectors = np.linalg.eigh(projected.covariance_change)
        mean_change = projected.mean_change
        total_change += (eigenvectors * abs(eigenvalues)) @ eigenvectors.T + np.outer(mean_change, mean_change)
    eigenvalues, eigenvectors = np.linalg.eigh(total_change)
    return eigenvalues, basis @ eigenvectors


def normalize_directions(directions: np.ndarray) -> np.ndarray:
    """Return the rows of `directions`, of shape (n, d), scaled to unit length, as float32."""
    return (directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.float32)


def sample_signal_directions(samples: list[SegmentSample], count: int, rng: np.random.Generator) -> np.ndarray:
    """Return random unit vectors of shape (`count`, d), biased toward the directions in which `samples` change."""
    eigenvalues, eigenvectors = _compute_change_spectrum(samples)
    isotropic = rng.normal(size=(count, len(eigenvectors)))
    return normalize_directions(isotropic @ (eigenvectors * eigenvalues) @ eigenvectors.T)


def compute_signal_axes(samples: list[SegmentSample]) -> np.ndarray:
    """Return the orthogonal directions of change as columns, with shape (d, signal axes).

    A column's squared length is its gain minus `NOISE_GAIN`. The gain rises from 0 to 1 as the change along the
    direction exceeds the sampling error. Directions whose gain is at most `NOISE_GAIN` are omitted.
    """
    eigenvalues, eigenvectors = _compute_change_spectrum(samples)
    target_variances = [(sample.target_cells @ eigenvectors).var(0) for sample in samples]
    # The scale of the eigenvalues of the difference between two sample covariances of the same distribution.
    sampling_error = sum(
        np.sqrt(sample.sampling_variance * variances * variances.sum())
        for sample, variances in zip(samples, target_variances, strict=True)
    )
    gains = 1 / (1 + (HALF_GAIN_SIGNAL_TO_NOISE * sampling_error / eigenvalues) ** 4)
    return (eigenvectors * np.sqrt((gains - NOISE_GAIN).clip(min=0)))[:, gains > NOISE_GAIN]


def attenuate_noise_directions(x: Tensor, signal_axes: Tensor, noise_gain: float = NOISE_GAIN) -> Tensor:
    """Return `x`, of shape (..., d), scaled by its gain along each of `signal_axes` and by `noise_gain` elsewhere."""
    return noise_gain * x + x @ signal_axes @ signal_axes.T
