"""`fit_group` publishes only consistent subsystems, and requests reuse what was fitted on them."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from earmark.recognition import loader
from earmark.recognition.shortlist import TwoStageRecognizer
from earmark.training import computations, fitting
from earmark_core.decision.calibration import Calibration
from earmark_core.decision.score_normalization import ScoreNormalizer
from earmark_core.decision.subsystems import plan_pseudo_impostors, train_subsystem

N_SPEAKERS = 5


@pytest.fixture(scope="module")
def harness(new_training_harness):
    harness = new_training_harness(classifiers=["vq"], parameters={"vq": {"codebook_size": 4}})
    harness.enroll_speakers(*range(N_SPEAKERS))
    harness.train_until_current()
    return harness


# Misaligned columns make calibration raise in the group of 4, and bias it silently in the group of 5.
@pytest.mark.parametrize("n_speakers", [4, 5])
def test_group_is_usable_after_pseudo_impostors_are_dropped(new_training_harness, monkeypatch, n_speakers):
    load_training_data = fitting.load_training_data

    def fail_pseudo_impostors_of_first_speaker(state, training_config, requests, **options):
        # As when that speaker is erased after their own features were loaded.
        erased_ids = requests[0].recording_ids
        requests = [request for request in requests if request.speed == 1 or request.recording_ids != erased_ids]
        return load_training_data(state, training_config, requests, **options)

    monkeypatch.setattr(fitting, "load_training_data", fail_pseudo_impostors_of_first_speaker)
    harness = new_training_harness()
    harness.enroll_speakers(*range(n_speakers))
    harness.train_until_current()

    assert harness.rank_speakers(2)[0] == "2"
    expected_sources = [source_index for source_index, _ in plan_pseudo_impostors(n_speakers) if source_index != 0]
    (subsystem,) = harness.snapshot.subsystems.values()
    assert (subsystem.trials.sources - len(subsystem.pseudo_impostors)).tolist() == expected_sources


def test_inconsistent_subsystem_is_not_returned_for_publication(harness, monkeypatch):
    def train_misaligned_subsystem(*arguments):
        subsystem = train_subsystem(*arguments)
        return replace(subsystem, pseudo_impostors=subsystem.pseudo_impostors[1:])

    monkeypatch.setattr(computations, "train_subsystem", train_misaligned_subsystem)
    snapshot = harness.snapshot
    with pytest.raises(ValueError, match=r"failed validation: trials\.scores has shape"):
        fitting.fit_group(snapshot.state, harness.group.id, snapshot.training_config, snapshot.ids)


def test_shortlist_requests_fit_neither_calibration_nor_score_normalizer(harness, monkeypatch):
    monkeypatch.setattr(loader, "LARGE_GROUP_SIZE", N_SPEAKERS - 1)
    _, recognizer = harness.uncached_snapshot.get_recognizer("vq")
    assert isinstance(recognizer, TwoStageRecognizer)
    utterance = harness.make_utterance(2)
    recognizer.decide_identity(utterance, 0.05)

    for fitted_class in (Calibration, ScoreNormalizer):
        monkeypatch.setattr(fitted_class, "fit", Mock(side_effect=AssertionError(f"{fitted_class} was fitted again")))
    # With pseudo-impostors, a match also runs the secondary verifier.
    assert recognizer.decide_identity(utterance, 0.5).decision == "match"
