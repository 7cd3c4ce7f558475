import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import delete, select

from earmark.db.leases import Lease, LeaseLostError
from earmark.db.tables.groups import Group
from earmark.db.tables.training import RefitJob

LEASE = Lease(RefitJob.retry_at)
HOUR = timedelta(hours=1)


class JobTable:
    """Due `RefitJob` rows, isolated from those of other tests."""

    def __init__(self, database):
        self.database = database
        self.ids = []

    def add_jobs(self, job_count):
        with self.database.write() as session:
            groups = [Group(name=uuid.uuid4().hex, settings={}) for _ in range(job_count)]
            session.add_all(groups)
            session.flush()
            session.add_all(RefitJob(group_id=group.id) for group in groups)
        self.ids += [group.id for group in groups]

    def open_acquisition(self, duration=HOUR):
        """Return the context of a transaction that acquires at most one job."""
        statement = select(RefitJob).where(RefitJob.group_id.in_(self.ids)).limit(1)
        return LEASE.acquire_due_rows(self.database, statement, duration)

    def acquire_job(self, duration=HOUR):
        with self.open_acquisition(duration) as (_, rows):
            return rows[0] if rows else None

    def renew_lease(self, job, duration):
        with self.database.write() as session:
            LEASE.set_expiry(LEASE.lock_row(session, job), duration)


@pytest.fixture
def jobs(context):
    job_table = JobTable(context.database)
    job_table.add_jobs(1)
    yield job_table
    with context.database.write() as session:
        session.execute(delete(Group).where(Group.id.in_(job_table.ids)))


def test_row_is_unavailable_until_lease_expires(jobs, monkeypatch):
    job = jobs.acquire_job()
    assert job.attempts == 1
    assert jobs.acquire_job() is None
    monkeypatch.setattr("earmark.db.leases.get_utc_now", lambda: job.retry_at - timedelta(milliseconds=1))
    assert jobs.acquire_job() is None
    monkeypatch.setattr("earmark.db.leases.get_utc_now", lambda: job.retry_at)
    assert jobs.acquire_job().attempts == 2


def test_expired_lease_can_be_renewed_until_another_acquisition(jobs):
    job = jobs.acquire_job(-HOUR)
    jobs.renew_lease(job, HOUR)
    assert jobs.acquire_job() is None


def test_acquisition_fences_previous_holder(jobs):
    stale_job = jobs.acquire_job(-HOUR)
    current_job = jobs.acquire_job()
    with pytest.raises(LeaseLostError):
        jobs.renew_lease(stale_job, -HOUR)
    assert jobs.acquire_job() is None
    jobs.renew_lease(current_job, -HOUR)
    assert jobs.acquire_job().attempts == 3


def test_deleting_row_loses_lease(jobs):
    job = jobs.acquire_job()
    with jobs.database.write() as session:
        session.execute(delete(RefitJob).filter_by(group_id=job.group_id))
    with pytest.raises(LeaseLostError):
        jobs.renew_lease(job, HOUR)


def test_rolled_back_acquisition_leaves_row_available(jobs):
    with pytest.raises(RuntimeError), jobs.open_acquisition():
        raise RuntimeError
    assert jobs.acquire_job().attempts == 1


def test_uncommitted_acquisition_excludes_second_acquirer(jobs):
    with ThreadPoolExecutor(1) as pool:
        with jobs.open_acquisition() as (_, rows):
            assert len(rows) == 1
            second_acquisition = pool.submit(jobs.acquire_job)
            if jobs.database.is_postgres:  # SKIP LOCKED does not wait for the commit
                assert second_acquisition.result(timeout=30) is None
            else:  # SQLite has one write lock
                with pytest.raises(TimeoutError):
                    second_acquisition.result(timeout=0.2)
        assert second_acquisition.result(timeout=30) is None


def test_concurrent_acquirers_acquire_each_row_once(jobs):
    jobs.add_jobs(29)
    barrier = threading.Barrier(2)

    def acquire_all_jobs():
        barrier.wait(timeout=30)
        return list(iter(jobs.acquire_job, None))

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(acquire_all_jobs) for _ in range(2)]
        acquired_jobs = [job for future in futures for job in future.result()]
    assert sorted(job.group_id for job in acquired_jobs) == sorted(jobs.ids)
    assert {job.attempts for job in acquired_jobs} == {1}
