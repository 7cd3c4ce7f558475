"""Load times of the console's pages in a large group with many records, and the time to a first match."""

import re
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import typer
from playwright.sync_api import Browser, Page, expect
from sqlalchemy import insert, select

from benchmarks.measurement import describe_machine, load_score_tool
from benchmarks.records import RECORD_COUNT, SPEAKER_COUNT, insert_random_records
from benchmarks.reporting import format_table, publish_results
from benchmarks.synthetic import add_synthetic_speakers
from earmark.audio.decode import decode_audio
from earmark.db.tables.privacy import AuditEvent
from earmark.db.tables.speakers import Recording, Speaker
from earmark.state.app_state import AppState
from tests.harness.audio_files import encode_wav
from tests.harness.browser import TIMEOUT_MS, launch_chromium, list_page_names, sign_in
from tests.harness.console_data import (
    build_page_fragments,
    insert_case,
    insert_daily_activity,
    insert_live_call,
    insert_speaker,
)
from tests.harness.corpus import CALLS_DIRECTORY, NEURAL_SETTINGS
from tests.harness.deployment import Deployment, open_app_state, start_deployment, start_temporary_postgres

# Queries that make a page's requests more costly than its defaults.
PAGE_VARIANTS = {
    "today": ["period=week"],
    "group": ["search=-99"],
    "records": ["period=all", "search=-99"],
    "audit": ["search=-99"],
}
WATCHLIST = "fraudsters"
REAL_SPEAKER_COUNT = 10
ITEM_COUNT = 50  # of live calls, held recordings and cases
RECORDINGS_PER_SPEAKER = 4
ENROLLMENT_SPEECH_S = 30
# Milliseconds from the start of navigation to the first frame in which no element is loading.
PAGE_READY_SCRIPT = "document.querySelector('main h1') && !document.querySelector('[aria-busy]') && performance.now()"


def insert_synthetic_recordings(state: AppState) -> None:
    """Give synthetic speakers recording rows, which the report aggregates. No page reads the audio, so it is empty."""
    with state.database.write() as session:
        template_rows = session.execute(select(Recording.__table__).limit(RECORDINGS_PER_SPEAKER)).mappings().all()
        for speaker_id in session.scalars(select(Speaker.id).where(Speaker.name.startswith("synthetic-"))).all():
            overrides = {"speaker_id": speaker_id, "audio": b""}
            session.execute(insert(Recording), [{**row, **overrides, "id": uuid.uuid4()} for row in template_rows])


def insert_enrollment_events(state: AppState, group: str) -> None:
    with state.database.write() as session:
        event = {"actor": "admin", "action": "enrol", "group_name": group}
        speaker_ids = session.scalars(select(Speaker.id)).all()
        session.execute(insert(AuditEvent), [event | {"speaker_id": speaker_id} for speaker_id in speaker_ids])


