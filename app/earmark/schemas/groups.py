"""Schemas of groups, and the constrained types that other schemas share."""

import unicodedata
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints


def _normalize_name(text: str) -> str:
    if text in (".", ".."):  # clients resolve these as relative paths, so erasing such a speaker would erase the group
        raise ValueError("a name cannot be . or ..")
    return unicodedata.normalize("NFC", text)  # macOS file names use decomposed accents, unlike typed text


Mode = Literal["free-speech", "passphrase"]
ReplayPolicy = Literal["refuse", "flag"]
SyntheticSpeechPolicy = Literal["refuse", "flag", "off"]
FalseMatchRate = Annotated[
    float, Field(ge=1e-6, le=0.5, description="The target fraction of impostor trials whose decision is `match`")
]
Name = Annotated[
    str,
    StringConstraints(min_length=1, max_length=128, pattern=r"^[^/\x00-\x1f\x7f]+$"),
    AfterValidator(_normalize_name),
]
Reference = Annotated[str, StringConstraints(max_length=256, pattern=r"^[^\x00-\x1f\x7f]*$")]
SearchText = Annotated[
    str,
    StringConstraints(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f\x7f]+$"),
    AfterValidator(partial(unicodedata.normalize, "NFC")),
]
MethodName = Annotated[str, StringConstraints(max_length=64, pattern=r"^[ -~]+$")]


class GroupSettings(BaseModel):
    """Omitted fields keep their value."""

    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "examples": [
                {"false_match_rate": 0.01},
                {"engine": "advqsi", "parameters": {"advqsi": {"preset": "paper"}}},
            ]
        },
    )

    engine: MethodName = Field("auto", description="`auto`, `neural`, `builtin`, or a classifier such as `vq:lar`")
    false_match_rate: FalseMatchRate = 0.01
    classifiers: list[MethodName] = Field(
        ["advqsi:mfcc", "advqsi:lar"], max_length=32, description="Kept trained for `fuse` and `?engine=`"
    )
    parameters: dict[MethodName, dict[str, Any]] = Field(
        {}, max_length=64, description="Keyed by classifier; `GET /v1/methods` lists them"
    )
    mode: Mode = "free-speech"
    watchlists: list[Name] = Field(
        [],
        max_length=8,
        description="Groups that callers and enrollments are checked against, each at its own `false_match_rate`",
    )
    replays: ReplayPolicy = Field("refuse", description="How verification, uploaded or live, handles a replay")
    replay_days: int = Field(
        90, ge=0, le=3650, description="How long fingerprints of verified calls are kept; 0 keeps none"
    )
    synthetic_speech: SyntheticSpeechPolicy | None = Field(
        None,
        description="How calls and enrollments with a cloned or generated voice are handled. "
        "Null follows the deployment's `EARMARK_SYNTHETIC_SPEECH`, by default `refuse`",
    )
    require_consent: bool = Field(False, description="Rejects the enrollment of a speaker without `consent`")
    min_speech_seconds: float = Field(
        2.5, ge=0, le=60, description="A new speaker's recordings are held until they total this much net speech"
    )
    update_voiceprints: bool = Field(
        False, description="Adds confidently verified calls to the enrollment of speakers who have `consent`"
    )
    failed_call_days: int = Field(
        0, ge=0, le=3650, description="How long voiceprints of failed verifications are kept for cases; 0 keeps none"
    )
    false_link_rate: float = Field(
        0.002, ge=1e-6, le=0.1, description="The target fraction of voiceprints that are linked to another voice"
    )


class GroupState(BaseModel):
    name: str = Field(examples=["customers"])
    engine: str = Field(examples=["auto"])
    false_match_rate: float = Field(examples=[0.01])
    classifiers: list[str]
    parameters: dict[str, dict[str, Any]]
    mode: Mode
    watchlists: list[str]
    replays: ReplayPolicy
    replay_days: int
    synthetic_speech: SyntheticSpeechPolicy = Field(description="The group's setting, or else the deployment's")
    inherits_synthetic_speech: bool = Field(description="Whether `synthetic_speech` is the deployment's setting")
    require_consent: bool
    min_speech_seconds: float
    update_voiceprints: bool
    failed_call_days: int
    false_link_rate: float
    speakers: int = Field(examples=[35])
    revision: int = Field(description="Incremented by every change", examples=[12])
    trained_revision: int = Field(description="The latest revision that results reflect", examples=[12])
    rebuilding: bool = Field(description="A large group's models are being replaced; new settings apply when that ends")
    training_error: str | None = Field(description="Why the last training failed; it is retried automatically")
    created_at: datetime


class GroupPage(BaseModel):
    groups: list[GroupState]
    next: str | None = Field(description="Pass as `after` for the next page")
