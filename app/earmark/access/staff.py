"""Sessions of staff who have signed in through the identity provider.

A session is a bearer token, not a cookie, so a browser never attaches it to another site's request.
"""

import uuid
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from earmark.access.actors import decrypt_member_name
from earmark.access.audit import add_audit_event
from earmark.access.oidc_settings import OidcSettings
from earmark.access.principals import Principal, make_forbidden_error
from earmark.access.tokens import PrincipalCache, generate_token, hash_token
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.tables.access import StaffMember, StaffSession
from earmark.schemas.access import NewSession
from earmark.state.app_state import AppState

SESSION_TOKEN_PREFIX = "ems_"
MAX_SESSIONS_PER_PERSON = 50  # each browser tab has its own


@dataclass(frozen=True)
class Identity:
    """What the provider asserts about a person."""

    issuer: str
    subject: str
    name: str
    roles: frozenset[str]

    @property
    def person_id(self) -> Id:
        """Only `iss` and `sub` are stable: a name or an email address can be changed or reassigned."""
        return uuid.uuid5(uuid.NAMESPACE_URL, f"{self.issuer}#{self.subject}")


def create_session(state: AppState, identity: Identity) -> NewSession:
    """Create a session, and apply the roles of `identity` to the person's other sessions.

    Without a mapped role, end those sessions and raise `forbidden`.
    """
    settings = state.get_component(OidcSettings)
    roles = sorted(identity.roles & settings.roles.keys())
    actor, token = Principal(identity.person_id, identity.name), generate_token(SESSION_TOKEN_PREFIX)
    expires_at = get_utc_now() + timedelta(hours=settings.session_hours)
    encrypted_name = state.cipher.encrypt_value(identity.name.encode(), identity.person_id)
    with state.database.write() as session:
        if roles:
            values = {"id": identity.person_id, "name": encrypted_name, "roles": roles}
            session.execute(state.database.insert_or_ignore(StaffMember), values)
            member = session.get_one(StaffMember, identity.person_id, with_for_update=True)
            member.name, member.roles = encrypted_name, roles
            _delete_sessions(session, member.id, keep_count=MAX_SESSIONS_PER_PERSON - 1)
            session.add(
                StaffSession(
                    token_hash=hash_token(token), member_id=member.id, issuer=identity.issuer, expires_at=expires_at
                )
            )
            add_audit_event(state, session, actor, "sign_in", detail=", ".join(roles))
        else:
            _delete_sessions(session, identity.person_id)
            add_audit_event(state, session, actor, "sign_in_refused")
    state.get_component(PrincipalCache).evict_all()
    if not roles:
        raise make_forbidden_error(f"{identity.name} has no role in Earmark. Ask an administrator to assign one.")
    return NewSession(token=token, expires_at=expires_at)


def load_staff_principal(state: AppState, hash_or_id: str | Id) -> Principal | None:
    """Return the person who has an unexpired session with this token hash or person ID, if a role is still mapped."""
    settings = state.get_component(OidcSettings)
    if not settings.issuer:
        return None
    column = StaffSession.token_hash if isinstance(hash_or_id, str) else StaffSession.member_id
    conditions = column == hash_or_id, StaffSession.issuer == settings.issuer, StaffSession.expires_at > get_utc_now()
    with state.database.read() as session:
        member = session.scalar(select(StaffMember).join(StaffSession).where(*conditions).limit(1))
    if not member or not (roles := [settings.roles[name] for name in member.roles if name in settings.roles]):
        return None
    name, grants = decrypt_member_name(state, member), tuple(role.to_grant() for role in roles)
    # It has no scope in any group until `select_permissions` combines its grants for a request.
    return Principal(member.id, name, frozenset(), frozenset(), False, settings.calls_per_minute, grants)


def sign_out(state: AppState, token: str) -> None:
    """End every session of the person who holds `token`, so that no other tab stays signed in."""
    if principal := load_staff_principal(state, hash_token(token)):
        with state.database.write() as session:
            _delete_sessions(session, principal.key_id)
            add_audit_event(state, session, principal, "sign_out")
        state.get_component(PrincipalCache).evict_all()


def end_sessions(state: AppState, principal: Principal, person_id: Id) -> None:
    with state.database.write() as session:
        if not session.get(StaffMember, person_id):
            raise ApiError(ErrorCode.NOT_FOUND, f"Nobody with the ID {person_id} has signed in.")
        _delete_sessions(session, person_id)
        add_audit_event(state, session, principal, "end_sessions", detail=str(person_id))
    state.get_component(PrincipalCache).evict_all()


def _delete_sessions(session: Session, person_id: Id | None, keep_count: int = 0) -> None:
    """Delete the person's sessions, except the `keep_count` newest."""
    token_hashes = select(StaffSession.token_hash).filter_by(member_id=person_id)
    token_hashes = token_hashes.order_by(StaffSession.expires_at.desc()).offset(keep_count)
    session.execute(delete(StaffSession).where(StaffSession.token_hash.in_(token_hashes.correlate(None))))
