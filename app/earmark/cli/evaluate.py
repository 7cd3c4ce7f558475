"""`earmark evaluate`."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from earmark.cli.corpus import Corpus
from earmark.cli.det_plot import plot_det
from earmark.cli.enrollment import enroll_speakers, format_errors, wait_for_training
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.metrics import Probe, compute_metrics
from earmark.cli.output import (
    create_progress_bar,
    escape_unprintable,
    format_count,
    print_json,
    print_status,
    print_table,
    print_warning,
)
from earmark.cli.service_errors import FILE_ERROR_CODES
from earmark_client import AudioOptions, Client, GroupSettings, ServiceError

MAX_CANDIDATES = 1000
METRIC_LABELS = {
    "accuracy": "Top-1 accuracy",
    "eer": "Equal error rate",
    "refused": "Not identified (FNIR)",
    "misnamed": "Misidentified",
    "admitted": "Impostors accepted (FPIR)",
    "unusable": "Unusable files",
}


def run_evaluation(
    client: Client,
    corpus: Corpus,
    settings: GroupSettings,
    audio_options: AudioOptions,
    plot_path: Path,
    *,
    as_json: bool,
) -> None:
    with _create_temporary_group(client, settings) as group:
        speakers = _enroll_corpus(client, group, corpus, audio_options)
        probes_by_condition = {
            name: _identify_probes(client, group, corpus, name, speakers, audio_options) for name in corpus.conditions
        }
    results = [probe.result for probes in probes_by_condition.values() for probe in probes if probe.result]
    if not results:
        raise CommandError(ExitCode.FAILED, "None of the probe files could be used.")
    engine = results[0]["engine"]
    speaker_count = format_count(len(speakers), "speaker")
    metrics_by_condition = {name: compute_metrics(probes, speakers) for name, probes in probes_by_condition.items()}
    summaries = {name: metrics.summarize_rates() for name, metrics in metrics_by_condition.items()}
    curves = {name: metrics for name, metrics in metrics_by_condition.items() if metrics.has_det_curve}
    if curves:
        plot_det(curves, f"{engine}, {speaker_count}", plot_path)
    false_match_rate = settings["false_match_rate"]
    if as_json:
        metadata = {
            "engine": engine,
            "speakers": len(speakers),
            "false_match_rate": false_match_rate,
            "split": corpus.split_description,
        }
        print_json(metadata | {"conditions": summaries, "plot": str(plot_path) if curves else None})
        return
    print_status(f"{speaker_count}, engine {engine}, false-match rate {false_match_rate}. Brackets show 95% intervals.")
    rows = [
        [label, *(_format_metric(summary.get(metric_name)) for summary in summaries.values())]
        for metric_name, label in METRIC_LABELS.items()
    ]
    print_table(["", *summaries], rows)
    if curves:
        print_status(f"DET plot: {plot_path}")


@contextmanager
def _create_temporary_group(client: Client, settings: GroupSettings) -> Iterator[str]:
    group = f"evaluate-{secrets.token_hex(8)}"
    # The evaluation measures the engine, so a detection of synthetic speech must not hold or refuse a recording.
    client.put_group(group, **settings | {"synthetic_speech": "flag"})
    try:
        yield group
    finally:
        try:
            client.delete_group(group)
        except ServiceError as error:
            print_warning(f"The group {group} could not be deleted: {error.detail}")


def _enroll_corpus(client: Client, group: str, corpus: Corpus, audio_options: AudioOptions) -> list[str]:
    outcomes = enroll_speakers(client, group, corpus.enrollment, audio_options)
    for outcome in outcomes:
        for message in format_errors(outcome):
            print_warning(message)
        if not outcome.recordings:
            print_warning(f"{outcome.speaker} is not enrolled, so their probes are excluded.")
    if not (speakers := [outcome.speaker for outcome in outcomes if outcome.recordings]):
        raise CommandError(ExitCode.FAILED, "No speaker could be enrolled.")
    wait_for_training(client, group)
    return speakers


def _identify_probes(
    client: Client, group: str, corpus: Corpus, condition: str, speakers: Sequence[str], audio_options: AudioOptions
) -> list[Probe]:
    labeled_files = [
        (speaker if speaker in speakers else None, file)
        for speaker, files in corpus.conditions[condition].items()
        if speaker in speakers or speaker not in corpus.enrollment
        for file in files
    ]
    probes = []
    with create_progress_bar() as progress_bar:
        description = f"Identifying {escape_unprintable(condition)}"
        for speaker, file in progress_bar.track(labeled_files, description=description):
            try:
                probes.append(Probe(speaker, client.identify(group, file, top_k=MAX_CANDIDATES, **audio_options)))
            except ServiceError as error:
                if error.code not in FILE_ERROR_CODES:
                    raise
                print_warning(f"{file} was refused: {error.detail}")
                probes.append(Probe(speaker, None))
    return probes


def _format_metric(metric: Mapping[str, Any] | None) -> str:
    if not metric:
        return "not measured"
    low, high = metric["interval"]
    total_suffix = f" of {metric['total']}" if "total" in metric else ""
    return f"{metric['rate']:6.1%} [{100 * low:.1f}-{100 * high:.1f}]{total_suffix}"
