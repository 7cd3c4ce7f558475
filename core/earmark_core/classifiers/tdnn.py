"""The time-delay neural network (survey 5.3)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Floats, Frames
from earmark_core.classifiers.mlp import Mlp
from earmark_core.classifiers.preprocessing import NO_PREPROCESSING
from earmark_core.parameters import bounded_field


@dataclass(frozen=True, kw_only=True)
class Tdnn(Mlp):
    """MLP whose input also includes delayed frames.

    Parameters
    ----------
    n_delays : int
        Delayed frames appended to each frame.
    delay_frames : int
        Spacing of the delays, in frames.
    """

    paper: ClassVar[Mapping[str, Any]] = NO_PREPROCESSING | {"output": "sigmoid", "n_units": 128}

    n_delays: int = bounded_field(2, 1, 6, "Delayed copies of the input")
    delay_frames: int = bounded_field(2, 1, 10, "Delay between consecutive copies, in frames")

    @override
    def build_inputs(self, frames: Frames) -> Floats:
        """Append `n_delays` earlier frames to each frame, padding the start with the first frame."""
        frame_indices = np.arange(len(frames))[:, None] - self.delay_frames * np.arange(self.n_delays + 1)
        return frames[np.maximum(frame_indices, 0)].reshape(len(frames), -1)
