"""Speed against scikit-learn and hmmlearn, on the same frames and with models of the same size."""

import importlib
import logging
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import KernelDensity, KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from benchmarks.reporting import format_table, publish_results
from earmark_core.arrays import Frames
from earmark_core.classifiers.backpropagation import BATCH_FRAMES
from earmark_core.classifiers.base import Classifier, EnrollmentFeatures
from earmark_core.classifiers.bayes import Bayes
from earmark_core.classifiers.codebooks import subsample_frames
from earmark_core.classifiers.dhmm import DiscreteHmm
from earmark_core.classifiers.gmm import Gmm
from earmark_core.classifiers.hmm import Hmm
from earmark_core.classifiers.knn import Knn
from earmark_core.classifiers.mlp import Mlp
from earmark_core.classifiers.parzen import Parzen
from earmark_core.classifiers.sampling import pool_frames
from earmark_core.classifiers.tree import DecisionTree
from earmark_core.classifiers.vq import Vq
from tests.harness.experiments import Experiment

type ScoreFunction = Callable[[Frames], object]
type Trainer = Callable[[Sequence[Frames]], ScoreFunction]

N_FRAMES = 1000  # per speaker: the maximum that `knn` stores
N_PROBES = 6
N_EPOCHS = 3
# Earmark's iteration limit and per-frame tolerance. Scaling is the faster of hmmlearn's two implementations.
BAUM_WELCH_OPTIONS = {"n_iter": 6, "tol": 0.01 * N_FRAMES, "implementation": "scaling", "random_state": 0}


def _import_hmmlearn() -> ModuleType:
    """Import `hmmlearn.hmm` on demand, so that the other sections run without the `papers` extra."""
    try:
        return importlib.import_module("hmmlearn.hmm")
    except ModuleNotFoundError as error:
        raise SystemExit("The speed section needs hmmlearn: pip install --editable '.[papers]'") from error


def _make_per_speaker_trainer(create_model: Callable[[], Any], n_frames: int = N_FRAMES) -> Trainer:
    """Return a trainer that fits one model per speaker, on at most `n_frames` frames."""

    def train_models(speakers: Sequence[Frames]) -> ScoreFunction:
        models = [create_model().fit(subsample_frames(frames, n_frames)) for frames in speakers]
        return lambda probe: [model.score(probe) for model in models]

    return train_models


def _make_multiclass_trainer(create_model: Callable[[], Any]) -> Trainer:
    """Return a trainer that fits one model to all speakers."""

    def train_model(speakers: Sequence[Frames]) -> ScoreFunction:
        labels = np.repeat(np.arange(len(speakers)), [len(frames) for frames in speakers])
        model = create_model().fit(np.concatenate(speakers), labels)
        return lambda probe: model.predict_proba(probe).mean(axis=0)

    return train_model


def _train_trees(speakers: Sequence[Frames]) -> ScoreFunction:
    pooled_frames, speaker_indices = pool_frames(speakers, np.random.default_rng(0))
    trees = []
    for index, target_frames in enumerate(speakers):
        non_target_frames = subsample_frames(pooled_frames[speaker_indices != index], N_FRAMES)
        tree = DecisionTreeClassifier(criterion="entropy", max_depth=9, min_samples_split=10, random_state=0)
        labels = np.repeat([1, 0], [len(target_frames), len(non_target_frames)])
        trees.append(tree.fit(np.concatenate([target_frames, non_target_frames]), labels))
    return lambda probe: [tree.predict_proba(probe)[:, 1].mean() for tree in trees]


def _train_discrete_hmms(speakers: Sequence[Frames]) -> ScoreFunction:
    hmm = _import_hmmlearn()
    codebook = KMeans(512, random_state=0).fit(pool_frames(speakers, np.random.default_rng(0))[0])
    train = _make_per_speaker_trainer(
        lambda: hmm.CategoricalHMM(8, n_features=512, emissionprob_prior=1.1, **BAUM_WELCH_OPTIONS)
    )
    score = train([codebook.predict(frames)[:, None] for frames in speakers])
    return lambda probe: score(codebook.predict(probe)[:, None])


