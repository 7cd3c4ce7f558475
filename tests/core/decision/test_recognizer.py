from dataclasses import dataclass, replace

import numpy as np
import pytest

from earmark_core.classifiers.cosine import AdaptedCosine
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.rule import CalibratedScores
from earmark_core.decision.subsystems import PseudoImpostor, SubsystemConfig, train_subsystem
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance

N_PSEUDO_IMPOSTORS = 2
N_SPEAKERS = 3
TARGET_INDEX = 1
RAW_SCORES = np.array([[9.0, 9.0, 0.25, 0.75, 0.5]])  # the pseudo-impostors have the highest scores


@dataclass(frozen=True, eq=False)
class ConstantExtractor:
    embedding: np.ndarray

    def __call__(self, utterance):
        return self.embedding[None]


def make_utterance(n_vad_frames=300):
    return Utterance(np.zeros(n_vad_frames * VAD_FRAME_SAMPLES, np.float32), np.ones(n_vad_frames, bool), 25.0)


@pytest.fixture(scope="module")
def recognizer(synthetic_speakers):
    """A recognizer whose extractor maps every utterance to the speaker at `TARGET_INDEX`."""
    means, training_data = synthetic_speakers
    config = SubsystemConfig(ConstantExtractor(means[TARGET_INDEX]), AdaptedCosine(), is_network=True)
    pseudo_impostors = [PseudoImpostor(0, speaker) for speaker in training_data[-N_PSEUDO_IMPOSTORS:]]
    return Recognizer([train_subsystem(config, training_data[:N_SPEAKERS], pseudo_impostors)], np.ones(1))


def test_score_stage_has_one_row_per_subsystem_with_pseudo_impostors_first(recognizer):
    raw_scores = replace(recognizer, subsystems=recognizer.subsystems * 2).score_utterance(make_utterance())
    assert raw_scores.shape == (2, N_PSEUDO_IMPOSTORS + N_SPEAKERS)
    assert raw_scores.argmax(axis=1).tolist() == [N_PSEUDO_IMPOSTORS + TARGET_INDEX] * 2


def test_normalize_stage_ranks_speakers_by_weighted_sum_and_omits_pseudo_impostors(recognizer):
    fused_recognizer = Recognizer(recognizer.subsystems * 2, np.array([0.75, 0.25]))
    candidates = fused_recognizer.normalize_scores(np.r_[RAW_SCORES, [[0, 0, 1, 0, 0]]])
    std = np.sqrt(recognizer.subsystems[0].score_normalizer.prior_variance)
    assert candidates.speaker_indices.tolist() == [1, 0, 2]
    assert candidates.normalized_scores * std == pytest.approx([0.5625, 0.4375, 0.375])
    assert candidates.subsystem_scores.tolist() == [[0.75, 0.25, 0.5], [0, 1, 0]]
    assert (candidates.gallery_size, candidates.is_claim) == (N_SPEAKERS, False)


def test_normalize_stage_uses_gallery_size_except_for_a_claim(recognizer):
    shortlist_recognizer = replace(recognizer, gallery_size=500)
    assert shortlist_recognizer.normalize_scores(RAW_SCORES).gallery_size == 500
    candidates = shortlist_recognizer.normalize_scores(RAW_SCORES, claimed_index=0)
    assert (candidates.speaker_indices.tolist(), candidates.gallery_size, candidates.is_claim) == ([0], 1, True)


def test_normalize_stage_orders_by_the_ranking_function(recognizer):
    default_candidates = recognizer.normalize_scores(RAW_SCORES)
    candidates = replace(recognizer, ranking=lambda scores: (-scores[0], True)).normalize_scores(RAW_SCORES)
    assert candidates.scores.tolist() == [-0.25, -0.5, -0.75]
    assert candidates.normalized_scores.tolist() == default_candidates.normalized_scores[::-1].tolist()
    assert candidates.fusion_abstains


