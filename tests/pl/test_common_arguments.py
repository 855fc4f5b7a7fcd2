"""Arguments and behaviour that are common to all plots."""

import inspect

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from matplotlib.colors import to_hex

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.support import assert_unchanged

MATHTEXT_NAME = r"_a $\nonsense$"
EFFECT_TABLE = pd.DataFrame(
    {
        "gene": MATHTEXT_NAME,
        "fate": [MATHTEXT_NAME, "b"],
        "rank": 1,
        "correlation": 0.5,
        "change": [0.1, -0.1],
        "std_error": 0.02,
    }
)
COMPARISON_TABLE = pd.DataFrame(
    {
        "condition": ["a", MATHTEXT_NAME],
        "quantity": "speed",
        "group": MATHTEXT_NAME,
        "fate": None,
        "difference": 1,
        "low": -1,
        "high": 3,
    }
).assign(pval_adj=0.5)
PLOTS = {
    "cascade": lambda adata, **options: cs.pl.cascade(adata, "side", MATHTEXT_NAME, n_paths=100, **options),
    "compare": lambda adata, **options: cs.pl.compare(COMPARISON_TABLE, **options),
    "composition": lambda adata, **options: cs.pl.composition(
        adata, "side", times=[0, 1], n_paths=100, stacked=True, **options
    ),
    "drivers": lambda adata, **options: cs.pl.drivers(EFFECT_TABLE, **options),
    "fates": lambda adata, **options: cs.pl.fates(adata, groups=MATHTEXT_NAME, **options),
    "gene_trends": lambda adata, **options: cs.pl.gene_trends(
        adata, None, [MATHTEXT_NAME, "b"], groupby="side", gene_symbols="symbol", **options
    ),
    "perturbation": lambda adata, **options: cs.pl.perturbation(EFFECT_TABLE, **options),
    "trajectories": lambda adata, **options: cs.pl.trajectories(
        adata, groupby="side", color=MATHTEXT_NAME, gene_symbols="symbol", **options
    ),
    "transitions": lambda adata, **options: cs.pl.transitions(adata, "side", n_paths=100, **options),
}


@pytest.fixture(scope="module")
def brownian_adata():
    adata = store_analytic_model(make_brownian_time_course(60))
    adata.obs["side"] = adata.obs["side"].cat.rename_categories([MATHTEXT_NAME, "b"])
    adata.var["symbol"] = [MATHTEXT_NAME, "b"]
    cs.tl.fates(adata, "side", n_paths=100)
    return adata


@pytest.mark.parametrize("name", cs.pl.__all__)
def test_plot_accepts_title_and_color_options(name):
    parameters = inspect.signature(getattr(cs.pl, name)).parameters
    assert "title" in parameters
    assert {"style", "options"} & set(parameters)


@pytest.mark.parametrize("name", PLOTS)
def test_plot_draws_labels_literally_without_modifying_adata(brownian_adata, name):
    with assert_unchanged(brownian_adata):
        figure = np.ravel(PLOTS[name](brownian_adata, title="$\\title$", cmap="magma"))[0].figure
    figure.draw_without_rendering()
    texts = [text.get_text() for text in figure.findobj(matplotlib.text.Text)]
    assert "$\\title$" in texts
    assert name in {"cascade", "fates"} or MATHTEXT_NAME in texts


def test_color_map_and_palette_override_defaults(brownian_adata):
    assert cs.pl.fates(brownian_adata, groups="b", color_map="magma").collections[0].cmap.name == "magma"
    ax = cs.pl.composition(brownian_adata, "side", times=[0, 1], n_paths=100, palette={"b": "lime"})
    assert to_hex(ax.lines[1].get_color()) == "#00ff00"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"save": "a.docx"}, ValueError),
        ({"save": "absent/a.png"}, ValueError),
        ({"cmap": "jam"}, ValueError),
        ({"palette": ["jam"]}, ValueError),
        ({"palette": []}, ValueError),
        ({"save": 3}, TypeError),
        ({"cmap": 3}, TypeError),
        ({"palette": 3}, TypeError),
        ({"title": 3}, TypeError),
        ({"ax": 3}, TypeError),
        ({"colour": "a"}, TypeError),
    ],
)
def test_invalid_option_raises_before_figure_is_created(brownian_adata, options, error):
    with pytest.raises(error, match=next(iter(options))):
        cs.pl.composition(brownian_adata, "side", **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize("name", ["compare", "drivers", "perturbation", "scores"])
def test_table_plot_rejects_wrong_type_and_missing_columns(name):
    with pytest.raises(TypeError, match=r"`table`.*not dict"):
        getattr(cs.pl, name)({})
    with pytest.raises(ValueError, match=r"`table`.*lacks the columns"):
        getattr(cs.pl, name)(pd.DataFrame({"other": [1]}))


def test_table_plot_rejects_empty_table():
    with pytest.raises(ValueError, match="has no rows"):
        cs.pl.drivers(EFFECT_TABLE.iloc[:0])


def test_plot_logs_default_basis_and_output_file(brownian_adata, caplog, tmp_path):
    with caplog.at_level("INFO", "cellsde.pl"):
        cs.pl.fates(brownian_adata, save=tmp_path / "fates.png")
    assert "default basis 'X'" in caplog.text
    assert str(tmp_path / "fates.png") in caplog.text


def test_intervals_use_table_limits_or_standard_errors():
    def get_first_interval(table):
        return cs.pl.perturbation(table).collections[0].get_segments()[0][:, 0]

    np.testing.assert_allclose(get_first_interval(EFFECT_TABLE), [0.0608, 0.1392], atol=1e-4)
    np.testing.assert_allclose(get_first_interval(EFFECT_TABLE.assign(low=-0.3, high=0.4)), [-0.3, 0.4])
