"""The goodness-of-fit check: whether cells simulated from the first snapshot match the later snapshots.

Each test statistic is compared with its distribution under resampling of the observed snapshot.
"""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from sklearn.cluster import kmeans_plusplus

from cellsde._models.fitting import FitResult, format_divergence_advice
from cellsde._models.jump.settings import JumpSettings
from cellsde._models.settings import Settings
from cellsde._numerics.distances import compute_energy_distance, compute_w1_distance
from cellsde._numerics.neighbors import NeighborIndex

logger = logging.getLogger(__name__)

#: The number of simulated paths, and the maximum number of observed cells per snapshot.
PATH_COUNT = 1500
#: Uneven growth reduces the effective number of paths, so a failure with growth is retested with this many paths.
RETEST_PATH_COUNT = 12_000
#: The maximum number of cells per sample in the reported distances.
MAX_DISTANCE_CELLS = 256
#: A fit passes if it matches each snapshot as closely as a sample of this size would. Without this limit, a large
#: enough dataset would reject every model.
MAX_NULL_SAMPLE_SIZE = 250
#: The number of resamples in each null distribution.
NULL_RESAMPLE_COUNT = 500
#: The family-wise error rate over all snapshots and statistics.
SIGNIFICANCE_LEVEL = 0.01
#: A snapshot is partitioned into at most `MAX_CLUSTER_COUNT` clusters, of mean size at least `MIN_MEAN_CLUSTER_SIZE`.
MAX_CLUSTER_COUNT, MIN_MEAN_CLUSTER_SIZE = 12, 20
#: The lower limit of a sample's width, in model units. Any diffusion would otherwise fail on identical observed cells.
MIN_WIDTH = 0.2

#: The description of each `cause`, formatted with a row of the result.
_CAUSE_TEMPLATES = {
    "gaps": "{far:.0%} of them lie far from every observed cell",
    "shares": "the size of one population is wrong by {share_error:.0%} of the snapshot",
    "width": "their width is {width:.0%} of that of the observed cells",
}


class FitWarning(UserWarning):
    """A fitted model does not match some of the snapshots that it was fitted on.

    To stop a pipeline in that case, call `warnings.simplefilter("error", cellsde.FitWarning)`. Nothing is then stored.
    """


class FitStatistic(NamedTuple):
    """One measure of the difference between simulated and observed cells."""

    value: float  #: In the statistic's own units.
    z_score: float  #: In standard errors of a resample of the observed cells.
    null_z_scores: np.ndarray  #: Shape (NULL_RESAMPLE_COUNT,).


def check_goodness_of_fit(fit_result: FitResult, settings: Settings, rng: np.random.Generator) -> pd.DataFrame:
    """Return one row per snapshot after the first, with its statistics, the failure flag `missed` and its `cause`."""
    try:
        table = _test_snapshots(fit_result, PATH_COUNT, rng)
        if table["missed"].any() and fit_result.process.dynamics.growth is not None:
            logger.info("Goodness-of-fit check failed with %d paths; retesting with %d", PATH_COUNT, RETEST_PATH_COUNT)
            table = _test_snapshots(fit_result, RETEST_PATH_COUNT, rng)
    except FloatingPointError as error:
        raise FloatingPointError(f"The fit diverged. {format_divergence_advice(settings)}") from error
    return table


def build_fit_warning(table: pd.DataFrame, settings: Settings, *, autonomous: bool) -> FitWarning:
    """Return a warning that describes up to four failed snapshots of `check_goodness_of_fit`, and suggests a fix."""
    failures = table.query("missed")
    descriptions = "; ".join(
        f"at {row['time']:g}, {_CAUSE_TEMPLATES[row['cause']].format(**row)}" for _, row in failures.head(4).iterrows()
    )
    if not settings.learn_growth and "shares" in set(failures["cause"]):
        advice = "Set `learn_growth=True`."
    elif isinstance(settings, JumpSettings) and settings.period is not None:
        advice = "Periodic fits vary between seeds: try another `rng`."
    elif autonomous:
        advice = "This model's dynamics are time-independent. Use `tl.fit_fbsde` for time-dependent dynamics."
    elif settings != type(settings)(learn_growth=settings.learn_growth):
        advice = "Try the default `settings`."
    else:
        advice = "Reduce `n_comps`. If one snapshot has a batch effect, exclude it with `mask_obs`."
    return FitWarning(
        f"Cells simulated from the first snapshot do not match {len(failures)} of the {len(table)} later ones: "
        f"{descriptions}. `pl.snapshots` shows the differences. {advice}"
    )


