from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy.stats import norm

import cellsde as cs
from tests.analytic import MEAN_EXPRESSION, make_brownian_time_course, store_analytic_model

run_perturbation = partial(cs.tl.perturb, n_matched=0, n_resamples=0)


@pytest.fixture(scope="module")
def brownian_model():
    return store_analytic_model(make_brownian_time_course(2000))


def compute_right_fate_effect(adata, genes, **options):
    return run_perturbation(adata, genes, "side", **options).query("fate == 'right'").squeeze()


def test_initial_perturbation_decays_by_diffusion_but_sustained_one_does_not(brownian_model):
    initial_effect = compute_right_fate_effect(brownian_model, "a", level=MEAN_EXPRESSION + 1)
    assert initial_effect["control"] == pytest.approx(0.5, abs=0.03)
    assert initial_effect["perturbed"] == pytest.approx(norm.cdf(1 / np.sqrt(3)), abs=0.03)
    assert compute_right_fate_effect(brownian_model, {"a": MEAN_EXPRESSION + 1}, throughout=True)["perturbed"] > 0.99
    later_effect = compute_right_fate_effect(
        brownian_model, "a", level=MEAN_EXPRESSION + 1, start=brownian_model.obs["time"] == 1, time=2
    )
    assert later_effect["perturbed"] == pytest.approx(norm.cdf(1), abs=0.03)


def test_control_and_perturbed_paths_use_common_random_numbers(brownian_model):
    unrelated_effect = compute_right_fate_effect(brownian_model, "b", level=MEAN_EXPRESSION)
    assert abs(unrelated_effect["change"]) < 0.01
    assert unrelated_effect["mc_error"] < 0.3 * np.sqrt(2 * 0.25 / 2000)


def test_monte_carlo_error_matches_standard_deviation_over_seeds(brownian_model):
    runs = pd.DataFrame(
        compute_right_fate_effect(brownian_model, "a", level=MEAN_EXPRESSION + 1, n_paths=100, rng=seed)
        for seed in range(40)
    )
    assert runs["mc_error"].mean() == pytest.approx(runs["change"].std(), rel=0.35)


def test_standard_error_matches_effect_size_for_random_labels():
    adata, rng, rows = store_analytic_model(make_brownian_time_course(100, (0, 0.1))), np.random.default_rng(0), []
    cs.tl.resample(adata, 10)
    for _ in range(8):
        adata.obs["side"] = rng.choice(["left", "right"], adata.n_obs)
        rows.append(
            compute_right_fate_effect(
                adata, "a", level=MEAN_EXPRESSION + 1, throughout=True, n_resamples=10, n_paths=4000
            )
        )
    table = pd.DataFrame(rows)
    null_effect_rms = np.sqrt((table["change"] ** 2).mean())
    assert table["mc_error"].mean() < null_effect_rms / 3
    assert table["std_error"].mean() == pytest.approx(null_effect_rms, rel=0.6)


def test_only_fate_determining_gene_outranks_matched_genes():
    base_adata = make_brownian_time_course(300)
    unrelated_genes = base_adata.X[:, 1:] + np.random.default_rng(1).normal(size=(base_adata.n_obs, 12))
    genes = pd.DataFrame(unrelated_genes, base_adata.obs_names).add_prefix("b").assign(a=base_adata.X[:, 0])
    adata = store_analytic_model(ad.AnnData(genes, base_adata.obs, obsm={"X_state": base_adata.X}), "state")
    table = compute_right_fate_effect(
        adata, ["a", "b0"], level=MEAN_EXPRESSION + 2, screen=True, n_matched=20, n_paths=300
    )
    assert table["n_matched"].tolist() == [12, 12]
    assert table["matched_rank"].iloc[0] == 1 < table["matched_rank"].iloc[1]
    assert table["std_error"].isna().all()


def test_returned_paths_belong_to_perturbed_cells(brownian_model):
    table, simulation = run_perturbation(
        brownian_model, {"a": MEAN_EXPRESSION + 1}, "side", throughout=True, n_paths=200, return_paths=True
    )
    np.testing.assert_allclose(simulation[:, "a"].X, MEAN_EXPRESSION + 1, atol=1e-4)
    last = simulation.obs.query("time == 3")
    assert (last["side"] == "right").mean() == pytest.approx(table.set_index("fate")["perturbed"]["right"], abs=0.02)


