"""The protocols that score a method on a dataset of `benchmarks.data`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

import cellsde as cs
from cellsde._evaluation.scoring import COPY_BASELINE, interpolate_baseline
from cellsde._numerics.distances import compute_energy_distance, compute_w1_distance
from cellsde._numerics.sampling import sample_indices

from .data import BASIS, load_dataset
from .report import measure_cpu_time

#: Maps cells of shape (cells, dimensions), their time, and ascending target times to shape (times, cells, dimensions).
type Predictor = Callable[[np.ndarray, float, np.ndarray], np.ndarray]
#: Fits a predictor on a dataset.
type Method = Callable[[AnnData], Predictor]

STRAIGHT_OT = "straight OT"
MAX_CELLS = 2000
MAX_FOLDS = 4


def sample_snapshot(adata: AnnData, time: float, max_cells: int | None = None, seed: int = 0) -> np.ndarray:
    """Return at most `max_cells` cells of the snapshot at `time` in random order, with shape (cells, dimensions)."""
    return np.random.default_rng(seed).permutation(adata.obsm[BASIS][adata.obs["time"] == time])[:max_cells]


def sample_start_states(adata: AnnData, time: float, n_paths: int, seed: int = 0) -> np.ndarray:
    """Return `n_paths` cells of the snapshot at `time`, repeated evenly if it has fewer: shape (paths, dimensions)."""
    x = sample_snapshot(adata, time)
    return x[sample_indices(np.ones(len(x)), n_paths, np.random.default_rng(seed))]


def make_model_method(fit_function: Callable[..., Any], **fit_arguments: Any) -> Method:
    """Return the method that fits with `fit_function`, one of `cs.tl.fit_*`, and predicts with `cs.tl.simulate`."""

    def fit_predictor(adata: AnnData) -> Predictor:
        fitted = fit_function(adata, "time", BASIS, progress=False, copy=True, device="cpu", **fit_arguments)

        def predict_states(x: np.ndarray, start_time: float, times: np.ndarray) -> np.ndarray:
            paths = cs.tl.simulate(fitted, times, start=x, start_time=start_time, n_paths=len(x))
            return np.stack([paths.obsm[BASIS][paths.obs["time"] == time] for time in times])

        return predict_states

    return fit_predictor


def make_baseline_method(name: str, max_cells: int | None = MAX_CELLS) -> Method:
    """Return the baseline `name` of `tl.evaluate` as a method that couples at most `max_cells` cells per snapshot."""

    def fit_predictor(adata: AnnData) -> Predictor:
        snapshot_times = np.unique(adata.obs["time"])

        def interpolate_snapshot(time: float, n_cells: int) -> np.ndarray:
            before, after = snapshot_times[snapshot_times < time][-1], snapshot_times[snapshot_times >= time][0]
            source, target = sample_snapshot(adata, before, max_cells), sample_snapshot(adata, after, max_cells)
            interval_fraction = (time - before) / (after - before)
            return interpolate_baseline(name, source, target, interval_fraction, n_cells, np.random.default_rng(0))

        return lambda x, _, times: np.stack(
            [x if name == COPY_BASELINE else interpolate_snapshot(t, len(x)) for t in times]
        )

    return fit_predictor


def select_held_out_times(adata: AnnData) -> np.ndarray:
    """Return the interior snapshot times, or `MAX_FOLDS` evenly spaced ones if there are more."""
    interior_times = np.unique(adata.obs["time"])[1:-1]
    return interior_times[np.unique(np.linspace(0, len(interior_times) - 1, MAX_FOLDS).round().astype(int))]


def score_held_out_times(
    adata: AnnData,
    methods: Mapping[str, Method],
    *,
    max_cells: int | None = MAX_CELLS,
    n_paths: int | None = MAX_CELLS,
) -> pd.DataFrame:
    """Return one row per held-out time and method, with the W1 and energy distances and the CPU time of the fit.

    Each method is fitted without the held-out time and predicts it from the preceding snapshot. `n_paths` predicted
    cells are scored against at most `max_cells` held-out cells. `None` means all cells.
    """
    rows = []
    for time in select_held_out_times(adata):
        training = adata[adata.obs["time"] != time].copy()
        start_time = training.obs["time"][training.obs["time"] < time].max()
        if n_paths is None:
            x = sample_snapshot(training, start_time)
        else:
            x = sample_start_states(training, start_time, n_paths)
        observed = sample_snapshot(adata, time, max_cells)
        for name, method in methods.items():
            with measure_cpu_time() as timer:
                predictor = method(training)
            predicted = predictor(x, start_time, np.array([time]))[0]
            scores = {
                "w1": compute_w1_distance(predicted, observed),
                "energy": compute_energy_distance(predicted, observed),
            }
            rows.append({"time": time, "method": name, **scores, "seconds": timer.seconds})
    return pd.DataFrame(rows)


def score_both_directions(adata: AnnData, predictor: Predictor, n_paths: int = 1000, seed: int = 0) -> dict[str, float]:
    """Return the mean and the final W1 of `n_paths` paths from the first snapshot, and of as many from the last."""
    times, scores = np.unique(adata.obs["time"]), {}
    for direction, start_time, target_times, final_index in (
        ("forward", times[0], times[1:], -1),
        ("backward", times[-1], times[:-1], 0),
    ):
        paths = predictor(sample_start_states(adata, start_time, n_paths, seed), start_time, target_times)
        distances = [
            compute_w1_distance(x, sample_snapshot(adata, time, n_paths, seed))
            for x, time in zip(paths, target_times, strict=True)
        ]
        scores |= {f"{direction} mean": float(np.mean(distances)), f"{direction} final": distances[final_index]}
    return scores


def compare_with_straight_ot(dataset_names: Iterable[str], methods: dict[str, Method]) -> pd.DataFrame:
    """Return the mean held-out scores and their ratios to those of straight OT, indexed by dataset and method."""
    tables = {}
    for name in dataset_names:
        folds = score_held_out_times(load_dataset(name), methods | {STRAIGHT_OT: make_baseline_method(STRAIGHT_OT)})
        means = folds.groupby("method", sort=False)[["w1", "energy", "seconds"]].mean()
        ratios = means[["w1", "energy"]] / means.loc[STRAIGHT_OT, ["w1", "energy"]]
        tables[name] = means.join(ratios.add_suffix(" ratio")).drop(STRAIGHT_OT)
    return pd.concat(tables)[["w1", "w1 ratio", "energy", "energy ratio", "seconds"]]
