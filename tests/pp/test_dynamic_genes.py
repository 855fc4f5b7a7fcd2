import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy import sparse

import cellsde as cs


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_score_is_w1_distance_between_first_and_last_snapshot(matrix_type):
    # The genes: a shift by 3, a peak at the middle time, and a bimodal split with a constant mean.
    counts = np.repeat([[0, 0, 2], [0, 0, 2], [1, 9, 2], [1, 9, 2], [3, 0, 0], [3, 0, 4]], 2, axis=0)
    adata = ad.AnnData(matrix_type(counts), obs={"day": np.repeat(["D0", "D2", "D10"], 4)})
    cs.pp.dynamic_genes(adata, "day", n_top_genes=2)
    assert adata.var["dynamic_score"].tolist() == pytest.approx([3, 0, 2])
    assert adata.var["dynamic"].tolist() == [True, False, True]


@pytest.mark.usefixtures("published_data_directory")
def test_published_genes_rank_in_top_twelve_on_klein():
    adata = cs.datasets.klein()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    cs.pp.dynamic_genes(adata, "time", n_top_genes=12)
    published_genes = ["Krt8", "Krt18", "Tdh", "Tagln", "Mt1", "Dppa5a", "Mt2", "Gsn", "Lgals1", "Pou5f1"]
    assert adata.var.loc[published_genes, "dynamic"].all()
