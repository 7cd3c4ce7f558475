"""The PyTorch version of `earmark_core.synthetic_speech.network`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from earmark_core.numerics.quantization import Layer
from earmark_core.synthetic_speech.network import BRANCHES, LAYER_SHAPES, N_POOLED_FEATURES, Convolution

NORM_MOMENTUM, NORM_EPSILON = 0.02, 1e-5


class Normalization(nn.Module):
    """Batch normalization along axis 1 with no scale, followed by `biases`. If not `is_enabled`, only the biases."""

    def __init__(self, size: int, is_enabled: bool) -> None:
        super().__init__()
        self.is_enabled, self.mean, self.variance = is_enabled, torch.zeros(size), torch.ones(size) - NORM_EPSILON
        self.n_batches = 0

    def forward(self, inputs: Tensor, biases: Tensor) -> Tensor:
        is_updated, scales = self.training and self.is_enabled, torch.ones_like(biases)
        self.n_batches += 1
        momentum = max(NORM_MOMENTUM, 1 / self.n_batches)  # the initial statistics must not bias a short run
        return nn.functional.batch_norm(
            inputs, self.mean, self.variance, scales, biases, is_updated, momentum, NORM_EPSILON
        )

    def get_std(self) -> Tensor:
        return (self.variance + NORM_EPSILON).sqrt()


class DetectorNetwork(nn.Module):
    """Stores each convolution as a matrix, as the core does and as Muon needs.

    A new network normalizes each convolution's output and the pooled features, and `export_layers` folds that into
    the matrices. One that continues from `layers` keeps the normalization that they contain.
    """

    def __init__(self, layers: Sequence[Layer] | None = None) -> None:
        super().__init__()
        if layers is None:
            matrices = [nn.init.kaiming_normal_(torch.empty(shape)) for shape in LAYER_SHAPES]
            nn.init.normal_(matrices[-1], std=0.03)
            biases = [torch.zeros(n_outputs) for n_outputs, _ in LAYER_SHAPES]
        else:
            matrices = [torch.tensor(layer[0]) for layer in layers]
            biases = [torch.tensor(layer[1][:, 0]) for layer in layers]
        self.matrices, self.biases = nn.ParameterList(matrices), nn.ParameterList(biases)
        self.norms = nn.ModuleList(Normalization(n_outputs, layers is None) for n_outputs, _ in LAYER_SHAPES[:-2])
        self.pooled_norm = Normalization(N_POOLED_FEATURES, layers is None)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Map the features of each branch to logits of shape (batch,), and the pooled features that gave them."""
        indices = iter(range(len(self.norms)))
        pooled = torch.cat([self._run_branch(*pair, indices) for pair in zip(features, BRANCHES, strict=True)], dim=1)
        pooled = self.pooled_norm(pooled, torch.zeros(N_POOLED_FEATURES))
        hidden = nn.functional.linear(pooled, self.matrices[-2], self.biases[-2]).relu()
        return nn.functional.linear(hidden, self.matrices[-1], self.biases[-1])[:, 0], pooled

    @torch.no_grad()
    def export_layers(self) -> list[Layer]:
        layers = list(zip(self.matrices, self.biases, strict=True))
        for index, norm in enumerate(self.norms):
            assert isinstance(norm, Normalization)
            (matrix, biases), std = layers[index], norm.get_std()
            layers[index] = matrix / std[:, None], biases - norm.mean / std
        (matrix, biases), std = layers[-2], self.pooled_norm.get_std()
        layers[-2] = matrix / std, biases - matrix @ (self.pooled_norm.mean / std)
        return [(matrix.detach().numpy().copy(), biases.detach().numpy()[:, None].copy()) for matrix, biases in layers]

    def _run_branch(self, features: Tensor, branch: Sequence[Convolution], indices: Iterator[int]) -> Tensor:
        # On a CPU, a convolution is three times slower if its last axis has size 1, so time goes last in that case.
        order = -1 if features.shape[2] == 1 else 1
        axes = (0, 3, *(1, 2)[::order])
        hidden = features.permute(axes)
        for (n_inputs, n_outputs, kernel, stride), index in zip(branch, indices, strict=False):
            weights = self.matrices[index].view(n_outputs, *kernel, n_inputs).permute(axes)
            hidden = nn.functional.conv2d(hidden, weights, stride=stride[::order])
            hidden = self.norms[index](hidden, self.biases[index]).relu_()
        return hidden.mean(dim=(2, 3))
