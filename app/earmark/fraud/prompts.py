"""Whether the repeated audio in a call is only a prompt, and not the speaker's own voice.

An announcement that is played in every call gets into the stored fingerprints, and then matches every later call.
"""

from dataclasses import replace

import numpy as np
from sqlalchemy import select

from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.recognition.cache import get_current_snapshot
from earmark.state.app_state import AppState
from earmark_core.arrays import Bools, l2_normalize
from earmark_core.decision.outliers import correct_cosine
from earmark_core.decision.speaker_change import get_embedder
from earmark_core.decision.training_data import subsample_evenly
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, Utterance
from earmark_core.features.windows import get_windows

MIN_COMPARED_SECONDS = 1.0  # the embedding of less speech does not tell two voices apart
PROMPT_GUARD_VAD_FRAMES = 10  # the uncertainty of a located prompt's edges
MAX_FRESH_WINDOWS = 4
REPEATED_WINDOW_SECONDS = 2.0
# Speech that does not verify even at this rate cannot have earned a match.
LENIENT_FALSE_MATCH_RATE = 0.2
# Duration-corrected cosine between a repeated window and the fresh speech. A partly detected replay exceeds both.
MAX_PROMPT_SIMILARITY = 0.6
MAX_ENROLLED_PROMPT_SIMILARITY = 0.45  # for a prompt that verifies, because it was in the enrollment


def is_only_prompt_repeated(
    state: AppState,
    speaker_id: Id,
    utterance: Utterance,
    is_repeated: Bools,
    *,
    is_live: bool,
    is_verified: bool,
    is_clean_copy: bool,
) -> bool:
    """Return whether all of the VAD frames in `is_repeated` are in another voice than the speaker's.

    Without fresh speech, a complete recording is a replay. A live call may not have got past its prompts yet, unless
    `utterance` matched the claim (`is_verified`). In a passphrase group every repetition is a replay, because the
    embedding network alone does not recognize the speaker of a short phrase reliably.

    Unless `is_clean_copy`, the fresh speech may be the undetected part of a noisy replay, so a resemblance to it
    suffices. A clean copy must also verify as the speaker, because short windows of two voices can be similar.
    """
    repeated = replace(utterance, is_speech=is_repeated)
    fresh = replace(utterance, is_speech=utterance.is_speech & ~is_repeated)
    has_fresh_speech = fresh.seconds >= MIN_COMPARED_SECONDS
    if repeated.seconds < MIN_SPEECH_SECONDS or not (has_fresh_speech or (is_live and not is_verified)):
        return False
    with state.database.read() as session:
        group_name = session.scalar(select(Group.name).join(Speaker).where(Speaker.id == speaker_id))
    try:
        group, snapshot = get_current_snapshot(state, group_name or "")
        recognizer, speaker_index = (
            snapshot.embedding_recognizer,
            snapshot.speaker_indices[snapshot.speakers[speaker_id]],
        )
    except ApiError, KeyError:  # the speaker has no model
        return False
    if group.settings["mode"] == "passphrase":
        return False

    def is_match(speech: Utterance, false_match_rate: float) -> bool:
        return recognizer.decide_identity(speech, false_match_rate, speaker_index).decision == "match"

    group_rate = group.settings["false_match_rate"]
    lenient_rate = max(LENIENT_FALSE_MATCH_RATE, group_rate)
    windows = repeated.split_evenly(max(1, round(repeated.seconds / REPEATED_WINDOW_SECONDS)))
    if not has_fresh_speech:
        return not any(is_match(window, lenient_rate) for window in windows)
    if is_verified and not is_match(fresh, lenient_rate):  # the match depends on the repeated speech
        return False
    embed = get_embedder(recognizer)
    fresh_windows = subsample_evenly(get_windows(fresh), MAX_FRESH_WINDOWS)
    fresh_embedding = l2_normalize(np.sum([embed(window)[0] for window in fresh_windows], axis=0))
    max_similarity = MAX_PROMPT_SIMILARITY if is_clean_copy else MAX_ENROLLED_PROMPT_SIMILARITY
    for window in windows:
        similarity = correct_cosine(float(embed(window)[0] @ fresh_embedding), window.seconds, fresh.seconds)
        if similarity >= MAX_PROMPT_SIMILARITY and not is_clean_copy:
            return False
        if is_match(window, lenient_rate) and (similarity >= max_similarity or not is_match(fresh, group_rate)):
            return False
    return True
