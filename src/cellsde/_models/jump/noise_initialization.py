"""Two estimates of the initial noise.

*Constant noise* is a state-independent diffusion, with or without jumps, that accounts for the change of the snapshots.

*Stationary noise* is a diffusion that the drift balances. The snapshots do not identify its level. A time-independent
drift can only balance noise around a population that hardly moves, so stationary populations are assigned much noise,
and moving ones little.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellsde._coupling.connected_components import ConnectedComponents
from cellsde._coupling.coupling import Coupling
from cellsde._coupling.interpolants import Interpolant
from cellsde._coupling.mixtures import Mixture
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.training import TrainingContext
from cellsde._sde.dynamics import Coefficients
from cellsde._sde.solver import integrate_euler_maruyama

from .jump_distributions import INITIAL_JUMP_SCALE, JumpDistribution
from .segments import Segmentation, SegmentSample

#: The grid search's values for the fraction of the variance that is due to jumps.
JUMP_VARIANCE_FRACTIONS = (0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99)
#: The grid search's values for the expected number of jumps in a segment of mean duration.
JUMP_COUNTS = np.geomspace(0.02, 4, 48)
#: The search covers this many eigenvectors, and this many coordinate axes, with the largest increase in variance.
SEARCH_DIRECTION_COUNT = 3
#: Jumps must halve the misfit of a pure diffusion, and reduce it by this multiple of the misfit of sampling error.
MIN_MISFIT_REDUCTION = 2.0
#: Rare large jumps plus diffusion can fit as well as frequent small jumps alone. This factor on the jumps' fraction of
#: the variance is subtracted from the misfit, which selects the latter.
JUMP_VARIANCE_FRACTION_BONUS = 4.0

#: The variance that noise adds to a stationary population over the time course, in units of its reference variance.
STATIONARY_VARIANCE_FACTOR = 110.0
#: This fraction of the variance within Gaussians is added to that between them, which is 0 for a single Gaussian.
MIN_BETWEEN_VARIANCE_FRACTION = 0.1
#: Noise adds at most this multiple of a population's variance per segment, which a few Euler steps can still balance.
MAX_SEGMENT_VARIANCE_RATIO = 4.0
#: The global stationarity is at most this multiple of the components', since symmetric branching keeps the mean fixed.
MAX_GLOBAL_STATIONARITY_RATIO = 2.0
#: One step's noise is at most this fraction of the pooled variance of the `POOLED_GAUSSIAN_COUNT` nearest Gaussians.
MAX_STEP_VARIANCE_FRACTION, POOLED_GAUSSIAN_COUNT = 0.8, 4


class ConstantNoise(NamedTuple):
    """A state-independent σ, with shape (d,) or (d, d), and optional jumps."""

    sigma: Tensor
    jump_distribution: JumpDistribution | None

    def add_noise(self, cells: np.ndarray, duration: float, context: TrainingContext) -> np.ndarray:
        """Return `cells`, of shape (n, d), plus the zero-mean noise that accumulates over `duration`."""
        jumps = self.jump_distribution
        x, time_grid = context.to_tensor(cells), context.to_tensor([[[0.0]], [[duration]]])
        drift = torch.zeros_like(x) if jumps is None else -jumps.rate * jumps.mean
        axis_mask = self.sigma.reshape(len(self.sigma), -1).any(1).float()  # Constant axes receive no jumps.
        coefficients = Coefficients(drift * axis_mask, self.sigma[None], axis_mask)
        (step,) = integrate_euler_maruyama(lambda *_: coefficients, x, time_grid, context.generator, jumps=jumps)
        return step.x.cpu().numpy()


class JumpCandidate(NamedTuple):
    """Jumps along one direction. `mean` and `deviation` are multiples of it, with shape (d,)."""

    score: float  #: The variance rate along the direction, times the fraction of a diffusion's misfit removed.
    rate: float
    mean: np.ndarray
    deviation: np.ndarray


def estimate_constant_noise(
    samples: list[SegmentSample],
    jump_distribution: JumpDistribution | None,
    axis_rms: Tensor,
    context: TrainingContext,
    *,
    full_matrices: bool,
) -> ConstantNoise:
    """Return the constant noise that matches the change in covariance and in the tails over `samples`.

    If jumps fit clearly better than a diffusion, the parameters of `jump_distribution` are set and it is part of the
    result. σ is at least `INITIAL_JUMP_SCALE * axis_rms`, and a matrix if `full_matrices`.
    """
    total_duration = sum(sample.segment.duration for sample in samples)
    covariance_rate = np.sum([sample.covariance_change for sample in samples], axis=0) / total_duration
    fitted_jumps = None
    if jump_distribution is not None:
        candidates = _iter_jump_candidates(jump_distribution, samples, covariance_rate)
        if (best := max(candidates, key=lambda candidate: candidate.score, default=None)) is not None:
            jump_distribution.set_parameters(best.rate, context.to_tensor(best.mean), context.to_tensor(best.deviation))
            covariance_rate -= best.rate * (np.outer(best.mean, best.mean) + np.outer(best.deviation, best.deviation))
            fitted_jumps = jump_distribution
    minimum = INITIAL_JUMP_SCALE * axis_rms
    sigma = _compute_covariance_root(context.to_tensor(covariance_rate), minimum, full_matrices=full_matrices)
    return ConstantNoise(sigma, fitted_jumps)


def _compute_covariance_root(covariance: Tensor, minimum: Tensor, *, full_matrices: bool) -> Tensor:
    """Return the σ whose σσᵀ is nearest to `covariance`, with shape (d, d) if `full_matrices`, else (d,).

    `minimum`, of shape (d,), is the lower bound on the standard deviation of each axis. Where it is 0, σ is 0.
    """
    if not full_matrices:
        return covariance.diag().maximum(minimum.square()).sqrt() * minimum.sign()
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    deviations = eigenvalues.maximum(minimum.square() @ eigenvectors.square()).sqrt()
    return minimum.sign()[:, None] * (eigenvectors * deviations @ eigenvectors.T)


def _iter_jump_candidates(
    jump_distribution: JumpDistribution, samples: list[SegmentSample], covariance_rate: np.ndarray
) -> Iterator[JumpCandidate]:
    """Yield the jumps found along the directions whose variance rate exceeds a quarter of the largest one."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance_rate)
    coordinate_axes = np.eye(len(covariance_rate))[np.diag(covariance_rate).argsort()]
    for direction in (*eigenvectors.T[-SEARCH_DIRECTION_COUNT:], *coordinate_axes[-SEARCH_DIRECTION_COUNT:]):
        variance_rate = direction @ covariance_rate @ direction
        if not variance_rate > eigenvalues[-1] / 4 > 0:
            continue
        if (candidate := _fit_directional_jumps(jump_distribution, samples, direction, variance_rate)) is not None:
            yield candidate


