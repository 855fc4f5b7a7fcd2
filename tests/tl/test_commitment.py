import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._adata.results.groups import Probabilities
from cellsde._adata.store.entries import load_fit
from tests.analytic import make_brownian_time_course, store_analytic_model


def test_brownian_branching_time_matches_arcsine_law():
    """The separation at time t is 2/π arcsin((1 + t) / 4), which is 1/2 at t = 2√2 − 1."""
    adata = store_analytic_model(make_brownian_time_course(600, times=(0.0, 1.5, 2.0, 3.0)))
    cs.tl.fates(adata, "side", n_paths=6000)
    table = cs.tl.commitment(adata)
    np.testing.assert_allclose(table["time"], 2 * np.sqrt(2) - 1, atol=0.25)
    entropy = adata.obs["exact_entropy"].groupby(adata.obs["time"]).mean()
    assert entropy.is_monotonic_decreasing
    assert entropy[3] == 0 < entropy[0] < np.log(2)


def test_branching_times_distinguish_early_and_late_branches():
    adata = store_analytic_model(make_brownian_time_course(30, times=(0.0, 1.0, 2.0, 3.0)))
    fate_codes, time = np.arange(120) % 3, adata.obs["time"].to_numpy()[:, None]
    adata.obs["fate"] = pd.Categorical.from_codes(fate_codes, list("ABC"))
    probabilities_after_first_branch = np.array([[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]])[fate_codes]
    probabilities = np.select([time < 1, time < 3], [1 / 3, probabilities_after_first_branch], np.eye(3)[fate_codes])
    table = pd.DataFrame(probabilities, adata.obs_names, list("ABC")).assign(unassigned=0.0)
    fit = load_fit(adata, None)
    Probabilities(table, "fate", 3.0).write_table(adata, fit, fit.match_cells(adata), "exact_fates")
    branching_times = cs.tl.commitment(adata).set_index("fate")
    np.testing.assert_allclose(branching_times, [[0.5, 0, 1], [7 / 3, 2, 3], [7 / 3, 2, 3]])
    assert adata.obs["exact_entropy"].iloc[0] == pytest.approx(np.log(3))


def test_commitment_requires_fates_after_first_snapshot():
    adata = store_analytic_model(make_brownian_time_course(30))
    with pytest.raises(KeyError, match=r"Run `tl.fates` first"):
        cs.tl.commitment(adata)
    cs.tl.ancestors(adata, "side", n_paths=100)
    with pytest.raises(ValueError, match="after the first snapshot"):
        cs.tl.commitment(adata, fates_key="exact_ancestors")


def test_branching_time_is_missing_for_fate_with_one_cell():
    adata = store_analytic_model(make_brownian_time_course(60))
    adata.obs["fate"] = adata.obs["side"].astype(str).where(adata.obs_names != adata.obs_names[-1], "singleton")
    cs.tl.fates(adata, "fate", n_paths=1000)
    table = cs.tl.commitment(adata)
    assert table.set_index("fate")["time"].isna().to_dict() == {"left": False, "right": False, "singleton": True}
    assert table.attrs["skipped"] == ["singleton"]
