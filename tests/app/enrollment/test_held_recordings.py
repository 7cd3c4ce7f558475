"""Held recordings, and what a key with only the `enrol` scope can do about them."""

import numpy as np

from earmark.audio.decode import decode_audio
from earmark.enrollment.enroll import MAX_HELD_RECORDINGS
from tests.harness.audio_files import encode_wav, split_recording


def upload_recordings(client, group, *files):
    return client.post(f"{group.url}/speakers/ana/recordings", files=[("audio", file) for file in files])


def test_upload_for_speaker_without_recordings_is_held(group, voices, new_key_client):
    (recording,) = group.enroll_speaker("ana", voices["alto"][0])["recordings"]
    group.delete(f"/speakers/ana/recordings/{recording['id']}").raise_for_status()
    assert upload_recordings(new_key_client("enrol"), group, voices["baritone"][0].read_bytes()).json()["recordings"][
        0
    ]["held"]
    assert not group.enroll_speaker("ana", voices["alto"][1])["recordings"][0]["held"]
    group.delete()


def test_multiple_files_give_impostor_no_extra_attempts(group, voices, new_key_client, problem):
    group.put(false_match_rate=0.05)
    group.enroll_speaker("ana", *voices["alto"][:2])
    target_clip, client = split_recording(voices["alto"][0], 4)[0], new_key_client("enrol")
    impostor_clips = [clip for path in voices["baritone"] for clip in split_recording(path, 1)]
    assert len(impostor_clips) >= MAX_HELD_RECORDINGS
    assert all(
        item["held"] for item in upload_recordings(client, group, target_clip, *impostor_clips).json()["recordings"]
    )
    assert problem(upload_recordings(client, group, voices["alto"][2].read_bytes())) == (409, "too_many_held")
    (duplicate,) = upload_recordings(client, group, impostor_clips[0]).json()["recordings"]
    assert (duplicate["duplicate"], duplicate["held"]) == (True, True)
    group.delete()


def test_two_files_of_different_speakers_are_both_held(group, voices, new_key_client, problem):
    enroll_only_group = group.with_client(new_key_client("enrol"))
    response = enroll_only_group.enroll_speaker("ana", voices["baritone"][0], voices["alto"][0])
    assert [recording["held"] for recording in response["recordings"]] == [True, True]
    assert (response["trained"], response["speech_seconds"]) == (False, 0)
    second_upload = enroll_only_group.enroll_speaker("ana", *voices["baritone"][:2])["recordings"]
    assert [recording["held"] for recording in second_upload] == [True, True]
    assert problem(group.post("/speakers/ana/verify", voices["baritone"][0])) == (409, "not_trained")
    group.delete()


def test_copies_of_one_file_count_once(group, voices):
    recordings = group.enroll_speaker("ana", *[voices["baritone"][0]] * 3, *voices["alto"][:2])["recordings"]
    assert [recording["held"] for recording in recordings] == [True, True, True, False, False]
    group.delete()


def test_single_speaker_override_needs_admin_and_is_audited(group, http, voices, new_key_client, problem):
    paths = [*voices["alto"][:2], *voices["baritone"][:2]]
    dialogue = encode_wav(np.concatenate([decode_audio(path.read_bytes()).to_telephone_rate() for path in paths]))
    path, enroll_only_group = "/speakers/ana/recordings", group.with_client(new_key_client("enrol"))
    assert problem(group.post(path, dialogue)) == (422, "several_voices")
    assert problem(enroll_only_group.post(path, dialogue, single_speaker=True)) == (403, "forbidden")
    (recording,) = group.enroll_speaker("ana", dialogue, single_speaker=True)["recordings"]
    assert not recording["held"]
    (event,) = http.get("/v1/audit", params={"group": group.name, "action": "assert_single_speaker"}).json()["events"]
    assert (event["speaker"], event["detail"]) == ("ana", recording["id"])
    group.delete()
