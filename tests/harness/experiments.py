"""Offline training and scoring of a method, by its API name, on a corpus. Features, models and scores are cached."""

import time
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from earmark.engines.methods import build_method_spec, canonicalize_method_name
from earmark_core.arrays import Bools, Floats, Frames, Ints
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures, Model
from earmark_core.features.base import FrontEnd
from earmark_core.features.utterance import Utterance
from tests.harness.corpus import load_utterances
from tests.harness.offline import augment_clip, build_enrollments

CHANNELS = ("landline", "mobile")
HELD_OUT_SUBSET = "enrol-extra"  # more clips from the enrollment sessions, scored after augmentation


@dataclass(frozen=True)
class Corpus:
    name: str
    enrollment_subsets: tuple[str, ...] = ("enrol",)

    def load_speakers(self) -> dict[str, list[Utterance]]:
        subsets = [load_utterances(f"{self.name}/{subset}") for subset in self.enrollment_subsets]
        return {name: [clip for subset in subsets for clip in subset[name]] for name in subsets[0]}

    def load_probes(self, channel: str) -> list[tuple[int, Utterance]]:
        """Return `(speaker_index, utterance)` for every probe of an enrolled speaker in `channel`."""
        utterances = load_utterances(f"{self.name}/{channel}")
        probes = [
            (speaker_index, probe)
            for speaker_index, name in enumerate(self.load_speakers())
            for probe in utterances[name]
        ]
        if channel != HELD_OUT_SUBSET:
            return probes
        return [(index, augmented_probe) for index, probe in probes for augmented_probe in augment_clip(probe, 1)]

    def get_target_indices(self, channel: str) -> Ints:
        return np.array([speaker_index for speaker_index, _ in self.load_probes(channel)])


CALLS_CORPUS = Corpus("calls")
PASSPHRASE_CORPUS = Corpus("passphrase")


@dataclass(frozen=True)
class ScoreMatrix:
    scores: Floats  # (n_probes, n_speakers)
    target_indices: Ints
    probe_ms: float = 0.0

    @property
    def is_error(self) -> Bools:
        return self.scores.argmax(axis=1) != self.target_indices


@dataclass(frozen=True)
class Experiment:
    classifier: Classifier
    front_end: FrontEnd
    corpus: Corpus
    needs_augmentation: bool  # whether training uses augmented copies of the enrollment clips

    @classmethod
    def from_method(cls, name: str, corpus: Corpus = CALLS_CORPUS, **parameters: Any) -> Experiment:
        method_name = canonicalize_method_name(name)
        spec = build_method_spec(method_name, {method_name: parameters}, passphrase=corpus == PASSPHRASE_CORPUS)
        learns_channels = spec.affine_mapping is not None or spec.classifier == "passphrase"
        needs_augmentation = learns_channels or any(spec.parameters.get(key) for key in ("degraded", "n_channels"))
        return cls(spec.build_classifier(), spec.build_front_end(), corpus, needs_augmentation)

    @property
    def enrollments(self) -> list[EnrollmentFeatures]:
        return _extract_enrollment_features(self.front_end, self.corpus, self.needs_augmentation)[0]

    @property
    def model(self) -> Model:
        return _train_model(self)[0]

    @property
    def train_s(self) -> float:
        """CPU seconds for feature extraction and training, excluding audio decoding and augmentation."""
        return _train_model(self)[1]

    def get_probe_features(self, channel: str) -> list[Frames]:
        return _extract_probe_features(self.front_end, self.corpus, channel)[0]

    def score_channel(self, channel: str) -> ScoreMatrix:
        return _score_probes(self, channel)


@lru_cache(maxsize=4)
def _extract_enrollment_features(
    front_end: FrontEnd, corpus: Corpus, needs_augmentation: bool
) -> tuple[list[EnrollmentFeatures], float]:
    speakers = corpus.load_speakers()
    if needs_augmentation:
        # All methods share the augmented copies, so fill their cache before the timer starts.
        build_enrollments(speakers, lambda utterance: utterance.samples)
    cpu_start_s = time.process_time()
    return build_enrollments(speakers, front_end, augment=needs_augmentation), time.process_time() - cpu_start_s


@lru_cache(maxsize=8)
def _extract_probe_features(front_end: FrontEnd, corpus: Corpus, channel: str) -> tuple[list[Frames], float]:
    probes = corpus.load_probes(channel)
    cpu_start_s = time.process_time()
    return [front_end(probe) for _, probe in probes], time.process_time() - cpu_start_s


@cache
def _train_model(experiment: Experiment) -> tuple[Model, float]:
    speakers, features_s = _extract_enrollment_features(
        experiment.front_end, experiment.corpus, experiment.needs_augmentation
    )
    cpu_start_s = time.process_time()
    model = experiment.classifier.fit(speakers, np.random.default_rng(0))
    return model, features_s + time.process_time() - cpu_start_s


@cache
def _score_probes(experiment: Experiment, channel: str) -> ScoreMatrix:
    probes, features_s = _extract_probe_features(experiment.front_end, experiment.corpus, channel)
    scorer = experiment.classifier.build_scorer(experiment.model)
    cpu_start_s = time.process_time()
    scores = np.array([scorer(probe) for probe in probes])
    probe_ms = 1000 * (features_s + time.process_time() - cpu_start_s) / len(probes)
    return ScoreMatrix(scores, experiment.corpus.get_target_indices(channel), probe_ms)
