"""Bank calls through SIPp, 50 at once on two cores, with and without packet loss, compared with uploads.

SIPp replays packet captures through raw sockets, so run this as root or give `sipp` the capability CAP_NET_RAW.
"""

import json
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import httpx
import numpy as np
import typer

from benchmarks.measurement import get_cpu_seconds, load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.cli.local_service import find_free_port
from tests.harness import sipp
from tests.harness.audio_files import build_multipart_files, read_pcm
from tests.harness.call_fingerprints import restart_without_call_fingerprints
from tests.harness.corpus import IMPOSTOR_LABEL, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import Deployment, start_deployment
from tests.harness.siprec import PASSWORD, build_packets, encode_payload, simulate_network

GROUP = "customers"
N_CONCURRENT_CALLS, CALLS_PER_SECOND = 50, 25
LOSS_RATE, MAX_JITTER_S = 0.05, 0.08
THROTTLE_RESET_INTERVAL_S = 3
SIPP_TIMEOUT_S, FINAL_RESULT_TIMEOUT_S = 300, 90
N_UPLOAD_CLIENTS = 3
RULE = {"group": GROUP, "customer": r"^sip:\+", "speaker_header": "X-Speaker", "call_id_header": "X-Call"}
SPEAKER_DIRECTORIES = sorted(SHARED_DIRECTORY.glob("speech/bank/enrol/*"))


class Trial(NamedTuple):
    path: Path
    claim: str

    @property
    def is_target(self) -> bool:
        return self.path.parent.name == self.claim


def list_trials(rng: np.random.Generator) -> list[Trial]:
    """Each enrolled caller claims their own identity, and each impostor a random one. The order is random."""
    paths = sorted(SHARED_DIRECTORY.glob("speech/bank/other-day/*/*"))
    trials = []
    for path in (paths[index] for index in rng.permutation(len(paths))):
        random_speaker = SPEAKER_DIRECTORIES[rng.integers(len(SPEAKER_DIRECTORIES))].name
        trials.append(Trial(path, random_speaker if path.parent.name == IMPOSTOR_LABEL else path.parent.name))
    return trials


def format_error_rates(trials: Sequence[Trial], results: Sequence[dict[str, Any]]) -> list[str]:
    is_target = np.array([trial.is_target for trial in trials])
    is_match = np.array([result.get("decision") == "match" for result in results])
    return [
        f"{errors.mean():.1%} ({errors.sum()} of {len(errors)})" if len(errors) else ""
        for errors in (~is_match[is_target], is_match[~is_target])
    ]


def measure_uploads(http: httpx.Client, trials: Sequence[Trial]) -> list[str]:
    def verify_speaker(trial: Trial) -> Any:
        return http.post(
            f"/v1/groups/{GROUP}/speakers/{trial.claim}/verify",
            params={"evaluation": True},
            files=build_multipart_files(trial.path.read_bytes()),
        ).json()

    with ThreadPoolExecutor(N_UPLOAD_CLIENTS) as executor:
        return format_error_rates(trials, list(executor.map(verify_speaker, trials)))


