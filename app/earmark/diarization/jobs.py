"""Asynchronous diarization jobs. Audio is stored encrypted for any worker to read, and deleted when its job ends."""

import contextlib
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from earmark.access.principals import Principal
from earmark.audio.storage import decode_flac, encode_flac
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode, TooManyRequestsError
from earmark.base.ids import Id
from earmark.db.leases import Lease, LeaseLostError
from earmark.db.queries import build_unexpired_filter, require_group
from earmark.db.tables.diarization import DiarizationJob, JobAudio, JobSpeaker
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.diarization.blocks import AudioBlock
from earmark.diarization.service import AnonymousDiarization, SpeakerIdentity, assign_speaker_names, diarize_blocks
from earmark.fraud.listed_voices import build_listed_filter
from earmark.groups.records import flush_decision_records
from earmark.schemas.diarization import DiarizeQuery, Job
from earmark.state.app_state import AppState

MAX_PENDING_JOBS = 50  # per group
MAX_ATTEMPTS = 3
LEASE_DURATION = timedelta(seconds=60)  # renewed with each block
JOB_LEASE = Lease[DiarizationJob](DiarizationJob.leased_until)
JOB_RETENTION = timedelta(hours=24)
UPLOAD_TIMEOUT = timedelta(minutes=10)
PENDING_STATES = ("queued", "running")
ATTEMPTS_EXHAUSTED_ERROR = ApiError(
    ErrorCode.INTERNAL_ERROR, f"The job failed in all {MAX_ATTEMPTS} attempts; see the worker's log for the cause."
)


def submit_job(
    state: AppState, principal: Principal, group_name: str, blocks: Iterable[AudioBlock], query: DiarizeQuery
) -> Job:
    with state.database.write() as session:
        group = require_group(session, group_name, lock=True)
        pending_conditions = (
            DiarizationJob.state.in_(["receiving", *PENDING_STATES]),
            DiarizationJob.group_id == group.id,
        )
        if session.execute(select(func.count()).where(*pending_conditions)).scalar_one() >= MAX_PENDING_JOBS:
            detail = f"Group {group_name!r} has reached the limit of {MAX_PENDING_JOBS} pending jobs."
            raise TooManyRequestsError(ErrorCode.TOO_MANY_JOBS, detail, timedelta(seconds=60))
        options = {"query": query.model_dump(), "key_id": principal.key_id and principal.key_id.hex}
        job = DiarizationJob(
            group_id=group.id, state="receiving", options=options, expires_at=get_utc_now() + UPLOAD_TIMEOUT
        )
        session.add(job)
    try:
        for block in blocks:
            encrypted_channels = {
                channel: state.cipher.encrypt_value(encode_flac(waveform), job.id)
                for channel, waveform in block.items()
            }
            with _lock_job(state, job) as (session, locked_job):
                for channel, audio in encrypted_channels.items():
                    session.add(JobAudio(job_id=job.id, block=locked_job.n_blocks, channel=channel, audio=audio))
                locked_job.n_blocks += 1
                locked_job.expires_at = get_utc_now() + UPLOAD_TIMEOUT
        with _lock_job(state, job) as (session, locked_job):
            locked_job.state = "queued"
            locked_job.expires_at = get_utc_now() + JOB_RETENTION
            return _build_job_response(state, session, principal, locked_job)
    except LeaseLostError:
        raise ApiError(ErrorCode.GROUP_NOT_FOUND, f"Group {group_name!r} was deleted during the upload.") from None
    except ApiError:
        _delete_job_row(state, job.id)
        raise


def read_job(state: AppState, principal: Principal, group_name: str, job_id: Id) -> tuple[Job, str | None]:
    """Return the job and the `reference` that it was submitted with."""
    with state.database.read() as session:
        job = _require_job(session, group_name, job_id)
        return _build_job_response(state, session, principal, job), job.options["query"]["reference"]


def delete_job(state: AppState, group_name: str, job_id: Id) -> None:
    with state.database.read() as session:
        _require_job(session, group_name, job_id)
    _delete_job_row(state, job_id)


def run_next_job(state: AppState) -> bool:
    """Run the oldest available job, and return whether there was one.

    After an unexpected exception the lease expires, and the job is retried.
    """
    if not (claimed := _claim_job(state)):
        return False
    job, group_name = claimed
    key_id = job.options["key_id"]
    query = DiarizeQuery(**job.options["query"])
    with contextlib.suppress(LeaseLostError):
        try:
            if job.attempts > MAX_ATTEMPTS:
                raise ATTEMPTS_EXHAUSTED_ERROR
            principal = Principal(key_id and Id(key_id))
            blocks = _read_job_blocks(state, job)
            anonymous_result, identities = diarize_blocks(state, principal, group_name, blocks, query)
        except ApiError as api_error:
            # Errors other than 422 may be transient, such as a group that is not trained yet.
            if api_error.status == 422 or job.attempts >= MAX_ATTEMPTS:
                _finish_job(state, job, {}, state="failed", error={"code": api_error.code, "detail": api_error.detail})
        else:
            result = state.cipher.encrypt_value(anonymous_result.model_dump_json().encode(), job.id)
            flush_decision_records(state)
            _finish_job(state, job, identities, state="done", progress=1, result=result)
    return True


