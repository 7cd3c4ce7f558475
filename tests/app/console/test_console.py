"""Browser tests of enrollment, recognition and the speaker pages, against a service that runs the test model."""

import itertools
import json
import re
import shutil
import uuid
import zipfile
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from tests.harness.audio_files import encode_audio, encode_wav
from tests.harness.browser import (
    DESKTOP_VIEWPORT,
    MOBILE_VIEWPORT,
    assert_accessible,
    find_button,
    find_heading,
    find_navigation_link,
    navigate_to_page,
    wait_until_loaded,
)
from tests.harness.fleet import wait_until

HTML_NAME = '<img src=x onerror=alert(1)> "Ana" & #1?'
CALLS_DIRECTORY = VOICES_DIRECTORY / "calls"
ALTO_CALL, BARITONE_CALL = (CALLS_DIRECTORY / f"synthetic-{voice}/1.opus" for voice in ("alto", "baritone"))
MICROPHONE_SPY_SCRIPT = """() => {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (constraints) => {
    const stream = await getUserMedia(constraints);
    [window.track] = stream.getTracks();
    return stream;
  };
}"""


def select_files(page, label, files):
    with page.expect_file_chooser() as chooser:
        find_button(page, label).click()
    chooser.value.set_files(files)


def build_file_payload(content, name="call.wav"):
    return {"name": name, "mimeType": "audio/wav", "buffer": content}


def read_samples(path):
    return decode_audio(path.read_bytes()).get_utterance().samples


def encode_stereo_call(left_path, right_path):
    """Return a WAV file in which each side speaks in turn."""
    left, right = read_samples(left_path), read_samples(right_path)
    return encode_audio(np.stack([np.pad(left, (0, len(right))), np.pad(right, (len(left), 0))]))


def find_row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def find_property(parent, label):
    return parent.locator(f"dt:text-is('{label}') + dd")


def hold_requests(page, url_pattern):
    """Return a list that receives the route of each matching request. The test must continue or fulfill it."""
    routes = []
    page.route(url_pattern, lambda route: routes.append(route))
    return routes


def wait_for_route(page, routes):
    wait_until(lambda: page.wait_for_timeout(20) or routes)  # route handlers run only during a Playwright call
    return routes.pop(0)


@pytest.fixture
def page(page):
    """The shared page, without the routes and the viewport that a test sets."""
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.set_viewport_size(DESKTOP_VIEWPORT)


@pytest.fixture(scope="module")
def two_speaker_group(neural, new_group, voices):
    """A trained group: the alto, enrolled as `HTML_NAME`, and the baritone, enrolled as `ben`."""
    group = new_group(neural, classifiers=["advqsi:mfcc"])
    group.enroll_speaker(quote(HTML_NAME), *voices["alto"][:2], consent=HTML_NAME)
    group.enroll_speaker("ben", *voices["baritone"][:2])
    return group.wait_until_trained()


def test_console_is_served_unauthenticated_with_a_strict_csp(neural):
    with httpx.Client(base_url=neural.base_url, trust_env=False) as anonymous_client:
        policy = anonymous_client.get("/").raise_for_status().headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        assert anonymous_client.get("/console/main.js").headers["content-type"].startswith("text/javascript")
        assert anonymous_client.get("/console/%2e%2e/routes.py").status_code == 404


