"""Growth rates for the fits, from gene scores, closed compartments or unbalanced transport."""

import logging
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from cellsde._adata.read.expression_reader import ExpressionReader
from cellsde._adata.read.fields import Mask, read_column, read_mask, require_no_missing, to_list
from cellsde._adata.read.fit_input import read_fit_input
from cellsde._adata.read.genes import find_gene_indices, format_symbol_column_hint, get_gene_symbols
from cellsde._adata.read.scaling import MAX_LOG_EXPRESSION
from cellsde._adata.read.state_space import GENE_BASIS, StateSpace
from cellsde._adata.read.time_labels import DAYS_PER_UNIT
from cellsde._adata.read.times import CellTimes, parse_time_column, read_snapshot_times
from cellsde._adata.store.keys import validate_storage_key
from cellsde._adata.store.outputs import record_output_column, validate_output_column
from cellsde._checks import Seed, create_rng, format_values, require_choice
from cellsde._coupling.rates import (
    compute_gene_score_weights,
    estimate_rates_from_fractions,
    estimate_rates_from_scores,
    estimate_rates_from_transport,
)

logger = logging.getLogger(__name__)

#: A default gene set is scored only if at least this many of its genes were measured.
MIN_DEFAULT_GENE_COUNT = 5


def growth_prior(
    adata: AnnData,
    time_key: str | None = None,
    basis: str | None = None,
    *,
    closed: str | None = None,
    proliferation: Any = None,
    apoptosis: Any = None,
    gene_symbols: str | None = None,
    time_unit: str | None = None,
    layer: str | None = None,
    sample_key: str | None = None,
    mask_obs: Mask | None = None,
    key_added: str = "growth",
    rng: Seed = 0,
) -> None:
    """Estimate each cell's growth rate, for use as the `growth_key` of a fit.

    By default the rate is the birth rate minus the death rate. Each is a logistic function of a gene score, and ranges
    from 0.3 to 1.7 per day (Schiebinger et al. 2019). These curves are not calibrated to your system, so prefer
    measured rates.

    With `closed`, every change in a compartment's fraction of the cells is attributed to growth. Uneven dissection,
    sorting and killing by a drug also change the fractions, and are compensated like growth. Fractions determine only
    the differences between rates, so the rate of the slowest compartment is set to 0.

    With `basis`, the rates are those that a fit learns from the snapshots, relative to the mean. This requires no prior
    knowledge, but snapshots alone can't always distinguish growth from movement: a change of cell type that is too
    fast for intermediate states to be sampled is attributed to growth.

    Parameters
    ----------
    adata
        The time course. Gene scores need log-normalised expression.
    time_key
        The `.obs` column of times. `basis` and `closed` require it; gene scores use only its unit.
    basis
        The `.obsm` key in which to compute the transport, usually the basis of the fit.
    closed
        An `.obs` column of compartments that no cell enters or leaves, such as lineages that have already diverged.
    proliferation, apoptosis
        The genes to score, as names or a mask, or `[]` to fix that rate at its value for a score of 0. By default, the
        cell-cycle genes of Tirosh et al. 2016 and MSigDB's hallmark apoptosis set (Liberzon et al. 2015), as human or
        mouse symbols.
    gene_symbols
        The `.var` column that contains those names, if `.var_names` doesn't.
    time_unit
        The time unit, such as `"hours"`, for gene scores. Required unless the labels or the name of `time_key`
        contain it. It overrides the name.
    layer
        The expression to score, by default `.X`. Scaling is inverted, and genes that only `.raw` has are included.
    sample_key
        An `.obs` column of replicates, which get equal weight in the cell fractions at each time.
    mask_obs
        The cells to use. Others get NaN.
    key_added
        The column to write. An existing column is replaced only if this function wrote it.
    rng
        The seed for subsampling cells, with `basis`.

    Returns
    -------
    `None`. Writes `.obs[key_added]`: the rate per cell and time unit, where ln 2 is one doubling per unit.

    Examples
    --------
    >>> cs.pp.growth_prior(adata, "day", proliferation=adata.var["role"] == "cycle", apoptosis=[])
    >>> cs.pp.growth_prior(adata, "day", "pca")
    >>> cs.pp.growth_prior(adata, "day", closed="cell_type", mask_obs=adata.obs["day"] >= 5)
    """
    validate_storage_key("key_added", key_added)
    if key_added in (time_key, closed, sample_key):
        raise ValueError(f"`key_added` would overwrite `obs[{key_added!r}]`, which is an input. Choose another name.")
    mask = read_mask(adata, mask_obs)
    gene_selections = {"proliferation": proliferation, "apoptosis": apoptosis}
    _validate_method_arguments(basis, closed, gene_selections, layer, sample_key)
    rates = np.full(adata.n_obs, np.nan)
    if basis is None and closed is None:
        method = "gene scores"
        days_per_unit = DAYS_PER_UNIT[_resolve_time_unit(adata, time_key, time_unit, mask)]
        reader = ExpressionReader.from_adata(adata, layer)
        gene_sets = [
            _find_gene_set(adata, reader.gene_names, name, selection, gene_symbols)
            for name, selection in gene_selections.items()
        ]
        scores = _compute_gene_scores(reader, np.flatnonzero(mask), gene_sets)
        rates[mask] = days_per_unit * estimate_rates_from_scores(*scores.T)
    elif time_key is None:
        raise ValueError("`basis` and `closed` require `time_key`, but it is None. Pass the `.obs` column of times.")
    elif closed is not None:
        method = "compartment fractions"
        time = read_snapshot_times(adata, time_key, mask).values[mask]
        sample_codes = None if sample_key is None else _read_label_codes(adata, sample_key, "sample_key", mask)
        compartment_codes = _read_label_codes(adata, closed, "closed", mask)
        rates[mask] = estimate_rates_from_fractions(time, compartment_codes, sample_codes)
    else:
        method = "unbalanced transport"
        space = StateSpace.from_arguments(adata, basis, n_comps=None, layer=layer, mask_var=None)
        observations = read_fit_input(adata, time_key, space, mask_obs=mask, sample_key=sample_key).observations
        rates[mask] = estimate_rates_from_transport(observations, create_rng(rng))
    validate_output_column(adata, key_added, "pp.growth_prior", rates)
    adata.obs[key_added] = rates
    record_output_column(adata, key_added, "pp.growth_prior")
    logger.info("Estimated growth rates from %s. Wrote `.obs[%r]`.", method, key_added)


