"""Client connections whose `ServiceError` is translated to `CommandError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from earmark_client import Client


@contextmanager
def translate_service_errors() -> Iterator[None]:
    from earmark.cli.service_errors import to_command_error
    from earmark_client import ServiceError

    try:
        yield
    except ServiceError as error:
        raise to_command_error(error) from None


@contextmanager
def open_client(url: str, key: str | None, timeout_s: float = 300) -> Iterator[Client]:
    from earmark_client import Client

    with translate_service_errors(), Client(url, key, timeout_s) as client:
        yield client
