"""Readers for time columns, time arguments and mappings from labels to times."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, timedelta
from itertools import pairwise, product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from cellsde._checks import format_values, require_number

from .fields import load_into_memory, read_column, require_no_missing, to_list
from .time_labels import (
    EMBRYONIC_WORDS,
    POSTNATAL_WORDS,
    TimeLabelParseError,
    infer_unit_from_name,
    is_date_label,
    parse_label_on_axis,
    parse_time_label,
    parse_time_labels,
)

MAX_SNAPSHOT_COUNT = 200
#: The largest rounding error of a snapshot's time, as a fraction of the distance to the nearest other snapshot.
MAX_ROUNDING_FRACTION = 0.1
#: The `.uns` key under which `pp` records the units of the time columns that it writes.
TIME_UNITS_KEY = "cellsde_time_units"


class CellTimes(NamedTuple):
    """The time of each cell, and the time unit."""

    values: np.ndarray  #: Shape (cells,), with NaN for a cell without a time.
    unit: str  #: Empty if unknown.
    is_unit_explicit: bool = False  #: Whether `unit` comes from the labels, as opposed to the column name.

    def write_column(self, adata: AnnData, key: str) -> None:
        """Write `obs[key]`, and record its unit with its unique values, so that a later change can be detected."""
        adata.obs[key] = self.values
        records = {name: record for name, record in adata.uns.get(TIME_UNITS_KEY, {}).items() if name != key}
        if self.unit:
            records[key] = {"unit": self.unit, "stated": self.is_unit_explicit, "times": np.unique(self.values)}
        if records or TIME_UNITS_KEY in adata.uns:
            adata.uns[TIME_UNITS_KEY] = records


def parse_time_column(adata: AnnData, time_key: str, mask: np.ndarray) -> CellTimes:
    """Return the times of all cells. Raise `ValueError` unless each cell in `mask` has a finite time.

    A cell outside `mask` has NaN unless its label can be parsed on the same time axis.
    """
    column = read_column(adata, time_key, "time_key")
    codes, labels = _get_codes_and_labels(column)
    cell_counts = np.bincount(codes[mask & (codes >= 0)], minlength=len(labels))
    is_used = cell_counts > 0
    require_no_missing(codes[mask] < 0, f"obs[{time_key!r}]", "missing (NaN) times")
    try:
        label_times, unit = _parse_unique_labels(labels, is_used)
    except TimeLabelParseError as error:
        counts_by_label = dict(zip(map(str, labels), cell_counts, strict=True))
        examples = ", ".join(f"{label!r} ({counts_by_label[label]:,} cells)" for label in error.labels[:8])
        raise ValueError(
            f"`obs[{time_key!r}]` has labels that {error}: {examples}{', …' * (len(error.labels) > 8)}. Exclude them "
            f"with `mask_obs`, or set their times with `pp.parse_time(adata, {time_key!r}, mapping={{label: time}})`."
        ) from None
    times = np.append(_merge_close_times(label_times, is_used), np.nan)[codes]
    require_no_missing(~np.isfinite(times[mask]), f"obs[{time_key!r}]", "NaN or infinite times")
    require_category_order(column[mask], times[mask], time_key)
    if unit:
        return CellTimes(times, unit, is_unit_explicit=True)
    record = load_into_memory(adata.uns.get(TIME_UNITS_KEY, {}).get(time_key, {}))
    if _is_unit_record_current(label_times[is_used], record):
        return CellTimes(times, record["unit"], bool(record["stated"]))
    return CellTimes(times, infer_unit_from_name(time_key))


def read_snapshot_times(adata: AnnData, time_key: str, mask: np.ndarray) -> CellTimes:
    """Return the times of all cells. Raise `ValueError` unless the cells in `mask` form at least two snapshots."""
    times = parse_time_column(adata, time_key, mask)
    snapshot_times, cell_counts = np.unique(times.values[mask], return_counts=True)
    if len(snapshot_times) < 2:
        raise ValueError(
            f"`obs[{time_key!r}]` has {'only one time point' if len(snapshot_times) else 'no time point'} among the "
            f"{mask.sum():,} cells; expected at least two. Check `time_key` and `mask_obs`."
        )
    if len(snapshot_times) > MAX_SNAPSHOT_COUNT or np.median(cell_counts) < 3:
        raise ValueError(
            f"`obs[{time_key!r}]` has {len(snapshot_times):,} distinct times among {mask.sum():,} cells, like a "
            f"continuous pseudotime; expected at most {MAX_SNAPSHOT_COUNT} times, with a median of at least 3 cells. "
            "Group the cells with `pp.bin_time` first."
        )
    return times


def read_snapshot_labels(adata: AnnData, time_key: str, time: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the label of each snapshot of the cells in `mask`, with shape (snapshots,). A numeric label is empty."""
    codes, labels = _get_codes_and_labels(read_column(adata, time_key, "time_key"))
    table = pd.DataFrame({"time": time[mask], "code": codes[mask]}).drop_duplicates("code")
    texts = [
        text if is_date_label(text) or (labels.dtype.kind == "O" and re.search(r"[^\W\d]", text)) else ""
        for text in labels[table["code"]].astype(str)
    ]
    return table.assign(label=texts).groupby("time")["label"].max().to_numpy(object)


