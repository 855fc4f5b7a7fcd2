"""Plots reproduce the statistics of populations, and mark out-of-support or omitted data."""

import numpy as np
import pytest
from matplotlib import pyplot as plt
from PIL import Image

import cellsde as cs
from tests.analytic import MEAN_EXPRESSION, make_brownian_time_course, store_analytic_model
from tests.pl.artists import get_line_segments, get_texts
from tests.support import fit_minimal_model


def test_snapshots_marks_out_of_support_cells_on_bounded_embedding():
    adata = make_brownian_time_course(100)
    adata.obsm["X_umap"] = np.tanh(adata.X - MEAN_EXPRESSION)
    axes = cs.pl.snapshots(store_analytic_model(adata, drift="wind"), basis="umap", times=[0, 3])
    assert get_texts(axes[1]) == ["", "100% far"]


def test_snapshots_draws_all_times_or_reports_omitted_count():
    adata = store_analytic_model(make_brownian_time_course(10, times=np.arange(7.0)))
    assert get_texts(cs.pl.snapshots(adata)[0]) == [f"time {time}" for time in range(7)]
    assert "2 of 7 times" in get_texts(cs.pl.snapshots(adata, ax=plt.subplots(2, 2)[1]))


def test_gene_density_has_measured_zero_fraction_in_both_histograms():
    adata = make_brownian_time_course(500)
    adata.obsm["X_state"] = adata.X.copy()
    adata.X = adata.X.clip(0) * (np.random.default_rng(1).random(adata.shape) < 0.5)
    ((ax,),) = cs.pl.gene_density(store_analytic_model(adata, "state"), "a", 3)
    observed, simulated = ax.collections[0].get_paths()[0].vertices, ax.lines[0].get_xydata()
    zero_fraction = (adata.X[adata.obs["time"] == 3, 0] == 0).mean()
    assert observed[:, 1].max() == pytest.approx(zero_fraction)
    assert simulated[1, 1] == pytest.approx(zero_fraction, abs=0.06)


def test_velocity_stream_is_restricted_to_mask_obs():
    adata = store_analytic_model(make_brownian_time_course(300), drift="wind")
    ax = cs.pl.velocity_stream(adata, mask_obs=adata.obs["side"] == "right")
    assert get_line_segments(ax)[..., 0].min() > MEAN_EXPRESSION - 0.5


@pytest.fixture(scope="module")
def growing_adata():
    adata = make_brownian_time_course(300)
    adata.obs["rate"] = np.where(adata.obs["side"] == "right", 0.3, 0.0)
    return store_analytic_model(adata, growth_key="rate")


@pytest.mark.parametrize("divide", [False, True])
def test_typical_paths_and_gene_trends_end_in_their_group(growing_adata, divide):
    sim = cs.tl.simulate(growing_adata, [0, 1, 2, 3], n_paths=300, divide=divide, obs_keys="side")
    final_positions = [
        line.get_xydata()[-1, 0] - MEAN_EXPRESSION
        for line in cs.pl.trajectories(growing_adata, sim, groupby="side").lines
    ]
    # The growing group has the wider path, which is drawn first.
    assert final_positions[0] > 1 > -1 > final_positions[1]
    (ax,) = cs.pl.gene_trends(growing_adata, sim, "a", groupby="side")
    last_snapshot = growing_adata[growing_adata.obs["time"] == 3]
    observed = last_snapshot.to_df()["a"].groupby(last_snapshot.obs["side"]).mean()
    np.testing.assert_allclose([line.get_ydata()[-1] for line in ax.lines], observed)


def test_transitions_bars_have_observed_fractions_at_every_time(growing_adata):
    ax = cs.pl.transitions(growing_adata, "side", n_paths=500)
    heights = [[bar.get_height() for bar in bars[:2]] for bars in ax.containers]
    expected = growing_adata.obs.groupby("time")["side"].value_counts(normalize=True, sort=False).unstack()
    np.testing.assert_allclose(heights, expected)


def test_animate_writes_gif_and_has_html_representation(growing_adata, tmp_path):
    animation = cs.pl.animate(growing_adata, color="side", n_frames=3, save=tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames == 3
    assert "<script" in animation._repr_html_()


def test_cascade_orders_drivers_before_markers(fbsde):
    genes = [label.get_text() for label in cs.pl.cascade(fbsde, "cell_type", "Blood", n_paths=2000).get_yticklabels()]
    driver_ranks, marker_ranks = (
        [i for i, gene in enumerate(genes) if role in gene] for role in ("BloodDriver", "BloodMarker")
    )
    assert len(driver_ranks) >= 3
    assert max(driver_ranks) < min(marker_ranks)


def test_plots_report_fate_with_one_cell():
    adata = store_analytic_model(make_brownian_time_course(200))
    adata.obs["fate"] = adata.obs["side"].astype(str).where(adata.obs_names != adata.obs_names[-1], "rare")
    cs.tl.fates(adata, "fate", n_paths=2000)
    assert "too few cells for rare" in get_texts(cs.pl.drivers(cs.tl.drivers(adata, n_resamples=0)))
    assert "too few cells for rare" in get_texts(cs.pl.gene_trends(adata, genes="a", groupby="fate"))
    assert get_texts(cs.pl.cascade(adata, "fate", "rare", n_paths=2000))[-1].endswith("only 1 cell")
    assert "only" not in get_texts(cs.pl.cascade(adata, "fate", "left", n_paths=2000))[-1]


def test_snapshots_titles_do_not_overlap_with_long_time_key():
    adata = make_brownian_time_course(20, times=(279.2412, 356.5625, 398.8014))
    adata.obs["embryo_time_binned"] = adata.obs["time"]
    panels = cs.pl.snapshots(fit_minimal_model(adata, "embryo_time_binned", "X"))[0]
    panels[0].figure.draw_without_rendering()
    first, second = (panel.title.get_window_extent() for panel in panels[:2])
    assert first.x1 < second.x0
