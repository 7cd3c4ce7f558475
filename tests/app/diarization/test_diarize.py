import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.io import wavfile

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.diarization.rttm import format_rttm
from tests.harness.conversations import compute_der_components, simulate_conversation
from tests.harness.fleet import wait_until

AGENT, CALLER, UNENROLLED_SPEAKER = "ls1272", "ls1462", "ls1673"


def encode_wav(*channels):
    file = io.BytesIO()
    wavfile.write(file, 8000, np.column_stack(channels).astype(np.float32))
    return file.getvalue()


@pytest.fixture(scope="module")
def samples_by_speaker(calls):
    return {
        name: np.concatenate(
            [decode_audio(path.read_bytes()).samples for path in sorted((calls / "landline" / name).iterdir())[:5]]
        )
        for name in (AGENT, CALLER, UNENROLLED_SPEAKER)
    }


@pytest.fixture(scope="module")
def trained_group(neural, new_group, calls):
    return new_group(neural, false_match_rate=0.05).enroll_directories(
        [calls / "enrol" / name for name in (AGENT, CALLER)]
    )


@pytest.fixture(scope="module")
def dialogue(samples_by_speaker):
    return encode_wav(
        simulate_conversation(
            {name: samples_by_speaker[name] for name in (AGENT, CALLER)}, 3, np.random.default_rng(1)
        )[0]
    )


def diarize_audio(group, audio, **params):
    return group.post("/diarize", audio, **params).raise_for_status().json()


def test_three_speakers_are_counted_identified_and_segmented(trained_group, samples_by_speaker, rng):
    samples, expected_turns = simulate_conversation(samples_by_speaker, 3, rng)
    result = diarize_audio(trained_group, encode_wav(samples))
    assert {entry["speaker"]: entry["enrolled"] for entry in result["speakers"]} == {
        AGENT: True,
        CALLER: True,
        "unknown 1": False,
    }
    actual_turns = [
        (entry["start"], entry["end"], entry["speaker"].replace("unknown 1", UNENROLLED_SPEAKER))
        for entry in result["segments"]
    ]
    for name in samples_by_speaker:
        *error_seconds, scored_seconds = compute_der_components(
            *([turn for turn in turns if turn[2] == name] for turns in (expected_turns, actual_turns))
        )
        assert sum(error_seconds) < 0.15 * scored_seconds


def test_channels_are_separate_speakers_only_if_they_differ(trained_group, samples_by_speaker, shared, problem):
    def get_speaker_channels(audio, **params):
        return {
            (entry["speaker"], entry["channel"]) for entry in diarize_audio(trained_group, audio, **params)["segments"]
        }

    two_party = shared / "audio-forms/two-party.wav"
    assert get_speaker_channels(two_party) == {(AGENT, 0), (CALLER, 1)}
    assert get_speaker_channels(two_party, channel=1) == {(CALLER, 1)}
    assert len(get_speaker_channels(encode_wav(samples_by_speaker[AGENT], 0.5 * samples_by_speaker[AGENT]))) == 1
    assert problem(trained_group.post("/diarize", two_party, channel=2)) == (422, "invalid_channel")
    assert problem(trained_group.post("/diarize", shared / "audio-forms/ringback.wav")) == (422, "insufficient_speech")


def test_an_empty_group_gives_anonymous_labels_and_accepts_a_speaker_count(neural, new_group, dialogue):
    group = new_group(neural)
    assert [entry["speaker"] for entry in diarize_audio(group, dialogue)["speakers"]] == ["unknown 1", "unknown 2"]
    assert [entry["speaker"] for entry in diarize_audio(group, dialogue, speakers=1)["speakers"]] == ["unknown 1"]


def test_each_voice_is_screened_even_in_an_empty_group(neural, new_group, trained_group, samples_by_speaker):
    group = new_group(neural, watchlists=[trained_group.name])
    audio = encode_wav(*(samples_by_speaker[name][:48000] for name in (AGENT, UNENROLLED_SPEAKER)))
    entries = [voice["watchlists"][0] for voice in diarize_audio(group, audio)["speakers"]]
    assert {(entry["status"] == "hit", entry["speaker"]) for entry in entries} == {(True, AGENT), (False, None)}


