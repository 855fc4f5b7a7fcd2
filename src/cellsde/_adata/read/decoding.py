"""Fitting of the linear map from a model's basis to the genes of an AnnData."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._data.genes import GeneDecoder
from cellsde._data.time_course import find_outliers
from cellsde._numerics.regression import GeneRegression, fit_gene_regression
from cellsde._numerics.sampling import subsample_rows

from .expression import find_var_indices, has_expression, iter_expression_blocks
from .expression_reader import ExpressionReader, ExpressionUnavailableError
from .fields import Mask, read_mask
from .genes import align_gene_names
from .scaling import detect_expression_scale
from .state_space import StateSpace

logger = logging.getLogger(__name__)

MAX_REGRESSION_CELL_COUNT = 10_000
#: The approximate number of cells on which an entry of `.varm` must reproduce the basis.
LOADINGS_CHECK_CELL_COUNT = 200


def fit_gene_decoder(
    adata: AnnData, space: StateSpace, x: np.ndarray, fit_mask: np.ndarray, mask_var: Mask | None
) -> GeneDecoder | str | None:
    """Return the regression of every gene on `x`, of shape (cells, n_comps), over the cells in `fit_mask`.

    Return `None` if `adata` has no expression, and the error message if its log expression cannot be recovered.
    """
    if not has_expression(adata, space.layer):
        return None
    try:
        reader = space.create_expression_reader(adata)
    except ExpressionUnavailableError as error:
        logger.info("Genes cannot be decoded: %s", error)
        return str(error)
    logger.info("Decoding genes from `.%s`, whose scale was detected as %r.", reader.field_name, reader.scale.kind)
    rows = np.sort(subsample_rows(x, MAX_REGRESSION_CELL_COUNT, np.flatnonzero(fit_mask)))
    rows = rows[~find_outliers([x[rows]])[0]]
    with np.errstate(invalid="ignore"):
        regression = fit_gene_regression(x[rows], reader.iter_blocks(rows))
    is_finite = np.isfinite(regression.variance)
    if space.genes is not None:
        basis_genes = find_var_indices(adata, space.genes)
        encoder = np.zeros((len(is_finite), space.n_comps), dtype=np.float32)
        encoder[basis_genes, np.arange(len(basis_genes))] = 1
        is_modeled = np.isin(np.arange(len(is_finite)), basis_genes)
        # These genes are the coordinates, so their map is the identity even if the regression is underdetermined.
        regression.slopes[:, basis_genes] = np.eye(len(basis_genes))
        regression.mean[basis_genes] = regression.centre
        regression.r2[basis_genes] = 1
    else:
        is_modeled, encoder = _compute_encoder(adata, space, reader, regression, x, rows, mask_var)
    dtype = x.dtype if space.genes is not None else np.float32
    return GeneDecoder(
        names=np.asarray(reader.gene_names[is_finite], dtype=object),
        centre=regression.centre,
        mean=regression.mean[is_finite].astype(dtype),
        slopes=regression.slopes[:, is_finite].astype(dtype),
        r2=regression.r2[is_finite].astype(np.float32),
        low=regression.limits[0][is_finite].astype(dtype),
        high=regression.limits[1][is_finite].astype(dtype),
        modelled=is_modeled[is_finite],
        encoder=encoder[is_modeled & is_finite].astype(np.float32),
    )


def _compute_encoder(
    adata: AnnData,
    space: StateSpace,
    reader: ExpressionReader,
    regression: GeneRegression,
    x: np.ndarray,
    rows: np.ndarray,
    mask_var: Mask | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask, of shape (genes,), of the genes from which the basis was computed, and the encoder.

    The encoder has shape (genes, n_comps), and maps a change of expression to a displacement. It consists of the
    loadings if they reproduce the basis, and inverts `regression` otherwise.
    """
    is_selected = read_mask(adata, mask_var, "mask_var", "var")
    loadings = _find_loadings(adata, space, x, rows[:: max(1, len(rows) // LOADINGS_CHECK_CELL_COUNT)])
    is_highly_variable = adata.var.get("highly_variable")
    if loadings is not None:
        is_selected &= loadings.any(1)
    elif mask_var is None and pd.api.types.is_bool_dtype(is_highly_variable) and is_highly_variable.any():
        is_selected &= is_highly_variable.to_numpy(bool, na_value=False)

    var_indices = align_gene_names(reader.gene_names, adata.var_names)
    is_modeled = (var_indices >= 0) & is_selected[var_indices] & (regression.variance > 0)
    scale = detect_expression_scale(adata, space.layer)
    has_decoded_units = scale.kind == "scaled" or (reader.source is adata and reader.layer == space.layer)
    # With masked scaling, the factor differs between cells, so no single encoder follows from the loadings.
    if loadings is not None and has_decoded_units and not scale.masked_scales:
        return is_modeled, (loadings.T / scale.factor).T[var_indices]
    encoder = np.zeros((len(is_modeled), space.n_comps))
    encoder[is_modeled] = regression.compute_encoder(np.flatnonzero(is_modeled))
    return is_modeled, encoder


def _find_loadings(adata: AnnData, space: StateSpace, x: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Return the `.varm` entry, of shape (genes, n_comps), that reproduces `x[rows]` up to an offset, or `None`."""
    for loadings in adata.varm.values():
        if isinstance(loadings, np.ndarray) and loadings.dtype.kind == "f" and loadings.shape[1:] >= (space.n_comps,):
            loadings = np.nan_to_num(loadings[:, : space.n_comps])  # Seurat's are NaN outside its variable genes.
            scores = np.concatenate([block @ loadings for block in iter_expression_blocks(adata, space.layer, rows)])
            if (scores - x[rows]).var(0).sum() < 1e-3 * x[rows].var(0).sum():
                return loadings
    return None
