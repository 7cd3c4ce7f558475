from itertools import combinations

import numpy as np
import pytest

from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.templates import align_repetitions
from earmark_core.features.mfcc import Mfcc
from earmark_core.passphrase.phrase import PhraseVerifier
from earmark_core.passphrase.segmentation import segment_phrase
from earmark_core.passphrase.verifier import Passphrase
from tests.harness.corpus import load_utterances
from tests.harness.offline import build_enrollments, score_probes


def generate_utterance(phone_means, rng):
    frames = np.repeat(phone_means, rng.integers(8, 14, len(phone_means)), axis=0)
    return (frames + 0.7 * rng.normal(size=frames.shape)).astype(np.float32)


@pytest.mark.parametrize("lengths", [[30], [5, 20, 9], [6, 4, 10, 8, 12]])
def test_segmentation_recovers_subword_boundaries_and_count(lengths, rng):
    expected = np.repeat(np.arange(len(lengths)), lengths)
    frames = np.eye(5)[expected] + 0.05 * rng.normal(size=(len(expected), 5)) * (len(lengths) > 1)
    assert segment_phrase(frames, 12).tolist() == expected.tolist()


def test_segmentation_matches_exhaustive_search(rng):
    frames = rng.normal(size=(14, 3))
    candidate_boundaries = [pair for pair in combinations(range(14), 2) if np.diff([0, *pair, 14]).min() >= 2]
    expected = min(
        candidate_boundaries,
        key=lambda pair: sum(len(part) * part.var(axis=0).sum() for part in np.split(frames, pair)),
    )
    assert tuple(np.flatnonzero(np.diff(segment_phrase(frames, 3))) + 1) == expected


def test_exclude_fold_also_excludes_augmented_clips():
    clips = [np.full((20, 1), value, np.float32) for value in range(3)]
    repetitions = align_repetitions(EnrollmentFeatures(clips, [[clips[0]], [clips[1]] * 2, []]), 8, centered=False)
    assert repetitions.exclude_fold(1, 4)[:, 0, 0].tolist() == [0, 2, 0]


@pytest.mark.parametrize("n_repetitions", [1, 2, 4, 10])
def test_only_enrolled_phrase_is_accepted_for_each_speaker(n_repetitions, rng):
    phrases, verifier = rng.normal(size=(2, 10, 16)), PhraseVerifier()
    speakers = [
        EnrollmentFeatures([generate_utterance(phrase, rng) for _ in range(n_repetitions)], [[]] * n_repetitions)
        for phrase in phrases
    ]
    score = verifier.build_scorer(verifier.fit(speakers, rng))
    assert [(score(generate_utterance(phrase, rng)) > 0).tolist() for phrase in phrases] == [
        [True, False],
        [False, True],
    ]
    target_phrase = phrases[0]
    for wrong_phrase in (
        target_phrase[:5],
        target_phrase[5:],
        target_phrase[::-1],
        np.r_[target_phrase[:5], phrases[1][5:]],
        rng.normal(size=(200, 16)),
    ):
        assert score(generate_utterance(wrong_phrase, rng)).max() < 0
    assert score(generate_utterance(target_phrase, rng)[:1]).max() < 0


def test_phrase_is_accepted_with_noise_burst_and_channel_mismatch(rng):
    phrase, verifier = rng.normal(size=(10, 16)), PhraseVerifier()
    speaker_model = verifier.fit_speaker(
        {}, EnrollmentFeatures([generate_utterance(phrase, rng) for _ in range(4)], [[]] * 4), rng
    )
    noisy = np.r_[phrase[:5], np.zeros((6, 16)), phrase[5:]] + 3 * rng.normal(size=16)
    assert verifier.build_scorer(Model({}, [speaker_model]))(generate_utterance(noisy, rng)) > 0


def test_all_zero_weights_raise_value_error():
    with pytest.raises(ValueError, match="at least one weight"):
        Passphrase(ntn_weight=0, hmm_weight=0, dtw_weight=0, ubm_weight=0)


@pytest.fixture
def speakers(shared):
    return dict(list(load_utterances("passphrase/enrol").items())[:8])


def test_wrong_phrases_are_rejected_on_real_speech(speakers, rng):
    verifier, extract = PhraseVerifier(), Mfcc(**PhraseVerifier.features)
    score = verifier.build_scorer(verifier.fit(build_enrollments(speakers, extract), rng))
    acceptance_rates = {}
    for subset in ("landline", "mobile", "wrong-phrase"):
        scores, target_indices = score_probes(score, extract, list(speakers), f"passphrase/{subset}")
        acceptance_rates[subset] = np.mean(scores[np.arange(len(target_indices)), target_indices] > 0)
    assert acceptance_rates["landline"] >= 0.97
    assert acceptance_rates["mobile"] >= 0.9
    assert acceptance_rates["wrong-phrase"] <= 0.05


def test_every_subsystem_identifies_speakers_on_real_speech(speakers, rng):
    verifier, extract = Passphrase(), Mfcc(**Passphrase.features)
    score_subsystems = verifier.build_subsystem_scorer(verifier.fit(build_enrollments(speakers, extract), rng))
    scores, target_indices = score_probes(score_subsystems, extract, list(speakers), "passphrase/landline")
    assert np.mean(scores.argmax(axis=-1) == target_indices[:, None], axis=0).min() >= 0.85
