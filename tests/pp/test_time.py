from datetime import date

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cellsde as cs
from cellsde._adata.read.times import parse_time_argument, parse_time_column


def make_labeled_adata(labels):
    return ad.AnnData(obs=pd.DataFrame({"t": labels}).rename(index=str))


def make_ordered_categorical(*labels):
    return pd.Categorical(labels, labels, ordered=True)


def parse_labels(labels, *args, **options):
    adata = make_labeled_adata(labels)
    cs.pp.parse_time(adata, "t", *args, key_added="out", **options)
    return adata.obs["out"].tolist()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([7, 0, 2], [7, 0, 2]),
        (np.float32([0.1, 0.3]), [0.1, 0.3]),
        (pd.array([1, 4], dtype="Int64"), [1, 4]),
        (["10", " 2 ", "-1", "1e-1", ".5"], [10, 2, -1, 0.1, 0.5]),
        ([0, "2", 3.5], [0, 2, 3.5]),
        (["D10", "day 0", "DAY_2", "d2", "Day\u00a04", "7 days", "Day.9", "Ｄ３"], [10, 0, 2, 2, 4, 7, 9, 3]),
        (["E8.5", "E10", "e 9.25"], [8.5, 10, 9.25]),
        (["24hpf", "6 hpf"], [24, 6]),
        (["12hpf", "2dpf"], [0.5, 2]),
        (["week 3", "wk10", "W1"], [3, 10, 1]),
        (["0,5", "1,25", "2", "0,125"], [0.5, 1.25, 2, 0.125]),
        (["0", "12h", "2d", "1 week", "90min"], [0, 0.5, 2, 7, 0.0625]),
        (["Day 00-03", "Day 06–09", "d12-d15", "18 to 21 days"], [1.5, 7.5, 13.5, 19.5]),
        (["E8.5-E9.5", "E10"], [9, 10]),
        (["day-0", "day-2", "day-10"], [0, 2, 10]),
        (["day -2", "day 0", "day +3", "−1d"], [-2, 0, 3, -1]),
        (["0h", "6hpi", "24hpi"], [0, 6, 24]),
        (["0", "90m", "6h"], [0, 0.0625, 0.25]),
        (["T0", "t1", "T_4"], [0, 1, 4]),
        (pd.to_timedelta([0, 36], unit="h"), [0, 1.5]),
        (["0 days 00:00:00", "1 days 12:00:00", "2d6h"], [0, 1.5, 2.25]),
        (pd.to_datetime(["2024-03-01", "2024-02-28"]), [2, 0]),
        (pd.Categorical(["D7", "D2"], ["D2", "unused", "D7"], ordered=True), [7, 2]),
        (pd.Categorical(["D10", "D2"], ordered=True), [10, 2]),
        (make_ordered_categorical("1d", "2d", "6h", "12h"), [1, 2, 0.25, 0.5]),
        (make_ordered_categorical("day 10", "Day 2", "day 4"), [10, 2, 4]),
        (["9th week post-fertilization stage", "21st week post-fertilization stage"], [9, 21]),
        (["3-month-old stage", "18-month-old stage"], [3, 18]),
        (["1 somite", "4 somites"], [1, 4]),
        (["3m", "18m"], [3, 18]),
        (["Day-4", "Day0", "Day+1", "Day2"], [-4, 0, 1, 2]),
        (["Day−4", "Day−1"], [-4, -1]),
        (["00h", "06h", "12h", "1d"], [0, 0.25, 0.5, 1]),
        (["E40", "E62", "E75", "E110"], [40, 62, 75, 110]),
        (["H9_D0", "H9_D4"], [0, 4]),
        (["H9 day 0", "H9 day 14"], [0, 14]),
        (["10x_12h_rep1", "10x_2d_rep1"], [0.5, 2]),
        (["H9.D0", "H9.D4"], [0, 4]),
        (["H1_0h", "H1_12h"], [0, 12]),
        (["D0", "D02", "D2", "D14"], [0, 2, 2, 14]),
        (["3 days before", "minus 1d", "0"], [-3, -1, 0]),
        (["S1_E8.25", "S1_E8.5"], [8.25, 8.5]),
        (["YPD_0", "YPD_30"], [0, 30]),
        (["2021-03-02", "2021-02-26 12:00"], [3.5, 0]),
        (["2021-02-26T00:00:00Z", "2021-02-26T07:00:00+01:00"], [0, 0.25]),
        (["26.02.2021", "02.03.2021"], [0, 4]),
        (["2/26/21", "3/2/21"], [0, 4]),
        (["Feb 26th, 2021", "March 2, 2021"], [0, 4]),
        (["26-Feb-21", "02-Mar-21"], [0, 4]),
        ([20210226, 20210302], [0, 4]),
        ([date(2021, 2, 26), date(2021, 3, 2)], [0, 4]),
    ],
)
def test_label_formats_parse_to_expected_times(labels, expected):
    assert parse_labels(labels) == expected


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        (
            pd.Categorical(["early", "late", "late"], ordered=True),
            r"no number: 'early' \(1 cells?\), 'late' \(2 cells\)",
        ),
        (["E8.5", "mixed_gastrulation"], "no number: 'mixed_gastrulation'"),
        (["E8.5a", "E8.5b"], "don't determine their order"),
        (["E18.5", "P0"], "don't determine their order"),
        (["3dpf", "5dpi"], "don't determine their order"),
        (["3d", "3d_rm"], "don't determine their order"),
        (["12h", "1", "2"], "no unit"),
        (["D-1", "D0", "D1"], "minus"),
        (["1,000", "2"], "thousands"),
        (["D2_rep1", "D2_rep2"], "several numbers"),
        (["E8-5", "E9-5"], "several numbers"),
        (["1_0h", "1_5h"], "several numbers"),
        (["210226", "210302"], "ambiguous order"),
        (["D2_H1", "D2_H9"], "several numbers"),
        (["1d_6h", "1d_12h"], "several numbers"),
        (["4h", "7d", "6m"], r"minutes.*months.*'6m'"),
        (["4h", "24h", "1m"], r"minutes.*months.*'1m'"),
        (["0h", "05h", "1h"], r"decimal point: '05h' \(1 cells\)\."),
        (["E80", "E825", "E95"], "decimal point: 'E825'"),
        (["E9", "E95", "E10"], "decimal point: 'E95'"),
        ([f"E{day}" for day in range(1, 12)] + ["E8.5b"], r"order: 'E8.5b' \(1 cells\)\."),
        (["01/02/2021", "03/02/2021"], "ambiguous order"),
        (["2021-02-26", "2021-02-30"], "without a common valid format"),
        (["2021-02-26", "unknown"], r"no number: 'unknown' \(1 cells\)\."),
        (["D0-1", "D0-2"], "overlap"),
        ([True, False], "no number"),
    ],
)
def test_ambiguous_labels_raise_with_reason_and_fixes(labels, reason):
    with pytest.raises(ValueError, match=rf"obs\['t'\].*{reason}.*mask_obs.*parse_time"):
        parse_labels(labels)


