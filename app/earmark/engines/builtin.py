"""The built-in speaker network, with the bundled weights or an operator's own."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load

from earmark_core.arrays import Frames
from earmark_core.features.utterance import Utterance
from earmark_core.network.encoder import SpeakerEncoder
from earmark_core.network.spectrogram import compute_spectrogram

BUNDLED_WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")


@dataclass(frozen=True)
class BuiltinEmbedder:
    """Embedding extractor on the built-in network. Instances with the same weights compare equal."""

    digest: str  # SHA-256 of the weights file
    network: SpeakerEncoder = field(compare=False, repr=False)

    def __call__(self, utterance: Utterance) -> Frames:
        """Return the L2-normalized embedding, with shape (1, n_dimensions)."""
        return self.network.embed_utterance(utterance)

    def compute_frame_features(self, utterance: Utterance) -> Frames:
        """Return the (n_frames, n_features) activations before pooling, one frame per 20 ms of speech."""
        return self.network.encode_frames(compute_spectrogram(utterance))


def load_builtin_embedder(path: Path | None = None) -> BuiltinEmbedder:
    """Load weights that `earmark train` wrote, by default the bundled ones. Raises ValueError for any other file."""
    path = path or BUNDLED_WEIGHTS_PATH
    try:
        data = path.read_bytes()
        network = SpeakerEncoder(load(data))
    except (OSError, SafetensorError, KeyError, ValueError) as error:  # KeyError: a dtype that NumPy lacks
        raise ValueError(f"cannot load {path} as weights of the built-in network: {error}") from error
    return BuiltinEmbedder(hashlib.sha256(data).hexdigest(), network)
