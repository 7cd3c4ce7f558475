"""The worker task that links each new voiceprint to those of other accounts, and forms cases from the links."""

import uuid
from collections.abc import Collection, Mapping
from itertools import batched

import numpy as np
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.tables.fraud import FraudCase, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.db.tables.streaming import Webhook, WebhookDelivery
from earmark.fraud.cases import build_visible_filter, read_case_summaries
from earmark.fraud.voiceprint_index import MAX_KEYS_PER_QUERY, load_index
from earmark.fraud.voiceprints import get_link_model
from earmark.schemas.cases import CaseEvent
from earmark.schemas.groups import GroupSettings
from earmark.state.app_state import AppState
from earmark_core.arrays import Floats
from earmark_core.decision.linking import CORROBORATED_RATE_FACTOR, find_components, find_links, search_voiceprints

BATCH_SIZE = 128
CORROBORATING_ACCOUNTS = 3


def link_due_voiceprints(state: AppState) -> bool:
    """Link one batch of each group, and return whether more may be due. Only new voiceprints start a search."""
    is_due = RetainedVoiceprint.search_due_at <= get_utc_now()
    with state.database.read() as session:
        statement = select(RetainedVoiceprint.group_id, RetainedVoiceprint.network).where(is_due).distinct()
        due_indexes = session.execute(statement).all()
    return max((_link_batch(state, group_id, network) for group_id, network in due_indexes), default=0) == BATCH_SIZE


def is_unlike_case(
    state: AppState, group: Group, member: RetainedVoiceprint, network: str, voiceprint: Floats, seconds: float
) -> bool:
    """Return whether `voiceprint`, the new value of `member`, links to no other account in the case of `member`.

    Return False if no other account in that case has a voiceprint of `network` to compare with.
    """
    statement = select(RetainedVoiceprint.index_key).filter_by(case_id=member.case_id, network=network)
    with state.database.read() as session:
        case_keys = session.scalars(statement.where(RetainedVoiceprint.speaker_id != member.speaker_id)).all()
    if not (case_keys and (index := load_index(state, RetainedVoiceprint, group.id, network))):
        return False
    rate = CORROBORATED_RATE_FACTOR * GroupSettings(**group.settings).false_link_rate
    matches = search_voiceprints(get_link_model(network), voiceprint, seconds, index.voiceprints, rate)
    return not np.isin(index.keys[matches.indices], case_keys).any()


def _link_batch(state: AppState, group_id: Id, network: str) -> int:
    with state.database.read() as session:
        group = session.get(Group, group_id)
        due_query = select(RetainedVoiceprint.index_key).filter_by(group_id=group_id, network=network)
        due_query = due_query.where(RetainedVoiceprint.search_due_at <= get_utc_now())
        due_keys = session.scalars(due_query.order_by(RetainedVoiceprint.search_due_at).limit(BATCH_SIZE)).all()
    if not (group and due_keys and (index := load_index(state, RetainedVoiceprint, group_id, network))):
        return 0
    probe_indices = np.flatnonzero(np.isin(index.keys, due_keys))
    false_link_rate = GroupSettings(**group.settings).false_link_rate
    pairs, is_sufficient = find_links(get_link_model(network), index.voiceprints, probe_indices, false_link_rate)
    links = dict(zip(map(tuple, index.keys[pairs].tolist()), is_sufficient.tolist(), strict=True))
    with state.database.write() as session:
        if group := session.get(Group, group_id, with_for_update=True):
            # Another worker may have linked some, and a live call may have replaced its voiceprint.
            mark_searched = update(RetainedVoiceprint).where(
                RetainedVoiceprint.index_key.in_(due_keys), RetainedVoiceprint.search_due_at.is_not(None)
            )
            if session.connection().execute(mark_searched.values(search_due_at=None)).rowcount:
                _apply_links(state, session, group, links)
    return len(due_keys)


