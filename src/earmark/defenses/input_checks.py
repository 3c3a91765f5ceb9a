"""The interface of input checks, which detect triggers in a model's inputs at test time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earmark.audio.decoding import Audio
from earmark.defenses.base import Defense, validate_scores
from earmark.defenses.repairs import TrustedDataset
from earmark.models import Classifier
from earmark.registry import check_range
from earmark.training.loop import fork_seeded_rng


@dataclass(frozen=True, kw_only=True)
class InputCheck(Defense, ABC):
    """A defense that rejects suspicious inputs to a model. A subclass implements `score`.

    Attributes:
        false_alarms: The allowed false positive rate. The caller calibrates the threshold on clean
            clips that are not in `trusted`.
    """

    false_alarms: float = 0.1

    def __post_init__(self) -> None:
        check_range(self, false_alarms=(0, 0.5))

    @abstractmethod
    def score(
        self, model: Classifier, trusted: TrustedDataset, sounds: Sequence[Audio]
    ) -> ArrayLike:
        """Return a score for each of `sounds`, higher where it is more suspicious.

        Args:
            model: In evaluation mode. It must not be modified.
            trusted: Clean clips, of which a check samples its allowed fraction with `draw`.
            sounds: The inputs to score. Each score must be independent of the other inputs.

        Raises:
            NotApplicableError: The check does not support `model`.
        """

    def __call__(
        self, model: Classifier, trusted: TrustedDataset, sounds: Sequence[Audio]
    ) -> NDArray[np.float64]:
        """Call `score` under `trusted.seed`, and validate its output."""
        with fork_seeded_rng(trusted.seed):
            scores = self.score(model.eval(), trusted, sounds)
        return validate_scores(scores, len(sounds), "clip", f"{type(self).__name__}.score")
