"""Creation, configuration and deletion of groups."""

import asyncio

from fastapi.concurrency import run_in_threadpool
from sqlalchemy import delete
from sqlalchemy.orm import Session

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.queries import lock_group_name, require_group
from earmark.db.tables.groups import Group
from earmark.db.tables.training import ModelVersion
from earmark.engines.networks import read_current_digests
from earmark.engines.training_config import TrainingConfig, build_training_config
from earmark.schemas.groups import GroupSettings, GroupState, SyntheticSpeechPolicy
from earmark.state.app_state import AppState

TRAINING_WAIT_TIMEOUT_S = 120
NON_TRAINING_SETTINGS = {
    "watchlists",
    "replays",
    "replay_days",
    "synthetic_speech",
    "require_consent",
    "min_speech_seconds",
    "update_voiceprints",
    "failed_call_days",
    "false_link_rate",
}


def lock_or_create_group(session: Session, name: str) -> Group:
    if not (group := lock_group_name(session, name)):
        session.add(group := Group(name=name, settings=GroupSettings().model_dump()))
        session.flush()
    return group


def resolve_synthetic_speech_policy(
    state: AppState, group_policy: SyntheticSpeechPolicy | None
) -> SyntheticSpeechPolicy:
    return group_policy or state.settings.synthetic_speech


def build_group_state(state: AppState, group: Group) -> GroupState:
    settings = GroupSettings(**group.settings)
    settings.synthetic_speech = resolve_synthetic_speech_policy(state, settings.synthetic_speech)
    return GroupState(
        name=group.name,
        speakers=group.n_speakers,
        revision=group.revision,
        trained_revision=group.trained_revision,
        rebuilding=group.rebuilding,
        training_error=group.training_error,
        created_at=group.created_at,
        inherits_synthetic_speech=group.settings.get("synthetic_speech") is None,
        **dict(settings),
    )


def configure_group(state: AppState, principal: Principal, name: str, changes: GroupSettings) -> GroupState:
    if name in changes.watchlists:
        raise ApiError(ErrorCode.INVALID_REQUEST, f"`watchlists` must not contain the group itself, {name!r}.")
    with state.database.write() as session:
        for watchlist in changes.watchlists:
            principal.require_scope("admin", watchlist)  # results disclose its speakers' names
            require_group(session, watchlist)
        if not (group := lock_group_name(session, name)):
            group = lock_or_create_group(session, name)
            add_audit_event(state, session, principal, "create_group", name)
        settings = GroupSettings(**group.settings | changes.model_dump(exclude_unset=True))
        build_training_config(settings, read_current_digests(session)).check_speaker_limit(group.n_speakers)
        if settings.update_voiceprints and settings.mode == "passphrase":
            raise ApiError(ErrorCode.INVALID_REQUEST, "`update_voiceprints` requires the `mode` free-speech.")
        previous_settings = dict(GroupSettings(**group.settings))
        if changed_fields := {
            key: (previous_settings[key], value) for key, value in settings if value != previous_settings[key]
        }:
            group.settings = settings.model_dump()
            detail = ", ".join(changed_fields)
            add_audit_event(state, session, principal, "change_group", name, detail=detail, changes=changed_fields)
            if group.n_speakers and not NON_TRAINING_SETTINGS.issuperset(changed_fields):
                group.increment_revision()
                group.retry_at = group.changed_at  # the new settings may fix a training failure
        return build_group_state(state, group)


def rebuild_group(state: AppState, name: str) -> GroupState:
    """Schedule a full retraining.

    A model version whose networks this process lacks is deleted immediately. Any other serves requests until its
    replacement is published.
    """
    with state.database.write() as session:
        group = require_group(session, name, lock=True)
        version = session.get(ModelVersion, group.version_id) if group.version_id else None
        if version and not all(
            state.extractors.has_model(*extractor_key)
            for extractor_key in TrainingConfig.model_validate(version.recipe).get_required_networks()
        ):
            session.delete(version)
            group.version_id = None
        group.increment_revision(refit=True)
        return build_group_state(state, group)


def delete_group(state: AppState, principal: Principal, name: str) -> None:
    with state.database.write() as session:
        group_id = require_group(session, name, lock=True).id
        session.execute(delete(Group).where(Group.id == group_id))
        add_audit_event(state, session, principal, "erase_group", name, detail=str(group_id))
    state.database.checkpoint_wal()


def read_group(state: AppState, name: str) -> Group:
    with state.database.read() as session:
        return require_group(session, name)


async def wait_until_trained(state: AppState, name: str, revision: int) -> Group:
    """Poll until the group is trained up to `revision`, for at most `TRAINING_WAIT_TIMEOUT_S`.

    Return early if training fails or the service shuts down.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + TRAINING_WAIT_TIMEOUT_S
    initial_group = group = await run_in_threadpool(read_group, state, name)
    while group.trained_revision < revision and loop.time() < deadline and not state.shutdown_event.is_set():
        if group.training_error and group.attempts > initial_group.attempts + 1:
            break
        await asyncio.sleep(0.1)
        group = await run_in_threadpool(read_group, state, name)
    return group
