"""Calls that change as they go, on real bank calls through the WebSocket."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

from benchmarks.reporting import format_table, publish_results
from earmark.streaming.updates import MAX_CLAIMS
from earmark_client import Client
from tests.harness import call_flow
from tests.harness.call_flow import BANK_DIRECTORY, list_bank_calls, read_mulaw
from tests.harness.corpus import IMPOSTOR_LABEL, NEURAL_SETTINGS
from tests.harness.deployment import start_deployment

GROUP = "customers"
CONCURRENT_CALLS = 4
FALSE_MATCH_RATE = 0.05  # 66 impostors' calls cannot measure the default rate


class Trial(NamedTuple):
    paths: list[Path]
    claims: list[str]
    target: str | None = None  # None for an impostor


def build_row(label: str, outcomes: Iterable[bool]) -> list[str]:
    values = list(outcomes)
    row = [label, f"{sum(values)} of {len(values)} ({100 * np.mean(values):.1f}%)"]
    print(*row, sep=": ", flush=True)
    return row


def main(calls_per_speaker: int = 2) -> None:
    speakers = sorted(path.name for path in (BANK_DIRECTORY / "enrol").iterdir())
    callers = sorted({path.name for path in (BANK_DIRECTORY / "other-day").iterdir()} - {IMPOSTOR_LABEL})
    probes = [(caller, path) for caller in callers for path in list_bank_calls("other-day", caller)[:calls_per_speaker]]
    impostor_paths = list_bank_calls("other-day")
    rng = np.random.default_rng(0)
    trials: dict[str, list[Trial]] = {
        "Their calls on other days verified, with a late claim": [
            Trial([path], [caller], caller) for caller, path in probes
        ],
        "The same, after one wrong claim": [
            Trial([path], [speakers[speakers.index(caller) - 1], caller], caller) for caller, path in probes
        ],
        "The same, after an impostor has spoken first": [
            Trial([impostor_paths[5 * index % len(impostor_paths)], path], [caller], caller)
            for index, (caller, path) in enumerate(probes)
        ],
        f"Impostors matched under any of {MAX_CLAIMS} claims": [
            Trial([path], rng.choice(speakers, MAX_CLAIMS, replace=False).tolist()) for path in impostor_paths
        ],
    }
    with (
        start_deployment(None, NEURAL_SETTINGS) as deployment,
        Client(deployment.url, deployment.key) as client,
        ThreadPoolExecutor(CONCURRENT_CALLS) as executor,
    ):
        # Each probe is sent several times, so no fingerprints are kept.
        client.put_group(GROUP, classifiers=[], false_match_rate=FALSE_MATCH_RATE, replay_days=0, require_consent=True)
        open_call = call_flow.create_websocket_opener(deployment.url, deployment.key)

        def enroll_customer(speaker: str) -> bool:
            audio = read_mulaw(list_bank_calls("enrol", speaker))
            call_flow.run_enrollment_call(client, GROUP, open_call, speaker, audio, claim_fraction=1)
            return client.speaker(GROUP, speaker)["speech_seconds"] > 0

        def run_trial(trial: Trial) -> bool:
            _, matches = call_flow.run_claims_call(client, GROUP, open_call, read_mulaw(trial.paths), trial.claims)
            return trial.target in matches if trial.target else bool(matches)

        def verify_upload(probe: tuple[str, Path]) -> bool:
            return client.verify(GROUP, *probe, evaluation=True)["decision"] == "match"

        rows = [build_row("Customers enrolled after a late claim and consent", executor.map(enroll_customer, speakers))]
        client.wait_until_trained(GROUP)
        rows += [build_row(label, executor.map(run_trial, each)) for label, each in trials.items()]
        rows.append(build_row("For comparison, the customers' calls as uploads", map(verify_upload, probes)))
    publish_results("call-flow", format_table(["", "Calls"], rows))


if __name__ == "__main__":
    typer.run(main)
