"""Write `snapshots/` and `data/` with a released Earmark. The committed files come from commit 1a29b81.

Never regenerate them to make a test pass: they stand for what users already have. To run this against a release,
clone that release, install it into an environment of its own, copy this directory into the clone's `tests/`, and run
in the clone, with Postgres 15's `initdb` and `pg_dump` installed:

    python -m tests.compatibility.generate_fixtures app/earmark/audio/voices

The argument is the directory of synthetic voices; a second one, `sqlite` or `postgres`, selects one database.
For 1a29b81, take this directory from the commit that added it, whose imports match that release's harness.
Then copy `snapshots/` and `data/` back. `data/voice_activity.json` holds the output of the release's speech detector
for the two probes: the labels, the SNR, and the RMS of the normalized samples.

The service writes every row. `prepare_for_storage` then postpones expiry, so that the tests do not depend on the date.
"""

import contextlib
import io
import json
import lzma
import subprocess
import sys
import tarfile
import tempfile
import wave
from pathlib import Path
from typing import Any

import av
import httpx
import numpy as np
import psycopg
from websockets.sync.client import connect

from tests.compatibility.comparison import strip_prose
from tests.compatibility.interfaces import SNAPSHOT_DIRECTORY, read_command_interfaces, read_methods, read_metrics
from tests.compatibility.released_data import (
    DATA_DIRECTORY,
    ENCRYPTION_KEY,
    PENDING_GROUPS,
    execute_sql,
    observe_deployment,
    open_fixture,
    post_probe,
    read_model_versions,
    receive_webhooks,
    request_json,
    run_command,
    wait_for_job,
    wait_for_training,
    wait_until,
)
from tests.harness.deployment import Deployment, PostgresCluster, start_temporary_postgres

SAMPLE_RATE = 8000
FAR_FUTURE = "2100-01-01 00:00:00.000000"
SPEAKERS = ("alto", "baritone", "mezzo")
# Models are as small as their parameters allow, because encrypted arrays do not compress.
ADVQSI = {"codebook_size": 4, "general_size": 8, "n_subspaces": 2, "n_channels": 2, "max_steps": 3}
SMALL_MFCC = {"n_coefficients": 3, "deltas": 0}
NEURAL_NETWORK = {"n_units": 8, "n_layers": 1, "steps": 20, "speaker_steps": 10}
CLASSIFIER_PARAMETERS = {
    "vq": {"codebook_size": 2},
    "tree": {"n_trees": 1, "depth": 2, "max_frames": 100, "features": SMALL_MFCC},
    "ntn": {"n_trees": 1, "depth": 2, "max_frames": 100, "features": SMALL_MFCC},
    "mlp": NEURAL_NETWORK,
    "rbf": {"n_kernels": 8, "speaker_steps": 10},
    "tdnn": NEURAL_NETWORK,
    "knn": {"k": 2, "max_frames": 20},
    "nn-distance": {"max_frames": 20},
    "bayes": {},
    "parzen": {"n_samples": 8},
    "gmm": {"n_components": 2, "max_steps": 2},
    "gmm-ubm": {"n_components": 2, "n_backgrounds": 1, "n_channels": 2, "max_steps": 2},
    "dhmm": {"n_states": 2, "n_symbols": 4, "max_steps": 2},
    "hmm": {"n_states": 2, "n_components": 1, "max_steps": 2},
    "tsvq": {"breadth": 2, "depth": 2},
    "dvqsi": {"codebook_size": 4, "n_subspaces": 2},
    "dvqsi-u": {"codebook_size": 4, "n_subspaces": 2},
    "lvq": {"codebook_size": 2, "steps_per_speaker": 20},
    "gvq": {"codebook_size": 2, "steps_per_speaker": 20},
    "vq:lpcc": {"affine_mapping": {}},
    "vq:lsf": {"cohort_normalisation": {}},
}
FRONT_ENDS = ("filterbank", "lpc", "parcor", "lar", "lsf", "lpcc", "acw", "pfl", "pfcms", "areas", "impulse")


