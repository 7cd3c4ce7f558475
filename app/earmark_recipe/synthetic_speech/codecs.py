"""Round trips through real speech codecs. Each function maps samples within ±1 at `RATE_HZ` to the same.

Opus comes with PyAV. The others are system libraries, named in `DEBIAN_PACKAGES`.
"""

import ctypes
import ctypes.util
from collections.abc import Callable
from functools import cache

import av
import numpy as np
import soxr

from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ

type Codec = Callable[[Floats, np.random.Generator], Floats]

DEBIAN_PACKAGES = {"gsm": "libgsm1", "opencore-amrnb": "libopencore-amrnb0", "bcg729": "libbcg729-0"}
AMR_MODE_PROBABILITIES = (0.1, 0.05, 0.15, 0.05, 0.15, 0.05, 0.05, 0.4)  # 4.75 to 12.2 kbit/s
OPUS_BIT_RATES = (8000, 12_000, 16_000, 24_000)
MAX_PACKET_BYTES = 64


def apply_gsm(samples: Floats, rng: np.random.Generator) -> Floats:
    library, frames, packet = load_library("gsm"), _split_frames(samples, 160), _create_packet()
    encoder, decoder = _create_state(library.gsm_create), _create_state(library.gsm_create)
    for frame in frames:
        library.gsm_encode(encoder, frame, packet)
        library.gsm_decode(decoder, packet, frame)
    library.gsm_destroy(encoder)
    library.gsm_destroy(decoder)
    return _join_frames(frames, len(samples))


def apply_amr(samples: Floats, rng: np.random.Generator) -> Floats:
    library, frames, packet = load_library("opencore-amrnb"), _split_frames(samples, 160), _create_packet()
    encoder, decoder = _create_state(library.Encoder_Interface_init, 0), _create_state(library.Decoder_Interface_init)
    mode = int(rng.choice(len(AMR_MODE_PROBABILITIES), p=AMR_MODE_PROBABILITIES))
    for frame in frames:
        library.Encoder_Interface_Encode(encoder, mode, frame, packet, 1)
        library.Decoder_Interface_Decode(decoder, packet, frame, 0)
    library.Encoder_Interface_exit(encoder)
    library.Decoder_Interface_exit(decoder)
    return _join_frames(frames, len(samples))


def apply_g729(samples: Floats, rng: np.random.Generator) -> Floats:
    library, frames, packet = load_library("bcg729"), _split_frames(samples, 80), _create_packet()
    encoder = _create_state(library.initBcg729EncoderChannel, 0)
    decoder, packet_length = _create_state(library.initBcg729DecoderChannel), ctypes.c_uint8()
    for frame in frames:
        library.bcg729Encoder(encoder, frame, packet, ctypes.byref(packet_length))
        library.bcg729Decoder(decoder, packet, packet_length, 0, 0, 0, frame)
    library.closeBcg729EncoderChannel(encoder)
    library.closeBcg729DecoderChannel(decoder)
    return _join_frames(frames, len(samples))


def apply_opus(samples: Floats, rng: np.random.Generator) -> Floats:
    encoder, decoder = av.AudioCodecContext.create("libopus", "w"), av.AudioCodecContext.create("libopus", "r")
    assert isinstance(encoder, av.AudioCodecContext)
    assert isinstance(decoder, av.AudioCodecContext)
    encoder.sample_rate, encoder.format, encoder.layout, decoder.layout = RATE_HZ, "flt", "mono", "mono"
    encoder.bit_rate = int(rng.choice(OPUS_BIT_RATES))
    encoder.options = {"application": "voip", "compression_level": "5"}
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
    frame.sample_rate = RATE_HZ
    frames = [frame for packet in encoder.encode(frame) + encoder.encode(None) for frame in decoder.decode(packet)]
    decoded = np.concatenate([frame.to_ndarray()[0] for frame in frames]) / np.float32(32768)
    return soxr.resample(decoded, frames[0].sample_rate, RATE_HZ)[: len(samples)]


CODECS: dict[str, Codec] = {"GSM": apply_gsm, "AMR": apply_amr, "G.729": apply_g729, "Opus": apply_opus}


@cache
def load_library(name: str) -> ctypes.CDLL:
    """Load a key of `DEBIAN_PACKAGES`, or raise `OSError`."""
    if not (path := ctypes.util.find_library(name)):
        raise OSError(f"lib{name} is not installed. On Debian: apt install {' '.join(DEBIAN_PACKAGES.values())}")
    return ctypes.CDLL(path)


def _create_state(constructor: ctypes._NamedFuncPointer, *arguments: int) -> ctypes.c_void_p:
    constructor.restype = ctypes.c_void_p
    return ctypes.c_void_p(constructor(*arguments))


def _create_packet() -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(MAX_PACKET_BYTES)


def _split_frames(samples: Floats, frame_samples: int) -> ctypes.Array[ctypes.Array[ctypes.c_int16]]:
    pcm = (32767 * np.pad(samples.clip(-1, 1), (0, -len(samples) % frame_samples))).astype(np.int16)
    return (ctypes.c_int16 * frame_samples * (len(pcm) // frame_samples)).from_buffer_copy(pcm.tobytes())


def _join_frames(frames: ctypes.Array[ctypes.Array[ctypes.c_int16]], n_samples: int) -> Floats:
    return np.frombuffer(bytes(frames), np.int16)[:n_samples] / np.float32(32768)
