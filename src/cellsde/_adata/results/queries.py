"""Mapping of query cells onto a fitted reference: their coordinates, times and probabilities."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellsde._adata.read.expression_reader import ExpressionReader
from cellsde._adata.read.genes import align_gene_names, get_gene_symbols
from cellsde._adata.store.cells import CellIndex, MatchedCells, hash_cells, read_cell_times
from cellsde._adata.store.entries import save_fit, write_results
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.schema import CELLS_SECTION
from cellsde._analysis.fates import Cohort
from cellsde._analysis.projection import EmbeddingProjection
from cellsde._analysis.reference_mapping import ReferenceMapping
from cellsde._analysis.transition import MIN_PATHS_PER_LANDMARK, Landmarks
from cellsde._checks import format_values
from cellsde._numerics.neighbors import NeighborIndex, select_landmarks
from cellsde._numerics.sampling import subsample_rows

from .descendants import PathOptions, count_group_descendants, get_reduced_path_count
from .groups import Groups, Probabilities, has_probability_record, read_groups_at_time
from .measurements import GeneMeasurements, find_modeled_genes

#: The query is compared with as many reference cells as the limit on distances allows, within these bounds.
MIN_REFERENCE_SAMPLE, MAX_REFERENCE_SAMPLE, MAX_DISTANCE_COUNT = 1500, 5000, 10**8
#: The number of reference cells whose fates are averaged, and of the landmarks that they are selected from.
NEIGHBOR_COUNT, MAX_NEIGHBOR_CANDIDATES = 5, 1500
#: The fractions of the basis's explained variance, in the shared genes, below which an error and a warning occur.
MIN_SHARED_VARIANCE, RECOMMENDED_SHARED_VARIANCE = 0.25, 0.5


class LocatedCells(NamedTuple):
    """Query cells in the fitted basis. `x` has shape (cells, dimensions), and the other arrays (cells,)."""

    x: np.ndarray
    time: np.ndarray  #: The time of the cell's label, or else that of its nearest fitted cell.
    nearest_rows: np.ndarray  #: The row of the nearest fitted cell in the reference.
    is_outside: np.ndarray


def project_query_expression(
    query: AnnData, reference: AnnData, fit: Fit, cells: MatchedCells, layer: str | None, gene_symbols: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the query's coordinates, as (cells, dimensions), and whether each cell's expression is an outlier."""
    decoder, modeled_genes = fit.decoder, find_modeled_genes(reference, fit)
    reference_measurements, query_reader = (
        GeneMeasurements(reference, fit, modeled_genes),
        ExpressionReader.from_adata(query, layer),
    )
    _validate_same_units(query_reader, reference_measurements.expression_reader)
    query_columns = _match_query_genes(
        query, query_reader.gene_names, reference, decoder.names[modeled_genes], gene_symbols
    )
    shared_genes = np.flatnonzero(query_columns >= 0)
    rows = np.sort(subsample_rows(cells.x, _get_reference_sample_size(query.n_obs), np.flatnonzero(cells.is_fitted)))
    slopes = decoder.slopes[:, modeled_genes]
    explained_variance = (slopes * (np.atleast_2d(np.cov(cells.x[rows].T)) @ slopes)).sum(0)
    _validate_shared_variance(explained_variance, query_columns >= 0, decoder.names[modeled_genes])

    blocks = list(reference_measurements.iterate_blocks(rows))
    expression = sparse.vstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.concatenate(blocks)
    encoder = decoder.encoder[np.isin(np.flatnonzero(decoder.modelled), modeled_genes)]
    mapping = ReferenceMapping(cells.x[rows], expression, encoder, shared_genes)
    x, is_expression_outlier = mapping.project_cells(
        block[:, query_columns[shared_genes]] for block in query_reader.iter_blocks(np.arange(query.n_obs))
    )
    return x.astype(cells.x.dtype), is_expression_outlier


