"""Schemas of evaluation and group reports."""

from pydantic import BaseModel, Field

from earmark.schemas.groups import FalseMatchRate, MethodName, Name
from earmark.schemas.recognition import AudioQuery
from earmark.schemas.speakers import Flag, SpeakerSummary
from earmark_core.decision import error_rates


class LabelQuery(AudioQuery):
    speaker: Name | None = Field(None, description="The enrolled speaker who made these calls")
    stranger: bool = Field(False, description="Whether the calls are by impostors, who are not enrolled")


class LabelledCalls(BaseModel):
    added: int = Field(description="Excluding duplicates of stored audio")
    total: int
    revision: int = Field(description="The calibration reflects them once the group's `trained_revision` reaches this")


class EvaluationQuery(BaseModel):
    engine: MethodName | None = None
    false_match_rate: FalseMatchRate | None = None


class Measured(BaseModel):
    count: int = Field(examples=[3])
    total: int = Field(examples=[120])
    rate: float | None = Field(examples=[0.025])
    interval: tuple[float, float] = Field(
        description="The 95% confidence interval, assuming independent calls", examples=[(0.005, 0.071)]
    )

    @classmethod
    def from_rate(cls, rate: error_rates.BinomialRate) -> Measured:
        return cls(count=rate.count, total=rate.total, rate=rate.value, interval=rate.confidence_interval)


class Evaluation(BaseModel):
    engine: str
    revision: int
    false_match_rate: float
    wrong: Measured = Field(description="Top-1 errors: enrolled callers whose best candidate is another speaker")
    refused: Measured = Field(description="FNIR: enrolled callers who were not identified")
    admitted: Measured = Field(description="FPIR: impostors whose decision was `match`")
    equal_error_rate: float | None


class WeakEnrolment(SpeakerSummary):
    flags: list[Flag]
    held_recordings: int


class ConfusablePair(BaseModel):
    speakers: tuple[str, str] = Field(examples=[("ana", "anna")])
    share: float = Field(
        description="The fraction of one speaker's test clips or recordings that match the other", examples=[0.6]
    )


class TrainingReport(BaseModel):
    engine: str
    revision: int = Field(description="The revision at which the background model was fitted")
    methods: dict[str, dict[str, object]] = Field(description="Each method's training curves, such as ADVQSI's cost J")
    lowest_supported_rate: float = Field(description="For `identify`")
    lowest_supported_verify_rate: float


class GroupReport(BaseModel):
    weak_enrolments: list[WeakEnrolment] = Field(description="Least speech first, at most `limit`")
    confusable_pairs: list[ConfusablePair] = Field(description="Worst first, at most `limit`")
    training: TrainingReport


class MappedVoice(BaseModel):
    speaker: str = Field(examples=["ana"])
    x: float = Field(description="From -1 to 1, as is `y`", examples=[0.42])
    y: float = Field(examples=[-0.1])


class VoiceMap(BaseModel):
    speakers: int = Field(description="The number of trained speakers; `voices` has at most `limit`", examples=[35])
    variance_shown: float = Field(description="The fraction of variance that the projection explains", examples=[0.2])
    voices: list[MappedVoice]


class TradeOffQuery(BaseModel):
    speech_seconds: float | None = Field(
        None, ge=0.25, le=3600, description="Net speech of a call; by default that of the median enrollment recording"
    )
    snr_db: float | None = Field(None, ge=0, le=100, description="By default that of the median enrollment recording")


class RateCost(BaseModel):
    false_match_rate: float = Field(examples=[0.01])
    refused: float = Field(description="The estimated fraction of genuine calls that do not match", examples=[0.08])


class TradeOff(BaseModel):
    engine: str = Field(examples=["neural"])
    speech_seconds: float = Field(description="The estimates are for calls with this much net speech", examples=[10])
    snr_db: float = Field(description="The estimates are for calls with this signal-to-noise ratio", examples=[35])
    lowest_supported_rate: float = Field(description="For `identify`")
    rates: list[RateCost] = Field(description="FNIR of `identify`. Strictest first, including the group's rate")
    lowest_supported_verify_rate: float
    verify_rates: list[RateCost] = Field(description="FRR of `verify`, at the same rates")