def test_out_of_support_knockout_is_unassigned(brownian_model):
    table = run_perturbation(brownian_model, "b", "side", level=-10, throughout=True, n_paths=200).set_index("fate")
    assert table["perturbed"]["unassigned"] == pytest.approx(1)


def test_parallel_screen_equals_single_gene_perturbations(brownian_model):
    single_gene_tables = pd.concat(
        [run_perturbation(brownian_model, gene, "side", level="high", n_paths=300) for gene in "ab"], ignore_index=True
    )
    screen = run_perturbation(brownian_model, ["a", "b"], "side", level="high", n_paths=300, screen=True, n_jobs=2)
    pd.testing.assert_frame_equal(screen, single_gene_tables)
    assert run_perturbation(brownian_model, ["a", "b"], "side", n_paths=10)["gene"][0] == "a+b"


@pytest.mark.parametrize("scaled", [False, True])
def test_knockout_in_pca_silences_only_target_gene(scaled):
    adata = make_brownian_time_course()
    adata.X = (adata.X - MEAN_EXPRESSION + 1).clip(0)
    adata.obs["a_off"], adata.obs["b_high"] = adata.X[:, 0] < 0.2, adata.X[:, 1] > 1
    if scaled:
        sc.pp.scale(adata)
    adata.varm["PCs"] = np.array([[0.6, 0.8], [-0.8, 0.6]])
    adata.obsm["X_pca"] = adata.X @ adata.varm["PCs"]
    adata = store_analytic_model(adata, "pca", sigma=0.001)
    assert run_perturbation(adata, "a", "a_off").set_index("fate")["perturbed"]["True"] > 0.99
    assert abs(run_perturbation(adata, "a", "b_high")["change"]).max() < 0.02


def test_perturb_rejects_genes_not_represented_by_basis():
    base_adata = make_brownian_time_course(1000)
    noise = np.random.default_rng(1).normal(size=base_adata.n_obs)
    genes = pd.DataFrame(
        {"a": base_adata.X[:, 0], "left_out": base_adata.X[:, 1], "noise": noise}, base_adata.obs_names
    )
    adata = ad.AnnData(genes, base_adata.obs, obsm={"X_state": base_adata.X})
    adata.var["highly_variable"] = [True, False, True]
    with pytest.raises(ValueError, match="doesn't represent 2 of the `genes`: 'left_out', 'noise'"):
        run_perturbation(store_analytic_model(adata, "state"), ["a", "left_out", "noise"], "side")
    levels = {"left_out": 0, "unmeasured": 0, "a": MEAN_EXPRESSION + 3, "noise": 0}
    with pytest.warns(UserWarning, match="skips 3 genes"):
        table = run_perturbation(store_analytic_model(adata, "state"), levels, "side", screen=True, n_paths=100)
    assert sorted(table.attrs["skipped"]) == ["left_out", "noise", "unmeasured"]
    assert set(table["gene"]) == {"a"}
    assert table.set_index("fate")["change"]["right"] > 0.2
    with pytest.raises(ValueError, match="can't be mapped to genes"):
        run_perturbation(
            store_analytic_model(ad.AnnData(obs=base_adata.obs, obsm={"X_state": base_adata.X}), "state"), "a", "side"
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"genes": "c"}, "aren't among the genes"),
        ({"level": "low"}, "level"),
        ({"level": np.nan}, "level"),
        ({"genes": {"a": 1}, "level": "high"}, "`level` must be None"),
        ({"start_time": 3}, "start at or after 3"),
        ({"n_paths": 1}, "n_paths"),
        ({"n_matched": -1}, "n_matched"),
        ({"n_resamples": 1}, "n_resamples"),
        ({"screen": True, "return_paths": True}, "requires `screen=False`"),
    ],
)
def test_perturb_rejects_invalid_arguments(brownian_model, arguments, message):
    with pytest.raises((KeyError, ValueError), match=message):
        run_perturbation(brownian_model, **{"genes": "a", "groupby": "side", **arguments})
