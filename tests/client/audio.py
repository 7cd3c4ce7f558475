"""Synthetic speech for tests that use the client."""

import numpy as np

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY

ALTO = sorted((VOICES_DIRECTORY / "enrol/synthetic-alto").iterdir())
MEZZO = sorted((VOICES_DIRECTORY / "enrol/synthetic-mezzo").iterdir())
PCM_OPTIONS = {"encoding": "s16le", "sample_rate": 8000}


def decode_to_pcm(paths):
    """Return the concatenated files in the format of `PCM_OPTIONS`."""
    samples = np.concatenate([decode_audio(path.read_bytes()).get_utterance().samples for path in paths])
    return (samples * 32767).astype("<i2").tobytes()
