"""Both clients against a running service."""

import asyncio
import inspect
import io
import itertools
import uuid
import zipfile

import numpy as np
import pytest

from earmark_client import AsyncClient, Client, ServiceError
from tests.client.audio import ALTO, MEZZO, PCM_OPTIONS, decode_to_pcm


@pytest.fixture(scope="module")
def group(service):
    """A trained group whose only speaker is `alto`."""
    name = uuid.uuid4().hex
    with Client(service.url, service.key) as client:
        client.put_group(name, classifiers=[], replays="flag", false_match_rate=0.3)
        client.enrol(name, "alto", ALTO[:2], wait=True)
    return name


@pytest.fixture
def empty_group(client):
    return client.put_group(uuid.uuid4().hex, classifiers=[])["name"]


@pytest.fixture(scope="module")
def frames():
    """The audio that `alto` enrolled with, in frames of 0.5 s."""
    pcm = decode_to_pcm(ALTO[:2])
    return [pcm[offset : offset + 8000] for offset in range(0, len(pcm), 8000)]


def catch_service_error(function, *args, **kwargs):
    with pytest.raises(ServiceError) as exc_info:
        function(*args, **kwargs)
    return exc_info.value.status, exc_info.value.code


def test_both_clients_have_the_same_methods_and_parameters():
    def get_parameters(client_class):
        methods = {name: method for name, method in vars(client_class).items() if not name.startswith("_")}
        return {
            name: [(each.name, each.kind, each.default) for each in inspect.signature(method).parameters.values()]
            for name, method in (methods | {"__init__": client_class.__init__}).items()
        }

    parameters = get_parameters(Client)
    assert parameters == get_parameters(AsyncClient)
    assert [name for name, _, _ in parameters["identify"]] == ["self", "group", "file", "options"]


def test_health_and_status(client):
    assert client.ready()["engine"] == client.status()["engine"] == "builtin"


def test_group_management(client, empty_group):
    assert client.put_group(empty_group, false_match_rate=0.2, engine=None)["classifiers"] == []
    assert client.group(empty_group)["false_match_rate"] == 0.2
    assert empty_group in [each["name"] for each in client.groups()]
    assert client.delete_group(empty_group) is None
    assert catch_service_error(client.group, empty_group) == (404, "group_not_found")


def test_speaker_management(client, empty_group):
    group, speaker = empty_group, "Zoë .."
    client.enrol(group, "alto", ALTO[:1])
    (recording,) = client.enrol(group, speaker, [str(MEZZO[0])], consent="form-17")["recordings"]
    state = client.wait_until_trained(group)
    assert state["trained_revision"] == state["revision"]
    summaries = client.pages(f"/v1/groups/{group}/speakers", "speakers", limit=1)
    assert sorted(each["speaker"] for each in summaries) == [speaker, "alto"]
    assert [each["consent"] for each in client.speakers(group, search="zo")] == ["form-17"]
    assert "data.json" in zipfile.ZipFile(io.BytesIO(client.export_speaker(group, speaker))).namelist()
    client.confirm_recording(group, speaker, recording["id"])
    client.erase_recording(group, speaker, recording["id"])
    assert client.speaker(group, speaker)["recordings"] == []
    client.erase_speaker(group, speaker, opt_out=True)
    assert catch_service_error(client.register_call, group, task="enrol", speaker=speaker) == (409, "opted_out")


def test_recognition(client, group):
    assert client.identify(group, ALTO[0])["speaker"] == "alto"
    assert client.verify(group, "alto", ALTO[0], false_match_rate=0.25)["false_match_rate"] == 0.25
    assert client.compare(ALTO[0], ALTO[0], false_match_rate=0.3)["decision"] == "match"
    valid, invalid = client.identify_batch(group, [ALTO[0].read_bytes(), b"not audio"])
    assert (valid["answer"]["speaker"], invalid["error"]["code"]) == ("alto", "unreadable_audio")


