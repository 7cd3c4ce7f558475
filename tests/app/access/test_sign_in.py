"""Staff sign-in against a real OpenID provider, through a proxy with a path prefix and two replicas."""

import json
import os
import shutil
import time
import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from earmark.access.tokens import PRINCIPAL_CACHE_TTL_S
from earmark.cli.local_service import find_free_port
from tests.harness.browser import TIMEOUT_MS, assert_accessible, find_button, launch_chromium, sign_in
from tests.harness.deployment import Deployment
from tests.harness.sign_in import CLIENT_ID, CLIENT_SECRET, IdentityProvider, is_provider_installed, start_prefix_proxy

ROLES = {
    "admins": {"scopes": ["admin"]},
    "agents": {"scopes": ["identify"]},
    "branch-admins": {"scopes": ["admin"], "groups": ["branch"]},
}
SIGN_IN_LABEL = "Sign in with Example ID"


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="module")
def site(postgres, new_replica, tmp_path_factory):
    if not is_provider_installed():
        skip_or_fail("the OpenID provider is absent: run scripts/programs")
    directory, proxy_port = tmp_path_factory.mktemp("sign-in"), find_free_port()
    url = f"http://127.0.0.1:{proxy_port}/tools/earmark/"
    with ExitStack() as stack:
        provider = stack.enter_context(IdentityProvider(directory, url))
        settings = {"ISSUER": provider.issuer, "CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}
        settings |= {"CONSOLE_URL": url, "ROLES": json.dumps(ROLES), "PROVIDER_NAME": "Example ID"}
        settings = {f"OIDC_{name}": value for name, value in settings.items()}
        service = Deployment(directory, postgres, settings)
        service.environment["no_proxy"] = "localhost"
        stack.enter_context(service)
        replica = stack.enter_context(new_replica(service))
        stack.enter_context(start_prefix_proxy(proxy_port, "/tools/earmark", [service.url, replica.url]))
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=120))
        admin = stack.enter_context(service.create_http_client())
        yield SimpleNamespace(url=url, provider=provider, service=service, replica=replica, http=http, admin=admin)


def create_account(site, *roles):
    account = uuid.uuid4().hex[:8]
    claims = {"name": "Ana Díaz", "preferred_username": f"{account}@example.com", "roles": roles}
    site.provider.set_account(account, claims)
    return account


def build_callback(site, account, **replaced_parameters):
    attempt = site.http.post("auth/attempts", json={}).raise_for_status().json()
    url = httpx.URL(attempt["authorization_url"]).copy_merge_params(replaced_parameters)
    return {"attempt": attempt["attempt"], **site.provider.authorize_account(str(url), account)}


def create_session_headers(site, account):
    response = site.http.post("auth/sessions", json=build_callback(site, account)).raise_for_status()
    assert response.headers["Cache-Control"] == "no-store"
    return {"Authorization": f"Bearer {response.json()['token']}"}


