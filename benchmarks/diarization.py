"""Diarization error rate, naming errors and speed over HTTP, and the multi-speaker detection rate at enrollment."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

import httpx
import numpy as np

from benchmarks.reporting import format_table, publish_results
from earmark.audio.storage import encode_flac
from earmark.audio.waveform import Waveform
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ
from tests.harness.conversations import (
    HARD_CASE_NAMES,
    Turn,
    compute_der_components,
    compute_misnamed_seconds,
    get_result_turns,
    load_bank_conversations,
    read_rttm,
    simulate_conversation,
)
from tests.harness.corpus import CALLS_DIRECTORY, IMPOSTOR_LABEL, SHARED_DIRECTORY, load_utterances
from tests.harness.deployment import start_deployment

ENGINES = {"neural": str(SHARED_DIRECTORY / "models/campplus.onnx"), "builtin": "none"}
CONDITIONS = [("landline", 4.0), ("landline", 1.5), ("mobile", 4.0)]  # (channel, median turn in seconds)
CLIPS_PER_CALL = 6  # from one chapter
MEETING_SIZES = 6, 10
N_ENROLLED_SPEAKERS = 10  # the group that the hard cases assume
MIN_MISNAMED_SECONDS = 1.0  # of one turn; less is a boundary error

type Outcome = tuple[list[Turn], list[Turn]]  # reference and hypothesis


def load_speaker_audio(channel: str) -> dict[str, Floats]:
    calls = load_utterances(f"calls/{channel}")
    return {
        name: np.concatenate([clip.samples for clip in calls[name][:CLIPS_PER_CALL]])
        for name in calls
        if name != IMPOSTOR_LABEL
    }


def generate_conversations(
    channel: str, median_turn_s: float, n_speakers: int, n_conversations: int
) -> Iterator[tuple[Floats, list[Turn]]]:
    rng = np.random.default_rng(n_speakers)
    speaker_audio = load_speaker_audio(channel)
    for _ in range(n_conversations):
        names = rng.choice(list(speaker_audio), n_speakers, replace=False)
        yield simulate_conversation({name: speaker_audio[name] for name in names}, median_turn_s, rng)


def build_upload(samples: Floats) -> dict[str, bytes]:
    return {"audio": encode_flac(Waveform(samples, RATE_HZ))}


def enroll_speakers(http: httpx.Client) -> list[str]:
    """Enroll the first `N_ENROLLED_SPEAKERS` speakers in the group `enrolled`, and return their names."""
    directories = sorted((CALLS_DIRECTORY / "enrol").iterdir())[:N_ENROLLED_SPEAKERS]
    for directory in directories:
        files = [("audio", path.read_bytes()) for path in sorted(directory.iterdir())]
        http.post(f"/v1/groups/enrolled/speakers/{directory.name}/recordings", files=files).raise_for_status()
    http.get("/v1/groups/enrolled", params={"wait": True}).raise_for_status()
    return [directory.name for directory in directories]


def diarize_conversations(
    http: httpx.Client, group: str, conversations: Sequence[tuple[Floats, list[Turn]]]
) -> tuple[list[Outcome], int]:
    """Return the outcomes, and the speed as a multiple of real time."""
    outcomes, elapsed_s = [], 0.0
    for samples, reference in conversations:
        files, start_time = build_upload(samples), time.perf_counter()
        result = http.post(f"/v1/groups/{group}/diarize", files=files).raise_for_status().json()
        elapsed_s += time.perf_counter() - start_time
        outcomes.append((reference, get_result_turns(result)))
    return outcomes, round(sum(len(samples) for samples, _ in conversations) / RATE_HZ / elapsed_s)


def diarize_hard_case(http: httpx.Client, name: str) -> Outcome:
    path = SHARED_DIRECTORY / "hard-cases" / name
    result = http.post("/v1/groups/enrolled/diarize", files={"audio": path.read_bytes()}).raise_for_status().json()
    return read_rttm(path.with_suffix(".rttm")), get_result_turns(result)


def get_speaker_names(turns: Sequence[Turn]) -> set[str]:
    return {name for *_, name in turns}


def summarize_errors(outcomes: Sequence[Outcome]) -> list[object]:
    """Return the DER and its confusion component in percent, and how often the number of speakers is right."""
    total_seconds = np.sum([compute_der_components(*outcome) for outcome in outcomes], axis=0)
    missed, false_alarm, confusion = 100 * total_seconds[:3] / total_seconds[3]
    n_correct_counts = sum(
        len(get_speaker_names(reference)) == len(get_speaker_names(hypothesis)) for reference, hypothesis in outcomes
    )
    return [missed + false_alarm + confusion, confusion, f"{n_correct_counts} of {len(outcomes)}"]


def summarize_naming(outcomes: Sequence[Outcome], enrolled_names: Sequence[str]) -> list[str]:
    """Count the enrolled speakers who are named, and the impostors and recordings with a turn under a wrong name."""
    is_named, is_impostor_misnamed, is_recording_misnamed = [], [], []
    for reference, hypothesis in outcomes:
        named_turns = [turn for turn in hypothesis if turn[2] in enrolled_names]
        is_misnamed = compute_misnamed_seconds(reference, named_turns) >= MIN_MISNAMED_SECONDS
        misnamed_speakers = get_speaker_names(list(compress(reference, is_misnamed)))
        for name in get_speaker_names(reference):
            if name in enrolled_names:
                is_named.append(name in get_speaker_names(named_turns))
            else:
                is_impostor_misnamed.append(name in misnamed_speakers)
        is_recording_misnamed.append(bool(misnamed_speakers))
    return [f"{sum(flags)} of {len(flags)}" for flags in (is_named, is_impostor_misnamed, is_recording_misnamed)]


def measure_multi_speaker_detection(http: httpx.Client, recordings: Sequence[Floats]) -> str:
    """Count rejected and flagged `recordings`. Each enrolled speaker is erased immediately, to avoid training."""
    n_rejected = n_flagged = 0
    for samples in recordings:
        response = http.post("/v1/groups/enrolling/speakers/someone/recordings", files=build_upload(samples))
        if response.status_code == 422 and response.json()["code"] == "several_voices":
            n_rejected += 1
        else:
            n_flagged += "may_have_several_voices" in response.raise_for_status().json()["recordings"][0]["flags"]
            http.delete("/v1/groups/enrolling/speakers/someone").raise_for_status()
    return f"{n_rejected} refused and {n_flagged} flagged of {len(recordings)}"


def concatenate_speaker_pairs(segment_s: int, *, same_speaker: bool, n_recordings: int) -> list[Floats]:
    speaker_audio = list(load_speaker_audio("landline").values())
    length = segment_s * RATE_HZ
    return [
        np.r_[speaker_audio[i][:length], speaker_audio[i if same_speaker else i - 1][-length:]]
        for i in range(min(n_recordings, len(speaker_audio)))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=12, help="number of conversations per condition")
    n_conversations = parser.parse_args().count
    rows, naming_rows, multi_speaker_rows = [], [], []
    recording_rows: defaultdict[str, list[object]] = defaultdict(list)
    for engine, model in ENGINES.items():
        with start_deployment(None, {"EMBEDDING_MODEL": model}) as deployment, deployment.create_http_client() as http:
            for group in ("empty", "enrolled", "enrolling"):
                http.put(f"/v1/groups/{group}", json={"classifiers": []}).raise_for_status()
            for channel, turn_s in CONDITIONS:
                for n_speakers in (1, 2, 3) if (channel, turn_s) == CONDITIONS[0] else (2, 3):
                    conversations = list(generate_conversations(channel, turn_s, n_speakers, n_conversations))
                    outcomes, speed_factor = diarize_conversations(http, "empty", conversations)
                    rows.append([engine, channel, n_speakers, turn_s, *summarize_errors(outcomes), speed_factor])
            enrolled_names = enroll_speakers(http)
            channel, turn_s = CONDITIONS[0]
            for n_speakers in MEETING_SIZES:
                conversations = list(generate_conversations(channel, turn_s, n_speakers, n_conversations))
                outcomes, speed_factor = diarize_conversations(http, "enrolled", conversations)
                rows.append([engine, channel, n_speakers, turn_s, *summarize_errors(outcomes), speed_factor])
                naming_rows.append([engine, n_speakers, *summarize_naming(outcomes, enrolled_names)])
            outcomes, _ = diarize_conversations(http, "empty", load_bank_conversations())
            recording_rows["Bank calls, mixed to mono"] += summarize_errors(outcomes)[::2]
            for name in HARD_CASE_NAMES:
                recording_rows[f"`{name}`"] += summarize_errors([diarize_hard_case(http, name)])[::2]
            cases = [
                concatenate_speaker_pairs(4, same_speaker=True, n_recordings=3 * n_conversations),
                *(
                    concatenate_speaker_pairs(segment_s, same_speaker=False, n_recordings=2 * n_conversations)
                    for segment_s in (4, 10)
                ),
            ]
            multi_speaker_rows.append(
                [engine, *(measure_multi_speaker_detection(http, recordings) for recordings in cases)]
            )
    header = [
        "Network",
        "Channel",
        "Speakers",
        "Median turn, s",
        "DER, %",
        "Of which confusion",
        "Count right",
        "× real time",
    ]
    publish_results("diarisation", format_table(header, rows))
    header = ["Recordings", *(f"{engine}: {column}" for engine in ENGINES for column in ("DER, %", "count right"))]
    print(format_table(header, [[name, *row] for name, row in recording_rows.items()]))
    header = ["Network", "Speakers", "Enrolled and named", "Impostors misnamed", "Recordings with a wrong name"]
    print(format_table(header, naming_rows))
    header = ["Network", "One voice, 8 s", "Two voices, 4 s each", "10 s each"]
    publish_results("second-voice", format_table(header, multi_speaker_rows))


if __name__ == "__main__":
    main()
