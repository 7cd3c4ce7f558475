"""One front end and classifier trained on one group, with the pseudo-impostors and trials that calibrate it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from earmark_core.arrays import Arrays, Floats
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model, Scorer
from earmark_core.decision.score_normalization import COHORT_SIZE, ScoreNormalizer
from earmark_core.decision.similar_impostors import SimilarImpostorModel
from earmark_core.decision.training_data import FeatureConfig, Probe, SpeakerTrainingData, build_training_data
from earmark_core.decision.trials import Trials, run_trials
from earmark_core.features.utterance import FeatureExtractor, Utterance

PSEUDO_IMPOSTOR_SPEEDS = (0.87, 1.15, 0.8, 1.25)
MIN_COHORT_SIZE = 20  # a smaller group is filled toward this size with pseudo-impostors


@dataclass(frozen=True)
class SubsystemConfig:
    """The untrained parts of a subsystem.

    Parameters
    ----------
    extractor : FeatureExtractor
    classifier : Classifier
    is_network : bool
        Whether the features are embeddings, whose scores depend little on the other enrolled speakers.
    same_source_z_score : float
        How far a speaker's own pseudo-impostors score above real impostors, in impostor standard deviations.
    extra_speeds : tuple of float
        See `FeatureConfig`.
    similar_impostors : SimilarImpostorModel, optional
        For a network that is scored by `AdaptedCosine`.
    """

    extractor: FeatureExtractor
    classifier: Classifier
    is_network: bool = False
    same_source_z_score: float = 0.5
    extra_speeds: tuple[float, ...] = ()
    similar_impostors: SimilarImpostorModel | None = None

    @property
    def feature_config(self) -> FeatureConfig:
        return FeatureConfig(self.extractor, self.extra_speeds)


@dataclass(frozen=True)
class PseudoImpostor:
    """A speed-perturbed copy of a speaker. It extends the cohort of a small group, and is never a candidate.

    Parameters
    ----------
    source_index : int
        Index of the speaker that it was derived from.
    training_data : SpeakerTrainingData
    """

    source_index: int
    training_data: SpeakerTrainingData


@dataclass(frozen=True, eq=False)
class Subsystem:
    """A trained classifier with its calibration data.

    Parameters
    ----------
    config : SubsystemConfig
    model : Model
        The background model and the enrolled speakers' models.
    pseudo_impostors : sequence of Arrays
        The pseudo-impostors' speaker models.
    trials : Trials
        Its columns are the pseudo-impostors, then the speakers that the background model was fitted on.
    score_normalizer : ScoreNormalizer
        Fitted on `trials`, so subsystems that differ only in their enrolled speakers can share it.
    """

    config: SubsystemConfig
    model: Model
    pseudo_impostors: Sequence[Arrays]
    trials: Trials
    score_normalizer: ScoreNormalizer

    def score_all_speakers(self, utterance: Utterance) -> Floats:
        """Return the raw scores of `utterance`, of shape (n_pseudo_impostors + n_speakers,), in that order."""
        return self._scorer(utterance.get_features(self.config.extractor))

    def score_speaker(self, utterance: Utterance, speaker_index: int) -> float:
        """Return the raw score of `utterance` against `model.speakers[speaker_index]` alone."""
        model = Model(self.model.background_model, [self.model.speakers[speaker_index]])
        scorer = self.config.classifier.build_scorer(model)
        return float(scorer(utterance.get_features(self.config.extractor))[0])

    def compute_similar_impostor_z_score(self, utterance: Utterance, speaker_index: int, score: float) -> float:
        """Standardize the raw `score` of `utterance` under the speaker's own impostor estimate."""
        cohort_scorer, _ = self._cohort
        cohort_scores = cohort_scorer(utterance.get_features(self.config.extractor))
        return self._standardize_score(score, speaker_index, cohort_scores, utterance.seconds, utterance.snr_db)

    def predict_similar_impostor_z_score(self, score: float, seconds: float, snr_db: float) -> float:
        """Standardize a genuine call's raw `score`, on average over the cohort. A template stands for each call."""
        _, templates = self._cohort
        z_scores = [
            self._standardize_score(score, speaker_index, templates @ template, seconds, snr_db)
            for speaker_index, template in enumerate(templates)
        ]
        return float(np.mean(z_scores))

    def _standardize_score(
        self, score: float, speaker_index: int, cohort_scores: Floats, seconds: float, snr_db: float
    ) -> float:
        assert self.config.similar_impostors
        speaker_model = self.model.speakers[speaker_index]
        _, templates = self._cohort
        is_other = np.arange(len(templates)) != speaker_index
        threshold = self.config.similar_impostors.compute_threshold(
            float(speaker_model["consistency"][0]) if "consistency" in speaker_model else None,
            cohort_scores[is_other],
            (templates @ speaker_model["template"])[is_other],
            seconds,
            snr_db,
        )
        return self.config.similar_impostors.compute_z_score(score, threshold)

    @cached_property
    def _cohort(self) -> tuple[Scorer, Floats]:
        """A scorer of the first `COHORT_SIZE` real speakers, and their templates."""
        speaker_models = self.model.speakers[:COHORT_SIZE]
        scorer = self.config.classifier.build_scorer(Model(self.model.background_model, speaker_models))
        return scorer, np.array([speaker_model["template"] for speaker_model in speaker_models])

    @cached_property
    def _scorer(self) -> Scorer:
        model = Model(self.model.background_model, [*self.pseudo_impostors, *self.model.speakers])
        return self.config.classifier.build_scorer(model)


