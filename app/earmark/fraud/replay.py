"""Replay detection by audio fingerprints of a speaker's recordings and verified calls."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import batched

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import build_unexpired_filter
from earmark.db.tables.fraud import Fingerprint
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.fraud.prompts import MIN_COMPARED_SECONDS, PROMPT_GUARD_VAD_FRAMES, is_only_prompt_repeated
from earmark.schemas.groups import GroupSettings
from earmark.schemas.recognition import Answer
from earmark.state.app_state import AppState
from earmark_core.features.utterance import Utterance
from earmark_core.fingerprints.fingerprint import (
    BYTES_PER_SECOND,
    compute_fingerprint,
    deserialize_fingerprint,
    serialize_fingerprint,
)
from earmark_core.fingerprints.search import compute_match_score, compute_match_threshold, find_repeated_frames

MAX_STORED_CALLS = 500  # per speaker
MAX_STORED_CALL_SECONDS = 3600  # per speaker
RETRY_WINDOW = timedelta(hours=24)
FETCH_BATCH_SIZE = 20
MAX_CACHED_BYTES = 4 * 3600 * BYTES_PER_SECOND  # of decrypted fingerprints, per check
SEARCH_BLOCK_SECONDS = 60.0  # net speech per search, to bound memory use
# Factors of the match threshold.
CLEAN_COPY_THRESHOLD_FACTOR = 2.0  # a repetition with a lower score may be the detectable part of a noisy replay
REMAINDER_THRESHOLD_FACTOR = 0.9  # for the speech besides prompts, whose score a loud prompt lowers


def compute_fingerprint_bytes(utterance: Utterance) -> bytes:
    return serialize_fingerprint(compute_fingerprint(utterance))


def store_recording_fingerprint(
    state: AppState, session: Session, recording: Recording, fingerprint_data: bytes, call_id: bytes | None = None
) -> None:
    """`call_id` is the verified call that `recording` was taken from, whose retry is not a replay."""
    ciphertext = state.cipher.encrypt_value(fingerprint_data, recording.speaker_id)
    attempt_digest = _compute_attempt_digest(state, recording.speaker_id, call_id)
    session.add(
        Fingerprint(
            speaker_id=recording.speaker_id, recording_id=recording.id, attempt=attempt_digest, marks=ciphertext
        )
    )


def is_replay(
    state: AppState, speaker_id: Id, utterance: Utterance, call_id: str | bytes | None = None, call_seconds: float = 0
) -> bool:
    """Return whether `utterance` repeats one of the speaker's recordings, or a verified call other than `call_id`.

    If `utterance` is the latest part of a call, `call_seconds` is the net speech duration of the call so far.
    """
    attempt_digest = _compute_attempt_digest(state, speaker_id, call_id)
    with state.database.read() as session:
        fingerprint_ids = _list_fingerprint_ids(session, speaker_id, attempt_digest)
    return _matches_stored_fingerprints(
        state, speaker_id, utterance, fingerprint_ids, call_seconds, is_live=call_seconds > 0
    )


def repeats_recordings(state: AppState, speaker_id: Id, utterance: Utterance, recording_ids: Collection[Id]) -> bool:
    """Return whether `utterance` repeats one of the speaker's recordings in `recording_ids`."""
    with state.database.read() as session:
        fingerprint_ids = session.scalars(
            select(Fingerprint.id).where(Fingerprint.recording_id.in_(recording_ids))
        ).all()
    return _matches_stored_fingerprints(state, speaker_id, utterance, fingerprint_ids)


def detect_replay(
    state: AppState,
    group: Group,
    speaker_id: Id,
    utterance: Utterance,
    call_id: str | bytes | None = None,
    *,
    is_verified: bool,
    is_live: bool = False,
) -> bool:
    """Return whether `utterance` is a replay, and store its fingerprint if it is not and `is_verified`.

    Checks that share a `call_id` belong to one call, which is not a replay of itself.
    """
    settings = GroupSettings(**group.settings)
    attempt_digest = _compute_attempt_digest(state, speaker_id, call_id)
    with state.database.read() as session:
        new_ids = set(_list_fingerprint_ids(session, speaker_id, attempt_digest))
    checked_ids: set[Id] = set()
    while not _matches_stored_fingerprints(
        state,
        speaker_id,
        utterance,
        new_ids,
        is_live=is_live,
        is_verified=is_verified,
        is_passphrase=settings.mode == "passphrase",
    ):
        if not (is_verified and settings.replay_days):
            return False
        checked_ids |= new_ids
        ciphertext = state.cipher.encrypt_value(compute_fingerprint_bytes(utterance), speaker_id)
        with state.database.write() as session:
            # Of two concurrent requests with the same audio, the second to get the lock finds the first's fingerprint.
            if not session.scalar(select(Speaker.id).filter_by(id=speaker_id).with_for_update(key_share=True)):
                raise ApiError(ErrorCode.SPEAKER_NOT_FOUND, "The speaker was erased during verification.")
            if not (new_ids := set(_list_fingerprint_ids(session, speaker_id, attempt_digest)) - checked_ids):
                retention = timedelta(days=settings.replay_days)
                _store_call_fingerprint(session, speaker_id, ciphertext, attempt_digest, retention)
                return False
    return True