@pytest.mark.parametrize("labels", [[0, np.nan, np.nan], ["D0", None, None], [0, np.inf, -np.inf]])
def test_missing_times_raise_with_cell_count(labels):
    with pytest.raises(ValueError, match="2 cells"):
        parse_labels(labels)


def test_mapping_or_mask_resolves_unparseable_labels():
    assert parse_labels(["E17.5", "E18.5", "P0"], {"P0": 19.5}) == [17.5, 18.5, 19.5]
    np.testing.assert_array_equal(
        parse_labels(["6h", "mixed", "2d"], mask_obs=[True, False, False]), [6, np.nan, np.nan]
    )


def test_mapping_matches_integer_keys_to_float_labels():
    assert parse_labels([0.0, 0.5, 1.0], {0: 10, 0.5: 20, 1: 30}) == [10, 20, 30]


@pytest.mark.parametrize(
    ("labels", "mapping"),
    [
        (["E18.5", "P0", "P7"], {"E18.5": 18.5, "P0": 19.5}),
        (["E18.5", "P0", "P7"], {"E18.5": 19}),
        (["E18.5", "P0"], {"P0": 0}),
        (["E12.5", "P21", "P56"], {"E12.5": 12.5}),
        (["12h", "24h", "2d"], {"2d": 2}),
        (["0h", "1h", "2d"], {"2d": 2}),
    ],
)
def test_partial_mapping_on_different_time_axis_raises(labels, mapping):
    with pytest.raises(ValueError, match="map all labels"):
        parse_labels(labels, mapping)


@pytest.mark.parametrize(
    ("labels", "mapping", "expected"),
    [
        (["E18.5", "P0", "P7"], {"E18.5": -1}, [-1, 0, 7]),
        (["E8", "E825", "E8.5b"], {"E825": 8.25, "E8.5b": 8.5}, [8, 8.25, 8.5]),
        (["0h", "05h", "1h"], {"05h": 0.5}, [0, 0.5, 1]),
        (["D-1", "D0", "D1"], {"D-1": -1}, [-1, 0, 1]),
        (["4h", "1d", "1m"], {"1m": 30}, [1 / 6, 1, 30]),
        (["early", "late"], {"early": 0, "late": 5, "unused label": 9}, [0, 5]),
        (make_ordered_categorical("D-7", "D-3"), {"D-7": -7, "D-3": -3}, [-7, -3]),
    ],
)
def test_mapping_only_unparseable_labels_is_sufficient(labels, mapping, expected):
    assert parse_labels(labels, mapping) == expected


def test_misspelled_mapping_key_raises():
    with pytest.raises(KeyError, match=r"'3 dpi'.*'3dpi'"):
        parse_labels(["uninjured", "1dpi", "3dpi"], {"uninjured": 0, "3 dpi": 3.5})


@pytest.mark.parametrize(
    ("labels", "mapping"),
    [
        (make_ordered_categorical("D-14", "D-7", "D-3"), None),
        (make_ordered_categorical(7, 2), None),
        (make_ordered_categorical("sham", "1dpi", "3dpi"), {"sham": 2}),
    ],
)
def test_times_that_contradict_category_order_raise(labels, mapping):
    with pytest.raises(ValueError, match=r"ordered with.*as_unordered"):
        parse_labels(labels, mapping)


