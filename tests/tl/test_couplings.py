import numpy as np
import pytest

import cellsde as cs
from tests.analytic import get_centered_position, make_brownian_time_course, store_analytic_model


@pytest.mark.parametrize("n_paths", [6000, 30_000], ids=["landmarks", "all cells"])
def test_coupling_rows_match_brownian_transition_for_shuffled_cells(n_paths):
    adata = store_analytic_model(make_brownian_time_course())
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    couplings = cs.tl.couplings(shuffled, n_paths=n_paths)
    assert list(couplings) == [(0, 1), (1, 3)]
    for (source_time, target_time), matrix in couplings.items():
        x, y = (get_centered_position(shuffled)[shuffled.obs["time"] == time] for time in (source_time, target_time))
        np.testing.assert_allclose(matrix.sum(axis=1), 1)
        assert np.polyfit(x, matrix @ y, 1) == pytest.approx([1, 0], abs=0.1)
        assert (matrix @ y**2 - 2 * x * (matrix @ y) + x**2).mean() == pytest.approx(
            target_time - source_time, rel=0.15
        )
        assert (matrix.getnnz(axis=0) > 0).mean() > 0.9


def test_coupling_rows_sum_to_one_with_duplicated_cells():
    adata = make_brownian_time_course(200)
    adata.X = adata.X.round()
    for matrix in cs.tl.couplings(store_analytic_model(adata), n_paths=2000).values():
        np.testing.assert_allclose(matrix.sum(axis=1), 1)


def test_couplings_warns_about_out_of_support_paths():
    with pytest.warns(UserWarning, match="far from every cell.*100% at 3"):
        cs.tl.couplings(store_analytic_model(make_brownian_time_course(100), drift="wind"), n_paths=1000)


def test_couplings_rejects_adata_with_removed_cells():
    with pytest.raises(ValueError, match="no longer in `adata`"):
        cs.tl.couplings(store_analytic_model(make_brownian_time_course(100))[1:].copy())


def test_coupling_keys_equal_categories_of_float32_time_column():
    adata = make_brownian_time_course(50)
    adata.obs["time"] = (adata.obs["time"] / 10).astype(np.float32)
    couplings = cs.tl.couplings(store_analytic_model(adata, sigma=3.0), n_paths=200)
    assert sorted({time for pair in couplings for time in pair}) == list(
        adata.obs["time"].astype("category").cat.categories
    )


def test_chained_couplings_match_fates_with_later_growth():
    adata = make_brownian_time_course(600)
    adata.obs["rate"] = 1.5 * ((adata.obs["side"] == "right") & (adata.obs["time"] > 0))
    adata = store_analytic_model(adata, growth_key="rate")
    cs.tl.fates(adata, "side")
    first_coupling, second_coupling = cs.tl.couplings(adata).values()
    chained_fates = first_coupling @ (second_coupling @ (adata.obs["side"][1200:] == "right").to_numpy(float))
    assert chained_fates.mean() == pytest.approx(adata.obsm["exact_fates"]["right"][:600].mean(), abs=0.03)
