"""`earmark demo`."""

from typing import Any

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.cli.corpus import read_corpus
from earmark.cli.enrollment import enroll_speakers, format_errors, wait_for_training
from earmark.cli.exit_codes import CommandError, ExitCode
from earmark.cli.identify import format_decision
from earmark.cli.output import format_count, print_json, print_status, print_table
from earmark.cli.temporary_service import start_temporary_service

DEMO_GROUP = "demo"
FALSE_MATCH_RATE = 0.05  # three speakers are too few to support the default rate


def run_demo(*, as_json: bool) -> None:
    corpus = read_corpus(VOICES_DIRECTORY)
    reports: list[dict[str, Any]] = []
    rows = []
    with start_temporary_service() as client:
        client.put_group(DEMO_GROUP, classifiers=[], false_match_rate=FALSE_MATCH_RATE, synthetic_speech="flag")
        for outcome in enroll_speakers(client, DEMO_GROUP, corpus.enrollment, {}):
            if outcome.failed:
                raise CommandError(ExitCode.FAILED, " ".join(format_errors(outcome)))
        wait_for_training(client, DEMO_GROUP)
        for speaker, files in corpus.conditions["calls"].items():
            expected_speaker = speaker if speaker in corpus.enrollment else None
            for file in files:
                label = f"{speaker}/{file.name}"
                result = client.identify(DEMO_GROUP, file)
                reports.append({"file": label, "caller": expected_speaker, **result})
                rows.append([label, format_decision(result), "yes" if result["speaker"] == expected_speaker else "NO"])
    n_correct = sum(report["speaker"] == report["caller"] for report in reports)
    if as_json:
        print_json({"synthetic": True, "right": n_correct, "calls": reports})
    else:
        voice_count = format_count(len(corpus.enrollment), "synthetic voice")
        print_status(f"Enrolled {voice_count}, then identified other recordings:")
        print_table(["Call", "Result", "Correct"], rows)
        print_status(
            f"{n_correct} of {len(reports)} correct, with the {reports[0]['engine']} engine "
            f"at a false-match rate of {FALSE_MATCH_RATE}."
        )
        n_flagged = sum(report["synthetic"] for report in reports)
        print_status(
            f"Synthetic speech was detected in {n_flagged} of {len(reports)} calls. By default Earmark refuses such "
            'calls; the demo\'s group sets `synthetic_speech` to "flag".'
        )
        print_status("Synthetic voices are easier than real callers. Measure yours with `earmark evaluate FOLDER`.")
    if n_errors := len(reports) - n_correct:
        raise CommandError(ExitCode.FAILED, f"The demo gave an incorrect result for {format_count(n_errors, 'call')}.")
