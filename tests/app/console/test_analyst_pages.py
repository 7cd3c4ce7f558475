"""Browser tests of decision records, cases, voice search and watchlists."""

import csv
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.harness.browser import assert_accessible, find_button, navigate_to_page
from tests.harness.fleet import wait_until

EMILE, HTML_NAME = "Émile", "<img src=x> #1?"


@pytest.fixture(scope="module")
def fraud_calls(shared):
    return sorted((shared / "speech/bank/other-day/hv06").iterdir())


@pytest.fixture(scope="module")
def fraud_group(neural, new_group, calls, fraud_calls):
    """A group with one genuine call, and a case of three calls by one impostor on three accounts."""
    watchlist = new_group(neural)
    group = new_group(neural, watchlists=[watchlist.name], min_speech_seconds=0, failed_call_days=30)
    clips = sorted((calls / "enrol/ls1272").iterdir())
    group.enroll_speaker(EMILE, clips[0])
    group.enroll_speaker(quote(HTML_NAME), min((calls / "enrol/ls1462").iterdir()))
    group.enroll_speaker("cho", min((calls / "enrol/ls1673").iterdir()))
    group.wait_until_trained()
    assert group.verify_speaker(EMILE, clips[2], reference="genuine")["decision"] == "match"
    for index, speaker in enumerate([EMILE, HTML_NAME, "cho"]):
        group.verify_speaker(quote(speaker), fraud_calls[index], reference=f"fraud-{index}")
    wait_until(lambda: [case["calls"] for case in group.get("/cases")["cases"]] == [3])
    yield group
    group.delete()
    watchlist.delete()


@pytest.fixture(scope="module")
def analyst_key(neural):
    return neural.post("/v1/keys", json={"name": "risk-team", "scopes": ["analyst"]}).json()["key"]


def find_rows(page, label):
    return page.get_by_role("group", name=label).locator("tbody tr")


def find_value(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def test_records_are_filtered_explained_marked_and_exported(page, open_console, fraud_group, analyst_key):
    open_console(f"records?group={fraud_group.name}", analyst_key)
    rows = find_rows(page, "Records")
    expect(rows).to_have_count(4)
    page.get_by_label("Speaker", exact=True).fill("emile")
    expect(rows).to_contain_text(["fraud-0", "genuine"])
    expect(find_value(page, "Matched")).to_have_text("50%")
    page.get_by_label("Decision").select_option("Match")
    expect(rows).to_have_count(1)

    rows.get_by_role("link").click()
    expect(page.locator("section", has_text="Why this decision")).to_contain_text("threshold")
    find_button(page, "Mark as fraud").click()
    expect(page.locator("section", has_text="Your finding")).to_contain_text("risk-team")
    assert_accessible(page)

    page.go_back()
    expect(page.get_by_label("Speaker", exact=True)).to_have_value("emile")
    expect(find_value(page, "False accepts")).to_have_text("1")
    with page.expect_download() as download:
        find_button(page, "Export as CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert (row["speaker"], row["reference"], row["mark"]) == (EMILE, "genuine", "fraud")

    rows.get_by_role("link").click()
    find_button(page, "Remove the mark").click()
    expect(page.get_by_text("Not marked.")).to_be_visible()
    assert fraud_group.get("/answers", mark="fraud")["answers"] == []


def test_records_read_the_period_from_the_url(page, open_console, fraud_group, analyst_key):
    open_console(f"records?group={fraud_group.name}&until=2020-01-01T00:00:00Z", analyst_key)
    expect(page.get_by_text("No record in this period")).to_be_visible()
    page.get_by_label("Period").select_option("Any time")
    expect(find_rows(page, "Records")).to_have_count(4)


def test_voice_is_found_by_a_call_and_by_a_recording(page, open_console, fraud_group, analyst_key, fraud_calls):
    open_console(f"cases?group={fraud_group.name}", analyst_key)
    page.get_by_label("Account").fill("EMI")
    expect(find_rows(page, "Failed calls")).to_have_count(1)
    page.get_by_role("link", name="Find this voice").click()
    expect(find_rows(page, "Matches").filter(has_text="fraud-1")).to_be_visible()

    page.get_by_role("link", name="All cases").click()
    page.get_by_role("link", name="Search by voice").click()
    page.locator("input[type=file]").set_input_files(fraud_calls[3])
    matches = find_rows(page, "Matches")
    expected = [match["reference"] for match in fraud_group.post("/voice-search", fraud_calls[3]).json()["matches"]]
    assert expected
    expect(matches).to_contain_text(expected)
    matches.first.get_by_role("link", name="Failed call").click()
    expect(page.get_by_text("It is part of")).to_be_visible()
    page.go_back()
    expect(matches).to_have_count(len(expected))


def test_case_is_confirmed_and_its_voice_is_listed(page, open_console, fraud_group, analyst_key):
    (watchlist_name,) = fraud_group.get()["watchlists"]
    open_console(f"cases?group={fraud_group.name}&status=open", analyst_key)
    find_rows(page, "Cases").get_by_role("link").click()
    expect(find_rows(page, "Voiceprints")).to_contain_text(["cho", HTML_NAME, EMILE])
    expect(find_button(page, "Erase…")).to_have_count(0)
    find_button(page, "Confirm as fraud").click()
    expect(find_value(page, "Status")).to_have_text("Confirmed fraud")
    find_button(page, "Add to a watchlist…").first.click()
    page.get_by_label("Name").fill("mallory")
    find_button(page, "Add").click()
    expect(page.get_by_text(f"mallory is on {watchlist_name}")).to_be_visible()
    assert_accessible(page)
    navigate_to_page(page, "Watchlists")
    expect(find_rows(page, "Voices on")).to_contain_text(["mallory"])

    find_button(page, "Sign out").click()
    open_console(f"watchlists?group={fraud_group.name}")
    find_button(page, "Remove…").click()
    expect(page.get_by_role("dialog")).to_contain_text("mallory")
    find_button(page, "Remove").click()
    expect(page.get_by_text("No voice is listed")).to_be_visible()
    navigate_to_page(page, "Audit log")
    page.get_by_role("searchbox", name="Search").fill("RISK-TEAM")
    expect(find_rows(page, "Events").filter(has_text="Status: open → confirmed")).to_contain_text("risk-team")


def test_watchlist_is_added_and_dropped(page, open_console, neural, new_group):
    group = new_group(neural)
    open_console(f"watchlists?group={group.name}")
    find_button(page, "Add a watchlist…").click()
    page.get_by_label("Watchlist name").fill(name := f"list-{group.name}")
    find_button(page, "Add").click()
    find_button(page, "Stop screening…").click()
    assert group.get()["watchlists"] == [name]
    find_button(page, "Stop screening").click()
    expect(page.get_by_text("This group has no watchlist")).to_be_visible()
    assert group.get()["watchlists"] == []
