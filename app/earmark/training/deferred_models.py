"""Speaker models of the default `classifiers`, which a large group fits only once a request needs them.

They take most of a speaker's training time, and a large group's default decision does not use them. They are
deterministic, so a model that is fitted late equals the one that training would have stored.
"""

from collections.abc import Collection

from sqlalchemy import update

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ModelVersion, RefitJob, SpeakerModel
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark.training.computations import SpeakerModels
from earmark.training.features import StaleJobError
from earmark.training.fitting import fit_unsampled_speakers
from earmark.training.publishing import ModelPublisher, read_speaker_models, read_subsystems
from earmark.training.shards import select_model_revisions
from earmark.training.storage import EMBEDDINGS_KEY


def fit_deferred_models(state: AppState, version_id: Id, speaker_ids: Collection[Id]) -> dict[Id, SpeakerModels]:
    """Fit and store the speakers' missing models, and return all their models.

    A speaker who is untrained, or is erased or retrained meanwhile, is omitted. All are if the version is replaced.
    """
    with state.database.read() as session:
        version = session.get(ModelVersion, version_id)
        if not version or (group := session.get_one(Group, version.group_id)).version_id != version_id:
            return {}
        training_config = TrainingConfig.model_validate(version.recipe)
        revisions_query = select_model_revisions(version).where(SpeakerModel.speaker_id.in_(speaker_ids))
        if not (revisions := dict(session.execute(revisions_query).all())):
            return {}
        stored_names = [*training_config.methods, EMBEDDINGS_KEY]
        stored_models = read_speaker_models(state, session, version_id, revisions, stored_names)
        subsystems = read_subsystems(state, session, version)
    background_models = {name: subsystem.model.background_model for name, subsystem in subsystems.items()}
    fitted_models = fit_unsampled_speakers(
        state, training_config, background_models, list(revisions), stored_models, is_bulk=False
    )
    publisher = ModelPublisher(state, group)
    try:
        with publisher.lock_group() as (session, _):
            current_models = {
                speaker_id: fitted_models[speaker_id]
                for speaker_id, revision in session.execute(revisions_query).all()
                if speaker_id in fitted_models and revision == revisions[speaker_id]
            }
            publisher.write_speaker_models(session, version_id, current_models, revisions)
    except StaleJobError:
        return {}
    return current_models


def stop_deferring_models(state: AppState, version_id: Id) -> None:
    """Make the group train every classifier from now on, and start the refit that fits the missing models."""
    with state.database.read() as session:
        version = session.get(ModelVersion, version_id)
    if not version or version.are_classifiers_used or not version.has_deferred_models:
        return
    with state.database.write() as session:
        if group := session.get(Group, version.group_id, with_for_update=True):
            session.execute(update(ModelVersion).filter_by(group_id=group.id).values(are_classifiers_used=True))
            session.add(session.get(RefitJob, group.id) or RefitJob(group_id=group.id))
