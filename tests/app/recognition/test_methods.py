"""The rankings of every method of the papers, over HTTP. The engines' tests cover the decisions."""

from itertools import zip_longest
from typing import get_args

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark_core.classifier_registry import CLASSIFIERS
from earmark_core.features.registry import FRONT_ENDS
from earmark_core.fusion.fusion import Rule

N_SPEAKERS, N_CALLS = 4, 4
MIN_CORRECT_COUNT = 10  # of 16 probes; random guessing reaches it with probability 1/600

TEXT_INDEPENDENT_CLASSIFIERS = [
    name for name, classifier_class in CLASSIFIERS.items() if not classifier_class.needs_passphrase
]
TEXT_DEPENDENT_CLASSIFIERS = [name for name in CLASSIFIERS if name not in TEXT_INDEPENDENT_CLASSIFIERS]
# The pairs cover every classifier and front end in one group.
PAIRED_METHODS = [
    f"{name}:{features}" for name, features in zip_longest(TEXT_INDEPENDENT_CLASSIFIERS, FRONT_ENDS, fillvalue="mfcc")
]
SMALL_MODEL_PARAMETERS = {  # for fast training
    **{name: {"codebook_size": 16} for name in ("vq", "dvqsi")},
    **{name: {"codebook_size": 16, "steps_per_speaker": 50} for name in ("lvq", "gvq")},
    **{name: {"n_units": 64, "steps": 60} for name in ("mlp", "tdnn")},
    **{name: {"n_trees": 2, "depth": 5, "max_frames": 500} for name in ("tree", "ntn")},
    "advqsi": {"codebook_size": 32, "general_size": 64},
    "dvqsi-u": {"codebook_size": 4, "n_subspaces": 2},
    "rbf": {"n_kernels": 128},
    "gmm": {"n_components": 8},
    "gmm-ubm": {"n_components": 16, "n_backgrounds": 1},
    "dhmm": {"n_symbols": 128, "n_states": 2},
    "hmm": {"n_states": 2},
}
VARIANT_PARAMETERS = {
    "dvqsi": {"preset": "paper", "n_subspaces": 2},
    "tsvq": {"affine_mapping": {}},
    "lvq": {"cohort_normalisation": {}},
    "gvq": {"features": {"noise_reduction": "wiener"}},
}
PARTITIONED_METHOD = "vq:mfcc:1of2"
FUSED_METHODS = ["vq:mfcc", "mlp:lar", "gmm-ubm:mfcc"]


def build_fast_parameters(name):
    classifier, features, *_ = name.split(":")
    feature_parameters = {"hop_ms": 32} | ({"order": 10} if features == "pfcms" else {})  # finding poles is slow
    augmentation_parameters = (
        {"degraded": False} if hasattr(CLASSIFIERS[classifier], "degraded") and name not in FUSED_METHODS else {}
    )
    parameters = (
        augmentation_parameters | SMALL_MODEL_PARAMETERS.get(classifier, {}) | VARIANT_PARAMETERS.get(classifier, {})
    )
    return parameters | {"features": feature_parameters | parameters.get("features", {})}


def train_group(group, corpus, channel, names, **settings):
    """Enroll `N_SPEAKERS` and return the group and its probe paths. Methods are set last, so they train once."""
    speakers = sorted((corpus / "enrol").iterdir())[:N_SPEAKERS]
    for directory in speakers:
        group.enroll_speaker(directory.name, *sorted(directory.iterdir())[:2])
    group.put(
        classifiers=names, parameters={name: build_fast_parameters(name) for name in names}, **settings
    ).raise_for_status()
    group.get(wait=True)  # under load, training can exceed one request's wait timeout
    group.wait_until_trained()
    return group, [
        path for directory in speakers for path in sorted((corpus / channel / directory.name).iterdir())[:N_CALLS]
    ]


