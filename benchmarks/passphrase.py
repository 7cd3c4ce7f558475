"""Text-dependent verification over HTTP, with the papers' methods alone and fused with each network."""

from collections.abc import Sequence
from pathlib import Path

import httpx
import numpy as np
import typer

from benchmarks.measurement import load_score_tool
from benchmarks.reporting import format_table, publish_results
from tests.harness.audio_files import build_multipart_files
from tests.harness.corpus import NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import start_deployment

PASSPHRASE_DIRECTORY = SHARED_DIRECTORY / "speech/passphrase"
SPEAKER_DIRECTORIES = sorted(PASSPHRASE_DIRECTORY.glob("enrol/*"))
N_SINGLE_SPEAKER_GROUPS = 6


def verify_trials(http: httpx.Client, group: str, trials: Sequence[tuple[str, Path]]) -> list[bool]:
    responses = (
        http.post(
            f"/v1/groups/{group}/speakers/{name}/verify?evaluation=true", files=build_multipart_files(path.read_bytes())
        )
        for name, path in trials
    )
    return [response.raise_for_status().json()["decision"] == "match" for response in responses]


def list_target_trials(subset: str, names: Sequence[str]) -> list[tuple[str, Path]]:
    return [(name, path) for name in names for path in sorted((PASSPHRASE_DIRECTORY / subset / name).iterdir())]


def list_impostor_trials(names: Sequence[str], stride: int) -> list[tuple[str, Path]]:
    """Return every `stride`-th trial in which another speaker says the correct passphrase."""
    probe_paths = sorted(PASSPHRASE_DIRECTORY.glob("landline/*/*"))
    return [
        (name, path)
        for index, name in enumerate(names)
        for path in probe_paths[index % stride :: stride]
        if path.parent.name != name
    ]


def measure_verification(http: httpx.Client, engine: str) -> list[object]:
    names = [speaker.name for speaker in SPEAKER_DIRECTORIES]
    settings = {"engine": engine, "mode": "passphrase", "classifiers": []}
    group = load_score_tool().enroll_group(http, SPEAKER_DIRECTORIES, **settings)
    channel_metrics = [
        load_score_tool().measure_identification(
            http, group, names, sorted(PASSPHRASE_DIRECTORY.glob(f"{channel}/*/*"))
        )
        for channel in ("landline", "mobile")
    ]
    trial_sets = (
        list_target_trials("landline", names),
        list_target_trials("mobile", names),
        list_target_trials("wrong-phrase", names),
        list_impostor_trials(names, 17),
    )
    acceptance_rates = [100 * np.mean(verify_trials(http, group, trials)) for trials in trial_sets]
    single_target_accepts, single_impostor_accepts = [], []
    for speaker in SPEAKER_DIRECTORIES[:: len(SPEAKER_DIRECTORIES) // N_SINGLE_SPEAKER_GROUPS]:
        group = load_score_tool().enroll_group(http, [speaker], **settings)
        single_target_accepts += verify_trials(http, group, list_target_trials("landline", [speaker.name]))
        single_impostor_accepts += verify_trials(http, group, list_impostor_trials([speaker.name], 3))
    single_speaker_cell = f"{100 * np.mean(single_target_accepts):.1f} / {100 * np.mean(single_impostor_accepts):.1f}"
    return [
        f"`{engine}`",
        " / ".join(str(channel["eer"]) for channel in channel_metrics),
        *acceptance_rates,
        single_speaker_cell,
    ]


def main() -> None:
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        rows = [measure_verification(http, engine) for engine in ("neural", "builtin", "passphrase")]
    header = ["Engine", "EER, landline / mobile", "True claims, landline", "True claims, mobile", "Wrong phrase"]
    publish_results("passphrase", format_table([*header, "Wrong voice", "Groups of one: true / wrong voice"], rows))


if __name__ == "__main__":
    typer.run(main)
