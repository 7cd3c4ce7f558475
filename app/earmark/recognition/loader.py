"""Loads a `ModelSnapshot` from the database."""

from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import ModelVersion, SpeakerModel
from earmark.engines.training_config import TrainingConfig
from earmark.recognition.gallery import Gallery
from earmark.recognition.snapshot import ModelSnapshot
from earmark.state.app_state import AppState
from earmark.training.erasure_log import get_erased_ids_since
from earmark.training.policy import LARGE_GROUP_SIZE
from earmark.training.publishing import read_subsystems
from earmark.training.storage import decrypt_arrays


def load_snapshot(
    state: AppState, session: Session, group: Group, previous_snapshot: ModelSnapshot | None
) -> ModelSnapshot | None:
    """Return a snapshot of the active version, or None if `group` has none.

    If `previous_snapshot` is of the same version, only the speaker models that changed since are read.
    """
    if not group.version_id:
        return None
    revisions = group.trained_revision, group.erased_revision
    # A group that has shrunk counts as large until its refit has fitted the deferred models.
    deferral_query = select(ModelVersion.has_deferred_models).filter_by(id=group.version_id)
    is_large = group.n_speakers > LARGE_GROUP_SIZE or session.scalar(deferral_query)
    if not previous_snapshot or previous_snapshot.version.id != group.version_id:
        version = session.get_one(ModelVersion, group.version_id)
        training_config = TrainingConfig.model_validate(version.recipe)
        shared_subsystems = read_subsystems(state, session, version)
        previous_snapshot = ModelSnapshot(
            state, -1, group.erased_revision, version, training_config, shared_subsystems, Gallery({})
        )
    if revisions == (previous_snapshot.trained_revision, previous_snapshot.erased_revision):
        return previous_snapshot
    resident_subsystems = {
        name: subsystem
        for name, subsystem in previous_snapshot.shared_subsystems.items()
        if not is_large or name == previous_snapshot.training_config.network
    }
    erased_ids = get_erased_ids_since(session, group, previous_snapshot.erased_revision)
    gallery, since_revision = previous_snapshot.gallery, previous_snapshot.trained_revision
    # A small group is reloaded after an erasure, which keeps its speakers in the same order on every replica.
    if erased_ids is None or (erased_ids and not is_large) or gallery.subsystems.keys() != resident_subsystems.keys():
        gallery, since_revision = Gallery(resident_subsystems), -1
    statement = select(Speaker.id, Speaker.name, SpeakerModel.method, SpeakerModel.arrays).join(SpeakerModel)
    statement = statement.where(
        SpeakerModel.version_id == group.version_id,
        SpeakerModel.method.in_(resident_subsystems),
        SpeakerModel.revision > since_revision,
    )
    if not is_large:
        statement = statement.order_by(Speaker.created_at)
    rows = session.execute(statement, execution_options={"yield_per": 5000})
    updated_models = (
        (speaker_id, name, subsystem_name, decrypt_arrays(state.cipher, ciphertext, speaker_id))
        for speaker_id, name, subsystem_name, ciphertext in rows
    )
    gallery = gallery.apply_changes(erased_ids or (), updated_models)
    return _copy_snapshot(previous_snapshot, revisions, gallery)


def copy_without_speakers(snapshot: ModelSnapshot, speaker_ids: Iterable[Id]) -> ModelSnapshot:
    gallery = snapshot.gallery.apply_changes(sorted(speaker_ids), ())
    return _copy_snapshot(snapshot, (snapshot.trained_revision, snapshot.erased_revision), gallery)


def _copy_snapshot(snapshot: ModelSnapshot, revisions: tuple[int, int], gallery: Gallery) -> ModelSnapshot:
    """Unlike `dataclasses.replace`, this drops the recognizers that were built on the old gallery."""
    return ModelSnapshot(
        snapshot.state, *revisions, snapshot.version, snapshot.training_config, snapshot.shared_subsystems, gallery
    )
