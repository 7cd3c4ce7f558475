"""The call handler in this process, on a scripted transport."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from sqlalchemy import update

from earmark.access.principals import Principal, create_adapter_principal
from earmark.audio.formats import AudioOptions
from earmark.base.clock import get_utc_now
from earmark.db.tables.streaming import LiveCall
from earmark.groups.service import configure_group
from earmark.schemas.groups import GroupSettings
from earmark.schemas.streaming import CallRequest, CallResult, CallUpdate
from earmark.streaming import connection, records, retry
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.registration import open_call_handler
from earmark.streaming.sessions import SessionManager
from earmark.streaming.transport import AudioGap, StreamClosed
from tests.app.streaming.test_updates import refuse_connections


class ScriptedTransport:
    """Delivers `items` and then ends with `ended_by`. Its peer never reads."""

    def __init__(self, *items, ended_by="end"):
        self.decoder = StreamDecoder(AudioOptions(encoding="s16le", sample_rate=8000))
        self._items, self._ended_by, self.outcome = list(items), ended_by, None

    async def receive_audio(self):
        if not self._items:
            raise StreamClosed(self._ended_by)
        return self._items.pop(0)

    async def send_message(self, message):
        await asyncio.Event().wait()

    async def close(self, outcome):
        self.outcome = outcome


@pytest.fixture
def group_name(context, monkeypatch):
    monkeypatch.setattr(connection, "SEND_TIMEOUT_S", 0.01)
    configure_group(context, Principal(), name := uuid.uuid4().hex, GroupSettings(classifiers=[]))
    return name


def serve_call(state, group_name, transport, **options):
    principal, request = create_adapter_principal("test", group_name), CallRequest(**options)
    asyncio.run(SessionManager(state).serve_call(transport, principal, group_name, request))
    return records.read_call(state, principal, group_name, request.call_id)[0]


def test_gaps_count_as_audio_although_the_peer_never_reads(context, group_name, alto_pcm):
    second = alto_pcm[:16000]
    items = [second, AudioGap(0.1), second[:14400], AudioGap(60, is_loss=False), CallUpdate(speaker="ana")]
    call = serve_call(context, group_name, transport := ScriptedTransport(*items))
    assert (transport.outcome, call.claimed_speaker, call.reason) == ("end", "ana", "not_enrolled")
    assert call.audio_seconds == 62
    assert call.quality.lost_fraction == pytest.approx(0.1 / 4)  # a pause counts for at most 2 s


@pytest.mark.parametrize(("ended_by", "expected_speaker"), [("shutdown", "ana"), ("dropped", None)])
def test_a_shutdown_keeps_an_enrollment(context, group_name, alto_pcm, ended_by, expected_speaker):
    transport = ScriptedTransport(alto_pcm[:64000], ended_by=ended_by)
    assert serve_call(context, group_name, transport, task="enrol", speaker="ana").speaker == expected_speaker


@pytest.mark.parametrize("ended_by", ["dropped", "idle"])
def test_a_consenting_caller_is_enrolled_however_the_call_ends(context, group_name, alto_pcm, ended_by):
    transport = ScriptedTransport(CallUpdate(speaker="ana", consent="yes"), alto_pcm[:64000], ended_by=ended_by)
    call = serve_call(context, group_name, transport)
    assert (call.speaker, call.ended_by) == ("ana", ended_by)


def test_a_passphrase_enrollment_continues_until_it_has_the_minimum_of_speech(context, group_name, alto_pcm):
    configure_group(context, Principal(), group_name, GroupSettings(mode="passphrase", min_speech_seconds=5))
    repetitions = [alto_pcm[offset : offset + 16000] + bytes(32000) for offset in range(0, 8 * 4000, 4000)]
    call = serve_call(context, group_name, ScriptedTransport(*repetitions), task="enrol", speaker="ana")
    assert (call.ended_by, call.speech_seconds >= 5) == ("enough_speech", True)


@pytest.mark.parametrize("consents_in_outage", [False, True])
def test_an_enrollment_outlasts_the_outage_timeout_and_the_calls_lease(
    context, group_name, alto_pcm, monkeypatch, consents_in_outage
):
    if not context.settings.database_url:
        pytest.skip("SQLite has no outages")
    monkeypatch.setattr(retry, "OUTAGE_TIMEOUT_S", 0)
    monkeypatch.setattr(retry, "RETRY_DELAY_RANGE_S", (0.01, 0.02))
    request = CallRequest(speaker="ana", consent=None if consents_in_outage else "yes")
    handler = open_call_handler(context, Principal(), group_name, request)
    records.abort_call(context, handler.call_session.row_id, "lost")
    transport = ScriptedTransport(alto_pcm[:64000], *[CallUpdate(consent="yes")] * consents_in_outage)

    async def run_call():
        with refuse_connections(context.settings.database_url.get_secret_value()):
            session_task = asyncio.create_task(SessionManager(context).run_session(handler, transport))
            await asyncio.wait([session_task], timeout=0.5)
        await session_task

    asyncio.run(run_call())
    call, _ = records.read_call(context, Principal(), group_name, request.call_id)
    assert (transport.outcome, call.speaker, call.ended_by, call.audio_seconds) == ("end", "ana", "end", 4)


def test_an_unconfirmed_match_is_not_served(context, group_name):
    handler = open_call_handler(context, Principal(), group_name, CallRequest(call_id="stale"))
    row_id = handler.call_session.row_id

    def read_decision():
        call, _ = records.read_call(context, Principal(), group_name, "stale")
        return call.decision, call.reason

    records.save_call_result(context, row_id, handler.options, CallResult(decision="match"), None, get_utc_now())
    assert read_decision() == ("match", None)
    with context.database.write() as session:
        checked_at = get_utc_now() - records.MAX_MATCH_AGE - timedelta(seconds=1)
        session.execute(update(LiveCall).filter_by(id=row_id).values(checked_at=checked_at))
    assert read_decision() == ("inconclusive", "stale")
    records.confirm_matches(context, [row_id], get_utc_now())
    assert read_decision() == ("match", None)
