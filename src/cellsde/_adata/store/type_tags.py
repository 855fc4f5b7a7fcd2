"""The type tags, stored as `mark`, that identify cellsde's entries of `.uns`."""

from collections.abc import Mapping
from typing import Any

from .migrations import infer_type_tag

MODEL_TAG, PROBABILITIES_TAG, SIMULATION_TAG = "cellsde model", "cellsde probabilities", "cellsde simulation"
REFITS_TAG = "cellsde refits"


def has_type_tag(entry: Any, type_tag: str) -> bool:
    """Return whether `entry` has `type_tag`, or is the equivalent entry of format 1, which had no tags."""
    if not isinstance(entry, Mapping):
        return False
    return str(entry.get("mark")) == type_tag or infer_type_tag(entry) == type_tag
