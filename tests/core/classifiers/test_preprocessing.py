import numpy as np
import pytest

from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.classifiers.knn import Knn
from earmark_core.classifiers.preprocessing import MAX_FRAMES


def preprocess_clips(clips, rng, **parameters):
    """Return each single-clip speaker's preprocessed frames, which `Knn` stores unchanged."""
    model = Knn(max_frames=MAX_FRAMES, **parameters).fit([EnrollmentFeatures([clip], [[]]) for clip in clips], rng)
    return [speaker_model["frames"] for speaker_model in model.speakers]


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_full_whitening_gives_unit_covariance_at_any_scale(scale, rng):
    clips = np.float32(scale * (rng.normal(size=(2, 2000, 2)) @ [[3, 1], [0, 1]] + 5))
    frames = np.concatenate(preprocess_clips(clips, rng, whitening=1))
    np.testing.assert_allclose(np.cov(frames.T), np.eye(2), atol=0.03)
    np.testing.assert_allclose(frames.mean(axis=0), 0, atol=1e-3)


def test_full_mean_removal_cancels_channel_offset(rng):
    clip = rng.standard_normal((50, 3), np.float32)
    np.testing.assert_allclose(*preprocess_clips([clip, clip + np.float32([4, -2, 1])], rng, mean_removal=1), atol=1e-4)


@pytest.mark.parametrize("std", [0, 1])
def test_constant_features_stay_finite(std, rng):
    clips = rng.standard_normal((2, 20, 3), np.float32) * np.float32([std, 0, 0])
    assert np.isfinite(preprocess_clips(clips, rng, whitening=1)).all()


def test_long_enrollment_is_subsampled_in_evenly_spaced_segments(rng):
    ramp = np.arange(3 * MAX_FRAMES, dtype=np.float32)[:, None]
    frames, _ = preprocess_clips([ramp, ramp], rng, whitening=0)
    steps = np.diff(frames[:, 0])
    assert len(frames) == MAX_FRAMES
    assert np.mean(steps < 1.5 * steps.min()) > 0.98
    assert np.ptp(frames) / np.median(steps) == pytest.approx(len(ramp), rel=0.01)
