"""The effect of a second voice on the result for a recording."""

from earmark.schemas.recognition import Answer
from earmark_core.decision.recognizer import Recognizer
from earmark_core.diarization.voice_analysis import VoiceAnalysis


def build_voice_fields(
    analysis: VoiceAnalysis,
    recognizer: Recognizer,
    false_match_rate: float,
    claimed_index: int | None,
    *,
    is_match: bool,
) -> dict[str, object]:
    """Return the decision fields for a recording with several voices.

    The reason is `voice_changed` if one voice takes over from the other, and either the recording as a whole
    (`is_match`) or one of the two voices matches.
    """
    is_takeover = analysis.is_takeover and (
        is_match
        or any(
            recognizer.decide_identity(voice, false_match_rate / len(analysis.voices), claimed_index).decision
            == "match"
            for voice in analysis.voices
        )
    )
    decision, reason = ("unknown", "voice_changed") if is_takeover else ("inconclusive", "several_voices")
    return {"decision": decision, "reason": reason, "several_voices": True}


def withdraw_speaker[ResultT: Answer](result: ResultT, voice_fields: dict[str, object]) -> ResultT:
    """Return `result` with `voice_fields`, no speaker, and zero probabilities, since a mixture is nobody's voice."""
    candidates = [candidate.model_copy(update={"probability": 0.0}) for candidate in result.candidates]
    return result.model_copy(update={**voice_fields, "speaker": None, "candidates": candidates})
