"""Fingerprint storage on a database with no worker, so that tests can backdate and count rows."""

import uuid
from datetime import timedelta

import numpy as np
import pytest
from sqlalchemy import select, update

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.base.clock import get_utc_now
from earmark.db.queries import require_speaker
from earmark.db.tables.fraud import Fingerprint
from earmark.enrollment.enroll import enroll_speaker
from earmark.enrollment.speakers import erase_speaker
from earmark.fraud import replay
from earmark.groups.service import configure_group, read_group
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import EnrollQuery
from earmark.worker.retention import purge_expired_rows
from earmark_core.features.utterance import Utterance


class EnrolledSpeaker:
    def __init__(self, state, recording):
        self.state, self.group = state, uuid.uuid4().hex
        enroll_speaker(state, Principal(), self.group, "ana", [decode_audio(recording.read_bytes())], EnrollQuery())
        with state.database.read() as session:
            self.id = require_speaker(session, self.group, "ana").id

    def is_replay(self, seed, call_id=None, decision="match"):
        samples = np.random.default_rng(seed).standard_normal(8000, dtype=np.float32)
        utterance = Utterance(samples, np.ones(100, bool), 30.0)
        group = read_group(self.state, self.group)
        return replay.detect_replay(self.state, group, self.id, utterance, call_id, is_verified=decision == "match")

    def update_call_fingerprints(self, **values):
        with self.state.database.write() as session:
            session.execute(update(Fingerprint).filter_by(speaker_id=self.id, recording_id=None).values(**values))

    def read_fingerprints(self):
        with self.state.database.read() as session:
            return session.scalars(select(Fingerprint.marks).filter_by(speaker_id=self.id)).all()


@pytest.fixture
def speaker(context, voices):
    return EnrolledSpeaker(context, voices["alto"][0])


def test_fingerprints_expire_and_are_erased_with_speaker(speaker):
    assert [speaker.is_replay(1), speaker.is_replay(1)] == [False, True]
    speaker.update_call_fingerprints(expires_at=get_utc_now())
    assert not speaker.is_replay(1, decision="unknown")
    purge_expired_rows(speaker.state)
    (ciphertext,) = speaker.read_fingerprints()
    assert speaker.state.cipher.decrypt_value(ciphertext, speaker.id)
    erase_speaker(speaker.state, Principal(), speaker.group, "ana")
    assert speaker.read_fingerprints() == []


def test_retry_is_not_replay_for_24_hours(speaker):
    assert [speaker.is_replay(1, "call"), speaker.is_replay(1, "call")] == [False, False]
    assert len(speaker.read_fingerprints()) == 2
    speaker.update_call_fingerprints(created_at=get_utc_now() - timedelta(hours=25))
    assert speaker.is_replay(1, "call")


def test_zero_replay_days_stores_no_call_fingerprints(speaker):
    configure_group(speaker.state, Principal(), speaker.group, GroupSettings(replay_days=0))
    assert [speaker.is_replay(1), speaker.is_replay(1), len(speaker.read_fingerprints())] == [False, False, 1]


@pytest.mark.parametrize(("limit", "value"), [("MAX_STORED_CALLS", 2), ("MAX_STORED_CALL_SECONDS", 2.5)])
def test_oldest_call_fingerprints_are_evicted(speaker, monkeypatch, limit, value):
    monkeypatch.setattr(replay, limit, value)
    assert not any(map(speaker.is_replay, range(4)))
    assert [speaker.is_replay(seed, decision="unknown") for seed in range(4)] == [False, False, True, True]
    assert len(speaker.read_fingerprints()) == 3
