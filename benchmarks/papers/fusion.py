"""Chapter 6 of the thesis, and fusion with weights trained as in the service."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.stats import zscore

from benchmarks.papers import paper_results
from benchmarks.papers.intervals import format_accuracy, format_error_reduction
from benchmarks.reporting import format_table, publish_results
from earmark_core.arrays import Floats
from earmark_core.classifier_registry import CLASSIFIERS
from earmark_core.decision.training_data import FeatureConfig, SpeakerTrainingData, build_training_data
from earmark_core.decision.trials import Trials, run_trials
from earmark_core.fusion.fusion import Fuser, Fusion
from tests.harness.experiments import (
    CALLS_CORPUS,
    CHANNELS,
    HELD_OUT_SUBSET,
    PASSPHRASE_CORPUS,
    Corpus,
    Experiment,
    ScoreMatrix,
)

ALPHAS = (1, 3, 10, 30, 100)
DEFAULT_PAIR = ("advqsi", "advqsi:lar")
CANDIDATES = [
    *(
        name
        for name, classifier in CLASSIFIERS.items()
        if not classifier.max_speakers and not classifier.needs_passphrase
    ),
    *(f"{name}:lar" for name in ("advqsi", "gmm-ubm", "tdnn")),
]
N_SELECTED = 4
FUSIONS = {
    "**`log`, `gradient`** (default)": Fusion(),
    **{f"`log`, `{name}`": Fusion(weighting=name) for name in ("equal", "fisher", "exhaustive")},
    **{
        f"`{rule}`": Fusion(rule=rule)
        for rule in ("linear", "plurality", "borda", "logistic", "dempster-shafer", "choquet")
    },
    "`linear`, `raw` (thesis 7.2)": Fusion(rule="linear", measure="raw"),
}


def fuse_scores(fuser: Fuser, subsystems: Sequence[ScoreMatrix]) -> ScoreMatrix:
    stacked_scores = np.stack([subsystem.scores for subsystem in subsystems], axis=1)
    return ScoreMatrix(
        np.array([fuser(probe_scores, np.arange(probe_scores.shape[1])) for probe_scores in stacked_scores]),
        subsystems[0].target_indices,
    )


def _compute_leave_one_out_scores(experiment: Experiment) -> Floats:
    """Score each speaker's clip i against codebooks trained without every speaker's clip i (Figure 27)."""
    scores = []
    for clip_index in range(len(experiment.enrollments[0].clips)):
        remaining_enrollments = [enrollment.exclude_clips([clip_index]) for enrollment in experiment.enrollments]
        scorer = experiment.classifier.build_scorer(
            experiment.classifier.fit(remaining_enrollments, np.random.default_rng(0))
        )
        scores += [scorer(enrollment.clips[clip_index]) for enrollment in experiment.enrollments]
    return np.array(scores)


def _build_table_10_column(corpus: Corpus) -> list[str]:
    experiments = [
        Experiment.from_method(name, corpus, preset="paper", features={"hop_ms": 16}) for name in ("vq:mfcc", "vq:lar")
    ]
    subsystems = [experiment.score_channel("landline") for experiment in experiments]
    training_scores = np.array([_compute_leave_one_out_scores(experiment) for experiment in experiments])
    target_indices = np.arange(training_scores.shape[1]) % training_scores.shape[2]
    compatible_fusion = Fusion(rule="linear", measure="compatible", weighting="equal")
    single_results = [
        fuse_scores(compatible_fusion.fit(training_scores[[index]], target_indices), [subsystem])
        for index, subsystem in enumerate(subsystems)
    ]
    fused_result = fuse_scores(compatible_fusion.fit(training_scores, target_indices), subsystems)
    paper_accuracies = paper_results.TABLE_10[corpus.name]
    fusers = [
        Fusion(rule="linear", measure="raw").fit(training_scores, target_indices),
        *(Fusion(rule="linear", measure="exponential", alpha=(1, alpha)).build_untrained_fuser(2) for alpha in ALPHAS),
    ]
    best_paper_accuracy = max(paper_accuracies[:2])
    paper_reduction = 100 * (paper_accuracies[-1] - best_paper_accuracy) / (100 - best_paper_accuracy)
    return [
        *(
            f"*{paper_accuracy}* · {format_accuracy(result)}"
            for paper_accuracy, result in zip(
                paper_accuracies, [*subsystems, *single_results, fused_result], strict=True
            )
        ),
        f"*{paper_reduction:.0f}* · {format_error_reduction(fused_result, _select_best_subsystem(subsystems))}",
        *(format_accuracy(fuse_scores(fuser, subsystems)) for fuser in fusers),
    ]


def reproduce_chapter_6() -> None:
    labels = [
        *(f"{name}, by {output}" for output in ("distortion", "probability") for name in ("MFCC", "LAR")),
        "**Fused**",
        "Fewer errors than the better distortion",
        "Distortions, with weights by gradient (7.2)",
        *(f"exp(−αd), α = {alpha} for LAR (Figure 28)" for alpha in ALPHAS),
    ]
    columns = [
        _build_table_10_column(corpus) for corpus in (Corpus("calls", ("enrol", HELD_OUT_SUBSET)), PASSPHRASE_CORPUS)
    ]
    publish_results(
        "thesis-table-10", format_table(["", "Text-independent", "Text-dependent"], zip(labels, *columns, strict=True))
    )


def _select_best_subsystem(subsystems: Sequence[ScoreMatrix]) -> ScoreMatrix:
    return min(subsystems, key=lambda subsystem: int(subsystem.is_error.sum()))


def select_subsystems(held_out_scores: Mapping[str, ScoreMatrix], n_subsystems: int) -> list[str]:
    """Select `n_subsystems` greedily, each minimizing the cross-entropy of the fused scores."""

    def compute_loss(names: Sequence[str]) -> float:
        scores = np.array([held_out_scores[name].scores for name in names])
        optimize_result = Fusion().fit(scores, held_out_scores[names[0]].target_indices).optimize_result
        return optimize_result.costs[-1] if optimize_result else np.inf

    selected: list[str] = []
    for _ in range(n_subsystems):
        selected = min(([*selected, name] for name in held_out_scores if name not in selected), key=compute_loss)
    return selected


def _run_calibration_trials(names: Sequence[str]) -> dict[str, Trials]:
    experiments = [Experiment.from_method(name) for name in names]
    speakers = [
        build_training_data(clips, [FeatureConfig(experiment.front_end) for experiment in experiments])
        for clips in CALLS_CORPUS.load_speakers().values()
    ]

    def cross_validate(experiment: Experiment, training_data: Sequence[SpeakerTrainingData]) -> Trials:
        classifier, rng = experiment.classifier, np.random.default_rng(0)
        return run_trials(
            classifier, experiment.model, training_data, [], lambda fold: classifier.fit(list(fold.values()), rng)
        )

    trials = map(cross_validate, experiments, zip(*speakers, strict=True), strict=True)
    return dict(zip(names, trials, strict=True))


def _evaluate_oracle_selection(channel: str) -> list[object]:
    """Return an upper bound on the gain from fusion: the ensemble is selected on the probes that evaluate it."""
    subsystems = {name: Experiment.from_method(name).score_channel(channel) for name in CANDIDATES}
    z_scores = {name: zscore(subsystem.scores, axis=1) for name, subsystem in subsystems.items()}
    target_indices = CALLS_CORPUS.get_target_indices(channel)

    def sum_scores(ensemble: Sequence[str]) -> ScoreMatrix:
        return ScoreMatrix(np.sum([z_scores[name] for name in ensemble], axis=0), target_indices)

    ensembles = (ensemble for size in range(2, N_SELECTED + 1) for ensemble in combinations(subsystems, size))
    ensemble = min(ensembles, key=lambda ensemble: int(sum_scores(ensemble).is_error.sum()))
    is_always_error = np.all([subsystem.is_error for subsystem in subsystems.values()], axis=0)
    error_reduction = format_error_reduction(
        sum_scores(ensemble), _select_best_subsystem([subsystems[name] for name in ensemble])
    )
    return [
        channel,
        100 * float(is_always_error.mean()),
        _format_ensemble(ensemble),
        format_accuracy(sum_scores(ensemble)),
        error_reduction,
    ]


def _format_ensemble(ensemble: Sequence[str]) -> str:
    return " + ".join(f"`{name}`" for name in ensemble)


def evaluate_learned_fusion() -> None:
    selected = select_subsystems(
        {name: Experiment.from_method(name).score_channel(HELD_OUT_SUBSET) for name in CANDIDATES}, N_SELECTED
    )
    trials = _run_calibration_trials(list(dict.fromkeys([*DEFAULT_PAIR, *selected])))

    def format_cells(names: Sequence[str], fusion: Fusion) -> list[str]:
        fuser = fusion.fit(np.array([trials[name].scores for name in names]), trials[names[0]].truth)
        row = [", ".join(f"{weight:.2f}" for weight in fuser.weights)]
        for channel in CHANNELS:
            subsystems = [Experiment.from_method(name).score_channel(channel) for name in names]
            fused_result = fuse_scores(fuser, subsystems)
            row += [
                format_accuracy(fused_result),
                format_error_reduction(fused_result, _select_best_subsystem(subsystems)),
            ]
        return row

    header = ["Weights", "Landline", "Fewer errors", "Mobile", "Fewer errors"]
    ensembles = [DEFAULT_PAIR, *(selected[:size] for size in range(2, N_SELECTED + 1))]
    rows = [[_format_ensemble(names), *format_cells(names, Fusion())] for names in ensembles]
    publish_results("fusion-members", format_table(["Members", *header], rows))
    rows = [[label, *format_cells(selected, fusion)] for label, fusion in FUSIONS.items()]
    publish_results("fusion-rules", format_table(["Rule", *header], rows))
    header = ["Channel", "Calls that every candidate gets wrong", "Best subset", "Correct", "Fewer errors"]
    publish_results("fusion-limit", format_table(header, map(_evaluate_oracle_selection, CHANNELS)))
