"""Whether a complete recording has more than one voice."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from earmark_core.decision.early_stopping import confirm_speaker
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.speaker_change import MIN_CONFIRMING_LLR, find_second_speaker, get_embedder, measure_window
from earmark_core.diarization.multi_speaker_detection import MIN_RELIABLE_SECONDS, detect_short_turns
from earmark_core.features.utterance import Utterance
from earmark_core.features.windows import WINDOW_SECONDS, get_windows

MAX_TAKEOVER_CHANGES = 2  # to the second speaker and back
MIN_TAKEOVER_SECONDS = 6.0  # net speech of the longer voice
# Turns shorter than a window are searched in this much speech, which bounds the cost and the false alarm rate.
SHORT_TURN_SEARCH_SECONDS = 30.0


@dataclass(frozen=True)
class VoiceAnalysis:
    """The voices in a recording.

    Attributes
    ----------
    has_several_voices : bool
    voices : sequence of Utterance
        The speech of each of two speakers. Empty for one speaker, and for turns too short to be separated.
    is_takeover : bool
        Whether the second speaker has one continuous turn, unlike in a dialogue.
    """

    has_several_voices: bool
    voices: Sequence[Utterance] = ()
    is_takeover: bool = False


def analyze_voices(utterance: Utterance, recognizer: Recognizer, speaker_index: int | None = None) -> VoiceAnalysis:
    """Search all windows for a second speaker, and then shorter segments unless the windows confirm one speaker.

    Parameters
    ----------
    utterance : Utterance
        With less than `MIN_RELIABLE_SECONDS` of net speech, it is not analyzed.
    recognizer : Recognizer
        An embedding network alone.
    speaker_index : int, optional
        The enrolled speaker whom the recording may match.
    """
    if utterance.seconds < MIN_RELIABLE_SECONDS or len(windows := get_windows(utterance)) < 2:
        return VoiceAnalysis(has_several_voices=False)
    if speaker_index is not None and confirm_speaker(utterance, recognizer, speaker_index):
        return VoiceAnalysis(has_several_voices=False)
    statistics = [measure_window(window, recognizer, speaker_index) for window in windows]
    if (is_second := find_second_speaker(statistics)) is not None:
        voices = [join_windows(list(compress(windows, part))) for part in (is_second, ~is_second)]
        is_long = max(voice.seconds for voice in voices) >= MIN_TAKEOVER_SECONDS
        return VoiceAnalysis(True, voices, is_long and bool(np.diff(is_second).sum() <= MAX_TAKEOVER_CHANGES))
    searched_windows = statistics[: round(SHORT_TURN_SEARCH_SECONDS / WINDOW_SECONDS)]
    if min(window.llr for window in searched_windows) >= MIN_CONFIRMING_LLR:
        return VoiceAnalysis(has_several_voices=False)
    searched_speech = utterance.truncate_speech(SHORT_TURN_SEARCH_SECONDS)
    return VoiceAnalysis(has_several_voices=detect_short_turns(searched_speech, get_embedder(recognizer)))
