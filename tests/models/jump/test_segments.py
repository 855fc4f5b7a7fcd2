import numpy as np
import pytest
import torch

from cellsde._data.observations import Observations
from cellsde._data.time_course import NormalizedTimeCourse
from cellsde._models.jump.segments import Segmentation
from cellsde._models.jump.signal_directions import attenuate_noise_directions, compute_signal_axes


def make_segmentation(cell_counts, period=None, velocity=(1.0,)):
    rng, time = np.random.default_rng(0), np.repeat(np.arange(len(cell_counts), dtype=float), cell_counts)
    x = np.outer(time, velocity) + rng.normal(size=(len(time), len(velocity)))
    return Segmentation(NormalizedTimeCourse.from_observations(Observations(x, time), rng), period)


def test_small_snapshot_has_low_weight_and_is_skipped_by_extra_segment():
    weights = {
        (segment.source, segment.target): segment.weight for segment in make_segmentation([200, 5, 200]).segments
    }
    assert weights == pytest.approx({(0, 1): 1 / 12, (1, 2): 1 / 12, (0, 2): 10 / 12})


def test_periodic_segmentation_wraps_to_first_snapshot():
    segmentation = make_segmentation([60, 60, 60], period=1.5)
    assert [segment[:3] for segment in segmentation.segments] == [(0, 1, 0.5), (1, 2, 0.5), (2, 0, 0.5)]
    np.testing.assert_allclose(segmentation.build_time_grid(2), np.linspace(0, 1.5, 7))


def test_segments_of_long_time_course_cover_each_interval_equally():
    segmentation = make_segmentation([60] * 37)
    coverage_counts = [
        sum(segment.source <= k < segment.target for segment in segmentation.segments) for k in range(36)
    ]
    assert coverage_counts == [6] * 36
    np.testing.assert_array_equal(segmentation.build_time_grid(6), segmentation.time_course.times)


@pytest.mark.parametrize("dimension_count", [16, 200])
def test_attenuation_preserves_direction_of_motion_and_shrinks_others(dimension_count):
    direction = np.full(dimension_count, dimension_count**-0.5)
    signal_axes = compute_signal_axes(
        make_segmentation([500] * 3, velocity=3 * direction).sample_segment_cells(np.random.default_rng(0))
    )
    gains = attenuate_noise_directions(
        torch.eye(dimension_count, dtype=torch.float64), torch.tensor(signal_axes)
    ).numpy()
    assert direction @ gains @ direction > 0.9
    assert np.linalg.eigvalsh(gains)[:-1].mean() < 0.3
