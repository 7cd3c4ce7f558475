"""`update_voiceprints` and recurring prompts, on real calls."""

from datetime import timedelta

import numpy as np
import pytest

from earmark.base.clock import get_utc_now
from earmark.pipeline.voiceprint_updates import MAX_UPDATES
from earmark_client import Client
from tests.harness.archives import BANK_DIRECTORY, load_utterance
from tests.harness.audio_files import encode_wav

SPEAKER, IMPOSTOR = "hv55", "hv06"


def list_calls(speaker, subset="other-day"):
    return sorted((BANK_DIRECTORY / subset / speaker).iterdir())


def join_utterances(*utterances):
    return encode_wav(np.concatenate([np.pad(utterance.samples, (0, 1003)) for utterance in utterances]))


def list_updates(group):
    recordings = group.get("/speakers/ana")["recordings"]
    return [recording["reference"] for recording in recordings if "voiceprint_update" in recording["flags"]]


def set_consent(group, consent):
    group.http.patch(f"{group.url}/speakers/ana", json={"consent": consent}).raise_for_status()


@pytest.fixture(scope="module")
def bank_group(neural, new_group):
    group = new_group(neural, update_voiceprints=True)
    group.enroll_speaker("ana", list_calls(SPEAKER, "enrol")[0], list_calls(SPEAKER)[7], wait=True)
    yield group
    group.delete()


def test_recurring_prompt_is_not_a_replay(bank_group, calls):
    prompt = load_utterance(min((calls / "enrol/ls1272").iterdir())).truncate_speech(1)
    first, second = map(load_utterance, list_calls(SPEAKER)[-2:])
    for speech in (first, second):
        result = bank_group.verify_speaker("ana", join_utterances(prompt, speech))
        assert (result["decision"], result["replay"]) == ("match", False)
    fresh = load_utterance(list_calls(SPEAKER)[-3])
    assert bank_group.verify_speaker("ana", join_utterances(prompt, first.truncate_speech(2), fresh))["replay"]


def test_only_confident_fresh_calls_update_a_consenting_speaker(bank_group):
    group, paths = bank_group, list_calls(SPEAKER)
    assert group.verify_speaker("ana", paths[0])["decision"] == "match"
    set_consent(group, "form-17")
    assert group.verify_speaker("ana", paths[0])["replay"]
    assert group.verify_speaker("ana", paths[1], evaluation=True)["decision"] == "match"
    impostor_call = list_calls(IMPOSTOR)[0]
    group.verify_speaker("ana", impostor_call, false_match_rate=0.5)
    group.verify_speaker("ana", join_utterances(load_utterance(paths[1]), load_utterance(impostor_call)))
    assert list_updates(group) == []

    for _ in range(2):  # a retry is not a replay of the update that it caused
        response = group.http.post(
            f"{group.url}/speakers/ana/verify?reference=upload",
            files={"audio": paths[2].read_bytes()},
            headers={"Idempotency-Key": "retried"},
        )
        assert response.json()["decision"] == "match"
    since = get_utc_now() - timedelta(microseconds=1)
    key = group.http.headers["Authorization"].removeprefix("Bearer ")
    with Client(str(group.http.base_url), key) as client:
        pcm = (load_utterance(paths[3]).samples * 32767).astype("<i2").tobytes()
        list(client.stream(group.name, [pcm], speaker="ana", call_id="live", encoding="s16le", sample_rate=8000))
    assert list_updates(group) == ["upload", "live"]
    for path in paths[4:7]:
        group.verify_speaker("ana", path)
    assert len(list_updates(group)) == MAX_UPDATES

    undone = group.http.delete(f"{group.url}/voiceprint-updates", params={"since": since.isoformat()})
    assert (undone.json(), list_updates(group)) == ({"erased_recordings": MAX_UPDATES - 1}, ["upload"])
    set_consent(group, None)
    assert list_updates(group) == []

    set_consent(group, "form-18")
    group.wait_until_trained().verify_speaker("ana", paths[8], reference="after the new consent")
    assert list_updates(group) == ["after the new consent"]
    group.enroll_speaker("ana", list_calls(SPEAKER, "enrol")[0], consent=" ")
    assert list_updates(group) == []
