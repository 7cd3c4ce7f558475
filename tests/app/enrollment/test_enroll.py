import unicodedata
from urllib.parse import quote

import pytest

from earmark.audio.decode import decode_audio


def test_unreadable_file_rejects_whole_upload(group, voices, problem):
    response = group.post("/speakers/alto/recordings", voices["alto"][0], b"<html>Not found</html>")
    assert problem(response) == (422, "unreadable_audio")
    assert "File 2" in response.json()["detail"]
    assert (group.get()["speakers"], group.get()["revision"]) == (0, 0)


def test_duplicate_audio_is_stored_once(group, voices):
    first = group.enroll_speaker("alto", voices["alto"][0], voices["alto"][0], reference=["call-1", "call-2"])
    second = group.enroll_speaker("alto", voices["alto"][0])
    assert [recording["duplicate"] for recording in first["recordings"] + second["recordings"]] == [False, True, True]
    assert second["revision"] == first["revision"] == group.get()["revision"]
    (stored,) = group.get("/speakers/alto")["recordings"]
    assert stored["reference"] == "call-1"


def test_response_reports_speech_duration_and_quality(group, voices):
    response = group.enroll_speaker("alto", voices["alto"][0])
    (recording,) = response["recordings"]
    assert 2 < recording["speech_seconds"] < recording["seconds"]
    assert response["more_speech_seconds"] == pytest.approx(20 - recording["speech_seconds"], abs=0.1)
    assert recording["flags"] == []


def test_clipped_and_noisy_recordings_are_flagged(group, voices, rng):
    samples = decode_audio(voices["alto"][0].read_bytes()).get_utterance().samples

    def get_flags(speaker, audio):
        pcm = (audio.clip(-1, 1) * 32767).astype("<i2").tobytes()
        return group.enroll_speaker(speaker, pcm, encoding="s16le", sample_rate=8000)["recordings"][0]["flags"]

    assert "clipped" in get_flags("loud", 20 * samples)
    assert "noisy" in get_flags("noisy", samples + rng.normal(0, 0.025, len(samples)))


def test_wait_returns_after_training(group, voices, problem):
    assert not group.enroll_speaker("alto", *voices["alto"][:3])["trained"]
    assert problem(group.post("/identify", voices["alto"][3])) == (409, "not_trained")
    assert group.enroll_speaker("baritone", *voices["baritone"][:3], wait=True)["trained"]
    assert group.identify_speaker(voices["baritone"][3])["candidates"][0]["speaker"] == "baritone"


def test_names_with_special_characters_round_trip(group, voices, problem):
    names = ["<b>O'Brien; --", "José 100%?"]
    for name in names:
        group.enroll_speaker(quote(unicodedata.normalize("NFD", name)), voices["alto"][0])
    first = group.get("/speakers", limit=1)
    second = group.get("/speakers", limit=1, after=first["next"])
    assert {page["speakers"][0]["speaker"] for page in (first, second)} == set(names)
    assert second["next"] is None
    assert problem(group.post("/speakers/a%00b/recordings", voices["alto"][0])) == (422, "invalid_request")


def test_erased_speaker_is_never_a_candidate(group, voices, problem):
    for name, clips in voices.items():
        group.enroll_speaker(name, *clips[:2])
    assert group.wait_until_trained().identify_speaker(voices["alto"][3])["candidates"][0]["speaker"] == "alto"
    assert group.delete("/speakers/alto").status_code == 204
    for _ in ("before retraining", "after retraining"):
        candidates = group.identify_speaker(voices["alto"][3])["candidates"]
        assert {candidate["speaker"] for candidate in candidates} == {"baritone", "mezzo"}
        group.wait_until_trained()
    assert problem(group.post("/speakers/alto/verify", voices["alto"][3])) == (404, "speaker_not_found")
    assert group.get()["speakers"] == 2


def test_erased_recording_is_excluded_immediately(group, voices, problem):
    recordings = group.enroll_speaker("alto", voices["baritone"][0], voices["alto"][0])["recordings"]
    for recording in recordings:
        group.post(f"/speakers/alto/recordings/{recording['id']}/confirm").raise_for_status()
    group.wait_until_trained()
    impostor_recording, target_recording = recordings
    assert group.delete(f"/speakers/alto/recordings/{impostor_recording['id']}").status_code == 204
    assert problem(group.post("/speakers/alto/verify", voices["baritone"][0])) == (409, "not_trained")
    assert group.wait_until_trained().verify_speaker("alto", voices["baritone"][0])["decision"] != "match"
    assert [recording["id"] for recording in group.get("/speakers/alto")["recordings"]] == [target_recording["id"]]
    assert problem(group.delete(f"/speakers/alto/recordings/{impostor_recording['id']}")) == (
        404,
        "recording_not_found",
    )

    group.delete(f"/speakers/alto/recordings/{target_recording['id']}")
    assert problem(group.wait_until_trained().post("/identify", voices["alto"][0])) == (409, "not_trained")
    assert group.enroll_speaker("alto", voices["alto"][1], wait=True)["trained"]


def test_speech_lost_to_storage_quantization_is_rejected(group, voices, problem):
    samples = decode_audio(voices["alto"][0].read_bytes()).get_utterance().samples.astype("<f4")
    samples[100] = 1e6 * samples.std()
    response = group.post("/speakers/ana/recordings", samples.tobytes(), encoding="f32le", sample_rate=8000)
    assert problem(response) == (422, "insufficient_speech")
    assert "too faint" in response.json()["detail"]
