"""Serialization of the refits that are stored beside a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from cellsde._adata.read.fields import load_into_memory
from cellsde._evaluation.resampling import Refit, RefitEnsemble

from .cells import MatchedCells
from .checksums import compute_checksum
from .fit import Fit
from .schema import FORMAT_VERSION, pack_process, unpack_process
from .type_tags import REFITS_TAG, has_type_tag


def validate_refits_key(adata: AnnData, fit: Fit) -> None:
    """Raise `ValueError` if the `.uns` key of the refits of `fit` contains anything but refits."""
    if fit.keys.refits in adata.uns and not has_type_tag(adata.uns[fit.keys.refits], REFITS_TAG):
        raise ValueError(f"`uns[{fit.keys.refits!r}]` contains something other than refits. Rename or delete it.")


def pack_refits(fit: Fit, cells: MatchedCells, refits: RefitEnsemble) -> dict[str, Any]:
    """Return the `.uns` entry of `refits`.

    Each training mask is stored as one bit per cell of the fit's index, so it stays valid if rows are reordered.
    """
    members = {}
    for refit_index, (process, training_mask) in enumerate(refits.members):
        indexed_mask = np.zeros(len(fit.cell_index.time), dtype=bool)
        indexed_mask[cells.index_rows[training_mask]] = True
        members[str(refit_index)] = pack_process(fit.kind, process) | {"seen": np.packbits(indexed_mask)}
    entry = {
        "mark": REFITS_TAG,
        "format_version": FORMAT_VERSION,
        "fit": fit.id,
        "n_replicates": refits.replicate_count,
        "members": members,
    }
    return entry | {"checksum": compute_checksum(entry)}


def load_refits(adata: AnnData, fit: Fit, cells: MatchedCells) -> RefitEnsemble | None:
    """Return the stored refits of `fit`, with training masks over the rows of `cells`, or `None` if it has none."""
    entry = load_into_memory(adata.uns.get(fit.keys.refits))
    if not isinstance(entry, Mapping) or not has_type_tag(entry, REFITS_TAG) or entry.get("fit") != fit.id:
        return None
    checksummed = {name: value for name, value in entry.items() if name != "checksum"}
    if entry.get("format_version") != FORMAT_VERSION or entry.get("checksum") != compute_checksum(checksummed):
        raise ValueError(
            f"`uns[{fit.keys.refits!r}]` is damaged, incomplete or from another version of cellsde. Run `tl.resample` "
            "again, or delete it."
        )
    from cellsde._numerics.devices import limit_threads

    members = []
    for refit_index in range(len(entry["members"])):
        member, training_mask = entry["members"][str(refit_index)], cells.is_fitted.copy()
        training_mask[cells.is_fitted] = np.unpackbits(member["seen"])[cells.index_rows[cells.is_fitted]]
        with limit_threads():
            members.append(Refit(unpack_process(member), training_mask))
    return RefitEnsemble(members, int(entry["n_replicates"]))
