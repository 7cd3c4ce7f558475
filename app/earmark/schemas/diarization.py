"""Schemas of diarization results and jobs."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from earmark.base.ids import Id
from earmark.schemas.base import OutputModel
from earmark.schemas.problems import EmbeddedError
from earmark.schemas.recognition import DecisionQuery, Quality, Watched
from earmark_core.diarization.blockwise import MAX_SPEAKERS

Format = Literal["json", "rttm"]


class DiarizeQuery(DecisionQuery):
    speakers: int | None = Field(None, ge=1, le=MAX_SPEAKERS, description="The number of speakers, if known")
    format: Format = "json"


class Segment(BaseModel):
    start: float = Field(description="Seconds", examples=[0.4])
    end: float = Field(examples=[3.1])
    speaker: str = Field(examples=["ana", "unknown 1"])
    channel: int = Field(examples=[0])


class Participant(OutputModel):
    speaker: str = Field(examples=["ana"])
    enrolled: bool
    speech_seconds: float = Field(examples=[41.5])
    replay: bool | None = Field(
        default=None, description="Whether the speech repeats a recording or a verified call; null unless `enrolled`"
    )
    synthetic: bool | None = Field(default=None, description="Whether the speech is synthetic; null if not checked")
    watchlists: list[Watched] = Field(default=[], description="One result per watchlist of the group")


class Diarisation(BaseModel):
    seconds: float = Field(description="The recording's duration", examples=[95.0])
    quality: Quality | None = Field(description="Of all speech; null for a job that an earlier release finished")
    engine: str = Field(examples=["neural"])
    revision: int = Field(description="The group's trained revision", examples=[12])
    false_match_rate: float = Field(description="The target rate at which impostors are identified", examples=[0.01])
    speakers: list[Participant] = Field(description="In order of first appearance")
    segments: list[Segment] = Field(description="Sorted by `start`. Segments of different channels may overlap")


class JobError(EmbeddedError):
    """Why a job failed."""


class Job(BaseModel):
    id: Id
    state: Literal["queued", "running", "done", "failed"]
    progress: float = Field(description="From 0 to 1", examples=[0.4])
    expires_at: datetime = Field(description="When the job and its result are deleted")
    result: Diarisation | None
    error: JobError | None
