"""Recognition without a group: the default subsystem, and one-to-one comparison."""

from dataclasses import replace

import numpy as np

from earmark.engines.networks import read_current_digests
from earmark.engines.training_config import build_training_config
from earmark.recognition.results import build_decision_fields, build_quality
from earmark.recognition.several_voices import build_voice_fields
from earmark.schemas.groups import GroupSettings
from earmark.schemas.recognition import CompareQuery, Comparison
from earmark.state.app_state import AppState
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.subsystems import SubsystemConfig, enroll_single_speaker
from earmark_core.decision.training_data import split_into_clips
from earmark_core.diarization.voice_analysis import analyze_voices
from earmark_core.features.utterance import Utterance

PRIOR_PROBABILITY = 0.5


def get_default_subsystem_config(state: AppState) -> tuple[str, SubsystemConfig]:
    """Return the name and configuration of the most accurate available engine, for use without a group's models."""
    with state.database.read() as session:
        training_config = build_training_config(GroupSettings(classifiers=[]), read_current_digests(session))
    network_spec = training_config.methods[training_config.network]
    return training_config.engine, state.extractors.build_subsystem_config(network_spec)


def build_single_speaker_recognizer(subsystem_config: SubsystemConfig, clips: list[Utterance]) -> Recognizer:
    return Recognizer([enroll_single_speaker(subsystem_config, clips)], np.ones(1))


def compare_utterances(
    state: AppState, first_utterance: Utterance, second_utterance: Utterance, query: CompareQuery
) -> Comparison:
    """Enroll the longer utterance in memory, and verify the other against it. Each must have one voice."""
    utterances = first_utterance, second_utterance
    probe, reference = sorted(utterances, key=lambda utterance: (utterance.seconds, utterance.snr_db))
    engine, subsystem_config = get_default_subsystem_config(state)
    recognizer = build_single_speaker_recognizer(subsystem_config, split_into_clips([reference], text_dependent=False))
    recognition = recognizer.decide_identity(probe, query.false_match_rate, 0)
    decision_fields = build_decision_fields(recognition, engine, probe, query.false_match_rate)
    decision_fields["quality"] = build_quality(*utterances)
    probability = recognition.probabilities[0]
    # The speaker's model is made from the reference, so it can neither score the reference nor show a takeover in it.
    analysis = replace(analyze_voices(reference, recognizer), is_takeover=False)
    if not analysis.has_several_voices:
        analysis = analyze_voices(probe, recognizer, 0)
    if analysis.has_several_voices:
        is_match = recognition.decision == "match"
        decision_fields |= build_voice_fields(analysis, recognizer, query.false_match_rate, 0, is_match=is_match)
        probability = PRIOR_PROBABILITY
    return Comparison(score=recognition.scores[0], probability=probability, **decision_fields)
