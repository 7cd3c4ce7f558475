"""Storage and scoring of labeled calls."""

from collections.abc import Sequence

import numpy as np
from sqlalchemy import delete, select

from earmark.audio.storage import compute_content_hash, encode_speech_flac
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.queries import require_group, require_speaker
from earmark.db.tables.evaluation import LabeledCall
from earmark.db.tables.speakers import Recording
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.results import resolve_false_match_rate
from earmark.schemas.evaluation import Evaluation, EvaluationQuery, LabelledCalls, LabelQuery, Measured
from earmark.state.app_state import AppState
from earmark.training.labeled_calls import iter_labeled_utterances
from earmark_core.decision.error_rates import BinomialRate, compute_eer
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.decision.trials import OUT_OF_SET

MAX_LABELED_CALLS = 2000
MAX_IMPOSTOR_SCORES_PER_CALL = 100  # subsampled for the EER


def add_labeled_calls(
    state: AppState, group_name: str, waveforms: Sequence[Waveform], label: LabelQuery
) -> LabelledCalls:
    if label.stranger == (label.speaker is not None):
        raise ApiError(ErrorCode.INVALID_REQUEST, "Give either `speaker` or `stranger=true`.")
    audio_by_hash = {compute_content_hash(waveform): encode_speech_flac(waveform) for waveform in waveforms}
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        speaker_id = require_speaker(session, group_name, label.speaker).id if label.speaker else None
        enrolled_digests = set(session.scalars(select(Recording.digest).where(Recording.speaker_id == speaker_id)))
        if speaker_id:
            call_digests = {
                state.cipher.compute_hmac(speaker_id.bytes + content_hash) for content_hash in audio_by_hash
            }
            if call_digests & enrolled_digests:
                detail = f"One of these calls is an enrollment recording of {label.speaker!r}, so it cannot be a probe."
                raise ApiError(ErrorCode.ALREADY_ENROLLED, detail)
        stored_calls = session.scalars(select(LabeledCall).filter_by(group_id=group.id))
        calls_by_digest = {call.digest: call for call in stored_calls}
        initial_count = len(calls_by_digest)
        for content_hash, audio in audio_by_hash.items():
            digest = state.cipher.compute_hmac(group.id.bytes + content_hash)
            if digest not in calls_by_digest:
                ciphertext = state.cipher.encrypt_value(audio, group.id)
                calls_by_digest[digest] = LabeledCall(group_id=group.id, digest=digest, audio=ciphertext)
                session.add(calls_by_digest[digest])
            calls_by_digest[digest].speaker_id = speaker_id  # sending a call again corrects its label
        if len(calls_by_digest) > MAX_LABELED_CALLS:
            detail = f"The group would have {len(calls_by_digest)} labeled calls; the limit is {MAX_LABELED_CALLS}."
            raise ApiError(ErrorCode.TOO_MANY_CALLS, detail, status=409)
        return LabelledCalls(
            added=len(calls_by_digest) - initial_count,
            total=len(calls_by_digest),
            revision=group.increment_revision(refit=True),
        )


def erase_labeled_calls(state: AppState, group_name: str) -> None:
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        session.execute(delete(LabeledCall).filter_by(group_id=group.id))
        group.increment_revision(refit=True)
    state.database.checkpoint_wal()


def evaluate_group(state: AppState, group_name: str, query: EvaluationQuery) -> Evaluation:
    """Measure top-1 error, FNIR, FPIR and EER on the labeled calls, skipping those of untrained speakers."""
    group, snapshot = get_current_snapshot(state, group_name)
    engine, recognizer = snapshot.get_recognizer(query.engine)
    false_match_rate = resolve_false_match_rate(group, query)
    speaker_indices = {speaker_id: speaker_index for speaker_index, speaker_id in enumerate(snapshot.ids)}
    outcomes, genuine_scores, impostor_scores = [], [], []
    for speaker_id, utterance in iter_labeled_utterances(state, group.id):
        if speaker_id is not None and speaker_id not in speaker_indices:
            continue
        target_index = OUT_OF_SET if speaker_id is None else speaker_indices[speaker_id]
        recognition = recognizer.decide_identity(utterance, false_match_rate)
        is_target = recognition.candidates == target_index
        outcomes.append((target_index != OUT_OF_SET, is_target[0], recognition.decision == "match"))
        genuine_scores += recognition.scores[is_target].tolist()
        impostor_scores += subsample_evenly(recognition.scores[~is_target].tolist(), MAX_IMPOSTOR_SCORES_PER_CALL)
    eer = None
    if genuine_scores and impostor_scores:
        eer = compute_eer(np.array(genuine_scores), np.array(impostor_scores))
    is_enrolled, is_top1_correct, is_accepted = np.array(outcomes, bool).reshape(-1, 3).T
    return Evaluation(
        engine=engine,
        revision=group.trained_revision,
        false_match_rate=false_match_rate,
        wrong=Measured.from_rate(BinomialRate.from_events(~is_top1_correct[is_enrolled])),
        refused=Measured.from_rate(BinomialRate.from_events(~(is_top1_correct & is_accepted)[is_enrolled])),
        admitted=Measured.from_rate(BinomialRate.from_events(is_accepted[~is_enrolled])),
        equal_error_rate=eer,
    )
