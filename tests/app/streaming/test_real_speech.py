"""Live calls with the test model."""

import json
import subprocess
import sys

import pytest

from tests.harness.audio_files import read_pcm

SILENCE = bytes(16000)  # one second


@pytest.fixture(scope="module")
def stream_client(new_stream_client, neural, calls):
    stream_client = new_stream_client(neural, false_match_rate=0.05)
    stream_client.group.enroll_directories(calls / "enrol" / name for name in ("ls1272", "ls1462", "ls1673"))
    return stream_client


@pytest.fixture(scope="module")
def impostor_pcm(calls):
    return read_pcm(sorted((calls / "landline/unknown").glob("ls1116-*")))


def get_decisions(results):
    return [result["decision"] for result in results]


def test_a_caller_is_matched_early_and_the_result_is_stored(stream_client, read_landline_pcm):
    results = stream_client.stream_audio(read_landline_pcm("ls1272"), call_id="first")
    match = next(result for result in results if result["decision"] == "match")
    assert match["speaker"] == "ls1272"
    assert match["speech_seconds"] <= 3
    assert [result["ended_by"] for result in results] == [None] * (len(results) - 1) + ["end"]
    stored_call = stream_client.client.call(stream_client.name, "first")
    assert (stored_call["state"], stored_call["audio_seconds"]) == ("ended", 8)
    assert (stored_call["decision"], stored_call["speaker"]) == ("match", "ls1272")
    records = stream_client.wait_until(lambda: stream_client.group.get("/answers", reference="first")["answers"])
    assert (records[0]["id"], records[0]["decision"]) == (results[-1]["id"], "match")


def test_results_do_not_depend_on_the_frame_size(stream_client, impostor_pcm):
    def stream_in_frames(frame_bytes):
        results = stream_client.stream_audio(
            *(impostor_pcm[offset : offset + frame_bytes] for offset in range(0, len(impostor_pcm), frame_bytes))
        )
        return [(entry["decision"], entry["audio_seconds"], entry["candidates"]) for entry in results]

    expected = stream_in_frames(len(impostor_pcm))
    assert stream_in_frames(333) == expected
    assert [decision for decision, _, _ in expected] == ["inconclusive"] * 3 + ["unknown"] * 2


def test_a_speaker_change_revokes_the_match(stream_client, read_landline_pcm, impostor_pcm):
    results = stream_client.stream_audio(
        read_landline_pcm("ls1462", slice(2, 5)), impostor_pcm, impostor_pcm, call_id="handover"
    )
    change = next(result for result in results if result["voice_changed"])
    assert 12 < change["audio_seconds"] <= 36
    assert results[results.index(change) - 1]["speaker"] == "ls1462"
    for result in (change, results[-1], stream_client.client.call(stream_client.name, "handover")):
        assert (result["decision"], result["reason"], result["speaker"]) == ("unknown", "voice_changed", None)


def test_a_replay_of_any_part_of_a_verified_call_is_rejected(stream_client, read_landline_pcm):
    with stream_client.open_socket(speaker="ls1673") as socket:
        socket.send(read_landline_pcm("ls1673", slice(0, 8)))
        socket.send('{"event": "end"}')
        assert stream_client.receive_remaining(socket)[-1]["decision"] == "match"
    for subset in (slice(0, 1), slice(6, 7)):
        results = stream_client.stream_audio(read_landline_pcm("ls1673", subset), speaker="ls1673")
        assert "match" not in get_decisions(results)
        assert (results[-1]["reason"], results[-1]["replay"]) == ("replay", True)
    identified = stream_client.stream_audio(read_landline_pcm("ls1673"))[-1]
    assert (identified["speaker"], identified["replay"]) == ("ls1673", True)


def test_a_watchlist_hit_suppresses_the_match(stream_client, new_stream_client, neural, calls, read_landline_pcm):
    screened_client = new_stream_client(neural, false_match_rate=0.05)
    screened_client.group.enroll_speaker("alias", *sorted((calls / "enrol/ls1272").iterdir()), wait=True)
    screened_client.group.put(watchlists=[stream_client.name]).raise_for_status()
    last_result = screened_client.stream_audio(read_landline_pcm("ls1272"), call_id="listed")[-1]
    assert (last_result["decision"], last_result["reason"]) == ("inconclusive", "on_watchlist")
    assert [(entry["status"], entry["speaker"]) for entry in last_result["watchlists"]] == [("hit", "ls1272")]
    assert screened_client.client.call(screened_client.name, "listed")["watchlists"] == {stream_client.name: "hit"}


def test_a_passphrase_is_enrolled_and_verified_live(new_stream_client, neural, shared):
    stream_client = new_stream_client(neural, mode="passphrase", false_match_rate=0.05)
    directory = shared / "speech/passphrase"

    def read_repetitions(subset):
        return [read_pcm([file]) + 2 * SILENCE for file in sorted((directory / subset / "ar01").iterdir())]

    updates = stream_client.client.stream_enrolment(
        stream_client.name, "ar01", read_repetitions("enrol"), encoding="s16le", sample_rate=8000
    )
    last_result = list(updates)[-1]
    assert (last_result["ended_by"], len(last_result["enrolled"]["recordings"])) == ("enough_speech", 4)
    stream_client.group.wait_until_trained()
    results = stream_client.stream_audio(
        read_repetitions("wrong-phrase")[0], read_repetitions("landline")[0], speaker="ar01"
    )
    assert get_decisions(results) == ["inconclusive", "match", "match"]
    assert get_decisions(stream_client.stream_audio(*read_repetitions("wrong-phrase"), speaker="ar01"))[-2:] == [
        "unknown",
        "unknown",
    ]
    assert stream_client.group.get("/speakers/ar01")["failed_verifications"] == 3


def test_a_live_enrollment_of_two_speakers_is_rejected(
    new_stream_client, neural, read_landline_pcm, impostor_pcm, catch_service_error
):
    stream_client = new_stream_client(neural)
    frames = [read_landline_pcm("ls1462", slice(0, 3)), impostor_pcm]
    updates = stream_client.client.stream_enrolment(
        stream_client.name, "ana", frames, encoding="s16le", sample_rate=8000
    )
    assert catch_service_error(list, updates) == (422, "several_voices")
    assert stream_client.group.get()["speakers"] == 0


def test_the_stream_command_sends_a_file(stream_client, calls):
    command = [sys.executable, "-m", "earmark", "stream", calls / "enrol-extra/ls1272/05.wav", "--fast", "--json"]
    command += [
        "--url",
        stream_client.url,
        f"--key={stream_client.authorization.split()[1]}",
        "--group",
        stream_client.name,
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout.splitlines()[-1])["speaker"] == "ls1272"
