"""The thesis's sweeps of DVQSI (chapter 3, Tables 1 to 4) and of DVQSI-U (chapter 4, Tables 6 and 7)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from benchmarks.papers import paper_results
from benchmarks.papers.intervals import format_accuracy, format_error_reduction
from benchmarks.reporting import format_table, publish_results
from earmark_core.classifiers.pairwise_elimination import PairwiseElimination
from tests.harness.experiments import CALLS_CORPUS, PASSPHRASE_CORPUS, Experiment, ScoreMatrix

CHAPTER_4_DVQSI: dict[str, Any] = {"preset": "paper", "n_subspaces": 4, "features": {"hop_ms": 8}}
T2_VALUES = (1, 1.25, 1.5, 2, 3, 4, 6, 10, 0)
EMPHASIS_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "h": [{"emphasis": "power", "h": h} for h in paper_results.H_VALUES],
    "c": [{"emphasis": "threshold", "c": c} for c in paper_results.C_VALUES],
}


def score_elimination_settings(experiment: Experiment, settings: Sequence[Mapping[str, Any]]) -> list[ScoreMatrix]:
    """Score the landline probes under each of `settings`.

    The settings may affect only the pairwise elimination, because the model and the distortions are shared.
    """
    assert isinstance(experiment.classifier, PairwiseElimination)
    prepare_probe = experiment.classifier.build_probe_evaluator(experiment.model)
    eliminators = [
        replace(experiment.classifier, **setting).build_elimination_scorer(experiment.model) for setting in settings
    ]
    scores = []
    for initial_scores, compare_pair in map(prepare_probe, experiment.get_probe_features("landline")):
        cached_compare_pair = cache(compare_pair)
        scores.append([eliminator(initial_scores, cached_compare_pair) for eliminator in eliminators])
    return [
        ScoreMatrix(setting_scores, experiment.corpus.get_target_indices("landline"))
        for setting_scores in np.array(scores).swapaxes(0, 1)
    ]


def reproduce_chapter_3() -> None:
    for corpus, table_numbers in ((CALLS_CORPUS, (1, 2)), (PASSPHRASE_CORPUS, (3, 4))):
        vq = Experiment.from_method("vq", corpus, preset="paper", features={"hop_ms": 4}).score_channel("landline")
        experiments = [
            Experiment.from_method("dvqsi", corpus, preset="paper", n_subspaces=n_subspaces)
            for n_subspaces in paper_results.SUBSPACE_COUNTS
        ]
        grid = [
            score_elimination_settings(experiment, [*EMPHASIS_SETTINGS["h"], *EMPHASIS_SETTINGS["c"]])
            for experiment in experiments
        ]
        results_by_table = (
            [row[: len(paper_results.H_VALUES)] for row in grid],
            [row[len(paper_results.H_VALUES) :] for row in grid],
        )
        for table_number, symbol, results in zip(table_numbers, EMPHASIS_SETTINGS, results_by_table, strict=True):
            publish_results(f"thesis-table-{table_number}", _format_sweep_table(table_number, symbol, results, vq))


def _format_sweep_table(
    table_number: int, symbol: str, results: Sequence[Sequence[ScoreMatrix]], vq: ScoreMatrix
) -> str:
    paper_vq_accuracy, paper_accuracies = paper_results.CHAPTER_3[table_number]
    labels = [f"{symbol} = {setting[symbol]}" for setting in EMPHASIS_SETTINGS[symbol]]
    rows = [
        [
            n_subspaces,
            *(
                f"*{paper_accuracy}* · {format_accuracy(result)}"
                for paper_accuracy, result in zip(paper_row, result_row, strict=True)
            ),
        ]
        for n_subspaces, paper_row, result_row in zip(
            paper_results.SUBSPACE_COUNTS, paper_accuracies, results, strict=True
        )
    ]
    row, column = divmod(int(np.argmax(paper_accuracies)), len(labels))
    error_reduction = 100 * (paper_accuracies[row][column] - paper_vq_accuracy) / (100 - paper_vq_accuracy)
    return (
        f"{format_table(['m', *labels], rows)}\n\nVQ: *{paper_vq_accuracy}* · {format_accuracy(vq)}."
        " Fewer errors than VQ at the thesis's best"
        f" setting, m = {paper_results.SUBSPACE_COUNTS[row]} and {labels[column]}: *{error_reduction:.0f}* ·"
        f" {format_error_reduction(results[row][column], vq)}."
    )


def reproduce_chapter_4() -> None:
    settings = [{"t2": t2} for t2 in T2_VALUES]
    dvqsi_u_results = score_elimination_settings(Experiment.from_method("dvqsi-u", preset="paper"), settings)
    dvqsi_results = score_elimination_settings(Experiment.from_method("dvqsi", **CHAPTER_4_DVQSI), settings)
    paper_accuracies = [
        [f"*{t2}*", f"*{paper_accuracy}*", paper_results.TABLE_6_DVQSI.get(t2)]
        for t2, paper_accuracy in paper_results.TABLE_7.items()
    ]
    rows = [
        [
            t2,
            paper_accuracy,
            f"*{dvqsi}*" if dvqsi else "",
            f"{measured_t2:g}" if measured_t2 else "∞",
            format_accuracy(dvqsi_u_result),
            format_accuracy(dvqsi_result),
        ]
        for (t2, paper_accuracy, dvqsi), measured_t2, dvqsi_u_result, dvqsi_result in zip(
            paper_accuracies, T2_VALUES, dvqsi_u_results, dvqsi_results, strict=True
        )
    ]
    publish_results("thesis-tables-6-7", format_table(["*T2*", "*DVQSI-U*", "*DVQSI*", "T2", "DVQSI-U", "DVQSI"], rows))
