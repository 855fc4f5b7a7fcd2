"""Plots follow scanpy's figure settings, stored colours and presets."""

import anndata as ad
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib import pyplot as plt
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex
from PIL import Image
from scanpy.plotting.legacy import mpl_settings

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.pl.artists import get_legend_colors
from tests.support import assert_unchanged, fit_minimal_model

pytestmark = pytest.mark.filterwarnings("ignore:Most ancestors of")

R_INTEGER_NA = -(2**31)
COMPARISON = pd.DataFrame(
    {"condition": ["a"], "quantity": "speed", "group": "left", "fate": None, "difference": 1, "low": -1, "high": 3}
).assign(pval_adj=0.5)
#: Plots of cells on an embedding. scanpy draws the cells of some, and matplotlib those of the others.
EMBEDDING_PLOTS = {
    "attractors": lambda adata, **options: cs.pl.attractors(adata, **options),
    "fates": lambda adata, **options: cs.pl.fates(adata, **options),
    "snapshots": lambda adata, **options: cs.pl.snapshots(adata, times=[0, 3], **options),
    "trajectories": lambda adata, **options: cs.pl.trajectories(adata, color="side", n_paths=3, **options),
    "velocity_arrows": lambda adata, **options: cs.pl.velocity_arrows(adata, **options),
    "velocity_stream": lambda adata, **options: cs.pl.velocity_stream(adata, color="side", density=0.3, **options),
}
OTHER_PLOTS = {
    "animate": lambda adata: cs.pl.animate(adata, color="side", n_frames=2).to_jshtml(),
    "cascade": lambda adata: cs.pl.cascade(adata, "side", "left", n_paths=100),
    "compare": lambda adata: cs.pl.compare(COMPARISON),
    "composition": lambda adata: cs.pl.composition(adata, "side", times=[0, 1], n_paths=100),
    "drivers": lambda adata: cs.pl.drivers(cs.tl.drivers(adata, n_resamples=0)),
    "gene_density": lambda adata: cs.pl.gene_density(adata, "a", [0]),
    "gene_trends": lambda adata: cs.pl.gene_trends(adata, genes="a", groupby="side"),
    "jumps": lambda adata: cs.pl.jumps(
        fit_minimal_model(make_brownian_time_course(30), basis="X", kind="jump_diffusion")
    ),
    "perturbation": lambda adata: cs.pl.perturbation(
        cs.tl.perturb(adata, "a", "side", n_paths=100, n_matched=0, n_resamples=0)
    ),
    "scores": lambda adata: cs.pl.scores(pd.DataFrame({"method": ["model"], "time": 1, "w1": 0.5})),
    "speed": lambda adata: cs.pl.speed(adata),
    "training": lambda adata: cs.pl.training(fit_minimal_model(make_brownian_time_course(30), basis="X")),
    "transitions": lambda adata: cs.pl.transitions(adata, "side", n_paths=100),
}


@pytest.fixture(scope="module")
def _brownian_adata():
    adata = store_analytic_model(make_brownian_time_course(200))
    cs.tl.fates(adata, "side", n_paths=2000)
    return adata


@pytest.fixture
def adata(_brownian_adata):
    return _brownian_adata.copy()


@pytest.fixture(autouse=True)
def _restore_scanpy_settings(monkeypatch, tmp_path):
    for name in ("FRAMEON", "VECTOR_FRIENDLY"):
        monkeypatch.setattr(mpl_settings, name, getattr(mpl_settings, name))
    for name in ("autosave", "file_format_figs", "plot_suffix", "preset"):
        monkeypatch.setattr(sc.settings, name, getattr(sc.settings, name))
    monkeypatch.setattr(sc.settings, "figdir", tmp_path / "figures")
    with matplotlib.rc_context():
        yield


def get_scanpy_colors(adata, column):
    """Return the colour that scanpy draws for each group of `adata.obs[column]`."""
    return get_legend_colors(
        sc.pl.legacy.embedding(
            ad.AnnData(
                obs=adata.obs[[column]].copy(),
                obsm={"plane": adata.X[:, :2]},
                uns={key: value for key, value in adata.uns.items() if key.endswith("_colors")},
            ),
            "plane",
            color=column,
            show=False,
        )
    )


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize("name", EMBEDDING_PLOTS)
def test_embedding_plot_follows_frameon_and_vector_friendly(adata, name, is_enabled):
    sc.set_figure_params(frameon=not is_enabled, vector_friendly=is_enabled)
    axes = np.ravel(EMBEDDING_PLOTS[name](adata))
    scatters = [artist for ax in axes for artist in ax.collections if isinstance(artist, PathCollection)]
    assert {ax.axison for ax in axes} == {not is_enabled}
    assert {scatter.get_rasterized() for scatter in scatters if len(scatter.get_offsets()) > 20} == {is_enabled}


def test_footnote_is_below_axes_and_inside_figure_without_frame(adata):
    sc.set_figure_params(frameon=False)
    ax = cs.pl.snapshots(adata, ax=plt.subplots(2, 2, layout="constrained")[1])[-1, -1]
    ax.figure.draw_without_rendering()
    footnote_box = ax.texts[-1].get_window_extent()
    assert 0 <= footnote_box.y0 < footnote_box.y1 < ax.bbox.y0


def test_frameon_option_overrides_setting(adata):
    sc.set_figure_params(frameon=False)
    assert cs.pl.velocity_arrows(adata, frameon=True).axison


