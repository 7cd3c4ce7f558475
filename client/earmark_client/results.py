"""Types of responses and WebSocket messages. A test compares them with the service's OpenAPI document."""

from typing import Any, Literal, TypedDict

type Decision = Literal["match", "unknown", "inconclusive"]
type Mark = Literal["fraud", "genuine"]
type Json = dict[str, Any]


class Readiness(TypedDict):
    status: Literal["ready"]
    engine: str
    notice: str | None


class Group(TypedDict):
    name: str
    engine: str
    false_match_rate: float
    classifiers: list[str]
    parameters: dict[str, Json]
    mode: str
    watchlists: list[str]
    replays: Literal["refuse", "flag"]
    replay_days: int
    synthetic_speech: Literal["refuse", "flag", "off"]
    inherits_synthetic_speech: bool
    require_consent: bool
    min_speech_seconds: float
    update_voiceprints: bool
    failed_call_days: int
    false_link_rate: float
    speakers: int
    revision: int
    trained_revision: int
    rebuilding: bool
    training_error: str | None
    created_at: str


class Voiceprint(TypedDict):
    id: str
    source: Literal["call", "enrollment"]
    speaker: str
    answer_id: str | None
    reference: str | None
    speech_seconds: float
    network: str
    case_id: str | None
    created_at: str
    expires_at: str | None


class CaseSummary(TypedDict):
    id: str
    group: str
    status: Literal["open", "confirmed", "dismissed"]
    accounts: int
    calls: int
    enrollments: int
    created_at: str
    updated_at: str


class Case(CaseSummary):
    voiceprints: list[Voiceprint]


class VoiceMatch(Voiceprint):
    score: float
    p_value: float


class VoiceSearchResult(TypedDict):
    matches: list[VoiceMatch]
    searched: int
    unsearched: int


class ListedVoice(TypedDict):
    watchlist: str
    name: str
    voiceprints: int
    networks: list[str]
    created_at: str
    expires_at: str | None


class StoredRecording(TypedDict):
    id: str
    held: bool
    reference: str | None
    seconds: float
    speech_seconds: float
    snr_db: float
    clipping: float
    flags: list[str]
    confirmed_flags: list[str]
    uploader: str | None
    uploader_type: str | None
    created_at: str


class Recording(StoredRecording):
    duplicate: bool
    sounds_like: str | None


class SpeakerSummary(TypedDict):
    speaker: str
    speech_seconds: float
    more_speech_seconds: float
    consent: str | None
    consented_at: str | None
    expires_at: str | None


class Speaker(SpeakerSummary):
    recordings: list[StoredRecording]
    trained: bool
    subspace_weights: dict[str, list[float]]
    failed_verifications: int
    throttled_until: str | None
    created_at: str


class Enrolled(SpeakerSummary):
    recordings: list[Recording]
    revision: int
    trained: bool


class HeldRecording(StoredRecording):
    speaker: str


class ArchivedCall(TypedDict):
    status: Literal["enrolled", "held", "duplicate", "no_customer_speech"]
    recording: Recording | None
    turns: list[list[float]]
    prompt_seconds: float
    agent_seconds: float


class ArchiveEnrollment(TypedDict):
    speaker: str
    calls: list[ArchivedCall]
    enrolled: Enrolled | None


class Candidate(TypedDict):
    speaker: str
    score: float
    score_threshold: float | None
    probability: float


class Watched(TypedDict):
    watchlist: str
    status: Literal["clear", "hit", "inconclusive", "unchecked"]
    speaker: str | None
    cause: str | None


class Quality(TypedDict):
    speech_seconds: float
    snr_db: float
    clipped_fraction: float
    lost_fraction: float
    problems: list[str]


class _DecisionFields(TypedDict):
    decision: Decision
    reason: str | None
    engine: str
    speech_seconds: float
    false_match_rate: float
    lowest_supported_rate: float
    quality: Quality
    several_voices: bool


class Answer(_DecisionFields):
    id: str
    model: str
    speaker: str | None
    revision: int
    candidates: list[Candidate]
    replay: bool | None
    synthetic: bool | None
    watchlists: list[Watched]


class Record(TypedDict):
    id: str
    at: str
    expires_at: str
    key_id: str | None
    call: str
    reference: str | None
    speaker: str | None
    decision: str
    reason: str | None
    score: float | None
    false_match_rate: float
    engine: str
    revision: int
    model: str
    speech_seconds: float
    verification: bool | None
    claimed_speaker: str | None
    score_threshold: float | None
    probability: float | None
    quality: Quality | None
    several_voices: bool | None
    replay: bool | None
    synthetic: bool | None
    watchlist_hit: bool | None
    watchlists: list[Watched]
    superseded_by: str | None
    mark: Mark | None
    marked_at: str | None
    marked_by: str | None
    marked_by_name: str | None
    marked_by_type: Literal["admin", "key", "person", "system"] | None
    actor: str | None
    actor_type: Literal["admin", "key", "person", "system"] | None


class RecordCounts(TypedDict):
    answers: int
    decisions: dict[str, int]
    acceptance_rate: float | None
    reasons: dict[str, int]
    watchlist_hits: int
    replays: int
    synthetic: int
    confirmed_fraud: int
    confirmed_genuine: int
    false_accepts: int
    false_rejects: int


class RecordSummary(TypedDict):
    since: str | None
    until: str | None
    total: RecordCounts
    verifications: RecordCounts
    operations: dict[str, RecordCounts]


class Comparison(_DecisionFields):
    score: float | None
    probability: float | None
    synthetic: bool | None


class Error(TypedDict):
    code: str
    detail: str


class BatchResult(TypedDict):
    file: str
    answer: Answer | None
    error: Error | None


class Segment(TypedDict):
    start: float
    end: float
    speaker: str
    channel: int


class Voice(TypedDict):
    speaker: str
    enrolled: bool
    speech_seconds: float
    replay: bool | None
    synthetic: bool | None
    watchlists: list[Watched]


class Diarisation(TypedDict):
    seconds: float
    quality: Quality | None
    engine: str
    revision: int
    false_match_rate: float
    speakers: list[Voice]
    segments: list[Segment]


class _StreamProgress(TypedDict):
    call_id: str
    claimed_speaker: str | None
    audio_seconds: float
    ended_by: str | None


class LiveAnswer(Answer, _StreamProgress):
    event: Literal["answer"]
    voice_changed: bool


class LiveEnrolment(_StreamProgress):
    event: Literal["enrolment"]
    speech_seconds: float
    reason: str | None
    enrolled: Enrolled | None


class LiveError(TypedDict):
    """A rejected update. The call continues."""

    event: Literal["error"]
    status: int
    code: str
    detail: str
    fatal: bool


type LiveMessage = LiveAnswer | LiveEnrolment | LiveError


class Registered(TypedDict):
    call_id: str
    token: str
    expires_at: str


class Call(_StreamProgress):
    quality: Quality | None
    group: str
    task: Literal["identify", "verify", "enrol"]
    state: Literal["waiting", "live", "ended"]
    decision: Decision | None
    reason: str | None
    speaker: str | None
    voice_changed: bool
    replay: bool | None
    synthetic: bool | None
    watchlists: dict[str, str]
    recordings: dict[str, list[str]]
    speech_seconds: float
    created_at: str
