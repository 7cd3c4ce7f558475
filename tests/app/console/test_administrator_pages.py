"""Browser tests of settings, webhooks, opt-outs, archive enrollment, keys and the audit log."""

import csv
import shutil
import uuid

import pytest
from playwright.sync_api import expect

from tests.harness.browser import assert_accessible, find_button, find_navigation_link, navigate_to_page

# By setting: what is entered, the API's resulting value, and the change as the audit log shows it.
SETTING_EDITS = {
    "false_match_rate": ("0.07", 0.0007, "1% → 0.07%"),
    "mode": ("Passphrase", "passphrase", "Free speech → Passphrase"),
    "min_speech_seconds": ("4.5", 4.5, "2.5 s → 4.5 s"),
    "require_consent": (True, True, "Off → On"),
    "update_voiceprints": (False, False, "On → Off"),
    "replays": ("Flag only", "flag", "Refuse → Flag only"),
    "replay_days": ("1", 1, "90 days → 1 day"),
    "synthetic_speech": ("Do not check", "off", "default → Do not check"),
    "failed_call_days": ("30", 30, "0 days → 30 days"),
    "false_link_rate": ("1", 0.01, "0.2% → 1%"),
    "engine": ("builtin", "builtin", "auto → builtin"),
    "classifiers": ("advqsi:mfcc, vq:lar", ["advqsi:mfcc", "vq:lar"], "None → advqsi:mfcc, vq:lar"),
    "parameters": ('{"advqsi": {"preset": "paper"}}', {"advqsi": {"preset": "paper"}}, '{} → {"advqsi"'),
}


@pytest.fixture
def group(neural, new_group):
    group = new_group(neural)
    yield group
    group.delete()


def find_row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def test_every_setting_of_the_api_is_editable_and_audited(page, open_console, neural, new_group, group):
    watchlist = new_group(neural)
    group.put(update_voiceprints=True)
    api_settings = neural.get("/openapi.json").json()["components"]["schemas"]["GroupSettings"]["properties"]
    assert api_settings.keys() == {*SETTING_EDITS, "watchlists"}, "add the setting to group-settings.js and this test"
    open_console(f"settings?group={group.name}")
    for name, (entered_value, _, _) in SETTING_EDITS.items():
        control = page.locator(f"main [name={name}]")
        if isinstance(entered_value, bool):
            control.set_checked(entered_value)
        elif control.evaluate("(control) => control.matches('select')"):
            control.select_option(label=entered_value)
        else:
            control.fill(entered_value)
    page.get_by_role("checkbox", name=watchlist.name).check()
    find_navigation_link(page, "Keys").click()
    find_button(page, "Stay").click()
    find_button(page, "Save changes…").click()
    find_button(page, "Save").click()
    expect(page.get_by_text("The settings are saved.")).to_be_visible()
    expected = {name: value for name, (_, value, _) in SETTING_EDITS.items()} | {"watchlists": [watchlist.name]}
    saved_settings = group.get()
    assert {name: saved_settings[name] for name in api_settings} == expected

    navigate_to_page(page, "Audit log")
    event_text = find_row(page, f"Watchlists: None → {watchlist.name}").text_content()
    assert [change for _, _, change in SETTING_EDITS.values() if change not in event_text] == []


def test_saving_keeps_a_concurrent_change_of_another_setting(page, open_console, group):
    open_console(f"settings?group={group.name}")
    page.get_by_label("Classifier parameters").fill("{")
    find_button(page, "Save changes…").click()
    expect(page.get_by_role("alert")).to_contain_text("must be JSON")
    page.get_by_label("Classifier parameters").fill("")
    page.get_by_label("Require consent").check()
    group.put(replay_days=7)
    find_button(page, "Save changes…").click()
    find_button(page, "Save").click()
    expect(page.get_by_text("The settings are saved.")).to_be_visible()
    saved = group.get()
    assert (saved["require_consent"], saved["replay_days"], saved["inherits_synthetic_speech"]) == (True, 7, True)


