"""The AnnData of a simulation: its initial states, its construction from paths, and its layout."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import (
    find_name_indices,
    is_mask_argument,
    load_into_memory,
    read_column,
    read_mask,
    require_no_missing,
    to_list,
)
from cellsde._adata.store.cells import MatchedCells
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.migrations import migrate_simulation_record
from cellsde._adata.store.type_tags import SIMULATION_TAG, has_type_tag
from cellsde._checks import format_values
from cellsde._numerics.neighbors import NeighborIndex, select_landmarks
from cellsde._numerics.sampling import compute_canonical_order, sample_indices, sample_systematic
from cellsde._sde.conditioning import PathConditioner

from .groups import transfer_labels
from .permitted_states import PermittedStates, build_permitted_states

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from cellsde._sde.paths import Paths

SIMULATION_RECORD_KEY = "simulation"
RESERVED_COLUMNS = ("time", "path", "parent", "origin", "weight", "jumps", "extrapolated")
#: The column of a simulation under a lineage that holds the distance by which each state was shifted.
LINEAGE_SHIFT_COLUMN = "lineage_shift"
#: The maximum number of fitted cells from which labels are transferred.
MAX_LABEL_SOURCE_CELLS = 10_000


class SimulationLayout(NamedTuple):
    """The rows of a simulation, arranged as ancestral lines.

    A line is a path, extended backward in time through its parents. Lines have the same rows before they branch.
    """

    lines: np.ndarray  #: Row indices of shape (paths, times); −1 where a line has ended or its rows were removed.
    line_of_row: np.ndarray  #: The index in `lines` of each row's path.
    times: np.ndarray
    basis: str
    time_label: str

    @property
    def rows(self) -> np.ndarray:
        """The lines that exist at every time, as (lines, times): a sample of the final cells, with their ancestors."""
        return self.lines[(self.lines >= 0).all(1)]


def resolve_decoded_genes(adata: AnnData, fit: Fit, genes: Any, gene_symbols: str | None = None) -> np.ndarray:
    """Return the decoder indices of the argument `genes`. `None` selects the modeled genes of a fit on genes only."""
    if genes is None and fit.space.genes is not None:
        genes = True
    return (
        np.arange(0) if genes is None or genes is False else fit.resolve_genes(adata, genes, gene_symbols=gene_symbols)
    )


def read_transferred_columns(adata: AnnData, obs_keys: str | Sequence[str]) -> dict[str, pd.Series]:
    """Return the columns of `.obs` in the argument `obs_keys`, by key."""
    columns = {key: read_column(adata, key, "obs_keys") for key in to_list(obs_keys)}
    validate_unreserved_keys("obs_keys", columns)
    return columns


def validate_unreserved_keys(parameter: str, keys: Iterable[str]) -> None:
    """Raise `ValueError` if `keys`, the argument of `parameter`, contains a column that a simulation writes."""
    if reserved_keys := [key for key in keys if key in (*RESERVED_COLUMNS, LINEAGE_SHIFT_COLUMN)]:
        raise ValueError(
            f"`{parameter}` contains {format_values(reserved_keys)}, which a simulation writes itself. Use another key."
        )


def build_simulation(
    fit: Fit, paths: Paths, times: np.ndarray, origin: pd.Categorical, gene_indices: np.ndarray
) -> AnnData:
    """Return an AnnData with one row per path and time, ordered by path. `.X` has the genes at `gene_indices`."""
    _, path_count, dimension_count = paths.x.shape
    x = paths.x.transpose(1, 0, 2).reshape(-1, dimension_count)
    time = np.tile(times, path_count)
    path_id, parent_id, origin_index = _build_genealogy(paths.parent_index)
    previous_jump_count = np.take_along_axis(
        np.vstack([np.zeros_like(paths.jump_count[:1]), paths.jump_count[:-1]]), paths.parent_index, 1
    )
    obs = pd.DataFrame(
        {
            "time": time,
            "path": path_id.T.ravel(),
            "parent": parent_id[path_id.T.ravel()],
            "origin": origin[origin_index.T.ravel()],
            "weight": paths.weight.T.ravel(),
            "jumps": (paths.jump_count - previous_jump_count).T.ravel(),
            "extrapolated": (time < fit.time_range.times[0]) | (time > fit.end_time),
        },
        index=pd.RangeIndex(len(x)).astype(str),
    )
    record = {
        "mark": SIMULATION_TAG,
        "key": fit.key,
        "kind": fit.kind,
        "fit": fit.id,
        "basis": fit.space.basis,
        "time_label": fit.time_label,
        "records_outputs": True,
    }
    if (parent_id >= 0).any():  # Stored in `.uns`, so that ancestry can be traced in a subset of the times.
        record["genealogy"] = {"parent": parent_id, "birth": time[np.unique(path_id.T, return_index=True)[1]]}
    if not len(gene_indices):
        return AnnData(obs=obs, obsm={fit.space.basis: x}, uns={SIMULATION_RECORD_KEY: record})
    decoder = fit.decoder
    var = pd.DataFrame({"r2": decoder.r2[gene_indices]}, index=pd.Index(decoder.names[gene_indices]))
    return AnnData(
        decoder.decode_expression(x, gene_indices),
        obs,
        var,
        obsm={fit.space.basis: x},
        uns={SIMULATION_RECORD_KEY: record},
    )


def _build_genealogy(parent_index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the path id of each particle, the parent id of each path, and the initial particle of each particle.

    `parent_index` and the first and last results have shape (times, particles). The parent ids have shape (paths,), and
    are −1 for the initial paths.
    """
    is_new_path = parent_index != np.arange(parent_index.shape[1])
    is_new_path[0] = True
    path_id = (is_new_path.T.cumsum() - 1).reshape(parent_index.shape[::-1]).T
    parent_id, origin_index = np.full(path_id.max() + 1, -1), parent_index.copy()
    for step in range(1, len(parent_index)):
        parent_id[path_id[step, is_new_path[step]]] = path_id[step - 1, parent_index[step, is_new_path[step]]]
        origin_index[step] = origin_index[step - 1, parent_index[step]]
    return path_id, parent_id, origin_index


