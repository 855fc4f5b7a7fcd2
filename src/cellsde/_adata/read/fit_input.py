"""The input of a fit: coordinates, times and the optional per-cell fields."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._data.observations import Observations

from .fields import Mask, read_column, read_finite_column, read_mask, read_obsm, require_no_missing, resolve_obsm_key
from .lineage import Lineage, read_clone_codes, read_lineage_groups, serialize_lineage
from .state_space import StateSpace
from .times import read_snapshot_labels, read_snapshot_times

#: The largest absolute value of a cell's growth rate times the duration of the time course.
MAX_LOG_GROWTH = 200


@dataclass(frozen=True)
class InputFields:
    """The fields that a fit read, besides its coordinates."""

    time_key: str
    time_unit: str
    time_names: np.ndarray  #: Shape (snapshots,). The original label of each snapshot.
    sample_key: str | None = None
    growth_key: str | None = None
    velocity_key: str | None = None
    lineage_key: str | None = None
    lineage: str | None = None  #: As JSON.
    clone_key: str | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments with which `read_fit_input` reads the same fields again."""
        names = "sample_key", "growth_key", "velocity_key", "lineage_key", "clone_key"
        return {name: getattr(self, name) for name in names} | {"lineage": self.lineage and json.loads(self.lineage)}


@dataclass(frozen=True)
class FitInput:
    """The `observations` of the cells in `fit_mask`, and the arrays that a fit stores about all cells."""

    observations: Observations
    source: InputFields
    space: StateSpace
    x: np.ndarray  #: Shape (cells, n_comps). The arrays below have shape (cells,).
    time: np.ndarray
    fit_mask: np.ndarray
    sample_codes: np.ndarray | None
    group_codes: np.ndarray | None


def read_fit_input(
    adata: AnnData,
    time_key: str,
    space: StateSpace,
    *,
    mask_obs: Mask | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    velocity_key: str | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
) -> FitInput:
    """Return the validated input of a fit to the cells in `mask_obs`."""
    fit_mask = read_mask(adata, mask_obs)
    time, time_unit, _ = read_snapshot_times(adata, time_key, fit_mask)
    x = space.read_coordinates(adata)
    require_no_missing(~np.isfinite(x).all(1) & fit_mask, space.field_name, "NaN or infinite values")
    sample_codes = None if sample_key is None else _read_complete_sample_codes(adata, sample_key, fit_mask)
    lineage_json, group_codes, permitted_transitions = serialize_lineage(lineage_key, lineage), None, None
    if lineage_key is not None and lineage_json is not None:
        group_codes, permitted_transitions = read_lineage_groups(adata, lineage_key, json.loads(lineage_json), fit_mask)
    observations = Observations(
        x if fit_mask.all() else x[fit_mask],
        time[fit_mask],
        None if sample_codes is None else sample_codes[fit_mask],
        None if growth_key is None else _read_growth_rates(adata, growth_key, fit_mask, np.ptp(time[fit_mask])),
        None if velocity_key is None else _read_velocity(adata, velocity_key, space, fit_mask),
        None if group_codes is None else group_codes[fit_mask],
        None if clone_key is None else read_clone_codes(adata, clone_key, fit_mask, time[fit_mask]),
        permitted_transitions,
    )
    source = InputFields(
        time_key=time_key,
        time_unit=time_unit,
        time_names=read_snapshot_labels(adata, time_key, time, fit_mask),
        sample_key=sample_key,
        growth_key=growth_key,
        velocity_key=velocity_key,
        lineage_key=lineage_key,
        lineage=lineage_json,
        clone_key=clone_key,
    )
    return FitInput(observations, source, space, x, time, fit_mask, sample_codes, group_codes)


def read_sample_codes(adata: AnnData, key: str) -> tuple[np.ndarray, pd.Index]:
    """Return each cell's index into the replicate names, with shape (cells,), and the sorted names."""
    return pd.factorize(read_column(adata, key, "sample_key").astype(str), sort=True, use_na_sentinel=False)


def _read_complete_sample_codes(adata: AnnData, key: str, fit_mask: np.ndarray) -> np.ndarray:
    """Return the replicate codes of all cells. Raise `ValueError` if a cell in `fit_mask` has no label."""
    require_no_missing(read_column(adata, key, "sample_key")[fit_mask].isna(), f"obs[{key!r}]", "missing labels")
    return read_sample_codes(adata, key)[0].astype(np.int32)


def _read_growth_rates(adata: AnnData, key: str, fit_mask: np.ndarray, duration: float) -> np.ndarray:
    """Return the growth rates per time unit, with shape (fitted cells,)."""
    rates = read_finite_column(adata, key, "growth_key", fit_mask)
    if cell_count := (abs(rates) * duration > MAX_LOG_GROWTH).sum():
        raise ValueError(
            f"`growth_key`: `obs[{key!r}]` would multiply {cell_count:,} cells by more than exp(±{MAX_LOG_GROWTH}) "
            f"over the time course. Its largest absolute rate is {abs(rates).max():g}; expected at most "
            f"{MAX_LOG_GROWTH / duration:g}. Pass rates per time unit, where ln 2 is one doubling per unit."
        )
    return rates


def _read_velocity(adata: AnnData, key: str, space: StateSpace, fit_mask: np.ndarray) -> np.ndarray:
    """Return the measured velocities, with shape (fitted cells, n_comps).

    NaN is kept: scVelo writes it for cells and for whole genes without a velocity.
    """
    if space.genes is not None and key in adata.layers:
        velocity = replace(space, layer=key).read_coordinates(adata)
    else:
        velocity = read_obsm(adata, resolve_obsm_key(adata, key, "velocity_key"), space.n_comps)
    if velocity.shape[1] != space.n_comps:
        raise ValueError(
            f"`velocity_key` {key!r} has {velocity.shape[1]} columns, but the basis has {space.n_comps}. "
            "Pass velocities in the fitted basis, or lower `n_comps`."
        )
    require_no_missing(np.isinf(velocity).any(1) & fit_mask, key, "infinite values")
    if np.isnan(velocity[fit_mask]).all():
        raise ValueError(
            f"`velocity_key` {key!r} is NaN throughout the fitted basis; expected at least one finite value. "
            "Omit it, or recompute it."
        )
    return velocity[fit_mask]