def _validate_method_arguments(
    basis: str | None, closed: str | None, gene_selections: dict[str, Any], layer: str | None, sample_key: str | None
) -> None:
    """Raise `ValueError` if the arguments select several methods, or if the selected method would ignore one."""
    uses_snapshots = basis is not None or closed is not None
    arguments = {"basis": basis, "closed": closed, **gene_selections}
    passed_names = [name for name, value in arguments.items() if value is not None]
    if uses_snapshots and len(passed_names) > 1:
        raise ValueError(
            f"The arguments {format_values(passed_names)} select different methods. Pass only one of `basis`, `closed` "
            "and the gene sets."
        )
    if not uses_snapshots and sample_key is not None:
        raise ValueError(
            f"`sample_key` requires `basis` or `closed`, because gene scores don't use replicates. Omit "
            f"`sample_key={sample_key!r}`."
        )
    if uses_snapshots and layer is not None and basis != GENE_BASIS:
        raise ValueError(
            f"`layer` requires gene scores or `basis='X'`, because no other method reads expression. Omit "
            f"`layer={layer!r}`."
        )


def _resolve_time_unit(adata: AnnData, time_key: str | None, time_unit: str | None, mask: np.ndarray) -> str:
    """Return `time_unit`, which must agree with a unit in the labels, or else the unit of `obs[time_key]`."""
    times = CellTimes(np.empty(0), "") if time_key is None else parse_time_column(adata, time_key, mask)
    if time_unit is not None:
        require_choice("time_unit", time_unit, [times.unit] if times.is_unit_explicit else DAYS_PER_UNIT)
    elif not times.unit:
        raise ValueError(
            f"Gene scores yield rates per day, but the time unit is unknown for `time_key={time_key!r}`. Pass a "
            f"`time_key` whose name or labels contain the unit, or a `time_unit`: {format_values(DAYS_PER_UNIT)}."
        )
    return time_unit or times.unit


