"""A thread-safe TTL cache."""

import threading
from collections.abc import Callable

from cachetools import TTLCache


class ThreadSafeCache[KeyT, ValueT]:
    """A `cachetools.TTLCache` guarded by a lock. `max_size` counts entries, or the units of `get_size`."""

    def __init__(self, max_size: int, ttl_s: float, get_size: Callable[[ValueT], int] | None = None) -> None:
        self._entries: TTLCache[KeyT, ValueT] = TTLCache(max_size, ttl_s, getsizeof=get_size)
        self._lock = threading.Lock()

    def get(self, key: KeyT) -> ValueT | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: KeyT, value: ValueT) -> None:
        with self._lock:
            self._entries[key] = value

    def delete(self, key: KeyT) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def evict_expired(self) -> None:
        with self._lock:
            self._entries.expire()

    def evict_all(self) -> None:
        with self._lock:
            self._entries.clear()
