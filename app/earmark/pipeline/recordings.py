"""Storage of a speaker's recording, whether it was enrolled or is a voiceprint update."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from earmark.audio.storage import compute_content_hash, encode_speech_flac
from earmark.audio.waveform import Waveform
from earmark.base.ids import Id
from earmark.db.tables.speakers import Recording
from earmark.fraud.replay import compute_fingerprint_bytes, store_recording_fingerprint
from earmark.state.app_state import AppState


@dataclass(frozen=True)
class PreparedRecording:
    """The values that are too slow to compute under the group's lock."""

    waveform: Waveform
    content_hash: bytes
    encoded_audio: bytes
    replay_fingerprint: bytes
    reference: str | None

    def compute_digest(self, state: AppState, speaker_id: Id) -> bytes:
        """Return the value of `Recording.digest`, which identifies duplicates among one speaker's recordings."""
        return state.cipher.compute_hmac(speaker_id.bytes + self.content_hash)


def prepare_recording(waveform: Waveform, reference: str | None) -> PreparedRecording:
    fingerprint = compute_fingerprint_bytes(waveform.get_utterance())
    return PreparedRecording(
        waveform, compute_content_hash(waveform), encode_speech_flac(waveform), fingerprint, reference
    )


def add_recording(
    state: AppState,
    session: Session,
    speaker_id: Id,
    prepared: PreparedRecording,
    *,
    call_id: bytes | None = None,
    **column_values: Any,
) -> Recording:
    """Insert the recording and its replay fingerprint. `column_values` must include `held` and `flags`.

    `call_id` is the verified call that the audio was taken from, whose retry is not a replay.
    """
    waveform = prepared.waveform
    utterance = waveform.get_utterance()
    recording = Recording(
        speaker_id=speaker_id,
        digest=prepared.compute_digest(state, speaker_id),
        audio=state.cipher.encrypt_value(prepared.encoded_audio, speaker_id),
        reference=prepared.reference,
        seconds=round(waveform.seconds, 2),
        speech_seconds=utterance.seconds,
        snr_db=round(utterance.snr_db, 1),
        clipping=round(waveform.clipping, 4),
        **column_values,
    )
    session.add(recording)
    session.flush()
    store_recording_fingerprint(state, session, recording, prepared.replay_fingerprint, call_id)
    return recording
