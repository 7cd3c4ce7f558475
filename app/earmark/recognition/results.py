"""Builds API results from recognition results."""

import math
from typing import Any

from earmark.db.tables.groups import Group
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.evaluation import EvaluationQuery
from earmark.schemas.recognition import Answer, Candidate, DecisionQuery, Quality, RecognitionQuery
from earmark_core.decision.recognizer import RecognitionResult
from earmark_core.features.utterance import SourceDefects, Utterance


def resolve_false_match_rate(group: Group, query: DecisionQuery | EvaluationQuery) -> float:
    """Return the rate in `query`, or the group's rate by default."""
    return query.false_match_rate or group.settings["false_match_rate"]


def get_model_digest(snapshot: ModelSnapshot) -> str:
    return snapshot.training_config.methods[snapshot.training_config.network].features["digest"]


def build_quality(*utterances: Utterance) -> Quality:
    """Return the worst value of each measure among `utterances`."""
    defects = SourceDefects(
        max(utterance.defects.clipped_fraction for utterance in utterances),
        max(utterance.defects.lost_fraction for utterance in utterances),
        any(utterance.defects.is_sample_rate_suspect for utterance in utterances),
    )
    speech_seconds = min(utterance.seconds for utterance in utterances)
    return Quality.from_measurements(speech_seconds, min(utterance.snr_db for utterance in utterances), defects)


def build_decision_fields(
    recognition: RecognitionResult, engine: str, utterance: Utterance, false_match_rate: float
) -> dict[str, Any]:
    return {
        "decision": recognition.decision,
        "reason": recognition.reason,
        "engine": engine,
        "speech_seconds": utterance.seconds,
        "false_match_rate": false_match_rate,
        "lowest_supported_rate": recognition.min_supported_rate,
        "quality": build_quality(utterance),
    }


def build_result(
    group: Group,
    snapshot: ModelSnapshot,
    engine: str,
    recognition: RecognitionResult,
    utterance: Utterance,
    query: RecognitionQuery,
) -> Answer:
    top_columns = (
        column[: query.top_k].tolist()
        for column in (recognition.candidates, recognition.scores, recognition.probabilities)
    )
    candidates = [
        Candidate(speaker=snapshot.names[speaker_index], score=score, probability=probability)
        for speaker_index, score, probability in zip(*top_columns, strict=True)
    ]
    if recognition.score_threshold is not None and math.isfinite(recognition.score_threshold):  # JSON has no infinity
        candidates[0].score_threshold = float(recognition.score_threshold)
    return Answer(
        speaker=candidates[0].speaker if recognition.decision == "match" else None,
        revision=group.trained_revision,
        model=get_model_digest(snapshot),
        candidates=candidates,
        **build_decision_fields(recognition, engine, utterance, resolve_false_match_rate(group, query)),
    )
