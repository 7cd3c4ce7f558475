"""The layers of the time-delay neural network (TDNN), and the shapes of their weights."""

import math
from dataclasses import dataclass

import numpy as np

from earmark_core.arrays import Floats, Frames
from earmark_core.network.spectrogram import N_BANDS


@dataclass(frozen=True)
class Convolution:
    """A 1-D convolution over time with "same" zero padding and a ReLU.

    Parameters
    ----------
    n_inputs, n_outputs : int
        Numbers of channels.
    width : int
        Kernel width in frames; must be odd.
    stride : int
        Stride in frames.
    """

    n_inputs: int
    n_outputs: int
    width: int = 1
    stride: int = 1

    @property
    def fan_in(self) -> int:
        """Number of inputs per output value."""
        return self.width * self.n_inputs

    @property
    def is_residual(self) -> bool:
        """Whether the input is added to the output, before the ReLU."""
        return self.n_inputs == self.n_outputs and self.stride == 1

    def get_tap_slices(self, n_frames: int) -> list[slice]:
        """Return, for each kernel tap, its slice of the input padded by `width // 2` frames at each end.

        Parameters
        ----------
        n_frames : int
            Input length before padding.
        """
        return [slice(delay, delay + n_frames, self.stride) for delay in range(self.width)]

    def __call__(self, frames: Frames, weight: Floats, bias: Floats) -> Frames:
        """Apply the layer as one matrix product.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, n_inputs)
        weight : ndarray of shape (n_outputs, fan_in)
            Columns are ordered by tap, earliest frame first.
        bias : ndarray of shape (n_outputs,)

        Returns
        -------
        ndarray of shape (ceil(n_frames / stride), n_outputs)
        """
        padded = np.zeros((len(frames) + self.width - 1, self.n_inputs), np.float32)
        padded[self.width // 2 :][: len(frames)] = frames
        output = np.hstack([padded[tap] for tap in self.get_tap_slices(len(frames))]) @ weight.T
        output += bias
        if self.is_residual:
            output += frames
        return np.maximum(output, 0, out=output)


CONVOLUTIONS = (
    Convolution(N_BANDS, 224, width=3),
    Convolution(224, 224, width=3, stride=2),
    Convolution(224, 224, width=3),
    Convolution(224, 224),
    Convolution(224, 640),
)
FRAME_STRIDE = math.prod(layer.stride for layer in CONVOLUTIONS)  # input frames per output frame
N_FRAME_FEATURES = CONVOLUTIONS[-1].n_outputs
N_DIMENSIONS = 192
VARIANCE_FLOOR = 1e-3

WEIGHT_SHAPES = {
    **{f"convolution{n}.weight": (layer.n_outputs, layer.fan_in) for n, layer in enumerate(CONVOLUTIONS)},
    **{f"convolution{n}.bias": (layer.n_outputs,) for n, layer in enumerate(CONVOLUTIONS)},
    "projection.weight": (N_DIMENSIONS, 2 * N_FRAME_FEATURES),
    "projection.bias": (N_DIMENSIONS,),
}