def test_group_is_created_and_erased(page, open_console, neural, group):
    name = uuid.uuid4().hex
    open_console(f"settings?group={group.name}")
    find_button(page, "New group…").click()
    for invalid_name, message in [(group.name, "already exists"), ("Sales/IVR", "slash")]:
        page.get_by_label("Group name").fill(invalid_name)
        find_button(page, "Create").click()
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Group name").fill(name)
    find_button(page, "Create").click()
    expect(page.get_by_text(f"How the group {name} decides")).to_be_visible()

    find_button(page, "Erase this group…").click()
    page.get_by_label("Type the group's name").fill(group.name)
    find_button(page, "Erase").click()
    expect(page.get_by_role("alert")).to_have_text("That is not the group's name.")
    assert neural.get(f"/v1/groups/{name}").status_code == 200
    page.get_by_label("Type the group's name").fill(name)
    find_button(page, "Erase").click()
    expect(page.get_by_text("does not exist yet")).to_be_visible()
    assert neural.get(f"/v1/groups/{name}").status_code == 404


def test_webhook_is_set_rotated_and_removed(page, open_console, group, webhook_server):
    url = f"http://127.0.0.1:{webhook_server.server_port}/"
    open_console(f"webhook?group={group.name}")
    page.get_by_label("Address").fill("crm")
    find_button(page, "Save the address").click()
    expect(page.get_by_role("alert")).to_contain_text("begins with https://")
    page.get_by_label("Address").fill(url)
    find_button(page, "Save the address").click()
    secret_input = page.get_by_label("Copy the signing secret")
    first_secret = secret_input.input_value()
    assert first_secret.startswith("whsec_")
    assert group.get("/webhook")["url"] == url
    find_button(page, "Replace the secret…").click()
    find_button(page, "Replace").click()
    expect(secret_input).not_to_have_value(first_secret)
    find_button(page, "Remove…").click()
    find_button(page, "Remove").click()
    expect(page.get_by_text("This group has no webhook.")).to_be_visible()
    expect(secret_input).to_have_count(0)


def test_opt_out_is_recorded_found_and_lifted(page, open_console, group, voices):
    name = f"Émile {group.name[:8]}"
    group.enroll_speaker(name, voices["alto"][0])
    group.http.put(f"{group.url}/opt-outs/ben").raise_for_status()
    open_console(f"audit?group=default&search=emile {group.name[:8]}")
    expect(find_row(page, name)).to_contain_text("Enrolled")

    page.locator(".sidebar select").select_option(group.name)
    navigate_to_page(page, "Opt-outs")
    page.get_by_label("Speaker's name").fill("emile")
    find_button(page, "Opt out…").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"These similar names stay enrolled: {name}")
    find_button(page, "Cancel").click()
    page.get_by_label("Speaker's name").fill(name)
    find_button(page, "Opt out…").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 recording")
    find_button(page, "Opt out").click()
    expect(find_row(page, name)).to_be_visible()
    assert group.get()["speakers"] == 0
    page.get_by_role("searchbox", name="Search").fill("emile")
    expect(find_row(page, "ben")).to_have_count(0)
    find_button(find_row(page, name), "Lift…").click()
    find_button(page, "Lift").click()
    expect(page.get_by_text("No opted-out name contains that text.")).to_be_visible()

    navigate_to_page(page, "Audit log")
    expect(page.get_by_text("only a hash of an erased speaker's name")).to_be_visible()
    page.get_by_role("searchbox", name="Search").fill(name)
    expect(find_row(page, name).filter(has_text="Erased a speaker")).to_be_visible()


