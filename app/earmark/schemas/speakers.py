"""Schemas of speakers, recordings and enrollment."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

from earmark.base.ids import Id
from earmark.schemas.access import ActorType
from earmark.schemas.groups import Name, Reference
from earmark.schemas.recognition import AgentExclusionQuery, AudioQuery

Flag = Literal[
    "noisy",
    "clipped",
    "sounds_like_another_speaker",
    "unlike_rest_of_upload",
    "unlike_speaker",
    "may_have_several_voices",
    "suspect_sample_rate",
    "below_min_speech",
    "unconfirmed_voice",
    "voiceprint_update",
    "synthetic_speech",
    "on_watchlist",
    "watchlist_unchecked",
]


def _normalize_iso_timestamp(value: object) -> object:
    """Accept only ISO 8601 text, because Pydantic would parse a number such as 2030 as a Unix timestamp."""
    if not (isinstance(value, str) and re.match(r"(19[7-9]|2\d\d)\d-", value)):
        raise ValueError("must be an ISO 8601 date or timestamp such as 2030-01-31 or 2030-01-31T12:00:00Z")
    if len(value) == len("2030-01-31"):
        return f"{value}T00:00:00Z"
    return re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", value)  # an unescaped + arrives as a space


UtcTimestamp = Annotated[
    AwareDatetime, BeforeValidator(_normalize_iso_timestamp), AfterValidator(lambda time: time.astimezone(UTC))
]


class Terms(BaseModel):
    """Omitted fields keep their value."""

    model_config = ConfigDict(extra="forbid")

    consent: Reference | None = Field(None, description="How consent was given, or your ID of it", examples=["form-17"])
    consented_at: UtcTimestamp | None = Field(None, description="By default, when `consent` was first recorded")
    expires_at: UtcTimestamp | None = Field(None, description="When the speaker is erased. A date means 00:00 UTC")


class _UploadQuery(Terms):
    wait: bool = Field(False, description="Respond when the enrollment is trained, or after two minutes")
    reference: list[Reference] = Field(
        [], max_length=100, description="Your ID of the source call: one for all files, or one per file"
    )
    dry_run: bool = Field(False, description="Report the outcome and store nothing; needs an admin key")


class EnrollQuery(AgentExclusionQuery, _UploadQuery):
    single_speaker: bool = Field(
        False, description="Asserts that each file has one voice, which overrides `several_voices`; needs an admin key"
    )


class ArchiveQuery(AudioQuery, _UploadQuery):
    agents: Name | None = Field(None, description="A group whose speakers are left out: agents and IVR voices")


class RecordingState(BaseModel):
    id: Id
    held: bool = Field(
        description="The recording is unused until it is confirmed, or until the speaker has enough speech",
        examples=[False],
    )
    reference: str | None = Field(examples=["call-8841"])
    seconds: float = Field(examples=[12.0])
    speech_seconds: float = Field(examples=[9.6])
    snr_db: float = Field(examples=[31.0])
    clipping: float = Field(description="The fraction of samples at full scale", examples=[0.0])
    flags: list[Flag]
    confirmed_flags: list[Flag] = Field(description="The flags that an admin's confirmation cleared", examples=[[]])
    uploader: str | None = Field(
        description="The name of the key or person, if recorded. Only for an admin, and null in an enrollment's result",
        examples=["ivr"],
    )
    uploader_type: ActorType | None
    created_at: datetime


class EnrolledRecording(RecordingState):
    duplicate: bool = Field(description="Whether the speaker already had this audio", examples=[False])
    sounds_like: str | None = Field(
        description="Another speaker that the recording matches, if the key may see scores", examples=[None]
    )


class HeldRecording(RecordingState):
    speaker: str = Field(examples=["ana"])


class HeldRecordingPage(BaseModel):
    recordings: list[HeldRecording]
    next: str | None = Field(description="Pass as `after` for the next page")


class UndoneUpdates(BaseModel):
    erased_recordings: int = Field(examples=[3])


class SpeakerSummary(BaseModel):
    speaker: str = Field(examples=["ana"])
    speech_seconds: float = Field(description="Excluding held recordings", examples=[9.6])
    more_speech_seconds: float = Field(description="The recommended duration of additional speech", examples=[10.4])
    consent: str | None = Field(examples=["form-17"])
    consented_at: datetime | None
    expires_at: datetime | None


class Enrolled(SpeakerSummary):
    recordings: list[EnrolledRecording] = Field(description="One per file, in order")
    revision: int = Field(description="The enrollment is usable once the group's `trained_revision` reaches this")
    trained: bool


class ArchivedCall(BaseModel):
    status: Literal["enrolled", "held", "duplicate", "no_customer_speech"]
    recording: EnrolledRecording | None = Field(description="The speech taken from the call, if it is enrolled or held")
    turns: list[list[float]] = Field(
        description="The start and end, in seconds, of each part that was taken", examples=[[[12.4, 15.1]]]
    )
    prompt_seconds: float = Field(description="Speech that recurs in the other calls", examples=[6.2])
    agent_seconds: float = Field(description="Speech of the speakers of `agents`", examples=[31.5])


class ArchiveEnrollment(BaseModel):
    speaker: str = Field(examples=["ana"])
    calls: list[ArchivedCall] = Field(description="One per file, in order")
    enrolled: Enrolled | None = Field(description="Null if no call was enrolled or held")


class SpeakerState(SpeakerSummary):
    recordings: list[RecordingState]
    trained: bool
    subspace_weights: dict[str, list[float]] = Field(examples=[{"advqsi:mfcc": [1.3, 1.1, 0.9, 0.7]}])
    failed_verifications: int = Field(description="Consecutive failures", examples=[0])
    throttled_until: datetime | None
    created_at: datetime


class SpeakerPage(BaseModel):
    speakers: list[SpeakerSummary]
    next: str | None = Field(description="Pass as `after` for the next page")
