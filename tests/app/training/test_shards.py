"""Work is done once: by one worker for each speaker, with one embedding for each clip and one fit for each burst."""

from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import psutil
import pytest
from sqlalchemy import select, update

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.base.clock import get_utc_now
from earmark.db.tables.speakers import Recording, Speaker
from earmark.db.tables.training import RefitJob
from earmark.enrollment.enroll import enroll_speaker
from earmark.recognition.comparison import get_default_subsystem_config
from earmark.schemas.speakers import EnrollQuery
from earmark.training import fitting, job, policy, shards, work_sharing
from earmark.training.clips import StoredRecording, extract_training_data
from earmark.training.features import get_training_recording_ids, read_recordings
from earmark.training.pool import TrainingPool
from earmark.worker.tasks import JOB_QUEUES

_, REFIT_QUEUE = JOB_QUEUES


@contextmanager
def scale_constants():
    with pytest.MonkeyPatch.context() as patch:
        for module in (policy, job):
            patch.setattr(module, "SAMPLE_SIZE", 3)
            patch.setattr(module, "LARGE_GROUP_SIZE", 3)
        patch.setattr(policy, "SMALL_GROUP_SIZE", 2)
        for module in (shards, work_sharing):
            patch.setattr(module, "SHARD_SIZE", 2)
        yield


@pytest.fixture
def harness(new_training_harness):
    """A group that counts as large, with three trained speakers."""
    with scale_constants():
        harness = new_training_harness()
        harness.enroll_speakers(0, 20, 40)
        harness.train_until_current()
        yield harness


def set_lease(harness, column, name, duration_s):
    with harness.state.database.write() as session:
        statement = update(Speaker).filter_by(group_id=harness.group.id, name=name)
        session.execute(statement.values({column: get_utc_now() + timedelta(seconds=duration_s)}))


def test_a_backlog_is_trained_around_a_lease_and_is_not_complete_before_it_expires(harness):
    harness.enroll_speakers(1, 2, 21, 22, 41)
    assert harness.snapshot.names == ["0", "20", "40"]
    set_lease(harness, "training_leased_until", "2", 60)  # as by a worker that was killed
    assert work_sharing._share_backlog(harness.state, harness.group.id)
    assert work_sharing._share_backlog(harness.state, harness.group.id)
    assert not work_sharing._share_backlog(harness.state, harness.group.id)
    harness.run_job()
    assert harness.group.trained_revision == 4
    assert set(harness.snapshot.names) == {"0", "20", "40", "1", "21", "22", "41"}

    set_lease(harness, "training_leased_until", "2", -1)
    harness.run_job()
    assert (harness.group.trained_revision, harness.group.stale_since) == (8, None)
    assert harness.rank_speakers(2)[0] == "2"
    assert sorted(harness.snapshot.names) == sorted(harness.uncached_snapshot.names)


def test_a_late_shard_does_not_replace_a_newer_model(harness):
    harness.enroll_speakers(1)
    late_group, version = harness.group, harness.snapshot.version
    (speaker_id,) = harness.fetch_all(select(Speaker.id).filter_by(group_id=late_group.id, name="1"))
    with harness.state.database.write() as session:
        session.get(Speaker, speaker_id).revision = session.merge(harness.group).increment_revision()
    harness.train_until_current()
    shards._fit_shard(harness.state, late_group, version, {speaker_id: late_group.revision}, {}, is_bulk=False)
    with harness.state.database.read() as session:
        revisions = dict(session.execute(shards.select_model_revisions(version)).all())
    assert revisions[speaker_id] == late_group.revision + 1


def test_a_refit_is_shared_and_is_not_activated_while_a_speaker_is_leased(harness, monkeypatch):
    monkeypatch.setattr("earmark.training.refit.SAMPLE_SIZE", 3)
    harness.enroll_speakers(1, 21, 41)
    harness.train_until_current()
    old_version_id = harness.group.version_id
    harness.configure_group(parameters={"builtin": {"ridge": 0.5}})
    harness.train_until_current()
    harness.run_job(REFIT_QUEUE)
    set_lease(harness, "refit_leased_until", "21", 60)
    assert work_sharing._share_refit(harness.state, harness.group.id)
    harness.run_job(REFIT_QUEUE)
    assert harness.group.version_id == old_version_id

    set_lease(harness, "refit_leased_until", "21", -1)
    harness.run_job(REFIT_QUEUE)
    assert harness.group.version_id != old_version_id
    assert harness.rank_speakers(21)[0] == "21"


def test_the_pool_fits_the_same_models_at_a_lower_priority_and_survives_a_killed_process(harness):
    state, snapshot = harness.state, harness.snapshot
    background_models = {"builtin": snapshot.subsystems["builtin"].model.background_model}

    def fit_template():
        speaker_models = fitting.fit_unsampled_speakers(
            state, snapshot.training_config, background_models, snapshot.ids[:1], {}, is_bulk=True
        )
        return speaker_models[snapshot.ids[0]]["builtin"]["template"]

    expected = snapshot.subsystems["builtin"].model.speakers[0]["template"]
    state.get_component(TrainingPool).terminate_processes()  # so that the first task starts exactly one process
    other_children = set(psutil.Process().children())  # includes the idle pool of the other database's state
    try:
        np.testing.assert_allclose(fit_template(), expected, atol=1e-5)
        new_children = set(psutil.Process().children()) - other_children
        (process,) = (child for child in new_children if "--multiprocessing-fork" in child.cmdline())
        assert process.nice() > psutil.Process().nice()
        process.kill()
        with pytest.raises(RuntimeError, match="terminated abruptly"):
            fit_template()
        np.testing.assert_allclose(fit_template(), expected, atol=1e-5)
    finally:
        state.get_component(TrainingPool).terminate_processes()


