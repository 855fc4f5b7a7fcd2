"""The tables of docs/benchmarks/fbsde.md: `python -m benchmarks.fbsde [TABLE ...]`."""

import warnings
from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import gmean

import cellsde as cs
from cellsde._numerics.neighbors import NeighborIndex

from .data import BASIS, CONFIRMATION_DATASETS, PANEL_DATASETS, build_dataset, load_dataset
from .peers import load_peer_methods
from .protocols import (
    MAX_CELLS,
    STRAIGHT_OT,
    Method,
    compare_with_straight_ot,
    make_baseline_method,
    make_model_method,
    sample_start_states,
    score_both_directions,
    score_held_out_times,
)
from .report import print_table, run_benchmarks

FBSDE_LABEL = "FBSDE"
SEEDS = range(3)
#: A fit with the paper's settings takes minutes, so its rows use a coarser grid and fewer, larger updates.
SHORT_TRAINING_SETTINGS = {"n_euler_steps": 48, "n_updates": 150, "learning_rate": 5e-3, "horizon": 12}


def make_fbsde_method(seed: int = 0, **settings: object) -> Method:
    """Return the method that fits an FBSDE with `seed` and `settings`."""
    return make_model_method(cs.tl.fit_fbsde, rng=seed, settings=settings)


def benchmark_held_out_times(title: str, dataset_names: Iterable[str]) -> None:
    """Hold out one time at a time on each dataset, and compare the FBSDE with straight OT."""
    table = compare_with_straight_ot(dataset_names, {FBSDE_LABEL: make_fbsde_method()})
    table = table.droplevel(1).drop(columns="seconds")
    table.loc["geometric mean"] = table[["w1 ratio", "energy ratio"]].agg(gmean)
    print_table(title, table.astype(object).where(table.notna(), None))


def benchmark_warm_start_ablation() -> None:
    """Enable the components of the warm start one by one, on the panel."""
    methods = {
        "straight lines": make_fbsde_method(n_updates=0, curved=False, learn_growth=False),
        "+ trend": make_fbsde_method(n_updates=0, learn_growth=False),
        "+ growth": make_fbsde_method(n_updates=0),
    }
    ratios = compare_with_straight_ot(PANEL_DATASETS, methods)[["w1 ratio", "energy ratio"]]
    print_table("The warm start's parts", ratios.groupby(level=1, sort=False).agg(gmean))


def _score_embryoid_bodies(peer_methods: dict[str, Method], n_paths: int | None) -> pd.DataFrame:
    """Return one row per method, with its W1 against all cells of each held-out day and its mean scores."""
    adata = load_dataset("eb_pca")
    make_fbsde_method(n_updates=1)(adata)  # Excludes imports from the first timing.
    methods = {f"{FBSDE_LABEL}, seed {seed}": make_fbsde_method(seed) for seed in SEEDS}
    methods[STRAIGHT_OT] = make_baseline_method(STRAIGHT_OT, None)
    folds = score_held_out_times(adata, methods | peer_methods, max_cells=None, n_paths=n_paths)
    table = folds.pivot(index="method", columns="time", values="w1").add_prefix("day ")
    return table.join(folds.groupby("method")[["w1", "energy", "seconds"]].mean())


def benchmark_embryoid_bodies() -> None:
    """Score 2,000 paths against all embryoid-body cells of each held-out time, beside the installed peers."""
    table = _score_embryoid_bodies(load_peer_methods(), MAX_CELLS)
    fbsde_seconds = table.filter(like=FBSDE_LABEL, axis=0)["seconds"].mean()
    print_table("Embryoid bodies, 2,000 paths", table.assign(slower=table["seconds"] / fbsde_seconds))


def benchmark_uncapped_paths() -> None:
    """Score one path per source cell against all embryoid-body cells of each held-out time."""
    print_table("Embryoid bodies, a path from every cell", _score_embryoid_bodies({}, None))


def benchmark_both_directions() -> None:
    """Score forward and backward paths, with and without Algorithm 1, and with and without growth."""
    variants: dict[str, dict[str, object]] = {"warm start alone": {"n_updates": 0}, "with Algorithm 1": {}}
    variants |= {f"{name}, no growth": settings | {"learn_growth": False} for name, settings in variants.items()}
    rows = {}
    for name in ("eb_phate", "root"):
        adata = load_dataset(name)
        for variant, settings in variants.items():
            scores = [
                score_both_directions(adata, make_fbsde_method(seed, **settings)(adata), seed=seed) for seed in SEEDS
            ]
            rows[f"{name}, {variant}"] = pd.DataFrame(scores).mean()
    table = pd.DataFrame(rows).T
    print_table("Both ends", table.assign(all=table.mean(axis=1)))