def test_calibrate_stage_tests_the_top_candidate_against_the_whole_gallery(recognizer):
    tail = recognizer.calibration.impostor_tail
    normalized_scores = tail.mean + tail.std * np.array([3.0, 1.0, 0.0])
    candidates = replace(recognizer.normalize_scores(RAW_SCORES), normalized_scores=normalized_scores)
    small_gallery = recognizer.calibrate_scores(candidates, 3.0, 25.0)
    large_gallery = recognizer.calibrate_scores(replace(candidates, gallery_size=500), 3.0, 25.0)
    assert small_gallery.p_value == recognizer.calibration.compute_p_value(normalized_scores[0], 3.0, 25.0, N_SPEAKERS)
    assert small_gallery.p_value < large_gallery.p_value
    assert large_gallery.posteriors.sum() < small_gallery.posteriors.sum() < 1
    assert (np.diff(small_gallery.posteriors) < 0).all()


@pytest.mark.parametrize(
    ("p_value", "n_vad_frames", "expected"), [(0.01, 300, "match"), (0.1, 300, "inconclusive"), (0.1, 3000, "unknown")]
)
def test_decide_stage_applies_the_rule_to_the_calibrated_scores(recognizer, p_value, n_vad_frames, expected):
    calibrated_scores = CalibratedScores(p_value, np.array([0.9, 0.05, 0.0]))
    candidates = recognizer.normalize_scores(RAW_SCORES)
    result = recognizer.decide_match(make_utterance(n_vad_frames), candidates, calibrated_scores, 0.05)
    assert (result.decision, result.candidates.tolist()) == (expected, [1, 2, 0])
    assert result.probabilities.tolist() == [0.9, 0.05, 0.0]


def test_decide_stage_zeroes_the_probabilities_of_a_wrong_phrase(recognizer, synthetic_speakers):
    means, _ = synthetic_speakers
    (subsystem,) = recognizer.subsystems
    config = replace(subsystem.config, extractor=ConstantExtractor(-means[TARGET_INDEX]))
    phrase_recognizer = replace(recognizer, phrase_verifier=replace(subsystem, config=config))
    calibrated_scores = CalibratedScores(0.01, np.array([0.9, 0.05, 0.0]))
    candidates = recognizer.normalize_scores(RAW_SCORES)
    result = phrase_recognizer.decide_match(make_utterance(), candidates, calibrated_scores, 0.05)
    assert (result.decision, result.reason, result.probabilities.tolist()) == ("unknown", "wrong_phrase", [0, 0, 0])


def test_shared_calibration_replaces_the_fit(recognizer):
    assert replace(recognizer, shared_calibration=recognizer.calibration).calibration is recognizer.calibration


@pytest.mark.parametrize(
    ("n_vad_frames", "secondary_index", "is_match"), [(100, 0, True), (100, 1, False), (300, 1, True)]
)
def test_short_utterance_needs_the_secondary_verifier(synthetic_speakers, n_vad_frames, secondary_index, is_match):
    means, training_data = synthetic_speakers

    def train_recognizer(speaker_index, *, is_network, secondary_verifier=None):
        config = SubsystemConfig(ConstantExtractor(means[speaker_index]), AdaptedCosine(), is_network)
        subsystem = train_subsystem(config, training_data, [])
        return Recognizer([subsystem], np.ones(1), secondary_verifier=secondary_verifier)

    secondary_verifier = train_recognizer(secondary_index, is_network=True)
    recognizer = train_recognizer(0, is_network=False, secondary_verifier=secondary_verifier)
    assert (recognizer.decide_identity(make_utterance(n_vad_frames), 0.05).decision == "match") == is_match


@pytest.mark.parametrize("n_candidates", [1, 1000])
@pytest.mark.parametrize("p_value", [0.5, 0.01, 1e-6])
def test_score_threshold_inverts_the_p_value(recognizer, p_value, n_candidates):
    threshold = recognizer.calibration.compute_score_threshold(p_value, 2.0, 15.0, n_candidates)
    assert recognizer.calibration.compute_p_value(threshold, 2.0, 15.0, n_candidates) == pytest.approx(p_value)
