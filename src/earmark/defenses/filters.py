"""The interface of filters, which score and flag the clips of a suspect training set."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earmark.defenses.base import Defense, validate_array, validate_scores
from earmark.defenses.datasets import LabeledClips
from earmark.defenses.layers import FIRST_BLOCK, HIDDEN, extract_representation, resolve_layer
from earmark.errors import EarmarkError
from earmark.models import Classifier
from earmark.registry import check_range

DEFAULT_EXPECTED_RATE = 0.01
MAX_EXPECTED_RATE = 0.5


@dataclass(frozen=True, eq=False)
class SuspectDataset(LabeledClips):
    """A possibly poisoned training set, and the model that was trained on it.

    Attributes:
        speakers: An integer speaker ID for each clip.
        model: The victim.
        seed: Seeds any randomness in a filter.
    """

    speakers: NDArray[np.int64]
    model: Classifier
    seed: int = 0
    _representations: dict[str, NDArray[np.float32]] = field(
        default_factory=dict, init=False, repr=False
    )

    @property
    def hidden(self) -> NDArray[np.float32]:
        """The input of the model's last layer, `(clips, units)`: computed once, and read-only."""
        return self.get_representation(HIDDEN)

    def get_representation(self, layer: str) -> NDArray[np.float32]:
        """Return a layer's mean output over time, `(clips, units)`: computed once, and read-only.

        Args:
            layer: `first-block`, `second-block`, `hidden`, or the name of a submodule.
        """
        if layer not in self._representations:
            resolved = resolve_layer(self.model, layer)
            features = extract_representation(self.model, self.sounds, resolved).numpy()
            features.setflags(write=False)
            self._representations[layer] = features
        return self._representations[layer]


class FilterOutput(NamedTuple):
    """A score for each clip, higher where it is more suspicious, and the clips to remove."""

    scores: NDArray[np.float64]
    flags: NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Filter(Defense, ABC):
    """A defense that detects poisoned training clips. A subclass implements `screen`."""

    @abstractmethod
    def screen(self, suspects: SuspectDataset) -> tuple[ArrayLike, ArrayLike]:
        """Return a score and a flag for each clip. Scores are compared across classes."""

    def __call__(self, suspects: SuspectDataset) -> FilterOutput:
        """Call `screen`, and validate the shapes, types and finiteness of its output."""
        name, clip_count = type(self).__name__, len(suspects.classes)
        output = self.screen(suspects)
        if not isinstance(output, tuple) or len(output) != 2:
            raise EarmarkError(
                f"{name}.screen must return (scores, flags), not {type(output).__name__}."
            )
        scores = validate_scores(output[0], clip_count, "clip", f"{name}.screen")
        flags = validate_array(output[1], clip_count, "flag for each clip", f"{name}.screen")
        if flags.dtype != bool:
            raise EarmarkError(f"{name}.screen must return boolean flags, not {flags.dtype}.")
        return FilterOutput(scores, flags)


@dataclass(frozen=True, kw_only=True)
class RepresentationFilter(Filter, ABC):
    """A filter that reads one layer of the victim.

    Attributes:
        layer: `first-block`, `second-block`, `hidden` (the last linear layer's input), or a name
            in the network's `named_modules()`.
    """

    layer: str = FIRST_BLOCK


@dataclass(frozen=True, kw_only=True)
class BudgetedFilter(RepresentationFilter, ABC):
    """A representation filter that takes an estimate of the poison rate.

    Attributes:
        expected_rate: The poisoned clips under one label, as a fraction of the whole training
            set. If None, a run supplies the true value; outside a run it is 0.01.
    """

    expected_rate: float | None = None

    def __post_init__(self) -> None:
        check_range(self, expected_rate=(0, MAX_EXPECTED_RATE))

    def get_expected_rate(self) -> float:
        """Return `expected_rate`, or its default outside a run."""
        return DEFAULT_EXPECTED_RATE if self.expected_rate is None else self.expected_rate
