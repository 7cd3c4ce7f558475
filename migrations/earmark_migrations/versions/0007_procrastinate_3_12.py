"""Upgrade Procrastinate's schema from 3.10 to 3.12, on Postgres.

Both the `pre` and the `post` scripts run. The latter drop the functions with which Procrastinate 3.10 enqueues jobs,
so a worker that still runs 3.10 cannot enqueue any after this revision.
"""

from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

SCRIPT_NAMES = (
    "03.11.00_01_pre_fetch_job_skip_null_lock.sql",
    "03.12.00_01_pre_add_lock_mode.sql",
    "03.12.00_02_pre_retry_job_fail_on_queueing_lock_conflict.sql",
    "03.12.00_03_pre_add_todo_doing_lock_index.sql",
    "03.12.00_50_post_add_lock_mode.sql",
    "03.12.00_51_post_drop_id_lock_index.sql",
)


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name != "postgresql":
        return
    from procrastinate.schema import SchemaManager

    # Revision 0002 creates the schema of the installed Procrastinate, so a new database has no pending script.
    last_applied = connection.execute(sa.text("SELECT value FROM deployment WHERE name = 'job_queue'")).scalar_one()
    for script_name in (name for name in SCRIPT_NAMES if name > last_applied):
        script = Path(SchemaManager.get_migrations_path(), script_name).read_text(encoding="utf-8")
        # CONCURRENTLY is an error inside a transaction. It would not shorten any lock either: adding the lock_mode
        # column locks procrastinate_jobs exclusively until the commit.
        script = script.replace("INDEX CONCURRENTLY", "INDEX")
        connection.connection.cursor().execute(script)  # the driver's cursor accepts multiple statements and % signs
        op.execute(sa.text("UPDATE deployment SET value = :name WHERE name = 'job_queue'").bindparams(name=script_name))
