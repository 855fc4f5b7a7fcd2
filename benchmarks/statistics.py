"""The calibration of p-values, intervals and ranks: `python -m benchmarks.statistics [TABLE ...]`."""

import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.cluster import KMeans
from sklearn.neighbors import KNeighborsClassifier

import cellsde as cs
from cellsde._numerics.distances import compute_energy_distance

from .data import BASIS, build_dataset, read_h5ad
from .known_lineages import generate_conversion
from .report import measure_cpu_time, print_table, run_benchmarks

#: The marker gene of each terminal state of the simulated blood network.
BLOOD_MARKERS = {"Eklf": "erythrocyte", "Fli1": "megakaryocyte", "EgrNab": "monocyte", "Gfi1": "granulocyte"}


def _preprocess_counts(adata: AnnData, n_comps: int) -> AnnData:
    """Log-normalise `adata`, add `n_comps` PCs and, if it has no cell types, four clusters. Return `adata`."""
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, n_comps)
    if "cell_type" not in adata.obs:
        adata.obs["cell_type"] = _cluster_cells(adata.obsm["X_pca"], 4)
    return adata


def _cluster_cells(x: np.ndarray, n_clusters: int) -> pd.Categorical:
    return pd.Categorical(KMeans(n_clusters, n_init=3, random_state=0).fit_predict(x).astype(str))


def _generate_differentiation(n_cells: int, n_comps: int, seed: int = 0) -> AnnData:
    adata = _preprocess_counts(cs.datasets.differentiation(n_cells, rng=seed), n_comps)
    adata.obs["time"] = adata.obs["day"]
    return adata


#: Real datasets with genes, principal components and `obs["cell_type"]`.
REAL_DATASETS: dict[str, Callable[[], AnnData]] = {
    "LARRY, 781 cells": lambda: _preprocess_counts(read_h5ad("larry_clones_781"), 30),
    "Klein, 1,000 cells": lambda: _preprocess_counts(cs.datasets.klein(), 20),
    "Packer, 1,805 cells": lambda: _preprocess_counts(read_h5ad("packer_ciliated_neurons"), 30),
    "Semrau, 2,449 cells": lambda: _preprocess_counts(read_h5ad("semrau_ra"), 15),
}


def _fit_with_fates(adata: AnnData, groupby: str = "cell_type", seed: int = 0) -> AnnData:
    fitted = cs.tl.fit_fbsde(adata, "time", "pca", rng=seed, copy=True, progress=False)
    cs.tl.fates(fitted, groupby, rng=seed)
    return fitted


def _summarize_false_positives(runs_by_name: dict[str, list[pd.DataFrame]]) -> pd.DataFrame:
    """Return the false-positive rates of result tables under the null hypothesis, per name and over all of them."""
    runs_by_name = runs_by_name | {"All": [run for runs in runs_by_name.values() for run in runs]}
    rows = {
        name: {
            "runs": len(runs),
            "p-values": sum(map(len, runs)),
            "below 0.05": (pd.concat(runs)["pval"] < 0.05).mean(),
            "worst run": max((run["pval"] < 0.05).mean() for run in runs),
            "runs with a discovery": sum((run["pval_adj"] < 0.05).any() for run in runs),
        }
        for name, runs in runs_by_name.items()
    }
    return pd.DataFrame(rows).T


def benchmark_null_drivers() -> None:
    """Rank the drivers of a random binary label in 20 datasets with permuted times."""
    runs_by_dataset: dict[str, list[pd.DataFrame]] = {}
    for name, n_runs in zip(REAL_DATASETS, (8, 8, 2, 2), strict=True):
        adata = REAL_DATASETS[name]()
        for seed in range(n_runs):
            rng = np.random.default_rng(seed)
            adata.obs["time"] = rng.permutation(adata.obs["time"].to_numpy())
            adata.obs["random_label"] = pd.Categorical(rng.choice(["H", "T"], adata.n_obs))
            table = cs.tl.drivers(_fit_with_fates(adata, "random_label", seed), "H", rng=seed, progress=False)
            runs_by_dataset.setdefault(name, []).append(table.query("n_detected >= 10"))
    print_table("Drivers of a random label", _summarize_false_positives(runs_by_dataset))


