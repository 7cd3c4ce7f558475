"""Wrappers for any classifier: affine mapping, cohort normalization and data diversity (survey 1, 4.3 and 6.1)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.key_prefixes import add_prefix, exclude_prefixed, extract_prefixed
from earmark_core.parameters import bounded_field, option_field

_RIDGE = 1.5  # mean variances added to the covariance of the channel offsets


@dataclass(frozen=True, kw_only=True)
class _Wrapper(Classifier):
    """Base class that forwards the requirements of the `inner` classifier."""

    inner: Classifier

    @property
    @override
    def features(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.inner.features

    @property
    @override
    def max_speakers(self) -> int | None:  # type: ignore[override]
        return self.inner.max_speakers

    @property
    @override
    def needs_passphrase(self) -> bool:  # type: ignore[override]
        return self.inner.needs_passphrase


@dataclass(frozen=True, kw_only=True)
class AffineMappedClassifier(_Wrapper):
    """Maps frames by x A + b, estimated from clips and their augmented copies.

    Augmented frames are not aligned with the clean frames, so the map uses only means and covariances.

    Parameters
    ----------
    inner : Classifier
        Receives the mapped frames.
    target : {"common", "enrolment"}
        Map all speech to a channel-compensated space, or only degraded speech to the space of clean speech.
    """

    target: Literal["common", "enrolment"] = option_field(
        "common",
        "common: map all speech to a space in which channel variability is attenuated. "
        "enrolment: map only probes, if they are classified as degraded, to the space of clean speech",
    )

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        pairs = [
            (clip, augmented_clip)
            for enrollment in enrollments
            for clip, augmented_clips in zip(enrollment.clips, enrollment.augmentations, strict=False)
            for augmented_clip in augmented_clips
        ] or [(enrollment.clips[0], enrollment.clips[0]) for enrollment in enrollments]  # no augmentation: identity
        mapping = _fit_common_mapping(pairs) if self.target == "common" else _fit_enrollment_mapping(pairs)
        model = self.inner.fit([self._map_enrollment(mapping, enrollment) for enrollment in enrollments], rng)
        return replace(model, background_model=model.background_model | add_prefix("affine", mapping))

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        mapped_enrollment = self._map_enrollment(extract_prefixed("affine", background_model), enrollment)
        return self.inner.fit_speaker(exclude_prefixed("affine", background_model), mapped_enrollment, rng)

    @override
    def build_scorer(self, model: Model) -> Scorer:
        mapping = extract_prefixed("affine", model.background_model)
        inner_model = replace(model, background_model=exclude_prefixed("affine", model.background_model))
        score = self.inner.build_scorer(inner_model)
        return lambda frames: score(self._map_frames(mapping, frames))

    def _map_frames(self, mapping: Arrays, frames: Frames) -> Frames:
        if self.target == "enrolment" and not _is_degraded(mapping, frames):
            return frames
        return (frames @ mapping["matrix"] + mapping["offset"]).astype(np.float32)

    def _map_enrollment(self, mapping: Arrays, enrollment: EnrollmentFeatures) -> EnrollmentFeatures:
        clips = enrollment.clips
        if self.target == "common":
            clips = [self._map_frames(mapping, clip) for clip in clips]
        augmentations = [
            [self._map_frames(mapping, augmented_clip) for augmented_clip in augmented_clips]
            for augmented_clips in enrollment.augmentations
        ]
        return EnrollmentFeatures(clips, augmentations)


@dataclass(frozen=True, kw_only=True)
class CohortNormalizedClassifier(_Wrapper):
    """Subtracts the mean score of each speaker's cohort. For log-likelihoods this is the survey's likelihood ratio.

    Cohorts come from a pool of speaker models stored in the background model, so a score does not depend on which other
    speakers are scored.

    Parameters
    ----------
    inner : Classifier
        Computes the raw scores.
    cohort_size, pool_size : int
        Maximum numbers of speakers per cohort and in the pool.
    """

    cohort_size: int = bounded_field(63, 1, 255, "Number of most similar speakers in each speaker's cohort")
    pool_size: int = bounded_field(64, 2, 256, "Number of speakers from which cohorts are selected")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        model = self.inner.fit(enrollments, rng)
        speaker_indices = np.sort(rng.permutation(len(enrollments))[: self.pool_size])
        pool: Arrays = {"size": np.array([len(speaker_indices)])}
        for pool_index, speaker_index in enumerate(speaker_indices):
            pool |= add_prefix(str(pool_index), model.speakers[speaker_index])
        background_model = model.background_model | add_prefix("cohort", pool)
        score_pool = self._build_pool_scorer(background_model)
        speaker_models = [
            speaker_model | self._select_cohort(score_pool, enrollment)
            for speaker_model, enrollment in zip(model.speakers, enrollments, strict=True)
        ]
        return Model(background_model, speaker_models, model.report)

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        speaker_model = self.inner.fit_speaker(exclude_prefixed("cohort", background_model), enrollment, rng)
        return speaker_model | self._select_cohort(self._build_pool_scorer(background_model), enrollment)

    @override
    def build_scorer(self, model: Model) -> Scorer:
        speaker_models = [exclude_prefixed("cohort", speaker_model) for speaker_model in model.speakers]
        score = self.inner.build_scorer(
            Model(exclude_prefixed("cohort", model.background_model), speaker_models, model.report)
        )
        score_pool = self._build_pool_scorer(model.background_model)
        cohorts = np.array([speaker_model["cohort.places"] for speaker_model in model.speakers])
        return lambda frames: score(frames) - score_pool(frames)[cohorts].mean(axis=1)

    def _build_pool_scorer(self, background_model: Arrays) -> Scorer:
        pool = extract_prefixed("cohort", background_model)
        speaker_models = [extract_prefixed(str(index), pool) for index in range(pool["size"][0])]
        return self.inner.build_scorer(Model(exclude_prefixed("cohort", background_model), speaker_models))

    def _select_cohort(self, score_pool: Scorer, enrollment: EnrollmentFeatures) -> Arrays:
        """Select the most similar pool speakers except the first, which may be a model of this same speaker."""
        similarity = np.mean([score_pool(clip) for clip in enrollment.clips], axis=0)
        return {"cohort.places": np.argsort(-similarity)[1 : self.cohort_size + 1]}


@dataclass(frozen=True, kw_only=True)
class LeaveOneFoldOutClassifier(_Wrapper):
    """Assigns each speaker's clips to folds in round-robin order, and trains without one fold.

    Parameters
    ----------
    inner : Classifier
        Trained on the remaining clips, or on all of a speaker's clips if none would remain.
    part : int
        One-based index of the excluded fold.
    parts : int
        Number of folds.
    """

    part: int
    parts: int

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        return self.inner.fit([self._exclude_fold(enrollment) for enrollment in enrollments], rng)

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        return self.inner.fit_speaker(background_model, self._exclude_fold(enrollment), rng)

    @override
    def build_scorer(self, model: Model) -> Scorer:
        return self.inner.build_scorer(model)

    def _exclude_fold(self, enrollment: EnrollmentFeatures) -> EnrollmentFeatures:
        remaining = enrollment.exclude_clips(range(self.part - 1, len(enrollment.clips), self.parts))
        return remaining if remaining.clips else enrollment


def _fit_common_mapping(pairs: Sequence[tuple[Frames, Frames]]) -> Arrays:
    """Fit a map that shrinks the directions in which channels shift a clip's mean, about the mean of clean speech."""
    clean, degraded = np.array(
        [[frames.mean(axis=0) for frames in condition_clips] for condition_clips in zip(*pairs, strict=True)], float
    )
    scatter = (degraded - clean).T @ (degraded - clean)
    relative = scatter / max(np.trace(scatter) / len(scatter), 1e-12)
    matrix = _apply_matrix_function(relative, lambda values: (1 + values / _RIDGE) ** -0.5)
    return {"matrix": matrix, "offset": clean.mean(axis=0) - clean.mean(axis=0) @ matrix}


