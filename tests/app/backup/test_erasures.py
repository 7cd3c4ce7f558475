"""An import does not bring back what the deployment has erased since the backup."""

import io

import pytest
from sqlalchemy import select

from earmark.access.audit import commit_audit_event
from earmark.access.principals import Principal
from earmark.backup.archive import read_archive
from earmark.backup.export import export_deployment
from earmark.backup.restore import import_deployment
from earmark.base.settings import Settings
from earmark.db.migration import run_migrations
from earmark.db.tables.evaluation import LabeledCall
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Recording, Speaker
from earmark.encryption.cipher import initialize_cipher
from earmark.encryption.operator_keys import load_master_keys
from earmark.enrollment.speakers import erase_recording, erase_speaker
from earmark.evaluation.labeled_calls import erase_labeled_calls
from earmark.groups.service import delete_group, lock_or_create_group
from earmark.state.app_state import AppState, open_database

RECORDING_VALUES = {"held": False, "seconds": 30, "speech_seconds": 30, "snr_db": 30, "clipping": 0, "flags": []}


@pytest.fixture
def new_state(database, tmp_path_factory):
    states = []

    def create_state():
        url = database and database.create_database()
        settings = Settings(data_dir=tmp_path_factory.mktemp("state"), database_url=url, encryption_key="k" * 43)
        run_migrations(migrated_database := open_database(settings))
        states.append(AppState(settings, migrated_database, initialize_cipher(settings, migrated_database), None, None))
        return states[-1]

    yield create_state
    for state in states:
        state.database.dispose_engines()


def add_speaker(state, group_name, name):
    """Add a speaker with two recordings and a labeled call, and return the recordings' ids."""
    with state.database.write() as session:
        group = lock_or_create_group(session, group_name)
        group.n_speakers += 1
        session.add(speaker := Speaker(group_id=group.id, name=name, revision=0))
        session.flush()
        recordings = [
            Recording(speaker_id=speaker.id, digest=digest, audio=b"", **RECORDING_VALUES) for digest in (b"1", b"2")
        ]
        session.add_all([*recordings, LabeledCall(group_id=group.id, digest=speaker.id.bytes, audio=b"")])
    return [recording.id for recording in recordings]


def export_backup(state):
    export_deployment(state.settings, state.database, file := io.BytesIO())
    return file.getvalue()


def import_backup(state, backup, **options):
    items = read_archive(io.BytesIO(backup), load_master_keys(state.settings))
    return import_deployment(state.settings, state.database, items, replace=True, **options)


def list_values(state, column):
    with state.database.read() as session:
        return sorted(session.scalars(select(column)))


def test_every_kind_of_erasure_outlasts_an_import(new_state):
    state, principal = new_state(), Principal()
    add_speaker(state, "customers", "reenrolled")
    erase_speaker(state, principal, "customers", "reenrolled")
    erased_recording_id, kept_recording_id = add_speaker(state, "customers", "reenrolled")
    add_speaker(state, "customers", "erased")
    add_speaker(state, "deleted", "member")
    backup = export_backup(state)
    erase_speaker(state, principal, "customers", "erased")
    erase_recording(state, principal, "customers", "reenrolled", erased_recording_id)
    erase_labeled_calls(state, "customers")
    commit_audit_event(state, principal, "erase_labelled_calls", "customers")
    delete_group(state, principal, "deleted")

    counts = import_backup(state, backup)

    assert (counts["groups"], counts["speakers"], counts["erased"]) == (1, 1, 2)
    assert list_values(state, Speaker.name) == ["reenrolled"]
    assert list_values(state, Group.n_speakers) == [1]
    assert list_values(state, Recording.id) == [kept_recording_id]
    assert list_values(state, LabeledCall.id) == []

    import_backup(state, backup, restore_erased=True)
    import_backup(state, export_backup(state))  # this backup is later than the erasures
    assert list_values(state, Speaker.name) == ["erased", "member", "reenrolled"]


def test_erasure_of_a_group_spares_another_group_of_the_same_name(new_state):
    source, target = new_state(), new_state()
    for state in (source, target):
        add_speaker(state, "customers", "ana")
    delete_group(target, Principal(), "customers")
    import_backup(target, export_backup(source))
    assert list_values(target, Speaker.name) == ["ana"]


def test_erasure_outlasts_repeated_imports_from_another_deployment(new_state):
    source, target = new_state(), new_state()
    for state in (source, target):
        add_speaker(state, "customers", "erased")
        add_speaker(state, "customers", "enrolled-later" if state is target else "kept")
    for name in ("erased", "enrolled-later"):
        erase_speaker(target, Principal(), "customers", name)
    add_speaker(source, "customers", "enrolled-later")
    backup = export_backup(source)
    for _ in range(2):
        import_backup(target, backup)
        assert list_values(target, Speaker.name) == ["enrolled-later", "kept"]
