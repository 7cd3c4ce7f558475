"""Diarization of a recording, and identification of its clusters among a group's speakers."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
from pydantic import BaseModel
from sqlalchemy import select

from earmark.access.principals import Principal
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.groups import Group
from earmark.diarization.blocks import AudioBlock, get_block_seconds, select_channel_utterances
from earmark.diarization.factory import create_diarizer
from earmark.fraud.replay import is_replay
from earmark.fraud.synthetic_speech import SyntheticSpeechCheck
from earmark.fraud.watchlists import check_watchlists, merge_watchlist_results
from earmark.groups.records import record_decision
from earmark.groups.service import read_group
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.comparison import get_default_subsystem_config
from earmark.recognition.results import build_result, resolve_false_match_rate
from earmark.recognition.selection import get_text_independent_recognizer
from earmark.recognition.snapshot import ModelSnapshot
from earmark.schemas.diarization import Diarisation, DiarizeQuery, Participant, Segment
from earmark.schemas.recognition import Answer, Quality, RecognitionQuery, Watched
from earmark.state.app_state import AppState
from earmark_core.decision.screening import plan_upload_screening
from earmark_core.diarization.naming import identify_speakers
from earmark_core.diarization.speakers import DiarizedSpeaker, Turn
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, FeatureExtractor, SourceDefects, Utterance

type SpeakerIdentity = tuple[Id | None, str]  # a speaker's ID and name; a voice that is listed from a case has no ID


class AnonymousDiarization(BaseModel):
    """A result without speaker names, so that it can stay stored after an erasure. Lists are indexed by cluster.

    The names are kept apart, by identity index: a cluster's index, or the result of `get_hit_index`.
    """

    seconds: float
    quality: Quality | None = None
    engine: str
    revision: int
    false_match_rate: float
    turns: list[list[Turn]]
    speech_seconds: list[float]
    # The remaining fields are empty in the result of an earlier release.
    watchlists: list[list[Watched]] = []
    replay: dict[int, bool | None] = {}  # by cluster index
    synthetic: dict[int, bool | None] = {}  # by cluster index
    listed_voiceprint_ids: dict[int, list[Id]] = {}  # by identity index, for a hit on a voice listed from a case

    def get_hit_index(self, cluster_index: int, watchlist_index: int) -> int:
        return (watchlist_index + 1) * len(self.turns) + cluster_index


def get_optional_snapshot(state: AppState, group_name: str) -> tuple[Group, ModelSnapshot | None]:
    """Return the group and its snapshot, which is None if no speaker is enrolled."""
    try:
        return get_current_snapshot(state, group_name)
    except ApiError as api_error:
        if api_error.code != ErrorCode.NO_SPEAKERS:
            raise
    return read_group(state, group_name), None


def diarize_blocks(
    state: AppState, principal: Principal, group_name: str, blocks: Iterable[AudioBlock], query: DiarizeQuery
) -> tuple[AnonymousDiarization, dict[int, SpeakerIdentity]]:
    """Return the diarization, and the identified speakers and watchlist hits by identity index."""
    engine, subsystem_config = get_default_subsystem_config(state)
    diarizer = create_diarizer(subsystem_config.extractor, query.speakers or 1, query.speakers)
    seconds = 0.0
    measurements = []  # (net speech seconds, SNR, clipped fraction, lost fraction) of each block and channel
    for block in blocks:
        utterances = select_channel_utterances(block)
        measurements += [
            (utterance.seconds, utterance.snr_db, block[channel].clipping, block[channel].lost_fraction)
            for channel, utterance in utterances.items()
        ]
        diarizer.process_block(utterances, seconds)
        seconds += get_block_seconds(block)
    diarized_speakers = diarizer.get_speakers()
    if sum(diarized_speaker.speech_seconds for diarized_speaker in diarized_speakers) < MIN_SPEECH_SECONDS:
        detail = f"Found no speech in {seconds:.2f} s of audio; silence, noise and tones do not count."
        raise ApiError(ErrorCode.INSUFFICIENT_SPEECH, detail)
    group, snapshot = get_optional_snapshot(state, group_name)
    engine_results: list[tuple[Answer, Id] | None] = [None] * len(diarized_speakers)
    if snapshot:
        diarized_speakers, engine_results = _identify_clusters(
            group, snapshot, diarized_speakers, query, subsystem_config.extractor
        )
    anonymous_result = AnonymousDiarization(
        seconds=round(seconds, 2),
        quality=_average_quality(measurements),
        engine=engine,
        revision=group.trained_revision,
        false_match_rate=resolve_false_match_rate(group, query),
        turns=[diarized_speaker.turns for diarized_speaker in diarized_speakers],
        speech_seconds=[diarized_speaker.speech_seconds for diarized_speaker in diarized_speakers],
    )
    identities: dict[int, SpeakerIdentity] = {}
    for cluster_index, diarized_speaker in enumerate(diarized_speakers):
        screenings = _screen_cluster(state, group, diarized_speaker)
        for watchlist_index, (entry, listed_id) in enumerate(screenings):
            if entry.speaker:
                hit_index = anonymous_result.get_hit_index(cluster_index, watchlist_index)
                identities[hit_index] = listed_id, entry.speaker
                if not listed_id:
                    anonymous_result.listed_voiceprint_ids[hit_index] = _list_voiceprint_ids(state, entry)
        anonymous_result.watchlists.append([entry.model_copy(update={"speaker": None}) for entry, _ in screenings])
        if engine_result := engine_results[cluster_index]:
            result, speaker_id = engine_result
            result = _run_fraud_checks(state, group, result, diarized_speaker.sample, speaker_id)
            result = merge_watchlist_results(result, [entry for entry, _ in screenings])
            anonymous_result.replay[cluster_index] = result.replay
            anonymous_result.synthetic[cluster_index] = result.synthetic
            record_decision(state, principal, group.name, result, operation="diarize", reference=query.reference)
            if result.speaker is not None:
                identities[cluster_index] = speaker_id, result.speaker
    return anonymous_result, identities


def _run_fraud_checks(state: AppState, group: Group, result: Answer, utterance: Utterance, speaker_id: Id) -> Answer:
    """Apply the group's policy on synthetic speech, and check a match for a replay.

    As in live identification, a replay is only reported: the recording of a verified call repeats that call.
    """
    result = SyntheticSpeechCheck(state).check_decision(group, result, utterance, can_reject=True, is_decided=False)
    if result.decision != "match":
        return result
    return result.model_copy(update={"replay": is_replay(state, speaker_id, utterance)})


def _list_voiceprint_ids(state: AppState, hit: Watched) -> list[Id]:
    """Return the IDs of the listed voiceprints that have the name of `hit`."""
    conditions = Group.name == hit.watchlist, ListedVoiceprint.name == hit.speaker
    with state.database.read() as session:
        return list(session.scalars(select(ListedVoiceprint.id).join(Group).where(*conditions)))


def _screen_cluster(state: AppState, group: Group, speaker: DiarizedSpeaker) -> list[tuple[Watched, Id | None]]:
    """Return each watchlist's result, with the listed speaker's ID for a hit."""
    watchlist_names = dict.fromkeys(group.settings.get("watchlists", []))
    if not watchlist_names or speaker.sample.seconds < MIN_SPEECH_SECONDS:
        return [(Watched(watchlist=name, status="inconclusive"), None) for name in watchlist_names]
    return check_watchlists(state, group, plan_upload_screening(speaker.sample, []))


def _average_quality(measurements: Sequence[tuple[float, float, float, float]]) -> Quality:
    """Weight each measurement by its net speech seconds, which come first."""
    speech_seconds, *values = np.transpose(measurements)
    snr_db, clipped_fraction, lost_fraction = np.average(values, axis=1, weights=speech_seconds).tolist()
    defects = SourceDefects(clipped_fraction, lost_fraction)
    return Quality.from_measurements(round(float(speech_seconds.sum()), 2), snr_db, defects)


def _identify_clusters(
    group: Group,
    snapshot: ModelSnapshot,
    diarized_speakers: Sequence[DiarizedSpeaker],
    query: DiarizeQuery,
    extractor: FeatureExtractor,
) -> tuple[list[DiarizedSpeaker], list[tuple[Answer, Id] | None]]:
    """Return the clusters, split where their turns disagree with a name, and each one's result and best candidate."""
    engine, recognizer = get_text_independent_recognizer(snapshot)
    false_match_rate = resolve_false_match_rate(group, query)
    results = identify_speakers(diarized_speakers, recognizer, false_match_rate, extractor, query.speakers)
    recognition_query = RecognitionQuery(false_match_rate=query.false_match_rate, top_k=1)
    engine_results = [
        (
            build_result(group, snapshot, engine, recognition, diarized_speaker.sample, recognition_query),
            snapshot.ids[recognition.candidates[0]],
        )
        if recognition
        else None
        for diarized_speaker, recognition in results
    ]
    return [diarized_speaker for diarized_speaker, _ in results], engine_results


