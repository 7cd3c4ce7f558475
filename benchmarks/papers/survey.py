"""The survey's Tables 1 and 2: passphrase verification by NTN, HMM and DTW, alone and in a linear pool."""

from itertools import product

import numpy as np

from benchmarks.papers import paper_results
from benchmarks.papers.intervals import compute_run_eer, format_eer
from benchmarks.reporting import format_table, publish_results
from earmark_core.arrays import Floats, Ints
from earmark_core.fusion.fusion import Fusion
from earmark_core.passphrase.verifier import Passphrase
from tests.harness.experiments import CHANNELS, PASSPHRASE_CORPUS, Experiment, ScoreMatrix

SUBSYSTEMS = np.array(["NTN", "HMM", "DTW"])
N_GRID_STEPS = 20
WEIGHT_GRID = (
    np.array([point for point in product(range(N_GRID_STEPS + 1), repeat=3) if sum(point) == N_GRID_STEPS])
    / N_GRID_STEPS
)


def _build_rows(scores: Floats, target_indices: Ints) -> tuple[list[str], list[str]]:
    """Return the cells of Tables 1 and 2, from `scores` of shape `(3, n_probes, n_speakers)`."""

    def pool_scores(weights: Floats) -> ScoreMatrix:
        return ScoreMatrix(np.tensordot(weights, scores, 1), target_indices)

    ranked_weights = sorted(WEIGHT_GRID, key=lambda weights: compute_run_eer(pool_scores(weights)))
    best_weights = [
        next(weights for weights in ranked_weights if np.count_nonzero(weights) <= size) for size in (1, 2, 3)
    ]
    fisher_weights = Fusion(rule="linear", measure="raw", weighting="fisher").fit(scores, target_indices).weights
    return (
        [f"{format_eer(pool_scores(weights))} {'+'.join(SUBSYSTEMS[weights > 0])}" for weights in best_weights],
        [format_eer(pool_scores(weights)) for weights in (np.ones(3), fisher_weights, best_weights[-1])],
    )


def reproduce_tables() -> None:
    systems = {
        "Printed": Experiment.from_method("passphrase:lpcc", PASSPHRASE_CORPUS, preset="paper"),
        "Default": Experiment.from_method("passphrase", PASSPHRASE_CORPUS),
    }
    table_1_rows, table_2_rows = [], []
    for channel in CHANNELS:
        table_1_rows.append([channel, "*Survey*", *(f"*{cell}*" for cell in paper_results.SURVEY_TABLE_1[channel])])
        table_2_rows.append([channel, "*Survey*", *(f"*{cell}*" for cell in paper_results.SURVEY_TABLE_2[channel])])
        for label, experiment in systems.items():
            assert isinstance(experiment.classifier, Passphrase)
            score = experiment.classifier.build_subsystem_scorer(experiment.model)
            scores = np.stack(
                [score(probe)[: len(SUBSYSTEMS)] for probe in experiment.get_probe_features(channel)], axis=1
            )
            by_size, by_weighting = _build_rows(scores, PASSPHRASE_CORPUS.get_target_indices(channel))
            table_1_rows.append([channel, label, *by_size])
            table_2_rows.append([channel, label, *by_weighting])
    publish_results(
        "survey-table-1", format_table(["Channel", "System", "Best single", "Best dual", "Best trio"], table_1_rows)
    )
    publish_results(
        "survey-table-2", format_table(["Channel", "System", "Equal", "Fisher", "Exhaustive"], table_2_rows)
    )
