"""Consent, expiry, opt-outs and subject export."""

import io
import json
import time
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.storage import decode_flac
from earmark.base.clock import get_utc_now
from earmark.db.tables import ALL_TABLES
from tests.harness.fleet import wait_until


def test_consent_persists_until_updated(group, voices):
    first = group.enroll_speaker("alto", voices["alto"][0], consent="form-17", expires_at="2100-01-01T02:00:00+02:00")
    assert (first["consent"], first["expires_at"]) == ("form-17", "2100-01-01T00:00:00Z")
    assert first["consented_at"]
    for terms in ({}, {"consent": "form-17"}):
        response = group.enroll_speaker("alto", voices["alto"][0], **terms)
        assert all(response[field] == first[field] for field in ("consent", "consented_at", "expires_at"))
    changed = group.http.patch(f"{group.url}/speakers/alto", json={"expires_at": None}).json()
    assert (changed["consent"], changed["expires_at"]) == ("form-17", None)
    group.delete()


@pytest.mark.parametrize(
    ("expiry", "code"),
    [("2020-01-01", "already_expired"), ("2100", "invalid_request"), ("2100-01-01T12:00:00", "invalid_request")],
)
def test_invalid_expiry_stores_nothing(group, voices, problem, expiry, code):
    assert problem(group.post("/speakers/alto/recordings", voices["alto"][0], expires_at=expiry)) == (422, code)
    assert group.get()["speakers"] == 0


def test_expired_speaker_is_excluded_immediately_then_erased(group, voices, problem):
    for name, clips in voices.items():
        group.enroll_speaker(name, clips[0])
    assert len(group.wait_until_trained().identify_speaker(voices["alto"][0])["candidates"]) == 3
    expires_at = get_utc_now() + timedelta(seconds=1)
    group.http.patch(f"{group.url}/speakers/alto", json={"expires_at": expires_at.isoformat()}).raise_for_status()
    time.sleep(max(0, (expires_at - get_utc_now()).total_seconds()))

    assert [item["speaker"] for item in group.get("/speakers")["speakers"]] == ["baritone", "mezzo"]
    assert problem(group.post("/speakers/alto/verify", voices["alto"][0])) == (404, "speaker_not_found")
    candidates = group.identify_speaker(voices["alto"][0])["candidates"]
    assert {candidate["speaker"] for candidate in candidates} == {"baritone", "mezzo"}

    wait_until(lambda: group.get()["speakers"] == 2)  # the retention task erases the speaker
    latest_event = group.http.get("/v1/audit", params={"group": group.name, "speaker": "alto"}).json()["events"][0]
    assert (latest_event["actor"], latest_event["action"], group.get()["speakers"]) == ("(expiry)", "erase_speaker", 2)
    group.delete()


def test_opt_out_survives_group_deletion_until_removed(group, voices, problem):
    group.enroll_speaker("alto", voices["alto"][0])
    group.http.delete(f"{group.url}/speakers/alto", params={"opt_out": True}).raise_for_status()
    group.http.put(f"{group.url}/opt-outs/never-enrolled").raise_for_status()
    assert group.get()["speakers"] == 0
    group.delete()
    assert problem(group.post("/speakers/alto/recordings", voices["alto"][0])) == (409, "opted_out")

    first = group.get("/opt-outs", limit=1)
    opt_outs = first["opt_outs"] + group.get("/opt-outs", after=first["next"])["opt_outs"]
    assert sorted(item["speaker"] for item in opt_outs) == ["alto", "never-enrolled"]
    group.delete("/opt-outs/alto").raise_for_status()
    assert group.enroll_speaker("alto", voices["alto"][0])["speaker"] == "alto"
    group.delete()


def test_subject_export_contains_all_and_only_subject_data(group, voices):
    group.enroll_speaker("alto", voices["alto"][0], consent="form-17")
    group.enroll_speaker("baritone", voices["baritone"][0], reference="someone-elses")
    group.post("/labelled-calls", voices["alto"][1], speaker="alto").raise_for_status()
    group.wait_until_trained().verify_speaker("alto", voices["alto"][2], reference="call-7")

    archive = zipfile.ZipFile(io.BytesIO(group.http.get(f"{group.url}/speakers/alto/export").content))
    tables = json.loads(text := archive.read("data.json"))["tables"]
    assert {table.name for table in ALL_TABLES if "speaker_id" in table.c} <= tables.keys()
    assert (tables["speakers"][0]["consent"], tables["answer_records"][0]["reference"]) == ("form-17", "call-7")
    assert {item["action"] for item in tables["audit_events"]} == {"enrol", "add_labelled_calls", "export_speaker"}
    assert tables["speaker_models"][0]["arrays"] in archive.namelist()
    for table, clip_index in (("recordings", 0), ("labelled_calls", 1)):
        (row,) = tables[table]
        expected = decode_audio(voices["alto"][clip_index].read_bytes()).samples
        np.testing.assert_allclose(decode_flac(archive.read(row["audio"])).samples, expected, atol=1e-4)
    assert b"baritone" not in text
    assert b"someone-elses" not in text


def test_search_escapes_wildcards(group, voices):
    for name in ("Ana_1", "anaX1"):
        group.enroll_speaker(name, voices["alto"][0])
    matches = [
        [item["speaker"] for item in group.get("/speakers", search=text)["speakers"]] for text in ("ANA", "_", "%")
    ]
    assert [sorted(names) for names in matches] == [["Ana_1", "anaX1"], ["Ana_1"], []]
    group.delete()


def test_opt_out_wins_race_with_first_enrollment(http, voices):
    audio = [("audio", voices["alto"][0].read_bytes())]
    with ThreadPoolExecutor() as pool:
        for delay_s in np.linspace(0, 0.1, 6):
            url = f"/v1/groups/{uuid.uuid4().hex}"
            enrollment = pool.submit(http.post, f"{url}/speakers/alto/recordings", files=audio)
            time.sleep(delay_s)
            http.put(f"{url}/opt-outs/alto").raise_for_status()
            assert enrollment.result().status_code in (201, 409)
            assert http.get(f"{url}/speakers/alto").status_code == 404


def test_writers_blocked_on_group_lock_do_not_starve_its_holder(group):
    def repeat_opt_out(index):
        deadline, statuses = time.monotonic() + 2.5, set()  # longer than KEYRING_TTL_S, so the keyring is reloaded
        while time.monotonic() < deadline:
            statuses.add(group.http.put(f"{group.url}/opt-outs/{index}").status_code)
        return statuses

    with ThreadPoolExecutor(32) as pool:
        assert set().union(*pool.map(repeat_opt_out, range(32))) == {204}
