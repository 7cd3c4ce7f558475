import os
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from tests.harness.corpus import SHARED_DIRECTORY
from tests.harness.deployment import Deployment, find_initdb, start_temporary_postgres
from tests.harness.pgbouncer import find_pgbouncer, start_pgbouncer

threadpool_limits(1)
# Most tests use the synthetic example voices. Every `Settings` and `LocalService` of a test run inherits this default.
os.environ["EARMARK_SYNTHETIC_SPEECH"] = "off"


@pytest.fixture(scope="session")
def shared():
    """The directory of real speech and the test model."""
    if not SHARED_DIRECTORY.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("../shared is absent")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def hold_music_paths():
    """The five stock Asterisk hold tracks."""
    paths = sorted(Path("/usr/share/asterisk/moh").glob("*.wav"))
    if not paths:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("asterisk-moh-opsound-wav is absent")
    return paths


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def postgres():
    """A temporary Postgres cluster."""
    if not find_initdb():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Postgres's initdb is absent")
    with start_temporary_postgres() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    """PgBouncer in transaction mode, in front of `postgres`."""
    if not find_pgbouncer():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("pgbouncer is absent")
    with start_pgbouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def database(request):
    """The `postgres` argument of `Deployment`: None for SQLite, or the cluster."""
    return request.getfixturevalue("postgres") if request.param == "postgres" else None


@pytest.fixture(scope="session")
def service(database, tmp_path_factory):
    """A running deployment on the builtin engine, shared by tests that use separate groups."""
    with Deployment(tmp_path_factory.mktemp("service"), database) as deployment:
        yield deployment
