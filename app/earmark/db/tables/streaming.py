"""Tables for live calls and webhooks."""

import uuid
from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class LiveCall(Table):
    __tablename__ = "live_calls"
    __table_args__ = (UniqueConstraint("group_id", "call_id"),)

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"))
    call_id: Mapped[str]  # the client's identifier for the call
    task: Mapped[str]
    state: Mapped[str]
    # The claimed, matched or enrolled speaker.
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    key_id: Mapped[Id | None]  # the registering key; None means the admin key, so this is not a foreign key
    token_digest: Mapped[bytes | None] = mapped_column(unique=True)
    request: Mapped[dict[str, Any]]  # the options of a call that 0.1.0 registered; otherwise empty
    options: Mapped[bytes | None]  # encrypted, because they include the claim and the consent
    subject: Mapped[bytes | None] = mapped_column(index=True)  # the digest of the claim, which may not be enrolled
    revision: Mapped[int] = mapped_column(server_default="0")  # the number of updates to `options`
    applied_revision: Mapped[int] = mapped_column(server_default="0")  # the revision that `result` reflects
    checked_at: Mapped[datetime | None]  # `result` reflects the audio that was received until this time
    result: Mapped[dict[str, Any]]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    # The time at which a live call is considered lost, or a call in any other state expires.
    due_at: Mapped[datetime] = mapped_column(index=True)


class Webhook(Table):
    __tablename__ = "webhooks"

    group_id: Mapped[Id] = mapped_column(ForeignKey("groups.id", ondelete="CASCADE"), primary_key=True)
    url: Mapped[str]
    secret: Mapped[bytes]  # encrypted
    previous_secrets: Mapped[bytes | None]  # encrypted JSON: each replaced secret, and when it stops signing
    last_error: Mapped[str | None]
    disabled_at: Mapped[datetime | None]  # when the receiver responded with 410
    paused_until: Mapped[datetime | None]  # set when the receiver reports overload


class WebhookDelivery(Table):
    """A pending delivery."""

    __tablename__ = "webhook_deliveries"

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    group_id: Mapped[Id] = mapped_column(ForeignKey("webhooks.group_id", ondelete="CASCADE"), index=True)
    # A delivery is about either a call or a case.
    live_call_id: Mapped[Id | None] = mapped_column(ForeignKey("live_calls.id", ondelete="CASCADE"), index=True)
    case_id: Mapped[Id | None] = mapped_column(ForeignKey("fraud_cases.id", ondelete="CASCADE"), index=True)
    # The speaker whom `body` names. The call may refer to another speaker by the time of a retry.
    speaker_id: Mapped[Id | None] = mapped_column(ForeignKey("speakers.id", ondelete="CASCADE"), index=True)
    subject: Mapped[bytes | None] = mapped_column(index=True)  # the digest of the claim that `body` names
    event: Mapped[str]
    body: Mapped[bytes | None]  # encrypted; None in a row that 0.1.0 wrote, until its next attempt
    attempts: Mapped[int] = mapped_column(default=0)
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    due_at: Mapped[datetime] = mapped_column(default=get_utc_now, index=True)
