"""Muon (Jordan et al., 2024): momentum whose update has all its singular values near 1.

`torch.optim.Muon` always computes in bfloat16, which is 25 times slower on CPUs without bfloat16 instructions.
"""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor, nn

# Coefficients of the odd quintic polynomial that is applied to each singular value.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
N_ITERATIONS = 5


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(N_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Sequence[nn.Parameter], lr: float, weight_decay: float, momentum: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @override
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum_buffer = self.state[matrix].setdefault("average", torch.zeros_like(matrix))
            momentum_buffer.lerp_(matrix.grad, 1 - group["momentum"])
            update = orthogonalize_matrix(matrix.grad.lerp(momentum_buffer, group["momentum"]))
            matrix *= 1 - group["lr"] * group["weight_decay"]
            matrix -= group["lr"] * max(1, len(matrix) / matrix.shape[1]) ** 0.5 * update
