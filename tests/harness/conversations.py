"""Real conversations, conversations simulated from single-speaker recordings, and the diarization error rate (DER)."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage, optimize

from earmark.audio.decode import decode_blocks
from earmark.audio.formats import AudioOptions
from earmark.diarization.blocks import MAX_RECORDING_SECONDS
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ, VAD_FRAMES_PER_SECOND
from tests.harness.corpus import SHARED_DIRECTORY

type Turn = tuple[float, float, str]  # start_s, end_s, speaker
COLLAR_SECONDS = 0.25
HARD_CASE_NAMES = [
    *(f"{noise}-between-turns.wav" for noise in ("music", "breath", "chainsaw", "clock")),
    "six-speakers.wav",
    "ten-speakers.opus",
    *(f"echo-{delay_ms}ms.wav" for delay_ms in (3, 120, 250)),
    "quiet-far-side.wav",
    "audio-starts-late.mp4",
    "muted-gap.webm",
]


def simulate_conversation(
    sources: Mapping[str, Floats], median_turn_s: float, rng: np.random.Generator, *, max_seconds: float = 90
) -> tuple[Floats, list[Turn]]:
    """Return the samples and reference turns of a conversation between the speakers in `sources`.

    Turn lengths are log-normal and ignore word boundaries. A third of the turns follow the previous one without a gap.
    The conversation ends after `max_seconds`, or when a speaker's audio is exhausted.
    """
    remaining = dict(sources)
    segments = []
    turns = []
    offset = 0
    speaker = ""
    while offset < max_seconds * RATE_HZ:
        other_speakers = [name for name in remaining if name != speaker] or [speaker]
        unused_speakers = [name for name in other_speakers if len(remaining[name]) == len(sources[name])]
        speaker = str(rng.choice(unused_speakers or other_speakers))
        length = int(np.clip(median_turn_s * rng.lognormal(0, 0.6), 0.6, 15) * RATE_HZ)
        turn, remaining[speaker] = remaining[speaker][:length], remaining[speaker][length:]
        if len(turn) < 0.6 * RATE_HZ:
            break
        gap = np.zeros(int(max(0, rng.uniform(-0.35, 0.7)) * RATE_HZ), np.float32)
        turns.append((offset / RATE_HZ, (offset + len(turn)) / RATE_HZ, speaker))
        segments += [turn, gap]
        offset += len(turn) + len(gap)
    return np.concatenate(segments), turns


def compute_der_components(reference: Iterable[Turn], hypothesis: Iterable[Turn]) -> Floats:
    """Return missed speech, false alarm, speaker confusion and scored time in seconds, as NIST's md-eval counts them.

    `COLLAR_SECONDS` on each side of every reference boundary is not scored. Speakers are mapped to minimize the error.
    """
    reference, hypothesis = list(reference), list(hypothesis)
    n_frames = round(max(end for _, end, _ in reference + hypothesis) * VAD_FRAMES_PER_SECOND) + 1

    def build_activity_matrix(turns: list[Turn]) -> Floats:
        names = sorted({name for *_, name in turns})
        active = np.zeros((len(names), n_frames))
        for start, end, name in turns:
            active[names.index(name), round(start * VAD_FRAMES_PER_SECOND) : round(end * VAD_FRAMES_PER_SECOND)] = 1
        return active

    is_boundary = np.zeros(n_frames, bool)
    is_boundary[[round(boundary_s * VAD_FRAMES_PER_SECOND) for turn in reference for boundary_s in turn[:2]]] = True
    is_scored = ~ndimage.maximum_filter1d(is_boundary, round(2 * COLLAR_SECONDS * VAD_FRAMES_PER_SECOND))
    reference_activity = build_activity_matrix(reference)[:, is_scored]
    hypothesis_activity = build_activity_matrix(hypothesis)[:, is_scored]
    overlap = reference_activity @ hypothesis_activity.T
    correct = overlap[optimize.linear_sum_assignment(overlap, maximize=True)].sum()
    count_difference = hypothesis_activity.sum(axis=0) - reference_activity.sum(axis=0)
    missed = np.maximum(-count_difference, 0).sum()
    false_alarm = np.maximum(count_difference, 0).sum()
    scored = reference_activity.sum()
    return np.array([missed, false_alarm, scored - missed - correct, scored]) / VAD_FRAMES_PER_SECOND


def compute_misnamed_seconds(reference: Iterable[Turn], named_turns: Sequence[Turn]) -> Floats:
    """Return for each reference turn the seconds that `named_turns` label with another speaker's name."""
    return np.array(
        [
            sum(
                max(min(end_s, named_end_s) - max(start_s, named_start_s), 0.0)
                for named_start_s, named_end_s, name in named_turns
                if name != speaker
            )
            for start_s, end_s, speaker in reference
        ]
    )


def read_rttm(path: Path) -> list[Turn]:
    rows = [line.split() for line in path.read_text().splitlines()]
    return [(float(row[3]), float(row[3]) + float(row[4]), row[7]) for row in rows]


def get_result_turns(result: Mapping[str, Any]) -> list[Turn]:
    """Return the turns of a `diarize` response."""
    return [(segment["start"], segment["end"], segment["speaker"]) for segment in result["segments"]]


def load_bank_conversations() -> list[tuple[Floats, list[Turn]]]:
    """Return the samples of each real bank call, with both channels mixed to mono, and its reference turns."""
    conversations = []
    for path in sorted((SHARED_DIRECTORY / "speech/bank/conversations").glob("*.wav")):
        (waveforms,) = decode_blocks(path.read_bytes(), AudioOptions(), MAX_RECORDING_SECONDS)
        samples = np.mean([waveform.to_telephone_rate() for waveform in waveforms], axis=0)
        conversations.append((samples, read_rttm(path.with_suffix(".rttm"))))
    return conversations