def benchmark_true_drivers() -> None:
    """Recover the known drivers of the generated differentiation."""
    rows = []
    for seed in range(2):
        adata = _fit_with_fates(_generate_differentiation(3000, 15, seed), seed=seed)
        table = cs.tl.drivers(adata, rng=seed, progress=False).set_index(["gene", "fate"])
        drivers = table.loc[list(adata.var.query("role == 'driver'")["fate"].items())]
        unrelated = table.loc[adata.var.query("role == 'unrelated'").index]
        rows.append(
            {
                "in the top 10": (drivers["rank"] <= 10).mean(),
                "worst rank": drivers["rank"].max(),
                "significant": (drivers["pval_adj"] < 0.05).mean(),
                "stable": drivers["stable"].mean(),
                "unrelated genes below 0.05": (unrelated["pval"] < 0.05).mean(),
            }
        )
    print_table("The 18 true drivers, by seed", pd.DataFrame(rows))


def benchmark_seed_stability() -> None:
    """Compare the fates and the drivers of real datasets between two seeds."""
    rows = {}
    for name, loader in REAL_DATASETS.items():
        adata = loader()
        runs = [_fit_with_fates(adata, seed=seed) for seed in (0, 1)]
        differences = abs(runs[0].obsm["fbsde_fates"] - runs[1].obsm["fbsde_fates"])
        differences = differences[adata.obs["time"] < adata.obs["time"].max()]
        first_top, second_top = (
            cs.tl.drivers(run, rng=seed, progress=False).query("rank <= 10") for seed, run in enumerate(runs)
        )
        first_top = first_top[first_top["fate"].isin(second_top["fate"])]
        in_both = first_top.set_index(["fate", "gene"]).index.isin(second_top.set_index(["fate", "gene"]).index)
        overlap_counts = pd.Series(in_both).groupby(first_top["fate"].to_numpy()).sum()
        is_stable = first_top["stable"].to_numpy(bool)
        rows[name] = {
            "difference per fate": differences.loc[:, differences.columns != "unassigned"].mean(axis=None),
            "total variation": differences.sum(axis=1).mean() / 2,
            "fates ranked": len(overlap_counts),
            "shared of the top 10": overlap_counts.mean(),
            "fewest": overlap_counts.min(),
            "marked stable": is_stable.mean(),
            "of those, shared": pd.Series(in_both[is_stable]).mean(),
        }
    print_table("Two seeds", pd.DataFrame(rows).T)


def _simulate_double_well(y: np.ndarray, duration: float, sigma: float, rng: np.random.Generator) -> np.ndarray:
    for _ in range(round(duration / 0.02)):
        y = y + 0.02 * (y - y**3) + sigma * 0.02**0.5 * rng.normal(size=y.shape)
    return y


def generate_bifurcation(sigma: float, n_dims: int, seed: int = 0, n_cells: int = 500) -> AnnData:
    """Return cells that drift along axis 0 and diffuse in a double well along axis 1. `obs["true_fate"]` is P(up)."""
    rng, times, grid = np.random.default_rng(seed), np.arange(5), np.linspace(-1.5, 1.5, 151)
    snapshots = [_simulate_double_well(rng.normal(0, 0.2, n_cells), time, sigma, rng) for time in times]
    y = np.concatenate(snapshots)
    x = rng.normal(0, 0.2, (len(y), n_dims))
    x[:, 0], x[:, 1] = x[:, 0] + times.repeat(n_cells), y
    adata = build_dataset(x, times.repeat(n_cells))
    adata.obs["side"] = pd.Categorical(np.where(y > 0, "up", "down"))
    true_fates = []
    for time, snapshot in zip(times, snapshots, strict=True):
        endpoints = _simulate_double_well(np.tile(grid, (1000, 1)), times[-1] - time, sigma, rng)
        true_fates.append(np.interp(snapshot, grid, (endpoints > 0).mean(0)))
    adata.obs["true_fate"] = np.concatenate(true_fates)
    return adata


def benchmark_fate_coverage() -> None:
    """Measure how often the true fate of an undecided cell lies within two standard deviations of the estimate."""
    rows = {}
    for n_dims in (2, 10):
        for noise_level, sigma in {"low": 0.1, "medium": 0.25, "high": 0.5}.items():
            adata = generate_bifurcation(sigma, n_dims)
            cs.tl.fit_fbsde(adata, "time", BASIS, progress=False)
            cs.tl.resample(adata, progress=False)
            cs.tl.fates(adata, "side")
            is_undecided = adata.obs["true_fate"].between(0.05, 0.95) & (adata.obs["time"] < 4)
            error = abs(adata.obsm["fbsde_fates"]["up"] - adata.obs["true_fate"])[is_undecided]
            sd = adata.obsm["fbsde_fates_sd"]["up"][is_undecided]
            rows[f"{noise_level}, {n_dims}-D"] = {
                "cells": len(sd),
                "error": error.mean(),
                "sd": sd.mean(),
                "covered": (error <= 2 * sd).mean(),
            }
    print_table("Bifurcations", pd.DataFrame(rows).T)


