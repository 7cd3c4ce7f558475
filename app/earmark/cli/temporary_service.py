"""A service that runs for the duration of one command."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from earmark.base.settings import read_settings
from earmark.cli.local_service import LocalService
from earmark.cli.output import print_warning, stderr_console
from earmark_client import Client


@contextmanager
def start_temporary_service() -> Iterator[Client]:
    """Yield a client of a service with temporary data. It uses the user's `models_dir`, so models stay cached."""
    model_settings = {"MODELS_DIR": str(read_settings().models_dir)}
    with ExitStack() as stack:
        data_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="earmark-")))
        with stderr_console.status("Starting a temporary service (its first start downloads and optimizes a model)"):
            service = stack.enter_context(LocalService(data_directory, model_settings))
        client = stack.enter_context(Client(service.url, service.key))
        if notice := client.ready()["notice"]:
            print_warning(notice)
        yield client