def locate_query_cells(
    query: AnnData, fit: Fit, cells: MatchedCells, x: np.ndarray, is_expression_outlier: np.ndarray, device: str
) -> LocatedCells:
    """Return each query cell's time and nearest fitted cell, and whether it is outside the reference's support."""
    landmark_rows = select_landmarks(
        cells.x, _get_reference_sample_size(len(x)), np.flatnonzero(cells.is_fitted), device
    )
    neighbors = NeighborIndex(cells.x[landmark_rows], device)
    distances, indices = neighbors.find_neighbors(x)
    nearest_rows, label_times = (
        landmark_rows[indices[:, 0]],
        read_cell_times(query, fit.cell_index, fit.source, fit.time_range),
    )
    time = np.where(np.isnan(label_times), cells.time[nearest_rows], label_times)
    return LocatedCells(x, time, nearest_rows, is_expression_outlier | (distances[:, 0] > neighbors.support_radius))


def embed_query_cells(cells: MatchedCells, embedding: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the query states `x` on the reference's `embedding`, with shape (cells, embedding dimensions)."""
    return EmbeddingProjection(
        cells.x, embedding, subsample_rows(cells.x, _get_reference_sample_size(len(x)), np.flatnonzero(cells.is_fitted))
    ).project_points(x)


def read_stored_probabilities(
    reference: AnnData, fit: Fit, cells: MatchedCells
) -> dict[str, tuple[Probabilities, Groups]]:
    """Return each table of fates or ancestors of `fit`, with the groups at its time, by its `.obsm` key."""
    keys = [key for key in reference.obsm if has_probability_record(reference, key)]
    tables = {key: Probabilities.from_adata(reference, fit, key) for key in keys if reference.uns[key]["fit"] == fit.id}
    return {
        key: (
            probabilities,
            read_groups_at_time(reference, cells, probabilities.groupby, probabilities.time, "`tl.ingest`"),
        )
        for key, probabilities in tables.items()
    }


def estimate_query_probabilities(
    fit: Fit,
    cells: MatchedCells,
    located: LocatedCells,
    stored: dict[str, tuple[Probabilities, Groups]],
    options: PathOptions,
) -> dict[str, np.ndarray]:
    """Return the query's probabilities for each table in `stored`, with shape (query cells, groups).

    They are the mean of two estimates: the average over reference neighbors, which is biased by smoothing, and the
    result of the cell's own paths, which has Monte Carlo error. The mean is more accurate than either. A time with more
    query cells than landmarks is not simulated, because its paths would be pooled and smoothed like the reference's.
    """
    if not stored:
        return {}
    weights, reference_count = _build_neighbor_weights(cells, located, options.device), len(cells.x)
    combined_cells = replace(
        cells,
        x=np.concatenate([cells.x, located.x]),
        time=np.concatenate([cells.time, located.time]),
        is_fitted=np.pad(cells.is_fitted, (0, len(located.x))),
        sample=None,
        lineage_constraint=cells.lineage_constraint
        and cells.lineage_constraint.select_rows(
            np.pad(np.arange(reference_count), (0, len(located.x)), constant_values=-1)
        ),
    )
    time, path_count = (
        combined_cells.model_time[reference_count:],
        options.n_paths or get_reduced_path_count(len(fit.time_range.times)),
    )
    small_cohorts = [
        Cohort(reference_count + rows, cohort_time, is_full_snapshot=False)
        for cohort_time, rows in pd.Series(time).groupby(time).indices.items()
        if len(rows) * MIN_PATHS_PER_LANDMARK <= path_count
    ]
    results = {}
    for key, (probabilities, groups) in stored.items():
        results[key] = estimate = weights @ probabilities.table.to_numpy()
        if cohorts := [cohort for cohort in small_cohorts if cohort.time < probabilities.time]:
            rows = np.concatenate([cohort.rows for cohort in cohorts])
            counts = count_group_descendants(
                fit, combined_cells, cohorts, groups, probabilities.time, replace(options, n_paths=path_count)
            )[rows]
            simulated = pd.DataFrame(counts / counts.sum(1, keepdims=True), columns=groups.names)[
                probabilities.table.columns
            ]
            estimate[rows - reference_count] = (estimate[rows - reference_count] + simulated.to_numpy()) / 2
    return results


def copy_model_to_query(query: AnnData, reference: AnnData, fit: Fit, located: LocatedCells) -> None:
    """Store the model in `query`, with a cell index from which it later recovers the query cells and their times."""
    index = CellIndex(*hash_cells(query, located.x, fit.source.time_key), located.time, np.zeros(query.n_obs, bool))
    save_fit(query, fit)
    # Copy the entry as stored: the checksum of an earlier format is not valid for the migrated `fit.entry`.
    query.uns[fit.key] = {**reference.uns[fit.key], "derived": "[]"}
    write_results(
        query, fit, uns={fit.keys.get_key("ingested"): {"fit": fit.id, "cells": CELLS_SECTION.pack_attributes(index)}}
    )


def _get_reference_sample_size(query_count: int) -> int:
    return int(np.clip(MAX_DISTANCE_COUNT / query_count, MIN_REFERENCE_SAMPLE, MAX_REFERENCE_SAMPLE))


def _build_neighbor_weights(cells: MatchedCells, located: LocatedCells, device: str) -> sparse.csr_array:
    """Return the matrix of shape (query cells, reference cells) that averages each query cell's nearest fitted cells.

    The neighbors come from the snapshot at the cell's time, or from the two that bracket it.
    """
    times, time = cells.times, located.time.clip(*cells.times[[0, -1]])
    previous_time, next_time = (
        times[np.searchsorted(times, time, "right") - 1],
        times[np.searchsorted(times, time, "left")],
    )
    triplets = []
    for (start, end), query_rows in pd.Series(time).groupby([previous_time, next_time]).indices.items():
        landmark_rows = select_landmarks(
            cells.x,
            MAX_NEIGHBOR_CANDIDATES,
            np.union1d(cells.get_snapshot_rows(start), cells.get_snapshot_rows(end)),
            device,
        )
        averaging = (
            Landmarks(cells.x[landmark_rows], start, device)
            .build_averaging_matrix(located.x[query_rows], NEIGHBOR_COUNT)
            .tocoo()
        )
        triplets.append((averaging.data, query_rows[averaging.row], landmark_rows[averaging.col]))
    weights, rows, columns = map(np.concatenate, zip(*triplets, strict=True))
    return sparse.csr_array((weights, (rows, columns)), shape=(len(time), len(cells.x)))


def _match_query_genes(
    query: AnnData, query_genes: pd.Index, reference: AnnData, reference_genes: np.ndarray, gene_symbols: str | None
) -> np.ndarray:
    """Return the index of each of `reference_genes` in `query_genes`, or −1.

    Genes are matched by `var[gene_symbols]` in each AnnData that has this column, and by `.var_names` in the other.
    """
    has_symbols = [gene_symbols is not None and gene_symbols in adata.var for adata in (query, reference)]
    query_names = get_gene_symbols(query, query_genes, gene_symbols if has_symbols[0] or not any(has_symbols) else None)
    return align_gene_names(
        get_gene_symbols(reference, reference_genes, gene_symbols if has_symbols[1] else None), query_names
    )


def _validate_same_units(query_reader: ExpressionReader, reference_reader: ExpressionReader) -> None:
    """Raise `ValueError` if exactly one of the query and the reference contains raw counts."""
    if (query_reader.scale.kind == "counts") != (reference_reader.scale.kind == "counts"):
        counts_parameter, other_parameter = (
            ("query", "reference") if query_reader.scale.kind == "counts" else ("reference", "query")
        )
        raise ValueError(
            f"`{counts_parameter}` contains raw counts and `{other_parameter}` does not. Normalize the query like "
            "the reference, for example with `sc.pp.normalize_total` to the same `target_sum` and `sc.pp.log1p`, or "
            "pass a `layer`."
        )


def _validate_shared_variance(explained_variance: np.ndarray, is_shared: np.ndarray, names: np.ndarray) -> None:
    """Raise `ValueError`, or warn, if the shared genes account for too little of the basis's explained variance."""
    fraction = explained_variance[is_shared].sum() / explained_variance.sum()
    missing_names = names[~is_shared][np.argsort(-explained_variance[~is_shared])]
    description = (
        f"`query` lacks {len(missing_names):,} of the {len(names):,} genes that the basis was built from, such as "
        f"{format_values(missing_names, 3)}. The others account for {fraction:.0%} of its explained variance"
    )
    if fraction < MIN_SHARED_VARIANCE:
        raise ValueError(
            f"{description}, below the minimum of {MIN_SHARED_VARIANCE:.0%}. Keep all genes in the query, or "
            "pass `gene_symbols` if the query and the reference name their genes differently."
        )
    if fraction < RECOMMENDED_SHARED_VARIANCE:
        warnings.warn(f"{description}, so the coordinates are approximate.", stacklevel=4)