def test_new_user_enrolls_and_is_identified_by_microphone(
    page, neural, new_group, voices, microphone_path, concatenate_audio
):
    group = new_group(neural)
    page.goto(f"{neural.base_url}/#identify?group={group.name}")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("not accepted")
    assert_accessible(page)
    page.get_by_label("API key").fill(neural.headers["Authorization"].replace("Bearer ", "  export EARMARK_API_KEY="))
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Enroll the first voice").press("Enter")

    page.evaluate(MICROPHONE_SPY_SCRIPT)
    microphone_path.write_bytes(concatenate_audio(*voices["alto"]))
    page.get_by_label("Speaker's name").fill(HTML_NAME)
    find_button(page, "Start recording").press("Enter")
    expect(page.locator(".time")).to_have_text(re.compile(r"0:09|0:[1-5]\d"))
    settings = page.evaluate("track.getSettings()")
    assert not any(settings[name] for name in ("noiseSuppression", "autoGainControl", "echoCancellation"))
    assert max(page.locator(".level span").evaluate_all("(bars) => bars.map((bar) => bar.offsetHeight)")) > 20
    find_navigation_link(page, "Speakers").click()
    expect(page.get_by_role("dialog")).to_contain_text("The microphone is still recording")
    find_button(page, "Stay").click()
    find_button(page, "Stop and enroll").press("Enter")
    expect(find_heading(page, f"{HTML_NAME} is enrolled")).to_be_visible()
    expect(page.get_by_text("s is recommended")).to_be_visible()
    assert page.evaluate("track.readyState") == "ended"

    microphone_path.write_bytes(concatenate_audio(*sorted((CALLS_DIRECTORY / "synthetic-alto").iterdir())))
    group.wait_until_trained()
    page.get_by_role("link", name="Now try it").press("Enter")
    find_button(page, "Start listening").press("Enter")
    expect(find_heading(page, f"That was you, {HTML_NAME}")).to_be_visible()
    page.keyboard.press("Enter")
    page.get_by_text("Explain this answer").press("Enter")
    expect(page.locator(".explanation")).to_contain_text("reaches the threshold")

    page.get_by_label("Claimed identity").fill("nobody")
    find_button(page, "Start listening").press("Enter")
    expect(page.locator(".explanation")).to_contain_text("The claimed speaker is not enrolled")

    page.get_by_label("Claimed identity").fill("")
    find_button(page, "Start listening").press("Enter")
    expect(find_button(page, "Stop")).to_be_visible()
    navigate_to_page(page, "Speakers")
    assert page.evaluate("track.readyState") == "ended"


def test_denied_microphone_permission_shows_an_error(page, open_console, two_speaker_group):
    open_console(f"identify?group={two_speaker_group.name}")
    page.context.clear_permissions()
    page.context.grant_permissions([])
    find_button(page, "Start listening").click()
    expect(page.get_by_role("alert")).to_contain_text("The microphone is blocked")


def test_each_file_has_an_outcome_and_consent_is_not_reused(page, open_console, neural, new_group, voices):
    group = new_group(neural)
    open_console(f"enrol?group={group.name}")
    page.get_by_label("Speaker's name").fill("ana")
    page.get_by_label("Consent").fill("form-17")
    contents = [voices["alto"][0].read_bytes()] * 21 + [voices["alto"][1].read_bytes(), b"text"]
    select_files(page, "Choose files", [build_file_payload(data, f"{n}.wav") for n, data in enumerate(contents, 1)])
    expect(page.get_by_text("2 files enrolled, 20 already stored, 1 failed.")).to_have_class("notice warn")
    expect(find_row(page, "22.wav")).to_contain_text("Enrolled")
    expect(find_row(page, "23.wav")).to_contain_text(re.compile("Failed(?!File)"))
    assert len(group.get("/speakers/ana")["recordings"]) == 2
    expect(page.get_by_label("Speaker's name")).to_be_empty()
    expect(page.get_by_label("Consent")).to_be_empty()

    page.get_by_label("Speaker's name").fill("cy")
    page.get_by_label("Consent").fill("form-18")
    select_files(page, "Choose files", build_file_payload(b"text"))
    expect(find_heading(page, "cy: nothing was stored")).to_be_visible()
    expect(page.get_by_label("Consent")).to_have_value("form-18")

    page.get_by_label("Speaker's name").fill("ben")
    stereo_file = build_file_payload(encode_stereo_call(ALTO_CALL, BARITONE_CALL), "stereo.wav")
    select_files(page, "Choose files", [stereo_file, build_file_payload(voices["baritone"][0].read_bytes())])
    find_button(page, "Use the right side").click()
    expect(page.get_by_text("2 files enrolled.")).to_have_class("notice good")
    consents = {speaker["speaker"]: speaker["consent"] for speaker in group.get("/speakers")["speakers"]}
    assert consents == {"ana": "form-17", "ben": None}


