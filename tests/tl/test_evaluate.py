import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._evaluation.scoring import score_snapshot_predictions
from cellsde._models.fitting import fit_process
from tests.support import MINIMAL_SETTINGS, assert_unchanged, fit_minimal_model

pytestmark = pytest.mark.filterwarnings("ignore::cellsde.FitWarning")

MINIMAL_OPTIONS = {
    "settings": MINIMAL_SETTINGS["fbsde"],
    "n_cells": 30,
    "baselines": ["copy previous"],
    "progress": False,
}


def test_baseline_scores_match_closed_form_for_translation(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1, 4), velocity=(3.0, 4.0), n=200, width=0.05)
    table = cs.tl.evaluate(fit_minimal_model(adata, mask_obs=adata.obs["time"] != 1), [1, 4]).set_index(
        ["time", "method"]
    )
    assert table.loc[(1, "copy previous"), ["w1", "w2"]].tolist() == pytest.approx([5, 5], rel=0.01)
    assert table.loc[(4, "copy previous"), "energy"] == pytest.approx(40, rel=0.01)
    assert (table.loc[1].loc[["straight OT", "Waddington-OT", "Stationary-OT", "sampling floor"], "w1"] < 0.05).all()
    assert list(table.loc[4].index) == ["fbsde", "copy previous", "sampling floor"]
    assert table.groupby("time")["held_out"].all().to_dict() == {1: True, 4: False}


def test_fitted_model_scores_near_sampling_floor(fitted):
    with assert_unchanged(fitted):
        table = cs.tl.evaluate(fitted, n_cells=200, baselines="copy previous")
    floor_w1, baseline_w1, model_w1 = (
        table.groupby("method")["w1"].mean()[name] for name in ("sampling floor", "copy previous", table["method"][0])
    )
    assert model_w1 - floor_w1 < 0.35 * (baseline_w1 - floor_w1)


@pytest.fixture
def replicated_adata(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1, 2, 3), n=40)
    adata.obs["donor"] = np.where(adata.obs["time"] == 3, "A", np.tile(["A", "B"], 80))
    return adata


@pytest.mark.parametrize(
    ("hold_out", "expected_sizes", "expected_times"),
    [
        ("time", [120, 120], {"time 1": [1], "time 2": [2]}),
        ("cells", [128, 128], {"repeat 1": [1, 2, 3], "repeat 2": [1, 2, 3]}),
        ("sample", [100, 100], {"A": [1, 2], "B": [1, 2]}),
    ],
)
def test_each_fold_is_fitted_without_its_scored_cells(
    replicated_adata, monkeypatch, hold_out, expected_sizes, expected_times
):
    training_sets, scored_pairs, fit, score = [], [], fit_process, score_snapshot_predictions
    monkeypatch.setattr(
        "cellsde._evaluation.cross_validation.fit_process",
        lambda training_set, *args, **kwargs: training_sets.append(training_set) or fit(training_set, *args, **kwargs),
    )
    monkeypatch.setattr(
        "cellsde._evaluation.cross_validation.score_snapshot_predictions",
        lambda processes, training_set, target, **kwargs: (
            scored_pairs.append((training_sets[-1], target)) or score(processes, training_set, target, **kwargs)
        ),
    )
    with assert_unchanged(replicated_adata):
        table = cs.tl.cross_validate(
            replicated_adata,
            "time",
            "state",
            hold_out=hold_out,
            n_repeats=2 if hold_out == "cells" else None,
            sample_key="donor",
            **MINIMAL_OPTIONS,
        )
    assert [len(training_set.x) for training_set in training_sets] == expected_sizes
    assert not any(np.isin(target.x[:, 0], training_set.x[:, 0]).any() for training_set, target in scored_pairs)
    assert table.groupby("fold")["time"].unique().map(list).to_dict() == expected_times


def test_random_folds_hold_out_one_fifth_of_interior_times(make_moving_gaussian):
    table = cs.tl.cross_validate(
        make_moving_gaussian(range(12), n=10), "time", "state", hold_out="random_times", n_repeats=2, **MINIMAL_OPTIONS
    )
    assert table.groupby("fold")["time"].nunique().tolist() == [2, 2]
    assert table["time"].between(1, 10).all()


def test_grid_refits_stored_model_with_each_value(replicated_adata):
    fit_minimal_model(replicated_adata, kind="jump_diffusion")
    table = cs.tl.cross_validate(replicated_adata, times=3, grid={"intensity": [2, None]}, n_cells=20, progress=False)
    method_names = ["jump_diffusion (intensity=2)", "jump_diffusion (intensity=None)"]
    assert set(table["method"]) == {*method_names, "copy previous", "sampling floor"}
    assert table.set_index("method").loc[method_names[0], "intensity"] == 2
    assert table["w1"].is_unique


def test_overriding_n_comps_preserves_other_stored_fit_arguments(differentiation, monkeypatch):
    differentiation.layers["log"], differentiation.X = differentiation.X, 0 * differentiation.X
    fit_minimal_model(differentiation, "day", "X", layer="log", mask_var=differentiation.var["role"] == "driver")
    monkeypatch.setattr(
        "cellsde.tl._cross_validate.run_cross_validation",
        lambda observed, *args, **kwargs: pd.DataFrame(
            {"method": "", "x": observed.x.sum(0), "fold": "", "converged": True}
        ),
    )
    expected = differentiation.to_df("log").loc[:, differentiation.var["role"] == "driver"].sum()[:3]
    np.testing.assert_allclose(cs.tl.cross_validate(differentiation, n_comps=3)["x"], expected, rtol=1e-4)


def test_cross_validation_scores_are_independent_of_row_order(replicated_adata):
    tables = (
        cs.tl.cross_validate(adata, "time", "state", times=1, **MINIMAL_OPTIONS)
        for adata in (replicated_adata, replicated_adata[::-1])
    )
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": 3}, "can't hold out"),
        ({"hold_out": "sample"}, "sample_key"),
        ({"n_repeats": 3}, "`n_repeats`"),
        ({"model": ["fbsde", "ou"], "velocity_key": "state"}, "`velocity_key`.*'ou'"),
        ({"model": "moscot"}, "`model`"),
        ({"grid": {"epochs": [1]}}, "no 'epochs'"),
        ({"n_cells": 10**6}, "`n_cells`"),
        ({"baselines": ["magic"]}, "`baselines`"),
        ({"mask_obs": np.arange(160) < 80}, "three time points"),
    ],
)
def test_cross_validate_rejects_invalid_arguments(replicated_adata, options, message):
    with pytest.raises(ValueError, match=message):
        cs.tl.cross_validate(replicated_adata, "time", "state", **options)


def test_cross_validate_reports_folds_that_fail_fit_check(make_moving_gaussian):
    adata = make_moving_gaussian((0, 1, 2, 3), velocity=(0.0,), width=0.1)
    adata.obsm["X_state"][300:450] += 5  # A linear SDE cannot make a Gaussian bimodal at one time.
    with pytest.warns(cs.FitWarning, match="1 of the 2 fits.*'ou, time 2'"):
        table = cs.tl.cross_validate(
            adata, "time", "state", model="ou", **MINIMAL_OPTIONS | {"settings": {"n_updates": 30}}
        )
    assert table.query("method == 'ou'").set_index("fold")["converged"].to_dict() == {"time 1": True, "time 2": False}
    assert table.query("method != 'ou'")["converged"].isna().all()
