"""Retention of the voiceprints of failed verifications, in groups that set `failed_call_days`."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import delete, select, update

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, is_storage_unwritable
from earmark.db.tables.fraud import RetainedVoiceprint, generate_index_key
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.fraud.voiceprints import compute_voiceprint, encrypt_voiceprint, get_extractor, read_group_network
from earmark.schemas.recognition import Answer
from earmark.state.app_state import AppState
from earmark_core.features.utterance import Utterance

log = logging.getLogger(__name__)

MIN_RETAINED_SECONDS = 0.5
# With these reasons, the voice is the account holder's, a copy of it, or not one person's.
UNRETAINED_REASONS = ("replay", "synthetic_speech", "watchlist_unchecked", "several_voices", "voice_changed")
LIVE_SEARCH_DELAY = timedelta(seconds=60)  # a live call is linked when it ends, or this long after its last new speech


@dataclass(frozen=True)
class _Claim:
    group: Group
    speaker_id: Id
    utterance: Utterance
    reference: str | None


class FailedCallRecorder:
    """Keeps one voiceprint for each failed claim of a call.

    A live call's is stored as soon as the claim is rejected, so that it survives a lost connection, and is then
    replaced as more speech arrives.
    """

    def __init__(self, state: AppState) -> None:
        self._state = state
        self._claim: _Claim | None = None
        self._result: Answer | None = None
        self._row_id: Id | None = None
        self._stored_utterance: Utterance | None = None

    def set_speech(self, group: Group, speaker_id: Id, utterance: Utterance, reference: str | None) -> None:
        """Set the speech that was tested against the claimed speaker, `speaker_id`."""
        is_enabled = group.settings.get("failed_call_days") and utterance.seconds >= MIN_RETAINED_SECONDS
        self._claim = _Claim(group, speaker_id, utterance, reference) if is_enabled else None

    def record_result(self, result: Answer, *, is_final: bool) -> None:
        self._result = result
        if is_final:
            self._finish_claim()
        elif result.reason != "more_speech":
            self._save_claim(LIVE_SEARCH_DELAY)

    def change_claim(self) -> None:
        """End the current claim. One that is replaced before its decision, such as a mistyped one, has not failed."""
        if self._result and self._result.reason == "more_speech" and not self._row_id:
            self._claim = None
        self._finish_claim()

    def _finish_claim(self) -> None:
        self._save_claim(timedelta(0))
        self._claim = self._result = self._row_id = self._stored_utterance = None

    def _save_claim(self, search_delay: timedelta) -> None:
        if not (claim := self._claim) or not (result := self._result):
            return
        try:
            is_flagged = result.several_voices or result.replay or result.synthetic
            if result.decision != "match" and result.reason not in UNRETAINED_REASONS and not is_flagged:
                self._write_row(claim, result.id, search_delay)
            elif self._row_id:
                with self._state.database.write() as session:
                    session.execute(delete(RetainedVoiceprint).filter_by(id=self._row_id))
                self._row_id = self._stored_utterance = None
        except DATABASE_OUTAGE_ERRORS as error:
            if not is_storage_unwritable(error):
                raise
            log.warning("The voiceprint of a failed verification was not retained, because the database is unwritable")

    def _write_row(self, claim: _Claim, answer_id: Id, search_delay: timedelta) -> None:
        state, now = self._state, get_utc_now()
        values: dict[str, Any] = {"answer_id": answer_id, "reference": claim.reference}
        row_id = self._row_id
        if claim.utterance is not self._stored_utterance:
            with state.database.read() as session:
                group = session.get(Group, claim.group.id)  # its model version may have been replaced during the call
                if not (network := read_group_network(session, group) if group else None):
                    return
            voiceprint = compute_voiceprint(claim.utterance, get_extractor(state, network))
            # A retry has the same audio and claim, and therefore the same ID.
            digest = state.cipher.compute_hmac(claim.speaker_id.bytes + voiceprint.tobytes())
            row_id = row_id or Id(bytes=digest[:16], version=4)
            values |= {
                "index_key": generate_index_key(),
                "network": network,
                "speech_seconds": claim.utterance.seconds,
                "embedding": encrypt_voiceprint(state.cipher, voiceprint, claim.group.id),
                "search_due_at": now + search_delay,
            }
        speaker_query = select(Speaker.id).filter_by(id=claim.speaker_id).with_for_update(read=True, key_share=True)
        with state.database.write() as session:
            if not session.scalar(speaker_query):  # the speaker was erased during the call
                return
            if self._row_id:
                update_row = update(RetainedVoiceprint).filter_by(id=row_id)
                session.execute(update_row.values(values))
                if not search_delay:
                    session.execute(update_row.where(RetainedVoiceprint.search_due_at > now).values(search_due_at=now))
            else:
                values |= {"id": row_id, "group_id": claim.group.id, "speaker_id": claim.speaker_id, "source": "call"}
                values["expires_at"] = now + timedelta(days=claim.group.settings["failed_call_days"])
                session.execute(state.database.insert_or_ignore(RetainedVoiceprint), values)
        self._row_id, self._stored_utterance = row_id, claim.utterance
