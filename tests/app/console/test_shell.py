"""Browser tests of the navigation, the Today and Health pages and the agent panel, and of every page's accessibility.

They have a service of their own, on the built-in engine, because they suspend it and alter its database.
"""

import json
import signal
from contextlib import contextmanager
from datetime import timedelta

import pytest
from playwright.sync_api import expect
from sqlalchemy import update
from websockets.sync.client import connect

from earmark.base.clock import get_utc_now
from earmark.db.tables.groups import Group
from earmark.db.tables.streaming import LiveCall
from tests.harness.audio_files import read_pcm
from tests.harness.browser import (
    DESKTOP_VIEWPORT,
    MOBILE_VIEWPORT,
    TIMEOUT_MS,
    assert_accessible,
    find_button,
    find_heading,
    find_navigation_link,
    list_page_names,
    navigate_to_page,
    wait_until_loaded,
)
from tests.harness.console_data import build_page_fragments, create_example_group, insert_live_call
from tests.harness.deployment import Deployment, open_app_state
from tests.harness.fleet import wait_until

GROUP = "customers"
GROUP_URL = f"/v1/groups/{GROUP}"
HEALTHY_MESSAGE = "Earmark is answering and training."
IS_URL_DISPLAYED_SCRIPT = "import('./console/session.js').then(({ session }) => session.hash === location.hash)"
IS_TABLE_EXPANDED_SCRIPT = "import('./console/navigation.js').then((module) => module.getPageState()['Live calls'])"
START_JOB_SCRIPT = """async () => {
  const { guardJob } = await import("./console/navigation.js");
  guardJob("The job is running.", () => new Promise((resolve) => (window.finishJob = resolve)));
}"""
TEXT_FITS_SCRIPT = """(select) => {
  const context = document.createElement("canvas").getContext("2d");
  context.font = getComputedStyle(select).font;
  return context.measureText(select.value).width + 48 < select.clientWidth;
}"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("console"), None) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def state(deployment):
    state = open_app_state(deployment)
    yield state
    state.database.dispose_engines()


@pytest.fixture(scope="module")
def console_http(deployment, state):
    with deployment.create_http_client() as http:
        create_example_group(state, http, GROUP, record_count=200)
        yield http


@pytest.fixture
def get_panel_url(deployment, console_http):
    def create_link(call_id, group_url=GROUP_URL):
        return (
            deployment.url + console_http.post(f"{group_url}/calls/{call_id}/panel").raise_for_status().json()["path"]
        )

    return create_link


@pytest.fixture
def host_page(browser_page, deployment):
    """A page of another site than the service's, which is at 127.0.0.1."""
    with browser_page.context.browser.new_page() as page:
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(f"http://localhost:{deployment.port}/healthz")
        yield page


@contextmanager
def suspend_server(deployment):
    deployment.processes["serve"].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        deployment.processes["serve"].send_signal(signal.SIGCONT)


@contextmanager
def go_offline(page):
    page.context.set_offline(True)
    try:
        yield
    finally:
        page.context.set_offline(False)


def find_table(page, name):
    return page.get_by_role("group", name=name, exact=True)


def test_every_page_is_accessible(page, open_console, console_http, deployment, get_panel_url):
    open_console("health")
    for fragment in build_page_fragments(console_http, GROUP, list_page_names(page), "Ana Ferreira").values():
        page.goto(f"{deployment.url}/#{fragment}")
        wait_until(lambda: page.evaluate(IS_URL_DISPLAYED_SCRIPT))
        assert_accessible(page)
        expect(page.get_by_role("alert"), fragment).to_have_text([])
    for call_id, title in {"call-8844": "Not enrolled", "call-8845": "Verified", "call-8846": "Not verified"}.items():
        page.goto(get_panel_url(call_id))
        expect(find_heading(page, title)).to_be_visible()
        assert_accessible(page)


def test_console_opens_on_today_whose_items_lead_to_their_actions(page, open_console, console_http):
    open_console("")
    expect(find_heading(page, "Today")).to_be_visible()
    expect(find_table(page, "Held recordings")).to_contain_text("Ana Ferreira")
    expect(page.get_by_role("link", name="Review all")).to_have_attribute("href", f"#held?group={GROUP}")
    expect(page.locator(".decision-chart a")).to_have_count(24)
    page.get_by_role("link", name="7 days", exact=True).click()
    expect(page.locator(".decision-chart a")).to_have_count(7)
    column = page.locator(".decision-chart a").nth(3)
    summary = console_http.get(f"{GROUP_URL}/answers/summary?{column.get_attribute('href').partition('&')[2]}").json()
    assert column.get_attribute("aria-label").endswith(f"accepted of {summary['total']['answers']} verifications")

    find_button(page, "Unlock Dev Patel").click()
    expect(page.get_by_role("dialog")).to_contain_text("Dev Patel")
    find_button(page, "Unlock").click()
    expect(find_table(page, "Lockouts")).not_to_contain_text("Dev Patel")
    assert [lockout["speaker"] for lockout in console_http.get(f"{GROUP_URL}/lockouts").json()["lockouts"]] == [
        "Émile Roux"
    ]

    riskiest_call = find_table(page, "Live calls").get_by_role("row").nth(1)
    expect(riskiest_call).to_contain_text("On a watchlist")
    riskiest_call.get_by_role("link", name="call-8846").click()
    expect(find_heading(page, "Not verified")).to_be_visible()


