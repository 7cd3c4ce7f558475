"""The speaker embedding network: convolutions, statistics pooling and a linear projection."""

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, l2_normalize
from earmark_core.features.utterance import Utterance
from earmark_core.network.layers import CONVOLUTIONS, VARIANCE_FLOOR, WEIGHT_SHAPES
from earmark_core.network.spectrogram import compute_spectrogram


class SpeakerEncoder:
    """The embedding network. It has no mutable state, so it is thread-safe.

    Parameters
    ----------
    weights : dict of str to ndarray

    Raises
    ------
    ValueError
        If `weights` does not match `WEIGHT_SHAPES` or is not finite.
    """

    def __init__(self, weights: Arrays) -> None:
        for name in sorted(weights.keys() | WEIGHT_SHAPES.keys()):
            actual_shape = weights[name].shape if name in weights else "absent"
            expected_shape = WEIGHT_SHAPES.get(name, "absent")
            if actual_shape != expected_shape:
                raise ValueError(f"array {name} is {actual_shape} and should be {expected_shape}")
            if not np.isfinite(weights[name]).all():
                raise ValueError(f"array {name} is not finite")
        self.weights = {name: np.asfortranarray(array, np.float32) for name, array in weights.items()}

    def embed_utterance(self, utterance: Utterance) -> Frames:
        """Return the L2-normalized embedding of the speech in `utterance`, of shape (1, N_DIMENSIONS)."""
        return self.compute_embedding(self.encode_frames(compute_spectrogram(utterance)))[None]

    def encode_frames(self, spectrogram: Frames) -> Frames:
        """Apply the convolutional layers.

        Parameters
        ----------
        spectrogram : ndarray of shape (n_frames, N_BANDS)

        Returns
        -------
        ndarray of shape (ceil(n_frames / 2), N_FRAME_FEATURES)
        """
        frames = spectrogram
        for n, layer in enumerate(CONVOLUTIONS):
            frames = layer(frames, self.weights[f"convolution{n}.weight"], self.weights[f"convolution{n}.bias"])
        return frames

    def compute_embedding(self, frames: Frames) -> Floats:
        """Pool the mean and standard deviation over time, and project them to an embedding.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, N_FRAME_FEATURES)
            Output of `encode_frames`.

        Returns
        -------
        ndarray of shape (N_DIMENSIONS,)
            Embedding with unit L2 norm.
        """
        statistics = np.concatenate([frames.mean(axis=0), np.sqrt(frames.var(axis=0) + VARIANCE_FLOOR)])
        return l2_normalize(self.weights["projection.weight"] @ statistics + self.weights["projection.bias"])
