"""Audio fingerprints from the spectrogram's fine structure, which differs even between repetitions of a phrase.

Phonetic content, pitch and channel response vary smoothly in time or frequency, so the second difference along both
axes removes them. The sign of the residual is robust to codecs and noise in high-energy cells.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import fft, ndimage

from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance

type Fingerprint = NDArray[np.int8]  # (n_frames, N_BINS) of 1 and -1, with 0 for low-energy or non-speech cells

WINDOW_SAMPLES, HOP_SAMPLES = 512, 128
FIRST_BIN, N_BINS = 16, 128  # 250 to 2250 Hz, which codecs preserve best
BLOCK_FRAMES = 2048  # bounds the memory of the spectra
DYNAMIC_RANGE_DB = 20  # below the mean speech power
BYTES_PER_SECOND = 2 * N_BINS // 8 * RATE_HZ // HOP_SAMPLES
_HANN = np.hanning(WINDOW_SAMPLES).astype(np.float32)


def compute_fingerprint(utterance: Utterance, offset_samples: int = 0) -> Fingerprint:
    """Compute the fingerprint of an utterance.

    Parameters
    ----------
    utterance : Utterance
    offset_samples : int
        Center of the first frame. Later frames follow every `HOP_SAMPLES`.

    Returns
    -------
    ndarray of shape (n_frames, N_BINS)
        int8 signs, with 0 for low-energy or non-speech cells.
    """
    centers = np.arange(offset_samples, len(utterance.samples), HOP_SAMPLES)
    padded = np.pad(utterance.samples, WINDOW_SAMPLES // 2)
    windows = sliding_window_view(padded, WINDOW_SAMPLES)[offset_samples::HOP_SAMPLES][: len(centers)]
    blocks = np.split(windows, range(BLOCK_FRAMES, len(windows), BLOCK_FRAMES))
    power = np.concatenate(
        [np.abs(fft.rfft(block * _HANN)[:, FIRST_BIN : FIRST_BIN + N_BINS]) ** 2 for block in blocks]
    )
    fine_structure = np.log(power + 1e-9)
    for axis in (0, 1):
        fine_structure = ndimage.correlate1d(fine_structure, [-1, 2, -1], axis)
    is_speech = utterance.is_speech[centers // VAD_FRAME_SAMPLES]
    power_floor = power[is_speech].sum() / max(is_speech.sum() * N_BINS, 1) * 10 ** (-DYNAMIC_RANGE_DB / 10)
    is_reliable = (ndimage.uniform_filter(power, (3, 5)) > power_floor) & is_speech[:, None]
    return (np.sign(fine_structure) * is_reliable).astype(np.int8)


def serialize_fingerprint(fingerprint: Fingerprint) -> bytes:
    """Pack a fingerprint into 2 bits per cell.

    Parameters
    ----------
    fingerprint : ndarray of shape (n_frames, N_BINS)

    Returns
    -------
    bytes
        Concatenating such values concatenates the fingerprints in time.
    """
    return np.packbits(np.hstack([fingerprint > 0, fingerprint < 0])).tobytes()


def deserialize_fingerprint(data: bytes) -> Fingerprint:
    """Unpack a serialized fingerprint.

    Parameters
    ----------
    data : bytes
        One or more concatenated results of `serialize_fingerprint`.

    Returns
    -------
    ndarray of shape (n_frames, N_BINS)
    """
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).view(np.int8).reshape(-1, 2, N_BINS)
    return bits[:, 0] - bits[:, 1]
