from itertools import pairwise

import numpy as np
import pytest

from earmark.audio.channels import select_channel
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError
from earmark_core.features.augmentation import add_noise, add_reverberation, simulate_handset
from earmark_core.features.gsm import simulate_gsm
from tests.harness.corpus import load_utterances

RINGBACK_TONE = 0.2 * np.sin(2 * np.pi * 425 * np.arange(32000) / 8000) * (np.arange(32000) % 16000 < 8000)


def mix_turns(first, second, crosstalk):
    first, second = np.r_[first, 0 * second], np.r_[0 * first, second]
    return first + crosstalk * second, second + crosstalk * first


SAME_SOURCE_CASES = {
    "gain and polarity": lambda samples, rng: (samples, -0.1 * samples),
    "delay": lambda samples, rng: (samples, np.roll(samples, 160)),
    "lossy coding": lambda samples, rng: (samples, simulate_gsm(samples)),
    "noise": lambda samples, rng: (samples, add_noise(samples, rng.standard_normal(len(samples)), 10)),
    "stereo microphone": lambda samples, rng: [
        simulate_handset(add_reverberation(samples, rng), rng) for _ in range(2)
    ],
}
TWO_SPEAKER_CASES = {
    "overlapping": lambda first, second: (first, second),
    "overlapping with crosstalk": lambda first, second: (first + 0.2 * second, second + 0.2 * first),
    "alternating": lambda first, second: mix_turns(first, second, 0),
    "alternating with crosstalk": lambda first, second: mix_turns(first, second, 0.35),
    "one attenuated": lambda first, second: mix_turns(first, 0.03 * second, 0),
}


@pytest.fixture
def speaker_samples(shared):
    return [clips[0].samples for clips in load_utterances("calls/enrol").values()][:12]


def make_waveforms(channels):
    return [Waveform(samples.astype(np.float32), 8000) for samples in channels]


@pytest.mark.parametrize("name", SAME_SOURCE_CASES)
def test_same_source_channels_are_not_ambiguous(name, speaker_samples, rng):
    for samples in speaker_samples:
        assert select_channel(make_waveforms(SAME_SOURCE_CASES[name](samples, rng)), None).get_utterance().seconds > 1


@pytest.mark.parametrize("name", TWO_SPEAKER_CASES)
def test_two_speakers_are_ambiguous(name, speaker_samples):
    for pair in pairwise(speaker_samples):
        with pytest.raises(ApiError, match="`channel=1`") as caught:
            select_channel(make_waveforms(TWO_SPEAKER_CASES[name](*pair)), None)
        assert caught.value.code == "ambiguous_channel"


def test_silent_noise_and_ringback_channels_are_ignored(speaker_samples, rng):
    channels = make_waveforms(
        [0 * RINGBACK_TONE, 0.3 * rng.standard_normal(32000), 0.05 * speaker_samples[0], RINGBACK_TONE]
    )
    assert select_channel(channels, None) is channels[2]


def test_channel_with_higher_snr_is_selected(speaker_samples, rng):
    channels = make_waveforms(SAME_SOURCE_CASES["noise"](speaker_samples[0], rng)[::-1])
    assert select_channel(channels, None) is channels[1]


def test_channels_without_speech_are_not_ambiguous(rng):
    assert (
        select_channel(make_waveforms([RINGBACK_TONE, rng.standard_normal(32000)]), None).get_utterance().seconds == 0
    )
