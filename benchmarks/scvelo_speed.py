"""Velocity on a UMAP and its stream plot, beside scVelo's, on 100,000 cells: `python -m benchmarks.scvelo_speed`.

Both start from the same model. scVelo's neighbour graph and cellsde's import time are reported separately.
"""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import scanpy as sc
import scvelo as scv
from matplotlib import pyplot as plt

import cellsde as cs

from .report import measure_cpu_time, print_table
from .scale import generate_branches

IMPORT_TIMING_SCRIPT = "import scanpy, time; t = time.perf_counter(); import cellsde; print(time.perf_counter() - t)"


def main() -> None:
    """Print the table."""
    adata = generate_branches(100_000, 50)
    cs.tl.fit_fbsde(adata, "time", progress=False)
    cs.tl.velocity(adata)
    with measure_cpu_time() as cellsde_timer:
        cs.tl.velocity(adata, "umap")
        cs.pl.velocity_stream(adata, "umap", color="kind", save=io.BytesIO())

    adata.layers["expression"] = adata.X.toarray()
    del adata.obsm["fbsde_velocity_umap"]
    with measure_cpu_time() as graph_timer:
        sc.pp.neighbors(adata, n_neighbors=30, transformer="sklearn")
    with measure_cpu_time() as scvelo_timer:
        scv.tl.velocity_graph(adata, vkey="fbsde_velocity", xkey="expression", show_progress_bar=False)
        scv.tl.velocity_embedding(adata, "umap", vkey="fbsde_velocity")
        scv.pl.velocity_embedding_stream(adata, "umap", vkey="fbsde_velocity", color="kind", show=False)
        plt.savefig(io.BytesIO(), dpi=200)

    seconds = {
        "cellsde": cellsde_timer.seconds,
        "scVelo": scvelo_timer.seconds,
        "the neighbour graph that scVelo needs": graph_timer.seconds,
    }
    table = pd.DataFrame({"CPU s": seconds}).assign(
        **{"over cellsde": lambda table: table["CPU s"] / cellsde_timer.seconds}
    )
    print_table("Velocity on UMAP and its stream plot", table, 1)
    import_seconds = [float(subprocess.check_output([sys.executable, "-c", IMPORT_TIMING_SCRIPT])) for _ in range(3)]
    print(f"`import cellsde` after scanpy: {np.median(import_seconds):.3f} s")


if __name__ == "__main__":
    main()
