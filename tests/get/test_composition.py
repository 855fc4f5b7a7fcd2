import numpy as np
import pytest
from scipy import stats

import cellsde as cs
from tests.analytic import get_centered_position, make_brownian_time_course, store_analytic_model


def test_composition_matches_brownian_marginals():
    adata = make_brownian_time_course()
    adata.obs["zone"] = np.where(abs(get_centered_position(adata)) < 1, "inner", "outer")
    table = cs.get.composition(store_analytic_model(adata), "zone", times=[0, 2, 3]).set_index(["group", "time"])
    expected_inner_fraction = 2 * stats.norm.cdf(1 / np.sqrt([1, 3, 4])) - 1
    np.testing.assert_allclose(table.loc["inner", "simulated"], expected_inner_fraction, atol=0.04)
    np.testing.assert_allclose(table.loc["inner", "observed"], expected_inner_fraction * [1, np.nan, 1], atol=0.04)
    np.testing.assert_allclose(table["simulated"].groupby("time").sum(), 1)


def test_composition_is_unassigned_when_paths_leave_support():
    table = cs.get.composition(store_analytic_model(make_brownian_time_course(100), drift="wind"), "side", n_paths=100)
    last = table.query("time == 3").set_index("group")
    assert last.loc["unassigned", ["observed", "simulated"]].tolist() == pytest.approx([0, 1])
