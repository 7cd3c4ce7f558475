"""A call centre's flows through the WebSocket, on real bank calls with the test model."""

import pytest

from tests.harness import call_flow
from tests.harness.call_flow import list_bank_calls, read_mulaw

CUSTOMER = "hv06"


@pytest.fixture(scope="module")
def stream_client(new_stream_client, neural):
    return new_stream_client(neural, false_match_rate=0.05, require_consent=True)


@pytest.fixture(scope="module")
def open_call(stream_client):
    return call_flow.create_websocket_opener(stream_client.url, stream_client.authorization.removeprefix("Bearer "))


@pytest.fixture(scope="module")
def next_call(stream_client, open_call):
    return call_flow.run_call_flow(stream_client.client, stream_client.name, open_call, CUSTOMER)


@pytest.fixture(scope="module")
def impostor_audio():
    return read_mulaw(list_bank_calls("other-day")[:2])


def test_a_customer_is_enrolled_on_consent_and_verified_on_the_next_call(stream_client, next_call):
    assert (next_call["decision"], next_call["speaker"], next_call["replay"]) == ("match", CUSTOMER, False)
    recordings = stream_client.client.speaker(stream_client.name, CUSTOMER)["recordings"]
    assert [recording["held"] for recording in recordings] == [False, False]  # at the consent, and at the hang-up


@pytest.mark.usefixtures("next_call")
@pytest.mark.parametrize("update_index", [1, 2], ids=["before the handover", "after the handover"])
def test_a_call_is_evaluated_again_after_a_handover(stream_client, impostor_audio, update_index):
    frames = [impostor_audio, read_mulaw(list_bank_calls("other-day", CUSTOMER)[2 * update_index :][:2])]
    frames.insert(update_index, {"speaker": CUSTOMER})
    results = list(stream_client.client.stream(stream_client.name, frames, encoding="mulaw", speaker=CUSTOMER))
    impostor_results = [result for result in results if result["audio_seconds"] < len(impostor_audio) / 8000]
    assert {result["decision"] for result in impostor_results} == {"inconclusive", "unknown"}
    assert {result["claimed_speaker"] for result in results} == {CUSTOMER}
    assert results[-1]["speaker"] == CUSTOMER


@pytest.mark.usefixtures("next_call")
def test_consent_does_not_enroll_an_impostor_as_an_existing_customer(stream_client, impostor_audio):
    frames = [impostor_audio[: 6 * 8000], {"speaker": CUSTOMER, "consent": "forged"}]
    *_, result = stream_client.client.stream(stream_client.name, frames, encoding="mulaw", task="verify")
    assert (result["event"], result["speaker"]) == ("answer", None)
    speaker = stream_client.client.speaker(stream_client.name, CUSTOMER)
    assert (speaker["consent"], len(speaker["recordings"])) == ("said yes", 2)
