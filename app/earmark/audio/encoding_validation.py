"""Detection of PCM and G.711 audio that is declared with the wrong encoding, by minimum description length.

Under its true encoding, sound is predictable and so has a short code. Under any other it resembles loud noise.
"""

from collections.abc import Buffer
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.audio.formats import RAW_FORMATS
from earmark.base.errors import ApiError, ErrorCode
from earmark_core.arrays import Floats

BLOCK_SAMPLES = 96  # scored at the start of each block
BLOCK_BYTES = 4 * BLOCK_SAMPLES  # per channel; a multiple of every sample size
MIN_BLOCKS, MAX_SCORED_BLOCKS, MAX_BLOCKS = 5, 12, 512
MIN_SAVED_BITS_PER_BYTE = 0.7


class PcmFormat(NamedTuple):
    dtype: str
    description: str


# Keyed by FFmpeg's codec name without `pcm_`.
PCM_FORMATS = {
    "mulaw": PcmFormat("u1", "µ-law"),
    "alaw": PcmFormat("u1", "A-law"),
    "u8": PcmFormat("u1", "unsigned 8-bit PCM"),
    "s8": PcmFormat("i1", "signed 8-bit PCM"),
    "s16le": PcmFormat("<i2", "16-bit little-endian PCM"),
    "s16be": PcmFormat(">i2", "16-bit big-endian PCM"),
    "s24le": PcmFormat("V3", "24-bit little-endian PCM"),
    "s32le": PcmFormat("<i4", "32-bit little-endian PCM"),
    "s32be": PcmFormat(">i4", "32-bit big-endian PCM"),
    "f32le": PcmFormat("<f4", "32-bit little-endian float"),
    "f32be": PcmFormat(">f4", "32-bit big-endian float"),
}


def _build_g711_tables() -> dict[str, Floats]:
    """Return each byte's value and quantization step, with shape (2, 256)."""
    codes = np.arange(256)
    signs = np.where(codes & 0x80, 1, -1)
    exponents, mantissas = np.divmod(~codes & 0x7F, 16)
    mulaw = signs * (((2 * mantissas + 33) << exponents) - 33), 2 << exponents
    exponents, mantissas = np.divmod((codes ^ 0x55) & 0x7F, 16)
    shifts = np.maximum(exponents - 1, 0)
    alaw = signs * ((2 * mantissas + np.where(exponents, 33, 1)) << shifts), 2 << shifts
    return {"mulaw": np.array(mulaw, np.float32), "alaw": np.array(alaw, np.float32)}


_G711_TABLES = _build_g711_tables()
_SAMPLE_BYTES = np.array([np.dtype(pcm_format.dtype).itemsize for pcm_format in PCM_FORMATS.values()])


