"""The tables of docs/benchmarks/lineages.md: `python -m benchmarks.lineages [TABLE ...]`.

moscot is included after `pip install --group benchmarks`.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData

import cellsde as cs
from cellsde._numerics.neighbors import NeighborIndex
from cellsde._numerics.transport import compute_cost_matrix, compute_entropic_plan

from .data import BASIS, build_dataset, compute_log_expression, read_h5ad
from .known_lineages import (
    LINEAGE_DATASETS,
    WORM_LINEAGE,
    LineageDataset,
    compute_clonal_skill,
    generate_conversion,
    generate_dividing_lineages,
    load_blood,
    load_worm,
)
from .peers import can_run_moscot, get_moscot_worker, solve_moscot_plans
from .report import measure_cpu_time, print_table, run_benchmarks

SEEDS = range(3)
#: The peers' plans are dense, so they couple this many cells per snapshot.
PEER_CELL_COUNT = 1500
#: Every other cell takes the mean fates of this many nearest coupled cells.
PEER_NEIGHBOR_COUNT = 5

type ModelName = Literal["fbsde", "jump_diffusion"]
#: Maps a dataset and a seed to fate probabilities of shape (cells, types).
type FateMethod = Callable[[LineageDataset, int], pd.DataFrame]


def fit_model(dataset: LineageDataset, seed: int, model: ModelName = "fbsde", **fit_arguments: Any) -> AnnData:
    """Return a copy of `dataset.adata` with `model` fitted under the key `"model"`."""
    fit_function = getattr(cs.tl, f"fit_{model}")
    return fit_function(
        dataset.adata, "time", BASIS, key_added="model", rng=seed, progress=False, copy=True, **fit_arguments
    )


def compute_model_fates(
    dataset: LineageDataset, seed: int, model: ModelName = "fbsde", **fit_arguments: Any
) -> pd.DataFrame:
    """Return the fate probabilities of `tl.fates` after fitting `model`, with shape (cells, types)."""
    adata = fit_model(dataset, seed, model, **fit_arguments)
    cs.tl.fates(adata, "type", time=dataset.fate_time)
    return adata.obsm["model_fates"]


def compute_plan_fates(
    solve_plan: Callable[[np.ndarray, np.ndarray], np.ndarray], dataset: LineageDataset, seed: int
) -> pd.DataFrame:
    """Return fates of shape (cells, types), by propagating the final types backward through a peer's plans."""
    x, time, rng = dataset.adata.obsm[BASIS], dataset.adata.obs["time"].to_numpy(), np.random.default_rng(seed)
    fates = pd.get_dummies(dataset.adata.obs["type"], dtype=float)
    snapshot_times = np.unique(time[time <= dataset.fate_time])
    sampled_rows = [rng.permutation(np.flatnonzero(time == t))[:PEER_CELL_COUNT] for t in snapshot_times]
    descendant_counts = fates.to_numpy()[sampled_rows[-1]]
    for target_rows, source_rows in pairwise(reversed(sampled_rows)):
        plan = solve_plan(x[source_rows], x[target_rows])
        ancestor_probabilities = plan / plan.sum(0).clip(min=1e-300)
        descendant_counts = ancestor_probabilities @ descendant_counts
        source_fates = descendant_counts / descendant_counts.sum(1, keepdims=True).clip(min=1e-300)
        snapshot_rows = np.flatnonzero(time == time[source_rows[0]])
        fates.iloc[snapshot_rows] = NeighborIndex(x[source_rows]).average_values(
            source_fates, x[snapshot_rows], PEER_NEIGHBOR_COUNT
        )
        fates.iloc[source_rows] = source_fates
    return fates


