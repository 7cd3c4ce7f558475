"""The PyTorch implementation of `earmark_core.network.encoder`, and its training loss."""

from typing import override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark_core.arrays import Arrays
from earmark_core.network.layers import CONVOLUTIONS, N_DIMENSIONS, N_FRAME_FEATURES, VARIANCE_FLOOR, Convolution

LOGIT_SCALE = 20.0


class ConvolutionBlock(nn.Module):
    """A convolution with batch normalization. The weight is a matrix, as Muon and the NumPy encoder require."""

    def __init__(self, layer: Convolution, generator: torch.Generator) -> None:
        super().__init__()
        self.layer = layer
        self.weight = nn.Parameter(torch.randn(layer.n_outputs, layer.fan_in, generator=generator) / layer.fan_in**0.5)
        self.norm = nn.BatchNorm1d(layer.n_outputs)
        nn.init.constant_(self.norm.weight, 0.5 if layer.is_residual else 1.0)

    @override
    def forward(self, frames: Tensor) -> Tensor:
        layer, inputs = self.layer, frames
        if layer.width > 1:  # on a CPU, a matrix product is twice as fast as PyTorch's convolution
            padded = functional.pad(frames, (0, 0, layer.width // 2, layer.width // 2))
            inputs = torch.cat([padded[:, tap] for tap in layer.get_tap_slices(frames.shape[1])], dim=2)
        output = self.norm(functional.linear(inputs, self.weight).flatten(0, 1)).unflatten(0, inputs.shape[:2])
        return (output + frames if layer.is_residual else output).relu()


class SpeakerNetwork(nn.Module):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(ConvolutionBlock(layer, generator) for layer in CONVOLUTIONS))
        n_statistics = 2 * N_FRAME_FEATURES
        self.statistics_norm = nn.BatchNorm1d(n_statistics)
        self.projection = nn.Parameter(torch.randn(N_DIMENSIONS, n_statistics, generator=generator) / n_statistics**0.5)
        self.embedding_norm = nn.BatchNorm1d(N_DIMENSIONS, affine=False)

    @override
    def forward(self, spectrograms: Tensor) -> Tensor:
        """Map `(batch, n_frames, N_BANDS)` spectrograms to L2-normalized `(batch, N_DIMENSIONS)` embeddings."""
        frames = self.blocks(spectrograms)
        with torch.autocast(frames.device.type, enabled=False):
            frames = frames.float()
            mean = frames.mean(dim=1)
            variance = ((frames * frames).mean(dim=1) - mean * mean).clamp(min=0)
            statistics = self.statistics_norm(torch.cat([mean, (variance + VARIANCE_FLOOR).sqrt()], dim=1))
            return functional.normalize(self.embedding_norm(statistics @ self.projection.T))

    @torch.no_grad()
    def export_weights(self) -> Arrays:
        """Return float16 weights for `SpeakerEncoder`, with every batch normalization folded in."""
        tensors: dict[str, Tensor] = {}
        for index, block in enumerate(self._list_blocks()):
            scale, shift = _fold_batch_norm(block.norm)
            tensors |= {f"convolution{index}.weight": scale[:, None] * block.weight, f"convolution{index}.bias": shift}
        scale_in, shift_in = _fold_batch_norm(self.statistics_norm)
        scale, shift = _fold_batch_norm(self.embedding_norm)
        tensors["projection.weight"] = scale[:, None] * self.projection * scale_in
        tensors["projection.bias"] = scale * (self.projection @ shift_in) + shift
        return {name: tensor.cpu().numpy().astype(np.float16) for name, tensor in tensors.items()}

    @torch.no_grad()
    def import_weights(self, weights: Arrays) -> None:
        """Load exported `weights` into a new network, and freeze the normalization statistics, which they determine."""
        tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in weights.items()}
        for index, block in enumerate(self._list_blocks()):
            nn.init.ones_(block.norm.weight)
            weight, bias = tensors[f"convolution{index}.weight"], tensors[f"convolution{index}.bias"]
            _unfold_batch_norm(weight, bias, block.weight, block.norm)
        weight, bias = tensors["projection.weight"], tensors["projection.bias"]
        _unfold_batch_norm(weight, bias, self.projection, self.embedding_norm)
        self.eval()

    def _list_blocks(self) -> list[ConvolutionBlock]:
        return [block for block in self.blocks if isinstance(block, ConvolutionBlock)]


def _fold_batch_norm(norm: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that `norm` applies at inference."""
    state = norm.state_dict()
    scale = state.get("weight", 1) / (state["running_var"] + norm.eps).sqrt()
    return scale, state.get("bias", 0) - scale * state["running_mean"]


def _unfold_batch_norm(weight: Tensor, bias: Tensor, matrix: nn.Parameter, norm: nn.BatchNorm1d) -> None:
    """Factor an affine map into `matrix`, with the unit row norms that Muon's step size assumes, and `norm`."""
    scale = weight.norm(dim=1).clamp(1e-3, 100)
    matrix.copy_(weight / scale[:, None])
    state = norm.state_dict()
    state["running_var"].copy_(scale**-2 - norm.eps)
    state["running_mean"].copy_(-bias / scale)


def compute_angular_margin_loss(cosines: Tensor, labels: Tensor, margin_radians: float) -> Tensor:
    """Return the softmax loss of `(batch, n_classes)` `cosines`, with `margin_radians` added to each target angle."""
    target_cosines = cosines.gather(1, labels[:, None]).clamp(-0.999, 0.999)
    margin_cosines = cosines.scatter(1, labels[:, None], (target_cosines.acos() + margin_radians).cos())
    return functional.cross_entropy(LOGIT_SCALE * margin_cosines, labels)