def test_speaker_directories_are_recognized_in_common_layouts(page, open_console):
    expected_directories = {
        "all/Ana/1.wav all/Ben/1.wav all/loose.wav": ["", "all/Ana", "all/Ben"],
        "Ana/1.wav Ben/1.wav loose.wav": ["", "Ana", "Ben"],
        "Gus/monday/1.wav Gus/friday/1.wav": ["Gus"],
        "Gus/1.wav Gus/2026-01-31/1.wav Gus/call_2/1.wav": ["Gus"],
        "all/Gus/monday/1.wav all/Ana/friday/1.wav": ["all/Ana", "all/Gus"],
        "export/all/1001/1.wav export/all/1002/1.wav": ["export/all/1001", "export/all/1002"],
        "all/May/1.wav all/Ben/1.wav": ["all/Ben", "all/May"],
        "monday/1.wav friday/1.wav": [""],
    }
    script = """async (paths) => {
      const grouping = await import("/console/files/grouping.js");
      const entries = paths.map((path) => ({ directories: path.split("/").slice(0, -1) }));
      const depth = grouping.guessSpeakerDepth(grouping.listDirectoryLevels(entries));
      return grouping.groupEntriesByDirectory(entries, depth).map(({ directory }) => directory);
    }"""
    open_console("enrol")
    assert {paths: page.evaluate(script, paths.split()) for paths in expected_directories} == expected_directories


def test_plan_is_edited_and_its_speaker_exported_and_erased(page, open_console, neural, new_group, voices, tmp_path):
    group = new_group(neural)
    root = tmp_path / "calls"
    for name, recording in {"Zoe": voices["mezzo"][0], "broken": VOICES_DIRECTORY / "README.md"}.items():
        (root / name).mkdir(parents=True)
        shutil.copy(recording, root / name / "1.opus")
    shutil.copy(voices["alto"][0], root / "loose.opus")
    for ignored_name in ("notes.txt", "Zoe/.DS_Store"):
        (root / ignored_name).write_text("not audio")
    open_console(f"enrol?group={group.name}")
    select_files(page, "Choose a folder", root)
    page.get_by_label("Folders that name the speakers").select_option(label="calls")
    expect(find_button(page, "Enroll 1 speaker")).to_be_visible()
    find_button(page, "Cancel").click()
    expect(page.get_by_role("group", name="Plan")).to_have_count(0)

    select_files(page, "Choose a folder", root)
    expect(page.get_by_text("1 file without a name will be skipped")).to_be_visible()
    page.get_by_label("Speaker of calls/Zoe").fill("Zoë")
    page.get_by_label("Consent of calls/Zoe").fill("form-19")
    assert_accessible(page)
    assert group.get()["speakers"] == 0
    find_button(page, "Enroll 2 speakers").click()
    expect(find_heading(page, "1 speaker enrolled, 1 failed")).to_be_visible()
    expect(page.get_by_text("3 files skipped")).to_be_visible()
    assert_accessible(page)

    page.get_by_role("link", name="See the speakers").click()
    page.get_by_label("Search by name").fill("nobody")
    expect(page.get_by_text("No speaker's name contains that text")).to_be_visible()
    page.get_by_label("Search by name").fill("ZOE")
    page.get_by_role("group", name="Speakers").get_by_role("link", name="Zoë").click()
    expect(find_property(page, "Consent")).to_have_text("form-19")
    page.go_back()
    expect(page.get_by_label("Search by name")).to_have_value("ZOE")
    page.go_forward()
    with page.expect_download() as download:
        find_button(page, "Export their data").click()
    assert "Zoë" in str(json.loads(zipfile.ZipFile(download.value.path()).read("data.json")))
    find_button(page, "Erase this speaker…").press("Enter")
    page.keyboard.press("Escape")
    assert group.get()["speakers"] == 1
    find_button(page, "Erase this speaker…").press("Enter")
    page.get_by_label("Also refuse to enroll").check()
    find_button(page, "Erase").click()
    expect(find_heading(page, f"Nobody is enrolled in {group.name} yet")).to_be_visible()
    assert [opt_out["speaker"] for opt_out in group.get("/opt-outs")["opt_outs"]] == ["Zoë"]