def transfer_nearest_labels(
    adata: AnnData,
    cells: MatchedCells,
    sim: AnnData,
    x: np.ndarray,
    columns: dict[str, pd.Series],
    lineage: PathLineage | None = None,
) -> None:
    """Write to `sim.obs` the `columns` of the fitted cell nearest to each simulated state in `x`, with their colors.

    With `lineage`, it is the nearest cell that is permitted for the state's initial cell.
    """
    if not columns:
        return
    landmark_rows = select_landmarks(cells.x, MAX_LABEL_SOURCE_CELLS, np.flatnonzero(cells.is_fitted))
    rows = landmark_rows[NeighborIndex(cells.x[landmark_rows]).find_nearest(x)]
    if lineage is not None:
        rows = lineage.permitted_states.replace_forbidden_rows(
            rows, x, lineage.origins, lineage.is_backward, MAX_LABEL_SOURCE_CELLS
        )
    transfer_labels(adata, sim, columns, rows)


def read_simulation_layout(sim: AnnData) -> SimulationLayout:
    """Return the layout of `sim`, which may be a subset of the simulated paths or times."""
    record = _read_simulation_record(sim)
    path, time = (read_column(sim, key, "sim").to_numpy() for key in ("path", "time"))
    (path_ids, line_of_row), (times, time_index) = (np.unique(values, return_inverse=True) for values in (path, time))
    lines = np.full((len(path_ids), len(times)), -1)
    lines[line_of_row, time_index] = np.arange(sim.n_obs)
    has_duplicate_rows = (lines >= 0).sum() < sim.n_obs

    if "genealogy" in record:
        parent_id, birth_time = record["genealogy"]["parent"], record["genealogy"]["birth"]
        ancestor_id, first_time = path_ids.copy(), birth_time[path_ids]
        for step, step_time in reversed(list(enumerate(times))):
            while (is_unborn := birth_time[ancestor_id] > step_time).any():
                ancestor_id[is_unborn] = parent_id[ancestor_id[is_unborn]]
            line = pd.Index(path_ids).get_indexer(ancestor_id[first_time > step_time])
            lines[first_time > step_time, step] = np.where(line >= 0, lines[line, step], -1)
    if has_duplicate_rows or not (lines >= 0).all(1).any():
        raise ValueError(
            "`sim` must contain each of its paths once at each of its times, with their parents. Subset it by `origin` "
            "or by time, or simulate with `divide=False`."
        )
    return SimulationLayout(lines, line_of_row, times, record["basis"], record["time_label"])