def load_samples(path: Path) -> np.ndarray:
    """Decode at most 3.5 s, at 8 kHz and 9 bits, which keeps the stored FLAC small."""
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    with av.open(path) as container:
        frames = [output.to_ndarray()[0] for frame in container.decode(audio=0) for output in resampler.resample(frame)]
    return (np.rint(np.concatenate(frames)[:28000] / 128).clip(-255, 255) * 128).astype("<i2")


def encode_wav(samples: np.ndarray) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


class FixtureWriter:
    """Fills a running deployment through its API."""

    def __init__(self, deployment: Deployment, voices_directory: Path) -> None:
        self.deployment, self.voices_directory = deployment, voices_directory
        self.client: httpx.Client = deployment.create_http_client()
        self.manifest: dict[str, Any] = {"pending_groups": [], "jobs": [], "api_keys": {}}

    def upload_clips(self, path: str, *clips: str, **query: Any) -> Any:
        files = [("audio", encode_wav(load_samples(self.voices_directory / f"{clip}.opus"))) for clip in clips]
        return request_json(self.client, "POST", f"groups/{path}", files=files, params=query)

    def create_group(self, name: str, speakers: tuple[str, ...], clip_count: int, **settings: Any) -> None:
        request_json(self.client, "PUT", f"groups/{name}", json={"classifiers": [], **settings})
        for speaker in speakers:
            clips = [f"enrol/synthetic-{speaker}/{index + 1}" for index in range(clip_count)]
            self.upload_clips(f"{name}/speakers/{speaker}/recordings", *clips, reference="source-1")

    def submit_job(self) -> str:
        """Only a recording of over five minutes becomes a job; digital silence costs no space."""
        clips = [load_samples(self.voices_directory / f"calls/synthetic-{name}/2.opus") for name in SPEAKERS[:2]]
        files = {"audio": encode_wav(np.concatenate([*clips, np.zeros(300 * SAMPLE_RATE, "<i2")]))}
        job_id = request_json(self.client, "POST", "groups/customers/diarize", files=files)["id"]
        self.manifest["jobs"].append(job_id)
        return job_id

    def add_customers(self) -> None:
        client = self.client
        self.create_group("watchlist", ("mezzo",), 1, false_match_rate=0.001, replays="flag", replay_days=0)
        self.upload_clips("watchlist/speakers/alto/recordings", "enrol/synthetic-baritone/4")
        self.create_group(
            "customers",
            SPEAKERS,
            2,
            false_match_rate=0.05,
            classifiers=["advqsi:mfcc", "advqsi:lar"],
            parameters={
                "advqsi": ADVQSI,
                "advqsi:mfcc": {"features": {"n_coefficients": 6, "deltas": 0}},
                "advqsi:lar": {"features": {"order": 4, "deltas": 0}},
            },
            watchlists=["watchlist"],
            replay_days=3650,
        )
        terms = {"consent": "form-17", "consented_at": "2025-01-31", "expires_at": "2099-12-31"}
        request_json(client, "PATCH", "groups/customers/speakers/alto", json=terms)
        self.upload_clips("customers/speakers/opted-out/recordings", "calls/unknown/2", wait=True)
        request_json(client, "DELETE", "groups/customers/speakers/opted-out", params={"opt_out": True})
        wait_for_training(client, "customers")
        held = self.upload_clips("customers/speakers/mezzo/recordings", "calls/unknown/2")
        assert held["recordings"][0]["held"], held
        self.upload_clips("customers/labelled-calls", "calls/synthetic-mezzo/1", speaker="mezzo")
        self.upload_clips("customers/labelled-calls", "calls/unknown/2", stranger=True)
        for group in ("customers", "watchlist"):
            wait_for_training(client, group)

        for name in ("active", "revoked"):
            permissions = {"name": name, "scopes": ["identify"], "groups": ["customers"], "calls_per_minute": 600}
            key = request_json(client, "POST", "keys", json=permissions)
            self.manifest["api_keys"][name] = key["key"]
            client.get("/v1/key", headers={"Authorization": f"Bearer {key['key']}"}).raise_for_status()
        request_json(client, "DELETE", f"keys/{key['id']}")
        post_probe(client, "customers/speakers/alto/verify", "alto", reference="call-1")
        post_probe(client, "customers/speakers/baritone/verify", "impostor", reference="call-1")
        post_probe(client, "customers/identify", "impostor", reference="call-1")
        self.add_calls()
        wait_for_job(client, self.submit_job())

    def add_calls(self) -> None:
        """Add an ended call with undelivered webhooks, and a registered call that has not begun."""
        with receive_webhooks(503) as (url, requests):
            webhook = request_json(self.client, "PUT", "groups/customers/webhook", json={"url": url})
            self.manifest["webhook_secret"] = webhook["secret"]
            stream_url = f"ws{self.deployment.url[4:]}/v1/groups/customers/stream"
            headers = {"Authorization": self.client.headers["Authorization"]}
            query = f"call_id=ended&encoding=s16le&sample_rate={SAMPLE_RATE}"
            with connect(f"{stream_url}?{query}", additional_headers=headers, proxy=None) as socket:
                socket.send(load_samples(self.voices_directory / "calls/synthetic-alto/2.opus").tobytes())
                socket.recv(30)
            wait_until(lambda: request_json(self.client, "GET", "groups/customers/calls/ended")["state"] == "ended")
            wait_until(lambda: requests)

            def postpone_deliveries() -> bool:
                due_times = execute_sql(self.deployment, "SELECT due_at FROM webhook_deliveries")
                execute_sql(self.deployment, f"UPDATE webhook_deliveries SET due_at = '{FAR_FUTURE}'")
                return all(str(due_at).startswith("2100") for (due_at,) in due_times)

            wait_until(postpone_deliveries)
        request_json(self.client, "POST", "groups/customers/calls", json={"call_id": "waiting", "speaker": "alto"})

    def add_classifier_groups(self) -> None:
        classifiers = [name for name in CLASSIFIER_PARAMETERS if ":" not in name]
        classifiers += [*(f"vq:{front_end}" for front_end in FRONT_ENDS), "vq:mfcc:1of2"]
        self.create_group(
            "classifiers", SPEAKERS[:2], 2, engine="vq", classifiers=classifiers, parameters=CLASSIFIER_PARAMETERS
        )
        wait_for_training(self.client, "classifiers")
        parameters = {"dtw": {"n_frames": 8}, "passphrase": {"features": SMALL_MFCC}}
        self.create_group("passphrase", SPEAKERS[:1], 3, mode="passphrase", classifiers=["dtw"], parameters=parameters)
        wait_for_training(self.client, "passphrase")

    def add_pending_work(self) -> None:
        """Leave a running and a queued Procrastinate job, two untrained groups and a queued diarization job."""
        deployment = self.deployment

        def kill_worker() -> None:
            worker = deployment.processes.pop("worker")
            worker.kill()
            worker.wait()

        kill_worker()
        for group in PENDING_GROUPS:
            self.create_group(group, SPEAKERS[:1], 1)
        with psycopg.connect(deployment.environment["EARMARK_DATABASE_URL"]) as connection:
            connection.execute("SELECT 1 FROM groups WHERE name LIKE 'pending-%' FOR UPDATE")  # blocks the first job
            deployment.spawn_command("worker")
            statement = "SELECT status::text FROM procrastinate_jobs ORDER BY 1"
            wait_until(lambda: execute_sql(deployment, statement) == [("doing",), ("todo",)])
            kill_worker()
        self.submit_job()
        self.manifest["pending_groups"] = PENDING_GROUPS

    def prepare_for_storage(self) -> dict[str, Any]:
        """Stop the service, postpone expiry and remove host names. Return the manifest."""
        self.client.close()
        self.deployment.kill_processes()
        for table, column in [
            ("answer_records", "expires_at"),
            ("diarisation_jobs", "expires_at"),
            ("fingerprints", "expires_at"),
            ("groups", "refit_due_at"),
            ("live_calls", "due_at"),
            ("webhook_deliveries", "due_at"),
        ]:
            execute_sql(self.deployment, f"UPDATE {table} SET {column} = '{FAR_FUTURE}' WHERE {column} IS NOT NULL")
        execute_sql(self.deployment, "UPDATE workers SET host = 'worker'")
        execute_sql(self.deployment, "UPDATE webhooks SET url = 'https://receiver.invalid/'")
        execute_sql(self.deployment, "VACUUM")
        return self.manifest | {"model_versions": read_model_versions(self.deployment)}


