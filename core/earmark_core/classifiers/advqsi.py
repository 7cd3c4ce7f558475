"""Adaptive discriminative vector quantization (thesis chapter 5)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import combine_in_blocks, stack_arrays
from earmark_core.classifiers.codebooks import (
    MAX_FRAMES,
    VQ_FRONT_END_PARAMETERS,
    build_codebook_search,
    get_thesis_front_end_parameters,
    subsample_frames,
)
from earmark_core.classifiers.feature_space import build_projector, fit_feature_space
from earmark_core.classifiers.key_prefixes import add_prefix, extract_prefixed
from earmark_core.classifiers.segmentation import assign_subspaces, compute_subspace_totals, fit_segmentation
from earmark_core.classifiers.subspace_weights import (
    DiscriminativeObjective,
    compute_weighted_similarity,
    scale_hyperparameters,
    train_weights,
)
from earmark_core.numerics.kmeans import quantize_frames, refine_codebook, train_lbg_codebook
from earmark_core.parameters import bounded_field, option_field

N_FOLDS = 4  # cross-validation folds of a speaker's frames
PROBE_FRAMES = 100  # frames sampled from each held-out fold
NON_TARGET_SUMMARY_FRAMES = 400  # frames per speaker that the background model stores
MAX_AUGMENTED_FRAMES = 2000
PROBES_PER_BATCH = 8
FRAMES_PER_GENERAL_CODEWORD = 16  # with fewer, the general codebook of a small group would overfit its speakers
# The ratio similarity is a tanh of the log distortion ratio, with this slope and midpoint.
SIMILARITY_SLOPE = 3.0
SIMILARITY_MIDPOINT = 0.1
DISTORTION_FLOOR = 1e-3  # added to distortions before dividing; frames have a total variance of 1


@dataclass(frozen=True)
class _SpeakerCandidate:
    """A speaker model whose subspace weights are not yet trained."""

    template: Arrays
    probes: list[Frames]
    target_totals: Floats  # (2, n_probes, m): the probes against the speaker's own template


@dataclass(frozen=True, kw_only=True)
class Advqsi(Classifier):
    """ADVQSI: a codebook, a segmentation and discriminatively trained subspace weights per speaker.

    The score is the weighted mean similarity of the probe's frames (eq. 5.6), minus the speaker's offset.

    Parameters
    ----------
    codebook_size, general_size : int
        Codewords per speaker, and in the general codebook.
    n_subspaces : int
        Number of subspaces, m.
    similarity : {"ratio", "difference"}
        Frame similarity. The thesis uses the difference.
    level, n_channels : bool, int
        `equalize_variances` and `n_channels` of `fit_feature_space`.
    degraded, held_out, centre_scores : bool
        Extensions of the thesis: augmentation, cross-validated margins and per-speaker score offsets.
    alpha, gamma, max_steps : float, float, int
        Weight training; see `scale_hyperparameters` and `train_weights`.
    """

    features: ClassVar[Mapping[str, Any]] = VQ_FRONT_END_PARAMETERS
    paper: ClassVar[Mapping[str, Any]] = {
        "codebook_size": 64,
        "general_size": 64,
        "n_subspaces": 4,
        "similarity": "difference",
        "level": False,
        "n_channels": 0,
        "degraded": False,
        "held_out": False,
        "centre_scores": False,
        "gamma": 0.05,
        "max_steps": 100,
        "features": get_thesis_front_end_parameters(hop_ms=8),
    }

    codebook_size: int = bounded_field(128, 1, 256, "Codewords per speaker, for clean speech")
    general_size: int = bounded_field(256, 1, 1024, "Codewords in the general codebook, for clean speech")
    n_subspaces: Literal[1, 2, 4, 8, 16] = option_field(4, "Subspaces per speaker (m)")
    similarity: Literal["ratio", "difference"] = option_field(
        "ratio", "How a frame's general and speaker distortions are compared"
    )
    level: bool = option_field(True, "Partially normalize feature variances and frame norms")
    n_channels: int = bounded_field(12, 0, 64, "Eigenchannels removed from each utterance")
    degraded: bool = option_field(
        True, "Add 25% more codewords for augmented clips, and train the weights on those clips too"
    )
    held_out: bool = option_field(True, "Fit the segmentation and measure margins on held-out frames")
    centre_scores: bool = option_field(True, "Subtract the score of non-target speech from each speaker's scores")
    alpha: float = bounded_field(
        3.0, 0.1, 20, "Steepness of the exponential cost (α), per root-mean-square initial margin"
    )
    gamma: float = bounded_field(0.02, 0, 0.5, "Largest change of a weight in the first step (Γ); weights start at 1")
    max_steps: int = bounded_field(20, 1, 1000, "Maximum number of weight training steps")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        background_model = fit_feature_space(enrollments, equalize_variances=self.level, n_channels=self.n_channels)
        speakers = [self._project_enrollment(background_model, enrollment) for enrollment in enrollments]
        frames_per_speaker = MAX_FRAMES // len(speakers) + 1
        pooled = [
            np.concatenate([subsample_frames(frames, frames_per_speaker) for frames in condition_frames])
            for condition_frames in zip(*speakers, strict=True)
        ]
        size = min(self.general_size, len(pooled[0]) // FRAMES_PER_GENERAL_CODEWORD + 1)
        background_model["general_codebook"] = np.concatenate(_train_codebooks(pooled, size))

        candidates = [self._build_candidate(background_model, frames_by_condition) for frames_by_condition in speakers]
        probes = [probe for candidate in candidates for probe in candidate.probes]
        speaker_labels = np.repeat(np.arange(len(candidates)), len(candidates[0].probes))
        templates = stack_arrays([candidate.template for candidate in candidates])
        totals = self._compute_totals(background_model, templates, probes)
        target_index = np.s_[:, np.arange(len(speaker_labels)), speaker_labels]
        totals[target_index] = 0
        non_target_totals = self._pool_non_target_totals(totals)
        totals[target_index] = np.concatenate([candidate.target_totals for candidate in candidates], axis=1)
        fixed_scores = np.empty((len(speaker_labels), 0))
        objective = DiscriminativeObjective(totals, non_target_totals, fixed_scores, speaker_labels)
        background_model["constants"] = scale_hyperparameters(objective, self.alpha, self.gamma)
        speaker_models, report = self._train_speaker_models(background_model, candidates, objective)

        summary = stack_arrays(speaker_models)
        summary["scores"] = objective.compute_scores(summary["subspace_weights"]).astype(np.float32)
        shape = (NON_TARGET_SUMMARY_FRAMES // len(candidates[0].probes), probes[0].shape[1])
        summary["probes"] = np.array([np.resize(subsample_frames(probe, shape[0]), shape) for probe in probes])
        summary["general_distortions"] = np.array(_compute_general_distortions(background_model, summary["probes"]))
        return Model(background_model | add_prefix("rivals", summary), speaker_models, report)

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        """Train against the stored summary of the speakers from `fit`. The most similar ones dominate the cost."""
        non_target_summary = extract_prefixed("rivals", background_model)
        candidate = self._build_candidate(background_model, self._project_enrollment(background_model, enrollment))
        non_target_totals = self._compute_totals(
            background_model,
            stack_arrays([candidate.template]),
            list(non_target_summary["probes"]),
            non_target_summary.get("general_distortions"),  # absent from the models of 0.1.0
        )
        non_target_model_scores = compute_weighted_similarity(
            non_target_summary["subspace_weights"],
            self._compute_totals(background_model, non_target_summary, candidate.probes),
        )
        objective = DiscriminativeObjective(
            totals=np.concatenate([candidate.target_totals[:, :, None], non_target_totals], axis=1),
            non_target_totals=self._pool_non_target_totals(non_target_totals),
            fixed_scores=np.vstack(
                [non_target_model_scores - non_target_summary["offset"].T, non_target_summary["scores"]]
            ),
            speaker_labels=np.repeat(np.arange(1 + len(non_target_summary["offset"])), len(candidate.probes)),
        )
        return self._train_speaker_models(background_model, [candidate], objective)[0][0]

    @override
    def build_scorer(self, model: Model) -> Scorer:
        project = build_projector(model.background_model)
        search_general = build_codebook_search(model.background_model["general_codebook"][None])
        block_matchers = [
            (block["subspace_weights"], self._build_matcher(block))
            for block in combine_in_blocks(stack_arrays, model.speakers)
        ]
        offsets = np.concatenate([speaker_model["offset"] for speaker_model in model.speakers])

        def score_probe(probe: Frames) -> Floats:
            frames = project(probe)
            distortions = search_general(frames)
            scores = [
                compute_weighted_similarity(weights, match(frames, distortions)) for weights, match in block_matchers
            ]
            return np.concatenate(scores) - offsets

        return score_probe

    def _project_enrollment(self, background_model: Arrays, enrollment: EnrollmentFeatures) -> list[Frames]:
        """Return the projected clean frames and, if `degraded`, the augmented frames, both in clip order."""
        conditions = [(enrollment.clips, MAX_FRAMES)]
        if self.degraded:
            conditions.append((enrollment.augmented_clips or enrollment.clips, MAX_AUGMENTED_FRAMES))
        project = build_projector(background_model)
        return [
            subsample_frames(np.concatenate([project(clip) for clip in clips]), limit) for clips, limit in conditions
        ]

    def _build_candidate(self, background_model: Arrays, frames_by_condition: Sequence[Frames]) -> _SpeakerCandidate:
        codebooks = _train_codebooks(frames_by_condition, self.codebook_size)
        codebook = np.concatenate(codebooks)
        if self.held_out:
            trials = _build_held_out_trials(frames_by_condition, codebooks)
        else:
            trials = [(np.concatenate(frames_by_condition), codebook)]
        probes = [probe for probe, _ in trials]
        frames = np.concatenate(probes)
        speaker_distortions = np.concatenate([quantize_frames(*trial)[1] for trial in trials])
        general_distortions = quantize_frames(frames, background_model["general_codebook"])[1]
        distortion_ratios = speaker_distortions / (general_distortions + DISTORTION_FLOOR)  # d(v)
        planes = fit_segmentation(frames, distortion_ratios, self.n_subspaces)
        split_indices = np.cumsum([len(probe) for probe in probes[:-1]], dtype=int)
        similarities = np.split(
            self._compute_similarity(general_distortions, speaker_distortions[None]), split_indices, axis=1
        )
        totals = [
            compute_subspace_totals(similarity, assign_subspaces(probe, planes[None]), self.n_subspaces)
            for probe, similarity in zip(probes, similarities, strict=True)
        ]
        return _SpeakerCandidate({"codebook": codebook, "planes": planes}, probes, np.concatenate(totals, axis=1))

    def _compute_similarity(self, general_distortions: Floats, speaker_distortions: Floats) -> Floats:
        """Compute how much closer each frame is to a speaker's codebook than to the general codebook."""
        if self.similarity == "difference":
            return general_distortions - speaker_distortions
        log_ratios = np.log((general_distortions + DISTORTION_FLOOR) / (speaker_distortions + DISTORTION_FLOOR))
        return np.tanh(SIMILARITY_SLOPE * (log_ratios - SIMILARITY_MIDPOINT))

    def _build_matcher(self, templates: Arrays) -> Callable[[Frames, Floats], Floats]:
        """Build a function from frames and their general distortions to (2, n_templates, m) subspace totals."""
        search, planes = build_codebook_search(templates["codebook"]), templates["planes"]
        return lambda frames, general_distortions: compute_subspace_totals(
            self._compute_similarity(general_distortions, search(frames)),
            assign_subspaces(frames, planes),
            self.n_subspaces,
        )

    def _compute_totals(
        self,
        background_model: Arrays,
        templates: Arrays,
        probes: Sequence[Frames],
        general_distortions: Floats | None = None,
    ) -> Floats:
        """Return (2, n_probes, n_templates, m) subspace totals. Probes are short, so they are matched in batches."""
        distortions = (
            _compute_general_distortions(background_model, probes)
            if general_distortions is None
            else list(general_distortions)
        )
        search, batch_totals = build_codebook_search(templates["codebook"]), []
        for start in range(0, len(probes), PROBES_PER_BATCH):
            batch = slice(start, start + PROBES_PER_BATCH)
            frames, frame_counts = np.concatenate(probes[batch]), [len(probe) for probe in probes[batch]]
            probe_offsets = np.repeat(self.n_subspaces * np.arange(len(frame_counts)), frame_counts)
            totals = compute_subspace_totals(
                self._compute_similarity(np.concatenate(distortions[batch])[None], search(frames)),
                probe_offsets + assign_subspaces(frames, templates["planes"]),
                self.n_subspaces * len(frame_counts),
            )
            batch_totals.append(totals.reshape(2, -1, len(frame_counts), self.n_subspaces).swapaxes(1, 2))
        return np.concatenate(batch_totals, axis=1)

    def _pool_non_target_totals(self, non_target_totals: Floats) -> Floats:
        """Sum the totals over probes. Without `centre_scores` the sums are zeroed, so the offset is zero."""
        counts, sums = non_target_totals.sum(axis=1)
        return np.stack([counts, sums * self.centre_scores])

    def _train_speaker_models(
        self, background_model: Arrays, candidates: Sequence[_SpeakerCandidate], objective: DiscriminativeObjective
    ) -> tuple[list[Arrays], dict[str, Any]]:
        weights, report = train_weights(objective, background_model["constants"], self.max_steps)
        offsets = compute_weighted_similarity(weights, objective.non_target_totals)[:, None]
        speaker_models = [
            candidate.template
            | {"subspace_weights": speaker_weights.astype(np.float32), "offset": offset.astype(np.float32)}
            for candidate, speaker_weights, offset in zip(candidates, weights, offsets, strict=True)
        ]
        return speaker_models, report