def build_subsystem(
    config: SubsystemConfig, model: Model, pseudo_impostors: Sequence[Arrays], trials: Trials
) -> Subsystem:
    """Assemble a subsystem, and fit its score normalizer on `trials`. See `Subsystem` for the parameters."""
    n_trial_speakers = trials.scores.shape[1] - len(pseudo_impostors)
    score_normalizer = ScoreNormalizer.fit(trials.scores, n_trial_speakers, use_cohort=not config.is_network)
    return Subsystem(config, model, pseudo_impostors, trials, score_normalizer)


def plan_pseudo_impostors(n_speakers: int) -> list[tuple[int, float]]:
    """Return the source speaker's index and the speed factor of each pseudo-impostor for a group of `n_speakers`."""
    n_speeds = len(PSEUDO_IMPOSTOR_SPEEDS)
    plan = [
        (speaker_index, PSEUDO_IMPOSTOR_SPEEDS[(speaker_index + round_index) % n_speeds])
        for round_index in range(n_speeds)
        for speaker_index in range(n_speakers)
    ]
    return plan[: max(0, MIN_COHORT_SIZE - n_speakers)]


def train_subsystem(
    config: SubsystemConfig,
    speakers: Sequence[SpeakerTrainingData],
    pseudo_impostors: Sequence[PseudoImpostor],
    labeled_calls: Sequence[tuple[int, Probe]] = (),
) -> Subsystem:
    """Fit the classifier and run its held-out trials. The result is deterministic.

    Parameters
    ----------
    config : SubsystemConfig
    speakers : sequence of SpeakerTrainingData
        Features from `config.extractor`.
    pseudo_impostors : sequence of PseudoImpostor
        Each `source_index` refers to `speakers`.
    labeled_calls : sequence of (int, Probe)
        Real calls, each with an index into `speakers` or `OUT_OF_SET`.
    """
    rng = np.random.default_rng(0)
    classifier = config.classifier
    n_pseudo_impostors = len(pseudo_impostors)
    training_data = [*(pseudo_impostor.training_data for pseudo_impostor in pseudo_impostors), *speakers]

    def fit_model(enrollments: Mapping[int, EnrollmentFeatures]) -> Model:
        # A network's back end is adapted to real speakers only: otherwise it separates pseudo-impostors too well.
        real_enrollments = [enrollment for column, enrollment in enrollments.items() if column >= n_pseudo_impostors]
        if not (config.is_network and pseudo_impostors and real_enrollments):
            return classifier.fit(list(enrollments.values()), rng)
        background_model = classifier.fit(real_enrollments, rng).background_model
        speaker_models = [
            classifier.fit_speaker(background_model, enrollment, rng) for enrollment in enrollments.values()
        ]
        return Model(background_model, speaker_models)

    model = fit_model({column: speaker_data.enrollment for column, speaker_data in enumerate(training_data)})
    labeled_probes = [
        (n_pseudo_impostors + speaker_index if speaker_index >= 0 else speaker_index, probe)
        for speaker_index, probe in labeled_calls
    ]
    trials = run_trials(classifier, model, training_data, labeled_probes, fit_model)
    source_columns = [n_pseudo_impostors + pseudo_impostor.source_index for pseudo_impostor in pseudo_impostors]
    trials = replace(trials, sources=np.array(source_columns, int))
    enrolled_model = Model(model.background_model, model.speakers[n_pseudo_impostors:], model.report)
    return build_subsystem(config, enrolled_model, model.speakers[:n_pseudo_impostors], trials)


def enroll_single_speaker(config: SubsystemConfig, clips: Sequence[Utterance]) -> Subsystem:
    """Train a subsystem for a group of one speaker.

    Parameters
    ----------
    config : SubsystemConfig
    clips : sequence of Utterance
        The speaker's enrollment clips, from which the pseudo-impostors are also derived.
    """
    (speaker,) = build_training_data(clips, [config.feature_config])
    pseudo_impostors = [
        PseudoImpostor(source_index, build_training_data(clips, [config.feature_config], speed=speed)[0])
        for source_index, speed in plan_pseudo_impostors(1)
    ]
    return train_subsystem(config, [speaker], pseudo_impostors)
