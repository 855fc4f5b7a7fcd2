import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.support import assert_unchanged, fit_minimal_model


@pytest.fixture(scope="module")
def reference(_fbsde):
    adata = _fbsde.copy()
    cs.tl.fates(adata, "cell_type", n_paths=8000)
    return adata


def make_query(adata, columns=("day",)):
    """Return only `.X` and the `columns` of `.obs`, with cell names that collide with other cells of the reference."""
    obs = adata.obs[list(columns)].set_axis([f"cell{i}" for i in range(adata.n_obs)])
    return ad.AnnData(adata.X.copy(), obs, pd.DataFrame(index=adata.var_names))


def test_query_with_shuffled_and_missing_genes_recovers_reference_fates(reference, tmp_path):
    reference_cells = reference[::5]
    query = make_query(reference_cells)[:, np.random.default_rng(0).permutation(300)[:240]].copy()
    with assert_unchanged(reference):
        cs.tl.ingest(query, reference, obs_keys="cell_type")
    assert (
        abs(query.obsm["fbsde_fates"].to_numpy() - reference_cells.obsm["fbsde_fates"].to_numpy())[:, :3].mean() < 0.05
    )
    assert (query.obs["cell_type"].to_numpy() == reference_cells.obs["cell_type"].to_numpy()).mean() > 0.9
    assert np.corrcoef(query.obsm["X_umap"][:, 1], reference_cells.obsm["X_umap"][:, 1])[0, 1] > 0.98
    assert query.obs["fbsde_outside"].mean() < 0.02

    query.write_h5ad(tmp_path / "query.h5ad")
    query = ad.read_h5ad(tmp_path / "query.h5ad")
    assert cs.pl.fates(query).has_data()
    assert len(cs.tl.commitment(query)) == 3
    query.obsm["X_pca"] *= 2
    with pytest.raises(ValueError, match="has changed"):
        cs.tl.velocity(query, "pca")


def test_query_with_all_genes_recovers_pca_and_estimated_time(reference):
    reference_cells, query = reference[::10], make_query(reference[::10], columns=())
    query.var["symbol"], query.var_names = query.var_names, [f"ENSG{i}" for i in range(300)]
    cs.tl.ingest(query, reference, gene_symbols="symbol", n_paths=100)
    np.testing.assert_allclose(query.obsm["X_pca"], reference_cells.obsm["X_pca"], atol=1e-3)
    np.testing.assert_array_equal(query.obs["fbsde_time"], reference_cells.obs["day"])
    cs.tl.velocity(query, "pca")
    np.testing.assert_allclose(query.obsm["fbsde_velocity_pca"], reference_cells.obsm["fbsde_velocity_pca"], atol=0.02)


def test_new_cell_type_is_flagged_outside_when_invisible_in_pca(reference):
    query = make_query(reference[::10])
    query.X = query.X.toarray()
    query.X[:30, -40:] += np.resize([2, -2], 40)
    query.X = query.X.clip(0)
    with pytest.warns(UserWarning, match="30 of the 300 new cells lie outside"):
        cs.tl.ingest(query, reference, n_paths=100)
    assert query.obs["fbsde_outside"][:30].all()


def test_nonlinear_basis_is_predicted_from_neighbors(differentiation):
    z = differentiation.obsm["X_pca"] / differentiation.obsm["X_pca"][:, 0].std()
    differentiation.obsm["X_curved"] = np.column_stack([z[:, 0] ** 2, abs(z[:, 1])])
    query, held_out = make_query(differentiation[::10]), np.arange(differentiation.n_obs) % 10 == 0
    cs.tl.ingest(query, fit_minimal_model(differentiation[~held_out].copy(), "day", "curved"))
    expected = differentiation.obsm["X_curved"][held_out]
    assert (query.obsm["X_curved"] - expected).var(0).sum() < 0.05 * expected.var(0).sum()


def test_ingest_rejects_invalid_query_without_modifying_it(reference):
    counts, renamed, without_basis = (
        cs.datasets.differentiation(60),
        make_query(reference[:60]),
        make_query(reference[:60]),
    )
    renamed.var_names = renamed.var_names.str.lower()
    cases = [
        (counts, {}, "raw counts"),
        (renamed, {}, "gene_symbols"),
        (without_basis, {"keep_basis": True}, "with at least 15 columns"),
    ]
    for query, options, message in cases:
        with assert_unchanged(query), pytest.raises((KeyError, ValueError), match=message):
            cs.tl.ingest(query, reference, **options)
    with pytest.raises(ValueError, match="fitted on genes, and `query` lacks 1"):
        cs.tl.ingest(make_brownian_time_course(5)[:, "a"].copy(), store_analytic_model(make_brownian_time_course(30)))
