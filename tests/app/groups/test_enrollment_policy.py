"""The group settings `require_consent` and `min_speech_seconds`."""

import pytest

from tests.harness.audio_files import split_recording


def list_held_states(group):
    return [recording["held"] for recording in group.get("/speakers/ana")["recordings"]]


def test_one_second_of_speech_makes_no_voiceprint_by_default(group, voices, problem):
    response = group.enroll_speaker("ana", split_recording(voices["alto"][0], 1)[1], wait=True)
    (recording,) = response["recordings"]
    assert recording["held"]
    assert "below_min_speech" in recording["flags"]
    assert (response["speech_seconds"], response["trained"]) == (0, False)
    assert group.post(f"/speakers/ana/recordings/{recording['id']}/confirm").json()["held"]
    assert problem(group.post("/speakers/ana/verify", voices["alto"][1])) == (409, "not_trained")


def test_speech_accumulates_only_from_the_same_voice(http, new_group, new_key_client, voices):
    group = new_group(http, min_speech_seconds=5, false_match_rate=0.05)
    enroll_only_group = group.with_client(new_key_client("enrol"))
    enroll_only_group.enroll_speaker("ana", voices["alto"][0])
    enroll_only_group.enroll_speaker("ana", voices["baritone"][0])
    assert list_held_states(group) == [True, True]
    response = enroll_only_group.enroll_speaker("ana", voices["alto"][1])
    assert list_held_states(group) == [False, True, False]
    assert response["speech_seconds"] > 5
    assert response["revision"] > 0

    group.delete(f"/speakers/ana/recordings/{response['recordings'][0]['id']}").raise_for_status()
    assert list_held_states(group) == [True, True]
    group.delete()


def test_raised_minimum_keeps_existing_voiceprints(group, voices):
    revision = group.enroll_speaker("ana", voices["alto"][0])["revision"]
    assert group.put(min_speech_seconds=30).json()["revision"] == revision
    group.enroll_speaker("ana", voices["alto"][0])
    assert list_held_states(group) == [False]
    group.delete()


@pytest.mark.parametrize("terms", [{}, {"consent": " "}])
def test_enrollment_without_required_consent_stores_nothing(http, new_group, voices, problem, terms):
    group = new_group(http, require_consent=True)
    assert problem(group.post("/speakers/ana/recordings", voices["alto"][0], **terms)) == (422, "consent_required")
    assert group.get()["speakers"] == 0


def test_required_consent_persists_and_cannot_be_cleared(http, new_group, voices, problem):
    group = new_group(http, require_consent=True)
    group.enroll_speaker("ana", voices["alto"][0], consent="form-17")
    assert group.enroll_speaker("ana", voices["alto"][0])["consent"] == "form-17"
    assert problem(http.patch(f"{group.url}/speakers/ana", json={"consent": None})) == (422, "consent_required")
    group.delete()
