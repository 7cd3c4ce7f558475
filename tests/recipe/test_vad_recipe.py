import runpy
import shutil

import numpy as np
import pytest
from scipy.io import wavfile

from earmark.audio.voices import VOICES_DIRECTORY
from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad_features import N_FEATURES
from earmark_core.features.vad_network import compute_speech_logits, decode_layers

torch = pytest.importorskip("torch")

from earmark_recipe.vad import synthesis  # noqa: E402
from earmark_recipe.vad.__main__ import main  # noqa: E402
from earmark_recipe.vad.corpus import label_speech  # noqa: E402
from earmark_recipe.vad.model import VadNetwork  # noqa: E402


@pytest.mark.parametrize("n_frames", [1, 10, 200])
def test_core_inference_matches_pytorch(rng, n_frames):
    torch.manual_seed(0)
    network, features = VadNetwork(), rng.standard_normal((n_frames, N_FEATURES), np.float32)
    expected_logits = network(torch.from_numpy(features)[None])[0].detach().numpy()
    logits = compute_speech_logits(features, decode_layers(network.encode_weights()))
    assert logits == pytest.approx(expected_logits, abs=0.02)


def test_labels_exclude_pauses_and_isolated_breaths(rng):
    vowel, pause = synthesis.generate_vowel(RATE_HZ, rng), np.zeros(RATE_HZ)
    is_speech = label_speech(np.r_[vowel / vowel.std(), pause, 0.1 * rng.standard_normal(RATE_HZ)]).is_speech
    assert is_speech[5:95].all()
    assert not is_speech[105:].any()


def test_recipe_is_deterministic_and_writes_an_importable_module(tmp_path, rng):
    (tmp_path / "speech").mkdir()
    shutil.copy(min(VOICES_DIRECTORY.glob("enrol/*/*.opus")), tmp_path / "speech")
    arguments = ["--speech", str(tmp_path / "speech"), "--hours", "0.01", "--steps", "2"]
    for name in ("music", "noise", "rooms"):
        (tmp_path / name).mkdir()
        wavfile.write(tmp_path / name / "1.wav", RATE_HZ, synthesis.generate_melody(RATE_HZ, rng).astype(np.float32))
        arguments += [f"--{name}", str(tmp_path / name)]
    for name in ("first.py", "second.py"):
        main([*arguments, "--output", str(tmp_path / name)])
    assert (tmp_path / "first.py").read_text() == (tmp_path / "second.py").read_text()
    layers = decode_layers(runpy.run_path(str(tmp_path / "first.py"))["ENCODED_WEIGHTS"])
    assert all(np.isfinite(weights).all() for weights, _ in layers)
