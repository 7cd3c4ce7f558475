"""FAR of `verify` at the default rate for one speaker in a group of another population, in process."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from benchmarks.reporting import format_table, publish_results
from earmark.training.policy import SAMPLE_SIZE
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.subsystems import SubsystemConfig
from earmark_core.decision.training_data import build_training_data
from tests.harness.populations import (
    Speaker,
    add_noise_to_probes,
    apply_shared_channel,
    build_network_config,
    load_population,
    measure_false_accepts,
    train_recognizer,
)

FALSE_MATCH_RATE = 0.01
N_TARGETS, N_IMPOSTORS = 10, 24
LARGE_GROUP_SIZE = 400
POPULATION_LABELS = (
    "AN4 women",
    "The same, calling in noise",
    "AN4 men",
    "speechocean762",
    "AN4 women on one degraded channel",
)
GROUPS = (
    ("None", "calls/enrol/*", 0),
    ("4 of LibriSpeech", "calls/enrol/*", 4),
    ("19 of LibriSpeech", "calls/enrol/*", 19),
    ("17 bank callers", "bank/enrol/*", 17),
    ("19 AN4 men", "background/anm*", 19),
)


def add_speakers(recognizer: Recognizer, speakers: Sequence[Speaker]) -> Recognizer:
    """Enroll `speakers` without a refit or augmented copies, as outside the sample of a large group."""
    (subsystem,) = recognizer.subsystems
    feature_config = replace(subsystem.config.feature_config, is_augmented=False)
    speaker_models = [
        subsystem.config.classifier.fit_speaker(
            subsystem.model.background_model,
            build_training_data(speaker.clips, [feature_config])[0].enrollment,
            np.random.default_rng(0),
        )
        for speaker in speakers
    ]
    model = replace(subsystem.model, speakers=[*subsystem.model.speakers, *speaker_models])
    return Recognizer([replace(subsystem, model=model)], recognizer.weights, shared_calibration=recognizer.calibration)


def measure_network(config: SubsystemConfig) -> dict[str, list[str]]:
    """Return the FAR in percent by group, for each of `POPULATION_LABELS`."""
    large_group = load_population("background-words/*", LARGE_GROUP_SIZE - 1)
    large_recognizer = add_speakers(train_recognizer(config, large_group[:SAMPLE_SIZE]), large_group[SAMPLE_SIZE:])
    women, men, learners = (load_population(f"background/{prefix}*", N_IMPOSTORS) for prefix in ("anf", "anm", "so"))
    cells: dict[str, list[str]] = {}
    for population in (women, men, learners, apply_shared_channel(women)):
        targets = population[:N_TARGETS]
        recognizers_by_group = {
            label: []
            if targets[0] in (others := load_population(pattern, size))
            else [train_recognizer(config, [*others, target]) for target in targets]
            for label, pattern, size in GROUPS
        } | {f"{len(large_group)} of Speech Commands": [add_speakers(large_recognizer, [target]) for target in targets]}
        for callers in [women, add_noise_to_probes(women)] if population is women else [population]:
            for label, recognizers in recognizers_by_group.items():
                rate = measure_false_accepts(recognizers, callers, FALSE_MATCH_RATE).value
                cells.setdefault(label, []).append("" if rate is None else f"{100 * rate:.1f}")
    return cells


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        neural, builtin = (
            measure_network(build_network_config(name, Path(directory))) for name in ("neural", "builtin")
        )
    rows = [
        [label, *(" / ".join(filter(None, pair)) for pair in zip(neural[label], builtin[label], strict=True))]
        for label in neural
    ]
    publish_results("unlike-speakers", format_table(["The rest of the group", *POPULATION_LABELS], rows))


if __name__ == "__main__":
    typer.run(main)
