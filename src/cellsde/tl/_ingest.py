"""Projection of query cells onto a fitted reference."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import (
    find_default_layout,
    read_column,
    read_finite_obsm,
    require_no_missing,
    resolve_obsm_key,
    to_list,
)
from cellsde._adata.results.descendants import PathOptions
from cellsde._adata.results.groups import transfer_labels
from cellsde._adata.results.queries import (
    copy_model_to_query,
    embed_query_cells,
    estimate_query_probabilities,
    locate_query_cells,
    project_query_expression,
    read_stored_probabilities,
)
from cellsde._adata.store.entries import load_fit, validate_model_key, validate_writable, write_results
from cellsde._adata.store.fit import Fit
from cellsde._checks import Seed, create_rng, format_values, require_choice

from ._logging import format_entries

logger = logging.getLogger(__name__)

#: A larger fraction of query cells outside the reference causes a warning. A smaller one is expected from sampling.
MAX_OUTSIDE_FRACTION = 0.02


def ingest(
    query: AnnData,
    reference: AnnData,
    *,
    obs_keys: str | Sequence[str] = (),
    embeddings: str | Sequence[str] | None = None,
    keep_basis: bool = False,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_paths: int | None = None,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> None:
    """Project new cells onto a fitted time course, and transfer its model, velocities and fates to them.

    As in :func:`scanpy.tl.ingest`, cells are projected by their genes, and batch effects aren't corrected. The genes
    may come in any order, and some may be missing. A cell takes its time from the column that the fit read. Where that
    is absent or can't be read, it takes the time of the nearest fitted cell.

    Parameters
    ----------
    query
        The new cells, normalised as the reference was. They needn't be scaled.
    reference
        A time course with a fitted model. Run :func:`~cellsde.tl.fates` on it first, if the new cells are to get fates.
    obs_keys
        `.obs` columns of the reference to transfer from each cell's nearest fitted cell.
    embeddings
        `.obsm` keys of the reference onto which the cells are also projected. By default, its UMAP, PHATE or t-SNE.
    keep_basis
        Whether `query` already has coordinates in the fitted basis, as from the encoder that made that basis. They are
        then used unchanged, and no genes are needed.
    layer
        The query's expression. By default, the layer of the fit if the query has it, else `.X`.
    gene_symbols
        A `.var` column, of the query, the reference or both, by which to match genes instead of `.var_names`.
    n_paths
        The number of paths from the new cells of each time, as in :func:`cellsde.get.trends`.
    key, device, n_jobs, rng
        As in :func:`~cellsde.tl.fates`.

    Returns
    -------
    `None`. The reference is unchanged, and `query` gains these fields, which replace any of the same name:

    `.uns[key]`, `.uns["{key}_ingested"]`
        The model, and an index that identifies the new cells.
    `.obsm[basis]`, and each of the `embeddings`
        The coordinates. A model that was fitted on genes reads them from the query, which must hold them all.
    `.obsm["{key}_velocity_{basis}"]`, `.obs["{key}_growth"]`
        The model's velocity and growth rate at each cell.
    `.obsm["{key}_fates"]`
        The mean of the fates of each cell's own paths, and of those of its nearest fitted cells of the same time. Every
        table of fates or ancestors is transferred.
    `.obs["{key}_time"]`
        The time that was used.
    `.obs["{key}_outside"]`
        Whether a cell lies far from every fitted cell, in the basis or in the expression that the basis doesn't
        represent. No data constrain the model there, so the results for such a cell are unreliable.

    Examples
    --------
    >>> cs.tl.fates(adata, "cell_type", n_paths=2000)
    >>> query = sc.AnnData(adata.X[::10], var=adata.var)[:, 20:].copy()
    >>> cs.tl.ingest(query, adata, obs_keys="cell_type")
    >>> query.obsm["fbsde_fates"].shape
    (300, 4)
    """
    fit = load_fit(reference, key)
    require_choice("keep_basis", keep_basis, (False, True))
    options = PathOptions(n_paths, create_rng(rng), device, n_jobs)
    if not isinstance(query, AnnData):
        raise TypeError(f"`query` must be an AnnData of new cells, not {type(query).__name__}.")
    if query is reference or not query.n_obs:
        problem = "is the same object as `reference`" if query is reference else "has 0 cells"
        raise ValueError(f"`query` must be an AnnData of new cells, but it {problem}.")
    validate_model_key(query, fit.key)
    validate_writable(query)
    cells = fit.match_cells(reference)
    cells.validate_has_fitted_cells()
    label_columns = {name: read_column(reference, name, "obs_keys") for name in to_list(obs_keys)}
    requested_embeddings = to_list(find_default_layout(reference) if embeddings is None else embeddings)
    embedding_keys = {resolve_obsm_key(reference, name, "embeddings") for name in requested_embeddings} - {
        fit.space.basis
    }
    reference_embeddings = {name: read_finite_obsm(reference, name, cells.is_fitted) for name in sorted(embedding_keys)}
    reference_probabilities = read_stored_probabilities(reference, fit, cells)
    cells.warn_if_cells_removed("the query's coordinates are based")

    has_coordinates = keep_basis or fit.space.genes is not None
    if has_coordinates:
        x = _read_query_coordinates(query, fit, layer, gene_symbols)
        has_large_residual = np.zeros(query.n_obs, dtype=bool)
    elif "genes" in fit.entry:
        layer = fit.space.layer if layer is None and fit.space.layer in query.layers else layer
        x, has_large_residual = project_query_expression(query, reference, fit, cells, layer, gene_symbols)
    else:
        raise ValueError(
            f"The model {fit.key!r} has no genes from which to project cells onto `{fit.space.field_name}`. Fit on an "
            "AnnData with log expression, or add these coordinates to `query` and pass `keep_basis=True`."
        )
    require_no_missing(~np.isfinite(x).all(1), "query", "NaN or infinite values")
    located_cells = locate_query_cells(query, fit, cells, x, has_large_residual, device)
    model_time = located_cells.time.clip(*fit.time_range.times[[0, -1]])
    velocities = {
        fit.keys.get_velocity_key(fit.space.basis): fit.process.compute_velocity(x, model_time, device=device)
    }
    columns = {
        fit.keys.get_key("growth"): fit.process.compute_growth_rate(x, model_time, device=device),
        fit.keys.get_key("time"): located_cells.time,
        fit.keys.get_key("outside"): located_cells.is_outside,
    }
    coordinates = {} if has_coordinates else {fit.space.basis: x}
    coordinates |= {name: embed_query_cells(cells, embedding, x) for name, embedding in reference_embeddings.items()}
    query_probabilities = estimate_query_probabilities(fit, cells, located_cells, reference_probabilities, options)
    _warn_about_outside_cells(located_cells.is_outside, fit)

    copy_model_to_query(query, reference, fit, located_cells)
    query.obsm.update(coordinates)
    write_results(query, fit, obsm=velocities, obs=columns)
    transfer_labels(reference, query, label_columns, located_cells.nearest_rows)
    query_cells = fit.match_cells(query)
    for name, (probabilities, _) in reference_probabilities.items():
        table = pd.DataFrame(query_probabilities[name], query.obs_names, probabilities.table.columns)
        replace(probabilities, table=table).write_table(query, fit, query_cells, name)
    logger.info(
        "Mapped %d query cells onto model %r by their %s; wrote %s",
        query.n_obs,
        fit.key,
        "existing coordinates" if has_coordinates else "expression",
        format_entries(
            uns=[fit.key], obsm=[*coordinates, *velocities, *reference_probabilities], obs=[*columns, *label_columns]
        ),
    )


def _read_query_coordinates(query: AnnData, fit: Fit, layer: str | None, gene_symbols: str | None) -> np.ndarray:
    """Return the existing coordinates of `query`, from `.obsm` or the fitted genes, with shape (cells, dimensions)."""
    if layer not in {None, fit.space.layer} or gene_symbols is not None:
        raise ValueError(
            f"The query's coordinates are read from its `{fit.space.field_name}`, under the names of the fit, so "
            f"`layer={layer!r}` and `gene_symbols={gene_symbols!r}` don't apply. Store them there, and omit both."
        )
    if fit.space.genes is None:
        if fit.space.basis not in query.obsm or np.prod(query.obsm[fit.space.basis].shape[1:]) < fit.space.n_comps:
            raise KeyError(
                f"`query` has no `{fit.space.field_name}` with at least {fit.space.n_comps} columns. Add it, or omit "
                "`keep_basis`."
            )
    elif len(missing_genes := pd.Index(fit.space.genes).difference(query.var_names)):
        raise ValueError(
            f"The model was fitted on genes, and `query` lacks {len(missing_genes):,} of them: "
            f"{format_values(missing_genes)}. Fit on the common genes, or on a PCA, which tolerates missing genes."
        )
    return fit.space.read_coordinates(query)


def _warn_about_outside_cells(is_outside: np.ndarray, fit: Fit) -> None:
    if is_outside.mean() > MAX_OUTSIDE_FRACTION:
        warnings.warn(
            f"{is_outside.sum():,} of the {len(is_outside):,} new cells lie outside the reference, where no data "
            f"constrain the model. `obs[{fit.keys.get_key('outside')!r}]` marks them. They may be of another type, "
            "have a batch effect, or be normalised differently.",
            stacklevel=3,
        )
