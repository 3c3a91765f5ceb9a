"""FT-SAM (Zhu et al., 2023) and GN-FT (Zhou et al., 2025), which share one implementation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.defenses.base import get_trainable_parameters
from earmark.defenses.batching import (
    FeatureBatches,
    build_divergence_error,
    build_fine_tuning_recipe,
)
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.devices import use_mixed_precision
from earmark.models import Classifier
from earmark.progress import track_progress
from earmark.registry import check_range
from earmark.training.optimizers import FusedOptimizer

_CURVE_POINT_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class FTSAM(Repair):
    """Fine-tunes on clean clips with sharpness-aware minimization (SAM).

    Attributes:
        share: The fraction of the trusted clips to use.
        radius: The norm of the adversarial weight perturbation (SAM's rho).
        adaptive: Whether the perturbation is scaled by each weight's magnitude (adaptive SAM).
        blend: The weight of the gradient at the perturbed weights; 0 is plain fine-tuning.
        label_smoothing: As in `cross_entropy`.
        learning_rate: For SGD with momentum, with cosine decay to zero. If None, 0.1 if the model
            retains its accuracy in a trial, and otherwise 0.01.
        epochs: The number of fine-tuning epochs.
    """

    axis = "epoch"
    reach = "network"

    share: float = 0.05
    radius: float = 2.0
    adaptive: bool = True
    blend: float = 1.0
    label_smoothing: float = 0.1
    learning_rate: float | None = None
    epochs: int = 100

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), radius=(0, 1000), blend=(0, 1), label_smoothing=(0, 1))
        check_range(self, learning_rate=(1e-9, 1e3), epochs=(1, 10_000))

    @torch.enable_grad()
    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        weights = get_trainable_parameters(model, "Fine-tuning")
        clips = FeatureBatches(model, trusted.draw(self.share))
        learning_rate = self.learning_rate or clips.select_learning_rate()
        recipe = build_fine_tuning_recipe(model, learning_rate, self.epochs)
        optimizer = FusedOptimizer(model.network, recipe, model.device)
        steps_per_epoch = max(1, len(clips.classes) // recipe.batch)
        batches = clips.iterate_augmented(recipe)

        def compute_loss(features: Tensor, classes: Tensor) -> Tensor:
            with use_mixed_precision(model.device, enabled=recipe.half_precision):
                logits = model.network(features)
            return F.cross_entropy(logits.float(), classes, label_smoothing=self.label_smoothing)

        measure(0)
        for epoch in track_progress(range(1, self.epochs + 1), "Fine-tuning"):
            model.network.train()
            optimizer.learning_rate.fill_(
                learning_rate * math.cos(math.pi / 2 * (epoch - 1) / self.epochs) ** 2
            )
            for batch in islice(batches, steps_per_epoch):
                gradients = self.compute_gradient(
                    model.network, weights, partial(compute_loss, *batch)
                )
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = torch.empty_like(weight).copy_(gradient)  # in the weight's layout
                optimizer.step()
            model.eval()
            if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
                raise build_divergence_error(learning_rate)
            if epoch % math.ceil(self.epochs / _CURVE_POINT_COUNT) == 0 or epoch == self.epochs:
                measure(epoch)

    def compute_gradient(
        self, network: nn.Module, weights: list[nn.Parameter], compute_loss: Callable[[], Tensor]
    ) -> list[Tensor]:
        """Interpolate, by `blend`, the gradients at `weights` and at their SAM perturbation."""
        base_gradients = torch.autograd.grad(compute_loss(), weights, materialize_grads=True)
        if not self.blend:
            return list(base_gradients)
        # Restore the weights and the batch normalization statistics after the perturbed pass.
        state = [*weights, *network.buffers()]
        with torch.no_grad():
            saved = [tensor.clone() for tensor in state]
            scales = [weight.abs() if self.adaptive else 1 for weight in weights]
            scaled = [
                scale * gradient for scale, gradient in zip(scales, base_gradients, strict=True)
            ]
            step_size = self.radius / (nn.utils.get_total_norm(scaled) + 1e-12)
            for weight, scale, gradient in zip(weights, scales, scaled, strict=True):
                weight.addcmul_(gradient, step_size * scale)
        perturbed_gradients = torch.autograd.grad(compute_loss(), weights, materialize_grads=True)
        with torch.no_grad():
            for tensor, saved_tensor in zip(state, saved, strict=True):
                tensor.copy_(saved_tensor)
        return [
            base.lerp(perturbed, self.blend)
            for base, perturbed in zip(base_gradients, perturbed_gradients, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class GNFT(FTSAM):
    """Fine-tunes on clean clips with a penalty on the gradient's norm."""

    radius: float = 0.05
    adaptive: bool = False
    blend: float = 0.7
    label_smoothing: float = 0.0
