"""Shards: a few speakers of a group's backlog or refit, which any thread of any worker can lease and fit.

A shard's models are stored as soon as they are fitted, in any order, so a crash loses only the shards in progress. The
group's own job advances `trained_revision` or activates the refit, once no earlier speaker is left.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import numpy as np
from sqlalchemy import Select, exists, select
from sqlalchemy.orm import Session, aliased

from earmark.base.cache import ThreadSafeCache
from earmark.base.ids import Id
from earmark.db.leases import BatchLease
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import HAS_USABLE_RECORDING, Speaker
from earmark.db.tables.training import ModelVersion, SpeakerModel
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark.training.attempts import begin_worker_transaction
from earmark.training.computations import list_subsystems_to_extract
from earmark.training.features import StaleJobError
from earmark.training.fitting import SHARD_SIZE, fit_unsampled_speakers
from earmark.training.policy import should_defer_classifiers
from earmark.training.publishing import ModelPublisher, read_speaker_models, read_subsystems
from earmark.training.storage import EMBEDDINGS_KEY
from earmark_core.arrays import Arrays

REUSING_SHARD_SIZE = 500  # where no recording is needed; the transaction blocks enrollments while it holds the lock
MAX_INLINE_SPEAKERS = 2
LEASE_DURATION = timedelta(seconds=15)
BACKLOG_LEASE = BatchLease(Speaker.id, Speaker.training_leased_until, LEASE_DURATION)
REFIT_LEASE = BatchLease(Speaker.id, Speaker.refit_leased_until, LEASE_DURATION)
LEASED_RETRY_DELAY = timedelta(seconds=0.25)  # of a job whose remaining speakers are all leased by others


@dataclass
class _VersionContext:
    background_models: Mapping[str, Arrays]
    refit_cursor: int = 0  # the revision at which this process resumes its search for speakers to refit


class VersionCache(ThreadSafeCache[Id, _VersionContext]):
    """What the shards of one version share. The TTL bounds how long a replaced version stays in memory."""

    def __init__(self) -> None:
        super().__init__(max_size=8, ttl_s=300)


def select_pending_speakers(group: Group) -> Select[Id, int]:
    """Select the ID and revision of the speakers whose model in the active version is missing or outdated."""
    is_trained = exists().where(
        SpeakerModel.speaker_id == Speaker.id,
        SpeakerModel.version_id == group.version_id,
        SpeakerModel.revision >= Speaker.revision,
    )
    return (
        select(Speaker.id, Speaker.revision)
        .where(Speaker.group_id == group.id, Speaker.revision > group.trained_revision)
        .where(HAS_USABLE_RECORDING, ~is_trained)
        .order_by(Speaker.revision)
    )


def select_model_revisions(version: ModelVersion) -> Select[Id, int]:
    network_name = TrainingConfig.model_validate(version.recipe).network
    return select(SpeakerModel.speaker_id, SpeakerModel.revision).filter_by(version_id=version.id, method=network_name)


def select_outdated_speakers(active_version: ModelVersion, staged_version: ModelVersion) -> Select[Id, int]:
    """Select the ID and model revision of the speakers whose model in `staged_version` is missing or outdated."""
    staged_model = aliased(SpeakerModel)
    is_staged = exists().where(
        staged_model.version_id == staged_version.id,
        staged_model.method == EMBEDDINGS_KEY,
        staged_model.speaker_id == SpeakerModel.speaker_id,
        staged_model.revision >= SpeakerModel.revision,
    )
    return select_model_revisions(active_version).where(~is_staged)


def run_backlog_shard(state: AppState, group: Group, version: ModelVersion, min_size: int = 1) -> bool:
    """Train the oldest pending speakers that are not leased. Return False if there are fewer than `min_size`."""
    query = select_pending_speakers(group).limit(SHARD_SIZE)
    with BACKLOG_LEASE.hold_rows(state.database, partial(_lock_speakers, state, group), query, min_size) as revisions:
        if revisions:
            _fit_shard(state, group, version, revisions, {}, is_bulk=len(revisions) > MAX_INLINE_SPEAKERS)
    return bool(revisions)


def run_refit_shard(state: AppState, group: Group, active_version: ModelVersion, staged_version: ModelVersion) -> bool:
    """Fit outdated speakers for `staged_version`. Return False if none is left that is not leased."""
    reusable_names = _find_reusable_subsystems(state, active_version, staged_version)
    stored_names = set(reusable_names)
    if active_version.has_deferred_models:
        stored_names &= {*_get_primary_config(active_version).methods, EMBEDDINGS_KEY}
    needs_recordings = list_subsystems_to_extract(_get_shard_config(group, staged_version), stored_names)
    shard_size = SHARD_SIZE if needs_recordings else REUSING_SHARD_SIZE
    context = _get_version_context(state, staged_version)
    query = select_outdated_speakers(active_version, staged_version).join(Speaker).order_by(SpeakerModel.revision)
    for min_revision in dict.fromkeys([context.refit_cursor, 0]):
        candidates = query.where(SpeakerModel.revision >= min_revision).limit(shard_size)
        with REFIT_LEASE.hold_rows(state.database, partial(_lock_speakers, state, group), candidates) as revisions:
            if revisions:
                context.refit_cursor = max(revisions.values())
                with state.database.read() as session:
                    reusable_models = read_speaker_models(state, session, active_version.id, revisions, reusable_names)
                is_bulk = bool(needs_recordings) and len(revisions) > MAX_INLINE_SPEAKERS
                _fit_shard(state, group, staged_version, revisions, reusable_models, is_bulk=is_bulk)
                return True
    return False


def _fit_shard(
    state: AppState,
    group: Group,
    version: ModelVersion,
    revisions: Mapping[Id, int],
    reusable_models: Mapping[Id, Mapping[str, Arrays]],
    *,
    is_bulk: bool,
) -> None:
    training_config = _get_shard_config(group, version)
    background_models = _get_version_context(state, version).background_models
    speaker_models = fit_unsampled_speakers(
        state, training_config, background_models, list(revisions), reusable_models, is_bulk=is_bulk
    )
    publisher = ModelPublisher(state, group)
    with publisher.lock_group() as (session, _):
        if not (stored_version := session.get(ModelVersion, version.id)):
            raise StaleJobError
        if training_config != TrainingConfig.model_validate(version.recipe):
            stored_version.has_deferred_models = True
        stored_query = select_model_revisions(version).where(SpeakerModel.speaker_id.in_(speaker_models))
        for speaker_id, stored_revision in session.execute(stored_query).all():
            if stored_revision >= revisions[speaker_id]:  # this worker outlived its lease
                del speaker_models[speaker_id]
        publisher.write_speaker_models(session, version.id, speaker_models, revisions)


def _get_primary_config(version: ModelVersion) -> TrainingConfig:
    return TrainingConfig.model_validate(version.recipe).drop_secondary_methods()


def _get_shard_config(group: Group, version: ModelVersion) -> TrainingConfig:
    """Return the configuration of `version`, without the methods that `deferred_models` fits on demand."""
    if should_defer_classifiers(group, version):
        return _get_primary_config(version)
    return TrainingConfig.model_validate(version.recipe)


@contextmanager
def _lock_speakers(state: AppState, group: Group) -> Iterator[Session]:
    """Begin a transaction with the group's lock, which precedes the locks of its speakers."""
    with begin_worker_transaction(state) as session:
        session.execute(select(Group.id).filter_by(id=group.id).with_for_update())
        yield session


