"""The jump diffusion on published datasets: `python -m benchmarks.jumps_published [TABLE ...]`."""

from collections.abc import Iterable
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import pyplot as plt
from scipy import signal, stats
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

import cellsde as cs
from cellsde._numerics.distances import compute_energy_distance, compute_w1_distance

from .data import BASIS, CONFIRMATION_DATASETS, PANEL_DATASETS, build_dataset, compute_log_expression, read_h5ad
from .jumps import FIT_FUNCTIONS, SEEDS, fit_model, predict_snapshot, run_jump_benchmarks
from .protocols import compare_with_straight_ot, make_model_method, sample_snapshot
from .report import print_table

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "benchmarks"
PAPER_GENES = ["Krt8", "Krt18", "Tdh", "Tagln", "Mt1", "Dppa5a", "Mt2", "Gsn", "Lgals1", "Pou5f1"]
SECOND_GENE_SET = [
    *("Nanog", "Zfp42", "Dppa5a", "Sox2", "Esrrb", "Col4a1", "Col4a2"),
    *("Lama1", "Lamb1", "Sox17", "Sparc", "Krt8", "Krt18", "Dnmt3b"),
]


@cache
def _load_klein() -> AnnData:
    adata = cs.datasets.klein()
    adata.X = compute_log_expression(adata)
    return adata


def _select_klein_genes(genes: list[str], held_out_day: float | None = None) -> AnnData:
    adata = _load_klein()[_load_klein().obs["time"] != held_out_day]
    return build_dataset(adata[:, genes].X, adata.obs["time"])


def benchmark_klein() -> None:
    """Reproduce the gene selection and Table 2 of Gao et al."""
    ranked = _load_klein().copy()
    cs.pp.dynamic_genes(ranked, "time")
    print_table("Ranks of the paper's genes", ranked.var.loc[PAPER_GENES, ["dynamic_rank"]].T, 0)
    dataset, rows = _select_klein_genes(PAPER_GENES), []
    for start_day, day in ((2, 4), (4, 7)):
        observed = sample_snapshot(dataset, day)
        predictions = [("copy the day before", sample_snapshot(dataset, start_day), np.nan)]
        for model in FIT_FUNCTIONS:
            for seed in SEEDS if model == "Gaussian jumps" else SEEDS[:2]:
                adata, seconds = fit_model(_select_klein_genes(PAPER_GENES, held_out_day=day), model, rng=seed)
                predictions.append((model, predict_snapshot(adata, start_day, day), seconds))
        rows += [
            {
                "model": model,
                f"W1, day {day}": compute_w1_distance(x, observed),
                f"energy, day {day}": compute_energy_distance(x, observed),
                "seconds": seconds,
            }
            for model, x, seconds in predictions
        ]
    print_table("Klein, held-out days", pd.DataFrame(rows).groupby("model", sort=False).mean().sort_index(axis=1), 2)


