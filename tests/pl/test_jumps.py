import numpy as np
import pytest
from matplotlib.patches import FancyArrowPatch

import cellsde as cs
from tests.support import assert_unchanged, fit_minimal_model


def get_arrow_endpoints(ax):
    """Return the tail and the tip of every arrow, with shape (count, 2, 2)."""
    # The path is a quadratic curve of three vertices, followed by the head, whose second vertex is the tip.
    patches = [artist for artist in ax.get_children() if isinstance(artist, FancyArrowPatch)]
    return np.array([patch.get_path().vertices[[0, 4]] for patch in patches])


def test_jumps_draws_arrows_from_unswitched_to_switched_cells():
    adata = fit_minimal_model(cs.datasets.switching(400, (0, 1, 2), rate=0.5), kind="jump_diffusion")
    with assert_unchanged(adata):
        ax = cs.pl.jumps(adata, "state", n_arrows=12)
    tails, tips = get_arrow_endpoints(ax).transpose(1, 0, 2)
    assert len(tails) == 12
    assert (tails[:, 1] < 3.5).all()
    np.testing.assert_allclose(tips - tails, np.tile([0, 7], (12, 1)), atol=0.5)
    scatter = next(artist for artist in ax.collections if artist.get_array() is not None)
    has_switched = scatter.get_offsets()[:, 1] > 3.5
    assert scatter.get_array()[has_switched].mean() < 0.02
    assert scatter.get_array()[~has_switched].mean() == pytest.approx(0.5, rel=0.25)


def test_jumps_reports_fit_without_jumps(make_moving_gaussian):
    adata = fit_minimal_model(make_moving_gaussian(n=50), kind="jump_diffusion")
    ax = cs.pl.jumps(adata)
    assert ax.get_title() == "the fit has no jumps"
    assert not len(get_arrow_endpoints(ax))
    with pytest.raises(ValueError, match="`n_arrows`"):
        cs.pl.jumps(adata, n_arrows=-1)
