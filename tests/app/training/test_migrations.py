import asyncio
import lzma
from pathlib import Path

import procrastinate
import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from procrastinate.schema import SchemaManager

from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.tables import ALL_TABLES
from earmark.db.tables.base import Table
from earmark.state.app_state import open_database

RELEASED_DUMP_PATH = Path(__file__).parents[2] / "compatibility/data/postgres.sql.xz"
LAST_PROCRASTINATE_SCRIPT = "03.12.00_51_post_drop_id_lock_index.sql"
# Columns are compared by name, because ALTER TABLE can only append one.
SCHEMA_QUERIES = {
    "columns": """
        SELECT relname, relkind, attname, format_type(atttypid, atttypmod), attnotnull, attidentity,
            pg_get_expr(adbin, adrelid), CASE WHEN relkind = 'c' THEN attnum END
        FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE relnamespace = 'public'::regnamespace AND attnum > 0 AND NOT attisdropped
    """,
    "constraints": """
        SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid)
        FROM pg_constraint WHERE connamespace = 'public'::regnamespace
    """,
    "indexes": "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
    "functions": "SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'public'::regnamespace",
    "triggers": "SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal",
    "enums": "SELECT enumtypid::regtype::text, array_agg(enumlabel ORDER BY enumsortorder) FROM pg_enum GROUP BY 1",
}


def fetch_rows(database_url, query):
    with psycopg.connect(database_url) as connection:
        return connection.execute(query).fetchall()


def migrate_database(database_url, data_directory):
    database = open_database(Settings(data_dir=data_directory, database_url=database_url))
    try:
        run_migrations(database)
    finally:
        database.dispose_engines()


@pytest.fixture
def released_database_url(postgres):
    """A database at revision 0006, with Procrastinate 3.10's schema, one running job and one queued job."""
    database_url = postgres.create_database()
    with psycopg.connect(database_url) as connection:
        connection.execute(lzma.decompress(RELEASED_DUMP_PATH.read_bytes()))
    return database_url


def test_migrations_create_the_declared_tables(context):
    def is_earmark_object(name, object_type, _):
        return not (object_type == "table" and name.startswith("procrastinate_"))

    assert ALL_TABLES
    with context.database.read() as session:
        migration_context = MigrationContext.configure(session.connection(), opts={"include_name": is_earmark_object})
        assert compare_metadata(migration_context, Table.metadata) == []


def test_migrations_cover_every_procrastinate_script():
    """If this fails, add a revision like 0007 that runs the new scripts."""
    script_paths = Path(SchemaManager.get_migrations_path()).glob("*.sql")
    assert max(path.name for path in script_paths) == LAST_PROCRASTINATE_SCRIPT


def test_upgraded_database_has_the_schema_of_a_new_one(postgres, released_database_url, tmp_path):
    new_database_url = postgres.create_database()
    for database_url in (new_database_url, released_database_url):
        migrate_database(database_url, tmp_path)
        last_applied = fetch_rows(database_url, "SELECT value FROM deployment WHERE name = 'job_queue'")
        assert last_applied == [(LAST_PROCRASTINATE_SCRIPT,)]

    for object_type, query in SCHEMA_QUERIES.items():
        expected = sorted(fetch_rows(new_database_url, query))
        assert expected, object_type
        assert sorted(fetch_rows(released_database_url, query)) == expected, object_type


def test_jobs_survive_the_upgrade_and_run(released_database_url, tmp_path):
    jobs_query = "SELECT to_jsonb(job) FROM procrastinate_jobs job ORDER BY id"
    jobs = [job for (job,) in fetch_rows(released_database_url, jobs_query)]
    assert [job["status"] for job in jobs] == ["doing", "todo"]

    migrate_database(released_database_url, tmp_path)
    assert fetch_rows(released_database_url, jobs_query) == [(job | {"lock_mode": "ordered"},) for job in jobs]

    queue_app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=released_database_url))
    processed_group_ids = []

    @queue_app.task(name="run_lane")
    async def record_group_id(group_id):
        processed_group_ids.append(group_id)

    async def drain_queue():
        async with queue_app.open_async():
            await record_group_id.defer_async(group_id="enqueued after the upgrade")
            await queue_app.run_worker_async(wait=False, install_signal_handlers=False)

    asyncio.run(drain_queue())
    assert processed_group_ids == [jobs[1]["args"]["group_id"], "enqueued after the upgrade"]
