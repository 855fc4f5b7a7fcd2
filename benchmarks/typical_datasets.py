"""Fit time and velocity direction on datasets of a typical size: `python -m benchmarks.typical_datasets`."""

import numpy as np
import pandas as pd
import scanpy as sc

import cellsde as cs
from cellsde._numerics.neighbors import NeighborIndex

from .report import measure_cpu_time, print_table


def main() -> None:
    """Print the table. The first fit's time includes importing torch and POT."""
    klein = cs.datasets.klein()
    sc.pp.normalize_total(klein, target_sum=1e4)
    sc.pp.log1p(klein)
    sc.pp.highly_variable_genes(klein, n_top_genes=500)
    sc.pp.pca(klein)
    sc.pp.neighbors(klein)
    sc.tl.umap(klein)
    datasets = {
        "Klein, 50 PCs": (klein, "pca", "umap"),
        "embryoid bodies": (cs.datasets.embryoid_bodies(), "phate", "phate"),
    }
    rows = {}
    for name, (adata, basis, embedding) in datasets.items():
        for fit_function in (cs.tl.fit_fbsde, cs.tl.fit_jump_diffusion):
            with measure_cpu_time() as timer:
                fit_function(adata, "time", basis, key_added="model", progress=False)
            cs.tl.velocity(adata, embedding)
            xy, time = adata.obsm[f"X_{embedding}"], adata.obs["time"].to_numpy()
            is_early = time < time.max()
            displacement = adata.obsm[f"model_velocity_{embedding}"][is_early] * np.diff(np.unique(time)).mean()
            endpoint_time = NeighborIndex(xy).average_values(time, xy[is_early] + displacement, 30)
            rows[f"{name}: {cs.get.model(adata).kind}"] = {
                "CPU s": timer.seconds,
                "% of arrows that end among later cells": 100 * (endpoint_time > time[is_early]).mean(),
                "snapshots matched": cs.get.model(adata).converged,
            }
    print_table("Typical datasets", pd.DataFrame(rows).T, 1)


if __name__ == "__main__":
    main()
