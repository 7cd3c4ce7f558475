import time
import uuid

import numpy as np
import pytest
from sqlalchemy import delete, func, select, update

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.audio.formats import AudioOptions
from earmark.audio.storage import encode_flac
from earmark.audio.waveform import Waveform
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError
from earmark.base.settings import Settings
from earmark.db.connection import Database
from earmark.db.queries import require_group
from earmark.db.tables.diarization import DiarizationJob, JobAudio
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.diarization import blocks, jobs
from earmark.engines.networks import read_current_digests
from earmark.enrollment.speakers import erase_speaker
from earmark.fraud.listed_voices import add_call_to_watchlist
from earmark.fraud.voiceprints import compute_voiceprint, get_extractor
from earmark.groups.service import configure_group, delete_group
from earmark.schemas.cases import ListingRequest
from earmark.schemas.diarization import DiarizeQuery
from earmark.schemas.groups import GroupSettings
from tests.harness.failed_calls import store_failed_calls
from tests.harness.fleet import wait_until

STARTS_S = (10, 250)


@pytest.fixture(scope="module")
def long_call(voices):
    """A 310 s recording in which one speaker talks at each of `STARTS_S`."""
    samples = np.zeros(310 * 8000, np.float32)
    speech_samples = decode_audio(voices["alto"][3].read_bytes()).get_utterance().samples
    for start_s in STARTS_S:
        samples[8000 * start_s :][: len(speech_samples)] = speech_samples
    return encode_flac(Waveform(samples, 8000))


def test_a_long_recording_becomes_a_job_whose_result_omits_erased_speakers(
    group, new_group, voices, long_call, problem
):
    group.put(false_match_rate=0.2).raise_for_status()
    group.enroll_speaker("alto", *voices["alto"][:3], wait=True)
    response = group.post("/diarize", long_call, reference="call-7")
    assert (response.status_code, response.json()["state"]) == (202, "queued")
    job_url, deadline = response.headers["location"], time.monotonic() + 120
    while (job := group.http.get(job_url).json())["state"] in jobs.PENDING_STATES and time.monotonic() < deadline:
        time.sleep(0.1)

    assert (job["state"], job["progress"], job["result"]["seconds"]) == ("done", 1, 310)
    assert [entry["speaker"] for entry in job["result"]["segments"]] == ["alto"] * 2
    assert [entry["start"] for entry in job["result"]["segments"]] == pytest.approx(STARTS_S, abs=0.5)
    assert group.http.get(job_url, params={"format": "rttm"}).text.startswith("SPEAKER call-7 1 ")
    assert problem(group.http.get(job_url.replace(group.name, new_group(group.http).name))) == (404, "job_not_found")

    group.delete("/speakers/alto").raise_for_status()
    assert "alto" not in group.http.get(job_url).text
    group.http.delete(job_url).raise_for_status()
    assert problem(group.http.get(job_url)) == (404, "job_not_found")


def test_a_job_screens_its_voices_and_omits_an_erased_listed_speaker(
    group, new_group, new_key_client, voices, long_call
):
    def summarize_result(http):
        (voice,) = http.get(job_url).json()["result"]["speakers"]
        return voice["speaker"], [(entry["status"], entry["speaker"]) for entry in voice["watchlists"]]

    empty_watchlist, watchlist = new_group(group.http), new_group(group.http, false_match_rate=0.2)
    group.enroll_speaker("victim", *voices["alto"][:3], wait=True)  # a listed voice would be held
    group.put(false_match_rate=0.2, watchlists=[empty_watchlist.name, watchlist.name]).raise_for_status()
    watchlist.enroll_speaker("mallory", *voices["alto"][:3], wait=True)
    job_url = group.wait_until_trained().post("/diarize", long_call).raise_for_status().headers["location"]
    wait_until(lambda: time.sleep(0.1) or group.http.get(job_url).json()["state"] not in jobs.PENDING_STATES)

    assert summarize_result(group.http) == ("unknown 1", [("clear", None), ("hit", "mallory")])
    expected_redacted = ("unknown 1", [("clear", None), ("hit", None)])
    assert summarize_result(new_key_client("identify", scores=True, groups=[group.name])) == expected_redacted
    assert summarize_result(new_key_client("identify")) == expected_redacted
    watchlist.delete("/speakers/mallory").raise_for_status()
    assert summarize_result(group.http) == expected_redacted


def test_a_group_at_its_pending_job_limit_rejects_another(service, group, long_call, problem):
    database_url = service.environment["EARMARK_DATABASE_URL"] or None
    database = Database(Settings(data_dir=service.log_path.parent, database_url=database_url))
    with database.write() as session:
        group_id, expires_at = require_group(session, group.name).id, get_utc_now() + jobs.UPLOAD_TIMEOUT
        # Uploads in progress count toward the limit, and no worker acquires them.
        uploads = [
            DiarizationJob(group_id=group_id, state="receiving", options={}, expires_at=expires_at)
            for _ in range(jobs.MAX_PENDING_JOBS)
        ]
        session.add_all(uploads)
    response = group.post("/diarize", long_call)
    assert (problem(response), response.headers["retry-after"]) == ((429, "too_many_jobs"), "60")

    with database.write() as session:
        session.execute(delete(DiarizationJob).filter_by(id=uploads[0].id))
    database.dispose_engines()
    assert group.post("/diarize", long_call).status_code == 202
    group.delete().raise_for_status()


