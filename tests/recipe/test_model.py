import numpy as np
import pytest

from earmark.engines.builtin import load_builtin_embedder
from earmark_core.network.encoder import SpeakerEncoder
from earmark_core.network.spectrogram import N_BANDS

pytest.importorskip("torch")
import torch

from earmark_recipe.model import LOGIT_SCALE, SpeakerNetwork, compute_angular_margin_loss
from earmark_recipe.trainer import DISTILLATION_WEIGHT, Trainer


@pytest.mark.parametrize("n_frames", [1, 10, 151])
@torch.no_grad()
def test_numpy_and_pytorch_agree(n_frames, rng):
    generator = torch.Generator().manual_seed(0)
    model = SpeakerNetwork(generator).eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # so that folding the batch normalizations has an effect
            tensor += 0.5 * (torch.rand(tensor.shape, generator=generator) - 0.5)
    spectrogram = rng.standard_normal((n_frames, N_BANDS), dtype=np.float32)
    encoder = SpeakerEncoder(model.export_weights())
    expected = model(torch.from_numpy(spectrogram)[None])[0]
    np.testing.assert_allclose(encoder.compute_embedding(encoder.encode_frames(spectrogram)), expected, atol=5e-4)


def test_imported_weights_are_exported_unchanged():
    expected, model = load_builtin_embedder().network.weights, SpeakerNetwork(torch.Generator())
    model.import_weights(expected)
    for name, actual in model.export_weights().items():
        np.testing.assert_allclose(actual, expected[name], rtol=2e-3, atol=1e-6)


def test_distillation_adds_the_weighted_cosine_distance_to_the_loss():
    spectrograms = torch.randn(4, 8, N_BANDS, generator=torch.Generator().manual_seed(0))
    teacher, losses = SpeakerNetwork(torch.Generator().manual_seed(1)).eval(), []
    for optional_teacher in (None, teacher):
        generator = torch.Generator().manual_seed(2)
        student = SpeakerNetwork(generator)
        distance = 1 - (student(spectrograms) * teacher(spectrograms)).sum(dim=1).mean().item()
        trainer = Trainer(student, 4, 1, generator, bfloat16=False, teacher=optional_teacher)
        losses.append(trainer.train_step(spectrograms, torch.arange(4)).item())
    assert losses[1] - losses[0] == pytest.approx(DISTILLATION_WEIGHT * distance, rel=1e-4)


def test_margin_is_added_only_to_target_angle():
    loss = compute_angular_margin_loss(torch.tensor([[0.9, 1.1]]).cos(), torch.tensor([0]), 0.3)
    assert loss.item() == pytest.approx(np.log1p(np.exp(LOGIT_SCALE * (np.cos(1.1) - np.cos(1.2)))), rel=1e-4)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_training_separates_synthetic_classes(bfloat16, rng):
    generator = torch.Generator().manual_seed(0)
    trainer = Trainer(SpeakerNetwork(generator), 4, 25, generator, bfloat16=bfloat16)
    class_means = rng.normal(size=(4, 1, N_BANDS))
    labels = np.arange(8) % 4
    batches = (class_means[labels] + rng.normal(size=(25, 8, 4, N_BANDS))).astype(np.float32)
    losses = [trainer.train_step(torch.from_numpy(batch), torch.from_numpy(labels)) for batch in batches]
    assert losses[-1] < 0.1 < 1 < losses[0]
