"""Loading of the synthetic speech detector: the core's, or an operator's file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.base.errors import StartupError
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ
from earmark_core.synthetic_speech.detector import SyntheticSpeechDetector, load_builtin_detector
from earmark_core.synthetic_speech.features import MAX_SECONDS, MIN_SAMPLES, select_speech

type SpeechScorer = Callable[[Floats], float]  # of the result of `select_speech`; thread-safe


def load_synthetic_detector(path: Path | None) -> SpeechScorer:
    """Return the shipped detector, or the one at `path`. Raise `StartupError` if that file is unusable."""
    if path is None:
        return load_builtin_detector().score_speech
    try:
        if path.suffix.lower() == ".onnx":
            score_speech = _load_onnx_detector(path)
        else:
            score_speech = SyntheticSpeechDetector.from_arrays(load_file(path)).score_speech
        _validate_scores(score_speech)
    except Exception as error:  # safetensors, protobuf and ONNX Runtime errors have no narrower common base class
        raise StartupError(f"EARMARK_SYNTHETIC_DETECTOR: {path} is not a usable detector: {error}") from None
    return score_speech


def _load_onnx_detector(path: Path) -> SpeechScorer:
    import onnx  # a deployment without ONNX models does not pay for these imports

    from earmark.engines.graph import open_session

    session = open_session(onnx.load(path))
    if len(inputs := session.get_inputs()) != 1:
        raise ValueError(f"it has {len(inputs)} inputs; expected one, of shape [1, n_samples]")
    input_name, output_name = inputs[0].name, session.get_outputs()[0].name

    def score_speech(speech: Floats) -> float:
        output = np.asarray(session.run([output_name], {input_name: speech[None].astype(np.float32)})[0])
        if output.size != 1:
            raise ValueError(f"its first output has shape {list(output.shape)}; expected one value")
        return float(output.item())

    return score_speech


def _validate_scores(score_speech: SpeechScorer) -> None:
    """Run the detector on the shortest input, an odd length and the longest input."""
    speech = select_speech(decode_audio(min(VOICES_DIRECTORY.glob("enrol/*/*")).read_bytes()).get_utterance())
    lengths = MIN_SAMPLES, 2 * RATE_HZ + 1, MAX_SECONDS * RATE_HZ
    scores = [score_speech(np.resize(speech, n_samples)) for n_samples in lengths]
    if not np.isfinite(scores).all():
        raise ValueError(f"its scores for {lengths} samples are {scores}; expected finite values")
