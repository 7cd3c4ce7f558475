"""Accuracy in a group of the 35 evaluation speakers and 397 background speakers, all enrolled through the API."""

import time
from pathlib import Path

import typer

from benchmarks.measurement import load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.audio.decode import decode_audio
from tests.harness.audio_files import build_multipart_files, encode_wav
from tests.harness.corpus import CALLS_DIRECTORY, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import start_deployment

METRICS = {"top1_error": "Top-1 error", "fnir": "FNIR", "fpir": "FPIR"}


def _read_initial_speech(path: Path, seconds: float) -> bytes:
    return encode_wav(decode_audio(path.read_bytes()).get_utterance().truncate_speech(seconds).samples)


def main(seconds: float | None = None) -> None:
    """With --seconds, enroll only about that much speech per background speaker, which is faster."""
    score_tool = load_score_tool()
    speaker_directories = sorted((CALLS_DIRECTORY / "enrol").iterdir())
    speakers = {directory.name: sorted(directory.iterdir()) for directory in speaker_directories}
    background = {path.stem: [path] for path in (SHARED_DIRECTORY / "speech/background").iterdir()}
    speakers |= background
    names = sorted(speakers, key=lambda name: name[::-1])  # interleaves the corpora
    with start_deployment(None, NEURAL_SETTINGS) as deployment, deployment.create_http_client() as http:
        http.put("/v1/groups/large", json={"false_match_rate": 0.05, "classifiers": []}).raise_for_status()
        for name in names:
            path = f"/v1/groups/large/speakers/{name}/recordings"
            files = (
                build_multipart_files(_read_initial_speech(speakers[name][0], seconds))
                if seconds and name in background
                else score_tool.build_upload(speakers[name])
            )
            http.post(path, files=files).raise_for_status()
        score_tool.wait_until_trained(http, "large", timeout_s=3600)
        while http.get("/v1/status").json()["training"]["rebuilding_groups"]:
            time.sleep(1)
        metrics_by_channel = {
            channel: score_tool.measure_identification(
                http, "large", names, sorted(CALLS_DIRECTORY.glob(f"{channel}/*/*"))
            )
            for channel in ("landline", "mobile")
        }
    rows = [[channel, *(metrics[name] for name in METRICS)] for channel, metrics in metrics_by_channel.items()]
    header = [f"{len(names)} speakers", *(f"{label}, %" for label in METRICS.values())]
    enrollment_description = (
        f"the first {seconds:g} s of their speech (`--seconds {seconds:g}`)" if seconds else "their whole file"
    )
    publish_results(
        "crowd", f"{format_table(header, rows)}\n\nBackground speakers were enrolled from {enrollment_description}."
    )


if __name__ == "__main__":
    typer.run(main)
