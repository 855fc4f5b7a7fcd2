"""Estimates of growth rates from gene scores, from cell fractions and from the coupling."""

import numpy as np
from scipy.special import expit

from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._numerics.neighbors import NeighborIndex

#: The number of ranges of mean expression. The control genes of a gene come from its own range.
EXPRESSION_BIN_COUNT = 25


def compute_gene_score_weights(means: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return the weights of shape (genes,) for the mean of `genes` minus that of control genes (Tirosh et al. 2016)."""
    weights = np.zeros(len(means))
    weights[genes] = 1 / max(1, len(genes))
    controls = np.flatnonzero(weights == 0)
    controls = controls[np.argsort(means[controls], kind="stable")]
    width = min(len(controls), max(5, len(controls) // EXPRESSION_BIN_COUNT))
    for start in (np.searchsorted(means[controls], means[genes]) - width // 2).clip(0, len(controls) - width):
        weights[controls[start : start + width]] -= 1 / (len(genes) * max(1, width))
    return weights


def estimate_rates_from_scores(proliferation: np.ndarray, apoptosis: np.ndarray) -> np.ndarray:
    """Return the birth rate minus the death rate per day, each logistic from 0.3 to 1.7 (Schiebinger et al. 2019)."""
    return 1.4 * (expit(8 * (proliferation - 0.25)) - expit(20 * (apoptosis - 0.1)))


def estimate_rates_from_fractions(time: np.ndarray, compartment: np.ndarray, sample: np.ndarray | None) -> np.ndarray:
    """Return per cell the rate at which the log fraction of its compartment changes until the next snapshot."""
    times, snapshot_index = np.unique(time, return_inverse=True)
    cells, compartment_count = Observations(compartment, time, sample), compartment.max() + 1
    snapshots = [cells[snapshot_index == index] for index in range(len(times))]
    fractions = np.array([np.bincount(snapshot.x, snapshot.weights, compartment_count) for snapshot in snapshots])
    # A compartment without cells in a snapshot gets a pseudocount of ½.
    fractions = np.where(fractions > 0, fractions, 0.5 / np.bincount(snapshot_index)[:, None])
    rates = np.diff(np.log(fractions), axis=0) / np.diff(times)[:, None]
    # The rate common to all compartments is not identifiable. Fixed weights keep a constant rate constant in time.
    rates -= np.average(rates, axis=1, weights=fractions.mean(0))[:, None]
    rates -= np.average(rates, axis=0, weights=np.diff(times)).min()
    return rates[snapshot_index.clip(max=len(times) - 2), compartment]


def estimate_rates_from_transport(observed: Observations, rng: np.random.Generator) -> np.ndarray:
    """Return per cell the coupling's rate for its component. The last snapshot gets the rates of the last interval."""
    from .coupling import couple_snapshots

    time_course = NormalizedTimeCourse.from_observations(observed, rng)
    coupling, units = couple_snapshots(time_course, rng, learn_growth=True), time_course.units
    interval_index = np.searchsorted(observed.times[1:-1], observed.time, side="right")
    rates = np.empty(len(interval_index))
    for index, interval in enumerate(coupling.intervals):
        rows = interval_index == index
        nearest = NeighborIndex(time_course.cells[index]).find_nearest(units.to_model_state(observed.x[rows]))
        rates[rows] = interval.rates[coupling.mixtures[index].labels[nearest]] / units.duration
    return rates
