"""Parsing of time labels, such as `D2`, `E8.5`, `24hpf`, `0,5`, `Day 00-03`, `12th week`, `H9_D4` and `2021-02-26`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import pandas as pd

DAYS_PER_UNIT = {
    "seconds": 1 / 86400,
    "minutes": 1 / 1440,
    "hours": 1 / 24,
    "days": 1,
    "weeks": 7,
    "months": 30.4375,
    "years": 365.25,
}
#: The captured suffix is the time origin, as in `hpf` (post fertilization) and `DIV` (in vitro).
_UNIT_PATTERNS = {
    "seconds": "s|secs?|seconds?",
    "minutes": "mins?|minutes?",
    "hours": "(?:h|hrs?|hours?)(p[a-z])?",
    "days": "(?:d|days?)(p[a-z]|iv)?",
    "weeks": "(?:w|wks?|weeks?)(p[a-z])?",
    "months": "mos?|months?",
    "years": "y|yrs?|years?",
}
_UNIT_SUFFIX_PATTERN = "|".join(_UNIT_PATTERNS.values())
#: A single `h` or `s` before a number is not a unit: `H9` is a cell line, and `S2` a sample.
_UNIT_PREFIX_PATTERN = rf"(?![hs](?![a-z]))(?:{_UNIT_SUFFIX_PATTERN})"
#: In a column name, the unit is the last word, or is followed by the time origin or by the column's type.
_COLUMN_UNIT_REGEX = re.compile(
    r"(?:^| )(hours?|hrs?|days?|weeks?|wks?|months?|years?|minutes?|seconds|[hdw]p[fica]|(?<= )(?:[hd]|secs?)"
    r"|(?:^|(?<=time ))(?:mins?|div))(?: (?:post|after|since|from|in|of|num|numeric|number|int|float)\b.*)?$"
)

_DATE_PART_PATTERN = r"(\d{1,4}|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_DATE_REGEX = re.compile(r"[\s/.,_-]+".join([_DATE_PART_PATTERN] * 3) + r"(?:[\st]+(\d\d?:\d\d.*))?")
_COMPACT_DATE_REGEX = re.compile(r"((?:19|20)?\d\d)(0[1-9]|1[0-2])([0-3]\d)()(?:\.0)?")
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y"),
    *("%y %m %d", "%d %m %y", "%m %d %y"),
    *("%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"),
)

_NUMBER_PATTERN = r"(\d+(?:[.,]\d+)?|(?<![^\W_])\.\d+)"
_FLOAT_REGEX = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_DURATION_REGEX = re.compile(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?|\d+ ?d ?\d+ ?h|\d+ ?h ?\d+ ?min")
#: A number with a unit or a time prefix, inside a label that may contain other numbers.
_TIME_TOKEN_REGEX = re.compile(
    rf"(?<![a-z\d])(?:(?<![.,]){_NUMBER_PATTERN} ?(?:{_UNIT_SUFFIX_PATTERN})"
    rf"|(?:{_UNIT_PREFIX_PATTERN}|e|t)[ _]?[+−-]?{_NUMBER_PATTERN})(?![a-z\d])"
)
#: Two numbers whose separator may represent a decimal point, as in `E8-5` and `0_5h`.
_AMBIGUOUS_SEPARATOR_REGEX = re.compile(r"(?<![a-z\d])\d+[_-]\d|\d[_-]\d+(?![a-z\d])")
_NEGATION_WORDS = {"minus", "before"}
#: `TimeLabel.words` of embryonic days, such as `E8.5`, and of postnatal days, such as `P7`.
EMBRYONIC_WORDS, POSTNATAL_WORDS = ("e",), ("p",)


class TimeLabelParseError(ValueError):
    """Raised for `labels` that cannot be parsed. `reason` completes the phrase "labels that ..."."""

    def __init__(self, labels: list[str], reason: str) -> None:
        super().__init__(reason)
        self.labels = labels


class TimeLabel(NamedTuple):
    """The components of one time label."""

    start: float
    end: float  #: Greater than `start` for a range, and equal to it otherwise.
    unit: str = ""
    words: tuple[str, ...] = ()  #: The words that are neither a number nor a unit.
    sign: str = ""  #: A plus, or a hyphen that may be a minus sign, as in `day-2`.
    digits: str = ""  #: The text of the first number.

    def get_midpoint(self, unit: str) -> float:
        """Return the mean of `start` and `end`, converted to `unit`."""
        midpoint = (self.start + self.end) / 2
        return midpoint if self.unit in {unit, ""} else midpoint * DAYS_PER_UNIT[self.unit] / DAYS_PER_UNIT[unit]


def infer_unit_from_name(column_name: str) -> str:
    """Return the unit in a column name such as `day`, `timeHours` or `days_post_injury`, or an empty string."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name).lower())
    match = _COLUMN_UNIT_REGEX.search(" ".join(words))
    return _split_unit_prefix(match[1])[0] if match and not any(word.startswith("pseudo") for word in words) else ""


