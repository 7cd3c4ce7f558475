"""Blockwise scoring, which bounds memory for any number of speakers and any probe length."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames


def iter_chunks(frames: Frames, size: int = 512) -> Iterator[Frames]:
    """Iterate over consecutive chunks of frames.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    size : int, default=512
        Frames per chunk. The last chunk may be shorter.

    Returns
    -------
    iterator of ndarray of shape (chunk_size, n_features)
    """
    return (frames[start : start + size] for start in range(0, len(frames), size))


def stack_arrays(array_dicts: Sequence[Arrays]) -> Arrays:
    """Stack same-named arrays along a new first axis.

    Parameters
    ----------
    array_dicts : sequence of dict of str to ndarray
        Dictionaries with equal keys and shapes.

    Returns
    -------
    dict of str to ndarray of shape (len(array_dicts), ...)
    """
    return {name: np.array([arrays[name] for arrays in array_dicts]) for name in array_dicts[0]}


def concatenate_arrays(array_dicts: Sequence[Arrays]) -> Arrays:
    """Concatenate same-named arrays along their first axis.

    Parameters
    ----------
    array_dicts : sequence of dict of str to ndarray
        Dictionaries with equal keys, and equal shapes after the first axis.

    Returns
    -------
    dict of str to ndarray
    """
    return {name: np.concatenate([arrays[name] for arrays in array_dicts]) for name in array_dicts[0]}


def combine_in_blocks(
    combine: Callable[[Sequence[Arrays]], Arrays], array_dicts: Sequence[Arrays], size: int = 64
) -> list[Arrays]:
    """Combine array dictionaries into blocks, which bounds the working memory of scoring.

    Parameters
    ----------
    combine : callable
        `stack_arrays` or `concatenate_arrays`.
    array_dicts : sequence of dict of str to ndarray
        Usually speaker models.
    size : int, default=64
        Dictionaries per block.

    Returns
    -------
    list of dict of str to ndarray
    """
    return [combine(array_dicts[start : start + size]) for start in range(0, len(array_dicts), size)]


def compute_mean_outputs(
    compute_outputs: Callable[[Arrays, Frames], Floats], blocks: Sequence[Arrays], frames: Frames
) -> Floats:
    """Average each unit's output over the frames.

    Parameters
    ----------
    compute_outputs : callable
        Maps a block and a chunk of frames to (n_block_units, chunk_size) outputs.
    blocks : sequence of dict of str to ndarray
    frames : ndarray of shape (n_frames, n_features)

    Returns
    -------
    ndarray of shape (n_units,)
        The units of all blocks, in order.
    """
    totals = [
        np.concatenate([compute_outputs(block, chunk).sum(axis=1) for block in blocks]) for chunk in iter_chunks(frames)
    ]
    return np.sum(totals, axis=0) / len(frames)
