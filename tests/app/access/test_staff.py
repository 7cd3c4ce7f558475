"""Staff sessions, role mapping, provider claims and key names, in process."""

import asyncio
import dataclasses
import io
import json
import uuid

import pytest
from sqlalchemy import update

from earmark.access import staff
from earmark.access.keys import AdminKey, authenticate_key, get_principal, validate_key_name
from earmark.access.oidc import parse_identity
from earmark.access.oidc_settings import OidcSettings, read_oidc_settings
from earmark.access.rate_limits import RateLimiter
from earmark.access.throttle import MAX_AGENT_FAILURES, record_agent_test
from earmark.backup.export import export_deployment
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, StartupError
from earmark.db.tables.access import ApiKey, StaffSession
from earmark.schemas.streaming import CallRequest
from earmark.streaming.options import CallOptions

ISSUER = "https://login.example.com"
ROLES = {
    "agents": {"scopes": ["identify"]},
    "enrollers": {"scopes": ["enrol"], "groups": ["a"]},
    "analysts": {"scopes": ["analyst"], "groups": ["b"]},
}
SETTINGS = {"ISSUER": ISSUER, "CLIENT_ID": "earmark", "CONSOLE_URL": "https://example.com/", "ROLES": json.dumps(ROLES)}


@pytest.fixture
def set_settings(monkeypatch):
    def set_environment(**overrides):
        for name, value in (SETTINGS | overrides).items():
            monkeypatch.setenv(f"EARMARK_OIDC_{name}", value)

    return set_environment


@pytest.fixture
def restart_state(context, set_settings):
    """A function that returns the state of a new process with these settings, on the same database."""

    def create_state(**overrides):
        set_settings(**overrides)
        return dataclasses.replace(context)

    return create_state


def create_identity(*roles, subject=None):
    return staff.Identity(ISSUER, subject or uuid.uuid4().hex, "Ana <ana>", frozenset(roles))


def find_principal(state, token):
    try:
        return asyncio.run(authenticate_key(state, AdminKey(""), token))
    except ApiError:
        return None


def test_session_ends_at_its_expiry(restart_state):
    state, identity = restart_state(SESSION_HOURS="2"), create_identity("agents")
    new_session = staff.create_session(state, identity)
    assert 1.5 < (new_session.expires_at - get_utc_now()).total_seconds() / 3600 <= 2
    assert find_principal(restart_state(), new_session.token).key_id == identity.person_id
    with state.database.write() as session:
        session.execute(update(StaffSession).values(expires_at=get_utc_now()))
    assert find_principal(restart_state(), new_session.token) is None
    with pytest.raises(ApiError):  # as when a call token that the person registered is redeemed
        get_principal(restart_state(), identity.person_id)


@pytest.mark.parametrize(
    "overrides",
    [
        {"ROLES": '{"other": {"scopes": ["admin"]}}'},
        {"ISSUER": "https://other.example.com"},
        dict.fromkeys(SETTINGS, ""),
    ],
    ids=["unmapped", "other issuer", "off"],
)
def test_changed_settings_end_a_session(restart_state, overrides):
    token = staff.create_session(restart_state(), create_identity("agents")).token
    assert find_principal(restart_state(**overrides), token) is None


def test_sign_out_and_a_lost_role_end_all_of_a_persons_sessions(restart_state):
    state, identity = restart_state(), create_identity("agents", subject="leaver")
    other_token = staff.create_session(state, create_identity("agents")).token
    tokens = [staff.create_session(state, identity).token for _ in range(2)]
    staff.sign_out(state, tokens[0])
    assert [find_principal(state, token) for token in tokens] == [None, None]
    token = staff.create_session(state, identity).token
    with pytest.raises(ApiError, match="has no role"):
        staff.create_session(state, create_identity("canteen", subject="leaver"))
    assert find_principal(state, token) is None
    assert find_principal(state, other_token)


def test_backup_has_the_person_but_no_session(restart_state):
    staff.create_session(state := restart_state(), create_identity("agents"))
    row_counts = export_deployment(state.settings, state.database, io.BytesIO())
    assert (row_counts["staff_members"] > 0, row_counts["staff_sessions"]) == (True, 0)


def test_person_can_be_stored_as_a_calls_enroller(restart_state):
    state = restart_state()
    principal = find_principal(state, staff.create_session(state, create_identity(*ROLES)).token).select_permissions(
        "a"
    )
    options = CallOptions(request=CallRequest(), task="enrol", enroller=principal)
    assert CallOptions.model_validate_json(options.model_dump_json()).enroller == principal


def test_oldest_session_ends_at_the_limit(restart_state, monkeypatch):
    monkeypatch.setattr(staff, "MAX_SESSIONS_PER_PERSON", 2)
    state, identity = restart_state(), create_identity("agents")
    tokens = [staff.create_session(state, identity).token for _ in range(3)]
    assert [bool(find_principal(state, token)) for token in tokens] == [False, True, True]


