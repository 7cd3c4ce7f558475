"""The tests share one group, and leave it large and trained."""

import secrets
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import delete, select, update

from earmark.access.keys import load_or_create_admin_key
from earmark.api.application import create_app
from earmark.audio.storage import encode_flac
from earmark.audio.waveform import Waveform
from earmark.base.clock import get_utc_now
from earmark.base.settings import Settings
from earmark.db.tables.speakers import Recording
from earmark.db.tables.training import ErasureLogEntry, ModelVersion, SpeakerModel
from earmark.recognition import gallery, loader, shortlist
from earmark.training import features, job, policy, refit, shards, work_sharing
from earmark.training.publishing import read_speaker_models
from earmark.worker.tasks import JOB_QUEUES, Role
from earmark_core.decision import score_normalization
from earmark_core.decision.recognizer import Recognizer
from earmark_core.fusion.fusion import Fusion

TRAIN_QUEUE, REFIT_QUEUE = JOB_QUEUES
# The benchmarks use the full-size values.
SCALED_CONSTANTS = {
    "SMALL_GROUP_SIZE": 10,
    "SAMPLE_SIZE": 20,
    "COHORT_SIZE": 20,
    "LARGE_GROUP_SIZE": 30,
    "SHORTLIST_SIZE": 5,
    "SHARD_SIZE": 6,
}
CONSTANTS_BY_MODULE = {
    policy: ("SMALL_GROUP_SIZE", "SAMPLE_SIZE", "LARGE_GROUP_SIZE"),
    job: ("SAMPLE_SIZE", "LARGE_GROUP_SIZE"),
    shards: ("SHARD_SIZE",),
    work_sharing: ("SHARD_SIZE",),
    refit: ("SAMPLE_SIZE",),
    loader: ("LARGE_GROUP_SIZE",),
    shortlist: ("COHORT_SIZE", "SHORTLIST_SIZE"),
    score_normalization: ("COHORT_SIZE",),
}
N_SPEAKERS = 40


@pytest.fixture(scope="module", autouse=True)
def scaled_constants():
    assert set().union(*CONSTANTS_BY_MODULE.values()) == SCALED_CONSTANTS.keys()
    with pytest.MonkeyPatch.context() as patch:
        for module, names in CONSTANTS_BY_MODULE.items():
            for name in names:
                patch.setattr(module, name, SCALED_CONSTANTS[name])  # raises AttributeError for an unknown name
        yield


@pytest.fixture(scope="module")
def harness(new_training_harness):
    harness = new_training_harness(classifiers=["vq"], parameters={"vq": {"codebook_size": 4}})
    harness.enroll_speakers(*range(N_SPEAKERS))
    published_counts = []
    while harness.group.trained_revision < N_SPEAKERS:
        harness.run_job()
        published_counts.append(len(harness.snapshot.ids))
    assert published_counts == [30, 36, N_SPEAKERS]  # a backlog is published incrementally
    return harness


def get_unsampled_speaker_numbers(harness):
    snapshot = harness.snapshot
    return [
        int(name) for speaker_id, name in snapshot.speakers.items() if speaker_id not in snapshot.sampled_speaker_ids
    ]


def score_speakers(snapshot, utterance):
    return dict(zip(snapshot.names, snapshot.subsystems["builtin"].score_all_speakers(utterance).tolist(), strict=True))


def test_an_enrollment_writes_one_speaker_and_a_replica_reads_only_that(harness):
    before = harness.snapshot
    harness.enroll_speakers(100)
    harness.train_until_current()
    after = harness.snapshot
    written_ids = harness.fetch_all(
        select(SpeakerModel.speaker_id).filter_by(revision=harness.group.revision, version_id=before.version.id)
    )
    assert set(written_ids) == {after.ids[after.speaker_indices["100"]]}
    assert after.subsystems["builtin"].model.speakers[0] is before.subsystems["builtin"].model.speakers[0]
    assert harness.rank_speakers(100)[0] == "100"
    assert "100" not in before.names
    assert not harness.is_refitting