@contextmanager
def reset_throttles(http: httpx.Client, speakers: set[str]) -> Iterator[None]:
    """Keep the throttle out of the error rates, as `evaluation` does: a speaker has several calls at once."""
    stop_event = threading.Event()

    def send_resets() -> None:
        for speaker in cycle(speakers):
            if stop_event.wait(THROTTLE_RESET_INTERVAL_S / len(speakers)):
                return
            http.delete(f"/v1/groups/{GROUP}/speakers/{speaker}/throttle").raise_for_status()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(send_resets)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def measure_calls(service: Deployment, trials: Sequence[Trial], loss_rate: float, max_jitter_s: float) -> list[str]:
    """A call that is refused or has no result counts as a rejection."""
    restart_without_call_fingerprints(service)
    rng, call_ids = np.random.default_rng(0), [uuid.uuid4().hex for _ in trials]
    with tempfile.TemporaryDirectory() as directory_name, service.create_http_client() as http:
        directory, rows, sent_seconds = Path(directory_name), ["SEQUENTIAL"], 0.0
        capture_paths = [directory / f"{index}.pcap" for index in range(len(trials))]
        for index, trial in enumerate(trials):
            payload = encode_payload(read_pcm([trial.path]))
            arrivals = simulate_network(build_packets(payload), loss_rate, max_jitter_s, rng)
            sipp.write_capture(capture_paths[index], arrivals)
            rows.append(f"{index};{round(1000 * arrivals[-1][0]) + 300};{trial.claim};{call_ids[index]}")
            sent_seconds += len(payload) / 8000
        (directory / "calls.csv").write_text("\n".join([*rows, ""]))
        invite_steps = sipp.build_invite_steps("X-Speaker: [field2]", "X-Call: [field3]")
        steps = [invite_steps, sipp.build_capture_steps(capture_paths), sipp.build_bye_steps()]
        arguments = f"-inf calls.csv -m {len(trials)} -l {N_CONCURRENT_CALLS} -r {CALLS_PER_SECOND}".split()
        arguments += ["-timeout", f"{SIPP_TIMEOUT_S}s"]
        pid, port = service.processes["serve"].pid, int(service.environment["EARMARK_SIPREC_PORT"])
        start_s, start_cpu_s = time.monotonic(), get_cpu_seconds(pid)
        with reset_throttles(http, {trial.claim for trial in trials}):
            statistics = sipp.run_sipp(directory, port, steps, *arguments, allow_failed_calls=True)
            hang_up_s = time.monotonic()
            while "earmark_live_calls 0.0" not in http.get("/metrics").raise_for_status().text:
                if time.monotonic() - hang_up_s > FINAL_RESULT_TIMEOUT_S:
                    break
                time.sleep(0.5)
            end_s = time.monotonic()
        cores_used = (get_cpu_seconds(pid) - start_cpu_s) / (end_s - start_s)
        results = [http.get(f"/v1/groups/{GROUP}/calls/{call_id}").json() for call_id in call_ids]
    lost_fractions = [result["quality"]["lost_fraction"] for result in results if result.get("quality")]
    return [
        *format_error_rates(trials, results),
        str(max(int(row["CurrentCall"]) for row in statistics)),
        f"{sum(result.get('ended_by') == 'end' for result in results)} of {len(trials)}",
        statistics[-1]["FailedCall(C)"],
        statistics[-1]["Retransmissions(C)"],
        f"{sum(result.get('audio_seconds', 0) for result in results) / sent_seconds:.1%}",
        f"{np.mean(lost_fractions):.1%}" if lost_fractions else "",
        f"{end_s - hang_up_s:.1f} s",
        f"{cores_used:.2f}",
    ]


def main(
    speakers: Annotated[list[str] | None, typer.Argument(help="Only these callers; publishes nothing")] = None,
) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # inherited by the service and by SIPp
    trials = [trial for trial in list_trials(np.random.default_rng(0)) if not speakers or trial.claim in speakers]
    settings = {"SIPREC_PORT": str(find_free_port()), "SIPREC_PASSWORD": PASSWORD, "SIPREC_RULES": json.dumps([RULE])}
    with start_deployment(None, NEURAL_SETTINGS | settings) as service, service.create_http_client() as http:
        # Uploads with `evaluation` are not checked for replays, so calls must not be rejected for them either.
        http.put(f"/v1/groups/{GROUP}", json={"classifiers": [], "replays": "flag"}).raise_for_status()
        for directory in (entry for entry in SPEAKER_DIRECTORIES if not speakers or entry.name in speakers):
            files = build_multipart_files(*(path.read_bytes() for path in sorted(directory.iterdir())))
            http.post(f"/v1/groups/{GROUP}/speakers/{directory.name}/recordings", files=files).raise_for_status()
        load_score_tool().wait_until_trained(http, GROUP)
        rows = [
            ["Upload", *measure_uploads(http, trials), *[""] * 8],
            ["SIPREC", *measure_calls(service, trials, 0, 0)],
            ["SIPREC, 5% loss and jitter", *measure_calls(service, trials, LOSS_RATE, MAX_JITTER_S)],
        ]
    header = ["", "FRR", "FAR", "Calls at once", "Completed", "Failed in SIPp", "SIP retransmissions"]
    header += ["Duration received", "Loss reported", "Last BYE to last result", "Cores used"]
    if speakers:
        print(format_table(header, rows))
    else:
        publish_results("siprec", format_table(header, rows))


if __name__ == "__main__":
    typer.run(main)
