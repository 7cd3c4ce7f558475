from dataclasses import replace
from functools import cache

import pytest

from earmark.fraud.watchlists import adapt_recognizer
from tests.harness.corpus import load_utterances
from tests.harness.populations import (
    add_noise_to_probes,
    build_network_config,
    load_population,
    measure_false_accepts,
    train_recognizer,
)

N_TARGETS = 8


@pytest.fixture(scope="module")
def get_config(shared, tmp_path_factory):
    return cache(lambda network: build_network_config(network, tmp_path_factory.mktemp(network)))


@pytest.mark.parametrize("group_size", [1, 2, 5])
def test_a_small_group_matches_most_genuine_calls(get_config, group_size):
    speakers, calls = load_population("calls/enrol/*", group_size), [*load_utterances("calls/landline").values()]
    recognizer = train_recognizer(get_config("neural"), speakers)
    decisions = [
        recognizer.decide_identity(call, 0.01, index).decision for index in range(group_size) for call in calls[index]
    ]
    assert decisions.count("match") >= 0.6 * len(decisions)


@pytest.mark.parametrize("network", ["neural", "builtin"])
def test_similar_impostors_rarely_match_a_speaker_unlike_the_group(get_config, network):
    config = get_config(network)
    women, others = load_population("background/anf*", 24), load_population("calls/enrol/*", 19)
    recognizers = [train_recognizer(config, [*others, woman]) for woman in women[:N_TARGETS]]

    false_accepts = measure_false_accepts(recognizers, women, 0.01)
    assert false_accepts.total > 300
    assert false_accepts.value <= 0.03
    assert measure_false_accepts(recognizers, add_noise_to_probes(women), 0.01).value <= 0.05
    pooled_recognizers = [replace(recognizer, use_own_thresholds=False) for recognizer in recognizers]
    pooled_false_accepts = measure_false_accepts(pooled_recognizers, women, 0.01)
    assert pooled_false_accepts.value > 0.1
    genuine_decisions = [
        recognizer.decide_identity(probe, 0.01, len(others)).decision
        for recognizer, woman in zip(recognizers, women, strict=False)
        for probe in woman.probes
    ]
    assert genuine_decisions.count("match") >= 0.75 * len(genuine_decisions)


@pytest.mark.parametrize("group_size", [1, 5])
@pytest.mark.parametrize("network", ["neural", "builtin"])
def test_similar_impostors_rarely_match_in_a_small_group(get_config, network, group_size):
    women, others = load_population("background/anf*", 24), load_population("calls/enrol/*", group_size - 1)
    recognizers = [train_recognizer(get_config(network), [*others, woman]) for woman in women[:4]]
    assert measure_false_accepts(recognizers, women, 0.01).value <= 0.05


@pytest.mark.parametrize("network", ["neural", "builtin"])
def test_a_small_watchlist_hits_more_listed_callers_and_few_similar_ones(get_config, network):
    config, women = get_config(network), load_population("background/anf*", 24)
    original = train_recognizer(config, women[:3])
    (adapted,) = adapt_recognizer(original, 3)
    false_hits = [adapted.decide_identity(probe, 0.01).is_in_gallery for woman in women[3:] for probe in woman.probes]
    assert sum(false_hits) <= 0.02 * len(false_hits)
    original_count, adapted_count = (
        sum(recognizer.decide_identity(probe, 0.01).is_in_gallery for woman in women[:3] for probe in woman.probes)
        for recognizer in (original, adapted)
    )
    assert adapted_count > original_count


@pytest.mark.parametrize("network", ["neural", "builtin"])
def test_a_search_rarely_matches_any_of_several_unlike_speakers(get_config, network):
    women, others = load_population("background/anf*", 24), load_population("calls/enrol/*", 19)
    decisions = []
    for start in range(N_TARGETS - 3):
        enrolled_women = women[start : start + 4]
        recognizer = train_recognizer(get_config(network), [*others, *enrolled_women])
        probes = [probe for woman in women if woman not in enrolled_women for probe in woman.probes]
        decisions += [recognizer.decide_identity(probe, 0.01).decision for probe in probes]
    assert decisions.count("match") <= 0.05 * len(decisions)
