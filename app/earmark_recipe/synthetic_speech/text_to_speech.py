"""Text-to-speech systems. Each function maps a sentence to samples at `CORPUS_RATE_HZ`."""

import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soxr
from huggingface_hub import hf_hub_download

from earmark_core.arrays import Floats
from earmark_recipe.synthetic_speech.vocoders import CORPUS_RATE_HZ
from earmark_recipe.vad.corpus import decode_file

PIPER_REPOSITORY, PIPER_REVISION = "rhasspy/piper-voices", "787e2bde51f316fdd6727dbe37b765f37c766413"
PIPER_PROBABILITIES = {  # the last model is five times slower
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx": 0.44,
    "en/en_US/john/medium/en_US-john-medium.onnx": 0.48,
    "en/en_GB/cori/high/en_GB-cori-high.onnx": 0.08,
}
KOKORO_REPOSITORY, KOKORO_REVISION = "onnx-community/Kokoro-82M-v1.0-ONNX", "1939ad2a8e416c0acfeecc08a694d14ef25f2231"
KOKORO_RATE_HZ = HIBARI_RATE_HZ = 24_000
ESPEAK_VARIANTS = ("m1", "m2", "m3", "m4", "m7", "f1", "f2", "f3", "f4", "klatt", "klatt2", "klatt3")


def synthesize_with_piper(sentence: str, rng: np.random.Generator) -> Floats:
    """Run a VITS model, whose decoder is HiFi-GAN."""
    from piper_tts import SynthesisConfig

    voice = _load_piper(str(rng.choice(list(PIPER_PROBABILITIES), p=list(PIPER_PROBABILITIES.values()))))
    config = SynthesisConfig(length_scale=rng.uniform(0.85, 1.2), noise_scale=rng.uniform(0.3, 0.9))
    samples = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(sentence, config)])
    return soxr.resample(samples, voice.config.sample_rate, CORPUS_RATE_HZ)


def synthesize_with_hibari(sentence: str, rng: np.random.Generator) -> Floats:
    """Run a neural source-filter model."""
    samples = _load_hibari()(sentence, speed=rng.uniform(0.8, 1.15), seed=rng.integers(2**32))
    return soxr.resample(samples, HIBARI_RATE_HZ, CORPUS_RATE_HZ)


def synthesize_with_kokoro(voice_directory: Path, sentence: str, rng: np.random.Generator) -> Floats:
    """Run a StyleTTS 2 model, whose decoder is iSTFTNet, with one of the English voices in `voice_directory`."""
    session, vocabulary = _load_kokoro()
    tokens = [vocabulary[symbol] for symbol in " ".join(_load_hibari().phonemize(sentence)) if symbol in vocabulary]
    # af_heart is the voice that hibari was trained to imitate.
    paths = sorted(path for path in voice_directory.glob("[ab][fm]_*.bin") if path.stem != "af_heart")
    styles = np.fromfile(paths[rng.integers(len(paths))], "<f4").reshape(-1, 1, 256)
    inputs = {"input_ids": np.array([[0, *tokens, 0]]), "style": styles[len(tokens)], "speed": np.ones(1, np.float32)}
    return soxr.resample(session.run(None, inputs)[0].ravel(), KOKORO_RATE_HZ, CORPUS_RATE_HZ)


def synthesize_with_espeak(sentence: str, rng: np.random.Generator) -> Floats:
    """Run a formant synthesizer."""
    options = ["-v", f"en-us+{rng.choice(ESPEAK_VARIANTS)}", "-p", str(rng.integers(30, 70))]
    return _run_synthesizer(["espeak-ng", *options, "-s", str(rng.integers(135, 185)), "-w"], sentence)


def synthesize_with_flite(sentence: str, rng: np.random.Generator) -> Floats:
    """Run a statistical parametric synthesizer (Clustergen)."""
    return _run_synthesizer(["flite", "-voice", str(rng.choice(["awb", "rms", "slt"])), "-o"], sentence)


def synthesize_with_hts(sentence: str, rng: np.random.Generator) -> Floats:
    """Run Festival's hidden Markov model synthesizer."""
    return _run_synthesizer(["text2wave", "-eval", "(voice_cmu_us_slt_arctic_hts)", "-o"], sentence)


def synthesize_with_diphones(sentence: str, rng: np.random.Generator) -> Floats:
    """Run Festival's concatenative synthesizer."""
    return _run_synthesizer(["text2wave", "-eval", "(voice_ked_diphone)", "-o"], sentence)


def _run_synthesizer(command: list[str], sentence: str) -> Floats:
    """Run `command`, whose last option takes the output path, with `sentence` as its standard input."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "speech.wav")
        subprocess.run([*command, str(path)], input=sentence.encode(), check=True)
        return decode_file(path, rate_hz=CORPUS_RATE_HZ)


def _create_session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


@cache
def _load_piper(model_name: str) -> Any:
    from piper_tts import PiperConfig, PiperVoice

    config_path = Path(hf_hub_download(PIPER_REPOSITORY, f"{model_name}.json", revision=PIPER_REVISION))
    session = _create_session(hf_hub_download(PIPER_REPOSITORY, model_name, revision=PIPER_REVISION))
    return PiperVoice(session=session, config=PiperConfig.from_dict(json.loads(config_path.read_bytes())))


@cache
def _load_hibari() -> Any:
    from hibari import Hibari

    return Hibari()


@cache
def _load_kokoro() -> tuple[onnxruntime.InferenceSession, dict[str, int]]:
    tokenizer_path = Path(hf_hub_download(KOKORO_REPOSITORY, "tokenizer.json", revision=KOKORO_REVISION))
    session = _create_session(hf_hub_download(KOKORO_REPOSITORY, "onnx/model.onnx", revision=KOKORO_REVISION))
    return session, json.loads(tokenizer_path.read_bytes())["model"]["vocab"]
