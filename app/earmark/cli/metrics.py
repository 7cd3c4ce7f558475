"""Error rates over labeled probes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from earmark_client import Answer
from earmark_core.arrays import Floats
from earmark_core.decision.error_rates import BinomialRate, compute_eer

MISSING_SCORE = -np.finfo(float).max


@dataclass(frozen=True)
class Probe:
    caller: str | None  # None for an impostor
    result: Answer | None  # None if the service rejected the audio

    @property
    def top_candidate(self) -> str | None:
        return self.result["candidates"][0]["speaker"] if self.result and self.result["candidates"] else None

    @property
    def identified_speaker(self) -> str | None:
        return self.result["speaker"] if self.result else None


@dataclass(frozen=True)
class EvaluationMetrics:
    rates: dict[str, BinomialRate]
    target_scores: Floats
    impostor_scores: Floats

    @property
    def has_det_curve(self) -> bool:
        return bool(self.target_scores.size and self.impostor_scores.size)

    def summarize_rates(self) -> dict[str, dict[str, Any]]:
        summary: dict[str, dict[str, Any]] = {
            name: {"rate": rate.value, "interval": rate.confidence_interval, "count": rate.count, "total": rate.total}
            for name, rate in self.rates.items()
            if rate.total
        }
        if self.has_det_curve:
            eer = compute_eer(self.target_scores, self.impostor_scores)
            # The smaller of the two trial counts limits the precision of the EER.
            design_effect = self.rates["refused"].design_effect
            n_trials = min(self.target_scores.size, self.impostor_scores.size)
            interval = BinomialRate(round(eer * n_trials), n_trials, design_effect).confidence_interval
            summary["eer"] = {"rate": eer, "interval": interval}
        return summary


def compute_metrics(probes: Sequence[Probe], speakers: Sequence[str]) -> EvaluationMetrics:
    """Compute rates and trial scores. A target probe with rejected audio is a top-1 error and a false negative."""
    speaker_indices = {name: index for index, name in enumerate(speakers)}
    scores = np.full((len(probes), len(speakers)), MISSING_SCORE)
    target_mask = np.zeros(scores.shape, bool)
    for probe_index, probe in enumerate(probes):
        if probe.caller:
            target_mask[probe_index, speaker_indices[probe.caller]] = True
        for candidate in probe.result["candidates"] if probe.result else ():
            scores[probe_index, speaker_indices[candidate["speaker"]]] = candidate["score"]
    target_probes = [probe for probe in probes if probe.caller]
    caller_indices = target_mask.nonzero()[1]
    target_events = {
        "accuracy": [probe.top_candidate == probe.caller for probe in target_probes],
        "refused": [probe.identified_speaker != probe.caller for probe in target_probes],
        "misnamed": [probe.identified_speaker not in (None, probe.caller) for probe in target_probes],
    }
    independent_events = {
        "admitted": [probe.identified_speaker is not None for probe in probes if not probe.caller],
        "unusable": [probe.result is None for probe in probes],
    }
    rates = {
        name: BinomialRate.from_clusters(np.array(events), caller_indices) for name, events in target_events.items()
    } | {name: BinomialRate.from_events(np.array(events)) for name, events in independent_events.items()}
    return EvaluationMetrics(rates, scores[target_mask], scores[~target_mask])
