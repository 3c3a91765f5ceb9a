"""Adversarial neuron pruning, ANP (Wu and Wang, 2021)."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.defenses.base import require_weights
from earmark.defenses.batching import FeatureBatches, build_fine_tuning_recipe
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.devices import use_mixed_precision
from earmark.errors import DivergedError, NotApplicableError
from earmark.models import Classifier
from earmark.models.external import copy_module
from earmark.progress import track_progress
from earmark.registry import check_range

_NORM_LAYERS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm, nn.GroupNorm
_MASK_LEARNING_RATE = 0.2
_THRESHOLD_STEP = 0.05


@dataclass(frozen=True, kw_only=True)
class ANP(Repair):
    """Prunes the channels whose adversarial perturbation most increases the loss on clean clips.

    Attributes:
        share: The fraction of the trusted clips to use.
        steps: The number of mask optimization steps.
        perturbation: The maximum relative perturbation of each channel's scale and bias.
        clean_weight: The weight of the unperturbed loss; the perturbed loss has the remainder.
        threshold: Channels whose learned mask is at or below it are pruned, the lowest first.
        max_loss: The maximum relative loss of accuracy on the trusted clips that pruning may cause.
    """

    axis = "mask threshold (%)"
    reach = "network"

    share: float = 0.05
    steps: int = 2000
    perturbation: float = 0.4
    clean_weight: float = 0.2
    threshold: float = 0.9
    max_loss: float = 0.02

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), steps=(1, 1e6), perturbation=(0, 10), clean_weight=(0, 1))
        check_range(self, threshold=(0.01, 1), max_loss=(0, 1))

    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        require_weights(model, "ANP")
        if not (scales := _get_norm_scales(model.network)):
            raise NotApplicableError(
                "ANP prunes the channels of batch, layer or group normalization, and this network "
                "has no such layer with more than one."
            )
        clips = FeatureBatches(model, trusted.draw(self.share))
        masks = self._learn_mask(model, clips).split([scale.numel() for scale in scales.values()])
        originals = [scale.detach().clone() for scale in scales.values()]

        def prune_channels(threshold: float) -> None:
            for scale, original, mask in zip(scales.values(), originals, masks, strict=True):
                scale.detach().copy_(original * (mask > threshold).view_as(scale))

        min_accuracy, last_threshold = (1 - self.max_loss) * clips.compute_accuracy(), -1.0
        measure(0)
        threshold_count = max(1, round(self.threshold / _THRESHOLD_STEP))
        for threshold in np.linspace(0, self.threshold, threshold_count + 1)[1:].tolist():
            prune_channels(threshold)
            if clips.compute_accuracy() < min_accuracy:
                prune_channels(last_threshold)
                return
            measure(round(100 * (last_threshold := threshold), 2))

    @torch.enable_grad()
    def _learn_mask(self, model: Classifier, clips: FeatureBatches) -> Tensor:
        """Return a mask value in [0, 1] for each channel of `_get_norm_scales`, as one vector."""
        network = copy_module(model.network).to(model.device).train().requires_grad_(False)
        scales, weights = _get_norm_scales(network), dict(network.named_parameters())
        sizes = [scale.numel() for scale in scales.values()]
        mask = torch.ones(sum(sizes), device=model.device, requires_grad=True)
        optimizer = torch.optim.SGD([mask], _MASK_LEARNING_RATE, momentum=0.9)
        recipe = build_fine_tuning_recipe(model, _MASK_LEARNING_RATE, 1)

        def compute_loss(features: Tensor, classes: Tensor, noise: Tensor) -> Tensor:
            perturbed_parameters = {}
            for parameter_name, factors in ("weight", mask + noise[0]), ("bias", 1 + noise[1]):
                for layer, factor in zip(scales, factors.split(sizes), strict=True):
                    if (weight := weights.get(name := f"{layer}.{parameter_name}")) is not None:
                        perturbed_parameters[name] = weight * factor.view_as(weight)
            with use_mixed_precision(model.device, enabled=recipe.half_precision):
                logits = torch.func.functional_call(network, perturbed_parameters, features)
            if not logits.requires_grad:
                raise NotApplicableError("ANP needs gradients, and the model gives none.")
            return F.cross_entropy(logits.float(), classes)

        epsilon = self.perturbation
        for batch in track_progress(
            islice(clips.iterate_augmented(recipe), self.steps), "ANP", self.steps
        ):
            noise = mask.new_empty(2, len(mask)).uniform_(-epsilon, epsilon).requires_grad_()
            (gradient,) = torch.autograd.grad(compute_loss(*batch, noise), noise)
            worst_noise = (noise.detach() + epsilon * gradient.sign()).clamp(-epsilon, epsilon)
            optimizer.zero_grad()
            ((1 - self.clean_weight) * compute_loss(*batch, worst_noise)).backward()
            (self.clean_weight * compute_loss(*batch, torch.zeros_like(worst_noise))).backward()
            optimizer.step()
            mask.detach().clamp_(0, 1)
        if mask.isnan().any():
            raise DivergedError(f"ANP diverged. Try the setting perturbation={epsilon / 2:g}.")
        return mask.detach()


def _get_norm_scales(network: nn.Module) -> dict[str, Tensor]:
    """Return the weight of each normalization layer that has several channels, by its name."""
    return {
        name: layer.weight
        for name, layer in network.named_modules()
        if isinstance(layer, _NORM_LAYERS) and layer.weight is not None and layer.weight.numel() > 1
    }
