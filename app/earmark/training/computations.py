"""The CPU-bound steps of training. Their arguments and results can be sent to a process of the `TrainingPool`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from earmark.base.ids import Id
from earmark.engines.methods import MethodSpec
from earmark.engines.networks import ExtractorRegistry
from earmark.engines.training_config import TrainingConfig
from earmark.training.clips import StoredRecording, extract_training_data
from earmark.training.storage import EMBEDDINGS_KEY, deserialize_enrollment, serialize_enrollment
from earmark_core.arrays import Arrays
from earmark_core.classifiers.base import Model
from earmark_core.decision.subsystems import PseudoImpostor, train_subsystem
from earmark_core.decision.training_data import Probe, SpeakerTrainingData
from earmark_core.decision.trials import Trials

type SpeakerModels = dict[str, Arrays]  # of one speaker, by subsystem name


@dataclass(frozen=True)
class FeatureRequest:
    """The features of one sampled speaker or, at a `speed` other than 1, of a pseudo-impostor."""

    recording_ids: tuple[Id, ...]
    speed: float = 1.0


@dataclass(frozen=True)
class ExtractionTask:
    request: FeatureRequest
    recordings: Sequence[StoredRecording]
    specs: Mapping[str, MethodSpec]
    passphrase: bool


def extract_features(
    extractors: ExtractorRegistry, task: ExtractionTask
) -> tuple[FeatureRequest, dict[str, SpeakerTrainingData]]:
    """Return the task's request, and the training data by subsystem name."""
    configs = {name: extractors.build_subsystem_config(spec).feature_config for name, spec in task.specs.items()}
    distinct_configs = list(dict.fromkeys(configs.values()))
    training_data = extract_training_data(
        task.recordings, distinct_configs, passphrase=task.passphrase, speed=task.request.speed
    )
    return task.request, {name: training_data[distinct_configs.index(config)] for name, config in configs.items()}


@dataclass(frozen=True)
class SubsystemTask:
    spec: MethodSpec
    speakers: Sequence[SpeakerTrainingData]
    pseudo_impostors: Sequence[PseudoImpostor]
    labeled_calls: Sequence[tuple[int, Probe]]


def fit_subsystem(extractors: ExtractorRegistry, task: SubsystemTask) -> tuple[Model, Sequence[Arrays], Trials]:
    """Return the arguments of `build_subsystem` that follow the configuration."""
    config = extractors.build_subsystem_config(task.spec)
    subsystem = train_subsystem(config, task.speakers, task.pseudo_impostors, task.labeled_calls)
    return subsystem.model, subsystem.pseudo_impostors, subsystem.trials


@dataclass(frozen=True)
class SpeakerInput:
    recordings: Sequence[StoredRecording]  # empty if `reusable_models` suffice
    reusable_models: Mapping[str, Arrays]


@dataclass(frozen=True)
class SpeakersTask:
    training_config: TrainingConfig
    background_models: Mapping[str, Arrays]
    speakers: Mapping[Id, SpeakerInput]


def list_subsystems_to_extract(training_config: TrainingConfig, reusable_names: Collection[str]) -> list[str]:
    """Return the subsystems that need a speaker's recordings, given the stored models under `reusable_names`."""
    return [
        name
        for name in training_config.methods
        if (EMBEDDINGS_KEY if name == training_config.network else name) not in reusable_names
    ]


def fit_speakers(extractors: ExtractorRegistry, task: SpeakersTask) -> dict[Id, SpeakerModels]:
    """Fit each speaker against every background model. Reusable models are not recomputed."""
    training_config = task.training_config
    configs = {name: extractors.build_subsystem_config(spec) for name, spec in training_config.methods.items()}
    feature_configs = {
        name: replace(config.feature_config, is_augmented="augmentation_map" not in task.background_models[name])
        for name, config in configs.items()
    }

    def fit_speaker(speaker: SpeakerInput) -> SpeakerModels:
        enrollments, models = {}, dict(speaker.reusable_models)
        if EMBEDDINGS_KEY in models:
            enrollments[training_config.network] = deserialize_enrollment(models[EMBEDDINGS_KEY])
        if names := list_subsystems_to_extract(training_config, models):
            training_data = extract_training_data(
                speaker.recordings,
                [feature_configs[name] for name in names],
                passphrase=training_config.passphrase,
                with_probes=False,
            )
            enrollments |= {name: data.enrollment for name, data in zip(names, training_data, strict=True)}
        for name in configs.keys() - models.keys():
            background_model, rng = task.background_models[name], np.random.default_rng(0)
            models[name] = configs[name].classifier.fit_speaker(background_model, enrollments[name], rng)
        return models | {EMBEDDINGS_KEY: serialize_enrollment(enrollments[training_config.network])}

    return {speaker_id: fit_speaker(speaker) for speaker_id, speaker in task.speakers.items()}