def _compute_general_distortions(background_model: Arrays, probes: Iterable[Frames]) -> list[Floats]:
    search_general = build_codebook_search(background_model["general_codebook"][None])
    return [search_general(probe)[0] for probe in probes]


def _train_codebooks(frames_by_condition: Sequence[Frames], size: int) -> list[Floats]:
    return [
        train_lbg_codebook(frames, codeword_count)
        for frames, codeword_count in zip(frames_by_condition, [size, -(-size // 4)], strict=False)
    ]


def _build_held_out_trials(
    frames_by_condition: Sequence[Frames], codebooks: Sequence[Floats]
) -> list[tuple[Frames, Floats]]:
    """Return a probe per fold and condition, each with the speaker's codebook refitted on the other folds."""
    trials = []
    folds = [np.array_split(frames, N_FOLDS) for frames in frames_by_condition]
    for index in range(N_FOLDS):
        training_frames = [
            np.concatenate(condition_frames[:index] + condition_frames[index + 1 :]) for condition_frames in folds
        ]
        refitted = np.concatenate(
            [refine_codebook(*pair, max_steps=2) for pair in zip(training_frames, codebooks, strict=True)]
        )
        trials += [(subsample_frames(condition_frames[index], PROBE_FRAMES), refitted) for condition_frames in folds]
    return trials
