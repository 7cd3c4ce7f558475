"""Latency of filtered pages and summaries of decision records on Postgres: `python -m benchmarks.records`."""

import argparse
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

import httpx
import numpy as np
import psutil
import psycopg

from benchmarks.measurement import describe_machine
from benchmarks.reporting import format_table, publish_results
from earmark.base.clock import get_utc_now
from tests.harness.deployment import PostgresCluster, start_deployment, start_temporary_postgres

RECORD_COUNT, SPEAKER_COUNT, PERIOD_DAYS, REPETITION_COUNT = 1_000_000, 10_000, 29, 5
UNVACUUMED_FRACTION = 0.02  # the most that the table's autovacuum settings leave
GROUP_URL = "/v1/groups/customers"
INSERT_SPEAKERS = """
    INSERT INTO speakers (id, group_id, name, revision, erased_revision, created_at)
    SELECT md5(n::text)::uuid, groups.id, 'customer-' || n, 0, 0, groups.created_at
    FROM generate_series(1, %(speaker_count)s) n, groups
"""
INSERT_RECORDS = """
    INSERT INTO answer_records (
        id, group_id, speaker_id, key_id, call, reference, decision, reason, score, false_match_rate, engine, revision,
        model, speech_seconds, at, expires_at, verification, score_threshold, probability, snr_db, clipped_fraction,
        lost_fraction, quality_problems, several_voices, replay, synthetic, watchlist_hit, watchlists, superseded_by,
        mark
    )
    SELECT
        gen_random_uuid(), groups.id,
        (%(speaker_ids)s::uuid[])[1 + floor(random() * %(speaker_count)s)], groups.id,
        CASE WHEN kind < 0.6 THEN 'verify' WHEN kind < 0.9 THEN 'stream' ELSE 'identify' END, 'call-' || n,
        CASE WHEN outcome < 0.85 THEN 'match' WHEN outcome < 0.94 THEN 'unknown' ELSE 'inconclusive' END,
        CASE
            WHEN outcome < 0.93 THEN NULL WHEN outcome < 0.935 THEN 'replay' WHEN outcome < 0.94 THEN 'synthetic_speech'
            WHEN outcome < 0.99 THEN 'more_speech' WHEN outcome < 0.99999 THEN 'several_voices' ELSE 'no_majority'
        END,
        8 * random(), 0.01, 'neural', 1, repeat('0', 64), 4, at, at + interval '30 days', kind < 0.85, 3, random(), 25,
        0, 0, '[]', false, outcome BETWEEN 0.93 AND 0.935, outcome BETWEEN 0.935 AND 0.94, is_hit,
        json_build_array(json_build_object(
            'watchlist', 'fraudsters', 'status', CASE WHEN is_hit THEN 'hit' ELSE 'clear' END, 'cause', NULL
        )),
        CASE WHEN kind BETWEEN 0.6 AND 0.65 THEN gen_random_uuid() END,
        CASE WHEN review < 0.001 THEN 'fraud' WHEN review < 0.003 THEN 'genuine' END
    FROM groups, (
        SELECT
            n, random() AS kind, random() AS outcome, random() AS review, random() < 0.00005 AS is_hit,
            %(start_time)s + n * %(interval)s AS at
        FROM generate_series(%(first)s::int, %(last)s::int) n
    ) draws
"""


def insert_random_records(database_url: str, record_count: int) -> None:
    """Insert decision records of the database's only group, spread over its speakers and the last `PERIOD_DAYS`."""
    period, vacuumed_count = timedelta(days=PERIOD_DAYS), round(record_count * (1 - UNVACUUMED_FRACTION))
    start_time = (get_utc_now() - period).replace(tzinfo=None)
    with psycopg.connect(database_url, autocommit=True) as connection:
        speaker_ids = [speaker_id for (speaker_id,) in connection.execute("SELECT id FROM speakers ORDER BY name")]
        parameters = {
            "speaker_ids": speaker_ids,
            "speaker_count": len(speaker_ids),
            "start_time": start_time,
            "interval": period / record_count,
        }
        connection.execute("ALTER TABLE answer_records SET (autovacuum_enabled = false)")
        connection.execute("SET session_replication_role = replica")  # skips the foreign key checks
        connection.execute("SELECT setseed(0)")
        connection.execute(INSERT_RECORDS, parameters | {"first": 1, "last": vacuumed_count})
        connection.execute("VACUUM ANALYZE")
        connection.execute(INSERT_RECORDS, parameters | {"first": vacuumed_count + 1, "last": record_count})
        connection.execute("CHECKPOINT")


