"""The optimization loop, and the choice of thresholds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ
from earmark_core.numerics.quantization import Layer
from earmark_core.synthetic_speech.detector import CALIBRATION_SECONDS
from earmark_core.synthetic_speech.features import (
    HOP_SAMPLES,
    WINDOW_SAMPLES,
    compute_residual_features,
    compute_spectral_features,
)
from earmark_core.synthetic_speech.network import N_POOLED_FEATURES, compute_logit
from earmark_recipe.muon import Muon
from earmark_recipe.synthetic_speech.model import DetectorNetwork

EXAMPLES_PER_CLASS = 16
CROP_SAMPLES = 6400
MUON_LEARNING_RATE, MUON_MOMENTUM, WEIGHT_DECAY = 0.02, 0.9, 0.03
ADAM_LEARNING_RATE = 3e-3
FINE_TUNING_RATE_SCALE = 0.1
WARMUP_STEPS = 30
# Curriculum: the artifacts are found much sooner in clean calls. Their share at fractions of the training.
CLEAN_SHARE_BY_PROGRESS = {0.1: 1.0, 0.4: 0.35}
LOG_INTERVAL_STEPS = 250


class ExampleSet(NamedTuple):
    genuine: Sequence[Floats]
    synthetic_by_kind: Sequence[Sequence[Floats]]


def train_network(
    clean: ExampleSet,
    degraded: ExampleSet,
    n_steps: int,
    rng: np.random.Generator,
    initial_layers: Sequence[Layer] | None = None,
    report_progress: Callable[[str], None] = print,
) -> list[Layer]:
    """Minimize the cross-entropy on random crops, with Muon for the hidden matrices and Adam for the rest.

    An auxiliary classifier also names the kind. Kinds deviate from a voice in opposite directions, so their gradients
    would cancel under the binary label alone.
    """
    torch.manual_seed(rng.integers(2**32))
    torch.set_flush_denormal(True)
    network, peak_rate_scale = DetectorNetwork(initial_layers), FINE_TUNING_RATE_SCALE if initial_layers else 1
    kind_classifier = torch.nn.Linear(N_POOLED_FEATURES, 1 + len(clean.synthetic_by_kind))
    *hidden_matrices, output_weights = network.matrices
    muon = Muon(hidden_matrices, MUON_LEARNING_RATE, WEIGHT_DECAY, MUON_MOMENTUM)
    adam = torch.optim.Adam([output_weights, *network.biases, *kind_classifier.parameters()], fused=True)
    losses = []
    for step in range(1, n_steps + 1):
        clean_share = np.interp(step / n_steps, list(CLEAN_SHARE_BY_PROGRESS), list(CLEAN_SHARE_BY_PROGRESS.values()))
        crops, kinds = _sample_batch(clean, degraded, clean_share, rng)
        logits, pooled = network(_compute_batch_features(crops))
        loss = binary_cross_entropy_with_logits(logits, (kinds > 0).float())
        network.zero_grad()
        kind_classifier.zero_grad()
        torch.autograd.backward(loss + cross_entropy(kind_classifier(pooled), kinds))
        rate_scale = peak_rate_scale * min(step / WARMUP_STEPS, 1 - (step - 1) / n_steps)
        for optimizer, learning_rate in ((muon, MUON_LEARNING_RATE), (adam, ADAM_LEARNING_RATE)):
            optimizer.param_groups[0]["lr"] = rate_scale * learning_rate
            optimizer.step()
        losses.append(loss.item())
        if step % LOG_INTERVAL_STEPS == 0:
            report_progress(f"step {step} of {n_steps}: loss {np.mean(losses[-LOG_INTERVAL_STEPS:]):.3f}")
    return network.export_layers()


def compute_logit_thresholds(genuine: Sequence[Floats], layers: Sequence[Layer], false_alarm_rate: float) -> Floats:
    """Return the logit that a fraction `false_alarm_rate` of `genuine` exceeds, at each of `CALIBRATION_SECONDS`."""
    logits = [
        [compute_logit(speech[: round(seconds * RATE_HZ)], layers) for speech in genuine]
        for seconds in CALIBRATION_SECONDS
    ]
    return np.quantile(logits, 1 - false_alarm_rate, axis=1)


def _sample_batch(
    clean: ExampleSet, degraded: ExampleSet, clean_share: float, rng: np.random.Generator
) -> tuple[list[Floats], torch.Tensor]:
    """Return crops with random offsets and polarities, and their kinds. Kind 0 is genuine."""
    counts = np.array([len(examples) for examples in degraded.synthetic_by_kind])
    synthetic_kinds = 1 + rng.choice(len(counts), EXAMPLES_PER_CLASS, p=counts / counts.sum())
    crops, kinds = [], np.r_[np.zeros(EXAMPLES_PER_CLASS, int), synthetic_kinds]
    for kind in kinds.tolist():
        genuine, synthetic_by_kind = clean if rng.random() < clean_share else degraded
        examples = synthetic_by_kind[kind - 1] if kind else genuine
        speech = examples[int(rng.integers(len(examples)))]
        start = rng.integers(max(1, len(speech) - CROP_SAMPLES))
        crop = np.resize(speech[start : start + CROP_SAMPLES], CROP_SAMPLES)
        crops.append(crop if rng.random() < 0.5 else -crop)
    return crops, torch.from_numpy(kinds)


def _compute_batch_features(crops: Sequence[Floats]) -> list[torch.Tensor]:
    """Return the argument of `DetectorNetwork`. Processing the concatenated `crops` takes half the time."""
    samples = np.concatenate(crops)
    spectral_features = compute_spectral_features(np.pad(samples, (0, WINDOW_SAMPLES + HOP_SAMPLES)))
    features = (*spectral_features, compute_residual_features(samples))
    return [torch.from_numpy(array).view(len(crops), -1, *array.shape[1:]) for array in features]
