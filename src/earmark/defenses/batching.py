"""Feature batches and learning rate selection, shared by the repairs that fine-tune."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from earmark.defenses.repairs import TrustedDataset
from earmark.devices import get_batch_size
from earmark.errors import DivergedError, EarmarkError, NotApplicableError
from earmark.models import Classifier
from earmark.progress import log_info
from earmark.training.loop import augment_batch, fit_classifier
from earmark.training.prediction import extract_features
from earmark.training.recipes import Recipe

_HIGH_LEARNING_RATE, _LOW_LEARNING_RATE = 0.1, 0.01
_TRIAL_EPOCHS = 4
_MIN_RELATIVE_ACCURACY = 0.8  # after the trial, on the trusted clips


def build_fine_tuning_recipe(model: Classifier, learning_rate: float, epochs: int) -> Recipe:
    """Return SGD with time shift and gain augmentation, in place of the papers' image crops."""
    return Recipe(
        "sgd",
        learning_rate,
        epochs,
        batch=64,
        weight_decay=5e-4,
        scheduled=True,
        shift=0.1,
        gain_db=6.0,
        half_precision=getattr(model.network, "half_precision", False),
    )


@contextmanager
def convert_divergence_errors(learning_rate: float) -> Iterator[None]:
    """Re-raise any `EarmarkError` as a `DivergedError` that names the repair's `learning_rate`."""
    try:
        yield
    except EarmarkError:
        raise build_divergence_error(learning_rate) from None


def build_divergence_error(learning_rate: float) -> DivergedError:
    """Return the error for fine-tuning that diverged at `learning_rate`."""
    return DivergedError(
        f"Fine-tuning diverged. Try a lower rate: add ,learning_rate={learning_rate / 10:g} to the "
        "method's name."
    )


class FeatureBatches:
    """The features of trusted clips, computed once.

    Attributes:
        features: `(clips, channels, frames)`, on the model's device.
        classes: `(clips,)`.
    """

    def __init__(self, model: Classifier, trusted: TrustedDataset) -> None:
        if len(trusted.sounds) < 2:
            raise NotApplicableError("A repair needs more than one trusted clip.")
        self.model = model
        self.features = extract_features(model, trusted.sounds)
        self.classes = torch.tensor(trusted.classes, device=model.device)

    def iterate_augmented(self, recipe: Recipe) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield full batches of augmented features and classes indefinitely, shuffled per epoch."""
        clip_count, is_waveform = len(self.classes), self.model.front_end.kind == "waveform"
        batch_size = min(recipe.batch, clip_count)
        while True:
            order = torch.randperm(clip_count, device=self.classes.device)
            for indices in order.split(batch_size)[: clip_count // batch_size]:
                random_values = 2 * torch.rand(2, batch_size, 1, device=indices.device) - 1
                batch = augment_batch(self.features.mT[indices], random_values, recipe, is_waveform)
                yield batch, self.classes[indices]

    def iterate_features(self) -> Iterator[Tensor]:
        """Yield batches of unaugmented features, in order."""
        return (
            batch.float() for batch in self.features.split(4 * get_batch_size(self.model.device))
        )

    @torch.no_grad()
    def compute_accuracy(self) -> float:
        """Return the model's current accuracy on the clips."""
        logits = torch.cat([self.model.eval().network(batch) for batch in self.iterate_features()])
        return (logits.argmax(1) == self.classes).float().mean().item()

    def select_learning_rate(self) -> float:
        """Return the high learning rate if a trial on a copy retains accuracy, else the low one.

        The low rate barely changes a network with batch normalization; the high one ruins an LSTM.
        """
        trial = copy.copy(self)
        trial.model = copy.deepcopy(self.model)
        recipe = replace(
            build_fine_tuning_recipe(self.model, _HIGH_LEARNING_RATE, _TRIAL_EPOCHS),
            scheduled=False,
        )
        with suppress(DivergedError):
            fit_classifier(
                trial.model,
                self.features,
                self.classes,
                recipe,
                description="Trying a learning rate",
            )
            if trial.compute_accuracy() >= _MIN_RELATIVE_ACCURACY * self.compute_accuracy():
                return _HIGH_LEARNING_RATE
        log_info(
            f"A learning rate of {_HIGH_LEARNING_RATE:g} harms this model, "
            f"so it gets {_LOW_LEARNING_RATE:g}."
        )
        return _LOW_LEARNING_RATE
