"""Schemas of the agent panel."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from earmark.schemas.groups import Name, Reference
from earmark.schemas.streaming import CallState


class PanelRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"allow_enrollment": True}]})

    allow_enrollment: bool = Field(
        default=True, description="Whether the agent may record consent. It applies only if the key has `enrol`"
    )


class PanelLink(BaseModel):
    token: str = Field(description="A bearer token for `/panel/call` and `/panel/consent`, and for nothing else")
    path: str = Field(description="The panel's address under Earmark's base URL", examples=["/panel#token=eyJ"])
    expires_at: datetime


class PanelState(CallState):
    is_enrolled: bool = Field(description="Whether `claimed_speaker` has a recording in use")
    has_consent: bool = Field(description="Whether consent was given in this call")
    can_enroll: bool = Field(description="Whether `POST /panel/consent` is permitted now")


class PanelConsent(BaseModel):
    model_config = ConfigDict(extra="forbid")

    speaker: Name = Field(description="Who consented. It must be the call's `claimed_speaker`", examples=["ana"])
    consent: Annotated[Reference, Field(pattern=r"^[^\x00-\x20\x7f][^\x00-\x1f\x7f]*$")] = Field(
        description="How consent was given, or your ID of it", examples=["form-17"]
    )
