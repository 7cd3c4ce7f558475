"""Limits on the requests per minute of each key or person, enforced across all replicas.

The counter is in the database, the only state that replicas share. A process reserves 1% of a window's tokens at a
time, so that few requests wait for the database.
"""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from fastapi.concurrency import run_in_threadpool

from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ErrorCode, TooManyRequestsError
from earmark.db.connection import Database
from earmark.db.tables.access import RateLimitWindow

RATE_LIMIT_WINDOW = timedelta(minutes=1)
RESERVATIONS_PER_WINDOW = 100


@dataclass
class _TokenReservation:
    token_count: int = 0
    expires_at: datetime = field(default_factory=get_utc_now)
    is_window_exhausted: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class RateLimiter:
    def __init__(self) -> None:
        self._reservations: dict[str, _TokenReservation] = defaultdict(_TokenReservation)

    async def consume_token(self, database: Database, principal: Principal) -> None:
        if not (limit := principal.calls_per_minute):
            return
        key = str(principal.key_id or "admin")
        reservation = self._reservations[key]
        async with reservation.lock:
            needs_tokens = not reservation.token_count and not reservation.is_window_exhausted
            if reservation.expires_at <= get_utc_now() or needs_tokens:
                token_count, expires_at, is_exhausted = await run_in_threadpool(_reserve_tokens, database, key, limit)
                reservation.token_count = token_count
                reservation.expires_at = expires_at
                reservation.is_window_exhausted = is_exhausted
            if not reservation.token_count:
                subject = "person" if principal.grants else "key"
                detail = f"This {subject} is limited to {limit} requests per minute (`calls_per_minute`)."
                raise TooManyRequestsError(ErrorCode.RATE_LIMITED, detail, reservation.expires_at - get_utc_now())
            reservation.token_count -= 1


def _reserve_tokens(database: Database, key: str, limit: int) -> tuple[int, datetime, bool]:
    """Return the number of tokens reserved, the end of the window, and whether the window is now exhausted."""
    with database.write() as session:
        session.execute(database.insert_or_ignore(RateLimitWindow), {"key": key, "taken": 0, "ends_at": get_utc_now()})
        window = session.get_one(RateLimitWindow, key, with_for_update=True)
        if window.ends_at <= get_utc_now():
            window.taken, window.ends_at = 0, get_utc_now() + RATE_LIMIT_WINDOW
        token_count = max(0, min(math.ceil(limit / RESERVATIONS_PER_WINDOW), limit - window.taken))
        window.taken += token_count
    return token_count, window.ends_at, window.taken >= limit
