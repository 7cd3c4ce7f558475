"""Imports of one backup, exported from a SQLite deployment after a key rotation."""

import io
import json
from types import SimpleNamespace

import pytest
from sqlalchemy import MetaData, func, select
from typer.testing import CliRunner

from earmark.access.audit import compute_subject_digest
from earmark.backup.archive import InvalidBackupError, read_archive
from earmark.backup.restore import import_deployment
from earmark.base.settings import Settings
from earmark.cli.exit_codes import CommandError
from earmark.cli.local_service import LocalService
from earmark.cli.main import cli
from earmark.db.migration import run_migrations
from earmark.db.tables import ALL_TABLES
from earmark.db.tables.privacy import OptOut
from earmark.db.tables.speakers import Recording, Speaker
from earmark.encryption.cipher import KEY_VERSION_SLICE, EnvelopeCipher, initialize_cipher
from earmark.encryption.operator_keys import read_keys
from earmark.state.app_state import open_database
from earmark.training.opt_outs import add_opt_out
from tests.harness.deployment import Deployment

ENCRYPTION_KEY = "k" * 43


def run_cli(deployment, *arguments):
    environment = deployment.environment | {"EARMARK_URL": deployment.url}
    cli_result = CliRunner().invoke(cli, list(map(str, arguments)), env=environment, catch_exceptions=False)
    assert cli_result.exit_code == 0, cli_result.output
    return cli_result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory, new_group, voices):
    directory, file = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("backups") / "earmark.backup"
    with Deployment(directory, None) as deployment, deployment.create_http_client() as http:
        key = json.loads(run_cli(deployment, "keys", "create", "ivr", "--scope", "identify", "--json"))
        group = new_group(http)
        for name in ("alto", "baritone"):
            group.enroll_speaker(name, voices[name][0], consent="form-17")
        http.put(f"{group.url}/opt-outs/refused-early").raise_for_status()
        run_cli(deployment, "rotate-key")
        group.enroll_speaker("mezzo", voices["mezzo"][0])
        result = group.wait_until_trained().identify_speaker(voices["alto"][1])
        group.get(f"/answers/{result['id']}")
        run_cli(deployment, "export", file)
        yield SimpleNamespace(
            deployment=deployment, directory=directory, file=file, group=group, key=key, result=result,
            key_file=directory / "encryption.key",
        )  # fmt: skip


def open_migrated_database(directory):
    settings = Settings(data_dir=directory, database_url=None, encryption_key=None)
    run_migrations(database := open_database(settings))
    return settings, database


def count_rows_by_table(database):
    """Count the rows of every table that reflection finds, independently of `ALL_TABLES`."""
    metadata = MetaData()
    metadata.reflect(database.engine)
    with database.read() as session:
        return {
            name: session.scalar(select(func.count()).select_from(table)) for name, table in metadata.tables.items()
        }


def test_data_is_encrypted_at_rest(source):
    stored = b"".join(file.read_bytes() for file in source.directory.glob("earmark.db*"))
    for plaintext in (b"fLaC", b"data_offsets", b"refused-early", source.key["key"].encode()):
        assert plaintext not in stored
    settings, database = open_migrated_database(source.directory)
    with database.read() as session:
        recordings = session.execute(select(Recording.audio, Recording.speaker_id)).all()
    assert [audio[KEY_VERSION_SLICE] for audio, _ in recordings] == [b"\x02"] * 3
    assert EnvelopeCipher(settings, database).decrypt_value(*recordings[0]).startswith(b"fLaC")
    for plaintext in (b"fLaC", b"baritone", b"form-17"):
        assert plaintext not in source.file.read_bytes()


def test_import_restores_every_table(source, tmp_path):
    settings, database = open_migrated_database(tmp_path)
    with source.file.open("rb") as file:
        import_deployment(settings, database, read_archive(file, read_keys(source.key_file)), replace=False)
    imported_counts = count_rows_by_table(database)
    source_counts = count_rows_by_table(open_migrated_database(source.directory)[1])
    assert imported_counts.keys() == {table.name for table in ALL_TABLES} | {"alembic_version"}
    assert {name for name in imported_counts if imported_counts[name] != source_counts[name]} <= {
        "deployment",
        "audit_events",
    }


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-1], lambda data: data[:-99] + bytes(99)], ids=["truncated", "overwritten"]
)
def test_corrupt_backup_imports_nothing(source, tmp_path, corrupt):
    settings, database = open_migrated_database(tmp_path)
    backup = read_archive(io.BytesIO(corrupt(source.file.read_bytes())), read_keys(source.key_file))
    with pytest.raises(InvalidBackupError, match="damaged"):
        import_deployment(settings, database, backup, replace=False)
    assert {name for name, row_count in count_rows_by_table(database).items() if row_count} <= {
        "deployment",
        "alembic_version",
    }


