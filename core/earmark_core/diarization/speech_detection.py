"""Speech detection for a recording whose speakers may differ widely in level."""

from dataclasses import replace

import numpy as np

from earmark_core.arrays import Floats
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance
from earmark_core.features.vad import SPEECH_RMS, detect_voice_activity

FAINT_PEAK_DB = -18  # relative to the RMS of all speech
MAX_PAUSE_VAD_FRAMES = 30  # within a phrase
MIN_QUIET_PHRASE_VAD_FRAMES = 80


def detect_conversation_speech(samples: Floats) -> Utterance:
    """Label the speech frames of every speaker, including one who is much quieter than the others.

    Faint phrases are kept only if one of them is long enough to show a quiet speaker. Otherwise they are breaths
    and background sounds.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Mono samples at `RATE_HZ`, at any level.
    """
    utterance = detect_voice_activity(samples, use_local_peak=True)
    if not utterance.seconds:
        return utterance
    vad_frames = np.flatnonzero(utterance.is_speech)
    power = np.square(utterance.samples).reshape(-1, VAD_FRAME_SAMPLES).mean(axis=1)
    phrases = np.split(vad_frames, 1 + np.flatnonzero(np.diff(vad_frames) > MAX_PAUSE_VAD_FRAMES))
    faint_phrases = [phrase for phrase in phrases if power[phrase].max() < SPEECH_RMS**2 * 10 ** (FAINT_PEAK_DB / 10)]
    if not faint_phrases or max(map(len, faint_phrases)) >= MIN_QUIET_PHRASE_VAD_FRAMES:
        return utterance
    is_speech = utterance.is_speech.copy()
    is_speech[np.concatenate(faint_phrases)] = False
    return replace(utterance, is_speech=is_speech)
