"""The headline benchmark: real bank calls from another day than the enrollment, at the default rate, over HTTP."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
import numpy as np
import typer
from scipy import special, stats

from benchmarks.measurement import load_score_tool
from benchmarks.reporting import format_table, publish_results
from benchmarks.throughput import start_peer_service
from earmark_core.arrays import Bools, Floats
from earmark_core.decision.error_rates import compute_cllr, compute_min_dcf
from tests.harness.corpus import IMPOSTOR_LABEL, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import start_deployment

SPEAKER_DIRECTORIES = sorted(SHARED_DIRECTORY.glob("speech/bank/enrol/*"))
PROBE_PATHS = sorted(SHARED_DIRECTORY.glob("speech/bank/other-day/*/*"))
MAX_LLR = 20  # a probability of exactly 0 or 1 would have an infinite cost


@contextmanager
def record_results(http: httpx.Client) -> Iterator[list[dict[str, Any]]]:
    """Collect the bodies of the responses to the scoring tool's requests."""
    results: list[dict[str, Any]] = []

    def record_response(response: httpx.Response) -> None:
        response.read()
        results.append({"decision": None, "candidates": []} | response.json())

    http.event_hooks["response"].append(record_response)
    yield results
    http.event_hooks["response"].remove(record_response)


def format_with_interval(is_error: Bools, callers: Sequence[str]) -> str:
    """Format an error rate in percent, with its 95% interval from a bootstrap over the callers."""
    _, caller_indices = np.unique(callers, return_inverse=True)
    counts = np.bincount(caller_indices, is_error), np.bincount(caller_indices).astype(float)

    def compute_rate(error_counts: Floats, trial_counts: Floats) -> float:
        return float(100 * error_counts.sum() / trial_counts.sum())

    low, high = stats.bootstrap(counts, compute_rate, paired=True, method="percentile", rng=0).confidence_interval
    return f"{compute_rate(*counts):.1f} ({low:.0f}–{high:.0f})"


def measure_identification(http: httpx.Client, group: str) -> dict[str, object]:
    with record_results(http) as results:
        names = [directory.name for directory in SPEAKER_DIRECTORIES]
        metrics = load_score_tool().measure_identification(http, group, names, PROBE_PATHS)
    scores: dict[bool, list[float]] = {True: [], False: []}
    for path, result in zip(PROBE_PATHS, results, strict=True):
        for candidate in result["candidates"]:
            scores[candidate["speaker"] == path.parent.name].append(candidate["score"])
    return {
        "EER": metrics["eer"],
        "minDCF": f"{compute_min_dcf(np.array(scores[True]), np.array(scores[False])):.2f}",
        "Top-1 error": metrics["top1_error"],
        "FNIR at an FPIR of 5": metrics["fnir_at_5"],
        "FNIR": metrics["fnir"],
        "FPIR": metrics["fpir"],
    }


def measure_verification(http: httpx.Client, group: str) -> dict[str, object]:
    score_tool = load_score_tool()
    with record_results(http) as results:
        score_tool.measure_verification(http, group, [directory.name for directory in SPEAKER_DIRECTORIES], PROBE_PATHS)
    trials = [
        (path.name.partition("-")[0] if path.parent.name == IMPOSTOR_LABEL else path.parent.name, is_target)
        for path in PROBE_PATHS
        for is_target in [True] * (path.parent.name != IMPOSTOR_LABEL) + [False] * score_tool.FALSE_CLAIMS_PER_CALL
    ]
    callers, is_target = map(np.array, zip(*trials, strict=True))
    is_match = np.array([result["decision"] == "match" for result in results])
    probabilities = [result["candidates"][0]["probability"] if result["candidates"] else 0.5 for result in results]
    llrs = np.clip(special.logit(probabilities), -MAX_LLR, MAX_LLR)  # the prior odds of a claim are even
    trade_off = http.get(f"/v1/groups/{group}/trade-off").raise_for_status().json()
    estimates = [
        100 * next(point["refused"] for point in trade_off[curve] if point["false_match_rate"] == 0.01)
        for curve in ("verify_rates", "rates")
    ]
    return {
        "FRR": format_with_interval(~is_match[is_target], callers[is_target]),
        "FAR": format_with_interval(is_match[~is_target], callers[~is_target]),
        "Cllr": f"{compute_cllr(llrs[is_target], llrs[~is_target]):.2f}",
        "Estimated FRR": estimates[0],
        "Estimated FNIR": estimates[1],
    }


def main() -> None:
    with start_peer_service() as http:
        metrics = {"The peer": measure_identification(http, load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES))}
    for engine in ("neural", "builtin", "advqsi"):
        with (
            start_deployment(None, NEURAL_SETTINGS if engine == "neural" else {}) as deployment,
            deployment.create_http_client() as http,
        ):
            group = load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES, engine=engine)
            metrics[f"`{engine}`"] = measure_verification(http, group) | measure_identification(http, group)
    for block_name, columns in {
        "headline": ["FRR", "FAR", "EER", "Top-1 error", "FNIR", "FPIR"],
        "bank": ["minDCF", "Cllr", "FNIR at an FPIR of 5", "Estimated FRR", "Estimated FNIR"],
    }.items():
        rows = [[label, *(row.get(column, "") for column in columns)] for label, row in metrics.items()]
        publish_results(block_name, format_table(["", *columns], rows))


if __name__ == "__main__":
    typer.run(main)
