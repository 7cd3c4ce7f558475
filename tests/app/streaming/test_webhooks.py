"""Webhook delivery, run in this process against loopback receivers."""

import json
import queue
import random
import threading
import uuid
from contextlib import ExitStack
from datetime import timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sqlalchemy import delete, select, update
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.streaming import LiveCall, Webhook, WebhookDelivery
from earmark.encryption.cipher import is_encrypted
from earmark.groups.service import lock_or_create_group
from earmark.schemas.streaming import CallResult
from earmark.streaming import records, webhooks


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        receiver.requests.put((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
        receiver.may_respond.wait(60)
        self.send_response(receiver.status)
        if receiver.retry_after:
            self.send_header("Retry-After", receiver.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """The webhook of a new group that has one live call."""

    request_queue_size = 128

    def __init__(self, state):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.state, self.group, self.call_row_id = state, uuid.uuid4().hex, uuid.uuid4()
        self.status, self.retry_after, self.requests = 204, None, queue.SimpleQueue()
        self.may_respond = threading.Event()
        self.may_respond.set()
        with state.database.write() as session:
            self.group_id = lock_or_create_group(session, self.group).id
            fields = {"call_id": "call", "task": "identify", "state": "live", "request": {}, "result": {}}
            session.add(LiveCall(id=self.call_row_id, group_id=self.group_id, due_at=get_utc_now(), **fields))
        self.secret = self.set_webhook()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def set_webhook(self):
        return webhooks.set_webhook(self.state, Principal(), self.group, f"http://127.0.0.1:{self.server_port}").secret

    def get_webhook(self):
        return webhooks.get_webhook(self.state, self.group)

    def publish_result(self, speaker_id=None, **fields):
        options = records.read_call_options(self.state, self.call_row_id)
        records.save_call_result(self.state, self.call_row_id, options, CallResult(**fields), speaker_id, get_utc_now())

    def deliver_webhooks(self):
        """Run the task once, and return the `(body, headers)` of each request that arrived."""
        webhooks.deliver_due_webhooks(self.state)
        return [self.requests.get() for _ in range(self.requests.qsize())]

    def update_rows(self, table, **values):
        with self.state.database.write() as session:
            session.execute(update(table).filter_by(group_id=self.group_id).values(**values))

    def read_deliveries(self):
        with self.state.database.read() as session:
            return session.scalars(select(WebhookDelivery).filter_by(group_id=self.group_id)).all()

    def server_close(self):
        self.may_respond.set()
        self.shutdown()
        webhooks.delete_webhook(self.state, Principal(), self.group)
        super().server_close()


@pytest.fixture
def new_receiver(context):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Receiver(context))


@pytest.fixture
def receiver(new_receiver):
    return new_receiver()


def test_a_retry_has_the_same_id_and_body_after_the_call_has_changed(receiver):
    receiver.status = 500
    receiver.publish_result(decision="inconclusive")
    ((body, headers),) = receiver.deliver_webhooks()
    assert is_encrypted(receiver.read_deliveries()[0].body)
    receiver.publish_result(decision="unknown", ended_by="end")
    receiver.status = 204
    receiver.update_rows(WebhookDelivery, due_at=get_utc_now())
    bodies_by_id = {headers["webhook-id"]: body for body, headers in receiver.deliver_webhooks()}
    assert bodies_by_id.pop(headers["webhook-id"]) == body
    (last_event,) = map(json.loads, bodies_by_id.values())
    assert (json.loads(body)["data"]["decision"], last_event["data"]["decision"]) == ("inconclusive", "unknown")
    assert receiver.get_webhook().pending == 0


def test_a_stale_match_is_delivered_once_its_call_has_caught_up(receiver, context):
    row_id, checked_at = receiver.call_row_id, get_utc_now() - 2 * records.MAX_MATCH_AGE
    options = records.read_call_options(context, row_id)
    records.save_call_result(context, row_id, options, CallResult(decision="match"), None, checked_at)
    for expected_results in ([("inconclusive", "stale")], [("match", None)], []):
        calls = [json.loads(body)["data"] for body, _ in receiver.deliver_webhooks()]
        assert [(call["decision"], call["reason"]) for call in calls] == expected_results
        records.confirm_matches(context, [row_id], get_utc_now())


def test_erasure_deletes_a_pending_body_after_the_call_has_changed_speaker(receiver, context):
    with context.database.write() as session:
        session.add_all(speakers := [Speaker(group_id=receiver.group_id, name=name, revision=1) for name in "ab"])
    for speaker in speakers:
        receiver.publish_result(speaker.id, decision="match")
    with context.database.write() as session:
        session.execute(delete(Speaker).filter_by(id=speakers[0].id))
    assert [json.loads(body)["data"]["speaker"] for body, _ in receiver.deliver_webhooks()] == ["b"]


def test_status_410_disables_the_webhook_until_it_is_set_again(receiver):
    receiver.status = 410
    receiver.publish_result()
    assert len(receiver.deliver_webhooks()) == 1
    receiver.publish_result()
    webhook = receiver.get_webhook()
    assert (webhook.pending, webhook.last_error, bool(webhook.disabled_at)) == (0, "The receiver answered 410.", True)
    receiver.status = 204
    receiver.set_webhook()
    receiver.publish_result()
    assert (len(receiver.deliver_webhooks()), receiver.get_webhook().disabled_at) == (1, None)


@pytest.mark.parametrize(("status", "is_paused"), [(429, True), (503, True), (500, False)])
def test_retry_after_delays_the_retry_and_overload_pauses_the_webhook(receiver, status, is_paused):
    receiver.status, receiver.retry_after = status, "600"
    receiver.publish_result()
    start_time = get_utc_now()
    receiver.deliver_webhooks()
    assert start_time + timedelta(seconds=600) <= receiver.read_deliveries()[0].due_at
    receiver.publish_result()
    assert len(receiver.deliver_webhooks()) == (0 if is_paused else 1)
    receiver.update_rows(Webhook, paused_until=get_utc_now())
    assert len(receiver.deliver_webhooks()) == (1 if is_paused else 0)


def test_retry_after_is_seconds_or_a_date_and_is_bounded():
    http_date = format_datetime(get_utc_now() + timedelta(seconds=600), usegmt=True)
    assert webhooks.parse_retry_after(http_date) == pytest.approx(600, abs=60)
    expected = {"120": 120, "9" * 5000: 3600, "-5": 0, "nan": 0, "soon": 0, "Sun Nov  6 08:49:37 1994": 0, None: 0}
    assert {value: webhooks.parse_retry_after(value) for value in expected} == expected


@pytest.mark.parametrize(("attempt_count", "retry_after_s", "expected_s"), [(3, 0, 9), (3, 60, 60), (40, 0, 3600)])
def test_the_retry_delay_has_jitter(attempt_count, retry_after_s, expected_s):
    rng = random.Random(0)
    delays_s = [webhooks.compute_retry_delay(attempt_count, retry_after_s, rng).total_seconds() for _ in range(200)]
    assert expected_s <= min(delays_s) < 1.01 * expected_s < 1.19 * expected_s < max(delays_s) <= 1.2 * expected_s


def test_replaced_secrets_sign_until_the_overlap_ends(receiver, monkeypatch):
    expired_secret = receiver.secret
    with monkeypatch.context() as patch:
        patch.setattr(webhooks, "get_utc_now", lambda: get_utc_now() - timedelta(hours=25))
        first_secret = receiver.set_webhook()
    valid_secrets = [first_secret, receiver.set_webhook(), receiver.set_webhook()]
    receiver.publish_result()
    ((body, headers),) = receiver.deliver_webhooks()
    for secret in valid_secrets:
        assert Verifier(secret).verify(body, headers)["type"] == "call.updated"
    with pytest.raises(WebhookVerificationError):
        Verifier(expired_secret).verify(body, headers)


def test_a_stalled_receiver_does_not_delay_another_group(new_receiver, context):
    stalled_receiver, other_receiver = new_receiver(), new_receiver()
    stalled_receiver.may_respond.clear()
    for _ in range(webhooks.MAX_GROUP_REQUESTS + 1):
        stalled_receiver.publish_result()
    worker = threading.Thread(target=webhooks.deliver_due_webhooks, args=[context])
    worker.start()
    stalled_receiver.requests.get(timeout=60)
    other_receiver.publish_result()
    other_receiver.requests.get(timeout=60)
    assert stalled_receiver.get_webhook().last_error is None  # no request has timed out yet
    assert [delivery.attempts for delivery in stalled_receiver.read_deliveries()].count(0) == 1
    stalled_receiver.may_respond.set()
    worker.join()
    assert stalled_receiver.get_webhook().pending == 0


def test_a_timeout_is_reported_and_retried(receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "DELIVERY_TIMEOUT_S", 0.05)
    receiver.may_respond.clear()
    receiver.publish_result()
    receiver.deliver_webhooks()
    webhook = receiver.get_webhook()
    assert (webhook.pending, webhook.last_error) == (1, "The receiver did not answer within 0.05 s.")