def require_category_order(column: pd.Series, times: np.ndarray, time_key: str) -> None:
    """Raise `ValueError` if `times` contradict the order of an ordered categorical that is not alphabetical."""
    if not (isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered):
        return
    category_times = pd.Series(times).groupby(column.cat.codes.to_numpy()).first()
    texts = [str(label) for label in column.cat.categories]
    if category_times.is_monotonic_increasing or _is_alphabetical(texts):
        return
    index = int(np.argmax(np.diff(category_times) < 0))
    (first_code, first_time), (second_code, second_time) = category_times.iloc[index : index + 2].items()
    raise ValueError(
        f"The categories of `obs[{time_key!r}]` are ordered with {texts[first_code]!r} before {texts[second_code]!r}, "
        f"but their times are parsed as {first_time:g} and {second_time:g}. Set the times of all labels with "
        f"`pp.parse_time(adata, {time_key!r}, mapping=...)`, or, if the order isn't chronological, remove it with "
        "`.cat.as_unordered()`."
    )


def parse_time_argument(parameter_name: str, value: Any, unit: str, snapshot_labels: Iterable[str]) -> np.ndarray:
    """Return one or several times in `unit`, with shape (times,), from numbers or labels like `snapshot_labels`."""
    axis_labels, times = [text for text in snapshot_labels if text], []
    expected = "numbers, or labels formatted like the time column" if axis_labels else "numbers, like the time column"
    for time in to_list(value.tolist() if isinstance(value, np.ndarray) and not value.ndim else value):
        if isinstance(time, timedelta | np.timedelta64):
            time = str(pd.Timedelta(time))
        elif isinstance(time, date | np.datetime64):
            time = str(pd.Timestamp(time))
        elif axis_labels and is_date_label(str(time)):
            time = str(time)
        message = f"`{parameter_name}` must contain times: {expected}, not {format_values([time])}."
        if isinstance(time, bool) or not isinstance(time, Real | str):
            raise TypeError(message)
        try:
            times.append(parse_label_on_axis(time, axis_labels, unit) if isinstance(time, str) else float(time))
        except TimeLabelParseError:
            raise ValueError(message) from None
    if not times:
        raise ValueError(f"`{parameter_name}` is empty. Pass at least one time.")
    return np.array(times)


