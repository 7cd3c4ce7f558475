import pytest

pytest.importorskip("torch")
import torch

from earmark_recipe.muon import Muon


def test_matches_pytorch_muon_within_bfloat16_precision():
    generator = torch.Generator().manual_seed(0)
    initial_matrices = [torch.randn(shape, generator=generator) for shape in ((8, 24), (24, 8))]
    updates = []
    for optimizer_class in (Muon, torch.optim.Muon):
        matrices = [torch.nn.Parameter(initial.clone()) for initial in initial_matrices]
        optimizer = optimizer_class(matrices, lr=0.05, weight_decay=0.1, momentum=0.9)
        for _ in range(4):
            optimizer.zero_grad()
            sum(matrix.sin().sum() for matrix in matrices).backward()
            optimizer.step()
        updates.append(
            torch.cat(
                [(matrix - initial).flatten() for matrix, initial in zip(matrices, initial_matrices, strict=True)]
            )
        )
    actual, expected = updates
    assert (actual - expected).norm() < 0.05 * expected.norm()
