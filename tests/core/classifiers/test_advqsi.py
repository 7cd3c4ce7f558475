from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist

from earmark_core.classifiers.advqsi import Advqsi
from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.eigenchannels import build_channel_compensator, fit_eigenchannels
from earmark_core.classifiers.feature_space import build_projector, fit_feature_space
from earmark_core.classifiers.segmentation import assign_subspaces, fit_segmentation
from earmark_core.classifiers.subspace_weights import DiscriminativeObjective, scale_hyperparameters, train_weights
from tests.harness.experiments import CHANNELS, Experiment

DEFAULT_CLASSIFIER = Advqsi(codebook_size=16, general_size=32)
PAPER_CLASSIFIER = replace(Advqsi(**{k: v for k, v in Advqsi.paper.items() if k != "features"}), codebook_size=16)


def generate_enrollments(rng, n_speakers, scale=1.0):
    """Generate speakers as perturbations of four shared phone means, with noisy augmented clips."""
    phone_means = 3 * rng.normal(size=(4, 6))

    def generate_enrollment(means):
        clips = [(means[rng.integers(4, size=80)] + rng.normal(size=(80, 6))) for _ in range(3)]
        augmentations = [[np.float32(scale * (clip + 0.3 * rng.normal(size=clip.shape)))] for clip in clips]
        return EnrollmentFeatures([np.float32(scale * clip) for clip in clips], augmentations)

    return [generate_enrollment(phone_means + rng.normal(size=(4, 6))) for _ in range(n_speakers)]


def generate_objective(rng):
    counts = rng.integers(1, 30, size=(6, 2, 4))
    totals = np.stack([counts, counts * rng.normal(size=counts.shape)])
    return DiscriminativeObjective(totals, totals[:, :3].sum(axis=1), rng.normal(size=(6, 1)), np.arange(6) % 3)


def test_cost_matches_equation_5_2(rng):
    counts, means, weights = rng.integers(1, 9, (3, 3, 4)), rng.normal(size=(3, 3, 4)), rng.uniform(0.5, 2, (3, 4))
    zero_offset_totals = np.stack([np.ones((3, 4)), np.zeros((3, 4))])
    objective = DiscriminativeObjective(
        np.stack([counts, counts * means]), zero_offset_totals, np.empty((3, 0)), np.arange(3)
    )

    def compute_d_dis(k1, k2):
        return weights[k2] @ np.diag(counts[k1, k2]) @ means[k1, k2] / (weights[k2] @ counts[k1, k2])

    margins = np.array(
        [compute_d_dis(k1, k1) - compute_d_dis(k1, k2) for k1 in range(3) for k2 in range(3) if k1 != k2]
    )
    cost, _, mean_margin = objective.compute_cost(weights, 0.3)
    assert (cost, mean_margin) == pytest.approx((np.exp(-0.3 * margins).sum(), margins.mean()))


@pytest.mark.parametrize("alpha", [0.5, 30.0])  # 30.0 reaches the linear part of f
def test_gradient_matches_finite_differences(rng, alpha):
    objective, weights = generate_objective(rng), rng.uniform(0.5, 2, (2, 4))
    numerical_gradient = approx_fprime(
        weights.ravel(), lambda flat: objective.compute_cost(flat.reshape(2, 4), alpha)[0], 1e-7
    )
    np.testing.assert_allclose(
        objective.compute_cost(weights, alpha)[1].ravel(),
        numerical_gradient,
        atol=1e-4 * np.abs(numerical_gradient).max(),
    )


def test_training_upweights_discriminative_subspace_and_keeps_weights_positive(rng):
    sums = 0.1 * rng.normal(size=(5, 5, 4))
    sums[np.arange(5), np.arange(5), 2] += 1
    totals = np.stack([np.ones_like(sums), sums])
    objective = DiscriminativeObjective(
        totals, np.stack([np.ones((5, 4)), np.zeros((5, 4))]), np.empty((5, 0)), np.arange(5)
    )
    weights, report = train_weights(objective, scale_hyperparameters(objective, 1, 0.5), 500)
    assert (weights[:, 2] > 3).all()
    assert (weights > 0).all()
    assert 1 < len(report["cost"]) == len(report["mean_weights"]) == len(report["iteration"]) <= 100


def test_segmentation_yields_equal_subspaces_sorted_by_similarity(rng):
    frames = rng.uniform(size=(2000, 3))
    similarity = frames[:, 1]
    subspace_indices = assign_subspaces(frames, fit_segmentation(frames, similarity, 8)[None])[0]
    assert np.mean(subspace_indices == (8 * similarity).astype(int)) > 0.85


def test_segmentation_splits_at_per_speaker_median(rng):
    frames, speaker_labels = rng.uniform(size=(1000, 2)), np.arange(1000) % 2
    subspace_indices = assign_subspaces(
        frames, fit_segmentation(frames, frames[:, 0] + 10 * speaker_labels, 2, speaker_labels)[None]
    )[0]
    assert np.mean(subspace_indices == (frames[:, 0] > 0.5)) > 0.95


