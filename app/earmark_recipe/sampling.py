"""Training examples: speakers balanced by pitch, and speed perturbation that makes several classes of each."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ
from earmark_recipe.augment import N_SAMPLES, Augmenter

SOURCE_RATE_HZ = 16_000  # above RATE_HZ, so that slowed speech fills the telephone band and interpolation is accurate
SPEED_FACTORS = (1, 0.9, 1.1, 0.82, 1.2)  # each (speaker, speed) pair is a separate class
PITCH_LOG_STD, FORMANT_LOG_STD = 0.07, 0.015  # within a class
PITCH_RANGE = (0.75, 1.45)
N_SEGMENTS = 2  # independently positioned segments per example

# A speaker's sampling weight is min(speech seconds, MAX_WEIGHTED_SECONDS) ** SAMPLING_EXPONENT.
MAX_WEIGHTED_SECONDS, SAMPLING_EXPONENT = 150, 0.75
HIGH_PITCH_HZ, HIGH_PITCH_SHARE = 160, 0.5
MAX_BALANCING_FACTOR = 4  # so that a few speakers cannot fill half of every batch

PITCH_WINDOW_SAMPLES, MIN_PITCH_HZ, MAX_PITCH_HZ = SOURCE_RATE_HZ // 20, 65, 350


class ExampleSampler:
    """Samples batches of augmented log-mel spectrograms on `device`.

    `speakers` are at `SOURCE_RATE_HZ`. `noises` and `impulse_responses` are those of `Augmenter`.
    """

    def __init__(
        self,
        speakers: Sequence[Floats],
        noises: Sequence[Floats],
        impulse_responses: Sequence[Floats],
        seed: int,
        device: torch.device,
    ) -> None:
        self.n_classes, self.device = len(speakers) * len(SPEED_FACTORS), device
        self._seed, self._generator = seed, torch.Generator(device)
        self._augmenter = Augmenter(noises, impulse_responses, np.random.default_rng(seed), self._generator)
        self._probabilities = torch.tensor(compute_speaker_probabilities(speakers), device=device)
        self._speed_factors = torch.tensor(SPEED_FACTORS, device=device)
        self._lengths = torch.tensor([len(samples) for samples in speakers], device=device)
        self._offsets = self._lengths.cumsum(0) - self._lengths
        padding = np.zeros(3, np.float32)  # interpolation reads 4 consecutive samples
        self._samples = torch.cat([torch.from_numpy(samples).to(device).half() for samples in (*speakers, padding)])

    def sample_batch(self, batch_size: int, batch_index: int) -> tuple[Tensor, Tensor]:
        """Return `(batch_size, N_FRAMES, N_BANDS)` spectrograms and their labels; the same for equal arguments."""
        generator = self._generator.manual_seed(int(np.random.default_rng([self._seed, batch_index]).integers(2**63)))
        speaker_indices = torch.multinomial(self._probabilities, batch_size, replacement=True, generator=generator)
        speed_indices = torch.randint(len(SPEED_FACTORS), (batch_size,), generator=generator, device=self.device)
        speeds = self._speed_factors[speed_indices]
        deviations = torch.randn(2, batch_size, generator=generator, device=self.device)
        pitches = (speeds * (PITCH_LOG_STD * deviations[0]).exp()).clamp(*PITCH_RANGE)
        formants = speeds * (FORMANT_LOG_STD * deviations[1]).exp()
        # Truncating the spectrum resamples to RATE_HZ. Changing the speed has shifted the formants with the pitch.
        full_spectra = torch.fft.rfft(self._sample_waveforms(speaker_indices, pitches))[:, : N_SAMPLES // 2 + 1]
        spectrograms = self._augmenter.augment_batch(full_spectra, formants / pitches)
        return spectrograms, speaker_indices * len(SPEED_FACTORS) + speed_indices

    def _sample_waveforms(self, speaker_indices: Tensor, speeds: Tensor) -> Tensor:
        """Concatenate random segments of each speaker, played at `speeds` by Catmull-Rom interpolation."""
        segment_length = N_SAMPLES * SOURCE_RATE_HZ // RATE_HZ // N_SEGMENTS
        positions = torch.arange(segment_length, device=self.device) * speeds[:, None, None]
        starts = torch.randint(2**40, (len(speeds), N_SEGMENTS, 1), generator=self._generator, device=self.device)
        lengths, offsets = self._lengths[speaker_indices, None, None], self._offsets[speaker_indices, None, None]
        indices, fractions = (starts + positions.long()) % lengths + offsets, positions.frac()
        before, left, right, after = (self._samples[tap:][indices].float() for tap in range(4))
        cubic, quadratic = 3 * (left - right) + after - before, 2 * before - 5 * left + 4 * right - after
        return (left + fractions / 2 * (right - before + fractions * (quadratic + fractions * cubic))).flatten(1)


def compute_speaker_probabilities(speakers: Sequence[Floats]) -> Floats:
    """Return sampling probabilities that rise with duration and give high voices `HIGH_PITCH_SHARE` in total."""
    durations_s = [len(samples) / SOURCE_RATE_HZ for samples in speakers]
    weights = np.minimum(durations_s, MAX_WEIGHTED_SECONDS) ** SAMPLING_EXPONENT
    is_high = np.array([estimate_pitch_hz(samples) > HIGH_PITCH_HZ for samples in speakers])
    if is_high.any() and not is_high.all():
        factor = HIGH_PITCH_SHARE / (1 - HIGH_PITCH_SHARE) * weights[~is_high].sum() / weights[is_high].sum()
        weights[is_high] *= np.clip(factor, 1 / MAX_BALANCING_FACTOR, MAX_BALANCING_FACTOR)
    probabilities: Floats = weights / weights.sum()
    return probabilities


def estimate_pitch_hz(samples: Floats) -> float:
    """Return the median autocorrelation pitch of the more periodic half of 200 frames' worth of `samples`."""
    frames = np.resize(samples, (200, PITCH_WINDOW_SAMPLES))
    autocorrelations = fft.irfft(np.abs(fft.rfft(frames, 2 * PITCH_WINDOW_SAMPLES)) ** 2)
    min_lag, max_lag = SOURCE_RATE_HZ // MAX_PITCH_HZ, SOURCE_RATE_HZ // MIN_PITCH_HZ
    periodicities = autocorrelations[:, min_lag:max_lag] / (autocorrelations[:, :1] + 1e-9)
    peaks = periodicities.max(axis=1)
    return float(SOURCE_RATE_HZ / np.median(min_lag + periodicities.argmax(axis=1)[peaks >= np.median(peaks)]))