@pytest.mark.parametrize(
    ("scope", "expected_tiles"),
    [("enrol", ["Lockouts"]), ("analyst", ["Live calls", "Accepted", "Lockouts", "Watchlist hits", "Open cases"])],
)
def test_today_shows_only_what_the_scope_can_read(page, open_console, console_http, scope, expected_tiles):
    open_console(
        f"today?group={GROUP}", console_http.post("/v1/keys", json={"name": "k", "scopes": [scope]}).json()["key"]
    )
    expect(page.locator(".tile > :first-child")).to_have_text(expected_tiles)
    expect(page.get_by_role("button", name="Unlock")).to_have_count(0)
    expect(find_table(page, "Administration")).to_have_count(0)


def test_today_shows_no_match_while_offline(page, open_console):
    open_console(f"today?group={GROUP}")
    row = page.locator("tr", has_text="call-8845")
    expect(row).to_contain_text("Verified")
    with go_offline(page):
        expect(row).to_contain_text("Result delayed")
    expect(row).to_contain_text("Verified")


def test_embedded_panel_records_consent_and_enrolls_the_caller(
    host_page, deployment, console_http, new_group, voices, get_panel_url
):
    group = new_group(console_http)
    url = f"ws://127.0.0.1:{deployment.port}{group.url}/stream?encoding=s16le&sample_rate=8000&call_id=c&speaker=ida"
    with connect(url, additional_headers={"Authorization": f"Bearer {deployment.key}"}, proxy=None) as socket:
        socket.send(read_pcm(voices["mezzo"][:1]))
        socket.recv(120)
        panel_url, sandbox = get_panel_url("c", group.url), "allow-scripts allow-same-origin allow-forms"
        host_page.set_content(f'<iframe src="{panel_url}" sandbox="{sandbox}" width="340" height="340"></iframe>')
        panel = host_page.frame_locator("iframe").locator("body")
        expect(find_heading(panel, "Not enrolled")).to_be_visible()
        panel.get_by_role("checkbox").check()
        find_button(panel, "Record consent and enroll").click()
        expect(find_heading(panel, "Enrolled")).to_be_visible()
        socket.send(json.dumps({"event": "end"}))
        expect(panel).to_contain_text("Call ended")
    assert group.get("/speakers/ida")["consent"] == "Spoken consent in call c"
    assert panel.evaluate("location.href") == f"{deployment.url}/panel"
    assert panel_url.partition("=")[2] not in deployment.log_path.read_text()


def test_only_the_panel_can_be_embedded(console_http):
    for path in ("/", "/console/index.html", "/console/panel.html"):
        assert "frame-ancestors 'none'" in console_http.get(path).headers["content-security-policy"]


