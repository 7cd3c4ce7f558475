"""Blind segmentation of a phrase into subwords, without a language or phone model (survey 8)."""

import numpy as np

from earmark_core.arrays import Frames, Ints

_MIN_FRAMES = 2
_MIN_GAIN = 0.03  # fraction of the total scatter that an additional subword must explain


def segment_phrase(frames: Frames, max_segments: int) -> Ints:
    """Find the boundaries that minimize the within-segment scatter, by dynamic programming.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    max_segments : int
        Segments are added up to this number, while each explains more than 3% of the total scatter.

    Returns
    -------
    ndarray of shape (n_frames,)
        Non-decreasing segment index of each frame.
    """
    centered = frames - frames.mean(axis=0, dtype=np.float64)
    sums = np.pad(centered.cumsum(axis=0), ((1, 0), (0, 0)))
    boundaries = np.arange(len(sums))
    lengths = boundaries - boundaries[:, None]
    # explained_scatter[i, j] is the scatter that the mean of frames[i:j] accounts for.
    explained_scatter = np.sum((sums - sums[:, None]) ** 2, axis=-1) / np.maximum(lengths, 1)
    explained_scatter[lengths < _MIN_FRAMES] = -np.inf
    best = explained_scatter[0]
    backpointers: list[Ints] = []
    while len(backpointers) + 1 < max_segments:
        extended = best[:, None] + explained_scatter
        if extended[:, -1].max() - best[-1] <= _MIN_GAIN * np.sum(centered**2):
            break
        best = extended.max(axis=0)
        backpointers.append(extended.argmax(axis=0))
    segments = np.zeros(len(frames), int)
    boundary = len(frames)
    for backpointer in reversed(backpointers):
        boundary = backpointer[boundary]
        segments[boundary:] += 1
    return segments