def _compare_conditions(
    adata: AnnData, basis: str, condition_key: str = "condition", **arguments: object
) -> pd.DataFrame:
    return cs.tl.compare(adata, "time", basis, condition_key=condition_key, progress=False, **arguments)


def benchmark_random_splits() -> None:
    """Compare two random subsets of one real dataset, 40 times. The splits alternate between 50:50 and 30:70."""
    runs_by_dataset: dict[str, list[pd.DataFrame]] = {}
    for name, n_runs in zip(REAL_DATASETS, (14, 14, 6, 6), strict=True):
        adata = REAL_DATASETS[name]()
        for seed in range(n_runs):
            sort_keys = pd.Series(np.random.default_rng(seed).random(adata.n_obs), adata.obs_names)
            adata.obs["condition"] = sort_keys.groupby(adata.obs["time"]).rank(pct=True) <= (0.3 if seed % 2 else 0.5)
            runs_by_dataset.setdefault(name, []).append(
                _compare_conditions(adata, "pca", groupby="cell_type", rng=seed)
            )
    print_table("Random splits", _summarize_false_positives(runs_by_dataset))
    all_runs = [run for runs in runs_by_dataset.values() for run in runs]
    runs_by_quantity = {
        quantity: [run[run["quantity"] == quantity] for run in all_runs] for quantity in ("fate", "growth", "speed")
    }
    print_table("By quantity", _summarize_false_positives(runs_by_quantity))


def _print_comparison(title: str, table: pd.DataFrame, index_columns: list[str]) -> None:
    print_table(title, table.set_index(index_columns)[["value", "reference", "low", "high", "pval", "pval_adj"]], 4)


def benchmark_slowed_conversion() -> None:
    """Divide a conversion rate by 3, which lowers the true fraction of converted descendants from 0.84 to 0.46."""
    conditions = {"control": generate_conversion(0).adata, "slowed": generate_conversion(1, rate=0.5 / 3).adata}
    table = _compare_conditions(sc.concat(conditions, label="condition", index_unique="-"), BASIS, groupby="type")
    _print_comparison("A slowed conversion", table.query("fate != 'unassigned'"), ["quantity", "group", "fate"])


def benchmark_yeast_doses() -> None:
    """Compare eleven doses of an inducer with dose 0, by the fraction of cells that express GFP after 8 hours."""
    adata = read_h5ad("yeast_dose_flow")
    gfp = np.asarray(adata[:, "FITC-A"].X).ravel()
    adata.obs["state"] = np.where(gfp > np.quantile(gfp[adata.obs["time"] == 0], 0.99), "on", "off")
    table = _compare_conditions(adata, "X", "dose", groupby="state", n_resamples=10)
    observed = (adata.obs.query("time == 480")["state"] == "on").groupby(adata.obs["dose"].astype(str)).mean()
    _print_comparison("Yeast: from off to on", table.query("group == 'off' and fate == 'on'"), ["condition"])
    print_table("Observed on at the last time", observed.to_frame())


def benchmark_egf_signaling() -> None:
    """Compare the second control, and each over-expressed protein, with the first control. Replicates are paired."""
    adata = read_h5ad("lun_egf_cytof")
    sc.pp.pca(adata, 10)
    adata.obs["state"] = _cluster_cells(adata.obsm["X_pca"], 4)
    # Two replicates have only one partition into halves, so more refits would add little.
    for sampling_unit, sample_key, n_resamples in [("replicates", "replicate", 4), ("cells", None, 10)]:
        table = _compare_conditions(
            adata, "pca", reference="GFP-FLAG", groupby="state", sample_key=sample_key, n_resamples=n_resamples
        ).query("fate != 'unassigned'")
        by_condition = table.groupby("condition")
        fate_changes = table.query("quantity == 'fate'")["difference"].abs()
        summary = {
            "rows": by_condition.size(),
            "below 0.05": by_condition["pval"].agg(lambda pvals: (pvals < 0.05).sum()),
            "significant": by_condition["pval_adj"].agg(lambda pvals: (pvals < 0.05).sum()),
            "largest change of a fate": fate_changes.groupby(table["condition"]).max(),
        }
        print_table(f"EGF signalling, over {sampling_unit}", pd.DataFrame(summary), digits=2)


