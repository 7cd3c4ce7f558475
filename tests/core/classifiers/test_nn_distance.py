import numpy as np
import pytest
from scipy.spatial.distance import cdist

from earmark_core.classifiers.nn_distance import NnDistance


def compute_mean_distance(frames, reference_frames, rank=0):
    return np.sort(cdist(frames, reference_frames, "sqeuclidean"))[:, rank].mean()


def test_paper_score_matches_equation_17(rng):
    speakers = [rng.standard_normal((n_frames, 5), np.float32) for n_frames in (20, 600)]
    probe = rng.standard_normal((530, 5), np.float32)
    classifier = NnDistance(reverse_weight=1, self_weight=1, relative=False)
    expected = [
        compute_mean_distance(probe, target_frames)
        + compute_mean_distance(target_frames, probe)
        - compute_mean_distance(probe, probe, 1)
        - compute_mean_distance(target_frames, target_frames, 1)
        for target_frames in speakers
    ]
    scorer = classifier.build_preprocessed_scorer(classifier.fit_preprocessed(speakers, rng))
    assert -scorer(probe) == pytest.approx(expected, abs=1e-4)


def test_relative_score_is_positive_only_for_target(rng):
    def generate_utterance(speaker):
        return rng.standard_normal((200, 6), np.float32) + 3 * np.eye(6, dtype=np.float32)[speaker]

    classifier = NnDistance(max_frames=200)
    scorer = classifier.build_preprocessed_scorer(
        classifier.fit_preprocessed([generate_utterance(speaker) for speaker in range(5)], rng)
    )
    assert (scorer(generate_utterance(1)) > 0).tolist() == [False, True, False, False, False]
    assert (scorer(generate_utterance(5)) < 0).all()
