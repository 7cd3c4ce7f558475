from itertools import pairwise

import numpy as np
import pytest
from scipy import ndimage

from earmark_core.diarization.crosstalk import remove_crosstalk
from earmark_core.diarization.speech_detection import detect_conversation_speech
from earmark_core.features.augmentation import add_reverberation, simulate_handset
from tests.harness.corpus import load_utterances


@pytest.mark.parametrize(
    ("delay_ms", "echo_gain", "is_reverberant", "far_side_gain"),
    [(0, 0, False, 0.05), (3, 0.7, False, 1), (125, 0.5, False, 1), (84, 0.3, True, 1), (600, 0.1, False, 0.3)],
)
def test_echo_is_removed_and_speech_is_kept(shared, rng, delay_ms, echo_gain, is_reverberant, far_side_gain):
    """The speakers overlap for 1 s."""
    n_echo_frames = n_lost_frames = n_speech_frames = 0
    for near_clips, far_clips in pairwise(list(load_utterances("calls/enrol").values())[10:15]):
        near, far = np.pad(near_clips[0].samples, (0, 24000)), np.pad(far_clips[0].samples, (24000, 0))
        echo = simulate_handset(add_reverberation(near, rng), rng) if is_reverberant else near
        echo = np.pad(echo, (8 * delay_ms, 0))[: len(near)]
        noise = 1e-4 * rng.standard_normal((2, len(near)), dtype=np.float32)
        channels = [near + noise[0], far_side_gain * far + echo_gain * echo + noise[1]]
        utterances = list(map(detect_conversation_speech, channels))
        results = remove_crosstalk(utterances, channels)
        for source, utterance, result in zip((near, far), utterances, results, strict=True):
            is_source_speech = detect_conversation_speech(source).is_speech
            n_echo_frames += np.sum(result.is_speech & ~ndimage.maximum_filter1d(is_source_speech, 51))
            n_lost_frames += np.sum(is_source_speech & utterance.is_speech & ~result.is_speech)
            n_speech_frames += is_source_speech.sum()
    assert n_echo_frames < 0.02 * n_speech_frames
    assert n_lost_frames < 0.1 * n_speech_frames