class JobHarness:
    """A group on a real database with no worker."""

    def __init__(self, state):
        self.state, self.name = state, uuid.uuid4().hex
        configure_group(state, Principal(), self.name, GroupSettings())

    def submit_job(self, audio):
        return jobs.submit_job(
            self.state, Principal(), self.name, blocks.read_blocks(audio, AudioOptions()), DiarizeQuery()
        ).id

    def read_job(self, job_id):
        return jobs.read_job(self.state, Principal(), self.name, job_id)[0]

    def update_job_row(self, job_id, **values):
        with self.state.database.write() as session:
            session.execute(update(DiarizationJob).filter_by(id=job_id).values(**values))

    def count_rows(self, table):
        with self.state.database.read() as session:
            return session.scalar(select(func.count()).select_from(table))


@pytest.fixture
def harness(context):
    return JobHarness(context)


def test_an_expired_lease_is_reacquired_and_the_audio_deleted(harness, long_call):
    job_id = harness.submit_job(long_call)
    assert harness.count_rows(JobAudio) == 3
    abandoned_job, _ = jobs._claim_job(harness.state)
    assert not jobs.run_next_job(harness.state)
    harness.update_job_row(job_id, leased_until=get_utc_now())
    assert jobs.run_next_job(harness.state)
    assert (harness.read_job(job_id).state, harness.count_rows(JobAudio)) == ("done", 0)
    with pytest.raises(jobs.LeaseLostError):
        jobs._finish_job(harness.state, abandoned_job, {}, state="failed")


@pytest.mark.parametrize(("attempts", "code"), [(0, "insufficient_speech"), (jobs.MAX_ATTEMPTS, "internal_error")])
def test_a_failed_job_reports_its_error_and_keeps_no_audio(harness, attempts, code):
    job_id = harness.submit_job(encode_flac(Waveform(np.zeros(8000, np.float32), 8000)))
    harness.update_job_row(job_id, attempts=attempts)
    assert jobs.run_next_job(harness.state)
    job = harness.read_job(job_id)
    assert (job.state, job.error.code, harness.count_rows(JobAudio)) == ("failed", code, 0)


def test_a_job_names_a_listed_voice_until_it_expires(harness, voices):
    state, audio, watchlist = harness.state, voices["alto"][3].read_bytes(), uuid.uuid4().hex
    configure_group(state, Principal(), watchlist, GroupSettings(false_match_rate=0.2))
    configure_group(state, Principal(), harness.name, GroupSettings(failed_call_days=30, watchlists=[watchlist]))
    with state.database.read() as session:
        network = f"builtin:{read_current_digests(session)['builtin']}"
    voiceprint = compute_voiceprint(decode_audio(audio).get_utterance(), get_extractor(state, network))
    (call_id,) = store_failed_calls(state, harness.name, network, [("victim", voiceprint, 10.0)])
    add_call_to_watchlist(state, Principal(), harness.name, call_id, ListingRequest(name="mallory"))
    erase_speaker(state, Principal(), harness.name, "victim")  # it has no recordings to train on
    job_id = harness.submit_job(audio)
    assert jobs.run_next_job(state)

    def summarize_hit():
        (entry,) = harness.read_job(job_id).result.speakers[0].watchlists
        return entry.status, entry.speaker

    assert summarize_hit() == ("hit", "mallory")
    with state.database.write() as session:
        assert b"mallory" not in state.cipher.decrypt_value(session.get_one(DiarizationJob, job_id).result, job_id)
        session.execute(update(ListedVoiceprint).filter_by(name="mallory").values(expires_at=get_utc_now()))
    assert summarize_hit() == ("hit", None)
    for name in (harness.name, watchlist):
        delete_group(state, Principal(), name)


def test_a_recording_over_the_limit_leaves_no_rows(harness, long_call, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_RECORDING_SECONDS", 200)
    n_jobs_before = harness.count_rows(DiarizationJob)
    with pytest.raises(ApiError, match="lasts over 200 s"):
        harness.submit_job(long_call)
    assert (harness.count_rows(DiarizationJob), harness.count_rows(JobAudio)) == (n_jobs_before, 0)


def test_blocks_concatenate_to_the_whole_recording(long_call):
    block_samples = [block[0].samples for block in blocks.read_blocks(long_call, AudioOptions())]
    assert [len(samples) / 8000 for samples in block_samples] == [120, 120, 70]
    assert np.array_equal(np.concatenate(block_samples), decode_audio(long_call).samples)
