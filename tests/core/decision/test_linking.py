import math
import statistics

import numpy as np
import pytest

from earmark_core.arrays import l2_normalize
from earmark_core.decision import linking
from earmark_core.decision.linking import LinkModel, Voiceprints, find_components, find_links, search_voiceprints

N_DIMENSIONS = 64
MODEL = LinkModel(mean=0.1, std=0.13, duration_gain=0.2, duplicate_cosine=0.7, prior_voices=10, min_similar_voices=5)
NORMAL = statistics.NormalDist()


def draw_gallery(rng, voice_indices, *, shared_weight=0.0, noise=0.4):
    """Draw one voiceprint for each of `voice_indices`. `shared_weight` makes all voices more alike."""
    voices = rng.normal(size=(max(voice_indices) + 1, N_DIMENSIONS)) + shared_weight * np.ones(N_DIMENSIONS)
    embeddings = voices[voice_indices] + noise * rng.normal(size=(len(voice_indices), N_DIMENSIONS))
    return Voiceprints(l2_normalize(embeddings), rng.uniform(1, 10, len(embeddings)))


def compute_naive_score(gallery, first, second):
    reciprocals = [1 / max(gallery.seconds[index], linking.MIN_SECONDS) for index in (first, second)]
    cosine = gallery.embeddings[first] @ gallery.embeddings[second]
    return math.atanh(cosine) + MODEL.duration_gain * statistics.mean(reciprocals)


def compute_naive_offset(gallery, index):
    embeddings = gallery.embeddings
    others = sorted(set(range(len(embeddings))) - {index}, key=lambda other: -embeddings[index] @ embeddings[other])
    voices = [
        other
        for position, other in enumerate(others)
        if all(embeddings[other] @ embeddings[nearer] <= MODEL.duplicate_cosine for nearer in others[:position])
    ]
    residuals = [
        compute_naive_score(gallery, index, other)
        - MODEL.mean
        - MODEL.std * NORMAL.inv_cdf(1 - (rank - 0.375) / (len(voices) + 0.25))
        for rank, other in enumerate(voices[1 : linking.COHORT_SIZE + 1], 2)
    ]
    return statistics.median(residuals or [0]) * len(voices) / (len(voices) + MODEL.prior_voices)


def compute_naive_p_values(gallery):
    offsets = [compute_naive_offset(gallery, index) for index in range(len(gallery.seconds))]
    gallery_size, p_values = len(offsets) - 1, {}
    for probe, other in np.argwhere(~np.eye(len(offsets), dtype=bool)).tolist():
        offset = (offsets[probe] + max(offsets[other], offsets[probe] - linking.MAX_OFFSET_DIFFERENCE)) / 2
        score = compute_naive_score(gallery, probe, other) - MODEL.mean
        p_values[probe, other] = max(
            gallery_size * NORMAL.cdf((offset - score) / MODEL.std),
            min(gallery_size, MODEL.min_similar_voices) * NORMAL.cdf(-score / MODEL.std),
        )
    return p_values


@pytest.mark.parametrize("n_voices", [1, 2, 35])
def test_search_and_links_equal_the_naive_version(rng, n_voices):
    gallery = draw_gallery(rng, [0, 0, *range(n_voices), *range(n_voices // 3)], shared_weight=0.5, noise=0.7)
    p_values = compute_naive_p_values(gallery)
    for probe in range(len(gallery.seconds)):
        expected = {other: value for (first, other), value in p_values.items() if first == probe and value <= 0.3}
        matches = search_voiceprints(MODEL, gallery.embeddings[probe], gallery.seconds[probe], gallery, 0.3, probe)
        assert matches.indices.tolist() == sorted(expected, key=expected.get)
        np.testing.assert_allclose(matches.p_values, sorted(expected.values()), rtol=1e-6, atol=1e-15)
    probes = range(1, len(gallery.seconds), 2)
    candidates = sorted((pair for pair in p_values if p_values[pair] <= 2.5 * 0.02), key=p_values.get, reverse=True)
    searched_rows = {*probes, *{first: second for first, second in candidates if first in probes}.values()}
    max_p_value = 0.01 / max(1, len(gallery.seconds) / 10)
    expected_links = {pair: p_values[pair] <= max_p_value for pair in candidates if pair[0] in searched_rows}
    assert expected_links
    links, is_sufficient = find_links(MODEL, gallery, np.array(probes), 0.02)
    assert dict(zip(map(tuple, links.tolist()), is_sufficient, strict=True)) == expected_links


@pytest.mark.parametrize(("n_voices", "shared_weight"), [(100, 0.0), (3000, 0.0), (3000, 0.7)])
def test_rate_holds_for_larger_and_more_similar_populations(rng, n_voices, shared_weight):
    gallery = draw_gallery(rng, range(n_voices + 300), shared_weight=shared_weight)
    population = gallery.select_rows(np.arange(n_voices))
    has_match = [
        len(search_voiceprints(MODEL, probe, seconds, population, 0.1).indices) > 0
        for probe, seconds in zip(gallery.embeddings[n_voices:], gallery.seconds[n_voices:], strict=True)
    ]
    assert 0 < np.mean(has_match) <= 0.15


def test_voice_with_many_calls_does_not_become_its_own_cohort(rng):
    gallery = draw_gallery(rng, [0] * 200 + list(range(1, 100)))
    matches = search_voiceprints(MODEL, gallery.embeddings[0], gallery.seconds[0], gallery, 1e-3, 0)
    assert sorted(matches.indices) == list(range(1, 200))


def test_gallery_of_only_the_probe_has_no_link(rng):
    assert find_links(MODEL, draw_gallery(rng, [0]), np.array([0]), 0.1)[0].shape == (0, 2)


def test_components_join_chains():
    components = find_components([("a", "b"), ("c", "d"), ("e", "b"), ("f", "f")])
    assert sorted(map(sorted, components)) == [["a", "b", "e"], ["c", "d"], ["f"]]
