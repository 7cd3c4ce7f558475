"""Training data from one speaker's recordings: clips, augmented copies, and probes for held-out trials."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from earmark_core.arrays import Frames
from earmark_core.classifiers.base import EnrollmentFeatures
from earmark_core.features.augmentation import augment_utterance, change_speed, simulate_handset
from earmark_core.features.utterance import FeatureExtractor, Utterance
from earmark_core.features.vad import detect_voice_activity

CLIP_SECONDS = 3.5
MAX_CLIPS = 24  # more speech increases training time but not accuracy
N_AUGMENTED_COPIES = 3
SUFFICIENT_AUGMENTED_SECONDS = 20.0  # net speech in the copies of a speaker outside the sample
N_PROBED_CLIPS = 4
SHORT_PROBE_SECONDS = (0.5, 1.0, 0.75, 1.5)


@dataclass(frozen=True)
class FeatureConfig:
    """Everything besides the audio that a speaker's training data depends on.

    Parameters
    ----------
    extractor : FeatureExtractor
    extra_speeds : tuple of float
        Speed factors for an extractor that is sensitive to speaking rate. A copy at one of them, in rotation, replaces
        each clip's last augmented copy.
    is_augmented : bool
        False if the classifier needs no augmented copies. There are then no probes either.
    """

    extractor: FeatureExtractor
    extra_speeds: tuple[float, ...] = ()
    is_augmented: bool = True


@dataclass(frozen=True)
class Probe:
    """The features of one test utterance.

    Attributes
    ----------
    clip_index : int
        The enrollment clip that it was derived from.
    frames : ndarray of shape (n_frames, n_features)
    seconds, snr_db : float
        Net speech duration and signal-to-noise ratio.
    """

    clip_index: int
    frames: Frames
    seconds: float
    snr_db: float


@dataclass(frozen=True)
class SpeakerTrainingData:
    """One speaker's features from one extractor.

    Attributes
    ----------
    enrollment : EnrollmentFeatures
    probes : sequence of Probe
        Each is scored only by models that exclude its clip.
    """

    enrollment: EnrollmentFeatures
    probes: Sequence[Probe]


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `items`, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def split_recording(recording: Utterance, *, text_dependent: bool) -> list[Utterance]:
    """Split one recording into clips. Every call returns the same objects, so features are extracted once per clip.

    Parameters
    ----------
    recording : Utterance
    text_dependent : bool
        If True, the recording is one repetition of a passphrase and stays whole. Otherwise a clip has about
        `CLIP_SECONDS` of net speech, as a typical call does.
    """
    return recording.split_evenly(1 if text_dependent else max(1, round(recording.seconds / CLIP_SECONDS)))


def split_into_clips(recordings: Sequence[Utterance], *, text_dependent: bool) -> list[Utterance]:
    """Split one speaker's recordings into at most `MAX_CLIPS` enrollment clips.

    Parameters
    ----------
    recordings : sequence of Utterance
    text_dependent : bool
        See `split_recording`.
    """
    clips = [clip for recording in recordings for clip in split_recording(recording, text_dependent=text_dependent)]
    return subsample_evenly(clips, MAX_CLIPS)


def perturb_speed(clip: Utterance, speed: float, *, with_handset: bool = False) -> Utterance:
    """Change the tempo and pitch of a clip, and detect its voice activity again.

    If the detector loses more than half of the speech, every frame is labeled as speech.

    Parameters
    ----------
    clip : Utterance
    speed : float
        Speed factor; above 1 is faster.
    with_handset : bool
        Whether to also simulate a random handset, seeded by the samples.
    """
    samples = change_speed(clip.samples, speed)
    if with_handset:
        samples = simulate_handset(samples, np.random.default_rng(zlib.crc32(samples.data)))
    perturbed = detect_voice_activity(samples)
    if perturbed.seconds >= 0.5 * clip.seconds / speed:
        return perturbed
    return Utterance(perturbed.samples, np.ones_like(perturbed.is_speech), clip.snr_db)


def build_training_data(
    clips: Sequence[Utterance],
    feature_configs: Sequence[FeatureConfig],
    *,
    speed: float = 1.0,
    with_probes: bool = True,
) -> list[SpeakerTrainingData]:
    """Augment one speaker's clips, select the probes, and extract their features.

    Parameters
    ----------
    clips : sequence of Utterance
    feature_configs : sequence of FeatureConfig
    speed : float
        A speed factor other than 1 gives a pseudo-impostor, from at most `N_PROBED_CLIPS` clips.
    with_probes : bool
        False for a speaker who takes no part in the held-out trials. Long speech then has fewer copies per clip.

    Returns
    -------
    training_data : list of SpeakerTrainingData
        One item for each of `feature_configs`.
    """
    if speed != 1:
        clips = [perturb_speed(clip, speed) for clip in subsample_evenly(clips, N_PROBED_CLIPS)]
    n_copies = N_AUGMENTED_COPIES if any(config.is_augmented for config in feature_configs) else 0
    if not with_probes:
        n_copies = min(n_copies, math.ceil(SUFFICIENT_AUGMENTED_SECONDS / sum(clip.seconds for clip in clips)))
    # The seed is derived from the audio, so that retraining reproduces the models.
    augmented_clips = [
        augment_utterance(clip, n_copies, np.random.default_rng(zlib.crc32(clip.samples.data))) for clip in clips
    ]
    probes: list[tuple[int, Utterance]] = []
    for probe_number, clip_index in enumerate(
        subsample_evenly(range(len(clips)), N_PROBED_CLIPS if with_probes else 0)
    ):
        variants = [clips[clip_index], *augmented_clips[clip_index]]
        short_probe = variants[-(probe_number % 2)].truncate_speech(SHORT_PROBE_SECONDS[probe_number])
        probes += [(clip_index, utterance) for utterance in [*variants[:3], short_probe]]

    def extract_speaker_data(config: FeatureConfig) -> SpeakerTrainingData:
        extract_features = cache(config.extractor)
        clip_frames = [extract_features(clip) for clip in clips]
        if not config.is_augmented:
            return SpeakerTrainingData(EnrollmentFeatures(clip_frames, [[] for _ in clips]), [])
        copies_by_clip = augmented_clips
        if config.extra_speeds and speed == 1:
            copies_by_clip = [copies[: N_AUGMENTED_COPIES - 1] for copies in augmented_clips]
            for index in range(max(len(clips), len(config.extra_speeds))):  # a single clip gets every speed
                clip_index, extra_speed = index % len(clips), config.extra_speeds[index % len(config.extra_speeds)]
                copies_by_clip[clip_index].append(perturb_speed(clips[clip_index], extra_speed, with_handset=True))
        return SpeakerTrainingData(
            EnrollmentFeatures(clip_frames, [list(map(extract_features, copies)) for copies in copies_by_clip]),
            [Probe(clip_index, extract_features(probe), probe.seconds, probe.snr_db) for clip_index, probe in probes],
        )

    return [extract_speaker_data(config) for config in feature_configs]
