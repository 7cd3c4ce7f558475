"""Feature extraction from stored recordings, for training."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress

from sqlalchemy import select

from earmark.base.cache import ThreadSafeCache
from earmark.base.ids import Id
from earmark.db.tables.speakers import Recording
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark.training.clips import StoredRecording
from earmark.training.computations import ExtractionTask, FeatureRequest, extract_features
from earmark.training.labeled_calls import iter_labeled_utterances
from earmark.training.pool import TrainingPool
from earmark.training.storage import decrypt_arrays
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.training_data import MAX_CLIPS, Probe, SpeakerTrainingData, subsample_evenly
from earmark_core.decision.trials import OUT_OF_SET
from earmark_core.features.utterance import FeatureExtractor
from earmark_core.features.windows import get_windows

MAX_TRAINING_AUDIO_SECONDS = 1800  # per speaker, of which `MAX_CLIPS` clips are used


class StaleJobError(Exception):
    """The job's input was deleted or replaced while it was being read or trained on."""


def _get_size_bytes(training_data: SpeakerTrainingData) -> int:
    enrollment_bytes = training_data.enrollment.concatenate_frames(include_augmented=True).nbytes
    return enrollment_bytes + sum(probe.frames.nbytes for probe in training_data.probes)


class FeatureCache(ThreadSafeCache[Hashable, SpeakerTrainingData]):
    """Extracted features, because a small group is refitted at every enrollment, mostly on the same recordings.

    The TTL bounds how long a worker's memory can hold an erased speaker's features.
    """

    def __init__(self) -> None:
        super().__init__(max_size=256 * 2**20, ttl_s=15 * 60, get_size=_get_size_bytes)


def get_training_recording_ids(state: AppState, speaker_id: Id) -> tuple[Id, ...]:
    """Return the speaker's usable recordings, oldest first: `MAX_CLIPS` and `MAX_TRAINING_AUDIO_SECONDS` at most.

    A single recording may exceed the duration.
    """
    statement = select(Recording.id, Recording.seconds).where(Recording.speaker_id == speaker_id, ~Recording.held)
    with state.database.read() as session:
        rows = session.execute(statement.order_by(Recording.created_at)).all()
    count = min(len(rows), MAX_CLIPS)
    while count > 1 and sum(row.seconds for row in subsample_evenly(rows, count)) > MAX_TRAINING_AUDIO_SECONDS:
        count -= 1
    return tuple(row.id for row in subsample_evenly(rows, count))


def read_recordings(state: AppState, recording_ids: Sequence[Id]) -> list[StoredRecording]:
    """Decrypt the recordings, oldest first. Raise `StaleJobError` if none of them exists."""
    statement = (
        select(Recording.speaker_id, Recording.audio, Recording.embeddings)
        .where(Recording.id.in_(recording_ids))
        .order_by(Recording.created_at)
    )
    with state.database.read() as session:
        rows = session.execute(statement).all()
    if not rows:
        raise StaleJobError
    return [
        StoredRecording(
            state.cipher.decrypt_value(audio, speaker_id),
            decrypt_arrays(state.cipher, embeddings, speaker_id) if embeddings else {},
        )
        for speaker_id, audio, embeddings in rows
    ]


def load_training_data(
    state: AppState, training_config: TrainingConfig, requests: Sequence[FeatureRequest], *, is_bulk: bool
) -> dict[FeatureRequest, dict[str, SpeakerTrainingData]]:
    """Return each request's training data by subsystem name. A request whose recordings were erased is omitted."""
    cache, specs, passphrase = state.get_component(FeatureCache), training_config.methods, training_config.passphrase
    configs = {name: state.extractors.build_subsystem_config(spec).feature_config for name, spec in specs.items()}
    data_by_request = {
        request: {name: data for name, config in configs.items() if (data := cache.get((request, passphrase, config)))}
        for request in requests
    }

    def iter_tasks() -> Iterator[ExtractionTask]:
        for request, cached_data in data_by_request.items():
            if missing_specs := {name: spec for name, spec in specs.items() if name not in cached_data}:
                with suppress(StaleJobError):
                    recordings = read_recordings(state, request.recording_ids)
                    yield ExtractionTask(request, recordings, missing_specs, passphrase)

    pool = state.get_component(TrainingPool)
    for request, extracted_data in pool.map_items(state, extract_features, iter_tasks(), is_bulk=is_bulk):
        data_by_request[request] |= extracted_data
        for name, data in extracted_data.items():
            cache.put((request, passphrase, configs[name]), data)
    return {request: data for request, data in data_by_request.items() if len(data) == len(specs)}


def load_labeled_probes(
    state: AppState, group_id: Id, sampled_speaker_ids: Sequence[Id], extractors: Sequence[FeatureExtractor]
) -> list[list[tuple[int, Probe]]]:
    """Return the group's labeled calls as `(target_index, probe)` pairs, for each of `extractors`.

    `target_index` is an index into `sampled_speaker_ids`, or `OUT_OF_SET` for any other caller.
    """
    probes_by_extractor: list[list[tuple[int, Probe]]] = [[] for _ in extractors]
    for speaker_id, full_utterance in iter_labeled_utterances(state, group_id):
        utterance = join_windows(get_windows(full_utterance))
        target_index = sampled_speaker_ids.index(speaker_id) if speaker_id in sampled_speaker_ids else OUT_OF_SET
        for probes, extractor in zip(probes_by_extractor, extractors, strict=True):
            probes.append(
                (target_index, Probe(0, utterance.get_features(extractor), utterance.seconds, utterance.snr_db))
            )
    return probes_by_extractor
