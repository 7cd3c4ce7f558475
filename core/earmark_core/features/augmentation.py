"""Data augmentation: simulated channels and speed perturbation. Needs no recorded noise or impulse responses."""

from fractions import Fraction
from functools import cache

import numpy as np
import scipy  # imports `signal` lazily, which saves 0.5 s in a process that never trains
from scipy import fft

from earmark_core.arrays import Floats
from earmark_core.features.gsm import simulate_gsm
from earmark_core.features.utterance import RATE_HZ, Utterance
from earmark_core.features.vad import detect_voice_activity


@cache
def _design_telephone_filter() -> Floats:
    return scipy.signal.butter(4, [300, 3400], "bandpass", fs=RATE_HZ, output="sos")


def change_speed(samples: Floats, speed: float) -> Floats:
    """Apply speed perturbation, which scales pitch and formants together and so simulates another speaker.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
    speed : float
        Playback rate; above 1 is faster.

    Returns
    -------
    ndarray of shape (n_resampled,)
        float32, about `n_samples / speed` long.
    """
    ratio = Fraction(speed).limit_denominator(50)
    return scipy.signal.resample_poly(samples, ratio.denominator, ratio.numerator).astype(np.float32)


def shape_spectrum(samples: Floats, gains_db: Floats) -> Floats:
    """Apply a zero-phase filter whose magnitude response interpolates `gains_db`.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
    gains_db : ndarray of shape (n_points,)
        Gains in dB at evenly spaced frequencies from 0 Hz to the Nyquist frequency.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    n_fft = fft.next_fast_len(len(samples), real=True)
    spectrum = fft.rfft(samples, n_fft)
    response_db = np.interp(np.linspace(0, 1, len(spectrum)), np.linspace(0, 1, len(gains_db)), gains_db)
    return fft.irfft(spectrum * (10 ** (response_db / 20)).astype(np.float32), n_fft)[: len(samples)]


def simulate_handset(samples: Floats, rng: np.random.Generator, std_db: float = 3.0) -> Floats:
    """Apply a random spectral tilt and ripple, to simulate a microphone or handset response.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
    rng : numpy.random.Generator
    std_db : float
        Standard deviation of the ripple in dB. It also scales the tilt.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    return shape_spectrum(samples, std_db * (rng.normal() * np.linspace(-1.5, 1.5, 9) + rng.normal(size=9)))


def add_reverberation(samples: Floats, rng: np.random.Generator) -> Floats:
    """Convolve with a random room impulse response: a direct path and exponentially decaying noise.

    RT60 is 0.15 to 0.6 s, and the direct-to-reverberant ratio is 0 to 12 dB.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Samples at `RATE_HZ`.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    decay_s, direct_to_reverberant_db = rng.uniform(0.15, 0.6), rng.uniform(0, 12)
    time_s = np.arange(int(decay_s * RATE_HZ)) / RATE_HZ
    response = rng.standard_normal(len(time_s)) * 10 ** (-3 * time_s / decay_s)
    response *= 10 ** (-direct_to_reverberant_db / 20) / np.linalg.norm(response)
    response[0] = 1
    return scipy.signal.fftconvolve(samples, response.astype(np.float32))[: len(samples)]


def add_noise(samples: Floats, noise: Floats, snr_db: float) -> Floats:
    """Add `noise` at a given signal-to-noise ratio.

    Parameters
    ----------
    samples, noise : ndarray of shape (n_samples,)
    snr_db : float
        Power ratio over the whole signal, in dB.

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    noise_std = noise.std()
    std_ratio = samples.std() / (noise_std if noise_std >= 1e-9 else 1e-9)
    return samples + noise * np.float32(std_ratio * 10 ** (-snr_db / 20))


def generate_colored_noise(n_samples: int, rng: np.random.Generator) -> Floats:
    """Generate noise with a random spectral shape and a slowly varying level.

    Parameters
    ----------
    n_samples : int
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (n_samples,)
        float32, at an arbitrary level.
    """
    spectral_gains_db = rng.uniform(-25, 5) * np.linspace(0, 1, 12) + 4 * rng.normal(size=12)
    colored_noise = shape_spectrum(rng.standard_normal(n_samples, dtype=np.float32), spectral_gains_db)
    drift_db = rng.uniform(0, 6) * rng.normal(size=n_samples // 2000 + 2)
    level_db = np.interp(np.arange(n_samples) / 2000, np.arange(len(drift_db)), drift_db)
    return colored_noise * (10 ** (level_db / 20)).astype(np.float32)


def simulate_environment(samples: Floats, rng: np.random.Generator) -> Floats:
    """Apply a random room (with probability 0.7), a random handset, and noise at an SNR of 8 to 25 dB.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Samples at `RATE_HZ`.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (n_samples,)
    """
    augmented = add_reverberation(samples, rng) if rng.random() < 0.7 else samples
    return add_noise(simulate_handset(augmented, rng), generate_colored_noise(len(samples), rng), rng.uniform(8, 25))


def simulate_landline(samples: Floats) -> Floats:
    """Band-pass filter to 300–3400 Hz and apply 8-bit µ-law quantization.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Samples at `RATE_HZ`. The filtered signal is clipped to ±1.

    Returns
    -------
    ndarray of shape (n_samples,)
        float32.
    """
    filtered = np.clip(scipy.signal.sosfilt(_design_telephone_filter(), samples), -1, 1)
    levels = np.rint(127 * np.log1p(255 * np.abs(filtered)) / np.log(256))
    return (np.sign(filtered) * (256 ** (levels / 127) - 1) / 255).astype(np.float32)


def simulate_call(samples: Floats, rng: np.random.Generator) -> Floats:
    """Simulate session variability: a 3 to 5% speed change, another environment and, usually, a telephone channel.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Samples at `RATE_HZ`.
    rng : numpy.random.Generator

    Returns
    -------
    ndarray of shape (n_resampled,)
    """
    augmented = simulate_environment(change_speed(samples, 1 + rng.choice([-1, 1]) * rng.uniform(0.03, 0.05)), rng)
    augmented = simulate_landline(augmented) if rng.random() < 0.7 else augmented
    return simulate_gsm(augmented) if rng.random() < 0.6 else augmented


def augment_utterance(utterance: Utterance, n_copies: int, rng: np.random.Generator) -> list[Utterance]:
    """Create augmented copies of an utterance with `simulate_call`.

    Parameters
    ----------
    utterance : Utterance
    n_copies : int
    rng : numpy.random.Generator

    Returns
    -------
    list of Utterance
        At most `n_copies`. A copy with under 30% of the net speech, or under 0.2 s, is dropped.
    """
    copies = [detect_voice_activity(simulate_call(utterance.samples, rng)) for _ in range(n_copies)]
    return [copy for copy in copies if copy.seconds >= max(0.3 * utterance.seconds, 0.2)]
