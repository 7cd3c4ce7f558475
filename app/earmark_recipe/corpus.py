"""Loading of training audio from directories."""

from pathlib import Path

import numpy as np
import soxr

from earmark.audio.decode import decode_audio
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ, VAD_FRAMES_PER_SECOND
from earmark_recipe.sampling import SOURCE_RATE_HZ

MAX_SECONDS = 3600  # per file


def read_speakers(directory: Path) -> list[Floats]:
    """Return each speaker's speech at `SOURCE_RATE_HZ`, without pauses. A speaker is a subdirectory or a file."""
    entries = _list_entries(directory)
    if len(entries) < 2:
        raise ValueError(f"{directory} must contain at least 2 speakers (subdirectories or files), got {len(entries)}")
    return [_read_speaker(entry) for entry in entries]


def read_waveforms(directory: Path | None) -> list[Floats]:
    """Return the samples of every noise or impulse response under `directory`, at `RATE_HZ`."""
    waveforms = []
    for path in _list_files(directory) if directory else []:
        waveform = _decode_file(path)
        if not waveform.samples.any():
            raise ValueError(f"{path} is silent")
        waveforms.append(soxr.resample(waveform.samples, waveform.rate_hz, RATE_HZ))
    if directory and not waveforms:
        raise ValueError(f"{directory} contains no recordings")
    return waveforms


def _read_speaker(entry: Path) -> Floats:
    segments = []
    for path in _list_files(entry):
        waveform = _decode_file(path)
        is_speech = np.repeat(waveform.get_utterance().is_speech, SOURCE_RATE_HZ // VAD_FRAMES_PER_SECOND)
        if is_speech.any():
            resampled = soxr.resample(waveform.samples, waveform.rate_hz, SOURCE_RATE_HZ)
            speech_samples = np.resize(resampled, len(is_speech))[is_speech]
            segments.append((speech_samples - speech_samples.mean()) / speech_samples.std())
    if not segments:
        raise ValueError(f"{entry} contains no speech")
    return np.concatenate(segments)


def _decode_file(path: Path) -> Waveform:
    try:
        return decode_audio(path.read_bytes(), max_seconds=MAX_SECONDS)
    except ApiError as error:
        raise ValueError(f"{path}: {error.detail}") from error


def _list_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for entry in _list_entries(path) for file in _list_files(entry)]


def _list_entries(directory: Path) -> list[Path]:
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory")
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith("."))
