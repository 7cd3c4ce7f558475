"""Each synthetic speaker is noise with its own spectral shape, and the embedding is the mean log spectrum."""

from itertools import product

import numpy as np
import pytest

from earmark_core.arrays import l2_normalize
from earmark_core.diarization.blockwise import BlockwiseDiarizer
from earmark_core.diarization.clustering import Cluster, merge_clusters
from earmark_core.diarization.crosstalk import remove_crosstalk
from earmark_core.diarization.multi_speaker_detection import (
    PROBABLE_THRESHOLD,
    SUSPECTED_THRESHOLD,
    compute_multi_speaker_score,
)
from earmark_core.diarization.naming import split_by_verification
from earmark_core.diarization.segmentation import find_best_path
from earmark_core.diarization.speakers import SAMPLE_SECONDS
from earmark_core.features.augmentation import shape_spectrum
from earmark_core.features.mfcc import FilterBank
from earmark_core.features.utterance import VAD_FRAME_SAMPLES, Utterance
from tests.harness.conversations import compute_der_components, simulate_conversation


def embed_spectrum(utterance):
    return l2_normalize(FilterBank(pre_emphasis=0)(utterance).mean(axis=0, keepdims=True))


def synthesize_speaker(seed, seconds, rng):
    spectral_shape = 5 * np.random.default_rng(seed).normal(size=24)
    return shape_spectrum(rng.standard_normal(8000 * seconds, dtype=np.float32), spectral_shape)


def make_utterance(samples):
    vad_frames = samples[: len(samples) // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES].reshape(-1, VAD_FRAME_SAMPLES)
    return Utterance(vad_frames.ravel(), vad_frames.any(axis=1), 30.0)


def get_labeled_turns(diarizer):
    return [
        (start, end, str(index))
        for index, speaker in enumerate(diarizer.get_speakers())
        for start, end, _ in speaker.turns
    ]


def test_best_path_matches_exhaustive_search(rng):
    for _ in range(20):
        scores, costs = rng.normal(size=(6, 3)), rng.uniform(0, 2, 6)
        paths = np.array(list(product(range(3), repeat=6)))
        totals = scores[np.arange(6), paths].sum(axis=1) - (np.diff(paths) != 0) @ costs[1:]
        assert np.array_equal(find_best_path(scores, costs), paths[totals.argmax()])


def test_der_counts_each_error_type_outside_the_collar():
    reference_turns = [(0, 10, "a"), (10, 20, "b")]
    actual_turns = [(0, 12, "x"), (12, 17, "y"), (21, 22, "y")]
    assert compute_der_components(reference_turns, actual_turns) == pytest.approx([2.75, 1, 1.75, 19], abs=0.03)
    assert compute_der_components(reference_turns, [(0.2, 10.2, "b"), (10.2, 20.2, "a")])[:3] == pytest.approx(0)


def test_only_clusters_of_the_same_speaker_merge(rng):
    means = l2_normalize(rng.normal(size=(3, 192)))
    speaker_indices = [0, 1, 0, 2, 1, 0]
    embeddings_by_cluster = [l2_normalize(means[index] + 0.05 * rng.normal(size=(5, 192))) for index in speaker_indices]
    clusters = [
        Cluster.from_embeddings(index, embeddings, 750) for index, embeddings in enumerate(embeddings_by_cluster)
    ]
    assert sorted(sorted(cluster.member_ids) for cluster in merge_clusters(clusters, 1, 9)) == [[0, 2, 5], [1, 4], [3]]
    assert [len(merge_clusters(clusters, n, n)) for n in (2, 4)] == [2, 4]


@pytest.mark.parametrize("n_speakers", [1, 2, 4])
def test_speakers_are_counted_and_linked_across_blocks(rng, n_speakers):
    samples, reference_turns = simulate_conversation(
        {str(n): synthesize_speaker(n, 100, rng) for n in range(n_speakers)}, 3, rng
    )
    diarizer = BlockwiseDiarizer(embed_spectrum)
    for start_s in (0, 45):
        diarizer.process_block({0: make_utterance(samples[8000 * start_s :][: 8000 * (start_s + 45)])}, start_s)
    *error_seconds, scored_seconds = compute_der_components(reference_turns, get_labeled_turns(diarizer))
    assert len(diarizer.get_speakers()) == n_speakers
    assert sum(error_seconds) < 0.03 * scored_seconds
    assert all(speaker.sample.seconds < 2 * SAMPLE_SECONDS for speaker in diarizer.get_speakers())


@pytest.mark.parametrize("n_vad_frames", [1, 9, 30, 149, 150, 151, 260])
@pytest.mark.parametrize("n_speakers", [1, 2, 20])
def test_very_short_speech_is_diarized(rng, n_vad_frames, n_speakers):
    diarizer = BlockwiseDiarizer(embed_spectrum, n_speakers, n_speakers)
    diarizer.process_block({0: make_utterance(synthesize_speaker(0, 3, rng)[: n_vad_frames * VAD_FRAME_SAMPLES])}, 0)
    assert sum(end - start for start, end, _ in get_labeled_turns(diarizer)) == pytest.approx(
        n_vad_frames / 100, abs=0.1
    )


def test_crosstalk_is_removed_and_overlapping_speech_is_kept(rng):
    left, right = synthesize_speaker(0, 9, rng), synthesize_speaker(1, 9, rng)
    left, right = left / left.std(), right / right.std()
    left[6 * 8000 :], right[: 3 * 8000] = 0, 0
    mixed = [left + 0.1 * right, right + 0.1 * left]
    diarizer = BlockwiseDiarizer(embed_spectrum)
    diarizer.process_block(dict(enumerate(remove_crosstalk([make_utterance(samples) for samples in mixed], mixed))), 0)
    actual_turns = [speaker.turns for speaker in diarizer.get_speakers()]
    assert np.allclose(actual_turns, [[(0, 6, 0)], [(3, 9, 1)]], atol=0.4)


def test_second_speaker_is_detected_in_short_and_long_recordings(rng):
    first, second = synthesize_speaker(0, 200, rng), synthesize_speaker(1, 4, rng)
    assert compute_multi_speaker_score(make_utterance(first), embed_spectrum) < SUSPECTED_THRESHOLD
    for samples in (np.r_[first[:32000], second], np.r_[first[:-50_000], second, first[-50_000:]]):
        assert compute_multi_speaker_score(make_utterance(samples), embed_spectrum) > PROBABLE_THRESHOLD


@pytest.mark.parametrize("n_speakers", [1, 2])
def test_rejected_turns_are_split_off_only_if_their_voice_differs(rng, n_speakers):
    first, second = synthesize_speaker(0, 12, rng), synthesize_speaker(n_speakers - 1, 3, rng)
    pause = np.zeros(4000, np.float32)
    diarizer = BlockwiseDiarizer(embed_spectrum, 1, 1)
    diarizer.process_block({0: make_utterance(np.r_[first[:48000], pause, second, pause, first[48000:]])}, 0)
    (speaker,) = diarizer.get_speakers()
    parts = split_by_verification(speaker, lambda utterance: second[12000] in utterance.samples, embed_spectrum)
    if n_speakers == 1:
        assert parts is None
    else:
        assert np.allclose(parts[0].turns, [(0, 6.25, 0), (9.75, 16, 0)], atol=0.3)
        assert np.allclose(parts[1].turns, [(6.25, 9.75, 0)], atol=0.3)
