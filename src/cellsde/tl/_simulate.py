"""Simulation of cells into a new AnnData, and clustering of the simulated paths."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from cellsde._adata.read.expression import read_expression
from cellsde._adata.read.fields import read_finite_obsm, resolve_obsm_key, to_list
from cellsde._adata.read.genes import find_gene_indices
from cellsde._adata.results.simulations import (
    LINEAGE_SHIFT_COLUMN,
    build_simulation,
    condition_on_lineage,
    is_unrecorded_clustering,
    read_simulation_layout,
    read_transferred_columns,
    resolve_decoded_genes,
    resolve_initial_states,
    transfer_nearest_labels,
    validate_unreserved_keys,
)
from cellsde._adata.results.velocities import fit_embedding_projection
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.keys import validate_storage_key
from cellsde._adata.store.outputs import build_overwrite_error, is_recorded_output, record_output_column
from cellsde._checks import (
    Seed,
    create_rng,
    require_choice,
    require_count,
    require_device,
    require_jobs,
    require_memory,
)
from cellsde._data.time_range import build_time_grid

from ._logging import format_entries

logger = logging.getLogger(__name__)


#: k-means is fitted on at most this many paths. Every path is then assigned to the nearest centroid.
MAX_KMEANS_PATH_COUNT = 5000


def simulate(
    adata: AnnData,
    times: Any = None,
    *,
    start: Any = None,
    start_time: Any = None,
    n_paths: int = 1000,
    divide: bool = True,
    genes: Any = None,
    gene_symbols: str | None = None,
    obs_keys: str | Sequence[str] = (),
    embeddings: str | Sequence[str] = (),
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> AnnData:
    """Simulate the paths of cells.

    If the fit used a `lineage`, the paths from cells with a group obey it, as :func:`~cellsde.tl.fates` does. At each
    snapshot among `times`, and at a path's last time in either direction, the nearest fitted cell of that time must be
    in a permitted group, unless the path is far from all cells. A path that violates this is simulated again, up to 32
    times, and keeps its `origin` and `weight`. If every attempt fails, the best one is shifted gradually onto the
    nearest permitted cell. Where no permitted cell was observed, those of the nearest snapshot that has some are used.
    Paths from coordinates are unconstrained.

    Parameters
    ----------
    adata
        A time course with a fitted model.
    times
        The times to return, as numbers or labels. Those before the start run backward, which an FBSDE can. By default,
        a fine grid over the time course that contains every snapshot's time; from the start on, for a model that only
        runs forward.
    start
        Where paths begin: a mask over the cells or the name of one, cell names, or a row of coordinates per start.
        Paths are allocated evenly among them. By default, the fitted cells observed at `start_time`.
    start_time
        The start time of the paths. By default each selected cell starts at its own time, and anything else at the
        first time.
    n_paths
        The number of simulated cells at each time.
    divide
        Whether paths divide and die according to the model's growth rates. The rows of each time are then an unweighted
        sample of the population, which you can count or plot directly. `False` returns one continuous path from each
        start, with its growth in `weight`. Paths divide among those of one start time, and never going backward.
    genes
        Genes to decode into `.X`: names, a mask, or `True` for all that the basis was built from. A model fitted on
        genes returns those by default.
    gene_symbols
        The `.var` column that holds those names, if `.var_names` doesn't. The result gets that column too.
    obs_keys
        `.obs` columns to transfer from each simulated cell's nearest fitted cell. With a `lineage`, that is the nearest
        permitted one.
    embeddings
        `.obsm` keys, such as `"umap"`, onto which the simulated cells are projected by their nearest neighbours.
    key
        The key of the model, if there are several.
    device
        `"cpu"`, `"cuda"`, or `"auto"` for whichever is faster.
    n_jobs
        The number of joblib workers. It doesn't change the result.
    rng
        The random seed.

    Returns
    -------
    A new AnnData with `n_paths` rows for each time, path by path.

    `.obs["time"]`, `.obs["path"]`, `.obs["origin"]`
        The time, the path's number, and the name of the cell that it started from (for coordinates, their row).
    `.obs["parent"]`
        The path that this one split from, or −1 if it was there at the first of the `times`.
    `.obs["weight"]`
        The population's size relative to the start. For a path that doesn't divide, its expected number of descendants.
    `.obs["jumps"]`
        How often the path jumped since its previous row.
    `.obs["extrapolated"]`
        Whether the time lies outside the range of the snapshots.
    `.obs["lineage_shift"]`
        Only for paths under a `lineage`: the distance by which the state was shifted, and 0 if the model produced it.
    `.obsm[basis]`
        The coordinates, under the fitted basis's own key.
    `.X`, `.var["r2"]`
        With `genes`: expression, and the fraction of each gene's variance that the basis explains.
    `.uns["simulation"]`
        The model that produced the simulation.

    Examples
    --------
    >>> sim = cs.tl.simulate(adata, [1, 2.5], n_paths=200, obs_keys="cell_type", embeddings="umap")
    >>> sim.n_obs
    400
    """
    fit = load_fit(adata, key)
    require_count("n_paths", n_paths)
    require_choice("divide", divide, (False, True))
    require_device(device)
    require_jobs(n_jobs)
    generator = create_rng(rng)
    cells = fit.match_cells(adata)
    initial_states = resolve_initial_states(adata, fit, cells, start, start_time)
    latest_start_time = initial_states.time.max()
    if times is None:
        output_times = _build_default_times(fit, latest_start_time)
    else:
        output_times = fit.parse_reported_times("times", times, latest_start_time)
    if output_times[0] < latest_start_time:
        fit.time_range.require_reversible(
            f"`times` contains {output_times[0]:g}, before the start at {latest_start_time:g}"
        )
    decoded_genes = resolve_decoded_genes(adata, fit, genes, gene_symbols)
    label_columns = read_transferred_columns(adata, obs_keys)
    embedding_keys = {resolve_obsm_key(adata, name, "embeddings") for name in to_list(embeddings)} - {fit.space.basis}
    projections = {
        name: fit_embedding_projection(cells, read_finite_obsm(adata, name, cells.is_fitted))
        for name in sorted(embedding_keys)
    }
    bytes_per_row = 150 + 2 * cells.x[0].nbytes + 8 * len(decoded_genes) + 1000 * bool(projections)
    require_memory(
        f"{n_paths:,} paths at {len(output_times):,} times",
        float(n_paths) * len(output_times) * bytes_per_row,
        "Request fewer `n_paths`, `times` or `genes`.",
    )

    if label_columns or projections:
        cells.warn_if_cells_removed("`obs_keys` and `embeddings` are based")

    initial_states = initial_states.allocate_paths(n_paths, generator)
    paths = fit.process.simulate_bidirectional_paths(
        initial_states.x,
        initial_states.time,
        output_times,
        growth_mode="divide" if divide else "weigh",
        rng=generator,
        device=device,
        n_jobs=n_jobs,
    )
    lineage = condition_on_lineage(fit, cells, initial_states, paths, output_times, generator, device, n_jobs)
    simulation = build_simulation(fit, paths, output_times, pd.Categorical(initial_states.names), decoded_genes)
    if lineage is not None:
        simulation.obs[LINEAGE_SHIFT_COLUMN] = lineage.shift_distances
        shifted_count = np.count_nonzero(lineage.shift_distances)
        logger.info("Conditioned the paths on the lineage; shifted %d of %d states", shifted_count, simulation.n_obs)
    if gene_symbols is not None and len(decoded_genes):
        simulation.var[gene_symbols] = fit.get_gene_names(adata, decoded_genes, gene_symbols)
    x = simulation.obsm[fit.space.basis]
    transfer_nearest_labels(adata, cells, simulation, x, label_columns, lineage)
    simulation.obsm.update({name: projection.project_points(x) for name, projection in projections.items()})
    logger.info(
        "Simulated %d paths of model %r at %d times from %g to %g, and decoded %d genes",
        n_paths,
        fit.key,
        len(output_times),
        output_times[0],
        output_times[-1],
        len(decoded_genes),
    )
    return simulation


def _build_default_times(fit: Fit, start_time: float) -> np.ndarray:
    """Return a grid that subdivides each interval evenly and contains `start_time`. It spans a cycle's full period."""
    knots = np.union1d(fit.time_range.times, fit.time_range.validate_times("times", fit.end_time))
    if start_time >= knots[-1] and not fit.time_range.reversible:
        raise ValueError(
            f"Paths start at {start_time:g}, but the time course ends at {knots[-1]:g}, so `times` has no default. "
            "Pass the `times` to simulate."
        )
    grid = build_time_grid(knots)
    grid = np.union1d(grid[~np.isclose(grid, start_time, rtol=0, atol=1e-9 * np.ptp(knots))], [start_time])
    return grid if fit.time_range.reversible else grid[grid >= start_time]


