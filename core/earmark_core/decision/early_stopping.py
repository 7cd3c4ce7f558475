"""Early stopping on a long recording: a few windows decide, if each confirms the speaker beyond doubt.

The first pass covers the whole recording, and selects the windows that differ most. If it has a second voice, one of
them therefore fails to confirm the speaker, and all windows are embedded.
"""

from earmark_core.decision.alpha_spending import SpendingStep, compute_nominal_rate
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.recognizer import RecognitionResult, Recognizer
from earmark_core.decision.sequential import count_candidates
from earmark_core.decision.speaker_change import MIN_CONFIRMING_LLR, get_embedder, measure_window
from earmark_core.features.utterance import Utterance
from earmark_core.features.windows import get_windows
from earmark_core.network.first_pass import get_first_pass_encoder, select_representative_windows

MIN_WINDOWS = 5  # with fewer, the first pass saves little, and every window improves the score
EARLY_ALPHA_FRACTION = 0.25  # an early match must hold at this fraction of the false match rate
MAX_LLR_RANGE = 3.0  # a window that scores further below another may be partly a second speaker's


def decide_with_early_stopping(
    recognizer: Recognizer, utterance: Utterance, false_match_rate: float, claimed_index: int | None = None
) -> RecognitionResult:
    """Return a match on the representative windows, or else test all of `utterance` with the rest of the rate."""
    is_network_alone = len(recognizer.subsystems) == 1 and not recognizer.phrase_verifier
    if is_network_alone and (windows := _select_windows(utterance, recognizer)):
        early_speech = join_windows(windows)
        result = recognizer.decide_identity(early_speech, EARLY_ALPHA_FRACTION * false_match_rate, claimed_index)
        if result.decision == "match" and confirm_speaker(utterance, recognizer, int(result.candidates[0])):
            return result
        steps = [
            SpendingStep(early_speech.seconds, EARLY_ALPHA_FRACTION),
            SpendingStep(utterance.seconds, 1 - EARLY_ALPHA_FRACTION),
        ]
        false_match_rate = compute_nominal_rate(steps, false_match_rate, count_candidates(recognizer, claimed_index))
    return recognizer.decide_identity(utterance, false_match_rate, claimed_index)


def confirm_speaker(utterance: Utterance, recognizer: Recognizer, speaker_index: int) -> bool:
    """Return whether `utterance` has representative windows, and each of them is the speaker's.

    Parameters
    ----------
    utterance : Utterance
    recognizer : Recognizer
        An embedding network alone.
    speaker_index : int
    """
    llrs = [measure_window(window, recognizer, speaker_index).llr for window in _select_windows(utterance, recognizer)]
    return bool(llrs) and min(llrs) >= max(MIN_CONFIRMING_LLR, max(llrs) - MAX_LLR_RANGE)


def _select_windows(utterance: Utterance, recognizer: Recognizer) -> list[Utterance]:
    """Return the representative windows, or an empty list if early stopping does not apply."""
    windows, encoder = get_windows(utterance), get_first_pass_encoder(get_embedder(recognizer))
    if not encoder or len(windows) < MIN_WINDOWS:
        return []
    return utterance.get_cached_value(
        (_select_windows, encoder), lambda: select_representative_windows(encoder, windows)
    )
