"""Tables for API keys, staff sessions and rate limits."""

import uuid
from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.base import Table


class ApiKey(Table):
    """An API key. Revoked keys are retained so that audit events remain attributable."""

    __tablename__ = "api_keys"

    id: Mapped[Id] = mapped_column(primary_key=True, default=uuid.uuid4)
    hashed: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    scopes: Mapped[list[str]]
    groups: Mapped[list[str] | None]
    scores: Mapped[bool]
    calls_per_minute: Mapped[int | None]
    created_at: Mapped[datetime] = mapped_column(default=get_utc_now)
    revoked_at: Mapped[datetime | None]


class StaffMember(Table):
    """A person who has signed in. The row outlives their sessions so that decision records remain attributable."""

    __tablename__ = "staff_members"

    id: Mapped[Id] = mapped_column(primary_key=True)  # derived from the provider's `iss` and `sub` claims
    name: Mapped[bytes]  # encrypted
    roles: Mapped[list[str]]  # the mapped roles at the latest sign-in


class StaffSession(Table):
    __tablename__ = "staff_sessions"

    token_hash: Mapped[str] = mapped_column(primary_key=True)
    member_id: Mapped[Id] = mapped_column(ForeignKey("staff_members.id", ondelete="CASCADE"), index=True)
    issuer: Mapped[str]
    expires_at: Mapped[datetime] = mapped_column(index=True)


class RateLimitWindow(Table):
    """The number of tokens that all replicas have reserved in a key's current one-minute window."""

    __tablename__ = "rate_windows"

    key: Mapped[str] = mapped_column(primary_key=True)
    taken: Mapped[int]
    ends_at: Mapped[datetime]
