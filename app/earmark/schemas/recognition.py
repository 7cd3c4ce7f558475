"""Schemas of identification, verification, comparison and fusion."""

import unicodedata
import uuid
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, create_model, model_validator

from earmark.audio.formats import AudioOptions
from earmark.audio.quality import QualityProblem, list_quality_problems
from earmark.base.ids import Id
from earmark.schemas.base import OutputModel
from earmark.schemas.groups import FalseMatchRate, MethodName, Name, Reference
from earmark.schemas.problems import EmbeddedError
from earmark_core.decision.rule import Decision, Reason
from earmark_core.features.utterance import SourceDefects
from earmark_core.fusion.fusion import Fusion, MeasureName

FraudReason = Literal["replay", "synthetic_speech", "on_watchlist", "watchlist_unchecked"]
VoiceReason = Literal["several_voices", "voice_changed"]
TopK = Annotated[int, Field(ge=1, le=1000, description="The number of candidates to return")]


class AudioQuery(AudioOptions):
    # A misspelled `false_match_rate` must not fall back to a less strict default.
    model_config = ConfigDict(extra="forbid")


class AgentExclusionQuery(AudioQuery):
    leave_out: str | None = Field(
        None,
        pattern=r"^([^/\x00-\x1f\x7f]{1,128}/)?[^/\x00-\x1f\x7f]{1,128}$",
        description="An enrolled agent whose speech is excluded: `SPEAKER`, or `GROUP/SPEAKER`",
    )

    def resolve_agent(self, group: str) -> tuple[str, str]:
        return parse_agent_reference(self.leave_out or "", group)


def parse_agent_reference(leave_out: str, group: str) -> tuple[str, str]:
    """Return the agent's group and name. The group defaults to `group`."""
    agent_group, _, name = unicodedata.normalize("NFC", leave_out).rpartition("/")
    return agent_group or group, name


class DecisionQuery(AudioQuery):
    false_match_rate: FalseMatchRate | None = Field(None, description="Overrides the group's rate")
    reference: Reference | None = Field(None, description="Your ID of the call, stored in the decision record")


class RecognitionQuery(DecisionQuery, AgentExclusionQuery):
    top_k: TopK = 5
    evaluation: bool = Field(False, description="Skips the throttle and replay detection; needs an admin key")


class EngineQuery(RecognitionQuery):
    engine: MethodName | None = Field(None, description="The group's engine, or one of its `classifiers`")


class CompareQuery(AudioQuery):
    false_match_rate: FalseMatchRate = 0.01


_fusion_fields: dict[str, Any] = {
    field.name: (field.type, Field(field.default, **field.metadata)) for field in fields(Fusion)
}
FusionOptions: Any = create_model("FusionOptions", **_fusion_fields)


class FuseQuery(RecognitionQuery, FusionOptions):
    classifiers: list[MethodName] = Field(
        [], max_length=32, description="Defaults to the group's classifiers. `weights` and `alpha` follow this order"
    )


class Scored(BaseModel):
    speaker: str = Field(examples=["ana"])
    score: float = Field(description="Larger is better", examples=[6.4])


class Candidate(Scored, OutputModel):
    probability: float = Field(description="The probability that this speaker is the caller", examples=[0.993])
    score_threshold: float | None = Field(
        default=None, description="The `score` that a match needed; null after the first candidate, and for `fuse`"
    )


class Quality(BaseModel):
    speech_seconds: float = Field(examples=[3.4])
    snr_db: float = Field(description="The signal-to-noise ratio; 0 without speech", examples=[31.0])
    clipped_fraction: float = Field(description="The fraction of samples that were clipped", examples=[0.0])
    lost_fraction: float = Field(description="The fraction of samples in concealed lost packets", examples=[0.0])
    problems: list[QualityProblem] = Field(description="The likely causes of a false rejection", examples=[[]])

    @classmethod
    def from_measurements(cls, speech_seconds: float, snr_db: float, defects: SourceDefects) -> Self:
        return cls(
            speech_seconds=speech_seconds,
            snr_db=round(snr_db, 1),
            clipped_fraction=round(defects.clipped_fraction, 4),
            lost_fraction=round(defects.lost_fraction, 4),
            problems=list_quality_problems(speech_seconds, snr_db, defects),
        )


