"""Verification that a probe contains a speaker's enrolled phrase, using only that speaker's repetitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, concatenate_arrays
from earmark_core.classifiers.templates import (
    SKIP_COST,
    align_repetitions,
    compute_cosine_distances,
    fit_whitening_matrix,
    prepare_probe,
)
from earmark_core.numerics.warping import compute_dtw
from earmark_core.parameters import bounded_field

_N_FRAMES = 48
_UNSEEN_SIMILARITY_RATIO = 0.7  # expected similarity of a new repetition, relative to a single clip's self-similarity
_MIN_SCORE_GAP = 0.3  # inconsistent repetitions must not lower the threshold to the level of wrong phrases


def _compute_similarity(templates: Floats, probes: Floats) -> Floats:
    """Compute the mean cosine similarity along the best path, in the worse-matching half of the template."""
    distances = compute_cosine_distances(templates, probes)
    _, matches = compute_dtw(distances, "c", SKIP_COST, backtrack=True)
    path_distances = np.take_along_axis(distances, matches[:, None], axis=1)
    return 1 - path_distances.reshape(2, _N_FRAMES // 2, -1).mean(axis=1).max(axis=0)


def _generate_wrong_phrases(clip: Frames) -> list[Frames]:
    """Generate wrong phrases from the same speaker: the clip reversed, with its halves swapped, and each half."""
    half = (len(clip) + 1) // 2
    return [clip[::-1], np.roll(clip, half, axis=0), clip[:half], clip[-half:]]


@dataclass(frozen=True, kw_only=True)
class PhraseVerifier(Classifier):
    """Scores above 0 if the probe contains a speaker's phrase, whoever speaks it.

    Speaker models do not depend on the group.

    Parameters
    ----------
    strictness : float
        Interpolates the threshold between the similarity of wrong phrases (0) and of held-out repetitions (1).
    """

    needs_passphrase: ClassVar[bool] = True
    # Few coefficients retain the phonetic content and little speaker information.
    features: ClassVar[Mapping[str, Any]] = {"deltas": 1, "n_coefficients": 12}

    strictness: float = bounded_field(
        0.5, 0, 1, "Threshold position, from synthetic wrong phrases (0) to held-out repetitions (1)"
    )

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        return Model({}, [self.fit_speaker({}, enrollment, rng) for enrollment in enrollments])

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        repetitions = align_repetitions(enrollment, _N_FRAMES)
        n_clips = len(enrollment.clips)
        whitening_matrix = fit_whitening_matrix([repetitions], ridge=0.3)
        similarities = []
        for index, clip in enumerate(enrollment.clips):
            held_out_template = repetitions.exclude_fold(index, n_clips).mean(axis=0, keepdims=True)
            probes = np.array([prepare_probe(variant, _N_FRAMES) for variant in [clip, *_generate_wrong_phrases(clip)]])
            similarities.append(_compute_similarity(held_out_template @ whitening_matrix, probes @ whitening_matrix))
        target_score, *wrong_phrase_scores = np.mean(similarities, axis=0)
        non_target_score = np.mean(wrong_phrase_scores)
        gap = max(target_score * (_UNSEEN_SIMILARITY_RATIO if n_clips == 1 else 1) - non_target_score, _MIN_SCORE_GAP)
        return {
            "template": repetitions.aligned.mean(axis=0, keepdims=True) @ whitening_matrix,
            "whitening": whitening_matrix[None],
            "threshold": np.array([non_target_score + self.strictness * gap], np.float32),
        }

    @override
    def build_scorer(self, model: Model) -> Scorer:
        blocks = combine_in_blocks(concatenate_arrays, model.speakers)

        def score_probe(frames: Frames) -> Floats:
            probe = prepare_probe(frames, _N_FRAMES)
            scores = [
                _compute_similarity(block["template"], probe @ block["whitening"]) - block["threshold"]
                for block in blocks
            ]
            return np.concatenate(scores)

        return score_probe
