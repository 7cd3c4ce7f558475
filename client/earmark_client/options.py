"""Types of arguments. An option that is None or omitted takes the service's default."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

# A plain alias, for `isinstance`.
Audio = Path | str | bytes  # a file's path, or its contents


class AudioOptions(TypedDict, total=False):
    channel: int | None
    encoding: str | None
    sample_rate: int | None


class _RecognitionOptions(TypedDict, total=False):
    engine: str | None
    false_match_rate: float | None
    top_k: int | None


class Terms(TypedDict, total=False):
    consent: str | None
    consented_at: str | None
    expires_at: str | None


class CallOptions(AudioOptions, _RecognitionOptions, total=False):
    leave_out: str | None
    reference: str | None
    evaluation: bool | None


class _UploadOptions(AudioOptions, Terms, total=False):
    reference: Sequence[str] | None  # one for all files, or one per file
    wait: bool | None
    dry_run: bool | None


class EnrolOptions(_UploadOptions, total=False):
    leave_out: str | None
    single_speaker: bool | None


class ArchiveOptions(_UploadOptions, total=False):
    agents: str | None


class CompareOptions(AudioOptions, total=False):
    false_match_rate: float | None


class DiariseOptions(CompareOptions, total=False):
    reference: str | None
    speakers: int | None


class CallUpdate(_RecognitionOptions, Terms, total=False):
    """A change to a live call. An omitted option keeps its value, and None resets it."""

    task: Literal["identify", "verify", "enrol"] | None
    speaker: str | None


class RegisterOptions(CallUpdate, total=False):
    call_id: str | None


class StreamOptions(RegisterOptions, AudioOptions, total=False):
    pass


class StreamEnrolOptions(AudioOptions, Terms, total=False):
    call_id: str | None


class VoiceSearchOptions(AudioOptions, total=False):
    false_match_rate: float | None
    limit: int | None


class ListingOptions(TypedDict, total=False):
    watchlist: str | None
    name: str | None
    expires_at: str | None


class GroupSettings(TypedDict, total=False):
    engine: str | None
    false_match_rate: float | None
    classifiers: list[str] | None
    parameters: dict[str, dict[str, Any]] | None
    mode: str | None
    watchlists: list[str] | None
    replays: Literal["refuse", "flag"] | None
    replay_days: int | None
    synthetic_speech: Literal["refuse", "flag", "off"] | None
    require_consent: bool | None
    min_speech_seconds: float | None
    update_voiceprints: bool | None
    failed_call_days: int | None
    false_link_rate: float | None


class RecordFilter(TypedDict, total=False):
    since: str | None
    until: str | None
    operation: Literal["identify", "verify", "fuse", "stream", "diarize"] | None
    verification: bool | None
    decision: Literal["match", "unknown", "inconclusive"] | None
    reason: str | None
    speaker: str | None
    search: str | None
    reference: str | None
    watchlist_hit: bool | None
    replay: bool | None
    synthetic: bool | None
    mark: Literal["fraud", "genuine", "none"] | None
    superseded: bool | None