@pytest.mark.parametrize("is_log_complete", [True, False])
def test_a_replica_drops_erased_speakers_immediately(harness, is_log_complete):
    before, (first, *_, last) = harness.snapshot, get_unsampled_speaker_numbers(harness)
    harness.erase_speaker(first)
    harness.erase_speaker(last)
    if not is_log_complete:
        with harness.state.database.write() as session:
            session.execute(delete(ErasureLogEntry).filter_by(revision=harness.group.revision - 1))
    after = harness.snapshot
    assert set(before.names) - set(after.names) == {str(first), str(last)}
    assert score_speakers(after, harness.make_utterance(7)) == pytest.approx(
        score_speakers(harness.uncached_snapshot, harness.make_utterance(7)), abs=1e-5
    )
    retained_model = after.subsystems["builtin"].model.speakers[after.speaker_indices["0"]]
    previous_model = before.subsystems["builtin"].model.speakers[before.speaker_indices["0"]]
    assert (retained_model is previous_model) == is_log_complete
    harness.enroll_speakers(first, last)
    harness.train_until_current()
    assert harness.rank_speakers(first)[0] == str(first)
    assert harness.group.refit_due_at is None


def test_a_chunked_gallery_scores_as_one_matrix_product(harness, rng):
    subsystem, utterance = harness.snapshot.shared_subsystems["builtin"], harness.make_utterance(0)
    current_gallery, templates, n_created = gallery.Gallery({"builtin": subsystem}), {}, 0
    identity_scorer = subsystem.config.classifier.build_scorer(
        replace(subsystem.model, speakers=[{"template": row} for row in np.eye(192)])
    )
    probe_embedding = identity_scorer(utterance.get_features(subsystem.config.extractor))
    for n_erased, n_new in [(0, 2 * gallery.SPEAKERS_PER_CHUNK + 2), (3, 0), (1, 5), (gallery.SPEAKERS_PER_CHUNK, 1)]:
        erased_ids = rng.choice(list(templates), n_erased, replace=False).tolist()
        templates = {speaker_id: templates[speaker_id] for speaker_id in templates.keys() - set(erased_ids)}
        updated_ids = [*list(templates)[:1], *range(n_created, n_created := n_created + n_new)]
        templates |= zip(
            updated_ids, rng.standard_normal((len(updated_ids), len(probe_embedding)), np.float32), strict=True
        )
        updated_models = [
            (speaker_id, str(speaker_id), "builtin", {"template": templates[speaker_id]}) for speaker_id in updated_ids
        ]
        current_gallery = current_gallery.apply_changes(erased_ids, updated_models)
        assert sorted(current_gallery.ids) == sorted(templates)
        names = [current_gallery.speakers[speaker_id] for speaker_id in current_gallery.ids]
        assert [current_gallery.speaker_indices[name] for name in names] == list(range(len(templates)))
        expected = np.array([templates[speaker_id] for speaker_id in current_gallery.ids]) @ probe_embedding
        actual = current_gallery.subsystems["builtin"].score_all_speakers(utterance)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_shortlist_gives_the_same_scores_as_the_full_gallery(harness):
    snapshot, speaker_number = harness.snapshot, get_unsampled_speaker_numbers(harness)[5]
    assert not snapshot.subsystems["vq:mfcc"].model.speakers
    ids = list(dict.fromkeys([*snapshot.sampled_speaker_ids, *snapshot.ids]))
    with harness.state.database.read() as session:
        speaker_models = read_speaker_models(harness.state, session, snapshot.version.id, ids, ["vq:mfcc"])
    vq_models = [speaker_models[speaker_id]["vq:mfcc"] for speaker_id in ids]
    full_subsystem = gallery.replace_speaker_models(snapshot.shared_subsystems["vq:mfcc"], vq_models)
    full_recognizer = Recognizer([full_subsystem], np.ones(1))
    utterance = harness.make_utterance(speaker_number)
    target_index = snapshot.speaker_indices[str(speaker_number)]
    _, two_stage_recognizer = snapshot.get_recognizer("vq")

    for claimed_index, full_claimed_index in [(None, None), (target_index, ids.index(snapshot.ids[target_index]))]:
        actual = two_stage_recognizer.decide_identity(utterance, 0.05, claimed_index)
        expected = full_recognizer.decide_identity(utterance, 0.05, full_claimed_index)
        expected_scores = {
            ids[column]: score for column, score in zip(expected.candidates, expected.scores, strict=True)
        }
        assert target_index in actual.candidates
        assert len(actual.candidates) <= SCALED_CONSTANTS["COHORT_SIZE"] + SCALED_CONSTANTS["SHORTLIST_SIZE"]
        assert actual.scores == pytest.approx(
            [expected_scores[snapshot.ids[index]] for index in actual.candidates], abs=1e-3
        )
        assert actual.min_supported_rate == expected.min_supported_rate
    fused_recognizer, _ = snapshot.get_fused_recognizer(["builtin", "vq"], Fusion())
    assert fused_recognizer.decide_identity(utterance, 0.05).candidates[0] == target_index