def test_a_synthetic_voice_is_not_named_and_a_replay_is_reported(group):
    def summarize_voice(path, policy):
        group.put(synthetic_speech=policy).raise_for_status()
        reference = f"{policy}-{path.name}"
        (voice,) = diarize_audio(group, path, reference=reference)["speakers"]
        wait_until(lambda: group.get("/answers", reference=reference)["answers"])
        (record,) = group.get("/answers", reference=reference)["answers"]
        assert (record["synthetic"], record["replay"]) == (voice["synthetic"], voice["replay"])
        return voice["speaker"], voice["synthetic"], voice["replay"]

    enrolled_path, new_path = sorted((VOICES_DIRECTORY / "calls/unknown").iterdir())  # one eSpeak voice
    group.put(false_match_rate=0.2).raise_for_status()
    group.enroll_speaker("ana", enrolled_path, wait=True)
    assert summarize_voice(new_path, "refuse") == ("unknown 1", True, None)
    assert summarize_voice(new_path, "flag") == ("ana", True, False)
    assert summarize_voice(enrolled_path, "off") == ("ana", None, True)


def test_a_text_dependent_group_identifies_speakers_in_any_text(neural, new_group, calls, samples_by_speaker):
    group = new_group(neural, mode="passphrase", false_match_rate=0.05)
    group.enroll_speaker(AGENT, *sorted((calls / "enrol" / AGENT).iterdir())[:2], wait=True)
    assert [
        entry["speaker"] for entry in diarize_audio(group, encode_wav(samples_by_speaker[AGENT][:64000]))["speakers"]
    ] == [AGENT]


def test_the_command_prints_the_services_rttm(trained_group, shared):
    file = shared / "audio-forms/two-party.wav"
    environment = {
        "EARMARK_URL": str(trained_group.http.base_url),
        "EARMARK_API_KEY": trained_group.http.headers["authorization"][7:],
    }
    command = [sys.executable, "-m", "earmark", "diarize", file, "--group", trained_group.name]
    outputs = [
        subprocess.run(
            [*command, format_flag], env=os.environ | environment, capture_output=True, text=True, check=True
        ).stdout
        for format_flag in ("--rttm", "--json")
    ]
    assert outputs[0] == trained_group.post("/diarize", file, format="rttm", reference="two-party").text
    assert outputs[0].startswith("SPEAKER two-party ")
    assert json.loads(outputs[1]) == diarize_audio(trained_group, file)


def test_rttm_names_are_unique_and_fill_one_field():
    names = ["a b", "a_b", "a\u2028b"]
    lines = format_rttm(
        [{"start": 1, "end": 2.5, "speaker": name, "channel": 0} for name in names], "my call"
    ).splitlines()
    assert lines[1] == "SPEAKER my_call 1 1.00 1.50 <NA> <NA> a_b <NA> <NA>"
    assert len({line.split()[7] for line in lines}) == 3


def test_a_dialogue_is_enrolled_only_with_the_agent_excluded(
    neural, new_group, trained_group, dialogue, samples_by_speaker, problem
):
    group, path = new_group(neural, false_match_rate=0.05), "/speakers/ana/recordings"
    assert problem(group.post(path, dialogue)) == (422, "several_voices")
    assert group.get()["speakers"] == 0
    enrolled = group.enroll_speaker("ana", dialogue, leave_out=f"{trained_group.name}/{AGENT}", wait=True)
    assert enrolled["speech_seconds"] > 8
    identified_speakers = {
        name: group.identify_speaker(encode_wav(samples_by_speaker[name][:48000]))["speaker"]
        for name in (AGENT, CALLER)
    }
    assert identified_speakers == {AGENT: None, CALLER: "ana"}
    assert group.verify_speaker("ana", dialogue, leave_out=f"{trained_group.name}/{AGENT}")["replay"]


def test_leave_out_selects_the_other_speaker(trained_group, dialogue, samples_by_speaker, problem):
    assert trained_group.identify_speaker(dialogue, leave_out=AGENT)["speaker"] == CALLER
    assert trained_group.identify_speaker(dialogue, leave_out=CALLER)["speaker"] == AGENT
    assert (
        trained_group.identify_speaker(encode_wav(samples_by_speaker[CALLER][:64000]), leave_out=AGENT)["speaker"]
        == CALLER
    )
    agent_only_response = trained_group.post(
        "/identify", encode_wav(samples_by_speaker[AGENT][:64000]), leave_out=AGENT
    )
    assert problem(agent_only_response) == (422, "insufficient_speech")
    assert problem(trained_group.post("/identify", dialogue, leave_out="missing")) == (404, "speaker_not_found")
