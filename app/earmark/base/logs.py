"""Logging configuration: JSON Lines, or plain text on a terminal."""

import logging
import sys
import time
import traceback
from contextvars import ContextVar
from typing import Any, override

from pythonjsonlogger.json import JsonFormatter

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

# The message of any other exception type may contain an input value, such as a speaker's name.
SAFE_MESSAGE_EXCEPTIONS = (OSError, MemoryError, TypeError, AttributeError, NameError, ImportError, IndexError)
# At INFO level, uvicorn logs the path and query string of each WebSocket.
WARNING_LEVEL_LOGGERS = ("uvicorn", "httpx", "httpx2", "alembic", "procrastinate")


def format_redacted_exception(error: BaseException) -> str:
    """Format the tracebacks of `error` and its causes, omitting messages that may contain personal data."""
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    nested_errors = error.exceptions if isinstance(error, BaseExceptionGroup) else [cause] if cause else []
    message = f": {error}" if isinstance(error, SAFE_MESSAGE_EXCEPTIONS) else ""
    formatted_error = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__ + message
    return "\n".join([*map(format_redacted_exception, nested_errors), formatted_error])


class _TextFormatter(logging.Formatter):
    @override
    def formatException(self, info: Any) -> str:
        return format_redacted_exception(info[1])


class _JsonFormatter(_TextFormatter, JsonFormatter):
    converter = staticmethod(time.gmtime)
    default_time_format = "%Y-%m-%dT%H:%M:%S"
    default_msec_format = "%s.%03dZ"

    @override
    def process_log_record(self, log_data: dict[str, Any]) -> dict[str, Any]:
        if current_request_id := request_id.get():
            return log_data | {"request_id": current_request_id}
        return log_data


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    if sys.stderr.isatty():
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        fields = ["asctime", "levelname", "name", "process", "message"]
        renamed_fields = {"asctime": "time", "levelname": "level", "name": "logger", "exc_info": "exception"}
        handler.setFormatter(_JsonFormatter(fields, rename_fields=renamed_fields))
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    for name in WARNING_LEVEL_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
