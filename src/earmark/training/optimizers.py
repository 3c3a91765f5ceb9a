"""Fused SGD, Adam and AdamW with preallocated state."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from earmark.training.recipes import Recipe


class FusedOptimizer:
    """Wraps the functional form of torch's optimizers.

    The state is a fixed set of tensors, laid out like the weights as the fused kernels require,
    so a checkpoint can be copied into it and a CUDA graph can hold its addresses. The classes of
    `torch.optim` would also import torch's compiler, which takes a second.

    Attributes:
        learning_rate: The learning rate, to be filled before each step.
        state: For each moment estimate and for the step count, a tensor for each parameter.
    """

    def __init__(self, network: nn.Module, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self._weights: list[Tensor] = [w for w in network.parameters() if w.requires_grad]
        self.learning_rate = torch.tensor(recipe.learning_rate, dtype=torch.float32, device=device)
        self.state = {"mean": [torch.zeros_like(weight) for weight in self._weights]}
        if recipe.optimiser != "sgd":
            self.state["square"] = [torch.zeros_like(weight) for weight in self._weights]
            self.state["count"] = [torch.zeros((), device=device) for _ in self._weights]
        network.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have gradients, and set the gradients to None."""
        grads = {index: w.grad for index, w in enumerate(self._weights) if w.grad is not None}
        weights, *state = (
            [tensors[index] for index in grads] for tensors in (self._weights, *self.state.values())
        )
        if self._recipe.optimiser == "sgd":
            sgd(
                weights,
                list(grads.values()),
                list(state[0]),
                fused=True,
                lr=self.learning_rate,
                weight_decay=self._recipe.weight_decay,
                momentum=0.9,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
        else:
            means, squares, counts = state
            adam(
                weights,
                list(grads.values()),
                means,
                squares,
                [],
                counts,
                fused=True,
                lr=self.learning_rate,
                weight_decay=self._recipe.weight_decay,
                decoupled_weight_decay=self._recipe.optimiser == "adamw",
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        for weight in weights:
            weight.grad = None
