"""A call centre's flows on real bank calls, for any transport. Claims and consent are sent by PATCH."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from websockets.sync.client import connect

from earmark.audio.decode import decode_audio
from earmark.streaming.updates import APPLY_TIMEOUT_S
from earmark_client import Call, CallUpdate, Client, ServiceError
from tests.harness.audio_files import encode_audio
from tests.harness.corpus import IMPOSTOR_LABEL, SHARED_DIRECTORY

BANK_DIRECTORY = SHARED_DIRECTORY / "speech/bank"
TIMEOUT_S = 240
POLL_INTERVAL_S = 0.1

type SendAudio = Callable[[bytes], None]  # blocks until µ-law audio at 8 kHz is sent
# Opens a call without a claim in a group, under a call id, and hangs up normally on exit.
type OpenCall = Callable[[str, str], AbstractContextManager[SendAudio]]


def read_mulaw(paths: Iterable[Path]) -> bytes:
    waveforms = (decode_audio(path.read_bytes()).to_telephone_rate() for path in paths)
    return b"".join(encode_audio(samples, container_format="mulaw", codec="pcm_mulaw") for samples in waveforms)


def list_bank_calls(subset: str, speaker: str = IMPOSTOR_LABEL) -> list[Path]:
    """List the calls of `speaker` in `enrol`, `same-day` or `other-day`. Only the last has impostors."""
    return sorted((BANK_DIRECTORY / subset / speaker).iterdir())


def create_websocket_opener(url: str, key: str) -> OpenCall:
    return partial(_open_websocket_call, url, key)


@contextmanager
def _open_websocket_call(url: str, key: str, group: str, call_id: str) -> Iterator[SendAudio]:
    uri = f"ws{url.removeprefix('http')}/v1/groups/{group}/stream?encoding=mulaw&call_id={call_id}"
    with connect(uri, additional_headers={"Authorization": f"Bearer {key}"}, proxy=None, max_queue=None) as socket:

        def send_audio(audio: bytes) -> None:
            socket.send(audio)
            socket.ping().wait(TIMEOUT_S)  # so that the audio arrives before a later PATCH

        yield send_audio


def wait_for_call_state(client: Client, group: str, call_id: str, state: str) -> Call:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            if (call := client.call(group, call_id))["state"] == state:
                return call
        except ServiceError as error:
            if error.code != "call_not_found":
                raise
        time.sleep(POLL_INTERVAL_S)
    raise TimeoutError(f"call {call_id!r} did not reach state {state!r} within {TIMEOUT_S} s")


@contextmanager
def _run_call(client: Client, group: str, open_call: OpenCall) -> Iterator[tuple[str, SendAudio]]:
    call_id = str(uuid.uuid4())
    with open_call(group, call_id) as send_audio:
        wait_for_call_state(client, group, call_id, "live")
        yield call_id, send_audio
    wait_for_call_state(client, group, call_id, "ended")


def run_enrollment_call(
    client: Client, group: str, open_call: OpenCall, speaker: str, audio: bytes, claim_fraction: float = 0.5
) -> Call:
    """Claim the unenrolled `speaker` and give consent after `claim_fraction` of `audio`, and return the ended call."""
    claim_offset = round(claim_fraction * len(audio))
    with _run_call(client, group, open_call) as (call_id, send_audio):
        send_audio(audio[:claim_offset])
        assert client.call(group, call_id)["claimed_speaker"] is None
        client.update_call(group, call_id, speaker=speaker)
        call = _wait_for_result(client, group, call_id, lambda call: call["reason"] == "not_enrolled")
        assert (call["state"], call["decision"], call["claimed_speaker"]) == ("live", "inconclusive", speaker), call
        assert client.update_call(group, call_id, consent="said yes")["task"] == "enrol"
        _wait_for_result(client, group, call_id, lambda call: bool(call["recordings"] or call["reason"]))
        if remaining_audio := audio[claim_offset:]:
            client.wait_until_trained(group)  # as it would during a call in real time
            send_audio(remaining_audio)
    call = client.call(group, call_id)
    assert (call["speaker"], call["ended_by"]) == (speaker, "end"), call
    assert client.speaker(group, speaker)["consent"] == "said yes"
    return call


def _wait_for_result(client: Client, group: str, call_id: str, is_expected: Callable[[Call], bool]) -> Call:
    deadline = time.monotonic() + TIMEOUT_S
    while not is_expected(call := client.call(group, call_id)):
        assert time.monotonic() < deadline, call
        time.sleep(POLL_INTERVAL_S)
    return call


def _apply_update(client: Client, group: str, call_id: str, changes: CallUpdate) -> None:
    """Return once the update is applied. A PATCH that waited for its timeout is followed by an empty one."""
    start_time = time.monotonic()
    client.update_call(group, call_id, **changes)
    if time.monotonic() - start_time >= APPLY_TIMEOUT_S:
        _apply_update(client, group, call_id, {})


def run_claims_call(
    client: Client, group: str, open_call: OpenCall, audio: bytes, claims: Sequence[str]
) -> tuple[Call, list[str]]:
    """Send `audio`, then make each claim in turn. Return the ended call, and every claim that ever matched.

    `client` needs an admin key, to read the decision records and to reset the claimed speakers' throttles.
    """
    with _run_call(client, group, open_call) as (call_id, send_audio):
        send_audio(audio)
        for claim in claims:
            _apply_update(client, group, call_id, {"speaker": claim})
    for claim in set(claims):
        client.request("DELETE", f"/v1/groups/{group}/speakers/{claim}/throttle")
    records = client.pages(f"/v1/groups/{group}/answers", "answers", reference=call_id)
    matched_speakers = {record["speaker"] for record in records if record["decision"] == "match"}
    return client.call(group, call_id), [claim for claim in claims if claim in matched_speakers]


def run_call_flow(client: Client, group: str, open_call: OpenCall, speaker: str = "hv06") -> Call:
    """Enroll `speaker` from a call that begins without a claim, and return their next call, which has a late claim."""
    run_enrollment_call(client, group, open_call, speaker, read_mulaw(list_bank_calls("enrol", speaker)))
    client.wait_until_trained(group)
    next_audio = read_mulaw(list_bank_calls("same-day", speaker)[:1])
    return run_claims_call(client, group, open_call, next_audio, [speaker])[0]
