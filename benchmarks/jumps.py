"""The jump diffusion on generated datasets: `python -m benchmarks.jumps [TABLE ...]`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

import cellsde as cs
from cellsde._numerics.distances import compute_w1_distance

from .data import BASIS, build_dataset
from .report import measure_cpu_time, print_table, run_benchmarks

SEEDS = range(101, 106)
FIT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "OU": cs.tl.fit_ou,
    "no jumps": partial(cs.tl.fit_jump_diffusion, jumps=None),
    "exponential jumps": partial(cs.tl.fit_jump_diffusion, jumps="exponential"),
    "Gaussian jumps": cs.tl.fit_jump_diffusion,
    "Gaussian jumps, WGAN": partial(cs.tl.fit_jump_diffusion, loss="wgan"),
}
#: The `rate` and `jump` arguments of `datasets.bursts`.
BURST_PARAMETERS = [
    (0.3, (5, 0)),
    (0.1, (-4, 4)),
    (0.8, (0, -6)),
    (0.4, (-5,)),
    (0.5, (3, -3, 3, 0, 0)),
    (0.2, (2, -2) * 5),
    (0.3, (1,) * 50),
]
#: Maps each predicted step of the paper's system to the step of its start snapshot. A step is δ = 0.02.
SYSTEM_START_STEPS = {2: 0, 4: 3, 10: 6}


def fit_model(adata: AnnData, model: str = "Gaussian jumps", **fit_arguments: Any) -> tuple[AnnData, float]:
    """Return a copy of `adata` fitted with `FIT_FUNCTIONS[model]`, and the CPU seconds of the fit."""
    with measure_cpu_time() as timer:
        fitted = FIT_FUNCTIONS[model](adata, "time", BASIS, progress=False, device="cpu", copy=True, **fit_arguments)
    return fitted, timer.seconds


def predict_snapshot(adata: AnnData, start_time: float, time: float, n_paths: int = 1000, seed: int = 0) -> np.ndarray:
    """Return cells simulated from the snapshot at `start_time` to `time`, with shape (paths, dimensions)."""
    return cs.tl.simulate(adata, time, start_time=start_time, n_paths=n_paths, rng=seed).obsm[BASIS]


def _compute_relative_w1(
    adata: AnnData, start_time: float, time: float, generate_dataset: Callable[..., AnnData], seed: int
) -> float:
    """Return the W1 from predictions to true samples over the W1 between true samples, each a mean of four samples."""
    samples = [generate_dataset(times=[time], rng=[seed, index]).obsm[BASIS] for index in range(1, 5)]
    errors = [
        compute_w1_distance(predict_snapshot(adata, start_time, time, len(x), index), x)
        for index, x in enumerate(samples)
    ]
    sampling_errors = [compute_w1_distance(samples[index - 1], x) for index, x in enumerate(samples)]
    return np.mean(errors) / np.mean(sampling_errors)


def benchmark_bursts() -> None:
    """Predict time 0.5 of `datasets.bursts`, and recover the jump rate and the velocity."""
    rows = {}
    for seed, (rate, jump) in enumerate(BURST_PARAMETERS, SEEDS[0]):
        generate_dataset = partial(cs.datasets.bursts, rate=rate, jump=jump)
        adata, seconds = fit_model(generate_dataset(rng=seed))
        diffusion_only, _ = fit_model(generate_dataset(rng=seed), "no jumps")
        true_velocity, velocity = (
            adata.obsm[key].mean(0) for key in ("true_velocity", "jump_diffusion_velocity_state")
        )
        rows[f"{len(jump)}-D, rate {rate}"] = {
            "W1 over floor, t = 0.5": _compute_relative_w1(adata, 0, 0.5, generate_dataset, seed),
            "without jumps": _compute_relative_w1(diffusion_only, 0, 0.5, generate_dataset, seed),
            "rate over truth": cs.get.model(adata).intensity / rate,
            "velocity error": np.linalg.norm(velocity - true_velocity) / np.linalg.norm(true_velocity),
            "seconds": seconds,
        }
    print_table("Bursts", pd.DataFrame(rows).T, 2)


def _generate_growing_cluster(seed: int) -> AnnData:
    """Return two stationary clusters, of which one doubles in each unit of time."""
    rng, time = np.random.default_rng(seed), np.repeat([0.0, 1, 2], 1000)
    is_growing = rng.random(len(time)) < 1 / (1 + 3 / 2**time)
    adata = build_dataset(rng.normal(np.outer(is_growing, [6, 0])), time)
    adata.obs["growth"] = np.log(2) * is_growing
    return adata


def _iter_evidence_datasets() -> Iterator[tuple[str, AnnData, dict[str, str]]]:
    """Yield a name, a dataset and its fit arguments."""
    for seed in range(101, 111):
        rate, jump = BURST_PARAMETERS[seed % 6]
        generate_dataset = partial(cs.datasets.bursts, times=(0, 1, 2), jump=jump, rng=seed)
        yield "bursts", generate_dataset(rate=rate), {}
        yield "diffusion", generate_dataset(rate=0, diffusion=(0.3, 1, 2)[seed // 2 % 3]), {}
    for seed in SEEDS[:3]:
        shifted = cs.datasets.bursts(times=(0, 1, 2), rate=0, rng=seed)
        shifted.obsm[BASIS] += np.random.default_rng([seed, 1]).normal(size=(6, 2)).repeat(500, axis=0)
        yield "two shifted batches at each time", shifted, {}
        yield "growth, not declared", _generate_growing_cluster(seed), {}
        yield "growth, with `growth_key`", _generate_growing_cluster(seed), {"growth_key": "growth"}


def benchmark_evidence() -> None:
    """Count the verdicts of `tl.jump_evidence` on datasets with and without jumps."""
    rows = []
    for name, adata, fit_arguments in _iter_evidence_datasets():
        with measure_cpu_time() as timer:
            evidence = cs.tl.jump_evidence(fit_model(adata, **fit_arguments)[0], device="cpu", progress=False)
        rows.append({"dataset": name, "found": evidence["verdict"] == "jumps", "seconds": timer.seconds, **evidence})
    aggregations = {
        "datasets": ("found", "size"),
        '"jumps"': ("found", "sum"),
        "least gain": ("gain", "min"),
        "most gain": ("gain", "max"),
        "mean share": ("share", "mean"),
        "seconds with the fit": ("seconds", "mean"),
    }
    print_table("Evidence for jumps", pd.DataFrame(rows).groupby("dataset", sort=False).agg(**aggregations))


def _score_switches(dataset: AnnData, rate: float) -> dict[str, float]:
    adata, seconds = fit_model(dataset)
    with measure_cpu_time() as timer:
        verdict = cs.tl.jump_evidence(adata, device="cpu", progress=False)["verdict"]
    # The switch has length 7, so a position is 0 before it and 1 after it.
    midpoint_positions, end_positions = (predict_snapshot(adata, 0, time, 4000)[:, 1] / 7 for time in (0.5, 1))
    true_fraction = (adata.obs["state"] != "other").mean() * -np.expm1(-rate)
    return {
        '"jumps"': verdict == "jumps",
        "switched over truth": np.mean(end_positions > 0.5) / true_fraction if rate else np.nan,
        "in the gap": np.mean(abs(midpoint_positions - 0.5) < 0.15),
        "seconds, fit": seconds,
        "seconds, evidence": timer.seconds,
    }


def benchmark_switches() -> None:
    """Detect a switch in a drifting population, in all cells and on one of two branches."""
    variants: dict[str, dict[str, Any]] = {
        "2-D": {},
        "50-D, rate 0.15": {"n_dims": 50, "rate": 0.15},
        "10-D, 300 cells per time": {"n_dims": 10, "n_cells": 300},
        "10-D, on one of two branches": {"n_dims": 10, "branching": True},
        "10-D, two branches and no switch": {"n_dims": 10, "branching": True, "rate": 0},
    }
    rows = [
        {"dataset": name, **_score_switches(cs.datasets.switching(**arguments, rng=seed), arguments.get("rate", 0.3))}
        for name, arguments in variants.items()
        for seed in SEEDS[:3]
    ]
    print_table("Switches", pd.DataFrame(rows).groupby("dataset", sort=False).mean())


def benchmark_eight_groups() -> None:
    """Split a unit Gaussian into eight groups, and count the paths that end within distance 3 of a group's mean."""
    angles, rows = np.arange(8) * np.pi / 4, {}
    for n_times, radius in ((2, 16), (3, 12), (5, 20)):
        centers, fractions = radius * np.column_stack([np.cos(angles), np.sin(angles)]), []
        for seed in SEEDS[:3]:
            rng, time = np.random.default_rng(seed), np.linspace(0, 1, n_times).repeat(1000)
            adata, _ = fit_model(build_dataset(rng.normal(time[:, None] * rng.choice(centers, len(time))), time))
            distances = np.linalg.norm(predict_snapshot(adata, 0, 1)[:, None] - centers, axis=2).min(1)
            fractions.append(np.mean(distances < 3))
        rows[f"{n_times} times, radius {radius}"] = {"in a group": np.mean(fractions), "worst": min(fractions)}
    print_table("Eight groups", pd.DataFrame(rows).T, 2)


