"""Synthetic training signals at the telephone rate and an arbitrary level."""

import numpy as np
from scipy import fft, ndimage, signal

from earmark_core.arrays import Floats
from earmark_core.features.augmentation import generate_colored_noise, shape_spectrum
from earmark_core.features.utterance import RATE_HZ

WAVETABLE_SAMPLES = 4096


def generate_tones(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate call progress tones, beeps or DTMF digits."""
    time_s = np.arange(n_samples) / RATE_HZ
    match rng.integers(4):
        case 0:  # beating or amplitude-modulated tones
            center_hz, spacing_hz = rng.uniform(330, 520), rng.uniform(10, 150) * rng.choice([0.3, 1])
            tones = [np.sin(2 * np.pi * (center_hz + k * spacing_hz) * time_s + k) for k in range(rng.integers(1, 4))]
            samples = np.sum(tones, axis=0) + rng.integers(2) * tones[len(tones) // 2]
        case 1:
            samples = np.sin(2 * np.pi * np.outer(rng.uniform(300, 3000, rng.integers(1, 5)), time_s)).sum(axis=0)
        case 2:
            samples = np.tanh(rng.choice([1, 100]) * np.sin(2 * np.pi * rng.uniform(200, 1500) * time_s))
        case _:
            period = int(rng.uniform(0.09, 0.5) * RATE_HZ)
            digits = np.arange(n_samples) // period
            low_hz = rng.choice([697, 770, 852, 941], n_samples // period + 1)[digits]
            high_hz = rng.choice([1209, 1336, 1477, 1633], n_samples // period + 1)[digits]
            samples = np.sin(2 * np.pi * low_hz * time_s) + rng.integers(2) * np.sin(2 * np.pi * high_hz * time_s)
            return samples * (np.arange(n_samples) % period < rng.choice([0.4, 0.5, 0.7, 1]) * period)
    return _apply_random_cadence(samples, 0.8, rng)


def generate_hum(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate the harmonics of a mains frequency, sometimes with noise."""
    pitch_hz = np.full(n_samples, rng.choice([50, 60, 100, 120]) * rng.uniform(0.995, 1.005))
    samples = _apply_random_cadence(
        _generate_harmonics(pitch_hz, rng.uniform(0.3, 1.5), rng.uniform(0, 8), rng), 0.3, rng
    )
    return samples + rng.choice([0, 0.1, 0.5]) * generate_noise(n_samples, rng)


def generate_noise(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate colored noise, sometimes gated."""
    if rng.random() < 0.5:
        samples = generate_colored_noise(n_samples, rng)
    else:
        samples = signal.lfilter([1], [1, -rng.choice([0, 0.5, 0.9, 0.999])], rng.standard_normal(n_samples))
    return _apply_random_cadence(samples / samples.std(), 0.3, rng)


def generate_breath(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate bursts of noise with broad resonances, as of breathing or wind on a microphone."""
    samples, start = np.zeros(n_samples + 2 * RATE_HZ), int(rng.integers(min(n_samples, RATE_HZ) // 2))
    while start < n_samples:
        length = int(rng.uniform(0.2, 1.6) * RATE_HZ)
        gains_db = ndimage.gaussian_filter1d(rng.normal(0, 14, 32), rng.uniform(0.7, 3))
        burst = shape_spectrum(rng.standard_normal(length), gains_db + rng.uniform(-35, 5) * np.linspace(0, 1, 32))
        envelope = np.sin(np.pi * np.linspace(0, 0.999, length) ** rng.uniform(0.4, 1.5)) ** rng.uniform(0.5, 3)
        samples[start : start + length] = burst / burst.std() * envelope * rng.uniform(0.3, 1)
        start += length + int(rng.uniform(0, 1) * RATE_HZ)
    return samples[:n_samples]


def generate_engine(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate an engine whose speed varies: rough harmonics and noise, with a fixed spectral envelope."""
    log_pitch = rng.uniform(0.02, 0.4) * _generate_drift(n_samples, rng.uniform(0.3, 2), rng)
    log_pitch += rng.uniform(0, 0.02) * _generate_drift(n_samples, 0.02, rng)
    pitch_hz = rng.uniform(30, 230) * np.exp(log_pitch)
    samples = _generate_harmonics(pitch_hz, rng.uniform(0, 0.8), rng.uniform(2, 6), rng)
    samples += rng.uniform(0.1, 1) * rng.standard_normal(n_samples) * (1 + rng.random() * samples)
    gain = np.exp(rng.uniform(0, 2) * log_pitch + rng.uniform(0, 0.3) * _generate_drift(n_samples, 0.3, rng))
    return gain * shape_spectrum(samples, rng.normal(0, 4, 16))


def generate_melody(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate one to three synthesizer parts, with random timbres, envelopes and vibrato."""
    samples, time_s = np.zeros(n_samples), np.arange(n_samples) / RATE_HZ
    beat_s = rng.uniform(0.12, 0.6)
    for _ in range(rng.integers(1, 4)):
        note_indices, note_time_s = np.divmod(time_s + rng.integers(2) * beat_s, beat_s * rng.choice([1, 1, 2, 4]))
        semitones = rng.integers(-7, 8, int(note_indices[-1]) + 1)[note_indices.astype(int)] + rng.integers(-24, 10)
        vibrato = rng.choice([0, 0, 0.004, 0.015]) * np.sin(2 * np.pi * rng.uniform(4.5, 7) * time_s)
        part = _generate_harmonics(440 * 2 ** (semitones / 12) * (1 + vibrato), rng.uniform(0.5, 3), 4, rng)
        attack = np.minimum(note_time_s / rng.uniform(0.002, 0.08), 1)
        samples += part * attack * np.exp(-rng.choice([0, 2, 5, 12]) * note_time_s) * rng.uniform(0.3, 1)
    return samples


def generate_vowel(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate a sustained vowel by formant synthesis. It is a positive example, which read speech lacks."""
    glide = rng.choice([-1, -1, 1]) * rng.uniform(0.02, 0.2) * np.linspace(-0.5, 0.5, n_samples)
    tremor = np.sin(2 * np.pi * rng.uniform(2.5, 4.2) * np.arange(n_samples) / RATE_HZ + rng.uniform(0, 2 * np.pi))
    pitch_hz = np.exp(rng.uniform(np.log(75), np.log(440)) + glide + rng.uniform(0.006, 0.02) * tremor)
    samples = _generate_harmonics(pitch_hz, rng.uniform(0.7, 1.3), rng.uniform(0, 1.5), rng)
    for formant_hz in rng.uniform([450, 1000, 2300], [800, 1700, 2800]):
        radius = rng.uniform(0.93, 0.97)
        samples = signal.lfilter([1], [1, -2 * radius * np.cos(2 * np.pi * formant_hz / RATE_HZ), radius**2], samples)
    return samples * signal.windows.tukey(n_samples, rng.uniform(0.05, 0.15) * RATE_HZ / n_samples)


def _generate_harmonics(pitch_hz: Floats, rolloff: float, ripple_db: float, rng: np.random.Generator) -> Floats:
    """Return unit-variance harmonics of the contour `pitch_hz`. Harmonic k has an amplitude near k ** -`rolloff`."""
    orders = np.arange(1, max(2, int(rng.uniform(0.8, 1) * RATE_HZ / 2 / pitch_hz.mean())))
    amplitudes = orders**-rolloff * 10 ** (rng.normal(0, ripple_db, len(orders)) / 20)
    phases = rng.choice([0, 2 * np.pi]) * rng.random(len(orders))
    wavetable = fft.irfft(np.r_[0, 1j * amplitudes * np.exp(1j * phases)], WAVETABLE_SAMPLES)
    positions = np.cumsum(pitch_hz) * (WAVETABLE_SAMPLES / RATE_HZ)
    return wavetable[positions.astype(int) % WAVETABLE_SAMPLES] / wavetable.std()


def _generate_drift(n_samples: int, step_s: float, rng: np.random.Generator) -> Floats:
    positions = np.arange(n_samples) / (step_s * RATE_HZ)
    n_points = int(positions[-1]) + 2
    return np.interp(positions, np.arange(n_points), rng.normal(size=n_points))


def _apply_random_cadence(samples: Floats, probability: float, rng: np.random.Generator) -> Floats:
    if rng.random() >= probability:
        return samples
    on_s, off_s = np.exp(rng.uniform(np.log(0.06), np.log(1.5), 2))
    cycle_time_s = (np.arange(len(samples)) / RATE_HZ + rng.uniform(0, on_s / 2)) % (on_s + off_s)
    return samples * (cycle_time_s < on_s) * np.exp(-rng.choice([0, 0, 0, 4]) * cycle_time_s)
