"""Fine-tuning on clean clips (Liu, Xie and Srivastava, 2017), as Cai et al. (2024) try it."""

from dataclasses import dataclass

import torch

from earmark.defenses.base import get_trainable_parameters
from earmark.defenses.batching import convert_divergence_errors
from earmark.defenses.repairs import MeasureCallback, Repair, TrustedDataset
from earmark.models import Classifier
from earmark.registry import check_range
from earmark.training.loop import fit_classifier
from earmark.training.prediction import extract_features
from earmark.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class FineTuning(Repair):
    """Fine-tunes every layer on a small clean set, so that the network forgets the backdoor.

    Attributes:
        share: The fraction of the trusted clips to use.
        learning_rate: For SGD with momentum, in batches of 32.
        epochs: The number of fine-tuning epochs.
    """

    axis = "epoch"
    reach = "network"

    share: float = 0.1
    learning_rate: float = 0.005
    epochs: int = 20

    def __post_init__(self) -> None:
        check_range(self, share=(0, 1), learning_rate=(1e-9, 1e3), epochs=(1, 1000))

    def repair(self, model: Classifier, trusted: TrustedDataset, measure: MeasureCallback) -> None:
        get_trainable_parameters(model, "Fine-tuning")
        clips = trusted.draw(self.share)
        features, classes = extract_features(model, clips.sounds), torch.tensor(clips.classes)
        half_precision = getattr(model.network, "half_precision", False)
        recipe = Recipe("sgd", self.learning_rate, self.epochs, half_precision=half_precision)
        measure(0)
        with convert_divergence_errors(self.learning_rate):
            fit_classifier(
                model,
                features,
                classes,
                recipe,
                seed=clips.seed,
                description="Fine-tuning",
                on_epoch_end=measure,
            )