class DecisionFields(OutputModel):
    decision: Decision
    reason: Reason | Literal[FraudReason, VoiceReason] | None = Field(
        description="Why the decision is `inconclusive`, or which check made it `unknown`",
        examples=[None],
    )
    engine: str = Field(examples=["neural"])
    speech_seconds: float = Field(description="The duration of detected speech", examples=[3.4])
    false_match_rate: float = Field(examples=[0.01])
    lowest_supported_rate: float = Field(
        description="The lowest rate that the enrollment data supports; below it, thresholds are conservative",
        examples=[0.03],
    )
    quality: Quality = Field(
        default_factory=lambda: Quality.from_measurements(0, 0, SourceDefects()),
        description="The audio's quality; of two recordings, the worse value of each measure",
    )
    several_voices: bool = Field(
        default=False, description="Whether more than one voice was detected in the audio", examples=[False]
    )


class Watched(OutputModel):
    watchlist: str = Field(examples=["fraudsters"])
    status: Literal["clear", "hit", "inconclusive", "unchecked"]
    speaker: str | None = Field(default=None, description="The matched speaker, for a `hit`", examples=[None])
    cause: str | None = Field(default=None, description="The error code, for `unchecked`", examples=[None])


class Answer(DecisionFields):
    id: Id = Field(default_factory=uuid.uuid4, description="The ID of the decision record")
    model: str = Field(description="The digest of the group's embedding model")
    speaker: str | None = Field(description="Null unless the decision is `match`", examples=["ana"])
    revision: int = Field(description="The group's trained revision", examples=[12])
    candidates: list[Candidate] = Field(description="Best first, regardless of the decision")
    replay: bool | None = Field(default=None, description="Whether the audio is a replay; null if not checked")
    synthetic: bool | None = Field(default=None, description="Whether the speech is synthetic; null if not checked")
    watchlists: list[Watched] = Field(default=[], description="One result per watchlist of the group")


class Comparison(DecisionFields):
    score: float | None = Field(description="Null for a key that may not see scores", examples=[6.4])
    probability: float | None = Field(
        description="The probability that both recordings have the same speaker", examples=[0.993]
    )
    synthetic: bool | None = Field(
        default=None, description="Whether the speech of either recording is synthetic; null if not checked"
    )


class Opinion(BaseModel):
    weight: float = Field(examples=[0.5])
    candidates: list[Scored] = Field(description="Best first, on the classifier's own scale")


class FusedAnswer(Answer):
    rule: str = Field(examples=["log"])
    classifiers: dict[str, Opinion]


Scores = Annotated[
    dict[Name, Annotated[dict[Name, FiniteFloat], Field(min_length=1)]], Field(min_length=1, max_length=32)
]


class Example(BaseModel):
    model_config = ConfigDict(extra="forbid")

    speaker: Name | None = Field(description="The true speaker; null for an impostor")
    scores: Scores


class FuseScores(FusionOptions):
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={
            "examples": [
                {"rule": "linear", "scores": {"vq": {"ana": 0.7, "ben": 0.3}, "gmm": {"ana": 0.4, "ben": 0.6}}}
            ]
        },
    )

    scores: Scores = Field(description="Keyed by classifier, then by speaker; larger is better")
    measure: MeasureName = Field("probability", description="The type of the scores, or how to normalize them")
    weights: tuple[float, ...] | dict[Name, float] = Field(
        (), description="Fixed weights, keyed by classifier. A list is accepted only if its values are equal"
    )
    alpha: tuple[float, ...] | dict[Name, float] = Field(
        (1.0,), description="α of the exponential measure: keyed by classifier, or a list of one value for all"
    )
    examples: list[Example] = Field([], description="Labeled trials, for trained rules and weights")
    top_k: TopK = 1000

    @model_validator(mode="after")
    def _validate_consistent_names(self) -> Self:
        speakers = next(iter(self.scores.values())).keys()
        for scores in (self.scores, *(example.scores for example in self.examples)):
            if scores.keys() != self.scores.keys() or any(row.keys() != speakers for row in scores.values()):
                raise ValueError("every classifier, in `scores` and in each example, must score the same speakers")
        if any(example.speaker is not None and example.speaker not in speakers for example in self.examples):
            raise ValueError("an example's speaker must be one of those scored, or null")
        return self


class FusedScores(BaseModel):
    rule: str
    best: str | None = Field(description="Null if the rule is `majority` and no speaker has one", examples=["ana"])
    weights: dict[str, float]
    candidates: list[Scored]


class FileError(EmbeddedError):
    """Why one file of a batch failed."""


class FileResult(OutputModel):
    file: str = Field(description="The file name in the multipart form", examples=["call-8841.wav"])
    answer: Answer | None = None
    error: FileError | None = Field(default=None, description="Why this file has no result")


class Batch(BaseModel):
    results: list[FileResult] = Field(description="One per file, in order")
