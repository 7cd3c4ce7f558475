"""Keyset pagination, newest first."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, UnaryExpression, select, true, tuple_
from sqlalchemy.orm import InstrumentedAttribute

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id

EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
# A cursor is a UUIDv8, whose fields have 48, 12 and 62 bits. The first two hold a time, and the last an ID's prefix.
CURSOR_VERSION, LOW_TIME_BITS, ID_PREFIX_BITS = 8, 12, 62
MAX_MICROSECONDS = (datetime.max.replace(tzinfo=UTC) - EPOCH) // MICROSECOND


@dataclass(frozen=True)
class NewestFirstOrder:
    """A table's sort key. A cursor holds the key itself, so it stays valid if its row is deleted."""

    time_column: InstrumentedAttribute[datetime]
    id_column: InstrumentedAttribute[Id]

    @property
    def clauses(self) -> tuple[UnaryExpression[datetime], UnaryExpression[Id]]:
        return self.time_column.desc(), self.id_column.desc()

    def build_cursor_filter(self, cursor: Id | None) -> ColumnElement[bool]:
        """Select the rows that follow `cursor`, or all rows if it is None.

        `cursor` may also be a row's ID, which is the `next` of release 0.1.0. No row follows an unknown ID.
        """
        if not cursor:
            return true()
        sort_key = tuple_(self.time_column, self.id_column)
        if cursor.version == CURSOR_VERSION:
            return sort_key < _decode_cursor(cursor)
        timestamp = select(self.time_column).where(self.id_column == cursor).correlate(None).scalar_subquery()
        return sort_key < tuple_(timestamp, cursor)

    def split_page[T](self, items: Sequence[T], limit: int) -> tuple[list[T], Id | None]:
        """Return the page and the next cursor, given up to `limit` + 1 items with the key's attributes."""
        if len(items) <= limit:
            return list(items), None
        timestamp, row_id = (getattr(items[limit - 1], column.key) for column in (self.time_column, self.id_column))
        return list(items[:limit]), _encode_cursor(timestamp, row_id)


def _encode_cursor(timestamp: datetime, row_id: Id) -> Id:
    high_time, low_time = divmod((timestamp - EPOCH) // MICROSECOND, 1 << LOW_TIME_BITS)
    return uuid.uuid8(high_time, low_time, row_id.int >> (128 - ID_PREFIX_BITS))


def _decode_cursor(cursor: Id) -> tuple[datetime, Id]:
    microseconds = cursor.int >> 80 << LOW_TIME_BITS | (cursor.int >> 64) % (1 << LOW_TIME_BITS)
    if microseconds > MAX_MICROSECONDS:
        raise ApiError(ErrorCode.INVALID_REQUEST, f"`after` must be the `next` of a previous page; got {cursor}.")
    return EPOCH + microseconds * MICROSECOND, Id(int=cursor.int % (1 << ID_PREFIX_BITS) << (128 - ID_PREFIX_BITS))
