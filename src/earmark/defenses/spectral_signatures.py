"""Spectral signatures (Tran, Li and Madry, 2018)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from earmark.defenses.filters import (
    DEFAULT_EXPECTED_RATE,
    BudgetedFilter,
    FilterOutput,
    SuspectDataset,
)
from earmark.defenses.layers import SECOND_BLOCK
from earmark.defenses.outliers import iterate_class_components, select_outliers


@dataclass(frozen=True, kw_only=True)
class SpectralSignatures(BudgetedFilter):
    """Flags the outliers along the first principal component of each class's representations."""

    layer: str = SECOND_BLOCK

    def screen(self, suspects: SuspectDataset) -> FilterOutput:
        features = suspects.get_representation(self.layer)
        return compute_spectral_signatures(features, suspects.classes, self.get_expected_rate())


def compute_spectral_signatures(
    features: ArrayLike, classes: ArrayLike, expected_rate: float = DEFAULT_EXPECTED_RATE
) -> FilterOutput:
    """Score `(clips, units)` by the squared projection on their class's top singular vector.

    The target is unknown, so 1.5 times the expected poison count is flagged in every class.
    """
    scores = np.zeros(np.size(classes))
    flags = np.zeros(len(scores), bool)
    for indices, components in iterate_class_components(features, classes, 1):
        scores[indices] = components[:, 0] ** 2
        flags[indices[select_outliers(scores[indices], expected_rate * len(scores))]] = True
    return FilterOutput(scores, flags)
