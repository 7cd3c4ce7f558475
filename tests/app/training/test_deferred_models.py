"""A large group fits the speaker models of its default classifiers only once a request needs them."""

import numpy as np
import pytest
from sqlalchemy import select

from earmark.base.errors import ApiError
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import SpeakerModel
from earmark.enrollment.speakers import describe_speaker
from earmark.recognition import loader
from earmark.schemas.groups import GroupSettings
from earmark.training import deferred_models, fitting, job, policy, refit, shards
from earmark.training.deferred_models import fit_deferred_models

SAMPLED_NAMES = {"0", "20", "40"}


@pytest.fixture
def harness(new_training_harness, monkeypatch):
    """A group that counts as large, with three sampled speakers and the unsampled speakers 1 and 21."""
    for module in (policy, job, refit):
        monkeypatch.setattr(module, "SAMPLE_SIZE", 3)
    for module in (policy, job, loader):
        monkeypatch.setattr(module, "LARGE_GROUP_SIZE", 3)
    monkeypatch.setattr(policy, "SMALL_GROUP_SIZE", 2)
    monkeypatch.setattr(job, "get_burst_timeout_s", lambda _: 0)
    monkeypatch.setattr(fitting, "plan_pseudo_impostors", lambda _: [(0, 0.87), (1, 1.15), (2, 0.87)])
    monkeypatch.setattr(shards, "MAX_INLINE_SPEAKERS", 10)
    parameters = {"advqsi": {"codebook_size": 4, "general_size": 4, "n_channels": 0, "max_steps": 2}}
    harness = new_training_harness(classifiers=GroupSettings().classifiers, parameters=parameters)
    harness.enroll_speakers(0, 20, 40, 1, 21)
    harness.train_until_current()
    assert get_names_with_advqsi(harness) == SAMPLED_NAMES
    assert not harness.is_refitting
    return harness


def get_names_with_advqsi(harness):
    statement = select(Speaker.name).join(SpeakerModel).filter_by(version_id=harness.group.version_id)
    return set(harness.fetch_all(statement.where(SpeakerModel.method == "advqsi:lar")))


def verify_speaker(harness, speaker_number):
    snapshot = harness.uncached_snapshot
    claimed_index = snapshot.speaker_indices[str(speaker_number)]
    result = snapshot.get_recognizer("advqsi")[1].decide_identity(harness.make_utterance(1), 0.05, claimed_index)
    return result.scores[list(result.candidates).index(claimed_index)]


def test_a_request_fits_the_missing_models_and_ends_the_deferral(harness, monkeypatch):
    monkeypatch.setattr("earmark.recognition.shortlist.COHORT_SIZE", 3)
    assert harness.rank_speakers(1)[0] == "1"
    assert get_names_with_advqsi(harness) == SAMPLED_NAMES

    on_demand_score = verify_speaker(harness, 1)
    assert get_names_with_advqsi(harness) == SAMPLED_NAMES | {"1"}
    harness.finish_refit()
    assert get_names_with_advqsi(harness) == SAMPLED_NAMES | {"1", "21"}
    assert not harness.snapshot.version.has_deferred_models

    harness.erase_speaker(1)
    harness.enroll_speakers(1)
    harness.train_until_current()
    assert "1" in get_names_with_advqsi(harness)
    np.testing.assert_allclose(verify_speaker(harness, 1), on_demand_score, atol=1e-4)


def test_an_erasure_stores_no_deferred_model_and_a_shrunk_group_fits_the_rest(harness, monkeypatch):
    def fit_and_erase(*arguments, **options):
        speaker_models = fitting.fit_unsampled_speakers(*arguments, **options)
        harness.erase_speaker(21)
        return speaker_models

    monkeypatch.setattr("earmark.recognition.shortlist.COHORT_SIZE", 3)
    snapshot = harness.snapshot
    with monkeypatch.context() as patch:
        patch.setattr(deferred_models, "fit_unsampled_speakers", fit_and_erase)
        assert not fit_deferred_models(
            harness.state, snapshot.version.id, [snapshot.ids[snapshot.speaker_indices["21"]]]
        )
    with pytest.raises(ApiError, match="models changed"):  # a call that began before the erasure
        snapshot.get_recognizer("advqsi")[1].decide_identity(
            harness.make_utterance(1), 0.05, snapshot.speaker_indices["21"]
        )
    assert not harness.is_refitting
    harness.enroll_speakers(41)
    harness.train_until_current()
    assert describe_speaker(harness.state, harness.name, "41").subspace_weights.keys() == {"advqsi:mfcc", "advqsi:lar"}
    assert not harness.is_refitting

    harness.erase_speaker(41)
    harness.erase_speaker(0)
    assert harness.snapshot.gallery.subsystems.keys() == {"builtin"}
    assert harness.rank_speakers(1)[0] == "1"
    harness.train_until_current()
    assert get_names_with_advqsi(harness) == {"20", "40", "1"}
    assert "advqsi:lar" in harness.snapshot.gallery.subsystems
