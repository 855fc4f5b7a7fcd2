"""Lineage and clone constraints in every model, on clusters whose true coupling is not the cheapest one."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._analysis.fates import _redistribute_forbidden_counts

SETTINGS_BY_KIND = {"fbsde": None, "jump_diffusion": {"n_updates": 20, "warm_steps": 200, "n_paths": 256}}
SETTINGS_BY_KIND["ou"] = SETTINGS_BY_KIND["jump_diffusion"]


def make_time_course(centers_by_time, cell_count=150):
    """Return `cell_count` cells per group and time. `centers_by_time` holds one {group: center} dict per time."""
    rows = [(time, group, center) for time, groups in enumerate(centers_by_time) for group, center in groups.items()]
    time, group, center = (np.repeat(column, cell_count, axis=0) for column in zip(*rows, strict=True))
    obs = pd.DataFrame({"time": time, "group": group, "clone": [f"{name}{i % 20}" for i, name in enumerate(group)]})
    return ad.AnnData(obs=obs.rename(index=str), obsm={"X_pca": np.random.default_rng(0).normal(center, 0.4)})


@pytest.mark.filterwarnings("ignore::cellsde.FitWarning")
@pytest.mark.parametrize(
    ("lineage_options", "expected_retention"),
    [({}, 0), ({"lineage_key": "group", "lineage": {"a": [], "b": []}}, 1), ({"clone_key": "clone"}, 1)],
    ids=["unconstrained", "lineage", "clones"],
)
@pytest.mark.parametrize("kind", SETTINGS_BY_KIND)
def test_crossing_groups_keep_their_fate_only_with_lineage_or_clones(kind, lineage_options, expected_retention):
    adata = make_time_course([{"a": [-3, 0], "b": [3, 0]}, {"a": [2, 5], "b": [-2, -5]}])
    getattr(cs.tl, f"fit_{kind}")(adata, "time", settings=SETTINGS_BY_KIND[kind], progress=False, **lineage_options)
    table = cs.get.transitions(adata, "group", 0, 1, n_paths=1000)
    assert table.loc["a", "a"] / table.loc["a", ["a", "b"]].sum() == pytest.approx(expected_retention, abs=0.15)


def test_group_without_ancestor_is_reported_and_receives_no_fate_probability():
    adata = make_time_course([{"a": [0, 0]}, {"a": [1, 0], "b": [1, 6]}, {"a": [2, 0], "b": [2, 6]}])
    with pytest.warns(UserWarning, match="'b' at 1. These cells"):
        cs.tl.fit_fbsde(adata, "time", lineage_key="group", lineage={"a": [], "b": []}, progress=False)
    assert cs.get.model(adata).converged
    cs.tl.fates(adata, "group", n_paths=1000)
    mean_probabilities = adata.obsm["fbsde_fates"]["b"].groupby(adata.obs["group"], observed=True).mean()
    assert mean_probabilities.to_dict() == pytest.approx({"a": 0, "b": 1}, abs=0.01)


@pytest.mark.parametrize("kind", SETTINGS_BY_KIND)
def test_growth_of_doubling_cluster_is_learned_unless_disabled(kind):
    rng, time = np.random.default_rng(0), np.repeat([0, 1, 2], 500)
    is_right = rng.random(len(time)) < 2**time / (1 + 2**time)
    adata = ad.AnnData(obs={"time": time}, obsm={"X_pca": rng.normal(np.outer(is_right, [8, 0]), 0.5)})
    fit = getattr(cs.tl, f"fit_{kind}")
    fit(adata, "time", settings=SETTINGS_BY_KIND[kind], progress=False)
    growth = adata.obs[f"{kind}_growth"]
    assert growth[is_right].mean() - growth[~is_right].mean() == pytest.approx(np.log(2), abs=0.15)
    assert cs.tl.simulate(adata, 2).obs["weight"].mean() == pytest.approx(1, abs=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.FitWarning)
        fit(adata, "time", settings=SETTINGS_BY_KIND[kind], learn_growth=False, progress=False)
    assert not adata.obs[f"{kind}_growth"].any()


@pytest.fixture(scope="module", params=["fbsde", "ou"])
def overlapping_types(request):
    """A fit of two overlapping cell types that cannot interconvert, each with two labels in `obs["subtype"]`."""
    adata = make_time_course([{"a": [time, 0], "b": [time, 0.4]} for time in range(3)])
    adata.obs["subtype"] = adata.obs["group"] + np.tile(["1", "2"], adata.n_obs // 2)
    lineage_options = {"lineage_key": "group", "lineage": {"a": [], "b": []}, "key_added": "m"}
    getattr(cs.tl, f"fit_{request.param}")(
        adata, "time", settings=SETTINGS_BY_KIND[request.param], progress=False, **lineage_options
    )
    return adata


@pytest.mark.parametrize(
    ("analysis_name", "time"), [("fates", 2), ("fates", 1.5), ("ancestors", 0), ("ancestors", 0.5)]
)
def test_fates_and_ancestors_are_zero_where_lineage_forbids(overlapping_types, analysis_name, time):
    adata = overlapping_types[np.random.default_rng(0).permutation(overlapping_types.n_obs)].copy()
    is_a = (adata.obs.pop("group") == "a").to_numpy()  # The lineage groups are stored with the model.
    getattr(cs.tl, analysis_name)(adata, "subtype", time=time, n_paths=2000)
    table = adata.obsm[f"m_{analysis_name}"]
    assert not table.loc[is_a, ["b1", "b2"]].any(axis=None)
    assert not table.loc[~is_a, ["a1", "a2"]].any(axis=None)
    assert table.loc[is_a, ["a1", "a2"]].mean().tolist() == pytest.approx([0.5, 0.5], abs=0.1)
    np.testing.assert_allclose(table.sum(axis=1), 1)


def test_transitions_and_couplings_respect_lineage(overlapping_types):
    table = cs.get.transitions(overlapping_types, "group", n_paths=2000)
    assert table.loc["a", "b"] == table.loc["b", "a"] == 0
    matrix = cs.tl.couplings(overlapping_types, n_paths=6000)[0, 1].toarray()
    np.testing.assert_allclose(matrix.sum(1), 1)
    assert matrix[:150, 150:].sum() + matrix[150:, :150].sum() < 0.01 * matrix.sum()


def test_lineage_constrains_masked_cells_but_not_ingested_cells():
    adata = make_time_course([{"a": [time, 0], "b": [time, 0.4]} for time in range(2)])
    query, adata = adata[:20].copy(), adata[20:].copy()
    is_fitted = np.arange(adata.n_obs) >= 20
    cs.tl.fit_fbsde(adata, "time", mask_obs=is_fitted, lineage_key="group", lineage={"a": []}, progress=False)
    cs.tl.fates(adata, "group", n_paths=2000)
    assert not adata.obsm["fbsde_fates"]["b"][:130].any()
    cs.tl.ingest(query, adata, keep_basis=True)
    assert query.obsm["fbsde_fates"]["b"].mean() > 0.1


def test_forbidden_probability_is_reassigned_to_permitted_groups():
    counts = np.array([[0.03, 0.01, 0.95, 0.01], [0, 0, 2, 0], [0.5, 0.5, 0, 0]])
    is_permitted = np.array([[True, True, False], [True, True, False], [False, False, False]])
    expected = [[0.7425, 0.2475, 0, 0.01], [0.4, 1.6, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(_redistribute_forbidden_counts(counts, is_permitted, np.array([10, 40, 50])), expected)
