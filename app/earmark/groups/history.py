"""Queries of the audit log."""

from collections.abc import Mapping

from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session

from earmark.access.actors import Actor, get_actor_type, load_actors
from earmark.access.audit import compute_subject_digest
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.base.search import fold_text
from earmark.db.pagination import NewestFirstOrder
from earmark.db.tables.access import ApiKey
from earmark.db.tables.groups import Group
from earmark.db.tables.privacy import AuditEvent
from earmark.db.tables.speakers import Speaker, build_name_filter
from earmark.schemas.privacy import Event, EventPage, EventQuery, EventTarget
from earmark.state.app_state import AppState

EVENT_ORDER = NewestFirstOrder(AuditEvent.at, AuditEvent.id)
TARGETED_ACTIONS = ("create_key", "revoke_key", "end_sessions")  # their `detail` is the ID of a key or a person
MAX_SEARCHED_SUBJECTS = 1000  # further matching speakers are found by ID, which a few kinds of event lack


def read_audit_events(state: AppState, query: EventQuery) -> EventPage:
    if query.speaker and not query.group:
        raise ApiError(ErrorCode.INVALID_REQUEST, "The `speaker` parameter requires `group`.")
    subject = (
        compute_subject_digest(state.cipher, query.group, query.speaker) if query.group and query.speaker else None
    )
    filters = ((AuditEvent.group_name, query.group), (AuditEvent.subject, subject), (AuditEvent.action, query.action))
    conditions = [column == value for column, value in filters if value]
    names_by_subject: dict[bytes | None, str] = {}
    with state.database.read() as session:
        if query.search:
            search_filter, names_by_subject = _build_search_filter(state, session, query.search)
            conditions.append(search_filter)
        statement = select(AuditEvent, Speaker.name).outerjoin_from(AuditEvent, Speaker)
        statement = statement.where(*conditions, EVENT_ORDER.build_cursor_filter(query.after))
        rows = session.execute(statement.order_by(*EVENT_ORDER.clauses).limit(query.limit + 1)).all()
        actors = load_actors(state, session, [key for row, _ in rows for key in (row.key_id, _get_target_id(row))])
    events = [
        _build_event(row, query.speaker or speaker_name or names_by_subject.get(row.subject), actors)
        for row, speaker_name in rows
    ]
    page, next_cursor = EVENT_ORDER.split_page(events, query.limit)
    return EventPage(events=page, next=next_cursor)


def _build_search_filter(
    state: AppState, session: Session, text: str
) -> tuple[ColumnElement[bool], dict[bytes | None, str]]:
    """Return the condition for `EventQuery.search`, and the speakers' names that it looks for, by subject digest."""
    folded_text = fold_text(text)

    def is_match(name: str | None) -> bool:
        return name is not None and folded_text in fold_text(name)

    pairs = session.execute(select(AuditEvent.group_name, AuditEvent.actor).distinct()).all()
    group_names = {group_name for group_name, _ in pairs if group_name}
    speakers = select(Group.name, Speaker.name).join_from(Speaker, Group).where(build_name_filter(text))
    subjects = [*session.execute(speakers.limit(MAX_SEARCHED_SUBJECTS)), *((name, text) for name in group_names)]
    names_by_subject: dict[bytes | None, str] = {
        compute_subject_digest(state.cipher, group_name, name): name for group_name, name in subjects
    }
    key_ids = [str(key_id) for key_id, name in session.execute(select(ApiKey.id, ApiKey.name)) if is_match(name)]
    condition = or_(
        AuditEvent.subject.in_(list(names_by_subject)),
        AuditEvent.speaker_id.in_(select(Speaker.id).where(build_name_filter(text)).correlate(None)),
        AuditEvent.actor.in_({actor for _, actor in pairs if is_match(actor)}),
        AuditEvent.group_name.in_(list(filter(is_match, group_names))),
        AuditEvent.action.in_(TARGETED_ACTIONS) & AuditEvent.detail.in_(key_ids),
    )
    return condition, names_by_subject


def _get_target_id(row: AuditEvent) -> Id | None:
    return Id(row.detail) if row.action in TARGETED_ACTIONS and row.detail else None


def _build_event(row: AuditEvent, speaker_name: str | None, actors: Mapping[Id | None, Actor]) -> Event:
    target = actors.get(target_id) if (target_id := _get_target_id(row)) else None
    return Event(
        id=row.id,
        at=row.at,
        key_id=row.key_id,
        actor=row.actor,
        actor_type=get_actor_type(actors, row.key_id, row.actor),
        action=row.action,
        group=row.group_name,
        speaker=speaker_name,
        detail=row.detail,
        changes=row.changes or {},
        target=EventTarget(name=target.name, type=target.type) if target else None,
    )
