"""Time arguments accept a snapshot's time with the rounding of tables and plots."""

import numpy as np
import pandas as pd
import pytest

import cellsde as cs
from cellsde._adata.read.times import resolve_rounded_times
from cellsde._adata.store.entries import load_fit
from tests.analytic import make_brownian_time_course, store_analytic_model

TIMES = (0.103219, 0.289318, 0.514007, 0.877654)


@pytest.fixture
def binned_adata():
    return store_analytic_model(make_brownian_time_course(40, times=TIMES))


@pytest.mark.parametrize(
    ("snapshots", "requested", "expected"),
    [
        (TIMES, [0.29, 0.289, 0.1, 0.88], [0.289318, 0.289318, 0.103219, 0.877654]),
        (TIMES, [0.28, 0.2894, 0.0, 1.0], [0.28, 0.2894, 0.0, 1.0]),
        ((279.2412451, 356.5625, 398.8014), [279, 356.562, 400], [279.2412451, 356.5625, 400]),
        ((0, 4.25, 10), [4, 4.2], [4, 4.2]),
    ],
)
def test_rounded_time_resolves_only_to_close_snapshot_with_many_digits(snapshots, requested, expected):
    assert resolve_rounded_times(np.array(requested, float), np.array(snapshots, float)).tolist() == expected


def test_rounded_and_exact_times_yield_equal_results(binned_adata):
    rounded, exact = (
        cs.get.transitions(binned_adata, "side", *interval, n_paths=400) for interval in ((0.29, 0.88), TIMES[1::2])
    )
    pd.testing.assert_frame_equal(rounded, exact)
    assert cs.get.composition(binned_adata, "side", times=[0.29, 0.289], n_paths=100)[
        "observed"
    ].sum() == pytest.approx(1)
    assert set(cs.tl.evaluate(binned_adata, times=0.29, baselines=())["time"]) == {TIMES[1]}
    assert not cs.pl.snapshots(binned_adata, times=0.29)[0, 0].texts
    cs.pl.transitions(binned_adata, "side", times=[0.1, 0.29, 0.88], n_paths=400)
    cs.pl.velocity_arrows(binned_adata, times=0.29)


def test_simulation_keeps_rounded_times_inside_its_time_range(binned_adata):
    simulation = cs.tl.simulate(binned_adata, [0.51, 0.6, 0.88], start_time=0.51, n_paths=10)
    assert simulation.obs["time"].unique().tolist() == [TIMES[2], 0.6, TIMES[3]]
    simulation = cs.tl.simulate(binned_adata, [0.1, 0.29], n_paths=10)
    assert simulation.obs["time"].unique().tolist() == [TIMES[0], 0.29]
    assert not any(
        panel.texts for panel in cs.pl.snapshots(binned_adata, simulation, times=[0.1, 0.29])[0]
    )  # No "not observed".
    backward_times = load_fit(binned_adata, None).parse_reported_times("times", [0.29, 0.51], start=TIMES[2])
    assert backward_times.tolist() == [0.29, TIMES[2]]
