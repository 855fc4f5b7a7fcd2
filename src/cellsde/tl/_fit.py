"""The AnnData input and output that is common to all `fit_*` functions."""

import logging
import warnings

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._adata.read.decoding import fit_gene_decoder
from cellsde._adata.read.fields import Mask, read_column
from cellsde._adata.read.fit_input import read_fit_input
from cellsde._adata.read.lineage import Lineage
from cellsde._adata.read.state_space import StateSpace
from cellsde._adata.results.velocities import compute_basis_velocity
from cellsde._adata.store.cells import CellIndex
from cellsde._adata.store.checksums import compute_input_checksums
from cellsde._adata.store.entries import save_fit, validate_model_key, validate_result_keys, validate_writable
from cellsde._adata.store.fit import Fit
from cellsde._adata.store.keys import ResultKeys
from cellsde._adata.store.schema import pack_model
from cellsde._checks import Seed, create_rng, require_choice, require_device
from cellsde._data.observations import Observations
from cellsde._docstrings import insert_docstring_sections
from cellsde._evaluation.goodness_of_fit import build_fit_warning, check_goodness_of_fit
from cellsde._models.fitting import FitResult, fit_process
from cellsde._models.settings import Settings

from ._logging import format_entries

logger = logging.getLogger(__name__)

add_fit_docs = insert_docstring_sections(
    parameters="""
    adata
        The time course.
    time_key
        The `.obs` column with each cell's time: numbers, timedeltas, or labels such as `D2`, `E8.5` or `12h`.
    basis
        The `.obsm` key to fit on, with or without its `X_`, or `"X"` for genes. By default, what `sc.pp.neighbors`
        used, else the PCA.
    n_comps
        Use only the first columns of the basis.
    layer
        The expression to fit on, or to decode into, instead of `.X`.
    mask_var
        The genes to fit on, or to count as modelled: a boolean array, or the name of a `.var` column.
    mask_obs
        The cells to fit on: a boolean array, or the name of an `.obs` column.
    sample_key
        The `.obs` column of replicates, which then have equal weight within each time.
    growth_key
        The `.obs` column of known growth rates per time unit, where ln 2 doubles a cell in one unit. They are kept, and
        only the residual growth is learned.
    learn_growth
        Whether the fit estimates how much of a change in proportions comes from division, death or sampling, and how
        much from cells that move. By default it does, unless `settings` say otherwise. `False` conserves cells, as both
        papers do.
    lineage_key, lineage
        A known lineage: an `.obs` column of groups, and a dict from a group to the groups that it can become next. A
        listed group can only stay or become its descendants, so `[]` marks a terminal one. Other groups and unlabelled
        cells are free. Fates, ancestors and transitions obey it, but simulated cells have no label and may violate it.
    clone_key
        The `.obs` column of lineage barcodes, missing where a cell has none. Clones that were observed at several times
        constrain the fit.
    key_added
        The key of the model in `.uns`, and the prefix of the keys of its results.
    device
        `"cpu"`, `"cuda"`, or `"auto"`, which trains on the CPU and uses a GPU for the velocities of many cells.
    rng
        The random seed.
    progress
        Whether to show a progress bar.
    copy
        Whether to fit on a copy of `adata` and return that.
    """,
    returns="""
    `None`, or the copy if `copy`. It gains these fields, and loses those derived from an earlier model under the key:

    `.uns[key_added]`
        The model. Load it with :func:`cellsde.get.model`.
    `.obsm["{key_added}_velocity_{basis}"]`
        Each cell's velocity in the fitted basis, per time unit.
    `.obs["{key_added}_growth"]`
        Each cell's birth rate minus death rate, per time unit. Without `growth_key` the rates are relative: the
        population keeps its size.
    """,
)


