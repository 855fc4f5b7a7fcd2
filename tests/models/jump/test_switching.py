import numpy as np
import pytest

import cellsde as cs
from cellsde._coupling.connected_components import find_connected_components
from cellsde._coupling.coupling import couple_snapshots
from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._models.jump.switching import find_switches

TIME = np.repeat([0.0, 1, 2, 3], 600)


def estimate_switch_rates(position, branch_offset=0, **observation_fields):
    """Return the mean switch rate per cell of each interval, for a unit Gaussian that moves along axis 0.

    Each cell is displaced by `8 * position` along axis 1 and by `5 * branch_offset` along axis 2.
    """
    rng = np.random.default_rng(1)
    x = rng.normal(np.column_stack(np.broadcast_arrays(2 * TIME, 8 * position, 5 * branch_offset, 0)))
    time_course = NormalizedTimeCourse.from_observations(Observations(x, TIME, **observation_fields), rng)
    coupling = couple_snapshots(time_course, rng, learn_growth=True)
    snapshot_components = list(map(find_connected_components, time_course.cells, coupling.mixtures, strict=True))
    rates = np.zeros(3)
    for switch in find_switches(time_course, coupling, snapshot_components):
        np.testing.assert_allclose(switch.displacement * time_course.units.scale, [0, 8, 0, 0], atol=0.6)
        rates[switch.interval_index] += switch.rate * switch.source_mask.mean() / time_course.units.duration
    return rates


def sample_waiting_times(rate=0.4):
    return np.random.default_rng(0).exponential(1 / rate, len(TIME))


def sample_bernoulli(probability):
    return np.random.default_rng(2).random(len(TIME)) < probability


@pytest.mark.parametrize("initial_fraction", [0, 0.05])
def test_switch_rate_is_recovered(initial_fraction):
    expected = 0.4 * (1 - initial_fraction) * np.exp(-0.4 * np.arange(3))
    np.testing.assert_allclose(
        estimate_switch_rates((sample_waiting_times() < TIME) | sample_bernoulli(initial_fraction)), expected, rtol=0.2
    )


def test_switch_is_restricted_to_its_branch():
    is_upper_branch = sample_bernoulli(0.5)
    rates = estimate_switch_rates(
        (sample_waiting_times() < TIME) & is_upper_branch, branch_offset=(2 * is_upper_branch - 1) * TIME.clip(max=1)
    )
    np.testing.assert_allclose(rates, 0.2 * np.exp(-0.4 * np.arange(3)), rtol=0.3)


@pytest.mark.parametrize(
    "position",
    [
        sample_bernoulli(1 / (1 + 9 / 2.5**TIME)),
        sample_bernoulli(0.3) * TIME.clip(max=1),
        (TIME - sample_waiting_times()).clip(0, 1),
    ],
    ids=["growth", "branching", "continuous conversion"],
)
def test_growth_branching_and_continuous_conversion_yield_no_switch(position):
    assert not estimate_switch_rates(position).any()


def test_lineage_constraint_prevents_switch():
    has_switched = sample_waiting_times() < TIME
    permitted = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 1]], bool)
    assert not estimate_switch_rates(has_switched, group=has_switched.astype(int), permitted=permitted).any()


def test_known_growth_is_not_detected_as_switch():
    is_on = sample_bernoulli(-np.expm1(-0.4 * TIME)) & (TIME > 0)
    log_ratios = np.log(np.expm1(0.4 * np.array([1, 2, 3])))
    growth_rates = np.append(0, np.diff(log_ratios, append=log_ratios[-1]))[TIME.astype(int)]
    assert estimate_switch_rates(is_on).all()
    assert not estimate_switch_rates(is_on, growth=is_on * growth_rates).any()


@pytest.mark.filterwarnings("ignore::cellsde.FitWarning")
def test_skewed_snapshot_causes_no_spurious_growth():
    adata = cs.datasets.switching(500)
    x, time = adata.obsm["X_state"], adata.obs["time"].to_numpy()
    # The skewed snapshot needs many Gaussians, which are all coupled to the two of the next snapshot.
    x[time == 2, 0] = 5 + np.exp(0.6 * (x[time == 2, 0] - 6))
    cs.tl.fit_jump_diffusion(adata, "time", "state", settings={"n_updates": 1}, progress=False)
    assert cs.get.model(adata).intensity > 0.1
    # The true growth rate is 0. The log ratio of two counts of 130 cells, as in the smallest population, has a standard
    # error of 0.12. The bound is specific to this dataset, where the maximum is 0.19: it holds for 8 of 20 data seeds.
    assert adata.obs["jump_diffusion_growth"].abs().max() < 0.3
    # The FBSDE has no switches, so it needs growth. Over 20 data seeds, the fraction of dying cells, which are the
    # outliers of the skewed snapshot, is 0.005 (SD 0.003, maximum 0.01).
    cs.tl.fit_fbsde(adata, "time", "state", settings={"n_updates": 0}, progress=False)
    assert (adata.obs.loc[time == 2, "fbsde_growth"] < -1).mean() < 0.02


def test_outlier_death_rate_does_not_spread_to_population():
    adata = cs.datasets.switching(n_dims=10, branching=True, rng=103)
    cs.tl.fit_jump_diffusion(adata, "time", "state", settings={"n_updates": 1}, progress=False)
    assert adata.obs["jump_diffusion_growth"][adata.obs["time"] == 0].min() > -1
