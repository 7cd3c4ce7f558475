"""Search of a group's retained voiceprints for one voice."""

from collections.abc import Mapping

import numpy as np
from sqlalchemy import func, select

from earmark.access.audit import commit_audit_event
from earmark.access.principals import Principal
from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.db.queries import require_group
from earmark.db.tables.fraud import NO_NETWORK, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.fraud.cases import build_voiceprint, require_failed_call, select_voiceprints
from earmark.fraud.voiceprint_index import load_index
from earmark.fraud.voiceprints import (
    KEEPS_FAILED_CALLS,
    compute_voiceprint,
    decrypt_voiceprints,
    get_extractor,
    get_link_model,
    read_group_network,
)
from earmark.schemas.cases import SearchOptions, VoiceMatch, VoiceSearchResult
from earmark.state.app_state import AppState
from earmark_core.arrays import Floats
from earmark_core.decision.linking import search_voiceprints
from earmark_core.features.utterance import Utterance


def search_by_audio(
    state: AppState, principal: Principal, group_name: str, utterance: Utterance, options: SearchOptions
) -> VoiceSearchResult:
    """Embed `utterance` with each network that has retained voiceprints, so that replaced ones are searched too."""
    group, counts_by_network = _count_voiceprints(state, group_name)
    probes = {}
    for network in counts_by_network:
        try:
            probes[network] = compute_voiceprint(utterance, get_extractor(state, network))
        except ApiError:  # this process lacks the model; the result counts its voiceprints as unsearched
            continue
    return _search_indexes(state, principal, group, counts_by_network, probes, utterance.seconds, options)


def search_by_call(
    state: AppState, principal: Principal, group_name: str, call_id: Id, options: SearchOptions
) -> VoiceSearchResult:
    group, counts_by_network = _count_voiceprints(state, group_name)
    with state.database.read() as session:
        row, _ = require_failed_call(session, group, call_id)
        probes = {row.network: decrypt_voiceprints(state.cipher, [row.embedding], group.id)[0]}
    return _search_indexes(
        state, principal, group, counts_by_network, probes, row.speech_seconds, options, row.index_key
    )


def preload_indexes(state: AppState) -> None:
    """Keep each group's index in memory, so that an occasional search does not wait for its decryption."""
    with state.database.read() as session:
        groups = session.scalars(select(Group).where(KEEPS_FAILED_CALLS)).all()
        networks = {group.id: read_group_network(session, group) for group in groups}
    for group_id, network in networks.items():
        if network:
            load_index(state, RetainedVoiceprint, group_id, network)


def _count_voiceprints(state: AppState, group_name: str) -> tuple[Group, dict[str, int]]:
    with state.database.read() as session:
        group = require_group(session, group_name)
        statement = select(RetainedVoiceprint.network, func.count()).filter_by(group_id=group.id)
        statement = statement.where(RetainedVoiceprint.network != NO_NETWORK)
        return group, dict(session.execute(statement.group_by(RetainedVoiceprint.network)).all())


def _search_indexes(
    state: AppState,
    principal: Principal,
    group: Group,
    counts_by_network: Mapping[str, int],
    probes: Mapping[str, Floats],
    probe_seconds: float,
    options: SearchOptions,
    probe_key: int | None = None,
) -> VoiceSearchResult:
    matches, searched_count = [], 0
    for network, probe in probes.items():
        if not (index := load_index(state, RetainedVoiceprint, group.id, network)):
            continue
        own_indices = np.flatnonzero(index.keys == probe_key).tolist() if probe_key else []
        searched_count += len(index.keys) - len(own_indices)
        rate = options.false_match_rate / len(probes)
        found = search_voiceprints(get_link_model(network), probe, probe_seconds, index.voiceprints, rate, *own_indices)
        columns = (index.keys[found.indices], found.cosines, found.p_values * len(probes))
        results = {key: rest for key, *rest in zip(*(column.tolist() for column in columns), strict=True)}
        with state.database.read() as session:
            for row, name in session.execute(select_voiceprints(group.id, RetainedVoiceprint.index_key.in_(results))):
                score, p_value = results[row.index_key]
                matches.append(VoiceMatch(**dict(build_voiceprint(row, name)), score=score, p_value=p_value))
    commit_audit_event(state, principal, "search_voice", group.name)
    matches.sort(key=lambda match: (match.p_value, -match.score))
    unsearched_count = sum(count for network, count in counts_by_network.items() if network not in probes)
    return VoiceSearchResult(matches=matches[: options.limit], searched=searched_count, unsearched=unsearched_count)
