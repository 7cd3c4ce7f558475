"""Measured against stated false match rate, and calibration of the probabilities, over HTTP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx
import matplotlib
import numpy as np
import typer
from matplotlib.figure import Figure

from benchmarks.measurement import load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.audio.decode import decode_audio
from earmark_core.arrays import Bools, Floats
from earmark_core.decision.error_rates import compute_expected_calibration_error, compute_reliability_curve
from earmark_core.features.utterance import RATE_HZ
from tests.harness.audio_files import build_multipart_files, encode_wav
from tests.harness.corpus import CALLS_DIRECTORY, IMPOSTOR_LABEL, NEURAL_SETTINGS
from tests.harness.deployment import start_deployment
from tests.harness.paths import DOCS_DIRECTORY

SMALL_GROUPS = ((10, 3), (3, 11), (1, 35))  # (group size, group count)
N_IMPOSTOR_CALLS_PER_SIZE = 360  # divided among the groups of that size


@dataclass(frozen=True)
class TrialResults:
    is_enrolled: Bools
    is_correct: Bools  # the top candidate is the target
    is_match: Bools
    probabilities: Floats

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[bool, bool, bool, float]]) -> TrialResults:
        return cls(*map(np.array, zip(*rows, strict=True)))

    @property
    def calibration_error(self) -> float:
        return compute_expected_calibration_error(self.probabilities, self.is_correct)

    def compute_metrics(self) -> list[object]:
        top1_error, fnir = (
            100 * np.mean(~is_success[self.is_enrolled])
            for is_success in (self.is_correct, self.is_correct & self.is_match)
        )
        return [top1_error, 100 * np.mean(self.is_match[~self.is_enrolled]), fnir, f"{self.calibration_error:.3f}"]


@cache
def _read_audio(path: Path, seconds: float | None) -> bytes:
    data = path.read_bytes()
    return encode_wav(decode_audio(data).samples[: int(seconds * RATE_HZ)]) if seconds else data


def run_trials(
    http: httpx.Client, url: str, probe_paths: Sequence[Path], seconds: float | None = None, **query: Any
) -> list[tuple[bool, bool, bool, float]]:
    """Return a row of `TrialResults` per probe, truncated to `seconds` if given.

    A probe rejected with `insufficient_speech` counts as a top-1 error, as in score.py.
    """
    rows = []
    for path in probe_paths:
        files = build_multipart_files(_read_audio(path, seconds))
        response = http.post(url, files=files, params={"false_match_rate": 0.05} | query)
        true_speaker = path.parent.name
        is_enrolled = true_speaker != IMPOSTOR_LABEL
        if response.status_code == 422 and response.json()["code"] == "insufficient_speech":
            rows.append((is_enrolled, False, False, 0.0))
            continue
        result = response.raise_for_status().json()
        top_candidate = result["candidates"][0]
        is_correct = top_candidate["speaker"] == true_speaker
        rows.append((is_enrolled, is_correct, result["decision"] == "match", top_candidate["probability"]))
    return rows


def enroll_group(http: httpx.Client, engine: str, speaker_directories: Sequence[Path]) -> str:
    settings: dict[str, object] = {} if engine in ("fuse", "builtin") else {"engine": engine, "classifiers": []}
    return f"/v1/groups/{load_score_tool().enroll_group(http, speaker_directories, **settings)}"


def measure_calibration(http: httpx.Client, engine: str) -> dict[str, TrialResults]:
    speakers = sorted(CALLS_DIRECTORY.glob("enrol/*"))
    results_by_condition = {}
    landline, mobile = (sorted(CALLS_DIRECTORY.glob(f"{channel}/*/*")) for channel in ("landline", "mobile"))
    impostor_paths = [path for path in landline if path.parent.name == IMPOSTOR_LABEL]
    endpoint = "/fuse" if engine == "fuse" else "/identify"
    group_url = enroll_group(http, engine, speakers)
    results_by_condition["35 speakers, landline"] = run_trials(http, group_url + endpoint, landline)
    results_by_condition["35 speakers, mobile"] = run_trials(http, group_url + endpoint, mobile)
    results_by_condition["Landline at a rate of 0.01"] = run_trials(
        http, group_url + endpoint, landline, false_match_rate=0.01
    )
    for seconds in (2, 1):
        results_by_condition[f"Landline cut to {seconds} s"] = run_trials(http, group_url + endpoint, landline, seconds)
    if engine == "fuse":
        return {name: TrialResults.from_rows(rows) for name, rows in results_by_condition.items()}
    results_by_condition["`verify`, landline"] = [
        row
        for index, speaker in enumerate(speakers)
        for row in run_trials(
            http,
            f"{group_url}/speakers/{speaker.name}/verify",
            [*sorted((CALLS_DIRECTORY / "landline" / speaker.name).iterdir()), *impostor_paths[index % 10 :: 10]],
            evaluation=True,
        )
    ]
    wideband_group_url = enroll_group(http, engine, sorted(CALLS_DIRECTORY.glob("enrol-wideband/*")))
    results_by_condition["Enrolled at 16 kHz, landline"] = run_trials(http, wideband_group_url + endpoint, landline)
    for size, n_groups in SMALL_GROUPS:
        rows = []
        stride = round(n_groups * len(impostor_paths) / N_IMPOSTOR_CALLS_PER_SIZE)
        shuffled_indices = np.random.default_rng(size).permutation(len(speakers))
        for index, speaker_indices in enumerate(shuffled_indices[: size * n_groups].reshape(-1, size)):
            group_speakers = [speakers[speaker_index] for speaker_index in speaker_indices]
            names = {speaker.name for speaker in group_speakers}
            probe_paths = [path for path in landline if path.parent.name in names]
            probe_paths += impostor_paths[index % stride :: stride]
            rows += run_trials(http, enroll_group(http, engine, group_speakers) + endpoint, probe_paths)
        results_by_condition[f"{n_groups} groups of {size}, landline"] = rows
    return {name: TrialResults.from_rows(rows) for name, rows in results_by_condition.items()}


def plot_reliability(results_by_condition: dict[str, TrialResults]) -> None:
    axes = (figure := Figure(figsize=(4.6, 4.2), layout="constrained")).subplots()
    axes.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    for name in ("35 speakers, landline", "35 speakers, mobile", "Landline cut to 1 s"):
        bin_fractions, predicted, observed = compute_reliability_curve(
            results_by_condition[name].probabilities, results_by_condition[name].is_correct, n_bins=5
        )
        axes.plot(predicted, observed, label=name)
        axes.scatter(predicted, observed, s=10 + 300 * bin_fractions)
    axes.set(xlabel="Stated probability of the best candidate", ylabel="Share that was right")
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(DOCS_DIRECTORY / "images/reliability.svg", metadata={"Date": None, "Creator": None})


def main(engines: list[str] = typer.Argument(["neural", "builtin", "advqsi", "fuse"])) -> None:  # noqa: B008
    for engine in engines:
        with (
            start_deployment(None, NEURAL_SETTINGS if engine == "neural" else {}) as deployment,
            deployment.create_http_client() as http,
        ):
            results_by_condition = measure_calibration(http, engine)
        rows = [[name, *results.compute_metrics()] for name, results in results_by_condition.items()]
        header = [f"`{engine}`", "Top-1 error", "FPIR", "FNIR", "ECE"]
        publish_results(f"calibration-{engine}", format_table(header, rows))
        if engine == "neural":
            plot_reliability(results_by_condition)


if __name__ == "__main__":
    typer.run(main)
