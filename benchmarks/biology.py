"""The tables of docs/benchmarks/biology.md: `python -m benchmarks.biology [TABLE ...]`."""

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy.spatial.distance import cdist

import cellsde as cs

from .data import BASIS, build_dataset, read_h5ad
from .report import print_table, run_benchmarks

FIT_FUNCTIONS = {"FBSDE": cs.tl.fit_fbsde, "jump diffusion": cs.tl.fit_jump_diffusion}
SEEDS = (1, 2, 3)


def generate_stationary_clusters(seed: int) -> AnnData:
    """Return two stationary clusters, of which the right one doubles each day."""
    rng, time = np.random.default_rng(seed), np.repeat([0, 1, 2, 3], 600)
    is_right = rng.random(len(time)) < 2**time / (1 + 2**time)
    adata = build_dataset(rng.normal(scale=0.5, size=(len(time), 2)) + np.outer(2 * is_right - 1, [3, 0]), time)
    adata.obs = adata.obs.assign(cluster=np.where(is_right, "right", "left"), true_growth=np.log(2) * is_right)
    return adata


def benchmark_growth() -> None:
    """Count the paths that cross between two stationary clusters."""
    variants = {"conserved": {"learn_growth": False}, "learned": {}, "true rates": {"growth_key": "true_growth"}}
    rows = []
    for seed in SEEDS[:2]:
        adata = generate_stationary_clusters(seed)
        for name, fit_function in FIT_FUNCTIONS.items():
            for variant, arguments in variants.items():
                fitted = fit_function(adata, "time", BASIS, progress=False, copy=True, rng=seed, **arguments)
                sim = cs.tl.simulate(fitted, 3, n_paths=2000)
                start, end = fitted[sim.obs["origin"].to_numpy()].obsm[BASIS][:, 0], sim.obsm[BASIS][:, 0]
                rows.append({"model": name, "growth": variant, "crossed": 100 * (start * end < 0).mean()})
    table = pd.DataFrame(rows).pivot_table("crossed", "model", "growth", aggfunc="max", sort=False)
    print_table("Paths that cross, in %: the worse of two seeds", table, 1)


def benchmark_differentiation() -> None:
    """Compare fates, drivers and knock-outs with the generator's ground truth, after scanpy's default recipe."""
    rows = []
    for seed in SEEDS:
        adata = cs.datasets.differentiation(rng=seed)
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.pp.pca(adata)
        for name, fit_function in FIT_FUNCTIONS.items():
            fitted = fit_function(adata, "day", "pca", key_added="model", progress=False, copy=True, rng=seed)
            rows.append({"model": name, **_score_against_ground_truth(fitted)})
    runs = pd.DataFrame(rows).groupby("model", sort=False)
    print_table("The generated differentiation: the mean of the seeds", runs.mean())
    worst = runs.agg({"fate error": "max", "drivers in top 10": "min", "knock-outs that lower": "min"})
    print_table("The worst seed", worst)


def _score_against_ground_truth(adata: AnnData) -> dict[str, float]:
    cs.tl.fates(adata, "cell_type")
    true_fates, var = adata.obsm["true_fates"], adata.var
    error = abs(adata.obsm["model_fates"][true_fates.columns] - true_fates).mean(axis=1)
    driver_fate_pairs = list(var.query("role == 'driver'")["fate"].items())
    unrelated_genes = var.query("role == 'unrelated'").index[:10]
    ranks = cs.tl.drivers(adata, n_resamples=0).set_index(["gene", "fate"])["rank"]
    screen = cs.tl.perturb(
        adata,
        [*dict(driver_fate_pairs), *unrelated_genes],
        "cell_type",
        screen=True,
        throughout=True,
        n_paths=1000,
        n_resamples=0,
        n_matched=0,
    )
    change = screen.set_index(["gene", "fate"])["change"]
    return {
        "fate error": error.mean(),
        "among progenitors": error[adata.obs["cell_type"] == "Progenitor"].mean(),
        "drivers in top 10": (ranks[driver_fate_pairs] <= 10).mean(),
        "knock-outs that lower": (change[driver_fate_pairs] < 0).mean(),
        "driver's change": change[driver_fate_pairs].mean(),
        "unrelated gene's": abs(change.unstack().loc[unrelated_genes, true_fates.columns]).mean(axis=None),
    }


def benchmark_blood_drivers() -> None:
    """List the top neutrophil and monocyte driver genes of 781 barcoded blood progenitors."""
    adata = read_h5ad("larry_clones_781")
    sc.pp.log1p(adata)
    cs.tl.fit_fbsde(adata, "time", "pca", progress=False)
    cs.tl.fates(adata, "cell_type")
    top_drivers = cs.tl.drivers(adata, ["Neutrophil", "Monocyte"]).query("rank <= 10")
    aggregations = {"gene": ", ".join, "n_cells": "first", "pval_adj": lambda pvals: f"at most {pvals.max():.0e}"}
    print_table("Top drivers", top_drivers.groupby("fate").agg(aggregations))


def generate_double_well(seed: int) -> AnnData:
    """Return a diffusion in the potential (a² − 1)² / 4 + (b − 0.6 (1 − a²))², whose saddle is at (0, 0.6)."""
    rng, times, dt = np.random.default_rng(seed), [0, 0.5, 1, 2, 4, 8], 0.01
    time = np.repeat(times, 1000)
    x = rng.normal([0, 0.3], [0.6, 0.5], size=(len(time), 2))
    for step in range(round(times[-1] / dt)):
        a, b = x.T
        valley_offset = b - 0.6 * (1 - a**2)
        drift = np.column_stack([a - a**3 - 2.4 * a * valley_offset, -2 * valley_offset])
        increment = drift * dt + rng.normal(0, 0.2 * dt**0.5, x.shape)
        x += increment * (time > (step + 0.5) * dt)[:, None]
    return build_dataset(x, time)


def benchmark_double_well() -> None:
    """Fit the double well without jumps, and locate its fixed points and the path between its attractors."""
    expected_positions, rows = {"attractor": [[-1, 0], [1, 0]], "saddle": [[0, 0.6]]}, {}
    for seed in SEEDS:
        adata = generate_double_well(seed)
        cs.tl.fit_jump_diffusion(adata, "time", BASIS, jumps=None, progress=False, rng=seed)
        points = cs.tl.attractors(adata)
        rows[f"seed {seed}"] = row = {"found": ", ".join(points["kind"])}
        if points["kind"].tolist() != ["attractor", "attractor", "saddle"]:
            continue
        positions = {kind: np.stack(group["position"]) for kind, group in points.groupby("kind")}
        for kind, expected in expected_positions.items():
            row[f"{kind} error"] = cdist(expected, positions[kind]).min(1).max()
        for duration in (10, 30):
            path = cs.tl.most_probable_path(adata, *positions["attractor"], duration=duration)
            row[f"path of {duration} to saddle"] = cdist(positions["saddle"], path.obsm[BASIS]).min()
    print_table("The fitted double well", pd.DataFrame.from_dict(rows, orient="index"))


if __name__ == "__main__":
    run_benchmarks(
        {
            "growth": benchmark_growth,
            "differentiation": benchmark_differentiation,
            "clones": benchmark_blood_drivers,
            "wells": benchmark_double_well,
        }
    )
