"""Identification of diarized speakers. A cluster is named only if its turns agree with the name."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from earmark_core.decision.recognizer import RecognitionResult, Recognizer
from earmark_core.diarization.clustering import Cluster, compute_cluster_distances
from earmark_core.diarization.speakers import SAMPLE_SECONDS, DiarizedSpeaker, Probe, Turn
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, FeatureExtractor, Utterance

# Probes that fail verification need only this fraction of the usual distance to count as another speaker.
REJECTED_THRESHOLD_FACTOR = 0.75
MIN_REJECTED_SECONDS = 1.0
MAX_REJECTED_FRACTION = 0.5  # of the probes; above it, the speech that is in no probe is not trusted either
MIN_PROBED_FRACTION = 0.75  # of a cluster's speech, for the rest to be negligible


def identify_speakers(
    speakers: Sequence[DiarizedSpeaker],
    recognizer: Recognizer,
    false_match_rate: float,
    embed: FeatureExtractor,
    max_speakers: int | None = None,
) -> list[tuple[DiarizedSpeaker, RecognitionResult | None]]:
    """Identify each speaker, and split a cluster whose turns do not all belong to the speaker that it matches.

    Parameters
    ----------
    speakers : sequence of DiarizedSpeaker
    recognizer : Recognizer
        Text-independent.
    false_match_rate : float
        Upper bound on the fraction of unenrolled speakers who are matched.
    embed : FeatureExtractor
        The extractor that diarized `speakers`.
    max_speakers : int, optional
        A cluster that cannot be split within this number is `inconclusive`.

    Returns
    -------
    list of (DiarizedSpeaker, RecognitionResult or None)
        Ordered by first turn. The result is None for less than `MIN_SPEECH_SECONDS` of speech.
    """

    def is_rejected(speaker_index: int, utterance: Utterance) -> bool:
        return recognizer.decide_identity(utterance, false_match_rate, speaker_index).decision != "match"

    results: list[tuple[DiarizedSpeaker, RecognitionResult | None]] = []
    pending = list(speakers)
    while pending:
        speaker = pending.pop()
        if speaker.sample.seconds < MIN_SPEECH_SECONDS:
            results.append((speaker, None))
            continue
        recognition = recognizer.decide_identity(speaker.sample, false_match_rate)
        if recognition.decision == "match" and (
            parts := split_by_verification(speaker, partial(is_rejected, int(recognition.candidates[0])), embed)
        ):
            is_within_limit = max_speakers is None or len(results) + len(pending) + len(parts) <= max_speakers
            if is_within_limit and not _has_unprobed_impostor_speech(speaker, parts[1]):
                pending += parts
                continue
            recognition = replace(recognition, decision="inconclusive", reason="close_speakers")
        results.append((speaker, recognition))
    return sorted(results, key=lambda result: result[0].turns[0])


def _has_unprobed_impostor_speech(speaker: DiarizedSpeaker, other_speaker: DiarizedSpeaker) -> bool:
    """Return whether `other_speaker` has so many of a long cluster's probes that more of its turns must remain."""
    probed_seconds = sum(probe.utterance.seconds for probe in speaker.probes)
    return (
        probed_seconds < MIN_PROBED_FRACTION * speaker.speech_seconds
        and other_speaker.speech_seconds > MAX_REJECTED_FRACTION * probed_seconds
    )


def split_by_verification(
    speaker: DiarizedSpeaker, is_rejected: Callable[[Utterance], bool], embed: FeatureExtractor
) -> tuple[DiarizedSpeaker, DiarizedSpeaker] | None:
    """Separate the probes that are not the identified speaker's from the rest of a cluster.

    Clustering can merge similar voices, and the name of one would then be a false match for the other. A short probe
    of the right speaker often fails verification too, so the rejected probes must also differ from the accepted ones.

    Parameters
    ----------
    speaker : DiarizedSpeaker
    is_rejected : callable
        Returns whether an utterance fails verification as the speaker whom `speaker.sample` matched.
    embed : FeatureExtractor
        Returns an embedding of shape (1, n_features) with unit L2 norm.

    Returns
    -------
    (remaining_speaker, other_speaker) or None
        None if the turns agree. Neither part is identified yet.
    """
    if len(speaker.probes) < 2:
        return None
    rejected = [probe for probe in speaker.probes if is_rejected(probe.utterance)]
    accepted = [probe for probe in speaker.probes if probe not in rejected]
    rejected_seconds = sum(probe.utterance.seconds for probe in rejected)
    if not accepted or rejected_seconds < MIN_REJECTED_SECONDS:
        return None
    clusters = [_build_cluster(probes, embed, speaker.window_distance) for probes in (accepted, rejected)]
    if compute_cluster_distances(clusters, REJECTED_THRESHOLD_FACTOR)[0, 1] <= 0:
        return None
    rejected_turns = sorted(probe.turn for probe in rejected)
    remaining_speaker = replace(
        speaker,
        turns=_subtract_turns(speaker.turns, rejected_turns),
        speech_seconds=max(speaker.speech_seconds - rejected_seconds, 0.0),
        sample=_build_sample(accepted),
        probes=accepted,
    )
    return remaining_speaker, replace(
        speaker, turns=rejected_turns, speech_seconds=rejected_seconds, sample=_build_sample(rejected), probes=rejected
    )


def _build_cluster(probes: Sequence[Probe], embed: FeatureExtractor, window_distance: float) -> Cluster:
    clusters = (
        Cluster.from_embeddings(
            index,
            probe.utterance.get_features(embed),
            int(probe.utterance.is_speech.sum()),
            window_distance=window_distance,
        )
        for index, probe in enumerate(probes)
    )
    return reduce(operator.add, clusters)


def _build_sample(probes: Sequence[Probe]) -> Utterance:
    utterances = sorted((probe.utterance for probe in probes), key=lambda utterance: -utterance.seconds)
    return Utterance.concatenate(utterances).truncate_speech(SAMPLE_SECONDS)


def _subtract_turns(turns: Sequence[Turn], removed_turns: Sequence[Turn]) -> list[Turn]:
    """Return the rest of `turns`. Each of `removed_turns`, which are in chronological order, lies within one."""
    parts = []
    for turn_start_s, end_s, channel in turns:
        start_s = turn_start_s
        for removed_start_s, removed_end_s, removed_channel in removed_turns:
            if removed_channel == channel and turn_start_s <= removed_start_s < end_s:
                parts.append((start_s, removed_start_s, channel))
                start_s = removed_end_s
        parts.append((start_s, end_s, channel))
    return [part for part in parts if part[0] < part[1]]
