"""Decision records. Each is durably committed to the journal before its result is sent."""

from datetime import timedelta

from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.groups.journal import GroupCommitter, PendingRecord, append_record, flush_journal
from earmark.schemas.recognition import Answer
from earmark.state.app_state import AppState

COPIED_RESULT_FIELDS = {
    "decision", "false_match_rate", "engine", "revision", "model", "speech_seconds", "several_voices", "replay",
    "synthetic",
}  # fmt: skip


def record_decision(
    state: AppState,
    principal: Principal,
    group_name: str,
    result: Answer,
    *,
    operation: str,
    reference: str | None,
    claimed_speaker: str | None = None,
    has_claim: bool = False,
    previous_id: Id | None = None,
) -> None:
    """Record `result`, or raise the database's error, in which case the result must not be sent.

    `has_claim` without `claimed_speaker` is a live call's claim that has no model. Its name is not stored: the person
    may have opted out. `previous_id` is the record of a live call that `result` supersedes.
    """
    hits = {entry.watchlist: entry.speaker for entry in result.watchlists if entry.status == "hit"}
    values = result.model_dump(include=COPIED_RESULT_FIELDS) | {
        "call": operation,
        "reason": result.reason,  # a live call has reasons that the serializer of `Answer` warns about
        "reference": reference,
        "verification": claimed_speaker is not None or has_claim,
        "watchlist_hit": bool(hits) if result.watchlists else None,
        "watchlists": [entry.model_dump(exclude={"speaker"}) for entry in result.watchlists],
        "quality_problems": result.quality.problems,
        **result.quality.model_dump(include={"snr_db", "clipped_fraction", "lost_fraction"}),
    }
    for name in ("score", "score_threshold", "probability"):
        values[name] = getattr(result.candidates[0], name) if result.candidates else None
    decided_at = get_utc_now()
    record = PendingRecord(
        group=group_name,
        speaker=claimed_speaker or result.speaker,
        id=result.id,
        key_id=principal.key_id,
        at=decided_at,
        expires_at=decided_at + timedelta(days=state.settings.answer_record_days),
        values=values,
        listed_speakers={watchlist: name for watchlist, name in hits.items() if name},
        previous_id=previous_id,
    )
    if state.database.is_postgres:  # the server groups concurrent commits itself
        append_record(state.database, state.cipher, record)
    else:
        state.get_component(GroupCommitter).append_record(state.database, state.cipher, record)


def flush_decision_records(state: AppState) -> None:
    flush_journal(state.database, state.cipher)