def test_key_from_before_rotation_cannot_decrypt_backup(source):
    with source.file.open("rb") as file, pytest.raises(InvalidBackupError, match="--key-file"):
        read_archive(file, read_keys(source.directory / "encryption.key.before-2"))


def test_backup_round_trip_through_postgres(source, postgres, tmp_path, voices, problem):
    target = LocalService(
        tmp_path,
        {"DATABASE_URL": postgres.create_database(), "ENCRYPTION_KEY": ENCRYPTION_KEY, "EMBEDDING_MODEL": "none"},
    )
    assert run_cli(target, "import", source.file, "--key-file", source.key_file) == "Imported 1 group, 3 speakers.\n"
    with target, target.create_http_client() as http:
        url = source.group.url
        assert http.get(f"{url}/answers/{source.result['id']}").json()["model"] == source.result["model"]
        assert http.get("/v1/key", headers={"Authorization": f"Bearer {source.key['key']}"}).json()["name"] == "ivr"
        result = http.post(f"{url}/identify", files={"audio": voices["alto"][1].read_bytes()}).json()
        assert result["candidates"] == source.result["candidates"]
        clip = {"audio": voices["alto"][0].read_bytes()}
        reenrollment = http.post(f"{url}/speakers/alto/recordings", files=clip).json()
        assert (reenrollment["consent"], reenrollment["recordings"][0]["duplicate"]) == ("form-17", True)
        assert problem(http.post(f"{url}/speakers/refused-early/recordings", files=clip)) == (409, "opted_out")
        run_cli(target, "export", tmp_path / "again")
    (key_file := tmp_path / "key").write_text(ENCRYPTION_KEY)
    output = run_cli(LocalService(tmp_path / "back"), "import", tmp_path / "again", "--key-file", key_file)
    assert output == "Imported 1 group, 3 speakers.\n"


def test_import_skips_speaker_opted_out_at_target(source, tmp_path):
    settings, database = open_migrated_database(tmp_path)
    cipher = initialize_cipher(settings, database)
    with database.write() as session:
        add_opt_out(database, cipher, session, source.group.name, "mezzo")
    with source.file.open("rb") as file:
        counts = import_deployment(settings, database, read_archive(file, read_keys(source.key_file)), replace=False)
    with database.read() as session:
        assert set(session.scalars(select(Speaker.name))) == {"alto", "baritone"}
        assert session.get(
            OptOut, compute_subject_digest(EnvelopeCipher(settings, database), source.group.name, "mezzo")
        )
    assert (counts["opted_out"], count_rows_by_table(database)["recordings"]) == (1, 2)


def test_restore_reverts_erasure_only_on_request_and_never_opt_out_or_revocation(source, voices):
    group, deployment = source.group, source.deployment
    group.delete("/speakers/alto").raise_for_status()
    group.http.put(f"{group.url}/opt-outs/mezzo").raise_for_status()
    run_cli(deployment, "keys", "revoke", source.key["id"])
    with pytest.raises(CommandError, match="--replace"):
        run_cli(deployment, "import", source.file)

    assert "Skipped 2 speakers" in run_cli(deployment, "import", source.file, "--replace")
    candidates = group.wait_until_trained().identify_speaker(voices["alto"][0])["candidates"]
    assert [candidate["speaker"] for candidate in candidates] == ["baritone"]
    assert b"alto" not in b"".join(file.read_bytes() for file in source.directory.glob("earmark.db*"))

    run_cli(deployment, "import", source.file, "--replace", "--restore-erased")

    candidates = group.wait_until_trained().identify_speaker(voices["alto"][0])["candidates"]
    assert [candidate["speaker"] for candidate in candidates] == ["alto", "baritone"]
    assert run_cli(deployment, "keys", "list") == f"{source.key['id']}  ivr: revoked\n"
    events = group.http.get("/v1/audit", params={"group": group.name, "speaker": "alto"}).json()["events"]
    assert [item["action"] for item in events] == ["erase_speaker", "enrol"]
    assert b"mezzo" not in b"".join(file.read_bytes() for file in source.directory.glob("earmark.db*"))
