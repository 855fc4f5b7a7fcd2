"""Selection of a stored model when `key` is `None` and the other arguments determine it."""

from collections.abc import Callable

from anndata import AnnData

from cellsde._adata.store.entries import list_model_keys, load_fit
from cellsde._adata.store.fit import Fit
from cellsde._models.jump.settings import JumpSettings

from .groups import has_probability_record


def load_fit_for_fates(adata: AnnData, key: str | None, fates_key: str | None) -> Fit:
    """Return the model `key`, or by default the model that computed the fates under `fates_key`."""
    if (
        key is None
        and list_model_keys(adata)
        and isinstance(fates_key, str)
        and has_probability_record(adata, fates_key)
    ):
        return _load_matching_fit(adata, lambda fit: fit.id == adata.uns[fates_key].get("fit"))
    return load_fit(adata, key)


def load_jump_fit(adata: AnnData, key: str | None) -> Fit:
    """Return the model `key`, or by default the only jump diffusion."""
    return _load_matching_fit(adata, lambda fit: fit.kind == JumpSettings.kind) if key is None else load_fit(adata, key)


def _load_matching_fit(adata: AnnData, predicate: Callable[[Fit], bool]) -> Fit:
    """Return the only model that satisfies `predicate`. If there is not exactly one, defer to `load_fit`."""
    matches = [fit for key in list_model_keys(adata) if predicate(fit := load_fit(adata, key))]
    return matches[0] if len(matches) == 1 else load_fit(adata, None)