class EncodingValidator:
    """Raises `misdeclared_audio` if the undecoded bytes of one track fit another encoding clearly better.

    `codec_name` is FFmpeg's name of the declared codec; a compressed one is not checked. `remedy` ends the error's
    detail, and by default tells the client which `encoding` to set.
    """

    def __init__(self, codec_name: str, n_channels: int = 1, remedy: str | None = None) -> None:
        self._encoding, self._n_channels, self._remedy = codec_name.removeprefix("pcm_"), n_channels, remedy
        self._buffer = bytearray()
        self._blocks = np.empty((0, n_channels * BLOCK_BYTES), np.uint8)
        self._n_validated_blocks = 0
        self._is_done = self._encoding not in PCM_FORMATS or not n_channels

    @property
    def is_done(self) -> bool:
        """Whether further bytes are ignored."""
        return self._is_done

    def add_bytes(self, data: Buffer) -> None:
        if not self._is_done:
            self._buffer += data
            if len(self._buffer) >= MAX_BLOCKS * self._blocks.shape[1]:
                self.validate_encoding()

    def validate_encoding(self) -> None:
        """Check the bytes so far, if their number has doubled since the last check. Digital silence does not count."""
        if self._is_done:
            return
        block_bytes = self._blocks.shape[1]
        n_bytes = len(self._buffer) // block_bytes * block_bytes
        new_blocks = np.frombuffer(self._buffer[:n_bytes], np.uint8).reshape(-1, block_bytes)
        del self._buffer[:n_bytes]
        heads = new_blocks[:, : self._n_channels * BLOCK_SAMPLES].reshape(-1, 4, self._n_channels * BLOCK_SAMPLES // 4)
        is_varying = (heads[:, 1:] != heads[:, :-1]).any(axis=2).all(axis=1)
        self._blocks = np.concatenate([self._blocks, new_blocks[is_varying]])
        if (n_blocks := len(self._blocks)) < max(MIN_BLOCKS, 2 * self._n_validated_blocks):
            return
        self._n_validated_blocks, self._is_done = n_blocks, n_blocks >= MAX_BLOCKS // 2
        n_scored_blocks = min(n_blocks, MAX_SCORED_BLOCKS)
        blocks = self._blocks[np.arange(n_scored_blocks) * n_blocks // n_scored_blocks]
        if true_encoding := _find_better_encoding(blocks, self._encoding, self._n_channels):
            raise self._make_error(true_encoding)

    def _make_error(self, true_encoding: str) -> ApiError:
        remedy = f"Set `encoding={true_encoding}`." if true_encoding in RAW_FORMATS else "Convert it to `s16le`."
        return ApiError(
            ErrorCode.MISDECLARED_AUDIO,
            f"The audio is declared as {PCM_FORMATS[self._encoding].description} (`{self._encoding}`), but it "
            f"appears to be {PCM_FORMATS[true_encoding].description} (`{true_encoding}`). {self._remedy or remedy}",
        )


def _find_better_encoding(blocks: NDArray[np.uint8], declared_encoding: str, n_channels: int) -> str | None:
    """Return the encoding with the shortest code, if any has a clearly shorter code and a more predictable signal."""
    bits_per_byte, prediction_gains = _score_encodings(blocks, n_channels)
    declared_index = list(PCM_FORMATS).index(declared_encoding)
    is_better = bits_per_byte < bits_per_byte[declared_index] - MIN_SAVED_BITS_PER_BYTE
    is_better &= prediction_gains > prediction_gains[declared_index]
    return list(PCM_FORMATS)[bits_per_byte.argmin()] if is_better.any() else None


def _score_encodings(blocks: NDArray[np.uint8], n_channels: int) -> tuple[Floats, Floats]:
    """Return each format's code length in bits per byte and its log prediction gain, under second-order predictors."""
    samples, steps = np.empty((2, len(PCM_FORMATS), len(blocks), BLOCK_SAMPLES * n_channels), np.float32)
    is_valid = np.ones(len(PCM_FORMATS), bool)
    for index, encoding in enumerate(PCM_FORMATS):
        decoded = _decode_blocks(blocks[:, : samples.shape[2] * _SAMPLE_BYTES[index]], encoding)
        samples[index], steps[index] = decoded or (0, 1)
        is_valid[index] = decoded is not None
    frames, steps = (
        array.reshape(-1, BLOCK_SAMPLES, n_channels).swapaxes(1, 2).reshape(-1, BLOCK_SAMPLES)
        for array in (samples, steps)
    )
    frames -= (frames @ np.full(BLOCK_SAMPLES, 1 / BLOCK_SAMPLES, np.float32))[:, None]
    energies = np.vecdot(frames, frames) + 1e-9
    # The reflection coefficients of the Levinson recursion.
    first = np.vecdot(frames[:, 1:], frames[:, :-1]) / energies
    second = (np.vecdot(frames[:, 2:], frames[:, :-2]) / energies - first**2) / (1 - first**2)
    residual_fractions = np.maximum((1 - first**2) * (1 - second**2), 1e-6)
    # The entropy of a quantized Gaussian, at every fourth sample's step.
    scaled_variances = (2 * np.pi * np.e / BLOCK_SAMPLES * energies * residual_fractions)[:, None]
    sample_bits = np.log2(1 + scaled_variances / steps[:, ::4] ** 2).reshape(len(PCM_FORMATS), -1).mean(axis=1) / 2
    bits_per_byte = np.where(is_valid, np.minimum(sample_bits / _SAMPLE_BYTES, 8), 8)
    return bits_per_byte, -np.log(residual_fractions).reshape(len(PCM_FORMATS), -1).mean(axis=1)


def _decode_blocks(blocks: NDArray[np.uint8], encoding: str) -> tuple[NDArray[Any], Floats | int] | None:
    """Return the samples and their quantization steps, or None if the bytes are not valid in `encoding`."""
    if encoding in _G711_TABLES:
        values, steps = _G711_TABLES[encoding].take(blocks, axis=1)
        return values, steps
    if encoding == "s24le":
        samples = blocks[:, 2::3].astype(np.int8).astype(np.int32) << 16 | blocks[:, 1::3].astype(np.int32) << 8
        samples |= blocks[:, ::3]
    else:
        samples = blocks.view(PCM_FORMATS[encoding].dtype)
    if samples.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            is_valid = np.abs(samples) <= 2.0**31
        if np.count_nonzero(is_valid) < 0.99 * samples.size:
            return None
        samples = np.where(is_valid, samples, 0).astype(float)
        samples = np.ldexp(samples, 24 - np.frexp(np.abs(samples).max())[1]).astype(np.int32)
    is_unclipped = samples != samples.max()  # positive full scale has all of its low bits set
    used_bits = int(np.bitwise_or.reduce(samples, axis=None, where=is_unclipped, initial=0))
    return samples, used_bits & -used_bits or 1  # samples that were widened have low bits that are always zero
