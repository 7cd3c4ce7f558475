"""Copy synthesis: a vocoder rebuilds genuine speech, so that the pair differs only in the vocoder's artifacts.

Each function maps samples at `CORPUS_RATE_HZ` to samples at `CORPUS_RATE_HZ`.
"""

import subprocess
from functools import cache
from typing import Any

import numpy as np
import soxr
import torch
from scipy import ndimage, signal

from earmark_core.arrays import Floats
from earmark_core.features.framing import extract_hamming_windows
from earmark_core.features.linear_prediction import compute_lpc

CORPUS_RATE_HZ = 16_000
MIMI_REPOSITORY, MIMI_REVISION, MIMI_RATE_HZ = "kyutai/mimi", "89091b3e466eb6a9d11e537bf26b144f194978f7", 24_000
CODEC2_RATE_HZ = 8000
LPC_HOP_SAMPLES = 80


@torch.inference_mode()
def resynthesize_with_mimi(samples: Floats, rng: np.random.Generator) -> Floats:
    """Apply the neural codec whose decoder produces the waveform of several speech language models."""
    model, upsampled = _load_mimi(), torch.from_numpy(soxr.resample(samples, CORPUS_RATE_HZ, MIMI_RATE_HZ))
    codes = model.encode(upsampled[None, None], num_quantizers=int(rng.choice([8, 12, 16, 32]))).audio_codes
    return soxr.resample(model.decode(codes).audio_values[0, 0].numpy(), MIMI_RATE_HZ, CORPUS_RATE_HZ)


def resynthesize_with_world(samples: Floats, rng: np.random.Generator) -> Floats:
    """Apply the WORLD vocoder with a random pitch shift, as a voice conversion system does."""
    import pyworld

    pitch_hz, envelope, aperiodicity = pyworld.wav2world(samples.astype(np.float64), CORPUS_RATE_HZ)
    return pyworld.synthesize(pitch_hz * rng.uniform(0.9, 1.1), envelope, aperiodicity, CORPUS_RATE_HZ)


def resynthesize_with_lpc(samples: Floats, rng: np.random.Generator) -> Floats:
    """Excite the linear prediction filter with a mixture of pulses and noise."""
    import pyworld

    pitch_hz, _ = pyworld.dio(
        samples.astype(np.float64), CORPUS_RATE_HZ, frame_period=1000 * LPC_HOP_SAMPLES / CORPUS_RATE_HZ
    )
    pitch_hz = np.repeat(pitch_hz, LPC_HOP_SAMPLES)[: len(samples)]
    pulses = np.diff(np.floor(np.cumsum(pitch_hz) / CORPUS_RATE_HZ), prepend=0) * np.sqrt(
        CORPUS_RATE_HZ / np.maximum(pitch_hz, 1)
    )
    excitation = pulses + np.where(pitch_hz > 0, rng.uniform(0, 0.5), 1) * rng.standard_normal(len(samples))
    starts, order = np.arange(0, len(samples), LPC_HOP_SAMPLES), int(rng.integers(16, 25))
    windows = extract_hamming_windows(samples, starts, 400)
    predictors, reflections = compute_lpc(windows, order)
    gains = np.sqrt(np.mean(windows**2, axis=1) * np.prod(1 - reflections**2, axis=1))
    frames, state = [], np.zeros(order)
    for start, gain, coefficients in zip(starts, gains, predictors, strict=True):
        frame_excitation = gain * excitation[start : start + LPC_HOP_SAMPLES]
        frame, state = signal.lfilter([1], np.r_[1, -coefficients], frame_excitation, zi=state)
        frames.append(frame)
    return np.concatenate(frames)


def resynthesize_with_griffin_lim(samples: Floats, rng: np.random.Generator) -> Floats:
    """Estimate the phase from the magnitude spectrogram, by the fast Griffin-Lim algorithm."""
    window = torch.hann_window(int(rng.choice([512, 768, 1024])))
    magnitudes = _compute_stft(torch.from_numpy(samples), window).abs()
    spectra = torch.polar(magnitudes, torch.from_numpy(rng.uniform(0, 2 * np.pi, magnitudes.shape)).float())
    previous = torch.zeros_like(spectra)
    for _ in range(rng.integers(15, 50)):
        consistent = _compute_stft(_invert_stft(spectra, window), window)
        spectra, previous = magnitudes * torch.sgn(consistent - 0.49 * previous), consistent
    return _invert_stft(spectra, window).numpy()


def resynthesize_with_phase_drift(samples: Floats, rng: np.random.Generator) -> Floats:
    """Let the harmonics' phases drift apart, as they do when a vocoder predicts them from a mel spectrogram."""
    window = torch.hann_window(512)
    spectra = _compute_stft(torch.from_numpy(samples), window)
    drift = ndimage.gaussian_filter(rng.standard_normal(spectra.shape), (rng.uniform(2, 5), rng.uniform(2, 6)))
    drift *= rng.uniform(1, 2) / drift.std()
    return _invert_stft(spectra * torch.exp(1j * torch.from_numpy(drift).float()), window).numpy()


def resynthesize_with_codec2(samples: Floats, rng: np.random.Generator) -> Floats:
    """Apply Codec 2, a sinusoidal vocoder."""
    narrowband = soxr.resample(samples, CORPUS_RATE_HZ, CODEC2_RATE_HZ)
    data, bit_rate = (narrowband * 32767).astype("<i2").tobytes(), str(rng.choice([3200, 2400]))
    for program in ("c2enc", "c2dec"):
        data = subprocess.run([program, bit_rate, "-", "-"], input=data, capture_output=True, check=True).stdout
    return soxr.resample(np.frombuffer(data, "<i2") / 32768, CODEC2_RATE_HZ, CORPUS_RATE_HZ)


@cache
def _load_mimi() -> Any:
    from transformers import MimiModel

    return MimiModel.from_pretrained(MIMI_REPOSITORY, revision=MIMI_REVISION)


def _compute_stft(samples: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
    return torch.stft(samples, len(window), window=window, return_complex=True)


def _invert_stft(spectra: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
    return torch.istft(spectra, len(window), window=window)
