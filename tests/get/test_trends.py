import numpy as np
import pytest

import cellsde as cs
from tests.analytic import MEAN_EXPRESSION, make_brownian_time_course, store_analytic_model
from tests.support import assert_unchanged


@pytest.fixture(scope="module")
def brownian_model():
    return store_analytic_model(make_brownian_time_course(1500))


def test_brownian_trend_matches_closed_form(brownian_model):
    """Given that it ends on the right at time 3, a path's mean at time t is (1 + t) / 4 of the last mean, 2 √(2/π)."""
    with assert_unchanged(brownian_model):
        table = cs.get.trends(brownian_model, ["b", "a"], "side", times=[0, 0.5, 1, 2, 3], groups="right")
    assert list(table) == ["gene", "fate", "time", "mean", "low", "high"]
    trend_a, trend_b = (table.query("gene == @gene") for gene in "ab")
    np.testing.assert_allclose(
        trend_a["mean"] - MEAN_EXPRESSION, (1 + trend_a["time"]) / 4 * 2 * np.sqrt(2 / np.pi), atol=0.12
    )
    np.testing.assert_allclose(trend_b["mean"], MEAN_EXPRESSION, atol=0.15)
    final_expression = brownian_model.X[(brownian_model.obs["time"] == 3) & (brownian_model.obs["side"] == "right"), 0]
    margin = 1.963 * final_expression.std(ddof=1) / len(final_expression) ** 0.5
    np.testing.assert_allclose(
        trend_a.iloc[-1][["mean", "low", "high"]].tolist(),
        final_expression.mean() + np.array([0, -1, 1]) * margin,
        atol=1e-3,
    )


def test_trend_between_snapshots_follows_nonlinear_model_mean():
    """An OU process relaxes as exp(−1.5 t), which is 0.22 half-way, where the straight line is at 0.52."""
    adata = make_brownian_time_course(200, times=(0.0, 2.0))
    adata.X = 0.2 * (adata.X - MEAN_EXPRESSION) + np.outer(np.exp(-1.5 * adata.obs["time"]), [5, 0])
    adata.obs["all"] = "all"
    table = cs.get.trends(store_analytic_model(adata, drift="ou", sigma=0.3), "a", "all", times=1, n_paths=500)
    assert table["mean"].item() == pytest.approx(5 * np.exp(-1.5), abs=0.3)


def test_unreachable_fate_has_no_trend_before_last_snapshot():
    adata = make_brownian_time_course(100)
    adata.X[-5:] += 100
    adata.obs["side"] = ["near"] * 295 + ["far"] * 5
    table = cs.get.trends(store_analytic_model(adata), "a", "side", times=[0, 2, 3], groups="far", n_paths=500)
    assert table["mean"].notna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"times": 4}, "from 0 to 3"), ({"groups": "up"}, "'left', 'right'"), ({"genes": "c"}, "'c'")],
)
def test_trends_rejects_invalid_arguments(brownian_model, options, message):
    with pytest.raises((KeyError, ValueError), match=message):
        cs.get.trends(brownian_model, **{"genes": "a", "groupby": "side", **options})
