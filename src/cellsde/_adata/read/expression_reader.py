"""The unscaled expression of all measured genes, combined from `.X`, a layer and `.raw`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData, Raw
from scipy import sparse

from .expression import (
    MAX_BLOCK_ENTRY_COUNT,
    format_matrix_name,
    has_expression,
    iter_expression_blocks,
    read_expression,
    require_expression,
    require_expression_memory,
)
from .fields import to_dense_floats
from .genes import align_gene_names, get_raw_var_names
from .scaling import (
    ExpressionScale,
    compute_size_factors,
    detect_expression_scale,
    get_recorded_log_base,
    infer_base_ratio,
    infer_log_base,
    invert_scaling,
    select_sample_rows,
)

_IRREVERSIBLE_SCALE_DESCRIPTIONS = {
    "centred": "is centred, as by `sc.pp.regress_out` or by scaling",
    "clipped": "is scaled without centring, and `max_value` has clipped most values of some genes",
}


class ExpressionUnavailableError(ValueError):
    """Raised if log expression cannot be recovered from any matrix."""


@dataclass(frozen=True)
class ExpressionReader:
    """Reads the genes of one matrix of `source`, followed by the genes that only `raw` has."""

    adata: AnnData
    source: AnnData | Raw  #: `adata` or its `.raw`.
    layer: str | None
    scale: ExpressionScale
    raw: Raw | None = None  #: `adata.raw`, if its gene names match those of `adata`.

    @classmethod
    def from_adata(cls, adata: AnnData, layer: str | None, *, keep_scaling: bool = False) -> Self:
        """Return a reader of `.X` or `layer`.

        Unless `keep_scaling`, a scaled matrix is replaced by log expression in `.X` or `.raw`, or else its scaling is
        inverted. Raise `ExpressionUnavailableError` if neither is possible.
        """
        require_expression(adata, layer)
        scale = detect_expression_scale(adata, layer)
        # A `.raw` with another type of gene identifier cannot be aligned with `.var`.
        is_raw_matched = adata.raw is not None and adata.var_names.isin(get_raw_var_names(adata)).mean() > 0.5
        raw = adata.raw if is_raw_matched else None
        if keep_scaling:
            return cls(adata, adata, layer, ExpressionScale("other") if scale.kind == "scaled" else scale, raw)
        if scale.kind in {"scaled", *_IRREVERSIBLE_SCALE_DESCRIPTIONS} or (scale.kind == "counts" and layer is None):
            sources = [adata] if layer is not None and has_expression(adata, None) else []
            for source in sources if raw is None else [*sources, raw]:
                if (source_scale := detect_expression_scale(source, None)).kind == "log":
                    return cls(adata, source, None, source_scale, raw)
        if scale.kind in _IRREVERSIBLE_SCALE_DESCRIPTIONS:
            raise ExpressionUnavailableError(
                f"`{format_matrix_name(layer)}` {_IRREVERSIBLE_SCALE_DESCRIPTIONS[scale.kind]}, so its log expression "
                "can't be recovered. Store it in `.raw`, with `adata.raw = adata.copy()` before scaling, or pass a "
                "`layer` that contains it."
            )
        return cls(adata, adata, layer, scale, raw)

    @property
    def field_name(self) -> str:
        """The name of the source matrix, for a message."""
        return "raw.X" if isinstance(self.source, Raw) else format_matrix_name(self.layer)

    @cached_property
    def gene_names(self) -> pd.Index:
        """The gene name of each column that is read."""
        raw_only_names = [] if self.raw is None else get_raw_var_names(self.adata)[self._is_raw_only]
        return pd.Index([*self._source_names, *raw_only_names], dtype=object)

    def iter_blocks(self, rows: np.ndarray) -> Iterator[Any]:
        """Yield the ascending `rows` as dense or sparse blocks of shape (cells, len(gene_names))."""
        block_size = max(1, MAX_BLOCK_ENTRY_COUNT // len(self.gene_names))
        source_blocks = self._iter_source_blocks(rows, block_size)
        if self.raw is None or not self._is_raw_only.any():
            return source_blocks
        raw_blocks = iter_expression_blocks(self.raw, None, rows, block_size=block_size)
        return map(self._append_raw_genes, source_blocks, raw_blocks, strict=True)

    def read_genes(self, rows: np.ndarray, gene_indices: np.ndarray) -> np.ndarray:
        """Return the expression of the ascending `rows` as a dense array of shape (len(rows), len(gene_indices))."""
        require_expression_memory(len(rows), len(gene_indices))
        blocks = (to_dense_floats(block[:, gene_indices], self.field_name) for block in self.iter_blocks(rows))
        return np.concatenate(list(blocks))

    @cached_property
    def _source_names(self) -> pd.Index:
        return get_raw_var_names(self.adata) if isinstance(self.source, Raw) else self.source.var_names

    @cached_property
    def _is_raw_only(self) -> np.ndarray:
        return np.zeros(0, bool) if self.raw is None else ~get_raw_var_names(self.adata).isin(self._source_names)

    @cached_property
    def _raw_conversion(self) -> tuple[float | None, float]:
        """The log base with which counts in `.raw` are normalized, or `None`; and the factor for its log expression."""
        raw_kind = detect_expression_scale(self.raw, None).kind
        if self.scale.kind not in {"log", "scaled"} or raw_kind not in {"counts", "log"}:
            return None, 1.0
        rows = select_sample_rows(np.arange(self.adata.n_obs))
        raw_indices = align_gene_names(self._source_names, get_raw_var_names(self.adata))
        is_in_raw = raw_indices >= 0
        source_block = next(self._iter_source_blocks(rows, len(rows)))
        source_values = np.nan_to_num(to_dense_floats(source_block, self.field_name)[:, is_in_raw])
        raw_values = np.nan_to_num(read_expression(self.raw, None, rows, raw_indices[is_in_raw]))
        if raw_kind == "log":
            return None, infer_base_ratio(source_values, raw_values)
        return infer_log_base(source_values, raw_values, get_recorded_log_base(self.adata)), 1.0

    def _iter_source_blocks(self, rows: np.ndarray, block_size: int) -> Iterator[Any]:
        for index, block in enumerate(iter_expression_blocks(self.source, self.layer, rows, block_size=block_size)):
            yield invert_scaling(block, rows[index * block_size : (index + 1) * block_size], self.scale)

    def _append_raw_genes(self, source_block: Any, raw_block: Any) -> sparse.csr_array:
        """Return `source_block` with the genes that only `.raw` has, at the same size factors and log base."""
        source_block, raw_block = sparse.csr_array(source_block), sparse.csr_array(raw_block)
        raw_only_block = raw_block[:, self._is_raw_only]
        log_base, factor = self._raw_conversion
        if log_base is not None:
            size_factors = compute_size_factors(source_block, raw_block[:, ~self._is_raw_only], log_base)
            raw_only_block = sparse.csr_array(raw_only_block * size_factors[:, None]).log1p() / math.log(log_base)
        return sparse.hstack([source_block, raw_only_block if factor == 1 else raw_only_block * factor], format="csr")
