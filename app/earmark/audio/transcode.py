"""Conversion of any accepted audio to a WAV file that browsers can play."""

import io
import wave
from collections.abc import Iterable, Sequence

import numpy as np

from earmark.base.memory_budget import current_reservation
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ


def encode_mono_wav(blocks: Iterable[Sequence[Floats]]) -> memoryview:
    """Return 16-bit PCM with a 44-byte header. Each of `blocks` has one array per channel, at `RATE_HZ`."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        for channels in blocks:
            writer.writeframes(np.rint(32767 * _mix_channels(channels)).astype(np.int16).tobytes())
            if reservation := current_reservation.get():
                reservation.set_bytes("decoded", buffer.tell())
    return buffer.getbuffer()


def _mix_channels(channels: Sequence[Floats]) -> Floats:
    """Sum `channels` without clipping. A channel of opposite polarity is inverted, so that it does not cancel."""
    mixture = channels[0]
    for samples in channels[1:]:
        mixture = mixture - samples if np.vecdot(mixture, samples) < 0 else mixture + samples
    return mixture / np.abs(mixture).max(initial=1)