def test_rate_limit_and_throttle_count_per_person(restart_state):
    state, identity, agent_id = restart_state(CALLS_PER_MINUTE="1"), create_identity("agents"), uuid.uuid4()
    first_tab, second_tab, colleague = (
        find_principal(state, staff.create_session(state, person).token)
        for person in (identity, identity, create_identity("agents"))
    )

    async def consume_tokens():
        await RateLimiter().consume_token(state.database, first_tab)
        await RateLimiter().consume_token(state.database, colleague)
        await RateLimiter().consume_token(state.database, second_tab)

    with pytest.raises(ApiError, match="This person is limited"):
        asyncio.run(consume_tokens())
    for _ in range(MAX_AGENT_FAILURES):
        record_agent_test(state, first_tab, agent_id, failed=True)
    record_agent_test(state, colleague, agent_id, failed=True)
    with pytest.raises(ApiError, match="was not found"):
        record_agent_test(state, second_tab, agent_id, failed=True)


@pytest.mark.parametrize(
    ("group", "route_scopes", "expected"),
    [
        ("a", (), ({"identify", "enrol"}, {"a"}, False)),
        ("b", (), ({"identify", "analyst"}, {"b"}, True)),
        ("c", (), ({"identify"}, None, False)),
        (None, ("identify",), ({"identify"}, None, False)),
        (None, ("enrol", "analyst"), ({"identify", "enrol", "analyst"}, {"a", "b"}, False)),
        (None, ("admin",), (set(), set(), False)),
    ],
)
def test_permissions_of_several_roles(restart_state, group, route_scopes, expected):
    state = restart_state()
    principal = find_principal(state, staff.create_session(state, create_identity(*ROLES)).token)
    principal = principal.select_permissions(group, route_scopes)
    assert (principal.scopes, principal.groups, principal.can_view_scores) == expected


def test_role_in_the_requests_group_neither_adds_nor_removes_permissions_in_another(restart_state):
    roles = ROLES | {"fraud-team": {"scopes": ["analyst"], "groups": ["a", "watchlist"]}}
    state = restart_state(ROLES=json.dumps(roles))
    principal = find_principal(state, staff.create_session(state, create_identity(*roles)).token)
    principal = principal.select_permissions("a")
    principal.require_scope("analyst", "watchlist")
    assert (principal.can_access_group("watchlist"), principal.can_access_group("c")) == (True, False)
    for scope, group in (("enrol", "watchlist"), ("analyst", "c")):
        with pytest.raises(ApiError, match=f"{scope} in the group '{group}'"):
            principal.require_scope(scope, group)


@pytest.mark.parametrize(
    ("roles_claim", "claims", "expected"),
    [
        ("roles", {"roles": ["Earmark.Admin"]}, {"Earmark.Admin"}),
        ("groups", {"groups": "Fraud team"}, {"Fraud team"}),
        ("realm_access.roles", {"realm_access": {"roles": ["a", "offline_access"]}}, {"a", "offline_access"}),
        ("resource_access.ear.mark.roles", {"resource_access": {"ear.mark": {"roles": ["a"]}}}, {"a"}),
        ("https://example.com/roles", {"https://example.com/roles": ["a", {}, 1]}, {"a"}),
        ("roles", {"groups": ["a"]}, set()),
    ],
)
def test_roles_are_read_from_the_configured_claim(set_settings, roles_claim, claims, expected):
    set_settings(ROLES_CLAIM=roles_claim)
    assert parse_identity(OidcSettings(), {"sub": "1", **claims}).roles == expected


def test_group_overage_is_explained(set_settings):
    set_settings(ROLES_CLAIM="groups")
    with pytest.raises(ApiError, match="too many groups"):
        parse_identity(OidcSettings(), {"sub": "1", "_claim_names": {"groups": "src1"}})


def test_profile_name_cannot_contain_another_login():
    claims = {"sub": "1", "name": "Ben <ben@example.com>\n\u202e", "preferred_username": "ana"}
    assert parse_identity(OidcSettings(), claims).name == "Ben ben@example.com <ana>"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"CLIENT_ID": ""}, "CLIENT_ID is required"),
        ({"ISSUER": "http://login.example.com"}, "ISSUER: must be an https"),
        ({"ROLES": "admins"}, "ROLES is not valid JSON"),
        ({"ROLES": '{"a": {"scopes": ["admin"], "group": ["b"]}}'}, "ROLES.a.group: Extra inputs"),
    ],
)
def test_invalid_setting_is_named(set_settings, overrides, message):
    set_settings(**overrides)
    with pytest.raises(StartupError, match=f"EARMARK_OIDC_{message}"):
        read_oidc_settings()


@pytest.mark.parametrize(
    "name",
    ["admin", " ADMIN ", "Ádmin", "ａｄｍｉｎ", "ad\u200bmin", "аdmin", "(expiry)", "Ana <ana>"],
)
def test_key_name_of_another_actor_is_rejected(name):
    with pytest.raises(ApiError, match="reserved"):
        validate_key_name(name)


@pytest.mark.parametrize("name", ["admin-tools", "IVR (north)", "(old) IVR", "ana@example.com", "Émile", "<b>"])
def test_ordinary_key_name_is_accepted(name):
    validate_key_name(name)


def test_existing_key_with_a_reserved_name_remains_a_key(context):
    with context.database.write() as session:
        session.add(key := ApiKey(hashed=uuid.uuid4().hex, name="admin", scopes=["identify"], scores=False))
    principal = get_principal(context, key.id)
    assert (principal.name, principal.actor_type, principal.is_admin) == ("admin", "key", False)