def _read_label_codes(adata: AnnData, key: str, parameter_name: str, mask: np.ndarray) -> np.ndarray:
    """Return the integer codes of `obs[key]`, with shape (masked cells,). Raise `ValueError` on a missing label."""
    codes = pd.factorize(read_column(adata, key, parameter_name)[mask])[0]
    require_no_missing(codes < 0, f"obs[{key!r}]", "missing labels")
    return codes


def _find_gene_set(
    adata: AnnData, gene_names: pd.Index, parameter_name: str, selection: Any, gene_symbols: str | None
) -> np.ndarray:
    """Return the sorted indices in `gene_names` of `selection`, or of the default set for `parameter_name`.

    The default set is matched case-insensitively, because most mouse symbols differ from human ones only by case.
    """
    if selection is not None:
        if not to_list(selection):
            return np.arange(0)
        return np.unique(find_gene_indices(adata, gene_names, selection, parameter_name, gene_symbols))
    lines = files(__package__).joinpath(f"{parameter_name}.txt").read_text().splitlines()
    default_symbols = [symbol for line in lines if not line.startswith("#") for symbol in line.split()]
    symbols = pd.Index(get_gene_symbols(adata, gene_names, gene_symbols)).astype(str)
    indices = np.flatnonzero(symbols.str.upper().isin(default_symbols))
    if len(indices) < MIN_DEFAULT_GENE_COUNT:
        raise ValueError(
            f"Only {len(indices)} of the default `{parameter_name}` genes ({format_values(default_symbols, 3)}) are "
            f"among those of `adata` ({format_values(symbols, 3)}); expected at least {MIN_DEFAULT_GENE_COUNT}. Use "
            f"all genes, with human or mouse symbols, or pass your own genes or `[]` as `{parameter_name}`."
            + format_symbol_column_hint(adata, default_symbols, gene_symbols)
        )
    return indices


def _compute_gene_scores(reader: ExpressionReader, rows: np.ndarray, gene_sets: list[np.ndarray]) -> np.ndarray:
    """Return the score of each gene set in each of `rows`, with shape (len(rows), len(gene_sets)).

    `sc.tl.score_genes` is not used: it raises `NotImplementedError` on a backed matrix, and its choice of control genes
    changes the rates on `datasets.klein` by 0.18 per day (root mean square).
    """
    if not any(map(len, gene_sets)):
        raise ValueError("`proliferation` and `apoptosis` are both empty. Pass genes for at least one of them.")
    gene_sums = np.zeros(len(reader.gene_names))
    for block in reader.iter_blocks(rows):
        gene_sums += block.sum(axis=0, dtype=np.float64)
        values = block.data if sparse.issparse(block) else block
        _require_log_expression(values, reader.field_name)
    weights = np.column_stack([compute_gene_score_weights(gene_sums / len(rows), genes) for genes in gene_sets])
    return np.concatenate([block @ weights for block in reader.iter_blocks(rows)])


def _require_log_expression(values: np.ndarray, field_name: str) -> None:
    """Raise `ValueError` if `values` are not finite, are integer counts, or exceed `MAX_LOG_EXPRESSION`."""
    maximum = values.max(initial=0)
    if not np.isfinite(values).all():
        description = "NaN or infinite values"
    elif maximum > 1 and not (values % 1).any():
        description = "integer counts"
    elif maximum > MAX_LOG_EXPRESSION:
        description = f"the value {maximum:g}, above the limit of {MAX_LOG_EXPRESSION}"
    else:
        return
    raise ValueError(
        f"`{field_name}` has {description}. Gene scores need log expression: run `sc.pp.normalize_total` and "
        "`sc.pp.log1p`, or pass a `layer` with log expression."
    )
