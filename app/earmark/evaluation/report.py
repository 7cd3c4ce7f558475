"""A group's report: weak enrollments, confusable speakers and training diagnostics."""

from collections import Counter

from sqlalchemy import String, cast, func, or_, select
from sqlalchemy.orm import Session

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.enrollment.quality_checks import RECOMMENDED_REPETITIONS, RECOMMENDED_SPEECH_SECONDS
from earmark.enrollment.speakers import build_speaker_summary, load_recordings_by_speaker
from earmark.groups.recording_flags import UPDATE_FLAG
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.evaluation import ConfusablePair, GroupReport, TrainingReport, WeakEnrolment
from earmark.state.app_state import AppState


def build_group_report(state: AppState, group_name: str, limit: int) -> GroupReport:
    group, snapshot = get_current_snapshot(state, group_name)
    calibration = snapshot.default_recognizer.calibration
    with state.database.read() as session:
        return GroupReport(
            weak_enrolments=_find_weak_enrollments(session, group, limit),
            confusable_pairs=_find_confusable_pairs(session, group, snapshot)[:limit],
            training=TrainingReport(
                engine=snapshot.training_config.engine,
                revision=snapshot.version.revision,
                methods=snapshot.version.reports,
                lowest_supported_rate=calibration.get_min_supported_rate(len(snapshot.speakers)),
                lowest_supported_verify_rate=calibration.get_min_supported_rate(1),
            ),
        )


def _find_weak_enrollments(session: Session, group: Group, limit: int) -> list[WeakEnrolment]:
    """Return speakers with a flagged recording, too few repetitions, or under half of the recommended speech."""
    speech_seconds = func.coalesce(func.sum(Recording.speech_seconds).filter(~Recording.held), 0)
    if group.settings["mode"] == "passphrase":
        has_insufficient_speech = func.count(Recording.id).filter(~Recording.held) < RECOMMENDED_REPETITIONS
    else:
        has_insufficient_speech = speech_seconds < RECOMMENDED_SPEECH_SECONDS / 2
    is_flagged = func.count(Recording.id).filter(cast(Recording.flags, String).not_in(["[]", f'["{UPDATE_FLAG}"]'])) > 0
    statement = (
        select(Speaker)
        .outerjoin(Recording, Recording.speaker_id == Speaker.id)
        .where(Speaker.group_id == group.id)
        .group_by(Speaker.id)
        .having(or_(has_insufficient_speech, is_flagged))
        .order_by(speech_seconds)
        .limit(limit)
    )
    return [
        WeakEnrolment(
            **dict(build_speaker_summary(group, speaker, recordings)),
            flags=sorted({flag for recording in recordings for flag in recording.flags}),
            held_recordings=sum(recording.held for recording in recordings),
        )
        for speaker, recordings in load_recordings_by_speaker(session, session.scalars(statement).all())
    ]


def _find_confusable_pairs(session: Session, group: Group, snapshot: ModelSnapshot) -> list[ConfusablePair]:
    """Return speaker pairs by descending confusion rate.

    The rates come from the held-out trials, which cover only a sample of a large group, and from the matches that
    the enrollment quality checks recorded.
    """
    trial_pairs = snapshot.default_recognizer.find_confusable_pairs(group.settings["false_match_rate"])
    candidate_pairs: list[tuple[Id, Id, float]] = [
        (snapshot.sampled_speaker_ids[speaker_index], snapshot.sampled_speaker_ids[other_index], confusion_rate)
        for speaker_index, other_index, confusion_rate in trial_pairs
    ]
    confused_speakers_query = select(Recording.speaker_id).where(Recording.sounds_like_id.is_not(None))
    recordings_query = (
        select(Recording.speaker_id, Recording.sounds_like_id)
        .join(Speaker, Recording.speaker_id == Speaker.id)
        .where(Speaker.group_id == group.id, ~Recording.held, Recording.speaker_id.in_(confused_speakers_query))
    )
    recording_matches = session.execute(recordings_query).all()
    recording_counts = Counter(speaker_id for speaker_id, _ in recording_matches)
    candidate_pairs += [
        (speaker_id, other_speaker_id, count / recording_counts[speaker_id])
        for (speaker_id, other_speaker_id), count in Counter(recording_matches).items()
        if other_speaker_id
    ]
    pairs: dict[tuple[str, str], float] = {}
    for speaker_id, other_speaker_id, confusion_rate in sorted(candidate_pairs, key=lambda pair: -pair[2]):
        if speaker_id in snapshot.speakers and other_speaker_id in snapshot.speakers:
            first_name, second_name = sorted((snapshot.speakers[speaker_id], snapshot.speakers[other_speaker_id]))
            pairs.setdefault((first_name, second_name), confusion_rate)
    return [ConfusablePair(speakers=names, share=confusion_rate) for names, confusion_rate in pairs.items()]
