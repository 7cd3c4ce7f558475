"""An update must not help to admit the next one."""

import uuid

import numpy as np
from sqlalchemy import select, update

from earmark.access.principals import Principal
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.audio.waveform import Waveform
from earmark.db.tables.speakers import Recording
from earmark.enrollment.enroll import enroll_speaker
from earmark.groups.service import configure_group, read_group
from earmark.pipeline.voiceprint_updates import VerifiedSpeech, update_voiceprint
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.results import build_result
from earmark.schemas.groups import GroupSettings
from earmark.schemas.recognition import EngineQuery
from earmark.schemas.speakers import EnrollQuery
from earmark.training.job import train_group
from tests.harness.archives import load_utterance


def join_recordings(paths):
    return Waveform(np.concatenate([load_utterance(path).samples for path in paths]), 8000)


def test_impostor_who_matches_only_through_updates_adds_no_update(context, voices):
    name, principal = uuid.uuid4().hex, Principal()
    configure_group(context, principal, name, GroupSettings(classifiers=[], update_voiceprints=True))
    waveforms = [join_recordings(voices["alto"][:1]), join_recordings(2 * voices["baritone"])]
    options = EnrollQuery(consent="form-17")
    impostor_id = (
        enroll_speaker(context, principal, name, "ana", waveforms, options, voice_flags=[[], []]).recordings[1].id
    )
    train_group(context, read_group(context, name).id)
    group, snapshot = get_current_snapshot(context, name)
    utterance = join_recordings(sorted((VOICES_DIRECTORY / "calls/synthetic-baritone").iterdir())).get_utterance()
    recognition = snapshot.default_recognizer.decide_identity(utterance, 0.01, 0)
    result = build_result(group, snapshot, "builtin", recognition, utterance, EngineQuery())
    speech = VerifiedSpeech(group, snapshot.ids[0], utterance, None)

    def count_recordings_after_call(impostor_flags):
        with context.database.write() as session:
            session.execute(update(Recording).filter_by(id=impostor_id).values(flags=impostor_flags))
        update_voiceprint(context, principal, speech, result.model_copy(update={"replay": False}), None)
        with context.database.read() as session:
            return len(session.scalars(select(Recording.id).filter_by(speaker_id=speech.speaker_id)).all())

    assert count_recordings_after_call(["voiceprint_update"]) == 2
    assert count_recordings_after_call([]) == 3, "the same call qualifies if that voice is in the original enrollment"