def cluster_paths(
    sim: AnnData,
    n_clusters: int = 3,
    *,
    genes: Any = None,
    gene_symbols: str | None = None,
    key_added: str = "cluster",
    rng: Seed = 0,
) -> None:
    """Group whole simulated paths by k-means, weighting each time by the duration that it represents.

    A path that split from another is continued back through its parents.

    Parameters
    ----------
    sim
        A result of :func:`cellsde.tl.simulate`.
    n_clusters
        The number of groups, at most 100.
    genes
        Compare paths by these decoded genes, rather than by their coordinates.
    gene_symbols
        The column of `sim.var` that holds those names, as :func:`~cellsde.tl.simulate` writes it.
    key_added
        The column to write. An existing column is replaced only if this function wrote it.
    rng
        The random seed.

    Returns
    -------
    `None`. Writes `sim.obs[key_added]`: the same group on all rows of a path, numbered from the largest, `"0"`.

    Examples
    --------
    >>> sim = cs.tl.simulate(adata, n_paths=200)
    >>> cs.tl.cluster_paths(sim, 2)
    >>> sim.obs["cluster"].cat.categories.tolist()
    ['0', '1']
    """
    layout = read_simulation_layout(sim)
    require_count("n_clusters", n_clusters, 1, min(100, len(layout.rows)))
    validate_storage_key("key_added", key_added)
    validate_unreserved_keys("key_added", [key_added])
    if key_added in sim.obs and not (
        is_recorded_output(sim, key_added, "tl.cluster_paths") or is_unrecorded_clustering(sim, key_added)
    ):
        raise build_overwrite_error("obs", key_added, "`tl.cluster_paths`")
    generator = create_rng(rng)
    if genes is None:
        x = np.asarray(sim.obsm[layout.basis])
    else:
        gene_indices = find_gene_indices(sim, sim.var_names, genes, "genes", gene_symbols)
        x = read_expression(sim, None, np.arange(sim.n_obs), gene_indices)

    durations = np.gradient(layout.times) if len(layout.times) > 1 else np.ones(1)
    time_weights = np.sqrt(durations / durations.mean()).astype(x.dtype)[:, None]
    training_paths = x[generator.permutation(layout.rows)[:MAX_KMEANS_PATH_COUNT]] * time_weights
    kmeans = KMeans(n_clusters, n_init=4, random_state=int(generator.integers(2**31)))
    kmeans.fit(training_paths.reshape(len(training_paths), -1))
    centroids = kmeans.cluster_centers_.reshape(n_clusters, *training_paths.shape[1:])
    # A path that terminates early is compared only over the times at which it exists.
    distances = np.zeros((len(layout.lines), n_clusters))
    for time_index, rows in enumerate(layout.lines.T):
        states = x[rows[rows >= 0]] * time_weights[time_index]
        distances[rows >= 0] += cdist(states, centroids[:, time_index], "sqeuclidean")
    assignments = distances.argmin(1)
    cluster_sizes = np.bincount(assignments[layout.lines[:, -1] >= 0], minlength=n_clusters)
    codes = np.argsort(np.argsort(-cluster_sizes, kind="stable"))[assignments[layout.line_of_row]]
    sim.obs[key_added] = pd.Categorical.from_codes(codes, np.arange(codes.max() + 1).astype(str))
    record_output_column(sim, key_added, "tl.cluster_paths")
    logger.info(
        "Clustered %d paths into %d groups by %s; wrote %s",
        len(layout.lines),
        n_clusters,
        format_entries(obsm=[layout.basis]) if genes is None else f"{x.shape[1]} genes",
        format_entries(obs=[key_added]),
    )
