"""Fit both models on a generated time course, and save figures and the AnnData in ./quickstart_output."""

from pathlib import Path

import scanpy as sc

import cellsde as cs

output_directory = Path("quickstart_output")
output_directory.mkdir(exist_ok=True)

# This generated time course needs no download. Any AnnData of counts with a time column works.
adata = cs.datasets.differentiation()
sc.pp.normalize_total(adata)
sc.pp.log1p(adata)
sc.pp.pca(adata)
print("Computing a UMAP with scanpy…")
sc.pp.neighbors(adata)
sc.tl.umap(adata)

cs.tl.fit_fbsde(adata, "day", "pca")
cs.tl.fit_jump_diffusion(adata, "day", "pca")

for key in ("fbsde", "jump_diffusion"):
    print(cs.get.model(adata, key))
    cs.pl.velocity_stream(adata, "umap", color="cell_type", key=key, save=output_directory / f"{key}_stream.png")
    sim = cs.tl.simulate(adata, key=key)
    cs.pl.trajectories(adata, sim, "umap", save=output_directory / f"{key}_paths.png")
    cs.pl.snapshots(adata, sim, "umap", save=output_directory / f"{key}_snapshots.png")

adata.write_h5ad(output_directory / "course.h5ad")  # Both models are saved with the data.
print(f"Figures and course.h5ad are in {output_directory.resolve()}")
