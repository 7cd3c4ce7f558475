"""Voices that are on a watchlist as voiceprints, because no recording of a case or a failed call exists."""

from collections import defaultdict

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session, undefer

from earmark.access.audit import add_audit_event
from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.fraud import NO_NETWORK, ListedVoiceprint, RetainedVoiceprint
from earmark.db.tables.groups import Group
from earmark.fraud.cases import require_case, require_failed_call, select_voiceprints
from earmark.schemas.cases import ListedVoice, ListedVoicePage, ListingRequest
from earmark.state.app_state import AppState
from earmark.training.erasure import remove_listed_voice
from earmark.training.opt_outs import raise_if_opted_out

MAX_COPIED_VOICEPRINTS = 10  # per request; those with the most speech
MAX_LISTED_VOICEPRINTS = 20_000  # per watchlist


def build_listed_filter() -> ColumnElement[bool]:
    return build_unexpired_filter(ListedVoiceprint.expires_at)


def add_case_to_watchlist(
    state: AppState, principal: Principal, group_name: str, case_id: Id, request: ListingRequest
) -> ListedVoice:
    with state.database.write() as session:
        require_case(session, group := require_group(session, group_name), case_id)
        is_member = RetainedVoiceprint.case_id == case_id
        return _copy_voiceprints(state, session, principal, group, is_member, request, f"case-{case_id}")


def add_call_to_watchlist(
    state: AppState, principal: Principal, group_name: str, call_id: Id, request: ListingRequest
) -> ListedVoice:
    with state.database.write() as session:
        row, _ = require_failed_call(session, group := require_group(session, group_name), call_id)
        is_call = RetainedVoiceprint.id == row.id
        return _copy_voiceprints(state, session, principal, group, is_call, request, f"call-{row.id}")


def _copy_voiceprints(
    state: AppState,
    session: Session,
    principal: Principal,
    group: Group,
    condition: ColumnElement[bool],
    request: ListingRequest,
    default_name: str,
) -> ListedVoice:
    """Copy the voiceprints that meet `condition`. Repeating it adds the new ones, and can only extend the expiry."""
    watchlist_name, name = _resolve_watchlist(group, request.watchlist), request.name or default_name
    principal.require_scope("analyst", watchlist_name)
    if request.expires_at and request.expires_at <= get_utc_now():
        raise ApiError(ErrorCode.ALREADY_EXPIRED, f"`expires_at` must be in the future; got {request.expires_at}.")
    # Both locks keep erasures out. The order by name avoids a deadlock between groups that watch each other.
    locked = {each: require_group(session, each, lock=True) for each in sorted([group.name, watchlist_name])}
    watchlist = locked[watchlist_name]
    raise_if_opted_out(state, session, watchlist_name, name)
    is_listed = (ListedVoiceprint.group_id == watchlist.id) & (ListedVoiceprint.name == name)
    expiry = ListedVoiceprint.expires_at
    is_extended = expiry < request.expires_at if request.expires_at else expiry.is_not(None)
    session.execute(update(ListedVoiceprint).where(is_listed, is_extended).values(expires_at=request.expires_at))
    is_new = RetainedVoiceprint.id.not_in(select(ListedVoiceprint.source_id).where(is_listed))
    statement = select_voiceprints(group.id, condition, is_new, RetainedVoiceprint.network != NO_NETWORK)
    statement = statement.options(undefer(RetainedVoiceprint.embedding))
    statement = statement.order_by(RetainedVoiceprint.speech_seconds.desc(), RetainedVoiceprint.id)
    for row in session.scalars(statement.limit(MAX_COPIED_VOICEPRINTS)).all():
        values = {
            "group_id": watchlist.id,
            "name": name,
            "source_id": row.id,
            "speaker_id": row.speaker_id if row.source == "enrollment" else None,
            "network": row.network,
            "speech_seconds": row.speech_seconds,
            "expires_at": request.expires_at,
            "embedding": state.cipher.encrypt_value(state.cipher.decrypt_value(row.embedding, group.id), watchlist.id),
        }
        session.execute(state.database.insert_or_ignore(ListedVoiceprint), values)
    listed_count = session.scalar(select(func.count()).where(ListedVoiceprint.group_id == watchlist.id)) or 0
    if listed_count > MAX_LISTED_VOICEPRINTS:
        detail = (
            f"{watchlist_name!r} would have {listed_count} listed voiceprints; the limit is {MAX_LISTED_VOICEPRINTS}."
        )
        raise ApiError(ErrorCode.TOO_MANY_SPEAKERS, detail)
    if not (voices := _read_listed_voices(session, watchlist, [name])):
        raise ApiError(ErrorCode.CALL_NOT_FOUND, "The voiceprints were erased during the request.")
    add_audit_event(state, session, principal, "list_voice", watchlist_name, name, detail=default_name)
    return voices[0]


def _resolve_watchlist(group: Group, requested_name: str | None) -> str:
    """Only a watchlist that the group's callers are checked against can produce a hit."""
    watchlists = list(dict.fromkeys(group.settings.get("watchlists", [])))
    if requested_name in watchlists or (requested_name is None and len(watchlists) == 1):
        return requested_name or watchlists[0]
    detail = f"`watchlist` must be one of the `watchlists` of {group.name!r}, {watchlists}; got {requested_name!r}."
    raise ApiError(ErrorCode.INVALID_REQUEST, detail)


def read_listed_voices(state: AppState, watchlist_name: str, limit: int, after: str | None) -> ListedVoicePage:
    with state.database.read() as session:
        watchlist = require_group(session, watchlist_name)
        statement = select(ListedVoiceprint.name).filter_by(group_id=watchlist.id).distinct()
        statement = statement.where(ListedVoiceprint.name > (after or ""), build_listed_filter())
        names = list(session.scalars(statement.order_by(ListedVoiceprint.name).limit(limit + 1)))
        voices = _read_listed_voices(session, watchlist, names[:limit])
    return ListedVoicePage(voices=voices, next=names[-2] if len(names) > limit else None)


def _read_listed_voices(session: Session, watchlist: Group, names: list[str]) -> list[ListedVoice]:
    statement = select(ListedVoiceprint).filter_by(group_id=watchlist.id).order_by(ListedVoiceprint.name)
    rows_by_name = defaultdict(list)
    for row in session.scalars(statement.where(ListedVoiceprint.name.in_(names), build_listed_filter())):
        rows_by_name[row.name].append(row)
    voices = []
    for name, rows in rows_by_name.items():
        expiries = [row.expires_at for row in rows if row.expires_at]
        voices.append(
            ListedVoice(
                watchlist=watchlist.name,
                name=name,
                voiceprints=len(rows),
                networks=sorted({row.network for row in rows}),
                created_at=min(row.created_at for row in rows),
                expires_at=max(expiries) if len(expiries) == len(rows) else None,
            )
        )
    return voices


def erase_listed_voice(state: AppState, principal: Principal, watchlist_name: str, name: str) -> None:
    with state.database.write() as session:
        require_group(session, watchlist_name, lock=True)
        if not remove_listed_voice(session, watchlist_name, name):
            raise ApiError(ErrorCode.SPEAKER_NOT_FOUND, f"There is no listed voice {name!r} in {watchlist_name!r}.")
        add_audit_event(state, session, principal, "erase_listed_voice", watchlist_name, name)
    state.database.checkpoint_wal()
