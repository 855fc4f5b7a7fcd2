"""Fit a model to an h5ad of counts, and save figures: python pipeline.py counts.h5ad TIME_COLUMN OUTPUT_DIRECTORY."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import scanpy as sc
from scipy import sparse

import cellsde as cs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("counts", type=Path, help="an h5ad with raw counts in .X or, as from CELLxGENE, in .raw")
parser.add_argument("time_key", help="the .obs column of times")
parser.add_argument("output", type=Path, help="the directory to write to")
parser.add_argument("--color", help="an .obs column to colour cells by")
parser.add_argument("--leave-out", nargs="+", default=[], metavar="LABEL", help="time labels to drop, such as unknown")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)


def is_count_matrix(matrix: Any) -> bool:
    """Return whether the first 100 rows are counts: integers, or estimated counts that exceed any log expression."""
    values = sparse.csr_array(matrix[:100]).data
    return bool((values >= 0).all() and ((values % 1 == 0).all() or values.max() > 25))


adata = sc.read_h5ad(arguments.counts)
if adata.raw is not None and is_count_matrix(adata.raw.X):
    adata = adata.raw.to_adata()
    adata.uns.pop("log1p", None)  # This entry described `.X`, not `.raw`.
elif not is_count_matrix(adata.X):
    parser.error("neither .X nor .raw holds raw counts, and normalising twice would distort them")
if arguments.leave_out:
    adata = adata[~adata.obs[arguments.time_key].astype(str).isin(arguments.leave_out)].copy()
cs.pp.parse_time(adata, arguments.time_key)  # An invalid label raises here, before the slow steps.

adata.layers["counts"] = adata.X.copy()
sc.pp.normalize_total(adata)
sc.pp.log1p(adata)
sc.pp.highly_variable_genes(adata, n_top_genes=min(2000, adata.n_vars))
sc.pp.pca(adata, min(30, min(adata.shape) - 1))
sc.pp.neighbors(adata)
sc.tl.umap(adata)

warnings.simplefilter("error", cs.FitWarning)  # The run is unattended, so a failed fit check must stop it.
cs.tl.fit_fbsde(adata, arguments.time_key, progress=False)
cs.tl.velocity(adata, "umap")

cs.pl.velocity_stream(adata, "umap", color=arguments.color, save=arguments.output / "stream.pdf")
cs.pl.snapshots(adata, basis="umap", save=arguments.output / "snapshots.pdf")
adata.write_h5ad(arguments.output / "fitted.h5ad")
