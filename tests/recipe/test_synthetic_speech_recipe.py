import os
import runpy
import shutil

import numpy as np
import pytest
import safetensors.numpy
from scipy import signal
from typer.testing import CliRunner

from earmark.audio.voices import VOICES_DIRECTORY
from earmark.cli.detector_commands import commands
from earmark_core.features.utterance import RATE_HZ
from earmark_core.numerics.quantization import dequantize_layers
from earmark_core.synthetic_speech.detector import SyntheticSpeechDetector, load_builtin_detector
from earmark_core.synthetic_speech.features import compute_residual_features, compute_spectral_features
from earmark_core.synthetic_speech.network import LAYER_SHAPES, compute_logit

torch = pytest.importorskip("torch")

from earmark_recipe.synthetic_speech import codecs  # noqa: E402
from earmark_recipe.synthetic_speech.examples import list_recordings  # noqa: E402
from earmark_recipe.synthetic_speech.model import DetectorNetwork  # noqa: E402
from earmark_recipe.synthetic_speech.train import train_detector  # noqa: E402
from earmark_recipe.synthetic_speech.training import ExampleSet, compute_logit_thresholds, train_network  # noqa: E402
from earmark_recipe.vad.corpus import decode_file  # noqa: E402

CLIP_PATH = min(VOICES_DIRECTORY.glob("enrol/*/*.opus"))
TRAINING_OPTIONS = {"n_examples": 2, "n_steps": 1, "false_alarm_rate": 0.1}


@pytest.fixture
def codec_libraries():
    try:
        return [codecs.load_library(name) for name in codecs.DEBIAN_PACKAGES]
    except OSError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@pytest.fixture
def speakers(tmp_path):
    (directory := tmp_path / "speakers").mkdir()
    for index in range(20):
        shutil.copy(CLIP_PATH, directory / f"speaker-{index}.opus")
    return directory


@pytest.mark.parametrize("fine_tune", [False, True])
def test_core_inference_matches_pytorch(rng, fine_tune):
    torch.manual_seed(0)
    network = DetectorNetwork(load_builtin_detector().layers if fine_tune else None)
    speech = rng.standard_normal(RATE_HZ, np.float32)
    arrays = (*compute_spectral_features(speech), compute_residual_features(speech))
    features = [torch.from_numpy(np.stack([array, 2 * array])) for array in arrays]
    network(features)  # updates the normalization statistics, which the export must include
    expected_logits, _ = network.eval()(features)
    assert compute_logit(speech, network.export_layers()) == pytest.approx(expected_logits[0].item(), abs=1e-3)


@pytest.mark.parametrize("name", codecs.CODECS)
def test_codec_keeps_the_spectrum_and_changes_the_waveform(codec_libraries, rng, name):
    samples = decode_file(CLIP_PATH)
    coded = codecs.CODECS[name](samples, rng)
    spectra_db = [10 * np.log10(signal.welch(waveform, nperseg=64)[1][3:20]) for waveform in (samples, coded)]
    assert spectra_db[1] == pytest.approx(spectra_db[0], abs=5)
    assert np.std(coded - samples) > 0.03 * np.std(samples)


def test_copies_of_a_held_out_speaker_are_held_out(speakers, tmp_path):
    for path in speakers.iterdir():
        (directory := tmp_path / "copies/kind" / path.stem).mkdir(parents=True)
        (directory / "0.opus").touch()
    held_out = {path.stem for path in list_recordings(speakers, held_out=True)}
    assert held_out == {path.parent.name for path in list_recordings(tmp_path / "copies", held_out=True)}
    assert held_out.isdisjoint(path.stem for path in list_recordings(speakers, held_out=False))


def test_training_separates_pulses_from_noise_at_the_stated_false_alarm_rate(rng):
    noises = list(rng.standard_normal((20, RATE_HZ), np.float32))
    pulses = [noise + 20 * np.float32(np.arange(RATE_HZ) % (50 + index) == 0) for index, noise in enumerate(noises)]
    examples = ExampleSet(noises[:10], [pulses[:10]])
    layers = train_network(examples, examples, 25, rng)
    detector = SyntheticSpeechDetector(layers, compute_logit_thresholds(noises[10:], layers, 0.2))
    assert sum(detector.score_speech(noise) > 0 for noise in noises[10:]) == 2
    assert all(detector.score_speech(speech) > 0 for speech in pulses[10:])


def test_one_seed_gives_the_same_weights_in_both_formats(codec_libraries, speakers, tmp_path):
    arguments = ["--genuine", speakers, "--synthetic", speakers, "--fine-tune", "--examples", 2, "--steps", 1]
    for name in ("detector.safetensors", "weights.py"):
        result = CliRunner().invoke(commands, [str(argument) for argument in (tmp_path / name, *arguments)])
        assert result.exit_code == 0, result.output
    detector = SyntheticSpeechDetector.from_arrays(safetensors.numpy.load_file(tmp_path / "detector.safetensors"))
    module = runpy.run_path(str(tmp_path / "weights.py"))
    assert np.array_equal(detector.layers[0][0], dequantize_layers(module["ENCODED_WEIGHTS"], LAYER_SHAPES)[0][0])
    assert module["LOGIT_THRESHOLDS"] == pytest.approx(detector.logit_thresholds, abs=1e-3)
    assert detector.layers[0][0] == pytest.approx(load_builtin_detector().layers[0][0], abs=0.02)


def test_invalid_input_is_named(codec_libraries, speakers, tmp_path):
    (directory := tmp_path / "clones").mkdir()
    with pytest.raises(ValueError, match="clones has no recordings"):
        train_detector([speakers], [directory], tmp_path / "detector.safetensors", **TRAINING_OPTIONS)
    (directory / "notes.txt").write_text("not audio")
    with pytest.raises(ValueError, match=r"notes\.txt is not an audio file"):
        train_detector([speakers], [directory], tmp_path / "detector.safetensors", **TRAINING_OPTIONS)
    with pytest.raises(ValueError, match=r"detector\.onnx"):
        train_detector([speakers], [speakers], tmp_path / "detector.onnx", **TRAINING_OPTIONS)