def _generate_bifurcation(sigma: float, seed: int) -> tuple[AnnData, float]:
    """Return a drifting population in a double well, and the true fraction of cells that end on their initial side."""
    rng, time, dt = np.random.default_rng(seed), np.arange(5.0).repeat(1000), 0.02
    x = rng.normal(0, 0.25, (len(time), 2))
    initial_side = x[:, 1] > 0
    for t in np.arange(0, 4, dt):
        drift = np.column_stack([np.ones(len(x)), 1.5 * (x[:, 1] - x[:, 1] ** 3)])
        x += (time > t)[:, None] * rng.normal(dt * drift, sigma * dt**0.5)
    return build_dataset(x, time), np.mean((initial_side == (x[:, 1] > 0))[time == 4])


def benchmark_noise() -> None:
    """Compare the fitted and the true fraction of cells that end on their initial side of a bifurcation."""
    rows = []
    for sigma, seed in product((0.1, 0.3, 0.7), SEEDS[:3]):
        adata, true_fraction = _generate_bifurcation(sigma, seed)
        paths = cs.tl.simulate(fit_model(adata)[0], [0, 4], n_paths=4000, divide=False)
        initial_side, final_side = (paths.obsm[BASIS][paths.obs["time"] == time, 1] > 0 for time in (0, 4))
        rows.append({"σ": sigma, "true": true_fraction, "fitted": np.mean(initial_side == final_side)})
    print_table("Cells that end on their initial side of a bifurcation", pd.DataFrame(rows).groupby("σ").mean(), 2)


