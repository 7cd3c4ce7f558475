"""Channel selection for multichannel audio."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, ErrorCode
from earmark_core.arrays import Bools, Floats
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, VAD_FRAME_SAMPLES, VAD_FRAMES_PER_SECOND, Utterance

HOP_VAD_FRAMES = 8  # a window is two hops (160 ms), long enough to hide small delays between channels
N_BANDS = 16
BLOCK_HOPS = 512  # bounds the memory of the spectra
PEAK_RANGE_DB = 15  # only windows within this range of a channel's peak level are compared
BALANCE_SHIFT_THRESHOLD_DB = 9  # exceeds the balance variation of one source recorded by two microphones
MAX_CACHED_SECONDS = 1200  # of all channels; above it, the selected channel's speech is detected again later

type _BandLevels = tuple[Floats, Bools]


class _ChannelSummary(NamedTuple):
    speech_seconds: float
    snr_db: float
    bands: _BandLevels | None  # None without speech


def select_channel(waveforms: list[Waveform], channel: int | None) -> Waveform:
    """Return `waveforms[channel]` or, if `channel` is None, the loud speech channel with the best SNR.

    Channels are never mixed, because opposite polarities would cancel. Raises `ApiError` if `channel` is out of
    range, or if it is None and the channels carry different speakers.
    """
    if channel is not None:
        if channel >= len(waveforms):
            raise ApiError(
                ErrorCode.INVALID_CHANNEL,
                f"`channel` is {channel}, but the audio has {len(waveforms)} channel(s), indexed from 0. "
                "Choose one of those, or omit `channel`.",
            )
        return waveforms[channel]
    if all(np.array_equal(waveform.samples, waveforms[0].samples) for waveform in waveforms[1:]):
        return waveforms[0]
    n_hops = math.ceil(max(waveform.seconds for waveform in waveforms) * VAD_FRAMES_PER_SECOND) // HOP_VAD_FRAMES + 1
    is_large = sum(waveform.seconds for waveform in waveforms) > MAX_CACHED_SECONDS
    # A copy has its own cached utterance, which is freed after its summary.
    summaries = [_summarize_channel(replace(waveform) if is_large else waveform, n_hops) for waveform in waveforms]
    bands = {index: summary.bands for index, summary in enumerate(summaries) if summary.bands}
    if not bands:
        return waveforms[max(range(len(waveforms)), key=lambda index: summaries[index].speech_seconds)]
    levels = {index: waveforms[index].samples.std() for index in bands}
    loud_channels = [index for index in bands if levels[index] >= max(levels.values()) / 4]
    best_channel = max(loud_channels, key=lambda index: summaries[index].snr_db)
    for other_channel in bands:
        if other_channel != best_channel and not _is_same_source(bands[best_channel], bands[other_channel]):
            first, second = sorted((best_channel, other_channel))
            raise ApiError(
                ErrorCode.AMBIGUOUS_CHANNEL,
                f"Channels {first} and {second} carry different speech, as in a call with one person on each. "
                f"Choose one with `channel={first}` or `channel={second}`.",
            )
    return waveforms[best_channel]


def _summarize_channel(waveform: Waveform, n_hops: int) -> _ChannelSummary:
    utterance = waveform.get_utterance()
    bands = _compute_band_levels(utterance, n_hops) if utterance.seconds >= MIN_SPEECH_SECONDS else None
    return _ChannelSummary(utterance.seconds, utterance.snr_db, bands)


def _is_same_source(first: _BandLevels, second: _BandLevels) -> bool:
    """Return whether two channels carry one source.

    One source has a constant level balance between the channels. Two sources shift the balance as they take turns,
    even with crosstalk.
    """
    (first_db, first_loud), (second_db, second_loud) = first, second
    loud_mask = first_loud | second_loud
    balance_db = (first_db - second_db)[loud_mask]
    weights = 10 ** ((first_db + second_db)[loud_mask] / 40)
    balance_db -= np.average(balance_db, axis=0, weights=weights)  # removes the channels' frequency responses
    shift_db = np.average(balance_db, axis=1, weights=weights)
    shift_db -= np.quantile(shift_db, 0.5, method="lower")
    first_dominates = (shift_db > BALANCE_SHIFT_THRESHOLD_DB) & first_loud[loud_mask]
    second_dominates = (shift_db < -BALANCE_SHIFT_THRESHOLD_DB) & second_loud[loud_mask]
    shifted_mask = first_dominates | second_dominates
    return bool(shifted_mask.sum() < max(3, 0.03 * len(shifted_mask)))


def _compute_band_levels(utterance: Utterance, n_hops: int) -> _BandLevels:
    """Return the (n_hops, N_BANDS) levels in dB, and the (n_hops,) mask of windows with loud speech."""
    hop_samples = HOP_VAD_FRAMES * VAD_FRAME_SAMPLES
    end_padding = n_hops * hop_samples + hop_samples // 2 - len(utterance.samples)
    padded = np.pad(utterance.samples, (hop_samples // 2, end_padding))
    hann_window = np.hanning(2 * hop_samples).astype(np.float32)
    windows = sliding_window_view(padded, 2 * hop_samples)[::hop_samples]
    power = 1e-4 + np.concatenate(
        [
            (np.abs(fft.rfft(block * hann_window)[:, 1:]) ** 2).reshape(len(block), N_BANDS, -1).sum(axis=2)
            for block in np.split(windows, range(BLOCK_HOPS, n_hops, BLOCK_HOPS))
        ]
    )
    speech_mask = np.pad(utterance.is_speech, (0, n_hops * HOP_VAD_FRAMES - len(utterance.is_speech)))
    speech_power = power.sum(axis=1) * speech_mask.reshape(n_hops, -1).mean(axis=1)
    peak_power = np.quantile(speech_power[speech_power > 0], 0.9)
    return 10 * np.log10(power), speech_power >= peak_power * 10 ** (-PEAK_RANGE_DB / 10)
