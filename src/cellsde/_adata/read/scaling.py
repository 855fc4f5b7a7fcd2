"""Detection and inversion of the scaling and the logarithm that were applied to an expression matrix.

Both are detected from the values. `var["mean"]` and `var["std"]` remain after `sc.pp.scale` when another matrix is
restored, and do not identify their matrix. `uns["log1p"]["base"]` describes only `.X`, and converters and
`anndata.concat` drop it.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData, Raw
from scipy import sparse

from .expression import format_matrix_name, iter_expression_blocks, read_expression
from .fields import load_into_memory, to_dense_floats

#: An upper bound of log expression, which normalized counts exceed.
MAX_LOG_EXPRESSION = 25
#: The approximate number of cells from which the scale of a matrix is detected.
SCALE_SAMPLE_CELL_COUNT = 300
COMMON_LOG_BASES = (math.e, 2.0, 10.0)

#: The mean and the standard deviation of each gene before `sc.pp.scale`, each of shape (genes,).
type Moments = tuple[np.ndarray, np.ndarray]


class ExpressionScale(NamedTuple):
    """The scale of a matrix. If it is "scaled", `matrix * factor + offset` is the expression.

    The expression cannot be recovered from a "centred" or a "clipped" matrix.
    """

    kind: Literal["counts", "log", "scaled", "centred", "clipped", "other"]
    factor: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0
    #: After `sc.pp.scale(mask=...)`: each mask, of shape (cells,), with its scale. Other cells are not scaled.
    masked_scales: tuple[tuple[np.ndarray, ExpressionScale], ...] = ()


def detect_expression_scale(adata: AnnData | Raw, layer: str | None) -> ExpressionScale:
    """Return the scale of `.X` or `layer`."""
    scale = _detect_scale_of_rows(adata, layer, np.arange(adata.n_obs), _get_recorded_moments(adata.var, ""))
    return scale if scale.kind in {"counts", "scaled"} else _detect_masked_scale(adata, layer) or scale


def invert_scaling(block: Any, rows: np.ndarray, scale: ExpressionScale) -> Any:
    """Return the dense or sparse `block` of shape (len(rows), genes) as it was before `sc.pp.scale`."""
    if scale.kind != "scaled":
        return block
    if scale.masked_scales:
        values = block.toarray() if sparse.issparse(block) else block.copy()
        for mask, masked_scale in scale.masked_scales:
            values[mask[rows]] = _invert_dense_scaling(values[mask[rows]], masked_scale)
        return values
    if not np.any(scale.offset):
        return sparse.csr_array(block * scale.factor)
    return _invert_dense_scaling(block.toarray() if sparse.issparse(block) else block, scale)


def select_sample_rows(rows: np.ndarray) -> np.ndarray:
    """Return about `SCALE_SAMPLE_CELL_COUNT` evenly spaced elements of `rows`."""
    return rows[:: max(1, len(rows) // SCALE_SAMPLE_CELL_COUNT)]


def get_recorded_log_base(adata: AnnData) -> float:
    """Return the `base` that `sc.pp.log1p` recorded, or e if there is none."""
    entry = load_into_memory(adata.uns.get("log1p"))
    values = np.ravel(entry.get("base", [])).tolist() if isinstance(entry, Mapping) else []
    return float(values[0]) if len(values) == 1 and isinstance(values[0], int | float) and values[0] > 1 else math.e


def compute_size_factors(log_expression: sparse.csr_array, counts: sparse.csr_array, log_base: float) -> np.ndarray:
    """Return the factor, of shape (cells,), by which each cell's `counts` were multiplied before the logarithm.

    Both matrices have shape (cells, genes). A cell without counts has the factor 1.
    """
    normalized_totals, count_totals = (log_expression * math.log(log_base)).expm1().sum(axis=1), counts.sum(axis=1)
    return np.divide(normalized_totals, count_totals, out=np.ones(len(count_totals)), where=count_totals > 0)


def infer_log_base(log_expression: np.ndarray, counts: np.ndarray, default_base: float) -> float:
    """Return the base with which `counts` reproduce `log_expression`. Both have shape (cells, genes).

    Another base replaces `default_base` only if its mean absolute error is less than a tenth as large. Expression that
    was not computed from `counts` by a size factor and a logarithm therefore keeps `default_base`.
    """
    observed, sparse_counts = sparse.csr_array(log_expression.astype(np.float64)), sparse.csr_array(counts)

    def compute_error(base: float) -> float:
        normalized = sparse.csr_array(sparse_counts * compute_size_factors(observed, sparse_counts, base)[:, None])
        error = abs(normalized.log1p() / math.log(base) - observed).sum() / max(1, observed.nnz)
        return max(error, 1e-5)  # Smaller errors are single-precision rounding.

    errors = {base: compute_error(base) for base in (default_base, *COMMON_LOG_BASES)}
    best_base = min(errors, key=lambda base: errors[base])
    return best_base if errors[best_base] < 0.1 * errors[default_base] else default_base


def infer_base_ratio(target: np.ndarray, source: np.ndarray) -> float:
    """Return the factor that converts the log expression `source` to the base of `target`.

    Both have shape (cells, genes). The factor is 1 unless at least 90% of the positive values have the same ratio.
    """
    ratios = target[source > 0] / source[source > 0]
    if not len(ratios) or (median := float(np.median(ratios))) <= 0 or math.isclose(median, 1, rel_tol=1e-3):
        return 1.0
    return median if np.isclose(ratios, median, rtol=1e-3).mean() >= 0.9 else 1.0


def _invert_dense_scaling(block: np.ndarray, scale: ExpressionScale) -> np.ndarray:
    values = block * scale.factor + scale.offset
    return np.where(abs(values) < 1e-4 * np.abs(scale.offset), 0, values)  # Restore zeros lost to rounding.


def _detect_scale_of_rows(
    adata: AnnData | Raw, layer: str | None, rows: np.ndarray, moments: Moments | None
) -> ExpressionScale:
    """Return the scale of `rows`, given the `moments` that `sc.pp.scale` recorded, if any."""
    sample = _read_sample(adata, layer, rows)
    gene_minima = sample.min(0)
    if gene_minima.min() >= 0:
        if not (sample % 1).any():
            return ExpressionScale("counts")
        # Without centering, `max_value` clips most values of the genes that are highly expressed in all cells.
        is_clipped = (sample == sample.max()).mean(0) > 0.1
        if moments is not None and _is_divided_by_std(sample.std(0)[~is_clipped], moments[1][~is_clipped]):
            return ExpressionScale("clipped") if is_clipped.any() else ExpressionScale("scaled", moments[1])
        return ExpressionScale("log" if sample.max() <= MAX_LOG_EXPRESSION else "other")

    if moments is not None:
        mean, std = moments
        # Zero expression is scaled to −mean / std, which remains the minimum after cells are subset.
        if (np.isclose(gene_minima, -mean / std, rtol=1e-3) & (mean > 0)).mean() > 0.25:
            return ExpressionScale("scaled", std, mean)
        if (mean < 0).mean() > 0.2 or (abs(mean) < 1e-4 * std).all():  # The input of `sc.pp.scale` was centered.
            return ExpressionScale("centred")
    centered_fraction, standardized_fraction = _compute_standardized_fractions(adata, layer, rows)
    if moments is not None and standardized_fraction > 0.05:
        return ExpressionScale("scaled", std, mean)
    return ExpressionScale("centred" if centered_fraction > 0.05 else "other")


def _detect_masked_scale(adata: AnnData | Raw, layer: str | None) -> ExpressionScale | None:
    """Return the scale after one or more calls of `sc.pp.scale(mask=...)`, or `None` if the values show none."""
    masked_scales, is_unscaled = [], np.ones(adata.n_obs, dtype=bool)
    for key in adata.var:
        # scanpy names the column as `A.obs['name']` for `mask`, and as `name` for the deprecated `mask_obs`.
        match = re.fullmatch(r"mean( with mask| of (?:A\.obs\[')?(.+?)(?:'\])?)", str(key))
        if match is None or (moments := _get_recorded_moments(adata.var, match[1])) is None:
            continue
        if isinstance(adata, AnnData) and match[2] in adata.obs and adata.obs[match[2]].dtype.kind == "b":
            mask = is_unscaled & adata.obs[match[2]].to_numpy(bool, na_value=False)
        else:
            mask = is_unscaled & _infer_scaling_mask(adata, layer, *moments)
        if not mask.any():
            continue
        scale = _detect_scale_of_rows(adata, layer, np.flatnonzero(mask), moments)
        if scale.kind == "clipped":
            return scale
        if scale.kind == "scaled":
            masked_scales.append((mask, scale))
            is_unscaled &= ~mask
    if not masked_scales:
        return None
    # Each call with an array as its mask overwrites the moments of the previous one, whose cells stay centered.
    if is_unscaled.any() and _read_sample(adata, layer, np.flatnonzero(is_unscaled)).min() < 0:
        return ExpressionScale("centred")
    return ExpressionScale("scaled", masked_scales=tuple(masked_scales))


def _infer_scaling_mask(adata: AnnData | Raw, layer: str | None, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return the mask, of shape (cells,), of the rows that were scaled with `mean` and `std`.

    A centered row has negative values, and none after the inverse transform. In a row that was only divided, genes
    with equal counts have equal values only after the inverse transform.
    """
    masks = []
    for block in iter_expression_blocks(adata, layer, np.arange(adata.n_obs)):
        values = to_dense_floats(block, format_matrix_name(layer))
        mask = (values * std + mean >= -1e-4 * abs(mean)).all(1)
        is_nonnegative = (values >= 0).all(1)
        values = values[is_nonnegative]
        # The margin of 1% of the detected genes excludes accidental ties in continuous data.
        mask[is_nonnegative] = _count_ties(values * std) - _count_ties(values) > 0.01 * (values > 0).sum(1)
        masks.append(mask)
    return np.concatenate(masks)


