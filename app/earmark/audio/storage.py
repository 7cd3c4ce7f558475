"""The storage format and the content hash of enrollment audio."""

import hashlib
import io
import math
from typing import Self, override

import av
import numpy as np
from numpy.typing import NDArray

from earmark.audio.waveform import Waveform, require_speech
from earmark.base.errors import ApiError, ErrorCode
from earmark_core.arrays import Floats

MIN_RETAINED_SPEECH_FRACTION = 0.7
QUANTIZATION_BLOCK_SAMPLES = 2**18  # bounds the memory of the intermediate arrays


class CompressedWaveform(Waveform):
    """Holds its samples in the storage format, at about a quarter of their size, and decodes them on each access."""

    def __init__(
        self,
        samples: Floats,
        rate_hz: int,
        clipping: float = 0.0,
        lost_fraction: float = 0.0,
        source_rate_hz: int | None = None,
    ) -> None:
        self.rate_hz, self.source_rate_hz = rate_hz, source_rate_hz
        self.clipping, self.lost_fraction = clipping, lost_fraction
        original = Waveform(samples, rate_hz, clipping, lost_fraction)
        self.flac, self.content_hash = encode_flac(original), compute_content_hash(original)
        self._seconds = original.seconds

    @classmethod
    def from_waveform(cls, waveform: Waveform) -> Self:
        """Keep the utterance of `waveform`, so that results do not depend on the compression."""
        compressed = cls(
            waveform.samples, waveform.rate_hz, waveform.clipping, waveform.lost_fraction, waveform.source_rate_hz
        )
        compressed._utterance = waveform.get_utterance()
        return compressed

    @property
    @override
    def samples(self) -> Floats:  # type: ignore[override]
        return decode_flac(self.flac).samples

    @property
    @override
    def seconds(self) -> float:
        return self._seconds


def encode_flac(waveform: Waveform) -> bytes:
    """Encode as 16-bit FLAC. The encoding is deterministic, and lossless for 16-bit samples."""
    if isinstance(waveform, CompressedWaveform):
        return waveform.flac
    pcm, exponent = _quantize_samples(waveform)
    frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
    frame.sample_rate = waveform.rate_hz
    buffer = io.BytesIO()
    container_options = {"fflags": "+bitexact", "metadata_header_padding": "0"}
    with av.open(buffer, "w", "flac", container_options=container_options) as container:
        container.metadata.update(exponent=str(exponent), clipping=repr(float(waveform.clipping)))
        if waveform.lost_fraction:
            container.metadata.update(lost_fraction=repr(float(waveform.lost_fraction)))
        stream = container.add_stream("flac", waveform.rate_hz, layout="mono", format="s16")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def encode_speech_flac(waveform: Waveform) -> bytes:
    """Encode training audio, and raise `ApiError` if quantization removes too much of its speech.

    A stored recording without speech would make its group's training fail.
    """
    encoded = encode_flac(waveform)
    speech_seconds = require_speech(waveform).seconds
    if decode_flac(encoded).get_utterance().seconds < MIN_RETAINED_SPEECH_FRACTION * speech_seconds:
        detail = "The speech is too faint relative to the peak sample. Remove the click or DC offset from the file."
        raise ApiError(ErrorCode.INSUFFICIENT_SPEECH, detail)
    return encoded


def decode_flac(data: bytes) -> Waveform:
    """Decode the output of `encode_flac`, restoring the original level."""
    with av.open(io.BytesIO(data), "r", "flac") as container:
        pcm = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        samples = pcm.astype(np.float32)
        np.ldexp(samples, int(container.metadata["exponent"]), out=samples)
        rate_hz = container.streams.audio[0].codec_context.sample_rate
        lost_fraction = float(container.metadata.get("lost_fraction", 0))
        return Waveform(samples, rate_hz, float(container.metadata["clipping"]), lost_fraction)


def compute_content_hash(waveform: Waveform) -> bytes:
    """Return the SHA-256 of the rate and the quantized samples, which is independent of the upload's container."""
    if isinstance(waveform, CompressedWaveform):
        return waveform.content_hash
    content_hash = hashlib.sha256(waveform.rate_hz.to_bytes(4, "little"))
    content_hash.update(_quantize_samples(waveform)[0].astype("<i2", copy=False).data)
    return content_hash.digest()


def _quantize_samples(waveform: Waveform) -> tuple[NDArray[np.int16], int]:
    """Return `(pcm, exponent)` such that samples ≈ pcm · 2**exponent, and pcm spans 16 bits at any level."""
    samples = waveform.samples
    peak = float(max(samples.max(initial=0), -samples.min(initial=0)))
    _, exponent = math.frexp(peak * (1 - 2**-17))  # the factor lets a sample of exactly -1 map to -32768
    exponent -= 15
    pcm = np.empty(len(samples), np.int16)
    for start in range(0, len(samples), QUANTIZATION_BLOCK_SAMPLES):
        block = slice(start, start + QUANTIZATION_BLOCK_SAMPLES)
        pcm[block] = np.rint(np.ldexp(samples[block], -exponent)).clip(-32768, 32767)
    return pcm, exponent
