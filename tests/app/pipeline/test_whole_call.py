"""Checks that cover all of a call, on real speech with the test model."""

import numpy as np
import pytest

from earmark_client import Client
from tests.harness.audio_files import read_pcm
from tests.harness.conversations import simulate_conversation

CUSTOMER, AGENT = "ls1272", "ls1462"
PCM_FORMAT = {"encoding": "s16le", "sample_rate": 8000}
BYTES_PER_SECOND = 16000


@pytest.fixture(scope="module")
def read_speech(calls):
    """A function that returns `count` landline clips of 4 s as 16-bit PCM."""
    return lambda speaker, count, start=0: read_pcm(sorted((calls / "landline" / speaker).iterdir())[start:][:count])


@pytest.fixture(scope="module")
def impostors(calls):
    """8 s of each of ten impostors."""
    paths = sorted((calls / "landline/unknown").iterdir())
    return [read_pcm(paths[start : start + 2]) for start in range(0, 30, 3)]


def enroll_two_clips(group, calls, speaker):
    group.enroll_speaker(speaker, *sorted((calls / "enrol" / speaker).iterdir())[:2], wait=True)
    return group


@pytest.fixture(scope="module")
def other_group(neural, new_group, calls):
    """The agent's group, which is also the watchlist of `customers`."""
    return enroll_two_clips(new_group(neural), calls, AGENT)


@pytest.fixture(scope="module")
def customers(neural, new_group, calls, other_group):
    return enroll_two_clips(new_group(neural, watchlists=[other_group.name], replay_days=0), calls, CUSTOMER)


@pytest.fixture(scope="module")
def dialogue(read_speech):
    sources = {name: np.frombuffer(read_speech(name, 3), "<i2").astype(np.float32) for name in (CUSTOMER, AGENT)}
    return simulate_conversation(sources, 3, np.random.default_rng(1))[0].astype("<i2").tobytes()


@pytest.fixture
def post_with_scopes(neural):
    """A function that posts PCM with a new key that may not see scores."""

    def post_audio(scopes, url, pcm, **params):
        key = neural.post("/v1/keys", json={"name": "ivr", "scopes": scopes}).raise_for_status().json()["key"]
        headers = {"Authorization": f"Bearer {key}"}
        return neural.post(url, files={"audio": pcm}, params=PCM_FORMAT | params, headers=headers)

    return post_audio


def summarize_result(result):
    return result["decision"], result["reason"], result["several_voices"]


def stream_call(group, *frames, **options):
    client = Client(str(group.http.base_url), group.http.headers["Authorization"].removeprefix("Bearer "))
    return list(client.stream(group.name, frames, speaker=CUSTOMER, **PCM_FORMAT, **options))


def test_an_impostor_who_takes_over_is_reported(customers, read_speech, impostors):
    speech = read_speech(CUSTOMER, 3)
    results = [
        customers.verify_speaker(CUSTOMER, speech + impostor, evaluation=True, **PCM_FORMAT) for impostor in impostors
    ]
    assert sum(result["decision"] == "match" for result in results) <= 1
    assert sum(summarize_result(result) == ("unknown", "voice_changed", True) for result in results) >= 8


def test_a_listed_voice_is_found_late_in_a_call_that_otherwise_matches(customers, read_speech):
    start, end = read_speech(CUSTOMER, 10), read_speech(CUSTOMER, 2, 10)
    assert summarize_result(customers.identify_speaker(start + end, **PCM_FORMAT)) == ("match", None, False)
    result = customers.identify_speaker(start + read_speech(AGENT, 2) + end, **PCM_FORMAT)
    assert summarize_result(result) == ("inconclusive", "on_watchlist", True)
    assert result["watchlists"][0]["speaker"] == AGENT


def test_a_listed_voice_at_the_end_of_an_upload_is_rarely_missed(customers, read_speech):
    start = read_speech(CUSTOMER, 3)
    results = [customers.identify_speaker(start + read_speech(AGENT, 2, index), **PCM_FORMAT) for index in range(10)]
    assert sum(result["decision"] == "match" for result in results) <= 1
    assert sum(result["watchlists"][0]["status"] == "clear" for result in results) <= 1


