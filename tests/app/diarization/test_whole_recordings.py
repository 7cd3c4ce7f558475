"""Diarization of real calls and of the hard cases, with the test model and the default false match rate."""

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from tests.harness.audio_files import encode_wav
from tests.harness.conversations import (
    HARD_CASE_NAMES,
    compute_der_components,
    compute_misnamed_seconds,
    get_result_turns,
    load_bank_conversations,
    read_rttm,
)


@pytest.mark.parametrize("name", HARD_CASE_NAMES)
def test_hard_case_has_its_speakers_and_turns(ten_speaker_group, shared, name):
    path = shared / "hard-cases" / name
    result = ten_speaker_group.post("/diarize", path).raise_for_status().json()
    expected_turns, actual_turns = read_rttm(path.with_suffix(".rttm")), get_result_turns(result)
    *error_seconds, scored_seconds = compute_der_components(expected_turns, actual_turns)
    assert sum(error_seconds) <= 0.2 * scored_seconds
    expected_names = {speaker for *_, speaker in expected_turns}
    assert len(result["speakers"]) == len(expected_names)
    enrolled_names = {entry["speaker"] for entry in result["speakers"] if entry["enrolled"]}
    assert {"ls1272"} <= enrolled_names <= expected_names
    named_turns = [turn for turn in actual_turns if turn[2] in enrolled_names]
    assert compute_misnamed_seconds(expected_turns, named_turns).max() < 1
    if name.startswith("echo"):
        speaker_channels = {(segment["speaker"], segment["channel"]) for segment in result["segments"]}
        assert speaker_channels == {("ls1272", 0), ("ls1462", 1)}
    if name == "quiet-far-side.wav" and "ls1462" not in enrolled_names:
        pytest.xfail("the quiet speaker is separated, but scores too low to be named")
    if len(expected_names) == 2:
        assert enrolled_names == expected_names


def test_mono_bank_conversations_have_a_low_der(ten_speaker_group):
    total_seconds = np.zeros(4)
    for samples, expected_turns in load_bank_conversations():
        result = ten_speaker_group.post("/diarize", encode_wav(samples)).raise_for_status().json()
        total_seconds += compute_der_components(expected_turns, get_result_turns(result))
        assert not any(entry["enrolled"] for entry in result["speakers"])
    assert total_seconds[:3].sum() <= 0.12 * total_seconds[3]


def test_a_cluster_of_two_speakers_is_not_named(ten_speaker_group, calls):
    """With `speakers=1`, an impostor's turn shares the cluster of a speaker whose longer turns match."""
    enrolled_paths = sorted((calls / "landline/ls1272").iterdir())[:3]
    for impostor_path in sorted((calls / "landline/unknown").iterdir())[::60]:
        clips = [decode_audio(path.read_bytes()).samples for path in (*enrolled_paths, impostor_path)]
        audio = encode_wav(np.concatenate([*clips[:3], np.zeros(8000), clips[3]]))
        result = ten_speaker_group.post("/diarize", audio, speakers=1).raise_for_status().json()
        assert [entry["enrolled"] for entry in result["speakers"]] == [False]