def write_sqlite_fixture(directory: Path, voices_directory: Path) -> dict[str, Any]:
    with Deployment(directory, None) as deployment:
        writer = FixtureWriter(deployment, voices_directory)
        writer.add_customers()
        writer.add_classifier_groups()
        manifest = writer.prepare_for_storage()

    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        # `models` holds only a copy of the shipped weights, which the service writes again when it starts.
        if member.name in ("./service.log", "./models"):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(DATA_DIRECTORY / "sqlite.tar.xz", "w:xz") as archive:
        archive.add(directory, ".", filter=filter_member)
    return manifest


def write_postgres_fixtures(directory: Path, voices_directory: Path, postgres: PostgresCluster) -> dict[str, Any]:
    """Write the dump and the backup, which hold the same rows."""
    with Deployment(directory, postgres, {"ENCRYPTION_KEY": ENCRYPTION_KEY}) as deployment:
        writer = FixtureWriter(deployment, voices_directory)
        writer.add_customers()
        writer.add_pending_work()
        manifest = writer.prepare_for_storage()
        (DATA_DIRECTORY / "backup.earmark").unlink(missing_ok=True)
        run_command(deployment, "export", str(DATA_DIRECTORY / "backup.earmark"))
        (DATA_DIRECTORY / "backup.earmark").chmod(0o644)
    url = deployment.environment["EARMARK_DATABASE_URL"]
    dump = subprocess.check_output(["pg_dump", "--no-owner", "--no-privileges", "--column-inserts", url])
    lines = [line for line in dump.splitlines(keepends=True) if not line.startswith((b"--", b"\\"))]  # psql commands
    (DATA_DIRECTORY / "postgres.sql.xz").write_bytes(lzma.compress(b"".join(lines)))
    return manifest