def test_a_live_dialogue_has_several_voices(customers, dialogue):
    results = stream_call(customers, dialogue)
    assert results[-1]["several_voices"]
    assert results[-1]["decision"] != "match"


def test_a_replay_is_found_late_in_an_upload(customers, read_speech, calls):
    replayed_clip = read_pcm([min((calls / "enrol" / CUSTOMER).iterdir())])
    assert customers.verify_speaker(CUSTOMER, read_speech(CUSTOMER, 11) + replayed_clip, **PCM_FORMAT)["replay"]


def test_a_live_call_is_checked_after_its_last_interim_test(customers, read_speech, calls):
    speech = read_speech(CUSTOMER, 6)
    result = stream_call(customers, speech, read_speech(AGENT, 3))[-1]
    assert summarize_result(result) == ("unknown", "voice_changed", True)
    assert result["watchlists"][0]["status"] == "hit"
    result = stream_call(customers, speech, read_pcm(sorted((calls / "enrol" / CUSTOMER).iterdir())[:2]))[-1]
    assert summarize_result(result) == ("unknown", "replay", False)


def test_an_impostor_who_takes_over_right_after_a_live_match_is_reported(customers, read_speech, impostors):
    speech = read_speech(CUSTOMER, 1, 3)  # it matches at this lenient rate before the impostor speaks
    results = [stream_call(customers, speech, pcm, pcm, false_match_rate=0.2)[-1] for pcm in impostors[:3]]
    assert list(map(summarize_result, results)) == [("unknown", "voice_changed", True)] * 3


def test_a_dialogue_has_no_speaker_and_no_probability(other_group, read_speech, impostors):
    rng = np.random.default_rng(0)
    results = []
    for impostor in impostors[:5]:
        recordings = {"agent": read_speech(AGENT, 2), "caller": impostor}
        sources = {name: np.frombuffer(pcm, "<i2").astype(np.float32) for name, pcm in recordings.items()}
        pcm = simulate_conversation(sources, 2, rng)[0].astype("<i2").tobytes()
        results.append(other_group.identify_speaker(pcm, **PCM_FORMAT))
    flagged_results = [result for result in results if result["several_voices"]]
    assert len(flagged_results) >= 4
    assert {(result["speaker"], result["candidates"][0]["probability"]) for result in flagged_results} == {(None, 0)}


def test_compare_reports_a_second_voice(neural, read_speech):
    recordings = read_speech(CUSTOMER, 1, 4), read_speech(CUSTOMER, 1) + read_speech(AGENT, 1)
    response = neural.post("/v1/compare", files=[("audio", pcm) for pcm in recordings], params=PCM_FORMAT)
    assert summarize_result(response.json()) == ("inconclusive", "several_voices", True)
    assert response.json()["probability"] == 0.5


def test_leave_out_does_not_test_a_single_voice_without_scores(customers, other_group, read_speech, post_with_scopes):
    for start in range(8):
        pcm, url = read_speech(AGENT, 1, start), f"{customers.url}/identify"
        result = post_with_scopes(["identify"], url, pcm, leave_out=f"{other_group.name}/{AGENT}").json()
        assert result["speech_seconds"] == post_with_scopes(["identify"], url, pcm).json()["speech_seconds"]


def test_leave_out_is_subject_to_the_throttle(customers, other_group, dialogue, impostors, post_with_scopes, problem):
    def post_with_agent(scope, path, pcm):
        return post_with_scopes([scope], customers.url + path, pcm, leave_out=f"{other_group.name}/{AGENT}")

    agent_path = f"/speakers/{AGENT}"
    assert post_with_agent("identify", "/identify", impostors[0] + impostors[1]).json()["several_voices"]
    assert other_group.get(agent_path)["failed_verifications"] == 0
    for impostor in impostors[:10]:
        other_group.verify_speaker(AGENT, impostor[: 4 * BYTES_PER_SECOND], **PCM_FORMAT)
    assert problem(post_with_agent("enrol", "/speakers/new/recordings", impostors[0])) == (429, "speaker_throttled")
    assert summarize_result(post_with_agent("identify", "/identify", dialogue).json()) == ("match", None, False)
    assert other_group.get(agent_path)["failed_verifications"] == 10
    other_group.delete(f"{agent_path}/throttle").raise_for_status()