def test_leaving_an_enrollment_prompts_and_keeps_its_outcomes(page, open_console, neural, new_group, voices, tmp_path):
    group = new_group(neural)
    for name in ("alto", "baritone"):
        (tmp_path / name).mkdir()
        shutil.copy(voices[name][0], tmp_path / name)
    open_console(f"enrol?group={group.name}")
    uploads = hold_requests(page, re.compile("/recordings"))
    select_files(page, "Choose a folder", tmp_path)
    find_button(page, "Enroll 2 speakers").click()
    upload = wait_for_route(page, uploads)
    find_navigation_link(page, "Speakers").click()
    expect(page.get_by_role("dialog")).to_contain_text("Files not yet sent will not be enrolled")
    find_button(page, "Leave").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Speakers")
    upload.continue_()
    page.go_back()
    expect(find_heading(page, "1 speaker enrolled, 1 not sent")).to_be_visible()
    find_button(page, "Retry the remaining files").click()
    wait_for_route(page, uploads).continue_()
    expect(find_heading(page, "2 speakers enrolled")).to_be_visible()


def test_held_recordings_are_reported_and_reviewed(page, open_console, neural, new_group, voices):
    group = new_group(neural)
    group.enroll_speaker("ana", voices["alto"][0], wait=True)
    key = neural.post("/v1/keys", json={"name": (key_name := uuid.uuid4().hex), "scopes": ["enrol"]}).json()["key"]
    with httpx.Client(base_url=neural.base_url, headers={"Authorization": f"Bearer {key}"}, timeout=None) as http:
        group.with_client(http).enroll_speaker("ana", voices["baritone"][0], reference="call-7")
    open_console(f"enrol?group={group.name}&speaker=ana")
    select_files(page, "Choose files", voices["baritone"][1])
    expect(find_heading(page, "ana: the audio is held, and not in use")).to_be_visible()
    expect(page.locator(".notice.good")).to_have_count(0)
    expect(find_row(page, voices["baritone"][1].name)).to_contain_text(re.compile("Held.*Unlike this speaker"))

    page.get_by_role("link", name="Review held recordings").click()
    card = page.locator(".card").filter(has_text="call-7")
    expect(find_property(card, "Uploaded by").locator("bdi, .badge")).to_have_text([key_name, "API key"])
    for index, (label, recording) in enumerate(
        [("Listen", voices["baritone"][0]), ("Listen to compare", voices["alto"][0])]
    ):
        find_button(card, label).click()
        expect(card.locator("audio").nth(index)).to_have_js_property("readyState", 4)
        duration = card.locator("audio").nth(index).evaluate("(audio) => audio.duration")
        assert duration == pytest.approx(decode_audio(recording.read_bytes()).seconds, abs=0.01)
    assert_accessible(page)

    card.get_by_role("link", name="ana").click()
    expect(find_heading(page, "Held for review")).to_have_count(2)
    find_button(card, "Erase…").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("ana.*call-7"))
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Held recordings")
    expect(page.get_by_role("dialog")).to_have_count(0)
    find_button(page, "Erase…").last.click()
    find_button(page, "Erase").click()
    expect(page.get_by_text("The recording of ana was erased")).to_be_visible()

    page.go_forward()
    expect(find_heading(page, "Held for review")).to_have_count(1)
    find_button(card, "Confirm…").click()
    find_button(page, "Confirm").click()
    expect(find_row(page, "call-7").locator(".badge")).to_have_text(["In use", "Confirmed", "API key"])
    expect(find_property(page, "Voiceprint")).to_have_text("Ready")
    assert len(group.get("/speakers/ana")["recordings"]) == 2