def is_date_label(label: str) -> bool:
    """Return whether `label` is formatted like a date: `2021-02-26`, `26.02.2021`, `Feb 26, 2021` or `20210226`."""
    return _match_date(label) is not None


def parse_time_label(label: str) -> TimeLabel:
    """Return the components of one label that is not a date. Raise `TimeLabelParseError` if it is ambiguous."""
    text = re.sub(r"(?<=\d)(st|nd|rd|th)(?![a-z])", "", _normalize_text(label))
    text = re.sub(r"(?<=\d)−", "-", text).replace("−", " -").strip()
    if _FLOAT_REGEX.fullmatch(text):
        return TimeLabel(float(text), float(text), digits=text)
    if _DURATION_REGEX.fullmatch(text):
        days = pd.Timedelta(re.sub(r"(?<=\d) ?d(?=[ \d])", "D", text)) / pd.Timedelta(days=1)
        return TimeLabel(days, days, "days")
    parts = re.split(_NUMBER_PATTERN, text)
    separators, numbers = parts[::2], parts[1::2]
    prefix, suffix = separators[0], separators[-1]
    if not numbers:
        raise TimeLabelParseError([label], "contain no number")
    if any(re.fullmatch(r"[1-9]\d{0,2},\d{3}", number) for number in numbers):
        raise TimeLabelParseError([label], "have a comma that may mark decimals or thousands")
    values = [float(number.replace(",", ".")) for number in numbers]
    affixes = set(re.findall(r"[^\W\d_]+|[<>≤≥]", f"{prefix} {suffix}"))
    if re.search(r"(^|[\s_(=])-$", prefix) or (len(values) == 1 and affixes & _NEGATION_WORDS):
        values[0], affixes = -values[0], affixes - _NEGATION_WORDS
    if len(values) > 1:
        match = re.fullmatch(r"\s*([a-z]*?)[\s_]*(?:-|to|~)[\s_]*([a-z]*)\s*", separators[1])
        if len(values) > 2 or not match or not set(match.groups()) <= affixes | {""} or values[0] >= values[1]:
            raise TimeLabelParseError([label], "contain several numbers that aren't a range")
    units, words = set(), set()
    for affix in affixes:
        # `S2` is a stage, and `2s` a time.
        unit, word = ("", affix) if affix == "s" and affix not in suffix else _split_unit_prefix(affix)
        units.add(unit)
        words.add(word.removesuffix("s") if len(word) > 3 else word)
    units.discard("")
    if len(units) > 1:
        raise TimeLabelParseError([label], "contain several units")
    sign = prefix[-1] if re.search(r"[a-z]-$|\+$", prefix) else ""
    return TimeLabel(values[0], values[-1], "".join(units), tuple(sorted(words - {""})), sign, numbers[0])


def parse_time_labels(labels: list[str]) -> tuple[list[float], str]:
    """Return the time of each label on one axis, and the unit: their common unit, or days if they have several."""
    if labels and all(map(is_date_label, labels)):
        return _parse_dates(labels), "days"
    try:
        parsed = _parse_each_label({label: label for label in labels})
    except TimeLabelParseError:
        if (tokens := _extract_time_tokens(labels)) is None:
            raise
        parsed = _parse_each_label(tokens)
    parsed = _resolve_minute_units(_resolve_signs(parsed))
    units = {label.unit for label in parsed.values()} - {""}
    unit = "days" if len(units) > 1 else "".join(units)
    _require_consistent_format(parsed, unit)
    _require_decimal_points(parsed)
    _require_disjoint_ranges(parsed)
    is_embryonic = {label.words for label in parsed.values()} == {EMBRYONIC_WORDS}
    return [parsed[label].get_midpoint(unit) for label in labels], unit or ("days" if is_embryonic else "")


