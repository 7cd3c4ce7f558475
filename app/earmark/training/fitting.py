"""Fits a training configuration's subsystems on a group's recordings. Nothing here writes to the database."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import select

from earmark.base.ids import Id
from earmark.db.tables.evaluation import LabeledCall
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark.training.computations import (
    FeatureRequest,
    SpeakerInput,
    SpeakerModels,
    SpeakersTask,
    SubsystemTask,
    fit_speakers,
    fit_subsystem,
    list_subsystems_to_extract,
)
from earmark.training.features import (
    StaleJobError,
    get_training_recording_ids,
    load_labeled_probes,
    load_training_data,
    read_recordings,
)
from earmark.training.pool import TrainingPool
from earmark.training.storage import EMBEDDINGS_KEY, serialize_enrollment
from earmark_core.arrays import Arrays
from earmark_core.decision.subsystems import (
    MIN_COHORT_SIZE,
    PseudoImpostor,
    Subsystem,
    build_subsystem,
    plan_pseudo_impostors,
)
from earmark_core.decision.training_data import SpeakerTrainingData
from earmark_core.decision.validation import validate_subsystem

type SampleFeatures = dict[Id, tuple[FeatureRequest, dict[str, SpeakerTrainingData]]]

MIN_COHORT_FRACTION = 0.75  # of the planned speakers and pseudo-impostors; fewer are too few for calibration
SHARD_SIZE = 10  # speakers; a few seconds of work
MAX_TASK_AUDIO_BYTES = 32 * 2**20  # exceeded only by a task's last speaker


@dataclass(frozen=True)
class GroupFitResult:
    training_config: TrainingConfig
    subsystems: Mapping[str, Subsystem]
    speaker_models: Mapping[Id, SpeakerModels]  # of the sampled speakers, in the order of the trials' columns
    labeled_speaker_ids: Sequence[Id]  # speakers whose labeled calls are in the trials


def is_bulk_fit(speaker_count: int) -> bool:
    """Return whether a fit on `speaker_count` speakers justifies starting the `TrainingPool`."""
    return speaker_count > MIN_COHORT_SIZE


def load_sample_features(
    state: AppState, training_config: TrainingConfig, sampled_speaker_ids: Sequence[Id]
) -> SampleFeatures:
    """Extract and cache the features of the speakers who still have recordings."""
    requests = {
        speaker_id: FeatureRequest(get_training_recording_ids(state, speaker_id)) for speaker_id in sampled_speaker_ids
    }
    data = load_training_data(state, training_config, list(requests.values()), is_bulk=is_bulk_fit(len(requests)))
    return {speaker_id: (request, data[request]) for speaker_id, request in requests.items() if request in data}


def fit_group(
    state: AppState, group_id: Id, training_config: TrainingConfig, sampled_speaker_ids: Sequence[Id]
) -> GroupFitResult:
    """Train and validate every subsystem on the sampled speakers.

    A speaker or pseudo-impostor whose recordings are erased meanwhile is skipped, because restarting at each erasure
    could postpone training indefinitely. Raises `StaleJobError` if too few remain, and `ValueError` if a trained
    subsystem fails validation.
    """
    configs = {name: state.extractors.build_subsystem_config(spec) for name, spec in training_config.methods.items()}
    sample_features = load_sample_features(state, training_config, sampled_speaker_ids)
    data_by_speaker = {speaker_id: data for speaker_id, (_, data) in sample_features.items()}
    if not (n_speakers := len(data_by_speaker)):
        raise StaleJobError

    recording_ids = [request.recording_ids for request, _ in sample_features.values()]
    pseudo_impostor_plan = {
        FeatureRequest(recording_ids[source_index], speed): source_index
        for source_index, speed in plan_pseudo_impostors(n_speakers)
    }
    data_by_request = load_training_data(state, training_config, list(pseudo_impostor_plan), is_bulk=False)
    pseudo_impostor_data = [(pseudo_impostor_plan[request], data) for request, data in data_by_request.items()]
    if n_speakers + len(pseudo_impostor_data) < MIN_COHORT_FRACTION * (n_speakers + len(pseudo_impostor_plan)):
        raise StaleJobError

    statement = select(LabeledCall.speaker_id).filter_by(group_id=group_id).distinct()
    with state.database.read() as session:
        labeled_speaker_ids = list(filter(None, session.scalars(statement)))
    extractors = [config.extractor for config in configs.values()]
    labeled_probes = load_labeled_probes(state, group_id, list(data_by_speaker), extractors)

    tasks = [
        SubsystemTask(
            spec,
            [data[name] for data in data_by_speaker.values()],
            [PseudoImpostor(source_index, data[name]) for source_index, data in pseudo_impostor_data],
            labeled_calls,
        )
        for (name, spec), labeled_calls in zip(training_config.methods.items(), labeled_probes, strict=True)
    ]
    pool = state.get_component(TrainingPool)
    results = pool.map_items(state, fit_subsystem, tasks, is_bulk=is_bulk_fit(n_speakers))
    subsystems = {}
    for (name, config), result in zip(configs.items(), results, strict=True):
        subsystems[name] = build_subsystem(config, *result)
        try:
            validate_subsystem(subsystems[name])
        except ValueError as error:
            raise ValueError(f"Subsystem {name!r} failed validation: {error}") from error

    speaker_models = {}
    for speaker_index, (speaker_id, data_by_subsystem) in enumerate(data_by_speaker.items()):
        models = {name: subsystem.model.speakers[speaker_index] for name, subsystem in subsystems.items()}
        models[EMBEDDINGS_KEY] = serialize_enrollment(data_by_subsystem[training_config.network].enrollment)
        speaker_models[speaker_id] = models
    return GroupFitResult(training_config, subsystems, speaker_models, labeled_speaker_ids)


def fit_unsampled_speakers(
    state: AppState,
    training_config: TrainingConfig,
    background_models: Mapping[str, Arrays],
    speaker_ids: Sequence[Id],
    reusable_models: Mapping[Id, Mapping[str, Arrays]],
    *,
    is_bulk: bool,
) -> dict[Id, SpeakerModels]:
    """Fit speakers against `background_models`, omitting those who are erased meanwhile."""
    background_models = {name: background_models[name] for name in training_config.methods}  # each task has a copy

    def iter_tasks() -> Iterator[SpeakersTask]:
        speakers: dict[Id, SpeakerInput] = {}
        for speaker_id in speaker_ids:
            models, recordings = reusable_models.get(speaker_id, {}), []
            with suppress(StaleJobError):
                if list_subsystems_to_extract(training_config, models):
                    recordings = read_recordings(state, get_training_recording_ids(state, speaker_id))
                speakers[speaker_id] = SpeakerInput(recordings, models)
            audio_bytes = sum(len(recording.audio) for speaker in speakers.values() for recording in speaker.recordings)
            if (audio_bytes and len(speakers) == SHARD_SIZE) or audio_bytes > MAX_TASK_AUDIO_BYTES:
                yield SpeakersTask(training_config, background_models, speakers)
                speakers = {}
        if speakers:
            yield SpeakersTask(training_config, background_models, speakers)

    results = state.get_component(TrainingPool).map_items(state, fit_speakers, iter_tasks(), is_bulk=is_bulk)
    return {speaker_id: models for result in results for speaker_id, models in result.items()}
