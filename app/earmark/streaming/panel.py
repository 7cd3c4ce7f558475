"""Panel tokens, with which an agent's browser follows one call and records the caller's consent.

A panel token is separate from the call token, which the caller's own device may hold. It is a signed JWT, so nothing
is stored, and it names no speaker. It never has more rights than the key that created it has at the time of a request.
"""

import threading
from dataclasses import dataclass
from datetime import datetime, timedelta

from cachetools import TTLCache
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import OctKey
from sqlalchemy.orm import Session

from earmark.access.keys import get_principal
from earmark.access.principals import Principal, make_forbidden_error
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode, TooManyRequestsError
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.streaming import LiveCall
from earmark.schemas.panel import PanelConsent, PanelLink, PanelRequest, PanelState
from earmark.schemas.streaming import CallUpdate
from earmark.state.app_state import AppState
from earmark.streaming.options import CallOptions, is_enrolled, read_options
from earmark.streaming.records import CALL_RETENTION, authorize_call_read, build_call_state, require_call
from earmark.streaming.updates import update_call
from earmark.training.opt_outs import is_opted_out

PANEL_TOKEN_TTL = timedelta(hours=4)  # the maximum duration of a call
ENDED_CALL_ACCESS = timedelta(minutes=15)
SIGNATURE_ALGORITHM = "HS256"
MAX_REQUESTS_PER_WINDOW = 600  # per call and process; a panel sends 60
RATE_LIMIT_WINDOW = timedelta(minutes=1)
MAX_COUNTED_CALLS = 10_000


@dataclass(frozen=True)
class PanelAccess:
    row_id: Id
    issuer: Principal
    allows_enrollment: bool


class PanelRateLimiter:
    """Panels do not count toward their key's limit, which a floor of agents would exhaust."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A count is a list, because assigning to the cache would restart the window.
        self._counts: TTLCache[Id, list[int]] = TTLCache(MAX_COUNTED_CALLS, RATE_LIMIT_WINDOW.total_seconds())

    def count_request(self, row_id: Id) -> None:
        with self._lock:
            if (count := self._counts.get(row_id)) is None:
                count = self._counts[row_id] = [0]
            count[0] += 1
            if count[0] > MAX_REQUESTS_PER_WINDOW:
                detail = f"A call's panels are limited to {MAX_REQUESTS_PER_WINDOW} requests per minute."
                raise TooManyRequestsError(ErrorCode.RATE_LIMITED, detail, RATE_LIMIT_WINDOW)


def _make_invalid_token_error() -> ApiError:
    return ApiError(ErrorCode.INVALID_TOKEN, "The panel token is invalid or has expired. Request another.")


def _derive_signing_key(state: AppState) -> OctKey:
    return OctKey.import_key(state.cipher.compute_hmac(b"panel token key"))


def create_panel_link(
    state: AppState, principal: Principal, group_name: str, call_id: str, request: PanelRequest
) -> PanelLink:
    with state.database.read() as session:
        call = require_call(session, group_name, call_id)
    authorize_call_read(principal, group_name, call)
    if not _is_accessible(call):
        raise ApiError(ErrorCode.CALL_ENDED, f"The call {call_id!r} ended too long ago to open its panel.")
    expires_at = (get_utc_now() + PANEL_TOKEN_TTL).replace(microsecond=0)
    token = encode_panel_token(state, PanelAccess(call.id, principal, request.allow_enrollment), expires_at)
    return PanelLink(token=token, path=f"/panel#token={token}", expires_at=expires_at)


def encode_panel_token(state: AppState, access: PanelAccess, expires_at: datetime) -> str:
    claims = {
        "sub": access.row_id.hex,
        "key": access.issuer.key_id and access.issuer.key_id.hex,
        "enroll": access.allows_enrollment and access.issuer.has_scope("enrol"),
        "exp": int(expires_at.timestamp()),
    }
    return jwt.encode({"alg": SIGNATURE_ALGORITHM}, claims, _derive_signing_key(state))


def authenticate_panel_token(state: AppState, token: str) -> PanelAccess:
    try:
        claims = jwt.decode(token, _derive_signing_key(state), [SIGNATURE_ALGORITHM]).claims
        jwt.JWTClaimsRegistry(exp={"essential": True}).validate(claims)
    except JoseError, ValueError, TypeError:
        raise _make_invalid_token_error() from None
    row_id = Id(claims["sub"])
    state.get_component(PanelRateLimiter).count_request(row_id)
    return PanelAccess(row_id, get_principal(state, claims["key"] and Id(claims["key"])), claims["enroll"])


def _is_accessible(call: LiveCall) -> bool:
    if call.state == "ended":
        return get_utc_now() < call.due_at - CALL_RETENTION + ENDED_CALL_ACCESS
    return call.state == "live" or get_utc_now() < call.due_at


def read_panel_state(state: AppState, access: PanelAccess) -> PanelState:
    with state.database.read() as session:
        call = session.get(LiveCall, access.row_id)
        if not call or not _is_accessible(call):
            raise _make_invalid_token_error()
        group_name = session.get_one(Group, call.group_id).name
        issuer = access.issuer.select_permissions(group_name)
        authorize_call_read(issuer, group_name, call)
        call_state, options = build_call_state(state, session, call), read_options(state, call)
        speaker_name = options.request.speaker
        may_enroll = access.allows_enrollment and issuer.has_scope("enrol") and call.state != "ended"
        is_blocked = "hit" in call_state.watchlists.values()
        return PanelState(
            **dict(call_state),
            is_enrolled=bool(speaker_name and is_enrolled(session, group_name, speaker_name)),
            has_consent=bool(options.request.consent),
            can_enroll=may_enroll and not is_blocked and _awaits_consent(state, session, group_name, options),
        )


def _awaits_consent(state: AppState, session: Session, group_name: str, options: CallOptions) -> bool:
    speaker_name = options.request.speaker
    if not speaker_name or options.request.consent or is_opted_out(state, session, group_name, speaker_name):
        return False
    return options.task == "enrol" or not is_enrolled(session, group_name, speaker_name)


def record_panel_consent(state: AppState, access: PanelAccess, request: PanelConsent) -> PanelState:
    """Record the consent of the call's claimed speaker, which starts their enrollment. It changes no other option."""
    forbidden_error = make_forbidden_error("The panel cannot enroll this caller, or the call has changed since.")
    panel_state = read_panel_state(state, access)
    if not panel_state.can_enroll:
        raise forbidden_error

    def check_update(previous: CallOptions, options: CallOptions) -> None:
        if previous.request.speaker != request.speaker or previous.request.consent or options.task != "enrol":
            raise forbidden_error

    issuer, update = access.issuer.select_permissions(panel_state.group), CallUpdate(consent=request.consent)
    update_call(state, issuer, panel_state.group, panel_state.call_id, update, check_update=check_update)
    return read_panel_state(state, access)
