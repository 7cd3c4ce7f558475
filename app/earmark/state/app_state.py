"""The settings, connections, models and caches of one process."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from threadpoolctl import threadpool_limits

from earmark.base.allocator import configure_allocator
from earmark.base.errors import StartupError
from earmark.base.executor import BoundedExecutor
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.migration import get_schema_error, run_migrations
from earmark.db.outage import DATABASE_OUTAGE_ERRORS, describe_outage
from earmark.encryption.cipher import EnvelopeCipher, initialize_cipher
from earmark.engines.model_store import DatabaseModelStore
from earmark.engines.networks import ExtractorRegistry
from earmark.engines.startup import EngineNotice, load_networks
from earmark.engines.synthetic_detector import SpeechScorer, load_synthetic_detector


@dataclass(frozen=True, eq=False)
class AppState:
    settings: Settings
    database: Database
    cipher: EnvelopeCipher
    extractors: ExtractorRegistry
    engine_notice: EngineNotice
    synthetic_detector: SpeechScorer = field(default_factory=lambda: load_synthetic_detector(None))
    shutdown_event: threading.Event = field(default_factory=threading.Event)
    _components: dict[type, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def executor(self) -> BoundedExecutor:
        return BoundedExecutor(self.settings)

    def get_component[T](self, component_class: type[T]) -> T:
        """Return this process's single instance of a cache, buffer or counter that a higher layer defines.

        It is constructed without arguments on first use, which is after any fork.
        """
        if component_class not in self._components:
            self._components.setdefault(component_class, component_class())  # atomic, if two threads race
        return self._components[component_class]


def open_database(settings: Settings) -> Database:
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = Database(settings)
        database.engine.connect().close()
    except OSError as error:
        raise StartupError(f"EARMARK_DATA_DIR cannot be used: {error}") from None
    except DATABASE_OUTAGE_ERRORS as error:
        raise StartupError(f"The database cannot be opened: {describe_outage(error)}") from None
    return database


def create_app_state(settings: Settings) -> AppState:
    # Requests already run concurrently, so BLAS threads would oversubscribe the cores.
    threadpool_limits(1)
    configure_allocator()
    synthetic_detector = load_synthetic_detector(settings.synthetic_detector)
    database = open_database(settings)
    if not database.is_postgres:
        run_migrations(database)
    elif schema_error := get_schema_error(database):
        raise StartupError(schema_error)
    cipher = initialize_cipher(settings, database)
    model_store = DatabaseModelStore(database, cipher) if database.is_postgres else None
    return AppState(settings, database, cipher, *load_networks(settings, database, model_store), synthetic_detector)
