"""Pruning dormant units, as Cai et al. (2024) try it, and fine-pruning (Liu et al., 2018)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.defenses.base import get_trainable_parameters, require_weights
from earmark.defenses.batching import (
    FeatureBatches,
    build_fine_tuning_recipe,
    convert_divergence_errors,
)
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.errors import EarmarkError, NotApplicableError
from earmark.models import Classifier
from earmark.registry import check_range
from earmark.training.loop import fit_classifier
from earmark.training.prediction import extract_embeddings

_STEP_COUNT = 19
_EPOCHS_PER_POINT = 5


@dataclass(frozen=True, kw_only=True)
class Pruning(Repair):
    """Prunes the last linear layer's input units, in ascending order of activation on clean clips.

    Attributes:
        share: The fraction of the trusted clips on which mean absolute activations are computed.
        most: The fraction of the units that are pruned at the end.
    """

    axis = "units pruned (%)"
    reach = "head"

    share: float = 0.1
    most: float = 0.95

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), most=(0.01, 1))

    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        head, _, order = _rank_units_by_activation(model, trusted.draw(self.share))
        for fraction in np.linspace(0, self.most, _STEP_COUNT + 1).tolist():
            with torch.no_grad():
                head.weight[:, order[: round(fraction * len(order))]] = 0
            measure(round(100 * fraction, 2))


@dataclass(frozen=True, kw_only=True)
class FinePruning(Repair):
    """Prunes the last linear layer's least active input units, then fine-tunes the network.

    Attributes:
        share: The fraction of the trusted clips to use.
        max_loss: The maximum relative loss of accuracy on the trusted clips that pruning may cause.
        learning_rate: The peak rate, for SGD with momentum. If None, 0.1 if the model retains its
            accuracy in a trial, and otherwise 0.01.
        epochs: The number of fine-tuning epochs.
    """

    axis = "epoch (0 is after pruning)"
    reach = "network"

    share: float = 0.05
    max_loss: float = 0.1
    learning_rate: float | None = None
    epochs: int = 100

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), max_loss=(0, 1))
        check_range(self, learning_rate=(1e-9, 1e3), epochs=(1, 10_000))

    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        get_trainable_parameters(model, "Fine-pruning")
        sample = trusted.draw(self.share)
        clips = FeatureBatches(model, sample)
        head, embeddings, order = _rank_units_by_activation(model, sample)
        pruned_units = self._select_prunable_units(head, embeddings, order, clips.classes)
        learning_rate = self.learning_rate or clips.select_learning_rate()
        measure(-1)
        head.weight.detach().index_fill_(1, pruned_units, 0)
        measure(0)

        def after_epoch(epoch: int) -> None:
            if epoch % _EPOCHS_PER_POINT == 0 or epoch == self.epochs:
                measure(epoch)

        recipe = build_fine_tuning_recipe(model, learning_rate, self.epochs)
        # A zeroed input gives its weights no gradient, so they stay at zero.
        with (
            head.register_forward_pre_hook(
                lambda _, inputs: inputs[0].index_fill(-1, pruned_units, 0)
            ),
            convert_divergence_errors(learning_rate),
        ):
            fit_classifier(
                model,
                clips.features,
                clips.classes,
                recipe,
                seed=sample.seed,
                description="Fine-tuning",
                on_epoch_end=after_epoch,
            )

    @torch.no_grad()
    def _select_prunable_units(
        self, head: nn.Linear, embeddings: Tensor, order: Tensor, classes: Tensor
    ) -> Tensor:
        """Return the longest prefix of `order`, in steps of 1%, that stays within `max_loss`."""

        def compute_accuracy(count: int) -> float:
            logits = F.linear(embeddings.index_fill(1, order[:count], 0), head.weight, head.bias)
            return (logits.argmax(1) == classes).float().mean().item()

        min_accuracy, count = (1 - self.max_loss) * compute_accuracy(0), 0
        for percent in range(1, 100):
            if compute_accuracy(candidate_count := percent * len(order) // 100) < min_accuracy:
                break
            count = candidate_count
        return order[:count]


def _rank_units_by_activation(
    model: Classifier, clips: TrustedDataset
) -> tuple[nn.Linear, Tensor, Tensor]:
    """Return the head, its input `(clips, units)`, and unit indices by ascending activation."""
    require_weights(model, "Pruning")
    error = NotApplicableError("Pruning needs a model whose last linear layer gives its logits.")
    try:
        head = model.head()
    except EarmarkError:
        raise error from None
    embeddings = extract_embeddings(model, clips.sounds).to(model.device)
    if head.weight.shape != (len(model.labels), embeddings.shape[1]):
        raise error
    return head, embeddings, embeddings.abs().mean(0).argsort(stable=True)