def test_panel_follows_the_call_and_never_shows_an_old_match(
    page, deployment, state, console_http, new_group, get_panel_url
):
    group = new_group(console_http)
    row_id = insert_live_call(state, group.name, "c", "ana", decision="inconclusive", reason="more_speech")
    page.goto(get_panel_url("c", group.url))
    expect(find_heading(page, "Listening")).to_be_visible()
    with state.database.write() as session:
        session.execute(update(LiveCall).filter_by(id=row_id).values(result={"decision": "match", "synthetic": True}))
    expect(find_heading(page, "Verified, with a risk")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text("Synthetic voice")
    with suspend_server(deployment):
        expect(find_heading(page, "No connection")).to_be_visible()
    expect(find_heading(page, "Verified, with a risk")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    page.goto(f"{deployment.url}/panel#token=expired")
    expect(find_heading(page, "No call to show")).to_be_visible()


def test_health_warns_of_a_hung_or_stopped_server_while_a_table_has_the_focus(page, open_console, deployment):
    open_console("health")
    expect(page.get_by_text(HEALTHY_MESSAGE)).to_be_visible()
    find_table(page, "Workers").click()
    for outage, message in ((suspend_server(deployment), "did not respond"), (go_offline(page), "cannot be reached")):
        with outage:
            expect(page.get_by_role("alert")).to_contain_text(message)
            expect(page.get_by_role("alert")).to_contain_text(" s old")
            expect(page.get_by_text(HEALTHY_MESSAGE)).to_have_count(0)
        expect(page.get_by_text(HEALTHY_MESSAGE)).to_be_visible()
        expect(find_table(page, "Workers")).to_be_focused()


def test_health_names_the_group_whose_training_is_behind(page, open_console, state, console_http, new_group):
    group, now = new_group(console_http), get_utc_now()
    with state.database.write() as session:
        backlog = {"stale_since": now - timedelta(hours=3), "retry_at": now + timedelta(hours=1)}
        session.execute(update(Group).filter_by(name=group.name).values(backlog))
    try:
        open_console("health")
        warning = page.locator(".notice.warn").filter(has_text="Training is 3 h")
        expect(warning.get_by_role("link")).to_have_text(group.name)
        expect(page.get_by_text(HEALTHY_MESSAGE)).to_have_count(0)
    finally:
        group.delete().raise_for_status()


def test_back_restores_the_page_and_closes_its_dialog(page, open_console):
    open_console(f"today?group={GROUP}")
    page.get_by_text("1 more").click()
    expect(find_table(page, "More live calls")).to_be_visible()
    wait_until(lambda: page.evaluate(IS_TABLE_EXPANDED_SCRIPT))
    navigate_to_page(page, "Health")
    page.go_back()
    expect(find_table(page, "More live calls")).to_be_visible()
    find_button(page, "Unlock Émile Roux").click()
    page.go_forward()
    expect(find_heading(page, "Health")).to_be_visible()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_leaving_a_running_job_needs_confirmation(page, open_console):
    open_console(f"today?group={GROUP}")
    navigate_to_page(page, "Health")
    health_url = page.url
    page.evaluate(START_JOB_SCRIPT)
    for leave_page in (find_navigation_link(page, "Today").click, page.go_back, find_button(page, "Sign out").click):
        leave_page()
        expect(page.get_by_role("dialog")).to_contain_text("The job is running.")
        find_button(page, "Stay").click()
        expect(page).to_have_url(health_url)
        expect(find_heading(page, "Health")).to_be_visible()
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    page.go_back()
    find_button(page, "Leave").click()
    expect(find_heading(page, "Today")).to_be_visible()

    page.evaluate(START_JOB_SCRIPT)
    page.evaluate("finishJob()")
    navigate_to_page(page, "Health")


def test_api_errors_are_described_in_plain_terms(page, open_console):
    open_console("health")
    script = """async ([path, json]) => {
      const { sendRequest } = await import("./console/api.js");
      return sendRequest(path === "keys" ? "POST" : "PUT", path, { json }).catch((error) => error.message);
    }"""
    for path, body, expected in (
        (
            "keys",
            {"name": "Sales/IVR", "scopes": ["enrol"]},
            "The name cannot contain a slash (/) or a control character.",
        ),
        ("keys", {"name": "", "scopes": []}, "The name cannot be empty. The permissions cannot be empty."),
        (f"groups/{GROUP}", {"false_match_rate": 0.9}, "The false-match rate must be at most 0.5."),
        (f"groups/{GROUP}", {"watchlists": [GROUP]}, f"Watchlists must not contain the group itself, '{GROUP}'."),
    ):
        assert page.evaluate(script, [path, body]) == expected


def test_group_name_fits_and_erasure_has_the_danger_style_at_every_width(page, open_console):
    open_console(f"speaker?group={GROUP}&speaker=Ben Okafor")
    wait_until_loaded(page)
    erase_color, export_color = (
        page.get_by_role("button", name=name).first.evaluate("(button) => getComputedStyle(button).color")
        for name in ("Erase", "Export")
    )
    red, green, _ = json.loads(f"[{erase_color[4:-1]}]")
    assert erase_color != export_color
    assert red > 2 * green
    assert page.locator(".sidebar select").evaluate(TEXT_FITS_SCRIPT)
    page.set_viewport_size(MOBILE_VIEWPORT)
    try:
        assert page.locator(".sidebar select").evaluate(TEXT_FITS_SCRIPT)
        assert page.get_by_role("heading", level=1).bounding_box()["y"] < MOBILE_VIEWPORT["height"] / 5
        find_button(page, "Menu").click()
        find_navigation_link(page, "Today").click()
        expect(find_heading(page, "Today")).to_be_in_viewport()
        expect(page.get_by_role("navigation", name="Pages")).to_be_hidden()
    finally:
        page.set_viewport_size(DESKTOP_VIEWPORT)
