"""Delivers call results and fraud cases to a group's webhook URL, according to the Standard Webhooks specification."""

import asyncio
import base64
import functools
import logging
import random
import secrets
import ssl
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import httpx
from pydantic import TypeAdapter
from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session
from standardwebhooks import Webhook as Signer

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.leases import Lease, LeaseLostError
from earmark.db.queries import require_group
from earmark.db.tables.streaming import LiveCall, Webhook, WebhookDelivery
from earmark.schemas.streaming import NewWebhook, WebhookState
from earmark.state.app_state import AppState
from earmark.streaming.records import encrypt_webhook_body

log = logging.getLogger(__name__)

DELIVERY_TIMEOUT_S = 15
DELIVERY_BATCH_SIZE = 32
MAX_GROUP_REQUESTS, MAX_REQUESTS = 32, 256  # with this many in flight, no further batch is claimed
POLL_INTERVAL_S = 0.25
DELIVERY_LEASE = Lease[WebhookDelivery](WebhookDelivery.due_at)
LEASE_DURATION = timedelta(seconds=30)  # after this, the delivery of a crashed worker is due again
INITIAL_RETRY_DELAY_S = 1
MAX_RETRY_DELAY_S = 3600  # also limits `Retry-After`
RETRY_JITTER = 0.2
OVERLOAD_STATUSES = (429, 502, 503, 504)
OVERLOAD_PAUSE_S = 1  # unless the response has `Retry-After`
SECRET_OVERLAP = timedelta(hours=24)
MAX_PREVIOUS_SECRETS = 10

_SECRET_EXPIRIES = TypeAdapter(dict[str, datetime])


def set_webhook(state: AppState, principal: Principal, group_name: str, url: str) -> NewWebhook:
    secret = secrets.token_bytes(32)
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        old_host, new_host = None, httpx.URL(url).host  # the rest of a URL may hold a credential
        if webhook := session.get(Webhook, group.id, with_for_update={"key_share": True}):
            old_host = httpx.URL(webhook.url).host
            _retire_secret(state, webhook)
        else:
            session.add(webhook := Webhook(group_id=group.id))
        webhook.url, webhook.secret = url, state.cipher.encrypt_value(secret, group.id)
        webhook.last_error = webhook.disabled_at = webhook.paused_until = None
        session.execute(update(WebhookDelivery).filter_by(group_id=group.id).values(due_at=get_utc_now()))
        changes = None if new_host == old_host else {"host": (old_host, new_host)}
        add_audit_event(state, session, principal, "set_webhook", group_name, detail=new_host, changes=changes)
        return NewWebhook(**dict(_build_webhook_state(session, webhook)), secret=_encode_secret(secret))


def get_webhook(state: AppState, group_name: str) -> WebhookState:
    with state.database.read() as session:
        return _build_webhook_state(session, _require_webhook(session, group_name))


def delete_webhook(state: AppState, principal: Principal, group_name: str) -> None:
    with state.database.write() as session:
        session.delete(webhook := _require_webhook(session, group_name))
        changes = {"host": (httpx.URL(webhook.url).host, None)}
        add_audit_event(state, session, principal, "delete_webhook", group_name, changes=changes)


def _require_webhook(session: Session, group_name: str) -> Webhook:
    if webhook := session.get(Webhook, require_group(session, group_name).id):
        return webhook
    raise ApiError(ErrorCode.WEBHOOK_NOT_FOUND, f"{group_name!r} has no webhook.")


def _build_webhook_state(session: Session, webhook: Webhook) -> WebhookState:
    pending = session.scalar(select(func.count()).where(WebhookDelivery.group_id == webhook.group_id)) or 0
    return WebhookState(
        url=webhook.url, pending=pending, last_error=webhook.last_error, disabled_at=webhook.disabled_at
    )


def _encode_secret(secret: bytes) -> str:
    return f"whsec_{base64.b64encode(secret).decode()}"


