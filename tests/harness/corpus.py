"""The evaluation corpus, which is stored in `shared/` next to the checkout."""

from functools import cache
from pathlib import Path

from earmark.audio.decode import decode_audio
from earmark_core.features.utterance import Utterance

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"
CALLS_DIRECTORY = SHARED_DIRECTORY / "speech/calls"
NEURAL_SETTINGS = {"EMBEDDING_MODEL": str(SHARED_DIRECTORY / "models/campplus.onnx")}
IMPOSTOR_LABEL = "unknown"


@cache
def load_utterances(subset: str) -> dict[str, list[Utterance]]:
    """Load the utterances of a `subset` such as `calls/enrol` by speaker. Impostors are under `IMPOSTOR_LABEL`."""
    return {
        speaker_directory.name: [
            decode_audio(path.read_bytes()).get_utterance() for path in sorted(speaker_directory.iterdir())
        ]
        for speaker_directory in sorted((SHARED_DIRECTORY / "speech" / subset).iterdir())
    }
