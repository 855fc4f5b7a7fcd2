"""The change in fates when genes are knocked out or overexpressed."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.fields import is_mask_argument, to_list
from cellsde._adata.results.descendants import parse_target_time
from cellsde._adata.results.groups import get_stored_colors, read_groups_at_time
from cellsde._adata.results.refitting import RefitOptions, load_or_compute_refits
from cellsde._adata.results.simulations import (
    build_simulation,
    read_transferred_columns,
    resolve_decoded_genes,
    resolve_initial_states,
    transfer_nearest_labels,
)
from cellsde._adata.store.entries import load_fit
from cellsde._adata.store.fit import Fit
from cellsde._analysis.perturbation import (
    ExpressionLevel,
    GenePerturbation,
    PerturbationExperiment,
    rank_among_matched_targets,
    select_matched_targets,
)
from cellsde._checks import (
    Seed,
    create_rng,
    format_values,
    require_choice,
    require_count,
    require_memory,
    require_number,
)
from cellsde._data.time_range import build_time_grid
from cellsde._evaluation.inference import ErrorEstimate
from cellsde._evaluation.resampling import DEFAULT_REFIT_COUNT

logger = logging.getLogger(__name__)


def perturb(
    adata: AnnData,
    genes: Any,
    groupby: str,
    *,
    gene_symbols: str | None = None,
    level: ExpressionLevel | None = None,
    throughout: bool = False,
    screen: bool = False,
    start: Any = None,
    start_time: Any = None,
    time: Any = None,
    min_r2: float = 0.01,
    n_paths: int = 2000,
    n_matched: int = 20,
    n_resamples: int = DEFAULT_REFIT_COUNT,
    return_paths: bool = False,
    key: str | None = None,
    device: str = "auto",
    n_jobs: int | None = None,
    rng: Seed = 0,
    progress: bool = True,
) -> pd.DataFrame | tuple[pd.DataFrame, AnnData]:
    """Predict how fates change when genes are knocked out or overexpressed.

    The selected cells are moved to the coordinates of cells with that expression, and simulated to `time` along with a
    control copy with the same noise. The model was learned from unperturbed cells, so this ranks candidates for an
    experiment: it can't distinguish a gene that causes a fate from one that correlates with it.

    Two statistics indicate whether a change is worth following up. Its interval covers the uncertainty of the fit. Its
    `matched_rank` shows whether other genes of similar expression have as large an effect, since removing any abundant
    gene moves a cell.

    Parameters
    ----------
    adata
        A time course with a fitted model, and all the cells that were fitted at `time`.
    genes
        Names, a mask over `.var`, or a dict from each name to its level. The basis must have been built from
        them.
    groupby
        The `.obs` column of fates.
    gene_symbols
        The `.var` column that holds the names in `genes`, if `.var_names` doesn't.
    level
        `"off"`, the default, is 0 (or the lowest value, if expression is centred), and `"high"` the highest among the
        fitted cells. A number is in the units of the fitted expression, before any `sc.pp.scale`.
    throughout
        Whether the genes are held at that level for the whole simulation, as by a knock-out, rather than set once, as
        by a pulse.
    screen
        Whether to perturb the genes one by one, rather than together. Genes that the basis doesn't represent are then
        skipped with a warning, and listed in the result's `.attrs["skipped"]`.
    start, start_time
        The cells to perturb, as in :func:`~cellsde.tl.simulate`. By default, the first snapshot.
    time
        The time at which fates are read, by default the last snapshot.
    min_r2
        The basis represents a gene only if it explains at least this fraction of its variance.
    n_paths
        The number of perturbed paths, and of control paths.
    n_matched
        The number of genes of similar mean expression that are perturbed identically, for comparison. 0 skips them.
    n_resamples
        The number of refits to compute, unless :func:`~cellsde.tl.resample` has stored some. They aren't kept. With 0,
        or where the model can't be refitted, `std_error`, `low` and `high` are missing.
    return_paths
        Whether to return the perturbed cells' paths too. A screen has none.
    key, device, n_jobs, rng, progress
        As in :func:`~cellsde.tl.resample`.

    Returns
    -------
    A table with a row for each `gene` (names joined by `+` if together) and `fate`:

    `control`, `perturbed`, `change`
        The fate's fraction among the control and the perturbed paths, and their difference. A rise in `unassigned`
        means that perturbed cells left the data, which then no longer constrain the model.
    `std_error`, `low`, `high`
        The standard error of the change, from the refits and the paths together, and its 95% confidence interval.
    `mc_error`
        The Monte Carlo error alone, which more `n_paths` would lower.
    `matched_rank`, `n_matched`
        The rank of the change's size among those of `n_matched` matched genes. Rank 1 is larger than them all.
    `r2`
        The fraction of the gene's variance that the basis explains, or the minimum among several genes.

    With `return_paths`, also a simulation like those of :func:`~cellsde.tl.simulate`, with the perturbed genes and
    the column `groupby`.

    Examples
    --------
    >>> table = cs.tl.perturb(adata, "NeuronDriver1", "cell_type", throughout=True, n_paths=500, n_resamples=4)
    >>> bool(table.set_index("fate")["change"]["Neuron"] < 0)
    True
    """
    fit = load_fit(adata, key)
    for name, flag in {"throughout": throughout, "screen": screen, "return_paths": return_paths}.items():
        require_choice(name, flag, (False, True))
    if screen and return_paths:
        raise ValueError("`return_paths=True` returns the paths of one perturbation, so it requires `screen=False`.")
    if isinstance(genes, Mapping) and level is not None:
        raise ValueError(f"`genes` is a dict with a level per gene, so `level` must be None, not {level!r}.")
    require_number("min_r2", min_r2, 0, 1)
    require_count("n_paths", n_paths, 2)
    require_count("n_matched", n_matched, 0)
    generator = create_rng(rng)
    options = RefitOptions(n_resamples, generator, device, n_jobs, progress)
    cells = fit.match_cells(adata)
    gene_indices, skipped_genes = _select_represented_genes(
        adata, fit, list(genes) if isinstance(genes, Mapping) else genes, gene_symbols, min_r2, screen=screen
    )
    gene_names = fit.get_gene_names(adata, gene_indices, gene_symbols)
    levels_by_gene = {str(name): value for name, value in genes.items()} if isinstance(genes, Mapping) else {}
    levels = [levels_by_gene.get(name, "off" if level is None else level) for name in gene_names]
    for gene_level in levels:
        _validate_level(gene_level)
    # Each row is one perturbation, and holds indices into `gene_indices`.
    gene_sets = np.arange(len(gene_names)).reshape((-1, 1) if screen else (1, -1))
    targets = [tuple((int(gene_indices[i]), levels[i]) for i in gene_set) for gene_set in gene_sets]
    target_time = float(fit.time_range.times[-1]) if time is None else parse_target_time(fit, "time", time)
    initial_states = resolve_initial_states(adata, fit, cells, start, start_time)
    if late_count := (initial_states.time >= target_time).sum():
        raise ValueError(
            f"{late_count:,} of the cells to perturb start at or after {target_time:g}, when fates are read. "
            "Choose earlier ones with `start` or `start_time`, or a later `time`."
        )
    groups = read_groups_at_time(adata, cells, groupby, target_time, "`tl.perturb`")
    label_columns = read_transferred_columns(adata, [groupby] if return_paths else [])
    time_bounds = initial_states.time.max(), target_time
    times = build_time_grid(np.union1d(fit.time_range.times.clip(*time_bounds), time_bounds))
    values_per_path = fit.space.n_comps + len(groups.names) + gene_sets.shape[1]
    byte_count = 32.0 * n_paths * values_per_path * (len(times) if return_paths else 1)
    require_memory(f"{n_paths:,} paths", byte_count, "Reduce `n_paths`.")

    if skipped_genes:
        warnings.warn(
            f"The screen skips {len(skipped_genes):,} genes that `{fit.space.field_name}` doesn't represent: "
            f"{format_values(skipped_genes)}. The result lists them in `.attrs['skipped']`.",
            stacklevel=2,
        )

    initial_states = initial_states.allocate_paths(n_paths, generator)
    reference, seed = groups.build_reference(cells.x, target_time, device), int(generator.integers(2**63))
    experiment = PerturbationExperiment(
        fit.process, initial_states.x, initial_states.time, reference, throughout, seed, device
    )
    decoder = fit.decoder
    perturbations = [GenePerturbation.from_target(decoder, target) for target in targets]
    outcome, fit_error = experiment.compute_outcome(perturbations, n_jobs), None
    if refits := load_or_compute_refits(adata, fit, cells, options, "The standard errors and intervals", target_time):
        refit_references = [
            (process, groups.select_cells(training_mask).build_reference(cells.x, target_time, device))
            for process, training_mask in refits.members
        ]
        fit_error = ErrorEstimate(
            experiment.estimate_refit_variance(perturbations, refit_references, n_jobs), refits.dof
        )
    represented_genes = np.flatnonzero(decoder.modelled & (decoder.r2 >= min_r2))
    matched_targets = [select_matched_targets(target, decoder.mean, represented_genes, n_matched) for target in targets]

    table = _build_result_table(
        gene=[["+".join(gene_names[gene_set])] for gene_set in gene_sets],
        fate=groups.names,
        **outcome.build_columns(fit_error),
        matched_rank=rank_among_matched_targets(outcome.change, matched_targets, experiment, decoder, n_jobs),
        n_matched=[[len(matches)] for matches in matched_targets],
        r2=decoder.r2[gene_indices[gene_sets]].min(1, keepdims=True),
    )
    table.attrs = {"skipped": skipped_genes, "colors": get_stored_colors(adata, groupby)}
    logger.info(
        "Perturbed %s %s in model %r, and read obs[%r] at time %g, with %d paths and %d refits",
        format_values(gene_names),
        "separately" if screen else "jointly",
        fit.key,
        groupby,
        target_time,
        n_paths,
        0 if refits is None else len(refits.members),
    )
    if not return_paths:
        return table
    decoded_genes = pd.unique(np.concatenate([resolve_decoded_genes(adata, fit, None), gene_indices]))
    paths = experiment.simulate_paths(perturbations[0], times, "divide")
    simulation = build_simulation(fit, paths, times, pd.Categorical(initial_states.names), decoded_genes)
    if gene_symbols is not None:
        simulation.var[gene_symbols] = fit.get_gene_names(adata, decoded_genes, gene_symbols)
    transfer_nearest_labels(adata, cells, simulation, simulation.obsm[fit.space.basis], label_columns)
    return table, simulation


def _build_result_table(**columns: Any) -> pd.DataFrame:
    """Return a long-format table of `columns`, each of which broadcasts to shape (perturbations, fates)."""
    table = pd.DataFrame(dict(zip(columns, map(np.ravel, np.broadcast_arrays(*columns.values())), strict=True)))
    return table.assign(matched_rank=table["matched_rank"].astype("Int64").mask(table["n_matched"] == 0))


def _select_represented_genes(
    adata: AnnData, fit: Fit, genes: Any, gene_symbols: str | None, min_r2: float, *, screen: bool
) -> tuple[np.ndarray, list[str]]:
    """Return the decoder indices of the `genes` that the basis represents, and the names of the skipped genes.

    Only a screen with at least one represented gene skips the others. Otherwise they raise an error.
    """
    decoder, unknown_names = fit.decoder, []
    gene_names = fit.get_gene_names(adata, np.arange(len(decoder.names)), gene_symbols)
    if screen and genes is not True and not is_mask_argument(adata, genes, "var"):
        requested_names = pd.Index(to_list(genes)).astype(str).unique()
        if (is_known := requested_names.isin(pd.Index(gene_names).drop_duplicates(keep=False))).any():
            genes, unknown_names = requested_names[is_known], list(requested_names[~is_known])
    gene_indices = pd.unique(fit.resolve_genes(adata, genes, gene_symbols=gene_symbols))
    is_represented = decoder.modelled[gene_indices] & (decoder.r2[gene_indices] >= min_r2)
    unrepresented_names = list(gene_names[gene_indices[~is_represented]])
    if unrepresented_names and not (screen and is_represented.any()):
        raise ValueError(
            f"`{fit.space.field_name}` doesn't represent {len(unrepresented_names):,} of the `genes`: "
            f"{format_values(unrepresented_names)}. It wasn't built from them, or explains less than `min_r2` "
            f"({min_r2:g}) of their variance, so their effect can't be predicted. Omit them, or fit on a basis that "
            "represents them."
        )
    return gene_indices[is_represented], unknown_names + unrepresented_names


def _validate_level(level: ExpressionLevel) -> None:
    if isinstance(level, str):
        require_choice("level", level, ("off", "high"))
    else:
        require_number("level", level)
