"""Selection of the deployment's models, at start-up and when the default model becomes available later."""

import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.base.errors import StartupError
from earmark.base.ids import Id
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.metadata import lock_metadata, read_metadata, set_metadata
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ModelVersion
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH
from earmark.engines.networks import ExtractorRegistry, ModelStore, read_current_digests
from earmark.engines.training_config import TRAINING_VERSION, TrainingConfig

log = logging.getLogger(__name__)
MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 5, 600
SETTING_NAMES = {"builtin": "EARMARK_BUILTIN_WEIGHTS", "neural": "EARMARK_EMBEDDING_MODEL"}
RETIRED_DIGESTS_KEYS = {name: f"retired_{name}" for name in SETTING_NAMES}  # in the deployment metadata
BUILTIN_ENGINE_WARNING = (
    "The built-in engine is answering. It makes several times the errors of the pretrained model, so it refuses more "
    "genuine callers. To install that model without internet access, see Offline sites in docs/deployment.md."
)


@dataclass
class EngineNotice:
    """Why the models in use differ from those that this process is configured with."""

    download_failure: str | None = None
    ignored_setting: str | None = None
    initial_digest: str | None = None  # of the deployment's neural model when the download first failed
    retry_delay_s: float = MIN_RETRY_DELAY_S
    last_attempt_time: float = 0.0  # monotonic

    @property
    def text(self) -> str | None:
        return " ".join(filter(None, [self.download_failure, self.ignored_setting])) or None


def load_networks(
    settings: Settings, database: Database, store: ModelStore | None = None, *, allow_rollback: bool = False
) -> tuple[ExtractorRegistry, EngineNotice]:
    """Load the configured networks, make them the deployment's, and schedule retraining of outdated groups.

    On Postgres, a model that the deployment has replaced is restored only with `allow_rollback`, because the process
    may have an outdated setting. On SQLite, one command runs the whole deployment, so its setting always applies.
    """
    networks, notice = ExtractorRegistry(settings.models_dir, store), EngineNotice()
    download_error = None
    digests = {}
    try:
        digests["builtin"] = networks.register_model("builtin", settings.builtin_weights or BUNDLED_WEIGHTS_PATH)
        if settings.embedding_model == "none":
            digests["neural"] = ""
        elif isinstance(path_or_error := _try_resolve_model_path(settings), Path):
            digests["neural"] = networks.register_model("neural", path_or_error)
        else:
            # The stored digest is kept, so that a hub outage does not retrain groups on another engine.
            download_error = path_or_error
    except ValueError as error:
        raise StartupError(str(error)) from None
    with database.write() as session:
        _activate_digests(session, digests, notice, allow_rollback=allow_rollback or not database.is_postgres)
        has_neural_model = "neural" in read_current_digests(session)
        if download_error:
            consequence = "The previous neural model is answering." if has_neural_model else BUILTIN_ENGINE_WARNING
            notice.download_failure = (
                f"The pretrained model could not be fetched, and will be retried. {consequence} Cause: {download_error}"
            )
            notice.initial_digest = read_metadata(session).get("neural")
            notice.last_attempt_time = time.monotonic()
            log.warning("%s", notice.download_failure)
        elif not has_neural_model:
            log.warning("%s is none. %s", SETTING_NAMES["neural"], BUILTIN_ENGINE_WARNING)
    return networks, notice


def retry_model_download(
    settings: Settings, database: Database, networks: ExtractorRegistry, notice: EngineNotice
) -> None:
    """Fetch and activate the default model, if start-up could not and the exponential backoff has elapsed."""
    if not notice.download_failure:
        return
    with database.read() as session:
        is_active = "neural" in read_current_digests(session)  # another process may have reached the hub
    retry_delay_s = min(notice.retry_delay_s, 4 * MIN_RETRY_DELAY_S) if is_active else notice.retry_delay_s
    if time.monotonic() < notice.last_attempt_time + retry_delay_s:
        return
    path_or_error = _try_resolve_model_path(settings)
    notice.last_attempt_time = time.monotonic()
    notice.retry_delay_s = min(2 * notice.retry_delay_s, MAX_RETRY_DELAY_S)
    if isinstance(path_or_error, Path):
        digest = networks.register_model("neural", path_or_error)
        with database.write() as session:
            if lock_metadata(session).get("neural") in (notice.initial_digest, digest):
                _activate_digests(session, {"neural": digest}, notice, allow_rollback=not database.is_postgres)
            else:  # a process that started later has another setting
                _report_ignored_setting(notice, "neural")
        notice.download_failure = None
        log.info("The pretrained model was fetched")


def _activate_digests(
    session: Session, digests: Mapping[str, str], notice: EngineNotice, *, allow_rollback: bool
) -> None:
    """Store `digests`, in which an empty one disables its network, and increment the revisions of outdated groups."""
    metadata = lock_metadata(session)
    has_changed = False
    for name, digest in digests.items():
        retired_digests = json.loads(metadata.get(retired_key := RETIRED_DIGESTS_KEYS[name], "[]"))
        if digest != metadata.get(name, ""):
            if digest in retired_digests and not allow_rollback:
                _report_ignored_setting(notice, name)
                continue
            has_changed = True
            if name in metadata:
                set_metadata(session, retired_key, json.dumps(sorted({*retired_digests, metadata[name]})))
                old_model, new_model = metadata[name][:12] or "none", digest[:12] or "none"
                log.warning("%s changes the %s model from %s to %s", SETTING_NAMES[name], name, old_model, new_model)
        set_metadata(session, name, digest)
    outdated_groups = select(Group).where(Group.n_speakers > 0)
    if not has_changed:
        outdated_groups = outdated_groups.where(
            Group.revision == Group.trained_revision, Group.version_id.in_(_find_outdated_versions(session))
        )
    for group in session.scalars(outdated_groups.with_for_update()):
        group.increment_revision()


def _report_ignored_setting(notice: EngineNotice, network_name: str) -> None:
    notice.ignored_setting = (
        f"{SETTING_NAMES[network_name]} selects a model that this deployment has replaced, so it is ignored. "
        "Update it or, to change the deployment back, run `earmark models activate` with it."
    )
    log.warning("%s", notice.ignored_setting)


def _find_outdated_versions(session: Session) -> list[Id]:
    """Return the IDs of the model versions that were trained under another `TRAINING_VERSION`."""
    return [
        version_id
        for version_id, config in session.execute(select(ModelVersion.id, ModelVersion.recipe))
        if TrainingConfig.model_validate(config).training_version != TRAINING_VERSION
    ]


def _try_resolve_model_path(settings: Settings) -> Path | str:
    """Return the pretrained model's path, or an error message if the default model is unavailable."""
    from earmark.engines.hub import ModelUnavailableError, resolve_model_path

    try:
        return resolve_model_path(settings.embedding_model, settings.models_dir)
    except ModelUnavailableError as error:
        if settings.embedding_model:
            raise StartupError(f"EARMARK_EMBEDDING_MODEL: {error}") from None
        return str(error)
