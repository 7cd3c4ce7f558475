"""Classification of database outages."""

import logging
import sqlite3

from sqlalchemy import exc

from earmark.base.errors import ApiError, ErrorCode

log = logging.getLogger(__name__)

# Postgres reports some failed writes, such as those to a read-only standby, as `InternalError`.
# `TimeoutError` is an exhausted connection pool.
DATABASE_OUTAGE_ERRORS = (exc.OperationalError, exc.InternalError, exc.TimeoutError)
UNWRITABLE_SQLSTATES = ("25006", "53100", "58030")  # read_only_sql_transaction, disk_full and io_error


def is_storage_unwritable(error: Exception) -> bool:
    """Return whether a write failed on a database that is reachable, as on a full disk or a read-only standby."""
    cause = error.orig if isinstance(error, exc.DBAPIError) else None
    return isinstance(cause, sqlite3.OperationalError) or getattr(cause, "sqlstate", None) in UNWRITABLE_SQLSTATES


def describe_outage(error: Exception) -> str:
    """Return the driver's message, without the SQL statement."""
    return str(error.orig if isinstance(error, exc.DBAPIError) else error)


def to_api_error(error: Exception) -> ApiError:
    """Return an `ApiError` unchanged, and map other exceptions to `database_unavailable` or `internal_error`."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, DATABASE_OUTAGE_ERRORS):
        log.error("The database failed: %s", describe_outage(error))
        return ApiError(ErrorCode.DATABASE_UNAVAILABLE, "The database is temporarily unavailable.")
    return ApiError(ErrorCode.INTERNAL_ERROR, "An internal error occurred. See the service log for the cause.")
