"""The cascade on real speech. The built-in network also serves as the second pass, which records its inputs."""

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.engines.builtin import load_builtin_embedder
from earmark_core.classifiers.cosine import AdaptedCosine
from earmark_core.decision.early_stopping import decide_with_early_stopping
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.speaker_change import (
    MAX_OVERLOAD_SKIPPED_WINDOWS,
    MAX_SKIPPED_WINDOWS,
    SpeakerChangeDetector,
)
from earmark_core.decision.subsystems import SubsystemConfig, enroll_single_speaker
from earmark_core.diarization.multi_speaker_detection import detect_short_turns
from earmark_core.diarization.voice_analysis import analyze_voices
from earmark_core.features.utterance import Utterance
from earmark_core.features.windows import get_windows
from earmark_core.network.first_pass import pool_segments, select_representative_windows

CUSTOMER, IMPOSTOR = "ls1272", "ls1462"
FALSE_MATCH_RATE = 0.05


class RecordingEmbedder:
    def __init__(self):
        self.first_pass_encoder = load_builtin_embedder().network
        self.inputs = []

    def __call__(self, utterance):
        self.inputs.append(utterance)
        return self.first_pass_encoder.embed_utterance(utterance)


@pytest.fixture(scope="module")
def load_clips(calls):
    """A function that returns `count` new utterances, so that none has a cached embedding."""
    return lambda speaker, count, start=0: [
        decode_audio(path.read_bytes()).get_utterance()
        for path in sorted((calls / "landline" / speaker).iterdir())[start:][:count]
    ]


@pytest.fixture(scope="module")
def recognizer(load_clips):
    config = SubsystemConfig(RecordingEmbedder(), AdaptedCosine(), is_network=True)
    return Recognizer([enroll_single_speaker(config, load_clips(CUSTOMER, 12)[::2])], np.ones(1))


@pytest.fixture
def embedder(recognizer):
    embedder = recognizer.subsystems[0].config.extractor
    embedder.inputs.clear()
    return embedder


def test_pooling_all_frames_gives_the_embedding_of_the_utterance(embedder, load_clips):
    (clip,), encoder = load_clips(CUSTOMER, 1), embedder.first_pass_encoder
    actual = pool_segments(encoder, clip, [np.flatnonzero(clip.is_speech)])
    np.testing.assert_allclose(actual, encoder.embed_utterance(clip), atol=1e-6)


def test_identical_windows_are_selected_once_and_in_proportion(embedder, load_clips):
    (clip,) = load_clips(CUSTOMER, 1)
    windows = [Utterance.concatenate([clip]) for _ in range(15)]
    assert len(set(select_representative_windows(embedder.first_pass_encoder, windows))) == 3


def test_a_long_call_of_one_speaker_stops_early(recognizer, embedder, load_clips):
    call = Utterance.concatenate(load_clips(CUSTOMER, 8))
    assert decide_with_early_stopping(recognizer, call, FALSE_MATCH_RATE, 0).decision == "match"
    assert not analyze_voices(call, recognizer, 0).has_several_voices
    assert len(embedder.inputs) <= len(get_windows(call)) / 2


@pytest.mark.parametrize("impostor_index", [0, 3, 7])
def test_a_second_voice_anywhere_prevents_early_stopping(recognizer, embedder, load_clips, impostor_index):
    clips = load_clips(CUSTOMER, 7)
    clips[impostor_index:impostor_index] = load_clips(IMPOSTOR, 2)
    call = Utterance.concatenate(clips)
    actual = decide_with_early_stopping(recognizer, call, FALSE_MATCH_RATE, 0)
    assert actual.scores == recognizer.decide_identity(call, FALSE_MATCH_RATE, 0).scores
    assert analyze_voices(call, recognizer, 0).is_takeover
    assert len(embedder.inputs) == len(get_windows(call))


def test_a_live_call_skips_windows_until_the_speaker_changes(recognizer, embedder, load_clips):
    matched_speech, *windows = load_clips(CUSTOMER, 6)
    detector = SpeakerChangeDetector(matched_speech)
    assert not any(detector.add_window(window, recognizer, 0) for window in windows)
    assert len(set(windows) & set(embedder.inputs)) <= len(windows) / 2
    assert [detector.add_window(window, recognizer, 0) for window in load_clips(IMPOSTOR, 2)] == [0, 2]


def test_an_interjection_of_one_window_is_detected_after_the_next(recognizer, load_clips):
    matched_speech, *windows = load_clips(CUSTOMER, 6)
    windows[-1:-1] = load_clips(IMPOSTOR, 1)
    detector = SpeakerChangeDetector(matched_speech)
    assert [detector.add_window(window, recognizer, 0) for window in windows] == [0, 0, 0, 0, 0, 2]


@pytest.mark.parametrize(
    ("is_overloaded", "max_skipped_windows"), [(False, MAX_SKIPPED_WINDOWS), (True, MAX_OVERLOAD_SKIPPED_WINDOWS)]
)
def test_a_live_call_is_embedded_periodically_even_if_the_first_pass_finds_no_change(
    recognizer, embedder, load_clips, is_overloaded, max_skipped_windows
):
    (clip,) = load_clips(CUSTOMER, 1)
    detector, period = SpeakerChangeDetector(clip), max_skipped_windows + 1
    windows = [Utterance.concatenate([clip]) for _ in range(2 * period)]
    assert not any(detector.add_window(window, recognizer, 0, is_overloaded=is_overloaded) for window in windows)
    assert embedder.inputs == [clip, *windows[period - 1 :: period]]


def test_short_turns_are_embedded_only_if_the_first_pass_suspects_them(embedder, load_clips):
    customer_clips = load_clips(CUSTOMER, 3)
    assert not detect_short_turns(Utterance.concatenate(customer_clips), embedder)
    assert not embedder.inputs
    pairs = zip(customer_clips, load_clips(IMPOSTOR, 3), strict=True)
    turns = [clip.truncate_speech(1.5) for pair in pairs for clip in pair]
    assert detect_short_turns(Utterance.concatenate(turns), embedder)
    assert embedder.inputs
