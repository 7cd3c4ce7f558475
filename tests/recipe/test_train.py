import shutil
import wave

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from earmark.audio.voices import VOICES_DIRECTORY
from earmark.engines.builtin import BUNDLED_WEIGHTS_PATH, load_builtin_embedder

pytest.importorskip("torch")

from earmark_recipe.corpus import read_speakers
from earmark_recipe.train import train_network

ENROLLMENT_DIRECTORY = VOICES_DIRECTORY / "enrol"


@pytest.fixture(autouse=True)
def use_cpu_and_few_rooms(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # CUDA kernels are not deterministic
    monkeypatch.setattr("earmark_recipe.augment.N_ROOMS", 10)


def write_wav(path, samples):
    path.parent.mkdir(exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((8000 * samples).astype("<i2").tobytes())


@pytest.fixture
def speaker_directory(tmp_path):
    """A directory with one speaker in nested subdirectories, one in a single file, and a hidden file."""
    first, second, *_ = sorted(ENROLLMENT_DIRECTORY.iterdir())
    shutil.copytree(first, tmp_path / "speakers/a/monday")
    shutil.copy(second / "1.opus", tmp_path / "speakers/b.opus")
    (tmp_path / "speakers/.DS_Store").write_text("not audio")
    return tmp_path / "speakers"


def test_speaker_is_a_directory_or_a_file(speaker_directory):
    directory_samples, file_samples = read_speakers(speaker_directory)
    assert len(directory_samples) > 2 * len(file_samples) > 0


@pytest.mark.parametrize("initial_weights_path", [None, BUNDLED_WEIGHTS_PATH])
def test_resumed_run_equals_uninterrupted_run(initial_weights_path, speaker_directory, tmp_path, rng):
    write_wav(tmp_path / "noise/hiss.wav", rng.uniform(-1, 1, 8000))
    write_wav(tmp_path / "rooms/hall.wav", rng.uniform(-1, 1, 2000) * np.geomspace(1, 1e-3, 2000))
    settings = {
        "noise_directory": tmp_path / "noise",
        "impulse_response_directory": tmp_path / "rooms",
        "seed": 1,
        "steps": 3,
        "initial_weights_path": initial_weights_path,
        "batch_size": 4,
        "save_every": 1,
    }

    def interrupt_after_first_step(message):
        if message.startswith("step 1 of 3"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_network(speaker_directory, tmp_path / "resumed", **settings, report_progress=interrupt_after_first_step)
    with pytest.raises(ValueError, match="other recordings or settings"):
        train_network(speaker_directory, tmp_path / "resumed", **settings | {"seed": 2})
    messages = []
    train_network(speaker_directory, tmp_path / "resumed", **settings, report_progress=messages.append)
    train_network(speaker_directory, tmp_path / "uninterrupted", **settings)
    assert messages[0] == "2 speakers, on cpu, from step 1 of 3"
    assert load_builtin_embedder(tmp_path / "resumed") == load_builtin_embedder(tmp_path / "uninterrupted")
    assert not list(tmp_path.glob("*.checkpoint*"))


def test_fine_tuning_starts_from_the_initial_weights(speaker_directory, tmp_path):
    train_network(speaker_directory, tmp_path / "out", initial_weights_path=BUNDLED_WEIGHTS_PATH, steps=3, batch_size=4)
    initial, tuned = load_builtin_embedder(), load_builtin_embedder(tmp_path / "out")
    utterance = decode_audio((speaker_directory / "b.opus").read_bytes(), max_seconds=60).get_utterance()
    assert 0.9 < initial(utterance)[0] @ tuned(utterance)[0] < 1 - 1e-6


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"seed": -1}])
def test_invalid_setting_raises_value_error(settings, speaker_directory, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        train_network(speaker_directory, tmp_path / "out", **settings)


@pytest.mark.parametrize(
    ("invalidate_input", "expected_message"),
    [
        (lambda directory: shutil.rmtree(directory), "not a directory"),
        (lambda directory: (directory / "b.opus").unlink(), "at least 2 speakers"),
        (lambda directory: (directory / "notes.txt").write_text("not audio"), "notes.txt"),
        (lambda directory: write_wav(directory / "c.wav", np.zeros(8000)), "c.wav contains no speech"),
        (lambda directory: (directory.parent / "out").mkdir(), "output_path must be a file"),
        (lambda directory: (directory.parent / "out.checkpoint").write_text("junk"), "corrupt"),
    ],
)
def test_invalid_input_raises_value_error(invalidate_input, expected_message, speaker_directory):
    invalidate_input(speaker_directory)
    with pytest.raises(ValueError, match=expected_message):
        train_network(speaker_directory, speaker_directory.parent / "out", steps=1)
