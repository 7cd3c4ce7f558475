"""Templates of a fixed phrase, matched by dynamic time warping (thesis 2.3.2, survey 4.5)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames, l2_normalize
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.classifiers.templates import (
    SKIP_COST,
    AlignedRepetitions,
    align_repetitions,
    fit_whitening_matrix,
    prepare_probe,
)
from earmark_core.numerics.kmeans import compute_squared_distances, train_lbg_codebook
from earmark_core.numerics.warping import compute_dtw, resample_frames
from earmark_core.parameters import bounded_field, option_field

_CELLS_PER_BLOCK = 1 << 19
_N_BACKGROUND_CODEWORDS = 32


@dataclass(frozen=True, kw_only=True)
class Dtw(Classifier):
    """Text-dependent classifier whose score is the negated DTW distance to the speaker's best template.

    Parameters
    ----------
    slope_weight : {"a", "b", "c", "d"}
        Step weighting of `compute_dtw`.
    templates : {"averaged", "multiple"}
        One template per speaker, or one per repetition.
    distance : {"cosine", "euclidean"}
        Frame distance. Cosine scores are relative to a background codebook.
    skip_noise : bool
        Whether the path may skip probe frames, at `SKIP_COST` each.
    n_frames : int
        Template length.
    degraded : bool
        Whether to also train on augmented clips.
    """

    needs_passphrase: ClassVar[bool] = True
    features: ClassVar[Mapping[str, Any]] = {"deltas": 2, "n_coefficients": 24}
    paper: ClassVar[Mapping[str, Any]] = {
        "slope_weight": "d",
        "distance": "euclidean",
        "skip_noise": False,
        "degraded": False,
        "features": {"deltas": 0},
    }

    slope_weight: Literal["a", "b", "c", "d"] = option_field(
        "c", "Step weight: a is the minimum, b the maximum and d the sum of both advances; c the template's"
    )
    templates: Literal["averaged", "multiple"] = option_field(
        "averaged", "One averaged template, or the best match among one template per repetition"
    )
    distance: Literal["cosine", "euclidean"] = option_field(
        "cosine", "Frame distance; cosine also centers utterances and whitens frames"
    )
    skip_noise: bool = option_field(True, "Allow the warping path to skip probe frames, with a penalty")
    n_frames: int = bounded_field(48, 8, 200, "Template length in frames")
    degraded: bool = option_field(True, "Also use augmented clips for averaging and whitening")

    def align_enrollment(self, enrollment: EnrollmentFeatures) -> AlignedRepetitions:
        """Align a speaker's repetitions to the template length.

        Parameters
        ----------
        enrollment : EnrollmentFeatures
            The speaker's features.

        Returns
        -------
        AlignedRepetitions
        """
        return align_repetitions(
            enrollment, self.n_frames, include_augmented=self.degraded, centered=self.distance == "cosine"
        )

    def fit_background_model(self, speakers: list[AlignedRepetitions], rng: np.random.Generator) -> Arrays:
        """Fit the whitening transform and, for the cosine distance, a background codebook.

        Parameters
        ----------
        speakers : list of AlignedRepetitions
            One entry per speaker.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        dict of str to ndarray
            "whitening" of shape (n_features, n_features), and the codebook "sounds" of shape (32, n_features).
        """
        frames, _ = pool_frames([repetitions.aligned.mean(axis=0) for repetitions in speakers], rng)
        if self.distance == "euclidean":
            return {"whitening": np.eye(frames.shape[1], dtype=np.float32) / np.sqrt(2 * frames.var(0).sum() + 1e-8)}
        whitening_matrix = fit_whitening_matrix(speakers, ridge=0.05)
        codebook = train_lbg_codebook(l2_normalize(frames @ whitening_matrix), _N_BACKGROUND_CODEWORDS)
        return {"whitening": whitening_matrix, "sounds": l2_normalize(codebook)}

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        speakers = [self.align_enrollment(enrollment) for enrollment in enrollments]
        background_model = self.fit_background_model(speakers, rng)
        return Model(
            background_model, [self._build_speaker_model(background_model, repetitions) for repetitions in speakers]
        )

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        return self._build_speaker_model(background_model, self.align_enrollment(enrollment))

    def _build_speaker_model(self, background_model: Arrays, repetitions: AlignedRepetitions) -> Arrays:
        if self.templates == "averaged":
            templates = repetitions.aligned.mean(axis=0, keepdims=True)
        else:
            clean_probes = repetitions.probes[: repetitions.clip_indices.max() + 1]
            templates = np.array([resample_frames(probe, self.n_frames) for probe in clean_probes])
        return {"templates": templates @ background_model["whitening"]}

    def build_template_scorer(self, background_model: Arrays, templates: Floats) -> Scorer:
        """Build a scorer of individual templates.

        Parameters
        ----------
        background_model : dict of str to ndarray
            Result of `fit_background_model`.
        templates : ndarray of shape (n_templates, n_frames, n_features)
            Whitened templates.

        Returns
        -------
        Scorer
            Returns (n_templates,) scores.
        """
        is_cosine = self.distance == "cosine"
        block_size = _CELLS_PER_BLOCK // self.n_frames**2
        scaled = l2_normalize(templates) if is_cosine else templates
        blocks = [
            np.concatenate(scaled[start : start + block_size].swapaxes(0, 1))
            for start in range(0, len(scaled), block_size)
        ]

        def compute_warping_cost(block: Floats, probe: Frames) -> Floats:
            distances = 1 - probe @ block.T if is_cosine else np.sqrt(compute_squared_distances(probe, block))
            grid = distances.reshape(len(probe), self.n_frames, -1).swapaxes(0, 1)
            return compute_dtw(grid, self.slope_weight, SKIP_COST if self.skip_noise else None)[0]

        def score_probe(frames: Frames) -> Floats:
            probe = prepare_probe(frames, self.n_frames, centered=is_cosine) @ background_model["whitening"]
            baseline: float | np.floating = 0.0
            if not self.skip_noise:
                probe = resample_frames(probe, self.n_frames)
            if is_cosine:  # the baseline cancels the distance that a degraded channel adds for all templates
                probe = l2_normalize(probe)
                baseline = 1 - (probe @ background_model["sounds"].T).max(axis=1).mean()
            return baseline - np.concatenate([compute_warping_cost(block, probe) for block in blocks])

        return score_probe

    @override
    def build_scorer(self, model: Model) -> Scorer:
        templates = np.concatenate([speaker_model["templates"] for speaker_model in model.speakers])
        score = self.build_template_scorer(model.background_model, templates)
        counts = [len(speaker_model["templates"]) for speaker_model in model.speakers]
        template_offsets = np.cumsum(counts) - counts
        return lambda frames: np.maximum.reduceat(score(frames), template_offsets)
