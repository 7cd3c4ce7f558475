"""Exponential backoff after consecutive failed verifications of one speaker, and a limit for `leave_out`."""

from datetime import timedelta

from sqlalchemy import delete

from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import ErrorCode, TooManyRequestsError
from earmark.base.ids import Id
from earmark.db.queries import require_speaker
from earmark.db.tables.access import RateLimitWindow
from earmark.db.tables.speakers import Speaker
from earmark.state.app_state import AppState

THROTTLE_FAILURE_THRESHOLD = 10
INITIAL_BACKOFF = timedelta(seconds=30)
MAX_BACKOFF = timedelta(hours=1)
MAX_AGENT_FAILURES = 10  # per key or person, agent and window
AGENT_FAILURE_WINDOW = timedelta(hours=1)
AGENT_WINDOW_PREFIX = "leave_out/"


def _raise_if_throttled(speaker: Speaker) -> None:
    if speaker.throttled_until and (retry_after := speaker.throttled_until - get_utc_now()) > timedelta():
        detail = f"The last {speaker.failed_verifications} attempts to verify this speaker failed."
        raise TooManyRequestsError(ErrorCode.SPEAKER_THROTTLED, detail, retry_after)


def check_throttle(state: AppState, group_name: str, speaker_name: str) -> None:
    """Reject a throttled request early, to save computation. `record_verification_attempt` enforces the limit."""
    with state.database.read() as session:
        _raise_if_throttled(require_speaker(session, group_name, speaker_name))


def record_verification_attempt(state: AppState, group_name: str, speaker_name: str, *, failed: bool) -> None:
    """Update the failure count, or raise `speaker_throttled`.

    Call this before returning the result to the client: its row lock serializes concurrent attempts.
    """
    with state.database.write() as session:
        speaker = require_speaker(session, group_name, speaker_name, lock=True)
        _raise_if_throttled(speaker)
        speaker.failed_verifications = speaker.failed_verifications + 1 if failed else 0
        backoff_exponent = min(speaker.failed_verifications - THROTTLE_FAILURE_THRESHOLD, 10)
        if backoff_exponent >= 0:
            speaker.throttled_until = get_utc_now() + min(INITIAL_BACKOFF * 2**backoff_exponent, MAX_BACKOFF)
        else:
            speaker.throttled_until = None


def reset_throttle(state: AppState, group_name: str, speaker_name: str) -> None:
    with state.database.write() as session:
        speaker = require_speaker(session, group_name, speaker_name, lock=True)
        speaker.failed_verifications, speaker.throttled_until = 0, None


def record_agent_test(state: AppState, principal: Principal, agent_id: Id, *, failed: bool) -> None:
    """Count a key's failure to find an agent with `leave_out`, or raise `speaker_throttled`.

    The count is separate from the agent's verifications, because a recording without the agent is no attempt to be
    verified as them. A success does not reset it, because the audio may be a replay, so it expires instead.
    """
    key, now = f"{AGENT_WINDOW_PREFIX}{principal.key_id or principal.name}/{agent_id}", get_utc_now()
    with state.database.write() as session:
        if failed:
            is_expired = RateLimitWindow.key.startswith(AGENT_WINDOW_PREFIX) & (RateLimitWindow.ends_at <= now)
            session.execute(delete(RateLimitWindow).where(is_expired))
            new_window = {"key": key, "taken": 0, "ends_at": now + AGENT_FAILURE_WINDOW}
            session.execute(state.database.insert_or_ignore(RateLimitWindow), new_window)
        if not (window := session.get(RateLimitWindow, key, with_for_update=True)) or window.ends_at <= now:
            return
        if window.taken >= MAX_AGENT_FAILURES:
            detail = f"The agent in `leave_out` was not found in {window.taken} of this key's recordings."
            raise TooManyRequestsError(ErrorCode.SPEAKER_THROTTLED, detail, window.ends_at - now)
        window.taken += failed
