"""The optimization step, and the state that a checkpoint needs to resume it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from earmark_core.network.layers import N_DIMENSIONS
from earmark_recipe.model import SpeakerNetwork, compute_angular_margin_loss
from earmark_recipe.muon import Muon

MARGIN_RADIANS, MARGIN_STEPS = 0.2, 1000  # the margin increases linearly over the first MARGIN_STEPS
WARM_UP_STEPS, DECAY_FRACTION = 20, 0.65  # learning rates decay to zero over the final DECAY_FRACTION of steps
MATRIX_LR, VECTOR_LR, MATRIX_WEIGHT_DECAY = 0.01, 0.008, 0.1
CLASS_LR_PER_EXAMPLE = 0.6 / 64
DISTILLATION_WEIGHT = 20.0  # in the loss, of the cosine distance to the teacher's embeddings


class Trainer:
    """Trains `network` on its own device. `lr_scale` scales the network's learning rates, not the classifier's.

    A frozen `teacher` is distilled into it.
    """

    def __init__(
        self,
        network: SpeakerNetwork,
        n_classes: int,
        steps: int,
        generator: torch.Generator,
        *,
        bfloat16: bool,
        lr_scale: float = 1.0,
        teacher: SpeakerNetwork | None = None,
    ) -> None:
        self.network, self.steps, self.n_completed_steps = network, steps, 0
        self._bfloat16, self._teacher = bfloat16, teacher
        class_weights = functional.normalize(torch.randn(n_classes, N_DIMENSIONS, generator=generator))
        self.class_weights = nn.Parameter(class_weights.to(network.projection.device))
        matrices = [parameter for parameter in network.parameters() if parameter.ndim == 2]
        vectors = [parameter for parameter in network.parameters() if parameter.ndim == 1]
        self._optimizers: list[torch.optim.Optimizer] = [
            Muon(matrices, lr=lr_scale * MATRIX_LR, weight_decay=MATRIX_WEIGHT_DECAY, momentum=0.9),
            torch.optim.AdamW(vectors, lr=lr_scale * VECTOR_LR, betas=(0.9, 0.98), weight_decay=0.02),
        ]

    def train_step(self, spectrograms: Tensor, labels: Tensor) -> Tensor:
        """Update the parameters on one batch, and return its loss as a tensor, which does not block on a GPU."""
        embeddings = self._compute_embeddings(self.network, spectrograms)
        cosines = embeddings @ functional.normalize(self.class_weights).T
        margin_radians = MARGIN_RADIANS * min(self.n_completed_steps / MARGIN_STEPS, 1)
        loss = compute_angular_margin_loss(cosines, labels, margin_radians)
        if self._teacher is not None:
            with torch.no_grad():
                targets = self._compute_embeddings(self._teacher, spectrograms)
            loss = loss + DISTILLATION_WEIGHT * (1 - (embeddings * targets).sum(dim=1).mean())
        *gradients, class_gradient = torch.autograd.grad(loss, [*self.network.parameters(), self.class_weights])
        for parameter, gradient in zip(self.network.parameters(), gradients, strict=True):
            parameter.grad = gradient

        warm_up_scale = (self.n_completed_steps + 1) / WARM_UP_STEPS
        decay_scale = (1 - self.n_completed_steps / self.steps) / DECAY_FRACTION
        schedule_scale = min(warm_up_scale, 1, decay_scale)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = schedule_scale * optimizer.defaults["lr"]
            optimizer.step()
        # Plain gradient descent: most classes are absent from a batch, and Adam would amplify their small gradients.
        class_lr = schedule_scale * CLASS_LR_PER_EXAMPLE * len(labels)
        self.class_weights.data = functional.normalize(self.class_weights.data - class_lr * class_gradient)
        self.n_completed_steps += 1
        return loss.detach()

    def _compute_embeddings(self, network: SpeakerNetwork, spectrograms: Tensor) -> Tensor:
        with torch.autocast(spectrograms.device.type, torch.bfloat16, enabled=self._bfloat16):
            embeddings: Tensor = network(spectrograms)
        return embeddings

    def get_state(self) -> dict[str, Tensor]:
        tensors = {"n_done": torch.tensor(self.n_completed_steps), "classes": self.class_weights.data}
        tensors |= {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self._optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimiser{optimizer_index}/{index}/{name}": tensor for name, tensor in moments.items()}
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        self.n_completed_steps = int(tensors["n_done"])
        self.class_weights.data.copy_(tensors["classes"])
        self.network.load_state_dict(_select_by_prefix("network/", tensors))
        for optimizer_index, optimizer in enumerate(self._optimizers):
            indices = range(len(optimizer.param_groups[0]["params"]))
            moments = {index: _select_by_prefix(f"optimiser{optimizer_index}/{index}/", tensors) for index in indices}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def _select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
