from dataclasses import replace
from datetime import timedelta

import pytest
from sqlalchemy import select

from earmark.base.clock import get_utc_now
from earmark.db.tables.training import SpeakerModel
from earmark.training import job
from earmark.training.features import StaleJobError
from earmark.training.fitting import fit_group
from earmark.training.publishing import ModelPublisher
from earmark.worker.tasks import JOB_QUEUES

TRAIN_QUEUE, _ = JOB_QUEUES


def test_training_lowers_the_cost_and_an_enrollment_updates_the_weights(http, new_group, voices):
    parameters = {"advqsi": {"codebook_size": 16, "general_size": 32}}
    group = new_group(http, classifiers=["advqsi:mfcc"], parameters=parameters)
    group.enroll_speaker("alto", *voices["alto"][:2])
    group.enroll_speaker("mezzo", *voices["mezzo"][:2], wait=True)
    weights_before = group.get("/speakers/alto")["subspace_weights"]["advqsi:mfcc"]
    costs = group.get("/report")["training"]["methods"]["advqsi:mfcc"]["cost"]
    assert costs[-1] < costs[0]
    assert max(abs(weight - 1) for weight in weights_before) > 0.01

    revision = group.enroll_speaker("baritone", *voices["baritone"][:2], wait=True)["revision"]
    assert group.get("/speakers/alto")["subspace_weights"]["advqsi:mfcc"] != pytest.approx(weights_before, abs=1e-3)
    result = group.identify_speaker(voices["baritone"][3], engine="advqsi")
    assert (result["revision"], result["candidates"][0]["speaker"]) == (revision, "baritone")


@pytest.fixture
def pending_fit(new_training_harness):
    """A group of two speakers, and a function that publishes a fit computed from its current state."""
    harness = new_training_harness()
    harness.enroll_speakers(0, 20)
    harness.train_until_current()
    initial_group, snapshot = harness.group, harness.snapshot
    fit_result = fit_group(harness.state, initial_group.id, snapshot.training_config, snapshot.ids)
    return harness, lambda: job._publish_models(
        ModelPublisher(harness.state, initial_group), initial_group.revision, fit_result, fit_result.speaker_models
    )


def test_a_stale_job_replaces_neither_a_newer_version_nor_newer_rows(pending_fit):
    harness, publish_models = pending_fit
    harness.update_group_row(revision=3, trained_revision=3)  # as after a step that added rows to the same version
    with pytest.raises(StaleJobError):
        publish_models()
    harness.update_group_row(revision=2, trained_revision=2, version_id=None)  # the same revision, on another version
    with pytest.raises(StaleJobError):
        publish_models()
    harness.enroll_speakers(40)
    harness.train_until_current()
    newer_snapshot = harness.snapshot
    with pytest.raises(StaleJobError):
        publish_models()
    assert harness.snapshot is newer_snapshot
    assert newer_snapshot.names == ["0", "20", "40"]


def test_a_speaker_erased_during_training_is_not_published_and_a_refit_is_scheduled(pending_fit):
    harness, publish_models = pending_fit
    erased_id = harness.snapshot.ids[0]
    harness.erase_speaker(0)
    harness.update_group_row(refit_due_at=None)
    publish_models()
    assert harness.rank_speakers(0) == ["20"]
    assert not harness.fetch_all(select(SpeakerModel).filter_by(speaker_id=erased_id))
    assert harness.group.refit_due_at
    harness.train_until_current()
    assert harness.group.refit_due_at is None


def test_a_fit_skips_a_concurrently_erased_speaker(pending_fit):
    harness, _ = pending_fit
    snapshot = harness.snapshot
    harness.erase_speaker(0)
    assert (
        list(fit_group(harness.state, harness.group.id, snapshot.training_config, snapshot.ids).speaker_models)
        == snapshot.ids[1:]
    )


def test_a_failing_job_is_retried_with_capped_backoff(new_training_harness):
    def raise_key_error(state, group_id):
        raise KeyError("ana")

    harness, delays = new_training_harness(), []
    harness.enroll_speakers(0)
    for _ in range(10):
        replace(TRAIN_QUEUE, job_function=raise_key_error).run_job(harness.state, harness.group.id)
        delays.append(harness.group.retry_at - get_utc_now())
    assert delays[:8] == sorted(delays[:8])
    assert timedelta(minutes=4) < delays[-1] <= timedelta(minutes=5)
    assert "KeyError" in harness.group.training_error
    assert harness.group.id not in TRAIN_QUEUE.find_due_groups(harness.state.database)
    harness.train_until_current()
    assert harness.group.attempts == 0
