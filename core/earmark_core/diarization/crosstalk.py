"""Detection of crosstalk: the echo of one channel's speech on another channel, at any level and delay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
from scipy import fft, ndimage, signal

from earmark_core.arrays import Bools, Floats, l2_normalize
from earmark_core.features.utterance import Utterance
from earmark_core.network.spectrogram import HOP_SAMPLES, WINDOW_SAMPLES, compute_stft

MAX_DELAY_VAD_FRAMES = 100
DELAY_TOLERANCE_VAD_FRAMES = 1
SMOOTHING_VAD_FRAMES = 21
MIN_PEAK_Z_SCORE = 7.0  # of the cross-correlation at the echo's delay, relative to all delays
GAIN_RANGE = 4.0  # frames up to this multiple of the lowest power ratio contain no double talk
OVERSUBTRACTION_FACTOR = 4.0
REVERBERATION_DECAY = 0.85  # power ratio of consecutive frames: a reverberation time of 0.85 s
REVERBERATION_GAIN = 0.3  # power of the reverberation relative to the direct echo
MIN_RESIDUAL_FRACTION = 0.2  # of a frame's power that the echo must leave unexplained for the frame to be speech
MAX_LOOP_GAIN = 0.5  # power gain of a round trip; above it, two opposite paths are one path and its inverse


@dataclass(frozen=True, eq=False)
class EchoPath:
    """The transfer from a source channel to a target channel.

    Attributes
    ----------
    delay_vad_frames : int
    gain : float
        Broadband power ratio of the echo to the source.
    bin_gains : ndarray of shape (n_bins,)
        That ratio in each frequency bin.
    """

    delay_vad_frames: int
    gain: float
    bin_gains: Floats


@dataclass(frozen=True, eq=False)
class _ChannelSpectra:
    power: Floats  # (n_vad_frames, n_bins)
    fine_structure: Floats  # (n_vad_frames, n_bins); invariant to gain and frequency response, with unit rows
    is_speech: Bools


def remove_crosstalk(channels: Sequence[Utterance], original_samples: Sequence[Floats]) -> list[Utterance]:
    """Label as non-speech the frames of each channel that the echo of another channel explains.

    Double talk is kept, and so is speech that is merely quieter than another channel's.

    Parameters
    ----------
    channels : sequence of Utterance
        Simultaneous and of equal length.
    original_samples : sequence of ndarray of shape (n_samples,)
        Each channel's samples at `RATE_HZ` before level normalization.
    """
    spectra = {
        index: _compute_channel_spectra(samples[: len(utterance.samples)], utterance.is_speech)
        for index, (utterance, samples) in enumerate(zip(channels, original_samples, strict=True))
        if utterance.seconds
    }
    paths = {
        (source, target): path
        for source, target in permutations(spectra, 2)
        if (path := _estimate_echo_path(spectra[source], spectra[target]))
    }
    masks = [utterance.is_speech for utterance in channels]
    for (source, target), path in paths.items():
        oversubtraction = OVERSUBTRACTION_FACTOR
        if reverse_path := paths.get((target, source)):
            loop_gain = path.gain * reverse_path.gain
            if loop_gain <= MAX_LOOP_GAIN:  # the echo of an echo must not explain the original speech
                oversubtraction = min(oversubtraction, loop_gain**-0.5)
            elif (path.gain, source) > (reverse_path.gain, target):
                continue
        masks[target] = masks[target] & ~_detect_echo_frames(spectra[source], spectra[target], path, oversubtraction)
    return [replace(utterance, is_speech=mask) for utterance, mask in zip(channels, masks, strict=True)]


def _compute_channel_spectra(samples: Floats, is_speech: Bools) -> _ChannelSpectra:
    power = np.abs(compute_stft(np.pad(samples, (WINDOW_SAMPLES - HOP_SAMPLES) // 2))) ** 2
    power += 1e-9 * power.mean()
    fine_structure = np.log(power)
    fine_structure -= ndimage.uniform_filter1d(fine_structure, 9, axis=0)
    fine_structure -= ndimage.uniform_filter1d(fine_structure, 9, axis=1)
    return _ChannelSpectra(power, l2_normalize(fine_structure), is_speech)


def _estimate_echo_path(source: _ChannelSpectra, target: _ChannelSpectra) -> EchoPath | None:
    """Return the strongest causal path, or None if the cross-correlation has no significant peak."""
    source_structure = source.fine_structure * source.is_speech[:, None]
    n_fft = fft.next_fast_len(len(source_structure) + 2 * MAX_DELAY_VAD_FRAMES, real=True)
    cross_spectrum = np.vecdot(fft.rfft(source_structure, n_fft, 0), fft.rfft(target.fine_structure, n_fft, 0))
    correlation = fft.irfft(cross_spectrum, n_fft)[np.arange(-MAX_DELAY_VAD_FRAMES, MAX_DELAY_VAD_FRAMES + 1)]
    delay = int(correlation[MAX_DELAY_VAD_FRAMES:].argmax())
    null_std = 1.48 * np.median(np.abs(correlation))
    if correlation[MAX_DELAY_VAD_FRAMES + delay] <= MIN_PEAK_Z_SCORE * null_std:
        return None

    similarity = _smooth_frames(np.vecdot(_delay_frames(source_structure, delay), target.fine_structure))
    source_power = _delay_frames(source.power, delay)
    source_level = _smooth_frames(source_power.sum(axis=1))
    frames = np.flatnonzero((similarity > similarity.max() / 2) & (source_level > 0))
    if not len(frames):
        return None
    ratios = _smooth_frames(target.power.sum(axis=1))[frames] / source_level[frames]
    is_single_talk = ratios <= GAIN_RANGE * np.quantile(ratios, 0.1)
    frames, weights = frames[is_single_talk], 1 / source_level[frames[is_single_talk]]
    bin_gains = weights @ target.power[frames] / (weights @ source_power[frames])
    return EchoPath(delay, float(np.median(ratios[is_single_talk])), bin_gains)


def _detect_echo_frames(
    source: _ChannelSpectra, target: _ChannelSpectra, path: EchoPath, oversubtraction: float
) -> Bools:
    """Return the (n_vad_frames,) mask of frames where spectral subtraction of the echo leaves almost nothing."""
    direct = _delay_frames(source.power, path.delay_vad_frames) * path.bin_gains
    reverberation = signal.lfilter([1 - REVERBERATION_DECAY], [1, -REVERBERATION_DECAY], direct, axis=0)
    echo = ndimage.maximum_filter1d(direct, 2 * DELAY_TOLERANCE_VAD_FRAMES + 1, axis=0)
    echo = oversubtraction * (echo + REVERBERATION_GAIN * reverberation)
    residual = _smooth_frames(np.maximum(target.power - echo, 0).sum(axis=1))
    return residual < MIN_RESIDUAL_FRACTION * _smooth_frames(target.power.sum(axis=1))


def _delay_frames(frames: Floats, delay: int) -> Floats:
    return np.pad(frames, ((delay, 0), (0, 0)))[: len(frames)]


def _smooth_frames(values: Floats) -> Floats:
    return ndimage.correlate1d(values.astype(np.float64), np.full(SMOOTHING_VAD_FRAMES, 1 / SMOOTHING_VAD_FRAMES))
