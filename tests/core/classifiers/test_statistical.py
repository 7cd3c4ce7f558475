import json
from dataclasses import fields, replace

import numpy as np
import pytest
from scipy.cluster.vq import vq
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm
from sklearn.neighbors import KernelDensity

from earmark_core.classifiers.base import EnrollmentFeatures, Model
from earmark_core.classifiers.bayes import Bayes
from earmark_core.classifiers.dhmm import DiscreteHmm
from earmark_core.classifiers.dtw import Dtw
from earmark_core.classifiers.gmm import Gmm
from earmark_core.classifiers.gmm_ubm import GmmUbm
from earmark_core.classifiers.hmm import Hmm
from earmark_core.classifiers.parzen import Parzen
from earmark_core.passphrase.verifier import Passphrase

CLASSIFIER_CLASSES = [Bayes, Parzen, Gmm, GmmUbm, DiscreteHmm, Hmm, Dtw, Passphrase]
CONFIGURATIONS = {
    **{classifier_class.__name__: classifier_class() for classifier_class in CLASSIFIER_CLASSES},
    **{
        f"{cls.__name__}-paper": cls(**{k: v for k, v in cls.paper.items() if k != "features"})
        for cls in CLASSIFIER_CLASSES
    },
    "Parzen-paper": Parzen(window="hypercube", width=0.3),  # low-dimensional data need a smaller hypercube
    "Hmm-phrase": Hmm(topology="left-to-right", scoring="viterbi"),
    "DiscreteHmm-phrase": DiscreteHmm(topology="left-to-right"),
    "Dtw-multiple": Dtw(templates="multiple", slope_weight="a"),
}
PHONE_MEANS = 3 * np.random.default_rng(1).normal(size=(6, 5))
SPEAKER_MEANS = PHONE_MEANS + np.random.default_rng(2).normal(size=(4, 6, 5))


def generate_utterance(phone_means, rng):
    frames = np.repeat(phone_means, rng.integers(8, 14, len(phone_means)), axis=0)
    return (frames + 0.5 * rng.normal(size=frames.shape)).astype(np.float32)