def write_snapshots(deployment: Deployment) -> None:
    with deployment.create_http_client() as client:
        openapi = strip_prose(client.get("/openapi.json").json())
        snapshots = {"openapi": openapi, "methods": read_methods(client), "metrics": read_metrics(client, openapi)}
    for name, snapshot in (snapshots | read_command_interfaces()).items():
        write_json(SNAPSHOT_DIRECTORY / f"{name}.json", snapshot)


def generate_fixtures(voices_directory: Path, databases: list[str]) -> None:
    DATA_DIRECTORY.mkdir(exist_ok=True)
    SNAPSHOT_DIRECTORY.mkdir(exist_ok=True)
    for probe, clip in {"alto": "synthetic-alto", "impostor": "unknown"}.items():
        samples = load_samples(voices_directory / "calls" / clip / "1.opus")
        (DATA_DIRECTORY / f"{probe}.wav").write_bytes(encode_wav(samples))
    with contextlib.ExitStack() as stack:

        def create_directory() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        for name in databases:
            if name == "sqlite":
                postgres, manifest = None, write_sqlite_fixture(create_directory(), voices_directory)
            else:
                postgres = stack.enter_context(start_temporary_postgres())
                manifest = write_postgres_fixtures(create_directory(), voices_directory, postgres)
            with open_fixture(name, create_directory(), postgres) as deployment:
                expected = {"manifest": manifest, **observe_deployment(deployment, manifest)}
                write_json(DATA_DIRECTORY / f"{name}.expected.json", expected)
                if name == "sqlite":
                    write_snapshots(deployment)


if __name__ == "__main__":
    generate_fixtures(Path(sys.argv[1]), sys.argv[2:] or ["sqlite", "postgres"])
