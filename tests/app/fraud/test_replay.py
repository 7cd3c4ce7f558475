from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.storage import encode_flac
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.audio.waveform import Waveform
from earmark_core.features.augmentation import add_noise, simulate_landline

ALTO_CALLS = sorted((VOICES_DIRECTORY / "calls/synthetic-alto").iterdir())


@pytest.fixture
def alto(group, voices):
    group.put(false_match_rate=0.2).raise_for_status()
    group.enroll_speaker("alto", *voices["alto"][:3], wait=True)
    return group


def verify_alto(group, file, idempotency_key=None, **params):
    response = group.http.post(
        f"{group.url}/speakers/alto/verify",
        files={"audio": file if isinstance(file, bytes) else file.read_bytes()},
        headers={"Idempotency-Key": idempotency_key} if idempotency_key else {},
        params=params,
    )
    result = response.raise_for_status().json()
    return result["decision"], result["reason"], result["speaker"], result["replay"]


def distort_recording(file):
    samples = decode_audio(file.read_bytes()).get_utterance().samples[3333:]
    noise = np.random.default_rng(0).standard_normal(len(samples), dtype=np.float32)
    return encode_flac(Waveform(simulate_landline(add_noise(samples, noise, 20)), 8000))


ACCEPTED, REJECTED = ("match", None, "alto", False), ("unknown", "replay", None, True)


def test_replayed_recordings_are_rejected(alto, voices):
    call = voices["alto"][3]
    assert verify_alto(alto, distort_recording(voices["alto"][0])) == REJECTED
    assert alto.identify_speaker(call)["replay"] is None
    assert verify_alto(alto, call, evaluation=True) == ("match", None, "alto", None)

    assert verify_alto(alto, call, "first") == ACCEPTED
    assert verify_alto(alto, call, "first") == ACCEPTED, "a retry"
    assert verify_alto(alto, distort_recording(call), "first") == REJECTED, (
        "an idempotency key applies only to identical audio"
    )
    assert verify_alto(alto, call, "second") == REJECTED
    assert verify_alto(alto, ALTO_CALLS[0])[3] is False

    alto.put(replays="flag").raise_for_status()
    assert verify_alto(alto.wait_until_trained(), call) == ("match", None, "alto", True)


def test_only_one_of_concurrent_duplicates_is_accepted(alto, voices):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: verify_alto(alto, voices["alto"][3]), range(4)))
    assert sorted(results) == [ACCEPTED, REJECTED, REJECTED, REJECTED]