@pytest.fixture
def enrollments(rng):
    return [
        EnrollmentFeatures(
            [generate_utterance(v, rng) for _ in range(3)],
            [[generate_utterance(v, rng)], [], [generate_utterance(v, rng)]],
        )
        for v in SPEAKER_MEANS
    ]


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_speakers_are_identified_and_subset_scores_match(name, enrollments, rng):
    classifier, probes = CONFIGURATIONS[name], [generate_utterance(phone_means, rng) for phone_means in SPEAKER_MEANS]
    model = classifier.fit(enrollments, rng)
    json.dumps(model.report, allow_nan=False)
    score = classifier.build_scorer(model)
    assert [score(probe).argmax() for probe in probes] == [0, 1, 2, 3]
    speaker_indices = [3, 1] * 40  # several blocks
    score_subset = classifier.build_scorer(
        replace(model, speakers=[model.speakers[index] for index in speaker_indices])
    )
    np.testing.assert_allclose(score_subset(probes[0]), score(probes[0])[speaker_indices], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_added_speaker_is_identified(name, enrollments, rng):
    classifier = CONFIGURATIONS[name]
    model = classifier.fit(enrollments[:3], rng)
    speaker_models = [*model.speakers, classifier.fit_speaker(model.background_model, enrollments[3], rng)]
    assert (
        classifier.build_scorer(Model(model.background_model, speaker_models))(
            generate_utterance(SPEAKER_MEANS[3], rng)
        ).argmax()
        == 3
    )


def assert_finite_with_minimal_data(classifier, n_features, rng):
    clips = [rng.normal(size=(20, n_features)).astype(np.float32), np.ones((20, n_features), np.float32)]
    score = classifier.build_scorer(classifier.fit([EnrollmentFeatures([clip], [[]]) for clip in clips], rng))
    for probe in (clips[1], clips[0][:1], 50 * np.tile(clips[0], (27, 1))):
        assert np.isfinite(score(probe)).tolist() == [True, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_features", [1, 30])
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_scores_are_finite_with_minimal_data(name, n_features, rng):
    assert_finite_with_minimal_data(CONFIGURATIONS[name], n_features, rng)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bound", ["ge", "le"])
@pytest.mark.parametrize("classifier_class", CLASSIFIER_CLASSES[:-1])
def test_scores_are_finite_at_parameter_bounds(classifier_class, bound, rng):
    boundary_parameters = {
        field.name: field.metadata[bound] for field in fields(classifier_class) if bound in field.metadata
    }
    assert_finite_with_minimal_data(classifier_class(**boundary_parameters), 3, rng)


def fit_and_score(classifier, enrollments, rng):
    model, probe = classifier.fit(enrollments, rng), generate_utterance(SPEAKER_MEANS[0], rng)
    return model, probe, classifier.build_scorer(model)(probe)[0]


def compute_mixture_log_density(frames, weights, means, variances):
    return np.log(norm.pdf(frames[:, None], means, np.sqrt(variances)).prod(axis=-1) @ weights).mean()


def test_bayes_score_is_gaussian_log_density(enrollments, rng):
    model, probe, score = fit_and_score(Bayes(ridge=0.1, degraded=False), enrollments, rng)
    target_frames = enrollments[0].concatenate_frames()
    covariance = np.cov(target_frames.T, bias=True) + np.diag(0.1 * model.background_model["variance"])
    assert score == pytest.approx(multivariate_normal(target_frames.mean(axis=0), covariance).logpdf(probe).mean())


def test_gaussian_parzen_matches_scikit_learn(enrollments, rng):
    model, probe, score = fit_and_score(Parzen(width=0.5, n_samples=100), enrollments, rng)
    scale = np.sqrt(model.background_model["variance"])
    reference = KernelDensity(bandwidth=0.5).fit(model.speakers[0]["samples"] / scale)
    assert score == pytest.approx(reference.score_samples(probe / scale).mean() - np.log(scale).sum(), rel=1e-4)


def test_hypercube_parzen_counts_samples(enrollments, rng):
    model, probe, score = fit_and_score(Parzen(window="hypercube", width=0.5, n_samples=100), enrollments, rng)
    edges = 0.5 * np.sqrt(12 * model.background_model["variance"])
    counts = (np.abs(probe[:, None] - model.speakers[0]["samples"]) <= edges / 2).all(axis=-1).sum(axis=1)
    assert score == pytest.approx(np.log((counts + 0.5) / 100 / edges.prod()).mean(), rel=1e-4)


def test_gmm_score_is_mixture_log_density(enrollments, rng):
    model, probe, score = fit_and_score(Gmm(n_components=4), enrollments, rng)
    assert score == pytest.approx(compute_mixture_log_density(probe, **model.speakers[0]), rel=1e-4)


def test_gmm_ubm_matches_map_adaptation_and_llr(enrollments, rng):
    classifier = GmmUbm(scoring="likelihood-ratio", n_backgrounds=1, n_components=4, relevance=16, degraded=False)
    model, probe, score = fit_and_score(classifier, enrollments, rng)
    target_frames = enrollments[0].concatenate_frames()
    speaker_model = {name: value[0] for name, value in model.speakers[0].items()}
    weights, means, variances = (model.background_model[name][0] for name in ("weights", "means", "variances"))
    joint = weights * norm.pdf(target_frames[:, None], means, np.sqrt(variances)).prod(axis=-1)
    posteriors = (joint / joint.sum(axis=1, keepdims=True)).T
    expected_means = (posteriors @ target_frames + 16 * means) / (posteriors.sum(axis=1, keepdims=True) + 16)
    np.testing.assert_allclose(speaker_model["means"], expected_means, atol=1e-3)
    expected_llr = compute_mixture_log_density(probe, **speaker_model) - compute_mixture_log_density(
        probe, weights, means, variances
    )
    assert score == pytest.approx(expected_llr, abs=1e-3)


def test_eigenchannels_compensate_for_channel_offset(rng):
    def generate_degraded_utterance(phone_means):
        return generate_utterance(phone_means, rng) + np.float32([0.6 * rng.normal(), 0, 0, 0, 0])

    speaker_means = 3 * PHONE_MEANS + 0.15 * rng.normal(size=(6, 6, 5))
    enrollments = [
        EnrollmentFeatures([generate_degraded_utterance(phone_means) for _ in range(6)], [[]] * 6)
        for phone_means in speaker_means
    ]
    probes = [[generate_degraded_utterance(phone_means) for _ in range(20)] for phone_means in speaker_means]
    error_counts = []
    for n_channels in (0, 1):
        classifier = GmmUbm(n_components=6, n_backgrounds=1, n_channels=n_channels)
        score = classifier.build_scorer(classifier.fit(enrollments, rng))
        error_counts.append(
            sum(score(probe).argmax() != index for index, utterances in enumerate(probes) for probe in utterances)
        )
    assert error_counts[1] < error_counts[0] / 2


@pytest.mark.parametrize("scoring", ["forward", "viterbi"])
@pytest.mark.parametrize("classifier_class", [Hmm, DiscreteHmm])
def test_hmms_match_the_naive_recursion(classifier_class, scoring, enrollments, rng):
    model, probe, score = fit_and_score(classifier_class(n_states=3, scoring=scoring), enrollments, rng)
    speaker_model = model.speakers[0]
    if classifier_class is Hmm:
        assert speaker_model["weights"].shape == (3, 4)
        log_densities = norm.logpdf(
            probe[:, None, None], speaker_model["means"], np.sqrt(speaker_model["variances"])
        ).sum(axis=-1)
        log_emissions = logsumexp(log_densities, b=speaker_model["weights"], axis=-1)
    else:
        np.testing.assert_allclose(np.exp(speaker_model["log_symbols"]).sum(axis=-1), 1, rtol=1e-5)
        log_emissions = speaker_model["log_symbols"][:, vq(probe, model.background_model["codebook"])[0]].T
    for name in speaker_model.keys() & {"start", "transitions", "weights"}:
        np.testing.assert_allclose(speaker_model[name].sum(axis=-1), 1, rtol=1e-5)
    combine_paths = logsumexp if scoring == "forward" else np.max
    log_alpha = np.log(speaker_model["start"], dtype=float) + log_emissions[0]
    for log_emission in log_emissions[1:]:
        log_alpha = combine_paths(log_alpha[:, None] + np.log(speaker_model["transitions"]), axis=0) + log_emission
    expected = combine_paths(log_alpha)
    assert score == pytest.approx(expected / len(probe), rel=1e-3)


@pytest.mark.parametrize("name", ["Hmm-phrase", "DiscreteHmm-phrase", "Dtw", "Dtw-paper"])
def test_text_dependent_models_discriminate_phone_order(name, rng):
    phrases = [SPEAKER_MEANS[0], SPEAKER_MEANS[0][::-1]]
    enrollments = [
        EnrollmentFeatures([generate_utterance(phrase, rng) for _ in range(4)], [[]] * 4) for phrase in phrases
    ]
    score = CONFIGURATIONS[name].build_scorer(CONFIGURATIONS[name].fit(enrollments, rng))
    assert [score(generate_utterance(phrase, rng)).argmax() for phrase in phrases * 5] == [0, 1] * 5