def test_paper_score_matches_equation_5_6(rng):
    *enrollments, impostor = generate_enrollments(rng, 4)
    model = PAPER_CLASSIFIER.fit(enrollments, rng)
    frames = (impostor.clips[0] - model.background_model["centre"]) * model.background_model["gains"]
    general_distortions = cdist(frames, model.background_model["general_codebook"], "sqeuclidean").min(axis=1)
    expected = []
    for speaker_model in model.speakers:
        sides = (speaker_model["planes"][:, 0] + frames @ speaker_model["planes"][:, 1:].T > 0).astype(int)
        weights = [speaker_model["subspace_weights"][2 * root + children[root]] for root, *children in sides]
        speaker_distortions = cdist(frames, speaker_model["codebook"], "sqeuclidean").min(axis=1)
        expected.append(np.average(general_distortions - speaker_distortions, weights=weights))
    np.testing.assert_allclose(PAPER_CLASSIFIER.build_scorer(model)(impostor.clips[0]), expected, atol=1e-5)


@pytest.mark.parametrize("classifier", [DEFAULT_CLASSIFIER, PAPER_CLASSIFIER])
def test_training_reduces_cost_and_is_invariant_to_feature_scale(classifier, rng):
    small_scale_model, large_scale_model = (
        classifier.fit(generate_enrollments(np.random.default_rng(1), 5, scale), rng) for scale in (2.0**-7, 2.0**9)
    )
    assert (np.diff(small_scale_model.report["cost"]) < 0).all()
    assert small_scale_model.report["mean_margin"][-1] > small_scale_model.report["mean_margin"][0]
    weights = [
        np.array([speaker_model["subspace_weights"] for speaker_model in model.speakers])
        for model in (small_scale_model, large_scale_model)
    ]
    assert np.abs(weights[0] - 1).max() > 0.05
    np.testing.assert_allclose(*weights, atol=0.05)


@pytest.mark.parametrize("classifier", [DEFAULT_CLASSIFIER, PAPER_CLASSIFIER])
def test_fit_speaker_trains_weights_and_yields_comparable_scores(classifier, rng):
    *enrollments, (clips, augmentations) = [
        (speaker.clips, speaker.augmentations) for speaker in generate_enrollments(rng, 7)
    ]
    model = classifier.fit([EnrollmentFeatures(*speaker) for speaker in enrollments], rng)
    speaker_model = classifier.fit_speaker(
        model.background_model, EnrollmentFeatures(clips[:2], augmentations[:2]), rng
    )
    score = classifier.build_scorer(Model(model.background_model, [*model.speakers, speaker_model]))
    assert np.ptp(speaker_model["subspace_weights"]) > 0.01
    assert [score(frames).argmax() for frames in [*(clips[0] for clips, _ in enrollments), clips[2]]] == list(range(7))


def test_scores_are_independent_of_block_count(rng):
    enrollments = generate_enrollments(rng, 3)
    model, probe = DEFAULT_CLASSIFIER.fit(enrollments, rng), enrollments[0].clips[0]
    tiled_scores = DEFAULT_CLASSIFIER.build_scorer(Model(model.background_model, list(model.speakers) * 50))(probe)
    np.testing.assert_allclose(tiled_scores, np.tile(DEFAULT_CLASSIFIER.build_scorer(model)(probe), 50), atol=1e-5)


def test_eigenchannels_remove_channel_offset_and_preserve_speaker_offset(rng):
    phone_means = 10 * rng.normal(size=(32, 8))
    channel, speaker = np.eye(8)[:2]

    def generate_utterance(shift):
        return np.float32(np.repeat(phone_means, 10, axis=0) + rng.normal(size=(320, 8)) + shift)

    remove_channel = build_channel_compensator(
        fit_eigenchannels(
            [(generate_utterance(0), generate_utterance(3 * rng.normal() * channel)) for _ in range(30)], 1
        )
    )
    probe = generate_utterance(2 * channel + 2 * speaker)
    np.testing.assert_allclose((probe - remove_channel(probe)).mean(axis=0), 2 * channel, atol=0.5)


def test_outlying_channel_is_removed_and_speaker_variance_is_preserved(rng):
    channel = np.float32([20, 0, 0])
    clips = [np.float32(rng.normal(size=(100, 3)) + rng.normal(size=3)) for _ in range(30)]
    project = build_projector(
        fit_feature_space(
            [EnrollmentFeatures([clip], [[clip + channel]]) for clip in clips], equalize_variances=False, n_channels=1
        )
    )
    clean_means, degraded_means = (
        np.array([project(clip + shift).mean(axis=0) for clip in clips]) for shift in (0, channel)
    )
    assert np.abs(degraded_means.mean(axis=0) - clean_means.mean(axis=0)).max() < 0.2
    assert degraded_means[:, 1:].std(axis=0).min() > 0.25


def test_error_rate_is_lower_than_vq_on_real_speech(shared):
    advqsi_error_rates, vq_error_rates = (
        {channel: Experiment.from_method(name).score_channel(channel).is_error.mean() for channel in CHANNELS}
        for name in ("advqsi", "vq")
    )
    assert advqsi_error_rates["landline"] < min(0.35, 0.9 * vq_error_rates["landline"])
    assert advqsi_error_rates["mobile"] < 0.9 * vq_error_rates["mobile"]
