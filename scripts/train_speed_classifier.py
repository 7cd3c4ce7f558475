"""Train `app/earmark/audio/speed_classifier.safetensors`, which detects a wrongly declared sample rate.

    python scripts/train_speed_classifier.py --noise NOISE_DIRECTORY OUTPUT_FILE SPEECH_DIRECTORY...

The shipped weights come from `background/`, `background-words/` and `noise/` of the shared speech.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import soxr
from safetensors.numpy import save_file
from scipy import signal, special

from earmark.audio.decode import decode_audio
from earmark_core.arrays import Floats, Ints
from earmark_core.features import augmentation
from earmark_core.features.playback_speed import FAST, NATURAL, SLOW, SpeedClassifier, compute_speed_features
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES

MAX_FILES_PER_DIRECTORY, MAX_FILE_BYTES = 400, 40_000
LABELS_PER_FILE = (NATURAL,) * 5 + (SLOW, FAST) * 3
N_HIDDEN, N_STEPS, BATCH_SIZE = 64, 5000, 64
LEARNING_RATE, WEIGHT_DECAY, INPUT_NOISE_STD = 0.01, 0.05, 0.1


def read_directory(directory: Path) -> list[Floats]:
    paths = sorted(directory.iterdir())
    paths = paths[:: max(1, len(paths) // MAX_FILES_PER_DIRECTORY)]
    return [decode_audio(path.read_bytes()[:MAX_FILE_BYTES]).to_telephone_rate() for path in paths]


def crop_randomly(samples: Floats, seconds: float, rng: np.random.Generator) -> Floats:
    n_samples = round(seconds * RATE_HZ)
    start = rng.integers(max(1, len(samples) - n_samples))
    return samples[start : start + n_samples]


def simulate_example(samples: Floats, label: int, rng: np.random.Generator) -> Floats:
    """Return a random voice on a random channel, at the speed of `label`."""
    error_factor = rng.choice([2, 3, 6], p=[0.8, 0.13, 0.07])
    speed = {SLOW: 1 / error_factor, NATURAL: 1, FAST: error_factor}[label]
    samples = crop_randomly(samples, rng.uniform(1.5, 4) * max(speed, 0.5), rng)
    # The natural class extends to the vocal tracts of children and of very large adults.
    voice_scale = rng.uniform(0.8, 1.4) if label == NATURAL and rng.random() < 0.5 else rng.uniform(0.95, 1.05)
    samples = soxr.resample(samples, voice_scale, 1)
    if rng.random() < 0.5:
        samples = augmentation.simulate_environment(samples, rng)
    else:
        samples = augmentation.simulate_handset(samples, rng)
    if rng.random() < 0.15:
        samples = np.clip(samples, -(ceiling := rng.uniform(0.5, 3) * samples.std()), ceiling)
    if rng.random() < 0.15:
        samples = signal.lfilter(*signal.butter(4, rng.uniform(1500, 3000), fs=RATE_HZ), samples)
    if rng.random() < 0.5:
        samples = augmentation.simulate_landline(samples)
    if label == SLOW and rng.random() < 0.5:  # a spectral image stands in for the upper band of a wideband source
        image = np.kron(samples, np.eye(error_factor)[0]) * 10 ** rng.uniform(-2.5, 0)
        return signal.resample_poly(samples, error_factor, 1) + image
    # The resampler's roll-off must not reveal the label.
    samples = soxr.resample(samples, speed, 1) if label != NATURAL else samples
    return augmentation.simulate_landline(samples) if rng.random() < 0.1 else samples


def extract_features(samples: Floats, rng: np.random.Generator) -> Floats:
    vad_frames = samples[: len(samples) // VAD_FRAME_SAMPLES * VAD_FRAME_SAMPLES].reshape(-1, VAD_FRAME_SAMPLES)
    energies = np.vecdot(vad_frames, vad_frames)
    is_candidate = energies >= np.quantile(energies, rng.uniform(0, 0.6))
    return compute_speed_features(vad_frames.ravel().astype(np.float32), is_candidate)


def generate_examples(
    speech: Sequence[Floats], noises: Sequence[Floats], rng: np.random.Generator
) -> Iterator[tuple[Floats, int]]:
    for samples in speech:
        for label in LABELS_PER_FILE:
            yield extract_features(simulate_example(samples, label, rng), rng), label
    for samples in noises:
        for _ in range(3):
            yield extract_features(simulate_example(samples + 1e-5, NATURAL, rng), rng), NATURAL


def fit_classifier(features: Floats, labels: Ints, rng: np.random.Generator) -> SpeedClassifier:
    """Minimize the cross-entropy with AdamW."""
    shapes = (features.shape[2], N_HIDDEN), (N_HIDDEN,), (N_HIDDEN, 3)
    parameters = [0.1 * rng.standard_normal(shape, np.float32) for shape in shapes]
    hidden_weights, hidden_biases, output_weights = parameters
    moments = [np.zeros((2, *shape), np.float32) for shape in shapes]
    for step in range(1, N_STEPS + 1):
        batch = rng.integers(len(labels), size=BATCH_SIZE)
        inputs = features[batch, rng.integers(2) :: 2].reshape(-1, features.shape[2])
        inputs += INPUT_NOISE_STD * rng.standard_normal(inputs.shape, np.float32)
        hidden = np.maximum(inputs @ hidden_weights + hidden_biases, 0).reshape(BATCH_SIZE, -1, N_HIDDEN)
        pooled = hidden.mean(axis=1)
        errors = special.softmax(pooled @ output_weights, axis=1) - np.eye(3, dtype=np.float32)[labels[batch]]
        hidden_errors = ((errors @ output_weights.T)[:, None] * (hidden > 0)).reshape(-1, N_HIDDEN)
        gradients = inputs.T @ hidden_errors, hidden_errors.sum(axis=0), pooled.T @ errors
        learning_rate = LEARNING_RATE * min(step / 100, 1 - step / N_STEPS)
        for parameter, gradient, (mean, mean_square) in zip(parameters, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            mean_square += 0.01 * (gradient**2 - mean_square)
            parameter -= learning_rate * (mean / np.sqrt(mean_square + 1e-8) + WEIGHT_DECAY * parameter)
    return SpeedClassifier(*parameters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=Path, required=True)
    parser.add_argument("output_file", type=Path)
    parser.add_argument("speech_directories", type=Path, nargs="+")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    speech = [samples for directory in arguments.speech_directories for samples in read_directory(directory)]
    features, labels = zip(*generate_examples(speech, read_directory(arguments.noise), rng), strict=True)
    save_file(asdict(fit_classifier(np.array(features), np.array(labels), rng)), arguments.output_file)


if __name__ == "__main__":
    main()