def test_result_is_in_view_explained_and_kept_on_back(page, open_console, two_speaker_group):
    open_console(f"identify?group={two_speaker_group.name}")
    page.set_viewport_size(MOBILE_VIEWPORT)
    with page.expect_response(re.compile("/identify")) as response:
        select_files(page, "Choose a file", ALTO_CALL)
    expect(find_heading(page, f"That was {HTML_NAME}")).to_be_in_viewport(ratio=1)
    page.set_viewport_size(DESKTOP_VIEWPORT)
    expect(page.locator(".candidates li > :first-child")).to_have_text([HTML_NAME, "ben", "Someone else"])
    page.get_by_text("Explain this answer").click()
    explanation, candidate = page.locator(".explanation"), response.value.json()["candidates"][0]
    score, threshold = (f"{round(candidate[name], 2):g}" for name in ("score", "score_threshold"))
    expect(explanation).to_contain_text(f"The score of {score} reaches the threshold of {threshold}.")
    expect(find_property(explanation, "Signal-to-noise ratio")).to_have_text(re.compile(r"\d+ dB"))
    expect(find_property(explanation, "Several voices")).to_have_text("Too short to check")
    expect(find_property(explanation, "Synthetic speech")).to_have_text("Not checked")
    assert_accessible(page)

    page.locator(".candidates").get_by_role("link", name="ben").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("ben")
    page.go_back()
    expect(find_heading(page, f"That was {HTML_NAME}")).to_be_visible()
    expect(explanation).to_be_visible()


def test_claim_is_verified_and_its_replay_is_explained(page, open_console, two_speaker_group):
    open_console(f"identify?group={two_speaker_group.name}&speaker=ben")
    select_files(page, "Choose a file", call := CALLS_DIRECTORY / "synthetic-baritone/2.opus")
    expect(find_heading(page, "Verified as ben")).to_be_visible()
    select_files(page, "Choose a file", call)
    expect(find_heading(page, "Not verified as ben")).to_be_visible()
    page.get_by_text("Explain this answer").click()
    expect(find_property(page, "Replay")).to_have_text("Detected")
    expect(page.locator(".explanation")).to_contain_text(re.compile("fraud team.*The match was withheld"))


def test_side_is_asked_in_place_and_only_for_a_stereo_call(page, open_console, two_speaker_group):
    open_console(f"identify?group={two_speaker_group.name}")
    select_files(page, "Choose a file", build_file_payload(encode_stereo_call(ALTO_CALL, BARITONE_CALL)))
    expect(find_heading(page, "Which side is the caller on?")).to_be_visible()
    expect(page.get_by_role("main")).not_to_contain_text("`")
    find_button(page, "Use the left side").click()
    expect(find_heading(page, f"That was {HTML_NAME}")).to_be_visible()
    find_button(page, "Use the right side").click()
    expect(find_heading(page, "That was ben")).to_be_visible()
    select_files(page, "Choose a file", ALTO_CALL)
    expect(find_heading(page, f"That was {HTML_NAME}")).to_be_visible()


def test_voice_search_asks_for_a_side_and_does_not_reuse_it(page, open_console, two_speaker_group):
    open_console(f"voice-search?group={two_speaker_group.name}")
    select_files(page, "Choose a file", build_file_payload(encode_stereo_call(ALTO_CALL, BARITONE_CALL)))
    find_button(page, "Use the right side").click()
    expect(find_heading(page, "Voices like call.wav, the right side")).to_be_visible()
    select_files(page, "Choose a file", ALTO_CALL)
    expect(find_heading(page, f"Voices like {ALTO_CALL.name}")).to_be_visible()


