"""Time alignment of a phrase's repetitions, from which templates are averaged (survey 4.5)."""

from dataclasses import dataclass

import numpy as np

from earmark_core.arrays import Floats, Frames, Ints, l2_normalize
from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.numerics.warping import compute_dtw, resample_frames

SKIP_COST = 0.12  # cost of skipping a probe frame; unrelated frames have a distance of 1
_PROBE_LENGTH_RATIO = 1.5  # relative to the template: a probe that is two thirds noise still has a warping path
_ALIGNMENT_PASSES = 2


def prepare_probe(frames: Frames, n_frames: int, *, centered: bool = True) -> Frames:
    """Resample an utterance to 1.5 times the template length.

    Parameters
    ----------
    frames : ndarray of shape (n_input_frames, n_features)
    n_frames : int
        Template length.
    centered : bool, default=True
        Whether to subtract the mean, which removes the channel's frequency response.

    Returns
    -------
    ndarray of shape (int(1.5 * n_frames), n_features)
    """
    return resample_frames(frames - centered * frames.mean(axis=0), int(_PROBE_LENGTH_RATIO * n_frames))


def compute_cosine_distances(templates: Floats, probes: Floats) -> Floats:
    """Compute the cosine distance between every template frame and every probe frame.

    Parameters
    ----------
    templates : ndarray of shape (n_pairs or 1, template_length, n_features)
    probes : ndarray of shape (n_pairs or 1, probe_length, n_features)

    Returns
    -------
    ndarray of shape (template_length, probe_length, n_pairs)
    """
    return 1 - (l2_normalize(templates) @ l2_normalize(probes).swapaxes(-1, -2)).transpose(1, 2, 0)


@dataclass(frozen=True)
class AlignedRepetitions:
    """One speaker's repetitions of a phrase, on a common time axis.

    Parameters
    ----------
    probes : ndarray of shape (n_utterances, probe_length, n_features)
        The clips, then the augmented clips, after `prepare_probe`.
    aligned : ndarray of shape (n_utterances, n_frames, n_features)
        The same utterances, warped so that frames with equal indices correspond.
    clip_indices : ndarray of shape (n_utterances,)
        Index of each utterance's source clip.
    """

    probes: Floats
    aligned: Floats
    clip_indices: Ints

    def exclude_fold(self, fold: int, n_folds: int) -> Floats:
        """Return the aligned utterances without one fold's clips and their augmentations.

        Parameters
        ----------
        fold : int
            Fold index, taken modulo the number of folds.
        n_folds : int
            Number of folds, capped at the number of clips. With one fold, nothing is excluded.

        Returns
        -------
        ndarray of shape (n_remaining, n_frames, n_features)
        """
        n_folds = min(n_folds, self.clip_indices.max() + 1)
        return self.aligned[self.clip_indices % n_folds != fold % n_folds] if n_folds > 1 else self.aligned


def align_repetitions(
    enrollment: EnrollmentFeatures, n_frames: int, *, include_augmented: bool = True, centered: bool = True
) -> AlignedRepetitions:
    """Warp every utterance onto the clip of median length, and then onto the average of the results.

    Parameters
    ----------
    enrollment : EnrollmentFeatures
        The speaker's features.
    n_frames : int
        Template length.
    include_augmented : bool, default=True
        Whether to also align the augmented clips.
    centered : bool, default=True
        Whether to subtract each utterance's mean.

    Returns
    -------
    AlignedRepetitions
    """
    clean_indices = np.arange(len(enrollment.clips))
    copy_counts = [include_augmented * len(augmented_clips) for augmented_clips in enrollment.augmentations]
    clip_indices = np.r_[clean_indices, np.repeat(clean_indices, copy_counts or 0)]
    utterances = enrollment.get_utterances(include_augmented=include_augmented)
    probes = np.array([prepare_probe(utterance, n_frames, centered=centered) for utterance in utterances])
    normalized_probes = probes - probes.mean(axis=1, keepdims=True)
    # Only partial variance normalization: the high-variance spectral envelope distinguishes the phones.
    normalized_probes /= np.sqrt(normalized_probes.std(axis=(0, 1)) + 1e-8)
    median_index = np.argsort([len(clip) for clip in enrollment.clips])[(len(clean_indices) - 1) // 2]
    template = resample_frames(normalized_probes[median_index], n_frames)
    for _ in range(_ALIGNMENT_PASSES):
        distances = compute_cosine_distances(template[None], normalized_probes)
        _, matches = compute_dtw(distances, "c", SKIP_COST, backtrack=True)
        path_indices = np.arange(len(probes))[:, None], matches.T
        template = normalized_probes[path_indices].mean(axis=0)
    return AlignedRepetitions(probes, probes[path_indices], clip_indices)


def fit_whitening_matrix(speakers: list[AlignedRepetitions], ridge: float) -> Floats:
    """Fit a matrix that whitens the differences between aligned repetitions.

    Parameters
    ----------
    speakers : list of AlignedRepetitions
    ridge : float
        Fraction of the covariance's diagonal that is added to it.

    Returns
    -------
    ndarray of shape (n_features, n_features)
        Applied as `frames @ matrix`.
    """
    frames = np.concatenate([repetitions.aligned for repetitions in speakers], dtype=np.float64)
    residuals = np.concatenate(
        [repetitions.aligned - repetitions.aligned.mean(axis=0) for repetitions in speakers], dtype=np.float64
    )
    residuals = residuals.reshape(-1, frames.shape[-1])
    covariance = residuals.T @ residuals / len(residuals)
    covariance += np.diag(ridge * covariance.diagonal() + 0.02 * frames.var(axis=(0, 1)) + 1e-8)
    return np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
