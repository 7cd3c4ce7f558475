"""Verification trials on a deployment's published models, in this process, so that each call is embedded once."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import httpx
import numpy as np

from benchmarks.bank import PROBE_PATHS
from earmark.recognition.cache import get_current_snapshot
from earmark.state.app_state import AppState
from earmark_core.arrays import Bools
from tests.harness.archives import load_utterance
from tests.harness.audio_files import build_multipart_files
from tests.harness.corpus import IMPOSTOR_LABEL

type Trial = tuple[Path, str]  # a call, and the speaker that it claims

DEFAULT_RATE = 0.01
TARGET_TRIALS = [(path, path.parent.name) for path in PROBE_PATHS if path.parent.name != IMPOSTOR_LABEL]


def enroll_calls(http: httpx.Client, group: str, speaker: str, paths: Iterable[Path]) -> None:
    files = build_multipart_files(*(path.read_bytes() for path in paths))
    url = f"/v1/groups/{group}/speakers/{speaker}/recordings"
    http.post(url, files=files, params={"consent": "benchmark"}).raise_for_status()


def run_trials(state: AppState, group: str, trials: Sequence[Trial], rate: float = DEFAULT_RATE) -> Bools:
    """Return whether each trial is a match. A speaker without a voiceprint matches nothing."""
    snapshot = get_current_snapshot(state, group)[1]
    indices, recognizer = snapshot.speaker_indices, snapshot.default_recognizer
    return np.array(
        [
            claim in indices
            and recognizer.decide_identity(load_utterance(path), rate, indices[claim]).decision == "match"
            for path, claim in trials
        ]
    )
