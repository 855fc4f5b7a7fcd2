"""Datasets whose true fates are known, each with its scores. No method may be fitted on their `obs["type"]`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from sklearn.decomposition import PCA

import cellsde as cs

from .data import BASIS, build_dataset, read_h5ad

#: The direct successors of each of the worm's cell types. The parents of AWB and AWC were not sampled.
WORM_LINEAGE = {
    "Neuroblast_ASG_AWA": ["ASG_AWA"],
    "ASG_AWA": ["ASG", "AWA"],
    "ADL_parent": ["ADL"],
    "AWC": ["AWC_ON"],
    **{terminal: [] for terminal in ("ADL", "ASG", "AWA", "AWB", "AWC_ON")},
}
ROOT_TISSUES = (
    ("Atrichoblast", "Trichoblast"),
    ("Columella", "Lateral Root Cap"),
    ("Cortex",),
    ("Endodermis",),
    ("Pericycle", "Phloem", "Procambium", "Xylem"),
)

#: Scores fate probabilities of shape (cells, types).
type FateScore = Callable[[pd.DataFrame], float]


class LineageDataset(NamedTuple):
    """A time course, the time at which its fates are evaluated, and its score functions by name."""

    adata: AnnData
    fate_time: float
    scores: Mapping[str, FateScore]


def _build_labeled_dataset(x: ArrayLike, time: ArrayLike, types: ArrayLike) -> AnnData:
    adata = build_dataset(x, time)
    adata.obsm[BASIS] = adata.obsm[BASIS].astype(np.float32)
    adata.obs["type"] = pd.Categorical(np.asarray(types).astype(str))
    return adata


def _compute_valid_fate_probability(
    adata: AnnData,
    time: float,
    valid_fates: Mapping[str, Sequence[str]],
    fates: pd.DataFrame,
    *,
    per_type: bool = False,
) -> float:
    """Return the mean probability that a cell at `time` reaches one of the `valid_fates` of its type.

    The mean is over cells, or with `per_type` over types.
    """
    probabilities = []
    for cell_type, fate_names in valid_fates.items():
        mask = ((adata.obs["time"] == time) & (adata.obs["type"] == cell_type)).to_numpy()
        if mask.any():
            probabilities.append(fates.loc[mask, fates.columns.isin(fate_names)].sum(axis=1).to_numpy())
    return float(np.mean([values.mean() for values in probabilities] if per_type else np.concatenate(probabilities)))


def _build_closed_lineages(
    name: str, adata: AnnData, types: Sequence[int], *, per_type: bool = False
) -> LineageDataset:
    """Return `adata` with the score `name`: the probability that a cell of `types` at time 0 keeps its type."""
    valid_fates = {str(cell_type): [str(cell_type)] for cell_type in types}
    score = partial(_compute_valid_fate_probability, adata, 0, valid_fates, per_type=per_type)
    return LineageDataset(adata, adata.obs["time"].max(), {name: score})


def generate_dividing_lineages(
    seed: int, n_cells: int = 2000, n_dims: int = 30, growth_sd: float = 0.35
) -> LineageDataset:
    """Return twelve closed, moving lineages with `n_cells` cells per time and a growth rate each.

    The cells' ages have a standard deviation of half a day around the sampling time.
    """
    rng, times, n_types = np.random.default_rng([1, seed]), np.array([0, 1, 2, 3, 5]), 12
    centers = 9 * rng.normal(size=(n_types, n_dims)) / n_dims**0.5
    velocities = (1.5 * rng.normal(size=(n_types, n_dims)) + 0.75 * rng.normal(size=n_dims)) / n_dims**0.5
    sizes = rng.gamma(3, size=n_types) * np.exp(np.outer(times - times.mean(), rng.normal(0, growth_sd, n_types)))
    types = np.concatenate([rng.choice(n_types, n_cells, p=row / row.sum()) for row in sizes])
    time = times.repeat(n_cells)
    x = rng.normal(centers[types] + rng.normal(time, 0.5)[:, None] * velocities[types], 0.7)
    return _build_closed_lineages("dividing", _build_labeled_dataset(x, time, types), range(n_types))


def _sample_drifting_clusters(types: np.ndarray, time: np.ndarray, n_dims: int, rng: np.random.Generator) -> AnnData:
    """Return one unit Gaussian per type, whose velocity along each axis has a standard deviation of 0.3."""
    centers, velocities = rng.normal(size=(2, types.max() + 1, n_dims))
    return _build_labeled_dataset(rng.normal(3 * centers[types] + 0.3 * time[:, None] * velocities[types]), time, types)


def generate_many_types(seed: int, n_cells: int = 5000, n_dims: int = 50) -> LineageDataset:
    """Return forty closed types over twelve times, with power-law frequencies that vary only by sampling error."""
    rng, frequencies = np.random.default_rng([2, seed]), np.arange(1, 41) ** -1.2
    time = np.arange(12).repeat(n_cells)
    types = rng.choice(len(frequencies), len(time), p=frequencies / frequencies.sum())
    adata = _sample_drifting_clusters(types, time, n_dims, rng)
    return _build_closed_lineages("many types", adata, range(len(frequencies)), per_type=True)


def generate_rare_type(seed: int, n_cells: int = 50_000, n_dims: int = 50) -> LineageDataset:
    """Return five common closed types, and one with a frequency of 0.001."""
    types = np.where(np.arange(n_cells) < n_cells // 1000, 5, np.arange(n_cells) % 5)
    time = np.arange(5).repeat(n_cells)
    adata = _sample_drifting_clusters(np.tile(types, 5), time, n_dims, np.random.default_rng([3, seed]))
    return _build_closed_lineages("rare type", adata, [5])


def generate_conversion(seed: int, n_cells: int = 1500, n_dims: int = 20, rate: float = 0.5) -> LineageDataset:
    """Return type A converting to B at `rate` per day, without growth. A cell moves by 12 SD in 0.7 days."""
    rng, time = np.random.default_rng([4, seed]), np.arange(5).repeat(n_cells)
    onset_time = rng.exponential(1 / rate, len(time))
    starts_early = rng.random(len(time)) < 0.05
    onset_time[starts_early] = rng.uniform(-2, 0, starts_early.sum())
    progress = np.clip((time - onset_time) / 0.7, 0, 1)
    x = rng.normal(size=(len(time), n_dims)) + np.outer(12 * progress, np.eye(n_dims)[0])
    adata = _build_labeled_dataset(x, time, np.where(progress > 0.5, "B", "A"))
    return LineageDataset(adata, 4, {"conversion": partial(_compute_valid_fate_probability, adata, 0, {"A": ["B"]})})


def load_worm(seed: int) -> LineageDataset:
    """Return the ciliated neurons of C. elegans (Packer et al. 2019), whose lineage is the same in every embryo."""
    source = read_h5ad("packer_ciliated_neurons")
    adata = _build_labeled_dataset(source.obsm["X_pca"], source.obs["time"], source.obs["cell_type"])
    parent_fates = {"ADL_parent": ["ADL"], "Neuroblast_ASG_AWA": ["ASG", "AWA"]}
    neuron_fates = {name: [name] for name in ("ADL", "ASG", "AWA", "AWB")}
    neuron_fates |= {"AWC": ["AWC", "AWC_ON"], "ASG_AWA": ["ASG", "AWA"]}
    scores = {
        "worm, neurons": partial(_compute_valid_fate_probability, adata, 360, neuron_fates),
        "worm, parents": partial(_compute_valid_fate_probability, adata, 300, parent_fates),
    }
    return LineageDataset(adata, 615, scores)


def load_root(seed: int) -> LineageDataset:
    """Return root cells (Shahan et al. 2022) in ten pseudotime bins. Plant cells never leave their tissue."""
    source = cs.datasets.root()
    x = PCA(50, random_state=0).fit_transform(source.X.toarray())
    adata = _build_labeled_dataset(x, pd.qcut(source.obs["time"], 10, labels=False), source.obs["celltype.anno"])
    valid_fates = {name: tissue for tissue in ROOT_TISSUES for name in tissue}
    return LineageDataset(adata, 6, {"root": partial(_compute_valid_fate_probability, adata, 2, valid_fates)})


def compute_clonal_skill(clonal_fates: pd.DataFrame, fates: pd.DataFrame) -> float:
    """Return 1 minus the squared error of `fates` against `clonal_fates`, relative to that of the mean clonal fate.

    The index of `clonal_fates` holds row positions in `fates`.
    """
    expected = clonal_fates.div(clonal_fates.sum(axis=1), axis=0).rename(columns=str.lower)
    predicted = fates.iloc[expected.index].rename(columns=str.lower)
    predicted = predicted.reindex(columns=expected.columns, fill_value=0) + 1e-4
    error = predicted.div(predicted.sum(axis=1), axis=0).to_numpy() - expected.to_numpy()
    return float(1 - np.square(error).sum() / (len(expected) * expected.var(ddof=0).sum()))


def _compute_neutrophil_bias_correlation(obs: pd.DataFrame, fates: pd.DataFrame) -> float:
    """Return Pearson's r between the predicted and the clonal fraction of neutrophils among neutrophils and monocytes.

    The pseudocount and the scored cells are the conventional ones for this dataset.
    """
    bias = (fates["Neutrophil"] + 0.01) / (fates["Neutrophil"] + fates["Monocyte"] + 0.02)
    is_scored = obs["scored"].to_numpy()
    return float(np.corrcoef(bias[is_scored], obs["clonal_neu_fraction"][is_scored])[0, 1])


def load_blood(seed: int) -> LineageDataset:
    """Return barcoded blood progenitors (Weinreb et al. 2020) on their SPRING plot, with barcodes in `obs["clone"]`."""
    source, barcoded = read_h5ad("larry_spring"), read_h5ad("larry_all_clones")
    adata = _build_labeled_dataset(source.obsm["X_spring"], source.obs["time"], source.obs["cell_type"])
    adata.obs["clone"] = barcoded.obs["clone"]
    clonal_fates = barcoded.obsm["clonal_fate"].dropna().rename(index=int)
    adata.uns["clonal_fates"] = clonal_fates
    scores = {
        "blood, skill": partial(compute_clonal_skill, clonal_fates),
        "blood, r": partial(_compute_neutrophil_bias_correlation, source.obs),
    }
    return LineageDataset(adata, 6, scores)


def load_blood_pcs(seed: int) -> LineageDataset:
    """Return days 2 and 4 of the blood progenitors, in 50 principal components."""
    source = read_h5ad("larry_pca50_d2_d4")
    clonal_fates = source.obsm["clonal_fate"].reset_index(drop=True).dropna()
    adata = _build_labeled_dataset(source.obsm["X_pca"], source.obs["time"], source.obs["cell_type"])
    return LineageDataset(adata, 4, {"blood PCs": partial(compute_clonal_skill, clonal_fates)})


#: Each function takes a seed, which the published datasets ignore.
LINEAGE_DATASETS: dict[str, Callable[[int], LineageDataset]] = {
    "dividing": generate_dividing_lineages,
    "many_types": generate_many_types,
    "rare_type": generate_rare_type,
    "conversion": generate_conversion,
    "worm": load_worm,
    "root": load_root,
    "blood": load_blood,
    "blood_pcs": load_blood_pcs,
}
