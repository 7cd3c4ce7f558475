import copy

import pytest

from earmark.cli.local_service import find_free_port


@pytest.fixture(scope="session")
def new_replica():
    """A function that returns a second API process, not yet started, on the Postgres database of a deployment."""

    def create_replica(service):
        replica = copy.copy(service)
        replica.port = find_free_port()
        replica.processes = {}
        replica.is_postgres = False  # prevents `start_server` from spawning a second worker
        replica.url = f"http://127.0.0.1:{replica.port}"
        return replica

    return create_replica


@pytest.fixture(scope="module")
def replica(service, new_replica):
    """A second API process on the same Postgres database. On SQLite, the only process."""
    if not service.is_postgres:
        yield service
        return
    with new_replica(service) as second_replica:
        yield second_replica


@pytest.fixture(scope="session")
def trained_group(http, new_group, voices):
    """A trained group in which a speaker's enrollment clip matches regardless of the engine's accuracy."""
    group = new_group(http, false_match_rate=0.2, replays="flag", classifiers=["vq"])
    for name in ("alto", "baritone"):
        group.enroll_speaker(name, *voices[name][:2])
    return group.wait_until_trained()
