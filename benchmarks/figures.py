"""Trends, cascades, branching times and ingested cells against ground truth: `python -m benchmarks.figures [SEEDS]`."""

import sys

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib import pyplot as plt

import cellsde as cs
from cellsde._analysis.fates import compute_fate_separation, find_branching_time

from .report import print_table

FATES = ["Blood", "Muscle", "Neuron"]
#: Every fifth cell is held out.
HOLD_OUT_STRIDE = 5
#: The fractions of genes that are removed from the held-out cells.
MISSING_GENE_FRACTIONS = (0.1, 0.3)


def fit_with_fates(adata: AnnData) -> AnnData:
    """Add 20 PCs, a default FBSDE and its fates to the log expression in `adata`, and return `adata`."""
    sc.pp.pca(adata, 20)
    cs.tl.fit_fbsde(adata, "day", "pca", progress=False)
    cs.tl.fates(adata, "cell_type")
    return adata


def compute_true_branching_times(adata: AnnData) -> list[float]:
    """Return the branching time of each fate, computed from `obsm["true_fates"]`."""
    days, snapshots = zip(*adata.obsm["true_fates"].groupby(adata.obs["day"]), strict=True)
    curves = np.transpose([compute_fate_separation(fates.to_numpy(), np.ones(len(fates))) for fates in snapshots])
    return [find_branching_time(np.array(days), curve, 0.5)["time"] for curve in curves]


def score_lineages(adata: AnnData) -> pd.DataFrame:
    """Return one row per fate, with the accuracy of its trends, its cascade and its branching time."""
    trends = cs.get.trends(adata, True, "cell_type")
    branching_times = cs.tl.commitment(adata).set_index("fate")["time"]
    expression, day, rows = adata.to_df(), adata.obs["day"], {}
    for fate, true_time in zip(FATES, compute_true_branching_times(adata), strict=True):
        means = trends.query("fate == @fate").pivot(index="time", columns="gene")["mean"][adata.var_names]
        final_means = expression[(day == day.max()) & (adata.obs["cell_type"] == fate)].mean()
        weights = adata.obsm["true_fates"][fate]
        true_means = expression.mul(weights, axis=0).groupby(day).sum().div(weights.groupby(day).sum(), axis=0)
        fate_genes = adata.var_names[adata.var["fate"] == fate]
        cascade = pd.Index(label.get_text() for label in cs.pl.cascade(adata, "cell_type", fate).get_yticklabels())
        plt.close("all")
        driver_rows, marker_rows = (
            np.flatnonzero(cascade.str.startswith(fate + role)) for role in ("Driver", "Marker")
        )
        rows[fate] = {
            "last mean, largest error": (means.iloc[-1] - final_means).abs().max(),
            "own genes, mean error": (means.loc[true_means.index] - true_means)[fate_genes].abs().mean(axis=None),
            "drivers in the cascade": len(driver_rows),
            "of those, before all markers": (driver_rows < marker_rows.min()).sum(),
            "branching day": branching_times[fate],
            "true branching day": true_time,
        }
    return pd.DataFrame(rows).T


def score_ingested_cells(full_fit: AnnData, log_normalized: AnnData, rng: np.random.Generator) -> dict[str, float]:
    """Return the mean absolute differences between the fates of `tl.ingest` and the same cells' fates in a fit."""
    is_held_out = np.arange(log_normalized.n_obs) % HOLD_OUT_STRIDE == 0
    reference = fit_with_fates(log_normalized[~is_held_out].copy())
    # The target within the same model: the cells' exact coordinates, appended to the reference.
    held_out = log_normalized[is_held_out].copy()
    held_out.obsm["X_pca"] = (held_out.X.toarray() - reference.X.toarray().mean(0)) @ reference.varm["PCs"]
    combined = sc.concat([reference, held_out], uns_merge="first")
    cs.tl.fates(combined, "cell_type")
    targets = {
        "this model": combined.obsm["fbsde_fates"].loc[held_out.obs_names, FATES],
        "a fit on all cells": full_fit.obsm["fbsde_fates"].loc[held_out.obs_names, FATES],
    }
    errors = {}
    for fraction in MISSING_GENE_FRACTIONS:
        gene_indices = rng.permutation(log_normalized.n_vars)[round(fraction * log_normalized.n_vars) :]
        query = log_normalized[is_held_out, gene_indices].copy()
        cs.tl.ingest(query, reference)
        for name, target in targets.items():
            errors[f"{fraction:.0%} missing, {name}"] = abs(query.obsm["fbsde_fates"][FATES] - target).mean(axis=None)
    errors["between the two fits"] = abs(targets["this model"] - targets["a fit on all cells"]).mean(axis=None)
    return errors | {"outside": query.obs["fbsde_outside"].mean()}


def main() -> None:
    """Print the tables."""
    lineage_scores, ingest_errors = {}, {}
    for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 3):
        log_normalized = cs.datasets.differentiation(rng=seed)
        sc.pp.normalize_total(log_normalized)
        sc.pp.log1p(log_normalized)
        full_fit = fit_with_fates(log_normalized.copy())
        lineage_scores[seed] = score_lineages(full_fit)
        ingest_errors[seed] = score_ingested_cells(full_fit, log_normalized, np.random.default_rng(seed))
    print_table("Lineages, by seed and fate", pd.concat(lineage_scores), 3)
    print_table("New cells, by seed", pd.DataFrame(ingest_errors), 3)


if __name__ == "__main__":
    main()
