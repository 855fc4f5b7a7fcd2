"""Validation of the result tables that plots take."""

from typing import Any

import pandas as pd

from cellsde._checks import format_values


def validate_result_table(
    parameter: str, table: Any, required_columns: set[str], source_call: str, *, allow_empty: bool = False
) -> None:
    """Raise `TypeError` unless `table` is a DataFrame, and `ValueError` if it lacks rows or `required_columns`."""
    expected = f"`{parameter}` must be a result of {source_call}, or some of its rows"
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{expected}. Expected a DataFrame, not {type(table).__name__}.")
    if missing_columns := required_columns - set(table):
        raise ValueError(f"{expected}, but it lacks the columns {format_values(sorted(missing_columns))}.")
    if table.empty and not allow_empty:
        raise ValueError(f"{expected}, but it has no rows.")
