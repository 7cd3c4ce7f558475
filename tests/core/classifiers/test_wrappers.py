from dataclasses import dataclass, replace

import numpy as np
import pytest

from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.classifiers.vq import Vq
from earmark_core.classifiers.wrappers import AffineMappedClassifier, CohortNormalizedClassifier

VQ = Vq(codebook_size=2)
WRAPPED_CLASSIFIERS = [
    AffineMappedClassifier(inner=VQ),
    AffineMappedClassifier(inner=VQ, target="enrolment"),
    CohortNormalizedClassifier(inner=VQ, cohort_size=2, pool_size=4),
    CohortNormalizedClassifier(inner=AffineMappedClassifier(inner=VQ)),
    AffineMappedClassifier(inner=CohortNormalizedClassifier(inner=VQ)),
]


def generate_utterance(speaker_mean, rng, n_frames=60):
    return (speaker_mean + 0.3 * rng.normal(size=(n_frames, len(speaker_mean)))).astype(np.float32)


def generate_enrollments(speaker_means, rng, apply_channel=None):
    """Generate enrollments whose augmented clips are shorter than the clips and share no frames with them."""
    return [
        EnrollmentFeatures(
            [generate_utterance(speaker_mean, rng) for _ in range(2)],
            [[apply_channel(generate_utterance(speaker_mean, rng, 45))] if apply_channel else [] for _ in range(2)],
        )
        for speaker_mean in speaker_means
    ]


def count_correct(classifier, enrollments, probes, rng):
    score = classifier.build_scorer(classifier.fit(enrollments, rng))
    return sum(score(probe).argmax() == speaker for speaker, probe in enumerate(probes))


@pytest.mark.parametrize("classifier", WRAPPED_CLASSIFIERS)
@pytest.mark.parametrize("apply_channel", [None, lambda frames: frames + 1])
def test_added_speaker_is_identified_and_subset_scores_match(classifier, apply_channel, rng):
    speaker_means = 4 * np.eye(6)
    *initial_enrollments, added_enrollment = generate_enrollments(speaker_means, rng, apply_channel)
    model = classifier.fit(initial_enrollments, rng)
    speaker_models = [*model.speakers, classifier.fit_speaker(model.background_model, added_enrollment, rng)]
    probe = generate_utterance(speaker_means[5], rng)
    scores = classifier.build_scorer(replace(model, speakers=speaker_models))(probe)
    assert scores.argmax() == 5
    for subset in ([3], [5, 0, 2]):
        actual = classifier.build_scorer(replace(model, speakers=[speaker_models[i] for i in subset]))(probe)
        np.testing.assert_allclose(actual, scores[subset], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("classifier", WRAPPED_CLASSIFIERS)
def test_two_speakers_with_constant_frames_get_finite_scores(classifier, rng):
    clip = np.ones((20, 1), np.float32)
    model = classifier.fit([EnrollmentFeatures([clip], [[clip]])] * 2, rng)
    assert np.isfinite(classifier.build_scorer(model)(2 * clip)).all()


def test_enrollment_mapping_inverts_fixed_channel_and_preserves_clean_probes(rng):
    def apply_channel(frames):
        return 0.5 * frames + 5

    speaker_means = rng.normal(size=(20, 6))
    enrollments = generate_enrollments(speaker_means, rng, apply_channel)
    clean_probes = [generate_utterance(speaker_mean, rng) for speaker_mean in speaker_means]
    mapped = AffineMappedClassifier(inner=VQ, target="enrolment")
    degraded_probes = [apply_channel(probe) for probe in clean_probes]
    assert count_correct(VQ, enrollments, degraded_probes, rng) < 5
    assert (
        count_correct(mapped, enrollments, degraded_probes, rng)
        == count_correct(mapped, enrollments, clean_probes, rng)
        == 20
    )


def test_common_mapping_attenuates_channel_variability(rng):
    def apply_channel(frames):
        return frames + np.float32(rng.normal())

    speaker_means = 0.3 * rng.normal(size=(40, 12)) + rng.normal(size=(40, 1))
    enrollments = generate_enrollments(speaker_means, rng, apply_channel)
    probes = [apply_channel(generate_utterance(speaker_mean, rng)) for speaker_mean in speaker_means]
    assert (
        count_correct(AffineMappedClassifier(inner=VQ), enrollments, probes, rng)
        >= count_correct(VQ, enrollments, probes, rng) + 8
    )


def test_cohort_consists_of_nearest_other_speakers(rng):
    enrollments = generate_enrollments(np.array([[0.0], [2], [5], [20]]), rng)
    normalized, probe = CohortNormalizedClassifier(inner=VQ, cohort_size=2), generate_utterance(np.array([1.0]), rng)
    raw_scores = VQ.build_scorer(VQ.fit(enrollments, rng))(probe)
    expected = raw_scores - raw_scores[[[1, 2], [0, 2], [0, 1], [1, 2]]].mean(axis=1)
    np.testing.assert_allclose(normalized.build_scorer(normalized.fit(enrollments, rng))(probe), expected, rtol=1e-4)


def test_wrappers_forward_inner_classifier_requirements():
    @dataclass(frozen=True, kw_only=True)
    class ConstrainedVq(Vq):
        features = {"deltas": 1}  # noqa: RUF012
        max_speakers = 9
        needs_passphrase = True

    wrapped = CohortNormalizedClassifier(inner=AffineMappedClassifier(inner=ConstrainedVq()))
    assert (wrapped.features, wrapped.max_speakers, wrapped.needs_passphrase) == ({"deltas": 1}, 9, True)