def test_an_erasure_during_a_shortlist_request_gives_a_retryable_error(harness, monkeypatch, problem):
    """The API runs in this process, where the scaled constants apply, and without its background tasks."""
    state, speaker_number = harness.state, get_unsampled_speaker_numbers(harness)[2]
    api_key = secrets.token_urlsafe()
    admin_key, _ = load_or_create_admin_key(Settings(api_key=api_key), state.database)
    client = TestClient(create_app(state, admin_key, Role.API), headers={"Authorization": f"Bearer {api_key}"})
    files = {"audio": encode_flac(Waveform(harness.make_utterance(speaker_number).samples, 8000))}
    url = f"/v1/groups/{harness.name}/identify?engine=vq"
    select_shortlist = shortlist.SpeakerModelStore.select_shortlist

    def select_and_erase(model_store, *arguments):
        speaker_indices = select_shortlist(model_store, *arguments)
        harness.erase_speaker(speaker_number)
        return speaker_indices

    with monkeypatch.context() as patch:
        patch.setattr(shortlist.SpeakerModelStore, "select_shortlist", select_and_erase)
        assert problem(client.post(url, files=files)) == (503, "models_changed")
    candidates = client.post(url, files=files).raise_for_status().json()["candidates"]
    assert candidates
    assert str(speaker_number) not in [candidate["speaker"] for candidate in candidates]
    harness.enroll_speakers(speaker_number)
    harness.train_until_current()


def test_a_refit_removes_an_erased_speaker_while_the_group_serves_and_changes(harness):
    before = harness.snapshot
    harness.erase_speaker(before.speakers[before.sampled_speaker_ids[1]])
    harness.train_until_current()
    assert harness.group.refit_due_at > get_utc_now()
    assert not harness.is_refitting
    harness.update_group_row(refit_due_at=get_utc_now())
    TRAIN_QUEUE.find_due_groups(harness.state.database)
    harness.train_until_current()
    harness.run_job(REFIT_QUEUE)

    harness.enroll_speakers(101)
    harness.erase_speaker(erased_number := get_unsampled_speaker_numbers(harness)[-1])
    harness.train_until_current()
    assert (harness.snapshot.version.id, harness.rank_speakers(101)[0]) == (before.version.id, "101")
    names = sorted(harness.snapshot.names)
    harness.finish_refit()

    after = harness.snapshot
    assert (sorted(after.names), harness.rank_speakers(101)[0]) == (names, "101")
    assert str(erased_number) not in names
    assert len(after.sampled_speaker_ids) == SCALED_CONSTANTS["SAMPLE_SIZE"]
    assert set(before.sampled_speaker_ids) - set(after.sampled_speaker_ids) == {before.sampled_speaker_ids[1]}
    assert harness.group.refit_due_at is None
    assert harness.fetch_all(select(ModelVersion.id).filter_by(group_id=harness.group.id)) == [after.version.id]


def test_a_refit_decodes_only_the_sampled_recordings(harness):
    """Unsampled recordings are made unreadable, so the refit must reuse their stored embeddings and models."""
    before, speaker_number = harness.snapshot, get_unsampled_speaker_numbers(harness)[0]
    with harness.state.database.write() as session:
        unsampled_ids = [speaker_id for speaker_id in before.ids if speaker_id not in before.sampled_speaker_ids]
        session.execute(update(Recording).where(Recording.speaker_id.in_(unsampled_ids)).values(audio=b""))
    harness.state.get_component(features.FeatureCache).evict_all()
    utterance = harness.make_utterance(speaker_number)
    vq_scores = before.get_recognizer("vq")[1].decide_identity(utterance, 0.05).scores

    harness.configure_group(parameters={"vq": {"codebook_size": 4}, "builtin": {"ridge": 0.1}})
    harness.train_until_current()
    harness.finish_refit()
    after = harness.snapshot
    assert score_speakers(after, utterance) != pytest.approx(score_speakers(before, utterance), abs=0.01)
    assert harness.rank_speakers(speaker_number)[0] == str(speaker_number)
    refitted_vq_scores = after.get_recognizer("vq")[1].decide_identity(utterance, 0.05).scores
    assert refitted_vq_scores[0] == pytest.approx(vq_scores[0])