def get_replica_statuses(site, headers):
    time.sleep(PRINCIPAL_CACHE_TTL_S)
    return {
        site.http.get(f"{server.url}/v1/key", headers=headers).status_code for server in (site.service, site.replica)
    }


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        skip_or_fail("chromium is not on the PATH")
    with launch_chromium(tmp_path_factory.mktemp("microphone") / "sound.wav") as browser:
        yield browser


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context(reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
    assert not errors


def submit_account(page, account):
    find_button(page, SIGN_IN_LABEL).click()
    page.get_by_label("User name").fill(account)
    page.keyboard.press("Enter")


def test_browser_signs_in_and_out(site, page):
    account = create_account(site, "admins")
    page.goto(f"{site.url}#keys?group=branch")
    expect(find_button(page, SIGN_IN_LABEL)).to_be_visible()
    assert_accessible(page)
    submit_account(page, account)
    expect(page.locator(".account")).to_contain_text(f"Ana Díaz <{account}@example.com>")
    assert page.url == f"{site.url}#keys?group=branch"
    assert page.context.cookies(site.url) == []  # so no cross-site request can carry the session
    headers = {"Authorization": f"Bearer {page.evaluate('sessionStorage["earmark-key"]')}"}
    assert get_replica_statuses(site, headers) == {200}

    find_button(page, "Sign out").click()
    expect(find_button(page, SIGN_IN_LABEL)).to_be_visible()
    assert get_replica_statuses(site, headers) == {401}
    submit_account(page, account)  # the provider asks again, although its own session is open
    expect(find_button(page, "Sign out")).to_be_visible()

    person_id = site.admin.get("/v1/audit", params={"action": "sign_out"}).json()["events"][0]["key_id"]
    site.admin.delete(f"/v1/staff/{person_id}/sessions").raise_for_status()
    time.sleep(PRINCIPAL_CACHE_TTL_S)
    page.reload()
    expect(page.get_by_text("Your session has ended")).to_be_visible()


def test_browser_explains_refusals_and_accepts_a_key(site, page):
    page.goto(f"{site.url}?code=unsolicited&state=unsolicited")
    expect(page.get_by_text("did not begin in this tab")).to_be_visible()
    submit_account(page, "unassigned")
    expect(page.get_by_text("not assigned to this application")).to_be_visible()
    submit_account(page, create_account(site, "canteen"))
    expect(page.get_by_text("has no role in Earmark")).to_be_visible()
    sign_in(page, site.url, site.service.key)


def test_roles_apply_only_in_their_own_groups(site):
    headers = create_session_headers(site, create_account(site, "agents", "branch-admins"))
    key = site.http.get("v1/key", headers=headers).json()
    assert (key["actor_type"], key["effective_scopes"]) == ("person", ["identify"])
    assert key["group_scopes"] == {"branch": ["identify", "enrol", "admin", "metrics", "analyst"]}
    site.admin.put("/v1/groups/head-office", json={}).raise_for_status()
    for method, path, body, is_allowed in [
        ("PUT", "groups/branch", {}, True),
        ("PUT", "groups/branch", {"watchlists": ["head-office"]}, False),
        ("PUT", "groups/head-office", {}, False),
        ("POST", "groups/head-office/calls", {}, True),
        ("POST", "groups/head-office/calls", {"task": "enrol", "speaker": "ben"}, False),
        ("GET", "keys", None, False),
    ]:
        response = site.admin.request(method, f"/v1/{path}", json=body, headers=headers)
        assert response.is_success if is_allowed else response.status_code == 403, (path, response.text)
    assert [group["name"] for group in site.http.get("v1/groups", headers=headers).json()["groups"]] == ["branch"]


def test_audit_log_and_decision_record_name_the_person(site, new_group, voices):
    account = create_account(site, "admins")
    with site.service.create_http_client() as client:
        client.headers.update(create_session_headers(site, account))
        group = new_group(client)
        group.enroll_speaker("alto", voices["alto"][0])
        group.wait_until_trained()
        token = client.post(f"{group.url}/calls", json={"speaker": "alto"}).raise_for_status().json()["token"]
        with connect(f"ws://127.0.0.1:{site.service.port}/v1/calls/stream?encoding=mulaw", proxy=None) as socket:
            socket.send(json.dumps({"event": "start", "token": token}))
            socket.send(json.dumps({"event": "update", "speaker": "alto"}))
            socket.send(json.dumps({"event": "end"}))
            assert [json.loads(message)["event"] for message in socket][-1] == "answer"
        record = group.get(f"/answers/{group.verify_speaker('alto', voices['alto'][1])['id']}")
        events = client.get("/v1/audit", params={"group": group.name}).json()["events"]
    actors = {(entry["actor"], entry["actor_type"]) for entry in [record, *events]}
    assert actors == {(f"Ana Díaz <{account}@example.com>", "person")}


def test_claims_are_read_from_userinfo_if_the_id_token_lacks_them(site):
    site.provider.set_account("thin", {}, {"name": "Ben", "email": "ben@example.com", "roles": ["agents"]})
    key = site.http.get("v1/key", headers=create_session_headers(site, "thin")).json()
    assert (key["name"], key["scopes"], key["scores"]) == ("Ben <ben@example.com>", ["identify"], False)


def test_callback_is_valid_only_for_its_own_attempt_and_once(site, problem):
    account = create_account(site, "agents")
    callback, other_callback = build_callback(site, account), build_callback(site, account)
    invalid_callbacks = {
        "state": callback | {"state": other_callback["state"]},
        "attempt": callback | {"attempt": "é"},
        "PKCE verifier": callback | {"code": other_callback["code"]},
        "nonce": build_callback(site, account, nonce="another"),
    }
    for name, invalid_callback in invalid_callbacks.items():
        assert problem(site.http.post("auth/sessions", json=invalid_callback)) == (401, "unauthorized"), name
    assert site.http.post("auth/sessions", json=callback).status_code == 200
    assert site.http.post("auth/sessions", json=callback).status_code == 401


def test_provider_outage_is_reported_and_its_new_signing_key_is_accepted(site):
    account = create_account(site, "agents")
    headers = create_session_headers(site, account)
    callback = build_callback(site, account)
    site.admin.post("/auth/sessions", json=build_callback(site, account)).raise_for_status()  # caches the old key
    site.provider.stop_server()
    try:
        assert site.http.post("auth/sessions", json=callback).status_code == 502
        assert site.http.get("v1/key", headers=headers).status_code == 200
    finally:
        site.provider.start_server()
    assert site.admin.post("/auth/sessions", json=build_callback(site, account)).status_code == 200
