"""Schema migrations and the schema version check."""

from functools import cache

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import func, select

from earmark.base.errors import StartupError
from earmark.db.connection import Database

MIGRATION_LOCK_ID = 0x4541524D  # arbitrary, but identical in every Earmark process


def _build_alembic_config() -> Config:
    config = Config()
    config.set_main_option("script_location", "earmark_migrations:.")
    return config


@cache
def _list_known_revisions() -> list[str]:
    """Return the Alembic revisions of this release, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_build_alembic_config()).walk_revisions()]


def get_schema_error(database: Database) -> str | None:
    """Return the reason why this release cannot use the database schema, or None if it can."""
    with database.read() as session:
        current_revision = MigrationContext.configure(session.connection()).get_current_revision()
    if current_revision == _list_known_revisions()[0]:
        return None
    if current_revision is None or current_revision in _list_known_revisions():
        return f"The database needs migrating from schema revision {current_revision or '(none)'}. Run: earmark migrate"
    return f"The database was written by a newer release of Earmark: schema revision {current_revision} is unknown."


def run_migrations(database: Database) -> None:
    config = _build_alembic_config()
    with database.write() as session:
        database.disable_timeouts(session)
        if database.is_postgres:
            session.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK_ID)))
        config.attributes["connection"] = session.connection()
        if MigrationContext.configure(session.connection()).get_current_revision() in (None, *_list_known_revisions()):
            command.upgrade(config, "head")
    if schema_error := get_schema_error(database):
        raise StartupError(schema_error)
