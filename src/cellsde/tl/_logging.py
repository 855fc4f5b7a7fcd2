"""Formatting of AnnData entries for log lines."""

from collections.abc import Iterable


def format_entries(**keys_by_slot: Iterable[str]) -> str:
    """Return a list such as `uns['a'], obs['b']` for the arguments `uns=["a"], obs=["b"]`."""
    return ", ".join(f"{slot}[{key!r}]" for slot, keys in keys_by_slot.items() for key in keys)
