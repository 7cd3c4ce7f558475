"""A random telephone call. It takes no label, so genuine and synthetic speech get the same conditions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import soxr
from scipy import signal

from earmark_core.arrays import Floats
from earmark_core.features.augmentation import (
    add_noise,
    add_reverberation,
    generate_colored_noise,
    simulate_handset,
    simulate_landline,
)
from earmark_core.features.enhancement import reduce_noise
from earmark_core.features.utterance import RATE_HZ
from earmark_recipe.synthetic_speech.codecs import CODECS

SPEED_PROBABILITY, MAX_LOG_SPEED = 0.7, 0.2
REVERB_PROBABILITY, NOISE_PROBABILITY, NOISE_REDUCTION_PROBABILITY, SATURATION_PROBABILITY = 0.3, 0.65, 0.2, 0.15
CODEC_COUNT_PROBABILITIES = (0.42, 0.5, 0.08)  # of no codec besides G.711, of one, and of two in tandem
CODEC_PROBABILITIES = {"GSM": 0.35, "AMR": 0.25, "G.729": 0.15, "Opus": 0.25}


@dataclass(frozen=True)
class ChannelSimulator:
    """`noises` and `rooms` (impulse responses) are at `RATE_HZ`. They supplement synthetic ones, and may be empty."""

    noises: Sequence[Floats] = ()
    rooms: Sequence[Floats] = ()

    def simulate_call(self, samples: Floats, rng: np.random.Generator) -> Floats:
        """Apply a random speed, room, noise, handset, level and chain of codecs."""
        samples = _perturb_speed(samples, rng)
        if rng.random() < REVERB_PROBABILITY:
            samples = self._add_room(samples, rng)
        if rng.random() < NOISE_PROBABILITY:
            samples = add_noise(samples, self._sample_noise(len(samples), rng), rng.uniform(10, 40))
        samples = _apply_handset(samples, rng)
        for _ in range(rng.choice(len(CODEC_COUNT_PROBABILITIES), p=CODEC_COUNT_PROBABILITIES)):
            name = str(rng.choice(list(CODEC_PROBABILITIES), p=list(CODEC_PROBABILITIES.values())))
            samples = CODECS[name](samples, rng)
        return simulate_landline(samples) if rng.random() < 0.6 else samples

    def _add_room(self, samples: Floats, rng: np.random.Generator) -> Floats:
        if not self.rooms or rng.random() < 0.5:
            return samples + rng.uniform(0.2, 1) * (add_reverberation(samples, rng) - samples)
        response = self.rooms[int(rng.integers(len(self.rooms)))]
        response = response[np.abs(response).argmax() :].copy()
        response[RATE_HZ // 1000 :] *= rng.uniform(0.1, 1)
        return signal.fftconvolve(samples, response)[: len(samples)]

    def _sample_noise(self, n_samples: int, rng: np.random.Generator) -> Floats:
        if not self.noises or rng.random() < 0.5:
            return generate_colored_noise(n_samples, rng)
        noise = self.noises[int(rng.integers(len(self.noises)))]
        return np.resize(np.roll(noise, rng.integers(len(noise))), n_samples)


def simulate_clean_call(samples: Floats, rng: np.random.Generator) -> Floats:
    """Apply a random speed, faint noise, a handset and G.711, which leave a vocoder's artifacts intact."""
    samples = _perturb_speed(samples, rng)
    samples = add_noise(samples, generate_colored_noise(len(samples), rng), rng.uniform(28, 50))
    samples = _apply_handset(samples, rng)
    return simulate_landline(samples) if rng.random() < 0.6 else samples


def _perturb_speed(samples: Floats, rng: np.random.Generator) -> Floats:
    if rng.random() >= SPEED_PROBABILITY:
        return samples
    speed = np.exp(rng.uniform(-MAX_LOG_SPEED, MAX_LOG_SPEED))
    return soxr.resample(samples, round(RATE_HZ * speed, -2), RATE_HZ)


def _apply_handset(samples: Floats, rng: np.random.Generator) -> Floats:
    """Apply a frequency response, noise suppression and saturation, and set the peak level."""
    samples = simulate_handset(samples.astype(np.float32), rng, rng.uniform(0, 4))
    if rng.random() < 0.7:
        band_hz = [rng.uniform(60, 350), rng.uniform(3200, 3900)]
        samples = signal.sosfilt(signal.butter(rng.integers(1, 6), band_hz, "band", fs=RATE_HZ, output="sos"), samples)
    if rng.random() < NOISE_REDUCTION_PROBABILITY:
        samples = reduce_noise(samples.astype(np.float32), "wiener" if rng.random() < 0.7 else "spectral-subtraction")
    samples = samples / (np.abs(samples).max() + 1e-12)
    if rng.random() < SATURATION_PROBABILITY:
        samples = np.tanh(rng.uniform(1, 4) * samples)
    return (samples * 10 ** rng.uniform(-1.2, -0.1)).astype(np.float32)
