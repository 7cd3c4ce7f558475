"""Schemas of decision records, their filters, marks and summary."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from earmark.base.ids import Id
from earmark.schemas.access import ActorType
from earmark.schemas.groups import Name, Reference, SearchText
from earmark.schemas.recognition import Quality, Watched
from earmark.schemas.speakers import UtcTimestamp
from earmark_core.decision.rule import Decision

Mark = Literal["fraud", "genuine"]
MAX_PAGE_SIZE = 1000


class Record(BaseModel):
    id: Id
    at: datetime
    expires_at: datetime
    key_id: Id | None
    call: str = Field(description="The operation", examples=["verify"])
    reference: str | None = Field(examples=["call-8841"])
    speaker: str | None = Field(description="The claimed speaker, or else the identified one", examples=["ana"])
    decision: str = Field(examples=["match"])
    reason: str | None
    score: float | None = Field(description="The best candidate's score")
    false_match_rate: float = Field(description="The rate that set the threshold", examples=[0.01])
    engine: str
    revision: int
    model: str = Field(description="The digest of the group's embedding model")
    speech_seconds: float
    verification: bool | None = Field(description="Whether the caller claimed an identity")
    claimed_speaker: str | None = Field(description="Null if no enrolled speaker was claimed", examples=["ana"])
    score_threshold: float | None = Field(description="The `score` that a match needed; null for `fuse`")
    probability: float | None = Field(description="The probability that the best candidate is the caller")
    quality: Quality | None
    several_voices: bool | None
    replay: bool | None = Field(description="Null if not checked")
    synthetic: bool | None = Field(description="Null if not checked")
    watchlist_hit: bool | None = Field(description="Whether any of `watchlists` is a hit; null if not checked")
    watchlists: list[Watched]
    superseded_by: Id | None = Field(description="The record that replaced this result of a live call")
    mark: Mark | None = Field(description="What an analyst confirmed about the caller")
    marked_at: datetime | None
    marked_by: Id | None = Field(description="The ID of the key or person that set `mark`; null for the admin key")
    marked_by_name: str | None
    marked_by_type: ActorType | None
    actor: str | None = Field(description="The name of `key_id`. Null for a live call without one", examples=["ivr"])
    actor_type: ActorType | None


class RecordPage(BaseModel):
    answers: list[Record] = Field(description="Newest first")
    next: Id | None = Field(description="Pass as `after` for the next page")


class RecordFilter(BaseModel):
    """A record must match every given field. For a check, `false` includes the records that it did not run on."""

    since: UtcTimestamp | None = Field(default=None, description="Inclusive. A date means 00:00 UTC")
    until: UtcTimestamp | None = Field(default=None, description="Exclusive. A date means 00:00 UTC")
    operation: Literal["identify", "verify", "fuse", "stream", "diarize"] | None = Field(
        default=None, description="The record's `call`"
    )
    verification: bool | None = None
    decision: Decision | None = None
    reason: str | None = Field(default=None, pattern=r"^[a-z_]{1,64}$")
    speaker: Name | None = Field(default=None, description="The claimed speaker, or else the identified one")
    search: SearchText | None = Field(default=None, description="Part of `speaker`, in any case or accents")
    reference: Reference | None = None
    watchlist_hit: bool | None = None
    replay: bool | None = None
    synthetic: bool | None = None
    mark: Literal[Mark, "none"] | None = None
    superseded: bool | None = Field(default=None, description="Whether a live call's later result replaced the record")

    @model_validator(mode="after")
    def _validate_period(self) -> Self:
        if self.since and self.until and self.until < self.since:
            raise ValueError(f"`until` ({self.until.isoformat()}) precedes `since` ({self.since.isoformat()})")
        return self


class RecordPageQuery(RecordFilter):
    limit: int = Field(default=100, ge=1, le=MAX_PAGE_SIZE)
    after: Id | None = Field(default=None, description="The previous page's `next`")


class MarkRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"mark": "fraud"}]})

    mark: Mark


class RecordCounts(BaseModel):
    answers: int
    decisions: dict[str, int] = Field(examples=[{"match": 90, "unknown": 7, "inconclusive": 3}])
    acceptance_rate: float | None = Field(description="The fraction of `answers` that matched; null without any")
    reasons: dict[str, int] = Field(description="Most frequent first", examples=[{"more_speech": 3, "replay": 1}])
    watchlist_hits: int
    replays: int = Field(description="Refused or only flagged")
    synthetic: int = Field(description="Refused or only flagged")
    confirmed_fraud: int
    confirmed_genuine: int
    false_accepts: int = Field(description="Matches that are marked `fraud`")
    false_rejects: int = Field(description="Other decisions that are marked `genuine`")


class RecordSummary(BaseModel):
    since: datetime | None
    until: datetime | None
    total: RecordCounts
    verifications: RecordCounts = Field(description="By upload and in live calls")
    operations: dict[str, RecordCounts]