def parse_label_on_axis(text: str, axis_labels: list[str], unit: str, *, strict: bool = False) -> float:
    """Return the time of the label `text` in `unit`, on the time axis that `axis_labels` define.

    Unless `strict`, a number with or without a unit is accepted regardless of the format of `axis_labels`.
    """
    if not strict and not is_date_label(text):
        with suppress(TimeLabelParseError):
            label = parse_time_label(text)
            if not label.words and label.sign != "-" and (unit or not label.unit):
                return label.get_midpoint(unit)
    # The label "1" represents a numeric time column, which has no labels.
    (*axis_times, time), common_unit = parse_time_labels([*(axis_labels or ["1"]), text])
    if is_date_label(text):
        return time - min(axis_times)
    return TimeLabel(time, time, common_unit if unit else "").get_midpoint(unit)


def _normalize_text(label: str) -> str:
    """Return `label` in NFKC form and lower case, with ASCII hyphens for dashes."""
    return re.sub("[‐-―]", "-", unicodedata.normalize("NFKC", label)).strip().lower()


def _split_unit_prefix(word: str) -> tuple[str, str]:
    """Return the unit with which `word` starts, or an empty string, and the remainder of `word`."""
    for unit, pattern in _UNIT_PATTERNS.items():
        if match := re.fullmatch(pattern, word):
            return unit, "".join(match.groups(""))
    return "", word


def _match_date(label: str) -> re.Match[str] | None:
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", label.strip().lower())
    return _DATE_REGEX.fullmatch(text) or _COMPACT_DATE_REGEX.fullmatch(text)


def _parse_dates(labels: list[str]) -> list[float]:
    """Return the days since the earliest date. All formats that parse every label must agree on the result."""
    matches = [match for label in labels if (match := _match_date(label))]
    texts = [" ".join(part[:3] if part.isalpha() else part for part in match.group(1, 2, 3)) for match in matches]
    clock_texts = [f"1970-01-01 {(match[4] or '0:00').upper()}" for match in matches]
    times_of_day = pd.to_datetime(clock_texts, format="mixed", errors="coerce", utc=True) - pd.Timestamp(0, tz="UTC")
    candidates = [pd.to_datetime(texts, format=pattern, errors="coerce") + times_of_day for pattern in _DATE_FORMATS]
    results = {tuple((dates - dates.min()) / pd.Timedelta(days=1)) for dates in candidates if not dates.hasnans}
    if len(results) != 1:
        reason = "with an ambiguous order of day, month and year" if results else "without a common valid format"
        raise TimeLabelParseError(labels, f"are dates {reason} (expected the format 2021-02-26)")
    return list(results.pop())


def _parse_each_label(texts_by_label: Mapping[str, str]) -> dict[str, TimeLabel]:
    """Return the components of each label's text. Raise one `TimeLabelParseError` for all labels that fail."""
    parsed, reasons = {}, {}
    for label, text in texts_by_label.items():
        try:
            parsed[label] = parse_time_label(text)
        except TimeLabelParseError as error:
            reasons[label] = str(error)
    if reasons:
        invalid_labels = [label for label in reasons if not is_date_label(label)] or list(reasons)
        unique_reasons = dict.fromkeys(reasons[label] for label in invalid_labels)
        raise TimeLabelParseError(invalid_labels, " or ".join(unique_reasons))
    return parsed


def _extract_time_tokens(labels: list[str]) -> dict[str, str] | None:
    """Return the time token of each label if the labels differ only in it, as `H9_D0` and `H9_D4` do, else `None`."""
    texts = {label: _normalize_text(label) for label in labels}
    matches = {label: list(_TIME_TOKEN_REGEX.finditer(text)) for label, text in texts.items()}
    if any(len(matches[label]) != 1 or _AMBIGUOUS_SEPARATOR_REGEX.search(text) for label, text in texts.items()):
        return None
    remainders = {_TIME_TOKEN_REGEX.sub("", text) for text in texts.values()}
    return {label: match[0] for label, (match,) in matches.items()} if len(remainders) == 1 else None


