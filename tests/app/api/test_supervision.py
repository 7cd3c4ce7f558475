"""The routes behind the Today page, and the rights of a panel token."""

import uuid
from datetime import timedelta

import httpx
import pytest
from sqlalchemy import update

from earmark.access.principals import Principal
from earmark.base.clock import get_utc_now
from earmark.base.errors import TooManyRequestsError
from earmark.db.tables.streaming import LiveCall
from earmark.streaming.panel import MAX_REQUESTS_PER_WINDOW, PanelAccess, PanelRateLimiter, encode_panel_token
from earmark.streaming.records import CALL_RETENTION
from tests.harness.console_data import insert_live_call, insert_records, insert_speaker
from tests.harness.deployment import open_app_state


@pytest.fixture(scope="module")
def state(service):
    state = open_app_state(service)
    yield state
    state.database.dispose_engines()


@pytest.fixture
def open_panel(service, http, group):
    """A function that returns an HTTP client with the panel token of a call, which `issuer` creates."""
    with httpx.Client(base_url=service.url, trust_env=False) as client:

        def authorize_client(call_id, issuer=http, **options):
            link = issuer.post(f"{group.url}/calls/{call_id}/panel", json=options).raise_for_status().json()
            client.headers["Authorization"] = f"Bearer {link['token']}"
            return client

        yield authorize_client


def post_consent(panel, speaker, **fields):
    return panel.post("/panel/consent", json={"speaker": speaker, "consent": "spoken"} | fields)


def test_live_calls_are_listed_with_fraud_signals_first(state, group, new_group, http):
    insert_live_call(state, group.name, "risky", "ana", decision="unknown", watchlists={"fraud": "hit"})
    for call_id in ("older", "newer"):
        insert_live_call(state, group.name, call_id, "ana")
    insert_live_call(state, group.name, "ended", "ana", ended_by="end")
    insert_live_call(state, new_group(http).name, "elsewhere", "ana")
    listing = group.get("/calls", limit=2)
    assert ([call["call_id"] for call in listing["calls"]], listing["total"]) == (["risky", "newer"], 3)


def test_only_current_lockouts_are_listed(state, group):
    for name, failure_count, minutes in (("ana", 10, 5), ("ben", 12, 5), ("past", 20, -5)):
        throttled_until = get_utc_now() + timedelta(minutes=minutes)
        insert_speaker(state, group.name, name, failed_verifications=failure_count, throttled_until=throttled_until)
    listing = group.get("/lockouts", limit=1)
    assert ([lockout["speaker"] for lockout in listing["lockouts"]], listing["total"]) == (["ben"], 2)


def test_acceptance_counts_each_final_decision_in_its_interval(state, group):
    start_time, hour = get_utc_now() - timedelta(hours=3), timedelta(hours=1)
    insert_records(
        state,
        group.name,
        [
            {"at": start_time - hour},
            {"at": start_time},
            {"at": start_time, "superseded_by": uuid.uuid4()},
            {"at": start_time + hour, "decision": "unknown", "watchlist_hit": True},
            {"at": start_time + hour, "call": "identify", "verification": False},
            {"at": start_time + 2 * hour},
        ],
    )
    intervals = group.get("/acceptance", since=start_time.isoformat(), intervals=2)["intervals"]
    assert [
        (*interval["verifications"].values(), interval["identifications"]["match"], interval["watchlist_hits"])
        for interval in intervals
    ] == [(1, 0, 0, 0, 0), (0, 1, 0, 1, 1)]
    assert sum(interval["verifications"]["match"] for interval in group.get("/acceptance")["intervals"]) == 3


def test_panel_token_records_consent_only_for_the_claimed_speaker(group, http, open_panel, problem):
    call_token = http.post(f"{group.url}/calls", json={"call_id": "c", "speaker": "ana"}).json()["token"]
    panel = open_panel("c")
    assert panel.get("/panel/call").json()["can_enroll"]
    assert problem(post_consent(panel, "ben")) == (403, "forbidden")
    assert problem(post_consent(panel, "ana", task="enrol")) == (422, "invalid_request")
    assert problem(post_consent(panel, "ana", consent="")) == (422, "invalid_request")
    assert problem(panel.get(f"{group.url}/calls/c")) == (401, "unauthorized")
    for other_token in (call_token, panel.headers["Authorization"].removeprefix("Bearer ")[:-4], "a.b.c"):
        response = panel.get("/panel/call", headers={"Authorization": f"Bearer {other_token}"})
        assert problem(response) == (401, "invalid_token")
    assert group.get("/calls/c")["task"] == "verify"

    call = post_consent(panel, "ana").raise_for_status().json()
    assert (call["task"], call["has_consent"], call["can_enroll"]) == ("enrol", True, False)
    assert problem(post_consent(panel, "ana", consent="replaced")) == (403, "forbidden")


def test_panel_token_never_adds_speech_to_an_enrolled_speaker(state, group, open_panel, problem):
    insert_speaker(state, group.name, "ana", recording={"held": False})
    insert_live_call(state, group.name, "enrolled", "ana")
    insert_live_call(state, group.name, "listed", "ben", watchlists={"fraud": "hit"})
    assert problem(post_consent(open_panel("enrolled"), "ana")) == (403, "forbidden")
    assert problem(post_consent(open_panel("listed"), "ben")) == (403, "forbidden")


def test_panel_token_has_no_more_rights_than_its_key(state, group, http, open_panel, new_key_client, problem):
    insert_live_call(state, group.name, "c", "ana")
    assert problem(post_consent(open_panel("c", allow_enrollment=False), "ana")) == (403, "forbidden")
    panel = open_panel("c", issuer := new_key_client("identify"))
    assert panel.get("/panel/call").json()["can_enroll"] is False
    assert problem(post_consent(panel, "ana")) == (403, "forbidden")
    http.delete(f"/v1/keys/{issuer.key_id}").raise_for_status()
    assert panel.get("/panel/call").status_code == 401


def test_panel_token_expires_with_time_and_after_the_call(state, group, open_panel, problem):
    row_id = insert_live_call(state, group.name, "c", "ana", ended_by="end")
    panel = open_panel("c")
    assert panel.get("/panel/call").json()["state"] == "ended"
    expired_token = encode_panel_token(
        state, PanelAccess(row_id, Principal(), True), get_utc_now() - timedelta(hours=1)
    )
    response = panel.get("/panel/call", headers={"Authorization": f"Bearer {expired_token}"})
    assert problem(response) == (401, "invalid_token")
    with state.database.write() as session:
        due_at = get_utc_now() + CALL_RETENTION - timedelta(minutes=16)
        session.execute(update(LiveCall).filter_by(id=row_id).values(due_at=due_at))
    assert problem(panel.get("/panel/call")) == (401, "invalid_token")


def test_panel_requests_are_limited_per_call():
    limiter, row_id = PanelRateLimiter(), uuid.uuid4()
    for _ in range(MAX_REQUESTS_PER_WINDOW):
        limiter.count_request(row_id)
    limiter.count_request(uuid.uuid4())
    with pytest.raises(TooManyRequestsError):
        limiter.count_request(row_id)