def _load_secrets(state: AppState, webhook: Webhook) -> dict[str, datetime]:
    """Return the signing secrets, newest first, each with the time at which it expires if it is replaced now."""
    now = get_utc_now()
    expiries = {_encode_secret(state.cipher.decrypt_value(webhook.secret, webhook.group_id)): now + SECRET_OVERLAP}
    if webhook.previous_secrets:
        previous_json = state.cipher.decrypt_value(webhook.previous_secrets, webhook.group_id)
        expiries |= _SECRET_EXPIRIES.validate_json(previous_json)
    return {secret: expires_at for secret, expires_at in expiries.items() if expires_at > now}


def _retire_secret(state: AppState, webhook: Webhook) -> None:
    expiries = dict(list(_load_secrets(state, webhook).items())[:MAX_PREVIOUS_SECRETS])
    webhook.previous_secrets = state.cipher.encrypt_value(_SECRET_EXPIRIES.dump_json(expiries), webhook.group_id)


@dataclass(frozen=True)
class WebhookMessage:
    delivery: WebhookDelivery
    url: str
    body: str
    headers: dict[str, str]


@dataclass(frozen=True)
class _AttemptResult:
    error: str | None
    status: int | None = None
    retry_after_s: float = 0


def deliver_due_webhooks(state: AppState) -> bool:
    """Send deliveries until none is in flight, and return whether any was due.

    Failures are retried for 24 hours: until the call's row expires, or `purge_case_data` deletes the delivery.
    """
    if not (messages := _claim_deliveries(state, excluded_group_ids=[])):
        return False
    asyncio.run(_dispatch_messages(state, messages))
    return True


_get_ssl_context = functools.cache(ssl.create_default_context)


async def _dispatch_messages(state: AppState, messages: list[WebhookMessage]) -> None:
    """Keep claiming deliveries while requests are in flight, so that a slow receiver delays no other group."""
    in_flight: dict[asyncio.Task[_AttemptResult], WebhookMessage] = {}
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(
        verify=_get_ssl_context(), trust_env=False, follow_redirects=False, timeout=None, limits=limits
    ) as http_client:
        while messages or in_flight:
            in_flight |= {asyncio.create_task(_post_message(http_client, message)): message for message in messages}
            timeout_s = 0 if len(messages) == DELIVERY_BATCH_SIZE else POLL_INTERVAL_S
            finished_tasks, _ = await asyncio.wait(in_flight, timeout=timeout_s)
            if results := [(in_flight.pop(task), task.result()) for task in finished_tasks]:
                await asyncio.to_thread(_record_results, state, results)
            messages = []
            if len(in_flight) < MAX_REQUESTS:
                request_counts = Counter(message.delivery.group_id for message in in_flight.values())
                busy_group_ids = [group_id for group_id, count in request_counts.items() if count >= MAX_GROUP_REQUESTS]
                messages = await asyncio.to_thread(_claim_deliveries, state, busy_group_ids)


def _claim_deliveries(state: AppState, excluded_group_ids: Collection[Id]) -> list[WebhookMessage]:
    is_inactive = (Webhook.paused_until > get_utc_now()) | Webhook.disabled_at.is_not(None)
    batch = (
        select(WebhookDelivery)
        .where(WebhookDelivery.group_id.not_in(excluded_group_ids))
        .where(WebhookDelivery.group_id.not_in(select(Webhook.group_id).where(is_inactive)))
        # First attempts come first, so that the backlog of an unreachable receiver does not delay other groups.
        .order_by(WebhookDelivery.attempts, WebhookDelivery.created_at)
        .limit(DELIVERY_BATCH_SIZE)
    )
    with DELIVERY_LEASE.acquire_due_rows(state.database, batch, LEASE_DURATION) as (session, deliveries):
        return [_build_message(state, session, delivery) for delivery in deliveries]


def _build_message(state: AppState, session: Session, delivery: WebhookDelivery) -> WebhookMessage:
    webhook = session.get_one(Webhook, delivery.group_id)
    if delivery.body is None:
        call = session.get_one(LiveCall, delivery.live_call_id)
        delivery.body = encrypt_webhook_body(state, session, call, delivery.event)
    body = state.cipher.decrypt_value(delivery.body, delivery.live_call_id or delivery.group_id).decode()
    message_id, sent_at = f"msg_{delivery.id.hex}", get_utc_now()
    signatures = [Signer(secret).sign(message_id, sent_at, body) for secret in _load_secrets(state, webhook)]
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(sent_at.timestamp())),
        "webhook-signature": " ".join(signatures),
    }
    return WebhookMessage(delivery, webhook.url, body, headers)


