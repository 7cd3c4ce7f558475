from sqlalchemy import inspect

from earmark.db.tables import ALL_TABLES
from earmark.db.tables.base import Table


def test_all_tables_equals_migrated_schema(context):
    table_names = inspect(context.database.engine).get_table_names()
    expected = [name for name in table_names if not name.startswith(("alembic_", "procrastinate_"))]
    assert sorted(table.name for table in ALL_TABLES) == sorted(expected) == sorted(Table.metadata.tables)


def test_all_tables_lists_referenced_tables_first():
    for index, table in enumerate(ALL_TABLES):
        assert {key.column.table for key in table.foreign_keys} <= set(ALL_TABLES[: index + 1]), table.name
