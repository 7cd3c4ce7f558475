"""Schemas of live calls and webhook settings."""

import uuid
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, StringConstraints, model_validator

from earmark.base.ids import Id
from earmark.schemas.base import OutputModel
from earmark.schemas.groups import FalseMatchRate, MethodName, Name
from earmark.schemas.recognition import Answer, AudioQuery, EngineQuery, Quality, TopK
from earmark.schemas.speakers import Enrolled, Terms
from earmark_core.decision.rule import Decision

DEFAULT_TOP_K = EngineQuery().top_k

Task = Literal["identify", "verify", "enrol"]
CallId = Annotated[str, StringConstraints(max_length=128, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:@+=-]*$")]


class CallUpdate(Terms):
    """Omitted fields keep their value, and null resets a field. A new `speaker` resets the previous one's terms."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"speaker": "ana"}]})

    task: Task | None = Field(None, description="By default `verify` with a `speaker`, and `identify` without")
    speaker: Name | None = Field(None, description="The claimed speaker, or the speaker to enroll")
    engine: MethodName | None = Field(None, description="The group's engine, or one of its `classifiers`")
    false_match_rate: FalseMatchRate | None = Field(None, description="Overrides the group's rate, for the whole call")
    top_k: TopK | None = DEFAULT_TOP_K

    def get_set_fields(self) -> dict[str, Any]:
        """Return the JSON value of each option that was not omitted."""
        return self.model_dump(mode="json", include=self.model_fields_set & set(CallUpdate.model_fields))


class CallRequest(CallUpdate):
    """With `consent`, a claimed speaker who is not enrolled is enrolled from the call."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"call_id": "call-8841", "speaker": "ana"}]})

    call_id: CallId = Field(
        default_factory=lambda: str(uuid.uuid4()), description="Your ID of the call, unique in the group"
    )

    @model_validator(mode="after")
    def _validate_task_fields(self) -> Self:
        if self.task == ("identify" if self.speaker else "enrol"):
            raise ValueError("`enrol` needs a `speaker`, and `identify` takes none")
        return self

    def get_terms(self) -> dict[str, Any]:
        """Return the JSON value of each consent or expiry field that is not null."""
        return self.model_dump(mode="json", include=set(Terms.model_fields), exclude_none=True)

    @property
    def effective_task(self) -> Task:
        return self.task or ("verify" if self.speaker else "identify")

    def to_engine_query(self) -> EngineQuery:
        """Return the equivalent query of an upload."""
        return EngineQuery(
            engine=self.engine,
            false_match_rate=self.false_match_rate,
            top_k=self.top_k or DEFAULT_TOP_K,
            reference=self.call_id,
        )


class StreamQuery(CallRequest, AudioQuery):
    pass


class Registered(BaseModel):
    call_id: str = Field(examples=["call-8841"])
    token: uuid.UUID = Field(description="A single-use token for this call. It is also the call's UUID for AudioSocket")
    expires_at: datetime = Field(description="When the token expires")


class StreamProgress(OutputModel):
    call_id: str
    claimed_speaker: str | None = Field(description="The call's `speaker` option, whatever the result")
    audio_seconds: float = Field(description="The duration of the audio processed so far")
    ended_by: str | None = Field(description="Null until the last message")


class LiveResult(StreamProgress, Answer):
    event: Literal["answer"] = "answer"
    reason: str | None  # type: ignore[assignment]  # adds the reasons of live calls, such as `not_enrolled`
    voice_changed: bool


class LiveEnrollment(StreamProgress):
    event: Literal["enrolment"] = "enrolment"
    speech_seconds: float
    reason: str | None = Field(description="The error code that prevents the enrollment, such as `consent_required`")
    enrolled: Enrolled | None = Field(description="Null until speech is stored")


class CallResult(OutputModel):
    """A call's stored result. It has no candidates, so that it refers to at most one speaker."""

    decision: Decision | None = Field(None, description="Null before the first result, and for an enrollment")
    reason: str | None = None
    voice_changed: bool = False
    replay: bool | None = None
    synthetic: bool | None = None
    watchlists: dict[str, str] = Field({}, description="The status of each watchlist")
    quality: Quality | None = Field(None, description="Null before the first result, and for an enrollment")
    recordings: dict[Id, list[str]] = Field({}, description="The flags of each recording that an enrollment stored")
    speech_seconds: float = 0
    audio_seconds: float = 0
    ended_by: str | None = Field(None, description="`end`, another termination cause, or an error code")

    def get_significant_fields(self) -> dict[str, object]:
        """Return the fields whose change triggers a database write and a webhook."""
        names = {"decision", "reason", "replay", "synthetic", "watchlists", "recordings", "ended_by"}
        return self.model_dump(include=names)


class CallState(CallResult):
    call_id: str = Field(examples=["call-8841"])
    group: str = Field(examples=["customers"])
    task: Task
    state: Literal["waiting", "live", "ended"]
    speaker: str | None = Field(description="Null unless matched or enrolled", examples=["ana"])
    claimed_speaker: str | None = Field(
        description="The call's `speaker` option, whatever the result", examples=["ana"]
    )
    created_at: datetime


class WebhookRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: HttpUrl = Field(examples=["https://crm.example.com/earmark"])


class WebhookState(BaseModel):
    url: str
    pending: int = Field(description="The number of pending deliveries")
    last_error: str | None = Field(description="Why the latest delivery failed, if it did")
    disabled_at: datetime | None = Field(None, description="When a 410 response disabled the webhook. `PUT` enables it")


class NewWebhook(WebhookState):
    secret: str = Field(description="The signing secret, which only this response contains")
