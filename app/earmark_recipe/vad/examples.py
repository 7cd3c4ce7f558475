"""Training examples: segments of speech and non-speech, joined and passed through one random channel."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import soxr
from scipy import ndimage, signal

from earmark_core.arrays import Bools, Floats, Frames
from earmark_core.features import augmentation
from earmark_core.features.gsm import simulate_gsm
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES
from earmark_core.features.vad_features import compute_vad_features
from earmark_recipe.vad import synthesis
from earmark_recipe.vad.corpus import LabeledSpeech, label_speech

IGNORED = -1  # the target of a frame that is excluded from the loss
MIN_FRAME_SNR_DB = -6  # speech below this level is inaudible, so its frames are ignored
PAUSE_RADIUS_VAD_FRAMES = 10  # pauses this near to speech are ignored, because the level threshold removes them
SYNTHESIZERS = (
    synthesis.generate_tones,
    synthesis.generate_tones,
    synthesis.generate_hum,
    synthesis.generate_noise,
    synthesis.generate_breath,
    synthesis.generate_engine,
    synthesis.generate_engine,
    synthesis.generate_melody,
)


@dataclass(frozen=True)
class Corpus:
    """Source audio at `RATE_HZ`. Each inner list is one directory, and directories are drawn equally often."""

    speech: list[list[LabeledSpeech]]
    music: list[list[Floats]]
    noises: list[list[Floats]]
    rooms: list[Floats]


def generate_example(corpus: Corpus, n_frames: int, rng: np.random.Generator) -> tuple[Frames, Floats]:
    """Return (n_frames, n_features) features, and (n_frames,) targets that are 1, 0 or `IGNORED`."""
    n_segments = rng.integers(1, 4) if n_frames >= 150 else rng.integers(1, 3) if n_frames >= 60 else 1
    jitter = rng.integers(-n_frames // 4, n_frames // 4, n_segments + 1) * (np.arange(n_segments + 1) % n_segments > 0)
    boundaries = np.linspace(0, 2 * n_frames, n_segments + 1).astype(int) + jitter
    segments, targets = [], []
    for start, stop in pairwise(boundaries):
        if rng.random() < 0.5:
            samples, target = _generate_speech_segment(corpus, stop - start, rng)
        else:
            samples = _generate_non_speech(corpus, (stop - start) * VAD_FRAME_SAMPLES, rng)
            samples, target = samples * (rng.random() > 0.03), np.zeros(stop - start)
            if rng.random() < 0.2:
                samples = samples + _generate_non_speech(corpus, len(samples), rng) * _to_amplitude(rng.uniform(-20, 0))
        segments.append(samples * _to_amplitude(rng.uniform(-40 if rng.random() < 0.15 else -8, 8)))
        targets.append(target)
    samples = _apply_channel(np.concatenate(segments).astype(np.float32), rng)
    samples = (samples - samples.mean()) / (np.ptp(samples) + 1e-9)
    return compute_vad_features(samples), np.concatenate(targets).reshape(-1, 2).max(axis=1)


def _generate_speech_segment(corpus: Corpus, n_vad_frames: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    n_samples = n_vad_frames * VAD_FRAME_SAMPLES
    samples, is_speech = (
        _generate_vowels(n_vad_frames, rng) if rng.random() < 0.06 else _draw_speech(corpus, n_vad_frames, rng)
    )
    speech_power = _compute_frame_power(samples)
    if rng.random() < 0.4:
        samples = _add_room(corpus, samples, rng)
    if rng.random() < 0.7:
        background = _generate_non_speech(corpus, n_samples, rng) * _to_amplitude(-rng.uniform(2, 28))
    else:
        background = rng.standard_normal(n_samples, np.float32) * _to_amplitude(-rng.uniform(25, 90))
    is_audible = speech_power > _compute_frame_power(background) * 10 ** (MIN_FRAME_SNR_DB / 10)
    target = np.where(ndimage.maximum_filter1d(is_speech, 2 * PAUSE_RADIUS_VAD_FRAMES + 1), IGNORED, 0.0)
    target[is_speech & ndimage.maximum_filter1d(is_audible, 7)] = 1
    return samples + background, target


def _draw_speech(corpus: Corpus, n_vad_frames: int, rng: np.random.Generator) -> tuple[Floats, Bools]:
    """Return a random excerpt at a random speed, sometimes cut off at one end."""
    speakers = corpus.speech[rng.integers(len(corpus.speech))]
    speaker = speakers[rng.integers(len(speakers))]
    speed = np.exp(rng.uniform(-0.3, 0.3)) if rng.random() < 0.5 else 1.0
    n_source_frames = int(n_vad_frames * speed) + 3
    start = rng.integers(max(1, len(speaker.is_speech) - n_source_frames))
    samples = speaker.samples[start * VAD_FRAME_SAMPLES : (start + n_source_frames) * VAD_FRAME_SAMPLES]
    samples = _resample_waveform(np.resize(samples, n_source_frames * VAD_FRAME_SAMPLES), speed)
    is_speech = np.resize(speaker.is_speech[start : start + n_source_frames], n_source_frames)
    is_speech = is_speech[((np.arange(n_vad_frames) + 0.5) * speed).astype(int)]
    is_kept = np.ones(n_vad_frames, bool)
    if n_vad_frames > 100 and rng.random() < 0.25:  # a short phrase between pauses
        first_frame = rng.integers(n_vad_frames - 40)
        is_kept[:first_frame] = is_kept[first_frame + rng.integers(40, 150) :] = False
    return samples[: n_vad_frames * VAD_FRAME_SAMPLES] * np.repeat(is_kept, VAD_FRAME_SAMPLES), is_speech & is_kept


def _generate_vowels(n_vad_frames: int, rng: np.random.Generator) -> tuple[Floats, Bools]:
    n_samples, parts = n_vad_frames * VAD_FRAME_SAMPLES, list[Floats]()
    while sum(map(len, parts)) < n_samples:
        vowel = synthesis.generate_vowel(int(rng.uniform(0.2, rng.choice([0.5, 0.5, 2.5])) * RATE_HZ), rng)
        if rng.random() < 0.4:  # a fricative and a stop closure
            fricative = rng.standard_normal(int(rng.uniform(0.06, 0.15) * RATE_HZ)) * _to_amplitude(
                -rng.uniform(10, 26)
            )
            parts += [fricative, np.zeros(int(rng.uniform(0, 0.07) * RATE_HZ))]
        parts += [vowel / vowel.std(), np.zeros(int(rng.uniform(0.05, rng.choice([0.2, 0.8])) * RATE_HZ))]
    vowels = label_speech(np.concatenate(parts)[:n_samples])
    return vowels.samples, vowels.is_speech


def _generate_non_speech(corpus: Corpus, n_samples: int, rng: np.random.Generator) -> Floats:
    """Return music, recorded noise or a synthetic signal, with unit variance."""
    source = rng.random()
    if source < 0.28:
        samples = SYNTHESIZERS[rng.integers(len(SYNTHESIZERS))](n_samples, rng)
    else:
        directories = corpus.music if source < 0.76 else corpus.noises
        recordings = directories[rng.integers(len(directories))]
        recording, speed = recordings[rng.integers(len(recordings))], np.exp(rng.uniform(-0.4, 0.5))
        n_source_samples = int(1.001 * n_samples * speed) + VAD_FRAME_SAMPLES
        start = rng.integers(max(1, len(recording) - n_source_samples, len(recording) // 3))
        samples = _resample_waveform(np.resize(recording[start : start + n_source_samples], n_source_samples), speed)[
            :n_samples
        ]
        if rng.random() < 0.4:
            samples = augmentation.simulate_handset(samples, rng, std_db=6)
    if rng.random() < 0.1:
        samples = _add_room(corpus, samples, rng)
    return samples / (samples.std() + 1e-9)


def _add_room(corpus: Corpus, samples: Floats, rng: np.random.Generator) -> Floats:
    if rng.random() < 0.5:
        return augmentation.add_reverberation(samples, rng)
    response = corpus.rooms[rng.integers(len(corpus.rooms))]
    response = response[np.abs(response).argmax() :][:RATE_HZ]
    return signal.fftconvolve(samples, response / np.linalg.norm(response))[: len(samples)]


def _apply_channel(samples: Floats, rng: np.random.Generator) -> Floats:
    if rng.random() < 0.5:
        samples = augmentation.simulate_handset(samples, rng)
    if rng.random() < 0.3:
        samples = augmentation.add_noise(samples, rng.standard_normal(len(samples), np.float32), rng.uniform(14, 50))
    samples = samples / (np.abs(samples).max() + 1e-9)
    if rng.random() < 0.08:
        samples = np.clip(samples * _to_amplitude(rng.uniform(3, 36)), -1, 1)
    if rng.random() < 0.5:
        samples = augmentation.simulate_landline(samples * _to_amplitude(rng.uniform(-36, 0)))
    if rng.random() < 0.35 and samples.any():
        samples = simulate_gsm(samples)
    if rng.random() < 0.05:  # lost packets of 20 ms
        is_received = rng.random(len(samples) // (2 * VAD_FRAME_SAMPLES)) > rng.uniform(0.02, 0.2)
        samples = samples * np.roll(np.repeat(is_received, 2 * VAD_FRAME_SAMPLES), rng.integers(2 * VAD_FRAME_SAMPLES))
    return samples


def _resample_waveform(samples: Floats, speed: float) -> Floats:
    return samples if speed == 1 else soxr.resample(samples, round(RATE_HZ * speed, -1), RATE_HZ, "LQ")


def _compute_frame_power(samples: Floats) -> Floats:
    return samples.reshape(-1, VAD_FRAME_SAMPLES).var(axis=1)


def _to_amplitude(gain_db: float) -> float:
    return 10 ** (gain_db / 20)
