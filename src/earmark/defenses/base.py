"""The base class of defenses, and validation of their models and outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import nn

from earmark.errors import EarmarkError, NotApplicableError
from earmark.models import Classifier


@dataclass(frozen=True, kw_only=True)
class Defense:
    """A frozen dataclass whose fields are its settings: numbers, strings, booleans or None.

    Subclass `Filter` (poisoned-sample detection), `Detector` (backdoored-model detection),
    `InputCheck` (test-time trigger detection) or `Repair` (backdoor removal). A defense that does
    not support a model raises `NotApplicableError`.
    """


def validate_array(
    values: ArrayLike, count: int, description: str, method: str, dtype: DTypeLike | None = None
) -> NDArray[Any]:
    """Return the output `values` of `method` as an array of shape `(count,)`, or raise."""
    try:
        array = np.asarray(values, dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise EarmarkError(f"{method} must return arrays of numbers: {error}") from None
    if array.shape != (count,):
        raise EarmarkError(
            f"{method} must return one {description}, in the shape ({count},), not {array.shape}."
        )
    return array


def validate_scores(scores: ArrayLike, count: int, item: str, method: str) -> NDArray[np.float64]:
    """Return the output `scores` of `method` as `count` finite floats, or raise."""
    values = validate_array(scores, count, f"score for each {item}", method, np.float64)
    if invalid_count := int((~np.isfinite(values)).sum()):
        raise EarmarkError(
            f"{method} gave {invalid_count:,} of {count:,} {item}s a NaN or infinity."
        )
    return values


def require_weights(model: Classifier, method: str) -> None:
    """Raise `NotApplicableError` for a black-box model, which has no weights or gradients."""
    if not model.has_weights:
        raise NotApplicableError(
            f"{method} needs a torch model's weights and gradients, which an ONNX file does not "
            "give."
        )


def get_trainable_parameters(model: Classifier, method: str) -> list[nn.Parameter]:
    """Return the parameters that require gradients. Raise `NotApplicableError` if none does."""
    require_weights(model, method)
    if not (
        parameters := [
            parameter for parameter in model.network.parameters() if parameter.requires_grad
        ]
    ):
        raise NotApplicableError(f"{method} needs weights to train, and the model's are frozen.")
    return parameters
