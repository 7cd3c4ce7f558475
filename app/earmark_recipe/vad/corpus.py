"""Loading of training audio, and speech labels computed from the clean signal."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from earmark_core.arrays import Bools, Floats
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES

MAX_FILE_SECONDS = 120
PITCH_LAGS = slice(18, 134)  # 60 to 440 Hz


@dataclass(frozen=True)
class LabeledSpeech:
    """Samples whose speech has unit RMS, and one label per VAD frame."""

    samples: Floats
    is_speech: Bools


def read_waveforms(directory: Path) -> list[Floats]:
    """Return the samples of every file under `directory` at the telephone rate, in path order, without silent files."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    if not paths:
        raise ValueError(f"{directory} contains no files")
    return [samples for path in paths if (samples := decode_file(path)).any()]


def decode_file(path: Path, max_seconds: int = MAX_FILE_SECONDS, rate_hz: int = RATE_HZ) -> Floats:
    """Return the first `max_seconds` of a file at `rate_hz`, mixed to mono."""
    resampler, chunks = av.AudioResampler("flt", "mono", rate_hz, frame_size=rate_hz), list[Floats]()
    with av.open(str(path)) as container:
        for frame in chain(container.decode(audio=0), [None]):
            chunks += [np.asarray(chunk.to_ndarray()[0], np.float32) for chunk in resampler.resample(frame)]
            if len(chunks) >= max_seconds:
                break
    return np.concatenate(chunks)


def label_speech(samples: Floats) -> LabeledSpeech:
    """Label the frames of clean speech that exceed a level threshold within 250 ms of a periodic frame.

    Breaths and clicks that are separated from the words by a pause are labeled as non-speech.
    """
    samples = samples[: len(samples) // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES]
    power = ndimage.uniform_filter1d(samples.reshape(-1, VAD_FRAME_SAMPLES).var(axis=1, dtype=float), 3)
    level_db = 10 * np.log10(np.maximum(power, 1e-12))
    floor_db, peak_db = np.quantile(level_db, [0.1, 0.95])
    is_active = level_db > max(peak_db - 33, min(floor_db + 6, peak_db - 10))
    is_voiced = ndimage.binary_opening(is_active & (_compute_periodicity(samples) > 0.45), np.ones(3))
    is_voiced |= level_db > peak_db - 10
    is_connected = ndimage.binary_propagation(is_voiced, mask=is_active | ndimage.binary_closing(is_active, np.ones(9)))
    is_speech = is_connected & ndimage.maximum_filter1d(is_voiced, 51)
    return LabeledSpeech((samples / np.sqrt(power[is_speech].mean())).astype(np.float32), is_speech)


def _compute_periodicity(samples: Floats) -> Floats:
    """Return the peak of the normalized autocorrelation of a 40 ms window at each VAD frame."""
    windows = sliding_window_view(np.pad(samples, 120), 320)[:: 2 * VAD_FRAME_SAMPLES]
    # The exponent below 2 flattens the formants, whose ringing would make a breath periodic.
    spectra = np.abs(fft.rfft(windows, 512)) ** 1.5
    spectra[:, :5] = 0
    autocorrelation = fft.irfft(spectra)
    periodicity = autocorrelation[:, PITCH_LAGS].max(axis=1) / (autocorrelation[:, 0] + 1e-12)
    return np.repeat(periodicity, 2)[: len(samples) // VAD_FRAME_SAMPLES]