def test_training_reuses_the_embeddings_of_the_upload_checks(new_training_harness, voices, monkeypatch):
    harness = new_training_harness()
    state, config = harness.state, get_default_subsystem_config(harness.state)[1]
    embed, durations_s = type(config.extractor).__call__, []

    def record_and_embed(extractor, utterance):
        durations_s.append(utterance.seconds)
        return embed(extractor, utterance)

    monkeypatch.setattr(type(config.extractor), "__call__", record_and_embed)
    waveforms = [decode_audio(path.read_bytes()) for path in voices["alto"][:3]]
    enrolled = enroll_speaker(state, Principal(), harness.name, "ana", waveforms, EnrollQuery(single_speaker=True))
    assert len(durations_s) == 3

    (speaker_id,) = harness.fetch_all(select(Recording.speaker_id).filter_by(id=enrolled.recordings[0].id))
    recordings = read_recordings(state, get_training_recording_ids(state, speaker_id))
    (actual,) = extract_training_data(recordings, [config.feature_config], passphrase=False, with_probes=False)
    assert len(durations_s) == 3 + len(actual.enrollment.augmented_clips)
    audio_only = [StoredRecording(recording.audio, {}) for recording in recordings]
    (expected,) = extract_training_data(audio_only, [config.feature_config], passphrase=False, with_probes=False)
    np.testing.assert_allclose(actual.enrollment.clips, expected.enrollment.clips, atol=0.01)


def test_speakers_who_arrive_during_feature_extraction_share_the_fit(new_training_harness, monkeypatch):
    harness, speaker_numbers = new_training_harness(), [20, 40]

    def load_and_enroll(*arguments):
        fitting.load_sample_features(*arguments)
        if speaker_numbers:
            harness.enroll_speakers(speaker_numbers.pop(0))

    monkeypatch.setattr(job, "load_sample_features", load_and_enroll)
    harness.enroll_speakers(0)
    harness.run_job()
    assert harness.snapshot.names == ["0", "20", "40"]
    assert len(harness.snapshot.sampled_speaker_ids) == 3


def test_a_burst_is_extracted_in_small_batches_until_the_pool_applies(new_training_harness, monkeypatch):
    harness, speaker_numbers, loaded_counts = new_training_harness(), [1, 21], []

    def record_and_enroll(_state, _training_config, speaker_ids):
        loaded_counts.append(len(speaker_ids))
        if speaker_numbers:
            harness.enroll_speakers(speaker_numbers.pop(0))

    monkeypatch.setattr(job, "load_sample_features", record_and_enroll)
    monkeypatch.setattr(job, "MAX_INLINE_SPEAKERS", 1)
    monkeypatch.setattr(job, "is_bulk_fit", lambda speaker_count: speaker_count > 4)
    monkeypatch.setattr(job, "is_other_group_waiting", lambda *_: False)
    harness.enroll_speakers(0, 20, 40)
    plan = job._wait_for_burst_end(harness.state, job.plan_training(harness.state, harness.group.id))
    assert (loaded_counts, len(plan.speaker_ids)) == ([1, 2, 5], 5)


def test_a_burst_does_not_delay_the_training_of_another_group(new_training_harness, monkeypatch):
    harness, other_harness, speaker_numbers = new_training_harness(), new_training_harness(), [20, 40]
    monkeypatch.setattr(policy, "MAX_DEBOUNCE_DELAY", timedelta())
    monkeypatch.setattr(
        job, "load_sample_features", lambda *_: speaker_numbers and harness.enroll_speakers(speaker_numbers.pop(0))
    )
    harness.enroll_speakers(0)
    other_harness.enroll_speakers(0)
    harness.run_job()
    assert harness.snapshot.names == ["0", "20"]


def test_a_burst_that_waits_for_each_speaker_is_followed_by_one_refit(new_training_harness, monkeypatch):
    monkeypatch.setattr(policy, "MIN_COHORT_SIZE", 2)
    monkeypatch.setattr(policy, "REFIT_CHANGED_FRACTION", 2)
    monkeypatch.setattr(policy, "MAX_BURST_GAP", timedelta(minutes=1))
    harness = new_training_harness()
    harness.enroll_speakers(0, 20)
    harness.train_until_current()
    version_id = harness.group.version_id
    for speaker_number in (40, 1):
        harness.enroll_speakers(speaker_number)
        harness.train_until_current()
        assert (harness.group.version_id, harness.rank_speakers(speaker_number)[0]) == (version_id, str(speaker_number))
    (retry_at,) = harness.fetch_all(select(RefitJob.retry_at).filter_by(group_id=harness.group.id))
    assert retry_at > harness.group.changed_at + timedelta(seconds=4)
    harness.run_job(REFIT_QUEUE)
    harness.finish_refit()
    assert len(harness.snapshot.sampled_speaker_ids) == 4
    assert not harness.group.rebuilding
