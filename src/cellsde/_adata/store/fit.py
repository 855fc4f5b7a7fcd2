"""The interface to a model entry of `.uns`."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cellsde._adata.read.fields import load_into_memory
from cellsde._adata.read.fit_input import InputFields
from cellsde._adata.read.genes import align_gene_names, find_gene_indices, get_gene_symbols
from cellsde._adata.read.state_space import StateSpace
from cellsde._adata.read.times import parse_time_argument, resolve_rounded_times
from cellsde._checks import format_values
from cellsde._data.genes import GeneDecoder
from cellsde._data.time_range import TimeRange
from cellsde._models.registry import MODEL_REGISTRY
from cellsde._models.settings import Settings

from .cells import CellIndex, MatchedCells, match_cells
from .keys import ResultKeys
from .schema import (
    CELLS_SECTION,
    GENES_SECTION,
    GOODNESS_OF_FIT_TABLE,
    HISTORY_TABLE,
    SOURCE_SECTION,
    SPACE_SECTION,
    unpack_process,
)

if TYPE_CHECKING:
    from anndata import AnnData

    from cellsde._sde.process import Process


class Fit:
    """A model entry in the current format. Only `process` imports torch, so validate arguments before accessing it."""

    def __init__(self, key: str, entry: Mapping[str, Any]) -> None:
        self.key, self.keys, self.entry = key, ResultKeys(key), entry
        self.kind: str = entry["kind"]
        self.id = int(entry["id"])  #: The unique identifier of the fit, which its results record.
        self.source = InputFields(**SOURCE_SECTION.unpack_attributes(entry["source"]))
        self.space = StateSpace(**SPACE_SECTION.unpack_attributes(entry["space"]))
        self.time_range = TimeRange(entry["times"], bool(entry["reversible"]), bool(entry["autonomous"]))

    @property
    def end_time(self) -> float:
        """The time of the last snapshot, or for a periodic model the time at which the first period ends."""
        times, grid_end = self.time_range.times, self.entry["grid"][-1]
        return float(times[-1] if np.isclose(grid_end, 1) else np.round(times[0] + grid_end * np.ptp(times), 12))

    @property
    def time_label(self) -> str:
        """The axis label: the name of the time column, and its unit unless the name contains it."""
        key, unit = self.source.time_key, self.source.time_unit
        return key if unit.removesuffix("s") in key.lower() else f"{key} ({unit})"

    def format_time(self, time: float) -> str:
        """Return `time` as text for a title: the label of its snapshot if it has one, else its value and unit."""
        labels = dict(zip(self.time_range.times, self.source.time_names, strict=True))
        if labels.get(time):
            return labels[time]
        number, key, unit = f"{round(time, 3) or time:.10g}", self.source.time_key, self.source.time_unit
        return f"{key} {number}" if self.time_label == key else f"{number} {unit}"

    @property
    def settings(self) -> Settings:
        """The settings of the fit."""
        return MODEL_REGISTRY[self.kind].settings.from_argument(json.loads(self.entry["settings"]))

    @property
    def decoder(self) -> GeneDecoder:
        """The linear map from states to gene expression. Raises `ValueError` if the model has none."""
        if cause := self.entry.get("genes_lost"):
            raise ValueError(f"The model {self.key!r} can't be mapped to genes. At its fit, {cause} Then fit again.")
        if "genes" not in self.entry:
            raise ValueError(
                f"`{self.space.field_name}` can't be mapped to genes: `adata` had no expression when {self.key!r} was "
                "fitted. Fit again on an AnnData with genes in `.X` or in `layer`."
            )
        return GeneDecoder(**GENES_SECTION.unpack_attributes(self.entry["genes"]))

    @property
    def history(self) -> pd.DataFrame:
        """The loss at each step of training."""
        return HISTORY_TABLE.unpack_columns(self.entry["history"])

    @property
    def goodness_of_fit(self) -> pd.DataFrame:
        """The goodness-of-fit statistics, with one row per snapshot."""
        return GOODNESS_OF_FIT_TABLE.unpack_columns(self.entry["match"])

    @cached_property
    def process(self) -> Process:
        """The fitted process, on the CPU."""
        from cellsde._numerics.devices import limit_threads

        with limit_threads():
            return unpack_process(self.entry)

    @property
    def cell_index(self) -> CellIndex:
        """The index of the cells that were in the AnnData at the time of the fit."""
        return CellIndex(**CELLS_SECTION.unpack_attributes(self.entry["cells"]))

    def match_cells(self, adata: AnnData) -> MatchedCells:
        """Return the rows of `adata`, matched to the cells of the fit and to those that `tl.ingest` added."""
        index, ingested = self.cell_index, load_into_memory(adata.uns.get(self.keys.get_key("ingested")))
        if isinstance(ingested, Mapping) and ingested.get("fit") == self.id:
            index = index.append_unfitted(CellIndex(**CELLS_SECTION.unpack_attributes(ingested["cells"])))
        return match_cells(adata, index, self.space, self.source, self.time_range)

    def resolve_genes(
        self, adata: AnnData, genes: Any, parameter: str = "genes", gene_symbols: str | None = None
    ) -> np.ndarray:
        """Return the decoder indices of `genes`: gene names, a mask over `.var`, or `True` for the modeled genes."""
        decoder = self.decoder
        if genes is not True:
            return find_gene_indices(adata, decoder.names, genes, parameter, gene_symbols)
        if self.space.genes is None:
            return np.flatnonzero(decoder.modelled)
        return align_gene_names(self.space.genes, decoder.names)

    def get_gene_names(self, adata: AnnData, gene_indices: np.ndarray, gene_symbols: str | None = None) -> np.ndarray:
        """Return the names of the decoder's genes at `gene_indices`, from `var[gene_symbols]` if that is not `None`."""
        return get_gene_symbols(adata, self.decoder.names, gene_symbols)[gene_indices]

    def parse_times(self, parameter: str, value: Any) -> np.ndarray:
        """Return the distinct, ascending times in the argument `value`, validated against the model's time range.

        A rounded snapshot time resolves to the exact one. `parameter` names the argument in error messages.
        """
        return np.unique(
            self.time_range.validate_times(
                parameter, resolve_rounded_times(self._parse_time_values(parameter, value), self.time_range.times)
            )
        )

    def parse_time(self, parameter: str, value: Any) -> float:
        """Return the single time in the argument `value`, parsed as by `parse_times`."""
        if len(times := self.parse_times(parameter, value)) > 1:
            raise ValueError(f"`{parameter}` must be one time, but it has {len(times)}: {format_values(times)}.")
        return float(times[0])

    def parse_reported_times(self, parameter: str, value: Any, start: float | None = None) -> np.ndarray:
        """Return the distinct, ascending times in the argument `value`, for a result that reports them.

        A rounded snapshot time is kept as passed, unless it resolves to `start` or is outside the snapshots' range.
        """
        requested_times, snapshot_times = self._parse_time_values(parameter, value), self.time_range.times
        resolved_times = resolve_rounded_times(requested_times, snapshot_times)
        is_boundary = (
            (resolved_times == start) | (requested_times < snapshot_times[0]) | (requested_times > snapshot_times[-1])
        )
        return np.unique(
            self.time_range.validate_times(parameter, np.where(is_boundary, resolved_times, requested_times))
        )

    def _parse_time_values(self, parameter: str, value: Any) -> np.ndarray:
        return parse_time_argument(parameter, value, self.source.time_unit, self.source.time_names)
