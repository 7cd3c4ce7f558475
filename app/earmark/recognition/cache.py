"""An in-memory cache of published models, validated against the database on every request."""

import threading
from dataclasses import dataclass, field

from sqlalchemy import bindparam, select

from earmark.base.cache import ThreadSafeCache
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.base.metrics import time_stage
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.recognition.loader import copy_without_speakers, load_snapshot
from earmark.recognition.snapshot import ModelSnapshot
from earmark.state.app_state import AppState

_GROUP_ROW_QUERY = select(Group.__table__).where(Group.__table__.c.name == bindparam("name"))


@dataclass(frozen=True)
class _CacheEntry:
    group_row: object  # the entry is current while the group's row equals this one
    group: Group
    snapshot: ModelSnapshot | None
    _filtered_snapshots: ThreadSafeCache[frozenset[Id], ModelSnapshot] = field(
        default_factory=lambda: ThreadSafeCache(max_size=1, ttl_s=60)
    )

    def exclude_speakers(self, speaker_ids: frozenset[Id]) -> ModelSnapshot | None:
        if not self.snapshot or not speaker_ids:
            return self.snapshot
        if not (filtered_snapshot := self._filtered_snapshots.get(speaker_ids)):
            filtered_snapshot = copy_without_speakers(self.snapshot, speaker_ids)
            self._filtered_snapshots.put(speaker_ids, filtered_snapshot)
        return filtered_snapshot


class ModelCache(ThreadSafeCache[str, _CacheEntry]):
    """Snapshots by group name.

    An idle group is evicted after an hour, and with it any speaker who was erased through another replica.
    """

    def __init__(self) -> None:
        super().__init__(max_size=1000, ttl_s=3600)
        self._load_locks = [threading.Lock() for _ in range(64)]  # concurrent requests load a group once

    def get_current_entry(self, state: AppState, group_name: str) -> _CacheEntry:
        with state.database.engine.connect() as connection:  # an ORM session would take several times as long
            group_row = connection.execute(_GROUP_ROW_QUERY, {"name": group_name}).first()
        if not group_row:
            self.delete(group_name)
        elif (entry := self.get(group_name)) and entry.group_row == group_row:
            self.put(group_name, entry)  # restarts the TTL
            return entry
        # The transaction begins under the lock, so it never sees an older state than the cached one.
        with self._load_locks[hash(group_name) % len(self._load_locks)], state.database.read() as session:
            group = require_group(session, group_name)
            previous_entry = self.get(group_name)
            snapshot = load_snapshot(state, session, group, previous_entry.snapshot if previous_entry else None)
            entry = _CacheEntry(group_row, group, snapshot)
            self.put(group_name, entry)
        return entry


def get_current_snapshot(state: AppState, group_name: str) -> tuple[Group, ModelSnapshot]:
    """Return the group and its models. Requests share both objects, and must not modify them."""
    with time_stage("models"):
        entry, expired_ids = _get_entry_and_expired_ids(state, group_name)
        group, snapshot = entry.group, entry.exclude_speakers(expired_ids)
    if group.n_speakers <= len(expired_ids):
        raise ApiError(ErrorCode.NO_SPEAKERS, f"Group {group.name!r} has no enrolled speakers.")
    if not snapshot or not _is_snapshot_usable(snapshot, group):
        failure_detail = f" {group.training_error}" if group.training_error else ""
        detail = f"Group {group.name!r} is not trained yet. Enroll with `wait=true`, or retry shortly.{failure_detail}"
        raise ApiError(ErrorCode.NOT_TRAINED, detail)
    return group, snapshot


def _get_entry_and_expired_ids(state: AppState, group_name: str) -> tuple[_CacheEntry, frozenset[Id]]:
    """Return the cache entry, and its speakers who have expired but whom the retention task has not erased yet."""
    while (entry := state.get_component(ModelCache).get_current_entry(state, group_name)).group.has_expired_speakers:
        with state.database.read() as session:
            # An erasure since the entry was read would remove its speakers from the query's result.
            if session.execute(_GROUP_ROW_QUERY, {"name": group_name}).first() == entry.group_row:
                expired_query = select(Speaker.id).where(Speaker.group_id == entry.group.id, ~build_unexpired_filter())
                return entry, frozenset(session.scalars(expired_query))
    return entry, frozenset()


def _is_snapshot_usable(snapshot: ModelSnapshot, group: Group) -> bool:
    """Return False for an empty or outdated snapshot.

    An outdated one would skip a passphrase that is now required, or has lost over half of its calibration cohort.
    """
    n_pseudo_impostors = len(next(iter(snapshot.subsystems.values())).pseudo_impostors)
    calibration_cohort_size = n_pseudo_impostors + len(snapshot.sampled_speaker_ids)
    has_sufficient_cohort = n_pseudo_impostors + len(snapshot.speakers) >= calibration_cohort_size / 2
    is_same_mode = snapshot.training_config.passphrase == (group.settings["mode"] == "passphrase")
    return bool(snapshot.speakers) and has_sufficient_cohort and is_same_mode