def _make_earmark_trainer(classifier: Classifier) -> Trainer:
    return lambda speakers: classifier.build_scorer(
        classifier.fit([EnrollmentFeatures([frames], [[]]) for frames in speakers], np.random.default_rng(0))
    )


def _time_training_and_scoring(
    train: Trainer, speakers: Sequence[Frames], probes: Sequence[Frames]
) -> tuple[float, float]:
    """Return CPU milliseconds for training, and for scoring one probe. Fast operations are averaged over repeats."""

    def measure_ms(function: Callable[[], object]) -> float:
        n_iterations, seconds = timeit.Timer(function, timer=time.process_time).autorange()
        return 1000 * seconds / n_iterations

    trained: dict[str, ScoreFunction] = {}
    train_ms = measure_ms(lambda: trained.update(score=train(speakers)))
    return train_ms, measure_ms(lambda: [trained["score"](probe) for probe in probes]) / len(probes)


def compare_speed() -> None:
    hmm = _import_hmmlearn()
    experiment = Experiment.from_method("gmm", degraded=False)
    speakers = [subsample_frames(enrollment.concatenate_frames(), N_FRAMES) for enrollment in experiment.enrollments]
    probes = experiment.get_probe_features("landline")[:N_PROBES]
    steps = N_EPOCHS * sum(map(len, speakers)) // BATCH_FRAMES
    comparisons: list[tuple[str, Classifier, str, Trainer]] = [
        ("vq", Vq(), "KMeans", _make_per_speaker_trainer(lambda: KMeans(64, random_state=0))),
        ("bayes", Bayes(), "QuadraticDiscriminantAnalysis", _make_multiclass_trainer(QuadraticDiscriminantAnalysis)),
        ("parzen", Parzen(), "KernelDensity", _make_per_speaker_trainer(KernelDensity, 384)),
        (
            "gmm",
            Gmm(),
            "GaussianMixture",
            _make_per_speaker_trainer(
                lambda: GaussianMixture(32, covariance_type="diag", tol=0.01, max_iter=15, random_state=0)
            ),
        ),
        (
            "knn",
            Knn(),
            "PCA, KNeighborsClassifier",
            _make_multiclass_trainer(lambda: make_pipeline(PCA(whiten=True), KNeighborsClassifier(16))),
        ),
        ("knn", Knn(), "KNeighborsClassifier alone", _make_multiclass_trainer(lambda: KNeighborsClassifier(16))),
        (
            "mlp",
            Mlp(steps=steps),
            "MLPClassifier",
            _make_multiclass_trainer(
                lambda: MLPClassifier((256, 256), batch_size=BATCH_FRAMES, max_iter=N_EPOCHS, random_state=0)
            ),
        ),
        ("tree", DecisionTree(n_trees=1, max_frames=N_FRAMES), "DecisionTreeClassifier", _train_trees),
        (
            "hmm",
            Hmm(n_components=1),
            "GaussianHMM",
            _make_per_speaker_trainer(lambda: hmm.GaussianHMM(8, **BAUM_WELCH_OPTIONS)),
        ),
        ("dhmm", DiscreteHmm(), "KMeans, CategoricalHMM", _train_discrete_hmms),
    ]
    rows = []
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)  # it warns for each model that has few frames
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # both have an iteration limit
        for name, classifier, label, baseline_trainer in comparisons:
            train_ms, probe_ms = _time_training_and_scoring(_make_earmark_trainer(classifier), speakers, probes)
            baseline_train_ms, baseline_probe_ms = _time_training_and_scoring(baseline_trainer, speakers, probes)
            rows.append([f"`{name}`", label, train_ms, baseline_train_ms, probe_ms, baseline_probe_ms])
    publish_results(
        "counterparts", format_table(["Method", "Counterpart", "Train (ms)", "Theirs", "Call (ms)", "Theirs"], rows)
    )
