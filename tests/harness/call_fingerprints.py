"""Lets a benchmark send the same calls again without their being replays."""

from sqlalchemy import delete

from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.tables.fraud import Fingerprint
from tests.harness.deployment import Deployment


def restart_without_call_fingerprints(service: Deployment) -> None:
    """Restart a service on SQLite, which also ends its backlog. The fingerprints of enrollments are kept."""
    service.kill_processes()
    database = Database(Settings(data_dir=service.log_path.parent, database_url=None))
    with database.write() as session:
        session.execute(delete(Fingerprint).filter_by(recording_id=None))
    database.dispose_engines()
    service.start_server()