def test_times_that_differ_by_rounding_merge():
    assert parse_labels([0.3, 0.1 + 0.2, 1]) == [0.3, 0.3, 1]
    assert parse_labels([8, float(np.float32(8.3)), 8.3]) == [8, 8.3, 8.3]
    assert parse_labels([0, 0.333333, 1 / 3]) == [0, 0.333333, 0.333333]


@pytest.mark.parametrize("times", [[0, 1e-4, 1000], [1.7e9, 1.7e9 + 60, 1.7e9 + 3600]])
def test_close_distinct_times_are_not_merged(times):
    assert parse_labels(times) == times


def read_time_unit(adata, key):
    return parse_time_column(adata, key, np.ones(adata.n_obs, bool)).unit


@pytest.mark.parametrize(
    ("unit", "names"),
    [
        ("days", ["day", "Days", "collection_day", "days_post_injury", "dpi", "DIV", "age (d)", "day_numeric"]),
        ("hours", ["time_hours", "timeHours", "hpf", "time_h"]),
        ("minutes", ["time_min", "minutes"]),
        (
            "",
            ["dpt_pseudotime", "dpt", "hiv_timepoint", "day_rank", "second_time", "min_time", "cell_div", "hpf_parsed"],
        ),
    ],
)
def test_unit_is_inferred_from_column_name(unit, names):
    adata = ad.AnnData(obs=pd.DataFrame(dict.fromkeys(names, (0, 1)), index=["a", "b"]))
    assert {name: read_time_unit(adata, name) for name in names} == dict.fromkeys(names, unit)


def test_label_unit_persists_through_parsing_binning_and_saving(tmp_path):
    adata = make_labeled_adata(["12hpf", "2dpf", "3dpf"])
    cs.pp.parse_time(adata, "t", key_added="hpf")
    cs.pp.bin_time(adata, "hpf", 2)
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad")[1:].copy()
    assert read_time_unit(adata, "hpf") == read_time_unit(adata, "hpf_binned") == "days"
    adata.obs["hpf"] *= 24
    assert read_time_unit(adata, "hpf") == "hours"


@pytest.mark.parametrize(
    ("names", "unit", "value", "expected"),
    [
        (["2021-02-26", "2021-03-02"], "days", date(2021, 2, 28), 2),
        (["H9_D0", "H9_D4"], "days", "H9_D2", 2),
        (["H9_D0", "H9_D4"], "days", "12h", 0.5),
        (["Day-4", "Day+1"], "days", "Day-1", -1),
        (["day-0", "day-4"], "days", "day-2", 2),
        (["E8.5", "E9.5"], "days", "E9", 9),
        (["", ""], "days", "D2", 2),
    ],
)
def test_time_argument_is_parsed_on_axis_of_snapshot_labels(names, unit, value, expected):
    assert parse_time_argument("time", value, unit, names).tolist() == [expected]


@given(
    st.lists(
        st.tuples(st.integers(0, 400), st.sampled_from(["D{}", "day {}", "DAY_{}", "{}d", " {} days"]), st.booleans()),
        min_size=1,
    )
)
def test_mixed_label_formats_round_trip(cells):
    labels = [template.format(format_number(quarters / 4, uses_comma)) for quarters, template, uses_comma in cells]
    assert parse_labels(labels) == [quarters / 4 for quarters, *_ in cells]


def format_number(value, uses_comma):
    return f"{value:g}".replace(".", "," if uses_comma else ".")


def test_bins_have_equal_size_and_mean_time():
    adata = make_labeled_adata([100, 0, 1, 2, 3, 50])
    cs.pp.bin_time(adata, "t", 3)
    assert adata.obs["t_binned"].tolist() == [75, 0.5, 0.5, 2.5, 2.5, 75]


def test_equal_times_are_in_same_bin():
    adata = make_labeled_adata([0, 0, 0, 0, 1, 2])
    cs.pp.bin_time(adata, "t", 3)
    assert adata.obs["t_binned"].tolist() == [0, 0, 0, 0, 1.5, 1.5]


def test_mapping_assigns_time_to_missing_labels():
    assert parse_labels(["D1", None], {np.nan: 0}) == [1, 0]


def test_list_as_mapping_raises_type_error():
    with pytest.raises(TypeError, match=r"`mapping` must be a dict.*not list"):
        parse_labels(["D0", "D1"], [0, 1])


@pytest.mark.parametrize(("value", "error_type"), [(True, TypeError), ([None], TypeError), ("late", ValueError)])
def test_invalid_time_argument_raises(value, error_type):
    with pytest.raises(error_type, match="`times` must contain times"):
        parse_time_argument("times", value, "days", ["D0", "D2"])


def test_written_column_is_logged(caplog):
    with caplog.at_level("INFO", "cellsde"):
        parse_labels(["6h", "6h", "12h"])
    assert caplog.messages == ["Wrote 2 distinct times to `.obs['out']` (unit: hours)."]