def fuse_recording(group, path, **query):
    return group.post("/fuse", path, **query).raise_for_status().json()


def count_correct(rankings, paths):
    return sum(
        ranking["candidates"][0]["speaker"] == path.parent.name for ranking, path in zip(rankings, paths, strict=True)
    )


@pytest.fixture(scope="module")
def text_independent_group(new_group, neural, calls):
    """Probes are other sentences from the enrollment sessions, so that even the weakest method has a margin."""
    return train_group(new_group(neural, engine="builtin"), calls, "enrol-extra", [*PAIRED_METHODS, PARTITIONED_METHOD])


@pytest.fixture(scope="module")
def classifier_rankings(text_independent_group):
    """For each probe, every classifier's ranking."""
    group, paths = text_independent_group
    return [fuse_recording(group, path)["classifiers"] for path in paths]


@pytest.mark.parametrize("name", [*PAIRED_METHODS, PARTITIONED_METHOD])
def test_every_classifier_and_front_end_identifies_callers(name, text_independent_group, classifier_rankings):
    assert count_correct([call[name] for call in classifier_rankings], text_independent_group[1]) >= MIN_CORRECT_COUNT


def test_identify_ranks_as_the_classifier_that_it_names(text_independent_group, classifier_rankings):
    group, paths = text_independent_group
    for name in PAIRED_METHODS:
        result = group.identify_speaker(paths[0], engine=name)
        assert result["engine"] == name
        assert result["candidates"][0]["speaker"] == classifier_rankings[0][name]["candidates"][0]["speaker"]


def test_data_diversity_trains_on_different_clips(classifier_rankings):
    assert classifier_rankings[0][PARTITIONED_METHOD]["candidates"] != classifier_rankings[0]["vq:mfcc"]["candidates"]


def test_text_dependent_classifiers_identify_callers(new_group, neural, shared):
    names = [f"{name}:mfcc" for name in [*TEXT_DEPENDENT_CLASSIFIERS, "hmm"]]
    group = new_group(neural, engine="builtin", min_speech_seconds=0)  # two repetitions are under the default
    _, paths = train_group(group, shared / "speech/passphrase", "landline", names, mode="passphrase")
    rankings = [fuse_recording(group, path)["classifiers"] for path in paths]
    correct_counts = {name: count_correct([call[name] for call in rankings], paths) for name in names}
    assert min(correct_counts.values()) >= MIN_CORRECT_COUNT, correct_counts


@pytest.mark.parametrize(
    "query",
    [
        *({"rule": rule} for rule in get_args(Rule)),
        {"rule": "linear", "measure": "compatible", "weighting": "equal"},
        {"rule": "linear", "measure": "raw", "weighting": "gradient"},
        {"measure": "exponential", "alpha": [1, 10, 1], "weighting": "fisher"},
        {"weighting": "exhaustive", "shortlist": 2},
    ],
    ids=lambda query: "-".join(map(str, query.values())),
)
def test_every_rule_identifies_callers(query, text_independent_group):
    group, paths = text_independent_group
    results = [fuse_recording(group, path, classifiers=FUSED_METHODS, **query) for path in paths]
    assert count_correct(results, paths) >= MIN_CORRECT_COUNT
    assert (results[0]["rule"], list(results[0]["classifiers"])) == (query.get("rule", "log"), FUSED_METHODS)
    assert sum(ranking["weight"] for ranking in results[0]["classifiers"].values()) == pytest.approx(1)


