"""Top-1 error of the built-in network, by fusion partner and by speaker pitch. Offline, with no decision threshold."""

from collections.abc import Mapping, Sequence

import librosa
import numpy as np
from scipy import stats

from benchmarks.reporting import format_table, publish_results
from earmark.engines.builtin import BuiltinEmbedder, load_builtin_embedder
from earmark.engines.methods import build_method_spec
from earmark_core.arrays import Floats, Ints
from earmark_core.classifiers.base import Classifier
from earmark_core.classifiers.cosine import AdaptedCosine
from earmark_core.features.utterance import RATE_HZ, FeatureExtractor, Utterance
from tests.harness.corpus import load_utterances
from tests.harness.offline import build_enrollments, score_probes

CHANNELS = ("landline", "mobile")
N_PRINCIPAL_COMPONENTS = 64
HIGH_PITCH_HZ = 160

type ChannelScores = list[tuple[Floats, Ints]]  # z-scores and target indices, per channel


def score_corpus(corpus: str, classifier: Classifier, extract: FeatureExtractor) -> ChannelScores:
    speakers = load_utterances(f"{corpus}/enrol")
    scorer = classifier.build_scorer(classifier.fit(build_enrollments(speakers, extract), np.random.default_rng(0)))
    channel_scores = (score_probes(scorer, extract, list(speakers), f"{corpus}/{channel}") for channel in CHANNELS)
    return [(stats.zscore(scores, axis=1), target_indices) for scores, target_indices in channel_scores]


def fuse_scores(first: ChannelScores, second: ChannelScores) -> ChannelScores:
    return [
        (first_scores + second_scores, target_indices)
        for (first_scores, target_indices), (second_scores, _) in zip(first, second, strict=True)
    ]


def compute_top1_errors(channel_scores: ChannelScores, speaker_indices: Sequence[int] | None = None) -> list[float]:
    masks = (
        np.isin(target_indices, target_indices if speaker_indices is None else speaker_indices)
        for _, target_indices in channel_scores
    )
    return [
        100 * np.mean(scores.argmax(axis=1)[mask] != target_indices[mask])
        for (scores, target_indices), mask in zip(channel_scores, masks, strict=True)
    ]


def build_frame_extractor(network: BuiltinEmbedder, speakers: Mapping[str, Sequence[Utterance]]) -> FeatureExtractor:
    """Return an extractor of the network's last layer, projected on its principal components over `speakers`."""
    frames = np.concatenate([network.compute_frame_features(clip) for clips in speakers.values() for clip in clips])
    components = np.linalg.eigh(np.cov(frames.T))[1][:, -N_PRINCIPAL_COMPONENTS:].astype(np.float32)
    return lambda utterance: network.compute_frame_features(utterance) @ components


def estimate_pitch_hz(clips: Sequence[Utterance]) -> float:
    pitch_tracks = [librosa.yin(clip.samples, fmin=65, fmax=400, sr=RATE_HZ, frame_length=512) for clip in clips]
    return float(np.median(np.concatenate(pitch_tracks)))


def main() -> None:
    network = load_builtin_embedder()
    spec = build_method_spec("advqsi:mfcc", {}, passphrase=False)
    advqsi, mfcc = spec.build_classifier(), spec.build_front_end()
    network_scores = score_corpus("calls", AdaptedCosine(), network)
    mfcc_scores = score_corpus("calls", advqsi, mfcc)
    frame_scores = score_corpus("calls", advqsi, build_frame_extractor(network, load_utterances("calls/enrol")))
    engine_scores = fuse_scores(network_scores, mfcc_scores)
    systems = {
        "The network alone": network_scores,
        "ADVQSI on MFCCs": mfcc_scores,
        "ADVQSI on the network's frames": frame_scores,
        "The network with ADVQSI on its frames": fuse_scores(network_scores, frame_scores),
        "The network with ADVQSI on MFCCs": engine_scores,
    }
    fusion_rows = [[name, *compute_top1_errors(system_scores)] for name, system_scores in systems.items()]
    publish_results("builtin-fusion", format_table(["Top-1 error, %", *CHANNELS], fusion_rows))

    is_high_pitch = np.array(
        [estimate_pitch_hz(clips) > HIGH_PITCH_HZ for clips in load_utterances("calls/enrol-wideband").values()]
    )
    rows = [
        [
            f"English, {label} {HIGH_PITCH_HZ} Hz",
            len(speaker_indices),
            *compute_top1_errors(network_scores, speaker_indices),
            *compute_top1_errors(engine_scores, speaker_indices),
        ]
        for label, speaker_indices in (
            ("above", np.flatnonzero(is_high_pitch).tolist()),
            ("below", np.flatnonzero(~is_high_pitch).tolist()),
        )
    ]
    passphrase_scores = score_corpus("passphrase", AdaptedCosine(), network)
    fused_passphrase_scores = fuse_scores(passphrase_scores, score_corpus("passphrase", advqsi, mfcc))
    rows.append(
        [
            "Arabic, one phrase of 1 s",
            len(load_utterances("passphrase/enrol")),
            *compute_top1_errors(passphrase_scores),
            *compute_top1_errors(fused_passphrase_scores),
        ]
    )
    header = ["Top-1 error, %", "Speakers", "Alone: landline", "mobile", "With ADVQSI: landline", "mobile"]
    publish_results("builtin-voices", format_table(header, rows))


if __name__ == "__main__":
    main()