async def _post_message(http_client: httpx.AsyncClient, message: WebhookMessage) -> _AttemptResult:
    """Make one attempt. The response body is never read."""
    try:
        async with (
            asyncio.timeout(DELIVERY_TIMEOUT_S),
            http_client.stream("POST", message.url, content=message.body, headers=message.headers) as response,
        ):
            error = None if response.is_success else f"The receiver answered {response.status_code}."
            return _AttemptResult(error, response.status_code, parse_retry_after(response.headers.get("retry-after")))
    except TimeoutError:
        return _AttemptResult(f"The receiver did not answer within {DELIVERY_TIMEOUT_S} s.")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return _AttemptResult(f"The receiver cannot be reached: {type(error).__name__}: {error}")


def parse_retry_after(value: str | None) -> float:
    """Return the delay in seconds, from 0 to `MAX_RETRY_DELAY_S`, of a header that holds seconds or an HTTP date."""
    if not value:
        return 0
    try:
        if value.isdecimal():
            return min(float(value), MAX_RETRY_DELAY_S)
        retry_at = parsedate_to_datetime(value)
        delay = retry_at.replace(tzinfo=retry_at.tzinfo or UTC) - get_utc_now()
    except ValueError, OverflowError:
        return 0
    return min(max(delay.total_seconds(), 0), MAX_RETRY_DELAY_S)


def compute_retry_delay(attempt_count: int, retry_after_s: float, rng: random.Random) -> timedelta:
    """Return the exponential backoff, or `retry_after_s` if that is longer, plus up to `RETRY_JITTER` of it."""
    backoff_s = min(INITIAL_RETRY_DELAY_S * 3 ** (attempt_count - 1), MAX_RETRY_DELAY_S)
    return timedelta(seconds=max(backoff_s, retry_after_s) * rng.uniform(1, 1 + RETRY_JITTER))


def _record_results(state: AppState, results: list[tuple[WebhookMessage, _AttemptResult]]) -> None:
    with state.database.write() as session:
        # Lock webhooks before deliveries, in the same order as `set_webhook`, to avoid a deadlock.
        group_ids = {message.delivery.group_id for message, _ in results}
        webhook_query = select(Webhook).where(Webhook.group_id.in_(group_ids)).order_by(Webhook.group_id)
        webhooks = {row.group_id: row for row in session.scalars(webhook_query.with_for_update(key_share=True))}
        for message, result in results:
            delivery, webhook = message.delivery, webhooks.get(message.delivery.group_id)
            if not result.error:
                session.execute(delete(WebhookDelivery).filter_by(id=delivery.id))
            else:
                with suppress(LeaseLostError):
                    delay = compute_retry_delay(delivery.attempts, result.retry_after_s, random.SystemRandom())
                    DELIVERY_LEASE.set_expiry(DELIVERY_LEASE.lock_row(session, delivery), delay)
            if webhook and webhook.url == message.url and not webhook.disabled_at:
                _update_webhook_status(session, webhook, result)
    if errors := [result.error for _, result in results if result.error]:
        log.warning("%d webhook deliveries failed: %s", len(errors), errors[0])


def _update_webhook_status(session: Session, webhook: Webhook, result: _AttemptResult) -> None:
    now = get_utc_now()
    webhook.last_error = result.error
    if result.status == HTTPStatus.GONE:
        webhook.disabled_at = now
        session.execute(delete(WebhookDelivery).filter_by(group_id=webhook.group_id))
    elif result.status in OVERLOAD_STATUSES:
        pause = timedelta(seconds=result.retry_after_s or OVERLOAD_PAUSE_S)
        webhook.paused_until = max(webhook.paused_until or now, now + pause)
