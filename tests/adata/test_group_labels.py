"""Group labels and fate tables keep their meaning in nullable dtypes, in files and on disk."""

from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._adata.results import groups
from tests.analytic import make_brownian_time_course, store_analytic_model

pytestmark = pytest.mark.filterwarnings("ignore:.*has no label")


@pytest.fixture
def adata():
    adata = store_analytic_model(make_brownian_time_course(40))
    adata.obs["code"] = adata.obs["side"].cat.codes.astype("Int32").mask(np.arange(adata.n_obs) % 10 == 0)
    return adata


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
@pytest.mark.parametrize("dtype", ["string", "str", "Int32", "boolean"])
def test_fates_of_nullable_labels_remain_valid_after_round_trip(adata, dtype, file_format, tmp_path):
    adata.obs["label"] = adata.obs["code"].astype(dtype)
    cs.tl.fates(adata, "label", n_paths=200)
    expected = cs.tl.commitment(adata)
    getattr(adata, f"write_{file_format}")(path := tmp_path / f"fitted.{file_format}")
    pd.testing.assert_frame_equal(cs.tl.commitment(adata := getattr(ad, f"read_{file_format}")(path)), expected)
    adata.obs["label"] = adata.obs["label"].bfill()
    with pytest.raises(ValueError, match="has changed"):
        cs.tl.commitment(adata)


def test_fates_with_released_hash_of_nullable_labels_remain_valid(adata):
    """Earlier releases hashed `str(pd.NA)`."""
    hash_labels = groups.hash_labels
    with patch.object(groups, "hash_labels", lambda adata, key, _: hash_labels(adata, key, str(pd.NA))):
        cs.tl.fates(adata, "code", n_paths=200)
    assert cs.tl.commitment(adata)["fate"].tolist() == ["0", "1"]


def test_r_integer_na_label_is_unassigned(adata):
    adata.obs["from_r"] = adata.obs["code"].fillna(-(2**31)).astype(np.int32)
    for get_table in (cs.get.transitions, cs.get.composition):
        pd.testing.assert_frame_equal(get_table(adata, "from_r", n_paths=200), get_table(adata, "code", n_paths=200))
    cs.tl.fates(adata, "from_r", n_paths=200)
    assert adata.obsm["exact_fates"].columns.tolist() == ["0", "1", "unassigned"]
    assert (adata.obsm["exact_fates"]["unassigned"].iloc[80::10] == 1).all()


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_lazy_fate_table_is_read_and_replaced(adata, file_format, tmp_path):
    cs.tl.fates(adata, "side", n_paths=200)
    getattr(adata, f"write_{file_format}")(path := tmp_path / f"fitted.{file_format}")
    lazy_adata = ad.experimental.read_lazy(path)
    lazy_adata.obs, lazy_adata.var = lazy_adata.obs.to_memory(), lazy_adata.var.to_memory()
    pd.testing.assert_frame_equal(cs.tl.commitment(lazy_adata), cs.tl.commitment(adata))
    pd.testing.assert_frame_equal(cs.tl.drivers(lazy_adata, n_resamples=0), cs.tl.drivers(adata, n_resamples=0))
    cs.tl.fates(lazy_adata, "code", n_paths=200)
    assert lazy_adata.obsm["exact_fates"].columns.tolist() == ["0", "1", "unassigned"]
