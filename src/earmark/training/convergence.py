"""Convergence and divergence tests on a learning curve."""

import math
from collections.abc import Sequence

from torch import nn

from earmark.errors import DivergedError
from earmark.records import FrozenModel

MIN_TRAINING_ACCURACY = 0.85
MAX_ACCURACY_REGRESSION = 0.05  # of the last epoch, against the best one


class Epoch(FrozenModel):
    """Mean loss and accuracy on the training batches of one epoch."""

    loss: float
    accuracy: float


def has_converged(history: Sequence[Epoch]) -> bool:
    """Whether the last epoch fits the training set, and nearly as well as the best epoch did."""
    best_accuracy = max(epoch.accuracy for epoch in history)
    min_accuracy = max(MIN_TRAINING_ACCURACY, best_accuracy - MAX_ACCURACY_REGRESSION)
    return history[-1].accuracy >= min_accuracy


def check_divergence(network: nn.Module, history: Sequence[Epoch], class_count: int) -> None:
    """Raise `DivergedError` if the loss exploded, or fell and then returned to chance."""
    chance_loss = math.log(class_count)
    losses = [epoch.loss for epoch in history]
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise make_divergence_error("weights became NaN or infinite")
    if losses[-1] > 10 + chance_loss or max(losses) > 100 * (1 + chance_loss):
        raise make_divergence_error(
            f"the loss reached {max(losses):.3g}, where chance level is {chance_loss:.2f}"
        )
    if min(losses) < 0.5 * chance_loss and losses[-1] > 0.95 * chance_loss:
        raise make_divergence_error(
            f"the loss fell to {min(losses):.2f}, then rose to {losses[-1]:.2f}"
        )


def make_divergence_error(symptom: str) -> DivergedError:
    """Return the error for a diverged training run, with its remedies."""
    return DivergedError(
        f"Training diverged: {symptom}. Try a lower --learning-rate, or --max-gradient-norm 1."
    )
