"""Voice activity detection: a small network finds the speech, and a level threshold removes the pauses within it."""

import numpy as np
from scipy import ndimage

from earmark_core.arrays import Bools, Floats
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance
from earmark_core.features.vad_features import (
    HOP_SAMPLES,
    LEVEL_RADIUS_FRAMES,
    compute_vad_features,
    detect_steady_tones,
)
from earmark_core.features.vad_network import DILATIONS, compute_speech_logits, decode_layers
from earmark_core.features.vad_weights import ENCODED_WEIGHTS

SPEECH_RMS = 0.05
DYNAMIC_RANGE_DB = 30  # maximum distance of speech below the peak level
NOISE_MARGIN_DB = 4  # minimum distance of speech above the noise floor
NOISE_FLOOR_RADIUS_VAD_FRAMES = 20  # the noise floor is estimated within this distance of speech
LOCAL_PEAK_RADIUS_VAD_FRAMES = 25

# Hysteresis: a run of frames above MIN_LOGIT is speech if MIN_CONFIDENT_FRAMES of them exceed CONFIDENT_LOGIT.
MIN_LOGIT = -0.5
CONFIDENT_LOGIT = 2.5
MIN_CONFIDENT_FRAMES = 4

BLOCK_SAMPLES = 1500 * HOP_SAMPLES  # 30 s; bounds the memory of the intermediate arrays
CONTEXT_SAMPLES = (sum(DILATIONS) + 2 * LEVEL_RADIUS_FRAMES) * HOP_SAMPLES  # covers the receptive field

_LAYERS = decode_layers(ENCODED_WEIGHTS)


def detect_voice_activity(samples: Floats, *, use_local_peak: bool = False) -> Utterance:
    """Label the speech frames of a waveform and normalize its level.

    Parameters
    ----------
    samples : ndarray of shape (n_samples,)
        Mono samples at `RATE_HZ`, at any level. A final partial VAD frame is dropped.
    use_local_peak : bool
        Whether `DYNAMIC_RANGE_DB` is measured from the nearby peak level instead of the waveform's. This keeps a
        much quieter second speaker, and therefore also echo and crosstalk.

    Returns
    -------
    Utterance
        Its speech has an RMS of `SPEECH_RMS`. If no speech is detected, its `seconds` is 0.
    """
    samples = samples[: len(samples) // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES].astype(np.float32)
    empty_result = Utterance(samples, np.zeros(len(samples) // VAD_FRAME_SAMPLES, bool), 0.0)
    if len(samples) < MIN_CONFIDENT_FRAMES * HOP_SAMPLES or (peak_to_peak := np.ptp(samples)) < 1e-30:
        return empty_result
    samples -= samples.mean()
    samples /= peak_to_peak
    blocks = [_analyze_block(samples, start) for start in range(0, len(samples), BLOCK_SAMPLES)]
    logits, is_tone, vad_frame_power = map(np.concatenate, zip(*blocks, strict=True))
    is_digital_silence = vad_frame_power < 1e-12
    is_candidate = np.repeat(_apply_hysteresis(logits), 2)[: len(vad_frame_power)] & ~is_digital_silence
    if not is_candidate.any():
        return empty_result

    power = ndimage.correlate1d(vad_frame_power, np.full(3, 1 / 3))
    level_db = 10 * np.log10(power)
    # Digital silence, or a fading note next to the speech, is not the noise of the speaker's channel.
    is_excluded = _dilate_mask(np.repeat(is_tone, 2)[: len(power)], 4) | _dilate_mask(is_digital_silence, 1)
    is_near_speech = _dilate_mask(is_candidate, NOISE_FLOOR_RADIUS_VAD_FRAMES)
    floor_db = _compute_quantile(level_db[is_candidate | is_near_speech & ~is_excluded], 0.05)
    peak_db = _compute_quantile(level_db[is_candidate], 0.93)
    reference_db: Floats | float = peak_db
    if use_local_peak:
        reference_db = np.minimum(peak_db, ndimage.maximum_filter1d(level_db, 2 * LOCAL_PEAK_RADIUS_VAD_FRAMES + 1))
    # For a sustained vowel without pauses, floor_db is close to peak_db, so the threshold is capped below the peak.
    noise_threshold_db = min(floor_db + NOISE_MARGIN_DB, peak_db - NOISE_MARGIN_DB)
    is_speech = is_candidate & (level_db > np.maximum(reference_db - DYNAMIC_RANGE_DB, noise_threshold_db))
    samples *= SPEECH_RMS / np.sqrt(power[is_speech].mean())
    return Utterance(samples, is_speech, max(peak_db - floor_db, 0.0))


def _analyze_block(samples: Floats, start: int) -> tuple[Floats, Bools, Floats]:
    """Return the logits and tone mask per 20 ms, and the power per VAD frame, of the block at sample `start`."""
    context_start, stop = max(0, start - CONTEXT_SAMPLES), start + BLOCK_SAMPLES
    features = compute_vad_features(samples[context_start : stop + CONTEXT_SAMPLES])
    block_frames = slice((start - context_start) // HOP_SAMPLES, (stop - context_start) // HOP_SAMPLES)
    vad_frames = samples[start:stop].reshape(-1, VAD_FRAME_SAMPLES)
    vad_frames = vad_frames - (vad_frames @ np.full(VAD_FRAME_SAMPLES, 1 / VAD_FRAME_SAMPLES, np.float32))[:, None]
    return (
        compute_speech_logits(features, _LAYERS)[block_frames],
        detect_steady_tones(features[block_frames]),
        np.vecdot(vad_frames, vad_frames) / VAD_FRAME_SAMPLES + 1e-14,
    )


def _apply_hysteresis(logits: Floats) -> Bools:
    is_in_run = logits > MIN_LOGIT
    run_indices = np.cumsum(~is_in_run)
    return is_in_run & (np.bincount(run_indices, logits > CONFIDENT_LOGIT) >= MIN_CONFIDENT_FRAMES)[run_indices]


def _dilate_mask(mask: Bools, radius: int) -> Bools:
    return ndimage.maximum_filter1d(mask, 2 * radius + 1)


def _compute_quantile(values: Floats, probability: float) -> float:
    return float(np.sort(values)[int(probability * len(values))])
