"""The training job, shared by both worker types. It tolerates duplicate, late and interrupted runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import HAS_USABLE_RECORDING, Speaker
from earmark.db.tables.training import ModelVersion, RefitJob, SpeakerModel
from earmark.engines.networks import read_current_digests
from earmark.engines.training_config import TrainingConfig, build_training_config
from earmark.schemas.groups import GroupSettings
from earmark.state.app_state import AppState
from earmark.training.attempts import mark_job_succeeded
from earmark.training.computations import SpeakerModels
from earmark.training.features import StaleJobError
from earmark.training.fitting import (
    GroupFitResult,
    fit_group,
    fit_unsampled_speakers,
    is_bulk_fit,
    load_sample_features,
)
from earmark.training.legacy_recordings import LEGACY_TRAINING_VERSION, hold_doubtful_recordings
from earmark.training.policy import (
    DEFERRED_REFIT_DELAY,
    LARGE_GROUP_SIZE,
    MAX_BURST_WAIT_S,
    SAMPLE_SIZE,
    can_defer_refit,
    get_burst_timeout_s,
    is_other_group_waiting,
    needs_refit,
)
from earmark.training.publishing import ModelPublisher, activate_version
from earmark.training.shards import LEASED_RETRY_DELAY, MAX_INLINE_SPEAKERS, run_backlog_shard, select_pending_speakers
from earmark_core.decision.training_data import subsample_evenly


@dataclass(frozen=True)
class TrainingPlan:
    group: Group
    version: ModelVersion | None  # the active one
    training_config: TrainingConfig
    is_outdated: bool  # the group model needs a refit
    is_refit_deferred: bool
    should_refit_inline: bool
    speaker_ids: Sequence[Id]  # of an inline refit
    revision: int  # that an inline refit completes


def plan_training(state: AppState, group_id: Id) -> TrainingPlan:
    with state.database.read() as session:
        if not (group := session.get(Group, group_id)):
            raise StaleJobError
        training_config = build_training_config(GroupSettings(**group.settings), read_current_digests(session))
        version = session.get(ModelVersion, group.version_id) if group.version_id else None
        for spec in TrainingConfig.model_validate(version.recipe).methods.values() if version else ():
            state.extractors.build_subsystem_config(spec)  # a worker that lacks a network must not replace its models
        is_outdated = not version or needs_refit(session, group, version, training_config)
        is_deferred = version is not None and is_outdated and can_defer_refit(session, group, version, training_config)
        trained_ids = _get_trained_speaker_ids(session, version) if version and is_outdated else []
        is_inline = is_outdated and not is_deferred and len(trained_ids) <= LARGE_GROUP_SIZE
        speaker_ids: Sequence[Id] = []
        revision = group.revision
        if is_inline:
            changed_ids, revision = _get_changed_speaker_ids(session, group, LARGE_GROUP_SIZE)
            statement = select(Speaker.id).where(Speaker.id.in_({*trained_ids, *changed_ids}))
            speaker_ids = session.scalars(statement.order_by(Speaker.created_at)).all()
    return TrainingPlan(group, version, training_config, is_outdated, is_deferred, is_inline, speaker_ids, revision)


def train_group(state: AppState, group_id: Id) -> None:
    """Advance the group's models to its current revision, or by one shard toward it."""
    plan = plan_training(state, group_id)
    stored_config = TrainingConfig.model_validate(plan.version.recipe) if plan.version else plan.training_config
    if stored_config.training_version == LEGACY_TRAINING_VERSION and not plan.group.rebuilding:
        hold_doubtful_recordings(state, group_id)
    plan = _wait_for_burst_end(state, plan)
    if plan.version and not plan.should_refit_inline:
        _advance_backlog(state, plan, plan.version)
        return
    publisher, training_config, speaker_ids = ModelPublisher(state, plan.group), plan.training_config, plan.speaker_ids
    if not speaker_ids:
        _publish_models(publisher, plan.revision, None, {})
        return
    sampled_ids = speaker_ids if training_config.get_speaker_limit() else subsample_evenly(speaker_ids, SAMPLE_SIZE)
    fit_result = fit_group(state, group_id, training_config, sampled_ids)
    unsampled_ids = [speaker_id for speaker_id in speaker_ids if speaker_id not in fit_result.speaker_models]
    background_models = {name: subsystem.model.background_model for name, subsystem in fit_result.subsystems.items()}
    unsampled_models = fit_unsampled_speakers(
        state, training_config, background_models, unsampled_ids, {}, is_bulk=len(speaker_ids) > SAMPLE_SIZE
    )
    _publish_models(publisher, plan.revision, fit_result, {**fit_result.speaker_models, **unsampled_models})


