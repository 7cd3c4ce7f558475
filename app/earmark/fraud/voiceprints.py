"""Voiceprints without audio: their computation, their stored form, and the network that they belong to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sqlalchemy import func
from sqlalchemy.orm import Session

from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ModelVersion
from earmark.encryption.cipher import EnvelopeCipher
from earmark.engines.link_models import LINK_MODELS
from earmark.engines.methods import build_method_spec
from earmark.engines.training_config import TrainingConfig
from earmark.state.app_state import AppState
from earmark_core.arrays import Floats, l2_normalize
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.linking import LinkModel
from earmark_core.features.utterance import FeatureExtractor, Utterance
from earmark_core.features.windows import get_windows

STORED_DTYPE = np.dtype("<f2")
RETENTION_DAYS = func.coalesce(Group.settings["failed_call_days"].as_integer(), 0)
KEEPS_FAILED_CALLS = RETENTION_DAYS > 0


def read_group_network(session: Session, group: Group) -> str | None:
    """Return the "NAME:DIGEST" of the network in the group's published models, or None if it has none."""
    if not (version := session.get(ModelVersion, group.version_id) if group.version_id else None):
        return None
    training_config = TrainingConfig.model_validate(version.recipe)
    return f"{training_config.network}:{training_config.methods[training_config.network].features['digest']}"


def get_extractor(state: AppState, network: str) -> FeatureExtractor:
    """Return the extractor of a current or replaced `network`. Raise `model_missing` if this process lacks its file."""
    name, _, digest = network.partition(":")
    spec = replace(build_method_spec(name, {}, passphrase=False), features={"digest": digest})
    return state.extractors.build_subsystem_config(spec).extractor


def get_link_model(network: str) -> LinkModel:
    return LINK_MODELS[network.partition(":")[0]]


def compute_voiceprint(utterance: Utterance, extractor: FeatureExtractor) -> Floats:
    """Return the mean direction of the window embeddings, which recognition has usually computed already."""
    return l2_normalize(join_windows(get_windows(utterance)).get_features(extractor).mean(axis=0))


def encrypt_voiceprint(cipher: EnvelopeCipher, voiceprint: Floats, group_id: Id) -> bytes:
    return cipher.encrypt_value(voiceprint.astype(STORED_DTYPE).tobytes(), group_id)


def decrypt_voiceprints(cipher: EnvelopeCipher, ciphertexts: Sequence[bytes], group_id: Id) -> Floats:
    """Return an array of shape (len(ciphertexts), n_dimensions). `ciphertexts` must not be empty."""
    plaintext = b"".join([cipher.decrypt_value(ciphertext, group_id) for ciphertext in ciphertexts])
    return np.frombuffer(plaintext, STORED_DTYPE).reshape(len(ciphertexts), -1).astype(np.float32)
