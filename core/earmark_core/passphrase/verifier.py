"""Text-dependent speaker verification (survey 8)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, concatenate_arrays
from earmark_core.classifiers.dtw import Dtw
from earmark_core.classifiers.gmm_ubm import GmmUbm
from earmark_core.classifiers.key_prefixes import add_prefix, extract_prefixed
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.classifiers.templates import AlignedRepetitions, prepare_probe
from earmark_core.numerics.em import EmResult, fit_mixture, summarize_em_results
from earmark_core.parameters import bounded_field
from earmark_core.passphrase.segmentation import segment_phrase
from earmark_core.passphrase.subwords import MAX_SUBWORDS, build_subword_model, build_subword_scorer, train_hmm

_DTW = Dtw()
_UBM = GmmUbm()
_N_FOLDS = 4
_MODELS_PER_BLOCK = 128
_POOL_FRAMES = 6000
_BACKGROUND_COMPONENTS = 32
_HALF_WEIGHT_SPEAKER_COUNT = 15  # a UBM of few speakers models impostors poorly
# Approximate standard deviations of the impostor scores of the NTN, HMM, DTW and GMM-UBM.
_SCORE_SCALES = np.array([0.15, 1.5, 0.1, 0.1])


def _build_fold_scorer(background_model: Arrays, speaker_models: Sequence[Arrays]) -> Callable[[Frames], Floats]:
    """Build a function that returns the (3, n_speakers, n_folds) NTN, HMM and DTW scores of the fold models."""
    subword_models = [extract_prefixed("subwords", speaker_model) for speaker_model in speaker_models]
    blocks = combine_in_blocks(concatenate_arrays, subword_models, _MODELS_PER_BLOCK // _N_FOLDS)
    scorers = [build_subword_scorer(extract_prefixed("background", background_model), block) for block in blocks]
    templates = np.concatenate([speaker_model["templates"] for speaker_model in speaker_models])
    score_dtw = _DTW.build_template_scorer(background_model, templates)

    def score_probe(frames: Frames) -> Floats:
        probe = prepare_probe(frames, _DTW.n_frames) @ background_model["whitening"]
        subword_scores = np.hstack([scorer(probe) for scorer in scorers])
        return np.vstack([subword_scores, score_dtw(frames)]).reshape(3, -1, _N_FOLDS)

    return score_probe


@dataclass(frozen=True, kw_only=True)
class Passphrase(Classifier):
    """Linear opinion pool of subword NTN, subword HMM, DTW and GMM-UBM scores.

    Parameters
    ----------
    ntn_weight, hmm_weight, dtw_weight, ubm_weight : float
        Relative weights, not all 0. `ubm_weight` is reduced in small groups, to half at 15 speakers.
    own_threshold : float
        Fraction of the speaker's mean held-out NTN, HMM and DTW scores that is subtracted.
    """

    needs_passphrase: ClassVar[bool] = True
    features: ClassVar[Mapping[str, Any]] = Dtw.features
    paper: ClassVar[Mapping[str, Any]] = {
        "ntn_weight": 1.0,
        "hmm_weight": 1.0,
        "dtw_weight": 1.0,
        "ubm_weight": 0.0,
        "own_threshold": 0.5,
        "features": {"deltas": 0, "inverse_filter": True},
    }

    ntn_weight: float = bounded_field(0.05, 0, 1, "Weight of the subword neural trees")
    hmm_weight: float = bounded_field(0.15, 0, 1, "Weight of the subword HMM")
    dtw_weight: float = bounded_field(0.3, 0, 1, "Weight of the DTW templates")
    ubm_weight: float = bounded_field(0.6, 0, 1, "Weight of the GMM-UBM in a large group")
    own_threshold: float = bounded_field(0.1, 0, 1, "Fraction of the speaker's held-out scores that is subtracted")

    def __post_init__(self) -> None:
        if not self.ntn_weight + self.hmm_weight + self.dtw_weight + self.ubm_weight:
            raise ValueError("at least one weight must be above 0, got ntn_weight=hmm_weight=dtw_weight=ubm_weight=0")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        speakers = [_DTW.align_enrollment(enrollment) for enrollment in enrollments]
        ubm = _UBM.fit(enrollments, rng)
        background_model = _DTW.fit_background_model(speakers, rng)
        whitened = [np.concatenate(repetitions.aligned) @ background_model["whitening"] for repetitions in speakers]
        frames, speaker_labels = pool_frames(whitened, rng, _POOL_FRAMES)
        background = fit_mixture(frames, _BACKGROUND_COMPONENTS, 1.0, max_steps=8)
        background_model |= add_prefix("background", background.parameters) | add_prefix("ubm", ubm.background_model)
        background_model["rivals"] = frames
        background_model["ubm_trust"] = np.array([1 / (1 + (_HALF_WEIGHT_SPEAKER_COUNT / len(enrollments)) ** 2)])
        speaker_models, em_results = [], [background]
        for index, (enrollment, repetitions) in enumerate(zip(enrollments, speakers, strict=True)):
            non_target_background = background_model | {"rivals": frames[speaker_labels != index]}
            speaker_model, fold_results = _fit_fold_models(non_target_background, enrollment, repetitions)
            speaker_models.append(speaker_model | add_prefix("ubm", ubm.speakers[index]))
            em_results += fold_results
        return Model(background_model, speaker_models, summarize_em_results(em_results) | {"ubm": ubm.report})

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        speaker_model, _ = _fit_fold_models(background_model, enrollment, _DTW.align_enrollment(enrollment))
        adapted_model = _UBM.fit_speaker(extract_prefixed("ubm", background_model), enrollment, rng)
        return speaker_model | add_prefix("ubm", adapted_model)

    def build_subsystem_scorer(self, model: Model) -> Callable[[Frames], Floats]:
        """Build a function that returns the subsystem scores before pooling.

        Parameters
        ----------
        model : Model
            The fitted model.

        Returns
        -------
        callable
            Maps a (n_frames, n_features) probe to (4, n_speakers) NTN, HMM, DTW and GMM-UBM scores, each in approximate
            impostor standard deviations.
        """
        score_folds = _build_fold_scorer(model.background_model, model.speakers)
        adapted_models = [extract_prefixed("ubm", speaker_model) for speaker_model in model.speakers]
        score_ubm = _UBM.build_scorer(Model(extract_prefixed("ubm", model.background_model), adapted_models))
        thresholds = self.own_threshold * np.array([speaker_model["left_out"] for speaker_model in model.speakers]).T
        return lambda frames: (
            np.vstack([score_folds(frames).mean(axis=-1) - thresholds, score_ubm(frames)]) / _SCORE_SCALES[:, None]
        )

    @override
    def build_scorer(self, model: Model) -> Scorer:
        score_subsystems = self.build_subsystem_scorer(model)
        weights = np.r_[
            self.ntn_weight, self.hmm_weight, self.dtw_weight, self.ubm_weight * model.background_model["ubm_trust"]
        ]
        return lambda frames: weights @ score_subsystems(frames) / weights.sum()


def _fit_fold_models(
    background_model: Arrays, enrollment: EnrollmentFeatures, repetitions: AlignedRepetitions
) -> tuple[Arrays, list[EmResult]]:
    """Fit one model per held-out fold, all with the same subwords, and record their mean held-out scores."""
    subwords = segment_phrase(repetitions.aligned.mean(axis=0) @ background_model["whitening"], MAX_SUBWORDS)
    n_distinct = min(_N_FOLDS, len(enrollment.clips))  # with fewer clips than folds, models are repeated
    folds = [repetitions.exclude_fold(fold, _N_FOLDS) @ background_model["whitening"] for fold in range(n_distinct)]
    em_results = [train_hmm(aligned, subwords) for aligned in folds]
    models = [
        build_subword_model(em_result.parameters, aligned, subwords, background_model["rivals"])
        for em_result, aligned in zip(em_results, folds, strict=True)
    ]
    distinct_models = add_prefix("subwords", concatenate_arrays(models))
    distinct_models["templates"] = np.array([aligned.mean(axis=0) for aligned in folds])
    speaker_model = {name: array[np.arange(_N_FOLDS) % n_distinct] for name, array in distinct_models.items()}
    score = _build_fold_scorer(background_model, [speaker_model])
    speaker_model["left_out"] = np.mean(
        [score(clip)[:, 0, fold] for fold, clip in enumerate(enrollment.clips[:_N_FOLDS])], axis=0
    )
    return speaker_model, em_results
