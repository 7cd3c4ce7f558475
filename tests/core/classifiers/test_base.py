"""The contract of core/earmark_core/classifiers/base.py, for every registered classifier."""

import io
import json
from functools import cache

import numpy as np
import pytest

from earmark_core.classifier_registry import CLASSIFIERS
from earmark_core.classifiers.base import EnrollmentFeatures, Model

N_SPEAKERS, N_PHONES, N_FEATURES = 5, 5, 12
_data_rng = np.random.default_rng(1)
# All speakers have the same phone sequence, so the data suit text-independent and text-dependent classifiers.
# The speakers' frame distributions overlap, as in real speech.
SPEAKER_MEANS = (
    2 * _data_rng.normal(size=(N_PHONES, N_FEATURES))
    + 0.5 * _data_rng.normal(size=(N_SPEAKERS + 1, 1, N_FEATURES))
    + 0.5 * _data_rng.normal(size=(N_SPEAKERS + 1, N_PHONES, N_FEATURES))
)

pytestmark = pytest.mark.parametrize("name", CLASSIFIERS)


def generate_utterance(speaker, rng, n_frames=50):
    phone_indices = np.arange(n_frames) * N_PHONES // n_frames
    return (SPEAKER_MEANS[speaker, phone_indices] + rng.normal(size=(n_frames, N_FEATURES))).astype(np.float32)


def generate_enrollment(speaker):
    rng = np.random.default_rng(100 + speaker)
    clips = [generate_utterance(speaker, rng, n_frames) for n_frames in (45, 50, 55, 60)]
    return EnrollmentFeatures(clips, [[clip + 0.3 * rng.standard_normal(clip.shape, np.float32)] for clip in clips])


def fit_model(classifier):
    return classifier.fit([generate_enrollment(speaker) for speaker in range(N_SPEAKERS)], np.random.default_rng(0))


@cache
def get_fitted_classifier(name):
    classifier = CLASSIFIERS[name]()
    return classifier, fit_model(classifier)


def identify_speakers(classifier, model, speakers, rng):
    """Return the index of the top-scoring speaker model for a new utterance by each speaker."""
    scorer = classifier.build_scorer(model)
    scores = np.array([scorer(generate_utterance(speaker, rng)) for speaker in speakers])
    assert scores.shape == (len(speakers), len(model.speakers))
    assert np.isfinite(scores).all()
    return scores.argmax(axis=1).tolist()


def round_trip_arrays(arrays):
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    file.seek(0)
    loaded = dict(np.load(file, allow_pickle=False))
    for array in loaded.values():
        array.setflags(write=False)  # scorers run concurrently and must not modify the model
    return loaded


def test_default_parameters_identify_speakers(name, rng):
    assert identify_speakers(*get_fitted_classifier(name), range(N_SPEAKERS), rng) == list(range(N_SPEAKERS))


def test_paper_parameters_identify_speakers(name, rng):
    classifier_class = CLASSIFIERS[name]
    classifier = classifier_class(**{key: value for key, value in classifier_class.paper.items() if key != "features"})
    assert identify_speakers(classifier, fit_model(classifier), range(N_SPEAKERS), rng) == list(range(N_SPEAKERS))


def test_fit_is_deterministic_for_fixed_seed(name):
    classifier, model = get_fitted_classifier(name)
    refitted_model = fit_model(classifier)
    np.testing.assert_equal(
        [refitted_model.background_model, *refitted_model.speakers], [model.background_model, *model.speakers]
    )


@pytest.mark.parametrize("speaker_indices", [[4, 0, 2], [3]], ids=["reordered", "single"])
def test_speaker_subset_is_identified(name, speaker_indices, rng):
    classifier, model = get_fitted_classifier(name)
    subset = Model(model.background_model, [model.speakers[speaker] for speaker in speaker_indices])
    assert identify_speakers(classifier, subset, speaker_indices, rng) == list(range(len(speaker_indices)))


def test_model_round_trips_without_pickle(name, rng):
    classifier, model = get_fitted_classifier(name)
    report = json.loads(json.dumps(dict(model.report), allow_nan=False))
    loaded = Model(
        round_trip_arrays(model.background_model),
        [round_trip_arrays(speaker_model) for speaker_model in model.speakers],
        report,
    )
    probe = generate_utterance(1, rng)
    probe.setflags(write=False)
    np.testing.assert_allclose(
        classifier.build_scorer(loaded)(probe), classifier.build_scorer(model)(probe), rtol=1e-4, atol=1e-5
    )


def test_fit_speaker_adds_speaker_unless_max_speakers_is_set(name, rng):
    classifier, model = get_fitted_classifier(name)
    if classifier.max_speakers is not None:
        assert classifier.max_speakers >= 50
        return
    speaker_model = classifier.fit_speaker(
        round_trip_arrays(model.background_model), generate_enrollment(N_SPEAKERS), rng
    )
    extended_model = Model(model.background_model, [*model.speakers, round_trip_arrays(speaker_model)])
    assert identify_speakers(classifier, extended_model, range(N_SPEAKERS + 1), rng) == list(range(N_SPEAKERS + 1))


def test_fit_accepts_two_speakers_with_twenty_frames(name, rng):
    classifier = CLASSIFIERS[name]()
    scorer = classifier.build_scorer(
        classifier.fit([EnrollmentFeatures([generate_utterance(speaker, rng, 20)], [[]]) for speaker in (0, 1)], rng)
    )
    scores = np.array([scorer(generate_utterance(speaker, rng, 20)) for speaker in (0, 1)])
    assert np.isfinite(scores).all()
    assert scores.argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("n_frames", [3, 1300])
def test_scores_are_finite_for_short_and_long_probes(name, n_frames, rng):
    classifier, model = get_fitted_classifier(name)
    assert np.isfinite(classifier.build_scorer(model)(generate_utterance(0, rng, n_frames))).all()
