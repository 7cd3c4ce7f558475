"""A real database with no worker, so that tests run each training step and control what happens between steps."""

import uuid
from functools import cache

import pytest
from sqlalchemy import update

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.audio.waveform import Waveform
from earmark.db.tables.groups import Group
from earmark.enrollment import speakers
from earmark.enrollment.enroll import enroll_speaker
from earmark.groups import service as groups
from earmark.recognition.cache import get_current_snapshot
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import EnrollQuery
from earmark.state.app_state import AppState
from earmark.worker.tasks import JOB_QUEUES
from earmark_core.features.augmentation import change_speed

TRAIN_QUEUE, REFIT_QUEUE = JOB_QUEUES


@cache
def _load_word_segments():
    return [
        segment
        for path in sorted(VOICES_DIRECTORY.glob("enrol/*/*"))
        for segment in decode_audio(path.read_bytes()).get_utterance().split_evenly(4)
    ]


@cache
def _make_waveform(speaker_number):
    """Return a short synthetic segment whose words and speed are unique to `speaker_number`."""
    speed_index, word_index = divmod(speaker_number, len(_load_word_segments()))
    return Waveform(change_speed(_load_word_segments()[word_index].samples, 0.76 + 0.08 * speed_index), 8000)


class TrainingHarness:
    """One group, whose speakers are named by integers."""

    def __init__(self, state, **settings):
        self.state, self.name = state, uuid.uuid4().hex
        self.configure_group(**{"classifiers": [], "min_speech_seconds": 0} | settings)

    def configure_group(self, **settings):
        groups.configure_group(self.state, Principal(), self.name, GroupSettings(**settings))

    def enroll_speakers(self, *speaker_numbers):
        for speaker_number in speaker_numbers:
            enroll_speaker(
                self.state,
                Principal(),
                self.name,
                str(speaker_number),
                [_make_waveform(speaker_number)],
                EnrollQuery(),
            )

    def erase_speaker(self, name):
        speakers.erase_speaker(self.state, Principal(), self.name, str(name))

    def train_until_current(self):
        while self.group.trained_revision < self.group.revision:
            self.run_job(TRAIN_QUEUE)

    def run_job(self, job_queue=TRAIN_QUEUE):
        job_queue.run_job(self.state, self.group.id)
        with self.state.database.read() as session:
            job = session.get(job_queue.table, self.group.id)
        assert not (job and job.training_error)

    def finish_refit(self):
        while self.is_refitting:
            self.run_job(REFIT_QUEUE)

    def update_group_row(self, **values):
        with self.state.database.write() as session:
            session.execute(update(Group).filter_by(name=self.name).values(**values))

    def fetch_all(self, query):
        with self.state.database.read() as session:
            return session.scalars(query).all()

    def make_utterance(self, speaker_number):
        return _make_waveform(speaker_number).get_utterance()

    def rank_speakers(self, speaker_number, engine=None):
        snapshot = self.snapshot
        result = snapshot.get_recognizer(engine)[1].decide_identity(self.make_utterance(speaker_number), 0.05)
        return [snapshot.names[speaker_index] for speaker_index in result.candidates]

    @property
    def is_refitting(self):
        return self.group.id in REFIT_QUEUE.find_due_groups(self.state.database)

    @property
    def group(self):
        return groups.read_group(self.state, self.name)

    @property
    def snapshot(self):
        return get_current_snapshot(self.state, self.name)[1]

    @property
    def uncached_snapshot(self):
        """The snapshot that a replica with an empty model cache would load."""
        state = self.state
        new_state = AppState(state.settings, state.database, state.cipher, state.extractors, state.engine_notice)
        return get_current_snapshot(new_state, self.name)[1]


@pytest.fixture(scope="session")
def new_training_harness(context):
    return lambda **settings: TrainingHarness(context, **settings)
