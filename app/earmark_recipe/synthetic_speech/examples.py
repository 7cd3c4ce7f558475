"""Examples for training and calibration: excerpts of recordings, through a random channel and the speech detector."""

import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np

from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad import detect_voice_activity
from earmark_core.synthetic_speech.features import select_speech
from earmark_recipe.synthetic_speech.codecs import Codec
from earmark_recipe.vad.corpus import decode_file

HELD_OUT_MODULUS = 6  # one speaker in this many is held out
MIN_SPEECH_SECONDS = 0.5


def list_recordings(directory: Path, *, held_out: bool) -> list[Path]:
    """Return the files under `directory` of the held-out speakers, or of the others.

    The speaker is the name of a file's subdirectory, or its stem if it is directly in `directory`. The split depends
    on that name alone, so a speaker's genuine and synthetic recordings are on the same side.
    """
    paths = [
        path
        for path in sorted(directory.rglob("[!.]*"))
        if path.is_file() and is_held_out(path.stem if path.parent == directory else path.parent.name) == held_out
    ]
    if not paths:
        raise ValueError(
            f"{directory} has no recordings for {'calibration' if held_out else 'training'}; "
            f"about 1 speaker in {HELD_OUT_MODULUS} is held out by name, so add more speakers"
        )
    return paths


def is_held_out(speaker: str) -> bool:
    return zlib.crc32(speaker.encode()) % HELD_OUT_MODULUS == 0


def generate_examples(
    sources: Sequence[Sequence[Path]],
    n_examples: int,
    seconds: int,
    channel: Codec,
    rng: np.random.Generator,
) -> list[Floats]:
    """Return the speech in `n_examples` excerpts of `seconds`, omitting those under `MIN_SPEECH_SECONDS` of it.

    Each of `sources` has an equal share of the excerpts, and so has each file within a source.
    """
    counts: Counter[Path] = Counter()
    for paths in sources:
        indices = np.resize(rng.permutation(len(paths)), -(-n_examples // len(sources)))
        counts.update(paths[index] for index in indices.tolist())
    examples = []
    for path, count in counts.items():
        samples = _decode_recording(path)
        for start in rng.integers(max(1, len(samples) - seconds * RATE_HZ), size=count):
            utterance = detect_voice_activity(channel(samples[start : start + seconds * RATE_HZ], rng))
            if utterance.seconds >= MIN_SPEECH_SECONDS:
                examples.append(select_speech(utterance))
    if not examples:
        raise ValueError(f"no recording has {MIN_SPEECH_SECONDS} s of speech, for example {sources[0][0]}")
    return examples


def _decode_recording(path: Path) -> Floats:
    try:
        samples = decode_file(path)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise ValueError(f"{path} is not an audio file: {error}") from error
    return np.pad(samples, (0, max(0, RATE_HZ - len(samples))))
