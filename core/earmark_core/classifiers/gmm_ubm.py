"""Speaker models adapted from a universal background model (UBM) that is trained on the group (survey 4.4)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from earmark_core.arrays import Arrays, Floats, Frames
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.blocks import iter_chunks, stack_arrays
from earmark_core.classifiers.densities import build_mixture_scorer
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.numerics.em import (
    compute_density_coefficients,
    compute_posteriors,
    estimate_mixture_parameters,
    expand_quadratic,
    fit_mixture,
    summarize_em_results,
)
from earmark_core.parameters import bounded_field, option_field

_BACKGROUND_FRAMES = 24_000
_FRAMES_PER_COMPONENT = 80  # clean frames; with fewer, each component fits one speaker and adaptation has no effect
_VARIANCE_FLOOR = 0.05  # relative to the total variance
_MAX_SESSIONS = 640  # utterances from which the eigenchannels are estimated
_SESSION_RELEVANCE = 4.0
_CHANNEL_PRECISION = 3.0  # prior precision of the channel factors; above 1 because adjacent frames are correlated


def _subtract_mean(frames: Frames, mean_fraction: Floats) -> Frames:
    return frames - mean_fraction * frames.mean(axis=0)


def _build_statistics_extractor(background: Arrays) -> Callable[[Frames], Floats]:
    """Build a function from an utterance to each component's posterior-weighted sum of `expand_quadratic` terms."""
    terms = compute_density_coefficients(background)

    def compute_statistics(frames: Frames) -> Floats:
        parts = iter_chunks(expand_quadratic(_subtract_mean(frames, background["mean_share"])))
        return np.sum([compute_posteriors(terms, part)[1] @ part for part in parts], axis=0)

    return compute_statistics


def _center_statistics(background: Arrays, statistics: Floats) -> tuple[Floats, Floats]:
    """Return each component's count, and its frames' summed offsets from its mean in standard deviations."""
    counts, sums = statistics[..., :1], statistics[..., 1 : 1 + background["means"].shape[1]]
    return counts, (sums - counts * background["means"]) / np.sqrt(background["variances"])


def _build_channel_compensator(background: Arrays) -> Callable[[Floats], tuple[Floats, Floats]]:
    """Build `_center_statistics` for (n_utterances, ...) statistics, minus each utterance's MAP channel offset."""
    channels = background["channels"]
    rank = len(channels)
    flat = channels.reshape(rank, background["means"].size)
    products = channels.transpose(1, 0, 2) @ channels.transpose(1, 2, 0)

    def compensate_channel(statistics: Floats) -> tuple[Floats, Floats]:
        counts, offsets = _center_statistics(background, statistics)
        precisions = np.tensordot(counts[..., 0], products, 1) + _CHANNEL_PRECISION * np.eye(rank, dtype=np.float32)
        factors = np.linalg.solve(precisions, (offsets.reshape(len(offsets), -1) @ flat.T)[..., None])[..., 0]
        return counts, offsets - counts * (factors @ flat).reshape(offsets.shape)

    return compensate_channel


def _unstack_backgrounds(background_model: Arrays) -> list[Arrays]:
    return [dict(zip(background_model, values, strict=True)) for values in zip(*background_model.values(), strict=True)]


