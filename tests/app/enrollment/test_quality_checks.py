import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from tests.harness.audio_files import encode_wav

ANA, BEN, CY = "ls1272", "ls1462", "ls1585"


@pytest.fixture
def clips(calls):
    return lambda speaker, directory="enrol": sorted((calls / directory / speaker).iterdir())


@pytest.mark.parametrize("wait", [False, True], ids=["before training", "after training"])
def test_impostor_recording_is_held_until_confirmed(new_group, neural, clips, wait):
    group = new_group(neural)
    group.enroll_speaker("ana", *clips(ANA), wait=wait)
    target, impostor = group.enroll_speaker("ana", clips(ANA, "enrol-extra")[0], clips(BEN)[0], wait=True)["recordings"]
    assert (target["held"], impostor["held"]) == (False, True)
    assert "unlike_speaker" in impostor["flags"]
    before = group.verify_speaker("ana", clips(BEN)[1])
    assert before["decision"] == "unknown"
    assert group.get("/report")["weak_enrolments"][0]["held_recordings"] == 1

    assert not neural.post(f"{group.url}/speakers/ana/recordings/{impostor['id']}/confirm").json()["held"]
    after = group.wait_until_trained().verify_speaker("ana", clips(BEN)[1])
    assert after["candidates"][0]["score"] > before["candidates"][0]["score"]


def test_second_speaker_after_target_is_rejected_and_held_despite_override(new_group, neural, clips, problem):
    group = new_group(neural)
    group.enroll_speaker("ana", *clips(ANA), wait=True)
    paths = clips(ANA, "enrol-extra")[:4] + clips(BEN)
    audio = encode_wav(np.concatenate([decode_audio(path.read_bytes()).samples for path in paths]))
    assert problem(group.post("/speakers/ana/recordings", audio)) == (422, "several_voices")
    (recording,) = group.enroll_speaker("ana", audio, single_speaker=True)["recordings"]
    assert (recording["held"], recording["flags"]) == (True, ["unlike_speaker"])


def test_outlier_in_first_enrollment_is_excluded_from_training(new_group, neural, clips):
    group = new_group(neural)
    recordings = group.enroll_speaker("ana", *clips(ANA)[:3], clips(CY)[0], wait=True)["recordings"]
    assert [recording["flags"] for recording in recordings] == [[], [], [], ["unlike_rest_of_upload"]]
    assert [recording["held"] for recording in recordings] == [False, False, False, True]
    assert group.verify_speaker("ana", clips(CY)[0])["decision"] == "unknown"
    second_upload = group.enroll_speaker("ana", *clips(CY)[:2])["recordings"]
    assert [(recording["duplicate"], recording["held"]) for recording in second_upload] == [(True, True), (False, True)]
