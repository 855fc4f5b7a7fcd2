"""Per-gene expression distributions: their distance between samples, and their imputation for simulated cells."""

from typing import Any

import numpy as np
from scipy import sparse

#: The size of the donor pool in predictive mean matching.
DONOR_COUNT = 5


def compute_w1_per_gene(first: Any, last: Any) -> np.ndarray:
    """Return the exact 1-Wasserstein distance between each column of two (cells, genes) matrices, shape (genes,).

    It is the area between the two cumulative distribution functions. Only non-zero entries are read: a column's zeros
    form one atom with their total mass.
    """
    matrices = [sparse.csc_array(first), sparse.csc_array(last)]
    signed_cell_masses = 1 / first.shape[0], -1 / last.shape[0]
    distances = np.empty(first.shape[1])
    for gene in range(len(distances)):
        nonzeros = [matrix.data[matrix.indptr[gene] : matrix.indptr[gene + 1]] for matrix in matrices]
        masses = [np.full(len(values), mass) for values, mass in zip(nonzeros, signed_cell_masses, strict=True)]
        atoms = np.concatenate([*nonzeros, [0.0]])
        order = atoms.argsort()
        cdf_difference = np.concatenate([*masses, [-masses[0].sum() - masses[1].sum()]])[order].cumsum()
        distances[gene] = abs(cdf_difference[:-1]) @ np.diff(atoms[order])
    return distances


def impute_by_predictive_mean_matching(
    simulated_decoded: np.ndarray, observed_decoded: np.ndarray, observed: np.ndarray
) -> np.ndarray:
    """Return one gene's imputed measurement in each simulated cell, shape (simulated cells,).

    Each cell takes the `observed` value of a donor whose decoded expression is nearly equal to its own. This restores
    the noise and the zeros that the basis omits. Any excess over the range of `observed_decoded` is added, so that a
    simulation outside the observed range remains visible.
    """
    rng = np.random.default_rng(0)
    order = observed_decoded.argsort(kind="stable")
    levels = observed_decoded[order]
    # Among tied levels, such as the zeros of a gene that is itself a coordinate, every cell is a possible donor.
    nearest_levels = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, simulated_decoded)]
    tie_start, tie_stop = (np.searchsorted(levels, nearest_levels, side) for side in ("left", "right"))
    donor_indices = rng.integers(tie_start - DONOR_COUNT // 2, tie_stop + DONOR_COUNT // 2).clip(0, len(levels) - 1)
    excess = simulated_decoded - simulated_decoded.clip(levels[0], levels[-1])
    imputed = observed[order[donor_indices]] + excess
    return imputed.clip(0) if observed.min() >= 0 else imputed