def test_non_match_shows_its_reason(page, open_console, two_speaker_group):
    open_console(f"identify?group={two_speaker_group.name}")
    select_files(page, "Choose a file", impostor_call := CALLS_DIRECTORY / "unknown/1.opus")
    expect(find_heading(page, "Not recognized")).to_be_visible()
    expect(page.locator(".candidates li").first).to_contain_text("Someone else")
    expect(page.locator(".explanation")).to_contain_text("is below the threshold")
    select_files(page, "Choose a file", build_file_payload(encode_wav(read_samples(impostor_call)[:7200])))
    expect(page.locator(".result")).to_contain_text("too little speech to be sure")
    expect(page.locator(".explanation")).to_contain_text("Poor There is very little speech")
    data_transfer_script = (
        "() => { const data = new DataTransfer(); data.items.add(new File(['text'], 'a.wav')); return data; }"
    )
    page.locator(".drop-zone").dispatch_event("drop", {"dataTransfer": page.evaluate_handle(data_transfer_script)})
    expect(page.get_by_role("alert")).to_contain_text("WAV")


def test_a_turn_is_played_alone_and_the_timeline_is_kept_on_back(
    page, open_console, two_speaker_group, concatenate_audio
):
    open_console(f"conversation?group={two_speaker_group.name}")
    turns = [
        CALLS_DIRECTORY / f"synthetic-{voice}/{number}.opus" for voice in ("alto", "baritone") for number in (1, 2)
    ]
    with page.expect_response(re.compile("/diarize")) as response:
        select_files(page, "Choose a file", build_file_payload(concatenate_audio(*turns)))
    segment = next(segment for segment in response.value.json()["segments"] if segment["speaker"] == "ben")
    expect(page.locator(".speaker-row a")).to_have_text([HTML_NAME, "ben"])
    assert_accessible(page)
    page.locator(".speaker-row a").last.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("ben")
    page.go_back()
    page.locator(".speaker-row").last.locator(".track span").first.click()
    expect(page.get_by_text("Speaking:")).to_have_text("Speaking: ben")
    duration = page.locator(".turn-player").evaluate("(audio) => audio.duration")
    assert duration == pytest.approx(segment["end"] - segment["start"], abs=0.01)
    expect(page.get_by_label("The recording")).to_have_js_property("paused", True)


def test_a_new_installation_numbers_speakers_and_shows_the_latest_file(page, open_console, neural, shared):
    assert neural.get("/v1/groups/default").status_code == 404
    open_console("conversation?group=default")
    polls = hold_requests(page, re.compile("/diarizations/"))
    long_samples = np.pad(read_samples(ALTO_CALL), (0, 302 * 8000))
    try:
        select_files(page, "Choose a file", build_file_payload(encode_wav(long_samples), "long.wav"))
        pending_poll = wait_for_route(page, polls)
        select_files(page, "Choose a file", shared / "audio-forms/ASTERISK.WAV")  # GSM, which browsers cannot decode
        cancellation = wait_for_route(page, polls)
        assert (cancellation.request.method, cancellation.request.url) == ("DELETE", pending_poll.request.url)
        cancellation.continue_()
        expect(find_heading(page, "ASTERISK.WAV")).to_be_visible()
        page.get_by_text("Play a turn").click()
        page.locator(".turns button").first.click()
        expect(page.get_by_text("Speaking:")).to_have_text("Speaking: Speaker 1")
    finally:
        neural.delete("/v1/groups/default")


