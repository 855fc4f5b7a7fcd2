import anndata as ad
import numpy as np
import pandas as pd
import pytest

from cellsde._adata.read.lineage import read_clone_codes, read_lineage_groups, serialize_lineage
from tests.support import FIT_FUNCTIONS, assert_unchanged, fit_minimal_model


def make_labeled_adata(labels):
    return ad.AnnData(obs=pd.DataFrame({"label": labels}).rename(index=str)), np.ones(len(labels), bool)


def test_lineage_permits_descendants_and_leaves_unlisted_groups_unconstrained():
    adata, mask = make_labeled_adata(["stem", "neuron", "glia", "other", None])
    lineage = {"stem": ["unsampled", "glia"], "unsampled": ["neuron"], "neuron": []}
    codes, permitted = read_lineage_groups(adata, "label", lineage, mask)
    expected = [[1, 1, 1, 0, 1], [0, 1, 0, 0, 1], [1] * 5, [1] * 5, [1] * 5]
    np.testing.assert_array_equal(permitted[np.ix_(codes, codes)], expected)


def test_serialized_lineage_converts_numbers_and_scalars_to_string_lists():
    assert serialize_lineage("leiden", {0: 1, 2.0: ("3", 4), "a": "bc"}) == '{"0": ["1"], "2": ["3", "4"], "a": ["bc"]}'


@pytest.mark.parametrize("missing_label", [np.nan, None, "", "nan", "NA", -1])
def test_clone_codes_exclude_missing_and_single_time_barcodes(missing_label):
    adata, mask = make_labeled_adata([7, 7, 8, 8, missing_label, missing_label])
    codes = read_clone_codes(adata, "label", mask, np.array([0, 1, 0, 0, 0, 1]))
    np.testing.assert_array_equal(codes, [0, 0, -1, -1, -1, -1])


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"lineage": {"a": []}}, ValueError, "`lineage_key` is None"),
        ({"lineage_key": "type"}, ValueError, "`lineage` is None"),
        ({"lineage_key": "type", "lineage": ["a", "b"]}, TypeError, "must be a dict"),
        ({"lineage_key": "type", "lineage": {}}, ValueError, "is empty"),
        ({"lineage_key": "type", "lineage": {"a": ["B"]}}, KeyError, "doesn't have: 'B'.*'a', 'b'"),
        ({"lineage_key": "kind", "lineage": {"a": []}}, KeyError, "no column 'kind'"),
        ({"clone_key": "time"}, ValueError, "more than one time"),
        ({"learn_growth": "yes"}, (TypeError, ValueError), "`learn_growth`"),
        ({"growth_key": "m_growth", "key_added": "m"}, ValueError, "overwrite.*`growth_key`|`growth_key`.*overwrit"),
    ],
)
@pytest.mark.parametrize("kind", FIT_FUNCTIONS)
def test_fit_raises_on_invalid_lineage_or_growth_arguments(make_moving_gaussian, kind, options, error_type, message):
    adata = make_moving_gaussian(n=10)
    adata.obs["type"] = ["a", "b"] * 20
    with assert_unchanged(adata), pytest.raises(error_type, match=message):
        fit_minimal_model(adata, kind=kind, **options)
