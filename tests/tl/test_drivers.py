import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import cellsde as cs
from tests.analytic import get_centered_position, make_brownian_time_course, store_analytic_model

pytestmark = pytest.mark.filterwarnings("ignore:Most ancestors")


@pytest.fixture(scope="module")
def brownian_model():
    base_adata = make_brownian_time_course(500)
    time, is_right = base_adata.obs["time"].to_numpy(), base_adata.obs["side"].to_numpy() == "right"
    noise = np.random.default_rng(1).normal(size=(base_adata.n_obs, 203))
    genes = {
        "driver": get_centered_position(base_adata) + noise[:, 0],
        "marker": 10 * is_right + noise[:, 1],
        "clock": 10 * time + noise[:, 2],
        "silent": 0 * time,
        "timer": time,
        "rare": (
            get_centered_position(base_adata) >= np.sort(get_centered_position(base_adata)[(time == 0) & ~is_right])[-4]
        )
        & (time == 0)
        & ~is_right,
        **{f"noise{i}": column for i, column in enumerate(noise[:, 3:].T)},
    }
    adata = ad.AnnData(
        pd.DataFrame(genes, base_adata.obs_names, dtype=float), base_adata.obs, obsm={"X_state": base_adata.X}
    )
    adata.layers["sparse"] = sparse.csr_matrix(adata.X)
    adata = store_analytic_model(adata, "state")
    cs.tl.fates(adata, "side", n_paths=10_000)
    return adata


def test_driver_outranks_marker_and_null_pvalues_are_uniform(brownian_model):
    table = cs.tl.drivers(brownian_model).query("fate == 'right'").set_index("gene")
    assert table["rank"]["driver"] == 1
    assert table["pval_adj"]["driver"] < 1e-6
    assert table["pval_adj"].drop("driver").min() > 0.05
    assert table.loc[["silent", "timer", "rare"], "pval"].tolist() == [1, 1, 1]
    assert table["n_detected"]["rare"] == 4
    assert stats.kstest(table["pval"].filter(like="noise"), "uniform").pvalue > 0.01


def test_drivers_warns_if_ancestors_already_have_fate_label(brownian_model):
    with pytest.warns(UserWarning, match="ancestors of 'right' already have that label"):
        cs.tl.drivers(brownian_model, "right", n_resamples=0)


def test_correlation_and_effect_match_linear_regression(brownian_model):
    is_first_snapshot = brownian_model.obs["time"] == 0
    table = cs.tl.drivers(
        brownian_model, "right", mask_obs=is_first_snapshot, max_probability=1, layer="sparse", n_resamples=0
    )
    row = table.set_index("gene").loc["driver"]
    selected_cells = brownian_model[is_first_snapshot & (brownian_model.obs["side"] == "left")]
    regression = stats.linregress(selected_cells.obsm["exact_fates"]["right"], selected_cells[:, "driver"].X.ravel())
    assert row["n_cells"] == selected_cells.n_obs
    np.testing.assert_allclose(row[["correlation", "effect"]].tolist(), [regression.rvalue, regression.slope], 1e-6)
    assert row[["low", "high", "pval", "pval_adj", "stable"]].isna().all()


def test_rank_is_stable_for_driver_but_not_for_noise_genes(brownian_model):
    table = cs.tl.drivers(brownian_model, "right", n_resamples=6, layer="sparse").set_index("gene")
    assert 0 < table["low"]["driver"] < table["correlation"]["driver"] < table["high"]["driver"]
    assert table["stable"]["driver"]
    assert table["stable"].filter(like="noise").mean() < 0.1


def test_false_positive_rate_is_controlled_for_random_labels():
    """The fates of random labels are spatially smooth, so they correlate with each gene that depends on the state."""
    rng, base_adata = np.random.default_rng(0), make_brownian_time_course(400, (0, 0.1))
    angles = rng.uniform(0, 2 * np.pi, 60)
    genes = np.sin(np.outer(base_adata.X[:, 0], 2 * np.cos(angles)) + np.outer(base_adata.X[:, 1], 2 * np.sin(angles)))
    adata = store_analytic_model(ad.AnnData(genes, base_adata.obs, obsm={"X_state": base_adata.X}), "state")
    cs.tl.resample(adata, 10)
    tables = []
    for _ in range(5):
        adata.obs["random_label"] = rng.choice(["H", "T"], adata.n_obs)
        cs.tl.fates(adata, "random_label", n_paths=4000)
        tables.append(cs.tl.drivers(adata, "H"))
    table = pd.concat(tables)
    assert (abs(table["correlation"]) * np.sqrt(table["n_cells"]) > 2).mean() > 0.2
    assert (table["pval"] < 0.05).mean() < 0.08


def test_fate_with_too_few_cells_is_skipped(brownian_model):
    adata = brownian_model.copy()
    adata.obs["kind"] = np.where(np.arange(adata.n_obs) >= adata.n_obs - 4, "outlier", adata.obs["side"])
    cs.tl.fates(adata, "kind", n_paths=2000)
    table = cs.tl.drivers(adata, n_resamples=0)
    assert (set(table["fate"]), table.attrs["skipped"]) == ({"left", "right"}, ["outlier"])
    with pytest.raises(ValueError, match="too few cells to rank genes for 'outlier'"):
        cs.tl.drivers(adata, "outlier")


def test_drivers_ranks_genes_without_pvalues_if_fitted_cells_were_removed(brownian_model):
    with pytest.warns(UserWarning, match="no longer in `adata`") as warning_records:
        table = cs.tl.drivers(brownian_model[brownian_model.obs["time"] < 3], "right")
    assert "p-values and intervals are left missing" in str(warning_records[-1].message)
    assert table["gene"][0] == "driver"
    assert table["pval"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": "up"}, "aren't among the fates .*'left'"),
        ({"fates_key": "other"}, "Run `tl.fates` first"),
        ({"max_probability": 0.3}, "too few cells to rank"),
        ({"max_probability": 2}, "max_probability"),
        ({"n_resamples": 1}, "n_resamples"),
        ({"layer": "counts"}, "no 'counts'"),
    ],
)
def test_drivers_rejects_invalid_arguments(brownian_model, arguments, message):
    with pytest.raises((KeyError, ValueError), match=message):
        cs.tl.drivers(brownian_model, **arguments)