def benchmark_expression() -> None:
    """Reproduce Table 3 and the figures of Krt8 and Dppa5a in Gao et al., and test for jumps."""
    full_fit, _ = fit_model(_select_klein_genes(PAPER_GENES))
    speed = pd.Series(np.linalg.norm(full_fit.obsm["jump_diffusion_velocity_state"], axis=1))
    print_table("Mean speed", speed.groupby(full_fit.obs["time"].to_numpy()).mean().to_frame("per day").T, 2)
    print_table("Evidence for jumps", cs.tl.jump_evidence(full_fit, progress=False).to_frame().T)

    observed_krt8 = {day: sample_snapshot(full_fit, day)[:, 0] for day in (4, 7)}
    held_out_krt8 = {
        model: predict_snapshot(fit_model(_select_klein_genes(PAPER_GENES, held_out_day=4), model)[0], 2, 4)[:, 0]
        for model in ("OU", "no jumps", "Gaussian jumps")
    }
    interpolated_krt8 = {f"day {day}": predict_snapshot(full_fit, 4, day)[:, 0] for day in (4.5, 5)}
    panels = {
        "Day 4, held out": {"observed": observed_krt8[4], **held_out_krt8},
        "Between days 4 and 7": {
            "day 4, observed": observed_krt8[4],
            **interpolated_krt8,
            "day 7, observed": observed_krt8[7],
        },
    }
    figure, axes = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
    grid, modes = np.linspace(-2, 8, 201), {}
    for ax, (title, samples) in zip(axes[:2], panels.items(), strict=True):
        for name, sample in samples.items():
            density = stats.gaussian_kde(sample, 0.4 / sample.std())(grid)
            ax.plot(grid, density, "--" if "observed" in name else "-", label=name)
            peak_indices, _ = signal.find_peaks(density, prominence=0.02)
            modes[f"{title}: {name}"] = ", ".join(f"{mode:.1f}" for mode in grid[peak_indices])
        ax.set(title=title, xlabel="Krt8", ylabel="density")
    print_table("Modes of Krt8", pd.Series(modes).to_frame("at"))

    klein, days, trends = _load_klein(), np.linspace(0, 7, 29), []
    second_genes = [gene for gene in SECOND_GENE_SET if gene in klein.var_names]
    for genes, adata in ((PAPER_GENES, full_fit), (second_genes, fit_model(_select_klein_genes(second_genes))[0])):
        paths = cs.tl.simulate(adata, days)
        expression = pd.Series(paths.obsm[BASIS][:, genes.index("Dppa5a")])
        trends.append(expression.groupby(paths.obs["time"].to_numpy()).mean())
        axes[2].plot(trends[-1], label=f"{len(genes)} genes")
    observed = klein[:, "Dppa5a"].to_df()["Dppa5a"].groupby(klein.obs["time"]).mean()
    axes[2].plot(observed, "ko", label="observed")
    axes[2].set(title="Dppa5a from two gene sets", xlabel="day", ylabel="mean expression")
    means = pd.DataFrame([observed, *(trend[observed.index] for trend in trends)], ["observed", "first", "second"])
    print_table("Mean Dppa5a", means, 2)
    for ax in axes:
        ax.legend(frameon=False)
    figure.savefig(OUTPUT_DIRECTORY / "jump_klein.png", dpi=90)


def benchmark_cell_cycle() -> None:
    """Simulate G1 cells for two periods, and measure the fraction in the expected phase."""
    cells = cs.datasets.cell_cycle()
    dataset = build_dataset(cells.obsm["X_umap"], cells.obs["time"])
    classifier, rows = KNeighborsClassifier(5).fit(dataset.obsm[BASIS], dataset.obs["time"]), []
    for model, seed in product(("OU", "no jumps", "Gaussian jumps"), SEEDS):
        adata, _ = fit_model(dataset, model, period=3, rng=seed)
        accuracy = {
            time: np.mean(classifier.predict(predict_snapshot(adata, 0, time)) == time % 3) for time in range(1, 7)
        }
        rows.append({"model": model, **accuracy})
    accuracies = pd.DataFrame(rows).groupby("model", sort=False)
    print_table("The cell cycle", accuracies.mean().assign(lowest=accuracies.min().min(axis=1)), 2)


def benchmark_velocities() -> None:
    """Compare the velocity with the drift of BoolODE's simulated blood network, in its first four snapshots."""
    cells = read_h5ad("boolode_hsc_knockouts")
    cells = cells[cells.obs["condition"] == "WT"]
    is_early = (cells.obs["time"].rank(method="dense") <= 4).to_numpy()
    true_directions, rows = normalize(cells.layers["true_velocity"]), []
    for model, seed in product(("OU", "Gaussian jumps"), SEEDS):
        adata, _ = fit_model(build_dataset(cells.X, cells.obs["time"]), model, key_added="model", rng=seed)
        cosines = (normalize(adata.obsm["model_velocity_state"]) * true_directions).sum(1)
        rows.append({"model": model, "cosine": cosines[is_early].mean()})
    print_table("Velocities", pd.DataFrame(rows).groupby("model", sort=False)["cosine"].agg(["mean", "min"]), 2)


def benchmark_held_out_times(title: str, dataset_names: Iterable[str]) -> None:
    """Hold out one time at a time on each dataset, and compare the jump diffusion with straight OT."""
    methods = {"jump diffusion": make_model_method(cs.tl.fit_jump_diffusion)}
    table = compare_with_straight_ot(dataset_names, methods).droplevel(1)
    table.loc["geometric mean"] = table[["w1 ratio", "energy ratio"]].agg(stats.gmean)
    print_table(title, table)


if __name__ == "__main__":
    run_jump_benchmarks(
        {
            "klein": benchmark_klein,
            "expression": benchmark_expression,
            "cycle": benchmark_cell_cycle,
            "velocities": benchmark_velocities,
            "panel": partial(benchmark_held_out_times, "The panel", PANEL_DATASETS),
            "confirmation": partial(benchmark_held_out_times, "Other datasets", CONFIRMATION_DATASETS),
        }
    )