@pytest.mark.parametrize("silence_s", [0, 302])
def test_diarization_polls_only_a_long_recording(client, group, frames, silence_s):
    audio, progress = b"".join(frames) + np.zeros(silence_s * 8000, "<i2").tobytes(), []
    result = client.diarize(group, audio, progress.append, speakers=1, **PCM_OPTIONS)
    assert [each["speaker"] for each in result["speakers"]] == ["alto"]
    assert bool(progress) == bool(silence_s)


def test_key_management(client, create_client, service):
    key = client.create_key({"name": "ivr", "scopes": ["identify"]})
    assert key["id"] in [each["id"] for each in client.keys()]  # noqa: SIM118
    restricted_client = create_client(service.url, key["key"])
    assert restricted_client.request("GET", "/v1/key")["name"] == "ivr"
    assert catch_service_error(restricted_client.keys) == (403, "forbidden")
    client.revoke_key(key["id"])
    assert next(each for each in client.keys() if each["id"] == key["id"])["revoked_at"]  # noqa: SIM118


def test_webhook_and_call_registration(client, empty_group, group, service):
    assert client.set_webhook(empty_group, f"{service.url}/hook").startswith("whsec_")
    client.delete_webhook(empty_group)
    assert catch_service_error(client.delete_webhook, empty_group) == (404, "webhook_not_found")
    assert client.call(group, client.register_call(group)["call_id"])["state"] == "waiting"


def test_stream_yields_results_until_the_call_ends(client, group, frames):
    *interim_results, final_result = client.stream(group, frames, speaker="alto", **PCM_OPTIONS)
    assert {each["ended_by"] for each in interim_results} == {None}
    assert (final_result["speaker"], final_result["ended_by"]) == ("alto", "end")


def test_a_call_is_updated_by_frame_and_by_request(client, group, frames):
    updates = [{"speaker": "a/b"}, {"speaker": "nobody"}]
    rejection, *_, final_result = client.stream(group, [*updates, frames[0]], **PCM_OPTIONS)
    assert (rejection["event"], rejection["code"]) == ("error", "invalid_request")
    assert (final_result["claimed_speaker"], final_result["reason"]) == ("nobody", "not_enrolled")
    call_id = client.register_call(group, speaker="alto")["call_id"]
    call = client.update_call(group, call_id, speaker=None)
    assert (call["task"], call["claimed_speaker"]) == ("identify", None)


def test_stream_stops_sending_when_the_service_ends_the_call(client, empty_group, frames):
    *_, final_update = client.stream_enrolment(empty_group, "alto", itertools.cycle(frames), **PCM_OPTIONS)
    assert (final_update["ended_by"], final_update["enrolled"]["speaker"]) == ("enough_speech", "alto")


def test_stream_errors_before_and_after_the_handshake(client, group):
    assert catch_service_error(list, client.stream("absent", [], **PCM_OPTIONS)) == (404, "group_not_found")
    assert catch_service_error(list, client.stream(group, ["text"], **PCM_OPTIONS)) == (422, "malformed_frame")


def test_stream_propagates_an_exception_of_the_frame_iterator(client, group):
    def generate_frames():
        yield bytes(320)
        raise TimeoutError("microphone")

    with pytest.raises(TimeoutError, match="microphone"):
        list(client.stream(group, generate_frames(), **PCM_OPTIONS))


def test_async_streams_run_concurrently_and_yield_while_their_sources_wait(service, group, frames):
    async def stream_until_matched(client, barrier):
        async def generate_frames():
            for frame in frames:
                yield frame
            await is_matched.wait()
            await barrier.wait()

        is_matched = asyncio.Event()
        async for result in client.stream(group, generate_frames(), **PCM_OPTIONS):
            if result["decision"] == "match":
                is_matched.set()
        return result["speaker"], result["ended_by"]

    async def stream_two_calls():
        async with AsyncClient(service.url, service.key) as client, asyncio.timeout(60):
            barrier = asyncio.Barrier(2)
            results = await asyncio.gather(stream_until_matched(client, barrier), stream_until_matched(client, barrier))
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return results

    assert asyncio.run(stream_two_calls()) == [("alto", "end")] * 2
