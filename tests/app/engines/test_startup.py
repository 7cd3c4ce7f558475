"""Which models a deployment uses when its processes have different settings."""

import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from earmark.base.settings import Settings
from earmark.cli.main import cli
from earmark.db.migration import run_migrations
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH
from earmark.engines.networks import read_current_digests
from earmark.engines.startup import load_networks
from earmark.groups.service import lock_or_create_group
from earmark.state.app_state import open_database


@pytest.fixture
def settings(database, tmp_path):
    return Settings(data_dir=tmp_path, database_url=database and database.create_database(), embedding_model="none")


@pytest.fixture
def start_process(settings):
    """A function that loads the networks with `changes` to the settings, and returns (digest, revision, notice)."""
    run_migrations(database := open_database(settings))
    with database.write() as session:
        lock_or_create_group(session, "customers").n_speakers = 1

    def load_with_changes(**changes):
        _, notice = load_networks(settings.model_copy(update=changes), database)
        with database.write() as session:
            revision = lock_or_create_group(session, "customers").revision
            return read_current_digests(session)["builtin"], revision, notice.text

    yield load_with_changes
    database.dispose_engines()


def test_replaced_model_returns_only_on_request(start_process, settings, tmp_path, caplog):
    weights_path = tmp_path / "new.safetensors"
    save_file({name: array * 1.01 for name, array in load_file(BUNDLED_WEIGHTS_PATH).items()}, weights_path)
    old_digest, *_ = start_process()
    new_digest, new_revision, _ = start_process(builtin_weights=weights_path)
    assert new_digest != old_digest

    digest, revision, notice = start_process()

    if settings.database_url:
        assert (digest, revision) == (new_digest, new_revision)
        assert "EARMARK_BUILTIN_WEIGHTS" in notice
        environment = {
            "EARMARK_DATABASE_URL": settings.database_url.get_secret_value(),
            "EARMARK_DATA_DIR": str(tmp_path),
            "EARMARK_EMBEDDING_MODEL": "none",
            "EARMARK_ENCRYPTION_KEY": "k" * 43,
        }
        assert CliRunner().invoke(cli, ["models", "activate"], env=environment).exit_code == 0
    assert start_process() == (old_digest, new_revision + 1, None)
    assert f"from {new_digest[:12]} to {old_digest[:12]}" in caplog.text
