"""Recognition of any selection of windows, without extracting their features again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np

from earmark_core.arrays import Frames
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.features.utterance import Utterance

MAX_JOINED_WINDOWS = 8  # more speech does not improve a decision


@dataclass(frozen=True, eq=False)
class _JoinedWindows(Utterance):
    # Not an argument of `__init__`, so a copy or a segment has no windows and extracts its own features.
    windows: list[Utterance] = field(default_factory=list, init=False, repr=False)

    @override
    def get_features(self, extractor: Callable[[Utterance], Frames]) -> Frames:
        if not self.windows:
            return super().get_features(extractor)
        return np.concatenate([window.get_features(extractor) for window in self.windows])

    @override
    def split_evenly(self, n_parts: int) -> list[Utterance]:
        return list(self.windows) or super().split_evenly(n_parts)


def join_windows(windows: Sequence[Utterance]) -> Utterance:
    """Concatenate windows into an utterance whose features are their cached features, one after another.

    Parameters
    ----------
    windows : sequence of Utterance
        At least one. At most `MAX_JOINED_WINDOWS` are used, evenly spaced.
    """
    if len(windows) == 1:
        return windows[0]
    selected_windows = subsample_evenly(windows, MAX_JOINED_WINDOWS)
    joined = _JoinedWindows.concatenate(selected_windows)
    joined.windows.extend(selected_windows)
    return joined
