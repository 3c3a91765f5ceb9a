"""Successive halving, which allocates a black-box optimizer's query budget among target classes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from earmark.scanning.objective import TargetClass
from earmark.scanning.perturbations.base import Perturbation


class SuccessiveHalving(ABC):
    """A `TriggerOptimizer` that runs in rounds, and keeps only the best targets in each.

    Attributes:
        rounds: For each round, the number of targets kept and the number of iterations per target.
    """

    rounds: tuple[tuple[int, int], ...]

    def optimize_targets(self, targets: Sequence[TargetClass]) -> dict[TargetClass, Perturbation]:
        """Return the best perturbation for each target that entered the first round."""
        best = {}
        for max_target_count, iteration_count in self.rounds:
            targets = sorted(targets, key=self.get_best_objective, reverse=True)[:max_target_count]
            for target in targets:
                for _ in range(iteration_count):
                    self.run_iteration(target)
                best[target] = self.get_best_perturbation(target)
        return best

    @abstractmethod
    def get_best_objective(self, target: TargetClass) -> float:
        """Return the current objective for `target`, by which targets are ranked."""

    @abstractmethod
    def run_iteration(self, target: TargetClass) -> None:
        """Run one optimization step for `target`."""

    @abstractmethod
    def get_best_perturbation(self, target: TargetClass) -> Perturbation:
        """Return the current solution for `target`."""
