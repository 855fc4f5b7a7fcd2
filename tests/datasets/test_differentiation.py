import numpy as np
import pandas as pd
import pytest

import cellsde as cs


@pytest.fixture(scope="module")
def large_dataset():
    return cs.datasets.differentiation(12_000, rng=1)


def compute_log_expression(adata):
    counts = adata.X.toarray()
    return np.log1p(counts / counts.sum(axis=1, keepdims=True) * 3000)


def test_counts_are_integers_determined_by_seed():
    first, repeated, other = (cs.datasets.differentiation(100, rng=seed) for seed in (3, 3, 4))
    assert first.shape == (100, 300)
    assert (first.X != repeated.X).nnz == 0
    assert (first.X != other.X).nnz > 0
    np.testing.assert_array_equal(first.X.data, first.X.data.round())


def test_true_fates_predict_cell_types_of_last_day(large_dataset):
    day, fates = large_dataset.obs["day"], large_dataset.obsm["true_fates"]
    final_types = large_dataset.obs["cell_type"][day == 7]
    np.testing.assert_allclose(fates.sum(axis=1), 1)
    np.testing.assert_array_equal(fates[day == 7].idxmax(axis=1), final_types)
    np.testing.assert_allclose(
        fates[day == 0].mean(), final_types.value_counts(normalize=True)[fates.columns], atol=0.04
    )


def test_ratio_of_committed_types_follows_growth_rates(large_dataset):
    cell_counts = pd.crosstab(large_dataset.obs["day"], large_dataset.obs["cell_type"])
    growth = large_dataset.obs.groupby("cell_type")["true_growth"].mean()
    log_ratio_slope = np.log(cell_counts["Blood"] / cell_counts["Neuron"]).loc[[5, 7]].diff().iloc[-1] / 2
    assert log_ratio_slope == pytest.approx(growth["Blood"] - growth["Neuron"], abs=0.08)


def test_true_velocity_matches_mean_change_between_days(large_dataset):
    day, x = large_dataset.obs["day"].to_numpy(), compute_log_expression(large_dataset)
    change = x[day == 1].mean(axis=0) - x[day == 0].mean(axis=0)
    velocity = large_dataset.layers["true_velocity"][day <= 1].mean(axis=0)
    assert np.corrcoef(change, velocity)[0, 1] > 0.95
    assert np.polyfit(velocity, change, 1)[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("fate", ["Blood", "Muscle", "Neuron"])
def test_drivers_correlate_with_fate_early_and_markers_late(large_dataset, fate):
    x, var = (
        pd.DataFrame(compute_log_expression(large_dataset), large_dataset.obs_names, large_dataset.var_names),
        large_dataset.var,
    )
    drivers, markers = (var.index[(var["role"] == role) & (var["fate"] == fate)] for role in ("driver", "marker"))
    early_correlation = x[large_dataset.obs["day"] == 1].corrwith(large_dataset.obsm["true_fates"][fate])
    late_correlation = x[large_dataset.obs["day"] == 7].corrwith(large_dataset.obsm["true_fates"][fate])
    assert early_correlation[drivers].min() > 0.7
    assert early_correlation[markers].abs().max() < 0.2
    assert late_correlation[markers].mean() > late_correlation[drivers].mean() > 0


@pytest.mark.parametrize(
    ("n_cells", "error_type"), [(0, ValueError), (5, ValueError), (100.5, TypeError), ("many", TypeError)]
)
def test_invalid_cell_count_raises(n_cells, error_type):
    with pytest.raises(error_type, match="n_cells"):
        cs.datasets.differentiation(n_cells)