def solve_waddington_plan(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the plan with Waddington-OT's settings and no growth prior: ε = 0.05, λ₁ = 1, λ₂ = 50, median cost 1."""
    cost = compute_cost_matrix(source, target, squared=True)
    return compute_entropic_plan(cost / np.median(cost), 0.05, (1, 50), tolerance=1e-6)


def solve_moscot_plan(source: np.ndarray, target: np.ndarray, **solver_arguments: Any) -> np.ndarray:
    """Return the plan of moscot's temporal problem after at most 600 iterations, with shape (source, target)."""
    time = np.repeat([0.0, 1.0], [len(source), len(target)])
    [plan] = solve_moscot_plans(np.vstack([source, target]), time, max_iterations=600, **solver_arguments)
    return plan.astype(np.float64)


def score_fate_method(
    dataset_factories: Iterable[Callable[[int], LineageDataset]], method: FateMethod, seeds: Iterable[int]
) -> pd.Series:
    """Return each score and the CPU seconds of one pass over the datasets, averaged over `seeds`."""
    rows = []
    for seed in seeds:
        rows.append(row := {"seconds": 0.0})
        for dataset in (factory(seed) for factory in dataset_factories):
            with measure_cpu_time() as timer:
                fates = method(dataset, seed)
            row |= {name: score(fates) for name, score in dataset.scores.items()}
            row["seconds"] += timer.seconds
    means = pd.DataFrame(rows).mean()
    return means[[*means.index[1:], "seconds"]]


def benchmark_peers() -> None:
    """Score both models and the peers on all eight datasets."""
    methods: dict[str, tuple[FateMethod, Iterable[int]]] = {
        "FBSDE": (compute_model_fates, SEEDS),
        "Jump diffusion": (partial(compute_model_fates, model="jump_diffusion"), SEEDS[:1]),
        "Waddington-OT's settings": (partial(compute_plan_fates, solve_waddington_plan), SEEDS[:1]),
    }
    if can_run_moscot():
        get_moscot_worker()  # Excludes the worker's start from the timings.
        solve_unbalanced_plan = partial(solve_moscot_plan, epsilon=1e-3, tau_a=0.95, scale_cost="mean")
        methods["moscot, defaults"] = partial(compute_plan_fates, solve_moscot_plan), SEEDS[:1]
        methods["moscot, unbalanced"] = partial(compute_plan_fates, solve_unbalanced_plan), SEEDS[:1]
    rows = {
        name: score_fate_method(LINEAGE_DATASETS.values(), method, seeds) for name, (method, seeds) in methods.items()
    }
    print_table("Known lineages", pd.DataFrame(rows).T, 2)


def benchmark_sizes() -> None:
    """Vary the cell count, dimensions and rates of the dataset that needs growth and of the one that needs motion."""
    variants: dict[str, Mapping[str, Any]] = {
        **{f"{n_cells} cells per time": {"n_cells": n_cells} for n_cells in (150, 500, 5000)},
        **{f"{n_dims} dimensions": {"n_dims": n_dims} for n_dims in (10, 50)},
    }
    rows = {}
    for name, arguments in variants.items():
        factories = partial(generate_dividing_lineages, **arguments), partial(generate_conversion, **arguments)
        rows[name] = score_fate_method(factories, compute_model_fates, SEEDS)
    for name, factor in {"half the rates": 0.5, "twice the rates": 2}.items():
        factories = (
            partial(generate_dividing_lineages, growth_sd=0.35 * factor),
            partial(generate_conversion, rate=0.5 * factor),
        )
        rows[name] = score_fate_method(factories, compute_model_fates, SEEDS)
    print_table("Other sizes", pd.DataFrame(rows).T.drop(columns="seconds"), 2)


def benchmark_path_agreement() -> None:
    """Measure the largest difference between a type's mean fates and the types that its simulated paths reach."""
    rows: dict[ModelName, dict[str, float]] = {"fbsde": {}, "jump_diffusion": {}}
    for name, factory in LINEAGE_DATASETS.items():
        dataset = factory(0)
        for model, row in rows.items():
            adata = fit_model(dataset, 0, model)
            cs.tl.fates(adata, "type", time=dataset.fate_time)
            row[name] = _compute_max_path_disagreement(adata, dataset.fate_time)
    print_table("Fates against paths", pd.DataFrame(rows).T)


def _simulate_endpoint_types(adata: AnnData, start_cells: pd.Index, end_time: float) -> pd.DataFrame:
    """Return the weighted type fractions of 30 paths from each of `start_cells`, with shape (start cells, types).

    A path takes the type of the nearest observed cell at `end_time`.
    """
    sim = cs.tl.simulate(adata, end_time, start=start_cells, n_paths=30 * len(start_cells), divide=False)
    snapshot = adata[adata.obs["time"] == end_time]
    types = snapshot.obs["type"].to_numpy()[NeighborIndex(snapshot.obsm[BASIS]).find_nearest(sim.obsm[BASIS])]
    origins, weights = sim.obs["origin"].to_numpy(), sim.obs["weight"].to_numpy()
    return pd.crosstab(origins, types, weights, aggfunc="sum", normalize="index")


def _compute_path_fates(dataset: LineageDataset, seed: int, **fit_arguments: Any) -> pd.DataFrame:
    """Return fates of shape (cells, types) from each cell's own paths. Rows after the third snapshot are NaN."""
    obs = dataset.adata.obs
    early_cells = obs.index[obs["time"].rank(method="dense") <= 3]
    adata = fit_model(dataset, seed, **fit_arguments)
    return _simulate_endpoint_types(adata, early_cells, dataset.fate_time).reindex(obs.index)


def _compute_max_path_disagreement(adata: AnnData, end_time: float) -> float:
    """Return the largest difference between mean fates and path endpoints, over types with at least 20 initial cells.

    At most 100 cells of each type are used.
    """
    initial = adata.obs[adata.obs["time"] == adata.obs["time"].min()]
    initial = initial.sample(frac=1, random_state=0).groupby("type").head(100)
    initial = initial[initial.groupby("type")["time"].transform("size") >= 20]
    endpoint_types = _simulate_endpoint_types(adata, initial.index, end_time)
    difference = adata.obsm["model_fates"].loc[initial.index].sub(endpoint_types, fill_value=0)
    return float(difference.groupby(initial["type"]).mean().abs().max(axis=None))


def benchmark_prior_knowledge() -> None:
    """Fit the worm with its lineage tree, and the blood with half of its clones, and compare with default fits."""
    variants = {
        "with": ({"lineage_key": "type", "lineage": WORM_LINEAGE}, {"clone_key": "clone"}),
        "without": ({}, {}),
    }
    rows = {}
    for name, (worm_arguments, blood_arguments) in variants.items():
        fate_scores = score_fate_method([load_worm], partial(compute_model_fates, **worm_arguments), SEEDS)
        path_scores = score_fate_method([load_worm], partial(_compute_path_fates, **worm_arguments), SEEDS)
        blood_scores = score_fate_method(
            [_load_blood_with_held_out_clones], partial(compute_model_fates, **blood_arguments), SEEDS
        )
        rows[name] = pd.concat([fate_scores, path_scores.drop("seconds").add_suffix(", paths"), blood_scores]).drop(
            "seconds"
        )
    print_table("With prior knowledge", pd.DataFrame(rows).T, 2)


def _load_blood_with_held_out_clones(seed: int) -> LineageDataset:
    """Return the blood with the barcodes of a random half of its clones. Only the other cells are scored."""
    adata, fate_time, _ = load_blood(seed)
    clones, clonal_fates = adata.obs["clone"], adata.uns["clonal_fates"]
    is_training = clones.isin(clones.dropna().drop_duplicates().sample(frac=0.5, random_state=seed))
    adata.obs["clone"] = clones.where(is_training)
    held_out_fates = clonal_fates[~is_training.to_numpy()[clonal_fates.index]]
    return LineageDataset(adata, fate_time, {"blood, skill": partial(compute_clonal_skill, held_out_fates)})


def benchmark_slow_shift() -> None:
    """Measure the ratio of fitted to true speed for a unit Gaussian that moves by 0.3 per interval."""
    rows = {}
    for n_cells, n_dims in ((500, 2), (2000, 10), (2000, 50)):
        time = np.arange(5.0).repeat(n_cells)
        speed_ratios = []
        for seed in SEEDS:
            adata = build_dataset(np.random.default_rng(seed).normal(np.outer(0.3 * time, np.eye(n_dims)[0])), time)
            cs.tl.fit_fbsde(adata, "time", BASIS, rng=seed, progress=False)
            speed_ratios.append(adata.obsm["fbsde_velocity_state"][:, 0].mean() / 0.3)
        rows[f"{n_cells} cells per time, {n_dims} dimensions"] = {"speed over truth": np.mean(speed_ratios)}
    print_table("A slow shift", pd.DataFrame(rows).T, 2)


def benchmark_scanpy_recipe() -> None:
    """Fit real datasets after scanpy's recipe with scaling, and score cells simulated from the first snapshot."""
    datasets = {name: read_h5ad(name) for name in ("larry_clones_781", "nowotschin_blastocyst", "semrau_ra")}
    datasets |= {"worm": read_h5ad("packer_ciliated_neurons"), "klein": cs.datasets.klein()}
    rows = {}
    for name, counts in datasets.items():
        adata = AnnData(compute_log_expression(counts), counts.obs.copy())
        sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars))
        sc.pp.scale(adata, max_value=10)
        for n_comps in (30, 50) if adata.n_vars > 50 else (30,):
            sc.pp.pca(adata, n_comps)
            cs.tl.fit_fbsde(adata, "time", "pca", progress=False)
            rows[f"{name}, {n_comps} PCs"] = _compare_with_snapshots(adata)
    print_table("After scanpy's recipe", pd.DataFrame(rows).T, 2)


