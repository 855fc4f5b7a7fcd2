import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex

import cellsde as cs
from tests.analytic import MEAN_EXPRESSION, make_brownian_time_course, make_snapshots, store_analytic_model
from tests.pl.artists import get_legend_labels
from tests.support import assert_unchanged

GROUP_NAMES, GROUP_COLORS = ["_Neu/Mo|", "CD4+ $x^$"], ["#0000ff", "#ff0000"]


@pytest.fixture(scope="module")
def brownian_adata():
    adata = store_analytic_model(make_brownian_time_course(300))
    adata.obs["side"] = adata.obs["side"].cat.rename_categories(GROUP_NAMES)
    adata.uns["side_colors"] = GROUP_COLORS
    cs.tl.fates(adata, "side", n_paths=3000)
    return adata


def test_fates_colors_cells_by_most_probable_fate(brownian_adata, tmp_path):
    with assert_unchanged(brownian_adata):
        ax = cs.pl.fates(brownian_adata, save=tmp_path / "a.pdf")
    scatter = max(ax.collections, key=lambda scatter: len(scatter.get_offsets()))
    centered_x, (red, _, blue, _) = scatter.get_offsets()[:, 0] - MEAN_EXPRESSION, scatter.get_facecolors().T
    assert np.corrcoef(centered_x, red - blue)[0, 1] > 0.8
    assert get_legend_labels(ax)[:2] == GROUP_NAMES


@pytest.mark.parametrize("name", [GROUP_NAMES[0], "_Neu|Mo|"])
def test_fates_draws_single_group_as_probability_with_unescaped_name(brownian_adata, name, tmp_path):
    ax = cs.pl.fates(brownian_adata, groups=name, save=tmp_path / "a.svg")
    np.testing.assert_allclose(ax.collections[0].get_array(), brownian_adata.obsm["exact_fates"].iloc[:, 0])
    assert ax.get_title().startswith(GROUP_NAMES[0])


@pytest.mark.parametrize(("source", "target"), [(0, 3), (3, 0)])
def test_transitions_bars_have_observed_fractions_in_both_time_directions(brownian_adata, source, target, tmp_path):
    ax = cs.pl.transitions(brownian_adata, "side", source, target, n_paths=3000, save=tmp_path / "a.png")
    for bars in ax.containers:
        assert [bar.get_height() for bar in bars[:2]] == pytest.approx([0.5, 0.5], abs=0.08)
        assert [to_hex(bar.get_facecolor()) for bar in bars[:2]] == GROUP_COLORS
    assert set(GROUP_NAMES) <= {text.get_text() for text in ax.texts}
    assert [label.get_text() for label in ax.get_xticklabels()] == ["time 0", "time 3"]


def test_attractors_draws_fixed_points_and_path_at_their_coordinates(tmp_path):
    x = np.random.default_rng(0).uniform([-1, 0], [1, 0.7], size=(400, 2))
    adata = store_analytic_model(make_snapshots(x, np.repeat([0.0, 2.0], 200)), drift="double_well", sigma=0.2)
    path = cs.tl.most_probable_path(adata, [-1, 0], [1, 0], n_steps=20)
    ax = cs.pl.attractors(adata, path=path, color="time", save=tmp_path / "a.pdf")
    np.testing.assert_allclose([text.xy for text in ax.texts], [[-1, 0], [1, 0], [0, 0.6]], atol=1e-3)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), path.obsm["X"])


def test_fates_rejects_unknown_group_and_missing_result(brownian_adata):
    with pytest.raises(KeyError, match="Baso"):
        cs.pl.fates(brownian_adata, groups="Baso")
    with pytest.raises(KeyError, match=r"`tl\.ancestors`"):
        cs.pl.fates(brownian_adata, fates_key="exact_ancestors")


@pytest.mark.parametrize(
    ("points", "error", "message"),
    [
        ("umap", TypeError, "Expected a DataFrame, not str"),
        (pd.DataFrame({"kind": ["saddle"]}), ValueError, "lacks the columns 'position'"),
        (pd.DataFrame({"kind": ["saddle"], "position": [np.zeros(3)]}), ValueError, r"shape \(3,\).*needs \(2,\)"),
    ],
)
def test_attractors_rejects_invalid_points(brownian_adata, points, error, message):
    with pytest.raises(error, match=message):
        cs.pl.attractors(brownian_adata, points)


@pytest.mark.filterwarnings("ignore:Most ancestors of")
@pytest.mark.parametrize("stored_colors", [["#111111", *GROUP_COLORS], None])
def test_drivers_and_perturbation_use_colors_of_fate_column(stored_colors):
    adata = store_analytic_model(make_brownian_time_course(200))
    adata.obs["side"] = adata.obs["side"].cat.set_categories(["early", "left", "right"])
    if stored_colors:
        adata.uns["side_colors"] = stored_colors
    cs.tl.fates(adata, "side", n_paths=2000)
    changes = cs.tl.perturb(adata, ["a", "b"], "side", screen=True, n_paths=100, n_matched=0, n_resamples=0)
    for ax in (cs.pl.drivers(cs.tl.drivers(adata, n_resamples=0)), cs.pl.perturbation(changes)):
        actual = [to_hex(handle.get_facecolor()[0]) for handle in ax.get_legend().legend_handles[:2]]
        assert actual == (GROUP_COLORS if stored_colors else [to_hex("C1"), to_hex("C2")])
