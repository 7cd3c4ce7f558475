"""The task with which every core of every worker takes shards of any group's backlog or refit."""

import random
from contextlib import suppress

from sqlalchemy import select

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ModelVersion, RefitJob
from earmark.state.app_state import AppState
from earmark.training.features import StaleJobError
from earmark.training.fitting import SHARD_SIZE
from earmark.training.job import plan_training
from earmark.training.pool import PoolStoppedError
from earmark.training.shards import run_backlog_shard, run_refit_shard


def run_next_shard(state: AppState) -> bool:
    """Run one shard, and return whether there was any. Backlogs precede refits.

    A group whose job is failing is left to that job, which records the error and backs off.
    """
    backlog_query = select(Group.id).where(
        Group.stale_since.is_not(None),
        Group.version_id.is_not(None),
        Group.training_error.is_(None),
        Group.revision - Group.trained_revision >= SHARD_SIZE,
    )
    refit_query = select(RefitJob.group_id).where(RefitJob.version_id.is_not(None), RefitJob.training_error.is_(None))
    with state.database.read() as session:
        backlog_ids, refit_ids = session.scalars(backlog_query).all(), session.scalars(refit_query).all()
    for run_shard, group_ids in ((_share_backlog, backlog_ids), (_share_refit, refit_ids)):
        for group_id in random.sample(group_ids, len(group_ids)):  # so that the groups share the cores
            with suppress(StaleJobError, PoolStoppedError):
                if run_shard(state, group_id):
                    return True
    return False


def _share_backlog(state: AppState, group_id: Id) -> bool:
    plan = plan_training(state, group_id)
    if not plan.version or plan.should_refit_inline:
        return False
    return run_backlog_shard(state, plan.group, plan.version, min_size=SHARD_SIZE)


def _share_refit(state: AppState, group_id: Id) -> bool:
    with state.database.read() as session:
        group, refit = session.get(Group, group_id), session.get(RefitJob, group_id)
        if not (group and group.version_id and refit and refit.version_id):
            return False
        active_version = session.get_one(ModelVersion, group.version_id)
        staged_version = session.get_one(ModelVersion, refit.version_id)
    return run_refit_shard(state, group, active_version, staged_version)
