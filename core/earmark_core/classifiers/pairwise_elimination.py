"""The base of DVQSI and DVQSI-U: subspace weights per speaker pair, and pairwise elimination (thesis 3.2, 4.2.2)."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, override

import numpy as np

from earmark_core.arrays import Floats, Frames, Ints
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.classifiers.codebooks import (
    MAX_FRAMES,
    VQ_FRONT_END_PARAMETERS,
    build_codebook_search,
    subsample_frames,
)
from earmark_core.classifiers.segmentation import compute_subspace_totals
from earmark_core.numerics.kmeans import quantize_frames, train_lbg_codebook
from earmark_core.parameters import bounded_field, option_field

T2_DESCRIPTION = "Ignore a subspace if both distortions exceed this many mean training distortions; 0 disables this"

# Maps two indices into `Model.speakers` to the probe's (m,) frame counts in that pair's subspaces
# and its (2, m) mean distortions under the two speakers' codebooks.
type PairwiseComparison = Callable[[int, int], tuple[Floats, Floats]]


def compute_subspace_distortions(frames: Frames, subspace_indices: Ints, codebooks: Floats) -> tuple[Floats, Floats]:
    """Compute each speaker's mean distortion in each subspace.

    Parameters
    ----------
    frames : ndarray of shape (n_frames, n_features)
    subspace_indices : ndarray of shape (n_frames,)
    codebooks : ndarray of shape (n_speakers, n_subspaces, size, n_features)

    Returns
    -------
    counts : ndarray of shape (n_subspaces,)
        Frames per subspace.
    distortions : ndarray of shape (n_speakers, n_subspaces)
        Zero in a subspace without frames.
    """
    n_speakers, n_subspaces = codebooks.shape[:2]
    search = build_codebook_search(codebooks.reshape(-1, *codebooks.shape[2:]))
    all_distortions = search(frames).reshape(n_speakers, n_subspaces, -1)
    distortions = all_distortions[:, subspace_indices, np.arange(len(frames))]
    counts, sums = compute_subspace_totals(distortions, subspace_indices, n_subspaces)
    return counts[0], sums / np.maximum(counts, 1)


def compute_variation(target_distortions: Floats, non_target_distortions: Floats) -> Floats:
    """Compute the relative distortion difference d_dis(j) of eq. 3.1a.

    Parameters
    ----------
    target_distortions : ndarray of shape (n_subspaces,)
        Mean distortions of a speaker's frames under that speaker's codebooks.
    non_target_distortions : ndarray of shape (..., n_subspaces)
        Mean distortions of the same frames under other speakers' codebooks.

    Returns
    -------
    ndarray of shape (..., n_subspaces)
        NaN where either distortion is zero (eq. 3.1b).
    """
    return np.divide(
        non_target_distortions - target_distortions,
        target_distortions,
        out=np.full_like(non_target_distortions, np.nan),
        where=(target_distortions > 0) & (non_target_distortions > 0),
    )


@dataclass(frozen=True, kw_only=True)
class PairwiseElimination(Classifier):
    """Base class of classifiers that select a speaker by successive pairwise comparisons.

    Each speaker model stores its index in the fitted group under "place". That index selects the pair's entry in the
    other speakers' arrays, so any subset of the speaker models can be scored.

    Parameters
    ----------
    codebook_size, n_subspaces : int
        Codewords per speaker, and the number of subspaces (m) that share them.
    emphasis, h, c, t1
        The weighting function of eq. 3.1 to 3.5.
    t2 : float
        Distortion limit of eq. 4.4, in mean training distortions; 0 disables it.
    """

    features: ClassVar[Mapping[str, Any]] = VQ_FRONT_END_PARAMETERS

    codebook_size: int = bounded_field(64, 1, 128, "Codewords per speaker, divided equally among the subspaces")
    n_subspaces: Literal[1, 2, 4, 8, 16, 32] = option_field(4, "Subspaces (m)")
    emphasis: Literal["power", "threshold"] = option_field(
        "power", "q(x): x to the power h (eq. 3.5a), or x minus c (eq. 3.5b)"
    )
    h: float = bounded_field(1.0, 0, 8, "Exponent of eq. 3.5a")
    c: float = bounded_field(0.5, 0, 1, "Threshold of eq. 3.5b")
    t1: float = bounded_field(
        0.0, 0, 32, "Upper limit of a subspace's normalized variation; 0 means 5m/(m + 4), plus c in eq. 3.5b"
    )
    t2: float = bounded_field(0.0, 0, 100, T2_DESCRIPTION)

    def __post_init__(self) -> None:
        if self.codebook_size < self.n_subspaces:
            raise ValueError(f"codebook_size must be at least n_subspaces={self.n_subspaces}, got {self.codebook_size}")

    @abstractmethod
    def fit_pairs(self, speakers: Sequence[Frames]) -> Model:
        """Fit the segmentation and the subspace codebooks.

        Parameters
        ----------
        speakers : sequence of ndarray of shape (n_frames, n_features)
            Training frames of each speaker.

        Returns
        -------
        Model
            Each speaker model includes "variation" of shape (n_speakers, m): its d_dis(j) against each speaker.
        """

    @abstractmethod
    def build_comparison_factory(self, model: Model) -> Callable[[Frames], PairwiseComparison]:
        """Build a function that prepares the pairwise comparisons of a probe.

        Parameters
        ----------
        model : Model
            The fitted model.

        Returns
        -------
        callable
            Maps a (n_frames, n_features) probe to a `PairwiseComparison`.
        """

    @override
    def fit(self, enrollments: Sequence[EnrollmentFeatures], rng: np.random.Generator) -> Model:
        speakers = [subsample_frames(enrollment.concatenate_frames(), MAX_FRAMES) for enrollment in enrollments]
        pair_model = self.fit_pairs(speakers)
        codebooks = [train_lbg_codebook(frames, self.codebook_size) for frames in speakers]
        distortion = np.mean([quantize_frames(*pair)[1].mean() for pair in zip(speakers, codebooks, strict=True)])
        general_codebook = train_lbg_codebook(
            subsample_frames(np.concatenate(speakers), MAX_FRAMES), self.codebook_size
        )
        speaker_models = [
            speaker_model | {"place": np.array([speaker_index]), "codebook": codebook}
            for speaker_index, (speaker_model, codebook) in enumerate(zip(pair_model.speakers, codebooks, strict=True))
        ]
        return Model(
            pair_model.background_model | {"general_codebook": general_codebook, "distortion": np.array([distortion])},
            speaker_models,
        )

    def train_subspace_codebooks(self, frames: Frames, subspace_indices: Ints) -> tuple[Floats, Floats]:
        """Train one speaker's codebook in each subspace.

        Parameters
        ----------
        frames : ndarray of shape (n_frames, n_features)
        subspace_indices : ndarray of shape (n_frames,)

        Returns
        -------
        codebooks : ndarray of shape (n_subspaces, codebook_size // n_subspaces, n_features)
        is_trained : ndarray of shape (n_subspaces,)
            1 if the subspace has at least two frames per codeword; otherwise 0, and its codebook is all zeros.
        """
        size = self.codebook_size // self.n_subspaces
        codebooks = np.zeros((self.n_subspaces, size, frames.shape[1]), np.float32)
        is_trained = np.bincount(subspace_indices, minlength=self.n_subspaces) >= 2 * size
        for subspace in np.flatnonzero(is_trained):
            codebooks[subspace] = train_lbg_codebook(frames[subspace_indices == subspace], size)
        return codebooks, is_trained.astype(np.float32)

    def compute_subspace_weights(self, variations: Floats) -> Floats:
        """Compute the subspace weights of speaker pairs (eq. 3.1 to 3.5).

        Parameters
        ----------
        variations : ndarray of shape (..., n_subspaces)
            Sum of both speakers' d_dis(j). NaN counts as zero.

        Returns
        -------
        ndarray of shape (..., n_subspaces)
        """
        m = self.n_subspaces
        shift = self.c * (self.emphasis == "threshold")
        rectified = np.fmax(variations, 0)
        normalized = m * rectified / np.maximum(rectified.sum(axis=-1, keepdims=True), 1e-30)
        capped = np.minimum(normalized, self.t1 or 5 * m / (m + 4) + shift)
        return (rectified > 0) * capped**self.h if self.emphasis == "power" else np.maximum(capped - shift, 0)

    @override
    def build_scorer(self, model: Model) -> Scorer:
        evaluate_probe = self.build_probe_evaluator(model)
        run_elimination = self.build_elimination_scorer(model)
        return lambda frames: run_elimination(*evaluate_probe(frames))

    def build_probe_evaluator(self, model: Model) -> Callable[[Frames], tuple[Floats, PairwiseComparison]]:
        """Build the stage of scoring that depends on neither the weights nor `t2`.

        Parameters
        ----------
        model : Model
            The fitted model.

        Returns
        -------
        callable
            Maps a (n_frames, n_features) probe to its (n_speakers,) codebook scores and its `PairwiseComparison`. A
            codebook score is the mean log ratio of the general codebook's distortion to the speaker's.
        """
        codebooks = [speaker_model["codebook"] for speaker_model in model.speakers]
        search = build_codebook_search(np.stack([model.background_model["general_codebook"], *codebooks]))
        prepare_comparison = self.build_comparison_factory(model)

        def evaluate_probe(frames: Frames) -> tuple[Floats, PairwiseComparison]:
            distortions = search(frames)
            mean_log_distortions = np.log(distortions + 1e-3 * distortions[0].mean() + 1e-30).mean(axis=1, dtype=float)
            return mean_log_distortions[0] - mean_log_distortions[1:], prepare_comparison(frames)

        return evaluate_probe

    def build_elimination_scorer(self, model: Model) -> Callable[[Floats, PairwiseComparison], Floats]:
        """Build the stage of scoring that runs the elimination.

        Parameters
        ----------
        model : Model
            The fitted model.

        Returns
        -------
        callable
            Maps the results of `build_probe_evaluator` to (n_speakers,) scores. Elimination yields only a winner, so
            these are the codebook scores with the winner's raised to the maximum.
        """
        speaker_indices = [speaker_model["place"][0] for speaker_model in model.speakers]
        variations = np.array([speaker_model["variation"][speaker_indices] for speaker_model in model.speakers])
        weights = self.compute_subspace_weights(variations + variations.swapaxes(0, 1))
        distortion_limit = self.t2 * model.background_model["distortion"]

        def run_elimination(codebook_scores: Floats, compare_pair: PairwiseComparison) -> Floats:
            # The thesis uses a random order. Ascending score order is deterministic, and breaks ties by score.
            best_index, *candidate_indices = np.argsort(codebook_scores)
            for candidate_index in candidate_indices:
                counts, distortions = compare_pair(best_index, candidate_index)
                if not is_first_speaker_closer(
                    counts, distortions, weights[best_index, candidate_index], distortion_limit
                ):
                    best_index = candidate_index
            scores = codebook_scores.copy()
            if codebook_scores[best_index] < codebook_scores.max():
                scores[best_index] = codebook_scores.max() + 1e-4
            return scores

        return run_elimination


def is_first_speaker_closer(counts: Floats, distortions: Floats, weights: Floats, distortion_limit: Floats) -> bool:
    """Compare two speakers' weighted distortions by eq. 4.3, which equals eq. 3.6 if no subspace is ignored.

    Parameters
    ----------
    counts : ndarray of shape (n_subspaces,)
        Probe frames per subspace.
    distortions : ndarray of shape (2, n_subspaces)
        Mean distortions under each speaker's codebooks.
    weights : ndarray of shape (n_subspaces,)
    distortion_limit : ndarray of shape (1,)
        A subspace where both distortions exceed this is ignored, unless no subspace would remain.

    Returns
    -------
    bool
        Whether the first speaker's distortion is strictly lower.
    """
    weighted_counts = weights * counts
    kept_counts = weighted_counts * (distortions.min(axis=0) <= distortion_limit)  # eq. 4.4
    # Both speakers have the same denominator, so it is omitted.
    first, second = distortions @ (kept_counts if kept_counts.any() else weighted_counts)
    return bool(first < second)
