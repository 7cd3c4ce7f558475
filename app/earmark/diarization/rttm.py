"""NIST's Rich Transcription Time Marked format, which scoring tools and annotation editors read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any


def format_rttm(segments: Sequence[Mapping[str, Any]], recording_name: str) -> str:
    """Return one RTTM line per segment. RTTM channel numbers start at 1.

    Fields are space-separated, so whitespace in a name becomes underscores, with a suffix if labels would collide.
    """
    names = dict.fromkeys(segment["speaker"] for segment in segments)
    labels = {name: name for name in names if name == _sanitize_field(name)}
    for name in names:
        if name not in labels:
            label = _sanitize_field(name)
            while label in labels.values():
                label += "_"
            labels[name] = label
    file_id = _sanitize_field(recording_name)
    lines = []
    for segment in segments:
        start_s = segment["start"]
        duration_s = segment["end"] - start_s
        lines.append(
            f"SPEAKER {file_id} {segment['channel'] + 1} {start_s:.2f} {duration_s:.2f} "
            f"<NA> <NA> {labels[segment['speaker']]} <NA> <NA>\n"
        )
    return "".join(lines)


def _sanitize_field(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]", "_", text)