def _score_paper_system(model: str, seed: int, noise: float = 0, **fit_arguments: Any) -> dict[str, float]:
    dataset = cs.datasets.jump_system(rng=seed)
    dataset.obsm[BASIS] += np.random.default_rng([seed, 0, 1]).normal(0, noise, dataset.obsm[BASIS].shape)
    adata, seconds = fit_model(dataset, model, **fit_arguments)
    scores = {
        f"{step}δ": _compute_relative_w1(adata, 0.02 * start_step, 0.02 * step, cs.datasets.jump_system, seed)
        for step, start_step in SYSTEM_START_STEPS.items()
    }
    return scores | {"rate": cs.get.model(adata).intensity, "seconds": seconds}


def benchmark_paper_system() -> None:
    """Reproduce Table 1 of Gao et al., as W1 relative to the sampling error."""
    rows = [{"model": model, **_score_paper_system(model, seed)} for model in FIT_FUNCTIONS for seed in SEEDS]
    scores = pd.DataFrame(rows).groupby("model", sort=False)
    print_table("The paper's system", scores.mean().join(scores[["2δ", "10δ"]].max().add_prefix("worst ")), 2)


def benchmark_robustness() -> None:
    """Vary one argument at a time on one sample of the paper's system."""
    variants: dict[str, dict[str, Any]] = {
        **{f"defaults, seed {seed}": {"rng": seed} for seed in range(3)},
        **{f"rate fixed at {rate}": {"intensity": rate} for rate in (10, 40, 160)},
        **{f"{n_steps} steps per interval": {"settings": {"steps_per_interval": n_steps}} for n_steps in (3, 12)},
        **{
            f"{depth} layers of {width}": {"settings": {"depth": depth, "width": width}}
            for depth, width in ((2, 32), (4, 128))
        },
        "full matrices": {"settings": {"full_matrices": True}},
        **{f"noise of {noise} added": {"noise": noise} for noise in (0.1, 0.3)},
    }
    rows = {name: _score_paper_system("Gaussian jumps", SEEDS[0], **arguments) for name, arguments in variants.items()}
    print_table("Robustness", pd.DataFrame(rows).T, 2)


def benchmark_dimensions() -> None:
    """Fit two branches with 48 additional noise dimensions, and simulate from the first snapshot to the last."""
    rows = {}
    for name, n_cells, is_rotated in (
        ("500 cells per time", 500, False),
        ("20,000", 20_000, False),
        ("20,000, rotated", 20_000, True),
    ):
        rng, time = np.random.default_rng(SEEDS[0]), np.repeat(np.linspace(0, 1, 8), n_cells)
        x = rng.normal(size=(len(time), 50))
        x[:, :2] += time[:, None] * np.column_stack([np.full(len(x), 6), rng.choice([-5, 5], len(x))])
        rotation = np.linalg.qr(rng.normal(size=(50, 50)))[0] if is_rotated else np.eye(50)
        adata, seconds = fit_model(build_dataset(x @ rotation, time))
        endpoints = predict_snapshot(adata, 0, 1) @ rotation.T
        rows[name] = {
            "branch separation over truth": abs(endpoints[:, 1]).mean() / 5,
            "noise SD over truth": endpoints[:, 2:].std(0).mean(),
            "seconds": seconds,
        }
    print_table("50 dimensions", pd.DataFrame(rows).T, 2)


def run_jump_benchmarks(benchmarks: Mapping[str, Callable[[], None]]) -> None:
    """Run the requested `benchmarks` after one small fit, which excludes imports from the timings."""
    warnings.simplefilter("ignore", cs.FitWarning)
    fit_model(cs.datasets.bursts(50), settings={"n_updates": 1, "warm_steps": 1})
    run_benchmarks(benchmarks)


if __name__ == "__main__":
    run_jump_benchmarks(
        {
            "bursts": benchmark_bursts,
            "switches": benchmark_switches,
            "evidence": benchmark_evidence,
            "groups": benchmark_eight_groups,
            "noise": benchmark_noise,
            "system": benchmark_paper_system,
            "robustness": benchmark_robustness,
            "dimensions": benchmark_dimensions,
        }
    )
