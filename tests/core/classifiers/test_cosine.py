import numpy as np
import pytest
from scipy.spatial.distance import cdist

from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.cosine import AdaptedCosine

EMBEDDING_SIZE = 24


def generate_embeddings(speaker_mean, count, rng, channel_std=0.0):
    """Generate embeddings around `speaker_mean`, with channel noise on the first two axes."""
    embeddings = speaker_mean + 0.2 * rng.normal(size=(count, EMBEDDING_SIZE))
    embeddings[:, :2] += channel_std * rng.normal(size=(count, 2))
    return list(embeddings.astype(np.float32)[:, None])


def generate_enrollments(speaker_means, rng, n_clips=3):
    return [
        EnrollmentFeatures(
            generate_embeddings(speaker_mean, n_clips, rng),
            [generate_embeddings(speaker_mean, 3, rng, 5) for _ in range(n_clips)],
        )
        for speaker_mean in speaker_means
    ]


def test_score_without_adaptation_is_cosine_similarity(rng):
    speaker_means, probe = rng.normal(size=(4, EMBEDDING_SIZE)), rng.normal(size=(1, EMBEDDING_SIZE))
    classifier = AdaptedCosine(centring=0, between=0)
    scorer = classifier.build_scorer(
        classifier.fit([EnrollmentFeatures([speaker_mean[None]], [[]]) for speaker_mean in speaker_means], rng)
    )
    np.testing.assert_allclose(scorer(probe), 1 - cdist(probe, speaker_means, "cosine")[0], atol=1e-6)


@pytest.mark.parametrize("n_clips", [1, 3])
def test_whitening_learns_channel_variability_from_augmented_clips(rng, n_clips):
    speaker_means = 0.5 * rng.normal(size=(30, EMBEDDING_SIZE)) + 1
    enrollments = generate_enrollments(speaker_means, rng, n_clips)

    def compute_error_rate(classifier):
        scorer = classifier.build_scorer(classifier.fit(enrollments, rng))
        trials = [
            (index, probe)
            for index, speaker_mean in enumerate(speaker_means)
            for probe in generate_embeddings(speaker_mean, 10, rng, 5)
        ]
        return np.mean([scorer(probe).argmax() != index for index, probe in trials])

    assert compute_error_rate(AdaptedCosine()) < 0.5 * compute_error_rate(AdaptedCosine(centring=0, ridge=1000))


def test_small_groups_are_centered_less(rng):
    speaker_means = 0.1 * rng.normal(size=(60, EMBEDDING_SIZE)) + 3
    small_group_norm, large_group_norm = (
        np.linalg.norm(
            AdaptedCosine().fit(generate_enrollments(speaker_means[:n], rng), rng).background_model["centre"]
        )
        for n in (2, 60)
    )
    assert small_group_norm < 0.5 * large_group_norm


def test_added_speaker_is_identified_in_speaker_subset(rng):
    classifier, speaker_means = AdaptedCosine(), rng.normal(size=(6, EMBEDDING_SIZE))
    *initial_enrollments, added_enrollment = generate_enrollments(speaker_means, rng)
    model = classifier.fit(initial_enrollments, rng)
    speaker_models = [model.speakers[3], classifier.fit_speaker(model.background_model, added_enrollment, rng)]
    scorer = classifier.build_scorer(Model(model.background_model, speaker_models))
    assert [scorer(generate_embeddings(speaker_means[index], 1, rng)[0]).argmax() for index in (3, 5)] == [0, 1]
    assert scorer(initial_enrollments[3].clips[0])[0] == pytest.approx(
        classifier.build_scorer(model)(initial_enrollments[3].clips[0])[3], abs=1e-6
    )


def test_identical_speakers_give_finite_scores(rng):
    classifier, clip = AdaptedCosine(centring=1, prior_speakers=0, ridge=0.01), np.ones((1, EMBEDDING_SIZE), np.float32)
    assert np.isfinite(classifier.build_scorer(classifier.fit([EnrollmentFeatures([clip], [[]])] * 2, rng))(clip)).all()


def test_template_without_copies_predicts_the_template_with_them(rng):
    channel = np.diag(np.linspace(0, 2, EMBEDDING_SIZE, dtype=np.float32))
    enrollments = [
        EnrollmentFeatures(clips, [[clip @ channel + 0.5] for clip in clips])
        for clips in (generate_embeddings(mean, 3, rng) for mean in rng.normal(size=(110, EMBEDDING_SIZE)))
    ]
    classifier = AdaptedCosine()
    background_model = classifier.fit(enrollments[10:], rng).background_model
    without_map = {name: background_model[name] for name in ("centre", "whitening")}

    def compute_error(model, enrollment):
        expected = classifier.fit_speaker(background_model, enrollment, rng)["template"]
        actual = classifier.fit_speaker(model, EnrollmentFeatures(enrollment.clips, [[]] * 3), rng)["template"]
        return 1 - actual @ expected

    predicted_error, unmapped_error = (
        np.mean([compute_error(model, enrollment) for enrollment in enrollments[:10]])
        for model in (background_model, without_map)
    )
    assert predicted_error < unmapped_error / 3  # the ridge halves the map's deviation, which leaves a quarter