def create_large_group(deployment: Deployment, http: httpx.Client, speaker_count: int, record_count: int) -> str:
    """Return the name of a new group with something to show on every page. It must be the only group."""
    directories = sorted(CALLS_DIRECTORY.glob("enrol/*"))[: min(REAL_SPEAKER_COUNT, speaker_count // 10)]
    group: str = load_score_tool().enroll_group(http, directories)
    state = open_app_state(deployment)
    add_synthetic_speakers(state, group, speaker_count, np.random.default_rng(0))
    insert_synthetic_recordings(state)
    insert_enrollment_events(state, group)
    insert_random_records(deployment.environment["EARMARK_DATABASE_URL"], record_count)
    speaker_names = [f"synthetic-{speaker_count - 1 - index}" for index in range(3)]
    insert_daily_activity(state, group, speaker_names)
    for index in range(ITEM_COUNT):
        insert_live_call(state, group, f"live-{index}", speaker_names[0], decision="match")
        insert_speaker(state, group, f"held-{index}", recording={"held": True, "flags": ["unlike_speaker"]})
        insert_case(state, group, speaker_names)
    http.put(f"/v1/groups/{WATCHLIST}").raise_for_status()
    http.put(f"/v1/groups/{group}", json={"watchlists": [WATCHLIST]}).raise_for_status()
    state.database.dispose_engines()
    return group


def measure_page_load_ms(page: Page, url: str) -> float:
    page.goto("about:blank")
    page.goto(url, wait_until="commit")
    load_ms: float = page.wait_for_function(f"() => {PAGE_READY_SCRIPT}").json_value()
    if alerts := page.get_by_role("alert").all_text_contents():
        raise RuntimeError(f"{url} shows errors: {alerts}")
    return load_ms


def measure_page_latencies(
    browser: Browser, deployment: Deployment, http: httpx.Client, group: str, speaker_count: int, round_count: int
) -> list[list[object]]:
    page = browser.new_page()
    page.set_default_timeout(TIMEOUT_MS)
    page.context.new_cdp_session(page).send("Network.setCacheDisabled", {"cacheDisabled": True})
    sign_in(page, f"{deployment.url}/#keys", deployment.key)
    fragments = build_page_fragments(http, group, list_page_names(page), f"synthetic-{speaker_count - 1}")
    paths = {}
    for name, fragment in fragments.items():
        paths[f"`#{name}`"] = f"/#{fragment}"
        paths |= {f"`#{name}?{query}`": f"/#{fragment}&{query}" for query in PAGE_VARIANTS.get(name, ())}
    paths["Agent panel"] = http.post(f"/v1/groups/{group}/calls/live-0/panel").raise_for_status().json()["path"]
    rows: list[list[object]] = []
    for label, path in paths.items():
        latencies_ms = [measure_page_load_ms(page, deployment.url + path) for _ in range(round_count)]
        rows.append([label, round(latencies_ms[0]), round(median(latencies_ms)), round(max(latencies_ms))])
    page.close()
    return rows


def measure_onboarding_seconds(browser: Browser, deployment: Deployment, microphone_path: Path) -> float:
    """Time from opening the console on a new group to "That was you", with a probe from another chapter."""

    def write_microphone_audio(*subsets: str) -> None:
        speaker = min(CALLS_DIRECTORY.glob("enrol/*")).name
        files = [file for subset in subsets for file in sorted((CALLS_DIRECTORY / subset / speaker).iterdir())]
        clips = [decode_audio(file.read_bytes()).get_utterance().samples for file in files]
        microphone_path.write_bytes(encode_wav(np.concatenate(clips)))

    write_microphone_audio("enrol", "enrol-extra")
    page = browser.new_page(permissions=["microphone"])
    start_time = time.perf_counter()
    page.set_default_timeout(TIMEOUT_MS)
    sign_in(page, f"{deployment.url}/#enrol?group=default", deployment.key)
    page.get_by_label("Speaker's name").fill("newcomer")
    page.get_by_role("button", name="Start recording").click()
    expect(page.locator(".time")).to_have_text(re.compile(rf"0:{ENROLLMENT_SPEECH_S // 10}\d"))
    page.get_by_role("button", name="Stop and enroll").click()
    write_microphone_audio("landline")
    page.get_by_role("link", name="Now try it").click()
    page.get_by_role("button", name="Start listening").click()
    expect(page.get_by_role("heading", name="That was you")).to_be_visible()
    seconds = time.perf_counter() - start_time
    page.close()
    return seconds


def main(size: int = SPEAKER_COUNT, records: int = RECORD_COUNT, rounds: int = 3, onboarding: bool = True) -> None:
    """Only the default `size` and `records` update the manual."""

    def report_results(block_name: str, markdown: str) -> None:
        if (size, records) == (SPEAKER_COUNT, RECORD_COUNT):
            publish_results(block_name, markdown)
        else:
            print(markdown, flush=True)

    with (
        tempfile.TemporaryDirectory() as directory,
        start_temporary_postgres() as postgres,
        start_deployment(postgres, NEURAL_SETTINGS) as deployment,
        deployment.create_http_client() as http,
        launch_chromium(microphone_path := Path(directory) / "microphone.wav") as browser,
    ):
        group = create_large_group(deployment, http, size, records)
        rows = measure_page_latencies(browser, deployment, http, group, size, rounds)
        table = format_table(["Page", "First, ms", "Median, ms", "Slowest, ms"], rows)
        report_results("console", f"{table}\n\nMeasured on {describe_machine()}.")
        if onboarding:
            onboarding_s = measure_onboarding_seconds(browser, deployment, microphone_path)
            summary = f"{onboarding_s:.0f} s, of which {ENROLLMENT_SPEECH_S} s is reading aloud"
            report_results("console-onboarding", f'From opening the console to "That was you": {summary}.')


if __name__ == "__main__":
    typer.run(main)