def test_archive_is_enrolled_after_column_mapping_and_a_dry_run(page, open_console, group, voices, tmp_path):
    (directory := tmp_path / "calls/Zoë").mkdir(parents=True)
    for index, path in enumerate(voices["alto"][:2]):
        shutil.copy(path, directory / f"{index}.opus")
    (directory / "text.wav").write_text("not audio")
    lines = ["Calls of January", "Customer;Recording;Call ID", r"Zoë;D:\calls\Zoë\0.opus;", "Zoë;Zoë/text.wav;b"]
    lines += ["Zoë;Zoë/1.opus;c", "=ben;ben/0.opus;d", ";Zoë/0.opus;e"]
    (tmp_path / "calls.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    open_console(f"archive?group={group.name}")
    page.locator("section", has_text="1. Manifest").locator("input[type=file]").set_input_files(tmp_path / "calls.csv")
    for column, heading in {"speaker": "Customer", "file": "Recording", "reference": "Call ID"}.items():
        page.locator(f"select[name={column}]").select_option(heading)
        expect(page.locator("[aria-busy]")).to_have_count(0)
    page.locator("input[webkitdirectory]").set_input_files(tmp_path / "calls")
    expect(page.get_by_text("Ready: 3 calls of 1 speaker.")).to_be_visible()

    find_button(page, "Dry run").click()
    rows = page.get_by_role("group", name="Rows", exact=True).locator("tbody tr")
    expect(rows).to_contain_text(["Would be enrolled", "Refused", "Would be enrolled", "not chosen", "has no speaker"])
    assert group.get()["speakers"] == 0
    assert_accessible(page)

    page.route("**/archive?*", lambda route: route.abort(), times=1)
    find_button(page, "Enroll…").click()
    find_button(page, "Enroll").click()
    expect(page.get_by_text("It stopped with 3 rows left.")).to_be_visible()
    find_button(page, "Continue").click()
    expect(rows.filter(has_text="Enrolled")).to_have_count(2)
    assert {recording["reference"] or "" for recording in group.get("/speakers/Zoë")["recordings"]} == {"", "c"}

    navigate_to_page(page, "Keys")
    page.go_back()
    with page.expect_download() as download:
        find_button(page, "Download the report").click()
    report = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [(row["line"], row["speaker"], row["status"]) for row in report] == [
        ("3", "Zoë", "enrolled"),
        ("4", "Zoë", "refused"),
        ("5", "Zoë", "enrolled"),
        ("6", "'=ben", "refused"),
        ("7", "", "refused"),
    ]


def test_archive_plan_never_guesses_a_file_and_balances_batches(page, open_console):
    open_console("archive")
    statuses, batch_sizes = page.evaluate("""async () => {
      const { planRows, splitIntoBatches } = await import("./console/files/archive-plan.js");
      const buildEntry = (path) => {
        const directories = path.split("/");
        return { file: new File([], directories.pop()), directories };
      };
      const buildRow = (file) => ({ values: { speaker: "ana", file }, error: null });
      const entries = ["1.wav", "x/a/2.wav", "x/b/2.wav"].map(buildEntry);
      const rows = planRows(["ana/1.wav", "ben/1.wav", "2.wav", "./A/2.WAV"].map(buildRow), entries);
      return [rows.map((row) => row.status), splitIntoBatches(Array(11).fill(rows[3])).map((batch) => batch.length)];
    }""")
    assert (statuses, batch_sizes) == (["refused", "refused", "refused", "pending"], [6, 5])


def test_key_names_are_validated_and_audited(page, open_console, neural):
    open_console("keys")
    for invalid_name, message in [("Sales/IVR", "cannot contain a slash"), ("Admin", "reserved")]:
        page.get_by_label("Who will hold it").fill(invalid_name)
        find_button(page, "Create the key").click()
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.get_by_label("Who will hold it").fill(name := f"risk {uuid.uuid4().hex}")
    page.get_by_label("Identify and verify").uncheck()
    page.get_by_label("Read and mark decision records").check()
    page.get_by_label("Requests a minute").fill("")
    find_button(page, "Create the key").click()
    headers = {"Authorization": f"Bearer {page.get_by_label('Copy the new key').input_value()}"}
    permissions = neural.get("/v1/key", headers=headers).json()
    assert (permissions["scopes"], permissions["calls_per_minute"]) == (["analyst"], None)

    find_button(find_row(page, name), "Revoke…").click()
    find_button(page, "Revoke").click()
    expect(find_row(page, name)).to_contain_text("Revoked")
    assert neural.get("/v1/key", headers=headers).status_code == 401
    navigate_to_page(page, "Audit log")
    expect(find_row(page, name)).to_contain_text(["Revoked a key", "Created a key"])
    expect(find_row(page, name).first).to_contain_text("Built-in key")