def _apply_links(state: AppState, session: Session, group: Group, links: Mapping[tuple[int, int], bool]) -> None:
    """Extend the cases of `group`, which must be locked.

    `links` maps a pair of `index_key` to whether it holds without corroboration by a case or by a third account.
    """
    rows = _read_rows_by_key(session, {key for link in links for key in link})
    nodes = {key: row.case_id or row.id for key, row in rows.items()}  # the members of a case are one node
    edges = [
        ((nodes[first], nodes[second]), is_sufficient)
        for (first, second), is_sufficient in links.items()
        if first in rows and second in rows and rows[first].speaker_id != rows[second].speaker_id
    ]
    accounts = {row.id: row.speaker_id for row in rows.values() if not row.case_id}
    corroborated_ids: set[Id] = set()
    for node_ids in find_components([edge for edge, _ in edges]):
        if node_ids - accounts.keys() or len({accounts[node_id] for node_id in node_ids}) >= CORROBORATING_ACCOUNTS:
            corroborated_ids |= node_ids
    for node_ids in find_components(
        [edge for edge, is_sufficient in edges if is_sufficient or edge[0] in corroborated_ids]
    ):
        if len(node_ids) > 1:
            _merge_into_case(state, session, group, node_ids - accounts.keys(), node_ids & accounts.keys())


def _read_rows_by_key(session: Session, keys: Collection[int]) -> Mapping[int, RetainedVoiceprint]:
    statement = select(RetainedVoiceprint).join(Speaker).where(build_visible_filter())
    return {
        row.index_key: row
        for batch in batched(keys, MAX_KEYS_PER_QUERY, strict=False)
        for row in session.scalars(statement.where(RetainedVoiceprint.index_key.in_(batch)))
    }


def _merge_into_case(
    state: AppState, session: Session, group: Group, case_ids: Collection[Id], voiceprint_ids: Collection[Id]
) -> None:
    """Move the members of `case_ids`, and `voiceprint_ids`, into the oldest of those cases or into a new one."""
    cases = session.scalars(select(FraudCase).where(FraudCase.id.in_(case_ids)).order_by(FraudCase.created_at)).all()
    case, *merged_cases = cases or [FraudCase(id=uuid.uuid4(), group_id=group.id)]
    previous = read_case_summaries(session, group, FraudCase.id == case.id)
    session.add(case)
    case.updated_at = get_utc_now()
    session.flush()
    merged_ids = [merged_case.id for merged_case in merged_cases]
    is_moved = RetainedVoiceprint.id.in_(voiceprint_ids) | RetainedVoiceprint.case_id.in_(merged_ids)
    session.execute(update(RetainedVoiceprint).where(is_moved).values(case_id=case.id))
    is_confirmed = any(each.status == "confirmed" for each in cases)
    session.execute(delete(FraudCase).where(FraudCase.id.in_(merged_ids)))
    for summary in read_case_summaries(session, group, FraudCase.id == case.id):
        if is_confirmed:
            case.status = summary.status = "confirmed"
        elif not previous or summary.accounts > previous[0].accounts:  # a dismissal does not cover a further account
            case.status = summary.status = "open"
        event_type = "case.updated" if cases else "case.opened"
        event = CaseEvent(type=event_type, timestamp=case.updated_at, data=summary, merged_cases=merged_ids)
        _enqueue_webhook(state, session, group, event)


def _enqueue_webhook(state: AppState, session: Session, group: Group, event: CaseEvent) -> None:
    """Enqueue in the transaction that changes the case, so that a crash cannot lose the event."""
    webhook = session.get(Webhook, group.id, with_for_update={"read": True, "key_share": True})
    if webhook and not webhook.disabled_at:
        body = state.cipher.encrypt_value(event.model_dump_json().encode(), group.id)
        session.add(WebhookDelivery(group_id=group.id, case_id=event.data.id, event=event.type, body=body))
