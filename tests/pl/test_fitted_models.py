import numpy as np
import pytest
import scanpy as sc
from matplotlib import pyplot as plt
from matplotlib.colors import to_rgba
from scipy.spatial import KDTree

import cellsde as cs
from tests.pl.artists import get_legend_colors, get_legend_labels, get_line_segments, get_quiver
from tests.support import assert_unchanged, fit_minimal_model

PLOTS = {
    "stream": lambda adata, **options: cs.pl.velocity_stream(adata, "umap", color="cell_type", density=0.7, **options),
    "arrows": lambda adata, **options: cs.pl.velocity_arrows(adata, color="Stem1", times=[2, 3], **options),
    "trajectories": lambda adata, **options: cs.pl.trajectories(adata, color="cell_type", n_paths=5, **options),
    "snapshots": lambda adata, **options: cs.pl.snapshots(adata, times=[3, 4], **options),
    "training": cs.pl.training,
    "speed": cs.pl.speed,
    "trends": lambda adata, **options: cs.pl.gene_trends(adata, None, "Stem1", **options),
    "density": lambda adata, **options: cs.pl.gene_density(adata, "Stem1", [0, 4], **options),
}
FILE_SIGNATURES = {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}


@pytest.mark.parametrize("name", PLOTS)
def test_plot_saves_in_each_format_without_modifying_adata(jump_diffusion, name, tmp_path):
    with assert_unchanged(jump_diffusion):
        figure = np.ravel(PLOTS[name](jump_diffusion, save=tmp_path / "plot.png"))[0].figure
    for suffix, signature in FILE_SIGNATURES.items():
        if suffix != "png":
            figure.savefig(tmp_path / f"plot.{suffix}", dpi=30)
        assert (tmp_path / f"plot.{suffix}").read_bytes().startswith(signature)


def test_streamlines_point_to_later_cells_and_stay_near_cells(fitted):
    ax = plt.gca()
    assert cs.pl.velocity_stream(fitted, "umap", ax=ax) is ax
    xy = fitted.obsm["X_umap"]
    starts, ends = get_line_segments(ax).transpose(1, 0, 2)
    tree, extent = KDTree(xy / np.ptp(xy, axis=0)), np.ptp(xy, axis=0)
    assert tree.query(ends / extent)[0].max() < 0.05
    direction = (ends - starts) / extent
    direction /= np.linalg.norm(direction, axis=1, keepdims=True) + 1e-12
    upstream_day, downstream_day = [
        fitted.obs["day"].to_numpy()[tree.query(starts / extent + step * direction, 50)[1]].mean(1)
        for step in (-0.05, 0.05)
    ]
    assert (downstream_day > upstream_day).mean() > 0.75


def test_velocity_arrows_are_recomputed_after_embedding_changes(fbsde):
    def compute_arrow_sum():
        quiver = get_quiver(cs.pl.velocity_arrows(fbsde, "umap"))
        return np.array([quiver.U.sum(), quiver.V.sum()])

    cs.tl.velocity(fbsde, "umap")
    original = compute_arrow_sum()
    fbsde.obsm["X_umap"] = -fbsde.obsm["X_umap"]
    np.testing.assert_allclose(compute_arrow_sum(), -original, atol=0.1 * np.linalg.norm(original))


def test_cell_colors_match_scanpy_in_time_subset(fbsde):
    ax = cs.pl.velocity_arrows(fbsde, color="cell_type", times=7)
    actual = get_legend_colors(ax)
    sc.pl.embedding(fbsde, "umap", color="cell_type", show=False)
    scanpy_colors = dict(zip(fbsde.obs["cell_type"].cat.categories, fbsde.uns["cell_type_colors"], strict=True))
    assert actual == {name: scanpy_colors[name] for name in ("Blood", "Muscle", "Neuron")}
    fbsde.uns["cell_type_colors"] = ["red"] * 4
    scatter = cs.pl.velocity_arrows(fbsde, color="cell_type", alpha=1).collections[0]
    assert tuple(scatter.get_facecolor()[0]) == to_rgba("red")


@pytest.mark.parametrize("options", [{}, {"legend_loc": "on data"}])
def test_group_names_are_drawn_literally(fbsde, options):
    names = ["_first", r"CD4+ $\nonsense$", "Neu/Mo", "a$b"]
    fbsde.obs["$x^$"] = fbsde.obs["cell_type"].cat.rename_categories(names)
    ax = cs.pl.velocity_arrows(fbsde, color="$x^$", **options)
    ax.figure.canvas.draw()
    assert set([text.get_text() for text in ax.texts] if options else get_legend_labels(ax)) == set(names)


def test_trajectories_draws_paths_and_jumps_at_their_coordinates(jump_diffusion):
    sim = cs.tl.simulate(jump_diffusion, [0, 1, 2], n_paths=2)
    sim.obs["jumps"] = [0, 0, 2, 0, 0, 0]
    ax = cs.pl.trajectories(jump_diffusion, sim, "pca")
    np.testing.assert_allclose(
        get_line_segments(ax), sim.obsm["X_pca"][[[0, 1], [1, 2], [3, 4], [4, 5]], :2], atol=1e-4
    )
    np.testing.assert_allclose(ax.collections[-1].get_offsets(), sim.obsm["X_pca"][[2], :2])
    assert get_legend_labels(ax) == ["jump"]


def test_trajectories_rejects_simulation_of_another_fit(fbsde):
    sim = cs.tl.simulate(fbsde, n_paths=2)
    with pytest.raises(ValueError, match="another fit"):
        cs.pl.trajectories(fit_minimal_model(fbsde, "day", "pca"), sim)


def test_one_dimensional_basis_is_drawn_against_time(make_moving_gaussian):
    adata = fit_minimal_model(make_moving_gaussian(velocity=(1.0,), n=20))
    ax = cs.pl.trajectories(adata, cs.tl.simulate(adata, [0, 4], n_paths=1))
    assert (ax.get_xlabel(), get_line_segments(ax)[0][:, 0].tolist()) == ("time", pytest.approx([0, 4]))


def test_gene_trends_match_observed_means(fbsde):
    sim = cs.tl.simulate(fbsde, sorted(set(fbsde.obs["day"])))
    cs.tl.cluster_paths(sim, 2)
    (ax,) = cs.pl.gene_trends(fbsde, sim, "Stem1")
    means = fbsde.to_df()["Stem1"].groupby(fbsde.obs["day"]).mean()
    assert get_legend_labels(ax) == ["cluster 0", "cluster 1", "all paths", "observed mean", "± 1 SD of the paths"]
    np.testing.assert_allclose(ax.collections[-1].get_offsets()[:, 1], means, rtol=1e-4)
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), means, atol=0.15)


def test_speed_draws_mean_velocity_norm(fbsde):
    speeds = fbsde.obs.assign(speed=np.linalg.norm(fbsde.obsm["fbsde_velocity_pca"], axis=1)).groupby("day")["speed"]
    np.testing.assert_allclose(cs.pl.speed(fbsde).lines[0].get_xydata(), speeds.mean().reset_index(), rtol=1e-4)


def test_scores_uses_only_times_that_all_methods_predict(fbsde):
    table = cs.tl.evaluate(fbsde, [3, 7], n_cells=30, baselines="straight OT")
    expected = table.query("time == 3 and method != 'sampling floor'")["w1"]
    assert sorted(bar.get_width() for bar in cs.pl.scores(table).patches) == pytest.approx(sorted(expected))
