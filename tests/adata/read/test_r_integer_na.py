"""R's `NA_integer_` is a missing value in every column that is read."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._adata.read.conditions import ConditionIndex
from cellsde._adata.read.fields import read_column, read_obsm
from cellsde._adata.read.lineage import read_clone_codes, read_lineage_groups
from tests.support import fit_minimal_model

R_INTEGER_NA = np.iinfo(np.int32).min
CONVERSIONS = {
    "int32": lambda column: column,
    "nullable": lambda column: column.astype("Int64"),
    "float32": lambda column: column.astype(np.float32),
    "float64": lambda column: column.astype(np.float64),
    "object": lambda column: column.astype(object),
    "string": lambda column: column.astype(str),
    "float string": lambda column: column.astype(float).astype(str),
    "integer category": lambda column: column.astype("category"),
    "string category": lambda column: column.astype(str).astype("category"),
}


@pytest.fixture(params=CONVERSIONS)
def make_column(request):
    return lambda values: CONVERSIONS[request.param](pd.Series(values, dtype=np.int32)).array


def make_adata(column):
    return ad.AnnData(obs=pd.DataFrame({"value": column}).rename(index=str))


def test_column_has_missing_values_and_adata_is_unchanged(make_column):
    adata = make_adata(make_column([1, R_INTEGER_NA, 2]))
    column = read_column(adata, "value", "groupby")
    assert column.isna().tolist() == [False, True, False]
    assert list(pd.Categorical(column).categories.map(str)) == list(map(str, adata.obs["value"].iloc[[0, 2]]))
    assert adata.obs["value"].notna().all()


def test_na_is_not_a_clone(make_column):
    adata = make_adata(make_column([7, 7, R_INTEGER_NA, R_INTEGER_NA]))
    assert read_clone_codes(adata, "value", np.ones(4, bool), np.array([0, 1, 0, 1])).tolist() == [0, 0, -1, -1]


def test_na_is_not_a_lineage_group(make_column):
    adata = make_adata(make_column([1, 2, R_INTEGER_NA]))
    lineage = {"1.0" if adata.obs["value"].iloc[0] == "1.0" else "1": []}
    assert read_lineage_groups(adata, "value", lineage, np.ones(3, bool))[0].tolist() == [0, 1, -1]


def test_na_is_not_a_condition(make_column):
    column = read_column(make_adata(make_column([1, 2, R_INTEGER_NA])), "value", "condition_key")
    assert ConditionIndex.from_column(column, np.zeros(3)).condition_codes.tolist() == [0, 1, -1]


@pytest.mark.parametrize("preprocess", [cs.pp.parse_time, cs.pp.bin_time, cs.pp.dynamic_genes])
def test_na_time_raises(make_column, preprocess):
    with pytest.raises(ValueError, match=r"obs\['value'\].*missing.* 2 cells"):
        preprocess(make_adata(make_column([0, 1] * 10 + [R_INTEGER_NA] * 2)), "value")


def test_na_time_can_be_excluded_with_mask(make_column):
    adata = make_adata(make_column([0, 3, R_INTEGER_NA]))
    cs.pp.parse_time(adata, "value", mask_obs=[True, True, False])
    np.testing.assert_array_equal(adata.obs["value_parsed"], [0, 3, np.nan])


@pytest.mark.parametrize("parameter", ["sample_key", "growth_key"])
def test_fit_raises_on_na(make_moving_gaussian, make_column, parameter):
    adata = make_moving_gaussian(n=10)
    adata.obs["value"] = make_column([R_INTEGER_NA] + [0] * (adata.n_obs - 1))
    with pytest.raises(ValueError, match=r"obs\['value'\].*(missing|NaN).* 1 cells"):
        fit_minimal_model(adata, **{parameter: "value"})


def test_na_coordinate_is_nan():
    adata = ad.AnnData(obs=pd.DataFrame(index=["a", "b"]), obsm={"spatial": np.int32([[1, 2], [3, R_INTEGER_NA]])})
    np.testing.assert_array_equal(read_obsm(adata, "spatial"), [[1, 2], [3, np.nan]])
