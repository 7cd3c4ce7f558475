"""The training set and the optimization loop."""

import logging

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from earmark_core.features.utterance import RATE_HZ
from earmark_core.features.vad_features import HOP_SAMPLES
from earmark_recipe.vad.examples import IGNORED, Corpus, generate_example
from earmark_recipe.vad.model import VadNetwork

# The fraction of the frames for each example length. Short examples are single words and the steps of a live call.
FRACTIONS_BY_N_FRAMES = {20: 0.03, 75: 0.17, 250: 0.8}
BATCH_FRAMES = 4000
ADAM_LEARNING_RATE = 3e-3
MUON_LEARNING_RATE = 0.02
MUON_MOMENTUM = 0.9
WEIGHT_DECAY = 0.03
WARMUP_STEPS = 30
# Hard example mining: an example is drawn in proportion to its latest loss, clipped to this range.
MIN_PRIORITY, MAX_PRIORITY = 0.02, 0.25
LOG_INTERVAL_STEPS = 250

type Bucket = tuple[torch.Tensor, torch.Tensor]  # features and targets of examples of one length

logger = logging.getLogger(__name__)


def generate_buckets(corpus: Corpus, hours: float, rng: np.random.Generator) -> list[Bucket]:
    """Generate `hours` of examples, in the order of `FRACTIONS_BY_N_FRAMES`. An hour takes 23 MB."""
    buckets = []
    for n_frames, fraction in FRACTIONS_BY_N_FRAMES.items():
        n_examples = max(1, round(fraction * hours * 3600 * RATE_HZ / HOP_SAMPLES / n_frames))
        examples = (generate_example(corpus, n_frames, rng) for _ in range(n_examples))
        features, targets = zip(*((x.astype(np.float16), y.astype(np.int8)) for x, y in examples), strict=True)
        buckets.append((torch.from_numpy(np.stack(features)), torch.from_numpy(np.stack(targets))))
    return buckets


def train_network(buckets: list[Bucket], n_steps: int, rng: np.random.Generator) -> VadNetwork:
    """Minimize the frames' cross-entropy, with Muon for the convolutions' weights and Adam for the rest."""
    torch.manual_seed(rng.integers(2**32))
    torch.set_flush_denormal(True)
    network = VadNetwork()
    momenta = {weights: torch.zeros_like(weights) for weights in network.convolutions.parameters() if weights.ndim == 2}
    adam = torch.optim.Adam([parameter for parameter in network.parameters() if parameter not in momenta], fused=True)
    priorities = [np.full(len(features), MAX_PRIORITY) for features, _ in buckets]
    losses = []
    for step in range(1, n_steps + 1):
        bucket_index = rng.choice(len(buckets), p=list(FRACTIONS_BY_N_FRAMES.values()))
        (features, targets), priority = buckets[bucket_index], priorities[bucket_index]
        indices = rng.choice(len(features), BATCH_FRAMES // features.shape[1], p=priority / priority.sum())
        logits, batch_targets = network(features[indices].float()), targets[indices].float()
        example_losses = binary_cross_entropy_with_logits(
            logits, batch_targets.clamp(0), (batch_targets != IGNORED).float(), reduction="none"
        ).mean(dim=1)
        priority[indices] = example_losses.detach().clamp(MIN_PRIORITY, MAX_PRIORITY).numpy()
        loss = example_losses.mean()
        network.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        rate_scale = min(step / WARMUP_STEPS, 1 - (step - 1) / n_steps)
        adam.param_groups[0]["lr"] = rate_scale * ADAM_LEARNING_RATE
        adam.step()
        for weights, momentum in momenta.items():
            _apply_muon_update(weights, momentum, rate_scale * MUON_LEARNING_RATE)
        losses.append(loss.item())
        if step % LOG_INTERVAL_STEPS == 0:
            logger.info("step %d of %d: loss %.4f", step, n_steps, np.mean(losses[-LOG_INTERVAL_STEPS:]))
    return network.eval()


@torch.no_grad()
def _apply_muon_update(weights: torch.Tensor, momentum: torch.Tensor, learning_rate: float) -> None:
    """Step along the orthogonalized Nesterov momentum. `torch.optim.Muon` uses bfloat16, which is slow on a CPU."""
    assert weights.grad is not None
    momentum.lerp_(weights.grad, 1 - MUON_MOMENTUM)
    update = weights.grad.lerp(momentum, MUON_MOMENTUM)
    update /= update.norm() + 1e-12
    for _ in range(5):  # Newton-Schulz iteration
        gram = update @ update.T
        update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), update, beta=3.4445)
    weights.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(update, alpha=learning_rate)
