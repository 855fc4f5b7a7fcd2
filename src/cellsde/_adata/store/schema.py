"""The stored format, which maps the stored key of each part of a model entry to its name in the code.

The stored keys never change. Each model defines the `Schema` of its own dynamics beside its settings.
"""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from cellsde._data.genes import GeneDecoder
from cellsde._models.registry import MODEL_REGISTRY

from .checksums import compute_checksum
from .type_tags import MODEL_TAG

if TYPE_CHECKING:
    from cellsde._adata.read.fit_input import InputFields
    from cellsde._adata.read.state_space import StateSpace
    from cellsde._models.fitting import FitResult
    from cellsde._models.settings import Settings
    from cellsde._sde.dynamics import Dynamics
    from cellsde._sde.process import Process

    from .cells import CellIndex

FORMAT_VERSION = 2


class Section(NamedTuple):
    """A mapping from stored keys to the attributes of a class, which are also the arguments of its constructor."""

    names: Mapping[str, str]

    def pack_attributes(self, instance: Any) -> dict[str, Any]:
        """Return the attributes of `instance` under their stored keys, except those that are `None`."""
        attributes = {stored_key: getattr(instance, name) for stored_key, name in self.names.items()}
        return {stored_key: value for stored_key, value in attributes.items() if value is not None}

    def unpack_attributes(self, section: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor arguments in `section`, with NumPy scalars converted to Python scalars."""
        return {
            self.names[stored_key]: value.item() if isinstance(value, np.generic) else value
            for stored_key, value in section.items()
        }


class Table(NamedTuple):
    """A mapping from stored keys to the columns of a table. It defines the column order, which files do not keep."""

    names: Mapping[str, str]

    def pack_columns(self, table: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return the columns of `table` as arrays under their stored keys."""
        return {stored_key: table[name].to_numpy() for stored_key, name in self.names.items()}

    def unpack_columns(self, section: Mapping[str, Any]) -> pd.DataFrame:
        """Return the table that is stored in `section`."""
        return pd.DataFrame({name: section[stored_key] for stored_key, name in self.names.items()})


UNITS_SECTION = Section({"centre": "centre", "scale": "scale", "start": "start", "duration": "duration"})
SPACE_SECTION = Section({"basis": "basis", "n_comps": "n_comps", "layer": "layer", "genes": "genes"})
SOURCE_SECTION = Section(
    {
        "time_key": "time_key",
        "time_unit": "time_unit",
        "time_names": "time_names",
        "sample_key": "sample_key",
        "growth_key": "growth_key",
        "velocity_key": "velocity_key",
        "lineage_key": "lineage_key",
        "lineage": "lineage",
        "clone_key": "clone_key",
    }
)
CELLS_SECTION = Section(
    {
        "state": "state_hash",
        "name": "name_hash",
        "label": "label_hash",
        "time": "time",
        "fitted": "is_fitted",
        "sample": "sample",
        "group": "group",
        "permitted": "permitted",
    }
)
GENES_SECTION = Section(
    {
        "names": "names",
        "centre": "centre",
        "mean": "mean",
        "slopes": "slopes",
        "r2": "r2",
        "low": "low",
        "high": "high",
        "modelled": "modelled",
        "encoder": "encoder",
    }
)
GROWTH_SECTION = Section(
    {
        "landmarks": "landmarks",
        "landmark_snapshots": "snapshots",
        "landmark_rates": "rates",
        "snapshot_times": "times",
        "snapshot_gap": "snapshot_gap",
        "n_neighbors": "n_neighbors",
    }
)
SWITCHES_SECTION = Section(
    {"landmarks": "landmarks", "landmark_rates": "rates", "displacements": "displacements", "mean_rate": "mean_rate"}
)
HISTORY_TABLE = Table({"stage": "stage", "step": "step", "term": "term", "value": "value"})
GOODNESS_OF_FIT_TABLE = Table(
    {
        "time": "time",
        "w1": "w1",
        "floor": "floor",
        "energy": "energy",
        "width": "width",
        "far": "far",
        "share_error": "share_error",
        "missed": "missed",
        "cause": "cause",
    }
)


def pack_model(
    fit_result: FitResult,
    goodness_of_fit: pd.DataFrame,
    settings: Settings,
    *,
    source: InputFields,
    space: StateSpace,
    cells: CellIndex,
    decoder: GeneDecoder | str | None,
    input_checksums: Mapping[str, int],
) -> dict[str, Any]:
    """Return the `.uns` entry of a new model. A string as `decoder` is the reason why it has no gene decoder."""
    dynamics = fit_result.process.dynamics
    entry = {
        "mark": MODEL_TAG,
        "package": "cellsde",
        "format_version": FORMAT_VERSION,
        **pack_process(settings.kind, fit_result.process),
        "settings": json.dumps(vars(settings), default=np.generic.item),
        "reversible": dynamics.reversible,
        "autonomous": dynamics.autonomous,
        "history": HISTORY_TABLE.pack_columns(fit_result.history),
        "match": GOODNESS_OF_FIT_TABLE.pack_columns(goodness_of_fit),
        "converged": not goodness_of_fit["missed"].any(),
        "source": SOURCE_SECTION.pack_attributes(source),
        "space": SPACE_SECTION.pack_attributes(space),
        "cells": CELLS_SECTION.pack_attributes(cells),
    }
    if input_checksums:
        entry["input_checksums"] = dict(input_checksums)
    if isinstance(decoder, str):
        entry["genes_lost"] = decoder
    elif decoder is not None:
        entry["genes"] = GENES_SECTION.pack_attributes(decoder)
    # The id is a content hash, so identical fits have equal ids. Unlike the checksum, a migration preserves it.
    entry["id"] = compute_checksum(entry)
    return entry | {"checksum": compute_checksum(entry)}


def pack_process(kind: str, process: Process) -> dict[str, Any]:
    """Return the part of an entry from which `unpack_process` rebuilds `process`."""
    from cellsde._sde.growth import LandmarkGrowth

    entry = {
        "kind": kind,
        "dynamics": _pack_dynamics(kind, process.dynamics),
        "units": UNITS_SECTION.pack_attributes(process.units),
        "times": process.times,
        "grid": process.grid,
    }
    if isinstance(process.dynamics.growth, LandmarkGrowth):
        entry["growth"] = GROWTH_SECTION.pack_attributes(process.dynamics.growth)
    if process.dynamics.switches is not None:
        entry["switches"] = SWITCHES_SECTION.pack_attributes(process.dynamics.switches)
    return entry


def unpack_process(entry: Mapping[str, Any]) -> Process:
    """Return the process that is stored in `entry`, on the CPU."""
    import torch

    from cellsde._data.units import Units
    from cellsde._sde.growth import LandmarkGrowth
    from cellsde._sde.process import Process
    from cellsde._sde.switches import Switches

    spec, stored_dynamics = MODEL_REGISTRY[entry["kind"]], entry["dynamics"]
    config = {spec.schema.constants[name]: value for name, value in json.loads(stored_dynamics["constants"]).items()}
    dynamics = spec.load_dynamics()(**config)
    state_dict = {
        _translate_name(name, spec.schema.arrays, "_", "."): value for name, value in stored_dynamics["arrays"].items()
    }
    dynamics.load_state_dict({name: torch.tensor(np.array(value)) for name, value in state_dict.items()})
    if "growth" in entry:
        dynamics.growth = LandmarkGrowth(**GROWTH_SECTION.unpack_attributes(entry["growth"]))
    if "switches" in entry:
        dynamics.switches = Switches(**SWITCHES_SECTION.unpack_attributes(entry["switches"]))
    units = Units(**UNITS_SECTION.unpack_attributes(entry["units"]))
    return Process(dynamics.requires_grad_(False), units, np.array(entry["times"]), entry["grid"])


def _pack_dynamics(kind: str, dynamics: Dynamics) -> dict[str, Any]:
    """Return the constants and arrays of `dynamics` under their stored keys. Raise `KeyError` for an unmapped one."""
    constant_names, array_names = (
        {name: stored_key for stored_key, name in names.items()} for names in MODEL_REGISTRY[kind].schema
    )
    constants = {constant_names[name]: value for name, value in dynamics.config.items()}
    arrays = {
        _translate_name(name, array_names, ".", "_"): tensor.numpy().copy()
        for name, tensor in dynamics.state_dict().items()
    }
    return {"constants": json.dumps(constants, default=np.generic.item), "arrays": arrays}


def _translate_name(name: str, names: Mapping[str, str], separator: str, new_separator: str) -> str:
    """Return `names[name]`. A list element's name ends in `separator` and an index, which follows `new_separator`."""
    if list_match := re.fullmatch(rf"(.+){re.escape(separator)}(\d+)", name):
        return f"{names[list_match[1]]}{new_separator}{list_match[2]}"
    return names[name]
