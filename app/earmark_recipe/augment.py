"""Session variability and channel simulation on batches of spectra, on any PyTorch device.

Most speakers have a single recording session, so microphone, room and speaking style would identify them as well as
their voice does. Every example resamples all three. Augmentation runs in the STFT domain, where most of it is an
elementwise product. Spectra have shape `(batch_size, n_frames, len(BINS_HZ))`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import fft
from torch import Tensor

from earmark_core.arrays import Floats
from earmark_core.features.augmentation import add_reverberation, change_speed, generate_colored_noise
from earmark_core.features.utterance import RATE_HZ
from earmark_core.network import spectrogram
from earmark_core.network.spectrogram import BINS_HZ, HOP_SAMPLES, WINDOW_SAMPLES, Spectra

N_SAMPLES = 2**14  # per example
N_FRAMES = 160

N_ROOMS, N_SYNTHETIC_NOISES = 600, 70
REVERB_PROBABILITY, NOISE_PROBABILITY, BAND_LIMIT_PROBABILITY, CODEC_PROBABILITY = 0.5, 0.65, 0.85, 0.45
NOISY_SNR_DB, CLEAN_SNR_DB = (7, 25), (25, 50)
MICROPHONE_DB = 7.0
NEPERS_PER_DB = np.log(10) / 10  # of power

N_RESPONSE_TERMS = 49
N_ENVELOPE_TERMS = 18  # too few to resolve the harmonics of a pitch below 440 Hz
_GSM_LOSS = np.interp(BINS_HZ, [500, 1000, 2000, 2500], [0.04, 0.12, 0.8, 0.95])  # 1 − coherence through GSM 06.10


class Augmenter:
    """Maps clean waveforms to augmented log-mel spectrograms.

    `noises` and `impulse_responses` are at `RATE_HZ`; they supplement synthetic ones and may be empty. `rng` draws the
    synthetic ones, and `generator`, whose device holds every tensor, draws each example's parameters.
    """

    def __init__(
        self,
        noises: Sequence[Floats],
        impulse_responses: Sequence[Floats],
        rng: np.random.Generator,
        generator: torch.Generator,
    ) -> None:
        self._generator, self._device = generator, generator.device
        rooms = [_sample_room_response(impulse_responses if index % 2 else [], rng) for index in range(N_ROOMS)]
        self._room_responses = torch.from_numpy(np.array(rooms, np.complex64)).to(self._device)
        recorded_noises = [change_speed(noise, rng.uniform(0.7, 1.3)) for noise in noises]
        synthetic_noises = [generate_colored_noise(4 * RATE_HZ, rng) for _ in range(N_SYNTHETIC_NOISES)]
        self._noise = torch.from_numpy(_compute_noise_spectra(recorded_noises + synthetic_noises)).to(self._device)

        self._bins_hz, self._gsm_loss = self._to_tensor(BINS_HZ), self._to_tensor(_GSM_LOSS)
        self._window, self._mel_filters = map(self._to_tensor, (spectrogram.HANN_WINDOW, spectrogram.MEL_FILTERS))
        self._orders = self._to_tensor(np.arange(N_RESPONSE_TERMS))
        cosine_basis = np.cos(np.pi * np.arange(N_RESPONSE_TERMS)[:, None] * BINS_HZ / BINS_HZ[-1])
        self._cosine_basis = self._to_tensor(cosine_basis)
        self._envelope_basis = self._cosine_basis[:N_ENVELOPE_TERMS]
        self._cepstrum_projection = self._to_tensor(np.linalg.pinv(cosine_basis[:N_ENVELOPE_TERMS]))

    def augment_batch(self, full_spectra: Tensor, formant_factors: Tensor) -> Tensor:
        """Map the real FFTs of waveforms of `N_SAMPLES` to spectrograms of shape `(batch_size, N_FRAMES, N_BANDS)`."""
        stft = self.compute_stft(torch.fft.irfft(self._add_reverberation(full_spectra), N_SAMPLES))[:, :N_FRAMES]
        power = stft.abs().square()
        log_gains = self.compute_formant_shift(power, formant_factors) + self._sample_microphone_gains(power)
        stft = self._simulate_codec(self._add_noise(stft * (log_gains / 2).exp()))
        return self.compute_log_mel(stft.abs().square() * self._sample_telephone_band(stft))

    def compute_stft(self, waveforms: Tensor) -> Tensor:
        """The PyTorch implementation of `spectrogram.compute_stft`."""
        stft: Tensor = torch.fft.rfft(waveforms.unfold(-1, WINDOW_SAMPLES, HOP_SAMPLES) * self._window)
        return stft

    def compute_log_mel(self, power: Tensor) -> Tensor:
        """The PyTorch implementation of `spectrogram.compute_log_mel`."""
        energies = power @ self._mel_filters
        log_energies = (energies / (energies.mean(dim=(1, 2), keepdim=True) + 1e-20) + spectrogram.ENERGY_FLOOR).log()
        mean = log_energies.mean(dim=1, keepdim=True)
        return (log_energies - mean.mean(dim=2, keepdim=True).lerp(mean, spectrogram.MEAN_SUBTRACTION_FRACTION)) / 2

    def compute_formant_shift(self, power: Tensor, factors: Tensor) -> Tensor:
        """Return log power gains that scale each example's formant frequencies by its factor and keep its harmonics."""
        source_frequencies = (self._bins_hz / (BINS_HZ[-1] * factors[:, None, None])).clamp(max=1)
        warped_basis = (np.pi * self._orders[:N_ENVELOPE_TERMS, None] * source_frequencies).cos()
        return (self._compute_cepstra(power) @ (warped_basis - self._envelope_basis)).clamp(-5, 5)

    def _add_reverberation(self, full_spectra: Tensor) -> Tensor:
        responses = self._room_responses[self._sample_indices(N_ROOMS, full_spectra)]
        is_reverberant = self._sample_uniform(0, 1, full_spectra)[:, 0] < REVERB_PROBABILITY
        return torch.where(is_reverberant, full_spectra * responses, full_spectra)

    def _sample_microphone_gains(self, power: Tensor) -> Tensor:
        """Return log power gains: a response with broad and fine ripples, plus compression or expansion."""
        ripples = self._sample_normal(len(power), 1, N_RESPONSE_TERMS - 1) / self._orders[1:] ** 0.9
        ripple_scale = MICROPHONE_DB * NEPERS_PER_DB * self._sample_uniform(0.3, 1.3, power)
        log_levels = (power.mean(dim=2, keepdim=True) + 1e-3).log()
        return ripple_scale * (ripples @ self._cosine_basis[1:]) + self._sample_uniform(-0.15, 0.15, power) * log_levels

    def _add_noise(self, stft: Tensor) -> Tensor:
        starts = self._sample_indices(len(self._noise) - N_FRAMES, stft)
        noise = self._noise[starts[:, None] + torch.arange(N_FRAMES, device=self._device)]
        snr_db = torch.where(
            self._sample_uniform(0, 1, stft) < NOISE_PROBABILITY,
            self._sample_uniform(*NOISY_SNR_DB, stft),
            self._sample_uniform(*CLEAN_SNR_DB, stft),
        )
        coloration = (0.3 * self._sample_normal(len(stft), 1, 4) @ self._cosine_basis[1:5]).exp()
        rms = stft.abs().square().mean(dim=(1, 2), keepdim=True).sqrt()
        return stft + noise * (rms * (-snr_db * NEPERS_PER_DB / 2).exp() * coloration)

    def _simulate_codec(self, stft: Tensor) -> Tensor:
        """Keep the spectral envelope, and replace part of the fine structure, rising with frequency, with noise."""
        is_coded = self._sample_uniform(0, 1, stft) < CODEC_PROBABILITY
        coherence_loss = is_coded * self._sample_uniform(0.5, 1, stft) * self._gsm_loss
        white_noise = self.compute_stft(self._sample_normal(len(stft), N_SAMPLES) / self._window.norm())[:, :N_FRAMES]
        # The envelope is a geometric mean, which is about half the power.
        envelope = (self._compute_cepstra(stft.abs().square()) @ self._envelope_basis / 2).exp()
        return stft * (1 - coherence_loss).sqrt() + white_noise * (envelope * (2 * coherence_loss).sqrt())

    def _sample_telephone_band(self, stft: Tensor) -> Tensor:
        """Return the power response of a Butterworth high-pass and low-pass filter in series."""
        low_hz, high_hz = self._sample_uniform(100, 380, stft), self._sample_uniform(3200, 4000, stft)
        high_pass = 1 / (1 + (low_hz / (self._bins_hz + 1)) ** self._sample_uniform(4, 12, stft))
        low_pass = 1 / (1 + (self._bins_hz / high_hz) ** self._sample_uniform(16, 48, stft))
        return torch.where(self._sample_uniform(0, 1, stft) < BAND_LIMIT_PROBABILITY, high_pass * low_pass, 1)

    def _compute_cepstra(self, power: Tensor) -> Tensor:
        return (power + (1e-6 * power.mean(dim=(1, 2), keepdim=True) + 1e-9)).log() @ self._cepstrum_projection

    def _sample_uniform(self, low: float, high: float, batch: Tensor) -> Tensor:
        """Return one sample per example of `batch`, with shape `(batch_size, 1, 1)`."""
        return torch.empty(len(batch), 1, 1, device=self._device).uniform_(low, high, generator=self._generator)

    def _sample_indices(self, stop: int, batch: Tensor) -> Tensor:
        return torch.randint(stop, (len(batch),), generator=self._generator, device=self._device)

    def _sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def _to_tensor(self, array: ArrayLike) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._device)


def _sample_room_response(impulse_responses: Sequence[Floats], rng: np.random.Generator) -> Spectra:
    """Return the frequency response of a recorded room with random size and distance, or a synthetic one if none."""
    if impulse_responses:
        response = change_speed(impulse_responses[int(rng.integers(len(impulse_responses)))], rng.uniform(0.7, 1.4))
        response = response[np.abs(response).argmax() :]
        response[RATE_HZ // 1000 :] *= rng.uniform(0.2, 1)
    else:
        response = add_reverberation(np.eye(1, N_SAMPLES, dtype=np.float32)[0], rng)
    return fft.rfft(response / np.linalg.norm(response), N_SAMPLES)


def _compute_noise_spectra(noises: Sequence[Floats]) -> Spectra:
    concatenated = spectrogram.compute_stft(np.concatenate([noise / np.sqrt(np.mean(noise**2)) for noise in noises]))
    return (concatenated / np.sqrt(np.mean(np.abs(concatenated) ** 2))).astype(np.complex64)
