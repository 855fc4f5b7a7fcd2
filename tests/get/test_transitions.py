import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model


@pytest.mark.parametrize("reversible", [True, False])
@pytest.mark.parametrize(("source", "target"), [(0, 3), (1, 3), (0, 2), (3, 0), (3, 0.5)])
def test_brownian_transitions_match_arccosine_law(source, target, reversible):
    table = cs.get.transitions(
        store_analytic_model(make_brownian_time_course(), reversible=reversible), "side", source, target, n_paths=10_000
    )
    earlier_time, later_time = sorted([source, target])
    crossing_probability = np.arccos(np.sqrt((1 + earlier_time) / (1 + later_time))) / np.pi
    assert table.index.tolist() == ["left", "right"]
    np.testing.assert_allclose(
        table,
        [[1 - crossing_probability, crossing_probability, 0], [crossing_probability, 1 - crossing_probability, 0]],
        atol=0.04,
    )
    np.testing.assert_allclose(table.sum(axis=1), 1)


def test_default_times_are_first_and_last_snapshot():
    assert cs.get.transitions(store_analytic_model(make_brownian_time_course(50)), "side", n_paths=100).attrs[
        "times"
    ] == [0, 3]


def test_replicates_have_equal_weight():
    adata = make_brownian_time_course()
    adata.obs["replicate"] = adata.X[:, 0] > np.quantile(adata.X[:1000, 0], 0.8)
    table = cs.get.transitions(store_analytic_model(adata, sample_key="replicate"), "replicate", 0, 1, n_paths=1000)
    assert table.attrs["mass"] == pytest.approx({"False": 0.5, "True": 0.5})


@pytest.mark.parametrize(("source", "target"), [(0.5, 3), (1, 1)])
def test_source_must_be_snapshot_other_than_target(source, target):
    with pytest.raises(ValueError, match="snapshot other than"):
        cs.get.transitions(store_analytic_model(make_brownian_time_course(50)), "side", source, target)


def test_matrix_and_tidy_forms_list_all_categories_with_sanitized_names():
    adata = make_brownian_time_course(100)
    kinds = np.where(adata.obs["time"] == 0, "stem", adata.obs["side"].map({"left": "Neu/Mo", "right": "Ery"}))
    adata.obs["kind"] = pd.Categorical(kinds, ["stem", "Neu/Mo", "Ery", "never"])
    matrix, tidy = (
        cs.get.transitions(store_analytic_model(adata), "kind", 0, 3, tidy=is_tidy, n_paths=500)
        for is_tidy in (False, True)
    )
    assert matrix.index.tolist() == ["stem", "Neu|Mo", "Ery", "never"]
    assert matrix.columns.tolist() == [*matrix.index, "unassigned"]
    assert matrix.isna().all(axis=1).tolist() == [False, True, True, True]
    np.testing.assert_array_equal(tidy["probability"], matrix.to_numpy().ravel())
    assert tidy.groupby("source", sort=False)["n_cells"].first().tolist() == [100, 0, 0, 0]


def test_intervals_cover_arccosine_law_and_narrow_with_cell_count():
    widths = []
    for cell_count in (50, 800):
        cs.tl.resample(adata := store_analytic_model(make_brownian_time_course(cell_count)), 10)
        row = cs.get.transitions(adata, "side", 0, 3, tidy=True).set_index(["source", "target"]).loc["left", "right"]
        assert row["low"] < np.arccos(0.5) / np.pi < row["high"]
        widths.append(row["high"] - row["low"])
    assert widths[1] < 0.7 * widths[0]


@pytest.mark.parametrize(
    ("missing_value", "dtype"), [(None, "category"), (None, "string"), ("", "category"), ("", object)]
)
def test_unlabeled_cells_count_as_unassigned(missing_value, dtype):
    adata = store_analytic_model(make_brownian_time_course(50))
    sides, is_labeled = adata.obs["side"].astype(object), np.arange(adata.n_obs) % 5 > 0
    adata.obs["filled"] = sides.where(is_labeled, "unassigned")
    adata.obs["missing"] = sides.where(is_labeled, missing_value).astype(dtype)
    with pytest.warns(UserWarning, match=f"no label for {adata.n_obs // 5} cells"):
        table = cs.get.transitions(adata, "missing", n_paths=500)
    assert table.equals(cs.get.transitions(adata, "filled", n_paths=500))
    assert table.attrs["mass"]["unassigned"] == pytest.approx(0.2)
