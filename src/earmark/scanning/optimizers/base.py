"""The interface of the trigger inversion optimizers."""

from collections.abc import Sequence
from typing import Protocol

from earmark.scanning.objective import TargetClass
from earmark.scanning.perturbations.base import Perturbation


class TriggerOptimizer(Protocol):
    """Maximizes `normalized_log_odds - penalty_weight * distortion` over perturbations."""

    penalty_weight: float

    def optimize_targets(self, targets: Sequence[TargetClass]) -> dict[TargetClass, Perturbation]:
        """Return the best perturbation for each of `targets` that passed the initial screening."""
