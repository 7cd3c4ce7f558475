"""Commands that run the server and the worker, migrate the database and download the model."""

import asyncio
import contextlib
import gc
import logging
import socket
import sys
import threading
from pathlib import Path

from earmark.access.keys import load_or_create_admin_key
from earmark.base.errors import StartupError
from earmark.base.logs import configure_logging
from earmark.base.settings import Settings, read_settings
from earmark.cli.supervisor import supervise_processes
from earmark.db.migration import get_schema_error, run_migrations
from earmark.state.app_state import create_app_state, open_database

log = logging.getLogger(__name__)
OPEN_FILE_LIMIT = 2**16


def run_server(settings: Settings, host: str, port: int) -> None:
    configure_logging(settings.log_level)
    _raise_open_file_limit()
    # Bind first: a generated admin key is printed only once, so that must not happen in a start that then fails.
    with _open_listener(host, port) as listener:
        url_host = f"[{host}]" if ":" in host else host
        _serve_on_socket(settings, listener, f"http://{url_host}:{listener.getsockname()[1]}")


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 would let unauthenticated connections use up every file descriptor."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        target_limit = OPEN_FILE_LIMIT if hard_limit == resource.RLIM_INFINITY else min(OPEN_FILE_LIMIT, hard_limit)
        if 0 <= soft_limit < target_limit:
            with contextlib.suppress(ValueError, OSError):  # macOS may have a lower limit than it reports
                resource.setrlimit(resource.RLIMIT_NOFILE, (target_limit, hard_limit))


def _serve_on_socket(settings: Settings, listener: socket.socket, url: str) -> None:
    from earmark.api.application import create_app
    from earmark.api.server import Server
    from earmark.streaming.adapters.registry import load_enabled_adapters
    from earmark.streaming.siprec.listener import validate_siprec_setup
    from earmark.worker.scheduler import run_scheduler
    from earmark.worker.tasks import Role

    validate_siprec_setup()
    load_enabled_adapters(settings)
    state = create_app_state(settings)
    admin_key, generated_key = load_or_create_admin_key(settings, state.database)
    if generated_key:
        print("\nYour admin key, shown only this once:\n", file=sys.stderr)
        print(f"    export EARMARK_API_KEY={generated_key}\n", file=sys.stderr)
        print(f"Paste it into the console at {url}\n", file=sys.stderr)
    has_embedded_worker = not state.database.is_postgres
    role = Role.API | Role.WORKER if has_embedded_worker and settings.processes == 1 else Role.API
    server = Server(create_app(state, admin_key, role), state)
    gc.freeze()  # collections skip existing objects, which avoids copy-on-write of pages shared after a fork
    gc.enable()
    log.info("Earmark is listening on %s. Open that address for the console, or %s/docs for the API", url, url)

    def serve_requests() -> None:
        server.run([listener])

    def run_training() -> None:
        with run_scheduler(state, Role.WORKER):
            threading.Event().wait()

    if settings.processes == 1:
        serve_requests()
    else:
        state.database.dispose_engines()  # connections must not be inherited across a fork
        supervise_processes([serve_requests] * settings.processes + [run_training] * has_embedded_worker, listener)


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"Cannot listen on --host {host} --port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets that it creates
    return listener


def start_worker(alive_file: Path | None) -> None:
    from earmark.worker.queue_worker import run_worker

    settings = read_settings()
    configure_logging(settings.log_level)
    if not settings.database_url:
        raise StartupError(
            "A separate worker needs Postgres (EARMARK_DATABASE_URL). On SQLite, `earmark serve` runs the jobs."
        )
    state = create_app_state(settings.model_copy(update={"processes": 1}))  # it shares no connection budget
    # psycopg's asynchronous connections do not work on the default event loop of Windows.
    asyncio.run(run_worker(state, alive_file), loop_factory=asyncio.SelectorEventLoop)


def migrate_database() -> None:
    run_migrations(open_database(read_settings()))
    print("The database is up to date.")


def activate_models() -> None:
    from earmark.encryption.cipher import initialize_cipher
    from earmark.engines.model_store import DatabaseModelStore
    from earmark.engines.startup import load_networks

    settings = read_settings()
    database = open_database(settings)
    if schema_error := get_schema_error(database):
        raise StartupError(schema_error)
    model_store = DatabaseModelStore(database, initialize_cipher(settings, database)) if database.is_postgres else None
    _, notice = load_networks(settings, database, model_store, allow_rollback=True)
    if notice.download_failure:
        raise StartupError("The pretrained model could not be fetched. Run `earmark models pull` to see the cause.")
    print("The deployment now uses the models of these settings. Restart each process with the same settings.")


def pull_model() -> None:
    from earmark.engines.hub import ModelUnavailableError, resolve_model_path
    from earmark.engines.networks import ExtractorRegistry

    settings = read_settings()
    if settings.embedding_model == "none":
        print("EARMARK_EMBEDDING_MODEL is none, so there is nothing to fetch.")
        return
    try:
        extractors = ExtractorRegistry(settings.models_dir)
        model_path = resolve_model_path(settings.embedding_model, settings.models_dir)
        digest = extractors.register_model("neural", model_path)
    except (ModelUnavailableError, ValueError) as error:
        raise StartupError(str(error)) from None
    print(f"Model {digest[:12]} is ready in {settings.models_dir}.")
