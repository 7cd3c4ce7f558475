"""Reading and publishing of trained models. A slow or late worker can never overwrite newer ones."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import GroupModel, ModelVersion, SpeakerModel
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark.training.attempts import begin_worker_transaction
from earmark.training.computations import SpeakerModels
from earmark.training.features import StaleJobError
from earmark.training.fitting import GroupFitResult
from earmark.training.policy import REFIT_AFTER_ERASURE, contains_erased_data
from earmark.training.storage import decrypt_arrays, deserialize_subsystem, encrypt_arrays, serialize_subsystem
from earmark_core.decision.subsystems import Subsystem


def read_subsystems(state: AppState, session: Session, version: ModelVersion) -> dict[str, Subsystem]:
    """Return the subsystems of `version` by name, without speaker models."""
    training_config = TrainingConfig.model_validate(version.recipe)
    return {
        row.method: deserialize_subsystem(
            state.extractors.build_subsystem_config(training_config.methods[row.method]),
            decrypt_arrays(state.cipher, row.arrays, version.id),
        )
        for row in session.scalars(select(GroupModel).where(GroupModel.version_id == version.id))
    }


def read_speaker_models(
    state: AppState, session: Session, version_id: Id, speaker_ids: Collection[Id], subsystem_names: Collection[str]
) -> dict[Id, SpeakerModels]:
    """Return the models by speaker ID, omitting speakers that have none for `subsystem_names`."""
    statement = select(SpeakerModel.speaker_id, SpeakerModel.method, SpeakerModel.arrays).where(
        SpeakerModel.version_id == version_id,
        SpeakerModel.speaker_id.in_(speaker_ids),
        SpeakerModel.method.in_(subsystem_names),
    )
    speaker_models: dict[Id, SpeakerModels] = {}
    for speaker_id, subsystem_name, ciphertext in session.execute(statement):
        speaker_models.setdefault(speaker_id, {})[subsystem_name] = decrypt_arrays(state.cipher, ciphertext, speaker_id)
    return speaker_models


@dataclass(frozen=True)
class ModelPublisher:
    state: AppState
    initial_group: Group  # as read at the start of training

    @contextmanager
    def lock_group(self) -> Iterator[tuple[Session, Group]]:
        """Lock the group in a new transaction. Raise `StaleJobError` if it was deleted or its version replaced."""
        with begin_worker_transaction(self.state) as session:
            group = session.get(Group, self.initial_group.id, with_for_update=True)
            if not group or group.version_id != self.initial_group.version_id:
                raise StaleJobError
            yield session, group

    def add_version(self, session: Session, fit_result: GroupFitResult) -> ModelVersion:
        """Store the group models of `fit_result` as an inactive version."""
        usage_query = select(ModelVersion.are_classifiers_used).filter_by(id=self.initial_group.version_id)
        version = ModelVersion(
            group_id=self.initial_group.id,
            revision=self.initial_group.revision,
            recipe=fit_result.training_config.model_dump(mode="json"),
            n_speakers=self.initial_group.n_speakers,
            sample=[speaker_id.hex for speaker_id in fit_result.speaker_models],
            callers=[speaker_id.hex for speaker_id in fit_result.labeled_speaker_ids],
            reports={name: dict(subsystem.model.report) for name, subsystem in fit_result.subsystems.items()},
            are_classifiers_used=bool(session.scalar(usage_query)),
        )
        session.add(version)
        session.flush()
        for name, subsystem in fit_result.subsystems.items():
            ciphertext = encrypt_arrays(self.state.cipher, serialize_subsystem(subsystem), version.id)
            session.add(GroupModel(version_id=version.id, method=name, arrays=ciphertext))
        return version

    def write_speaker_models(
        self, session: Session, version_id: Id, speaker_models: Mapping[Id, SpeakerModels], revisions: Mapping[Id, int]
    ) -> None:
        """Replace speaker models, dropping those whose speaker or recording was erased during training."""
        intact_query = select(Speaker.id).where(
            Speaker.id.in_(speaker_models), Speaker.erased_revision <= self.initial_group.revision
        )
        replaced_conditions = SpeakerModel.version_id == version_id, SpeakerModel.speaker_id.in_(speaker_models)
        session.execute(delete(SpeakerModel).where(*replaced_conditions))
        values = [
            {
                "speaker_id": speaker_id,
                "version_id": version_id,
                "method": name,
                "revision": revisions[speaker_id],
                "arrays": encrypt_arrays(self.state.cipher, arrays, speaker_id),
            }
            for speaker_id in session.scalars(intact_query).all()
            for name, arrays in speaker_models[speaker_id].items()
        ]
        if values:
            session.execute(insert(SpeakerModel), values)


def activate_version(session: Session, group: Group, version: ModelVersion | None) -> None:
    """Make `version` the active one. If it contains erased data, set a deadline for its refit."""
    has_erased_data = version and contains_erased_data(session, group, version)
    group.refit_due_at = (group.refit_due_at or get_utc_now() + REFIT_AFTER_ERASURE) if has_erased_data else None
    group.version_id = version.id if version else None
