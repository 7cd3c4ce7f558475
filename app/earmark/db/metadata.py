"""Key-value metadata that all processes of a deployment share."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.db.tables.metadata import DeploymentMetadata


def read_metadata(session: Session) -> dict[str, str]:
    return {entry.name: entry.value for entry in session.scalars(select(DeploymentMetadata))}


def lock_metadata(session: Session) -> dict[str, str]:
    """Read the metadata under a lock that serializes concurrently starting processes.

    The first migration inserts the `lock` row.
    """
    session.get(DeploymentMetadata, "lock", with_for_update=True)
    return read_metadata(session)


def set_metadata(session: Session, name: str, value: str) -> None:
    session.merge(DeploymentMetadata(name=name, value=value))