def test_figures_follow_scanpys_settings(adata):
    sc.set_figure_params(figsize=(3, 3), dpi_save=40, color_map="Greens", format="png", transparent=True)
    ax = cs.pl.velocity_arrows(adata, save=True)
    assert (list(ax.figure.get_size_inches()), ax.collections[0].cmap.name) == ([3, 3], "Greens")
    with Image.open(sc.settings.figdir / "velocity_arrows.png") as image:
        assert image.width < 140
        assert image.getpixel((0, 0))[3] == 0
    cs.pl.speed(adata, save=".pdf")
    assert (sc.settings.figdir / "speed.pdf").read_bytes().startswith(b"%PDF")


def test_autosave_writes_one_file_with_plot_suffix(adata):
    sc.settings.autosave, sc.settings.plot_suffix, sc.settings.file_format_figs = True, "_v2", "svg"
    adata.uns["side_colors"] = ["grey80", "firebrick3"]
    ax = cs.pl.velocity_arrows(adata, color="side")
    cs.pl.speed(adata, save=False)
    assert [path.name for path in sc.settings.figdir.iterdir()] == ["velocity_arrows_v2.svg"]
    assert plt.fignum_exists(ax.figure.number)


@pytest.mark.parametrize(
    "stored_colors",
    [
        np.array(["grey80", "firebrick3"], dtype=object),
        ["red", "gold2"],
        ["red"],
        ["red", "green", "blue"],
        [(0.0, 0.2, 1.0), (1.0, 0.4, 0.0)],
        ["#ff000080", "tab:green"],
    ],
    ids=["r_names", "mixed_names", "too_few", "too_many", "rgb", "rgba_hex"],
)
@pytest.mark.filterwarnings(r"ignore:\*c\* argument:UserWarning:scanpy")
def test_stored_colors_match_scanpy(adata, stored_colors):
    adata.uns["side_colors"] = stored_colors
    expected = get_scanpy_colors(adata, "side")
    with assert_unchanged(adata):
        assert get_legend_colors(cs.pl.velocity_arrows(adata, color="side")) == expected
        assert get_legend_colors(cs.pl.fates(adata)).items() >= expected.items()
        assert get_legend_colors(cs.pl.drivers(cs.tl.drivers(adata, n_resamples=0))) == expected


def test_stored_mapping_colors_groups_by_name(adata, tmp_path):
    adata.uns["side_colors"] = {"absent": "black", "right": "grey80"}
    expected = {"left": to_hex("C0"), "right": "#cccccc"}
    assert get_legend_colors(cs.pl.velocity_arrows(adata, color="side")) == expected
    sim = cs.tl.simulate(adata, [0, 1], n_paths=10, obs_keys="side")
    sim.write_h5ad(tmp_path / "sim.h5ad")
    legend = cs.pl.trajectories(adata, ad.read_h5ad(tmp_path / "sim.h5ad"), path_color="side").get_legend()
    assert [to_hex(line.get_color()) for line in legend.legend_handles] == list(expected.values())


def test_scalar_color_applies_to_single_group(adata):
    adata.obs["batch"], adata.uns["batch_colors"] = "first", "red"
    assert get_legend_colors(cs.pl.velocity_arrows(adata, color="batch")) == {"first": "#ff0000"}


def test_constant_boolean_column_uses_color_of_true(adata):
    adata.obs["is_alive"], adata.uns["is_alive_colors"] = True, ["red", "blue"]
    assert get_legend_colors(cs.pl.velocity_arrows(adata, color="is_alive")) == {"True": "#0000ff"}


def test_invalid_stored_color_warns_and_uses_default_palette(adata):
    adata.uns["side_colors"] = ["red", "jam"]
    with pytest.warns(UserWarning, match="'jam'"):
        ax = cs.pl.velocity_arrows(adata, color="side")
    assert get_legend_colors(ax) == {"left": to_hex("C0"), "right": to_hex("C1")}


@pytest.mark.parametrize("palette", [["grey80", "red"], {"right": "red", "left": "grey80"}])
def test_palette_accepts_r_color_names(adata, palette):
    ax = cs.pl.velocity_arrows(adata, color="side", palette=palette)
    assert get_legend_colors(ax) == {"left": "#cccccc", "right": "#ff0000"}


def test_r_integer_na_is_missing_in_color_column(adata):
    adata.obs["count"] = np.resize(np.int32([R_INTEGER_NA, 1, 2]), adata.n_obs)
    adata.obs["cluster"], adata.uns["cluster_colors"] = adata.obs["count"].astype("category"), ["k", "red", "blue"]
    assert cs.pl.velocity_arrows(adata, color="count").collections[0].get_clim() == (1, 2)
    assert get_legend_colors(cs.pl.velocity_arrows(adata, color="cluster")) == {"1": "#ff0000", "2": "#0000ff"}


def test_color_reads_gene_from_seuratdisk_raw(adata):
    expected = np.arange(adata.n_obs, dtype=np.float32)
    raw_var = pd.DataFrame({"_index": ["a", "b", "raw_only"]}, index=["0", "1", "2"])
    adata.raw = ad.AnnData(np.column_stack([adata.X, expected]), obs=adata.obs[[]], var=raw_var)
    np.testing.assert_allclose(cs.pl.velocity_arrows(adata, color="raw_only").collections[0].get_array(), expected)


@pytest.mark.parametrize("name", cs.pl.__all__)
def test_plot_draws_under_scanpy_v2_preset(adata, name):
    try:
        sc.settings.preset = sc.Preset.ScanpyV2Preview
    except ImportError:
        pytest.skip("Requires the extra scanpy[scanpy2].")
    adata.uns["side_colors"] = ["grey80", "firebrick3"]
    result = (EMBEDDING_PLOTS | OTHER_PLOTS)[name](adata)
    assert "<script" in result if name == "animate" else all(ax.has_data() for ax in np.ravel(result))
