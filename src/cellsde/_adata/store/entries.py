"""Loading, validating and replacing the models in `.uns`, and tracking the results derived from each."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from cellsde._adata.read.fields import load_into_memory, require_loaded_annotations
from cellsde._checks import format_values
from cellsde._models.registry import MODEL_REGISTRY

from .checksums import compute_checksum
from .fit import Fit
from .keys import ResultKeys, validate_storage_key
from .migrations import migrate_model_entry
from .outputs import has_output_record, is_recorded_output, remove_output_record
from .schema import FORMAT_VERSION
from .type_tags import MODEL_TAG, has_type_tag

#: The checksum of a model excludes itself, and `derived`, which changes after the fit.
UNCHECKSUMMED_KEYS = ("checksum", "derived")
#: The only function that writes a result of a model to a column of the user's choice.
ENTROPY_FUNCTION = "tl.commitment"


def list_model_keys(adata: AnnData) -> list[str]:
    """Return the sorted `.uns` keys of the stored models."""
    require_loaded_annotations(adata)
    return sorted(key for key, entry in adata.uns.items() if _is_model(entry))


def load_fit(adata: AnnData, key: str | None) -> Fit:
    """Return the model in `uns[key]`, or the only model if `key` is `None`, after verifying its checksum."""
    model_keys = list_model_keys(adata)
    if key is None and len(model_keys) > 1:
        raise ValueError(
            f"`adata` contains several models: {format_values(model_keys, limit=20)}. Select one with `key=`."
        )
    if key is None and not model_keys:
        raise KeyError(
            f"`.uns` contains no fitted model. {_describe_fragments(adata)}"
            "Run `tl.fit_fbsde` or `tl.fit_jump_diffusion` first."
        )
    key = model_keys[0] if key is None else key
    if key not in model_keys:
        raise KeyError(
            f"`key`: `.uns` contains no model {key!r}. {_describe_fragments(adata)}Fit it first, or choose from "
            f"{format_values(model_keys, limit=20)}."
        )
    entry = load_into_memory(adata.uns[key])
    version = entry.get("format_version")
    if isinstance(version, int | np.integer) and version > FORMAT_VERSION:
        raise ValueError(
            f"`uns[{key!r}]` has format version {version}, from a newer cellsde. This release reads up to version "
            f"{FORMAT_VERSION}. Upgrade cellsde, or fit again."
        )
    checksummed = {name: value for name, value in entry.items() if name not in UNCHECKSUMMED_KEYS}
    if not np.array_equal(entry.get("checksum"), compute_checksum(checksummed)):
        raise ValueError(
            f"`uns[{key!r}]` is damaged or incomplete: its content does not match its checksum. "
            "Restore it, or fit again."
        )
    return Fit(key, migrate_model_entry(entry))


def save_fit(adata: AnnData, fit: Fit, **results_by_slot: Mapping[str, Any]) -> None:
    """Store `fit` with its first results, and remove the previous model under its key with all derived results."""
    source = fit.source
    input_columns = (source.time_key, source.sample_key, source.growth_key, source.lineage_key, source.clone_key)
    input_paths = {f"obs/{key}" for key in input_columns if key is not None}
    input_paths |= {f"{slot}/{source.velocity_key}" for slot in ("obsm", "layers") if source.velocity_key is not None}
    remove_results(adata, _get_owned_paths(adata, fit.key) - input_paths)
    adata.uns[fit.key] = fit.entry
    write_results(adata, fit, **results_by_slot)


def write_results(adata: AnnData, fit: Fit, **results_by_slot: Mapping[str, Any]) -> None:
    """Write results of `fit`, as in `obsm={key: value}`, and record them for removal by the next fit under its key."""
    validate_writable(adata)
    paths = {f"{slot}/{key}" for slot, results in results_by_slot.items() for key in results}
    for slot, results in results_by_slot.items():
        for key, value in results.items():
            getattr(adata, slot)[key] = value
    _update_result_paths(adata, paths, fit.key)


def remove_results(adata: AnnData, paths: Iterable[str]) -> None:
    """Delete each `slot/key` in `paths` that exists, and remove it from the results of every model."""
    paths = set(paths)
    for slot, _, key in (path.partition("/") for path in paths):
        if key in getattr(adata, slot):
            del getattr(adata, slot)[key]
        if slot == "obs":
            remove_output_record(adata, key)
    _update_result_paths(adata, paths, None)


def get_result_paths(adata: AnnData, key: str) -> set[str]:
    """Return the `slot/key` of each recorded result of the model `key`, except columns that were overwritten since."""
    paths = set(_read_derived_paths(adata.uns.get(key, {})))
    column_keys = [path.removeprefix("obs/") for path in paths if path.startswith("obs/")]
    return paths - {
        f"obs/{column_key}"
        for column_key in column_keys
        if has_output_record(adata, column_key) and not is_recorded_output(adata, column_key, ENTROPY_FUNCTION)
    }


def validate_result_keys(adata: AnnData, key: str, **keys_by_slot: Iterable[str]) -> None:
    """Raise `ValueError` if one of `keys_by_slot`, as in `obs=[name]`, exists and is no result of the model `key`."""
    owned_paths = _get_owned_paths(adata, key)
    for slot, result_keys in keys_by_slot.items():
        for result_key in result_keys:
            if result_key in getattr(adata, slot) and f"{slot}/{result_key}" not in owned_paths:
                raise ValueError(
                    f"`{slot}[{result_key!r}]` already exists and is not a result of the model {key!r}, which would "
                    "overwrite it. Rename or delete that entry, or fit with another `key_added`."
                )


def validate_model_key(adata: AnnData, key: str) -> None:
    """Raise an error if `key` cannot be stored, or if `uns[key]` is neither a model nor a fragment of one."""
    validate_storage_key("key_added", key)
    require_loaded_annotations(adata)
    if key in adata.uns and not has_type_tag(adata.uns[key], MODEL_TAG):
        raise ValueError(
            f"`uns[{key!r}]` contains something other than a model, of type {type(adata.uns[key]).__name__}. "
            "Choose another `key_added`."
        )


def validate_writable(adata: AnnData) -> None:
    """Raise `ValueError` if `adata` is a view of a backed file, which cannot store results."""
    if adata.isbacked and adata.is_view:
        raise ValueError(
            "`adata` is a view of a backed file and cannot store results. Use `mask_obs`, or `.to_memory()`."
        )


def _get_owned_paths(adata: AnnData, key: str) -> set[str]:
    """Return the `slot/key` of each entry that the model `key` may overwrite, and that its next fit removes."""
    result_keys, paths = ResultKeys(key), get_result_paths(adata, key)
    if not _is_model(adata.uns.get(key)):
        if not _has_unrecorded_results(adata, key):
            return set()
        paths |= result_keys.get_default_result_paths(adata.obsm)
        if result_keys.get_key("outside") not in adata.obs:  # `tl.ingest` writes both, so the time alone is the user's.
            paths.discard(f"obs/{result_keys.get_key('time')}")
    # scVelo's results are not recorded. They derive from this model unless the velocity layer is the user's.
    if result_keys.get_velocity_key() not in adata.layers or f"layers/{result_keys.get_velocity_key()}" in paths:
        paths |= result_keys.get_scvelo_paths(adata.obsm)
    other_paths = {
        path
        for other_key in list_model_keys(adata)
        if other_key != key
        for path in _read_derived_paths(adata.uns[other_key])
    }
    return paths - (other_paths - get_result_paths(adata, key))


def _has_unrecorded_results(adata: AnnData, key: str) -> bool:
    """Return whether `adata` has the results of a model `key` without the model, as after `anndata.concat`.

    Every fit writes a growth rate and a velocity. Under a custom key, either one alone can be the user's.
    """
    result_keys = ResultKeys(key)
    has_growth = result_keys.get_key("growth") in adata.obs
    has_velocity = any(obsm_key.startswith(result_keys.get_velocity_key("")) for obsm_key in adata.obsm)
    is_fragment = has_type_tag(adata.uns.get(key), MODEL_TAG)
    return is_fragment or (has_growth or has_velocity if key in MODEL_REGISTRY else has_growth and has_velocity)


def _update_result_paths(adata: AnnData, paths: set[str], owner_key: str | None) -> None:
    """Add `paths` to the results of the model `owner_key`, and remove them from those of every other model."""
    for key in list_model_keys(adata):
        result_paths = set(_read_derived_paths(adata.uns[key])) - paths | (paths if key == owner_key else set())
        adata.uns[key] = {**adata.uns[key], "derived": json.dumps(sorted(result_paths))}


def _is_model(entry: Any) -> bool:
    """Return whether `entry` is a model and not a fragment.

    `anndata.concat` keeps the parts that are equal in two fits, and these never include `id` or `checksum`.
    """
    return has_type_tag(entry, MODEL_TAG) and ("id" in entry or "checksum" in entry)


def _describe_fragments(adata: AnnData) -> str:
    """Return a sentence for an error message that names the model fragments in `.uns`, or "" if there are none."""
    fragment_keys = [key for key, entry in adata.uns.items() if has_type_tag(entry, MODEL_TAG) and not _is_model(entry)]
    return (
        f"`anndata.concat` left only a fragment of the model {format_values(fragment_keys)}. " if fragment_keys else ""
    )


def _read_derived_paths(entry: Mapping[str, Any]) -> list[str]:
    return json.loads(entry.get("derived", "[]"))
