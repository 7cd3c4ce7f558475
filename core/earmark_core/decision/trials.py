"""Held-out trials: a classifier's scores for speakers and clips that it was not trained on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from earmark_core.arrays import Bools, Floats, Ints
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model
from earmark_core.decision.training_data import Probe, SpeakerTrainingData

N_FOLDS = 4
OUT_OF_SET = -1


@dataclass(frozen=True)
class Trials:
    """Scores of held-out probes. The columns are the pseudo-impostors, then the speakers.

    The attribute names are keys of stored models.

    Attributes
    ----------
    scores : ndarray of shape (n_trials, n_columns)
        Raw scores; NaN in the columns that the trial's model excluded.
    truth : ndarray of shape (n_trials,)
        The column of each probe's speaker, or `OUT_OF_SET`.
    seconds, snr_db : ndarray of shape (n_trials,)
        Net speech duration and signal-to-noise ratio of each probe.
    labelled : ndarray of shape (n_trials,)
        True for a labeled call, False for a probe derived from an enrollment clip.
    sources : ndarray of shape (n_pseudo_impostors,)
        The column of the speaker that each pseudo-impostor was derived from.
    """

    scores: Floats
    truth: Ints
    seconds: Floats
    snr_db: Floats
    labelled: Bools
    sources: Ints = field(default_factory=lambda: np.zeros(0, int))


def _select_held_out_clip(speaker_data: SpeakerTrainingData, fold: int) -> int | None:
    clip_indices = sorted({probe.clip_index for probe in speaker_data.probes})
    return clip_indices[fold] if len(clip_indices) > max(fold, 1) else None


def run_trials(
    classifier: Classifier,
    model: Model,
    training_data: Sequence[SpeakerTrainingData],
    labeled_calls: Sequence[tuple[int, Probe]],
    fit_model: Callable[[Mapping[int, EnrollmentFeatures]], Model],
) -> Trials:
    """Cross-validate on the enrollment data, then score the labeled calls.

    Each fold excludes a quarter of the speakers, whose probes are the impostor trials, and one clip of every other
    speaker. Impostors that the model was trained against would be too easy to reject.

    Parameters
    ----------
    classifier : Classifier
    model : Model
        Fitted on all of `training_data`; it scores `labeled_calls`.
    training_data : sequence of SpeakerTrainingData
        One item for each column.
    labeled_calls : sequence of (int, Probe)
        Real calls, each with its speaker's column or `OUT_OF_SET`.
    fit_model : callable
        Fits a fold's model on enrollments keyed by column, and keeps their order.

    Returns
    -------
    trials : Trials
        Its `sources` is empty.
    """
    rows: list[tuple[Floats, int, float, float, bool]] = []

    def score_probes(
        fitted_model: Model, columns: Sequence[int], probes: Sequence[tuple[int, Probe]], *, is_labeled: bool
    ) -> None:
        scorer = classifier.build_scorer(fitted_model)
        for target_index, probe in probes:
            scores = np.full(len(training_data), np.nan, np.float32)
            scores[columns] = scorer(probe.frames)
            rows.append((scores, target_index, probe.seconds, probe.snr_db, is_labeled))

    for fold in range(N_FOLDS):
        held_out_clips = {
            column: _select_held_out_clip(speaker_data, fold)
            for column, speaker_data in enumerate(training_data)
            if column % N_FOLDS != fold
        }
        probes = [
            (column, probe)
            for column, speaker_data in enumerate(training_data)
            for probe in speaker_data.probes
            if column not in held_out_clips or probe.clip_index == held_out_clips[column]
        ]
        enrollments = {
            column: training_data[column].enrollment.exclude_clips([clip_index])
            for column, clip_index in held_out_clips.items()
        }
        score_probes(fit_model(enrollments), list(enrollments), probes, is_labeled=False)
    score_probes(model, list(range(len(training_data))), labeled_calls, is_labeled=True)
    return Trials(*map(np.array, zip(*rows, strict=True)))
