"""Velocity per gene, or on an embedding."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from scipy import sparse

from cellsde._adata.read.fields import resolve_obsm_key
from cellsde._adata.read.genes import align_gene_names
from cellsde._adata.read.state_space import GENE_BASIS
from cellsde._adata.results.refitting import compute_velocity_confidence
from cellsde._adata.results.velocities import compute_basis_velocity, compute_embedding_velocity
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.entries import get_result_paths, load_fit, remove_results, validate_result_keys, write_results
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.keys import remove_basis_prefix
from cellsde._adata.store.refits import load_refits
from cellsde._checks import format_values, require_device

from ._logging import format_entries

logger = logging.getLogger(__name__)

#: The maximum number of gene velocities in the layer. The layer is dense if its full size is at most half of this.
MAX_LAYER_VALUES = 250_000_000


def velocity(
    adata: AnnData,
    basis: str | None = None,
    *,
    genes: Any = None,
    gene_symbols: str | None = None,
    key: str | None = None,
    device: str = "auto",
) -> None:
    """Compute each cell's velocity, per gene or on an embedding.

    Parameters
    ----------
    adata
        A time course with a fitted model.
    basis
        The `.obsm` key of an embedding of the same cells, such as `"umap"`. By default, velocities are per gene.
    genes
        The names of the genes, or a mask over them. By default, those that the fitted basis was built from.
    gene_symbols
        The `.var` column that holds the names in `genes`, if `.var_names` doesn't.
    key
        The key of the model, if there are several.
    device
        `"cpu"`, `"cuda"`, or `"auto"` for whichever is faster.

    Returns
    -------
    `None`. All velocities are per time unit.

    `.obsm["{key}_velocity_{basis}"]`
        With `basis`: the velocity on that embedding.
    `.layers["{key}_velocity"]`
        Without: the velocity of the genes, and 0 for all others. Above 125 million entries the layer is sparse. Cells
        times selected genes may be at most 250 million.
    `.var["{key}_velocity_genes"]`, `.var["{key}_velocity_r2"]`
        Without: which genes have a velocity, and the fraction of each one's variance that the basis explains.
    `.obs["{key}_velocity_confidence"]`
        After :func:`~cellsde.tl.resample`: the mean cosine between a cell's velocity and those of the refits, in the
        fitted basis. It is 1 where all agree on the direction, and near 0 where the direction is random.

    Examples
    --------
    >>> cs.tl.velocity(adata, "umap")
    >>> cs.tl.velocity(adata)
    >>> adata.layers["fbsde_velocity"].shape == adata.shape
    True
    """
    fit = load_fit(adata, key)
    require_device(device)
    is_per_gene = basis is None or (isinstance(basis, str) and basis == GENE_BASIS)
    if genes is not None and not is_per_gene:
        raise ValueError(
            f"`genes` selects the genes of the velocity layer, so `basis` must be None, not {basis!r}. Omit either."
        )
    cells = fit.match_cells(adata)
    refits = load_refits(adata, fit, cells)
    confidence_key = fit.keys.get_key("velocity_confidence")
    if refits is not None:
        validate_result_keys(adata, fit.key, obs=[confidence_key])

    if basis is None or is_per_gene:
        _write_gene_velocity(adata, fit, cells, genes, gene_symbols, device)
    else:
        _write_embedding_velocity(adata, fit, cells, basis, device)
    if refits is not None:
        write_results(adata, fit, obs={confidence_key: compute_velocity_confidence(fit, refits, cells, device)})
        logger.info(
            "Computed the velocity confidence from %d refits; wrote %s",
            len(refits.members),
            format_entries(obs=[confidence_key]),
        )


def _write_embedding_velocity(adata: AnnData, fit: Fit, cells: MatchedCells, basis: str, device: str) -> None:
    embedding_key = resolve_obsm_key(adata, basis)
    velocity_key = fit.keys.get_velocity_key(embedding_key)
    validate_result_keys(adata, fit.key, obsm=[velocity_key])
    write_results(adata, fit, obsm={velocity_key: compute_embedding_velocity(adata, fit, cells, embedding_key, device)})
    # If scVelo has a velocity graph, it overwrites every stored projection that its parameters don't list.
    parameters_key = fit.keys.get_key("velocity_params")
    if isinstance(parameters := adata.uns.get(parameters_key), Mapping):
        embeddings = {*map(str, parameters.get("embeddings", ())), remove_basis_prefix(embedding_key)}
        adata.uns[parameters_key] = {**parameters, "embeddings": sorted(embeddings)}
    logger.info(
        "Projected the velocity of model %r onto obsm[%r]; wrote %s",
        fit.key,
        embedding_key,
        format_entries(obsm=[velocity_key]),
    )


def _write_gene_velocity(
    adata: AnnData, fit: Fit, cells: MatchedCells, genes: Any, gene_symbols: str | None, device: str
) -> None:
    layer_key, mask_key, r2_key = fit.keys.get_velocity_key(), fit.keys.velocity_genes, fit.keys.get_key("velocity_r2")
    validate_result_keys(adata, fit.key, layers=[layer_key], var=[mask_key, r2_key])
    decoder = fit.decoder
    decoder_indices = align_gene_names(adata.var_names, decoder.names)
    requested_indices = fit.resolve_genes(adata, True if genes is None else genes, gene_symbols=gene_symbols)
    gene_mask = np.isin(decoder_indices, requested_indices)
    gene_count = int(gene_mask.sum())
    if genes is not None and len(missing_indices := np.setdiff1d(requested_indices, decoder_indices)):
        names = format_values(fit.get_gene_names(adata, missing_indices, gene_symbols))
        raise KeyError(
            f"A layer has columns only for `.var_names`, which lack {names}. Omit those from `genes`, or use an "
            "AnnData that has them, such as `adata.raw.to_adata()`."
        )
    if not gene_count:
        raise ValueError("None of the modelled genes is in `.var_names`. Restore their names, or fit again.")
    if adata.n_obs * gene_count > MAX_LAYER_VALUES:
        raise ValueError(
            f"The velocity of {gene_count:,} genes in {adata.n_obs:,} cells exceeds the limit of {MAX_LAYER_VALUES:,} "
            f"values. Choose at most {MAX_LAYER_VALUES // adata.n_obs:,} with `genes=`, for example from "
            "`pp.dynamic_genes`, or use a subset of the cells."
        )
    values = decoder.decode_displacement(compute_basis_velocity(fit, cells, device), decoder_indices[gene_mask])
    columns = {mask_key: gene_mask, r2_key: np.where(decoder_indices >= 0, decoder.r2[decoder_indices], 0)}
    if not np.array_equal(adata.var.get(mask_key, gene_mask), gene_mask):  # scVelo used the previous genes.
        remove_results(adata, fit.keys.get_scvelo_paths() - get_result_paths(adata, fit.key))
    write_results(adata, fit, layers={layer_key: _expand_to_all_genes(values, gene_mask)}, var=columns)
    logger.info(
        "Decoded the velocity of model %r into %d genes; wrote %s",
        fit.key,
        gene_count,
        format_entries(layers=[layer_key], var=columns),
    )


def _expand_to_all_genes(values: np.ndarray, gene_mask: np.ndarray) -> np.ndarray | sparse.csr_matrix:
    """Return a matrix of shape (cells, genes) with `values` in the columns of `gene_mask`, and zeros elsewhere."""
    if gene_mask.all():
        return values
    cell_count, selected_count = values.shape
    shape = cell_count, len(gene_mask)
    if cell_count * len(gene_mask) > MAX_LAYER_VALUES // 2:
        column_indices = np.tile(np.flatnonzero(gene_mask).astype(np.int32), cell_count)
        row_offsets = np.arange(cell_count + 1, dtype=np.int32) * selected_count
        return sparse.csr_matrix((values.ravel(), column_indices, row_offsets), shape)
    layer = np.zeros(shape, values.dtype)
    layer[:, gene_mask] = values
    return layer
