"""Background refit of a large group, in short steps that can resume after a crash.

The active version continues to serve requests and accept new speakers. A staged version is backfilled from it, and is
activated once it is up to date, in shards that all workers share. Each staged speaker model has the revision of the
active one that it replaces.
"""

import contextlib
import time
from collections.abc import Iterator

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import GroupModel, ModelVersion, RefitJob, SpeakerModel
from earmark.engines.networks import read_current_digests
from earmark.engines.training_config import TrainingConfig, build_training_config
from earmark.schemas.groups import GroupSettings
from earmark.state.app_state import AppState
from earmark.training.attempts import mark_job_succeeded
from earmark.training.features import StaleJobError
from earmark.training.fitting import fit_group
from earmark.training.policy import SAMPLE_SIZE, exceeds_growth_limit, needs_refit
from earmark.training.publishing import ModelPublisher, activate_version
from earmark.training.shards import (
    LEASED_RETRY_DELAY,
    run_refit_shard,
    select_model_revisions,
    select_outdated_speakers,
)
from earmark_core.decision.training_data import subsample_evenly

STEP_TIME_BUDGET_S = 5
PURGE_BATCH_SIZE = 2000  # per transaction, which blocks enrollments while it holds the group's lock


def refit_group(state: AppState, group_id: Id) -> None:
    """Run the next step of the group's refit."""
    with state.database.read() as session:
        group, refit = session.get(Group, group_id), session.get(RefitJob, group_id)
        if not (group and refit):
            raise StaleJobError
        training_config = build_training_config(GroupSettings(**group.settings), read_current_digests(session))
        versions = session.scalars(select(ModelVersion).filter_by(group_id=group_id))
        unused_versions = {version.id: version for version in versions}
        active_version = unused_versions.pop(group.version_id, None) if group.version_id else None
        staged_version = unused_versions.pop(refit.version_id, None) if refit.version_id else None
        is_refit_needed = active_version and needs_refit(session, group, active_version, training_config)
    step = _RefitStep(ModelPublisher(state, group), refit.version_id)
    if unused_versions:
        step.purge_version(next(iter(unused_versions)))
    elif staged_version and (
        not is_refit_needed or TrainingConfig.model_validate(staged_version.recipe) != training_config
    ):
        step.discard_staged_version()
    elif active_version and staged_version:
        step.backfill_version(active_version, staged_version)
    elif active_version and is_refit_needed:
        step.stage_version(active_version, training_config)
    else:
        step.finish_refit()


class _RefitStep:
    def __init__(self, publisher: ModelPublisher, staged_id: Id | None) -> None:
        self._publisher = publisher
        self._state = publisher.state
        self._staged_id = staged_id

    @contextlib.contextmanager
    def _lock_refit(self) -> Iterator[tuple[Session, Group, RefitJob]]:
        with self._publisher.lock_group() as (session, group):
            refit = session.get(RefitJob, group.id, with_for_update=True)
            if not refit or refit.version_id != self._staged_id:
                raise StaleJobError
            mark_job_succeeded(refit)
            yield session, group, refit

    def stage_version(self, active_version: ModelVersion, training_config: TrainingConfig) -> None:
        """Fit a staged version. The previous sample is reused if possible, so unchanged subsystems stay identical."""
        group = self._publisher.initial_group
        with self._state.database.read() as session:
            ordered_query = select_model_revisions(active_version).join(Speaker).order_by(Speaker.created_at)
            revisions = dict(session.execute(ordered_query).all())
        previous_sample = [] if exceeds_growth_limit(group, active_version) else active_version.sample
        candidate_ids = [speaker_id for speaker_id in map(Id, previous_sample) if speaker_id in revisions]
        candidate_ids += subsample_evenly(list(revisions), SAMPLE_SIZE)
        sampled_speaker_ids = list(dict.fromkeys(candidate_ids))[:SAMPLE_SIZE]
        if not sampled_speaker_ids:
            self.finish_refit()
            return
        fit_result = fit_group(self._state, group.id, training_config, sampled_speaker_ids)
        with self._lock_refit() as (session, _, refit):
            refit.version_id = self._publisher.add_version(session, fit_result).id
            self._publisher.write_speaker_models(session, refit.version_id, fit_result.speaker_models, revisions)

    def backfill_version(self, active_version: ModelVersion, staged_version: ModelVersion) -> None:
        """Run shards for up to `STEP_TIME_BUDGET_S`, and activate `staged_version` if no speaker remains outdated."""
        deadline = time.monotonic() + STEP_TIME_BUDGET_S
        has_more_shards = True
        while has_more_shards and time.monotonic() < deadline:
            has_more_shards = run_refit_shard(
                self._state, self._publisher.initial_group, active_version, staged_version
            )
        with self._lock_refit() as (session, group, refit):
            if has_more_shards:
                return
            if session.execute(select_outdated_speakers(active_version, staged_version).limit(1)).first():
                refit.retry_at += LEASED_RETRY_DELAY
            else:
                activate_version(session, group, staged_version)
                refit.version_id = None
                session.execute(delete(GroupModel).filter_by(version_id=active_version.id))

    def discard_staged_version(self) -> None:
        with self._lock_refit() as (_, _, refit):
            refit.version_id = None

    def purge_version(self, version_id: Id) -> None:
        """Delete one batch of an unused version's speaker models or, if it has none, the version itself."""
        version_filter = SpeakerModel.version_id == version_id
        with self._lock_refit() as (session, _, _):
            batch_query = select(SpeakerModel.speaker_id).where(version_filter).limit(PURGE_BATCH_SIZE)
            speaker_ids = session.scalars(batch_query).all()
            if speaker_ids:
                session.execute(delete(SpeakerModel).where(version_filter, SpeakerModel.speaker_id.in_(speaker_ids)))
            else:
                session.execute(delete(ModelVersion).filter_by(id=version_id))

    def finish_refit(self) -> None:
        with self._lock_refit() as (session, group, refit):
            active_version = session.get(ModelVersion, group.version_id) if group.version_id else None
            training_config = build_training_config(GroupSettings(**group.settings), read_current_digests(session))
            # `train_group` requests no further refit while this row exists, so check again under the lock.
            if not (
                active_version
                and needs_refit(session, group, active_version, training_config)
                and session.execute(select_model_revisions(active_version).limit(1)).first()
            ):
                session.delete(refit)
        self._state.database.checkpoint_wal()