def _list_requests(http: httpx.Client) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield each request's label, path and query."""

    def format_time(days_ago: float) -> str:
        return (get_utc_now() - timedelta(days=days_ago)).isoformat()

    cursor = http.get(f"{GROUP_URL}/answers", params={"until": format_time(PERIOD_DAYS / 2)}).json()["next"]
    for label, query in {
        "no filter": {},
        "halfway through the pages": {"after": cursor},
        "one day's rejections": {"since": format_time(20), "until": format_time(19), "decision": "unknown"},
        "one speaker": {"speaker": "customer-7"},
        "one reference": {"reference": "call-7"},
        "watchlist hits, 5 in 100,000": {"watchlist_hit": "true"},
        "a reason, 1 in 100,000": {"reason": "no_majority"},
        "matches marked as fraud": {"mark": "fraud", "decision": "match"},
        "two common values that never coincide": {"operation": "identify", "verification": "true"},
    }.items():
        yield f"Page: {label}", "/answers", query
    for label, days in {"one day": 1, "one week": 7, "half the records": PERIOD_DAYS / 2}.items():
        yield f"Summary: {label}", "/answers/summary", {"since": format_time(days)}
    yield "Summary: all records", "/answers/summary", {}


def _get_postgres_cpu_seconds(postgres: PostgresCluster) -> float:
    """Include the parallel workers that have exited."""
    postmaster = psutil.Process(int((postgres.directory / "data/postmaster.pid").read_text().split()[0]))
    total_seconds = sum(postmaster.cpu_times()[:4])
    for process in postmaster.children():
        try:
            total_seconds += sum(process.cpu_times()[:2])
        except psutil.NoSuchProcess:
            continue
    return total_seconds


def _measure_request(postgres: PostgresCluster, send_request: Callable[[], httpx.Response]) -> list[int]:
    """Return the median latency, the maximum latency and Postgres's mean CPU time, in ms."""
    latencies_s, cpu_start_s = [], _get_postgres_cpu_seconds(postgres)
    for _ in range(REPETITION_COUNT):
        start_time = time.perf_counter()
        send_request().raise_for_status()
        latencies_s.append(time.perf_counter() - start_time)
    cpu_s = (_get_postgres_cpu_seconds(postgres) - cpu_start_s) / REPETITION_COUNT
    return [round(1000 * seconds) for seconds in (float(np.median(latencies_s)), max(latencies_s), cpu_s)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=RECORD_COUNT, help="Only the default updates the manual.")
    record_count = parser.parse_args().records
    with (
        start_temporary_postgres() as postgres,
        start_deployment(postgres, {}) as deployment,
        deployment.create_http_client() as http,
    ):
        http.put(GROUP_URL).raise_for_status()
        with psycopg.connect(database_url := deployment.environment["EARMARK_DATABASE_URL"]) as connection:
            connection.execute(INSERT_SPEAKERS, {"speaker_count": SPEAKER_COUNT})
        insert_random_records(database_url, record_count)
        rows = [
            [label, *_measure_request(postgres, partial(http.get, GROUP_URL + path, params=query))]
            for label, path, query in _list_requests(http)
        ]
    table = format_table(["Request", "Median, ms", "Slowest, ms", "Postgres CPU, ms"], rows)
    if record_count == RECORD_COUNT:
        publish_results("record-latency", f"{table}\n\nOn {describe_machine()}.")
    else:
        print(table)


if __name__ == "__main__":
    main()