def benchmark_out_of_support_cells() -> None:
    """Count the root's simulated cells that lie far from every observed cell, at the midpoints of the intervals."""
    adata = load_dataset("root")
    observed, times = NeighborIndex(adata.obsm[BASIS]), np.unique(adata.obs["time"])
    start_states, midpoint_times = sample_start_states(adata, times[0], 1000), (times[1:] + times[:-1]) / 2
    methods = {FBSDE_LABEL: make_fbsde_method()}
    methods |= {name: make_baseline_method(name) for name in ("Waddington-OT", STRAIGHT_OT)}
    rows = {}
    for name, method in methods.items():
        x = np.concatenate(method(adata)(start_states, times[0], midpoint_times))
        rows[name] = {
            "far, %": 100 * observed.is_far(x).mean(),
            "to nearest cell": observed.find_neighbors(x)[0].mean(),
        }
    print_table(f"Out-of-support cells on the root (far: beyond {observed.support_radius:.2f})", pd.DataFrame(rows).T)


def benchmark_practical_inputs() -> None:
    """Fit 50 unwhitened PCs, and a branch with 1% of the cells at 2 to 50 times."""
    methods = {f"seed {seed}": make_fbsde_method(seed) for seed in SEEDS}
    print_table("50 PCs", compare_with_straight_ot(["cite_50_pcs"], methods).droplevel(0))
    rows = {}
    for n_times, n_dims in ((2, 2), (5, 2), (5, 20), (50, 2)):
        time, rng = np.repeat(np.linspace(0, 3, n_times), 3000), np.random.default_rng(0)
        x = rng.normal(0, 0.5, (len(time), n_dims))
        x[:, 0] += time
        x[:, 1] += 2 * time * (np.arange(len(time)) % 100 == 0)
        adata = build_dataset(x, time)
        endpoints = make_fbsde_method()(adata)(sample_start_states(adata, 0, 12_000), 0, np.array([3.0]))[0]
        samples = {"cells, %": x[time == 3], "paths, %": endpoints}
        rows[f"{n_times} times, {n_dims} dimensions"] = {
            name: 100 * (sample[:, 1] > 3).mean() for name, sample in samples.items()
        }
    print_table("A branch with 1% of the cells", pd.DataFrame(rows).T, digits=2)


def benchmark_paper_table() -> None:
    """Run the rows of the paper's Table 1, holding out a random fifth of the interior times."""
    presets = ("FBSDE", "FBSDE_minus", "TrajectoryNet", "TrajectoryNet_plus")
    candidates = {"FBSDE, our defaults": cs.FBSDESettings()}
    candidates |= {name: cs.FBSDESettings.paper(name, **SHORT_TRAINING_SETTINGS) for name in presets}
    columns = {}
    # The embryoid bodies have three interior times, so three folds are exhaustive.
    fold_arguments = {"eb_phate": {"hold_out": "time"}, "root": {"hold_out": "random_times", "n_repeats": 3}}
    for dataset_name, arguments in fold_arguments.items():
        scores = []
        for name, settings in candidates.items():
            folds = cs.tl.cross_validate(
                load_dataset(dataset_name),
                "time",
                BASIS,
                **arguments,
                settings=settings,
                start="first",
                baselines=() if scores else ("Waddington-OT", "Stationary-OT"),
                progress=False,
            )
            scores.append(folds.replace({"method": {"fbsde": name}}))
        w1 = pd.concat(scores).groupby(["method", "fold"], sort=False)["w1"].mean().groupby("method", sort=False)
        columns[dataset_name] = w1.agg(lambda values: f"{values.mean():.3f} ± {values.std():.3f}")
    print_table("The paper's Table 1", pd.DataFrame(columns))


if __name__ == "__main__":
    warnings.simplefilter("ignore", cs.FitWarning)  # The scores show how well each variant fits.
    run_benchmarks(
        {
            "panel": partial(benchmark_held_out_times, "The panel", PANEL_DATASETS),
            "confirmation": partial(benchmark_held_out_times, "Other datasets", CONFIRMATION_DATASETS),
            "parts": benchmark_warm_start_ablation,
            "embryoid": benchmark_embryoid_bodies,
            "uncapped": benchmark_uncapped_paths,
            "ends": benchmark_both_directions,
            "out_of_support": benchmark_out_of_support_cells,
            "practice": benchmark_practical_inputs,
            "paper": benchmark_paper_table,
        }
    )
