"""Synthetic speakers inserted directly into the database, with full-size model rows and no recordings."""

import uuid
from itertools import cycle

import numpy as np
from sqlalchemy import insert, select

from earmark.db.queries import require_group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.training import ModelVersion, SpeakerModel
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark.training.publishing import read_speaker_models
from earmark.training.storage import encrypt_arrays
from earmark_core.arrays import l2_normalize

BATCH_SIZE = 2000


def add_synthetic_speakers(state: AppState, group_name: str, target_size: int, rng: np.random.Generator) -> None:
    """Grow the group `group_name` to `target_size` speakers, and mark its model as fitted at that size.

    The embedding templates are random unit vectors. The models of other methods are copied from real speakers.
    """
    while True:
        with state.database.write() as session:
            group = require_group(session, group_name, lock=True)
            assert group.trained_revision == group.revision
            if not (speaker_indices := range(group.n_speakers, min(target_size, group.n_speakers + BATCH_SIZE))):
                return
            version = session.get_one(ModelVersion, group.version_id)
            training_config = TrainingConfig.model_validate(version.recipe)
            real_speaker_ids = session.scalars(
                select(Speaker.id).where(Speaker.id.in_(map(uuid.UUID, version.sample)))
            ).all()
            source_models = cycle(
                read_speaker_models(state, session, version.id, real_speaker_ids, training_config.methods).values()
            )
            group.revision = group.trained_revision = group.revision + 1
            group.n_speakers = version.n_speakers = speaker_indices.stop
            version.are_classifiers_used = True  # a refit for deferred models would need every speaker's recordings
            speaker_rows, speaker_model_rows = [], []
            for speaker_index, source_model in zip(speaker_indices, source_models, strict=False):
                speaker_id = uuid.uuid4()
                network_model = source_model[training_config.network]
                template = l2_normalize(rng.standard_normal(network_model["template"].shape, np.float32))
                voiceprint = network_model | {"template": template}
                speaker_rows.append(
                    {"id": speaker_id, "group_id": group.id, "name": f"synthetic-{speaker_index}", "revision": 0}
                )
                speaker_model_rows += [
                    {"speaker_id": speaker_id, "version_id": version.id, "method": method, "revision": group.revision}
                    | {"arrays": encrypt_arrays(state.cipher, arrays, speaker_id)}
                    for method, arrays in (source_model | {training_config.network: voiceprint}).items()
                ]
            session.execute(insert(Speaker), speaker_rows)
            session.execute(insert(SpeakerModel), speaker_model_rows)
