"""Removal of an enrolled agent's speech from a recording that has both sides of a call.

What is removed shows in the response, so `leave_out` is a test of the agent's voice. A key gets no stronger test than
it has elsewhere:

- A key that may read the scores of the agent's group gets a lenient verification.
- Any other key gets what `diarize` on that group would tell it. If that does not find the agent, it gets one
  verification at the group's rate, whose failures are limited per hour.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from earmark.access.principals import Principal
from earmark.access.throttle import check_throttle, record_agent_test
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, ErrorCode, TooManyRequestsError
from earmark.diarization.factory import create_diarizer
from earmark.recognition.selection import get_snapshot_for_speaker, get_text_independent_recognizer
from earmark.schemas.recognition import parse_agent_reference
from earmark.state.app_state import AppState
from earmark_core.arrays import Bools
from earmark_core.diarization.blockwise import BLOCK_SECONDS
from earmark_core.diarization.clustering import select_vad_frames
from earmark_core.diarization.speakers import DiarizedSpeaker
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, VAD_FRAMES_PER_SECOND, Utterance

# The request states that the agent is present, so the cluster with the highest score is tested at a lenient rate. If
# the agent is absent, that is also the rate at which a second caller is removed and escapes the pipeline's checks.
BEST_CLUSTER_FALSE_MATCH_RATE = 0.05
OTHER_CLUSTER_FALSE_MATCH_RATE = 0.005
GUARD_VAD_FRAMES = 15  # margin around the agent's turns, whose boundaries are uncertain


def exclude_agent_speech(
    state: AppState, principal: Principal, group_name: str, utterance: Utterance, leave_out: str | None
) -> Utterance:
    """Return `utterance` with the frames of the agent in `leave_out`, if any, marked as non-speech.

    For a key without access to scores, a recording of one speaker is not compared with the agent.
    """
    if leave_out is None:
        return utterance
    is_agent = _AgentDetector(state, principal, group_name, leave_out).detect_frames(utterance, is_enrollment=False)
    return replace(utterance, is_speech=utterance.is_speech & ~is_agent) if is_agent.any() else utterance


def mute_agent_speech(
    state: AppState, group_name: str, waveform: Waveform, leave_out: str, principal: Principal
) -> Waveform:
    """Replace the agent's turns with silence. Cutting them out would hide the recording from replay detection."""
    detector = _AgentDetector(state, principal, group_name, leave_out)
    is_agent_frame = detector.detect_frames(waveform.get_utterance(), is_enrollment=True)
    is_agent = np.repeat(is_agent_frame, waveform.rate_hz // VAD_FRAMES_PER_SECOND)
    n_samples = min(len(is_agent), len(waveform.samples))
    return replace(waveform, samples=waveform.samples[:n_samples] * ~is_agent[:n_samples])


class _AgentDetector:
    """Finds the agent in `leave_out` with the tests that `principal` is allowed."""

    def __init__(self, state: AppState, principal: Principal, group_name: str, leave_out: str) -> None:
        self._state, self._principal = state, principal
        self._group_name, self._agent_name = parse_agent_reference(leave_out, group_name)
        group, self._snapshot, self._agent_index = get_snapshot_for_speaker(state, self._group_name, self._agent_name)
        self._group_rate: float = group.settings["false_match_rate"]
        agent_group_principal = principal.select_permissions(self._group_name)  # a person's roles differ by group
        self._can_identify = agent_group_principal.has_scope("identify")
        has_scores = principal.can_view_scores and agent_group_principal.can_view_scores
        self._can_view_scores = self._can_identify and has_scores

    def detect_frames(self, utterance: Utterance, *, is_enrollment: bool) -> Bools:
        """Return the agent's VAD frames. Raise `insufficient_speech` if too little other speech remains."""
        if self._can_view_scores:
            # At least two clusters, so that similar speakers are still verified separately.
            agent_clusters = self._verify_leniently(self._diarize_utterance(utterance, min_speakers=2))
        else:
            clusters = self._diarize_utterance(utterance, min_speakers=1)
            # An enrollment is always tested, because it would store the agent's voice as the caller's.
            agent_clusters = self._find_at_group_rate(clusters) if is_enrollment or len(clusters) > 1 else []
        is_agent = np.zeros_like(utterance.is_speech)
        for cluster in agent_clusters:
            for start, end, _ in cluster.turns:
                is_agent[round(start * VAD_FRAMES_PER_SECOND) : round(end * VAD_FRAMES_PER_SECOND)] = True
        is_agent = ndimage.maximum_filter1d(is_agent, 2 * GUARD_VAD_FRAMES + 1)
        if np.sum(utterance.is_speech & ~is_agent) < MIN_SPEECH_SECONDS * VAD_FRAMES_PER_SECOND:
            detail = f"Less than {MIN_SPEECH_SECONDS} s of speech remains after removing the agent in `leave_out`."
            raise ApiError(ErrorCode.INSUFFICIENT_SPEECH, detail)
        return is_agent

    def _diarize_utterance(self, utterance: Utterance, min_speakers: int) -> list[DiarizedSpeaker]:
        diarizer = create_diarizer(self._snapshot.embedding_recognizer.subsystems[0].config.extractor, min_speakers)
        speech_frame_indices = np.flatnonzero(utterance.is_speech)
        for block in np.array_split(speech_frame_indices, max(1, round(utterance.seconds / BLOCK_SECONDS))):
            diarizer.process_block({0: select_vad_frames(utterance, block)}, block[0] / VAD_FRAMES_PER_SECOND)
        return diarizer.get_speakers()

    def _verify_leniently(self, clusters: Sequence[DiarizedSpeaker]) -> list[DiarizedSpeaker]:
        best_cluster = max(clusters, key=self._score_cluster, default=None)
        best_rate = max(BEST_CLUSTER_FALSE_MATCH_RATE, self._group_rate)
        other_rate = max(OTHER_CLUSTER_FALSE_MATCH_RATE, self._group_rate)
        return [
            cluster
            for cluster in clusters
            if self._verify_cluster(cluster, best_rate if cluster is best_cluster else other_rate)
        ]

    def _find_at_group_rate(self, clusters: Sequence[DiarizedSpeaker]) -> list[DiarizedSpeaker]:
        """While the agent or this key is throttled, a key with the scope `identify` is limited to identification."""
        if not self._can_identify:
            check_throttle(self._state, self._group_name, self._agent_name)
        agent_clusters = list(filter(self._identify_cluster, clusters))
        if not clusters or (agent_clusters and self._can_identify):
            return agent_clusters
        best_cluster = max(clusters, key=self._score_cluster)
        if not agent_clusters and self._verify_cluster(best_cluster, self._group_rate / len(clusters)):
            agent_clusters = [best_cluster]
        try:
            check_throttle(self._state, self._group_name, self._agent_name)
            agent_id = self._snapshot.ids[self._agent_index]
            record_agent_test(self._state, self._principal, agent_id, failed=not agent_clusters)
        except TooManyRequestsError:
            if self._can_identify:
                return []
            raise
        return agent_clusters

    def _identify_cluster(self, cluster: DiarizedSpeaker) -> bool:
        _, recognizer = get_text_independent_recognizer(self._snapshot)
        recognition = recognizer.decide_identity(cluster.sample, self._group_rate)
        return recognition.decision == "match" and recognition.candidates[0] == self._agent_index

    def _verify_cluster(self, cluster: DiarizedSpeaker, false_match_rate: float) -> bool:
        recognizer = self._snapshot.embedding_recognizer
        return recognizer.decide_identity(cluster.sample, false_match_rate, self._agent_index).decision == "match"

    def _score_cluster(self, cluster: DiarizedSpeaker) -> float:
        recognizer = self._snapshot.embedding_recognizer
        return float(recognizer.decide_identity(cluster.sample, self._group_rate, self._agent_index).scores[0])
