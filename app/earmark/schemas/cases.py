"""Schemas of retained voiceprints, fraud cases, voice searches and listed voices."""

from datetime import datetime
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from earmark.base.ids import Id
from earmark.schemas.groups import FalseMatchRate, Name
from earmark.schemas.recognition import AudioQuery

CaseStatus = Literal["open", "confirmed", "dismissed"]
CaseEventType = Literal["case.opened", "case.updated"]


class Voiceprint(BaseModel):
    id: Id
    source: Literal["call", "enrollment"] = Field(description="A failed verification, or the speaker's enrollment")
    speaker: str = Field(description="The account: the claimed or the enrolled speaker", examples=["ana"])
    answer_id: Id | None = Field(description="The ID of a call's decision record")
    reference: str | None = Field(examples=["call-8841"])
    speech_seconds: float
    network: str = Field(description="The name and digest of the network that computed it")
    case_id: Id | None
    created_at: datetime
    expires_at: datetime | None = Field(description="Null for an enrollment")


class FailedCallPage(BaseModel):
    calls: list[Voiceprint] = Field(description="Newest first")
    pending: int = Field(description="The group's voiceprints that a worker has yet to link")
    next: Id | None = Field(description="Pass as `after` for the next page")


class CaseSummary(BaseModel):
    id: Id
    group: str = Field(examples=["customers"])
    status: CaseStatus
    accounts: int = Field(description="The number of speakers that the voice claimed or is enrolled as", examples=[3])
    calls: int = Field(description="The number of its failed verifications", examples=[4])
    enrollments: int = Field(description="The number of speakers that the voice is enrolled as", examples=[0])
    created_at: datetime
    updated_at: datetime = Field(description="When a voiceprint last joined it")


class Case(CaseSummary):
    voiceprints: list[Voiceprint] = Field(description="Newest first; at most 1,000")


class CasePage(BaseModel):
    cases: list[CaseSummary] = Field(description="Newest first")
    next: Id | None = Field(description="Pass as `after` for the next page")


class CaseChange(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"status": "confirmed"}]})

    status: CaseStatus


class CaseEvent(BaseModel):
    """The body of a webhook delivery about a case. It names no speaker."""

    type: CaseEventType
    timestamp: datetime = Field(description="When the event occurred")
    data: CaseSummary
    merged_cases: list[Id] = Field(description="The cases that this one has absorbed, which no longer exist")


class SearchOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    false_match_rate: FalseMatchRate = Field(0.01, description="The fraction of searches that may return another voice")
    limit: int = Field(100, ge=1, le=1000)


class VoiceSearchQuery(SearchOptions, AudioQuery):
    pass


class VoiceMatch(Voiceprint):
    score: float = Field(description="The cosine similarity of the voiceprints", examples=[0.81])
    p_value: float = Field(description="The lowest `false_match_rate` that returns this match", examples=[0.0002])


class VoiceSearchResult(BaseModel):
    matches: list[VoiceMatch] = Field(description="Best first")
    searched: int = Field(description="The number of voiceprints that were compared", examples=[1035])
    unsearched: int = Field(description="The number of voiceprints of another network, which could not be compared")


class ListingRequest(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"examples": [{"watchlist": "fraudsters", "name": "mallory"}]},
    )

    watchlist: Name | None = Field(None, description="One of the group's `watchlists`; optional if it has only one")
    name: Name | None = Field(None, description="The name that a hit reports; by default `case-ID` or `call-ID`")
    expires_at: AwareDatetime | None = Field(None, description="When the copies are erased; by default, never")

    @model_validator(mode="after")
    def _validate_expiry(self) -> Self:
        if self.expires_at and not 2000 <= self.expires_at.year <= 9000:
            raise ValueError("the year of `expires_at` must be from 2000 to 9000")
        return self


class ListedVoice(BaseModel):
    watchlist: str = Field(examples=["fraudsters"])
    name: str = Field(examples=["mallory"])
    voiceprints: int = Field(examples=[3])
    networks: list[str] = Field(description="The name and digest of each network that its voiceprints need")
    created_at: datetime
    expires_at: datetime | None = Field(description="When its last voiceprint expires")


class ListedVoicePage(BaseModel):
    voices: list[ListedVoice]
    next: str | None = Field(description="Pass as `after` for the next page")
