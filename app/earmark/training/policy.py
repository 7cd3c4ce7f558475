"""Scheduling rules for training a group and for refitting its group model."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import exists, func, or_, select
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.connection import Database
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import ModelVersion, RefitJob
from earmark.engines.training_config import TrainingConfig
from earmark.schemas.groups import GroupSettings
from earmark_core.decision.subsystems import MIN_COHORT_SIZE

SAMPLE_SIZE = 100  # speakers that a group model is fitted on
SMALL_GROUP_SIZE = 50  # refitted after every change, or burst of changes
LARGE_GROUP_SIZE = 200  # above this, refits run in the background and classifiers score only a shortlist
REFIT_CHANGED_FRACTION = 0.25  # of the group, changed since a fit whose sample was not full
REFIT_GROWTH_FACTOR = 10  # growth at which a full sample is redrawn, in case it is unrepresentative
REFIT_AFTER_ERASURE = timedelta(hours=12)  # until it starts, so that it can end within 24 hours
DEBOUNCE_DELAY = timedelta(seconds=0.5)  # lets a burst of enrollments share one job
MAX_DEBOUNCE_DELAY = timedelta(seconds=2)  # continuous enrollment cannot postpone the job indefinitely
MAX_BURST_GAP = timedelta(seconds=2)  # between two enrollments of a burst
MAX_BURST_WAIT_S = 60  # of a refit for the end of a burst, during which it extracts features
DEFERRED_REFIT_DELAY = timedelta(seconds=5)  # after the last speaker who was trained alone


def needs_refit(session: Session, group: Group, version: ModelVersion, training_config: TrainingConfig) -> bool:
    if group.refit_revision > version.revision or TrainingConfig.model_validate(version.recipe) != training_config:
        return True
    if version.has_deferred_models and not should_defer_classifiers(group, version):
        return True
    if group.refit_due_at and group.refit_due_at <= get_utc_now() and contains_erased_data(session, group, version):
        return True
    is_small = group.n_speakers <= SMALL_GROUP_SIZE or training_config.get_speaker_limit()
    if not is_small and len(version.sample) >= SAMPLE_SIZE:
        return exceeds_growth_limit(group, version)
    changed_count_query = select(func.count()).where(Speaker.group_id == group.id, Speaker.revision > version.revision)
    n_changed = session.scalars(changed_count_query).one()
    if is_small:
        return n_changed > 0 or group.erased_revision > version.revision
    return max(n_changed, version.n_speakers - group.n_speakers) >= REFIT_CHANGED_FRACTION * version.n_speakers


def should_defer_classifiers(group: Group, version: ModelVersion) -> bool:
    """Return whether speakers are trained without the classifiers that nobody has configured or used."""
    return (
        group.n_speakers > LARGE_GROUP_SIZE
        and not version.are_classifiers_used
        and GroupSettings(**group.settings).classifiers == GroupSettings().classifiers
    )


def can_defer_refit(session: Session, group: Group, version: ModelVersion, training_config: TrainingConfig) -> bool:
    """Return whether a small group's new speakers are trained alone, and its refit follows in the background.

    This applies to a burst that continues after a fit, as it does if the client waits for each speaker's training.
    """
    is_burst = group.stale_since and group.stale_since <= version.created_at + MAX_BURST_GAP
    return bool(
        (is_burst or group.rebuilding)
        and group.n_speakers <= SMALL_GROUP_SIZE
        and len(version.sample) >= MIN_COHORT_SIZE  # a smaller sample is calibrated on pseudo-impostors
        and version.n_speakers < group.n_speakers < (1 + REFIT_CHANGED_FRACTION) * version.n_speakers
        and max(group.refit_revision, group.erased_revision) <= version.revision
        and not group.refit_due_at
        and not training_config.get_speaker_limit()
        and TrainingConfig.model_validate(version.recipe) == training_config
    )


def get_burst_timeout_s(group: Group) -> float:
    """Return how much longer the group must stay unchanged before a burst of changes counts as ended."""
    change_count = group.revision - group.trained_revision
    if change_count < 2 or not group.stale_since:
        return 0
    mean_gap = (group.changed_at - group.stale_since) / (change_count - 1)
    return max(0, (group.changed_at + min(3 * mean_gap, MAX_BURST_GAP) - get_utc_now()).total_seconds())


def is_other_group_waiting(database: Database, group: Group) -> bool:
    """Return whether a group that changed after `group` is overdue, and no worker has started its job."""
    statement = select(Group.id).where(
        Group.stale_since > (group.stale_since or group.changed_at),
        Group.stale_since <= get_utc_now() - MAX_DEBOUNCE_DELAY,
        Group.attempts == 0,
        Group.id != group.id,
    )
    with database.read() as session:
        return session.scalar(statement.limit(1)) is not None


def exceeds_growth_limit(group: Group, version: ModelVersion) -> bool:
    return group.n_speakers >= REFIT_GROWTH_FACTOR * version.n_speakers


def contains_erased_data(session: Session, group: Group, version: ModelVersion) -> bool:
    """Return whether `version` was fitted on a speaker or a recording that has since been erased."""
    if group.erased_revision <= version.revision:
        return False
    training_speaker_ids = {Id(hex_id) for hex_id in (*version.sample, *version.callers)}
    intact_count_query = select(func.count()).where(
        Speaker.id.in_(training_speaker_ids), Speaker.erased_revision <= version.revision
    )
    return session.scalars(intact_count_query).one() < len(training_speaker_ids)


def find_due_groups(database: Database) -> Sequence[Id]:
    """Return the groups that need training, longest stale first. Revisions determine this, not a job queue.

    A group whose `refit_due_at` has passed gets a new revision, so that a later call returns it.
    """
    current_time = get_utc_now()
    is_refitting = exists().where(RefitJob.group_id == Group.id)
    erasure_refit_query = select(Group).where(
        Group.refit_due_at <= current_time, Group.stale_since.is_(None), ~is_refitting
    )
    is_debounced = or_(
        Group.changed_at <= current_time - DEBOUNCE_DELAY,
        Group.stale_since <= current_time - MAX_DEBOUNCE_DELAY,
        Group.n_speakers > LARGE_GROUP_SIZE,
    )
    stale_query = select(Group.id).where(Group.stale_since.is_not(None), Group.retry_at <= current_time, is_debounced)
    with database.read() as session:
        due_group_ids = session.scalars(stale_query.order_by(Group.stale_since)).all()
        has_erasure_refit = session.scalar(erasure_refit_query.limit(1)) is not None
    if has_erasure_refit:
        with database.write() as session:
            for group in session.scalars(erasure_refit_query.with_for_update(of=Group)):
                group.increment_revision()
    return due_group_ids


def find_due_refits(database: Database) -> Sequence[Id]:
    with database.read() as session:
        statement = select(RefitJob.group_id).where(RefitJob.retry_at <= get_utc_now()).order_by(RefitJob.retry_at)
        return session.scalars(statement).all()
