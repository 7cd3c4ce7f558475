"""A call centre's flow through AudioHook, on real bank calls, with the built-in engine."""

from functools import partial

import pytest

from tests.harness.audiohook import open_audiohook_call
from tests.harness.call_flow import list_bank_calls, read_mulaw, run_call_flow, run_claims_call

CUSTOMER = "hv06"


@pytest.fixture
def stream_client(new_stream_client, deployment, shared):
    with deployment.create_http_client() as http:
        yield new_stream_client(http, require_consent=True)


def test_a_customer_is_enrolled_on_consent_and_verified_on_the_next_call(stream_client):
    client, group = stream_client.client, stream_client.name
    key = client.create_key({"name": "genesys", "scopes": ["identify"], "groups": [group]})["key"]
    open_call = partial(open_audiohook_call, stream_client.url, key)
    next_call = run_call_flow(client, group, open_call, CUSTOMER)
    assert (next_call["decision"], next_call["speaker"], next_call["ended_by"]) == ("match", CUSTOMER, "end")
    impostor_audio = read_mulaw(list_bank_calls("other-day")[:1])
    impostor_call, matched_claims = run_claims_call(client, group, open_call, impostor_audio, [CUSTOMER])
    assert (impostor_call["claimed_speaker"], impostor_call["decision"], matched_claims) == (CUSTOMER, "unknown", [])