def test_speaker_list_follows_training_without_a_warning_on_every_speaker(page, open_console, two_speaker_group):
    group_state = two_speaker_group.get()
    group_pattern = re.compile(f"/v1/groups/{two_speaker_group.name}$")
    page.route(group_pattern, lambda route: route.fulfill(json=group_state | {"revision": group_state["revision"] + 1}))
    open_console(f"group?group={two_speaker_group.name}")
    expect(find_property(page, "Voiceprints")).to_have_text("Training")
    speaker_list = page.get_by_role("group", name="Speakers")
    expect(speaker_list.get_by_role("link")).to_have_text([HTML_NAME, "ben"])
    expect(speaker_list.locator(".warn")).to_have_count(0)
    expect(page.get_by_role("group", name="Weak enrollments").get_by_role("link")).to_have_count(2)
    page.get_by_label("Search by name").fill("<IMG")
    page.unroute(group_pattern)
    expect(find_property(page, "Voiceprints")).to_have_text("Up to date")
    expect(speaker_list.get_by_role("link")).to_have_text([HTML_NAME])
    expect(page.get_by_label("Search by name")).to_be_focused()


def test_research_page_has_the_charts_and_votes(page, open_console, two_speaker_group):
    open_console(f"research?group={two_speaker_group.name}&speaker=ben")
    select_files(page, "Choose a file", ALTO_CALL)
    expect(page.get_by_role("group", name="Votes").locator("td:first-child")).to_have_text(["advqsi:mfcc"])
    expect(page.get_by_role("img", name=re.compile(r"^Weights: [\d.]+, "))).to_be_visible()
    expect(page.get_by_role("img", name="The cost went from")).to_be_visible()
    assert_accessible(page)
    page.locator(".map .dot").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(HTML_NAME)


def test_map_labels_do_not_overlap(page, open_console, two_speaker_group, rng):
    points = [{"speaker": f"Customer {n}", "x": x, "y": y} for n, (x, y) in enumerate(rng.uniform(-0.5, 0.5, (20, 2)))]
    page.route("**/map", lambda route: route.fulfill(json={"speakers": 20, "variance_shown": 0.3, "voices": points}))
    open_console(f"research?group={two_speaker_group.name}")
    wait_until_loaded(page)
    for viewport in (DESKTOP_VIEWPORT, MOBILE_VIEWPORT):
        page.set_viewport_size(viewport)
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        rects = page.locator(".map bdi:visible").evaluate_all(
            "(labels) => labels.map((label) => label.getBoundingClientRect().toJSON())"
        )
        assert len(rects) >= 3
        for a, b in itertools.combinations(rects, 2):
            assert (
                a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
            )


def test_trade_off_slider_sets_the_false_match_rate(page, open_console, two_speaker_group):
    open_console(f"research?group={two_speaker_group.name}")
    page.get_by_role("slider").press("ArrowRight")
    expect(page.get_by_role("slider")).to_have_attribute(
        "aria-valuetext", re.compile("^2%, which refuses an estimated")
    )
    find_button(page, "Use 2%…").click()
    find_button(page, "Change").click()
    expect(find_button(page, "This is the group's rate")).to_be_disabled()
    assert two_speaker_group.get()["false_match_rate"] == 0.02
    two_speaker_group.put(false_match_rate=0.01).raise_for_status()


def test_path_traversal_in_a_speaker_name_is_rejected(page, open_console, two_speaker_group):
    open_console(f"speaker?group={two_speaker_group.name}&speaker=..")
    expect(page.get_by_role("alert")).to_contain_text("cannot be a name")
    expect(find_button(page, "Erase this speaker…")).to_have_count(0)


def test_key_is_limited_to_its_scopes_until_revoked(page, open_console, two_speaker_group, neural):
    key = neural.post("/v1/keys", json={"name": uuid.uuid4().hex, "scopes": ["identify"]}).json()
    open_console(f"identify?group={two_speaker_group.name}", key["key"])
    expect(page.get_by_role("navigation", name="Pages").get_by_role("link")).to_have_text(["Identify", "Conversation"])
    select_files(page, "Choose a file", BARITONE_CALL)
    expect(find_heading(page, "That was ben")).to_be_visible()
    expect(page.locator(".candidates, .score-scale")).to_have_count(0)
    expect(page.locator(".explanation")).to_contain_text("No score is available")

    neural.delete(f"/v1/keys/{key['id']}").raise_for_status()
    select_files(page, "Choose a file", BARITONE_CALL)
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