def assign_speaker_names(
    principal: Principal, anonymous_result: AnonymousDiarization, names: dict[int, str]
) -> Diarisation:
    """Label the clusters with `names`, which is keyed by identity index. Clusters with the same name are merged."""
    cluster_names = {name for index, name in names.items() if index < len(anonymous_result.turns)}
    unknown_labels = (label for number in count(1) if (label := f"unknown {number}") not in cluster_names)
    speakers: dict[str, Participant] = {}
    turns: list[tuple[Turn, str]] = []
    clusters = zip(anonymous_result.turns, anonymous_result.speech_seconds, strict=True)
    for cluster_index, (cluster_turns, speech_seconds) in enumerate(clusters):
        label = names.get(cluster_index) or next(unknown_labels)
        if label not in speakers:
            speakers[label] = Participant(speaker=label, enrolled=cluster_index in names, speech_seconds=0)
        speaker = speakers[label]
        speaker.speech_seconds = round(speaker.speech_seconds + speech_seconds, 2)
        speaker.synthetic = speaker.synthetic or anonymous_result.synthetic.get(cluster_index)
        if speaker.enrolled:
            speaker.replay = speaker.replay or anonymous_result.replay.get(cluster_index)
        entries = _name_watchlist_hits(principal, anonymous_result, cluster_index, names)
        speaker.watchlists = [
            entry if previous.status == "clear" else previous
            for previous, entry in zip(speaker.watchlists or entries, entries, strict=True)
        ]
        turns += [(turn, label) for turn in cluster_turns]
    segments: list[Segment] = []
    last_segment_by_channel: dict[int, Segment] = {}
    for (start, end, channel), label in sorted(turns):
        last_segment = last_segment_by_channel.get(channel)
        if last_segment and last_segment.speaker == label and round(start, 2) <= last_segment.end:
            last_segment.end = round(end, 2)
        else:
            segment = Segment(start=round(start, 2), end=round(end, 2), speaker=label, channel=channel)
            last_segment_by_channel[channel] = segment
            segments.append(segment)
    summary_fields = anonymous_result.model_dump(include=set(Diarisation.model_fields))
    return Diarisation(**summary_fields, speakers=list(speakers.values()), segments=segments)


def _name_watchlist_hits(
    principal: Principal, anonymous_result: AnonymousDiarization, cluster_index: int, names: dict[int, str]
) -> list[Watched]:
    """Return a cluster's watchlist results, with the names that `principal` may see."""
    entries = anonymous_result.watchlists[cluster_index] if anonymous_result.watchlists else []
    return [
        entry.model_copy(update={"speaker": names.get(anonymous_result.get_hit_index(cluster_index, watchlist_index))})
        if principal.can_view_scores and principal.can_access_group(entry.watchlist)
        else entry
        for watchlist_index, entry in enumerate(entries)
    ]
