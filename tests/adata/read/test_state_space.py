"""The default basis is the representation that `sc.pp.neighbors` used."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc

from cellsde._adata.read.fields import R_INTEGER_NA, find_default_layout, get_axis_label_prefix, resolve_obsm_key
from cellsde._adata.read.state_space import StateSpace


def make_graph_entry(**parameters):
    return {"connectivities_key": "connectivities", "params": {"n_neighbors": 15, **parameters}}


def select_default_basis(keys, uns, gene_count=100, n_comps=None):
    adata = ad.AnnData(np.ones((4, gene_count)), obsm={key: np.ones((4, 20)) for key in keys}, uns=uns)
    space = StateSpace.from_arguments(adata, None, n_comps=n_comps, layer=None, mask_var=None)
    return space.basis, space.n_comps


@pytest.mark.parametrize(
    ("keys", "uns", "expected"),
    [
        (["X_pca"], {}, ("X_pca", 20)),
        (["X_pca"], {"neighbors": make_graph_entry(n_pcs=5)}, ("X_pca", 5)),
        (["X_pca"], {"neighbors": make_graph_entry(n_pcs=0)}, ("X", 100)),
        (["X_pca", "X_scVI"], {"integrated": make_graph_entry(use_rep="X_scVI", n_pcs=8)}, ("X_scVI", 8)),
        (
            ["X_pca", "X_scVI"],
            {"other": make_graph_entry(use_rep="X_scVI"), "neighbors": make_graph_entry()},
            ("X_pca", 20),
        ),
        (["pca", "X_pca"], {"neighbors": make_graph_entry()}, ("X_pca", 20)),
        (["pca", "X_pca"], {"neighbors": make_graph_entry(use_rep="pca")}, ("pca", 20)),
        (["PCA", "pca"], {}, ("pca", 20)),
        (["X_pca"], {"neighbors": make_graph_entry(n_pcs=np.array([R_INTEGER_NA]))}, ("X_pca", 20)),
        (["X_PCA"], {"neighbors": make_graph_entry()}, ("X_PCA", 20)),
        (["PCA"], {"neighbors": make_graph_entry(use_rep=np.array(["X_pca"]), n_pcs=np.array([5.0]))}, ("PCA", 5)),
    ],
)
def test_default_basis_matches_neighbors_parameters(keys, uns, expected):
    assert select_default_basis(keys, uns) == expected


def test_n_comps_overrides_n_pcs_of_neighbors():
    assert select_default_basis(["X_pca"], {"neighbors": make_graph_entry(n_pcs=5)}, n_comps=12) == ("X_pca", 12)


def test_default_basis_without_pca_is_x_only_for_few_genes():
    assert select_default_basis([], {"neighbors": make_graph_entry()}, gene_count=30) == ("X", 30)
    for keys, gene_count in (([], 100), (["harmony"], 30)):
        with pytest.raises(KeyError, match="pass `basis`"):
            select_default_basis(keys, {"neighbors": make_graph_entry()}, gene_count)


def test_default_basis_raises_on_graphs_with_different_inputs():
    with pytest.raises(ValueError, match="'a', 'b'"):
        select_default_basis(["X_pca", "X_scVI"], {"a": make_graph_entry(), "b": make_graph_entry(use_rep="X_scVI")})


def test_ambiguous_obsm_spelling_raises():
    adata = ad.AnnData(np.ones((4, 1)), obsm={key: np.ones((4, 2)) for key in ("UMAP", "X_UMAP", "t-SNE")})
    assert resolve_obsm_key(adata, "X_tsne") == "t-SNE"
    assert resolve_obsm_key(adata, "UMAP") == "UMAP"
    with pytest.raises(KeyError, match="several spellings"):
        resolve_obsm_key(adata, "umap")


def make_adata_with_pca(gene_count):
    adata = ad.AnnData(np.random.default_rng(0).normal(size=(40, gene_count)))
    adata.layers["denoised"] = adata.X / 2
    sc.pp.pca(adata, 5)
    return adata


def select_default_space(adata):
    space = StateSpace.from_arguments(adata, None, n_comps=None, layer=None, mask_var=None)
    return space.basis, space.n_comps, space.layer


def test_default_basis_is_layer_used_by_neighbors():
    adata = make_adata_with_pca(60)
    sc.pp.neighbors(adata, use="layers.denoised", transformer="sklearn")
    assert select_default_space(adata) == ("X", 60, "denoised")
    del adata.layers["denoised"]
    with pytest.raises(KeyError, match="has no 'denoised'"):
        select_default_space(adata)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("gene_count", "expected"), [(30, ("X", 30, None)), (60, ("X_pca", 5, None))])
def test_default_basis_depends_on_gene_count_when_graph_was_built(gene_count, expected, metric):
    """scanpy ignores an existing PCA if there are at most 50 genes."""
    adata = make_adata_with_pca(gene_count)
    sc.pp.neighbors(adata, metric=metric, transformer="sklearn")
    assert select_default_space(adata[:, :30].copy()) == expected


@pytest.mark.parametrize(
    ("key", "scanpy_v1_key", "axis_prefix"),
    [("umap", "X_umap", "UMAP"), ("tsne", "X_tsne", "tSNE"), ("graph_fa", "X_draw_graph_fa", "FA")],
)
def test_scanpy_v2_layout_keys_are_resolved(key, scanpy_v1_key, axis_prefix):
    adata = ad.AnnData(np.ones((4, 1)), obsm={"pca": np.ones((4, 5)), key: np.ones((4, 2))})
    assert find_default_layout(adata) == resolve_obsm_key(adata, scanpy_v1_key.removeprefix("X_")) == key
    assert get_axis_label_prefix(key) == axis_prefix
    adata.obsm[scanpy_v1_key] = adata.obsm.pop(key)
    assert resolve_obsm_key(adata, key) == scanpy_v1_key


def test_default_basis_is_logged(caplog):
    with caplog.at_level("INFO", "cellsde"):
        select_default_basis(["X_pca"], {"neighbors": make_graph_entry(n_pcs=5)})
    assert caplog.messages == ["Using 5 columns of `.obsm['X_pca']` as the default basis."]


def test_array_as_basis_raises_type_error():
    adata = make_adata_with_pca(10)
    with pytest.raises(TypeError, match=r"`basis` must be a key of `\.obsm`, not ndarray"):
        StateSpace.from_arguments(adata, adata.obsm["X_pca"], n_comps=None, layer=None, mask_var=None)