def resolve_rounded_times(requested_times: np.ndarray, snapshot_times: np.ndarray) -> np.ndarray:
    """Return `requested_times` with each rounded snapshot time, such as 0.29 for 0.289318, replaced by the exact one.

    A snapshot time with at most four significant digits must be passed exactly.
    """
    gaps = np.diff(snapshot_times, prepend=-np.inf, append=np.inf)
    resolved_times = requested_times.copy()
    for time, gap in zip(snapshot_times.tolist(), np.minimum(gaps[:-1], gaps[1:]), strict=True):
        if not math.isclose(time, float(f"{time:.4g}")):
            is_rounded = np.isin(requested_times, [round(time, decimals) for decimals in range(16)])
            resolved_times[is_rounded & (abs(requested_times - time) <= MAX_ROUNDING_FRACTION * gap)] = time
    return resolved_times


def apply_time_mapping(column: pd.Series, time_key: str, mapping: Mapping[Any, float], mask: np.ndarray) -> np.ndarray:
    """Return the time that `mapping` assigns to each cell's label, or NaN, with shape (cells,)."""
    if not isinstance(mapping, Mapping | pd.Series):
        raise TypeError(f"`mapping` must be a dict from labels to times, not {type(mapping).__name__}.")
    for label, time in mapping.items():
        require_number(f"mapping[{label!r}]", time)
    times_by_label = {str(label).removesuffix(".0"): time for label, time in mapping.items()}
    texts = _format_labels(column)
    times = texts.map(times_by_label).to_numpy(np.float64, copy=True)
    labels = {
        *texts.unique(),
        *(_format_labels(column.cat.categories.to_series()) if column.dtype == "category" else []),
    }
    # If every label is mapped, an unused key cannot be a misspelled label.
    if (unused_keys := [key for key in times_by_label if key not in labels]) and np.isnan(times[mask]).any():
        raise KeyError(
            f"`mapping` has keys that are not labels of `obs[{time_key!r}]`: {format_values(unused_keys)}. Correct or "
            f"remove them. The unmapped labels are {format_values(texts[mask & np.isnan(times)].unique(), limit=20)}."
        )
    return times


def require_common_time_axis(
    column: pd.Series, times: np.ndarray, is_mapped: np.ndarray, unit: str, time_key: str
) -> None:
    """Raise `ValueError` if the mapped `times` and those that were parsed in `unit` differ in origin or unit.

    `column`, `times` and `is_mapped` have shape (cells,).
    """
    advice = "Labels that are not in `mapping` are parsed unchanged, so map all labels."
    table = pd.DataFrame({"time": times, "is_mapped": is_mapped}).groupby(column.astype(str).to_numpy()).first()
    unmapped_labels = list(table.index[~table["is_mapped"]])
    parsed = {}
    for text in table.index:
        with suppress(TimeLabelParseError):
            parsed[text] = parse_time_label(text)

    parsed_times = pd.Series(_parse_labels_on_axis(list(table.index), unmapped_labels, unit), table.index)
    parsed_times = parsed_times.dropna().sort_values()
    embryonic_labels, postnatal_labels = (
        [text for text in parsed if parsed[text].words == words] for words in (EMBRYONIC_WORDS, POSTNATAL_WORDS)
    )
    for first, second in (*pairwise(parsed_times.index), *product(embryonic_labels, postnatal_labels)):
        first_time, second_time = table["time"][first], table["time"][second]
        is_tied = first in parsed_times and second in parsed_times and parsed_times[first] == parsed_times[second]
        if second_time < first_time and not is_tied:
            raise ValueError(
                f"With this `mapping`, {second!r} in `obs[{time_key!r}]` would be at {second_time:g}, before "
                f"{first!r} at {first_time:g}. {advice}"
            )

    unmapped_words = {word for text in unmapped_labels if text in parsed for word in parsed[text].words}
    for text, label in parsed.items():
        has_other_origin = unmapped_words and label.words and unmapped_words.isdisjoint(label.words)
        has_other_unit = unit and label.unit not in {unit, ""}
        keeps_number = text not in unmapped_labels and table["time"][text] == label.start != 0
        if keeps_number and (has_other_origin or has_other_unit):
            raise ValueError(
                f"With this `mapping`, {text!r} in `obs[{time_key!r}]` keeps its number, but {unmapped_labels[0]!r} "
                f"has another time origin or unit. {advice}"
            )