def apply_replay_policy[ResultT: Answer](group: Group, result: ResultT, *, replay_detected: bool) -> ResultT:
    """Return `result` with `replay` set, and rejected if it is a replay and the group's `replays` is "refuse"."""
    overrides: dict[str, object] = {"replay": replay_detected}
    if replay_detected and GroupSettings(**group.settings).replays == "refuse":
        overrides |= {"decision": "unknown", "reason": "replay", "speaker": None}
    return result.model_copy(update=overrides)


def _compute_attempt_digest(state: AppState, speaker_id: Id, call_id: str | bytes | None) -> bytes | None:
    if call_id is None:
        return None
    return state.cipher.compute_hmac(speaker_id.bytes + (call_id.encode() if isinstance(call_id, str) else call_id))


def _list_fingerprint_ids(session: Session, speaker_id: Id, attempt_digest: bytes | None) -> Sequence[Id]:
    is_unexpired = build_unexpired_filter(Fingerprint.expires_at)
    statement = select(Fingerprint.id).where(Fingerprint.speaker_id == speaker_id, is_unexpired)
    if attempt_digest:
        is_past_retry_window = Fingerprint.created_at < get_utc_now() - RETRY_WINDOW
        statement = statement.where(Fingerprint.attempt.is_distinct_from(attempt_digest) | is_past_retry_window)
    return session.scalars(statement).all()


class _StoredFingerprints:
    """An iterable of concatenated fingerprints. The first `MAX_CACHED_BYTES` are read and decrypted only once."""

    def __init__(self, state: AppState, speaker_id: Id, fingerprint_ids: Collection[Id]) -> None:
        self._state, self._speaker_id = state, speaker_id
        self._id_batches = list(batched(fingerprint_ids, FETCH_BATCH_SIZE, strict=False))
        self._cache: dict[tuple[Id, ...], bytes] = {}

    def __iter__(self) -> Iterator[NDArray[np.int8]]:
        for ids in self._id_batches:
            yield deserialize_fingerprint(self._cache.get(ids) or self._load_batch(ids))

    def _load_batch(self, ids: tuple[Id, ...]) -> bytes:
        with self._state.database.read() as session:
            ciphertexts = session.scalars(select(Fingerprint.marks).where(Fingerprint.id.in_(ids))).all()
        data = b"".join(self._state.cipher.decrypt_value(marks, self._speaker_id) for marks in ciphertexts)
        if len(data) + sum(map(len, self._cache.values())) <= MAX_CACHED_BYTES:
            self._cache[ids] = data
        return data


def _matches_stored_fingerprints(
    state: AppState,
    speaker_id: Id,
    utterance: Utterance,
    fingerprint_ids: Collection[Id],
    call_seconds: float = 0,
    *,
    is_live: bool = False,
    is_verified: bool = False,
    is_passphrase: bool = False,
) -> bool:
    """The caller must hold no database session: this opens its own, and nested sessions can exhaust the pool."""
    if not fingerprint_ids:
        return False
    references = _StoredFingerprints(state, speaker_id, fingerprint_ids)

    def is_replayed_block(block: Utterance) -> bool:
        if (score := compute_match_score(block, references)) < threshold:
            return False
        is_repeated = find_repeated_frames(block, references, threshold)
        is_short = replace(block, is_speech=is_repeated).seconds < MIN_COMPARED_SECONDS
        is_clean_copy = score >= CLEAN_COPY_THRESHOLD_FACTOR * threshold
        if is_short and not is_clean_copy:
            return True
        if not is_only_prompt_repeated(
            state, speaker_id, block, is_repeated, is_live=is_live, is_verified=is_verified, is_clean_copy=is_clean_copy
        ):
            return True
        is_near_prompt = ndimage.maximum_filter1d(is_repeated, 2 * PROMPT_GUARD_VAD_FRAMES + 1)
        remainder = replace(block, is_speech=block.is_speech & ~is_near_prompt)
        return compute_match_score(remainder, references) >= REMAINDER_THRESHOLD_FACTOR * threshold

    n_blocks = math.ceil(utterance.seconds / SEARCH_BLOCK_SECONDS)
    blocks = utterance.split_evenly(n_blocks) if n_blocks > 1 else [utterance]
    threshold = compute_match_threshold(
        max(call_seconds, utterance.seconds), len(fingerprint_ids) if is_passphrase else 0
    )
    return any(map(is_replayed_block, blocks))


def _store_call_fingerprint(
    session: Session, speaker_id: Id, ciphertext: bytes, attempt_digest: bytes | None, retention: timedelta
) -> None:
    """Insert or update the call's fingerprint, and evict the speaker's oldest calls beyond the storage limits."""
    calls_query = select(Fingerprint).filter_by(speaker_id=speaker_id, recording_id=None)
    row = session.scalar(calls_query.filter_by(attempt=attempt_digest)) if attempt_digest else None
    row = row or Fingerprint(speaker_id=speaker_id, attempt=attempt_digest)
    row.marks, row.expires_at = ciphertext, get_utc_now() + retention
    session.add(row)
    sizes_query = calls_query.with_only_columns(Fingerprint.id, func.length(Fingerprint.marks))
    remaining_bytes = MAX_STORED_CALL_SECONDS * BYTES_PER_SECOND
    size_rows = session.execute(sizes_query.order_by(Fingerprint.created_at.desc())).all()
    for rank, (row_id, size_bytes) in enumerate(size_rows):
        remaining_bytes -= size_bytes
        if rank and (rank >= MAX_STORED_CALLS or remaining_bytes < 0):
            session.execute(delete(Fingerprint).filter_by(id=row_id))