def _count_ties(values: np.ndarray) -> np.ndarray:
    """Return, for each row, the number of positive values that equal the next smaller one in single precision."""
    sorted_values = np.sort(values, axis=1)
    return (np.diff(sorted_values, axis=1) < 5e-7 * sorted_values[:, 1:]).sum(1)


def _read_sample(adata: AnnData | Raw, layer: str | None, rows: np.ndarray) -> np.ndarray:
    """Return a dense sample of `rows`, of shape (cells, genes), with 0 for non-finite values."""
    sample = read_expression(adata, layer, select_sample_rows(rows), np.arange(adata.n_vars))
    return np.nan_to_num(sample, posinf=0, neginf=0)


def _get_recorded_moments(var: pd.DataFrame, suffix: str) -> Moments | None:
    """Return the columns `mean{suffix}` and `std{suffix}` of `sc.pp.scale`, or `None` if they are absent or invalid."""
    keys = f"mean{suffix}", f"std{suffix}"
    if not all(key in var and pd.api.types.is_float_dtype(var[key]) for key in keys):
        return None
    mean, std = (var[key].to_numpy(np.float64) for key in keys)
    return (mean, std) if (std > 0).all() else None


def _is_divided_by_std(sample_std: np.ndarray, recorded_std: np.ndarray) -> bool:
    """Return whether `sample_std` is closer to 1 than to `recorded_std`, in norm and variance of the log ratio."""
    is_variable = sample_std > 0
    log_std, log_ratio = np.log(sample_std[is_variable]), np.log(sample_std[is_variable] / recorded_std[is_variable])
    return len(log_std) > 0 and log_std @ log_std < log_ratio @ log_ratio and log_std.var() <= log_ratio.var()


def _compute_standardized_fractions(adata: AnnData | Raw, layer: str | None, rows: np.ndarray) -> tuple[float, float]:
    """Return the fraction of nonzero genes with mean 0 over `rows`, and the fraction with mean 0 and variance 1.

    Clipping changes the moments of only some genes.
    """
    sums, square_sums = np.zeros((2, adata.n_vars))
    for block in iter_expression_blocks(adata, layer, rows):
        values = to_dense_floats(block, format_matrix_name(layer))
        sums += values.sum(0, dtype=np.float64)
        square_sums += np.square(values).sum(0, dtype=np.float64)
    is_centered = (abs(sums) / len(rows) < 1e-5 * np.sqrt(square_sums / len(rows)))[square_sums > 0]
    is_standardized = is_centered & np.isclose(square_sums[square_sums > 0], len(rows) - 1, rtol=1e-4, atol=1.01)
    gene_count = max(1, len(is_centered))
    return is_centered.sum() / gene_count, is_standardized.sum() / gene_count