def fit_and_store_model(
    adata: AnnData,
    time_key: str,
    basis: str | None,
    settings: Settings,
    *,
    n_comps: int | None = None,
    layer: str | None = None,
    mask_var: Mask | None = None,
    mask_obs: Mask | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    learn_growth: bool | None = None,
    lineage_key: str | None = None,
    lineage: Lineage | None = None,
    clone_key: str | None = None,
    velocity_key: str | None = None,
    key_added: str,
    device: str = "auto",
    rng: Seed = 0,
    progress: bool = True,
    copy: bool = False,
) -> AnnData | None:
    """Fit a model, and write to `adata` only after every step that can fail. Return the copy if `copy`."""
    validate_model_key(adata, key_added)
    if not copy:
        validate_writable(adata)
    require_device(device)
    for name, flag in {"copy": copy, "progress": progress}.items():
        require_choice(name, flag, (False, True))
    generator = create_rng(rng)
    settings = settings if learn_growth is None else settings.from_argument(settings, learn_growth=learn_growth)
    space = StateSpace.from_arguments(adata, basis, n_comps=n_comps, layer=layer, mask_var=mask_var)
    keys = ResultKeys(key_added)
    output_growth_key, output_velocity_key = keys.get_key("growth"), keys.get_velocity_key(space.basis)
    if growth_key == output_growth_key:
        raise ValueError(f"The fit would overwrite its own `growth_key`, {growth_key!r}. Choose another `key_added`.")
    if velocity_key == output_velocity_key:
        raise ValueError(
            f"The fit would overwrite its own `velocity_key`, {velocity_key!r}. Choose another `key_added`."
        )
    if output_growth_key in (time_key, sample_key, lineage_key, clone_key):
        raise ValueError(f"The fit would overwrite its input `obs[{output_growth_key!r}]`. Choose another `key_added`.")
    validate_result_keys(adata, key_added, obs=[output_growth_key], obsm=[output_velocity_key])
    fit_input = read_fit_input(
        adata,
        time_key,
        space,
        mask_obs=mask_obs,
        sample_key=sample_key,
        growth_key=growth_key,
        velocity_key=velocity_key,
        lineage_key=lineage_key,
        lineage=lineage,
        clone_key=clone_key,
    )

    logger.info(
        "Fitting a %r model to %d cells at %d times of obs[%r], in %d dimensions of %s",
        settings.kind,
        len(fit_input.observations.x),
        len(fit_input.observations.times),
        time_key,
        space.n_comps,
        space.field_name,
    )
    fit_result = fit_process(fit_input.observations, settings, rng=generator, device=str(device), progress=progress)
    goodness_of_fit = check_goodness_of_fit(fit_result, settings, generator)
    decoder = fit_gene_decoder(adata, space, fit_input.x, fit_input.fit_mask, mask_var)
    cell_index = CellIndex.from_fit_input(adata, fit_input)
    entry = pack_model(
        fit_result,
        goodness_of_fit,
        settings,
        source=fit_input.source,
        space=space,
        cells=cell_index,
        decoder=decoder,
        input_checksums=compute_input_checksums(fit_input.observations),
    )
    fit = Fit(key_added, entry)
    cells = fit.match_cells(adata)
    velocity = compute_basis_velocity(fit, cells, str(device))
    growth = np.full(adata.n_obs, np.nan)
    rows = slice(None) if cells.has_coordinates.all() else cells.has_coordinates
    growth[rows] = fit.process.compute_growth_rate(cells.x[rows], cells.model_time[rows], device=str(device))
    if lineage_key is not None:
        labels = read_column(adata, lineage_key, "lineage_key")[fit_input.fit_mask]
        _warn_about_groups_without_ancestors(fit_result, fit_input.observations, labels)
    if goodness_of_fit["missed"].any():
        warnings.warn(build_fit_warning(goodness_of_fit, settings, autonomous=fit.time_range.autonomous), stacklevel=3)

    if copy:
        adata = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    save_fit(adata, fit, obsm={output_velocity_key: velocity}, obs={output_growth_key: growth})
    logger.info(
        "Model %r passes the goodness-of-fit check at %d of %d snapshots; wrote %s",
        key_added,
        np.count_nonzero(~goodness_of_fit["missed"]),
        len(goodness_of_fit),
        format_entries(uns=[key_added], obsm=[output_velocity_key], obs=[output_growth_key]),
    )
    return adata if copy else None


def _warn_about_groups_without_ancestors(fit_result: FitResult, observations: Observations, labels: pd.Series) -> None:
    """Warn about groups that `lineage` permits no ancestor in the previous snapshot."""
    group_names = labels.groupby(observations.group).first()
    findings = [
        f"{str(group_names[code])!r} at {time:g}"
        for time, group_codes, has_no_ancestor in zip(
            observations.times, fit_result.time_course.groups or (), fit_result.coupling.entered, strict=True
        )
        for code in np.unique(group_codes[has_no_ancestor])
    ]
    if findings:
        warnings.warn(
            f"`lineage` permits no ancestor in the previous snapshot for {', '.join(findings)}. These cells are "
            "assumed to have entered the samples from outside, so no earlier cell has their fate, and the "
            "goodness-of-fit check excludes them. If their ancestors were sampled, add these to `lineage`.",
            stacklevel=4,
        )