def benchmark_knock_outs() -> None:
    """Predict the last snapshot of eight simulated knock-outs from the wild type alone."""
    adata, rows = read_h5ad("boolode_hsc_knockouts"), {}
    adata.obs["lineage"] = adata[:, list(BLOOD_MARKERS)].to_df().idxmax(axis=1).map(BLOOD_MARKERS)
    wild_type, end_time = adata[adata.obs["condition"] == "WT"].copy(), adata.obs["time"].max()
    cs.tl.fit_fbsde(wild_type, "time", "X", progress=False)
    cs.tl.resample(wild_type, progress=False)
    unperturbed = wild_type[wild_type.obs["time"] == end_time].to_df()
    classifier = KNeighborsClassifier(1).fit(unperturbed, wild_type.obs["lineage"][unperturbed.index])

    def compute_lineage_fractions(expression: pd.DataFrame) -> pd.Series:
        fractions = pd.Series(classifier.predict(expression)).value_counts(normalize=True)
        return fractions.reindex(classifier.classes_, fill_value=0)

    for gene in sorted(set(adata.obs["condition"]) - {"WT"}):
        observed = adata[(adata.obs["condition"] == gene) & (adata.obs["time"] == end_time)].to_df()
        observed_fractions = compute_lineage_fractions(observed)
        table, sim = cs.tl.perturb(
            wild_type, gene, "lineage", throughout=True, n_paths=1000, return_paths=True, progress=False
        )
        predictions = {
            "model": sim[sim.obs["time"] == end_time, wild_type.var_names].to_df(),
            "zeroed": unperturbed.assign(**{gene: 0.0}),
            "wild type": unperturbed,
        }
        rows[gene] = {
            f"energy, {name}": compute_energy_distance(x.to_numpy(), observed.to_numpy())
            for name, x in predictions.items()
        }
        for name, x in predictions.items():
            rows[gene][f"fates, {name}"] = abs(compute_lineage_fractions(x) - observed_fractions).sum() / 2
        observed_change = observed_fractions - compute_lineage_fractions(unperturbed)
        intervals = table.set_index("fate").loc[classifier.classes_]
        rows[gene]["covered"] = observed_change.between(intervals["low"], intervals["high"]).mean()
        rows[gene]["unassigned"] = table["perturbed"].iloc[-1]
    table = pd.DataFrame(rows).T
    print_table("Knock-outs", pd.concat([table, table.mean().to_frame("Mean").T]), digits=2)


def benchmark_speed() -> None:
    """Measure the CPU time of each call on 10,000 cells in 50 principal components."""
    adata, seconds = _fit_with_fates(_generate_differentiation(10_000, 50)), {}
    adata.obs["condition"] = np.random.default_rng(0).choice(["a", "b"], adata.n_obs)
    calls = {
        "drivers, with its own refits": lambda: cs.tl.drivers(adata, progress=False),
        "resample": lambda: cs.tl.resample(adata, progress=False),
        "fates, after resample": lambda: cs.tl.fates(adata, "cell_type"),
        "compare, two conditions": lambda: _compare_conditions(adata, "pca", groupby="cell_type"),
    }
    for name, call in calls.items():
        with measure_cpu_time() as timer:
            call()
        seconds[name] = timer.seconds
    print_table("CPU seconds", pd.Series(seconds).to_frame("seconds"), digits=1)
    refits = adata.uns["fbsde_refits"]["members"].values()
    n_bytes = sum(array.nbytes for refit in refits for array in refit["dynamics"]["arrays"].values())
    print(f"The refits take {n_bytes / 1e6:.0f} MB.")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    run_benchmarks(
        {
            "null_drivers": benchmark_null_drivers,
            "true_drivers": benchmark_true_drivers,
            "seeds": benchmark_seed_stability,
            "forks": benchmark_fate_coverage,
            "splits": benchmark_random_splits,
            "conversion": benchmark_slowed_conversion,
            "yeast": benchmark_yeast_doses,
            "egf": benchmark_egf_signaling,
            "knock_outs": benchmark_knock_outs,
            "speed": benchmark_speed,
        }
    )
