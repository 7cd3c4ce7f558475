"""The embedding extractors that this process can run."""

import logging
import shutil
import threading
from pathlib import Path
from typing import Protocol

from sqlalchemy.orm import Session

from earmark.base.errors import ApiError, ErrorCode
from earmark.db.metadata import read_metadata
from earmark.engines.builtin import load_builtin_embedder
from earmark.engines.files import replace_atomically
from earmark.engines.methods import NETWORK_NAMES, MethodSpec
from earmark.engines.network_profiles import NETWORK_PROFILES
from earmark.engines.training_config import Digests
from earmark_core.arrays import Frames
from earmark_core.decision.subsystems import SubsystemConfig
from earmark_core.features.utterance import Utterance

log = logging.getLogger(__name__)


class EmbeddingExtractor(Protocol):
    @property
    def digest(self) -> str: ...

    def __call__(self, utterance: Utterance) -> Frames: ...


class ModelStore(Protocol):
    """Storage that all hosts of a deployment share. `network` is "NAME:DIGEST"."""

    def save_model(self, network: str, path: Path) -> None: ...

    def fetch_model(self, network: str, path: Path) -> None: ...


def read_current_digests(session: Session) -> Digests:
    """Return the digest of each network to train with. They are in the database so that all workers agree."""
    metadata = read_metadata(session)
    return {name: metadata[name] for name in NETWORK_NAMES if metadata.get(name)}


class ExtractorRegistry:
    """Loads extractors by network name and digest.

    It keeps a copy of every registered model file, so that groups stay usable while they retrain on a new model. With a
    `store`, it also shares those files with other hosts, and fetches theirs.
    """

    def __init__(self, models_dir: Path, store: ModelStore | None = None) -> None:
        self._models_dir, self._store = models_dir, store
        self._loaded: dict[tuple[str, str], EmbeddingExtractor] = {}
        self._lock = threading.Lock()

    def register_model(self, name: str, path: Path) -> str:
        """Load a model file and return its digest. Raises ValueError if it is not a usable model."""
        extractor = self._load_extractor(name, path)
        self._loaded[name, extractor.digest] = extractor
        if not (copy_path := self._get_copy_path(name, extractor.digest)).exists():
            with replace_atomically(copy_path) as temporary_path:
                shutil.copyfile(path, temporary_path)
        if self._store:
            self._store.save_model(f"{name}:{extractor.digest}", path)
        return extractor.digest

    def has_model(self, name: str, digest: str) -> bool:
        if (name, digest) in self._loaded:  # without the lock, which is held while another model loads
            return True
        if self._store and not self._get_copy_path(name, digest).exists():
            self._store.fetch_model(f"{name}:{digest}", self._get_copy_path(name, digest))
        with self._lock:
            if (name, digest) not in self._loaded and self._get_copy_path(name, digest).exists():
                try:
                    extractor = self._load_extractor(name, self._get_copy_path(name, digest))
                    self._loaded[name, extractor.digest] = extractor
                except ValueError as error:
                    log.warning("%s", error)
        return (name, digest) in self._loaded

    def build_subsystem_config(self, spec: MethodSpec) -> SubsystemConfig:
        if spec.front_end not in NETWORK_NAMES:
            return SubsystemConfig(spec.build_front_end(), spec.build_classifier())
        if not self.has_model(spec.front_end, digest := spec.features["digest"]):
            raise ApiError(ErrorCode.MODEL_MISSING, format_missing_model_message(spec.front_end, digest))
        extractor = self._loaded[spec.front_end, digest]
        profile = NETWORK_PROFILES[spec.front_end]
        return SubsystemConfig(
            extractor,
            spec.build_classifier(),
            is_network=True,
            same_source_z_score=profile.same_source_z_score,
            extra_speeds=profile.extra_speeds,
            similar_impostors=profile.similar_impostors,
        )

    def _get_copy_path(self, name: str, digest: str) -> Path:
        return self._models_dir / "used" / f"{name}-{digest}"

    def _load_extractor(self, name: str, path: Path) -> EmbeddingExtractor:
        # ONNX Runtime is slow to import, and many deployments never need it.
        if name == "neural":
            from earmark.engines.neural import load_neural_embedder

            return load_neural_embedder(path, self._models_dir / "optimised")
        return load_builtin_embedder(path)


def format_missing_model_message(name: str, digest: str) -> str:
    return (
        f"This process lacks the {name} model {digest[:12]}, which groups were trained with. Install that model, or "
        "configure another and call POST /v1/groups/{group}/rebuild for each of those groups."
    )
