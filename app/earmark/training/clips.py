"""The clips of stored recordings, and the clip embeddings that an upload's checks leave for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from earmark.audio.storage import decode_flac
from earmark.engines.training_config import TRAINING_VERSION
from earmark_core.arrays import Arrays, Frames
from earmark_core.decision.training_data import (
    MAX_CLIPS,
    FeatureConfig,
    SpeakerTrainingData,
    build_training_data,
    split_recording,
    subsample_evenly,
)
from earmark_core.features.utterance import MIN_SPEECH_SECONDS, FeatureExtractor, Utterance

MAX_CHECKED_CLIPS = 8  # per recording


@dataclass(frozen=True)
class StoredRecording:
    audio: bytes  # FLAC
    embeddings: Arrays  # from `embed_checked_clips`; empty for a recording that an earlier release stored


def select_checked_clips(recording: Utterance, *, passphrase: bool) -> list[Utterance]:
    """Return the clips that an upload's checks use. Every call returns the same objects, with their features."""
    return subsample_evenly(split_recording(recording, text_dependent=passphrase), MAX_CHECKED_CLIPS)


def embed_checked_clips(recording: Utterance, extractor: FeatureExtractor, *, passphrase: bool) -> Arrays:
    """Return the embeddings to store with `recording`. Those that the checks have computed are reused."""
    clip_keys = _key_clips(recording, passphrase=passphrase)
    return {
        clip_keys[clip] + get_network_digest(extractor): clip.get_features(extractor)
        for clip in select_checked_clips(recording, passphrase=passphrase)
    }


def _key_clips(recording: Utterance, *, passphrase: bool) -> dict[Utterance, str]:
    """Key each clip by all that determines its samples, so that the embedding of other samples is never found."""
    clips = split_recording(recording, text_dependent=passphrase)
    return {clip: f"{TRAINING_VERSION}/{len(clips)}/{index}/" for index, clip in enumerate(clips)}


def get_network_digest(extractor: FeatureExtractor) -> str:
    """Return the digest of a network, or an empty string for a front end."""
    return getattr(extractor, "digest", "")


def decode_clips(recordings: Sequence[StoredRecording], *, passphrase: bool) -> dict[Utterance, Arrays]:
    """Return a speaker's training clips, each with its stored embedding by network digest.

    Recordings without speech, such as music that an earlier release's detector accepted, are dropped. If none has
    speech, all their frames are used, so that the speaker keeps a model and the group still trains.
    """
    speech_clips: dict[Utterance, Arrays] = {}
    non_speech_clips: dict[Utterance, Arrays] = {}
    for recording in recordings:
        utterance, target_clips = decode_flac(recording.audio).get_utterance(), speech_clips
        if utterance.seconds < MIN_SPEECH_SECONDS:
            utterance, target_clips = replace(utterance, is_speech=np.ones_like(utterance.is_speech)), non_speech_clips
        for clip, clip_key in subsample_evenly(list(_key_clips(utterance, passphrase=passphrase).items()), MAX_CLIPS):
            # A copy, because a view would keep the whole recording in memory.
            target_clips[replace(clip, samples=clip.samples.copy())] = {
                key.removeprefix(clip_key): embedding
                for key, embedding in recording.embeddings.items()
                if key.startswith(clip_key)
            }
    return dict(subsample_evenly(list((speech_clips or non_speech_clips).items()), MAX_CLIPS))


def extract_training_data(
    recordings: Sequence[StoredRecording],
    feature_configs: Sequence[FeatureConfig],
    *,
    passphrase: bool,
    speed: float = 1.0,
    with_probes: bool = True,
) -> list[SpeakerTrainingData]:
    """Run `build_training_data` on one speaker's recordings, without embedding a clip whose embedding is stored."""
    embeddings_by_clip = decode_clips(recordings, passphrase=passphrase)

    def reuse_embeddings(config: FeatureConfig) -> FeatureConfig:
        def extract_features(utterance: Utterance) -> Frames:
            embedding = embeddings_by_clip.get(utterance, {}).get(get_network_digest(config.extractor))
            return config.extractor(utterance) if embedding is None else embedding

        return replace(config, extractor=extract_features)

    reusing_configs = [reuse_embeddings(config) for config in feature_configs]
    return build_training_data(list(embeddings_by_clip), reusing_configs, speed=speed, with_probes=with_probes)
