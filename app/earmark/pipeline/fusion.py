"""Score fusion for the two `fuse` operations: on a group's classifiers, and on scores supplied in the request."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np

from earmark.base.errors import ApiError, ErrorCode
from earmark.db.tables.groups import Group
from earmark.engines.methods import canonicalize_method_name
from earmark.recognition.results import build_result, resolve_false_match_rate
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.recognition import FusedAnswer, FusedScores, FuseQuery, FuseScores, Opinion, Scored, Scores
from earmark_core.arrays import Floats
from earmark_core.decision.trials import OUT_OF_SET
from earmark_core.features.utterance import Utterance
from earmark_core.fusion.fusion import Fusion


@contextmanager
def _translate_fusion_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ApiError(ErrorCode.INVALID_FUSION, f"Cannot fuse: {error}.") from None


def _build_fusion_config(options: FuseQuery | FuseScores, **overrides: tuple[float, ...]) -> Fusion:
    values: dict[str, Any] = {field.name: getattr(options, field.name) for field in fields(Fusion)} | overrides
    return Fusion(**values)


def _order_by_classifier(
    parameter: str, values: tuple[float, ...] | dict[str, float], classifiers: Sequence[str]
) -> tuple[float, ...]:
    """Return `values` in the order of `classifiers`. The keys of a JSON object have no order for a list to follow."""
    if isinstance(values, dict):
        if values.keys() != set(classifiers):
            raise ValueError(f"`{parameter}` has the keys {sorted(values)}, but `scores` has {list(classifiers)}")
        return tuple(values[classifier] for classifier in classifiers)
    if len(set(values)) > 1:
        example = json.dumps(dict.fromkeys(classifiers, 1), ensure_ascii=False)
        raise ValueError(
            f"`{parameter}` is a list of different values, which is ambiguous because the keys of `scores` have no "
            f"order. Send an object keyed by classifier, such as {example}"
        )
    return values


def _rank_candidates(names: Sequence[str], scores: Floats, top_k: int) -> list[Scored]:
    return [Scored(speaker=names[index], score=scores[index]) for index in np.argsort(-scores, kind="stable")[:top_k]]


def decide_with_fusion(
    query: FuseQuery, group: Group, snapshot: ModelSnapshot, utterance: Utterance, claimed_index: int | None
) -> FusedAnswer:
    """With `query` bound, the `DecisionFunction` that fuses several of the group's classifiers."""
    requested_names = query.classifiers or group.settings["classifiers"]
    classifier_names = list({canonicalize_method_name(name): name for name in requested_names}.values())
    if not classifier_names:
        raise ApiError(ErrorCode.INVALID_FUSION, "The group has no `classifiers` to fuse.")
    with _translate_fusion_errors():
        recognizer, fuser = snapshot.get_fused_recognizer(classifier_names, _build_fusion_config(query))
    recognition = recognizer.decide_identity(utterance, resolve_false_match_rate(group, query), claimed_index)
    ranked_names = [snapshot.names[speaker_index] for speaker_index in recognition.candidates]
    classifier_results = {
        name: Opinion(weight=weight, candidates=_rank_candidates(ranked_names, scores, query.top_k))
        for name, weight, scores in zip(classifier_names, fuser.weights, recognition.subsystem_scores, strict=True)
    }
    result = build_result(group, snapshot, "fusion", recognition, utterance, query)
    return FusedAnswer(**dict(result), rule=fuser.config.rule, classifiers=classifier_results)


def fuse_scores(request: FuseScores) -> FusedScores:
    # Sorted, so that ties do not depend on the order of JSON keys.
    classifiers = sorted(request.scores)
    speakers = sorted(request.scores[classifiers[0]])
    speaker_indices = {speaker: speaker_index for speaker_index, speaker in enumerate(speakers)}

    def build_score_matrix(scores: Scores) -> Floats:
        return np.array([[scores[classifier][speaker] for speaker in speakers] for classifier in classifiers])

    with _translate_fusion_errors():
        fusion_config = _build_fusion_config(
            request,
            weights=_order_by_classifier("weights", request.weights, classifiers),
            alpha=_order_by_classifier("alpha", request.alpha, classifiers),
        )
        if request.examples:
            target_indices = [speaker_indices.get(example.speaker or "", OUT_OF_SET) for example in request.examples]
            example_scores = np.stack([build_score_matrix(example.scores) for example in request.examples], axis=1)
            fuser = fusion_config.fit(example_scores, np.array(target_indices))
        else:
            fuser = fusion_config.build_untrained_fuser(len(classifiers))
        scores = build_score_matrix(request.scores)
        trial_columns = np.arange(len(speakers)) if request.examples else None
        candidates = _rank_candidates(speakers, fuser(scores, trial_columns), request.top_k)
    return FusedScores(
        rule=fuser.config.rule,
        best=None if fuser.should_abstain(scores) else candidates[0].speaker,
        weights=dict(zip(classifiers, fuser.weights.tolist(), strict=True)),
        candidates=candidates,
    )
