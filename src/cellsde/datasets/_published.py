"""Published time courses, downloaded once and checked against their hashes."""

from importlib.resources import files
from typing import Literal

import numpy as np
import pandas as pd
import pooch
from anndata import AnnData
from scipy import sparse

from cellsde._checks import require_choice

_EB_LABELS = pd.Index(["Day 00-03", "Day 06-09", "Day 12-15", "Day 18-21", "Day 24-27"])
_EB_DAYS = np.array([1.5, 7.5, 13.5, 19.5, 25.5])
# The PHATE file has no time column: its rows are sorted by sample.
_EB_PHATE_SAMPLE_SIZES = (2395, 4134, 3308, 3646, 3342)


def embryoid_bodies(basis: Literal["phate", "pca"] = "phate") -> AnnData:
    """Load human embryoid bodies differentiating over 27 days (Moon et al. 2019).

    The files are downloaded once, into the directory that `CELLSDE_DATA` names, or else the user's cache.

    Parameters
    ----------
    basis
        `"phate"` selects the authors' 2-D embedding of 16,825 cells. `"pca"` selects 16,819 cells in the 5 whitened
        PCs of Tong et al. 2020, the standard benchmark. The rows of the two files differ, so they can't be combined.

    Returns
    -------
    Cells without genes, with `.obsm["X_{basis}"]`, the sample's label in `.obs["time_label"]` and its middle day in
    `.obs["time"]`.

    Examples
    --------
    >>> cs.datasets.embryoid_bodies("pca").obsm["X_pca"].shape  # doctest: +SKIP
    (16819, 5)
    """
    require_choice("basis", basis, ("phate", "pca"))
    if basis == "phate":
        coordinates = pd.read_csv(_fetch_file("eb_phate.csv")).to_numpy()
        sample = np.repeat(np.arange(len(_EB_DAYS)), _EB_PHATE_SAMPLE_SIZES)
    else:
        coordinates, sample = np.load(_fetch_file("eb_pca.npy")), np.load(_fetch_file("eb_pca_labels.npy"))
    obs = pd.DataFrame({"time": _EB_DAYS[sample], "time_label": pd.Categorical.from_codes(sample, _EB_LABELS)})
    return AnnData(obs=obs.rename(index=str), obsm={f"X_{basis}": coordinates})


def klein() -> AnnData:
    """Load mouse embryonic stem cells after LIF withdrawal (Klein et al. 2015).

    A subset of 1,000 cells and 900 genes, which includes the ten genes of Gao et al. The files are downloaded once,
    into the directory that `CELLSDE_DATA` names, or else the user's cache.

    Returns
    -------
    Sparse UMI counts in `.X`, and the day (0, 2, 4 or 7) in `.obs["time"]`.

    Examples
    --------
    >>> cs.datasets.klein().shape  # doctest: +SKIP
    (1000, 900)
    """
    counts = pd.read_csv(_fetch_file("klein_counts.txt"), index_col=0).T
    obs = pd.DataFrame({"time": np.loadtxt(_fetch_file("klein_labels.txt"))}, index=counts.index)
    return AnnData(sparse.csr_matrix(counts.to_numpy(np.float32)), obs=obs, var=pd.DataFrame(index=counts.columns))


def root() -> AnnData:
    """Load 10,000 cells of the *Arabidopsis* root atlas (Shahan et al. 2022, as prepared for Stationary-OT).

    The root was sampled once, so its time is a pseudotime: bin it into snapshots with :func:`~cellsde.pp.bin_time`.
    The files are downloaded once, into the directory that `CELLSDE_DATA` names, or else the user's cache.

    Returns
    -------
    Sparse log expression of 2,000 genes in `.X`, `.obsm["X_umap"]`, and the authors' annotations in `.obs`, among them
    `"celltype.anno"` and the pseudotime `"consensus.time"`, which `"time"` repeats.

    Examples
    --------
    >>> cs.datasets.root().shape  # doctest: +SKIP
    (10000, 2000)
    """
    obs = pd.read_csv(_fetch_file("root_obs.csv"), index_col=0)
    # The other columns are results of an earlier scVelo run, which scVelo would reuse on this object.
    var = pd.read_csv(_fetch_file("root_var.csv"), index_col=0, usecols=["gene_id"])
    adata = AnnData(
        sparse.load_npz(_fetch_file("root_expr.npz")),
        obs=obs.drop(columns=["x", "y"]).assign(time=obs["consensus.time"]),
        var=var,
        obsm={"X_umap": obs[["x", "y"]].to_numpy()},
    )
    adata.strings_to_categoricals()
    return adata


def cell_cycle() -> AnnData:
    """Load 280 mouse embryonic stem cells sorted by cell-cycle phase (Buettner et al. 2015, as embedded by Gao et al.).

    The file is downloaded once, into the directory that `CELLSDE_DATA` names, or else the user's cache.

    Returns
    -------
    Cells without genes, with `.obsm["X_umap"]`, `.obs["phase"]` (G1, S or G2M) and `.obs["time"]` (0, 1 or 2). Fit them
    with `period=3`.

    Examples
    --------
    >>> cs.datasets.cell_cycle().obs["phase"].cat.categories.tolist()  # doctest: +SKIP
    ['G1', 'S', 'G2M']
    """
    table = pd.read_csv(_fetch_file("cell_cycle.txt"), sep=" ")
    phase = pd.Categorical(table.index.str.split("_").str[0], categories=["G1", "S", "G2M"], ordered=True)
    obs = pd.DataFrame({"time": phase.codes.astype(float), "phase": phase}, index=table.index)
    return AnnData(obs=obs, obsm={"X_umap": table.to_numpy()})


def _fetch_file(name: str) -> str:
    """Return the local path of the file `name` of `registry.txt`, after downloading it if it is not cached."""
    cache = pooch.create(path=pooch.os_cache("cellsde"), base_url="", env="CELLSDE_DATA")
    with files("cellsde.datasets").joinpath("registry.txt").open() as registry:
        cache.load_registry(registry)
    return cache.fetch(name)
