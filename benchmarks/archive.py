"""Enrollment from mono calls with prompts, hold music and agents, beside enrollment from the customers' own sides."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import typer

from benchmarks.bank import format_with_interval
from benchmarks.bank_trials import TARGET_TRIALS, enroll_calls, run_trials
from benchmarks.measurement import load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.state.app_state import AppState
from tests.harness.archives import (
    N_AGENT_ENROLLMENT_CALLS,
    ArchivedCall,
    build_bank_archive,
    list_agent_calls,
    list_customer_calls,
)
from tests.harness.audio_files import build_multipart_files
from tests.harness.corpus import NEURAL_SETTINGS
from tests.harness.deployment import open_app_state, start_deployment

N_UNENROLLED_AGENTS = 2


def measure_overlap_seconds(call: ArchivedCall, report: dict[str, Any], labels: tuple[str, ...]) -> float:
    """Return how much of the audio that was taken from `call` has one of `labels`."""
    return sum(
        max(0.0, min(end_s, taken_end_s) - max(start_s, taken_start_s))
        for start_s, end_s, label in call.turns
        for taken_start_s, taken_end_s in report["turns"]
        if label in labels
    )


def measure_archive(http: httpx.Client, state: AppState) -> str:
    agents, customers, archive = list_agent_calls(), list_customer_calls(), build_bank_archive()
    for group in ("agents", "clean", "archive"):
        http.put(f"/v1/groups/{group}", json={"classifiers": []}).raise_for_status()
    for agent in list(agents)[N_UNENROLLED_AGENTS:]:
        enroll_calls(http, "agents", agent, agents[agent][:N_AGENT_ENROLLMENT_CALLS])
    load_score_tool().wait_until_trained(http, "agents")

    def enroll_customer(name: str) -> list[tuple[ArchivedCall, dict[str, Any]]]:
        enroll_calls(http, "clean", name, customers[name])
        files = build_multipart_files(*(call.audio for call in archive[name]))
        response = http.post(f"/v1/groups/archive/speakers/{name}/archive", files=files, params={"agents": "agents"})
        return list(zip(archive[name], response.raise_for_status().json()["calls"], strict=True))

    with ThreadPoolExecutor(2) as pool:
        reports = [pair for pairs in pool.map(enroll_customer, customers) for pair in pairs]

    agent_trials = [(path, claim) for paths in agents.values() for path in paths for claim in customers]
    callers = [claim for _, claim in TARGET_TRIALS]
    rows = []
    for group, label in (("clean", "The customers' own sides"), ("archive", "The mono calls")):
        load_score_tool().wait_until_trained(http, group)
        speakers = http.get(f"/v1/groups/{group}/speakers").raise_for_status().json()["speakers"]
        enrolled_count = sum(speaker["speech_seconds"] > 0 for speaker in speakers)
        frr = format_with_interval(~run_trials(state, group, TARGET_TRIALS), callers)
        agent_far = 100 * run_trials(state, group, agent_trials).mean()
        rows.append([label, f"{enrolled_count} of {len(customers)}", frr, f"{agent_far:.2f}"])

    own, misfiled = (
        [report["status"] == "enrolled" for call, report in reports if call.is_misfiled == is_misfiled]
        for is_misfiled in (False, True)
    )
    customer_seconds, other_seconds = (
        sum(measure_overlap_seconds(call, report, labels) for call, report in reports if report["status"] == "enrolled")
        for labels in (("customer",), ("agent", "prompt", "music"))
    )
    return (
        f"{format_table(['Enrolled from', 'Customers enrolled', 'FRR', 'FAR of agents'], rows)}\n\n"
        f"{sum(own)} of the customers' {len(own)} calls were enrolled, and {sum(misfiled)} of {len(misfiled)} misfiled "
        f"calls.\n{100 * other_seconds / (customer_seconds + other_seconds):.1f}% of the enrolled audio lay outside "
        "the customer's turns."
    )


def main() -> None:
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        publish_results("archive", measure_archive(http, open_app_state(deployment)))


if __name__ == "__main__":
    typer.run(main)
