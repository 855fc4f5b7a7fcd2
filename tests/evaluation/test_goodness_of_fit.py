"""The goodness-of-fit check of analytic models, on snapshots that each violate one property of the model."""

import numpy as np
import pytest
import scanpy as sc

import cellsde as cs
from tests.analytic import MEAN_EXPRESSION, make_brownian_time_course, make_snapshots, store_analytic_model

CELL_TIMES = np.repeat([0.0, 1, 2], 1000)


def check_analytic_model(adata, **settings):
    return cs.get.model(store_analytic_model(adata, **settings)).match


@pytest.mark.parametrize("cell_count", [10, 60, 5000])
def test_true_model_passes_at_any_sample_size(cell_count):
    assert check_analytic_model(make_brownian_time_course(cell_count))["cause"].tolist() == ["", ""]


def test_out_of_support_cells_fail_check():
    x = np.random.default_rng(0).normal(size=(3000, 2)) * [1, 0.1]
    # The center of the distribution is removed from the last snapshot only.
    mask = (CELL_TIMES < 2) | (abs(x[:, 0]) > 0.45)
    table = check_analytic_model(make_snapshots(x[mask], CELL_TIMES[mask]), sigma=0.01)
    assert table["cause"].tolist() == ["", "gaps"]


def test_population_fraction_error_fails_check_and_is_reported():
    rng = np.random.default_rng(0)
    is_second_cluster = rng.random(3000) < np.where(CELL_TIMES < 2, 0.5, 0.7)
    x = rng.normal(size=(3000, 2)) + 8 * is_second_cluster[:, None]
    table = check_analytic_model(make_snapshots(x, CELL_TIMES), sigma=0.01)
    assert table["cause"].tolist() == ["", "shares"]
    assert table["share_error"][1] == pytest.approx(0.2, abs=0.04)


def test_accumulated_diffusion_error_fails_check_and_increases_w1():
    cell_times = np.repeat(np.arange(13.0), 400)
    x = MEAN_EXPRESSION + np.random.default_rng(0).normal(size=(len(cell_times), 2))
    adata = store_analytic_model(make_snapshots(x, cell_times), sigma=0.4)
    table = cs.get.model(adata).match
    assert table["missed"].iloc[[0, -1]].tolist() == [False, True]
    assert table["width"].iloc[-1] == pytest.approx(np.sqrt(1 + 12 * 0.4**2), rel=0.08)
    w1 = cs.tl.evaluate(adata, 12, baselines=()).set_index("method")["w1"]
    assert w1["exact"] > 2 * w1["sampling floor"]


@pytest.mark.usefixtures("published_data_directory")
def test_fit_check_passes_with_concentrated_path_weights():
    adata = cs.datasets.root()
    adata = adata[adata.obs["celltype.anno"].isin(["Atrichoblast", "Cortex", "Endodermis", "Trichoblast"])].copy()
    sc.pp.pca(adata, 20)
    cs.pp.bin_time(adata, "consensus.time", 6, key_added="stage")
    cs.tl.fit_fbsde(adata, "stage", "pca", progress=False)
    assert cs.get.model(adata).converged
    composition = cs.get.composition(adata, "celltype.anno")
    assert (composition["simulated"] - composition["observed"]).abs().max() < 0.07
