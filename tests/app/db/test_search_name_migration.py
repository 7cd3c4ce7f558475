"""The upgrade of speakers who were stored without a search name."""

import uuid

from alembic import command
from alembic.config import Config
from sqlalchemy import Uuid, bindparam, select, text

from earmark.base.search import fold_text
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.state.app_state import open_database

NAME = "Émile Łø-Straße"


def test_migration_computes_the_same_search_name_as_the_service(database, tmp_path):
    old_database = open_database(Settings(data_dir=tmp_path, database_url=database and database.create_database()))
    config = Config()
    config.set_main_option("script_location", "earmark_migrations:.")
    statement = text(
        "INSERT INTO speakers (id, group_id, name, revision, erased_revision, created_at) "
        "VALUES (:id, :group_id, :name, 0, 0, CURRENT_TIMESTAMP)"
    ).bindparams(bindparam("id", type_=Uuid), bindparam("group_id", type_=Uuid))
    with old_database.write() as session:
        config.attributes["connection"] = session.connection()
        command.upgrade(config, "0016")
        session.add(group := Group(name="customers", settings={}))
        session.flush()
        session.execute(statement, {"id": uuid.uuid4(), "group_id": group.id, "name": NAME})
    run_migrations(old_database)
    with old_database.read() as session:
        assert session.scalar(select(Speaker.search_name)) == fold_text(NAME) == "emile lo-strasse"
    old_database.dispose_engines()
