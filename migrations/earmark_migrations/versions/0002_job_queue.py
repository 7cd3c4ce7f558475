"""Create Procrastinate's tables, on Postgres only.

The name of its latest migration file is stored, so that a later revision can apply the files that follow it.
"""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    if op.get_bind().dialect.name != "postgresql":
        return
    from procrastinate.schema import SchemaManager

    # A raw cursor, because the schema has multiple statements and literal % characters.
    op.get_bind().connection.cursor().execute(SchemaManager.get_schema())
    latest_migration = max(path.name for path in Path(SchemaManager.get_migrations_path()).glob("*.sql"))
    op.execute(
        sa.text("INSERT INTO deployment (name, value) VALUES ('job_queue', :file)").bindparams(file=latest_migration)
    )