def _resolve_signs(parsed: dict[str, TimeLabel]) -> dict[str, TimeLabel]:
    """Return `parsed` with hyphens as minus signs if a label has a plus, and as separators if all labels have one."""
    signs = {label.sign for label in parsed.values()}
    hyphenated = {text: label for text, label in parsed.items() if label.sign == "-" and label.end != 0}
    if "+" in signs and all(label.start == label.end for label in hyphenated.values()):
        return parsed | {text: label._replace(start=-label.start, end=-label.end) for text, label in hyphenated.items()}
    if hyphenated and signs != {"-"}:
        raise TimeLabelParseError(list(hyphenated), "have a hyphen that may be a minus sign")
    return parsed


def _resolve_minute_units(parsed: dict[str, TimeLabel]) -> dict[str, TimeLabel]:
    """Return `parsed` with `m` as minutes if all other units are hours or shorter.

    If the only other unit is hours, a value below `5m` may mean months, and raises `TimeLabelParseError`.
    """
    units = {label.unit for label in parsed.values() if label.end != 0} - {""}
    ambiguous = {text: label for text, label in parsed.items() if label.words == ("m",) and not label.unit}
    if not (units and ambiguous):
        return parsed
    may_be_months = units == {"hours"} and any(0 < label.end < 5 for label in ambiguous.values())
    if may_be_months or max(DAYS_PER_UNIT[unit] for unit in units) >= 1:
        raise TimeLabelParseError(list(ambiguous), "have an `m` that may mean minutes (`min`) or months (`mo`)")
    return parsed | {text: label._replace(unit="minutes", words=()) for text, label in ambiguous.items()}


def _require_consistent_format(parsed: Mapping[str, TimeLabel], unit: str) -> None:
    """Raise `TimeLabelParseError` if the labels differ in their words, or if only some have a unit."""
    # A zero without words is the origin of any time axis.
    words = {text: label.words for text, label in parsed.items() if label.words or label.end != 0 or not unit}
    if len(counts := Counter(words.values())) > 1:
        most_common_words = counts.most_common(1)[0][0]
        example = next(text for text in words if words[text] == most_common_words)
        raise TimeLabelParseError(
            [text for text in words if words[text] != most_common_words],
            f"differ from {example!r} in more than a number and a unit, so their numbers don't determine their order",
        )
    if unit and (unitless_labels := [text for text, label in parsed.items() if not label.unit and label.end != 0]):
        raise TimeLabelParseError(unitless_labels, "have no unit, while others do")


def _require_decimal_points(parsed: Mapping[str, TimeLabel]) -> None:
    """Raise `TimeLabelParseError` if a file name may have dropped a decimal point: `05h` with `1h`, `E825`, `E105`."""
    integers = {text: label for text, label in parsed.items() if label.digits.isdigit()}
    unpadded_units = {label.unit for text, label in integers.items() if len(label.digits) == 1 and text != "0"}
    invalid_labels = [
        text for text, label in integers.items() if re.match(r"0\d*5$", label.digits) and label.unit in unpadded_units
    ]
    late_days = {
        text: label.start for text, label in integers.items() if label.words == EMBRYONIC_WORDS and label.start > 25
    }
    if all(day % 5 == 0 for day in late_days.values()):
        invalid_labels += [text for text, day in late_days.items() if day % 10]
    if invalid_labels:
        raise TimeLabelParseError(invalid_labels, "may have lost a decimal point")


def _require_disjoint_ranges(parsed: Mapping[str, TimeLabel]) -> None:
    """Raise `TimeLabelParseError` if two different ranges with the same unit overlap."""
    ranges = sorted((label[:3], text) for text, label in parsed.items() if label.end > label.start)
    for (first_range, first_text), (second_range, second_text) in pairwise(ranges):
        (_, first_end, first_unit), (second_start, _, second_unit) = first_range, second_range
        if first_range != second_range and first_unit == second_unit and second_start < first_end:
            raise TimeLabelParseError(
                [first_text, second_text], "are ranges that overlap, or times with a replicate number"
            )