def _get_version_context(state: AppState, version: ModelVersion) -> _VersionContext:
    cache = state.get_component(VersionCache)
    if not (context := cache.get(version.id)):
        with state.database.read() as session:
            subsystems = read_subsystems(state, session, version)
        if not subsystems:  # the version was replaced
            raise StaleJobError
        context = _VersionContext({name: subsystem.model.background_model for name, subsystem in subsystems.items()})
        cache.put(version.id, context)
    return context


def _find_reusable_subsystems(state: AppState, old_version: ModelVersion, new_version: ModelVersion) -> list[str]:
    """Return the names under which the stored speaker models are identical in both versions."""
    old_config, new_config = (TrainingConfig.model_validate(version.recipe) for version in (old_version, new_version))
    if (old_config.passphrase, old_config.training_version) != (new_config.passphrase, new_config.training_version):
        return []
    old_models, new_models = (
        _get_version_context(state, version).background_models for version in (old_version, new_version)
    )
    names = [
        name
        for name, spec in new_config.methods.items()
        if old_config.methods.get(name) == spec and _are_arrays_equal(old_models[name], new_models[name])
    ]
    is_same_network = (
        old_config.network == new_config.network
        and old_config.methods[old_config.network].features == new_config.methods[new_config.network].features
    )
    return [*names, EMBEDDINGS_KEY] if is_same_network else names


def _are_arrays_equal(left: Arrays, right: Arrays) -> bool:
    return left.keys() == right.keys() and all(np.array_equal(left[name], right[name]) for name in left)
