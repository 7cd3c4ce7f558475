import numpy as np
import pytest

from earmark_core.features.augmentation import add_noise, simulate_landline
from earmark_core.features.gsm import simulate_gsm
from earmark_core.features.utterance import Utterance
from earmark_core.features.vad import detect_voice_activity
from earmark_core.fingerprints import search
from earmark_core.fingerprints.fingerprint import (
    HOP_SAMPLES,
    N_BINS,
    compute_fingerprint,
    deserialize_fingerprint,
    serialize_fingerprint,
)
from earmark_core.fingerprints.search import MATCH_THRESHOLD, PRIOR_CELLS, compute_match_score, find_repeated_frames
from tests.harness.corpus import load_utterances


def make_noise_utterance(rng, seconds):
    return Utterance(
        rng.standard_normal(int(8000 * seconds), dtype=np.float32), np.ones(int(100 * seconds), bool), 30.0
    )


def test_concatenated_bytes_deserialize_to_concatenated_fingerprints(rng):
    first, second = rng.integers(-1, 2, (2, 7, N_BINS), dtype=np.int8)
    assert np.array_equal(
        deserialize_fingerprint(serialize_fingerprint(first) + serialize_fingerprint(second)),
        np.concatenate([first, second]),
    )


@pytest.mark.parametrize("frame_offset", [-20, 0, 500, 512, 760, 1280, 1480])
def test_match_score_equals_exhaustive_search(rng, frame_offset):
    utterance = make_noise_utterance(rng, 0.7)
    reference, fingerprint = rng.integers(-1, 2, (1600, N_BINS), dtype=np.int8), compute_fingerprint(utterance)
    reference[50 + frame_offset : 50 + frame_offset + len(fingerprint)] = fingerprint
    reference, expected_score = reference[50:1550], 0
    for query in (fingerprint, compute_fingerprint(utterance, HOP_SAMPLES // 2)):
        padded = np.pad(reference.astype(int), ((len(query), len(query)), (0, 0)))
        for start in range(len(padded) - len(query)):
            window = padded[start : start + len(query)]
            n_cells = np.sqrt(np.abs(query).sum(axis=1) * np.abs(window).sum(axis=1)).sum()
            expected_score = max(expected_score, (query * window).sum() / np.sqrt(n_cells + PRIOR_CELLS))
    assert expected_score > MATCH_THRESHOLD
    assert compute_match_score(utterance, [reference]) == pytest.approx(expected_score, rel=1e-3)


def test_one_second_of_replay_is_detected_in_unrelated_audio(rng):
    recorded, probe = make_noise_utterance(rng, 20), make_noise_utterance(rng, 25)
    assert compute_match_score(probe, [compute_fingerprint(recorded)]) < MATCH_THRESHOLD
    probe.samples[100_037:108_037] = recorded.samples[50_000:58_000]
    assert compute_match_score(probe, [compute_fingerprint(recorded)]) > MATCH_THRESHOLD


@pytest.mark.parametrize("start_frame", [0, 3570, 3840, 12_345, 19_950])
def test_long_references_give_the_exhaustive_score_of_a_replay(rng, monkeypatch, start_frame):
    utterance = make_noise_utterance(rng, 0.7)
    reference, fingerprint = rng.integers(-1, 2, (20_000, N_BINS), dtype=np.int8), compute_fingerprint(utterance)
    assert len(reference) > search.MAX_EXHAUSTIVE_FRAMES
    assert compute_match_score(utterance, [reference]) < MATCH_THRESHOLD
    reference[start_frame : start_frame + len(fingerprint)] = fingerprint * rng.choice(
        [1, -1], fingerprint.shape, p=[0.6, 0.4]
    )
    actual = compute_match_score(utterance, [reference])
    monkeypatch.setattr(search, "MAX_EXHAUSTIVE_FRAMES", len(reference))
    assert actual == pytest.approx(compute_match_score(utterance, [reference]), rel=1e-3)
    assert actual > MATCH_THRESHOLD


def test_narrowband_noise_does_not_hide_a_replay_in_long_references(rng):
    samples = make_noise_utterance(rng, 3).samples
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / 8000)
    recorded_samples = np.fft.irfft(np.fft.rfft(samples) * (frequencies_hz < 1500))
    recorded_samples *= np.repeat(np.arange(12) % 2, len(samples) // 12)  # the noise is in more frames than the signal
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(len(samples))) * (frequencies_hz > 1600)) * samples.std()
    recorded, replayed = (
        Utterance(signal.astype(np.float32), np.ones(300, bool), 30.0)
        for signal in (recorded_samples, recorded_samples + noise)
    )
    unrelated = rng.integers(-1, 2, (search.MAX_EXHAUSTIVE_FRAMES, N_BINS), dtype=np.int8)
    reference = np.concatenate([unrelated, compute_fingerprint(recorded)])
    assert compute_match_score(replayed, [reference]) > MATCH_THRESHOLD


def test_repeated_frames_are_located(rng):
    recorded, probe = make_noise_utterance(rng, 20), make_noise_utterance(rng, 12)
    references = [compute_fingerprint(recorded)]
    assert not find_repeated_frames(probe, references).any()
    expected = np.zeros(len(probe.is_speech), bool)
    # The first two are at the same lag, and the last crosses a segment boundary.
    for start_s, stop_s, lag_samples in [(0.5, 1.5, 50_037), (2.5, 3.5, 50_037), (7.0, 9.5, -40_011)]:
        start, stop = int(8000 * start_s), int(8000 * stop_s)
        probe.samples[start:stop] = recorded.samples[start + lag_samples : stop + lag_samples]
        expected[start // 80 : stop // 80] = True
    assert np.sum(find_repeated_frames(probe, references) != expected) < 25


def test_replayed_passphrase_matches_and_repeated_passphrase_does_not(shared, rng):
    replay_scores, repetition_scores = [], []
    for first, *repetitions in load_utterances("passphrase/enrol").values():
        samples = first.samples[rng.integers(1, 1500) :]
        noisy = add_noise(samples, rng.standard_normal(len(samples), dtype=np.float32), 20)
        replayed_samples = simulate_gsm(simulate_landline(noisy))
        replay_scores.append(compute_match_score(detect_voice_activity(replayed_samples), [compute_fingerprint(first)]))
        repetition_scores.append(compute_match_score(first, map(compute_fingerprint, repetitions)))
    assert max(repetition_scores) < MATCH_THRESHOLD < search.compute_match_threshold(1, 3) < min(replay_scores)


def test_threshold_rises_with_the_duration_and_the_stored_repetitions():
    thresholds = [search.compute_match_threshold(*sizes) for sizes in [(4, 0), (30, 0), (600, 0), (1, 10), (1, 500)]]
    assert thresholds == pytest.approx([7.5, 7.5, 8.0, 8.5, 9.08], abs=0.01)


def test_short_replay_is_found_at_a_quarter_of_a_hop(rng):
    recorded = make_noise_utterance(rng, 1)
    shifted = Utterance(np.roll(recorded.samples, HOP_SAMPLES // 4), recorded.is_speech, 30.0)
    references = [compute_fingerprint(recorded)]
    assert compute_match_score(shifted, references) > 0.95 * compute_match_score(recorded, references)