@pytest.mark.parametrize("method_index", range(len(FUSED_METHODS)))
def test_all_the_weight_on_one_classifier_gives_its_ranking(method_index, text_independent_group):
    group, paths = text_independent_group
    result = fuse_recording(
        group,
        paths[-1],
        classifiers=FUSED_METHODS,
        weights=[5 * (name == FUSED_METHODS[method_index]) for name in FUSED_METHODS],
    )
    ranking = result["classifiers"][FUSED_METHODS[method_index]]
    assert ranking["weight"] == 1
    assert [entry["speaker"] for entry in result["candidates"]] == [entry["speaker"] for entry in ranking["candidates"]]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"rule": "average"}, (422, "invalid_request")),
        ({"weight": 1}, (422, "invalid_request")),
        ({"weights": [1, 2]}, (422, "invalid_fusion")),
        ({"weights": [1, -1, 1]}, (422, "invalid_fusion")),
        ({"weights": [1, "nan", 1]}, (422, "invalid_fusion")),
        ({"weights": [1, 1, 1], "weighting": "fisher"}, (422, "invalid_fusion")),
        ({"measure": "raw"}, (422, "invalid_fusion")),
        ({"measure": "probability"}, (422, "invalid_fusion")),
        ({"classifiers": ["vq", "svm"]}, (422, "unknown_engine")),
        ({"classifiers": ["vq", "gvq:acw"]}, (409, "engine_not_trained")),
    ],
    ids=str,
)
def test_an_invalid_fusion_is_rejected(query, expected, text_independent_group, problem):
    group, paths = text_independent_group
    assert problem(group.post("/fuse", paths[0], **{"classifiers": FUSED_METHODS} | query)) == expected


def test_every_paper_preset_is_valid_for_every_front_end(new_group, neural):
    group = new_group(neural, mode="passphrase", parameters={name: {"preset": "paper"} for name in CLASSIFIERS})
    for features in FRONT_ENDS:
        assert group.put(classifiers=[f"{name}:{features}" for name in CLASSIFIERS]).status_code == 200


@pytest.mark.parametrize("name", TEXT_DEPENDENT_CLASSIFIERS)
def test_a_text_dependent_classifier_is_rejected_in_text_independent_mode(name, new_group, neural, problem):
    assert problem(new_group(neural).put(classifiers=[name])) == (422, "needs_passphrase")
    group = new_group(neural, mode="passphrase", classifiers=[name])
    assert problem(group.put(mode="free-speech")) == (422, "needs_passphrase")


def test_a_quadratic_method_rejects_more_speakers_than_its_limit(new_group, neural, calls, problem):
    limit = neural.get("/v1/methods").json()["classifiers"]["dvqsi-u"]["max_speakers"]
    group, audio_options = new_group(neural, engine="builtin"), {"encoding": "f32le", "sample_rate": 8000}
    *clips, last_clip = (
        decode_audio(path.read_bytes()).get_utterance().truncate_speech(2).samples.astype("<f4").tobytes()
        for path in sorted((calls / "landline/unknown").iterdir())[: limit + 1]
    )
    for index, clip in enumerate(clips):
        group.enroll_speaker(f"s{index}", clip, **audio_options)
    group.put(classifiers=["dvqsi-u"]).raise_for_status()
    assert problem(group.post("/speakers/last/recordings", last_clip, **audio_options)) == (409, "too_many_speakers")
    assert group.put(classifiers=[]).json()["speakers"] == limit
    group.enroll_speaker("last", last_clip, **audio_options)
    assert problem(group.put(classifiers=["dvqsi-u"])) == (409, "too_many_speakers")
    group.delete().raise_for_status()


SCORES = {
    "a": {"ana": 0.5, "ben": 0.4, "cy": 0.1},
    "b": {"ana": 0.1, "ben": 0.8, "cy": 0.1},
    "c": {"ana": 0.2, "ben": 0.3, "cy": 0.5},
}


def fuse_scores(http, **body):
    return http.post("/v1/fuse", json=body).raise_for_status().json()


