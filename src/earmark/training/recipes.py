"""Training hyperparameters: the `paper` recipe and the `fast` recipe."""

import math
from dataclasses import dataclass
from typing import Literal

from earmark.models.network import Network
from earmark.options import RecipeName

_FAST_MAX_BATCH_SIZE = 128
_FAST_MIN_BATCH_SIZE = 16
_FAST_STEPS_PER_EPOCH = 40  # a small corpus gets smaller batches, then more epochs, to reach this
_WARMUP_FRACTION = 0.1


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of the training loop. Results store the field names.

    Attributes:
        optimiser: SGD has a momentum of 0.9.
        learning_rate: The peak of the schedule.
        epochs: Passes over the clips.
        batch: The batch size.
        weight_decay: For all parameters.
        scheduled: Whether the learning rate has linear warmup, then linear decay to zero.
        shift: The maximum random time shift, as a fraction of the window.
        gain_db: The maximum random gain.
        label_smoothing: As in `cross_entropy`.
        half_precision: Whether to use bfloat16 on hardware that has it.
        max_gradient_norm: The L2 norm that the gradient is clipped to, or None for no clipping.
    """

    optimiser: Literal["sgd", "adam", "adamw"]
    learning_rate: float
    epochs: int
    batch: int = 32
    weight_decay: float = 0.0
    scheduled: bool = False
    shift: float = 0.0
    gain_db: float = 0.0
    label_smoothing: float = 0.0
    half_precision: bool = True
    max_gradient_norm: float | None = None

    def get_learning_rate(self, progress: float) -> float:
        """Return the learning rate after the fraction `progress` of the steps."""
        if not self.scheduled:
            return self.learning_rate
        return self.learning_rate * min(
            progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION)
        )


def build_recipe(name: RecipeName, network: type[Network], clip_count: int) -> Recipe:
    """Return the named recipe for an architecture and a number of training clips."""
    if name == "paper":
        paper = network.paper
        return Recipe(paper.kind, paper.learning_rate, paper.epochs, half_precision=False)
    batch_size = min(
        max(clip_count // _FAST_STEPS_PER_EPOCH, _FAST_MIN_BATCH_SIZE), _FAST_MAX_BATCH_SIZE
    )
    epoch_factor = min(max(_FAST_STEPS_PER_EPOCH * batch_size / clip_count, 1), 4)
    return Recipe(
        network.fast.kind,
        network.fast.learning_rate,
        math.floor(network.fast.epochs * epoch_factor),
        batch_size,
        weight_decay=0.05,
        scheduled=True,
        shift=0.1,
        gain_db=6.0,
        label_smoothing=0.05,
        half_precision=network.half_precision,
    )
