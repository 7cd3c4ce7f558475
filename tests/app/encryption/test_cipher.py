import base64
import secrets
import sqlite3
import uuid
from contextlib import closing

import pytest
from cryptography.exceptions import InvalidTag
from sqlalchemy import select

from earmark.access.keys import load_or_create_admin_key
from earmark.backup import key_rotation
from earmark.base.errors import ApiError, StartupError
from earmark.base.settings import Settings
from earmark.db.metadata import read_metadata
from earmark.db.migration import run_migrations
from earmark.db.tables.privacy import OptOut
from earmark.encryption.cipher import KEY_VERSION_SLICE, initialize_cipher, unwrap_keys
from earmark.encryption.operator_keys import read_keys
from earmark.engines.model_store import DatabaseModelStore
from earmark.state.app_state import create_app_state, open_database
from earmark.training.opt_outs import add_opt_out, decrypt_speaker_name

OWNER_ID = uuid.uuid4()


def generate_key():
    return base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()


def open_storage(directory, key=None, url=None):
    settings = Settings(data_dir=directory, encryption_key=key, database_url=url, api_key=None)
    run_migrations(database := open_database(settings))
    return settings, database, initialize_cipher(settings, database)


def test_decryption_requires_intact_ciphertext_and_owner_id(tmp_path):
    cipher = open_storage(tmp_path)[2]
    ciphertext = cipher.encrypt_value(b"a voice", OWNER_ID)
    assert b"a voice" not in ciphertext
    assert ciphertext != cipher.encrypt_value(b"a voice", OWNER_ID)
    assert open_storage(tmp_path)[2].decrypt_value(ciphertext, OWNER_ID) == b"a voice"
    for value, owner_id in ((ciphertext, uuid.uuid4()), (ciphertext[:-1] + bytes([ciphertext[-1] ^ 1]), OWNER_ID)):
        with pytest.raises(InvalidTag):
            cipher.decrypt_value(value, owner_id)


@pytest.mark.parametrize(
    ("key", "message"),
    [(None, "Restore"), (generate_key(), "not the one"), ("too-short", "32 bytes"), ("é" * 44, "32 bytes")],
    ids=["missing", "wrong", "short", "not base64"],
)
def test_invalid_key_fails_startup_without_modifying_data(tmp_path, key, message):
    def dump_database():
        with closing(sqlite3.connect(tmp_path / "earmark.db")) as connection:
            return list(connection.iterdump())

    ciphertext = open_storage(tmp_path)[2].encrypt_value(b"a voice", OWNER_ID)
    initial_dump = dump_database()
    moved_key_file = (tmp_path / "encryption.key").replace(tmp_path / "elsewhere")
    with pytest.raises(StartupError, match=message):
        create_app_state(Settings(data_dir=tmp_path, encryption_key=key, database_url=None, embedding_model="none"))
    assert dump_database() == initial_dump
    assert not (tmp_path / "encryption.key").exists()
    assert open_storage(tmp_path, moved_key_file.read_text())[2].decrypt_value(ciphertext, OWNER_ID) == b"a voice"


def test_postgres_never_generates_key(tmp_path, postgres):
    with pytest.raises(StartupError, match="EARMARK_ENCRYPTION_KEY"):
        open_storage(tmp_path, None, postgres.create_database())


def test_generated_admin_key_is_returned_once_and_not_stored(tmp_path):
    settings, database, _ = open_storage(tmp_path)
    key, text = load_or_create_admin_key(settings, database)
    assert load_or_create_admin_key(settings, database) == (key, None)
    for file in tmp_path.iterdir():
        assert file.stat().st_mode & 0o077 == 0
        assert text.encode() not in file.read_bytes()


def test_rotation_invalidates_old_key_and_stale_cipher(tmp_path, database):
    old_key, new_key, url = generate_key(), generate_key(), database and database.create_database()
    _, storage_database, stale_cipher = open_storage(tmp_path, old_key, url)
    with storage_database.write() as session:
        add_opt_out(storage_database, stale_cipher, session, "customers", "ana")
    with pytest.raises(StartupError, match="NEW,OLD"):
        key_rotation.rotate_encryption_key(*open_storage(tmp_path, old_key, url)[:2])
    settings, _, running_cipher = open_storage(tmp_path, f"{new_key},{old_key}", url)
    in_flight_ciphertext = running_cipher.encrypt_value(b"a voice", OWNER_ID)
    digest = running_cipher.compute_hmac(b"ana")

    assert key_rotation.rotate_encryption_key(settings, storage_database).reencrypted_count == 1

    rotated_cipher = open_storage(tmp_path, new_key, url)[2]
    with storage_database.read() as session:
        opt_out, metadata = session.scalars(select(OptOut)).one(), read_metadata(session)
    current_version = running_cipher.encrypt_value(b"", OWNER_ID)[KEY_VERSION_SLICE]
    assert opt_out.name[KEY_VERSION_SLICE] == current_version != in_flight_ciphertext[KEY_VERSION_SLICE]
    assert decrypt_speaker_name(rotated_cipher, opt_out) == "ana"
    assert rotated_cipher.decrypt_value(in_flight_ciphertext, OWNER_ID) == b"a voice"
    assert rotated_cipher.compute_hmac(b"ana") == digest
    with pytest.raises(StartupError):
        unwrap_keys(metadata, [base64.urlsafe_b64decode(old_key)])
    with pytest.raises(ApiError, match="Restart"):
        stale_cipher.encrypt_value(b"a voice", OWNER_ID)


def test_rotation_reencrypts_every_chunk_of_a_stored_model(tmp_path, postgres, monkeypatch):
    monkeypatch.setattr("earmark.engines.model_store.CHUNK_BYTES", 4)
    old_key, new_key, url = generate_key(), generate_key(), postgres.create_database()
    (model_path := tmp_path / "model").write_bytes(b"0123456789")
    _, database, old_cipher = open_storage(tmp_path, old_key, url)
    DatabaseModelStore(database, old_cipher).save_model("builtin:digest", model_path)

    rotation = key_rotation.rotate_encryption_key(*open_storage(tmp_path, f"{new_key},{old_key}", url)[:2])

    assert rotation.reencrypted_count == 3
    DatabaseModelStore(*open_storage(tmp_path, new_key, url)[1:]).fetch_model("builtin:digest", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == model_path.read_bytes()


def test_interrupted_rotation_is_resumed(tmp_path):
    settings, database, cipher = open_storage(tmp_path)
    with database.write() as session:
        add_opt_out(database, cipher, session, "customers", "ana")
    old_keys = read_keys(tmp_path / "encryption.key")
    key_rotation._add_data_key(settings, database)
    new_keys = read_keys(tmp_path / "encryption.key")[:1]

    rotation = key_rotation.rotate_encryption_key(*open_storage(tmp_path)[:2])

    assert rotation.reencrypted_count == 1
    assert (read_keys(tmp_path / "encryption.key"), read_keys(rotation.old_key_file)) == (new_keys, old_keys)
