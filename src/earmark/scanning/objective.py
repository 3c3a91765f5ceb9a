"""The objective of trigger inversion: normalized log-odds of the target class."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from earmark.metrics.classification import LabelIndices
from earmark.scanning.evaluator import FloatArray

# A class index, or None for all-to-all: each class is mapped to a different class.
TargetClass = int | None

MAX_TARGET_COUNT = 11  # that one search optimizes after its initial screening

_LOG_ODDS_LIMITS = (
    -4.0,
    1.25,
)  # keep a few very confident predictions from dominating the mean


@dataclass(frozen=True, eq=False)
class InversionObjective:
    """Normalizes a model's outputs by its outputs for clean clips.

    Attributes:
        reference_log_odds: The median log-odds of a correct prediction.
        baseline_log_odds: The mean log-odds for the clips of each class, `(classes, classes)`.
    """

    reference_log_odds: float
    baseline_log_odds: FloatArray

    def compute_target_map(
        self, target: TargetClass, log_odds: FloatArray, label_indices: LabelIndices
    ) -> LabelIndices:
        """Return the target of each class, given perturbed `log_odds`, `(clips, classes)`.

        For all-to-all, this is the linear assignment that maximizes the increase in log-odds.
        """
        if target is not None:
            return np.full(len(self.baseline_log_odds), target)
        present, inverse = np.unique(label_indices, return_inverse=True)
        increases = np.zeros_like(self.baseline_log_odds[present])
        np.add.at(increases, inverse, log_odds - self.baseline_log_odds[label_indices])
        increases[np.arange(len(present)), present] = -np.inf
        target_map = np.arange(len(self.baseline_log_odds))  # A class without clips maps to itself.
        target_map[present] = linear_sum_assignment(increases, maximize=True)[1]
        return target_map

    def normalize_log_odds(self, log_odds: FloatArray, target_indices: LabelIndices) -> FloatArray:
        """Select each clip's target from `log_odds`, `(..., clips, classes)`, scale and clamp it.

        0 is a probability of 0.5, and 1 is the model's typical confidence on a clean clip.
        """
        return np.clip(
            log_odds[..., np.arange(len(target_indices)), target_indices] / self.reference_log_odds,
            *_LOG_ODDS_LIMITS,
        )