@dataclass(frozen=True, kw_only=True)
class GmmUbm(Classifier):
    """GMM-UBM classifier with MAP adaptation and eigenchannel compensation.

    Parameters
    ----------
    n_components, max_steps : int
        Limits on the Gaussians and EM iterations per UBM.
    n_backgrounds, mean_removal : int, float
        The UBMs subtract evenly spaced fractions, from 0 to `mean_removal`, of each utterance's mean.
    relevance : float
        MAP relevance factor, in frames.
    scoring : {"linear", "likelihood-ratio"}
        A normalized first-order approximation, or the log-likelihood ratio in nats per frame.
    n_channels : int
        Eigenchannels, for linear scoring only.
    degraded : bool
        Whether to also train on augmented clips.
    """

    features: ClassVar[Mapping[str, Any]] = {"deltas": 2, "n_coefficients": 30, "n_filters": 40}
    paper: ClassVar[Mapping[str, Any]] = {
        "scoring": "likelihood-ratio",
        "n_backgrounds": 1,
        "n_components": 64,
        "relevance": 16.0,
        "degraded": False,
    }

    n_components: int = bounded_field(128, 1, 512, "Maximum number of diagonal Gaussians per UBM")
    n_backgrounds: int = bounded_field(4, 1, 6, "Number of UBMs, whose scores are averaged")
    mean_removal: float = bounded_field(0.7, 0, 1, "Fraction of the utterance mean subtracted for the last UBM")
    relevance: float = bounded_field(8.0, 0.1, 100, "MAP relevance factor, in frames per component")
    scoring: Literal["linear", "likelihood-ratio"] = option_field(
        "linear", "First-order approximation of the log-likelihood ratio, or the exact ratio"
    )
    n_channels: int = bounded_field(30, 0, 100, "Eigenchannels that linear scoring compensates for")
    max_steps: int = bounded_field(8, 1, 50, "Maximum number of EM iterations")
    degraded: bool = option_field(True, "Also train on augmented clips")

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        speakers = [enrollment.get_utterances(include_augmented=self.degraded) for enrollment in enrollments]
        n_frames = sum(len(clip) for enrollment in enrollments for clip in enrollment.clips)
        n_components = min(self.n_components, 1 + n_frames // _FRAMES_PER_COMPONENT)
        backgrounds, em_results = [], []
        mean_fractions = np.linspace(0, self.mean_removal, self.n_backgrounds, dtype=np.float32)
        for mean_fraction in map(np.asarray, mean_fractions):
            normalized_frames = [
                np.concatenate([_subtract_mean(clip, mean_fraction) for clip in clips]) for clips in speakers
            ]
            frames, _ = pool_frames(normalized_frames, rng, _BACKGROUND_FRAMES)
            floor = _VARIANCE_FLOOR * frames.var(axis=0) + 1e-8
            em_results.append(fit_mixture(frames, n_components, floor, self.max_steps))
            background = em_results[-1].parameters | {"mean_share": mean_fraction}
            if self.scoring == "linear":
                background["channels"] = self._fit_eigenchannels(background, speakers, rng)
            backgrounds.append(background)
        background_model = stack_arrays(backgrounds)
        return Model(
            background_model, self._adapt_speakers(background_model, enrollments), summarize_em_results(em_results)
        )

    def _fit_eigenchannels(self, background: Arrays, speakers: list[list[Frames]], rng: np.random.Generator) -> Floats:
        """Estimate the principal directions of session variability, each scaled to its root-mean-square shift."""
        compute_statistics = _build_statistics_extractor(background)
        scale = np.sqrt(background["weights"])[:, None] + 1e-3
        sessions = []
        for clips in speakers:
            clip_indices = rng.permutation(len(clips))[: max(2, _MAX_SESSIONS // len(speakers))]
            statistics = np.array([compute_statistics(clips[index]) for index in clip_indices])
            counts, offsets = _center_statistics(background, statistics)
            speaker_offsets = offsets.sum(axis=0) / (counts.sum(axis=0) + self.relevance)
            residuals = (offsets - counts * speaker_offsets) / (counts + _SESSION_RELEVANCE)
            sessions.append(residuals * scale * (len(clips) > 1))
        session_offsets = np.concatenate(sessions)
        flat = session_offsets.reshape(len(session_offsets), -1)
        top_eigenvectors = np.linalg.eigh(flat @ flat.T).eigenvectors[:, ::-1][:, : self.n_channels]
        return np.tensordot(top_eigenvectors.T, session_offsets, 1) / (scale * len(session_offsets) ** 0.5)

    @override
    def fit_speaker(self, background_model: Arrays, enrollment: EnrollmentFeatures, rng: np.random.Generator) -> Arrays:
        return self._adapt_speakers(background_model, [enrollment])[0]

    def _adapt_speakers(self, background_model: Arrays, enrollments: Sequence[EnrollmentFeatures]) -> list[Arrays]:
        build_adapter = self._build_mean_adapter if self.scoring == "linear" else self._build_mixture_adapter
        adapters = [
            (_build_statistics_extractor(background), build_adapter(background))
            for background in _unstack_backgrounds(background_model)
        ]
        speaker_models = []
        for enrollment in enrollments:
            clips = enrollment.get_utterances(include_augmented=self.degraded)
            parts = [
                adapt_model(np.array([compute_statistics(clip) for clip in clips]))
                for compute_statistics, adapt_model in adapters
            ]
            speaker_models.append(stack_arrays(parts))
        return speaker_models

    def _build_mixture_adapter(self, background: Arrays) -> Callable[[Floats], Arrays]:
        """Build MAP adaptation: the M step after adding `relevance` pseudo-frames to each component."""
        prior = expand_quadratic(background["means"])
        prior[:, -background["means"].shape[1] :] += background["variances"]
        floor = 0.1 * background["variances"]
        weights = {"weights": background["weights"]}
        return lambda statistics: (
            estimate_mixture_parameters(statistics.sum(axis=0) + self.relevance * prior, floor) | weights
        )

    def _build_mean_adapter(self, background: Arrays) -> Callable[[Floats], Arrays]:
        """Build MAP adaptation of the means only, returned as shifts with a weighted norm of 1."""
        compensate_channel = _build_channel_compensator(background)
        weights = background["weights"][:, None]

        def adapt_means(statistics: Floats) -> Arrays:
            counts, offsets = compensate_channel(statistics)
            shifts = offsets.sum(axis=0) / (counts.sum(axis=0) + self.relevance)
            return {"shifts": shifts / np.sqrt(np.sum(weights * shifts**2) + 1e-12)}

        return adapt_means

    @override
    def build_scorer(self, model: Model) -> Scorer:
        build_background_scorer = _build_linear_scorer if self.scoring == "linear" else _build_llr_scorer
        scorers = [
            build_background_scorer(
                background,
                [{name: value[index] for name, value in speaker_model.items()} for speaker_model in model.speakers],
            )
            for index, background in enumerate(_unstack_backgrounds(model.background_model))
        ]
        return lambda frames: np.mean([score(frames) for score in scorers], axis=0)


def _build_llr_scorer(background: Arrays, speaker_models: Sequence[Arrays]) -> Scorer:
    score_mixtures = build_mixture_scorer([background, *speaker_models])

    def score_probe(frames: Frames) -> Floats:
        scores = score_mixtures(_subtract_mean(frames, background["mean_share"]))
        return scores[1:] - scores[0]

    return score_probe


def _build_linear_scorer(background: Arrays, speaker_models: Sequence[Arrays]) -> Scorer:
    """Build the log-likelihood ratio to first order in the shifts, cosine-normalized to compare across probes."""
    compute_statistics = _build_statistics_extractor(background)
    compensate_channel = _build_channel_compensator(background)
    shifts = np.array([speaker_model["shifts"].ravel() for speaker_model in speaker_models])

    def score_probe(frames: Frames) -> Floats:
        counts, offsets = compensate_channel(compute_statistics(frames)[None])
        return shifts @ offsets.ravel() / np.sqrt(np.sum(offsets**2 / (counts + 1)) * len(frames) + 1e-12)

    return score_probe
