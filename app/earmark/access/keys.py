"""API keys, and the authentication of bearer tokens."""

import hmac
import re
import unicodedata
from dataclasses import dataclass

from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from earmark.access.audit import add_audit_event
from earmark.access.principals import ADMIN_KEY_NAME, Principal, make_unauthorized_error
from earmark.access.staff import load_staff_principal
from earmark.access.tokens import PrincipalCache, generate_token, hash_token
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.metadata import lock_metadata, set_metadata
from earmark.db.tables.access import ApiKey
from earmark.schemas.access import KeyRequest, KeyState, NewKey
from earmark.state.app_state import AppState

KEY_PREFIX = "em_"
# A person's "Name <login>", or a system actor such as "(command line)".
RESERVED_NAME_PATTERN = re.compile(r"^[^<>]+\s<[^<>]+>\W*$|^\s*\([^()]*\)\W*$")
ADMIN_HOMOGLYPHS = str.maketrans("аɑαԁмμіιıl1ոν", "aaadmmiiiiinn")


@dataclass(frozen=True)
class AdminKey:
    key_hash: str


def load_or_create_admin_key(settings: Settings, database: Database) -> tuple[AdminKey, str | None]:
    """Return the admin key and, if this call generated it, its plaintext."""
    if settings.api_key:
        return AdminKey(hash_token(settings.api_key.get_secret_value())), None
    with database.write() as session:
        if key_hash := lock_metadata(session).get("admin_key"):
            return AdminKey(key_hash), None
        set_metadata(session, "admin_key", hash_token(key := generate_token(KEY_PREFIX)))
    return AdminKey(hash_token(key)), key


async def authenticate_key(state: AppState, admin_key: AdminKey, key: str) -> Principal:
    if hmac.compare_digest(key_hash := hash_token(key), admin_key.key_hash):
        return get_principal(state, None)
    cached_principal = state.get_component(PrincipalCache).get(key_hash)
    return cached_principal or await run_in_threadpool(_load_principal, state, key_hash)


def get_principal(state: AppState, key_id: Id | None) -> Principal:
    """Return the principal of a previously authenticated key, or raise `unauthorized` if the key was revoked.

    A `key_id` of None means the admin key. A person's ID is valid while they have a session.
    """
    if key_id is None:
        return Principal(calls_per_minute=state.settings.admin_calls_per_minute)
    return state.get_component(PrincipalCache).get(key_id) or _load_principal(state, key_id)


def refresh_principal(state: AppState, principal: Principal) -> Principal:
    """Return `principal` again, or raise `unauthorized` if its key was revoked or its session has ended."""
    if principal.key_id:
        get_principal(state, principal.key_id)
    return principal


def _load_principal(state: AppState, hash_or_id: str | Id) -> Principal:
    column = ApiKey.hashed if isinstance(hash_or_id, str) else ApiKey.id
    with state.database.read() as session:
        key = session.scalar(select(ApiKey).where(column == hash_or_id, ApiKey.revoked_at.is_(None)))
    if key:
        groups = None if key.groups is None else frozenset(key.groups)
        principal = Principal(key.id, key.name, frozenset(key.scopes), groups, key.scores, key.calls_per_minute)
    elif staff_principal := load_staff_principal(state, hash_or_id):
        principal = staff_principal
    else:
        raise make_unauthorized_error()
    state.get_component(PrincipalCache).put(hash_or_id, principal)
    return principal


def validate_key_name(name: str) -> None:
    """Raise `invalid_request` if a reader of the audit log could mistake `name` for an actor that is not a key."""
    decomposed_name = unicodedata.normalize("NFKD", name).casefold()
    visible_name = "".join(char for char in decomposed_name if unicodedata.category(char) not in ("Cf", "Mn"))
    if re.sub(r"[\W_]", "", visible_name).translate(ADMIN_HOMOGLYPHS) == ADMIN_KEY_NAME:
        reason = "the built-in admin key"
    elif RESERVED_NAME_PATTERN.search(visible_name):
        reason = "a person or the system"
    else:
        return
    detail = f"The name {name!r} is reserved: in the audit log it would look like {reason}. Name the key after its use."
    raise ApiError(ErrorCode.INVALID_REQUEST, detail)


def create_key(state: AppState, principal: Principal, request: KeyRequest) -> NewKey:
    validate_key_name(request.name)
    plaintext_key = generate_token(KEY_PREFIX)
    key = ApiKey(hashed=hash_token(plaintext_key), **request.model_dump())
    key.scores |= not {"admin", "analyst"}.isdisjoint(key.scopes)  # both read the scores in decision records
    with state.database.write() as session:
        session.add(key)
        session.flush()
        add_audit_event(state, session, principal, "create_key", detail=str(key.id))
    return NewKey(**dict(KeyState.model_validate(key)), key=plaintext_key)


def revoke_key(state: AppState, principal: Principal, key_id: Id) -> None:
    with state.database.write() as session:
        if not (key := session.get(ApiKey, key_id, with_for_update=True)):
            raise ApiError(ErrorCode.KEY_NOT_FOUND, f"There is no key {key_id}.")
        if not key.revoked_at:
            key.revoked_at = get_utc_now()
            add_audit_event(state, session, principal, "revoke_key", detail=str(key.id))
    state.get_component(PrincipalCache).evict_all()