def _fit_enrollment_mapping(pairs: Sequence[tuple[Frames, Frames]]) -> Arrays:
    """Fit a map that gives augmented frames the mean and covariance of clean frames."""
    frames_by_condition = [np.concatenate(condition_clips, dtype=float) for condition_clips in zip(*pairs, strict=True)]
    means = np.array([frames.mean(axis=0) for frames in frames_by_condition])
    covariances = [np.atleast_2d(np.cov(frames.T, bias=True)) for frames in frames_by_condition]

    def compute_inverse_stds(variances: Floats) -> Floats:
        return (variances + 1e-4 * variances.mean() + 1e-12) ** -0.5

    whiteners = np.array([_apply_matrix_function(covariance, compute_inverse_stds) for covariance in covariances])
    matrix = whiteners[1] @ np.linalg.inv(whiteners[0])
    return {"matrix": matrix, "offset": means[0] - means[1] @ matrix, "means": means, "whiteners": whiteners}


def _is_degraded(mapping: Arrays, frames: Frames) -> bool:
    """Return whether `frames` are more likely under the Gaussian of augmented speech than that of clean speech."""
    whitened = (frames - mapping["means"][:, None]) @ mapping["whiteners"]
    clean, degraded = np.linalg.slogdet(mapping["whiteners"])[1] - np.sum(whitened**2, axis=2).mean(axis=1) / 2
    return bool(degraded > clean)


def _apply_matrix_function(symmetric: Floats, function: Callable[[Floats], Floats]) -> Floats:
    values, axes = np.linalg.eigh(symmetric)
    return axes * function(values) @ axes.T
