"""Detection rates, false alarm rates and CPU time of the synthetic speech detector.

Requires the codec libraries of its recipe. Detection rates also require the corpus of docs/synthetic-speech.md.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.bank import format_with_interval
from benchmarks.measurement import get_cpu_seconds, load_score_tool
from benchmarks.reporting import format_table, publish_results
from earmark.audio.decode import decode_audio
from earmark_core.arrays import Bools, Floats
from earmark_core.features.augmentation import (
    add_noise,
    add_reverberation,
    generate_colored_noise,
    simulate_handset,
    simulate_landline,
)
from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad import detect_voice_activity
from earmark_core.synthetic_speech.detector import SCORE_THRESHOLD, load_builtin_detector
from earmark_recipe.synthetic_speech.codecs import CODECS, Codec, apply_gsm
from earmark_recipe.synthetic_speech.examples import list_recordings
from tests.harness.corpus import CALLS_DIRECTORY, IMPOSTOR_LABEL, NEURAL_SETTINGS, SHARED_DIRECTORY
from tests.harness.deployment import start_deployment

SPEECH_DIRECTORY = SHARED_DIRECTORY / "speech"
CLIP_SECONDS = 5
CODEC_CLIP_SECONDS = 8
REAL_SETS = {
    "`bank`": ("bank/enrol", "bank/other-day", "bank/same-day"),
    "`calls/landline`": ("calls/landline",),
    "`calls/mobile`": ("calls/mobile",),
    "`passphrase/landline`": ("passphrase/landline",),
    "`passphrase/mobile`": ("passphrase/mobile",),
}
N_TIMED_CALLS = 60


def apply_landline(samples: Floats, rng: np.random.Generator) -> Floats:
    return simulate_landline(samples)


def apply_random_codec(samples: Floats, rng: np.random.Generator) -> Floats:
    return CODECS[str(rng.choice(list(CODECS)))](simulate_landline(samples), rng)


def apply_mobile(samples: Floats, rng: np.random.Generator) -> Floats:
    noise = generate_colored_noise(len(samples), rng)
    noisy = add_noise(simulate_handset(add_reverberation(samples, rng), rng), noise, rng.uniform(10, 20))
    return apply_gsm(simulate_landline(normalize_peak(noisy)), rng)


def pad_with_silence(samples: Floats, rng: np.random.Generator) -> Floats:
    return np.pad(samples, RATE_HZ)


def pad_with_noise(samples: Floats, rng: np.random.Generator) -> Floats:
    before, after = 0.01 * samples.std() * rng.standard_normal((2, RATE_HZ))
    return np.r_[before, samples, after]


def zero_pauses(samples: Floats, rng: np.random.Generator) -> Floats:
    utterance = detect_voice_activity(samples)
    return (utterance.samples.reshape(len(utterance.is_speech), -1) * utterance.is_speech[:, None]).ravel()


CHANNELS: dict[str, Codec] = {"Landline": apply_landline, "Codec": apply_random_codec, "Mobile": apply_mobile}
SILENCE_EDITS: dict[str, Codec] = {
    "1 s of digital silence at each end": pad_with_silence,
    "1 s of noise at each end": pad_with_noise,
    "Pauses set to zero": zero_pauses,
}


def normalize_peak(samples: Floats) -> Floats:
    return (0.5 * samples / np.abs(samples).max()).astype(np.float32)


@cache
def read_clip(path: Path, seconds: int | None = None) -> Floats:
    return normalize_peak(decode_audio(path.read_bytes()).to_telephone_rate()[: seconds and seconds * RATE_HZ])


def detect_clips(clips: Iterable[Floats], channel: Codec = lambda samples, _: samples) -> Bools:
    """Return whether each clip is flagged after `channel`. A clip in which no speech is found is not."""
    rng, detector = np.random.default_rng(0), load_builtin_detector()
    utterances = (detect_voice_activity(channel(clip, rng)) for clip in clips)
    return np.array([item.seconds > 0 and detector.score_utterance(item) > SCORE_THRESHOLD for item in utterances])


def compute_percentage(is_flagged: Bools) -> float:
    return float(100 * is_flagged.mean())


def list_calls(subsets: Iterable[str], stride: int) -> list[Path]:
    return [path for subset in subsets for path in sorted((SPEECH_DIRECTORY / subset).glob("*/*"))][::stride]


def measure_false_alarms(stride: int) -> str:
    rows = []

    def add_row(label: str, paths: Sequence[Path], is_flagged: Bools) -> None:
        speakers = [p.name.partition("-")[0] if p.parent.name == IMPOSTOR_LABEL else p.parent.name for p in paths]
        rows.append([label, len(paths), format_with_interval(is_flagged, speakers)])

    for label, subsets in REAL_SETS.items():
        paths = list_calls(subsets, stride)
        add_row(label, paths, detect_clips(map(read_clip, paths)))
    paths = list_calls(REAL_SETS["`bank`"], 3 * stride)
    for name, codec in CODECS.items():
        clips = (read_clip(path, CODEC_CLIP_SECONDS) for path in paths)
        add_row(f"`bank`, first {CODEC_CLIP_SECONDS} s, through {name}", paths, detect_clips(clips, codec))
    return format_table(["Real speech", "Calls", "Flagged, % (95% interval)"], rows)


def read_kinds(corpus: Path, stride: int) -> dict[str, dict[str, list[Floats]]]:
    """Return the clips of each kind. Those of a seen kind are of the speakers or sentences that were held out."""
    listers: dict[str, Callable[[Path], list[Path]]] = {
        "seen": lambda directory: list_recordings(directory, held_out=True),
        "unseen": lambda directory: sorted(directory.glob("*/*")),
        "bank/seen": lambda directory: sorted(directory.glob("*/*")),
    }
    return {
        split: {
            kind.name: [read_clip(path, CLIP_SECONDS) for path in list_paths(kind)[::stride]]
            for kind in sorted((corpus / split).iterdir())
        }
        for split, list_paths in listers.items()
    }


def measure_detection(kinds: dict[str, dict[str, list[Floats]]], genuine: list[Floats]) -> str:
    def measure_channels(clips: list[Floats]) -> list[float]:
        return [compute_percentage(detect_clips(clips, channel)) for channel in CHANNELS.values()]

    rows: list[list[object]] = []
    for split in ("seen", "unseen"):
        rates = {kind: measure_channels(clips) for kind, clips in kinds[split].items()}
        rows += [[f"`{kind}`", len(kinds[split][kind]), *rates[kind]] for kind in rates]
        rows.append([f"**Mean of the {split} kinds**", "", *np.mean(list(rates.values()), axis=0)])
    rows += [
        [f"`{kind}` copies of `bank`", len(clips), *measure_channels(clips)]
        for kind, clips in kinds["bank/seen"].items()
    ]
    rows.append(["Real held-out speakers", len(genuine), *measure_channels(genuine)])
    return format_table(["Flagged, %", "Clips", *CHANNELS], rows)


def measure_shortcuts(synthetic: list[Floats], genuine: list[Floats]) -> str:
    """Measure both classes through each codec and each edit of the silences."""
    landline = [[simulate_landline(clip) for clip in clips] for clips in (synthetic, genuine)]
    conditions: dict[str, Codec] = {"Nothing": lambda samples, _: samples, **CODECS, **SILENCE_EDITS}
    rows = [
        [label, *(compute_percentage(detect_clips(clips, condition)) for clips in landline)]
        for label, condition in conditions.items()
    ]
    return format_table(["Landline, then", f"{len(synthetic)} synthetic clips", f"{len(genuine)} real clips"], rows)


def measure_cpu_time() -> str:
    """Compare the detector's CPU time with that of the server for the same calls, with the detector off."""
    score_tool, detector = load_score_tool(), load_builtin_detector()
    directories = sorted((CALLS_DIRECTORY / "enrol").iterdir())[:5]
    paths = [path for directory in directories for path in sorted(CALLS_DIRECTORY.glob(f"landline/{directory.name}/*"))]
    with (
        start_deployment(None, NEURAL_SETTINGS | {"SYNTHETIC_SPEECH": "off"}) as deployment,
        deployment.create_http_client() as http,
    ):
        group, server_s, detector_s = score_tool.enroll_group(http, directories), [], []
        for path in islice(cycle(paths), N_TIMED_CALLS):
            url, files = f"/v1/groups/{group}/speakers/{path.parent.name}/verify", score_tool.build_upload([path])
            start_s = get_cpu_seconds(deployment.processes["serve"].pid)
            http.post(url, params={"evaluation": True}, files=files).raise_for_status()
            server_s.append(get_cpu_seconds(deployment.processes["serve"].pid) - start_s)
            utterance, start_s = detect_voice_activity(read_clip(path)), time.process_time()
            detector.score_utterance(utterance)
            detector_s.append(time.process_time() - start_s)
    server_ms, detector_ms = 1000 * np.mean([server_s[5:], detector_s[5:]], axis=1)  # the first calls load the models
    return (
        f"The detector takes {detector_ms:.1f} ms of CPU time for a 4 s call, which adds {detector_ms / server_ms:.0%}"
        f"\nto the {server_ms:.0f} ms that the server takes to verify it with `neural`."
    )


def main(
    corpus: Annotated[Path | None, typer.Option(help="The generated corpus; without it, no detection rates.")] = None,
    stride: Annotated[int, typer.Option(min=1, help="Use every n-th file, for a trial run.")] = 1,
    accuracy: bool = True,
    timing: bool = True,
) -> None:
    if accuracy and corpus:
        kinds = read_kinds(corpus, stride)
        paths = list_recordings(SPEECH_DIRECTORY / "background", held_out=True)[::stride]
        genuine = [read_clip(path, CLIP_SECONDS) for path in paths]
        publish_results("synthetic-detection", measure_detection(kinds, genuine))
        synthetic = [clip for clips in kinds["seen"].values() for clip in clips[::3]]
        publish_results("synthetic-shortcuts", measure_shortcuts(synthetic, genuine))
    if accuracy:
        publish_results("synthetic-false-alarms", measure_false_alarms(stride))
    if timing:
        publish_results("synthetic-time", measure_cpu_time())


if __name__ == "__main__":
    typer.run(main)