def _fit_directional_jumps(
    jump_distribution: JumpDistribution, samples: list[SegmentSample], direction: np.ndarray, variance_rate: float
) -> JumpCandidate | None:
    """Return the jumps along `direction` that best predict the characteristic function of each sample's target.

    The result is `None` unless they reduce the misfit of a pure diffusion as `MIN_MISFIT_REDUCTION` requires.

    With constant coefficients, a duration Δ multiplies the characteristic function by exp(Δ ψ), where ψ is the
    Lévy–Khintchine exponent. Unlike the third and fourth cumulants, that function is bounded and so robust to outliers.
    """
    mean_duration = np.mean([sample.segment.duration for sample in samples])
    is_rate_learned = jump_distribution.log_rate.requires_grad
    rates = JUMP_COUNTS / mean_duration if is_rate_learned else [jump_distribution.rate.item()]
    # Row 0 of the grid is the pure diffusion.
    grid = np.array([(0, 1, 0), *product(JUMP_VARIANCE_FRACTIONS, rates, jump_distribution.asymmetries)])
    jump_fraction, rate, asymmetry = grid.T[..., None]
    jump_rms = np.sqrt(jump_fraction * variance_rate / rate)
    mean, deviation = jump_rms * asymmetry, jump_rms * np.sqrt(1 - asymmetry**2)

    # The frequencies span the scales from the targets' width to the narrowest source's, which resolves single jumps.
    target_width = np.mean([(sample.target_cells @ direction).std() for sample in samples])
    source_width = min((sample.source_cells @ direction).std() for sample in samples)
    frequencies = np.linspace(0.25 / target_width, 2 / np.clip(source_width, target_width / 8, target_width / 2), 20)
    jump_characteristic = jump_distribution.compute_characteristic_function(frequencies, mean, deviation)
    jump_exponent = rate * (jump_characteristic - 1 - 1j * frequencies * mean)
    exponent = jump_exponent - (1 - jump_fraction) * variance_rate * frequencies**2 / 2

    def estimate_characteristic_function(cells: np.ndarray) -> np.ndarray:
        return np.exp(1j * np.outer((cells - cells.mean(0)) @ direction, frequencies)).mean(0)

    errors = [
        estimate_characteristic_function(source_cells) * np.exp(segment.duration * exponent)
        - estimate_characteristic_function(target_cells)
        for segment, source_cells, target_cells, _ in samples
    ]
    misfit = np.square(np.abs(errors)).mean(-1).sum(0) / sum(sample.sampling_variance / 2 for sample in samples)
    if misfit[0] - misfit.min() > max(MIN_MISFIT_REDUCTION, misfit[0] / 2):
        best = 1 + np.argmin(misfit[1:] - JUMP_VARIANCE_FRACTION_BONUS * jump_fraction[1:, 0])
        score = variance_rate * (1 - misfit.min() / misfit[0])
        return JumpCandidate(score, rate[best, 0], mean[best] * direction, deviation[best] * direction)
    return None