def _wait_for_burst_end(state: AppState, plan: TrainingPlan) -> TrainingPlan:
    """Extract the features of an inline refit while speakers keep arriving, so that the burst needs only one fit.

    The wait occupies the worker's training queue, so it ends when another group needs that queue. A small batch
    runs on this thread alone, so it is short: the group may meanwhile become large enough for the training pool.
    """
    deadline = time.monotonic() + MAX_BURST_WAIT_S
    loaded_count = len(plan.version.sample) if plan.version else 0
    while 0 < (speaker_count := len(plan.speaker_ids)) < SAMPLE_SIZE and time.monotonic() < deadline:
        loaded_count = speaker_count if is_bulk_fit(speaker_count) else loaded_count + MAX_INLINE_SPEAKERS
        load_sample_features(state, plan.training_config, plan.speaker_ids[:loaded_count])
        loaded_count = min(loaded_count, speaker_count)
        plan = plan_training(state, plan.group.id)
        if len(plan.speaker_ids) <= loaded_count and (timeout_s := get_burst_timeout_s(plan.group)):
            time.sleep(timeout_s)
            plan = plan_training(state, plan.group.id)
        if len(plan.speaker_ids) <= loaded_count or is_other_group_waiting(state.database, plan.group):
            break
    return plan


def _advance_backlog(state: AppState, plan: TrainingPlan, version: ModelVersion) -> None:
    """Run one shard, and advance `trained_revision` past every speaker that this or another worker has trained."""
    has_run_shard = run_backlog_shard(state, plan.group, version)
    with ModelPublisher(state, plan.group).lock_group() as (session, group):
        first_pending = session.execute(select_pending_speakers(group).limit(1)).first()
        revision = min(plan.group.revision, first_pending.revision - 1) if first_pending else plan.group.revision
        activate_version(session, group, version)
        _set_trained_revision(group, max(revision, group.trained_revision), plan.group)
        if revision < plan.group.revision and not has_run_shard:
            group.retry_at += LEASED_RETRY_DELAY
        if plan.is_outdated:
            refit = session.get(RefitJob, group.id) or RefitJob(group_id=group.id)
            if plan.is_refit_deferred:
                refit.retry_at = get_utc_now() + DEFERRED_REFIT_DELAY
            session.add(refit)


def _get_trained_speaker_ids(session: Session, version: ModelVersion) -> Sequence[Id]:
    """Return the speakers that have a model in `version`, at most `LARGE_GROUP_SIZE + 1` of them."""
    network_name = TrainingConfig.model_validate(version.recipe).network
    statement = select(SpeakerModel.speaker_id).filter_by(version_id=version.id, method=network_name)
    return session.scalars(statement.limit(LARGE_GROUP_SIZE + 1)).all()


def _get_changed_speaker_ids(session: Session, group: Group, limit: int) -> tuple[Sequence[Id], int]:
    """Return about `limit` changed speakers, those with the oldest changes, and the revision that they complete."""
    since_revision = group.trained_revision if group.version_id else 0
    pending_conditions = Speaker.group_id == group.id, Speaker.revision > since_revision
    revisions_query = select(Speaker.revision).where(*pending_conditions).order_by(Speaker.revision)
    boundary_revisions = session.scalars(revisions_query.slice(limit - 1, limit + 1)).all()
    revision = boundary_revisions[0] if len(boundary_revisions) == 2 else group.revision
    statement = select(Speaker.id).where(*pending_conditions, Speaker.revision <= revision, HAS_USABLE_RECORDING)
    return session.scalars(statement).all(), revision


def _publish_models(
    publisher: ModelPublisher,
    revision: int,
    fit_result: GroupFitResult | None,
    speaker_models: Mapping[Id, SpeakerModels],
) -> None:
    """Replace the group's versions, by compare-and-set on its `version_id` and `trained_revision`."""
    initial_group = publisher.initial_group
    with publisher.lock_group() as (session, group):
        if group.trained_revision != initial_group.trained_revision:
            raise StaleJobError
        version = publisher.add_version(session, fit_result) if fit_result else None
        is_replaced = ModelVersion.id != (version.id if version else None)
        session.execute(delete(ModelVersion).where(ModelVersion.group_id == group.id, is_replaced))
        if version:
            publisher.write_speaker_models(session, version.id, speaker_models, dict.fromkeys(speaker_models, revision))
        activate_version(session, group, version)
        _set_trained_revision(group, revision, initial_group)
    if initial_group.refit_due_at:
        publisher.state.database.checkpoint_wal()


def _set_trained_revision(group: Group, revision: int, initial_group: Group) -> None:
    group.trained_revision = revision
    if revision >= initial_group.revision:
        group.stale_since = None if group.revision == revision else group.changed_at
    mark_job_succeeded(group)
