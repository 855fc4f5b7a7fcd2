import numpy as np
import pytest

import cellsde as cs

requires_published_data = pytest.mark.usefixtures("published_data_directory")


@requires_published_data
@pytest.mark.parametrize(("basis", "shape"), [("phate", (16_825, 2)), ("pca", (16_819, 5))])
def test_embryoid_bodies_move_away_from_first_sample(basis, shape):
    adata = cs.datasets.embryoid_bodies(basis)
    x, time = adata.obsm[f"X_{basis}"], adata.obs["time"].to_numpy()
    assert x.shape == shape
    assert adata.obs.groupby("time_label")["time"].mean()["Day 06-09"] == 7.5
    distances = [np.linalg.norm(x[time == t] - x[time == 1.5].mean(axis=0), axis=1).mean() for t in np.unique(time)]
    assert len(distances) == 5
    assert distances[0] < distances[1] < distances[-1]


@requires_published_data
def test_klein_pou5f1_expression_decreases():
    adata = cs.datasets.klein()
    assert adata.shape == (1000, 900)
    count_fraction = adata[:, "Pou5f1"].X.toarray().ravel() / adata.X.sum(axis=1).A1
    by_day = adata.obs.assign(count_fraction=count_fraction).groupby("time")["count_fraction"].mean()
    assert by_day.index.tolist() == [0, 2, 4, 7]
    assert by_day[7] < by_day[0] / 2


@requires_published_data
def test_root_zones_are_ordered_by_pseudotime(tmp_path):
    adata = cs.datasets.root()
    assert adata.shape == (10_000, 2000)
    assert adata.obsm["X_umap"].shape == (10_000, 2)
    by_zone = adata.obs.groupby("time.anno")["time"].mean()
    assert by_zone["Meristem"] < by_zone["Elongation"] < by_zone["Maturation"]
    adata.write_h5ad(tmp_path / "root.h5ad")


@requires_published_data
def test_cell_cycle_time_is_phase_index():
    obs = cs.datasets.cell_cycle().obs
    assert obs.value_counts(["phase", "time"]).loc[lambda n: n > 0].to_dict() == {
        ("G1", 0): 96,
        ("S", 1): 88,
        ("G2M", 2): 96,
    }


def test_unknown_basis_raises_value_error():
    with pytest.raises(ValueError, match="'phate', 'pca'"):
        cs.datasets.embryoid_bodies("umap")