def compute_stationarity(
    segmentation: Segmentation, interpolants: list[Interpolant], snapshot_components: list[ConnectedComponents]
) -> float:
    """Return how little the populations move relative to their width, from 0 (fast) to 1 (stationary).

    A displacement m of a population whose standard deviation along m is w scores w² / (w² + m²). The result is the
    geometric mean of two such scores: that of the connected components over the median segment, and that of all cells
    over the whole time course, in which small displacements accumulate.
    """
    cells = segmentation.time_course.cells
    intervals = zip(interpolants, cells[1:], snapshot_components[1:], strict=False)
    component_score = np.median(
        [_compute_component_stationarity(*interval, segmentation.intervals_per_segment) for interval in intervals]
    )
    displacement = np.sum([interpolant.mean_displacement for interpolant in interpolants[: len(cells) - 1]], axis=0)
    squared_length = displacement @ displacement + 1e-30
    squared_width = np.mean([(x @ displacement).var() for x in cells[1:]]) / squared_length
    global_score = squared_width / (squared_width + squared_length)
    return float(np.sqrt(component_score * min(global_score, MAX_GLOBAL_STATIONARITY_RATIO * component_score)))


def _compute_component_stationarity(
    interpolant: Interpolant, target_cells: np.ndarray, components: ConnectedComponents, interval_count: int
) -> float:
    """Return the mass-weighted mean of w² / (w² + m²) over the `components` of an interval's target snapshot.

    m is the mean displacement into a component, extrapolated to `interval_count` intervals.
    """
    source, target, (plan, *_) = interpolant
    incoming_mass = (components.gaussian_labels[plan.target] == np.arange(len(components.weights))[:, None]) * plan.mass
    masses = incoming_mass.sum(1)
    pair_displacements = target.means[plan.target] - source.means[plan.source]
    displacements = interval_count * incoming_mass @ pair_displacements / (masses[:, None] + 1e-300)

    labels = components.cell_labels
    squared_lengths = np.square(displacements).sum(1) + 1e-30
    projections = np.einsum("nd,nd->n", target_cells - components.centres[labels], displacements[labels])
    squared_widths = np.bincount(labels, projections**2) / np.bincount(labels) / squared_lengths
    return float(masses @ (squared_widths / (squared_widths + squared_lengths)))


def estimate_stationary_noise_variance(
    segmentation: Segmentation, coupling: Coupling, snapshot_components: list[ConnectedComponents], stationarity: float
) -> np.ndarray:
    """Return σ² for each axis, with shape (d,), before the local reduction by `compute_noise_fractions`.

    An axis's reference variance is the geometric mean of the variance within Gaussians and that between the Gaussians
    of one connected component. It is small on narrow branches and on axes that contain only noise. The first snapshot
    is excluded, since its variance reflects the initial condition.
    """
    component_variance = np.array([components.variances for components in snapshot_components[1:]])
    within_variance = np.array([mixture.weights @ mixture.variances for mixture in coupling.mixtures[1:]])
    between_variance = component_variance - within_variance + MIN_BETWEEN_VARIANCE_FRACTION * within_variance
    reference_variance = np.sqrt(within_variance * between_variance)
    variance_rates = np.minimum(
        STATIONARY_VARIANCE_FACTOR * stationarity**1.5 * reference_variance,
        MAX_SEGMENT_VARIANCE_RATIO * component_variance / segmentation.mean_duration,
    )
    harmonic_mean = 1 / np.mean(1 / variance_rates.clip(min=1e-12), axis=0)  # The narrowest snapshots limit the noise.
    return harmonic_mean * (segmentation.axis_rms > 0)


def compute_noise_fractions(mixture: Mixture, step_variance: float) -> np.ndarray:
    """Return the fraction of the stationary noise variance that applies at each Gaussian, with shape (Gaussians,).

    `step_variance` is the variance that the unreduced noise adds in one step, summed over the axes.
    """
    neighbors = NeighborIndex(mixture.means).find_neighbors(mixture.means, POOLED_GAUSSIAN_COUNT)[1]
    weights = mixture.weights[neighbors] / mixture.weights[neighbors].sum(1, keepdims=True)
    offsets = mixture.means[neighbors] - (weights[..., None] * mixture.means[neighbors]).sum(1, keepdims=True)
    pooled_variances = (weights * (offsets**2 + mixture.variances[neighbors]).sum(-1)).sum(1)
    return (MAX_STEP_VARIANCE_FRACTION * pooled_variances / max(step_variance, 1e-30)).clip(max=1)
