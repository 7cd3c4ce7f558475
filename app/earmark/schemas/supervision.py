"""Schemas of what a supervisor monitors: live calls, lockouts and decisions over time."""

from datetime import datetime

from pydantic import BaseModel, Field

from earmark.schemas.speakers import UtcTimestamp
from earmark.schemas.streaming import CallState

MAX_INTERVAL_COUNT = 100
MAX_INTERVAL_S = 31 * 86400


class LiveCallList(BaseModel):
    calls: list[CallState] = Field(description="Those with a fraud signal first, and then newest first")
    total: int = Field(description="The number of live calls, whatever `limit` is", examples=[12])


class Lockout(BaseModel):
    speaker: str = Field(examples=["ana"])
    failed_verifications: int = Field(description="Consecutive", examples=[11])
    throttled_until: datetime


class LockoutList(BaseModel):
    lockouts: list[Lockout] = Field(description="Most failures first")
    total: int = Field(description="The number of throttled speakers, whatever `limit` is", examples=[1])


class AcceptanceQuery(BaseModel):
    since: UtcTimestamp | None = Field(
        default=None, description="The start of the first interval. By default, the last interval ends now"
    )
    interval_seconds: int = Field(default=3600, ge=60, le=MAX_INTERVAL_S)
    intervals: int = Field(default=24, ge=1, le=MAX_INTERVAL_COUNT)


class DecisionCounts(BaseModel):
    match: int = Field(examples=[90])
    unknown: int = Field(examples=[7])
    inconclusive: int = Field(examples=[3])


class AcceptanceInterval(BaseModel):
    since: datetime = Field(description="Inclusive")
    until: datetime = Field(description="Exclusive")
    verifications: DecisionCounts
    identifications: DecisionCounts = Field(description="Decisions on callers who claimed no identity")
    watchlist_hits: int = Field(examples=[0])


class AcceptanceSeries(BaseModel):
    intervals: list[AcceptanceInterval] = Field(description="Oldest first")
