"""Schemas of the audit log and opt-outs."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from earmark.base.ids import Id
from earmark.schemas.access import ActorType
from earmark.schemas.groups import Name, SearchText


class EventQuery(BaseModel):
    group: Name | None = None
    speaker: Name | None = Field(default=None, description="Also matches erased speakers")
    action: str | None = Field(default=None, pattern=r"^[a-z_]{1,64}$")
    search: SearchText | None = Field(
        default=None,
        description="Part of the name of an actor, a group, a key or an enrolled speaker, in any case or accents; "
        "or the exact name of an erased speaker",
    )
    limit: int = Field(default=100, ge=1, le=1000)
    after: Id | None = Field(default=None, description="The previous page's `next`")


class ValueChange(BaseModel):
    old: Any = Field(examples=[0.01])
    new: Any = Field(examples=[0.001])


class EventTarget(BaseModel):
    name: str = Field(examples=["ivr"])
    type: ActorType


class Event(BaseModel):
    id: Id
    at: datetime
    key_id: Id | None = Field(description="Null for the admin key, the command line and expiry")
    actor: str = Field(description="The name of the key or person", examples=["back-office"])
    actor_type: ActorType = Field(description="`admin` is the deployment's admin key, and `system` is Earmark itself")
    action: str = Field(examples=["erase_speaker"])
    group: str | None = Field(examples=["customers"])
    speaker: str | None = Field(description="Null after erasure, unless the query names the speaker", examples=["ana"])
    detail: str | None
    changes: dict[str, ValueChange] = Field(description="By field; empty in the events of release 0.1.0")
    target: EventTarget | None = Field(description="The key or person whose ID is the `detail`")


class EventPage(BaseModel):
    events: list[Event] = Field(description="Newest first")
    next: Id | None = Field(description="Pass as `after` for the next page")


class OptedOut(BaseModel):
    speaker: str = Field(examples=["ana"])
    created_at: datetime


class OptOutPage(BaseModel):
    opt_outs: list[OptedOut]
    next: str | None = Field(description="Pass as `after` for the next page")