def test_client_scores_fuse_to_the_expected_values(neural):
    linear = fuse_scores(neural, scores=SCORES, rule="linear", weights={"a": 2, "b": 1, "c": 1})
    assert linear["weights"] == {"a": 0.5, "b": 0.25, "c": 0.25}
    assert [entry["speaker"] for entry in linear["candidates"]] == ["ben", "ana", "cy"]
    assert [entry["score"] for entry in linear["candidates"]] == pytest.approx([0.475, 0.325, 0.2])
    assert fuse_scores(neural, scores=SCORES, rule="majority")["best"] is None
    assert fuse_scores(neural, scores=SCORES, rule="majority", weights={"a": 1, "b": 1, "c": 3})["best"] == "cy"


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "linear", "weights": {"c": 9, "a": 1, "b": 2}},
        {"rule": "plurality", "weights": [3, 3, 3]},
        {"measure": "exponential", "alpha": {"c": 9, "a": 1, "b": 2}},
    ],
)
def test_order_of_json_keys_does_not_change_the_result(options, neural):
    reversed_scores = {name: dict(reversed(row.items())) for name, row in reversed(SCORES.items())}
    assert fuse_scores(neural, scores=reversed_scores, **options) == fuse_scores(neural, scores=SCORES, **options)


@pytest.mark.parametrize("rule", get_args(Rule))
def test_every_rule_fuses_real_scores_that_a_client_sends(rule, neural, text_independent_group, classifier_rankings):
    labeled_examples = [
        {
            "speaker": path.parent.name,
            "scores": {
                name: {entry["speaker"]: entry["score"] for entry in call[name]["candidates"]} for name in FUSED_METHODS
            },
        }
        for path, call in zip(text_independent_group[1], classifier_rankings, strict=True)
    ]
    results = [
        fuse_scores(
            neural, scores=call["scores"], rule=rule, measure="standard", examples=labeled_examples[1 - index % 2 :: 2]
        )
        for index, call in enumerate(labeled_examples)
    ]
    assert count_correct(results, text_independent_group[1]) >= MIN_CORRECT_COUNT


@pytest.mark.parametrize("weighting", ["fisher", "exhaustive", "gradient"])
def test_fitted_weights_favor_the_informative_classifier(weighting, neural, rng):
    names = ["ana", "ben", "cy"]

    def generate_scores(speaker):
        useful, noise = rng.normal(size=3) + 2 * np.eye(3)[speaker], rng.normal(size=3)
        return {"useful": dict(zip(names, useful, strict=True)), "noise": dict(zip(names, noise, strict=True))}

    examples = [{"speaker": names[index % 3], "scores": generate_scores(index % 3)} for index in range(150)]
    result = fuse_scores(neural, scores=generate_scores(0), measure="standard", weighting=weighting, examples=examples)
    assert result["weights"]["useful"] > 0.6


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"scores": {}}, "invalid_request"),
        ({"scores": {"a": {"ana": "high"}}}, "invalid_request"),
        ({"scores": {"a": {"ana": 1}, "b": {"ben": 1}}}, "invalid_request"),
        ({"examples": [{"speaker": "dee", "scores": SCORES}]}, "invalid_request"),
        ({"scores": {"a": {"ana": 3, "ben": -1}}}, "invalid_fusion"),
        ({"scores": {"a": {"ana": 1e300, "ben": 0}}, "measure": "standard"}, "invalid_fusion"),
        ({"rule": "logistic"}, "invalid_fusion"),
        ({"measure": "compatible"}, "invalid_fusion"),
        ({"weights": [0, 0, 0]}, "invalid_fusion"),
        ({"weights": [2, 1, 1]}, "invalid_fusion"),
        ({"weights": {"a": 1, "b": 1}}, "invalid_fusion"),
        ({"weights": {"a": 1, "b": 1, "c": -1}}, "invalid_fusion"),
        ({"measure": "exponential", "alpha": [1, 2, 3]}, "invalid_fusion"),
        ({"measure": "exponential", "alpha": [1, 2]}, "invalid_fusion"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_invalid_scores_are_rejected(body, code, neural, problem):
    assert problem(neural.post("/v1/fuse", json={"scores": SCORES} | body)) == (422, code)
