"""Accuracy and cost of every classifier and front end."""

from collections.abc import Sequence
from typing import Any

from benchmarks.papers.intervals import format_accuracy
from benchmarks.reporting import format_table, publish_results
from earmark_core.classifier_registry import CLASSIFIERS
from earmark_core.features.registry import FRONT_ENDS
from tests.harness.experiments import CALLS_CORPUS, CHANNELS, PASSPHRASE_CORPUS, Corpus, Experiment

COLUMNS = ["Landline", "Mobile", "Train (s)", "Call (ms)"]
OPTIONS: dict[str, dict[str, Any]] = {
    "`deltas` 0": {"features": {"deltas": 0}},
    "`deltas` 2": {"features": {"deltas": 2}},
    "`mean_subtraction`": {"features": {"mean_subtraction": True}},
    "`inverse_filter`": {"features": {"inverse_filter": True}},
    "`spectral-subtraction`": {"features": {"noise_reduction": "spectral-subtraction"}},
    "`wiener`": {"features": {"noise_reduction": "wiener"}},
    "`affine_mapping`": {"affine_mapping": {}},
    "`cohort_normalisation`": {"cohort_normalisation": {}},
}


def _format_cells(experiment: Experiment, channels: Sequence[str] = CHANNELS) -> list[object]:
    return [
        *(format_accuracy(experiment.score_channel(channel)) for channel in channels),
        experiment.train_s,
        experiment.score_channel("landline").probe_ms,
    ]


def _build_classifier_table(names: Sequence[str], corpus: Corpus) -> str:
    experiments = {name: Experiment.from_method(name, corpus) for name in names}
    rows = {
        name: [
            f"`{name}`",
            *_format_cells(experiment),
            *_format_cells(Experiment.from_method(name, corpus, preset="paper"), ["landline"]),
        ]
        for name, experiment in experiments.items()
    }
    ranked_names = sorted(
        names,
        key=lambda name: sum(int(experiments[name].score_channel(channel).is_error.sum()) for channel in CHANNELS),
    )
    header = ["Method", *COLUMNS, "Printed: landline", "Train (s)", "Call (ms)"]
    return format_table(header, [rows[name] for name in ranked_names])


def compare_classifiers() -> None:
    text_independent = [name for name, classifier_class in CLASSIFIERS.items() if not classifier_class.needs_passphrase]
    publish_results("every-classifier", _build_classifier_table(text_independent, CALLS_CORPUS))
    text_dependent = [name for name in CLASSIFIERS if name not in text_independent]
    publish_results(
        "passphrase-classifiers", _build_classifier_table([*text_dependent, "hmm", "dhmm"], PASSPHRASE_CORPUS)
    )


def compare_front_ends() -> None:
    rows = [[f"`{name}`", *_format_cells(Experiment.from_method(f"vq:{name}"))] for name in FRONT_ENDS]
    rows += [
        [f"`mfcc`, {label}", *_format_cells(Experiment.from_method("vq", **parameters))]
        for label, parameters in OPTIONS.items()
    ]
    publish_results("every-front-end", format_table(["Front end", *COLUMNS], rows))
