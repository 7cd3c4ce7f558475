"""Error rates of the enrollment checks on real speech, in process, with both networks."""

from functools import cache
from itertools import permutations

import numpy as np
import onnx
import pytest

from earmark.audio.decode import decode_audio, decode_blocks
from earmark.audio.formats import AudioOptions
from earmark.engines.builtin import load_builtin_embedder
from earmark.engines.neural import NeuralEmbedder
from earmark.enrollment.quality_checks import MIN_UPLOAD_SIMILARITIES
from earmark_core.decision.outliers import find_outliers
from earmark_core.diarization.multi_speaker_detection import (
    PROBABLE_THRESHOLD,
    SUSPECTED_THRESHOLD,
    compute_multi_speaker_score,
)
from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad import detect_voice_activity
from tests.harness.audio_files import encode_wav
from tests.harness.conversations import simulate_conversation


@pytest.fixture(scope="module", params=["builtin", "neural"])
def network_name(request):
    return request.param


@pytest.fixture(scope="module")
def embed(network_name, shared):
    if network_name == "builtin":
        return load_builtin_embedder()
    # Optimizing the model takes longer than these tests do.
    return NeuralEmbedder(onnx.load(shared / "models/campplus.onnx"), "unoptimized")


@pytest.fixture(scope="module")
def load_utterances(shared):
    """A function that returns the first `max_count` utterances that match a glob pattern under `speech`."""

    @cache
    def load_matching(pattern, max_count=None):
        paths = sorted((shared / "speech").glob(pattern))[:max_count]
        assert paths, pattern
        return [decode_audio(path.read_bytes()).get_utterance() for path in paths]

    return load_matching


@pytest.fixture(scope="module")
def load_speakers(shared, load_utterances):
    """A function that returns the first `n_files` utterances of each of the first `n_speakers` of a subset."""
    return lambda subset, n_speakers, n_files: [
        load_utterances(f"{subset}/{directory.name}/*", n_files)
        for directory in sorted((shared / "speech" / subset).iterdir())[:n_speakers]
    ]


@pytest.fixture
def flag_outliers(embed, network_name):
    return lambda recordings, text_dependent=False: find_outliers(
        recordings, embed, MIN_UPLOAD_SIMILARITIES[network_name], text_dependent=text_dependent
    )


def test_single_speaker_calls_are_not_rejected(embed, network_name, load_utterances):
    calls = load_utterances("bank/enrol/*/*" if network_name == "builtin" else "bank/enrol/hv09/*")
    scores = np.array([compute_multi_speaker_score(call, embed) for call in calls])
    assert scores.max() < PROBABLE_THRESHOLD
    assert np.mean(scores >= SUSPECTED_THRESHOLD) <= 0.1


@pytest.fixture(scope="module")
def mono_conversations(shared):
    paths = sorted((shared / "speech/bank/conversations").glob("*.wav"))[:4]
    channels_by_call = [next(decode_blocks(path.read_bytes(), AudioOptions(), 600)) for path in paths]
    return [np.mean([channel.to_telephone_rate() for channel in channels], axis=0) for channels in channels_by_call]


def test_builtin_network_detects_most_real_conversations(mono_conversations):
    embed = load_builtin_embedder()
    scores = np.array(
        [compute_multi_speaker_score(detect_voice_activity(samples), embed) for samples in mono_conversations]
    )
    assert np.mean(scores >= PROBABLE_THRESHOLD) >= 0.75


def test_neural_network_rejects_real_conversation(mono_conversations, new_group, neural, problem):
    response = new_group(neural).post("/speakers/ana/recordings", encode_wav(mono_conversations[-1]))
    assert problem(response) == (422, "several_voices")


def test_builtin_network_detects_most_same_sex_dialogues(load_utterances, rng):
    women, embed = load_utterances("background/anf*", 10), load_builtin_embedder()
    scores = []
    for index, woman in enumerate(women):
        sources = {"first": woman.samples, "second": women[index - 1].samples}
        samples, _ = simulate_conversation(sources, 4, rng, max_seconds=16)
        scores.append(compute_multi_speaker_score(detect_voice_activity(samples), embed))
    assert np.mean(np.array(scores) >= SUSPECTED_THRESHOLD) >= 0.6


def test_looped_clip_has_one_speaker(voices):
    embed = load_builtin_embedder()
    for paths in voices.values():
        for path in paths[:2]:
            clip = decode_audio(path.read_bytes()).to_telephone_rate()
            looped = detect_voice_activity(np.resize(clip, 20 * RATE_HZ))
            assert compute_multi_speaker_score(looped, embed) < SUSPECTED_THRESHOLD


@pytest.mark.parametrize("n_genuine", [1, 2, 3])
@pytest.mark.parametrize("subset", ["calls/enrol", "passphrase/enrol"])
def test_other_speakers_file_is_an_outlier(flag_outliers, load_speakers, subset, n_genuine):
    text_dependent = subset.startswith("passphrase")
    flags = np.array(
        [
            # The first position is the worst case, because it wins a tie.
            flag_outliers([impostor[0], *target[:n_genuine]], text_dependent)
            for target, impostor in permutations(load_speakers(subset, 8, 3), 2)
        ]
    )
    assert flags[:, 0].mean() >= (0.8 if n_genuine > 1 else 0.7)
    if n_genuine > 1:
        assert flags[:, 1:].mean() <= 0.05


def test_several_other_speakers_files_are_outliers(flag_outliers, load_speakers):
    flags = [
        flag_outliers([*first_impostor[:2], second_impostor[0], *target])[:3]
        for target, first_impostor, second_impostor in permutations(load_speakers("calls/enrol", 8, 3), 3)
    ]
    assert np.mean(flags) >= 0.8


def test_genuine_files_are_not_outliers(flag_outliers, load_speakers):
    for subset in ("calls/enrol", "passphrase/enrol"):
        for recordings in load_speakers(subset, 8, 3):
            assert not any(flag_outliers(recordings, subset.startswith("passphrase")))


def test_genuine_calls_are_not_outliers(flag_outliers, network_name, load_speakers):
    for recordings in load_speakers("bank/enrol", 17 if network_name == "builtin" else 1, 2):
        assert not any(flag_outliers(recordings))
