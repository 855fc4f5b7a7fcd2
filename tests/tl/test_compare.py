import anndata as ad
import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from tests.support import MINIMAL_SETTINGS, assert_unchanged

pytestmark = pytest.mark.filterwarnings("ignore::cellsde.FitWarning")
MINIMAL_OPTIONS = {
    "condition_key": "condition",
    "settings": MINIMAL_SETTINGS["fbsde"],
    "n_resamples": 6,
    "progress": False,
}


def make_experiment(speeds, times=(1, 2), cell_count=160):
    """Return a common snapshot at time 0, and per condition a Gaussian that moves along axis 0 at its `speeds` entry.

    `obs["position"]` is "ahead" where that coordinate exceeds 1.5.
    """
    design = [("shared", 0, 0), *((condition, time, speed) for condition, speed in speeds.items() for time in times)]
    obs = pd.DataFrame(design, columns=["condition", "time", "speed"]).loc[np.arange(len(design)).repeat(cell_count)]
    x = 0.3 * np.random.default_rng(0).normal(size=(len(obs), 2)) + np.outer(obs["time"] * obs["speed"], [1, 0])
    obs = obs.assign(position=np.where(x[:, 0] > 1.5, "ahead", "behind"), well=np.arange(len(obs)) % 4)
    return ad.AnnData(obs=obs.reset_index(drop=True).rename(index=str), obsm={"X_state": x})


def run_comparison(adata, **options):
    return cs.tl.compare(adata, "time", "state", **MINIMAL_OPTIONS | options)


def test_slower_condition_differs_in_speed_and_fate_but_second_control_does_not():
    adata = make_experiment({"control": 1.5, "drug": 0.5, "mock": 1.5})
    with assert_unchanged(adata), pytest.warns(UserWarning, match="not that the condition is the cause"):
        table = run_comparison(adata, groupby="position")
    assert (table.attrs["reference"], table.attrs["unit"]) == ("control", "cells")
    assert table.attrs["times"] == {"drug": [0, 1, 2], "mock": [0, 1, 2]}
    np.testing.assert_allclose(table["difference"], table["value"] - table["reference"])
    drug_rows = table.query("condition == 'drug' and group == 'behind'")
    for row, expected in [(drug_rows.query("quantity == 'speed'"), -1), (drug_rows.query("fate == 'ahead'"), -0.95)]:
        assert row["difference"].item() == pytest.approx(expected, abs=0.2)
        assert row["high"].item() < 0
    assert table.query("condition == 'mock'")["pval_adj"].min() > 0.05


def test_fate_difference_interval_is_clipped_to_valid_range():
    adata = make_experiment({"control": 0.8, "drug": 0.7}, cell_count=30)
    with pytest.warns(UserWarning, match="not that the condition is the cause"):
        interval_bounds = run_comparison(adata, groupby="position", n_resamples=2).query("quantity == 'fate'")[
            ["low", "high"]
        ]
    assert interval_bounds.abs().max(axis=None) == 1


def test_difference_between_variable_replicates_is_significant_only_when_paired():
    adata = make_experiment({"control": 1.0, "drug": 1.3}, times=(1,), cell_count=800)
    adata.obsm["X_state"][:, 0] += 0.5 * adata.obs["well"] * adata.obs["time"]
    adata.obs["animal"] = adata.obs["condition"].astype(str) + adata.obs["well"].astype(str)
    paired, unpaired = (run_comparison(adata, sample_key=key, n_resamples=8) for key in ("well", "animal"))
    assert paired.attrs["unit"] == "replicates"
    assert paired.attrs["n_replicates"] == {"control": 4, "drug": 4}
    assert paired[["quantity", "group"]].to_numpy().tolist() == [["speed", "all"]]
    assert paired["pval"].item() < 0.05 < unpaired["pval"].item()


def test_conditions_are_compared_at_common_times():
    adata = make_experiment({0.0: 1, 0.5: 1}, cell_count=40)
    adata.obs["condition"] = pd.to_numeric(adata.obs["condition"], errors="coerce")
    mask = (adata.obs["condition"] != 0) | (adata.obs["time"] < 2)
    with pytest.warns(UserWarning, match="40 cells of '0.5' are excluded"):
        table = run_comparison(adata, mask_obs=mask, reference=0, sample_key="well", n_resamples=2)
    assert table.attrs["times"] == {"0.5": [0, 1]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"condition_key": "dose"}, "no column 'dose'"),
        ({"condition_key": "time"}, "no time courses to compare"),
        ({"reference": "shared"}, "'shared' is not a condition .* Choose from 'a', 'b'"),
        ({"groupby": "missing"}, "missing labels"),
        ({"model": "magic"}, "model"),
        ({"n_resamples": 0}, "n_resamples"),
        ({"settings": {"speed": 1}}, "has no 'speed'"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, message):
    adata = make_experiment({"a": 1, "b": 1}, cell_count=20)
    adata.obs["missing"] = np.nan
    with pytest.raises((KeyError, ValueError), match=message):
        run_comparison(adata, **arguments)
