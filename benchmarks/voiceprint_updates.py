"""The other-day FRR on real bank calls, with and without `update_voiceprints`."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, zip_longest
from pathlib import Path

import httpx
import numpy as np
import typer

from benchmarks.bank import PROBE_PATHS, SPEAKER_DIRECTORIES, format_with_interval
from benchmarks.bank_trials import DEFAULT_RATE, TARGET_TRIALS, Trial, enroll_calls, run_trials
from benchmarks.measurement import load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.recognition.cache import get_current_snapshot
from earmark.state.app_state import AppState
from earmark_core.arrays import Bools
from tests.harness.archives import load_utterance
from tests.harness.audio_files import build_multipart_files
from tests.harness.corpus import IMPOSTOR_LABEL, NEURAL_SETTINGS
from tests.harness.deployment import open_app_state, start_deployment

GROUP = "customers"
SPEAKERS = [directory.name for directory in SPEAKER_DIRECTORIES]
FALSE_TRIALS = [(path, claim) for path in PROBE_PATHS for claim in SPEAKERS if claim != path.parent.name]
BASELINE_RATES = (DEFAULT_RATE, 0.02, 0.04)


def verify_call(http: httpx.Client, trial: Trial) -> bool:
    path, claim = trial
    url = f"/v1/groups/{GROUP}/speakers/{claim}"
    files = build_multipart_files(path.read_bytes())
    result = http.post(f"{url}/verify", files=files, params={"reference": f"{path.parent.name}/{path.name}"})
    http.delete(f"{url}/throttle").raise_for_status()  # so that every trial gets a decision
    return bool(result.raise_for_status().json()["decision"] == "match")


def find_closest_speaker(state: AppState, path: Path) -> str:
    snapshot = get_current_snapshot(state, GROUP)[1]
    return snapshot.names[snapshot.default_recognizer.decide_identity(load_utterance(path), DEFAULT_RATE).candidates[0]]


def format_row(label: str, is_target_match: Bools, is_false_match: Bools) -> list[object]:
    callers = [claim for _, claim in TARGET_TRIALS]
    days = [(claim, path.name[: len("2020-01-31")]) for path, claim in TARGET_TRIALS]
    is_first_call = np.array([days.index(day) == index for index, day in enumerate(days)])
    first_call_errors = f"{np.sum(~is_target_match[is_first_call])} of {is_first_call.sum()}"
    far = f"{100 * is_false_match.mean():.2f}"
    return [label, format_with_interval(~is_target_match, callers), first_call_errors, far]


def measure_updates(http: httpx.Client, state: AppState) -> str:
    """Each call is decided before it can update a voiceprint. The FAR is that of the final voiceprints."""
    http.put(f"/v1/groups/{GROUP}", json={"classifiers": [], "update_voiceprints": True}).raise_for_status()
    for directory in SPEAKER_DIRECTORIES:
        enroll_calls(http, GROUP, directory.name, sorted(directory.iterdir()))
    load_score_tool().wait_until_trained(http, GROUP)
    baselines = {
        rate: (run_trials(state, GROUP, TARGET_TRIALS, rate), run_trials(state, GROUP, FALSE_TRIALS, rate))
        for rate in BASELINE_RATES
    }
    impostor_paths = [path for path in PROBE_PATHS if path.parent.name == IMPOSTOR_LABEL]
    attacks = [(path, find_closest_speaker(state, path)) for path in impostor_paths]
    trials_by_speaker = [list(trials) for _, trials in groupby(TARGET_TRIALS, lambda trial: trial[1])]
    is_match: dict[Trial, bool] = {}
    with ThreadPoolExecutor(2) as pool:
        for trial in attacks:  # first, while every speaker has room for an update
            verify_call(http, trial)
        for round_trials in zip_longest(*trials_by_speaker):
            trials = list(filter(None, round_trials))
            is_match |= zip(trials, pool.map(lambda trial: verify_call(http, trial), trials), strict=True)
            load_score_tool().wait_until_trained(http, GROUP)
    is_false_match = run_trials(state, GROUP, FALSE_TRIALS)

    is_own_update = [
        recording["reference"].startswith(f"{speaker}/")
        for speaker in SPEAKERS
        for recording in http.get(f"/v1/groups/{GROUP}/speakers/{speaker}").json()["recordings"]
        if "voiceprint_update" in recording["flags"]
    ]
    rows = [format_row("On", np.array([is_match[trial] for trial in TARGET_TRIALS]), is_false_match)]
    rows += [format_row(f"Off, at a rate of {rate}", *baselines[rate]) for rate in BASELINE_RATES]
    table = format_table(["Updates", "FRR", "Rejected first calls of a day", "FAR"], rows)
    return f"{table}\n\nOf {len(is_own_update)} updates, {is_own_update.count(False)} came from an impostor."


def main() -> None:
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        publish_results("voiceprint-updates", measure_updates(http, open_app_state(deployment)))


if __name__ == "__main__":
    typer.run(main)
