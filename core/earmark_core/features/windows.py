"""The windows of an utterance, whose embeddings recognition and the checks around it share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from earmark_core.features.utterance import VAD_FRAMES_PER_SECOND, Utterance

WINDOW_SECONDS = 3.0


@dataclass(frozen=True, eq=False)
class _WindowedUtterance(Utterance):
    # Not an argument of `__init__`, so a copy or a segment is split anew.
    windows: list[Utterance] = field(default_factory=list, init=False, repr=False)


def get_windows(utterance: Utterance) -> Sequence[Utterance]:
    """Split `utterance` into consecutive windows of equal net speech, about `WINDOW_SECONDS` each.

    Every call returns the same objects, so features are extracted once per window. An utterance too short for two
    windows is its own only window.
    """
    if isinstance(utterance, _WindowedUtterance) and utterance.windows:
        return utterance.windows
    n_windows = round(utterance.seconds / WINDOW_SECONDS)
    return utterance.split_evenly(n_windows) if n_windows > 1 else [utterance]


def reuse_windows(utterance: Utterance, earlier_windows: Sequence[Utterance]) -> Utterance:
    """Return `utterance` with `earlier_windows` as its first windows, so that their features are not extracted again.

    Parameters
    ----------
    utterance : Utterance
    earlier_windows : sequence of Utterance
        The windows of a prefix of `utterance`. The last is not reused if the rest is too short for a window.
    """
    windows, n_frames = list(earlier_windows), int(utterance.is_speech.sum())
    while windows and utterance.seconds - sum(window.seconds for window in windows) < 0.75 * WINDOW_SECONDS:
        windows.pop()
    if not windows:
        return utterance
    remainder = utterance.slice_speech(round(sum(w.seconds for w in windows) * VAD_FRAMES_PER_SECOND), n_frames)
    windowed = _WindowedUtterance(utterance.samples, utterance.is_speech, utterance.snr_db, utterance.defects)
    windowed.windows.extend([*windows, *get_windows(remainder)])
    return windowed
