"""Detection of a second speaker in enrollment recordings."""

from collections.abc import Sequence

from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError, ErrorCode
from earmark_core.diarization.multi_speaker_detection import (
    PROBABLE_THRESHOLD,
    SUSPECTED_THRESHOLD,
    compute_screened_score,
)
from earmark_core.features.utterance import FeatureExtractor


def check_single_speaker(
    waveforms: Sequence[Waveform], extractor: FeatureExtractor, *, is_agent_muted: bool
) -> list[bool]:
    """Return whether a second speaker is suspected in each waveform. Raise `several_voices` if one is probable.

    `extractor` computes the speaker embeddings.
    """
    multi_speaker_flags = []
    for file_number, waveform in enumerate(waveforms, 1):
        score = compute_screened_score(waveform.get_utterance(), extractor)
        if score >= PROBABLE_THRESHOLD:
            file_label = f"File {file_number}" if len(waveforms) > 1 else "The recording"
            agent_hint = "" if is_agent_muted else ", or name an enrolled agent in `leave_out`"
            raise ApiError(
                ErrorCode.SEVERAL_VOICES,
                f"{file_label} has more than one voice in it. Send only the speaker's part{agent_hint}. "
                "If it has one voice, an admin can set `single_speaker=true`.",
            )
        multi_speaker_flags.append(score >= SUSPECTED_THRESHOLD)
    return multi_speaker_flags
