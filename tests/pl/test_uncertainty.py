"""Plots of refits, and of several conditions."""

import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.analytic import make_brownian_time_course, store_analytic_model
from tests.pl.artists import get_quiver
from tests.support import fit_minimal_model


@pytest.fixture(scope="module")
def two_model_adata(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1), velocity=(1.0, 0), n=400)
    adata.obs["slow"] = np.arange(adata.n_obs) % 2 == 0
    adata.obsm["X_state"][:, 0] += np.where(adata.obs["slow"], 0, 2) * adata.obs["time"]
    fit_minimal_model(adata, mask_obs=adata.obs["slow"], key_added="slow")
    return fit_minimal_model(adata, mask_obs=~adata.obs["slow"], key_added="fast")


def test_panels_of_several_models_have_common_limits_and_speed_scale(two_model_adata):
    slow, fast = cs.pl.velocity_arrows(two_model_adata, key=["slow", "fast"])
    assert (slow.get_title(), fast.get_title()) == ("slow", "fast")
    assert slow.axis() == fast.axis()
    assert np.median(get_quiver(fast).U) / np.median(get_quiver(slow).U) == pytest.approx(3, rel=0.25)
    assert len(cs.pl.velocity_stream(two_model_adata, key=["slow", "fast"], color="slow")) == 2


def test_velocity_arrows_are_lighter_at_low_confidence(two_model_adata):
    adata = two_model_adata.copy()
    adata.obs["slow_velocity_confidence"] = (adata.obsm["X_state"][:, 1] > 0).astype(float)
    quiver = get_quiver(cs.pl.velocity_arrows(adata, key="slow"))
    lightness = quiver.get_facecolor()[:, :3].mean(1)
    assert lightness[quiver.Y > 0.5].max() < 0.3 < 0.6 < lightness[quiver.Y < -0.5].min()


def test_fates_and_transitions_draw_uncertainty_of_refits():
    adata = store_analytic_model(make_brownian_time_course(100))
    adata.obs["kind"] = np.where(np.arange(adata.n_obs) >= adata.n_obs - 2, "a/few", adata.obs["side"])
    cs.tl.fates(adata, "kind", n_paths=500)
    with pytest.raises(KeyError, match=r"Run `tl\.resample`"):
        cs.pl.fates(adata, sd=True)
    cs.tl.resample(adata, 6)
    cs.tl.fates(adata, "kind", n_paths=500)
    actual = cs.pl.fates(adata, groups="a/few", sd=True).collections[0].get_array()
    np.testing.assert_allclose(actual, adata.obsm["exact_fates_sd"]["a|few"])
    ribbons = cs.pl.transitions(adata, "kind", 0, 3, n_paths=2000).collections
    assert sum(ribbon.get_hatch() is None for ribbon in ribbons) == 4 < len(ribbons)


def test_compare_draws_intervals_and_open_markers_for_nonsignificant_rows():
    table = pd.DataFrame(
        {"quantity": ["fate", "fate", "speed"], "fate": ["x", "y", None], "difference": [0.3, -0.01, 2.0]}
    ).assign(condition="drug", group="stem", low=[0.2, -0.1, 1], high=[0.4, 0.1, 3], pval_adj=[0.01, 0.9, 0.01])
    fates, speed = cs.pl.compare(table)
    assert [label.get_text() for label in fates.get_yticklabels()] == ["stem → x", "stem → y"]
    assert speed.collections[0].get_segments()[0][:, 0].tolist() == [1, 3]
    assert fates.collections[2].get_offsets()[:, 0].tolist() == [-0.01]
    assert "1 of 2 rows" in cs.pl.compare(table, "fate", n_rows=1)[0].get_xlabel()
    with pytest.raises(KeyError, match="growth"):
        cs.pl.compare(table, "growth")