def _claim_job(state: AppState) -> tuple[DiarizationJob, str] | None:
    oldest_job_query = (
        select(DiarizationJob)
        .where(DiarizationJob.state.in_(PENDING_STATES), DiarizationJob.expires_at > get_utc_now())
        .order_by(DiarizationJob.created_at)
        .limit(1)
    )
    with JOB_LEASE.acquire_due_rows(state.database, oldest_job_query, LEASE_DURATION) as (session, jobs):
        for job in jobs:
            job.state = "running"
            return job, session.get_one(Group, job.group_id).name
    return None


def _read_job_blocks(state: AppState, job: DiarizationJob) -> Iterator[AudioBlock]:
    for block_index in range(job.n_blocks):
        with _lock_job(state, job) as (session, locked_job):
            locked_job.progress = block_index / job.n_blocks
            JOB_LEASE.set_expiry(locked_job, LEASE_DURATION)
            statement = select(JobAudio).filter_by(job_id=job.id, block=block_index).order_by(JobAudio.channel)
            encrypted_channels = {row.channel: row.audio for row in session.scalars(statement)}
        yield {
            channel: decode_flac(state.cipher.decrypt_value(audio, job.id))
            for channel, audio in encrypted_channels.items()
        }


def _finish_job(
    app_state: AppState, job: DiarizationJob, identities: dict[int, SpeakerIdentity], **values: Any
) -> None:
    """Set the columns in `values`, delete the audio, and link each identity index to its speaker."""
    with _lock_job(app_state, job) as (session, locked_job):
        for name, value in {**values, "expires_at": get_utc_now() + JOB_RETENTION}.items():
            setattr(locked_job, name, value)
        session.execute(delete(JobAudio).filter_by(job_id=job.id))
        for identity_index, (speaker_id, _) in identities.items():
            speaker_query = select(Speaker.id).filter_by(id=speaker_id).with_for_update(read=True, key_share=True)
            if speaker_id and session.scalar(speaker_query):
                session.add(JobSpeaker(job_id=job.id, voice=identity_index, speaker_id=speaker_id))
    app_state.database.checkpoint_wal()


@contextlib.contextmanager
def _lock_job(state: AppState, job: DiarizationJob) -> Iterator[tuple[Session, DiarizationJob]]:
    with state.database.write() as session:
        yield session, JOB_LEASE.lock_row(session, job)


def _delete_job_row(state: AppState, job_id: Id) -> None:
    with state.database.write() as session:
        session.execute(delete(DiarizationJob).filter_by(id=job_id))
    state.database.checkpoint_wal()


def _require_job(session: Session, group_name: str, job_id: Id) -> DiarizationJob:
    statement = select(DiarizationJob).filter_by(id=job_id, group_id=require_group(session, group_name).id)
    statement = statement.where(DiarizationJob.expires_at > get_utc_now(), DiarizationJob.state != "receiving")
    if job := session.scalar(statement):
        return job
    raise ApiError(ErrorCode.JOB_NOT_FOUND, f"There is no job {job_id} in {group_name!r}. Results are kept for a day.")


def _build_job_response(state: AppState, session: Session, principal: Principal, job: DiarizationJob) -> Job:
    result = None
    if job.result:
        anonymous_result = AnonymousDiarization.model_validate_json(state.cipher.decrypt_value(job.result, job.id))
        result = assign_speaker_names(principal, anonymous_result, _read_names(session, job.id, anonymous_result))
    job_fields = {name: getattr(job, name) for name in ("id", "state", "progress", "expires_at", "error")}
    return Job(**job_fields, result=result)


def _read_names(session: Session, job_id: Id, anonymous_result: AnonymousDiarization) -> dict[int, str]:
    """Return the names by identity index, except those of speakers and listed voices that are erased or expired."""
    speaker_query = select(JobSpeaker.voice, Speaker.name).join(Speaker).where(JobSpeaker.job_id == job_id)
    names = dict(session.execute(speaker_query.where(build_unexpired_filter())).all())
    for hit_index, voiceprint_ids in anonymous_result.listed_voiceprint_ids.items():
        name_query = select(ListedVoiceprint.name).where(ListedVoiceprint.id.in_(voiceprint_ids), build_listed_filter())
        if name := session.scalar(name_query.limit(1)):
            names[hit_index] = name
    return names
