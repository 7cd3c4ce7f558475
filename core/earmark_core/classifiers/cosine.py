"""Cosine scoring of utterance embeddings, adapted to the group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, l2_normalize
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.parameters import bounded_field

MIN_AUGMENTATION_PAIRS = 20  # of a clip and its copies


@dataclass(frozen=True, kw_only=True)
class AdaptedCosine(Classifier):
    """Cosine similarity after centering and whitening. Each frame is the embedding of a whole utterance.

    Whitening by the within-speaker covariance attenuates the directions of phonetic, room and channel variability.
    Adding part of the between-speaker covariance also attenuates traits that many speakers share.

    A template mixes a speaker's clips with their augmented copies. For a speaker without copies, an affine map that
    was fitted on the other speakers predicts the copies' mean.

    Parameters
    ----------
    centring : float
        Fraction of the group mean that is subtracted at full adaptation.
    ridge : float
        Covariance regularization, in mean variances.
    between : float
        Weight of the between-speaker covariance.
    prior_speakers : float
        A group of n speakers has the adaptation weight n / (n + prior_speakers).
    degraded_share : float
        Weight of the augmented clips in a template.
    """

    centring: float = bounded_field(0.9, 0, 1, "Fraction of the group mean that is subtracted in a large group")
    ridge: float = bounded_field(2.0, 0.01, 1000, "Covariance regularization, in mean variances; more whitens less")
    between: float = bounded_field(0.1, 0, 1, "Weight of the between-speaker covariance in the whitening")
    prior_speakers: float = bounded_field(4.0, 0, 1000, "Group size at which the adaptation weight is 0.5")
    degraded_share: float = bounded_field(0.7, 0, 1, "Weight of the augmented clips in a speaker's template")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        embeddings = [
            l2_normalize(enrollment.concatenate_frames(include_augmented=True)).astype(np.float64)
            for enrollment in enrollments
        ]
        means = np.array([speaker_embeddings.mean(axis=0) for speaker_embeddings in embeddings])
        adaptation_weight = len(means) / (len(means) + self.prior_speakers)
        residuals = [speaker_embeddings - mean for speaker_embeddings, mean in zip(embeddings, means, strict=True)]
        within_covariance = _compute_scatter(np.concatenate(residuals))
        between_covariance = _compute_scatter(means - means.mean(axis=0))
        variances, axes = np.linalg.eigh(within_covariance + adaptation_weight * self.between * between_covariance)
        relative_variances = np.maximum(variances, 0) / max(variances.mean(), 1e-12)
        background_model = {
            "centre": (adaptation_weight * self.centring * means.mean(axis=0)).astype(np.float32),
            "whitening": (axes / np.sqrt(adaptation_weight * relative_variances + self.ridge)).astype(np.float32),
        }
        background_model |= _fit_augmentation_map(background_model, enrollments)
        return Model(
            background_model, [self.fit_speaker(background_model, enrollment, rng) for enrollment in enrollments]
        )

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        template = clip_mean = _compute_mean_direction(background_model, enrollment.concatenate_frames())
        if augmented_clips := enrollment.augmented_clips:
            augmented_template = _compute_mean_direction(background_model, np.concatenate(augmented_clips))
            template = clip_mean + self.degraded_share * (augmented_template - clip_mean)
        elif "augmentation_map" in background_model:
            augmented_template = (
                clip_mean @ background_model["augmentation_map"] + background_model["augmentation_bias"]
            )
            template = clip_mean + self.degraded_share * (augmented_template - clip_mean)
        speaker_model = {"template": l2_normalize(template)}
        if (n_clips := len(enrollment.clips)) > 1:
            # The mean cosine between two different clips, from the squared norm of the mean of their unit vectors.
            speaker_model["consistency"] = np.array([(n_clips * clip_mean @ clip_mean - 1) / (n_clips - 1)], np.float32)
        return speaker_model

    @override
    def build_scorer(self, model: Model) -> Scorer:
        templates = np.array([speaker["template"] for speaker in model.speakers])
        return lambda probe: templates @ l2_normalize(_compute_mean_direction(model.background_model, probe))


def _fit_augmentation_map(background_model: Arrays, enrollments: Sequence[EnrollmentFeatures]) -> Arrays:
    """Regress the mean of a clip's augmented copies on the clip, with a ridge toward a multiple of the identity."""
    pairs = [
        [_compute_mean_direction(background_model, frames) for frames in (clip, np.concatenate(copies))]
        for enrollment in enrollments
        for clip, copies in zip(enrollment.clips, enrollment.augmentations, strict=True)
        if copies
    ]
    if len(pairs) < MIN_AUGMENTATION_PAIRS:
        return {}
    clip_mean, copy_mean = means = np.mean(pairs, axis=0, dtype=np.float64)
    clips, copies = (pairs - means).transpose(1, 0, 2)
    gram, identity = clips.T @ clips, np.eye(len(clip_mean))
    total_variance = max(float(np.trace(gram)), 1e-12)
    gain = np.sum(clips * copies) / total_variance
    ridge = total_variance / len(gram) * identity
    matrix = gain * identity + np.linalg.solve(gram + ridge, clips.T @ (copies - gain * clips))
    return {
        "augmentation_map": matrix.astype(np.float32),
        "augmentation_bias": (copy_mean - clip_mean @ matrix).astype(np.float32),
    }


def _compute_scatter(offsets: Floats) -> Floats:
    return offsets.T @ offsets / len(offsets)


def _compute_mean_direction(background_model: Arrays, embeddings: Frames) -> Floats:
    whitened = (l2_normalize(embeddings) - background_model["centre"]) @ background_model["whitening"]
    return l2_normalize(whitened).mean(axis=0)