def _format_labels(column: pd.Series) -> pd.Series:
    """Return the labels as strings, which are the same for 2 and 2.0. A missing label is "nan", so it can be mapped."""
    return column.astype(str).fillna("nan").str.removesuffix(".0")


def _get_codes_and_labels(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Return each cell's index into the unique labels, or −1 for a missing label, and the unique labels."""
    # `pd.Index` does not support float16.
    codes, labels = pd.factorize(column.astype(np.float32) if column.dtype == np.float16 else column)
    return codes, pd.Index(np.asarray(labels)).infer_objects()


def _parse_labels_on_axis(texts: list[str], axis_labels: list[str], unit: str) -> np.ndarray:
    """Return the time of each of `texts` on the time axis of `axis_labels`, or NaN if its format is incompatible."""
    times = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        with suppress(TimeLabelParseError):
            times[index] = parse_label_on_axis(text, axis_labels, unit, strict=True)
    return times


def _parse_unique_labels(labels: pd.Index, is_used: np.ndarray) -> tuple[np.ndarray, str]:
    """Return the time of each label, and the unit. The labels in `is_used` define the time axis."""
    if labels.dtype.kind == "M":
        labels = labels - labels[is_used].min()
    if labels.dtype.kind == "m":
        return np.asarray(labels / pd.Timedelta(days=1)), "days"
    if labels.dtype.kind in "iuf" and not all(is_date_label(str(number)) for number in labels[is_used]):
        # Conversion through a string turns the float32 0.1 into the float64 0.1.
        is_discrete_float32 = labels.dtype == np.float32 and len(labels) <= MAX_SNAPSHOT_COUNT
        return (labels.to_numpy().astype(str) if is_discrete_float32 else labels.to_numpy()).astype(np.float64), ""
    texts = np.array([str(label) for label in labels], dtype=object)
    times = np.full(len(texts), np.nan)
    times[is_used], unit = parse_time_labels(list(texts[is_used]))
    if len(texts) <= MAX_SNAPSHOT_COUNT:
        times[~is_used] = _parse_labels_on_axis(list(texts[~is_used]), list(texts[is_used]), unit)
    return times, unit


def _merge_close_times(times: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Return `times` with values that differ only by rounding replaced by the one with the shortest `repr`.

    An example is 8.3 in single and in double precision. Continuous times are not merged.
    """
    is_finite = np.isfinite(times)
    sorted_times = np.unique(times[is_finite])
    if not (is_finite & is_used).any() or len(sorted_times) > 2 * MAX_SNAPSHOT_COUNT:
        return times
    duration = np.ptp(times[is_finite & is_used])
    tolerances = np.minimum(1e-5 * abs(sorted_times), 1e-4 * duration) + 1e-13 * abs(sorted_times)
    group_codes = np.cumsum(np.diff(sorted_times, prepend=-np.inf) > tolerances)
    groups = pd.Series(sorted_times).groupby(group_codes)
    representatives = groups.transform(lambda group: min(group, key=lambda time: len(repr(time)))).to_numpy()
    merged_times = times.copy()
    merged_times[is_finite] = representatives[np.searchsorted(sorted_times, times[is_finite])]
    return merged_times


def _is_alphabetical(texts: list[str]) -> bool:
    """Return whether `texts` are in the order in which Python, R or anndata sorts strings."""
    sort_keys = (
        str,
        str.lower,
        lambda text: re.sub(r"[\W_]", "", text.lower()),
        lambda text: re.sub(r"\d+", lambda digits: digits[0].zfill(20), text),
    )
    return any(texts == sorted(texts, key=key) for key in sort_keys)


def _is_unit_record_current(times: np.ndarray, record: Mapping[str, Any]) -> bool:
    """Return whether all `times` are, in single precision, among those that `CellTimes.write_column` recorded."""
    return (
        "times" in record and "unit" in record and np.isin(np.float32(times), np.float32(record["times"])).all().item()
    )
