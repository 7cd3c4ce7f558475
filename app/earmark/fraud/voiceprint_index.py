"""A group's decrypted voiceprints in memory, brought up to date on each use by comparing keys with the database."""

import threading
from dataclasses import dataclass
from itertools import batched

import numpy as np
from sqlalchemy import String, cast, func, select
from sqlalchemy.orm import Session

from earmark.base.cache import ThreadSafeCache
from earmark.base.ids import Id
from earmark.db.tables.fraud import ListedVoiceprint, RetainedVoiceprint
from earmark.fraud.voiceprints import decrypt_voiceprints
from earmark.state.app_state import AppState
from earmark_core.arrays import Ints
from earmark_core.decision.linking import Voiceprints

type VoiceprintTable = type[RetainedVoiceprint | ListedVoiceprint]

MAX_KEYS_PER_QUERY = 5000


@dataclass(frozen=True, eq=False)
class VoiceprintIndex:
    keys: Ints  # the `index_key` of each voiceprint
    voiceprints: Voiceprints

    def select_rows(self, indices: Ints) -> VoiceprintIndex:
        return VoiceprintIndex(self.keys[indices], self.voiceprints.select_rows(indices))


class VoiceprintIndexCache(ThreadSafeCache[tuple[VoiceprintTable, Id, str], VoiceprintIndex]):
    """An idle index is evicted after an hour, and with it the voiceprints that were erased since its last use."""

    def __init__(self) -> None:
        super().__init__(max_size=1000, ttl_s=3600)
        self.load_locks = [threading.Lock() for _ in range(64)]  # concurrent requests load an index once


def load_index(state: AppState, table: VoiceprintTable, group_id: Id, network: str) -> VoiceprintIndex | None:
    """Return the group's voiceprints of `network`, or None if it has none. Only new rows are read and decrypted."""
    cache, cache_key = state.get_component(VoiceprintIndexCache), (table, group_id, network)
    # One string, because a Python object for each row would take longer than the search.
    keys_query = select(func.aggregate_strings(cast(table.index_key, String), ","))
    with cache.load_locks[hash(cache_key) % len(cache.load_locks)], state.database.read() as session:
        index = cache.get(cache_key)
        if not (keys_text := session.scalar(keys_query.where(table.group_id == group_id, table.network == network))):
            cache.delete(cache_key)
            return None
        stored_keys = np.fromstring(keys_text, np.int64, sep=",")
        new_keys = stored_keys
        if index:
            is_new = ~np.isin(stored_keys, index.keys, assume_unique=True)
            new_keys = stored_keys[is_new]
            if len(stored_keys) - len(new_keys) < len(index.keys):
                index = index.select_rows(np.flatnonzero(np.isin(index.keys, stored_keys, assume_unique=True)))
        if index is None or len(new_keys) > len(stored_keys) / 2:
            index = _read_rows(state, session, table, group_id, network, None)
        elif len(new_keys):
            parts = [index]
            for keys in batched(new_keys.tolist(), MAX_KEYS_PER_QUERY, strict=False):
                parts.append(_read_rows(state, session, table, group_id, network, keys))
            voiceprints = Voiceprints.concatenate([part.voiceprints for part in parts])
            index = VoiceprintIndex(np.concatenate([part.keys for part in parts]), voiceprints)
        cache.put(cache_key, index)
    return index


def _read_rows(
    state: AppState, session: Session, table: VoiceprintTable, group_id: Id, network: str, keys: tuple[int, ...] | None
) -> VoiceprintIndex:
    """Read the rows with `keys`, or else all of the group's rows of `network`."""
    statement = select(table.index_key, table.speech_seconds, table.embedding).where(
        table.index_key.in_(keys) if keys else (table.group_id == group_id) & (table.network == network)
    )
    row_keys, seconds, ciphertexts = zip(*session.connection().execute(statement).all(), strict=True)
    embeddings = decrypt_voiceprints(state.cipher, ciphertexts, group_id)
    return VoiceprintIndex(np.array(row_keys), Voiceprints(embeddings, np.array(seconds, np.float32)))
