"""Rows that the console displays, inserted directly because producing them from audio is slow."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

import httpx
import numpy as np
from sqlalchemy import insert

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.base.clock import get_utc_now
from earmark.base.ids import Id
from earmark.db.queries import find_speaker, require_group, require_speaker
from earmark.db.tables.fraud import FraudCase
from earmark.db.tables.privacy import DecisionRecord
from earmark.db.tables.speakers import Recording, Speaker
from earmark.db.tables.streaming import LiveCall
from earmark.schemas.streaming import CallRequest, CallResult
from earmark.state.app_state import AppState
from earmark.streaming.options import CallOptions, write_options
from earmark.streaming.records import CALL_RETENTION
from earmark_core.arrays import l2_normalize
from tests.harness.failed_calls import store_failed_calls

EXAMPLE_SPEAKERS = {"Ana Ferreira": "alto", "Ben Okafor": "baritone", "Chloé Martin": "mezzo"}
RECORDING_DEFAULTS = {"seconds": 30, "speech_seconds": 25, "snr_db": 30, "clipping": 0, "flags": [], "audio": b""}
RECORD_DEFAULTS = {
    "call": "verify",
    "verification": True,
    "decision": "match",
    "false_match_rate": 0.01,
    "engine": "neural",
    "revision": 1,
    "model": "0" * 64,
    "speech_seconds": 4.0,
}


def insert_speaker(
    state: AppState, group_name: str, name: str, recording: Mapping[str, Any] | None = None, **columns: Any
) -> Id:
    """Insert a speaker without a model. `recording` holds the columns of one recording, which has no audio."""
    with state.database.write() as session:
        session.add(
            speaker := Speaker(group_id=require_group(session, group_name).id, name=name, revision=0, **columns)
        )
        session.flush()
        if recording:
            session.add(Recording(speaker_id=speaker.id, digest=b"", **{**RECORDING_DEFAULTS, **recording}))
        return speaker.id


def insert_live_call(state: AppState, group_name: str, call_id: str, claim: str | None, **result: Any) -> Id:
    """Insert a call that no process serves, with the fields `result` of `CallResult`. It stays live for a day."""
    request, due_at = CallRequest(call_id=call_id, speaker=claim), get_utc_now() + CALL_RETENTION
    call = LiveCall(id=uuid.uuid4(), call_id=call_id, due_at=due_at, checked_at=due_at)
    call.state, call.result = (
        "ended" if result.get("ended_by") else "live",
        CallResult(**result).model_dump(mode="json"),
    )
    write_options(state, call, group_name, CallOptions(request=request, task=request.effective_task))
    with state.database.write() as session:
        speaker = find_speaker(session, group_name, claim) if claim else None
        call.group_id, call.speaker_id = require_group(session, group_name).id, speaker.id if speaker else None
        session.add(call)
    return call.id


def insert_records(state: AppState, group_name: str, rows: Iterable[Mapping[str, Any]]) -> None:
    """Insert decision records. Each of `rows` has `at`, and the columns that differ from `RECORD_DEFAULTS`."""
    with state.database.write() as session:
        shared_columns = RECORD_DEFAULTS | {
            "group_id": require_group(session, group_name).id,
            "expires_at": get_utc_now() + timedelta(days=30),
        }
        session.execute(insert(DecisionRecord), [{**shared_columns, "id": uuid.uuid4(), **row} for row in rows])


def insert_case(state: AppState, group_name: str, speaker_names: Iterable[str]) -> Id:
    """Insert an open case with one failed call for each of `speaker_names`."""
    with state.database.write() as session:
        session.add(case := FraudCase(id=uuid.uuid4(), group_id=require_group(session, group_name).id))
    voiceprint = l2_normalize(np.random.default_rng(0).standard_normal(192, np.float32))
    calls = [(name, voiceprint, 6.0) for name in speaker_names]
    store_failed_calls(state, group_name, "neural:example", calls, case_id=case.id, search_due_at=None)
    return case.id


def insert_daily_activity(state: AppState, group_name: str, speaker_names: list[str]) -> None:
    """Insert live calls in every state, two lockouts and a case. `speaker_names` are three enrolled speakers."""
    clear: dict[str, Any] = {"replay": False, "synthetic": False}
    calls: list[tuple[str | None, dict[str, Any]]] = [
        (None, {"decision": "inconclusive", "reason": "no_claim"}),
        ("Gus Lindqvist", {"decision": "inconclusive", "reason": "more_speech"}),
        (speaker_names[2], {"decision": "inconclusive", "reason": "more_speech"}),
        ("Hana Sato", {"decision": "inconclusive", "reason": "not_enrolled"}),
        (speaker_names[0], clear | {"decision": "match"}),
        (speaker_names[1], {"decision": "unknown", "reason": "on_watchlist", "watchlists": {"fraudsters": "hit"}}),
    ]
    for index, (claim, result) in enumerate(calls):
        insert_live_call(state, group_name, f"call-{8841 + index}", claim, **result)
    for name, failure_count in (("Dev Patel", 17), ("Émile Roux", 16)):
        throttled_until = get_utc_now() + timedelta(hours=1)
        insert_speaker(state, group_name, name, failed_verifications=failure_count, throttled_until=throttled_until)
    insert_case(state, group_name, speaker_names)


def create_example_group(state: AppState, http: httpx.Client, group_name: str, record_count: int) -> None:
    """Enroll the synthetic voices, and add a held recording, a day's activity and a week's decision records."""
    group_url = f"/v1/groups/{group_name}"
    http.put(group_url, json={"classifiers": [], "synthetic_speech": "off"}).raise_for_status()

    def upload_recordings(name: str, voice: str, file_slice: slice) -> None:
        paths = sorted((VOICES_DIRECTORY / f"enrol/synthetic-{voice}").iterdir())[file_slice]
        files = [("audio", (path.name, path.read_bytes())) for path in paths]
        http.post(
            f"{group_url}/speakers/{name}/recordings", files=files, params={"consent": "form-17"}
        ).raise_for_status()

    for name, voice in EXAMPLE_SPEAKERS.items():
        upload_recordings(name, voice, slice(2))
    http.get(group_url, params={"wait": True}).raise_for_status()
    speaker_names = list(EXAMPLE_SPEAKERS)
    upload_recordings(speaker_names[0], "baritone", slice(2, 3))
    http.get(group_url, params={"wait": True}).raise_for_status()
    insert_daily_activity(state, group_name, speaker_names)
    with state.database.read() as session:
        speaker_ids = [require_speaker(session, group_name, name).id for name in speaker_names]
    insert_records(state, group_name, _draw_records(speaker_ids, record_count, np.random.default_rng(0)))


def _draw_records(speaker_ids: list[Id], record_count: int, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """Yield a week's verifications, whose volume follows a daily cycle that peaks 3 hours before the present."""
    ages_days = rng.integers(7, size=record_count) + (1 / 8 + rng.vonmises(0, 1.2, record_count) / (2 * np.pi)) % 1
    for index, age_days in enumerate(sorted(ages_days, reverse=True)):
        decision = str(rng.choice(["match", "unknown", "inconclusive"], p=[0.9, 0.06, 0.04]))
        yield {
            "at": get_utc_now() - timedelta(days=age_days),
            "speaker_id": speaker_ids[rng.integers(len(speaker_ids))],
            "reference": f"call-{index}",
            "decision": decision,
            "reason": "more_speech" if decision == "inconclusive" else None,
            "score": rng.normal({"match": 7.0, "unknown": 0.0, "inconclusive": 2.0}[decision], 0.3),
            "score_threshold": 3.1,
            "watchlist_hit": decision == "unknown" and rng.random() < 0.08,
        }


def build_page_fragments(
    http: httpx.Client, group_name: str, page_names: Iterable[str], speaker: str
) -> dict[str, str]:
    """Return the URL fragment of each page. A page about one item gets an item that exists."""

    def get_first_item(path: str, field: str) -> dict[str, str]:
        item: dict[str, str] = http.get(f"/v1/groups/{group_name}/{path}").raise_for_status().json()[field][0]
        return item

    parameters = {
        "speaker": {"speaker": speaker},
        "call": {"call": get_first_item("calls", "calls")["call_id"]},
        "record": {"id": get_first_item("answers", "answers")["id"]},
        "case": {"id": get_first_item("cases", "cases")["id"]},
    }
    return {name: f"{name}?{urlencode({'group': group_name} | parameters.get(name, {}))}" for name in page_names}
