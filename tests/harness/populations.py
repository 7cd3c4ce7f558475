"""False accepts against a speaker who is unlike the rest of the group, by impostors who are like that speaker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from earmark.audio.decode import decode_audio
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH
from earmark.engines.methods import build_method_spec
from earmark.engines.networks import ExtractorRegistry
from earmark_core.arrays import Floats
from earmark_core.decision.error_rates import BinomialRate
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.subsystems import PseudoImpostor, SubsystemConfig, plan_pseudo_impostors, train_subsystem
from earmark_core.decision.training_data import CLIP_SECONDS, SpeakerTrainingData, build_training_data
from earmark_core.features.augmentation import (
    add_noise,
    add_reverberation,
    generate_colored_noise,
    simulate_handset,
    simulate_landline,
)
from earmark_core.features.gsm import simulate_gsm
from earmark_core.features.utterance import Utterance
from earmark_core.features.vad import detect_voice_activity
from tests.harness.corpus import NEURAL_SETTINGS, SHARED_DIRECTORY

MAX_ENROLLMENT_CLIPS = 4
MAX_PROBES = 3
PROBE_SNR_DB = 15
MODEL_PATHS = {"neural": Path(NEURAL_SETTINGS["EMBEDDING_MODEL"]), "builtin": BUNDLED_WEIGHTS_PATH}


@dataclass(frozen=True, eq=False)
class Speaker:
    clips: Sequence[Utterance]
    probes: Sequence[Utterance]


def build_network_config(network: str, models_directory: Path) -> SubsystemConfig:
    """Return the configuration that the service uses for `network` under default settings."""
    registry = ExtractorRegistry(models_directory)
    features = {"digest": registry.register_model(network, MODEL_PATHS[network])}
    return registry.build_subsystem_config(replace(build_method_spec(network, {}, passphrase=False), features=features))


def load_population(pattern: str, max_speakers: int) -> list[Speaker]:
    """Load speakers, each a file or a directory that matches `pattern` under `shared/speech`."""
    return [_load_speaker(path) for path in sorted((SHARED_DIRECTORY / "speech").glob(pattern))[:max_speakers]]


def add_noise_to_probes(population: Sequence[Speaker]) -> list[Speaker]:
    rng = np.random.default_rng(0)

    def add_colored_noise(samples: Floats) -> Floats:
        return add_noise(samples, generate_colored_noise(len(samples), rng), PROBE_SNR_DB)

    return [replace(speaker, probes=_apply_channel(speaker.probes, add_colored_noise)) for speaker in population]


def apply_shared_channel(population: Sequence[Speaker]) -> list[Speaker]:
    """Pass all enrollment clips and probes through the same room, handset and GSM line."""

    def simulate_channel(samples: Floats) -> Floats:
        reverberant_samples = add_reverberation(samples, np.random.default_rng(3))
        return simulate_gsm(simulate_landline(simulate_handset(reverberant_samples, np.random.default_rng(1))))

    return [
        Speaker(_apply_channel(speaker.clips, simulate_channel), _apply_channel(speaker.probes, simulate_channel))
        for speaker in population
    ]


def _apply_channel(utterances: Sequence[Utterance], channel: Callable[[Floats], Floats]) -> list[Utterance]:
    return [detect_voice_activity(channel(utterance.samples)) for utterance in utterances]


@cache
def _load_speaker(path: Path) -> Speaker:
    """A directory's speech is all enrolled. Of a single file, the first half is enrolled and the rest are probes."""
    recordings = [decode_audio(file.read_bytes()).get_utterance() for file in sorted(path.glob("*")) or [path]]
    clips = [
        clip
        for recording in recordings
        for clip in recording.split_evenly(max(1 if path.is_dir() else 2, round(recording.seconds / CLIP_SECONDS)))
    ]
    n_clips = min(MAX_ENROLLMENT_CLIPS, len(clips) if path.is_dir() else (len(clips) + 1) // 2)
    return Speaker(clips[:n_clips], clips[n_clips : n_clips + MAX_PROBES])


@cache
def _extract_training_data(config: SubsystemConfig, speaker: Speaker, speed: float = 1.0) -> SpeakerTrainingData:
    return build_training_data(speaker.clips, [config.feature_config], speed=speed)[0]


def train_recognizer(config: SubsystemConfig, speakers: Sequence[Speaker]) -> Recognizer:
    pseudo_impostors = [
        PseudoImpostor(index, _extract_training_data(config, speakers[index], speed))
        for index, speed in plan_pseudo_impostors(len(speakers))
    ]
    training_data = [_extract_training_data(config, speaker) for speaker in speakers]
    return Recognizer([train_subsystem(config, training_data, pseudo_impostors)], np.ones(1))


def measure_false_accepts(
    recognizers: Sequence[Recognizer], population: Sequence[Speaker], false_match_rate: float
) -> BinomialRate:
    """Let everyone else in `population` claim to be `population[i]`, who is the last speaker of `recognizers[i]`."""
    decisions = [
        recognizer.decide_identity(probe, false_match_rate, len(recognizer.subsystems[0].model.speakers) - 1).decision
        for recognizer, target in zip(recognizers, population, strict=False)
        for impostor in population
        if impostor is not target
        for probe in impostor.probes
    ]
    return BinomialRate.from_events(np.array(decisions) == "match")
