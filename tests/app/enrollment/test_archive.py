"""Enrollment from whole mono calls, and the review of held recordings."""

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from tests.harness.archives import load_utterance
from tests.harness.audio_files import encode_wav

ARCHIVE_PATH = "/speakers/ana/archive"


def join_recordings(*paths):
    """Return a WAV file of `paths` with pauses between them, and the time at which the last starts."""
    parts = [np.pad(load_utterance(path).samples, (0, 2003)) for path in paths]
    return encode_wav(np.concatenate(parts)), sum(map(len, parts[:-1])) / 8000


@pytest.fixture(scope="module")
def agents(http, new_group, voices):
    group = new_group(http)
    group.enroll_speaker("agent", *sorted((VOICES_DIRECTORY / "calls/synthetic-baritone").iterdir()), wait=True)
    return group.name


@pytest.fixture(scope="module")
def archived_calls(voices):
    """Three calls with the same prompt and the same agent. The last is another customer's."""
    customer_paths = [*voices["alto"][:2], VOICES_DIRECTORY / "calls/unknown/1.opus"]
    return [
        join_recordings(voices["mezzo"][0], agent_path, customer_path)
        for agent_path, customer_path in zip(voices["baritone"], customer_paths, strict=False)
    ]


def enroll_calls(group, archived_calls, **params):
    return group.post(ARCHIVE_PATH, *(audio for audio, _ in archived_calls), **params).raise_for_status().json()


def test_shared_voice_is_enrolled_and_misfiled_call_is_queued(group, agents, archived_calls, new_key_client, problem):
    calls = [*archived_calls, archived_calls[0]]
    response = enroll_calls(group, calls, agents=agents, reference=list("abcd"), consent="form-17")
    assert [call["status"] for call in response["calls"]] == ["enrolled", "enrolled", "held", "duplicate"]
    assert response["enrolled"]["consent"] == "form-17"
    for call, (_, customer_start_s) in zip(response["calls"], archived_calls, strict=False):
        assert call["turns"][0][0] > customer_start_s - 0.4
        assert min(call["agent_seconds"], call["prompt_seconds"], call["recording"]["speech_seconds"]) > 2

    (held,) = group.get("/held-recordings")["recordings"]
    assert (held["speaker"], held["reference"]) == ("ana", "c")
    assert "unconfirmed_voice" in held["flags"]
    audio_url = f"{group.url}/speakers/ana/recordings/{held['id']}/audio"
    assert decode_audio(group.http.get(audio_url).content).seconds == pytest.approx(held["seconds"], abs=0.02)
    assert problem(new_key_client("enrol").get(audio_url)) == (403, "forbidden")

    repeated = enroll_calls(group, archived_calls[:1], agents=agents, consent="form-18")
    assert [call["status"] for call in repeated["calls"]] == ["duplicate"]
    assert group.get("/speakers/ana")["consent"] == "form-18"
    group.delete()


def test_held_call_is_enrolled_when_another_call_confirms_it(group, voices):
    calls = [join_recordings(path) for path in voices["alto"][:2]]
    assert enroll_calls(group, calls[:1])["calls"][0]["status"] == "held"
    response = enroll_calls(group, calls)
    assert [call["status"] for call in response["calls"]] == ["enrolled", "enrolled"]
    assert group.get("/held-recordings")["recordings"] == []
    group.delete()


def test_unknown_agent_in_every_call_is_not_enrolled(group, archived_calls):
    response = enroll_calls(group, archived_calls[:2], dry_run=True)
    assert [call["status"] for call in response["calls"]] == ["held", "held"]
    assert group.get()["speakers"] == 0


def test_held_queue_is_paged_past_an_erased_cursor(group, voices, problem):
    recordings = group.enroll_speaker("ana", voices["alto"][0], voices["baritone"][0])["recordings"]
    first_page = group.get("/held-recordings", limit=1)
    group.delete(f"/speakers/ana/recordings/{first_page['recordings'][0]['id']}").raise_for_status()
    second_page = group.get("/held-recordings", limit=1, after=first_page["next"])
    listed_ids = {page["recordings"][0]["id"] for page in (first_page, second_page)}
    assert (listed_ids, second_page["next"]) == ({recording["id"] for recording in recordings}, None)
    assert problem(group.http.get(f"{group.url}/held-recordings?after=x")) == (422, "invalid_request")


def test_dry_run_needs_an_admin_key(group, voices, new_key_client, problem):
    response = group.with_client(new_key_client("enrol")).post("/speakers/ana/recordings", voices["alto"][0], dry_run=1)
    assert problem(response) == (403, "forbidden")
