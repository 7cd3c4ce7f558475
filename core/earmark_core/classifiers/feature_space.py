"""The feature space in which ADVQSI measures distortion. It is fitted to the group, so it suits any front end."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import linalg

from earmark_core.arrays import Arrays, Frames
from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.classifiers.codebooks import subsample_frames
from earmark_core.classifiers.eigenchannels import build_channel_compensator, fit_eigenchannels

# Each feature is divided by this power of its standard deviation. At 1, the noisiest features get too much weight.
STD_SCALING_EXPONENT = 0.6
# Each frame is divided by this power of its norm, which reduces the weight of outliers.
LENGTH_NORMALIZATION_EXPONENT = 0.5
CLIPS_PER_SPEAKER = 4
# Ratio of channel to speaker variance along an axis at which half of an outlying mean is removed.
CHANNEL_VARIANCE_RATIO = 3.0
OUTLIER_THRESHOLD_STDS = 2.5  # standard deviations of the enrollment clips' means


def fit_feature_space(
    enrollments: Sequence[EnrollmentFeatures], *, equalize_variances: bool, n_channels: int
) -> Arrays:
    """Fit a transform to zero mean and unit total variance, with optional normalization and channel compensation.

    Parameters
    ----------
    enrollments : sequence of EnrollmentFeatures
        One entry per speaker.
    equalize_variances : bool
        Whether to partially normalize feature variances and frame norms.
    n_channels : int
        Maximum number of eigenchannels. With 0, or without augmented clips, channels are not compensated.

    Returns
    -------
    dict of str to ndarray
        The transform, for `build_projector`.
    """
    frames = np.concatenate([subsample_frames(enrollment.concatenate_frames(), 1000) for enrollment in enrollments])
    std = np.maximum(frames.std(axis=0), 1e-3 * frames.std(axis=0).max() + 1e-12)
    gains = std ** -(STD_SCALING_EXPONENT * equalize_variances)
    space = {
        "centre": frames.mean(axis=0),
        "gains": gains / np.linalg.norm(gains * std),
        "compression": np.array([LENGTH_NORMALIZATION_EXPONENT * equalize_variances], np.float32),
    }
    pairs = [
        (_scale_frames(space, clip), _scale_frames(space, augmented_clip))
        for enrollment in enrollments
        for clip, augmented_clips in zip(enrollment.clips[:CLIPS_PER_SPEAKER], enrollment.augmentations, strict=False)
        for augmented_clip in augmented_clips
    ]
    if not (pairs and n_channels):
        return space
    n_clips = sum(min(len(enrollment.clips), CLIPS_PER_SPEAKER) for enrollment in enrollments)
    space |= _fit_channel_axes(pairs, n_clips)
    shrunk_pairs = [
        (_shrink_outlying_mean(space, clip), _shrink_outlying_mean(space, augmented_clip))
        for clip, augmented_clip in pairs
    ]
    return space | fit_eigenchannels(shrunk_pairs, n_channels)


def build_projector(space: Arrays) -> Callable[[Frames], Frames]:
    """Build a function that projects one utterance into the feature space.

    Parameters
    ----------
    space : dict of str to ndarray
        Result of `fit_feature_space`.

    Returns
    -------
    callable
        Maps (n_frames, n_features) frames to projected frames of the same shape.
    """
    remove_channel = build_channel_compensator(space) if "eigenchannels" in space else None

    def project_utterance(utterance: Frames) -> Frames:
        frames = _scale_frames(space, utterance)
        if remove_channel:
            frames = remove_channel(_shrink_outlying_mean(space, frames))
        return frames / (np.linalg.norm(frames, axis=1, keepdims=True) + 1e-6) ** space["compression"]

    return project_utterance


def _scale_frames(space: Arrays, frames: Frames) -> Frames:
    return (frames - space["centre"]) * space["gains"]


def _fit_channel_axes(pairs: Sequence[tuple[Frames, Frames]], n_clips: int) -> Arrays:
    """Fit axes on which clip means have unit variance, and a back-projection weighted by channel dominance."""
    pair_means = np.array([[frames.mean(axis=0) for frames in pair] for pair in pairs], float)
    clean_means, augmented_means = pair_means.swapaxes(0, 1)
    speaker_covariance = clean_means.T @ clean_means / len(pairs)
    channel_covariance = (augmented_means - clean_means).T @ (augmented_means - clean_means) / len(pairs)
    # With few clips, the speaker variance is underestimated in most directions.
    speaker_covariance += np.diag(
        (len(speaker_covariance) / n_clips) ** 2 * speaker_covariance.diagonal()
        + 0.02 * channel_covariance.diagonal()
        + 1e-9
    )
    ratios, axes = linalg.eigh(channel_covariance, speaker_covariance)
    back_projection = (ratios**2 / (ratios**2 + CHANNEL_VARIANCE_RATIO**2))[:, None] * (axes.T @ speaker_covariance)
    return {"line_axes": axes.astype(np.float32), "line_returns": back_projection.astype(np.float32)}


def _shrink_outlying_mean(space: Arrays, frames: Frames) -> Frames:
    """Shrink an utterance mean that is far from the group's, as for a telephone call after wideband enrollment.

    Such a shift moves frames into the wrong regions, where eigenchannels cannot model it. Typical means are almost
    unchanged.
    """
    projected_mean = frames.mean(axis=0) @ space["line_axes"]
    shrinkage = 1 - 1 / (1 + (projected_mean / OUTLIER_THRESHOLD_STDS) ** 4)
    return frames - projected_mean * shrinkage @ space["line_returns"]