def _test_snapshots(fit_result: FitResult, path_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return the table of `check_goodness_of_fit` for one simulation of `path_count` paths."""
    process, time_course, units = fit_result.process, fit_result.time_course, fit_result.time_course.units
    times = process.times[1:]
    if not np.isclose(process.grid[-1], 1):  # A periodic model's grid extends to the recurrence of the first snapshot.
        times = np.append(times, units.to_user_time(process.grid[-1]))
    starts = units.to_user_state(time_course.sample_stratified_cells(0, path_count, rng))
    paths = process.simulate_paths(starts, process.times[0], times, growth_mode="divide", rng=rng)

    records, snapshot_statistics = [], []
    ancestry_probabilities = fit_result.coupling.compute_ancestry_probabilities()
    for time_index, time in enumerate(times):
        snapshot_index = (time_index + 1) % len(process.times)
        cell_count = len(time_course.cells[snapshot_index])
        simulated = units.to_model_state(paths.x[time_index, rng.permutation(path_count)[:PATH_COUNT]])
        weights = time_course.weights[snapshot_index] * ancestry_probabilities[snapshot_index]
        observed = time_course.sample_stratified_cells(snapshot_index, min(PATH_COUNT, cell_count), rng, weights)
        observed = rng.permutation(observed)
        distances = _compute_distances(simulated, observed, units.scale)
        # The sampling variances of the paths, the first snapshot and this snapshot add to that of the null sample.
        sample_sizes = MAX_NULL_SAMPLE_SIZE, PATH_COUNT, len(time_course.cells[0]), cell_count
        null_size = round(1 / sum(1 / size for size in sample_sizes) + 0.5)
        statistics = {
            "gaps": _compute_support_statistic(simulated, observed, null_size, rng),
            "shares": _compute_composition_statistic(simulated, observed, null_size, rng),
            "width": _compute_width_statistic(simulated, observed, null_size, rng),
        }
        snapshot_statistics.append(statistics)
        records.append(
            {
                "time": time,
                **distances,
                "width": statistics["width"].value,
                "far": statistics["gaps"].value,
                "share_error": statistics["shares"].value,
            }
        )

    null_z_scores = [each.null_z_scores for statistics in snapshot_statistics for each in statistics.values()]
    critical_value = np.quantile(np.max(null_z_scores, axis=0), 1 - SIGNIFICANCE_LEVEL)
    causes = [
        next((cause for cause, statistic in statistics.items() if statistic.z_score > critical_value), "")
        for statistics in snapshot_statistics
    ]
    return pd.DataFrame(records).assign(missed=[bool(cause) for cause in causes], cause=causes)


def _compute_distances(simulated: np.ndarray, observed: np.ndarray, scale: float) -> dict[str, float]:
    """Return `w1`, its sampling `floor` and `energy` in user units, for shuffled samples in model units."""
    count = min(MAX_DISTANCE_CELLS, max(1, len(observed) // 2))
    return {
        "w1": scale * compute_w1_distance(simulated[:count], observed[:count]),
        "floor": scale * compute_w1_distance(observed[-count:], observed[:count]),
        "energy": scale * compute_energy_distance(simulated[:MAX_DISTANCE_CELLS], observed[: 2 * count]),
    }


def _compute_support_statistic(
    simulated: np.ndarray, observed: np.ndarray, null_size: int, rng: np.random.Generator
) -> FitStatistic:
    """Return the fraction of `simulated` beyond the support radius of `observed`, the criterion for `unassigned`."""
    neighbors = NeighborIndex(observed)
    # The null rate is a leave-one-out estimate, and at least 1 / null_size, the resolution of a resample.
    is_out_of_support = neighbors.find_neighbors(observed, 2)[0][:, -1] > neighbors.support_radius
    expected = min(max(is_out_of_support.mean(), 1 / null_size), 0.5)
    std_error = np.sqrt(expected * (1 - expected) / null_size)
    fraction = neighbors.is_far(simulated).mean()
    null_fractions = rng.binomial(null_size, expected, NULL_RESAMPLE_COUNT) / null_size
    return FitStatistic(fraction, (fraction - expected) / std_error, (null_fractions - expected) / std_error)


def _compute_composition_statistic(
    simulated: np.ndarray, observed: np.ndarray, null_size: int, rng: np.random.Generator
) -> FitStatistic:
    """Return the maximum error in the fraction of cells in any cluster, or in any subtree of the cluster dendrogram."""
    centroids = _compute_centroids(observed, np.clip(len(observed) // MIN_MEAN_CLUSTER_SIZE, 1, MAX_CLUSTER_COUNT), rng)
    centroid_index = NeighborIndex(centroids)
    simulated_fractions, observed_fractions = (
        np.bincount(centroid_index.find_nearest(x), minlength=len(centroids)) / len(x) for x in (simulated, observed)
    )
    membership = _build_subtree_membership(centroids)
    expected = membership @ observed_fractions
    std_errors = np.sqrt((expected * (1 - expected)).clip(min=1 / null_size) / null_size)
    errors = abs(membership @ simulated_fractions - expected)
    null_fractions = rng.multinomial(null_size, observed_fractions, NULL_RESAMPLE_COUNT) / null_size
    null_errors = abs(null_fractions @ membership.T - expected)
    return FitStatistic(errors.max(), (errors / std_errors).max(), (null_errors / std_errors).max(1))


def _compute_width_statistic(
    simulated: np.ndarray, observed: np.ndarray, null_size: int, rng: np.random.Generator
) -> FitStatistic:
    """Return the ratio of the widths of `simulated` and `observed`, tested on a logarithmic scale.

    The null distribution uses the width along one random direction. That of the full width narrows as dimensions are
    added, although an error of a given size does not become more important.
    """
    ratio = _compute_width(simulated) / _compute_width(observed)
    projected = (observed - observed.mean(0)) @ rng.normal(size=(observed.shape[1], NULL_RESAMPLE_COUNT))
    resampled = np.take_along_axis(
        projected, rng.integers(len(observed), size=(null_size, NULL_RESAMPLE_COUNT)), axis=0
    )
    null_log_ratios = np.log((abs(resampled).mean(0) + 1e-6) / (abs(projected).mean(0) + 1e-6))
    # The lower limit is the standard error for a normal sample. It applies if the observed cells have zero variance.
    std_error = max(null_log_ratios.std(), (2 * null_size) ** -0.5)
    return FitStatistic(ratio, abs(np.log(ratio)) / std_error, abs(null_log_ratios) / std_error)


def _compute_width(x: np.ndarray) -> float:
    """Return the mean distance of the rows of `x` from their mean, but at least `MIN_WIDTH`."""
    return max(np.linalg.norm(x - x.mean(0), axis=1).mean(), MIN_WIDTH)


def _compute_centroids(x: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the centroids after one Lloyd iteration from k-means++ seeds, shape (non-empty clusters, dimensions)."""
    seeds = kmeans_plusplus(x, cluster_count, random_state=rng.integers(2**31))[0]
    labels = NeighborIndex(seeds).find_nearest(x)
    return np.stack([x[labels == label].mean(0) for label in np.unique(labels)])


def _build_subtree_membership(centroids: np.ndarray) -> np.ndarray:
    """Return the indicator of the clusters below each node of their average-linkage tree, shape (nodes, clusters)."""
    membership = list(np.eye(len(centroids)))
    if len(centroids) > 1:
        for left, right in hierarchy.linkage(centroids.astype(np.float64), "average")[:, :2].astype(int):
            membership.append(membership[left] + membership[right])
    return np.array(membership)