def _compare_with_snapshots(adata: AnnData) -> dict[str, Any]:
    """Return the range of simulated over observed widths, and the largest error in the fraction of a cell type."""
    model, x = cs.get.model(adata), adata.obsm["X_pca"]
    sim = cs.tl.simulate(adata, model.times[1:], n_paths=4000)
    width_ratios, fraction_errors = [], []
    for time in model.times[1:]:
        simulated, mask = sim.obsm["X_pca"][sim.obs["time"] == time], (adata.obs["time"] == time).to_numpy()
        width_ratios.append(np.sqrt(simulated.var(0).sum() / x[mask].var(0).sum()))
        if "cell_type" in adata.obs:
            observed_types = adata.obs["cell_type"][mask]
            simulated_types = observed_types.iloc[NeighborIndex(x[mask]).find_nearest(simulated)]
            difference = simulated_types.value_counts(normalize=True) - observed_types.value_counts(normalize=True)
            fraction_errors.append(difference.abs().max())
    return {
        "narrowest": min(width_ratios),
        "widest": max(width_ratios),
        "fraction error": max(fraction_errors, default=np.nan),
        "converged": model.converged,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # The scores show how well each variant fits.
    run_benchmarks(
        {
            "peers": benchmark_peers,
            "sizes": benchmark_sizes,
            "agreement": benchmark_path_agreement,
            "knowledge": benchmark_prior_knowledge,
            "shift": benchmark_slow_shift,
            "recipe": benchmark_scanpy_recipe,
        }
    )