def is_constant_along_paths(sim: AnnData, key: str) -> bool:
    """Return whether `sim.obs[key]` has one value per path, like a path cluster and unlike a transferred label."""
    return sim.obs.groupby("path")[key].nunique(dropna=False).max() == 1


def is_unrecorded_clustering(sim: AnnData, key: str) -> bool:
    """Return whether `sim.obs[key]` has the form of a result of `tl.cluster_paths` from a release without a record."""
    column = sim.obs[key]
    if "records_outputs" in _read_simulation_record(sim) or not isinstance(column.dtype, pd.CategoricalDtype):
        return False
    is_numbered = all(isinstance(name, str) and name.isdecimal() for name in column.cat.categories)
    return is_numbered and is_constant_along_paths(sim, key)


def load_source_model(adata: AnnData, sim: AnnData | None, key: str | None) -> Fit:
    """Return the model that generated `sim`, or the model `key` if `sim` is `None`."""
    if sim is None:
        return load_fit(adata, key)
    record = _read_simulation_record(sim)
    fit = load_fit(adata, record["key"] if key is None else key)
    if fit.id != record.get("fit"):
        raise ValueError(f"`sim` was made by another fit than the one now in `uns[{fit.key!r}]`. Simulate again.")
    return fit


def sample_population_rows(sim: AnnData, time: float, limit: int) -> np.ndarray:
    """Return at most `limit` rows of `sim` at `time`, sampled in proportion to the weights of their paths."""
    rows = np.flatnonzero(sim.obs["time"].to_numpy() == time)
    return rows[sample_indices(sim.obs["weight"].to_numpy()[rows], min(limit, len(rows)), np.random.default_rng(0))]


def _read_simulation_record(sim: AnnData) -> Mapping[str, Any]:
    """Return the record of `sim` in the current format. Raise an error if `sim` is not a simulation."""
    if not isinstance(sim, AnnData):
        raise TypeError(
            f"`sim` must be a result of `tl.simulate`, not a {type(sim).__name__}. If that was meant for another "
            "argument, pass it by keyword, as in `genes=` or `basis=`."
        )
    if not has_type_tag(sim.uns.get(SIMULATION_RECORD_KEY), SIMULATION_TAG):
        raise ValueError(
            f"`sim` must be a result of `tl.simulate`, which records its model in `uns[{SIMULATION_RECORD_KEY!r}]`."
        )
    return migrate_simulation_record(load_into_memory(sim.uns[SIMULATION_RECORD_KEY]))


class InitialStates(NamedTuple):
    """Initial states `x` of shape (states, dimensions), each with a time, a name and a sampling weight."""

    x: np.ndarray
    time: np.ndarray
    names: np.ndarray
    weights: np.ndarray
    rows: np.ndarray  #: The row of each state's cell, or −1 for coordinates.

    def allocate_paths(self, path_count: int, rng: np.random.Generator) -> Self:
        """Return one initial state for each of `path_count` paths, by systematic sampling from `weights`."""
        indices = sample_systematic(self.weights, path_count, rng)
        return type(self)(
            self.x[indices], self.time[indices], self.names[indices], np.ones(path_count), self.rows[indices]
        )


class PathLineage(NamedTuple):
    """The lineage constraint of a simulation. Each array has one entry per row of the simulation."""

    permitted_states: PermittedStates
    origins: np.ndarray  #: The index of the initial state.
    is_backward: np.ndarray  #: Whether the time precedes the start.
    shift_distances: np.ndarray


def condition_on_lineage(
    fit: Fit,
    cells: MatchedCells,
    initial_states: InitialStates,
    paths: Paths,
    times: np.ndarray,
    rng: np.random.Generator,
    device: str,
    n_jobs: int | None,
) -> PathLineage | None:
    """Replace in place the `paths` that the fit's lineage forbids. Return `None` if no initial state has a group."""
    if (permitted_states := build_permitted_states(cells, initial_states.rows, device)) is None:
        return None
    cells.warn_if_cells_removed("the check of `lineage` is based")
    x, start_times = initial_states.x, initial_states.time
    conditioner = PathConditioner(fit.process, permitted_states, x, start_times, rng, device, n_jobs)
    shift_distances = conditioner.condition_paths(paths, times)
    origins, is_backward = _build_genealogy(paths.parent_index)[2], times[:, None] < start_times
    return PathLineage(permitted_states, *(values.T.ravel() for values in (origins, is_backward, shift_distances)))


