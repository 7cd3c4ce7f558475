"""Sampling of training data for one-vs-rest models (survey 5, Fig. 9)."""

from collections.abc import Sequence

import numpy as np

from earmark_core.arrays import Frames, Ints

_POOL_FRAMES = 12_000


def sample_frames(frames: Frames, max_frames: int, rng: np.random.Generator) -> Frames:
    """Sample frames without replacement.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    max_frames : int
        Sample size. With no more frames than this, `frames` is returned unchanged.
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    ndarray of shape (min(n_frames, max_frames), n_features)
    """
    return frames if len(frames) <= max_frames else frames[rng.choice(len(frames), max_frames, replace=False)]


def pool_frames(speakers: Sequence[Frames], rng: np.random.Generator, size: int = _POOL_FRAMES) -> tuple[Frames, Ints]:
    """Pool an equal number of frames from every speaker, or all frames of a speaker who has fewer.

    Parameters
    ----------
    speakers : sequence of ndarray of shape (n_frames, n_features)
        Training frames of each speaker.
    rng : numpy.random.Generator
        Source of randomness.
    size : int, default=12000
        Total number of frames, rounded up to a multiple of the number of speakers.

    Returns
    -------
    frames : ndarray of shape (n_pooled, n_features)
    speaker_labels : ndarray of shape (n_pooled,)
        Index into `speakers` of each frame.
    """
    speaker_samples = [sample_frames(frames, -(-size // len(speakers)), rng) for frames in speakers]
    speaker_labels = np.repeat(np.arange(len(speaker_samples)), [len(frames) for frames in speaker_samples])
    return np.concatenate(speaker_samples), speaker_labels
