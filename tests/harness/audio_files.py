"""Audio encoding in every format that PyAV can write, and byte-level mutation of the encoded files."""

import io
import wave
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr

from earmark.audio.decode import decode_audio
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ

type MultipartFiles = list[tuple[str, tuple[str, bytes]]]


@cache
def synthesize_speech(rate_hz: int = 8000) -> Floats:
    """Return 1.5 s of a harmonic signal: three syllables with falling pitch."""
    time_s = np.arange(12000) / 8000
    phase = 2 * np.pi * np.cumsum(160 - 30 * time_s - 60 * (time_s % 0.5)) / 8000
    samples = 0.15 * sum(np.sin(k * phase) / k for k in range(1, 20)) * np.sin(2 * np.pi * time_s) ** 2
    return soxr.resample(samples, 8000, rate_hz).astype(np.float32)


def write_track(container: Any, stream: Any, samples: Floats, rate_hz: int) -> None:
    planes = np.atleast_2d(samples).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(planes.T.reshape(1, -1).copy(), "flt", stream.codec_context.layout.name)
    frame.sample_rate, frame.pts = rate_hz, 0
    container.mux([*stream.encode(frame), *stream.encode(None)])


def encode_audio(
    *tracks: Floats,
    container_format: str = "wav",
    codec: str = "pcm_s16le",
    rate_hz: int = 8000,
    bit_rate: int | None = None,
    video_codec: str | None = None,
    **metadata: str,
) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", container_format, container_options={"fflags": "+bitexact"}) as container:
        container.metadata.update(metadata)
        streams: list[Any] = [
            container.add_stream(codec, rate_hz, layout=f"{len(np.atleast_2d(track))}c") for track in tracks
        ]
        for stream in streams:
            stream.codec_context.options = {"strict": "experimental"} | ({"b": str(bit_rate)} if bit_rate else {})
        if video_codec:
            video: Any = container.add_stream(video_codec, 25, width=16, height=16)
            video.codec_context.pix_fmt = "rgb24" if video_codec == "png" else "yuv420p"
            container.mux([*video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), "u1"))), *video.encode(None)])
        for stream, samples in zip(streams, tracks, strict=True):
            write_track(container, stream, samples, rate_hz)
    return file.getvalue()


FORMATS = [
    *[("wav", f"pcm_{name}", 8000) for name in ("u8", "s16le", "s24le", "s32le", "f32le", "f64le", "mulaw", "alaw")],
    *[("wav", name, 8000) for name in ("adpcm_ms", "adpcm_ima_wav", "adpcm_yamaha", "g726", "g723_1", "mp3")],
    ("wav", "g722", 16000), ("wav", "pcm_s16le", 11025), ("wav", "pcm_s16le", 192000), ("w64", "pcm_s16le", 8000),
    ("aiff", "pcm_s16be", 22050), ("au", "pcm_mulaw", 8000), ("caf", "alac", 8000), ("voc", "pcm_u8", 8000),
    ("flac", "flac", 8000), ("wv", "wavpack", 8000), ("tta", "tta", 8000), ("mp3", "mp3", 44100),
    ("adts", "aac", 16000), ("ac3", "ac3", 48000), ("ogg", "libopus", 48000), ("ogg", "flac", 8000),
    ("webm", "libopus", 48000), ("mp4", "aac", 16000), ("3gp", "aac", 8000), ("asf", "wmav2", 16000),
    ("flv", "nellymoser", 8000), ("avi", "mp3", 16000), ("mpegts", "mp2", 32000), ("mpeg", "mp2", 32000),
]  # fmt: skip


@cache
def encode_synthetic_speech(container_format: str, codec: str, rate_hz: int) -> bytes:
    bit_rate = {"g723_1": 6300, "g726": 32000, "wmav2": 32000, "mp2": 64000}.get(codec)
    return encode_audio(
        synthesize_speech(rate_hz), container_format=container_format, codec=codec, rate_hz=rate_hz, bit_rate=bit_rate
    )


def mutate_bytes(data: bytes, rng: np.random.Generator) -> bytes:
    mutated = bytearray(data[: rng.integers(1, len(data))] if rng.random() < 0.2 else data)
    for _ in range(rng.integers(1, 6)):
        offset = int(len(mutated) * rng.random() ** 6) * rng.choice(
            [1, 1, -1]
        )  # biased toward both ends, which hold headers
        patch = [rng.bytes(1), rng.bytes(4), bytes(4), b"\xff\xff\xff\x7f", b"\xff" * 4][rng.integers(5)]
        mutated[offset : offset + len(patch)] = patch
    return bytes(mutated)


def build_multipart_files(*files: bytes) -> MultipartFiles:
    return [("audio", ("audio", file)) for file in files]


def encode_wav(samples: Floats) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        writer.writeframes((np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def split_recording(path: Path, seconds: float) -> list[bytes]:
    """Split the recording at `path` into WAV files that each hold about `seconds` of speech."""
    utterance = decode_audio(path.read_bytes()).get_utterance()
    return [encode_wav(segment.samples) for segment in utterance.split_evenly(max(1, int(utterance.seconds / seconds)))]


def read_pcm(files: Iterable[Path]) -> bytes:
    """Decode and concatenate `files` into 16-bit little-endian samples at 8 kHz."""
    samples = np.concatenate([decode_audio(file.read_bytes()).to_telephone_rate() for file in files])
    return (samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()
