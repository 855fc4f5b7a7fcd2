"""Time and peak memory of every public function that takes cells: `python -m benchmarks.scale [CELLS DIMENSIONS]`.

`--only PATTERN` runs the calls whose names match. The pattern must also match the fits and other prerequisites.
Linux only, as it resets the process's peak memory before each call. Each size runs in a process of its own.
"""

import io
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib import pyplot as plt
from scipy import sparse

import cellsde as cs

from .report import measure_cpu_time, print_table

SIZES = [(n_cells, n_dims) for n_dims in (2, 50) for n_cells in (2000, 100_000, 1_000_000)]
N_TIMES, N_GENES, BRANCH_SEPARATION = 8, 100, 5.0


def generate_branches(n_cells: int, n_dims: int) -> AnnData:
    """Return a Gaussian that drifts along axis 0 and splits along axis 1. The other axes are unit noise."""
    rng = np.random.default_rng(0)
    time, side = rng.integers(N_TIMES, size=n_cells).astype(float), rng.choice([-1, 1], size=n_cells)
    x = rng.standard_normal((n_cells, n_dims), dtype=np.float32)
    x[:, 0] += time
    x[:, 1] += side * BRANCH_SEPARATION * time / (N_TIMES - 1)
    slopes = rng.normal(scale=0.2, size=(2, N_GENES)).astype(np.float32)
    blocks = np.array_split(x[:, :2], 1 + n_cells // 20_000)
    counts = sparse.vstack([sparse.csr_matrix(rng.poisson(0.3 / (1 + np.exp(-block @ slopes)))) for block in blocks])
    cell_type = pd.Categorical.from_codes(np.where(time < 3, 0, 1 + (side > 0)), ["stem", "left", "right"])
    obs = pd.DataFrame(
        {"time": time, "kind": cell_type, "side": side > 0, "pseudotime": x[:, 0]}, index=np.arange(n_cells).astype(str)
    )
    embedding = np.column_stack([x[:, 0] - 0.05 * x[:, 1] ** 2, 4 * np.tanh(x[:, 1] / 4)])
    adata = AnnData(counts.astype(np.float32).log1p(), obs, obsm={"X_pca": x, "X_umap": embedding})
    adata.var_names = [f"gene{i}" for i in range(N_GENES)]
    return adata


def build_query(adata: AnnData, stride: int) -> AnnData:
    """Return every `stride`-th cell with only its expression and time, as a query for `tl.ingest`."""
    return AnnData(adata.X[::stride], adata.obs[["time"]].iloc[::stride], adata.var[[]])


def build_calls(adata: AnnData) -> dict[str, Callable[[], Any]]:
    """Return the calls by name, with default settings. Each call follows those whose results it needs."""
    fbsde, jumps, outputs = {"key": "fbsde"}, {"key": "jump_diffusion"}, {}
    genes, path_endpoints = list(adata.var_names[:3]), (adata.obs["time"] == 0, adata.obs["kind"] == "left")

    def perturb_top_gene(**arguments: Any) -> pd.DataFrame:
        return cs.tl.perturb(adata, adata.var["dynamic_rank"] == 1, "kind", min_r2=1e-3, **fbsde, **arguments)

    return {
        "pp.parse_time": lambda: cs.pp.parse_time(adata, "time"),
        "pp.bin_time": lambda: cs.pp.bin_time(adata, "pseudotime"),
        "pp.dynamic_genes": lambda: cs.pp.dynamic_genes(adata, "time"),
        "pp.growth_prior": lambda: cs.pp.growth_prior(adata, "time", closed="side"),
        "tl.fit_fbsde": lambda: cs.tl.fit_fbsde(adata, "time", progress=False),
        "tl.fit_jump_diffusion": lambda: cs.tl.fit_jump_diffusion(adata, "time", progress=False),
        "tl.fit_ou": lambda: cs.tl.fit_ou(adata, "time", progress=False),
        "get.model": lambda: cs.get.model(adata, **fbsde),
        "tl.simulate": lambda: outputs.update(sim=cs.tl.simulate(adata, **fbsde)),
        "tl.simulate, with labels and UMAP": lambda: cs.tl.simulate(adata, obs_keys="kind", embeddings="umap", **fbsde),
        "tl.cluster_paths": lambda: cs.tl.cluster_paths(outputs["sim"]),
        "tl.velocity, on UMAP": lambda: cs.tl.velocity(adata, "umap", **fbsde),
        "tl.evaluate": lambda: outputs.update(scores=cs.tl.evaluate(adata, **fbsde)),
        "tl.cross_validate, one fold": lambda: cs.tl.cross_validate(adata, times=3, progress=False, **fbsde),
        "tl.jump_evidence": lambda: cs.tl.jump_evidence(adata, progress=False, **jumps),
        "tl.fates": lambda: cs.tl.fates(adata, "kind", **fbsde),
        "tl.ingest, a tenth as many cells": lambda: cs.tl.ingest(build_query(adata, 10), adata, **fbsde),
        "tl.ingest, as many cells": lambda: cs.tl.ingest(build_query(adata, 1), adata, **fbsde),
        "tl.ancestors": lambda: cs.tl.ancestors(adata, "kind", time=3, **fbsde),
        "get.transitions": lambda: cs.get.transitions(adata, "kind", 3, 7, **fbsde),
        "get.composition": lambda: cs.get.composition(adata, "kind", **fbsde),
        "get.trends": lambda: cs.get.trends(adata, genes, "kind", **fbsde),
        "tl.commitment": lambda: cs.tl.commitment(adata, **fbsde),
        "tl.couplings": lambda: cs.tl.couplings(adata, **fbsde),
        "tl.drivers": lambda: cs.tl.drivers(adata, **fbsde),
        "tl.drivers, without refits": lambda: outputs.update(drivers=cs.tl.drivers(adata, n_resamples=0, **fbsde)),
        "tl.perturb": perturb_top_gene,
        "tl.perturb, without refits": lambda: outputs.update(changes=perturb_top_gene(n_resamples=0, n_matched=0)),
        "tl.attractors": lambda: outputs.update(points=cs.tl.attractors(adata, **jumps)),
        "tl.most_probable_path": lambda: cs.tl.most_probable_path(adata, *path_endpoints, **jumps),
        "pl.velocity_stream": lambda: cs.pl.velocity_stream(adata, "umap", color="kind", **fbsde),
        "pl.velocity_arrows": lambda: cs.pl.velocity_arrows(adata, "umap", color="kind", **fbsde),
        "pl.trajectories": lambda: cs.pl.trajectories(adata, outputs["sim"], "umap"),
        "pl.snapshots": lambda: cs.pl.snapshots(adata, outputs["sim"], "umap"),
        "pl.training": lambda: cs.pl.training(adata, **fbsde),
        "pl.speed": lambda: cs.pl.speed(adata, **fbsde),
        "pl.gene_trends": lambda: cs.pl.gene_trends(adata, outputs["sim"], genes),
        "pl.gene_density": lambda: cs.pl.gene_density(adata, genes, **fbsde),
        "pl.fates": lambda: cs.pl.fates(adata, "umap", **fbsde),
        "pl.transitions": lambda: cs.pl.transitions(adata, "kind", 3, 7, **fbsde),
        "pl.transitions, all snapshots": lambda: cs.pl.transitions(adata, "kind", **fbsde),
        "pl.trajectories, by fate": lambda: cs.pl.trajectories(adata, outputs["sim"], "umap", groupby="kind"),
        "pl.gene_trends, by fate": lambda: cs.pl.gene_trends(adata, None, genes, groupby="kind", **fbsde),
        "pl.cascade": lambda: cs.pl.cascade(adata, "kind", "left", **fbsde),
        "pl.composition": lambda: cs.pl.composition(adata, "kind", **fbsde),
        "pl.drivers": lambda: cs.pl.drivers(outputs["drivers"]),
        "pl.perturbation": lambda: cs.pl.perturbation(outputs["changes"]),
        "pl.animate, to a GIF": lambda: cs.pl.animate(adata, "umap", color="kind", save=".gif", **fbsde),
        "pl.attractors": lambda: cs.pl.attractors(adata, outputs["points"], "umap", **jumps),
        "pl.scores": lambda: cs.pl.scores(outputs["scores"]),
        "tl.velocity, 100 genes": lambda: cs.tl.velocity(adata, **fbsde),
    }


def score_final_snapshot(adata: AnnData, key: str) -> dict[str, float]:
    """Return the ratios of simulated to observed branch separation and noise standard deviation, at the last time."""
    simulated = cs.tl.simulate(adata, N_TIMES - 1, n_paths=4000, key=key).obsm["X_pca"]
    observed = adata.obsm["X_pca"][adata.obs["time"] == N_TIMES - 1]
    noise_ratios = (simulated.std(0) / observed.std(0))[2:]
    return {
        f"{key}: branch separation": abs(simulated[:, 1]).mean() / abs(observed[:, 1]).mean(),
        f"{key}: noise": noise_ratios.mean() if len(noise_ratios) else np.nan,
    }


def measure_calls(n_cells: int, n_dims: int, name_pattern: str) -> tuple[dict[str, str], dict[str, float]]:
    """Return the CPU time and peak memory of each call that matches `name_pattern`, and the scores of both models.

    A plot's time includes saving a PNG. Imports are not timed.
    """
    sc.settings.figdir = mkdtemp()
    warmup_data = generate_branches(200, 2)
    cs.pl.velocity_arrows(cs.tl.fit_ou(warmup_data, "time", progress=False, copy=True), save=io.BytesIO())
    plt.close("all")
    adata, results = generate_branches(n_cells, n_dims), {}
    for name, call in build_calls(adata).items():
        if not re.search(name_pattern, name):
            continue
        Path("/proc/self/clear_refs").write_text("5")
        with measure_cpu_time() as timer:
            call()
            if plt.get_fignums():
                plt.savefig(io.BytesIO())
                plt.close("all")
        peak_bytes = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        results[name] = f"{timer.seconds:.1f} ({peak_bytes / 1e9:.1f})"
        print(n_cells, n_dims, name, results[name], file=sys.stderr, flush=True)
    return results, {} if name_pattern else score_final_snapshot(adata, "fbsde") | score_final_snapshot(
        adata, "jump_diffusion"
    )


def main() -> None:
    """Print the tables."""
    parser = ArgumentParser()
    parser.add_argument("size", type=int, nargs="*")
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    sizes = [tuple(arguments.size)] if arguments.size else SIZES
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = {
            f"{n_cells:,} × {n_dims}": pool.submit(measure_calls, n_cells, n_dims, arguments.only).result()
            for n_cells, n_dims in sizes
        }
    print_table(
        "CPU seconds, and in brackets the process's peak memory in GB",
        pd.DataFrame({size: timings for size, (timings, _) in results.items()}),
    )
    print_table(
        "Simulated over observed, at the last time",
        pd.DataFrame({size: scores for size, (_, scores) in results.items()}),
        2,
    )


if __name__ == "__main__":
    main()
