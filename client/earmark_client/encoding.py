"""Encoding of arguments as paths, query parameters and multipart files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from earmark_client.errors import ServiceError
from earmark_client.options import Audio
from earmark_client.results import Json


def omit_none(options: Mapping[str, object]) -> Json:
    return {name: value for name, value in options.items() if value is not None}


def build_path(template: str, **parameters: str) -> str:
    """Fill a path template of the OpenAPI document, such as `/v1/groups/{group}`."""
    return template.format_map({name: _quote_segment(name, value) for name, value in parameters.items()})


def read_audio_files(files: Sequence[Audio]) -> list[tuple[str, tuple[str, bytes]]]:
    """Return the `files` argument of httpx."""
    if isinstance(files, str | bytes):
        raise TypeError(f"`files` must be a list of files, not {type(files).__name__}")
    return [("audio", _read_audio_file(file)) for file in files]


def _read_audio_file(file: Audio) -> tuple[str, bytes]:
    if isinstance(file, bytes):
        return "audio", file
    try:
        return os.fsencode(Path(file).name).decode(errors="replace"), Path(file).read_bytes()
    except OSError as error:
        raise ServiceError(None, "unreadable_file", f"The file cannot be read: {error.strerror}.") from None


def _quote_segment(name: str, value: str) -> str:
    # The server decodes %2F before routing, so a slash would address another resource.
    if not value or "/" in value or value.encode(errors="replace").decode() != value:
        raise ServiceError(None, "invalid_request", f"path.{name}: {value!r} must be text without a slash")
    return quote(value, safe="").replace(".", "%2E")  # httpx would resolve ".." as the parent path