def resolve_cell_rows(adata: AnnData, selection: Any, parameter: str) -> np.ndarray:
    """Return the rows in `selection`: a boolean mask, the key of a boolean column, or cell names."""
    if is_mask_argument(adata, selection, "obs"):
        return np.flatnonzero(read_mask(adata, selection, parameter))
    return find_name_indices(adata.obs_names, selection, parameter, "`.obs_names`")


def resolve_initial_states(adata: AnnData, fit: Fit, cells: MatchedCells, start: Any, start_time: Any) -> InitialStates:
    """Return the initial states for the arguments `start` and `start_time`, by default the first snapshot."""
    time = float(fit.time_range.times[0]) if start_time is None else fit.parse_time("start_time", start_time)
    if isinstance(start, AnnData):
        raise TypeError("`start` must be a mask, cell names or coordinates, not an AnnData. Pass its `.obs_names`.")
    if start is not None and np.size(start) and np.asarray(start).dtype.kind in "iuf":
        x = _parse_start_coordinates(start, cells.x)
        return InitialStates(
            x, np.full(len(x), time), np.arange(len(x)).astype(str), np.ones(len(x)), np.full(len(x), -1)
        )
    rows = _get_start_snapshot_rows(cells, time) if start is None else resolve_cell_rows(adata, start, "start")
    require_no_missing(~cells.has_coordinates[rows], fit.space.field_name, "NaN or infinite values")
    rows = rows[compute_canonical_order(cells.x[rows], cells.time[rows])]
    if start_time is not None and len(cell_times := np.unique(cells.time[rows][~np.isnan(cells.time[rows])])) > 1:
        raise ValueError(
            f"`start` contains cells of several times ({format_values(f'{t:g}' for t in cell_times)}), and "
            f"`start_time` would set them all to {time:g}. Select the cells of one time by "
            f"`obs[{fit.source.time_key!r}]`, or omit `start_time`, so that each cell starts at its own time."
        )
    uses_cell_times = start is not None and start_time is None
    if uses_cell_times and (missing_count := np.isnan(cells.time[rows]).sum()):
        raise ValueError(f"The model has no time for {missing_count:,} of the cells in `start`. Pass `start_time`.")
    times = fit.time_range.validate_times("start", cells.time[rows]) if uses_cell_times else np.full(len(rows), time)
    weights = cells.get_observations(rows).weights if start is None else np.ones(len(rows))
    return InitialStates(cells.x[rows], times, np.asarray(adata.obs_names[rows]), weights, rows)


def _get_start_snapshot_rows(cells: MatchedCells, time: float) -> np.ndarray:
    """Return the rows of the fitted cells at `time`. Raise `ValueError` if there are none."""
    if not len(rows := cells.get_snapshot_rows(time)):
        available_times = format_values(f"{t:g}" for t in cells.times)
        raise ValueError(
            f"`adata` has no fitted cells at time {time:g} to start from. "
            f"Pass the cells as `start`, or a `start_time` with fitted cells: {available_times}."
        )
    cells.warn_if_cells_removed("the initial states are based", time)
    return rows


def _parse_start_coordinates(start: Any, cell_states: np.ndarray) -> np.ndarray:
    """Return `start` as finite coordinates of shape (states, dimensions), with the dtype of `cell_states`."""
    x = np.atleast_2d(np.asarray(start, dtype=cell_states.dtype))
    if x.shape[1:] != cell_states.shape[1:] or not np.isfinite(x).all():
        raise ValueError(
            f"`start` is numeric, so it must be finite coordinates with {cell_states.shape[1]} columns, but its shape "
            f"is {x.shape}, with {(~np.isfinite(x)).sum():,} non-finite values. To start from cells, pass a boolean "
            "mask or their names."
        )
    return x
